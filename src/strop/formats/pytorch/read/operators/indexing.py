"""Operators that take positions from data."""

from collections.abc import Sequence
from typing import Literal

from strop.builder import GraphBuilder
from strop.builder.movement import axis_of
from strop.builder.weights import detached
from strop.errors import ModelError
from strop.formats.pytorch.read.operators.elementwise import promoted, scaled
from strop.formats.pytorch.read.operators.movement import scattered_along
from strop.formats.pytorch.read.registry import Node, Operand, converted, operator
from strop.ir import dims
from strop.ir.dims import Dim
from strop.ir.graph import Value
from strop.ir.types import BOOL, I32, I64, U8, is_float
from strop.ops.base import replaced
from strop.ops.indexing import Combine
from strop.ops.reduction import identity
from strop.ops.selection import search_sorted


@operator("embedding", ranks="2", ignores="scale_grad_by_freq")
def embedding(b: GraphBuilder, n: Node, weight: Value, indices: Value, padding_idx: int = -1) -> Value:
    rows = b.gather(weight, indices)
    if padding_idx < 0 or not b.tracks_weights:
        return rows
    return b.where(b.map("equal", b.unsqueeze(indices, -1), padding_idx), detached(b, rows), rows)  # it is not trained


@operator("index_select", lifts=True)
def index_select(b: GraphBuilder, n: Node, x: Value, dim: int, index: Value) -> Value:
    return b.gather(x, index, dim)


@operator("gather", lifts=True)
def gather(b: GraphBuilder, n: Node, x: Value, dim: int, index: Value) -> Value:
    return b.full(index.shape, 0, x.dtype) if index.size == 0 else b.gather_elements(x, index, dim)


@operator("take")
def take(b: GraphBuilder, n: Node, x: Value, index: Value) -> Value:
    return b.gather(b.reshape(x, [x.size]), index)


@operator("take_along_dim")
def take_along(b: GraphBuilder, n: Node, x: Value, indices: Value, dim: int | None = None) -> Value:
    if dim is None:
        return take(b, n, x, b.reshape(indices, [indices.size]))
    axis = axis_of(dim, min(x.rank, indices.rank))
    shape = b.broadcast_shape(replaced(x.shape, axis, 1), replaced(indices.shape, axis, 1))
    x, indices = (b.expand(y, replaced(shape, axis, y.shape[axis])) for y in (x, indices))
    return b.gather_elements(x, indices, axis)


def _by_axis(b: GraphBuilder, x: Value, indices: Sequence[Value | None]) -> dict[int, Value]:
    """The integer indices of each axis that has any. A mask stands for the coordinates of its true elements."""
    found, axis = dict[int, Value](), 0
    for index in indices:
        if index is not None and index.dtype in (BOOL, U8):
            places = b.nonzero(b.expand(index, x.shape[axis : axis + index.rank]))
            found |= {axis + i: places[:, i] for i in range(index.rank)}
            axis += index.rank
            continue
        if index is not None:
            found[axis] = b.cast(index, I64)
        axis += 1
    if axis > x.rank or not found:
        raise ModelError(f"indices for {axis} axes do not suit {x.type}")
    return found


def _coordinates(b: GraphBuilder, by_axis: dict[int, Value]) -> Value:
    shape = b.broadcast_shape(*(index.shape for index in by_axis.values()))
    return b.stack([b.expand(index, shape) for index in by_axis.values()], -1)


def _indexed_first(axes: Sequence[int], rank: int) -> list[int]:
    return [*axes, *(axis for axis in range(rank) if axis not in axes)]


def _final_order(axes: Sequence[int], index_rank: int, rank: int) -> list[int]:
    """Of a result that has the indices' axes first. They take the place of the indexed axes, if those are adjacent."""
    ahead = axes[0] if axes[-1] - axes[0] == len(axes) - 1 else 0
    return [*range(index_rank, index_rank + ahead), *range(index_rank), *range(index_rank + ahead, rank)]


@operator("index _unsafe_index", moves=True)
def indexed(b: GraphBuilder, n: Node, x: Value, indices: Sequence[Value | None]) -> Value:
    by_axis = _by_axis(b, x, indices)
    axes = list(by_axis)
    if len(axes) == 1:
        return b.gather(x, by_axis[axes[0]], axes[0])
    coordinates = _coordinates(b, by_axis)
    y = b.gather_nd(b.transpose(x, _indexed_first(axes, x.rank)), coordinates)
    return b.transpose(y, _final_order(axes, coordinates.rank - 1, y.rank))


