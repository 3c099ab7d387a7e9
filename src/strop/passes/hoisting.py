"""Moves elementwise work in front of views, next to the kernel whose epilogue can do it."""

import math

from strop.ir.axes import inverse, permuted, refine
from strop.ir.dims import known, typical
from strop.ir.graph import Value
from strop.ops.base import Op
from strop.ops.elementwise import Elementwise
from strop.ops.indexing import Gather
from strop.ops.linear import MatMul
from strop.ops.movement import Reshape, Slice, Transpose
from strop.ops.quantized import Quantize, Reinterpret
from strop.passes.engine import Rewriter, RuleSet
from strop.passes.matching import broadcasts
from strop.passes.packed import packed
from strop.passes.views import can_fail

HOISTING = RuleSet()
_MOST_REPEATED = 1 << 14  # elements of a constant that has to be repeated to suit the shape before a reshape


@HOISTING.on(Elementwise, Quantize, Reinterpret)
def before_view(b: Rewriter, op: Op, *inputs: Value) -> Value | None:
    """Rewrites op(view(x)) as view(op(x))."""
    varying = [x for x in inputs if x.data is None and not packed(x)] or inputs
    view, *others = varying
    if not isinstance(view.op, Reshape | Transpose | Slice) or not _worth_passing(b, op, view):
        return None
    if any(x.op != view.op or x.operands[0].shape != view.operands[0].shape for x in others):
        return None
    if isinstance(op, Quantize | Reinterpret) and op.quantization and op.quantization.axis is not None:
        return None
    moved = [x.operands[0] if x in varying else _constant_before(b, x, view) for x in inputs]
    operands = [x for x in moved if x is not None]
    return b.again(view, b.add(op, *operands)) if len(operands) == len(inputs) else None


def _worth_passing(b: Rewriter, op: Op, view: Value) -> bool:
    (source,) = view.operands
    if isinstance(view.op, Slice):  # the thin crop after a transposed convolution
        thin = isinstance(source.op, Reshape) and 3 * typical(view.size) > 2 * typical(source.size)
        return thin and b.sole(source) and not can_fail(op, view)
    return b.sole(view) if isinstance(view.op, Transpose) else view.rank > 0


def _constant_before(b: Rewriter, constant: Value, view: Value) -> Value | None:
    """The constant that meets the same elements before the view as `constant` does after it."""
    if not broadcasts(constant.shape, view):
        return None
    if constant.size == 1:
        return b.reshape(constant, ())
    shape = (1,) * (view.rank - constant.rank) + constant.shape
    match view.op:
        case Transpose(order):
            return b.transpose(b.reshape(constant, shape), inverse(order))
        case Slice(starts, steps):
            spans = zip(shape, starts, steps, view.operands[0].shape, strict=True)
            return constant if all(size == 1 or span == [0, 1, size] for size, *span in spans) else None
    if not (fine := refine(view.operands[0].shape, view.shape)):
        return None
    varying = {i for size, run in zip(shape, fine.after, strict=True) if size != 1 for i in run}
    spanned = {i for run in fine.before if varying.intersection(run) for i in run}
    split = known(size if i in varying else 1 for i, size in enumerate(fine.sizes))
    repeated = known(size if i in spanned else 1 for i, size in enumerate(fine.sizes))
    if split is None or repeated is None:
        return None
    if spanned != varying:
        # Repeats are welcome along the channels alone: elsewhere they would turn a bias into a whole tensor.
        if not spanned <= set(fine.before[-1]) or math.prod(repeated) > _MOST_REPEATED or constant.data is None:
            return None
        constant = b.expand(b.reshape(constant, split), repeated)
    return b.reshape(constant, [math.prod(permuted(repeated, run)) for run in fine.before])


@HOISTING.on(Gather)
def lookup_before_reshape(b: Rewriter, op: Gather, table: Value, indices: Value) -> Value | None:
    if table.rank == 1 and isinstance(indices.op, Reshape):
        return b.again(indices, b.add(op, table, *indices.operands))
    return None


@HOISTING.on(MatMul)
def product_before_reshape(b: Rewriter, op: MatMul, x: Value, weights: Value) -> Value | None:
    """Moves the flattening of leading axes to after a product, where it cancels the reshape that restores them."""
    match x:
        case Value(op=Reshape(), operands=[source]) if x.rank == weights.rank == 2 and source.rank > 2:
            if source.shape[-1] == x.shape[-1] and not isinstance(source.op, Transpose):
                return b.reshape(b.add(op, source, weights), (x.shape[0], weights.shape[1]))
    return None
