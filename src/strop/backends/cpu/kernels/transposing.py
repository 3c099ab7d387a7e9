"""Loop nests that read along one axis and write along another. Squares of elements are transposed in registers."""

from __future__ import annotations

from collections.abc import Iterator

from strop.backends.cpu.codegen.memory import Pointer
from strop.backends.cpu.codegen.vectors import Vec
from strop.backends.cpu.kernels.axes import Loop, binding, sizes_of, vectors
from strop.backends.cpu.kernels.evaluate import At, assume, pointer, write
from strop.backends.cpu.kernels.kernel import Kernel
from strop.ir import dims
from strop.ir.dims import Dim
from strop.ir.records import record
from strop.ir.types import BOOL
from strop.schedule.elements import Load, Lookup, Padded, Store, walk

_SHUFFLED_BYTES = 16  # CPUs interleave quickly only within such parts of a vector
_FEWEST_ELEMENTS = 1024
_ROW_BYTES, _COLUMNS = 64, 128  # of a block: whole cache lines are read, and longer runs are written


def transposed(rows: list[Vec]) -> list[Vec]:
    """Of a square whose side is a power of two."""
    side = len(rows)
    part, rows = min(side, _SHUFFLED_BYTES // rows[0].dtype.itemsize), list(rows)
    step = side // 2
    while step >= part:  # whole parts swap places across the diagonal
        for i in (i for i in range(side) if not i & step):
            a, b = rows[i], rows[i + step]
            rows[i] = a.shuffle([side + j - step if j & step else j for j in range(side)], b)
            rows[i + step] = a.shuffle([side + j if j & step else j + step for j in range(side)], b)
        step //= 2
    zips = [[j - j % part + half + j % part // 2 + j % 2 * side for j in range(side)] for half in (0, part // 2)]
    for _ in range(part.bit_length() - 1):  # then each part is transposed, by interleaving its rows
        upper = [i for i in range(side) if i % part < part // 2]
        rows = [rows[i].shuffle(picks, rows[i + part // 2]) for i in upper for picks in zips]
    return rows


@record
class Transposing:
    """The store is contiguous along `column`, and the `loads` along `row`."""

    store: Store
    loads: list[Load]
    outer: list[Loop]
    row: Loop
    column: Loop

    @staticmethod
    def find(k: Kernel, store: Store, loops: list[Loop]) -> Transposing | None:
        elements = list(walk(store.value))
        if k.target.frugal or any(isinstance(e, Padded | Lookup) for e in elements):
            return None

        def contiguous_loop(load: Load) -> Loop | None:
            return next((loop for loop in loops if dims.coefficient(load.offset, loop.symbol) == 1), None)

        column = contiguous_loop(store.place)
        if column is None or dims.at_least(_FEWEST_ELEMENTS, dims.product(sizes_of(loops))):
            return None
        loads = [e for e in elements if isinstance(e, Load) and e.dtype != BOOL and column.symbol in e.indices]
        row = next((loop for loop in map(contiguous_loop, loads) if loop not in (None, column)), None)
        loads = [load for load in loads if contiguous_loop(load) == row]
        if row is None or any(dims.at_least(_side(k, x) - 1, loop.size) for x in loads for loop in (row, column)):
            return None
        return Transposing(store, loads, [loop for loop in loops if loop not in (row, column)], row, column)

    def emit(self, k: Kernel, lanes: int, cycles: Dim) -> None:
        """A block of each load is transposed into scratch memory, from where the rows of the result then read it."""
        row, column = self.row, self.column
        height = max(_ROW_BYTES // load.dtype.itemsize for load in self.loads)
        blocks = [k.scratch(load.dtype, height * _COLUMNS) for load in self.loads]
        tasks = [*sizes_of(self.outer), dims.ceildiv(row.size, height), dims.ceildiv(column.size, _COLUMNS)]
        if dims.typical(column.size) > dims.typical(row.size):
            places = ((*index, i, j) for *index, j, i in k.each([*tasks[:-2], tasks[-1], tasks[-2]], cycles))
        else:
            places = ((*index, i, j) for *index, i, j in k.each(tasks, cycles))
        for *index, i, j in places:
            at, top, left = binding(self.outer, index), i * height, j * _COLUMNS
            rows, columns = _extent(k, row.size, top, height), _extent(k, column.size, left, _COLUMNS)
            for load, block in zip(self.loads, blocks, strict=True):
                self._fill(k, load, block, at, (top, rows), (left, columns))
            for y in k.range(rows):
                for x in vectors(k, columns, lanes):
                    here = {**at, row.symbol: top + y, column.symbol: left + x}
                    for load, block in zip(self.loads, blocks, strict=True):
                        assume(k, load, here, block[y * _COLUMNS + x])
                    write(k, self.store, here)

    def _fill(
        self, k: Kernel, load: Load, block: Pointer, at: At, down: tuple[Dim, Dim], across: tuple[Dim, Dim]
    ) -> None:
        (top, rows), (left, columns), side = down, across, _side(k, load)

        def source(y: Dim, x: Dim) -> Vec:
            return pointer(k, load, {**at, self.row.symbol: top + y, self.column.symbol: left + x}).load()

        spare = dims.minimum(rows, columns) - side
        with k.provided(spare):
            for x in _square_starts(k, columns, side):
                for y in _square_starts(k, rows, side):
                    for n, line in enumerate(transposed([source(y + k.lane(side), x + n) for n in range(side)])):
                        block[(y + n) * _COLUMNS + x + k.lane(side)] = line
        if not dims.at_least(spare, 0):
            with k.provided(-1 - spare):
                for x, y in k.grid([columns, rows]):
                    block[y * _COLUMNS + x] = source(y, x)


def _square_starts(k: Kernel, size: Dim, side: int) -> Iterator[Dim]:
    """The last square overlaps the one before it."""
    for start in k.range(0, size, side):
        yield start if size % side == 0 else k.named(dims.minimum(start, size - side), size)


def _side(k: Kernel, load: Load) -> int:
    return min(k.target.lanes(load.dtype), 16 if load.dtype.itemsize == 1 else 8)


def _extent(k: Kernel, size: Dim, start: Dim, most: int) -> Dim:
    """How much of an axis the block at `start` covers."""
    return most if size % most == 0 else k.named(dims.minimum(size - start, most), most)
