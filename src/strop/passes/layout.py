"""Channels-last for the whole graph: transposes sink toward the outputs until they meet their inverses."""

import math
from collections.abc import Sequence
from dataclasses import replace

from strop.ir.axes import Order, inverse, joined, keeps_order, permuted, refine
from strop.ir.dims import product, typical
from strop.ir.graph import Value
from strop.ir.types import is_float
from strop.ops.base import AlongAxes, Op
from strop.ops.elementwise import Elementwise
from strop.ops.indexing import Gather
from strop.ops.linear import MatMul
from strop.ops.movement import Concat, Reshape, Transpose
from strop.ops.reduction import Normalize
from strop.ops.spatial import Conv, Pool
from strop.passes.engine import Rewriter, RuleSet
from strop.passes.matching import with_constant
from strop.passes.packed import packed

SINKING = RuleSet()
PLANES = RuleSet()  # for the transposes that are left afterwards
_SHORTEST_PLANE_ROW, _FEWEST_POOLED, _WIDEST_PLANE_STRIDE = 24, 8, 4
_MOST_PATCH_DEPTH = 32


@SINKING.on(AlongAxes)
def through_one_operand(b: Rewriter, op: Op, x: Value, *others: Value) -> Value | None:
    if not isinstance(x.op, Transpose) or (isinstance(op, Gather) and others[0].rank != 1):
        return None
    result = b.add(op.on_source_axes(x.op.order), x.operands[0], *others)
    return b.transpose(result, x.op.order) if _can_be_moved(result) else None


def _can_be_moved(x: Value) -> bool:
    """Whether x can be transposed as it is. With a scale per index, that would dequantize it."""
    return x.quantization is None or x.quantization.axis is None


@SINKING.on(Gather)
def through_lookup(b: Rewriter, op: Gather, table: Value, indices: Value) -> Value | None:
    if table.rank == 1 and isinstance(indices.op, Transpose):
        return b.transpose(b.add(op, table, *indices.operands), indices.op.order)
    return None


@SINKING.on(Concat)
def append_as_stored(b: Rewriter, op: Concat, first: Value, *others: Value) -> Value | None:
    """A variable is stored with its growing axis first, so joining in that order leaves what it holds where it is."""
    if not isinstance(first.op, Transpose) or first.op.order[op.axis] != 0:
        return None
    (stored,) = first.operands
    source = stored.operands[0] if isinstance(stored.op, Reshape) else stored
    if source not in b.variables:
        return None
    parts = [stored, *(b.transpose(x, inverse(first.op.order)) for x in others)]
    return b.transpose(b.verbatim(Concat(0), *parts), first.op.order)


@SINKING.on(Elementwise, Concat)
def through_many_operands(b: Rewriter, op: Op, *inputs: Value) -> Value | None:
    rank = max(x.rank for x in inputs)
    orders = {x: x.op.order for x in inputs if isinstance(x.op, Transpose) and x.rank == rank}
    if not orders:
        return None
    lead, *others = orders
    if others:
        lead = max(orders, key=lambda x: (not keeps_order(x.operands[0].shape, orders[x]), _size(x)))
    order = orders[lead]
    awkward = [x for x in inputs if x is not lead and not _moves_freely(x, order)]
    if awkward and not _worth_moving(awkward, lead, order):
        return None
    moved = [_moved_back(b, x, order) for x in inputs]
    # Operands that are still transposed must not be offered to this rule again: they would sink the other way.
    add = b.verbatim if any(isinstance(x.op, Transpose) for x in moved) else b.add
    return b.transpose(add(op.on_source_axes(order), *moved), order)


def _moved_back(b: Rewriter, x: Value, order: Order) -> Value:
    if x.op == Transpose(order):
        return x.operands[0]
    return b.transpose(b.reshape(x, (1,) * (len(order) - x.rank) + x.shape), inverse(order)) if x.rank else x


def _size(x: Value) -> int:
    return typical(x.size)


def _moves_freely(x: Value, order: Order) -> bool:
    """Whether undoing `order` on x moves no element at run time."""
    if x.data is not None or packed(x):
        return True
    if isinstance(x.op, Transpose) and x.rank == len(order):
        return x.op.order == order or keeps_order(x.operands[0].shape, permuted(x.op.order, inverse(order)))
    return keeps_order((1,) * (len(order) - x.rank) + x.shape, inverse(order))


def _worth_moving(awkward: Sequence[Value], lead: Value, order: Order) -> bool:
    """Whether it pays to transpose the `awkward` operands, so that the transpose of `lead` can sink further.

    It does if they are small, or if `lead` is an image, which the next convolution will want channels-last.
    """
    if keeps_order(lead.operands[0].shape, order):
        return False
    channels_first = order == (0, len(order) - 1, *range(1, len(order) - 1))
    return channels_first or 2 * sum(map(_size, awkward)) <= _size(lead)