@operator("index_put _unsafe_index_put _index_put_impl", ignores="unsafe")
def index_put(
    b: GraphBuilder, n: Node, x: Value, indices: Sequence[Value | None], values: Value, accumulate: bool = False
) -> Value:
    values, given = b.cast(values, x.dtype), [index for index in indices if index]
    if len(given) == 1 and given[0].dtype == BOOL and values.size == 1 and not accumulate:
        behind = x.rank - indices.index(given[0]) - given[0].rank
        return b.where(b.reshape(given[0], given[0].shape + (1,) * behind), b.reshape(values, ()), x)
    by_axis = _by_axis(b, x, indices)
    coordinates, order = _coordinates(b, by_axis), _indexed_first(list(by_axis), x.rank)
    moved = b.transpose(x, order)
    shape = coordinates.shape[:-1] + moved.shape[len(by_axis) :]
    final = _final_order(list(by_axis), coordinates.rank - 1, len(shape))
    values = b.expand(b.squeeze(values, range(values.rank - len(shape))), [shape[axis] for axis in final])
    values = b.transpose(values, map(final.index, range(len(final))))
    moved = b.scatter_nd(moved, coordinates, values, combine=_combining("add", x) if accumulate else None)
    return b.transpose(moved, map(order.index, range(x.rank)))


def _combining(combine: Combine, x: Value) -> Combine:
    on_truths: dict[Combine, Combine] = {"add": "max", "mul": "min"}
    return on_truths.get(combine, combine) if x.dtype == BOOL else combine


@operator("index_copy index_add", lifts=True)
def index_copy(b: GraphBuilder, n: Node, x: Value, dim: int, index: Value, source: Value, alpha: Operand = 1) -> Value:
    combine = _combining("add", x) if n.name == "index_add" else None
    return scattered_along(b, x, dim, index, b.cast(scaled(b, n, source, alpha), x.dtype), combine)


@operator("index_fill", lifts=True)
def index_fill(b: GraphBuilder, n: Node, x: Value, dim: int, index: Value, value: Operand) -> Value:
    shape = replaced(x.shape, axis_of(dim, x.rank), index.size)
    return scattered_along(b, x, dim, index, b.expand(converted(b, value, x.dtype), shape))


_REDUCTIONS: dict[str, Combine] = {"sum": "add", "add": "add", "mean": "add", "prod": "mul", "multiply": "mul"}
_REDUCTIONS |= {"amax": "max", "amin": "min"}


@operator("scatter scatter_add scatter_reduce", lifts=True)
def scatter(
    b: GraphBuilder,
    n: Node,
    x: Value,
    dim: int,
    index: Value,
    src: Value | None = None,
    value: Operand = 0,
    reduce: Literal["sum", "add", "mean", "prod", "multiply", "amax", "amin"] | None = None,
    include_self: bool = True,
) -> Value:
    if index.size == 0:
        return x
    if index.rank != x.rank or (src and src.rank != x.rank):
        raise ModelError(f"the indices and the source must have the rank of {x.type}")
    updates = b.cast(src, x.dtype) if src else b.expand(converted(b, value, x.dtype), index.shape)
    for axis, size in enumerate(index.shape):
        updates = b.narrow(updates, axis, 0, size)
    reduce = "sum" if n.name == "scatter_add" else reduce
    if reduce is None:
        return b.scatter_elements(x, index, updates, dim)
    combine = _combining(_REDUCTIONS[reduce], x)
    if not include_self:
        x = b.scatter_elements(x, index, b.full(index.shape, identity(combine, x.dtype), x.dtype), dim)
    y = b.scatter_elements(x, index, updates, dim, combine=combine)
    if reduce != "mean":
        return y
    ones = b.full(index.shape, 1, I32)
    counts = b.scatter_elements(b.full(x.shape, int(include_self), I32), index, ones, dim, combine="add")
    return b.map("div" if is_float(y.dtype) else "floor_div", y, b.cast(b.clip(counts, 1), y.dtype))


