"""The last rewrites, which depend on the kernels and the target."""

from __future__ import annotations

import functools
import math

import numpy as np

from strop.backends.cpu import integers
from strop.backends.cpu.codegen.target import Target
from strop.backends.cpu.convolutions import padded_apart
from strop.backends.cpu.kernels import winograd
from strop.ir import dims
from strop.ir.graph import Graph, Value
from strop.ir.types import F32
from strop.ops.linear import MatMul
from strop.ops.movement import Pad
from strop.ops.quantized import Dequantize
from strop.ops.reduction import Reduce, identity
from strop.ops.spatial import Conv, Pool
from strop.passes.engine import Rewriter, RuleSet, rewrite
from strop.schedule.products import is_depthwise, stays_compressed


def prepare(graph: Graph, target: Target) -> Graph:
    for_target = RuleSet()
    for_target.on(Conv, MatMul)(lambda b, op, x, w: integers.narrow_product(b, op, x, w, target))
    if target.frugal:
        return rewrite(graph, RuleSet(for_target, _RULES, integers.CONVERSIONS))
    for_target.on(Conv)(lambda b, op, x, w: _winograd(b, op, x, w, target))
    return rewrite(graph, RuleSet(for_target, _RULES, integers.CONVERSIONS, integers.WIDENING))


_RULES = RuleSet()
_FEW_CHANNELS, _FEW_TAPS = 2, 49
_LONG_ROW, _LARGE_TOTAL = 16, 1 << 15


@_RULES.on(Conv)
def pad_before_a_dense_convolution(b: Rewriter, op: Conv, x: Value, w: Value) -> Value | None:
    """One copy of the image costs little beside the product, and lets a tile span the ends of rows."""
    if is_depthwise(op, w):
        return None
    bare, image = padded_apart(b, op, x, 0)
    return None if bare == op else b.verbatim(bare, image, w)


@_RULES.on(Pool)
def pool_few_channels_by_slices(b: Rewriter, op: Pool, x: Value) -> Value | None:
    """The pooling kernel fills its vectors with channels. The generic loops can fill them along any axis."""
    if not dims.at_least(_FEW_CHANNELS, x.shape[-1]) or math.prod(w.size for w in op.windows) > _FEW_TAPS:
        return None
    counts = [w.count(size) for w, size in zip(op.windows, x.shape[1:], strict=False)]
    before, after = (0, *(w.before for w in op.windows), 0), (0, *(w.after for w in op.windows), 0)
    x = b.pad(x, before, after, fill=identity(op.combine, x.dtype))
    for axis, (w, count) in enumerate(zip(op.windows, counts, strict=True), 1):
        taps = [b.narrow(x, axis, tap * w.dilation, count, w.stride) for tap in range(w.size)]
        x = functools.reduce(functools.partial(b.map, op.combine), taps)
    return x


@_RULES.on(Reduce)
def reduce_rows_first(b: Rewriter, op: Reduce, x: Value) -> Value | None:
    """One large total has no tasks to share. With a total for each row, a thread reads the rows that it wrote."""
    *outer, last = op.axes
    sizes = [dims.typical(size) for size in x.shape]
    if not outer or math.prod(sizes[: outer[0]]) > 1 or sizes[last] < _LONG_ROW or math.prod(sizes) < _LARGE_TOTAL:
        return None
    return b.verbatim(Reduce(op.combine, tuple(outer)), b.verbatim(Reduce(op.combine, (last,)), x))


def _winograd(b: Rewriter, op: Conv, x: Value, w: Value, target: Target) -> Value | None:
    plain = op.groups == 1 and [(v.size, v.stride, v.dilation) for v in op.windows] == [(3, 1, 1)] * 2
    if not plain or x.dtype != F32 or x.data is not None or w.data is None or not w.size or b.exact:
        return None
    pixels = (x.shape[0], *(v.count(size) for v, size in zip(op.windows, x.shape[1:], strict=False)))
    tile = winograd.choose_tiling(pixels, w.data.shape[2], w.data.shape[3], target.lanes(F32))
    if tile is None or 0 in pixels or not np.isfinite(w.data).all():
        return None
    after = [v.after + dims.round_up(count, tile) - count for v, count in zip(op.windows, pixels[1:], strict=True)]
    padding = Pad((0, *(v.before for v in op.windows), 0), (0, *after, 0))
    image = b.verbatim(padding, x, b.constant(0, F32)) if any((*padding.before, *after)) else x
    products = b.matmul(b.add(winograd.IntoTiles(tile, pixels), image), winograd.transformed_weights(w.data, tile))
    return b.add(winograd.FromTiles(tile, pixels), products, image, w)


@_RULES.on(MatMul)
def unpack_unusual_weights(b: Rewriter, op: MatMul, x: Value, w: Value) -> Value | None:
    if isinstance(w.op, Dequantize) and (codes := w.operands[0].data) is not None and not stays_compressed(w):
        return b.verbatim(op, x, b.constant(w.op.quantization.dequantize(codes)))
    return None
