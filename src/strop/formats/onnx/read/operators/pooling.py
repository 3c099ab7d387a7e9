"""Pooling and unpooling."""

import functools
from collections.abc import Sequence

from strop.builder import GraphBuilder, images
from strop.builder.images import channels_first, channels_last
from strop.builder.windows import rounded_to_zero, rounded_up
from strop.formats.common.registry import check_rank
from strop.formats.onnx.read.operators.convolution import stated_windows, windows_over
from strop.formats.onnx.read.registry import Node, counted, operator
from strop.ir.dims import Dim, product
from strop.ir.graph import Value
from strop.ir.types import I64
from strop.ops.spatial import Window


def _windows(node: Node, x: Value) -> tuple[list[Window], list[tuple[Dim, Dim]]]:
    """The windows over a channels-last image, and how much of what they overhang is padding."""
    windows = windows_over(node, node["kernel_shape"], x.shape[1:-1])
    padding = [(w.before, w.after) for w in windows]
    if node.get("ceil_mode"):
        windows = [rounded_up(w, n) for w, n in zip(windows, x.shape[1:], strict=False)]
        return windows, padding
    windows = [rounded_to_zero(w, n) for w, n in zip(windows, x.shape[1:], strict=False)]
    if node.version < 19:  # then ONNX Runtime counts this overhang as padding
        padding = [(w.before, w.after) for w in windows]
    return windows, padding


def averaged(b: GraphBuilder, node: Node, x: Value) -> Value:
    """Of a channels-last image."""
    windows, padding = _windows(node, x)
    if node.op == "QLinearAveragePool":  # which counts a last window's overhang as padding too
        padding = [(w.before, w.after) for w in windows]
    return b.average_pool(x, windows, counted=padding if node.get("count_include_pad") else None)


@operator("AveragePool")
def average_pool(b: GraphBuilder, node: Node, x: Value) -> Value:
    return channels_first(b, averaged(b, node, channels_last(b, x)))


@operator("MaxPool")
def max_pool(b: GraphBuilder, node: Node, x: Value) -> tuple[Value, ...]:
    image = channels_last(b, x)
    windows, _ = _windows(node, image)
    y = channels_first(b, b.pool("max", image, windows))
    return (y, _places_of_maxima(b, node, x, y, windows)) if node.wants(1) else (y,)


@operator("com.microsoft.NhwcMaxPool", ranks="3+")
def max_pool_channels_last(b: GraphBuilder, node: Node, x: Value) -> Value:
    return b.pool("max", x, _windows(node, x)[0])


def _places_of_maxima(b: GraphBuilder, node: Node, x: Value, y: Value, windows: Sequence[Window]) -> Value:
    """The position in the flattened input of the first maximum under each window."""
    lengths, first = x.shape[2:], images.places_of_maxima(b, x, y, windows)
    if node.get("storage_order"):
        coordinates = (first // product(lengths[i + 1 :]) % n * product(lengths[:i]) for i, n in enumerate(lengths))
        first = functools.reduce(Value.__add__, coordinates)
    return (b.positions(y.shape, 0) * x.shape[1] + b.positions(y.shape, 1)) * product(lengths) + first


@operator("MaxUnpool")
def max_unpool(b: GraphBuilder, node: Node, x: Value, indices: Value, output_shape: Value | None = None) -> Value:
    windows = stated_windows(node, node["kernel_shape"])
    check_rank(x, str(len(windows) + 2), "the input")
    lengths = [(n - 1) * w.stride + w.span - w.before - w.after for w, n in zip(windows, x.shape[2:], strict=True)]
    shape = b.dims(output_shape, low=0) if output_shape else (*x.shape[:2], *lengths)
    counted(shape, x.rank, "sizes of the output")
    flat = b.scatter_nd(b.full([product(shape)], 0, x.dtype), b.cast(indices, I64)[..., None], x)
    return b.reshape(flat, shape)


@operator("LpPool", "GlobalLpPool")
def lp_pool(b: GraphBuilder, node: Node, x: Value) -> Value:
    p = node.get("p", 2)
    powers = abs(channels_last(b, b.widened(x))) ** p
    if node.op == "LpPool":
        total = b.pool("add", powers, _windows(node, powers)[0])
    else:
        total = b.sum(powers, range(1, x.rank - 1), keep=True)
    return b.restore_type(channels_first(b, total ** (1 / p)), x.dtype)


@operator("GlobalAveragePool")
def global_average_pool(b: GraphBuilder, node: Node, x: Value) -> Value:
    return channels_first(b, b.mean(channels_last(b, x), range(1, x.rank - 1), keep=True))


@operator("GlobalMaxPool")
def global_max_pool(b: GraphBuilder, node: Node, x: Value) -> Value:
    return channels_first(b, b.reduce("max", channels_last(b, x), range(1, x.rank - 1), keep=True))
