"""Layers of Caffe that Tengine took over. Images are channels-first."""

from collections.abc import Sequence
from itertools import pairwise

from strop.builder import GraphBuilder
from strop.builder.images import neighbourhood_sums
from strop.builder.movement import axis_of
from strop.builder.windows import whole
from strop.errors import ModelError
from strop.ir.dims import Dim
from strop.ir.graph import Value
from strop.ops.spatial import Window


def pooled(b: GraphBuilder, x: Value, windows: Sequence[Window], *, average: bool, count_padding: bool = True) -> Value:
    """An average counts as much padding after an axis as there is before it, and no overhang beyond that."""
    if empty := [w for w in windows if isinstance(w.before, int) and w.before >= w.size]:
        raise ModelError(f"a window of {empty[0].size} must be larger than its padding of {empty[0].before}")
    image, counted = b.move_axis(x, 1, -1), [(w.before, w.before) for w in windows] if count_padding else None
    y = b.average_pool(image, windows, counted=counted) if average else b.pool("max", image, windows)
    return b.move_axis(y, -1, 1)


def channel_response_norm(b: GraphBuilder, x: Value, size: int, alpha: float, beta: float, k: float) -> Value:
    image, reach = b.move_axis(x, 1, -1), whole(size, "the window's size", 1) // 2
    total = neighbourhood_sums(b, image * image, -1, 2 * reach + 1)
    return b.move_axis(image * (total * (alpha / size) + k) ** -beta, -1, 1)


def running_norm(
    b: GraphBuilder, x: Value, sums: Sequence[Value], count: float, epsilon: float, affine: Sequence[Value] = ()
) -> Value:
    """A batch norm whose mean and variance are stored multiplied by `count`."""
    mean, variance = (total * (1 / count if count else 0) for total in sums)
    factor, bias = affine or (None, None)
    return b.batch_norm(x, factor, bias, mean, variance, epsilon=epsilon)


def shuffled_channels(b: GraphBuilder, x: Value, groups: int) -> Value:
    channels = x.shape[axis_of(1, x.rank)] // whole(groups, "the number of groups", 1)
    return b.reshape(b.move_axis(b.reshape(x, [x.shape[0], groups, channels, *x.shape[2:]]), 1, 2), x.shape)


def cut_at(b: GraphBuilder, x: Value, axis: int, points: Sequence[int], parts: int) -> list[Value]:
    """Into equal parts, if there are no points."""
    if not points:
        return b.split(x, parts, axis)
    if len(points) != parts - 1:
        raise ModelError(f"{parts} outputs need {parts - 1} slice points, got {len(points)}")
    ends: list[Dim] = [0, *points, x.shape[axis_of(axis, x.rank)]]
    return [b.narrow(x, axis, start, stop - start) for start, stop in pairwise(ends)]


def cropped(b: GraphBuilder, x: Value, shape: Sequence[Dim], offsets: Sequence[Dim]) -> Value:
    """The last axes, one for each offset, cut to their sizes in `shape`."""
    if len(shape) != x.rank:
        raise ModelError(f"{x.type} cannot be cropped to a shape of {len(shape)} axes")
    for axis, offset in enumerate(offsets, x.rank - len(offsets)):
        x = b.narrow(x, axis, offset, shape[axis])
    return x
