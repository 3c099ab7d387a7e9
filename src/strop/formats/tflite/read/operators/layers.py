"""What layers with weights share: fused activations, biases, weight layouts and hybrid products."""

from collections.abc import Callable, Sequence

from strop.builder import GraphBuilder
from strop.builder.quantized import hybrid
from strop.errors import UnsupportedError
from strop.formats.tflite.read.registry import Node
from strop.ir.graph import Value
from strop.ir.types import F32, Quantization, is_integer
from strop.ops.quantized import Dequantize

_HYBRID_WEIGHTS = ("int8", "uint8", "int4", "int2")

ACTIVATIONS: dict[int, Callable[[GraphBuilder, Value], Value]] = {
    0: lambda b, x: x,
    1: lambda b, x: b.relu(x),
    2: lambda b, x: b.clip(x, -1, 1),
    3: lambda b, x: b.clip(x, 0, 6),
    4: lambda b, x: b.map("tanh", x),
}


def activated(b: GraphBuilder, n: Node, x: Value) -> Value:
    return n.choice("fusedActivationFunction", ACTIVATIONS)(b, x)


def plain(b: GraphBuilder, x: Value) -> Value:
    """The stored numbers, whatever they stand for."""
    return b.reinterpret(x, None)


def real(b: GraphBuilder, x: Value) -> Value:
    """The real numbers, as a constant if x is one: for small vectors that no integer kernel reads."""
    return b.constant(x.quantization.dequantize(x.data)) if x.quantization and x.data is not None else b.dequantize(x)


def rearranged(b: GraphBuilder, weights: Value, order: Sequence[int]) -> Value:
    """Transposed weights. Quantized ones stay quantized, per channel or per block too."""
    if isinstance(weights.op, Dequantize):
        return b.dequantize(rearranged(b, weights.operands[0], order))
    if (q := weights.quantization) is None or q.axis is None:
        return b.transpose(weights, order)
    scale, zero_point = (x.transpose(order) if q.block else x for x in (q.scale, q.zero_point))
    moved = Quantization(scale, zero_point, order.index(q.axis), q.block)
    return b.reinterpret(b.transpose(plain(b, weights), order), moved)


def biased(b: GraphBuilder, total: Value, bias: Value | None, x: Value, weights: Value) -> Value:
    """An integer bias counts in steps of the sum, whatever scale its own tensor declares."""
    if bias is None:
        return total
    bias = bias if bias.rank == 1 else b.reshape(plain(b, bias), [bias.size])
    if is_integer(bias.dtype) and x.quantization and weights.quantization:
        if x.quantization.axis is not None:
            raise UnsupportedError("an integer bias needs an input with one scale")
        bias = b.reinterpret(bias, Quantization.of(x.quantization.scale * weights.quantization.scale, 0, 0))
    return total + bias


def is_hybrid(x: Value, weights: Value) -> bool:
    """Whether float activations meet symmetric weights with one scale, or one for each index of the last axis.

    Other quantized weights are only dequantized.
    """
    if x.dtype != F32 or (q := weights.quantization) is None or weights.dtype.name not in _HYBRID_WEIGHTS:
        return False
    return not q.block and q.axis in (None, weights.rank - 1) and not q.zero_point.any()


def multiplied(b: GraphBuilder, x: Value, weights: Value, *, asymmetric: bool) -> Value:
    """x times weights [..., inputs, outputs]."""
    if is_hybrid(x, weights):
        return hybrid(b, b.matmul, x, weights, [-1], asymmetric=asymmetric)
    return b.matmul(x, weights)
