"""The register-tiled product. Matrix multiplication and dense convolution differ only in how they index it."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence

from strop.backends.cpu.codegen.blocks import Variable
from strop.backends.cpu.codegen.memory import Pointer
from strop.backends.cpu.codegen.target import PAIRS, UNSIGNED_QUADS
from strop.backends.cpu.codegen.vectors import Vec, joined
from strop.backends.cpu.kernels.axes import Loop, binding, sizes_of, vectors, width
from strop.backends.cpu.kernels.evaluate import At, evaluate, pointer, write
from strop.backends.cpu.kernels.kernel import Kernel
from strop.backends.cpu.kernels.panels import Compressed, InPlace, Layout, Packed, Panels, Prepacked
from strop.backends.cpu.kernels.problem import Problem
from strop.backends.cpu.kernels.tiles import Tile, choose_tile, panels_per_block, tallest_tile
from strop.ir import dims
from strop.ir.dims import Dim, Shape
from strop.ir.types import I8, I16, U8
from strop.schedule.elements import Load, instructions, split_bias

_LONGEST_UNROLLED_EPILOGUE = 14  # instructions
_MOST_LINES = 12  # fetched at once; more would wait for each other
_WORTH_UNROLLING = 2_000_000  # cycles; it saves 3% of them, and the code takes longer to compile


class Product:
    def __init__(self, k: Kernel, problem: Problem) -> None:
        self.k, self.dtype, self.lanes, self.groups = k, problem.dtype, k.target.lanes(problem.dtype), problem.groups
        outer, has_rows = problem.outer_axes()
        depth = problem.depth_axes(outer.index)
        self.batch, self.depth, self.column = outer.loops, depth.loops or [Loop.over(1)], Loop.over(problem.columns)
        self.row = self.batch.pop() if has_rows else Loop.over(1)

        self.left = problem.left(outer.index, depth.index)
        dots = {I16: PAIRS, U8: UNSIGNED_QUADS, I8: k.target.dot}
        self.dot = dots[self.left.dtype] if self.left.dtype != self.dtype else None
        self.bias, self.store = None, problem.store(outer.index, self.column.symbol.dim)
        if isinstance(problem.columns, int):  # or else the last panel's bias could not be loaded whole
            self.bias, self.store = split_bias(self.store, [self.row.symbol])

        shared, step = dims.product(problem.depth), self.dot.depth if self.dot else 1
        column_bytes = shared * (self.dot.right if self.dot else self.dtype).itemsize
        weight_bytes = column_bytes * problem.columns
        self.tile = self._choose_tile(problem, dims.typical(weight_bytes))
        self.layout = layout = Layout(self.depth, self.column, self.lanes, self.tile.vectors * self.lanes, step)
        self.row_tiles = dims.ceildiv(self.row.size, self.tile.rows)
        tiles = dims.product(sizes_of(self.batch)) * self.row_tiles
        self.block = (
            layout.panels if k.whole else panels_per_block(k.target, layout.panels, column_bytes * layout.width, tiles)
        )
        self.blocks = 1 if k.whole else dims.ceildiv(layout.panels, self.block)
        self.panels = self._panels(problem, outer.index, depth.index, dims.typical(tiles))

        results = dims.product(problem.outer) * problem.columns
        self.cycles = results * (shared // step + 8) // (2 * self.lanes) + weight_bytes // 16
        # Threads divide whichever is larger, the rows or the weights, and each reads all of the other.
        self.by_rows = (
            dims.typical(self.row.size) >= dims.typical(problem.columns) and dims.typical(self.row_tiles) >= 16
        )
        large = dims.typical(weight_bytes) * self.groups >= k.target.level1
        self.fetches_ahead = large and not k.whole and dims.typical(self.row_tiles) > 1
        self.ahead: Variable | None = None

    def _choose_tile(self, problem: Problem, weight_bytes: int) -> Tile:
        target = self.k.target
        strides = [dims.coefficient(formula, self.row.symbol) for formula in self.left.formulas]
        most = tallest_tile([None if stride is None else stride * self.left.dtype.itemsize for stride in strides])
        streamed = weight_bytes > target.level1 // 2
        tile = choose_tile(
            target, self.dot, self.lanes, self.row.size, problem.columns, most_rows=most, streamed=streamed
        )
        if problem.quantization is not None:  # leave registers for unpacking
            return Tile(min(tile.rows, target.registers // 2 - 3, 8), 2)
        return tile

    def _panels(self, problem: Problem, outer: Shape, depth: Shape, tiles: int) -> Panels:
        k, layout = self.k, self.layout
        if problem.weights is not None and problem.quantization is not None:
            return Compressed(k, layout, problem.weights[0], problem.quantization)
        if problem.weights is not None:
            # Widening costs an instruction a load, and halves the traffic: that pays where weights are little reused.
            narrow = dims.typical(dims.product(problem.outer)) <= 2 or (
                problem.weights.size * 2 > k.target.level2 // 2 and tiles < 4
            )
            return Prepacked(k, layout, problem.weights, problem.group(outer), self.dot, narrow)
        right = problem.right(outer, depth, self.column.symbol.dim)
        if isinstance(right, Load) and isinstance(columns := self.column.size, int):
            near = columns * self.dtype.itemsize <= 256 or tiles < 4
            if near and dims.coefficient(right.offset, self.column.symbol) in (0, 1)[columns > 1 :]:
                return InPlace(k, layout, right)
        return Packed(k, layout, right, self.dtype, self.block)

    def emit(self) -> None:
        k, batch = self.k, sizes_of(self.batch)
        k.divisible = k.divisible and not isinstance(self.panels, Packed)
        if self.blocks == 1 or self.by_rows:
            for index, start, stop in k.runs([*batch, self.row_tiles], self.cycles):
                for block in k.range(self.blocks):
                    self._block(binding(self.batch, index), start, stop, block)
            return
        at = 0 if isinstance(self.panels, Prepacked | Compressed) and self.groups == 1 else len(batch)
        for index, start, stop in k.runs([*batch[:at], self.blocks, *batch[at:], self.row_tiles], self.cycles):
            self._block(binding(self.batch, (*index[:at], *index[at + 1 :])), start, stop, index[at])

    def _block(self, at: At, start: Dim, stop: Dim, block: Dim) -> None:
        first = block * self.block
        last = self.layout.panels if self.blocks == 1 else dims.minimum(first + self.block, self.layout.panels)
        self.panels.prepare(at, first, last)
        self.run(at, start, stop, first, last)

    def run(self, at: At, start: Dim, stop: Dim, first: Dim, last: Dim) -> None:
        """Row tiles `start` to `stop`, against panels `first` to `last`."""
        k, tile, rows = self.k, self.tile, self.row.size
        following = self.panels.start(at, last) if self.fetches_ahead else None
        self.ahead = None if following is None else k.variable(following.address)
        whole, rest = rows // tile.rows, rows % tile.rows
        for i in k.range(start, dims.minimum(stop, whole)):
            self._band(at, i * tile.rows, tile.rows, first, last)
        if rest == 0:
            return
        with k.provided(*([] if stop == self.row_tiles else [stop - whole - 1])):
            if isinstance(rest, int):
                self._band(at, whole * tile.rows, rest, first, last)
                return
            done = whole * tile.rows
            long = dims.typical(dims.product(self.layout.steps)) >= 64 and dims.typical(rows) > 1
            for height in (2, 1) if long and tile.rows > 3 else (1,):
                count = k.named((rows - done) // height, (tile.rows - 1) // height if done == whole * tile.rows else 1)
                for i in k.range(count):
                    self._band(at, done + i * height, height, first, last)
                done += count * height

    def _band(self, at: At, row: Dim, height: int, first: Dim, last: Dim) -> None:
        k, full, columns = self.k, self.layout.width, self.column.size
        if not isinstance(columns, int):
            for panel in k.range(first, last):
                self._tile(at, row, height, panel, dims.minimum(columns - panel * full, full))
            return
        for panel in k.range(first, dims.minimum(last, columns // full)):
            self._tile(at, row, height, panel, full)
        if columns % full:
            with k.provided(last - columns // full - 1):
                self._tile(at, row, height, columns // full, columns % full)

    def _tile(self, at: At, row: Dim, height: int, panel: Dim, breadth: Dim) -> None:
        """Accumulates one register tile over the shared axis, then finishes and stores it."""
        k, lanes, origin = self.k, self.lanes, panel * self.layout.width
        self._fetch_upcoming()
        covered = breadth if isinstance(breadth, int) else self.layout.width
        offsets = [i + k.lane(min(lanes, covered - i)) for i in range(0, covered, lanes)]
        rows: list[At] = [{**at, self.row.symbol: row + i} for i in range(height)]
        starts = [k.constant(0, self.dtype, lanes) for _ in offsets]
        if self.bias is not None:
            starts = [evaluate(k, self.bias, {**at, self.column.symbol: origin + i}).resized(lanes) for i in offsets]
        accumulate = self._accumulate_pairs if self.dot and self.dot.rows == 2 else self._accumulate
        sums = accumulate(rows, panel, starts)

        if isinstance(breadth, int) and (height == 1 or instructions(self.store) <= _LONGEST_UNROLLED_EPILOGUE):
            for here, results in zip(rows, sums, strict=True):
                self._finish(here, origin, offsets, results)
            return
        spill = k.stack(self.dtype, height * len(offsets) * lanes)
        for i, value in enumerate(itertools.chain(*sums)):
            spill[i * lanes + k.lane(lanes)] = value

        def spilled() -> Iterator[tuple[At, Pointer]]:
            for r in k.range(height):
                yield {**at, self.row.symbol: row + r}, spill + r * len(offsets) * lanes

        with k.provided(breadth - covered):
            for here, line in spilled():
                self._finish(here, origin, offsets, [line[i * lanes + k.lane(lanes)] for i in range(len(offsets))])
        if not isinstance(breadth, int):
            with k.provided(covered - 1 - breadth):
                for here, line in spilled():
                    for column in vectors(k, k.named(breadth, covered), lanes):
                        write(k, self.store, {**here, self.column.symbol: origin + column}, line[column])

    def _finish(self, at: At, origin: Dim, offsets: list[Dim], results: Sequence[Vec]) -> None:
        for i, result in zip(offsets, results, strict=True):
            write(self.k, self.store, {**at, self.column.symbol: origin + i}, result.resized(width(self.k, i)))

    def _steps(self, copies: int) -> Iterator[tuple[Shape, int]]:
        """Each step along the shared axis, and how many of its elements exist."""
        k, step, run = self.k, self.layout.step, self.depth[-1].size
        whole = run // step
        unroll = max(copies, 4 if dims.typical(self.cycles) > _WORTH_UNROLLING else 2)
        if isinstance(whole, int):
            unroll = whole if whole <= 4 else 3 if whole % 2 and not whole % 3 and copies == 1 else unroll
        for outer in k.grid(self.layout.steps[:-1]):
            for number, i in enumerate(k.range(whole, unroll=max(unroll, 1))):
                if number == 0:
                    self._fetch_ahead(unroll)
                yield (*outer, i), step
            if (rest := run % step) != 0:
                assert isinstance(rest, int)
                yield (*outer, whole), rest

    def _fetch_ahead(self, unroll: int) -> None:
        """Brings the next block of weights into the cache, a little at each step, while this one is in use."""
        if self.ahead is not None:
            assert isinstance(self.panels, Prepacked)
            consumed = unroll * self.layout.width * self.layout.step * self.panels.table.dtype.itemsize
            ahead = Pointer(self.ahead.value, U8)
            ahead.prefetch()
            self.ahead.value = (ahead + min(64, -(-consumed // dims.typical(self.row_tiles)))).address

    def _fetch_upcoming(self) -> None:
        if upcoming := self.k.upcoming:
            tiles = max(dims.typical(self.row_tiles * self.layout.panels), 1)
            lines, first = min(-(-upcoming.size // 64 // tiles), _MOST_LINES), Pointer(upcoming.address.value, U8)
            for line in range(lines):
                (first + 64 * line).prefetch()
            upcoming.address.value = (first + 64 * lines).address

    def _left(self, at: At, depth: Shape, count: int) -> Vec:
        """The elements of one row for one step."""
        k, step = self.k, self.layout.step
        here = {**at, **binding(self.depth, (*depth[:-1], depth[-1] * step + k.lane(count)))}
        if isinstance(self.left, Load):
            return pointer(k, self.left, here).load().resized(step)
        return evaluate(k, self.left, here).resized(step)

    def _accumulate(self, rows: list[At], panel: Dim, starts: list[Vec]) -> list[list[Vec]]:
        k, lanes, dot = self.k, self.lanes, self.dot
        copies = 1 if dot and (k.target.dot_tile or not k.target.fuses(dot)) else Tile(len(rows), len(starts)).copies
        copies = min(copies, max(dims.typical(self.layout.steps[-1]) // 4, 1))
        zero = k.constant(0, self.dtype, lanes)
        sums = [[[k.variable(zero if copy else start) for start in starts] for _ in rows] for copy in range(copies)]
        for (depth, count), tile in zip(self._steps(copies), itertools.cycle(sums)):
            weights = [self.panels.vector(rows[0], panel, depth, v * lanes, lanes) for v in range(len(starts))]
            for at, line in zip(rows, tile, strict=True):
                x = self._left(at, depth, count)
                x = x.bitcast(self.dtype).broadcast(lanes).bitcast(x.dtype)
                for total, w in zip(line, weights, strict=True):
                    total.value = k.target.add_dot(dot, total.value, x, w) if dot else x.multiply_add(w, total.value)
        return [
            [sum((tile[r][v].value for tile in sums[1:]), total.value) for v, total in enumerate(line)]
            for r, line in enumerate(sums[0])
        ]

    def _accumulate_pairs(self, rows: list[At], panel: Dim, starts: list[Vec]) -> list[list[Vec]]:
        """For a matrix instruction, whose registers each hold two rows of two columns."""
        k, dot = self.k, self.dot
        assert dot is not None
        halves = [start.shuffle(half) for start in starts for half in ([0, 1, 0, 1], [2, 3, 2, 3])]
        sums = [[k.variable(half) for half in halves] for _ in rows[::2]]
        for depth, count in self._steps(1):
            weights = [self.panels.vector(rows[0], panel, depth, 2 * v, 2) for v in range(len(halves))]
            lefts = [self._left(at, depth, count) for at in rows]
            for pair, line in enumerate(sums):
                x = joined(lefts[2 * pair], lefts[min(2 * pair + 1, len(rows) - 1)])
                for total, w in zip(line, weights, strict=True):
                    total.value = k.target.add_dot(dot, total.value, x, w)
        picks = ([0, 1, 4, 5], [2, 3, 6, 7])
        return [
            [a.value.shuffle(picks[r % 2], b.value) for a, b in zip(sums[r // 2][::2], sums[r // 2][1::2], strict=True)]
            for r in range(len(rows))
        ]
