"""Merges and cancels operators that only move or relabel elements. None of this changes a bit of any result."""

from dataclasses import replace

from strop.ir.axes import inverse, joined, keeps_order, permuted, refine
from strop.ir.dims import at_least, product, symbols
from strop.ir.graph import Value
from strop.ir.types import is_integer
from strop.ops.base import Op, replaced
from strop.ops.elementwise import Elementwise, Map, Require
from strop.ops.movement import Concat, Expand, Pad, Reshape, Slice, Transpose
from strop.ops.quantized import Dequantize, Quantize, Reinterpret
from strop.ops.reduction import Reduce
from strop.passes.engine import Rewriter, RuleSet

MERGING = RuleSet()
SETTLING = RuleSet()  # for when transposes have stopped sinking


def _can_skip(b: Rewriter, view: Value, op: Op) -> bool:
    """Whether `op` may read the view's operand directly.

    It may not if the view is the last use of a size that is bound at run time: computing that size may involve a
    Require, which would be dropped with it.
    """
    assert view.op
    return not b.has_requirements or symbols(*view.op.dims()) <= symbols(*view.operands[0].shape, *op.dims())


@MERGING.on(Reshape)
def reshape_of_reshape(b: Rewriter, op: Reshape, x: Value) -> Value | None:
    in_place = isinstance(x.op, Transpose) and keeps_order(x.operands[0].shape, x.op.order)
    if in_place or (isinstance(x.op, Reshape) and _can_skip(b, x, op)):
        return b.reshape(x.operands[0], op.shape)
    return x if x.shape == op.shape else None


@MERGING.on(Transpose)
def transpose_of_transpose(b: Rewriter, op: Transpose, x: Value) -> Value | None:
    return b.transpose(x.operands[0], permuted(x.op.order, op.order)) if isinstance(x.op, Transpose) else None


@MERGING.on(Slice)
def slice_of_slice(b: Rewriter, op: Slice, x: Value) -> Value | None:
    if op.shape == x.shape and not any(op.starts) and all(step == 1 for step in op.steps):
        return x
    if not isinstance(first := x.op, Slice) or not _can_skip(b, x, op):
        return None
    starts = tuple(a + step * c for a, step, c in zip(first.starts, first.steps, op.starts, strict=True))
    steps = tuple(map(product, zip(first.steps, op.steps, strict=True)))
    return b.add(Slice(starts, steps, op.shape), *x.operands)


@MERGING.on(Slice)
def slice_of_concat(b: Rewriter, op: Slice, x: Value) -> Value | None:
    if not isinstance(x.op, Concat) or op.steps[axis := x.op.axis] != 1 or b.has_requirements:
        return None
    start = op.starts[axis]
    for part in x.operands:
        if at_least(start, 0) and at_least(part.shape[axis], start + op.shape[axis]):
            same_elsewhere = replaced(part.shape, axis, 0) == replaced(x.shape, axis, 0)
            return b.add(replace(op, starts=replaced(op.starts, axis, start)), part) if same_elsewhere else None
        start -= part.shape[axis]
    return None


@MERGING.on(Expand)
def expand_of_expand(b: Rewriter, op: Expand, x: Value) -> Value | None:
    return b.expand(x.operands[0], op.shape) if isinstance(x.op, Expand) and _can_skip(b, x, op) else None


def can_fail(op: Op, x: Value) -> bool:
    """Whether an elementwise operator may refuse its input, so that it matters which elements it sees."""
    divides = isinstance(op, Map) and op.function in ("div", "floor_div", "rem", "mod")
    return isinstance(op, Require) or (divides and is_integer(x.dtype))


@MERGING.on(Elementwise)
def broadcast_in_place_of_expand(b: Rewriter, op: Elementwise, *inputs: Value) -> Value | None:
    if not any(isinstance(x.op, Expand) for x in inputs) or can_fail(op, inputs[0]):
        return None
    result = b.add(op, *(x.operands[0] if isinstance(x.op, Expand) else x for x in inputs))
    return b.expand(result, b.broadcast_shape(*(x.shape for x in inputs)))


@MERGING.on(Concat)
def concat_of_concat(b: Rewriter, op: Concat, *parts: Value) -> Value | None:
    flat = joined([part.operands if part.op == op and b.sole(part) else [part] for part in parts])
    flat = [part for part in flat if part.data is None or part.shape[op.axis] != 0] or flat[:1]
    return None if tuple(flat) == parts else b.concat(flat, op.axis)


@MERGING.on(Pad)
def pad_of_pad(b: Rewriter, op: Pad, x: Value, fill: Value) -> Value | None:
    if not isinstance(first := x.op, Pad) or not op.mode == first.mode == "constant" or x.operands[1] is not fill:
        return None
    before = tuple(p + q for p, q in zip(first.before, op.before, strict=True))
    after = tuple(p + q for p, q in zip(first.after, op.after, strict=True))
    return b.add(Pad(before, after), *x.operands)


@MERGING.on(Reduce)
def reduce_of_one_element(b: Rewriter, op: Reduce, x: Value) -> Value | None:
    return x if all(x.shape[axis] == 1 for axis in op.axes) else None


@MERGING.on(Reinterpret)
def reinterpret_of_reinterpret(b: Rewriter, op: Reinterpret, x: Value) -> Value | None:
    return b.reinterpret(x.operands[0], op.quantization) if isinstance(x.op, Reinterpret) else None


@MERGING.on(Quantize)
def quantize_of_dequantize(b: Rewriter, op: Quantize, x: Value) -> Value | None:
    """Cancels the pair, for integers of up to 16 bits: wider ones do not survive the trip through float32."""
    if x.op == Dequantize(op.quantization) and x.operands[0].dtype == op.dtype and op.dtype.itemsize <= 2:
        return x.operands[0] if op.quantization.scale.all() else None
    return None


@SETTLING.on(Transpose)
def transpose_that_moves_nothing(b: Rewriter, op: Transpose, x: Value) -> Value | None:
    return b.reshape(x, permuted(x.shape, op.order)) if keeps_order(x.shape, op.order) else None


@SETTLING.on(Transpose)
def transposes_around_reshape(b: Rewriter, op: Transpose, x: Value) -> Value | None:
    match x:
        case Value(op=Reshape(), operands=[Value(op=Transpose(order), operands=[source]) as moved]):
            if b.sole(moved) and (fine := refine(moved.shape, x.shape)):
                stored = joined(permuted(fine.before, inverse(order)))
                wanted = joined(permuted(fine.after, op.order))
                result = b.transpose(b.reshape(source, permuted(fine.sizes, stored)), permuted(inverse(stored), wanted))
                return b.reshape(result, permuted(x.shape, op.order))
    return None
