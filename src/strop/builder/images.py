"""Convolution and pooling for the formats whose images are channels-first."""

import itertools
import math
from collections.abc import Sequence

from strop.builder import GraphBuilder
from strop.errors import ModelError
from strop.ir import dims
from strop.ir.dims import Dim, product
from strop.ir.graph import Value
from strop.ops.spatial import Window

_MOST_SHIFTED = 32  # taps


def channels_last(b: GraphBuilder, x: Value) -> Value:
    return b.move_axis(x, 1, -1)


def channels_first(b: GraphBuilder, x: Value) -> Value:
    return b.move_axis(x, -1, 1)


def filter_size(b: GraphBuilder, weights: Value) -> tuple[int, ...]:
    sizes = tuple(b.assume(size, "the size of the filter") for size in weights.shape[2:])
    if min(sizes, default=0) < 1:
        raise ModelError(f"the weights {weights.type} hold no filter")
    return sizes


def transposed_filters(b: GraphBuilder, weights: Value, groups: int) -> Value:
    """Weights [inputs, outputs / groups, *window] as `convolve_transposed` takes them."""
    return b.grouped_by_output(b.transpose(weights, [*range(2, weights.rank), 0, 1]), groups)


def neighbourhood_sums(b: GraphBuilder, x: Value, axis: int, size: int) -> Value:
    """Each element's sum with its neighbours along an axis, as local response norms take it."""
    rows, window = b.move_axis(x, axis, -1), Window(size, before=(size - 1) // 2, after=size // 2)
    sums = b.pool("add", b.reshape(rows, [product(rows.shape[:-1]), x.shape[axis], 1]), [window])
    return b.move_axis(b.reshape(sums, rows.shape), -1, axis)


def columns_to_image(b: GraphBuilder, x: Value, lengths: Sequence[Dim], windows: Sequence[Window]) -> Value:
    """Adds up blocks [batch, channels × window, positions] where they overlap."""
    if len(lengths) != len(windows):
        raise ModelError(f"blocks of {len(windows)} axes do not suit an image of {len(lengths)}")
    blocks = [w.size for w in windows]
    counts = [w.count(length) for w, length in zip(windows, lengths, strict=True)]
    padded = [w.before + length + w.after for w, length in zip(windows, lengths, strict=True)]
    leading = [x.shape[0], x.shape[1] // dims.product(blocks)]
    grid = [*blocks, *counts]
    if math.prod(blocks) <= _MOST_SHIFTED and all(w.stride == 1 for w in windows):
        return _shifted_sum(b, b.reshape(x, [*leading, math.prod(blocks), *counts]), lengths, windows)
    places = [
        b.expand(b.positions(grid, axis) * w.dilation + b.positions(grid, len(blocks) + axis) * w.stride, grid)
        for axis, w in enumerate(windows)
    ]
    updates = b.transpose(b.reshape(x, [*leading, *grid]), [*range(2, 2 + len(grid)), 0, 1])
    image = b.scatter_nd(b.full([*padded, *leading], 0, x.dtype), b.stack(places, -1), updates, combine="add")
    for axis, (w, length) in enumerate(zip(windows, lengths, strict=True)):
        image = b.narrow(image, axis, w.before, length)
    return b.transpose(image, [-2, -1, *range(len(blocks))])


def _shifted_sum(b: GraphBuilder, planes: Value, lengths: Sequence[Dim], windows: Sequence[Window]) -> Value:
    """Without strides, each tap of planes [batch, channels, taps, *positions] adds a shifted copy of itself."""
    terms = []
    for number, tap in enumerate(itertools.product(*(range(w.size) for w in windows))):
        before = [t * w.dilation for w, t in zip(windows, tap, strict=True)]
        after = [w.span - 1 - start for w, start in zip(windows, before, strict=True)]
        terms.append(b.pad(planes[:, :, number], [0, 0, *before], [0, 0, *after]))
    image = b.add_n(terms)
    for axis, (w, length) in enumerate(zip(windows, lengths, strict=True), 2):
        image = b.narrow(image, axis, w.before, length)
    return image


def places_of_maxima(b: GraphBuilder, x: Value, y: Value, windows: Sequence[Window]) -> Value:
    """The position in its flattened plane of x of the first maximum y under each window."""
    lengths, taps = x.shape[2:], [w.size for w in windows]
    grid = [*y.shape[2:], *taps]
    place, inside = b.tensor(0), b.tensor(True)
    for axis, (w, length) in enumerate(zip(windows, lengths, strict=True)):
        index = b.positions(grid, axis) * w.stride + b.positions(grid, len(taps) + axis) * w.dilation - w.before
        place, inside = place * length + b.clip(index, 0, length - 1), inside & (index >= 0) & (index < length)
    place, inside = (b.reshape(b.expand(v, grid), [*y.shape[2:], product(taps)]) for v in (place, inside))
    area = product(lengths)
    under = b.gather(b.reshape(x, [*x.shape[:2], area]), place, 2)
    return b.reduce("min", b.where(inside & ~(under < y[..., None]), place, area), -1)
