"""Pooling."""

import math

from strop.builder import GraphBuilder, images
from strop.builder.images import channels_first, channels_last
from strop.builder.movement import axis_of
from strop.builder.windows import rounded_up
from strop.formats.openvino.read.operators.convolution import windows_over
from strop.formats.openvino.read.registry import Node, operator
from strop.ir.dims import Dim, maximum, product
from strop.ir.graph import Value
from strop.ops.spatial import Window


def _windows(n: Node, x: Value) -> tuple[list[Window], bool]:
    """The windows, and whether they had padding before rounding up made them overhang."""
    if n.opset < (8 if n.type == "MaxPool" else 16):  # an attribute that these revisions do not read
        n = n.recast(n.type, n.opset, {"dilations": ""})
    windows = windows_over(n, n.integers("kernel"), x.shape[2:])
    padded = any(w.before or w.after for w in windows)
    if (rounding := n.keyword("rounding_type", "floor", "ceil", "ceil_torch")) != "floor":
        pairs = zip(windows, x.shape[2:], strict=True)
        windows = [rounded_up(w, length, start_inside=rounding == "ceil_torch") for w, length in pairs]
    return windows, padded


@operator("AvgPool", ranks="3+")
def average_pool(b: GraphBuilder, n: Node, x: Value) -> Value:
    """Where there is padding and it counts, OpenVINO counts a last window's overhang with it."""
    windows, padded = _windows(n, x)
    counts = padded and not n.flag("exclude-pad", n.flag("exclude_pad"))
    counted = [(w.before, w.after) for w in windows] if counts else None
    return channels_first(b, b.average_pool(channels_last(b, x), windows, counted=counted))


@operator("MaxPool", ranks="3+")
def max_pool(b: GraphBuilder, n: Node, x: Value) -> list[Value]:
    windows, _ = _windows(n, x)
    y = channels_first(b, b.pool("max", channels_last(b, x), windows))
    if 1 not in n.layer.read:
        return [y]
    planes = b.positions(y.shape, 0) * x.shape[1] + b.positions(y.shape, 1)
    flat = planes * product(x.shape[2:]) + images.places_of_maxima(b, x, y, windows)
    counted = product(x.shape[axis_of(n.integer("axis", 0), x.rank) :])
    return [y, b.cast(flat % maximum(counted, 1), n.element_type("index_element_type", "i64"))]


def _cells(b: GraphBuilder, length: Dim, count: Dim) -> Value:
    """[length, count]: whether each element belongs to each of the cells that cover an axis."""
    place, cell = b.iota(length)[:, None], b.iota(count)
    return ((place + 1) * count > cell * length) & (place * count < (cell + 1) * length)


def _even_windows(x: Value, counts: tuple[Dim, ...]) -> list[Window] | None:
    """Cells that do not overlap are plain pooling."""
    sizes = [length // maximum(count, 1) for length, count in zip(x.shape[2:], counts, strict=True)]
    whole = [
        s for s, c, length in zip(sizes, counts, x.shape[2:], strict=True) if isinstance(s, int) and s * c == length
    ]
    return [Window(size, size) for size in whole] if len(whole) == len(counts) else None


@operator("AdaptiveAvgPool", ranks="3+")
def adaptive_average_pool(b: GraphBuilder, n: Node, x: Value, size: Value) -> Value:
    counts = n.sizes(size, low=1, count=x.rank - 2)
    if counts == (1,) * (x.rank - 2):
        return channels_first(b, b.mean(channels_last(b, x), range(1, x.rank - 1), keep=True))
    if windows := _even_windows(x, counts):
        return channels_first(b, b.average_pool(channels_last(b, x), windows))
    for length, count in zip(x.shape[2:], counts, strict=True):  # each round pools the first axis, and puts it last
        members = b.cast(_cells(b, length, count), x.dtype)
        x = b.move_axis(x, 2, -1) @ (members / b.sum(members, 0))
    return x


@operator("AdaptiveMaxPool", ranks="3+")
def adaptive_max_pool(b: GraphBuilder, n: Node, x: Value, size: Value) -> list[Value]:
    area = product(x.shape[2:])
    places = b.expand(b.reshape(b.iota(area), x.shape[2:]), x.shape)
    for length, count in zip(x.shape[2:], n.sizes(size, low=1, count=x.rank - 2), strict=True):
        members = _cells(b, length, count)
        under, places = (b.move_axis(v, 2, -1)[..., None] for v in (x, places))
        x = b.reduce("max", b.where(members, under, -math.inf), -2)
        places = b.reduce("min", b.where(members & ~(under < x[..., None, :]), places, area), -2)
    return [x, b.cast(places, n.element_type("index_element_type", "i64"))]
