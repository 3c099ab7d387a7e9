"""The circular functions and their inverses."""

import itertools
import math

from strop.backends.arithmetic.floats import absolute, bits, like, nearest, polynomial, with_sign
from strop.backends.arithmetic.vectors import V
from strop.ir.types import F32, F64, I32, I64, U32, U64, DType

_HALF_PI = 0x1921FB54442D18469898CC51701B839A252049C1  # times 2^156
# Pieces of 26 bits, whose products with either half of a count of quarter turns are exact.
_HALF_PI_PARTS = [(_HALF_PI >> shift & 2**26 - 1) * 2.0 ** (shift - 156) for shift in range(131, 0, -26)]
_REACH = 2.0**48  # of those pieces
_SHORT_PARTS = [float.fromhex(x) for x in ("0x1.921fb6p0", "-0x1.777a5cp-25", "-0x1.ee59dap-50")]  # π/2, in float32
_SHORT_REACH = 2.0**14
_TWO_OVER_PI = int(  # times 2^1196
    "a2f9836e4e441529fc2757d1f534ddc0db6295993c439041fe5163abdebbc561b7246e3a424dd2e006492eea09d1921cfe1d"
    "eb1cb129a73ee88235f52ebb4484e99c7026b45f7e413991d639835339f49c845f8bbdf9283b1ff897ffde05980fef2f118b"
    "5a0a6d1f6d367ecf27cb09b74f463f669e5fea2d7527bac7ebe5f17b3d0739f78a5292ea6bfb5fb11f8d5d0856033046fc7",
    16,
)
_DIGITS = [_TWO_OVER_PI >> shift & 2**26 - 1 for shift in range(1170, -1, -26)]  # in base 2^26
_DIGITS_NEEDED = {F32: 8, F64: len(_DIGITS)}  # for the largest float
_WORDS = [_TWO_OVER_PI >> 1196 - 32 * i & 2**32 - 1 for i in range(8)]  # in base 2^32, from the whole part on
_TERMS = {F32: 5, F64: 9}  # of the Taylor series, up to π/4
_ATAN = {dtype: [(-1) ** k / (2 * k + 1) for k in range(terms)] for dtype, terms in ((F32, 9), (F64, 20))}


def _reduced(size: V, dtype: DType) -> tuple[V, V]:
    """A float64 angle up to _REACH, as whole quarter turns and the rest, with the precision that `dtype` needs."""
    turns = nearest(size * (2 / math.pi))
    many = nearest(turns * 2.0**-24) * 2.0**24
    for part in _HALF_PI_PARTS[: 4 if dtype == F32 else None]:
        size = (turns - many).multiply_add(-part, many.multiply_add(-part, size))
    return turns, size


def _reduced_large(size: V, dtype: DType) -> tuple[V, V]:
    """As `_reduced`, for any angle. Payne and Hanek's method multiplies by 2/π digit by digit, dropping full turns."""
    f, count = size.f, _DIGITS_NEEDED[dtype]
    digits = f.constants(_DIGITS[:count], F64)
    high = (bits(size) & -1 << 27).bitcast(F64)  # so that the product of either half with a digit is exact
    halves = [f.variable(high), f.variable(size - high)]
    turns, rest, lost = (f.variable(like(size, 0)) for _ in range(3))
    for i in f.range(count):
        digit = digits.at(f.index(i))
        for half in halves:
            half.value = half.value * 2.0**-26
            term = half.value * digit
            term = term - nearest(term * 0.25) * 4
            total = rest.value + term
            taken = total - rest.value
            lost.value = lost.value + ((rest.value - (total - taken)) + (term - taken))  # what the sum rounded away
            turns.value, rest.value = turns.value + nearest(total), total - nearest(total)
    return turns.value + 4 * 4 * count, (rest.value + lost.value) * (math.pi / 2)  # full turns keep the count positive


def _reduced_in_float64(x: V) -> tuple[V, V]:
    """|x| as a whole number of quarter turns in the lowest bits, and the rest."""
    f, size = x.f, absolute(x).to(F64)
    parts, far = list(map(f.variable, _reduced(size, x.dtype))), size > _REACH
    with f.when(f.any(far)):
        for part, value in zip(parts, _reduced_large(size, x.dtype), strict=True):
            part.value = far.select(value, part.value)
    turns, rest = (part.value for part in parts)
    return bits(turns + 2.0**52).to(bits(x).dtype), rest.to(x.dtype) + (x - x)  # infinity gives NaN


