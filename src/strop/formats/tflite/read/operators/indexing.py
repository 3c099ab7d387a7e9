"""Operators that take positions from data, or that find positions."""

import numpy as np

from strop.builder import GraphBuilder
from strop.builder.movement import axis_of
from strop.builder.rearranging import reversed_within
from strop.builder.symbolic import MOST_ELEMENTS, content
from strop.errors import ModelError
from strop.formats.tflite.read.operators.layers import plain
from strop.formats.tflite.read.registry import Node, lowers
from strop.ir.dims import positive
from strop.ir.graph import Value
from strop.ir.types import I32, I64, float_info, is_float
from strop.ops.indexing import Combine
from strop.ops.reduction import identity

_SEGMENT_COMBINES: dict[str, Combine] = {
    "UNSORTED_SEGMENT_SUM": "add",
    "UNSORTED_SEGMENT_PROD": "mul",
    "UNSORTED_SEGMENT_MIN": "min",
    "UNSORTED_SEGMENT_MAX": "max",
}


@lowers("GATHER", moves=True)
def _gather(b: GraphBuilder, n: Node) -> Value:
    x, indices = n[0], plain(b, n[1])
    axis, batch = axis_of(n.options["axis"], x.rank), n.options["batchDims"]
    batch += indices.rank * (batch < 0)
    if not 0 <= batch <= min(axis, indices.rank):
        raise ModelError(f"{batch} batch axes do not suit axis {axis} and indices {indices.type}")
    if not batch:
        return b.gather(x, indices, axis)
    picked = b.gather_nd(b.move_axis(x, axis, batch), indices[..., None], batch_axes=batch)
    rest = indices.rank + axis - batch
    order = [*range(batch), *range(indices.rank, rest), *range(batch, indices.rank), *range(rest, picked.rank)]
    return b.transpose(picked, order)


@lowers("GATHER_ND", moves=True)
def _gather_nd(b: GraphBuilder, n: Node) -> Value:
    return b.gather_nd(n[0], plain(b, n[1]))


@lowers("SCATTER_ND", moves=True)
def _scatter_nd(b: GraphBuilder, n: Node) -> Value:
    updates = plain(b, n[1])
    combine: Combine = "max" if updates.dtype == bool else "add"
    return b.scatter_nd(b.full(n.dims(2), 0, updates.dtype), n[0], updates, combine=combine)


@lowers("SPARSE_TO_DENSE", moves=True)
def _sparse_to_dense(b: GraphBuilder, n: Node) -> Value:
    indices = n[0] if n[0].rank == 2 else b.reshape(n[0], [n[0].size, 1])
    background = b.expand(b.reshape(plain(b, n[3]), ()), n.dims(1))
    return b.scatter_nd(background, indices, b.expand(plain(b, n[2]), indices.shape[:1]))


@lowers("DYNAMIC_UPDATE_SLICE", moves=True)
def _dynamic_update_slice(b: GraphBuilder, n: Node) -> Value:
    """The start is moved so that the update fits. Trailing axes that it covers whole are copied as rows."""
    x, update = plain(b, n[0]), plain(b, n.ranked(1, n[0].rank))
    count = max((axis + 1 for axis in range(x.rank) if x.shape[axis] != update.shape[axis]), default=0)
    if not count:
        return update
    grid, starts = update.shape[:count], b.cast(b.reshape(n[2], [x.rank]), I64)
    places = [b.positions(grid, i) + b.clip(starts[i], 0, x.shape[i] - grid[i]) for i in range(count)]
    return b.scatter_nd(x, b.stack([b.expand(place, grid) for place in places], -1), update)


@lowers("REVERSE_SEQUENCE", moves=True)
def _reverse_sequence(b: GraphBuilder, n: Node) -> Value:
    return reversed_within(b, n[0], n[1], n.options["seqDim"], n.options["batchDim"])


@lowers("ONE_HOT", moves=True)
def _one_hot(b: GraphBuilder, n: Node) -> Value:
    indices = b.unsqueeze(n[0], n.options["axis"])
    classes = b.along(b.iota(n.dims(1, 1)[0], indices.dtype), n.options["axis"], indices.rank)
    return b.where(b.map("equal", indices, classes), *(b.reshape(plain(b, n[i]), ()) for i in (2, 3)))


