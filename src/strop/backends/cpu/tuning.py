"""*Choose*: the tuning of each product in a kernel, as a value. It comes from cost models, and emits nothing."""

from collections.abc import Sequence
from dataclasses import replace

from strop.backends.cpu.codegen.target import Target
from strop.backends.cpu.kernels.paired_product import PairedTuning
from strop.backends.cpu.kernels.paired_tiles import ROWS
from strop.backends.cpu.kernels.problem import Problem, ProductLoops, Weights
from strop.backends.cpu.kernels.tiles import Tile, Tuning, choose_tile, panels_per_block, tallest_tile
from strop.backends.cpu.packing import Format
from strop.backends.cpu.paired_packing import WIDTH, PairedFormat, Terms
from strop.ir import dims
from strop.ir.types import F16, F32, I8, I16, U8, DType, integer_range, is_float
from strop.schedule.elements import Load

# Weights of this many bytes have one layout for any number of rows, so that all of a model's shapes share them.
# A smaller filter gains too much from a tile that suits its image.
_SHARED_MATRIX, _SHARED_FILTER = 1 << 17, 1 << 20
_PAIRED_STRIPS = 48, 128  # rows. With fewer, the weights would not arrive from memory in time
_STRIP_BYTES, _SHORTEST_STRIP = 1 << 21, 16  # what a core can count on in the last cache; row tiles


