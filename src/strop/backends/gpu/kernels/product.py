"""Matrix products and convolutions. A thread keeps the sums for a few rows and columns in registers.

A *staged* workgroup first copies a slice of both operands into shared memory, which suits large products on desktop
GPUs. Otherwise threads load for themselves, through the cache. Where there are few results, several threads *split* the
depth of each.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

from strop.backends.gpu.codegen.memory import QUAD, remainder, run_from
from strop.backends.gpu.codegen.scalars import Scalar
from strop.backends.gpu.kernels.evaluate import write
from strop.backends.gpu.kernels.kernel import THREADS, Kernel, power_of_two
from strop.backends.gpu.kernels.problem import Problem
from strop.ir import dims
from strop.ir.dims import Dim, Shape
from strop.schedule.elements import Sink

_SLICE = 4  # quads of units that a staged workgroup copies at a time
_LONGEST_ALONE = 4096  # steps that one thread may be left with


@dataclass(frozen=True)
class Tile:
    """A workgroup has `split` × `down` × `across` threads.

    Each has `rows` rows of `quads` times four columns, and takes `step` units at a time.
    """

    rows: int
    down: int
    across: int
    quads: int = 1
    split: int = 1
    step: int = QUAD
    staged: bool = False

    @property
    def threads(self) -> int:
        return self.split * self.down * self.across


def tunings(p: Problem, rows: int) -> list[Tile]:
    """For so many rows, a tile of each style.

    The first is for a GPU with many cores, and the second for one whose shared memory is no faster than its cache. In
    the third all the threads read the same weights, which some GPUs then load only once.
    """
    quads, batch = -(-dims.typical(p.columns) // QUAD), dims.typical(dims.product(p.batch))
    depth, results = math.prod(p.taps) * dims.typical(p.units), batch * rows * quads

    def direct(threads: int, most_rows: int) -> Tile:
        own = power_of_two(min(rows, results / threads / 2), most_rows)
        step = 32 if p.matrix and p.matrix.is_coded and own <= 2 and remainder(p.units, 32) == 0 else QUAD
        wanted = min(threads * own / max(results, 1), depth / step / 4)
        split = power_of_two(max(wanted, depth / step / _LONGEST_ALONE), 32)
        others = max(THREADS // split, min(power_of_two(quads, 8), 256 // split))
        down = power_of_two(rows / own, max(others // power_of_two(quads, 16), 1))
        return Tile(own, down, others // down, split=split, step=step)

    def broadcast(most_quads: int, most_rows: int) -> Tile:
        own = power_of_two(rows / 32, most_rows)
        return Tile(own, max(power_of_two(rows / own, THREADS), 8), 1, -(-quads // -(-quads // most_quads)))

    if p.producer:  # each strip of columns computes the left side again, so the strips are wide
        across = max(power_of_two(quads, 32), 4)
        shared = Tile(2 if results < 1 << 15 else 4, 128 // across, across, staged=True)
        split = Tile(1, 8, 1, min(quads, 4), split=8) if depth >= 128 else broadcast(4, 1)
        return [split if results < 1 << 14 else shared, split, broadcast(16, 1)]
    across = power_of_two(quads, 16)
    staged = Tile(8 if results >= 1 << 17 and across > 8 else 4, 128 // across, across, staged=True)
    fills_tiles = rows >= 32 and quads >= 8 and depth >= 32 and results >= 1 << 15 and p.dtype.itemsize <= 4
    has_rows = rows >= 8 and depth <= _LONGEST_ALONE * QUAD
    return [
        staged if fills_tiles else direct(16384, 4),
        direct(4096, 8),
        broadcast(4, 2) if has_rows else direct(64, 8),
    ]


def multiply(k: Kernel, p: Problem, tile: Tile, sink: Sink) -> None:
    height, width = tile.rows * tile.down, tile.quads * tile.across
    bands, strips = dims.ceildiv(dims.product(p.rows), height), dims.ceildiv(p.columns, QUAD * width)
    # Workgroups that run together share the larger operand.
    by_rows = dims.typical(dims.product(p.rows)) > dims.typical(p.columns)
    with k.workgroups([*p.batch, *((bands, strips) if by_rows else (strips, bands))], 2 * p.multiply_adds) as index:
        band, strip = index[-2:] if by_rows else index[-2:][::-1]
        _Workgroup(k, p, tile, index[:-2], band * height, strip * width).run(sink)


class _Workgroup:
    """Rows and columns beyond the end repeat the last, and are not stored."""

    def __init__(self, k: Kernel, p: Problem, tile: Tile, batch: Shape, first_row: Dim, first_quad: Dim) -> None:
        self._k, self._p, self._tile, self._batch = k, p, tile, batch
        self._first_row, self._first_quad = first_row, first_quad
        self._row_count, self._quad_count = dims.product(p.rows), dims.ceildiv(p.columns, QUAD)
        self._part, self._y, self._x = k.coordinates(k.thread, [tile.split, tile.down, tile.across])
        self._rows = [self._y + i * tile.down for i in range(tile.rows)]
        self._quads = [self._x + i * tile.across for i in range(tile.quads)]
        zero = k.constant(0, p.dtype)
        self._totals = [[[k.variable(zero) for _ in range(p.sums)] for _ in self._quads] for _ in self._rows]

    def _row(self, i: Dim) -> Shape:
        k, count = self._k, self._row_count
        return k.coordinates(k.position(dims.minimum(self._first_row + i, count - 1), count), self._p.rows)

    def _quad(self, i: Dim) -> Dim:
        return self._k.position(dims.minimum(self._first_quad + i, self._quad_count - 1), self._quad_count)

    def run(self, sink: Sink) -> None:
        k, p = self._k, self._p
        rows, quads = list(map(self._row, self._rows)), list(map(self._quad, self._quads))
        if self._tile.staged:
            self._staged()
        else:
            self._direct(rows, quads)
        if self._tile.split > 1:
            self._join_parts()
        for i, row, of_row in zip(self._rows, rows, self._totals, strict=True):
            with k.when(k.holds(-self._part, self._row_count - 1 - self._first_row - i)):
                for j, quad, totals in zip(self._quads, quads, of_row, strict=True):
                    with k.when(k.holds(self._quad_count - 1 - self._first_quad - j)):
                        self._write(sink, row, run_from(quad * QUAD), p.results([total.value for total in totals]))

    def _write(self, sink: Sink, row: Shape, columns: list[Dim], results: list[Scalar]) -> None:
        k, p = self._k, self._p
        indices = [p.result_index(self._batch, row, column) for column in columns]
        if remainder(p.columns, QUAD) == 0:
            write(k, sink, indices, results)
            return
        for column, index, result in zip(columns, indices, results, strict=True):
            if dims.bounds(p.columns - 1 - column)[1] >= 0:
                with k.when(k.holds(p.columns - 1 - column)):
                    write(k, sink, [index], [result])

    def _add(self, quad: int, lefts: list[list[Scalar]], rights: list[list[Scalar]]) -> None:
        """Four units of each row, and four columns of each unit."""
        for units, of_row in zip(lefts, self._totals, strict=True):
            values = [total.value for total in of_row[quad]]
            for left, right in zip(units, rights, strict=True):
                if left.constant != 0 or right[0].constant != 0:
                    values = self._p.added(values, left, right)
            for total, value in zip(of_row[quad], values, strict=True):
                total.value = value

    def _steps(self) -> Iterator[tuple[Shape, Dim]]:
        """A loop over this thread's taps, each with the first units of its steps."""
        k, p, tile = self._k, self._p, self._tile
        shape = [*p.taps, dims.ceildiv(p.units, tile.step)]
        if tile.split == 1:
            yield from ((index[:-1], index[-1] * tile.step) for index in k.grid(shape))
            return
        for i in k.range(self._part, dims.product(shape), tile.split):
            index = k.coordinates(i, shape)
            yield index[:-1], index[-1] * tile.step

    def _direct(self, rows: list[Shape], quads: list[Dim]) -> None:
        k, p, step, always = self._k, self._p, self._tile.step, self._k.holds()
        for tap, start in self._steps():
            for first in (start + i for i in range(0, step, QUAD)):
                lefts = [p.left(k, self._batch, row, tap, first, step, always) for row in rows]
                for j, quad in enumerate(quads):
                    self._add(j, lefts, [p.right(k, self._batch, tap, x, quad, step, always) for x in run_from(first)])

    def _staged(self) -> None:
        k, p, tile = self._k, self._p, self._tile
        assert tile.quads == 1
        height, shape = tile.rows * tile.down, [*p.taps, dims.ceildiv(p.units, QUAD)]
        lefts, rights = k.shared(p.unit, height * _SLICE, QUAD), k.shared(p.unit, _SLICE * QUAD * tile.across, QUAD)
        steps = dims.product(shape)

        def step(i: Dim) -> tuple[Shape, Dim, Scalar]:
            index = k.coordinates(dims.minimum(i, steps - 1), shape)
            return index[:-1], index[-1] * QUAD, k.holds(0 if remainder(steps, _SLICE) == 0 else steps - 1 - i)

        y, own_step = k.coordinates(k.thread, [k.threads // _SLICE, _SLICE])
        rows = {i: self._row(y + i) for i in range(0, height, k.threads // _SLICE)}
        quad = self._quad(self._x)
        for turn in k.range(dims.ceildiv(steps, _SLICE)):
            tap, first, valid = step(turn * _SLICE + own_step)
            for i, row in rows.items():
                with k.when(k.holds(height - 1 - y - i)):
                    lefts.set_row((y + i) * _SLICE + own_step, p.left(k, self._batch, row, tap, first, QUAD, valid))
            for unit in (self._y + i for i in range(0, _SLICE * QUAD, tile.down)):
                with k.when(k.holds(_SLICE * QUAD - 1 - unit)):
                    tap, first, valid = step(turn * _SLICE + unit // QUAD)
                    columns = p.right(k, self._batch, tap, first + k.position(unit % QUAD, QUAD), quad, QUAD, valid)
                    rights.set_row(unit * tile.across + self._x, columns)
            k.barrier()
            for j in k.range(_SLICE):
                units = [rights.row(unit * tile.across + self._x) for unit in run_from(j * QUAD)]
                self._add(0, [lefts.row(row * _SLICE + j) for row in self._rows], units)
            k.barrier()

    def _join_parts(self) -> None:
        """The first part gets the sums of all."""
        k, stride = self._k, self._tile.down * self._tile.across
        shared = k.shared(self._p.dtype, k.threads * self._p.sums)
        for number, totals in enumerate(totals for of_row in self._totals for totals in of_row):
            if number:
                k.barrier()
            for i, total in enumerate(totals):
                shared[i * k.threads + k.thread] = total.value
            k.barrier()
            with k.when(k.holds(-self._part)):
                for part in k.range(1, self._tile.split):
                    for i, total in enumerate(totals):
                        total.value = total.value + shared[i * k.threads + k.thread + part * stride]
