"""The parts of a float32 or float64, and the exact operations: rounding and remainders."""

import math
from collections.abc import Sequence

from strop.backends.cpu.codegen.function import function_of
from strop.backends.cpu.codegen.vectors import Number, Vec
from strop.ir.types import F32, F64, I32, I64, DType

BITS_TYPE: dict[DType, DType] = {F32: I32, F64: I64}
MANTISSA = {F32: 23, F64: 52}
BIAS = {F32: 127, F64: 1023}


def bits(x: Vec) -> Vec:
    return x.bitcast(BITS_TYPE[x.dtype])


def like(x: Vec, value: float) -> Vec:
    return x.f.constant(value, x.dtype, x.lanes)


def is_nan(x: Vec) -> Vec:
    return x.differs(x)


def is_subnormal(size: Vec) -> Vec:
    """Whether a number that is not negative is subnormal or zero."""
    return size < 2.0 ** (1 - BIAS[size.dtype])


def normalized(size: Vec) -> Vec:
    """A subnormal number times 2^MANTISSA, which gives it the leading bit that all others have."""
    return size * is_subnormal(size).select(like(size, 2.0 ** MANTISSA[size.dtype]), 1)


def with_sign(x: Vec, sign: Number) -> Vec:
    return x.intrinsic("copysign", sign)


def clamp(x: Vec, low: float, high: float) -> Vec:
    """x limited to the range. NaN stays NaN."""
    return x.maximum(low).minimum(high)


def polynomial(x: Vec, coefficients: Sequence[float]) -> Vec:
    """The polynomial's value at x, by Horner's rule. The constant coefficient comes first."""
    total = like(x, coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = total.multiply_add(x, coefficient)
    return total


def nearest(x: Vec) -> Vec:
    if x.f.target.rounds:
        return x.intrinsic("roundeven")
    whole, size = 2.0 ** MANTISSA[x.dtype], abs(x)  # from there on, floats have no fraction
    return (size < whole).select(with_sign(size + whole - whole, x), x)


def floor(x: Vec) -> Vec:
    if x.f.target.rounds:
        return x.intrinsic("floor")
    near = nearest(x)
    return near - (near > x).select(like(x, 1), 0)


def ceil(x: Vec) -> Vec:
    return x.intrinsic("ceil") if x.f.target.rounds else -floor(-x)


def remainder(a: Vec, b: Vec) -> Vec:
    """C's fmod, by long division. No step rounds."""
    f, fraction, divisor = function_of(a), (1 << MANTISSA[a.dtype]) - 1, abs(b)
    rest = f.variable(((divisor > 0) & (abs(a) < math.inf)).select(abs(a), math.nan))
    with f.as_long_as(lambda: f.any(rest.value >= divisor)):
        left, normal = rest.value, normalized(rest.value)
        multiple = (bits(normal) & ~fraction | bits(normalized(divisor)) & fraction).bitcast(a.dtype)
        multiple = (multiple > normal).select(multiple * 0.5, multiple)
        multiple = is_subnormal(left).select(multiple * 2.0 ** -MANTISSA[a.dtype], multiple)
        rest.value = (left >= divisor).select(left - multiple, left)
    return with_sign(rest.value, a)


def modulo(a: Vec, b: Vec) -> Vec:
    rest = remainder(a, b)
    return with_sign((rest.differs(0) & ((rest < 0) ^ (b < 0))).select(rest + b, rest), b)
