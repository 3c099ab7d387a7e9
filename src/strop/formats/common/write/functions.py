"""Elementwise functions in terms of commoner ones, for a format that lacks them."""

import math
from collections.abc import Callable

import numpy as np

from strop.builder import GraphBuilder
from strop.ir.graph import Value
from strop.ir.types import BOOL, I32, category, is_float

# Abramowitz and Stegun's formula 7.1.26, good to 1.5e-7.
_ERF_STEP, _ERF_TERMS = 0.3275911, (1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592)


def _erf(b: GraphBuilder, x: Value) -> Value:
    t = 1 / (abs(x) * _ERF_STEP + 1)
    total = t * _ERF_TERMS[0]
    for term in _ERF_TERMS[1:]:
        total = (total + term) * t
    return (1 - total * b.map("exp", -(x * x))) * b.map("sign", x)


def _log1p(b: GraphBuilder, x: Value) -> Value:
    """Near zero, the error of rounding 1 + x is divided out again."""
    rounded = x + 1
    log = b.map("log", rounded)
    return b.where(b.map("equal", rounded, 1), x, b.where(x < 1, log * (x / (rounded - 1)), log))


def _asinh(b: GraphBuilder, x: Value) -> Value:
    size = abs(x)
    return b.map("log1p", size + size / (b.map("sqrt", 1 / (x * x) + 1) + 1 / size)) * b.map("sign", x)


def _atan2(b: GraphBuilder, y: Value, x: Value) -> Value:
    angle = b.map("atan", b.where(b.map("equal", y, 0), y, y / x))
    return b.where(x < 0, b.where(y < 0, angle - math.pi, angle + math.pi), angle)


def _other_side(b: GraphBuilder, x: Value) -> Value:
    return b.map("sqrt", (1 - x) * (x + 1))


def _with_divisor_sign(b: GraphBuilder, x: Value, y: Value) -> Value:
    rest = b.map("rem", x, y)
    return b.where(b.map("sign", rest) * b.map("sign", y) < 0, rest + y, rest)


def _with_dividend_sign(b: GraphBuilder, x: Value, y: Value) -> Value:
    return b.map("mod", abs(x), abs(y)) * b.map("sign", x) if is_float(x.dtype) else x - x / y * y


def _and(b: GraphBuilder, x: Value, y: Value) -> Value | None:
    """x + y − (x ^ y) is twice x & y, so it is taken of the halves."""
    return (x >> 1) + (y >> 1) - ((x ^ y) >> 1) + (x % 2) * (y % 2) if x.dtype == I32 else None


def _shift_left(b: GraphBuilder, x: Value, count: Value) -> Value:
    bits = 8 * x.dtype.itemsize
    powers = np.left_shift(x.dtype.type(1), np.arange(bits + 1, dtype=x.dtype))
    return x * b.gather(b.constant(powers), b.cast(b.where(count < 0, bits, b.clip(count, high=bits)), I32))


def _shift_right(b: GraphBuilder, x: Value, count: Value) -> Value | None:
    """Of signed integers, by way of unsigned ones."""
    if category(x.dtype) != "int" or x.dtype.itemsize < 4:
        return None
    unsigned = f"u{x.dtype.itemsize}"
    count = b.where(count < 0, 8 * x.dtype.itemsize - 1, b.clip(count, high=8 * x.dtype.itemsize - 1))
    shifted = b.cast(b.cast(b.where(x < 0, -1 - x, x), unsigned) >> b.cast(count, unsigned), x.dtype)
    return b.where(x < 0, -1 - shifted, shifted)


DECOMPOSITIONS: dict[str, Callable[..., Value | None]] = {
    "erf": _erf,
    "expm1": lambda b, x: b.map("tanh", x * 0.5) * (b.map("exp", x) + 1),
    "log1p": _log1p,
    "tan": lambda b, x: b.map("sin", x) / b.map("cos", x),
    "asin": lambda b, x: b.map("atan2", x, _other_side(b, x)),
    "acos": lambda b, x: b.map("atan2", _other_side(b, x), x),
    "atan": lambda b, x: b.map("atan2", x, 1),
    "atan2": _atan2,
    "sinh": lambda b, x: b.map("tanh", x) * b.map("cosh", x),
    "cosh": lambda b, x: (b.map("exp", x) + b.map("exp", -x)) * 0.5,
    "asinh": _asinh,
    "acosh": lambda b, x: b.map("log1p", x - 1 + b.map("sqrt", x - 1) * b.map("sqrt", x + 1)),
    "atanh": lambda b, x: b.map("log1p", x * 2 / (1 - x)) * 0.5,
    "abs": lambda b, x: b.map("max", x, -x),
    "sign": lambda b, x: b.clip(x, -1, 1),
    "floor_div": lambda b, x, y: b.map("floor", x / y),
    "mod": _with_divisor_sign,
    "rem": _with_dividend_sign,
    "not": lambda b, x: ~x.dtype.type(0) - x,
    "and": _and,
    "or": lambda b, x, y: x ^ y ^ (x & y) if x.dtype == I32 else None,
    "xor": lambda b, x, y: (x | y) & ~(x & y) if x.dtype == BOOL else None,
    "shift_left": _shift_left,
    "shift_right": _shift_right,
}
