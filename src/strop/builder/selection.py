"""Operations whose results have a size or an order that data decides."""

from __future__ import annotations

from typing import TYPE_CHECKING

from strop.builder.control import Step
from strop.builder.movement import axis_of
from strop.errors import ModelError
from strop.ir import dims
from strop.ir.dims import Dim
from strop.ir.graph import Value
from strop.ir.types import BOOL, F32, I32, I64, OBJECT, Array, is_integer
from strop.ops.objects import as_text
from strop.ops.ordering import Suppress, TopK
from strop.ops.selection import Find, FirstEqual, SelectBoxes, TruePositions, first_of_equal_rows

if TYPE_CHECKING:
    from strop.builder.core import GraphBuilder, Operand


def arange(b: GraphBuilder, start: Operand, stop: Operand, step: Operand = 1) -> Value:
    """start, start + step, … short of stop, for integers: ceil((stop − start) / step) values, or none."""
    start, stop, step = (b.reshape(x, ()) for x in b.operands(start, stop, step))
    if not is_integer(start.dtype):
        raise ModelError(f"range takes integers, got {start.dtype.name}")
    span, wide = b.cast(start, I64) - b.cast(stop, I64), b.cast(step, I64)
    wide = b.require(wide, ~b.map("equal", wide, 0), "a range's step must not be zero")
    (count,) = b.dims(b.map("max", -(span // wide), 0), low=0)
    return b.iota(count, start.dtype) * step + start


def true_positions(b: GraphBuilder, mask: Value) -> Value:
    """The int64 positions of the true elements of the flattened tensor."""
    mask = b.reshape(b.cast(mask, BOOL), [mask.size])
    (count,) = b.dims(b.sum(b.cast(mask, I32)), low=0)
    return b.composite(TruePositions(count), mask)


def nonzero(b: GraphBuilder, x: Value) -> Value:
    """The coordinates of the elements that are not zero, as int64 [count, rank]."""
    positions = b.true_positions(x)
    if not x.rank:
        return b.full([positions.size, 0], 0)
    strides = [dims.maximum(dims.product(x.shape[axis + 1 :]), 1) for axis in range(x.rank)]
    return positions[:, None] // b.tensor(strides) % b.tensor([dims.maximum(size, 1) for size in x.shape])


def top_k(b: GraphBuilder, x: Value, count: Dim, axis: int = -1, *, largest: bool = True) -> tuple[Value, Value]:
    """The extreme elements in order, and their indices. Equal elements keep their order."""
    axis = axis_of(axis, x.rank)
    indices = b.move_axis(b.add(TopK(count, largest), b.move_axis(x, axis, -1)), -1, axis)
    return b.gather_elements(x, indices, axis), indices


def suppress(b: GraphBuilder, boxes: Value, candidates: Value, threshold: Operand, limit: Operand) -> Value:
    """Non-maximum suppression, as a mask over boxes [..., n, 4] that are sorted best first.

    A box is (low y, low x, high y, high x); `threshold` bounds intersection over union.
    """
    scalars = (b.reshape(b.cast(x, dtype), ()) for x, dtype in ((threshold, F32), (limit, I64)))
    return b.add(Suppress(), boxes, b.expand(candidates, boxes.shape[:-1]), *scalars)


def select_boxes(
    b: GraphBuilder, boxes: Value, scores: Value, candidates: Operand, limit: Dim, threshold: Operand, *soft: Operand
) -> Value:
    """`SelectBoxes`, with boxes and candidates that broadcast to the scores, and room for at most `limit` boxes."""
    scalars = (b.reshape(b.cast(x, F32), ()) for x in (threshold, *soft))
    boxes, chosen = b.expand(boxes, [*scores.shape, 4]), b.expand(b.tensor(candidates), scores.shape)
    return b.composite(SelectBoxes(dims.clamp(limit, 0, scores.shape[-1])), boxes, scores, chosen, *scalars)


def find(b: GraphBuilder, x: Value, keys: Array) -> Value:
    """Where each element last stands among the keys, as int32, or −1. They are numbers, or else all strings."""
    if (x.dtype == OBJECT) != (keys.dtype == OBJECT):
        raise ModelError(f"{x.dtype.name} cannot be looked up among keys of {keys.dtype.name}")
    if not keys.size:
        return b.full(x.shape, -1, I32)
    if x.dtype == OBJECT:
        places = {as_text(key): place for place, key in enumerate(keys)}
        return b.callback("string_positions", [x], [(I32, x.shape)], {"places": places})[0]
    return b.composite(Find(), x, b.constant(keys, x.dtype))


def unique(b: GraphBuilder, rows: Value, *, ordered: bool = True) -> tuple[Value, Value, Value]:
    """Of the distinct slices along axis 0, sorted or in order of first appearance: where each first appears, which
    of them each slice is, and how often each appears."""
    length = rows.shape[0]
    flat = b.reshape(rows, [length, dims.product(rows.shape[1:])])
    if flat.shape[1] == 1:
        earliest = b.composite(FirstEqual(), flat[:, 0])
    else:
        order = _lexical_order(b, flat)
        earliest = first_of_equal_rows(b, b.gather(flat, order), order)
    first = b.true_positions(b.map("equal", earliest, b.iota(length)))
    if ordered:
        first = b.gather(first, _lexical_order(b, b.gather(flat, first)))
    group = b.gather(b.scatter_nd(b.full([length], 0), first[:, None], b.iota(first.size)), earliest)
    return first, group, b.scatter_nd(b.full(first.shape, 0), group[:, None], b.full([length], 1), combine="add")


def _lexical_order(b: GraphBuilder, rows: Value) -> Value:
    """A stable sort by each column, from the last."""
    length, width = rows.shape

    def by_column(i: Dim, order: Value) -> Step:
        _, moved = b.top_k(b.gather(rows[:, width - 1 - i], order), length, largest=False)
        return Step([b.gather(order, moved)])

    return (
        by_column(0, b.iota(length)).carried[0] if width == 1 else b.loop(by_column, [b.iota(length)], limit=width)[0]
    )
