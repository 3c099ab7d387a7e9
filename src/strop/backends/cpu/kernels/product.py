"""The register-tiled product. Matrix multiplication and dense convolution differ only in how they index it."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from contextlib import nullcontext

from strop.backends.cpu.codegen.blocks import Variable
from strop.backends.cpu.codegen.memory import Pointer, stack_array
from strop.backends.cpu.codegen.vectors import Vec, joined
from strop.backends.cpu.kernels.axes import binding, sizes_of, vectors, width
from strop.backends.cpu.kernels.evaluate import At, evaluate, pointer, write
from strop.backends.cpu.kernels.kernel import UNDIVIDED, Kernel
from strop.backends.cpu.kernels.panels import Compressed, Copied, Decoded, InPlace, PanelLayout, Panels, Prepacked
from strop.backends.cpu.kernels.problem import Problem, ProductLoops
from strop.backends.cpu.kernels.tiles import Tile, Tuning
from strop.ir import dims
from strop.ir.dims import Dim, Shape
from strop.ir.types import F32, U8
from strop.schedule.elements import Load, instructions, split_bias

_LONGEST_UNROLLED_EPILOGUE = 14  # instructions
_WORTH_UNROLLING = 100_000  # cycles; it saves a few per cent of them, and the code takes longer to compile
_MOST_LINES = 12  # fetched at once; more would wait for each other


class Product:
    def __init__(self, k: Kernel, problem: Problem, tuning: Tuning) -> None:
        loops = ProductLoops(problem, k.target)
        self.k, self.tuning, self.tile, self.dtype, self.lanes = k, tuning, tuning.tile, problem.dtype, loops.lanes
        self.batch, self.row, self.depth, self.column = loops.batch, loops.row, loops.depth, loops.column
        self.left, self.dot, self.bias, self.store = loops.left, loops.dot, None, loops.store
        if isinstance(problem.columns, int):  # or else the last panel's bias could not be loaded whole
            self.bias, self.store = split_bias(self.store, [self.row.symbol])
        self.layout = PanelLayout(self.depth, self.column, self.lanes, self.tile.vectors * self.lanes, loops.step)
        self.row_tiles = dims.ceildiv(self.row.size, self.tile.rows)
        self.block = tuning.block or self.layout.panels
        self.blocks = dims.ceildiv(self.layout.panels, tuning.block) if tuning.block else 1
        self.panels = self._panels(loops)
        self.one_matrix = problem.weights is not None and loops.choice == 0
        results, steps = dims.product(problem.outer) * problem.columns, dims.product(problem.depth) // loops.step
        self.cycles = results * (steps + 8) // (2 * self.lanes) + loops.column_bytes * problem.columns // 16
        self.ahead: Variable | None = None
        self.by_lane = loops.by_lane

    def _panels(self, loops: ProductLoops) -> Panels:
        k, layout, weights, formats = self.k, self.layout, loops.problem.weights, self.tuning.formats
        if weights and weights.content.blocks:
            return Compressed(k, layout, weights, formats)
        if weights:
            return Prepacked(k, layout, k.packed(weights.buffer, *formats), loops.choice, loops.right_dtype)
        assert loops.right
        if self.tuning.in_place:
            assert isinstance(loops.right, Load)
            return InPlace(k, layout, loops.right)
        return Copied(k, layout, loops.right, self.dtype, self.block)

    def emit(self) -> None:
        k, batch = self.k, sizes_of(self.batch)
        if isinstance(self.panels, Copied):
            k.grain = UNDIVIDED
        if self.blocks == 1 or self.tuning.by_rows:
            for index, start, stop in k.runs([*batch, self.row_tiles], self.cycles):
                for first, last in self._strips(start, stop):
                    for block in k.range(self.blocks):
                        self._block(binding(self.batch, index), first, last, block)
            return
        # The loop over blocks is outermost if all of the batch shares the weights, which then stay in the cache.
        place = 0 if self.one_matrix else len(batch)
        for index, start, stop in k.runs([*batch[:place], self.blocks, *batch[place:], self.row_tiles], self.cycles):
            self._block(binding(self.batch, (*index[:place], *index[place + 1 :])), start, stop, index[place])

    def _strips(self, start: Dim, stop: Dim) -> Iterator[tuple[Dim, Dim]]:
        """Runs of row tiles that stay in the cache while all the blocks of weights meet them."""
        if (strip := self.tuning.strip) is None:
            yield start, stop
            return
        for first in self.k.range(start, stop, strip):
            yield first, dims.minimum(first + strip, stop)

    def _block(self, at: At, start: Dim, stop: Dim, block: Dim) -> None:
        first = block * self.block
        last = self.layout.panels if self.blocks == 1 else dims.minimum(first + self.block, self.layout.panels)
        if isinstance(self.panels, Compressed) and self.panels.levels:
            self._block_with_code_book(self.panels, at, start, stop, first, last)
            return
        self.panels.prepare(at, first, last)
        self.run(at, start, stop, first, last)

    def _block_with_code_book(
        self, compressed: Compressed, at: At, start: Dim, stop: Dim, first: Dim, last: Dim
    ) -> None:
        """A look-up costs more than a tile's products, so only a single tile of rows decodes in its registers."""
        with self.k.provided(1 - (stop - start)):
            self.run(at, start, stop, first, last)
        self.panels = Decoded(compressed)
        with self.k.provided(stop - start - 2):
            for panel in self.k.range(first, last):
                self.panels.prepare(at, panel, panel + 1)
                self.run(at, start, stop, panel, panel + 1)
        self.panels = compressed

    def run(self, at: At, start: Dim, stop: Dim, first: Dim, last: Dim) -> None:
        """Multiplies row tiles `start` to `stop` by panels `first` to `last`."""
        k, tile, rows = self.k, self.tile, self.row.size
        following = self.panels.start(at, last) if self.tuning.fetches_ahead else None
        self.ahead = None if following is None else k.variable(following.address)
        whole, rest = rows // tile.rows, rows % tile.rows
        for i in k.range(start, dims.minimum(stop, whole)):
            self._band(at, i * tile.rows, tile.rows, first, last)
        if rest == 0:
            return
        with nullcontext() if stop == self.row_tiles else k.provided(stop - whole - 1):
            if isinstance(rest, int):
                self._band(at, whole * tile.rows, rest, first, last)
                return
            done = whole * tile.rows
            long = dims.typical(dims.product(self.layout.steps)) >= 64 and dims.typical(rows) > 1
            heights = (2, 1) if long and tile.rows > 3 else (1,)
            for height in heights:
                most = (tile.rows - 1) // height if height == heights[0] else 1
                count = k.named((rows - done) // height, most)
                for i in k.range(count):
                    self._band(at, done + i * height, height, first, last)
                done += count * height

    def _band(self, at: At, row: Dim, height: int, first: Dim, last: Dim) -> None:
        """Multiplies `height` rows by panels `first` to `last`."""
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
        spill = stack_array(k, self.dtype, height * len(offsets) * lanes)
        for i, value in enumerate(itertools.chain(*sums)):
            spill[i * lanes + k.lane(lanes)] = value

        def spilled() -> Iterator[tuple[At, Pointer]]:
            for r in k.range(height):
                yield {**at, self.row.symbol: row + r}, spill + r * len(offsets) * lanes

        # Two registers at a time: a long epilogue, such as GELU, would otherwise wait for its own results.
        wide = 2 * lanes if self.dtype == F32 and not k.target.frugal else lanes
        columns = [i + k.lane(min(wide, covered - i)) for i in range(0, covered, wide)]
        with k.provided(breadth - covered):
            for here, line in spilled():
                self._finish(here, origin, columns, [line[i] for i in columns])
        if not isinstance(breadth, int):
            with k.provided(covered - 1 - breadth):
                for here, line in spilled():
                    for column in vectors(k, k.named(breadth, covered), lanes):
                        write(k, self.store, {**here, self.column.symbol: origin + column}, line[column])

    def _finish(self, at: At, origin: Dim, offsets: list[Dim], results: Sequence[Vec]) -> None:
        for i, result in zip(offsets, results, strict=True):
            write(self.k, self.store, {**at, self.column.symbol: origin + i}, result.resized(width(self.k, i)))

    def _steps(self, panel: Dim, vectors: int, copies: int) -> Iterator[tuple[Shape, int]]:
        """Each step along the shared axis, and how many of its elements exist."""
        k, step, run = self.k, self.layout.step, self.depth[-1].size
        whole = run // step
        unroll = copies
        if dims.typical(self.cycles) > _WORTH_UNROLLING:
            unroll = max(copies, 2 if k.target.fused else 4)
        if self.by_lane:
            unroll = self.lanes
        elif isinstance(whole, int):
            if whole <= 4:
                unroll = whole
            elif whole % 6 == 3 and copies == 1:  # three divides it, and two does not
                unroll = 3
        for outer in k.grid(self.layout.steps[:-1]):
            self.panels.begin_run(panel, outer, vectors)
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

    def _left_in_all_lanes(self, at: At, depth: Shape, count: int) -> Vec:
        k, lanes, step, lane = self.k, self.lanes, self.layout.step, depth[-1] % self.lanes
        first = (depth[-1] - lane) * step
        if self.by_lane and isinstance(lane, int) and dims.at_least(self.depth[-1].size, first + lanes * step):
            steps = evaluate(k, self.left, {**at, **binding(self.depth, (*depth[:-1], first + k.lane(lanes * step)))})
            return steps.bitcast(self.dtype).shuffle([lane] * lanes).bitcast(steps.dtype)
        x = self._left(at, depth, count)
        return x.bitcast(self.dtype).broadcast(lanes).bitcast(x.dtype)

    def _accumulate(self, rows: list[At], panel: Dim, starts: list[Vec]) -> list[list[Vec]]:
        """The tile's sums over the shared axis: for each row, a vector for each of `starts`."""
        k, lanes, dot = self.k, self.lanes, self.dot
        copies = min(Tile(len(rows), len(starts)).copies, max(dims.typical(self.layout.steps[-1]) // 4, 1))
        if dot and (k.target.dot_tile or not k.target.fuses(dot)):
            copies = 1
        zero = k.constant(0, self.dtype, lanes)
        sums = [[[k.variable(zero if copy else start) for start in starts] for _ in rows] for copy in range(copies)]
        for (depth, count), tile in zip(self._steps(panel, len(starts), copies), itertools.cycle(sums)):
            weights = [self.panels.vector(rows[0], panel, depth, v * lanes, lanes) for v in range(len(starts))]
            for at, line in zip(rows, tile, strict=True):
                self._add_products(line, self._left_in_all_lanes(at, depth, count), weights)
        return [
            [sum((tile[r][v].value for tile in sums[1:]), total.value) for v, total in enumerate(line)]
            for r, line in enumerate(sums[0])
        ]

    def _add_products(self, sums: Sequence[Variable], x: Vec, weights: Sequence[Vec]) -> None:
        """One step for one row. Its order is fixed, or else LLVM would find one that needs more registers."""
        target, dot = self.k.target, self.dot
        if dot and not target.fuses(dot) and not target.dot_tile:
            zero = self.k.constant(0, self.dtype, self.lanes)
            products = [target.in_order(target.add_dot(dot, zero, x, w)) for w in weights]
            for total, product in zip(sums, products, strict=True):
                total.value = target.in_order(total.value + product)
            return
        for total, w in zip(sums, weights, strict=True):
            total.value = target.add_dot(dot, total.value, x, w) if dot else x.multiply_add(w, total.value)
            if target.fused:  # SSE2's instructions overwrite an operand, and would need copies
                total.value = target.in_order(total.value, x, w)

    def _accumulate_pairs(self, rows: list[At], panel: Dim, starts: list[Vec]) -> list[list[Vec]]:
        """As `_accumulate`, for a matrix instruction, whose registers each hold two rows of two columns."""
        k, dot = self.k, self.dot
        assert dot is not None
        halves = [start.shuffle(half) for start in starts for half in ([0, 1, 0, 1], [2, 3, 2, 3])]
        sums = [[k.variable(half) for half in halves] for _ in rows[::2]]
        for depth, count in self._steps(panel, len(starts), 1):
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
