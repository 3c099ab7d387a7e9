"""Fast Fourier transforms of any length. They work in float64, whatever the input.

A known length is split into its factors, and each short one is a product with a table of the roots of unity. A length
that is free, or a large prime, becomes a convolution whose length is a power of two (Bluestein's algorithm).
"""

import math
from collections.abc import Sequence

import numpy as np

from strop.builder import GraphBuilder
from strop.builder.control import Step
from strop.errors import ModelError
from strop.ir import dims
from strop.ir.dims import Dim
from strop.ir.graph import Value
from strop.ir.types import F64, I32, I64

Complex = tuple[Value, Value | None]

_LONGEST_TABLE = 64  # a longer transform is split into shorter ones, if its length is known and not prime
_LONGEST_PRIME_TABLE = 256


def _turned(b: GraphBuilder, turns: Value) -> tuple[Value, Value]:
    """exp(−2πi × turns)."""
    return b.map("cos", turns * (2 * math.pi)), b.map("sin", turns * (-2 * math.pi))


def _roots(b: GraphBuilder, rows: Dim, columns: Dim, length: Dim) -> tuple[Value, Value]:
    """exp(−2πi × row × column / length)."""
    return _turned(b, b.cast(b.iota(rows)[:, None] * b.iota(columns) % dims.maximum(length, 1), F64) / length)


def _times(x: Complex, y: tuple[Value, Value]) -> tuple[Value, Value]:
    (p, q), (r, s) = x, y
    return (p * r, p * s) if q is None else (p * r - q * s, p * s + q * r)


def _by_convolution(b: GraphBuilder, x: Complex, bins: Dim) -> tuple[Value, Value]:
    """As j × k = (j² + k² − (k − j)²) / 2, the transform convolves with a chirp, between two products with it."""
    length = x[0].shape[-1]
    powers = b.constant(2.0 ** np.arange(31), F64)
    too_short = b.cast(powers < b.tensor(dims.maximum(length + bins - 1, 2), F64), F64)
    (stages,) = b.dims(b.cast(b.sum(too_short), I64), low=1)
    (half,) = b.dims(b.cast((b.sum(too_short * powers) + 1) / 2, I64), low=1)

    def filled(part: Value) -> Value:
        after = [0] * (part.rank - 1) + [2 * half - length]
        return b.reshape(b.pad(part, [0] * part.rank, after), [*part.shape[:-1], 2 * half])

    period, places = 2 * dims.maximum(length, 1), b.iota(2 * half)
    chirp = _turned(b, b.cast(b.iota(length) * b.iota(length) % period, F64) / period)
    lags = b.where(places < bins, places, 2 * half - places)
    cos, sin = (b.gather(b.pad(part, [0], [1]), b.map("min", lags, length)) for part in chirp)
    roots = _turned(b, b.iota(half, F64) / (2 * half))
    signal = _scrambled_transform(b, [filled(part) for part in _times(x, chirp)], roots, stages)
    response = _scrambled_transform(b, [cos / (2 * half), sin / (-2 * half)], roots, stages)
    p, q = (b.narrow(part, -1, 0, bins) for part in _unscrambled_inverse(b, _times(signal, response), roots, stages))
    return _times((p, q), (b.narrow(chirp[0], 0, 0, bins), b.narrow(chirp[1], 0, 0, bins)))


def _twiddles(b: GraphBuilder, roots: tuple[Value, Value], stage: Dim) -> tuple[Value, Value]:
    places = b.iota(roots[0].size, I32) & -b.gather(b.constant(1 << np.arange(31), I32), b.tensor(stage))
    return b.gather(roots[0], places), b.gather(roots[1], places)


def _scrambled_transform(
    b: GraphBuilder, x: Sequence[Value], roots: tuple[Value, Value], stages: Dim
) -> tuple[Value, Value]:
    """Of length 2 ** stages, in bit-reversed order. In Pease's form, every stage moves the elements alike."""
    half = roots[0].size

    def stage(i: Dim, *parts: Value) -> Step:
        (p, r), (q, s) = ([b.narrow(part, -1, start, half) for start in (0, half)] for part in parts)
        pairs = zip((p + r, q + s), _times((p - r, q - s), _twiddles(b, roots, i)), strict=True)
        return Step(
            [b.reshape(b.where([True, False], even[..., None], odd[..., None]), x[0].shape) for even, odd in pairs]
        )

    real, imaginary = b.loop(stage, x, limit=stages)
    return real, imaginary


def _unscrambled_inverse(b: GraphBuilder, x: Sequence[Value], roots: tuple[Value, Value], stages: Dim) -> list[Value]:
    """Undoes `_scrambled_transform` stage by stage, but for a factor of the length."""

    def stage(i: Dim, *parts: Value) -> Step:
        (p, r), (q, s) = ([b.narrow(part, -1, start, roots[0].size, 2) for start in (0, 1)] for part in parts)
        cos, sin = _twiddles(b, roots, stages - 1 - i)
        r, s = _times((r, s), (cos, -sin))
        return Step([b.concat([p + r, p - r], -1), b.concat([q + s, q - s], -1)])

    return b.loop(stage, x, limit=stages)


def _by_pairs(b: GraphBuilder, x: Value, half: int) -> tuple[Value, Value]:
    """Half the spectrum of a real signal. Its even and odd elements are transformed together, as complex numbers."""
    p, q = _transformed(b, (x[..., 0::2], x[..., 1::2]), half)
    p, q = (b.concat([part, part[..., :1]], -1) for part in (p, q))
    r, s = b.flip(p, -1), b.flip(q, -1)
    odd = _times((q + s, r - p), _turned(b, b.iota(half + 1, F64) / (2 * half)))
    return (p + r + odd[0]) * 0.5, (q - s + odd[1]) * 0.5


def _transformed(b: GraphBuilder, x: Complex, bins: Dim) -> tuple[Value, Value]:
    """The first `bins` of the forward transform along the last axis."""
    real, imaginary = x
    *batch, length = real.shape
    if isinstance(length, int) and length > _LONGEST_TABLE:
        if imaginary is None and length % 2 == 0 and bins == length // 2 + 1:
            return _by_pairs(b, real, length // 2)
        across = next(n for n in range(math.isqrt(length), 0, -1) if length % n == 0)
        if across > 1:  # one step of Cooley and Tukey's algorithm
            down = length // across
            real, imaginary = (
                b.reshape(real, [*batch, down, across]),
                imaginary and b.reshape(imaginary, [*batch, down, across]),
            )
            p, q = _transformed(b, (b.move_axis(real, -1, -2), imaginary and b.move_axis(imaginary, -1, -2)), down)
            p, q = (b.move_axis(y, -1, -2) for y in _times((p, q), _roots(b, across, down, length)))
            rows = dims.ceildiv(bins, down)
            p, q = (b.reshape(b.move_axis(y, -1, -2), [*batch, rows * down]) for y in _transformed(b, (p, q), rows))
            return b.narrow(p, -1, 0, bins), b.narrow(q, -1, 0, bins)
    if not isinstance(length, int) or length > _LONGEST_PRIME_TABLE:
        return _by_convolution(b, x, bins)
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
