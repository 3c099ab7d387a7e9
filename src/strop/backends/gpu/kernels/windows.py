"""Depthwise convolutions and pools. A thread takes four channels of a few pixels in a row, which share their loads."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from strop.backends.gpu.codegen.memory import run_from
from strop.backends.gpu.codegen.scalars import Scalar
from strop.backends.gpu.kernels.evaluate import apply_function, evaluate, evaluate_or, write
from strop.backends.gpu.kernels.kernel import THREADS, Kernel, lanes_for
from strop.ir import dims
from strop.ir.dims import Dim, Shape
from strop.ops.reduction import identity
from strop.ops.spatial import Conv, Pool, Window
from strop.schedule.elements import Operand, Sink

_MOST_UNROLLED = 9  # taps


@dataclass(frozen=True)
class WindowTile:
    threads: int
    pixels: int


def tunings(op: Conv | Pool, shape: Shape) -> list[WindowTile]:
    last, threads = op.windows[-1], dims.typical(dims.product(shape)) // 4
    overlaps = last.size > last.stride and last.dilation == 1 and dims.typical(shape[-2]) >= 4
    return [WindowTile(THREADS, min(pixels, 4 if overlaps else 1)) for pixels in (2 if threads >= 1 << 15 else 1, 4)]


def source_of(windows: Sequence[Window], image: Shape, pixel: Shape, tap: Shape) -> tuple[Shape, list[Dim]]:
    """The pixel under a tap, and the conditions that it is not in the padding. Pixels start with the batch."""
    places = [w.source(p, t) for w, p, t in zip(windows, pixel[1:], tap, strict=True)]
    conditions = [place for place, w in zip(places, windows, strict=True) if w.before != 0]
    conditions += [size - 1 - place for place, size, w in zip(places, image[1:], windows, strict=False) if w.after != 0]
    return (pixel[0], *places), conditions


@dataclass(frozen=True)
class Sliding:
    op: Conv | Pool
    x: Operand
    weights: Operand | None = None

    @property
    def taps(self) -> int:
        return math.prod(w.size for w in self.op.windows)

    def emit(self, k: Kernel, tile: WindowTile, sink: Sink) -> None:
        *outer, width, channels = sink.shape
        lanes = lanes_for(channels)
        grid = (*outer, dims.ceildiv(width, tile.pixels), channels // lanes)
        with k.each(dims.product(grid), dims.product(sink.shape) * self.taps * 4) as position:
            *start, column, channel = k.coordinates(position, grid)
            pixels = [(*start, x) for x in run_from(column * tile.pixels, tile.pixels)]
            ragged = not dims.divides(tile.pixels, width)
            own = run_from(channel * lanes, lanes)
            for pixel, results in zip(pixels, self.results(k, pixels, own, ragged=ragged), strict=True):
                with k.when(k.holds(width - 1 - pixel[-1] if ragged else 0)):
                    write(k, sink, [(*pixel, c) for c in own], results)

    def produced(self, sink: Sink, k: Kernel, pixel: Shape, channels: Sequence[Dim]) -> list[Scalar]:
        """Some channels of a pixel, after the epilogue, for a kernel that goes on with them."""
        (results,) = self.results(k, [pixel], channels)
        return [evaluate(k, sink.store((*pixel, c)).value, x) for c, x in zip(channels, results, strict=True)]

    def results(
        self, k: Kernel, pixels: Sequence[Shape], channels: Sequence[Dim], *, ragged: bool = False
    ) -> list[list[Scalar]]:
        """For each pixel and channel. If `ragged`, the last pixels may lie beyond the end of their row."""
        op, x, weights = self.op, self.x, self.weights
        combine = op.combine if isinstance(op, Pool) else "add"
        nothing = identity(combine, x.dtype)
        multiplier = 1 if weights is None else weights.shape[-1] // x.shape[-1]
        totals = [[k.variable(k.constant(nothing, x.dtype)) for _ in channels] for _ in pixels]
        for tap in self._taps(k):
            for pixel, row in zip(pixels, totals, strict=True):
                source, conditions = source_of(op.windows, x.shape, pixel, tap)
                inside = k.holds(*conditions, x.shape[-2] - 1 - source[-1] if ragged else 0)
                for c, total in zip(channels, row, strict=True):
                    value = evaluate_or(k, x.element((*source, c // multiplier)), inside, nothing)
                    if weights is None:
                        total.value = apply_function(combine, total.value, value)
                    else:
                        total.value = value.quick_multiply_add(evaluate(k, weights.element((*tap, 0, c))), total.value)
        return [[total.value for total in row] for row in totals]

    def _taps(self, k: Kernel) -> Iterator[Shape]:
        """The last axes are unrolled, as far as that stays short."""
        sizes = [w.size for w in self.op.windows]
        looped = next(i for i in range(len(sizes) + 1) if math.prod(sizes[i:]) <= _MOST_UNROLLED)
        for outer in k.grid(sizes[:looped]):
            yield from ((*outer, *inner) for inner in itertools.product(*map(range, sizes[looped:])))
