"""exp, log, pow and their relatives, without branches."""

import functools
import math
import operator

from strop.backends.arithmetic.floats import (
    BIAS,
    BITS_TYPE,
    MANTISSA,
    absolute,
    bits,
    clamp,
    is_nan,
    is_subnormal,
    like,
    nearest,
    normalized,
    polynomial,
    with_sign,
)
from strop.backends.arithmetic.vectors import V
from strop.ir.types import F32, F64, I32

_LN2 = math.log(2)
# The first part is short enough that its product with any exponent is exact.
_LN2_PARTS = {F32: (0.693145751953125, 1.4286068203094173e-06), F64: (0.6931471803691238, 1.9082149292705877e-10)}
_TAYLOR = {dtype: [1 / math.factorial(k) for k in range(terms)] for dtype, terms in ((F32, 8), (F64, 14))}
# float32: minimax for |r| ≤ ln(2) / 2, with a relative error of 9.2e-8.
_EXP = {F32: [1, 0.9999997, 0.4999915, 0.16667637, 0.041897964, 0.008290308], F64: _TAYLOR[F64]}
# (2 atanh(s) − 2s) / s³ in powers of s², for |s| ≤ 3 − √8.
_ATANH = {dtype: [2 / (2 * k + 3) for k in range(terms)] for dtype, terms in ((F32, 5), (F64, 11))}
_LARGEST_UNROLLED_POWER = 4


def _reduced(x: V, *, sign: int = 1, shift: int = 0, quick: bool = False) -> tuple[V, V]:
    """r, and the biased exponent of 2^(n + shift) in the low bits of an integer, where x = r + sign × n × ln 2.

    `quick` saves an instruction, for one more ulp with each 25 of |x|.
    """
    rounder = 1.5 * 2 ** MANTISSA[x.dtype] + BIAS[x.dtype] + shift  # leaves the biased exponent in the lowest bits
    biased = x.multiply_add(sign / _LN2, rounder)
    n = biased - rounder
    for part in [_LN2] if quick and x.dtype == F32 and x.f.target.fused else _LN2_PARTS[x.dtype]:
        x = n.multiply_add(-sign * part, x)
    return x, bits(biased)


def _power_of_two(exponent: V, like: V) -> V:
    """From a biased exponent, which must fit its field. The two extremes give 0 and ∞."""
    return (exponent << MANTISSA[like.dtype]).bitcast(like.dtype)


def _headroom(x: V) -> int:
    """How many halvings lead from the least normal float to what rounds to zero."""
    return MANTISSA[x.dtype] + 2


def exp(x: V, correction: V | None = None) -> V:
    """`correction` is a small addend to x."""
    x = clamp(x, -(BIAS[x.dtype] + _headroom(x)) * _LN2, (BIAS[x.dtype] + 2) * _LN2)
    # From the subnormals to infinity there are more powers of two than exponents, so each power is two factors.
    r, exponent = _reduced(x, shift=BIAS[x.dtype])
    half = exponent >> 1
    mantissa = polynomial(r if correction is None else r + correction, _EXP[x.dtype])
    return mantissa * _power_of_two(half, x) * _power_of_two(exponent - half, x)


def exp_of_nonpositive(x: V) -> V:
    """For softmax: −∞ gives exactly 0, 0 gives exactly 1, and NaN stays."""
    shift = _headroom(x)
    r, exponent = _reduced(x.maximum(-(BIAS[x.dtype] + shift) * _LN2), shift=shift, quick=True)
    return polynomial(r, [c * 2.0**-shift for c in _EXP[x.dtype]]) * _power_of_two(exponent, x)


def sigmoid(x: V) -> V:
    """1 / (1 + exp(−x)), with both sides scaled down so that the divisor stays finite for a subnormal result."""
    shift = _headroom(x)
    x = clamp(x, -(BIAS[x.dtype] + 1 + shift) * _LN2, 2 * shift * _LN2)
    r, exponent = _reduced(x, sign=-1, shift=-shift, quick=True)
    mantissa, one = polynomial(r, [c * (-1) ** k for k, c in enumerate(_EXP[x.dtype])]), 2.0**-shift
    return one / mantissa.multiply_add(_power_of_two(exponent, x), one)


def expm1(x: V) -> V:
    # The largest finite results have a power of two that only fits the exponent field when halved.
    r, exponent = _reduced(clamp(x, -2 * _headroom(x) * _LN2, (BIAS[x.dtype] + 1.25) * _LN2), shift=-1)
    rest, half_scale = (r * r).multiply_add(polynomial(r, _TAYLOR[x.dtype][2:]), r), _power_of_two(exponent, x)
    result = half_scale.equals(0.5).select(rest, half_scale.multiply_add(rest, half_scale - 0.5) * 2)
    return with_sign(result, x)


