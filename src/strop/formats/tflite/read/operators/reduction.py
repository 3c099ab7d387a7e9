"""Reductions, running sums and normalisations."""

import functools
from typing import Literal

from strop.builder import GraphBuilder
from strop.builder.images import neighbourhood_sums
from strop.formats.tflite.read.operators.convolution import windows_of
from strop.formats.tflite.read.operators.layers import activated, plain
from strop.formats.tflite.read.registry import Node, lowers
from strop.ir.dims import maximum, product
from strop.ir.graph import Value
from strop.ir.types import I64, is_integer
from strop.ops.indexing import Combine

_COMBINES: dict[str, Combine] = {
    "SUM": "add",
    "REDUCE_PROD": "mul",
    "REDUCE_MIN": "min",
    "REDUCE_MAX": "max",
    "REDUCE_ALL": "min",
    "REDUCE_ANY": "max",
}
_WINDOW_COMBINES = {1: "add", 2: "mul", 3: "min", 4: "max", 5: "and", 6: "or"}
_EXTREMES: dict[str, Literal["min", "max"]] = {"ARG_MIN": "min", "ARG_MAX": "max"}


def _axes(n: Node) -> list[int]:
    return n.ints(1, "the axes") if n[0].rank else []


@lowers(*_COMBINES)
def _reduce(b: GraphBuilder, n: Node) -> Value:
    return b.reduce(_COMBINES[n.operator.name], n[0], _axes(n), keep=n.options["keepDims"])


@lowers("MEAN")
def _mean(b: GraphBuilder, n: Node) -> Value:
    x, keep = n[0], n.options["keepDims"]
    if x.quantization or not is_integer(x.dtype):
        return b.mean(x, _axes(n), keep=keep)
    total = b.sum(b.cast(x, I64), _axes(n), keep=keep)  # a narrow sum would wrap
    return b.cast(total / maximum(product(x.shape[a] for a in {a % x.rank for a in _axes(n)}), 1), x.dtype)


@lowers(*_EXTREMES)
def _arg_reduce(b: GraphBuilder, n: Node) -> Value:
    return b.cast(b.arg_reduce(_EXTREMES[n.operator.name], plain(b, n[0]), n.axis(1)), n.output.dtype)


@lowers("CUMSUM")
def _cumsum(b: GraphBuilder, n: Node) -> Value:
    return b.cumulate("add", n[0], n.axis(1), exclusive=n.options["exclusive"], reverse=n.options["reverse"])


@lowers("SOFTMAX")
def _softmax(b: GraphBuilder, n: Node) -> Value:
    return b.softmax(n[0] if n.options["beta"] == 1 else n[0] * n.options["beta"])


@lowers("LOG_SOFTMAX")
def _log_softmax(b: GraphBuilder, n: Node) -> Value:
    return b.log_softmax(n[0])


@lowers("L2_NORMALIZATION")
def _l2_normalization(b: GraphBuilder, n: Node) -> Value:
    length = b.map("sqrt", b.sum(n[0] * n[0], -1, keep=True))
    return activated(b, n, n[0] / b.clip(length, 1e-6))


@lowers("LOCAL_RESPONSE_NORMALIZATION")
def _local_response_normalization(b: GraphBuilder, n: Node) -> Value:
    x, radius = n.ranked(0, 4), n.options["radius"]
    total = neighbourhood_sums(b, x * x, 3, 2 * radius + 1)
    return x * b.map("pow", total * n.options["alpha"] + n.options["bias"], -n.options["beta"])


@lowers("INSTANCE_NORM")
def _instance_norm(b: GraphBuilder, n: Node) -> Value:
    """Images are channels-last, but rank 3 is [batch, channels, length]."""
    x = n.ranked(0, 3, 4)
    channels, space = (3, [1, 2]) if x.rank == 4 else (1, [2])
    gamma, beta = (b.along(n[i], channels, x.rank) for i in (1, 2))
    return activated(b, n, b.normalize(x, space, epsilon=n.options["epsilon"]) * gamma + beta)


@lowers("RMS_NORM")
def _rms_norm(b: GraphBuilder, n: Node) -> Value:
    y = b.normalize(n[0], epsilon=n.options["epsilon"], centre=False) * n[1]
    return y + beta if (beta := n.optional(2)) else y


@lowers("REDUCE_WINDOW")
def _reduce_window(b: GraphBuilder, n: Node) -> Value:
    """A window is a box, so it is combined one axis at a time."""
    x, combine = n[0], n.choice("reduceFunction", _WINDOW_COMBINES)
    sizes, strides, dilations = (n.ints(i, "a window", x.rank) for i in (2, 3, 4))
    for axis, w in enumerate(windows_of(sizes, strides, dilations)):
        count = maximum(w.count(x.shape[axis]), 0)
        taps = [b.narrow(x, axis, tap * w.dilation, count, w.stride) for tap in range(w.size)]
        x = functools.reduce(functools.partial(b.map, combine), taps)
    return b.map(combine, x, b.reshape(n[1], ()))
