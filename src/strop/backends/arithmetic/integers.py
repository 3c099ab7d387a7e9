"""Integer division, powers and shifts. Results wrap around, and nothing traps unless a divisor is zero."""

import numpy as np

from strop.backends.arithmetic.floats import absolute
from strop.backends.arithmetic.vectors import V
from strop.ir.types import F32, F64, I32


def _unsigned(x: V) -> V:
    return x.bitcast(np.dtype(f"u{x.dtype.itemsize}"))


def divide(a: V, b: V) -> V:
    """Rounds toward zero."""
    if b.constant is not None:  # LLVM multiplies instead
        return -a if b.constant == -1 else a / b
    if a.is_signed:  # the least integer over −1 would trap
        a, b = b.equals(-1).select(-a, a), b.equals(-1).select(1, b)
    if a.lanes == 1 or a.dtype.itemsize == 8:
        return a / b
    # No CPU divides vectors of integers. These floats have digits to spare, so no quotient rounds up to an integer.
    if a.dtype.itemsize == 4:
        return (a.to(F64) / b.to(F64)).to(a.dtype)
    return (a.to(F32) / b.to(F32)).to(I32).to(a.dtype)


def _divided(a: V, b: V) -> tuple[V, V, V]:
    """Quotient and remainder, and whether that quotient is above the true one."""
    quotient = divide(a, b)
    rest = a - quotient * b
    return quotient, rest, rest.differs(0) & ((rest ^ b) < 0)


def remainder(a: V, b: V) -> V:
    return _divided(a, b)[1]


def floor_divide(a: V, b: V) -> V:
    quotient, _, above = _divided(a, b)
    return quotient - above.to(a.dtype)


def modulo(a: V, b: V) -> V:
    _, rest, above = _divided(a, b)
    return above.select(rest + b, rest)


def power(a: V, b: V) -> V:
    """A negative power is zero, except of ±1."""
    f = a.f
    result, square = f.variable(f.constant(1, a.dtype, a.lanes)), f.variable(a)
    count = f.variable((b < 0).select(b & 1, b))
    with f.repeat(lambda: f.any(count.value.differs(0))):
        result.value = (count.value & 1).equals(0).select(result.value, result.value * square.value)
        square.value, count.value = square.value * square.value, count.value >> 1
    return ((b < 0) & absolute(a).differs(1)).select(0, result.value)


def shift_left(a: V, count: V) -> V:
    return (_unsigned(count) < 8 * a.dtype.itemsize).select(a << count, 0)


def shift_right(a: V, count: V) -> V:
    last = 8 * a.dtype.itemsize - 1
    return (_unsigned(count) <= last).select(a >> count, a >> last if a.is_signed else 0)
