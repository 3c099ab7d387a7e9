"""The circular functions and their inverses."""

import math

from strop.backends.cpu.codegen.floats import bits, like, nearest, polynomial, with_sign
from strop.backends.cpu.codegen.function import function_of
from strop.backends.cpu.codegen.memory import stack_array
from strop.backends.cpu.codegen.vectors import Vec
from strop.ir.types import F32, F64, DType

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
_TERMS = {F32: 5, F64: 9}  # of the Taylor series, up to π/4
_ATAN = {dtype: [(-1) ** k / (2 * k + 1) for k in range(terms)] for dtype, terms in ((F32, 9), (F64, 20))}


def _reduced(size: Vec, dtype: DType) -> tuple[Vec, Vec]:
    """A float64 angle up to _REACH, as whole quarter turns and the rest, with the precision that `dtype` needs."""
    turns = nearest(size * (2 / math.pi))
    many = nearest(turns * 2.0**-24) * 2.0**24
    for part in _HALF_PI_PARTS[: 4 if dtype == F32 else None]:
        size = (turns - many).multiply_add(-part, many.multiply_add(-part, size))
    return turns, size


def _reduced_large(size: Vec, dtype: DType) -> tuple[Vec, Vec]:
    """As `_reduced`, for any angle. Payne and Hanek's method multiplies by 2/π digit by digit, dropping full turns."""
    f, count = function_of(size), _DIGITS_NEEDED[dtype]
    digits = stack_array(f, F64, count)
    digits[f.lane(count)] = f.constants(_DIGITS[:count], F64)
    high = (bits(size) & -1 << 27).bitcast(F64)  # so that the product of either half with a digit is exact
    halves = [f.variable(high), f.variable(size - high)]
    turns, rest, lost = (f.variable(like(size, 0)) for _ in range(3))
    for i in f.range(count):
        for half in halves:
            half.value = half.value * 2.0**-26
            term = half.value * digits[i]
            term = term - nearest(term * 0.25) * 4
            total = rest.value + term
            taken = total - rest.value
            lost.value = lost.value + ((rest.value - (total - taken)) + (term - taken))  # what the sum rounded away
            turns.value, rest.value = turns.value + nearest(total), total - nearest(total)
    return turns.value + 4 * 4 * count, (rest.value + lost.value) * (math.pi / 2)  # full turns keep the count positive


def _reduced_in_float64(x: Vec) -> tuple[Vec, Vec]:
    """|x| as a whole number of quarter turns in the lowest bits, and the rest."""
    f, size = function_of(x), abs(x).to(F64)
    parts, far = list(map(f.variable, _reduced(size, x.dtype))), size > _REACH
    with f.when(f.any(far)):
        for part, value in zip(parts, _reduced_large(size, x.dtype), strict=True):
            part.value = far.select(value, part.value)
    turns, rest = (part.value for part in parts)
    return bits(turns + 2.0**52).to(bits(x).dtype), rest.to(x.dtype) + (x - x)  # infinity gives NaN


def _reduced_in_float32(x: Vec) -> tuple[Vec, Vec]:
    """As `_reduced_in_float64`, which it leaves the large angles to. It needs a fused multiply-add."""
    f, rest = function_of(x), abs(x)
    turns, far = nearest(rest * (2 / math.pi)), rest > _SHORT_REACH
    for part in _SHORT_PARTS:
        rest = turns.multiply_add(-part, rest)
    parts = [f.variable(bits(turns + 2.0**23)), f.variable(rest)]
    with f.when(f.any(far)):
        for variable, value in zip(parts, _reduced_in_float64(x), strict=True):
            variable.value = far.select(value, variable.value)
    return parts[0].value, parts[1].value


def _quadrant_sine_cosine(x: Vec) -> tuple[Vec, Vec, Vec]:
    """A whole number of quarter turns in the lowest bits, and the sine and cosine of the rest of |x|."""
    turns, r = _reduced_in_float32(x) if x.dtype == F32 and x.f.target.fused else _reduced_in_float64(x)
    sine, cosine = (
        polynomial(r * r, [(-1) ** k / math.factorial(2 * k + odd) for k in range(_TERMS[x.dtype] + 1 - odd)])
        for odd in (1, 0)
    )
    return turns, r * sine, cosine


def _sine(turns: Vec, sine: Vec, cosine: Vec) -> Vec:
    value = (turns & 1).equals(0).select(sine, cosine)
    return (turns & 2).equals(0).select(value, -value)


def sin(x: Vec) -> Vec:
    return _sine(*_quadrant_sine_cosine(x)) * with_sign(like(x, 1), x)


def cos(x: Vec) -> Vec:
    turns, sine, cosine = _quadrant_sine_cosine(x)
    return _sine(turns + 1, sine, cosine)


def tan(x: Vec) -> Vec:
    return sin(x) / cos(x)


def atan2(y: Vec, x: Vec) -> Vec:
    low, high = abs(x).minimum(abs(y)), abs(x).maximum(abs(y))
    slope = low.equals(high).select(high.differs(0).to(x.dtype), low / high)  # neither 0/0 nor ∞/∞
    steep = slope > math.tan(math.pi / 8)
    t = steep.select((slope - 1) / (slope + 1), slope)
    angle = t.multiply_add(polynomial(t * t, _ATAN[x.dtype]), steep.select(like(x, math.pi / 4), 0))
    angle = (abs(y) > abs(x)).select(math.pi / 2 - angle, angle)
    return with_sign((bits(x) < 0).select(math.pi - angle, angle), y)


def atan(x: Vec) -> Vec:
    return atan2(x, like(x, 1))


def _other_side(x: Vec) -> Vec:
    """√(1 − x²), in a form that stays accurate near ±1."""
    return ((1 - x) * (1 + x)).intrinsic("sqrt")


def asin(x: Vec) -> Vec:
    return atan2(x, _other_side(x))


def acos(x: Vec) -> Vec:
    return atan2(_other_side(x), x)