@SINKING.on(Reshape)
def through_reshape(b: Rewriter, op: Reshape, x: Value) -> Value | None:
    """Moves a transpose from before a reshape to after it.

    If the reshape merges axes that lie apart in memory, as a channel shuffle does, the part of the transpose that
    brings them together stays before it.
    """
    if not isinstance(x.op, Transpose) or not (fine := refine(x.shape, op.shape)):
        return None
    stored = joined(permuted(fine.before, inverse(x.op.order)))
    runs = [list(permuted(inverse(stored), run)) for run in fine.after]
    sizes = permuted(fine.sizes, stored)
    scattered = [axis for axis, run in enumerate(runs) if run and run != [*range(run[0], run[0] + len(run))]]
    if scattered and (len(runs) < 4 or scattered[0] == 0):
        return None
    places = [max(run, key=lambda i: typical(sizes[i])) if run else None for run in runs]
    order = _in_order_of(places)
    if keeps_order(op.shape, order) and scattered:
        return None
    source = x.operands[0]
    if scattered:
        source = b.transpose(b.reshape(source, sizes), joined(permuted(runs, order)))
    shape = permuted(op.shape, order)
    return b.transpose(b.verbatim(Reshape(shape), source) if scattered else b.reshape(source, shape), inverse(order))


def _in_order_of(places: Sequence[int | None]) -> Order:
    """The axes, sorted by their places in memory.

    An axis of size 1 has no place. It stays first if it is the batch, and otherwise goes with its neighbour.
    """

    def place(axis: int) -> int:
        if axis == 0 and places[0] is None:
            return -1
        return next((p for p in (*places[axis:], *reversed(places[:axis])) if p is not None), 0)

    return tuple(sorted(range(len(places)), key=place))


@SINKING.on(Normalize)
def through_group_norm(b: Rewriter, op: Normalize, x: Value) -> Value | None:
    """Normalizes over channels and space as separate axes, so that a transpose can sink through a group norm."""
    match x:
        case Value(op=Reshape(), operands=[Value(op=Transpose()) as image]) if fine := refine(image.shape, x.shape):
            apart = b.reshape(image, fine.sizes)
            axes = tuple(joined(permuted(fine.after, op.axes)))
            if axes and isinstance(apart.op, Transpose):
                return b.reshape(b.add(replace(op, axes=axes), apart), x.shape)
    return None


@SINKING.on(MatMul)
def weights_on_the_left(b: Rewriter, op: MatMul, weights: Value, x: Value) -> Value | None:
    """Rewrites W × xᵀ as (x × Wᵀ)ᵀ, which puts the weights on the right."""
    swap = (*range(x.rank - 2), x.rank - 1, x.rank - 2)
    if weights.data is None or weights.rank != 2 or x.op != Transpose(swap):
        return None
    return b.transpose(b.matmul(x.operands[0], b.transpose(weights, (1, 0))), swap)


@PLANES.on(Pool)
def pool_each_plane(b: Rewriter, op: Pool, x: Value) -> Value | None:
    """An image that lies channels-first is pooled as it is, with each of its planes as an image of one channel."""
    if x.op != Transpose((0, *range(2, x.rank), 1)) or x.shape[-1] == 1 or not b.sole(x):
        return None
    batch, *space, channels = x.shape
    *outer, last = op.windows
    # A wide stride is slow along a row, but that counts for little once many rows have been combined.
    if typical(last.count(space[-1])) < _FEWEST_POOLED or typical(space[-1]) < _SHORTEST_PLANE_ROW:
        return None
    if last.stride > _WIDEST_PLANE_STRIDE and math.prod(w.size for w in outer) < _WIDEST_PLANE_STRIDE:
        return None
    y = b.add(op, b.reshape(x.operands[0], [batch * channels, *space, 1]))
    return b.move_axis(b.reshape(y, [batch, channels, *y.shape[1:-1]]), 1, -1)


@PLANES.on(Transpose)
def convolve_into_planes(b: Rewriter, op: Transpose, y: Value) -> Value | None:
    """A convolution with few taps costs less than transposing its result. Its filters times its patches need not be."""
    sums, bias = with_constant(y, "add") or (y, None)
    if op.order != (0, y.rank - 1, *range(1, y.rank - 1)) or not isinstance(conv := sums.op, Conv) or not b.sole(sums):
        return None
    x, filters = sums.operands
    depth, channels = typical(product(filters.shape[:-1])), filters.shape[-1]
    if conv.groups > 1 or not is_float(x.dtype) or sums.shape != y.shape or filters.data is None:
        return None
    if not 0 < depth <= min(_MOST_PATCH_DEPTH, typical(channels) // 4):
        return None
    sides = [0, 0, *(w.before for w in conv.windows)], [0, 0, *(w.after for w in conv.windows)]
    image = b.reshape(x, permuted(x.shape, op.order)) if x.shape[-1] == 1 else b.transpose(x, op.order)
    if isinstance(image.op, Transpose):
        return None
    patches = [b.pad(image, *sides)]
    for axis, (w, count) in enumerate(zip(conv.windows, y.shape[1:], strict=False), 2):
        patches = [b.narrow(part, axis, tap * w.dilation, count, w.stride) for part in patches for tap in range(w.size)]
    columns = b.reshape(b.concat(patches, 1), [y.shape[0], depth, product(y.shape[1:-1])])
    planes = b.transpose(b.reshape(filters, [depth, channels]), [1, 0]) @ columns
    planes = b.reshape(planes, permuted(y.shape, op.order))
    return planes if bias is None else planes + _moved_back(b, b.constant(bias), inverse(op.order))
