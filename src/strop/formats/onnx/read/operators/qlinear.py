"""The QLinear family: each is dequantize, the float operator, quantize. Passes turn that into integer kernels."""

from collections.abc import Callable
from dataclasses import replace

from strop.builder import GraphBuilder
from strop.builder.images import channels_first, channels_last
from strop.errors import ModelError
from strop.formats.onnx.read.operators.convolution import convolved
from strop.formats.onnx.read.operators.elementwise import scaled
from strop.formats.onnx.read.operators.fused import embed_layer_norm
from strop.formats.onnx.read.operators.linear import transposed
from strop.formats.onnx.read.operators.pooling import averaged
from strop.formats.onnx.read.operators.quantized import Parameters, dequantized, quantized
from strop.formats.onnx.read.operators.reduction import reduce, softmax
from strop.formats.onnx.read.registry import Node, counted, operator, required
from strop.ir.graph import Value
from strop.ir.types import F32, is_integer


def _on_image(b: GraphBuilder, node: Node, x: Value, function: Callable[[Value], Value]) -> Value:
    """`function` sees the image channels-last. The moves stay outside it, so that they move bytes."""
    return function(x) if node.get("channels_last") else channels_first(b, function(channels_last(b, x)))


def _bias(b: GraphBuilder, bias: Value, x_scale: Value, w_scale: Value) -> Value:
    return dequantized(b, bias, Parameters(b.reshape(x_scale * w_scale, [-1])))


@operator("QLinearConv", "com.microsoft.QLinearConv")
def conv(
    b: GraphBuilder,
    node: Node,
    x: Value,
    x_scale: Value,
    x_zero: Value,
    w: Value,
    w_scale: Value,
    w_zero: Value,
    y_scale: Value,
    y_zero: Value,
    bias: Value | None = None,
) -> Value:
    def compute(image: Value) -> Value:
        weights = dequantized(b, w, Parameters(w_scale, w_zero, 0))
        y = convolved(b, node, dequantized(b, image, Parameters(x_scale, x_zero)), weights)
        y = y + _bias(b, bias, x_scale, w_scale) if bias else y
        return quantized(b, y, Parameters(y_scale, y_zero), y_zero.dtype)

    return _on_image(b, node, x, compute)


@operator("QLinearMatMul")
def matmul(
    b: GraphBuilder,
    node: Node,
    x: Value,
    x_scale: Value,
    x_zero: Value,
    w: Value,
    w_scale: Value,
    w_zero: Value,
    y_scale: Value,
    y_zero: Value,
) -> Value:
    y = dequantized(b, x, Parameters(x_scale, x_zero, -2)) @ dequantized(b, w, Parameters(w_scale, w_zero))
    if not is_integer(y_zero.dtype):
        return b.saturating_cast(y / b.cast(y_scale, F32) + b.cast(y_zero, F32), y_zero.dtype)
    return quantized(b, y, Parameters(y_scale, y_zero, -2), y_zero.dtype)


@operator("com.microsoft.QGemm")
def gemm(
    b: GraphBuilder,
    node: Node,
    x: Value,
    x_scale: Value,
    x_zero: Value,
    w: Value,
    w_scale: Value,
    w_zero: Value,
    bias: Value | None = None,
    y_scale: Value | None = None,
    y_zero: Value | None = None,
) -> Value:
    left = dequantized(b, transposed(b, x, node.get("transA")), Parameters(x_scale, x_zero))
    y = left @ dequantized(b, transposed(b, w, node.get("transB")), Parameters(w_scale, w_zero))
    if bias:
        y += _bias(b, b.expand(bias, b.broadcast_shape(bias.shape, y.shape[1:])), x_scale, w_scale)
    y = scaled(y, node.get("alpha", 1.0))
    return quantized(b, y, Parameters(y_scale, y_zero), (y_zero or x).dtype) if y_scale else y


