"""The parts of a float32 or float64, and the exact operations: rounding and remainders."""

import math
from collections.abc import Sequence
from typing import cast

from strop.backends.arithmetic.vectors import V
from strop.ir.types import F32, F64, I32, I64, DType

BITS_TYPE: dict[DType, DType] = {F32: I32, F64: I64}
MANTISSA = {F32: 23, F64: 52}
BIAS = {F32: 127, F64: 1023}


def bits(x: V) -> V:
    return x.bitcast(BITS_TYPE[x.dtype])


def like(x: V, value: float) -> V:
    return cast(V, x.f.constant(value, x.dtype, x.lanes))


def absolute(x: V) -> V:
    return x.__abs__()  # `abs` would lose the type


def is_nan(x: V) -> V:
    return x.differs(x)


def is_subnormal(size: V) -> V:
    """Whether a number that is not negative is subnormal or zero."""
    return size < 2.0 ** (1 - BIAS[size.dtype])


def normalized(size: V) -> V:
    """A subnormal number times 2^MANTISSA, which gives it the leading bit that all others have."""
    return size * is_subnormal(size).select(like(size, 2.0 ** MANTISSA[size.dtype]), 1)


def with_sign(x: V, sign: V | float) -> V:
    return x.intrinsic("copysign", sign)


def clamp(x: V, low: float, high: float) -> V:
    """x limited to the range. NaN stays NaN."""
    return x.maximum(low).minimum(high)


def polynomial(x: V, coefficients: Sequence[float]) -> V:
    """The polynomial's value at x, by Horner's rule. The constant coefficient comes first."""
    total = like(x, coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = total.multiply_add(x, coefficient)
    return total


def nearest(x: V) -> V:
    if x.f.target.rounds:
        return x.intrinsic("roundeven")
    whole, size = 2.0 ** MANTISSA[x.dtype], absolute(x)  # from there on, floats have no fraction
    return (size < whole).select(with_sign(size + whole - whole, x), x)


def floor(x: V) -> V:
    if x.f.target.rounds:
        return x.intrinsic("floor")
    near = nearest(x)
    return near - (near > x).select(like(x, 1), 0)


def ceil(x: V) -> V:
    return x.intrinsic("ceil") if x.f.target.rounds else -floor(-x)


def remainder(a: V, b: V) -> V:
    """C's fmod, by long division. No step rounds."""
    f, fraction, divisor = a.f, (1 << MANTISSA[a.dtype]) - 1, absolute(b)
    rest = f.variable(((divisor > 0) & (absolute(a) < math.inf)).select(absolute(a), math.nan))
    with f.as_long_as(lambda: f.any(rest.value >= divisor)):
        left, normal = rest.value, normalized(rest.value)
        multiple = (bits(normal) & ~fraction | bits(normalized(divisor)) & fraction).bitcast(a.dtype)
        multiple = (multiple > normal).select(multiple * 0.5, multiple)
        multiple = is_subnormal(left).select(multiple * 2.0 ** -MANTISSA[a.dtype], multiple)
        rest.value = (left >= divisor).select(left - multiple, left)
    return with_sign(cast(V, rest.value), a)


def modulo(a: V, b: V) -> V:
    rest = remainder(a, b)
    return with_sign((rest.differs(0) & ((rest < 0) ^ (b < 0))).select(rest + b, rest), b)
