"""The last rewrites, which depend on the kernels and the target."""

from __future__ import annotations

import functools
import math
from dataclasses import replace

from strop.backends.convolutions import padded_apart
from strop.backends.cpu import gradients, integers, winograd
from strop.backends.cpu.block_packing import BlockPanels
from strop.backends.cpu.codegen.target import Target
from strop.backends.cpu.hashing import HASHING
from strop.backends.cpu.kernels.attention import BoundedAttention
from strop.backends.cpu.kernels.block_product import BlockProduct, RoundGroups
from strop.backends.cpu.pairing import PAIRING
from strop.backends.cpu.tied import rows_from_panels
from strop.ir import dims
from strop.ir.graph import Graph, Value
from strop.ir.structure import without_dead_code
from strop.ir.types import BOOL, I32, is_float
from strop.ops.attention import Attention
from strop.ops.decoding import BlockMatMul
from strop.ops.gradients import FilterGradient
from strop.ops.indexing import Gather
from strop.ops.linear import MatMul
from strop.ops.movement import Transpose
from strop.ops.reduction import Reduce
from strop.ops.spatial import Conv, Pool
from strop.passes.engine import Rewriter, RuleSet, rewrite
from strop.passes.lowering import pool_by_slices
from strop.passes.masks import AS_GOOD_AS_INFINITE
from strop.schedule.products import is_depthwise, unpack_unusual_weights


def prepare(graph: Graph, target: Target) -> Graph:
    for_target = RuleSet()
    if not target.frugal:
        for_target.on(Conv)(functools.partial(winograd.in_tiles, target=target))
    for_target.on(Conv, MatMul)(lambda b, op, x, w: integers.narrow_product(b, op, x, w, target))
    for_target.on(BlockMatMul)(lambda b, op, x, w: _block_product(b, op, x, w, target))
    for_target.on(FilterGradient)(functools.partial(gradients.filter_gradient, target=target))
    for_target.on(MatMul)(functools.partial(gradients.deep_product, target=target))
    if target.frugal:
        return rewrite(graph, RuleSet(for_target, _RULES, HASHING, integers.CONVERSIONS))
    for_target.on(Gather)(lambda b, op, table, indices: rows_from_panels(b, op, table, indices, target))
    graph = rewrite(graph, RuleSet(for_target, _RULES, HASHING, integers.CONVERSIONS, integers.WIDENING))
    return rewrite(without_dead_code(graph), PAIRING) if target.spare_adders else graph


_RULES = RuleSet()
_FEW_CHANNELS, _FEW_TAPS = 2, 49
_MANY_KEYS = 128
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
    """The pooling kernels fill their vectors with channels, or along the rows of an image. The generic loops can fill
    them along any axis."""
    if not dims.at_least(_FEW_CHANNELS, x.shape[-1]) or math.prod(w.size for w in op.windows) > _FEW_TAPS:
        return None
    if len(op.windows) > 1 and dims.typical(x.shape[-2]) >= _LONG_ROW:
        return None
    return pool_by_slices(b, op, x)


@_RULES.on(Reduce)
def reduce_rows_first(b: Rewriter, op: Reduce, x: Value) -> Value | None:
    """One large total has no tasks to share. With a total for each row, a thread reads the rows that it wrote."""
    *outer, last = op.axes
    sizes = [dims.typical(size) for size in x.shape]
    if not outer or math.prod(sizes[: outer[0]]) > 1 or sizes[last] < _LONG_ROW or math.prod(sizes) < _LARGE_TOTAL:
        return None
    return b.verbatim(Reduce(op.combine, tuple(outer)), b.verbatim(Reduce(op.combine, (last,)), x))


@_RULES.on(Attention)
def bound_the_keys(
    b: Rewriter, op: Attention, q: Value, k: Value, v: Value, offset: Value, *extras: Value
) -> Value | None:
    """Finds at run time which keys the masks hide, however they were computed. Layers with one mask share that work."""
    if isinstance(op, BoundedAttention):
        return None
    size, keys, (_, masks) = q.shape[3], k.shape[2], op.sink_and_masks(extras)
    if op.scale is None and not isinstance(size, int):
        q, op = q * b.tensor(size, q.dtype) ** -0.5, replace(op, scale=1.0)
    elif op.scale is None:
        op = replace(op, scale=1 / math.sqrt(max(dims.typical(size), 1)))
    bounds = [b.tensor(0, I32), b.tensor(keys, I32)]
    hides_for_good = op.hidden <= -AS_GOOD_AS_INFINITE
    for_all_heads = all(mask.rank < 3 or mask.shape[-3] == 1 for mask in masks)
    if masks and hides_for_good and for_all_heads and dims.typical(keys) >= _MANY_KEYS:
        seen = [x if x.dtype == BOOL else ~(b.cast(x, q.dtype) <= -AS_GOOD_AS_INFINITE) for x in masks]
        visible = functools.reduce(Value.__and__, [*seen, *op.window_masks(b, q.shape[2], keys, offset)])
        places = b.iota(keys, I32)
        start = b.reduce("min", b.where(visible, places, bounds[1]), -1, keep=True)
        stop = b.reduce("max", b.where(visible, places + 1, 0), -1, keep=True)
        # A query that sees nothing weighs all keys alike, if their scores are finite.
        bounds = [b.where(stop > 0, own, whole) for own, whole in zip((start, stop), bounds, strict=True)]
    return b.verbatim(BoundedAttention(**op.attributes), q, k, v, offset, *extras, *bounds)


def _block_product(b: Rewriter, op: BlockMatMul, x: Value, w: Value, target: Target) -> Value:
    """Products that read the same activations share their rounding."""
    panels = BlockPanels.of(op.format, w.shape, target)
    return b.add(BlockProduct(panels), b.add(RoundGroups.suiting(panels), x), w)


_RULES.on(MatMul)(unpack_unusual_weights)


@_RULES.on(MatMul)
def one_row_by_sums(b: Rewriter, op: MatMul, x: Value, w: Value) -> Value | None:
    """A product would first copy a matrix that is transposed, or whose width is free. For one row, sums read it as
    it lies."""
    if x.shape[-2] != 1 or not is_float(x.dtype) or dims.typical(x.shape[-1]) < _LONG_ROW:
        return None
    if w.op != Transpose((*range(w.rank - 2), w.rank - 1, w.rank - 2)):
        return None if isinstance(w.shape[-1], int) else b.sum(b.move_axis(x, -1, -2) * w, -2, keep=True)
    return b.unsqueeze(b.sum(x * w.operands[0], -1), -2)
