"""Turns 3×3 convolutions into Winograd's tiles, where a cost model expects a gain."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from strop.backends.cpu.codegen.target import PAIRS, Target
from strop.backends.cpu.kernels import exact_winograd, winograd
from strop.ir import dims
from strop.ir.dims import Shape
from strop.ir.graph import Value
from strop.ir.types import F32, I16, I32
from strop.ops.gradients import FilterGradient
from strop.ops.linear import MatMul
from strop.ops.movement import Pad
from strop.ops.spatial import Conv
from strop.passes.engine import Rewriter
from strop.passes.ranges import range_of
from strop.schedule.products import Widen

_BYTES_A_CYCLE = 5  # from main memory, where the weights of a large model are
_TILES = (2, 4)


def suits(op: Conv | FilterGradient) -> bool:
    return op.groups == 1 and [(w.size, w.stride, w.dilation) for w in op.windows] == [(3, 1, 1)] * 2


def in_tiles(b: Rewriter, op: Conv, x: Value, w: Value, target: Target) -> Value | None:
    channels = dims.known(w.shape[-2:])
    if not suits(op) or x.data is not None or isinstance(x.op, Widen):
        return None
    pixels = (x.shape[0], *(v.count(size) for v, size in zip(op.windows, x.shape[1:], strict=False)))
    if not channels or 0 in (*channels, *pixels):
        return None
    if x.dtype == F32 and not b.exact:
        return _of_floats(b, op, x, w, pixels, target)
    # A dot-product instruction multiplies bytes twice as fast as the tiles' 16 bits, which leaves them too little gain.
    return _of_integers(b, op, x, w, pixels, target) if x.dtype == I32 and target.dot == PAIRS else None


def _of_floats(b: Rewriter, op: Conv, x: Value, w: Value, pixels: Shape, target: Target) -> Value | None:
    inputs, outputs = map(dims.typical, w.shape[-2:])
    tile = choose_tiling(pixels, inputs, outputs, target.lanes(F32), trained=w.data is None)
    if tile is None or (w.data is not None and not np.isfinite(w.data).all()):
        return None
    image = _padded(b, op, x, pixels, tile)
    if w.data is None:
        weights = b.add(winograd.TrainingTiles(tile, (inputs, 1, 1), "weights"), b.transpose(w, [2, 0, 1, 3]))
    else:
        weights = b.constant(winograd.transformed_weights(w.data, tile))
    products = b.add(winograd.IntoTiles(tile, pixels), image) @ weights
    return b.add(winograd.FromTiles(tile, pixels), products, image, w)


def _of_integers(b: Rewriter, op: Conv, x: Value, w: Value, pixels: Shape, target: Target) -> Value | None:
    if w.data is None:
        return None
    (inputs, outputs), (low, high) = w.data.shape[-2:], range_of(x)
    low, high = min(low, 0), max(high, 0)  # with the padding
    exact = [tile for tile in _TILES if exact_winograd.is_exact(tile, low, high, w.data)]
    # Two inputs take one multiplication, and the bytes of one float.
    tile = choose_tiling(pixels, inputs // 2, outputs, target.lanes(I32), tiles=exact) if exact else None
    if tile is None:
        return None
    into = exact_winograd.IntoExactTiles(tile, pixels, exact_winograd.tile_bounds(tile, low, high))
    tiles = b.add(into, _padded(b, op, b.cast(x, I16), pixels, tile))
    weights = b.cast(b.constant(exact_winograd.transformed_weights(w.data, tile)), I32)
    products = b.verbatim(MatMul(), b.add(Widen(I32), tiles), weights)
    return b.add(exact_winograd.FromExactTiles(tile, pixels), products)


def _padded(b: Rewriter, op: Conv, x: Value, pixels: Shape, tile: int) -> Value:
    """With the convolution's padding, and then to whole tiles."""
    after = [v.after + dims.round_up(count, tile) - count for v, count in zip(op.windows, pixels[1:], strict=True)]
    padding = Pad((0, *(v.before for v in op.windows), 0), (0, *after, 0))
    return b.verbatim(padding, x, b.constant(0, x.dtype)) if any((*padding.before, *after)) else x


def choose_tiling(
    pixels: Shape, inputs: int, outputs: int, lanes: int, *, trained: bool = False, tiles: Iterable[int] = _TILES
) -> int | None:
    """The cheapest tile size, or None if the direct product is about as cheap. Costs are in cycles.

    `trained` weights are transformed, written and read again in each run.
    """
    batch, height, width = map(dims.typical, pixels)
    vectors_in, vectors_out = -(-inputs // lanes), -(-outputs // lanes)

    def product(count: int, rows: int) -> float:
        compute, fetch = count * rows * (inputs + 4) * vectors_out / 2, count * inputs * outputs * 4 / _BYTES_A_CYCLE
        if trained:
            return compute + fetch * (1 if count == 9 else 3)
        return max(compute, fetch) + min(compute, fetch) / 4

    def cost(tile: int) -> float:
        points, count = (tile + 2) ** 2, batch * -(-height // tile) * -(-width // tile)
        return product(points, count) + points * count * (vectors_in + vectors_out) * 5

    if inputs < lanes:
        return None
    best = min(tiles, key=cost)
    return best if cost(best) < 0.8 * product(9, batch * height * width) else None