@operator("com.microsoft.QLinearAdd", "com.microsoft.QLinearMul")
def binary(
    b: GraphBuilder,
    node: Node,
    x: Value,
    x_scale: Value,
    x_zero: Value | None = None,
    y: Value | None = None,
    y_scale: Value | None = None,
    y_zero: Value | None = None,
    scale: Value | None = None,
    zero: Value | None = None,
) -> Value:
    left = dequantized(b, x, Parameters(x_scale, x_zero))
    right = dequantized(b, required(y, 3), Parameters(required(y_scale, 4), y_zero))
    real = left + right if node.op == "QLinearAdd" else left * right
    return quantized(b, real, Parameters(required(scale, 6), zero), x.dtype)


_UNARY: dict[str, Callable[[GraphBuilder, Node, Value], Value]] = {
    "QLinearSigmoid": lambda b, node, x: b.map("sigmoid", x),
    "QLinearLeakyRelu": lambda b, node, x: b.leaky_relu(x, node.get("alpha", 0.01)),
    "QLinearSoftmax": lambda b, node, x: softmax(b, replace(node, op="Softmax", version=node["opset"]), x),
    "QLinearReduceMean": lambda b, node, x: reduce(b, replace(node, op="ReduceMean"), x),
    "QLinearAveragePool": averaged,
    "QLinearGlobalAveragePool": lambda b, node, x: b.mean(x, range(1, x.rank - 1), keep=True),
}


@operator(*(f"com.microsoft.{name}" for name in _UNARY))
def unary(
    b: GraphBuilder,
    node: Node,
    x: Value,
    x_scale: Value,
    x_zero: Value | None = None,
    scale: Value | None = None,
    zero: Value | None = None,
) -> Value:
    def compute(stored: Value) -> Value:
        real = _UNARY[node.op](b, node, dequantized(b, stored, Parameters(x_scale, x_zero)))
        return quantized(b, real, Parameters(required(scale, 3), zero), x.dtype)

    return _on_image(b, node, x, compute) if node.op.endswith("Pool") else compute(x)


def _from_triples(b: GraphBuilder, inputs: tuple[Value, ...]) -> list[Value]:
    if not inputs or len(inputs) % 3:
        raise ModelError("each tensor must be followed by its scale and its zero point")
    triples = zip(inputs[::3], inputs[1::3], inputs[2::3], strict=True)
    return [dequantized(b, x, Parameters(scale, zero)) for x, scale, zero in triples]


@operator("com.microsoft.QLinearConcat")
def concat(b: GraphBuilder, node: Node, scale: Value, zero: Value, *inputs: Value) -> Value:
    parts = [quantized(b, x, Parameters(scale, zero), zero.dtype) for x in _from_triples(b, inputs)]
    return b.concat(parts, node["axis"])


@operator("com.microsoft.QLinearWhere")
def where(b: GraphBuilder, node: Node, condition: Value, *inputs: Value) -> Value:
    counted(inputs, 8, "inputs after the condition")
    (x, y), (scale, zero) = _from_triples(b, inputs[:6]), inputs[6:]
    return quantized(b, b.where(condition, x, y), Parameters(scale, zero), zero.dtype)


@operator("com.microsoft.QEmbedLayerNormalization", ranks="2 2 2 2 2 1 1 2", gaps=True)
def embed_and_normalize(
    b: GraphBuilder, node: Node, tokens: Value, segments: Value | None = None, *inputs: Value | None
) -> tuple[Value, ...]:
    """The five tables and vectors of EmbedLayerNormalization, its mask, and then five scales and five zero points."""
    rest = counted(inputs, 16, "inputs after the segments")
    stored, mask, scales, zeros = rest[:5], rest[5], rest[6:11], rest[11:]
    words, positions, kinds, scale, shift = [
        x and dequantized(b, x, Parameters(required(scale, 8 + i), zero))
        for i, (x, scale, zero) in enumerate(zip(stored, scales, zeros, strict=True))
    ]
    return embed_layer_norm(b, node, tokens, segments, words, positions, kinds, scale, shift, mask)[:2]
