"""Depthwise convolution and pooling: a window slides over each channel alone, and channels fill the vectors.

Padding is never stored. Taps that would fall into it are left out: by loop bounds in the outer axes, and along a row
by code of its own for the tiles at the two ends.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import Literal

from strop.backends.arithmetic import functions
from strop.backends.cpu.codegen.blocks import Variable
from strop.backends.cpu.kernels.axes import Loop, binding, vectors, width
from strop.backends.cpu.kernels.evaluate import At, evaluate, write
from strop.backends.cpu.kernels.kernel import Kernel
from strop.ir import dims
from strop.ir.dims import Dim, Symbol
from strop.ops.reduction import identity
from strop.ops.spatial import Window
from strop.schedule.elements import Operand, Sink, instructions, split_bias

_WIDEST_UNROLLED = 7  # taps along a row
_SUMS = 8
_ENOUGH_TASKS, _FEWEST_CHANNELS = 96, 48


def taps_inside(window: Window, position: Dim, length: Dim) -> tuple[Dim, Dim]:
    """The taps that lie inside the image, as a start and a stop."""
    origin = window.source(position, 0)
    start = dims.maximum(dims.ceildiv(-origin, window.dilation), 0) if window.before != 0 else 0
    if window.after == 0:
        return start, window.size
    return start, dims.minimum(dims.ceildiv(length - origin, window.dilation), window.size)


def each_tap(k: Kernel, bounds: Sequence[tuple[Dim, Dim]]) -> Iterator[tuple[Dim, ...]]:
    """Nested loops, each from a start to a stop."""
    if not bounds:
        yield ()
        return
    for tap in k.range(*bounds[0]):
        yield from ((tap, *rest) for rest in each_tap(k, bounds[1:]))


class Sliding:
    def __init__(
        self,
        k: Kernel,
        combine: Literal["add", "max"],
        windows: Sequence[Window],
        x: Operand,
        w: Operand | None,
        sink: Sink,
    ) -> None:
        self.k, self.combine, self.x, self.sink = k, combine, x, sink
        *self.outer_windows, self.window = windows
        self.length, self.count = x.shape[-2], sink.shape[-2]
        *self.outer, self.column, self.channel = map(Loop.over, sink.shape)
        self.taps = [Loop.over(window.size) for window in windows]
        self.source = Loop.over(self.length)
        index = sink.absolute(loop.symbol.dim for loop in (*self.outer, self.column, self.channel))
        self.positions = index[1:-2]
        rows = [
            v.source(i, tap.symbol.dim)
            for v, i, tap in zip(self.outer_windows, self.positions, self.taps, strict=False)
        ]
        multiplier = 1 if x.shape[-1] == sink.shape[-1] else sink.shape[-1] // x.shape[-1]
        self.element = x.element((index[0], *rows, self.source.symbol.dim, index[-1] // multiplier))
        self.weight = None if w is None else w.element((*(tap.symbol.dim for tap in self.taps), 0, index[-1]))
        self.bias, self.store = None, sink.store(index)
        if combine == "add":
            self.bias, self.store = split_bias(self.store, [self.column.symbol])
        self.lanes = k.target.lanes(x.dtype)
        self.sums = _SUMS if instructions(self.store) < 24 else _SUMS // 2
        self.parts = self._parts()
        self.first_channel: Dim = 0

    def _parts(self) -> int:
        """Into how many tasks a row's channels are cut, where the rows alone are too few for many threads."""
        channels, rows = self.channel.size, dims.typical(dims.product(self.sink.shape[:-2]))
        if self.k.whole or not isinstance(channels, int):
            return 1
        even = [n for n in range(2, channels // _FEWEST_CHANNELS + 1) if channels % (n * 2 * self.lanes) == 0]
        return max([1, *(n for n in even if n * rows <= _ENOUGH_TASKS)])

    def emit(self) -> None:
        k = self.k
        work = dims.product(tap.size for tap in self.taps) + instructions(self.element, self.store)
        cycles = dims.product(self.sink.shape) * work // (self.lanes * 3 // 2)
        for *index, part in k.each([*self.sink.shape[:-2], self.parts], cycles):
            self.first_channel = part * (self.channel.size // self.parts)
            at = binding(self.outer, index)
            spans = zip(self.outer_windows, self.positions, self.x.shape[1:], strict=False)
            bounds = [taps_inside(window, dims.substitute(i, at), length) for window, i, length in spans]
            if not self._known_row(at, bounds):
                self._any_row(at, bounds)

    def _known_row(self, at: At, bounds: list[tuple[Dim, Dim]]) -> bool:
        """Emits a row of known length, or returns False if it cannot.

        The tiles that touch the padding are unrolled, and those between them share a loop.
        """
        window, count, length = self.window, self.count, self.length
        if not isinstance(count, int) or not isinstance(length, int) or not isinstance(window.before, int):
            return False
        tiles = -(-count // self.sums)
        size = -(-count // tiles)
        starts = [min(i * size, count - size) if i < tiles - 1 else i * size for i in range(tiles)]

        def plain(start: int) -> bool:
            first, last = window.source(start, 0), window.source(start + size - 1, window.size - 1)
            return start + size <= count and dims.at_least(first, 0) and dims.at_least(length - 1, last)

        if window.size > _WIDEST_UNROLLED or sum(not plain(start) for start in starts) > 4:
            return False
        for is_plain, group in itertools.groupby(starts, plain):
            run = list(group)
            for start in self.k.range(run[0], run[-1] + 1, size) if is_plain else run:
                self._tile(at, bounds, start, size if is_plain else min(size, dims.typical(count - start)), None)
        return True

    def _any_row(self, at: At, bounds: list[tuple[Dim, Dim]]) -> None:
        """Emits a row of any length: in tiles where the window lies inside it, and pixel by pixel at its ends."""
        k, window, count = self.k, self.window, self.count
        size = max(1, min(self.sums, dims.typical(count) - window.span // window.stride))
        first = dims.ceildiv(window.before, window.stride)
        inside = dims.minimum((self.length + window.before - window.span) // window.stride + 1, count) - first
        inside = inside * dims.positive(inside - size + 1)
        for i in k.range(dims.ceildiv(inside, size)):
            self._tile(at, bounds, k.named(first + dims.minimum(i * size, inside - size), count - 1), size, None)
        for i in k.range(count - inside):
            column = k.named(i + inside * dims.positive(i - first + 1), count - 1)
            self._tile(at, bounds, column, 1, taps_inside(window, column, self.length))

    def _channels(self, most: int) -> Iterator[list[Dim]]:
        """Lists of vector indices. The last list overlaps the one before, rather than being short."""
        k, channels, lanes = self.k, self.channel.size // self.parts, self.lanes
        if not isinstance(channels, int) or channels < lanes:
            yield from ([i] for i in vectors(k, channels, lanes))
            return
        needed = -(-channels // lanes)
        count = max(n for n in range(1, most + 1) if n * lanes <= channels and -needed % n <= needed // 8)
        for block in k.range(-(-needed // count)):
            start = block * count * lanes
            if channels % (count * lanes):
                start = k.named(dims.minimum(start, channels - count * lanes), channels - count * lanes)
            yield [self.first_channel + start + i * lanes + k.lane(lanes) for i in range(count)]

    def _tile(
        self, at: At, bounds: list[tuple[Dim, Dim]], start: Dim, size: int, along: tuple[Dim, Dim] | None
    ) -> None:
        """Emits `size` pixels from `start` on. `along` limits the taps of the row to a start and a stop."""
        k, window, dtype = self.k, self.window, self.x.dtype
        looped = along or ((0, window.size) if window.size > _WIDEST_UNROLLED else None)
        for channels in self._channels(max(1, min(4, self.sums // size))):
            places = [{**at, self.channel.symbol: channel} for channel in channels]
            sums = []
            for place, channel in zip(places, channels, strict=True):
                first = (
                    k.constant(identity(self.combine, dtype), dtype)
                    if self.bias is None
                    else evaluate(k, self.bias, place)
                )
                sums.append([k.variable(first.broadcast(width(k, channel))) for _ in range(size)])
            for outer in each_tap(k, bounds):
                for taps in self._row_taps(looped):
                    for place, line in zip(places, sums, strict=True):
                        self._add_taps({**place, **binding(self.taps[:-1], outer)}, start, taps, line)
            for place, line in zip(places, sums, strict=True):
                for i, total in enumerate(line):
                    write(k, self.store, {**place, self.column.symbol: start + i}, total.value)

    def _row_taps(self, looped: tuple[Dim, Dim] | None) -> Iterator[Sequence[Dim]]:
        """The taps along a row: one for each trip of a loop over `looped`, or else all at once."""
        if looped:
            yield from ([tap] for tap in self.k.range(*looped))
        else:
            yield range(self.window.size)

    def _add_taps(self, at: dict[Symbol, Dim], start: Dim, taps: Sequence[Dim], sums: list[Variable]) -> None:
        """Loads each input pixel once, and adds it to every sum whose window holds it."""
        k = self.k
        uses: dict[Dim, list[tuple[Dim, Variable]]] = {}  # for each pixel, the taps that read it and their sums
        for i, total in enumerate(sums):
            for tap in taps:
                uses.setdefault(self.window.source(start + i, tap), []).append((tap, total))
        for source, users in uses.items():
            if isinstance(source, int) and isinstance(self.length, int) and not 0 <= source < self.length:
                continue
            x = evaluate(k, self.element, {**at, self.source.symbol: source})
            for tap, total in users:
                if self.weight is None:
                    total.value = functions.FUNCTIONS[self.combine](*k.alike(total.value, x))
                else:
                    total.value = x.multiply_add(
                        evaluate(k, self.weight, {**at, self.taps[-1].symbol: tap}), total.value
                    )
