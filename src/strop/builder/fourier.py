"""Fourier transforms, as products with tables of the roots of unity. They work in float64, whatever the input."""

import math

from strop.builder import GraphBuilder
from strop.errors import ModelError
from strop.ir import dims
from strop.ir.dims import Dim
from strop.ir.graph import Value
from strop.ir.types import F64

Complex = tuple[Value, Value | None]

_LONGEST_TABLE = 64  # a longer transform is split into shorter ones, if its length is known and not prime


def _roots(b: GraphBuilder, rows: Dim, columns: Dim, length: Dim) -> tuple[Value, Value]:
    """exp(−2πi × row × column / length)."""
    turns = b.cast(b.iota(rows)[:, None] * b.iota(columns) % dims.maximum(length, 1), F64) / length
    return b.map("cos", turns * (2 * math.pi)), b.map("sin", turns * (-2 * math.pi))


def _transformed(b: GraphBuilder, x: Complex, bins: Dim) -> tuple[Value, Value]:
    """The first `bins` of the forward transform along the last axis."""
    real, imaginary = x
    *batch, length = real.shape
    if isinstance(length, int) and length > _LONGEST_TABLE:
        across = next(n for n in range(math.isqrt(length), 0, -1) if length % n == 0)
        if across > 1:  # one step of Cooley and Tukey's algorithm
            down = length // across
            real, imaginary = (
                b.reshape(real, [*batch, down, across]),
                imaginary and b.reshape(imaginary, [*batch, down, across]),
            )
            p, q = _transformed(b, (b.move_axis(real, -1, -2), imaginary and b.move_axis(imaginary, -1, -2)), down)
            cos, sin = _roots(b, across, down, length)
            p, q = (b.move_axis(y, -1, -2) for y in (p * cos - q * sin, p * sin + q * cos))
            p, q = (b.reshape(b.move_axis(y, -1, -2), [*batch, length]) for y in _transformed(b, (p, q), across))
            return b.narrow(p, -1, 0, bins), b.narrow(q, -1, 0, bins)
    cos, sin = _roots(b, length, bins, length)
    if imaginary is None:
        return real @ cos, real @ sin
    return real @ cos - imaginary @ sin, real @ sin + imaginary @ cos


def _parts(b: GraphBuilder, x: Value) -> Complex:
    x = b.reshape(x, [*x.shape[:-1], b.assume(x.shape[-1], "whether the signal is complex")])
    if x.shape[-1] not in (1, 2):
        raise ModelError(f"the last axis of a signal must have size 1 or 2, got {x.shape[-1]}")
    x = b.cast(x, F64)
    return x[..., 0], x[..., 1] if x.shape[-1] == 2 else None


def _fitted(b: GraphBuilder, x: Value, length: Dim) -> Value:
    """Cut or padded with zeros along the axis before the last."""
    after = [0] * (x.rank - 2) + [length - x.shape[-2], 0]
    return b.reshape(b.pad(x, [0] * x.rank, after), [*x.shape[:-2], length, x.shape[-1]])


def along_axis(b: GraphBuilder, x: Value, axis: int, size: Dim, *, inverse: bool, onesided: bool) -> Value:
    """The transform of length `size`. The last axis of x and of the result holds a real part, or both parts.

    With `onesided`, the spectrum is the first half of that of a real signal.
    """
    if axis == x.rank - 1:
        raise ModelError("the last axis holds the parts of complex numbers, so it cannot be transformed")
    real, imaginary = _parts(b, _fitted(b, b.move_axis(x, axis, -2), size))
    if not inverse:
        p, q = _transformed(b, (real, imaginary), size // 2 + 1 if onesided else size)
        if imaginary is None:  # the first and the middle bin are real, and a rounding error could flip their phase
            q = b.where(b.map("equal", b.iota(q.shape[-1]) * 2 % dims.maximum(size, 1), 0), 0, q)
        parts = [p, q]
    else:
        share = b.tensor(1, F64)
        if onesided:  # each bin but the first and the middle one also stands for its mirror image
            twice = b.iota(size) * 2
            share = b.cast(twice <= size, F64) + b.cast((twice > 0) & (twice < size), F64)
        p, q = _transformed(b, (real * share, imaginary and -imaginary * share), size)
        parts = [p / size] if onesided else [p / size, -q / size]
    return b.move_axis(b.stack(parts, -1), -2, axis)
