"""A product by Winograd's inner product, which `pairing.py` explains.

A strip of rows is first copied and scaled. Each panel of weights then meets it a block of the shared axis at a time, so
that the block stays in the first-level cache. The sums are corrected and scaled back just before the epilogue.

A float row that holds NaN or infinity, or whose squares leave float32's range, is multiplied directly. So is a last row
that would have a tile to itself.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Iterator

from strop.backends.cpu.codegen.memory import Pointer
from strop.backends.cpu.codegen.target import PAIRS
from strop.backends.cpu.codegen.vectors import Vec
from strop.backends.cpu.kernels import paired_tiles
from strop.backends.cpu.kernels.axes import Loop, binding, sizes_of, vectors, width
from strop.backends.cpu.kernels.evaluate import At, evaluate, hoist, pointer, write
from strop.backends.cpu.kernels.kernel import THREADS, Kernel
from strop.backends.cpu.kernels.paired_tiles import PANELS, PITCH, ROWS
from strop.backends.cpu.kernels.problem import Problem
from strop.backends.cpu.kernels.reductions import Total
from strop.backends.cpu.paired_packing import LANES, WIDTH, PairedFormat, pair_weight
from strop.ir import dims
from strop.ir.dims import Dim
from strop.ir.records import record
from strop.ir.types import F32, I32
from strop.schedule.elements import Load

_FEWEST_TILES = 8  # of a strip that is cut for the sake of threads: all of the weights are read for each strip
_LEAST_SQUARE = 2.0**-80  # a smaller mean square has lost digits


@record
class PairedTuning:
    format: PairedFormat
    strip: int  # the most rows at a time, in whole tiles
    block: int  # groups of the shared axis at a time


class PairedProduct:
    def __init__(self, k: Kernel, problem: Problem, tuning: PairedTuning) -> None:
        assert problem.weights
        self.k, self.tuning, self.format, self.terms = k, tuning, tuning.format, tuning.format.terms
        self.is_float = self.terms.sums == F32
        outer, has_rows = problem.outer_axes(one_loop_of_rows=True)
        depth = problem.depth_axes(outer.index)
        self.batch, self.depth, self.column = outer.loops, depth.loops or [Loop.over(1)], Loop.over(problem.columns)
        self.row = self.batch.pop() if has_rows else Loop.over(1)
        self.left, self.store = (
            problem.left(outer.index, depth.index),
            problem.store(outer.index, self.column.symbol.dim),
        )
        self.choice, self.packed = problem.weights.choice(outer.index), k.packed(problem.weights.buffer, self.format)

        self.groups, self.rest = divmod(self.format.words, self.terms.group)
        self.blocks = -(-self.format.words // (tuning.block * self.terms.group))
        self.tile_pitch = tuning.block * ROWS * self.terms.group
        self.block_pitch = tuning.strip // ROWS * self.tile_pitch
        self.activations = k.scratch(self.terms.sums, self.blocks * self.block_pitch)
        self.sums = k.scratch(self.terms.sums, tuning.strip * PITCH)
        # For each row: −Σ x₁x₂ at the row's own scale, that scale, and whether it is multiplied directly.
        self.corrections, self.scales = k.scratch(self.terms.sums, tuning.strip), k.scratch(F32, tuning.strip)
        self.is_direct = k.scratch(I32, tuning.strip)
        self.widened = k.scratch(self.terms.sums, tuning.block * self.terms.group * WIDTH)  # a block of narrow weights

    def emit(self) -> None:
        k, rows, panels, batch = self.k, self.row.size, self.format.panels, sizes_of(self.batch)
        tiles = dims.ceildiv(rows, ROWS)
        strips = dims.ceildiv(tiles, self.tuning.strip // ROWS)
        if not k.whole:  # a thread with strips of its own meets the same rows in the next layer, and copies no others
            shared = dims.minimum(dims.ceildiv(strips, THREADS.dim) * THREADS.dim, tiles // _FEWEST_TILES)
            strips = dims.maximum(strips, shared)
        work = (self.format.words * 4 // 5 + 16) * panels
        cycles = dims.product(batch) * rows * work + self.format.size // 16
        k.grain = max(k.grain, 2)
        for (*index, strip), start, stop in k.runs([*batch, strips, panels], cycles):
            at = binding(self.batch, index)
            first = k.named(tiles * strip // strips * ROWS, rows - 1)
            count = k.named(dims.minimum(tiles * (strip + 1) // strips * ROWS, rows) - first, self.tuning.strip)
            paired_rows = count - dims.positive(1 - dims.maximum(count % ROWS - 1, 1 - count % ROWS))
            matrix = self.packed + dims.substitute(self.choice, at) * self.format.matrix_bytes
            with k.when(~k.resumes(start)):
                for row in k.range(count):
                    self._copy_row(matrix, self._source({**at, self.row.symbol: first + row}), row, paired_rows)
            for panel in k.range(start, stop, PANELS):
                end = k.named(dims.minimum(panel + PANELS, stop), panels)
                if rows != 1:
                    self._multiply_tiles(matrix, k.named(dims.ceildiv(paired_rows, ROWS), tiles), panel, end)
                for row in k.range(count):
                    self._finish_row(matrix, {**at, self.row.symbol: first + row}, row, panel, end)

    def _source(self, at: At) -> Pointer:
        """One row of the left side, contiguous and in whole words. A convolution's is gathered from its window."""
        k, (*outer, inner), depth = self.k, self.depth, self.format.depth
        is_contiguous = isinstance(self.left, Load) and dims.coefficient(self.left.offset, inner.symbol) == 1
        if is_contiguous and not outer and depth % self.terms.per_word == 0:
            assert isinstance(self.left, Load)
            return pointer(k, self.left, {**at, inner.symbol: 0})
        line = k.scratch(self.terms.operand, depth + 1)
        line[depth] = k.constant(0, line.dtype)
        for index in k.grid(sizes_of(outer)):
            start = dims.flatten((*index, 0), sizes_of(self.depth))
            for i in vectors(k, inner.size, LANES * self.terms.per_word):
                line[start + i] = evaluate(k, self.left, {**at, **binding(outer, index), inner.symbol: i})
        return line

    def _row_start(self, row: Dim) -> Pointer:
        return self.activations + row // ROWS * self.tile_pitch + row % ROWS * self.terms.group

    def _groups(self, row: Dim) -> Iterator[list[tuple[Dim, Pointer]]]:
        """For each group of a row, the vector indices of its elements, and where each vector goes."""
        k, size, count, block = self.k, self.terms.group, self.terms.per_word, self.tuning.block

        def parts(group: Dim, words: int) -> list[tuple[Dim, Pointer]]:
            place = self._row_start(row) + group // block * self.block_pitch + group % block * ROWS * size
            lanes = [i * count + k.lane(min(LANES, words - i) * count) for i in range(0, words, LANES)]
            return [(group * size * count + i, place.cast(self.terms.operand) + i) for i in lanes]

        for group in k.range(self.groups):
            yield parts(group, size)
        if self.rest:
            yield parts(self.groups, self.rest)

    def _is_whole(self, group: list[tuple[Dim, Pointer]]) -> bool:
        return sum(width(self.k, i) for i, _ in group) == self.terms.group * self.terms.per_word

    def _copy_row(self, matrix: Pointer, x: Pointer, row: Dim, paired_rows: Dim) -> None:
        is_alone = self.k.holds(row - paired_rows)
        if self.is_float:
            self._copy_floats(x, matrix.cast(F32), row, is_alone)
            return
        pairs = self.k.variable(self.k.constant(0, I32, LANES))
        for group in self._groups(row):
            values = [x[i] for i, _ in group]
            for (_, place), value in zip(group, values, strict=True):
                place.store(value)
            if self._is_whole(group):
                pairs.value = self.k.target.add_dot(PAIRS, pairs.value, *values)
        self.corrections[row], self.is_direct[row] = -pairs.value.fold(operator.add), is_alone.to(I32)

    def _copy_floats(self, x: Pointer, input_scales: Pointer, row: Dim, is_alone: Vec) -> None:
        k, depth = self.k, self.format.depth
        pairs, squares = k.variable(k.constant(0, F32, LANES)), Total(k, "add", F32, LANES, 4)
        for group in self._groups(row):
            values = [x[i] * input_scales[i] for i, _ in group]
            squares.add([value * value for value in values])
            if self._is_whole(group):
                pairs.value = values[0].multiply_add(values[1], pairs.value)
        pair_sum = pairs.value.fold(operator.add)
        square = squares.result() * (1 / depth) + abs(pair_sum) * pair_weight(depth)
        is_ordinary = (square > _LEAST_SQUARE) & (square < math.inf) & ~is_alone
        # The power of two that is nearest to the root, from half of the exponent.
        exponent = is_ordinary.select((square.bitcast(I32) >> 23) + 128 >> 1, 127)
        scale, inverse = (exponent << 23).bitcast(F32), (254 - exponent << 23).bitcast(F32)
        self.corrections[row], self.scales[row] = 0 - pair_sum * inverse, scale
        self.is_direct[row] = (~is_ordinary).to(I32)
        for group in self._groups(row):
            for i, place in group:
                place.store(x[i] * input_scales[i] * inverse)
        with k.when(square.equals(0) & ~is_alone):  # padding is common, and a scale of zero is quicker for it
            largest = Total(k, "max", F32, LANES, 1)
            for i in vectors(k, depth, LANES):
                largest.add([abs(x[i])])
            with k.when(largest.result().equals(0)):
                self.scales[row], self.is_direct[row] = k.constant(0, F32), k.constant(0, I32)

    def _blocks(self, matrix: Pointer, panel: Dim) -> Iterator[tuple[Dim, Pointer, Dim, Dim]]:
        """Each block's number, its weights, its whole groups, and the words after those."""
        size = self.tuning.block
        for block in self.k.range(self.blocks):
            word = panel * self.format.words + block * size * self.terms.group
            weights = matrix + self.format.panels_start + word * self.format.word_bytes
            groups = dims.minimum(self.groups - block * size, size)
            yield block, weights, groups, self.rest * dims.positive(block + 2 - self.blocks)

    def _multiply_tiles(self, matrix: Pointer, tiles: Dim, first: Dim, end: Dim) -> None:
        k, terms, stored = self.k, self.terms, self.format.stored
        multiply, stride = self._tile_routine(tiles)
        with k.provided(tiles - 1):
            for panel in k.range(first, end):
                for block, weights, groups, rest in self._blocks(matrix, panel):
                    words, wide = groups * terms.group + rest, weights
                    if stored != terms.operand:
                        wide = self.widened
                        widen = k.module.subroutine("widen", paired_tiles.widen, terms, stored)
                        k.perform(widen, weights.address, wide.address, words)
                    places = self.activations + block * self.block_pitch, wide, self.sums + (panel - first) * WIDTH
                    ahead = weights + words * self.format.word_bytes
                    sizes = groups, rest, tiles, self.tile_pitch, block
                    k.perform(multiply, *(place.address for place in places), *sizes, ahead.address, stride)

    def _tile_routine(self, tiles: Dim) -> tuple[Vec, Dim]:
        """Its address, and the stride that spreads the fetching of the next block evenly over this one's tiles."""
        k, step_bytes = self.k, self.terms.vectors * self.format.word_bytes

        def fetching(lines: int) -> Vec:
            return k.address_of(k.module.subroutine("pairedtiles", paired_tiles.multiply_tiles, self.terms, lines))

        routine, stride = fetching(1), dims.minimum(dims.ceildiv(step_bytes, tiles), 128)
        if step_bytes > 64 and not dims.at_least(self.row.size, ROWS * step_bytes // 64):
            routine = k.holds(64 - stride).select(routine, fetching(2))
        return routine, stride

    def _finish_row(self, matrix: Pointer, at: At, row: Dim, first: Dim, end: Dim) -> None:
        k, sums, is_direct = self.k, self.sums + row * PITCH, self.is_direct[row].differs(0)
        with k.when(is_direct):
            multiply = k.module.subroutine("pairedrow", paired_tiles.multiply_row, self.terms, self.format.stored)
            for panel in k.range(first, end):
                own = sums + (panel - first) * WIDTH
                own[k.lane(WIDTH)] = k.constant(0, own.dtype)
                for block, weights, groups, rest in self._blocks(matrix, panel):
                    activations = self._row_start(row) + block * self.block_pitch
                    k.perform(multiply, activations.address, weights.address, own.address, groups, rest)
        of_columns = (matrix + self.format.corrections_start).cast(self.terms.sums)
        share, correction = (~is_direct).to(I32).to(sums.dtype), is_direct.select(0, self.corrections[row])
        scale = self.scales[row]
        hoist(k, self.store, at)
        # Two registers at a time: a long epilogue, such as GELU, would otherwise wait for its own results.
        for column in vectors(k, self.format.columns, WIDTH, first, end):
            total = sums[column - first * WIDTH]
            if self.is_float:
                total = of_columns[column].multiply_add(-share, total).multiply_add(scale, correction)
                total *= of_columns[self.format.panels * WIDTH + column]
            else:
                total = total - (of_columns[column] & -share) + correction
            write(k, self.store, {**at, self.column.symbol: column}, total)