@lowers("MATRIX_DIAG", moves=True)
def _matrix_diag(b: GraphBuilder, n: Node) -> Value:
    rows = plain(b, n.at_least(0, 1))[..., None]
    return b.where(b.map("equal", b.iota(rows.shape[-2])[:, None], b.iota(rows.shape[-2])), rows, 0)


@lowers("MATRIX_SET_DIAG", moves=True)
def _matrix_set_diag(b: GraphBuilder, n: Node) -> Value:
    x, diagonal = plain(b, n.at_least(0, 2)), plain(b, n.ranked(1, n[0].rank - 1))
    rows = b.pad(diagonal, [0] * diagonal.rank, [*[0] * (diagonal.rank - 1), x.shape[-2] - diagonal.shape[-1]])
    return b.where(b.map("equal", b.iota(x.shape[-2])[:, None], b.iota(x.shape[-1])), rows[..., None], x)


def _segment_ids(n: Node) -> Value:
    if n[1].dtype not in (I32, I64):
        raise ModelError(f"segment ids must be int32 or int64, got {n[1].dtype.name}")
    return n[1]


@lowers("SEGMENT_SUM")
def _segment_sum(b: GraphBuilder, n: Node) -> Value:
    """Segments that no id names are zero, as in TensorFlow. LiteRT refuses those."""
    x, ids = b.dequantize(n[0]), _segment_ids(n)
    if ids.rank != 1:
        raise ModelError(f"segment ids must be a vector, got {ids.type}")
    previous = b.pad(ids, [1], [0])[:-1]
    ids = b.require(ids, ids >= previous, "segment ids must be sorted and not negative")
    (count,) = b.dims(b.reduce("max", b.pad(b.cast(ids, I64) + 1, [1], [0])), low=0)
    with b.rules() as rules:
        rules.at_least(count, positive(ids.size), "the number of segments")
    return b.scatter_nd(b.full([count, *x.shape[1:]], 0, x.dtype), ids[:, None], x, combine="add")


@lowers(*_SEGMENT_COMBINES)
def _unsorted_segments(b: GraphBuilder, n: Node) -> Value:
    """Rows with a negative id go to a spare first segment."""
    x, ids, combine = b.dequantize(n[0]), b.cast(_segment_ids(n), I64), _SEGMENT_COMBINES[n.operator.name]
    empty = identity(combine, x.dtype)
    if is_float(x.dtype):
        empty = float(np.clip(empty, float_info(x.dtype).min, float_info(x.dtype).max))
    (count,) = n.dims(2, 1)
    of_sizes = content(x) is not None and x.shape == ids.shape  # as in TensorFlow's einsum: they must stay symbolic
    if of_sizes and ids.data is not None and isinstance(count, int) and ids.data.max(initial=0) < count < MOST_ELEMENTS:
        return b.stack([b.reduce(combine, b.where(ids.data == segment, x, empty)) for segment in range(count)])
    segments = b.full([count + 1, *x.shape[ids.rank :]], empty, x.dtype)
    return b.scatter_nd(segments, b.relu(ids + 1)[..., None], x, combine=combine)[1:]


@lowers("TOPK_V2", moves=True)
def _top_k(b: GraphBuilder, n: Node) -> list[Value]:
    values, indices = b.top_k(plain(b, n[0]), n.dims(1, 1)[0])
    return [values, b.cast(indices, n.outputs[-1].dtype)]


@lowers("UNIQUE", moves=True)
def _unique(b: GraphBuilder, n: Node) -> list[Value]:
    first, which, _ = b.unique(plain(b, n.ranked(0, 1)), ordered=False)
    return [b.gather(n[0], first), b.cast(which, n.outputs[-1].dtype)]


@lowers("WHERE")
def _where(b: GraphBuilder, n: Node) -> Value:
    return b.cast(b.nonzero(plain(b, n[0])), n.output.dtype)
