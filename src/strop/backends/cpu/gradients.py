"""The rewrites that put the gradients of weights on their kernels."""

import math

from strop.backends.convolutions import padded_apart
from strop.backends.cpu.codegen.target import Target
from strop.backends.cpu.kernels import winograd
from strop.backends.cpu.kernels.filter_gradient import PartialSums
from strop.backends.cpu.winograd import choose_tiling, suits
from strop.ir import dims
from strop.ir.graph import Value
from strop.ir.types import F32, F64
from strop.ops.gradients import FilterGradient
from strop.ops.linear import MatMul
from strop.ops.movement import Transpose
from strop.ops.spatial import Conv, Window
from strop.passes.engine import Rewriter

_LEAST_DEPTH, _LEAST_SIDE = 96, 16  # of a product that gains by the kernel
_SMALL_RESULT = 1 << 17  # elements; it has too few blocks for the threads
_MOST_PARTS, _LEAST_PART = 16, 512  # pixels


def _summed(b: Rewriter, windows: tuple[Window, ...], groups: int, x: Value, g: Value, target: Target) -> Value:
    size = math.prod(w.size for w in windows) * dims.typical(x.shape[-1] // groups * g.shape[-1])
    parts = min(dims.typical(dims.product(g.shape[:-1])) // _LEAST_PART, _MOST_PARTS)
    parts = 1 << (parts.bit_length() - 1) if parts and size <= _SMALL_RESULT and not target.frugal else 1
    sums = b.add(PartialSums(windows, groups, parts), x, g)
    return b.sum(sums, 0) if parts > 1 else b.squeeze(sums, 0)


def filter_gradient(b: Rewriter, op: FilterGradient, x: Value, g: Value, target: Target) -> Value:
    channels = dims.known((x.shape[-1], g.shape[-1]))
    if not channels or 0 in (*x.shape, *g.shape):
        return op.expand(b, x, g)
    lanes = target.lanes(x.dtype)
    may_tile = suits(op) and x.dtype == F32 and not target.frugal
    if may_tile and (tile := choose_tiling(g.shape[:-1], channels[0], channels[1], lanes, trained=True)):
        return _by_tiles(b, op, x, g, tile)
    if op.groups == 1 and channels[0] < lanes:  # without padding, a row of taps is copied as one
        bare, x = padded_apart(b, Conv(op.windows), x, 0)
        return _summed(b, bare.windows, 1, x, g, target)
    return _summed(b, op.windows, op.groups, x, g, target)


def _by_tiles(b: Rewriter, op: FilterGradient, x: Value, g: Value, tile: int) -> Value:
    pixels, inputs, outputs, side = g.shape[:-1], x.shape[-1], g.shape[-1], tile + 2
    image = b.add(winograd.TrainingTiles(tile, pixels, "image", tuple(w.before for w in op.windows)), x)
    sums = b.transpose(image, [0, 2, 1]) @ b.add(winograd.TrainingTiles(tile, pixels, "gradient"), g)
    by_input = b.transpose(b.reshape(sums, [side, side, inputs, outputs]), [2, 0, 1, 3])
    return b.reshape(b.add(winograd.TrainingTiles(tile, (inputs, 1, 1), "sums"), by_input), [3, 3, inputs, outputs])


def deep_product(b: Rewriter, op: MatMul, left: Value, right: Value, target: Target) -> Value | None:
    """aᵀ × b over many rows, as a dense layer's gradient is."""
    swap = Transpose((*range(left.rank - 2), left.rank - 1, left.rank - 2))
    if left.op != swap or right.op == swap or right.data is not None or left.dtype not in (F32, F64):
        return None
    *batch, rows, depth = left.shape
    sides = dims.known((*batch, rows, right.shape[-1]))
    if not sides or 0 in sides or min(sides[-2:]) < _LEAST_SIDE or right.shape[:-1] != (*batch, depth):
        return None
    if dims.typical(depth) < _LEAST_DEPTH:
        return None
    count = dims.product(batch)
    x, g = (b.reshape(y, [count, depth, y.shape[-1]]) for y in (left.operands[0], right))
    sums = _summed(b, (Window(1),), 1, x, g, target) if count == 1 else b.add(PartialSums((Window(1),), 1, count), x, g)
    return b.reshape(sums, [*batch, *sides[-2:]])