@operator("masked_scatter")
def masked_scatter(b: GraphBuilder, n: Node, x: Value, mask: Value, source: Value) -> Value:
    shape = b.broadcast_shape(x.shape, mask.shape)
    chosen = b.reshape(b.expand(mask, shape), [dims.product(shape)])
    places = b.where(chosen, b.cumulate("add", b.cast(chosen, I64), 0), 0)  # from 1, after a stand-in for the others
    places = b.require(places, places <= source.size, "the source has fewer elements than the mask chooses")
    taken = b.gather(b.pad(b.reshape(source, [source.size]), [1], [0]), places)
    return b.where(mask, b.reshape(taken, shape), x)


@operator("masked_select")
def masked_select(b: GraphBuilder, n: Node, x: Value, mask: Value) -> Value:
    shape = b.broadcast_shape(x.shape, mask.shape)
    return take(b, n, b.expand(x, shape), b.true_positions(b.expand(mask, shape)))


@operator("nonzero argwhere")
def nonzero(b: GraphBuilder, n: Node, x: Value) -> Value:
    return b.nonzero(x)


@operator("nonzero_numpy", lifts=True)
def nonzero_by_axis(b: GraphBuilder, n: Node, x: Value) -> list[Value]:
    places = b.nonzero(x)
    return [places[:, axis] for axis in range(x.rank)]


@operator("searchsorted", ranks="1+")
def search(
    b: GraphBuilder,
    n: Node,
    sorted_sequence: Value,
    x: Operand,
    right: bool = False,
    side: str | None = None,
    sorter: Value | None = None,
) -> Value:
    sorted_sequence = b.gather_elements(sorted_sequence, sorter, -1) if sorter else sorted_sequence
    table, x = promoted(b, sorted_sequence, x)
    rows = x if table.rank > 1 else b.reshape(x, [x.size])
    if table.shape[-1] == 0:
        return b.full(x.shape, 0)
    if right or side == "right":
        return b.reshape(search_sorted(b, table, rows), x.shape)
    mirrored = (-y if is_float(y.dtype) else ~y for y in (b.flip(table, -1), rows))
    counts = table.shape[-1] - b.cast(search_sorted(b, *mirrored), I64)
    return b.reshape(b.where(b.map("equal", rows, rows), counts, table.shape[-1]), x.shape)  # NaN is above all


@operator("bucketize", ranks="* 1")
def bucketize(b: GraphBuilder, n: Node, x: Operand, boundaries: Value, right: bool = False) -> Value:
    return search(b, n, boundaries, x, right)


@operator("isin", ignores="assume_unique")
def is_in(
    b: GraphBuilder,
    n: Node,
    elements: Value,
    test_elements: Value | None = None,
    test_element: Operand = 0,
    invert: bool = False,
) -> Value:
    x, keys = promoted(b, elements, test_elements or test_element)
    found = b.reduce("max", b.map("equal", x[..., None], b.reshape(keys, [keys.size])), -1)
    return ~found if invert else found


@operator("embedding_bag _embedding_bag _embedding_bag_forward_only", ranks="2 1 1", ignores="scale_grad_by_freq")
def embedding_bag(
    b: GraphBuilder,
    n: Node,
    weight: Value,
    indices: Value,
    offsets: Value,
    mode: Literal[0, 1, 2] = 0,
    per_sample_weights: Value | None = None,
    include_last_offset: bool = False,
    padding_idx: Dim | None = None,
) -> Value:
    """The sum, the mean or the maximum of each bag's rows. Rows that belong to no bag go to one more."""
    count, indices = offsets.shape[0] - include_last_offset, b.cast(indices, I64)
    bags = b.cast(search_sorted(b, b.cast(offsets, I64), b.iota(indices.size)), I64) - 1
    if padding_idx is not None:
        wraps = n.name == "embedding_bag"
        padding = padding_idx + weight.shape[0] * dims.positive(-padding_idx) * wraps
        bags = b.where(b.map("equal", indices, padding), count, bags)
    rows = n.operand(b.gather(weight, indices))
    rows = rows * b.along(n.operand(per_sample_weights), 0, 2) if per_sample_weights else rows

    def gathered(combine: Combine, x: Value) -> Value:
        start = b.full([count + 1, x.shape[1]], identity(combine, x.dtype), x.dtype)
        return b.narrow(b.scatter_nd(start, bags[:, None], x, combine=combine), 0, 0, count)

    if mode == 0:
        return gathered("add", rows)
    sizes = gathered("add", b.full([indices.size, 1], 1, rows.dtype))
    return gathered("add", rows) / b.clip(sizes, 1) if mode == 1 else b.where(sizes > 0, gathered("max", rows), 0)
