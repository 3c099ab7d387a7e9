"""Reads channels-first images at fractional places which data decides."""

import math
from collections.abc import Sequence
from typing import Literal

from strop.builder import GraphBuilder
from strop.builder.control import Step
from strop.builder.images import channels_first, channels_last
from strop.builder.rearranging import step_of
from strop.builder.resizing import cubic_weight
from strop.errors import ModelError
from strop.ir import dims
from strop.ir.dims import Dim, product
from strop.ir.graph import Value
from strop.ir.types import F32, I64, is_float
from strop.ops.spatial import Window

# What lies outside the image. A reflection is about the centres of the last pixels, or about their outer edges.
Outside = Literal["zeros", "border", "centres", "edges"]

Pooling = Literal["mean", "largest sample", "largest term"]


def _reflected(b: GraphBuilder, place: Value, length: Dim, outside: Outside) -> Value:
    if outside not in ("centres", "edges"):
        return place
    low, span = (0.0, dims.maximum(length - 1, 1)) if outside == "centres" else (-0.5, length)
    return span - abs((place - low) % (2 * span) - span) + low


def _weighted_taps(
    b: GraphBuilder, images: Value, which: Value, places: Sequence[Value], taps: int, outside: Outside
) -> Value:
    """[..., taps on each axis, channels], whose sum over the taps is the channels-last image `which` at `places`."""
    if (rank := len(places)) != images.rank - 2:
        raise ModelError(f"places with {rank} coordinates do not suit images with {images.rank - 2} spatial axes")
    spread = list(range(-rank, 0))
    index, weight, inside = b.unsqueeze(which, spread), b.tensor(1, images.dtype), b.tensor(True)
    for axis, (place, length) in enumerate(zip(places, images.shape[1:-1], strict=True)):
        place = b.unsqueeze(place, spread)
        if taps == 1:
            tap = b.map("round", _reflected(b, place, length, outside))
        else:
            tap = b.map("floor", place) + b.along(b.iota(taps, place.dtype) + (1 - taps // 2), axis, rank)
            distance = abs(tap - place)
            weight *= b.cast(cubic_weight(b, distance, -0.75) if taps == 4 else 1 - distance, images.dtype)
            tap = _reflected(b, tap, length, outside)
        if outside == "zeros":
            inside &= (tap >= 0) & (tap < length)
        index = index * length + b.clip(b.cast(tap, I64), 0, length - 1)
    pixels = b.gather(b.reshape(images, [product(images.shape[:-1]), images.shape[-1]]), index)
    return b.where(inside[..., None], pixels * weight[..., None], 0)


def _sampled(
    b: GraphBuilder, images: Value, which: Value, places: Sequence[Value], taps: int, outside: Outside
) -> Value:
    """[..., channels]: the channels-last image `which` at `places`."""
    return b.sum(_weighted_taps(b, images, which, places, taps, outside), range(-len(places) - 1, -1))


def grid_sampled(b: GraphBuilder, x: Value, grid: Value, taps: int, padding: str, *, aligned: bool) -> Value:
    """`taps` is 1, 2 or 4 for nearest, linear or cubic. `padding` is "zeros", "border" or "reflection"."""
    with b.rules() as rules:
        rules.require(grid.rank == x.rank, f"the grid {grid.type} does not suit {x.type}")
        rules.equal(grid.shape[-1], x.rank - 2, "the numbers of the grid's coordinates and of spatial axes")
        rules.equal(grid.shape[0], x.shape[0], "the batches of the grid and of the images")
    outsides: dict[str, Outside] = {"zeros": "zeros", "border": "border"}
    outside = outsides.get(padding, "centres" if aligned else "edges")
    shares = [b.widened(grid)[..., -1 - axis] + 1 for axis in range(x.rank - 2)]
    places = [s / 2 * (n - 1) if aligned else (s * n - 1) / 2 for s, n in zip(shares, x.shape[2:], strict=True)]
    images = channels_last(b, b.widened(x) if is_float(x.dtype) else b.cast(x, F32))
    y = _sampled(b, images, b.positions(grid.shape[:-1], 0), places, taps, outside)
    return b.restore_type(channels_first(b, y), x.dtype)


def deformed_convolution(
    b: GraphBuilder,
    x: Value,
    weights: Value,
    offsets: Value,
    mask: Value | None,
    windows: Sequence[Window],
    grouping: tuple[int, int],
    *,
    fading: bool = True,
) -> Value:
    """`grouping` counts the groups of the weights and of the offsets. Without `fading`, the image ends abruptly."""
    (batch, channels, *space), sizes, counts = x.shape, [w.size for w in windows], offsets.shape[2:]
    rank, taps, (groups, sets) = len(sizes), math.prod(sizes), grouping
    images = channels_last(b, b.reshape(b.widened(x), [batch * sets, channels // sets, *space]))
    offsets = b.reshape(b.widened(offsets), [batch * sets, *sizes, rank, *counts])
    grid, places = [batch * sets, *sizes, *counts], []
    for axis, w in enumerate(windows):
        plain = b.positions(grid, 1 + axis) * w.dilation + b.positions(grid, 1 + rank + axis) * w.stride - w.before
        places.append(b.cast(plain, offsets.dtype) + step_of(b, offsets, axis, 1 + rank))
    columns = _sampled(b, images, b.positions(grid, 0), places, 2, "zeros" if fading else "border")
    for place, length in () if fading else zip(places, space, strict=True):
        columns = b.where(((place >= 0) & (place < length))[..., None], columns, 0)
    if mask:
        columns *= b.reshape(b.widened(mask), [*grid, 1])
    columns = b.move_axis(b.reshape(columns, [batch, sets, taps, product(counts), channels // sets]), -1, 2)
    columns = b.reshape(columns, [batch, groups, channels // groups * taps, product(counts)])
    y = b.reshape(b.widened(weights), [groups, -1, columns.shape[2]]) @ columns
    return b.restore_type(b.reshape(y, [batch, weights.shape[0], *counts]), x.dtype)


def regions_aligned(
    b: GraphBuilder,
    x: Value,
    corners: Value,
    image_indices: Value,
    cells: Sequence[int],
    samples_per_cell: int,
    pooling: Pooling,
    *,
    thin: bool,
) -> Value:
    """RoIAlign, with corners in pixels. Without `thin`, a region is at least one pixel wide and high."""
    images = channels_last(b, b.widened(x))

    def pooled(index: Dim) -> Step:
        corner, places, inside = step_of(b, corners, index), [], b.tensor(True)
        for axis, (count, length) in enumerate(zip(cells, x.shape[2:], strict=True)):
            start, extent = corner[1 - axis], corner[3 - axis] - corner[1 - axis]
            cell = (extent if thin else b.clip(extent, 1)) / count
            samples = samples_per_cell or b.dims(b.cast(b.relu(b.map("ceil", cell)), I64), low=0)[0]
            within = (b.along(b.iota(samples, cell.dtype), 2 + axis, 4) + 0.5) * cell / samples
            place = start + b.along(b.iota(count, cell.dtype), axis, 4) * cell + within
            inside &= (place >= -1) & (place <= length)
            places.append(b.clip(place, 0, length - 1))
        which = b.cast(step_of(b, image_indices, index), I64)
        taps = b.where(inside[..., None, None, None], _weighted_taps(b, images, which, places, 2, "border"), 0)
        total = product(taps.shape[2:4])
        if pooling == "mean":
            return Step([], [b.sum(taps, [2, 3, 4, 5]) / dims.maximum(total, 1)])
        taps = b.sum(taps, [4, 5], keep=True) if pooling == "largest sample" else taps
        return Step([], [b.where(b.tensor(total) > 0, b.reduce("max", taps, [2, 3, 4, 5]), 0)])

    return b.restore_type(channels_first(b, b.loop(pooled, [], limit=corners.shape[0])[0]), x.dtype)


def regions_pooled(b: GraphBuilder, x: Value, regions: Value, cells: Sequence[int], scale: float) -> Value:
    """The maximum in each cell of each region, which is (image, x0, y0, x1, y1)."""
    scaled = b.cast(regions[:, 1:], F32) * scale
    corners = b.map("sign", scaled) * b.map("floor", abs(scaled) + 0.5)

    images = channels_last(b, x)

    def pooled(index: Dim) -> Step:
        corner, pixel, filled = step_of(b, corners, index), b.cast(step_of(b, regions, index)[0], I64), b.tensor(True)
        for axis, (count, length) in enumerate(zip(cells, x.shape[2:], strict=True)):
            start, cell = corner[1 - axis], b.clip(corner[3 - axis] - corner[1 - axis] + 1, 1) / count
            which = b.along(b.iota(count, F32), axis, 4)
            ends = b.map("floor", which * cell), b.map("ceil", (which + 1) * cell)
            first, stop = (b.clip(b.cast(start + end, I64), 0, length) for end in ends)
            (largest,) = b.dims(b.relu(b.reduce("max", stop - first)), low=0)
            place = b.map(
                "min", first + b.along(b.iota(largest), 2 + axis, 4), stop - 1
            )  # smaller cells repeat a pixel
            pixel, filled = pixel * length + b.relu(place), filled & (stop > first)
        pixels = b.gather(b.reshape(images, [product(images.shape[:-1]), x.shape[1]]), pixel)
        return Step([], [b.where(filled[..., 0], b.reduce("max", pixels, [2, 3]), 0)])

    return channels_first(b, b.loop(pooled, [], limit=regions.shape[0])[0])


def regions_cropped(b: GraphBuilder, x: Value, regions: Value, cells: Sequence[int]) -> Value:
    """Each region resized from corner to corner, with zeros outside the image. Corners are fractions of its sides."""
    places, inside = [], b.tensor(True)
    for axis, (count, length) in enumerate(zip(cells, x.shape[2:], strict=True)):
        start, end = (regions[:, column - axis, None, None] for column in (2, 4))
        share = b.along(b.iota(count, regions.dtype) / (count - 1) if count > 1 else 0.5, 1 + axis, 3)
        places.append((start * (1 - share) + end * share) * (length - 1))
        inside &= (places[-1] >= 0) & (places[-1] <= length - 1)
    samples = _sampled(b, channels_last(b, x), b.cast(regions[:, 0, None, None], I64), places, 2, "border")
    return channels_first(b, b.where(inside[..., None], samples, 0))
