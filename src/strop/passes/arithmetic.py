"""Simplifies elementwise arithmetic. Constants go to the right, and a scale and a shift end as `x × s + t`."""

import itertools
import math

import numpy as np

from strop.ir.graph import Value
from strop.ir.types import BOOL, Array, DType, is_float
from strop.ops.elementwise import Cast, Map
from strop.passes.engine import Rewriter, RuleSet
from strop.passes.exactness import (
    is_inexact,
    is_moderate_scale,
    is_moderate_shift,
    merged_scale,
    merged_shift,
    reciprocal,
)
from strop.passes.matching import (
    PRODUCTS,
    fits,
    function_of,
    is_wide_float,
    operands_of,
    per_channel,
    uniform,
    with_constant,
)

IDENTITIES = RuleSet()  # these round as the original does, or as closely as a kernel for pow would
REASSOCIATING = RuleSet()  # these change roundings, as far as `exactness` allows

_NEUTRAL = {"add": 0, "sub": 0, "mul": 1, "div": 1, "pow": 1, "max": -math.inf, "min": math.inf}


@IDENTITIES.on("add", "mul", "min", "max")
def constant_to_the_right(b: Rewriter, op: Map, x: Value, y: Value) -> Value | None:
    return b.add(op, y, x) if x.data is not None and y.data is None else None


@IDENTITIES.on(*_NEUTRAL)
def neutral_constant(b: Rewriter, op: Map, x: Value, c: Value) -> Value | None:
    return x if uniform(c.data) == _NEUTRAL[op.function] and fits(c, x) else None


@IDENTITIES.on(*_NEUTRAL)
def smallest_constant(b: Rewriter, op: Map, x: Value, c: Value) -> Value | None:
    """A scalar if one number fills it, else without leading axes of size 1: a bias is always a vector."""
    if c.data is None or not c.rank or not fits(c, x):
        return None
    if uniform(c.data) is not None:
        return b.add(op, x, b.constant(c.data.flat[0], c.dtype))
    kept = tuple(itertools.dropwhile(lambda size: size == 1, c.data.shape))
    return b.add(op, x, b.constant(c.data.reshape(kept))) if len(kept) < c.rank else None


@IDENTITIES.on("sub")
def subtracted_constant(b: Rewriter, op: Map, x: Value, c: Value) -> Value | None:
    return x + -c if c.data is not None and is_float(c.dtype) else None


@IDENTITIES.on("mul")
def doubling(b: Rewriter, op: Map, x: Value, c: Value) -> Value | None:
    """Small powers of two round nothing."""
    if c.data is None or not is_wide_float(x) or not (inner := with_constant(x, "mul")):
        return None
    y, power = inner
    return y * (c * power) if uniform(power) in (0.5, 2) and is_moderate_scale(c.data) and fits(c, x) else None


@IDENTITIES.on("pow")
def simple_power(b: Rewriter, op: Map, x: Value, c: Value) -> Value | None:
    if not is_float(x.dtype) or not fits(c, x):
        return None
    match uniform(c.data):
        case 2:
            return x * x
        case 0.5:
            return b.map("sqrt", x)
        case -1:
            return 1 / x
        case -0.5 if is_wide_float(x):
            return 1 / b.map("sqrt", x)
        case 3 if is_wide_float(x):
            return x * x * x
    return None


@IDENTITIES.on("min", "max")
def repeated_bound(b: Rewriter, op: Map, x: Value, c: Value) -> Value | None:
    inner = with_constant(x, op.function)
    return b.add(op, inner[0], b.map(op.function, c, inner[1])) if inner and c.data is not None and not c.rank else None


def _holds(wide: DType, narrow: DType) -> bool:
    """Whether every value of one type is a value of another. NumPy thinks that float64 holds int64."""
    same_kind = is_float(wide) == is_float(narrow)
    return narrow == BOOL or (np.can_cast(narrow, wide) and (same_kind or narrow.itemsize < wide.itemsize))


