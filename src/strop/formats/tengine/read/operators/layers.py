"""Products, normalisations and reductions."""

from collections.abc import Callable

from strop.builder import GraphBuilder
from strop.errors import ModelError, UnsupportedError
from strop.formats.common.caffe_layers import channel_response_norm, running_norm
from strop.formats.tengine.read.registry import Call, lowers
from strop.ir.graph import Value
from strop.ir.types import F32, I32, Quantization

UNUSED_AXIS = -2


def real_bias(b: GraphBuilder, x: Value, weights: Value, bias: Value | None) -> Value | None:
    """An integer bias has the scale of the products that it is added to."""
    if bias is None or bias.dtype != I32:
        return bias
    if not (x.quantization and weights.quantization):
        raise ModelError("its bias is int32, so its input and its weights must be quantized")
    if x.quantization.axis is not None:
        raise ModelError("its bias is int32, so its input must have only one scale")
    q = Quantization.of(x.quantization.scale * weights.quantization.scale, 0, 0)
    return b.constant(b.array(bias, "the bias").ravel(), quantization=q)


@lowers("FullyConnected", "outputs")
def _fully_connected(b: GraphBuilder, n: Call, x: Value, weights: Value, bias: Value | None = None) -> Value:
    """The result keeps the input's rank."""
    matrix = b.flatten(weights) if weights.shape[:1] == (n["outputs"],) else b.transpose(b.flatten(weights), [1, 0])
    if matrix.shape[0] != n["outputs"]:
        raise ModelError(f"the weights {weights.type} do not give {n['outputs']} outputs")
    return b.unsqueeze(b.dense(b.flatten(x), matrix, real_bias(b, x, weights, bias)), range(2, x.rank))


@lowers("MatMul")
def _matmul(b: GraphBuilder, n: Call, x: Value, y: Value) -> Value:
    return x @ y


@lowers("Gemm", "alpha:float beta:float transpose_a transpose_b")
def _gemm(b: GraphBuilder, n: Call, x: Value, y: Value, addend: Value | None = None) -> Value:
    x, y = (b.transpose(m, [1, 0]) if n[flag] else m for m, flag in ((x, "transpose_a"), (y, "transpose_b")))
    product = x @ y * float(n["alpha"])
    return product + addend * float(n["beta"]) if addend else product


@lowers("BatchNorm", "rescale:float epsilon:float caffe")
def _batch_norm(b: GraphBuilder, n: Call, x: Value, gamma: Value, beta: Value, mean: Value, variance: Value) -> Value:
    """In Caffe's flavour, gamma and beta only hold their places."""
    return running_norm(b, x, [mean, variance], n["rescale"], n["epsilon"], [] if n["caffe"] else [gamma, beta])


@lowers("Scale", "", "axis axes bias")  # Tengine reads none of them
def _scale(b: GraphBuilder, n: Call, x: Value, gamma: Value, beta: Value | None = None) -> Value:
    return b.scale(x, gamma, beta)


@lowers("LRN", "size alpha:float beta:float region k:float", "+ bias:float onnx:bool")
def _local_response_norm(b: GraphBuilder, n: Call, x: Value) -> Value:
    if n["region"]:
        raise UnsupportedError("Tengine normalises only across channels")
    return channel_response_norm(b, x, n["size"], n["alpha"], n["beta"], n["k"])


@lowers("Normalize", "across_spatial channel_shared")
def _normalize(b: GraphBuilder, n: Call, x: Value, factor: Value) -> Value:
    if n["across_spatial"] or n["channel_shared"]:
        raise UnsupportedError("Tengine normalises only each pixel, with a scale for each channel")
    return b.scale(x / b.map("sqrt", b.sum(x * x, 1, keep=True)), factor)


@lowers("Softmax LogSoftmax", "axis")
def _softmax(b: GraphBuilder, n: Call, x: Value) -> Value:
    return (b.softmax if n.type == "Softmax" else b.log_softmax)(b.dequantize(x), n["axis"])


@lowers("Reduction", "a b c d type keep")
def _reduction(b: GraphBuilder, n: Call, x: Value) -> Value:
    x, axes = b.cast(b.dequantize(x), F32), [axis for axis in n.each("a b c d") if axis != UNUSED_AXIS] or None

    def total(terms: Value) -> Value:
        return b.sum(terms, axes, keep=True)

    def peak() -> Value:
        return b.reduce("max", x, axes, keep=True)

    kinds: list[Callable[[], Value]] = [
        lambda: total(x),
        lambda: b.mean(x, axes, keep=True),
        lambda: total(abs(x)),
        lambda: total(x * x),
        peak,
        lambda: b.reduce("min", x, axes, keep=True),
        lambda: b.reduce("mul", x, axes, keep=True),
        lambda: total(abs(x)),
        lambda: b.map("sqrt", total(x * x)),
        lambda: b.map("log", total(x)),
        lambda: b.map("log", total(b.map("exp", x - peak()))) + peak(),
    ]
    y = n.choice("type", dict(enumerate(kinds)))()
    y = y if n["keep"] else b.squeeze(y, axes or range(x.rank))
    return y if y.rank else y[None]
