"""Seeded inputs that hold every edge of a type."""

import functools
import math

import numpy as np

from strop.ir.types import BOOL, F32, F64, I8, I16, I32, I64, U8, U16, U32, U64, integer_range, is_float

INTEGERS = [I8, I16, I32, I64, U8, U16, U32, U64]
ARITHMETIC = [BOOL, *INTEGERS, F32, F64]


def bits_of(x):
    return x.view(f"u{x.itemsize}")


def every_value(dtype, width=None):
    return np.arange(2 ** (width or 8 * dtype.itemsize)).astype(f"u{dtype.itemsize}").view(dtype)


def with_neighbours(x):
    return np.concatenate([x, np.nextafter(x, -np.inf), np.nextafter(x, np.inf)])


@functools.cache
def edges(dtype):
    if dtype == BOOL:
        return np.array([False, True])
    if not is_float(dtype):
        (low, high), width = integer_range(dtype), 8 * dtype.itemsize
        near = [0, 1, 2, 3, 7, width - 1, width, width + 1, 256, high // 2, high // 2 + 1, high - 1, high, high + 1]
        return np.array(sorted({x for size in near for x in (size, -size) if low <= x <= high}), dtype)
    info = np.finfo(dtype)
    whole = 2.0**info.nmant
    sizes = [0, info.tiny, 1e-20, 0.5, 1 - info.epsneg, 1, 1 + info.eps, 1.5, 2, 2.5, 3, math.pi / 2, math.pi, 10, 100]
    sizes += [info.smallest_subnormal, 3 * info.smallest_subnormal, info.tiny / 3]
    sizes += [whole - 0.5, whole + 1, 2 * whole, 1e30, info.max, math.inf, math.nan]
    payload = ~bits_of(np.zeros(1, dtype))
    return np.concatenate([np.array(sizes, dtype), -np.array(sizes, dtype), payload.view(dtype)])


def random(dtype, count, rng):
    """Values of every magnitude, and for floats more of the ordinary ones."""
    if dtype == BOOL:
        return rng.random(count) < 0.5
    raw = np.frombuffer(rng.bytes(count * dtype.itemsize), dtype)
    if not is_float(dtype):
        return raw >> rng.integers(0, 8 * dtype.itemsize, count).astype(dtype)
    overflow = 1.2 * math.log(np.finfo(dtype).max)
    kinds = [
        np.where(np.isfinite(raw), raw, 0),
        *(rng.uniform(-reach, reach, count) for reach in (1, 4, 10, overflow)),
        rng.normal(size=count) * 10 ** rng.uniform(-8, 7, count),
        1 + rng.normal(size=count) * 10 ** rng.uniform(-7, 0, count),
        rng.integers(-40, 40, count) / 2,
    ]
    return np.choose(rng.integers(len(kinds), size=count), kinds).astype(dtype)


@functools.cache
def operands(dtype, arity, count=4000):
    """All combinations of edges, or of all values where there are at most 65,536, and then random ones."""
    rng = np.random.default_rng(arity)
    values = every_value(dtype) if dtype != BOOL and dtype.itemsize * arity <= 2 else edges(dtype)
    return [np.concatenate([x.ravel(), random(dtype, count, rng)]) for x in np.meshgrid(*[values] * arity)]
