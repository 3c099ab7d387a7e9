"""64-bit integers as two words. Browsers and many phones have no such type."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import TYPE_CHECKING

from strop.ir.types import BOOL, F32, I32, U32, U64, DType

if TYPE_CHECKING:
    from strop.backends.gpu.codegen.scalars import Scalar

    Binary = Callable[[Scalar, Scalar], Scalar]


def _add(a: Scalar, b: Scalar) -> Scalar:
    (a_low, a_high), (b_low, b_high) = a.words(), b.words()
    low = a_low + b_low
    return low.with_upper_word(a_high + b_high + (low < a_low).to(U32), a.dtype)


def _subtract(a: Scalar, b: Scalar) -> Scalar:
    (a_low, a_high), (b_low, b_high) = a.words(), b.words()
    return (a_low - b_low).with_upper_word(a_high - b_high - (a_low < b_low).to(U32), a.dtype)


def _multiply(a: Scalar, b: Scalar) -> Scalar:
    (a_low, a_high), (b_low, b_high) = a.words(), b.words()
    a0, a1, b0, b1 = a_low & 0xFFFF, a_low >> 16, b_low & 0xFFFF, b_low >> 16
    first = a1 * b0 + (a0 * b0 >> 16)
    second = a0 * b1 + (first & 0xFFFF)
    carried = a1 * b1 + (first >> 16) + (second >> 16)
    return (a_low * b_low).with_upper_word(carried + a_low * b_high + a_high * b_low, a.dtype)


def _divide_unsigned(a: Scalar, b: Scalar) -> Scalar:
    """Long division, unless both fit a word."""
    f, (a_low, a_high), (b_low, b_high) = a.f, a.words(), b.words()
    quotient = f.variable((a_low / b_low).to(U64))
    with f.when((a_high | b_high).differs(0)):
        rest, quotient.value = f.variable(f.constant(0, U64)), a
        for _ in f.range(64):
            lost = (rest.value >> 63).differs(0)
            grown = rest.value << 1 | quotient.value >> 63
            fits = lost | (grown >= b)
            rest.value, quotient.value = fits.select(grown - b, grown), quotient.value << 1 | fits.to(U64)
    return quotient.value


def _divide(a: Scalar, b: Scalar) -> Scalar:
    quotient = a.f.call(_divide_unsigned, abs(a).bitcast(U64), abs(b).bitcast(U64), inline_constants=False)
    quotient = quotient.bitcast(a.dtype)
    return ((a ^ b) < 0).select(-quotient, quotient) if a.is_signed else quotient


def _bitwise(combine: Binary) -> Binary:
    def on_both_words(a: Scalar, b: Scalar) -> Scalar:
        low, high = map(combine, a.words(), b.words())
        return low.with_upper_word(high, a.dtype)

    return on_both_words


def _upper(x: Scalar) -> Scalar:
    """The upper word, with the sign of the whole."""
    return x.words()[1].bitcast(I32 if x.is_signed else U32)


def _shift_left(a: Scalar, count: Scalar) -> Scalar:
    (low, high), n = a.words(), count.words()[0]
    far, shifted = (n & 32).differs(0), low << n
    return far.select(0, shifted).with_upper_word(far.select(shifted, high << n | low >> 1 >> ~n), a.dtype)


def _shift_right(a: Scalar, count: Scalar) -> Scalar:
    (low, high), n, upper = a.words(), count.words()[0], _upper(a)
    far, shifted = (n & 32).differs(0), (upper >> n.to(upper.dtype)).bitcast(U32)
    sign = (upper >> 31).bitcast(U32) if a.is_signed else 0
    return far.select(shifted, low >> n | high << 1 << ~n).with_upper_word(far.select(sign, shifted), a.dtype)


def _less(a: Scalar, b: Scalar) -> Scalar:
    return (_upper(a) < _upper(b)) | (_upper(a).equals(_upper(b)) & (a.words()[0] < b.words()[0]))


def _equal(a: Scalar, b: Scalar) -> Scalar:
    (a_low, a_high), (b_low, b_high) = a.words(), b.words()
    return a_low.equals(b_low) & a_high.equals(b_high)


OPERATORS: dict[str, Binary] = {
    "+": _add,
    "-": _subtract,
    "*": _multiply,
    "/": _divide,
    "&": _bitwise(operator.and_),
    "|": _bitwise(operator.or_),
    "^": _bitwise(operator.xor),
    "<<": _shift_left,
    ">>": _shift_right,
    "<": _less,
    "<=": lambda a, b: ~_less(b, a),
    "==": _equal,
    "!=": lambda a, b: ~_equal(a, b),
}


def converted(x: Scalar, dtype: DType) -> Scalar:
    """`Scalar.to`, where either type has 64 bits."""
    if x.dtype.itemsize == dtype.itemsize:
        return x.bitcast(dtype)
    if dtype == F32:
        return x.f.call(_to_float, x)
    if x.dtype.itemsize == 8:
        return x.words()[0].to(dtype)
    if x.is_float:
        high = (abs(x) * 2.0**-32).intrinsic("floor")
        size = (abs(x) - high * 2.0**32).to(U32).with_upper_word(high.to(U32), dtype)
        return (x < 0).select(-size, size)
    if x.dtype == BOOL or not x.is_signed:
        return x.to(U32).with_upper_word(0, dtype)
    return x.to(I32).bitcast(U32).with_upper_word((x.to(I32) >> 31).bitcast(U32), dtype)


def _to_float(x: Scalar) -> Scalar:
    """Of the upper 32 digits, with the lowest set if any below it is, so that it rounds only once."""
    size = abs(x).bitcast(U64)
    dropped = 32 - size.words()[1].leading_zeros()
    leading = size >> dropped.to(U64)
    sticky = (leading << dropped.to(U64)).differs(size).to(U32)
    result = (leading.words()[0] | sticky).to(F32) * (dropped + 127 << 23).bitcast(F32)
    return (x < 0).select(-result, result) if x.is_signed else result
