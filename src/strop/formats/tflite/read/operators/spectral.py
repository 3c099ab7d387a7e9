"""Fourier transforms, and the parts of complex numbers."""

import math

import numpy as np

from strop.builder import GraphBuilder
from strop.errors import ModelError
from strop.formats.tflite.read.registry import Complex, Node, lower_all, lowers
from strop.ir.dims import MAX_SIZE
from strop.ir.graph import Value
from strop.ir.types import F32

_LONGEST_AS_ONE_PRODUCT = 512

lower_all({"REAL": lambda b, n: n.item(0, Complex).real, "IMAG": lambda b, n: n.item(0, Complex).imag})


@lowers("COMPLEX_ABS")
def _complex_abs(b: GraphBuilder, n: Node) -> Value:
    z = n.item(0, Complex)
    return b.map("sqrt", z.real * z.real + z.imag * z.imag)


def _roots(b: GraphBuilder, rows: int, columns: int, length: int) -> Complex:
    b.afford(24 * rows * columns, "the table of a Fourier transform")
    angles = np.outer(np.arange(rows), np.arange(columns)) % length * (-2 * math.pi / length)
    return Complex(b.constant(np.cos(angles), F32), b.constant(np.sin(angles), F32))


def _swapped(b: GraphBuilder, z: Complex) -> Complex:
    return z.each(lambda x: b.move_axis(x, -1, -2))


def _transformed(b: GraphBuilder, z: Value | Complex, length: int, count: int) -> Complex:
    """The first `count` frequencies along the last axis. A long axis is split in two, as Cooley and Tukey do."""
    if length == 1 and isinstance(z, Complex):
        return z
    short = max(factor for factor in range(1, math.isqrt(length) + 1) if length % factor == 0)
    if length <= _LONGEST_AS_ONE_PRODUCT or short == 1:
        roots = _roots(b, length, count, length)
        return z.times(roots, b.matmul) if isinstance(z, Complex) else roots.each(lambda part: z @ part)

    def columns(x: Value) -> Value:
        return b.move_axis(b.reshape(x, [*x.shape[:-1], short, length // short]), -1, -2)

    inner = _transformed(b, z.each(columns) if isinstance(z, Complex) else columns(z), short, short)
    inner = _swapped(b, inner.times(_roots(b, length // short, short, length)))
    outer = _swapped(b, _transformed(b, inner, length // short, -(-count // short)))
    return outer.each(lambda x: b.reshape(x, [*x.shape[:-2], x.shape[-2] * short])[..., :count])


@lowers("RFFT2D")
def _rfft2d(b: GraphBuilder, n: Node) -> Complex:
    x, (height, width) = n[0], n.ints(1, "the lengths of the transform", 2)
    if x.rank < 2 or not 0 < min(height, width) <= max(height, width) <= MAX_SIZE:
        raise ModelError(f"a transform of {height} by {width} does not suit {x.type}")
    x = b.pad(x, [0] * x.rank, [*[0] * (x.rank - 2), height - x.shape[-2], width - x.shape[-1]])
    rows = _transformed(b, x, width, width // 2 + 1)
    return _swapped(b, _transformed(b, _swapped(b, rows), height, height))
