"""How a product is tiled, and the cost model that shapes its register tile and its blocks of weights."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

from strop.backends.cpu.codegen.target import PAIRS, Dot, Target
from strop.backends.cpu.packing import Format
from strop.ir import dims
from strop.ir.dims import Dim

_IN_FLIGHT = 8  # independent sums that keep two pipes of latency four busy
_SOME_ROWS = 120  # stands for an unknown number: most tile heights divide it
_CACHE_WAY = 4096  # bytes


@dataclass(frozen=True)
class Tile:
    rows: int
    vectors: int

    @property
    def copies(self) -> int:
        """How many partial sums each result has. A small tile needs several, to hide the latency of an addition."""
        return max(1, min(4, _IN_FLIGHT // (self.rows * self.vectors)))


@dataclass(frozen=True)
class Tuning:
    """Constant weights are packed in `formats`. Any other right side is read `in_place`, or copied into panels."""

    tile: Tile
    block: int | None  # panels that meet all rows before the next ones do; None for all
    by_rows: bool  # whether threads divide the rows, and not the weights
    strip: int | None  # if they do, the row tiles that meet all weights before the next ones do; None for all
    fetches_ahead: bool
    formats: tuple[Format, ...]
    in_place: bool


def choose_tile(
    target: Target,
    dot: Dot | None,
    lanes: int,
    rows: Dim,
    columns: Dim,
    *,
    most_rows: int,
    breadths: Sequence[int],
    streamed: bool,
    by_lane: bool,
    nested: bool,
) -> Tile:
    """The cheapest tile that is one of `breadths` vectors wide. `streamed` weights do not stay in the L1 cache.

    `by_lane`: each row holds a register, which serves several steps.
    """
    if dot and target.dot_tile:
        return Tile(min(target.dot_tile[0], dims.typical(rows)) or 1, target.dot_tile[1])
    pairs = dot.rows if dot else 1
    known_rows: int | None = rows if isinstance(rows, int) else _SOME_ROWS
    if not isinstance(rows, int) and dims.typical(rows) <= 1:
        known_rows = None
    vectors = -(-dims.typical(columns) // lanes)
    useful = tuple(n for n in breadths if n <= vectors) or (breadths[0],)
    registers = target.registers - _spare_registers(target, dot, by_lane=by_lane, nested=nested)
    return _cheapest(registers, pairs, known_rows, vectors, most_rows, useful, streamed, by_lane)


def _spare_registers(target: Target, dot: Dot | None, *, by_lane: bool, nested: bool) -> int:
    """Those beside the sums and the weights. With too few, LLVM spills the sums to keep the epilogue's constants."""
    if by_lane:
        return 3
    if dot and dot.rows > 1:
        return 8  # for joining the rows in pairs
    if target.registers > 16:
        return 4
    if target.fuses(dot):
        return 2 if nested else 1
    return 2 if dot in (None, PAIRS) else 3


def tallest_tile(distances: Sequence[Dim | None]) -> int:
    """The most rows that a tile may have, given the bytes between rows in each tensor that the left side reads."""
    if not all(isinstance(distance, int) for distance in distances):
        return 8  # each row needs a register for its address
    # Rows that meet in one set of the first-level cache must leave half of its ways to the weights.
    return 4 if any(distance and distance % _CACHE_WAY == 0 for distance in distances) else 14


@functools.cache
def _cheapest(
    registers: int,
    pairs: int,
    rows: int | None,
    vectors: int,
    most_rows: int,
    breadths: tuple[int, ...],
    streamed: bool,
    by_lane: bool,
) -> Tile:
    def step(height: int, breadth: int) -> float:
        """Cycles for one step along the shared axis."""
        if not height or not breadth:
            return 0
        loads = max((height / (4 if by_lane else 1) + breadth) / 2, breadth * (1.5 if streamed else 0))
        arithmetic = height * breadth / 2 + (height / 4 if pairs > 1 else 0)
        return max(arithmetic, loads, 4 / Tile(height, breadth).copies) + 0.1 * loads + 0.3

    def cost(tile: Tile) -> float:
        def band(height: int) -> float:
            return vectors // tile.vectors * step(height, tile.vectors) + step(height, vectors % tile.vectors)

        if rows is None:  # a batch: mostly one row, but it may be any number
            return band(1) + band(tile.rows) / tile.rows
        variants = (1 + bool(rows % tile.rows)) * (1 + bool(vectors % tile.vectors))
        return (rows // tile.rows * band(tile.rows) + band(rows % tile.rows)) * (1 + 0.005 * variants)

    def needed(height: int, breadth: int) -> int:
        sums, weights = -(-height // pairs) * pairs * breadth, breadth * pairs if height > 1 else 0
        return sums + weights + (height if by_lane else 0)

    tiles = [
        Tile(height, breadth)
        for breadth in breadths
        for height in range(1, min(rows or most_rows, most_rows) + 1)
        if needed(height, breadth) <= registers
    ]
    return min(tiles, key=cost)


def panels_per_block(target: Target, panels: Dim, panel_bytes: Dim, other_tasks: Dim) -> int:
    """How many panels of weights to use for all rows before going on: as many as stay in the second-level cache,
    and fewer if the rows alone would leave threads idle."""
    count = dims.typical(panels)
    blocks = -(-count // max(target.level2 // 3 // max(dims.typical(panel_bytes), 1), 1))
    if count * dims.typical(panel_bytes) > target.level1 and dims.typical(other_tasks) < 4:
        blocks = max(blocks, 8 // dims.typical(other_tasks))
    return max(1, -(-count // max(blocks, 1)))