def _split(x: V) -> tuple[V, V]:
    """n and m, where x = 2^n × m and √½ ≤ m < √2."""
    width, normal = MANTISSA[x.dtype], bits(normalized(x))
    n = (normal - int(x.dtype.type(math.sqrt(0.5)).view(BITS_TYPE[x.dtype]))) >> width
    added = is_subnormal(x).select(like(x, width), 0)
    return n.to(I32).to(x.dtype) - added, (normal - (n << width)).bitcast(x.dtype)


def log(x: V) -> V:
    n, m = _split(x)
    d, s = m - 1, (m - 1) / (m + 1)
    # log m = 2 atanh(s), and 2s = d − s d, whose larger part is exact.
    near = s.multiply_add((s * s).multiply_add(polynomial(s * s, _ATANH[x.dtype][:-1]), -d), d)
    ordinary = (x < math.inf).select(n.multiply_add(_LN2, near), x)
    return (x < 0).select(math.nan, x.equals(0).select(-math.inf, ordinary))


def log1p(x: V) -> V:
    total = x + 1
    lost = (x - (total - 1)) / total
    return with_sign(log(total) + is_nan(lost).select(0, lost), x)


def _leading(x: V) -> V:
    """The upper half of the digits. Products of two such are exact."""
    return (bits(x) & -1 << (MANTISSA[x.dtype] // 2 + 1)).bitcast(x.dtype)


def _long_log(x: V) -> tuple[V, V]:
    """log x as its leading digits and the rest, because pow multiplies its error by up to 700."""
    n, m = _split(x)
    inverse, denominator = 1 / (m + 1), _leading(m + 1)
    s = (m - 1) * inverse
    s_high = _leading(s)
    s_low = (m - 1 - s_high * denominator - s_high * (m - (denominator - 1))) * inverse
    s = s_high + s_low
    whole, whole_low = (n * part for part in _LN2_PARTS[x.dtype])
    rest = (s * s * s).multiply_add(polynomial(s * s, _ATANH[x.dtype]), s_low.multiply_add(2, whole_low))
    high = _leading(whole + s_high * 2 + rest)
    return high, whole - high + s_high * 2 + rest


def power(x: V, y: V) -> V:
    """C's pow."""
    if y.constant == 0.5:
        return x.equals(-math.inf).select(math.inf, absolute(x.intrinsic("sqrt")))
    if y.constant in range(-1, _LARGEST_UNROLLED_POWER + 1):
        count = int(y.constant or 0)
        return 1 / x if count < 0 else functools.reduce(operator.mul, [x] * count or [like(x, 1)])
    size, y = absolute(x), clamp(y, -(2.0**100), 2.0**100)  # as good as infinite
    (high, low), y_high = _long_log(size), _leading(y)
    large, small = y_high * high, (y - y_high).multiply_add(high, y * low)
    total = large + small
    ordinary = exp(total, clamp(large - total + small, -1e-3, 1e-3))
    limit = is_nan(y).select(y, (y < 0).select(1 / size, size))
    result = ((size > 0) & (size < math.inf)).select(ordinary, limit)
    whole = nearest(y).equals(y)
    result = (whole & nearest(y * 0.5).differs(y * 0.5)).select(with_sign(result, x), result)
    result = ((x < 0) & (x > -math.inf) & ~whole).select(math.nan, result)
    return (y.equals(0) | x.equals(1)).select(1, result)


def sinh(x: V) -> V:
    grown = expm1(absolute(x))
    return with_sign((absolute(x) < 20).select((grown + grown / (grown + 1)) * 0.5, cosh(x)), x)


def cosh(x: V) -> V:
    root = exp(absolute(x) * 0.5)  # exp itself overflows sooner than cosh
    half = root * 0.5 * root
    return half + 0.25 / half


def _log1p_or_doubled(size: V, argument: V) -> V:
    """log(1 + argument), which is log(2 × size) well before the square of `size` overflows."""
    large = size > 2.0**60
    return log1p(large.select(size, argument)) + large.select(like(size, _LN2), 0)


def asinh(x: V) -> V:
    return with_sign(_log1p_or_doubled(absolute(x), absolute(x) + x * x / (1 + (1 + x * x).intrinsic("sqrt"))), x)


def acosh(x: V) -> V:
    return (x < 1).select(math.nan, _log1p_or_doubled(x, x - 1 + ((x - 1) * (x + 1)).intrinsic("sqrt")))


def atanh(x: V) -> V:
    return with_sign(log1p(absolute(x) * 2 / (1 - absolute(x))) * 0.5, x)