def choose(problem: Problem, target: Target, *, nested: bool) -> Tuning:
    """`nested`: the product is a stage of a larger kernel, which has given out the tasks already."""
    loops, weights = ProductLoops(problem, target), problem.weights
    weight_bytes = dims.typical(loops.column_bytes * problem.columns)
    tile = _tile(loops, target, weight_bytes, nested=nested)
    width, tiles = tile.vectors * loops.lanes, loops.tiles(tile.rows)
    panels, row_tiles = dims.ceildiv(problem.columns, width), dims.typical(dims.ceildiv(loops.row.size, tile.rows))
    formats = _formats(loops, weights, target, width, dims.typical(tiles)) if weights else ()
    block = None if nested else panels_per_block(target, panels, loops.column_bytes * width, tiles)
    # Threads divide whichever is larger, the rows or the weights, and each reads all of the other.
    by_rows = dims.typical(loops.row.size) >= dims.typical(problem.columns) and row_tiles >= 16
    strip = max(_STRIP_BYTES // (tile.rows * max(dims.typical(loops.column_bytes), 1)), _SHORTEST_STRIP)
    rereads_rows = weights and by_rows and block and block < dims.typical(panels)
    return Tuning(
        tile,
        block=block,
        by_rows=by_rows,
        strip=strip if rereads_rows and not dims.at_least(2 * strip * tile.rows, loops.row.size) else None,
        fetches_ahead=len(formats) == 1 and formats[0].size >= target.level1 and not nested and row_tiles > 1,
        formats=formats,
        in_place=_is_readable_in_place(loops, dims.typical(tiles)),
    )


def choose_paired(problem: Problem, target: Target) -> PairedTuning:
    weights, terms = problem.weights, Terms(problem.dtype)
    assert weights
    depth, columns = dims.typical(dims.product(problem.depth)), dims.typical(problem.columns)
    stored = _stored_float(target, weights.content.narrowest, F32) if problem.dtype == F32 else I16
    if weights.content.narrowest == I8 and has_one_layout(2 * depth * columns, is_filter=weights.is_filter):
        stored = I8
    format_ = PairedFormat(terms, stored, weights.matrices, depth, weights.groups, columns)
    groups = -(-format_.words // terms.group)
    blocks = -(-groups * terms.group * WIDTH * 4 // (target.level1 * 3 // 8))
    shortest, longest = _PAIRED_STRIPS
    strip = min(max(target.level2 // 2 // (4 * format_.words), shortest), longest)
    strip = int(min(strip, dims.bounds(dims.product(problem.outer))[1]))
    return PairedTuning(format_, max(-(-strip // ROWS), 1) * ROWS, -(-groups // blocks))


def _tile(loops: ProductLoops, target: Target, weight_bytes: int, *, nested: bool) -> Tile:
    weights, columns = loops.problem.weights, loops.column.size
    strides = [dims.coefficient(formula, loops.row.symbol) for formula in loops.left.formulas]
    most_rows = tallest_tile([None if stride is None else stride * loops.left.dtype.itemsize for stride in strides])
    breadths: Sequence[int] = range(1, 9)
    if weights and weights.content.blocks:  # leave registers for decoding
        most_rows, breadths = min(most_rows, target.registers // 2 - 3, 8), [2]
    elif weights and has_one_layout(weight_bytes, is_filter=weights.is_filter) and not (loops.dot and target.dot_tile):
        breadths = [_shared_breadth(target)]
    streamed = weight_bytes > target.level1 // 2
    return choose_tile(
        target,
        loops.dot,
        loops.lanes,
        loops.row.size,
        columns,
        most_rows=most_rows,
        breadths=breadths,
        streamed=streamed,
        by_lane=loops.by_lane,
        nested=nested,
    )


def _shared_breadth(target: Target) -> int:
    return target.registers // 8


def shared_float_layout(target: Target, narrowest: DType) -> tuple[int, DType]:
    """The columns in a panel, and the stored type, of a large matrix whose elements that type holds."""
    return _shared_breadth(target) * target.lanes(F32), _stored_float(target, narrowest, F32)


def _stored_float(target: Target, narrowest: DType, usual: DType) -> DType:
    return usual if narrowest == F16 and not target.converts_half else narrowest


def has_one_layout(size: int, *, is_filter: bool) -> bool:
    return size >= (_SHARED_FILTER if is_filter else _SHARED_MATRIX)


def _is_readable_in_place(loops: ProductLoops, tiles: int) -> bool:
    """Whether the right side has contiguous rows, which are near each other or little reused."""
    right, columns = loops.right, loops.column.size
    if not isinstance(right, Load) or not isinstance(columns, int):
        return False
    contiguous = columns <= 1 or dims.coefficient(right.offset, loops.column.symbol) == 1
    return contiguous and (columns * right.dtype.itemsize <= 256 or tiles < 4)


def _formats(loops: ProductLoops, weights: Weights, target: Target, width: int, tiles: int) -> tuple[Format, ...]:
    depth, run = dims.typical(dims.product(loops.problem.depth)), dims.typical(loops.depth[-1].size)
    columns, blocks = dims.typical(loops.column.size), weights.content.blocks
    values = Format(loops.right_dtype, weights.matrices, depth, weights.groups, columns, width, loops.step)
    if blocks is None:
        stored = _stored_type(loops, weights, target, values.size, tiles)
        return (replace(values, dtype=stored, run=run if run % loops.step else depth),)
    low, high = integer_range(weights.content.narrowest)
    codes = replace(values, dtype=U8, part="codes", nibbles=high - low < 16)
    scales = replace(values, dtype=blocks.scale_dtype, depth=depth // run, part="scales")
    zero_points = replace(scales, dtype=blocks.zero_point_dtype, part="zero points")
    return (codes, scales) if blocks.zero_point is not None else (codes, scales, zero_points)


def _stored_type(loops: ProductLoops, weights: Weights, target: Target, size: int, tiles: int) -> DType:
    """Narrow weights cost an instruction for each load, and halve the memory and its traffic."""
    narrowest, usual = weights.content.narrowest, loops.right_dtype
    if is_float(usual):
        return _stored_float(target, narrowest, usual)
    little_reused = dims.typical(dims.product(loops.problem.outer)) <= 2 or (size > target.level2 // 2 and tiles < 4)
    pays = loops.dot and (little_reused or has_one_layout(size, is_filter=weights.is_filter))
    return narrowest if pays and narrowest.itemsize < usual.itemsize else usual
