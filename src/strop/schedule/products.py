"""How a matrix product or a convolution reads its operands: narrow ones as they are stored, never widened in memory."""

from strop.builder.narrow import narrow_constant
from strop.ir.graph import Node, Value
from strop.ir.records import record
from strop.ops.elementwise import Cast
from strop.ops.linear import MatMul
from strop.ops.quantized import Dequantize
from strop.ops.spatial import Conv
from strop.passes.engine import Rewriter


@record
class Widen(Cast):
    """Marks the left side of an integer product: the kernel reads the narrow integers themselves."""


def is_depthwise(op: Conv, weights: Value) -> bool:
    return op.groups > 1 and weights.shape[-2] == 1


def is_product(node: Node) -> bool:
    """Whether the node mixes channels: a matrix product, or a convolution that is not depthwise."""
    return isinstance(node.op, MatMul) or (isinstance(node.op, Conv) and not is_depthwise(node.op, node.inputs[1]))


def stays_compressed(weights: Value) -> bool:
    """Whether these are dequantized weights that a matrix product can decode as it goes."""
    if not isinstance(op := weights.op, Dequantize) or (codes := weights.operands[0].data) is None:
        return False
    if codes.ndim != 2 or codes.itemsize != 1 or not codes.size:
        return False
    q = op.quantization
    return q.axis == 0 and codes.shape[0] % q.block == 0 if q.block else q.axis in (None, 1)


def unpack_unusual_weights(b: Rewriter, op: MatMul, x: Value, w: Value) -> Value | None:
    """A rule for the weights that no product decodes."""
    if isinstance(w.op, Dequantize) and (codes := w.operands[0].data) is not None and not stays_compressed(w):
        return b.verbatim(op, x, b.constant(w.op.quantization.dequantize(codes)))
    return None


def operands(node: Node) -> tuple[Value, ...]:
    """The values that the node's kernel reads."""
    if not isinstance(node.op, Conv | MatMul):
        return node.inputs
    x, weights = node.inputs
    if isinstance(x.op, Widen):
        (x,) = x.operands
    if isinstance(node.op, MatMul) and (stays_compressed(weights) or narrow_constant(weights)):
        (weights,) = weights.operands
    return x, weights