def _reduced_in_float32(x: V) -> tuple[V, V]:
    """As `_reduced_in_float64`, which it leaves the large angles to. It needs a fused multiply-add."""
    f, rest = x.f, absolute(x)
    turns, far = nearest(rest * (2 / math.pi)), rest > _SHORT_REACH
    for part in _SHORT_PARTS:
        rest = turns.multiply_add(-part, rest)
    parts = [f.variable(bits(turns + 2.0**23)), f.variable(rest)]
    with f.when(f.any(far)):
        for variable, value in zip(parts, _reduced_in_float64(x), strict=True):
            variable.value = far.select(value, variable.value)
    return parts[0].value, parts[1].value


def _reduced_in_integers(x: V) -> tuple[V, V]:
    """As `_reduced_in_float64`, for float32. Of 2/π, it takes the 96 bits that matter at the exponent of x."""
    size = absolute(x).bitcast(U32)
    digits, first = (size & 0x7FFFFF | 0x800000).to(U64), (size >> 23).maximum(120) - 120
    words = []
    for i in range(4):
        word = like(size, _WORDS[i])
        for skipped in range(1, len(_WORDS) - 3):
            word = (first >> 5).equals(skipped).select(_WORDS[i + skipped], word)
        words.append(word)
    shift = first & 31
    high, middle, low = ((a << shift | b >> 1 >> 31 - shift).to(U64) for a, b in itertools.pairwise(words))
    turns = (digits * high << 32) + digits * middle + (digits * low >> 32)  # in units of 2^−62, and modulo 4
    rest = (turns << 2).bitcast(I64).to(F32) * (math.pi / 2 * 2.0**-64)
    whole, small = (turns + 2**61 >> 62).to(I32), absolute(x) < math.pi / 4
    return small.select(0, whole), small.select(absolute(x), (size < 0x7F800000).select(rest, math.nan))


def _quadrant_sine_cosine(x: V) -> tuple[V, V, V]:
    """A whole number of quarter turns in the lowest bits, and the sine and cosine of the rest of |x|."""
    if not x.f.target.has_float64:
        turns, r = _reduced_in_integers(x)
    elif x.dtype == F32 and x.f.target.fused:
        turns, r = _reduced_in_float32(x)
    else:
        turns, r = _reduced_in_float64(x)
    sine, cosine = (
        polynomial(r * r, [(-1) ** k / math.factorial(2 * k + odd) for k in range(_TERMS[x.dtype] + 1 - odd)])
        for odd in (1, 0)
    )
    return turns, r * sine, cosine


def _sine(turns: V, sine: V, cosine: V) -> V:
    value = (turns & 1).equals(0).select(sine, cosine)
    return (turns & 2).equals(0).select(value, -value)


def sin(x: V) -> V:
    return _sine(*_quadrant_sine_cosine(x)) * with_sign(like(x, 1), x)


def cos(x: V) -> V:
    turns, sine, cosine = _quadrant_sine_cosine(x)
    return _sine(turns + 1, sine, cosine)


def tan(x: V) -> V:
    return sin(x) / cos(x)


def atan2(y: V, x: V) -> V:
    low, high = absolute(x).minimum(absolute(y)), absolute(x).maximum(absolute(y))
    slope = low.equals(high).select(high.differs(0).to(x.dtype), low / high)  # neither 0/0 nor ∞/∞
    steep = slope > math.tan(math.pi / 8)
    t = steep.select((slope - 1) / (slope + 1), slope)
    angle = t.multiply_add(polynomial(t * t, _ATAN[x.dtype]), steep.select(like(x, math.pi / 4), 0))
    angle = (absolute(y) > absolute(x)).select(math.pi / 2 - angle, angle)
    return with_sign((bits(x) < 0).select(math.pi - angle, angle), y)


def atan(x: V) -> V:
    return atan2(x, like(x, 1))


def _other_side(x: V) -> V:
    """√(1 − x²), in a form that stays accurate near ±1."""
    return ((1 - x) * (1 + x)).intrinsic("sqrt")


def asin(x: V) -> V:
    return atan2(x, _other_side(x))


def acos(x: V) -> V:
    return atan2(_other_side(x), x)