@IDENTITIES.on(Cast)
def cast_of_cast(b: Rewriter, op: Cast, x: Value) -> Value | None:
    if not isinstance(x.op, Cast) or op.saturate or x.op.saturate:
        return None
    (source,) = x.operands
    if "V" in (source.dtype.kind, x.dtype.kind) or not _holds(x.dtype, source.dtype):
        return None
    # Floats saturate on the way to integers, where integers would wrap around.
    keeps_meaning = source.dtype == op.dtype or is_float(source.dtype) == is_float(x.dtype) or is_float(op.dtype)
    return b.cast(source, op.dtype) if keeps_meaning else None


def _free_constant(b: Rewriter, x: Value, c: Value) -> Array | None:
    """The constant operand of arithmetic that may be rearranged."""
    return c.data if is_wide_float(x) and fits(c, x) and not b.exact else None


def _merge_compactly(a: Array, c: Array) -> bool:
    return 1 in (a.size, c.size) or math.prod(np.broadcast_shapes(a.shape, c.shape)) == max(a.size, c.size)


@REASSOCIATING.on("div")
def division_by_constant(b: Rewriter, op: Map, x: Value, c: Value) -> Value | None:
    divisor = _free_constant(b, x, c)
    factor = None if divisor is None else reciprocal(divisor, x)
    return None if factor is None else x * factor


@REASSOCIATING.on("add")
def shift_of_shift(b: Rewriter, op: Map, x: Value, c: Value) -> Value | None:
    if not (inner := with_constant(x, "add")) or (shift := _free_constant(b, x, c)) is None:
        return None
    y, first = inner
    if not b.sole(x) or not is_inexact(y) or not _merge_compactly(first, shift):
        return None
    total = merged_shift(first, shift)
    return None if total is None else y + total


@REASSOCIATING.on("mul")
def absorbed_scale(b: Rewriter, op: Map, x: Value, c: Value) -> Value | None:
    scale = _free_constant(b, x, c)
    return _scaled(b, x, scale) if scale is not None and is_moderate_scale(scale) else None


@REASSOCIATING.on("neg", "sub")
def absorbed_sign(b: Rewriter, op: Map, *inputs: Value) -> Value | None:
    *shift, x = inputs
    if not is_wide_float(x) or any(c.data is None for c in shift) or b.exact:
        return None
    negated = _scaled(b, x, np.array(-1, x.dtype))
    return negated + shift[0] if negated and shift else negated


def _scaled(b: Rewriter, x: Value, scale: Array, depth: int = 6) -> Value | None:
    """x × scale, if that takes no more instructions than x alone."""
    if x.node is None or not depth or not b.sole(x):
        return None
    if isinstance(x.op, PRODUCTS):
        image, weights = x.operands
        if weights.data is None or (vector := per_channel(scale)) is None or not b.may_copy(weights.data):
            return None
        return b.again(x, image, b.constant(weights.data * vector))
    if inner := with_constant(x, "mul", "add"):
        y, c = inner
        if not is_inexact(y) or not _merge_compactly(c, scale):
            return None
        if function_of(x) == "add":
            return y * scale + c * scale if is_moderate_shift(c * scale) else None
        merged = merged_scale(c, scale)
        return None if merged is None else y * merged
    if (inner := with_constant(x, "min", "max")) and (scale > 0).all():
        y, bound = inner
        keeps_bound = not bound.any() or (scale.size == 1 and is_moderate_scale(bound))
        if keeps_bound and (rest := _scaled(b, y, scale, depth - 1)):
            return b.again(x, rest, b.constant(bound * scale))
    if scale.size == 1 and (factors := operands_of(x, "mul")):
        for factor, other in (factors, factors[::-1]):
            if rest := _scaled(b, factor, scale.reshape(()), depth - 1):
                return other * rest
    return None
