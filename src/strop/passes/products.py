"""Folds what comes before a convolution or a matrix product into its weights."""

import numpy as np

from strop.ir.axes import inverse, joined, permuted, refine
from strop.ir.graph import Value
from strop.ir.types import F64, I32, I64, Array, DType, is_integer
from strop.ops.base import Op
from strop.ops.elementwise import Cast, Map
from strop.ops.linear import MatMul
from strop.ops.movement import Reshape, Transpose
from strop.ops.spatial import Conv, ConvTranspose
from strop.passes.engine import Rewriter, RuleSet
from strop.passes.exactness import is_inexact, is_moderate_scale, is_moderate_shift
from strop.passes.matching import (
    PRODUCTS,
    function_of,
    is_wide_float,
    operands_of,
    per_channel,
    under_views,
    with_constant,
)
from strop.passes.packed import packed

FOLDING = RuleSet()


@FOLDING.on(MatMul)
def transpose_before_flatten(b: Rewriter, op: MatMul, x: Value, weights: Value) -> Value | None:
    """The rows of the weights are reordered in place of the features."""
    match x:
        case Value(op=Reshape(), operands=[Value(op=Transpose(order), operands=[source]) as moved]):
            stored_weights = found[0] if (found := packed(weights)) and not found[1].block else weights.data
            if stored_weights is None or weights.rank != 2:
                return None
            if (found and found[1].axis == 0) or not (fine := refine(moved.shape, x.shape)):
                return None
            stored, features = joined(permuted(fine.before, inverse(order))), fine.after[-1]
            if not features or stored[: features[0]] != [*range(features[0])] or not b.may_copy(stored_weights):
                return None
            rows = b.reshape(weights, [*permuted(fine.sizes, features), weights.shape[1]])
            rows = b.transpose(rows, [*(i - features[0] for i in stored[features[0] :]), len(features)])
            return b.matmul(b.reshape(source, x.shape), b.reshape(rows, weights.shape))
    return None


def channel_step(b: Rewriter, x: Value) -> tuple[str, Value, Array] | None:
    """x as a scale or a shift of each channel of another value, also where a transpose of an input lies between."""
    order = x.op.order if isinstance(x.op, Transpose) else tuple(range(x.rank))
    step = x.operands[0] if isinstance(x.op, Transpose) else x
    if not (found := with_constant(step, "mul", "div", "add")) or not b.sole(step):
        return None
    y, c = found
    vector = per_channel(c.reshape((1,) * (x.rank - c.ndim) + c.shape).transpose(order))
    if vector is None or isinstance(y.op, PRODUCTS):
        return None
    if function_of(step) == "add":
        return "add", b.transpose(y, order), vector
    scale = vector if function_of(step) == "mul" else 1 / vector
    return ("mul", b.transpose(y, order), scale) if is_moderate_scale(scale) else None


@FOLDING.on(*PRODUCTS)
def scale_or_shift_before(b: Rewriter, op: Op, x: Value, weights: Value) -> Value | None:
    w = weights.data
    if w is None or not w.size or not is_wide_float(x) or (isinstance(op, MatMul) and w.ndim > 2):
        return None
    if not (found := channel_step(b, x)) or b.exact or not b.may_copy(w):
        return None
    function, y, vector = found
    groups = op.groups if isinstance(op, Conv | ConvTranspose) else 1

    def weighted(factors: Array) -> Array:
        inner, outer = w.shape[-2], w.shape[-1] // groups
        spread = np.broadcast_to(factors, groups * inner).reshape(groups, inner).T[..., None]
        return np.asarray(w.reshape(-1, inner, groups, outer) * spread).reshape(w.shape)

    if function == "mul":
        return b.add(op, y, b.constant(weighted(vector)))
    if not is_inexact(y) or not is_moderate_shift(vector):
        return None
    if isinstance(op, MatMul) or (isinstance(op, Conv) and not any(v.before or v.after for v in op.windows)):
        return b.map("add", b.add(op, y, weights), weighted(vector).reshape(-1, w.shape[-1]).sum(0, F64))
    # Padding must stay zero, so the shift stays too. But a scale can pass it: s × z + t is s × (z + t / s).
    # That pays where z is itself a product, whose multiplication the shift then joins.
    if not (under := with_constant(y, "mul")) or function_of(under[0]) != "mul" or not b.sole(y):
        return None
    if (
        (scale := per_channel(under[1])) is None
        or not is_moderate_scale(scale)
        or not is_moderate_shift(vector / scale)
    ):
        return None
    return b.add(op, under[0] + vector / scale, b.constant(weighted(scale)))


def widened(b: Rewriter, stored: Value, dtype: DType, zero: Value | None) -> Value:
    """An operand of an integer product, in the one form that the kernels know: `cast(stored) − zero`."""
    wide = b.verbatim(Cast(dtype), stored)
    return wide if zero is None else b.verbatim(Map("sub"), wide, zero)


def narrow_operand(x: Value) -> tuple[Value, Value | None] | None:
    """The inverse of `widened`, for one zero point."""
    wide, zero = operands_of(x, "sub") or (x, None)
    if x.dtype not in (I32, I64) or not isinstance(wide.op, Cast) or (zero and zero.rank):
        return None
    (stored,) = wide.operands
    return (stored, zero) if is_integer(stored.dtype) and stored.dtype.itemsize <= 2 else None


@FOLDING.on(*PRODUCTS)
def views_onto_narrow_integers(b: Rewriter, op: Op, *inputs: Value) -> Value | None:
    """Views that have sunk between the widening and the product go back in front of it."""
    if not is_integer(inputs[0].dtype):
        return None

    def restored(x: Value) -> Value:
        source, views = under_views(x)
        found = narrow_operand(source)
        return widened(b, b.replayed(views, found[0]), x.dtype, found[1]) if views and found else x

    operands = tuple(map(restored, inputs))
    return None if operands == inputs else b.add(op, *operands)
