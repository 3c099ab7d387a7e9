"""Operators that take positions from data, or give them."""

from strop.builder import GraphBuilder
from strop.builder.movement import axis_of
from strop.errors import ModelError
from strop.formats.openvino.read.registry import Node, operator
from strop.ir.dims import Dim, at_least, maximum, minimum, product
from strop.ir.graph import Value
from strop.ir.types import I64, float_info, is_float, is_integer
from strop.ops.indexing import Combine
from strop.ops.reduction import identity

_REDUCTIONS: dict[str, Combine | None] = {
    **{"none": None, "copy": None, "sum": "add", "sub": "add", "mean": "add"},
    **{"prod": "mul", "min": "min", "max": "max"},
}


@operator("Gather")
def gather(b: GraphBuilder, n: Node, x: Value, indices: Value, axis: Value) -> Value:
    """An index that is out of range gives zeros."""
    chosen, batch = axis_of(n.axis(axis), x.rank), n.integer("batch_dims", 0)
    if not 0 <= (batch := batch + indices.rank * (batch < 0)) <= min(chosen, indices.rank):
        raise ModelError(f"batch_dims cannot be {batch} for axis {chosen} and the indices {indices.type}")
    size = x.shape[chosen]
    if not is_integer(indices.dtype):
        raise ModelError(f"indices must be integers, got {indices.dtype.name}")
    if (known := indices.data) is not None:
        reach = max(int(known.max()) + 1, -int(known.min())) if known.size else 0
        if at_least(maximum(size, 1), reach):  # an empty axis is an error either way
            return _picked(b, x, indices, chosen, batch)
    wide = b.cast(indices, I64)
    inside = (wide >= -size) & (wide < size)
    picked = _picked(b, x, b.where(inside, wide, 0), chosen, batch)
    lined_up = [*indices.shape[:batch], *[1] * (chosen - batch), *indices.shape[batch:], *[1] * (x.rank - chosen - 1)]
    return b.where(b.reshape(inside, lined_up), picked, 0)


def _picked(b: GraphBuilder, x: Value, indices: Value, chosen: int, batch: int) -> Value:
    if not batch:
        return b.gather(x, indices, chosen)
    picked = b.gather_nd(b.move_axis(x, chosen, batch), indices[..., None], batch_axes=batch)
    between = range(indices.rank, indices.rank + chosen - batch)  # the axes of x from the batch to the chosen one
    return b.transpose(
        picked, [*range(batch), *between, *range(batch, indices.rank), *range(between.stop, picked.rank)]
    )


@operator("GatherElements")
def gather_elements(b: GraphBuilder, n: Node, x: Value, indices: Value) -> Value:
    return b.gather_elements(x, indices, n.integer("axis"))


@operator("GatherND")
def gather_nd(b: GraphBuilder, n: Node, x: Value, indices: Value) -> Value:
    if (batch := n.integer("batch_dims", 0, least=0)) >= min(x.rank, indices.rank):
        raise ModelError(f"batch_dims cannot be {batch} for {x.type} and the indices {indices.type}")
    y = b.gather_nd(x, indices, batch_axes=batch)
    return b.reshape(y, [product(y.shape[:batch]), *y.shape[batch:]]) if batch and n.opset < 8 else y


@operator("ScatterUpdate")
def scatter_update(b: GraphBuilder, n: Node, x: Value, indices: Value, updates: Value, axis: Value) -> Value:
    chosen = axis_of(n.axis(axis), x.rank)
    rows = b.move_axis(b.reshape(updates, [*x.shape[:chosen], indices.size, *x.shape[chosen + 1 :]]), chosen, 0)
    return b.move_axis(b.scatter_nd(b.move_axis(x, chosen, 0), b.reshape(indices, [indices.size, 1]), rows), 0, chosen)


@operator("ScatterNDUpdate")
def scatter_nd(b: GraphBuilder, n: Node, x: Value, indices: Value, updates: Value) -> Value:
    if indices.shape == (x.rank,):  # one element, which may come as a vector
        updates = b.reshape(updates, ())
    updates = -updates if n.keyword("reduction", *_REDUCTIONS) == "sub" else updates
    return b.scatter_nd(x, indices, updates, combine=n.choice("reduction", _REDUCTIONS, "none"))


@operator("ScatterElementsUpdate")
def scatter_elements(b: GraphBuilder, n: Node, x: Value, indices: Value, updates: Value, axis: Value) -> Value:
    def scattered(into: Value, values: Value, combine: Combine | None = None) -> Value:
        return b.scatter_elements(into, indices, b.expand(values, indices.shape), n.axis(axis), combine=combine)

    combine, counts_old = n.choice("reduction", _REDUCTIONS, "none"), n.flag("use_init_val", True)
    if combine and not counts_old:
        x = scattered(x, b.tensor(identity(combine, x.dtype), x.dtype))
    y = scattered(x, updates, combine)
    if n.keyword("reduction", *_REDUCTIONS) != "mean":
        return y
    count = b.clip(scattered(b.full(x.shape, int(counts_old), x.dtype), b.tensor(1, x.dtype), "add"), 1)
    return y / count if is_float(x.dtype) else y // count


@operator("NonZero")
def nonzero(b: GraphBuilder, n: Node, x: Value) -> Value:
    return b.cast(b.transpose(b.nonzero(x if x.rank else x[None]), [1, 0]), n.element_type("output_type", "i64"))


@operator("TopK")
def top_k(b: GraphBuilder, n: Node, x: Value, k: Value) -> list[Value]:
    axis = axis_of(n.integer("axis", -1), x.rank)
    count, largest = minimum(n.size(k, low=0), x.shape[axis]), n.keyword("mode", "max", "min") == "max"
    if count == 1:
        indices = b.arg_reduce("max" if largest else "min", x, axis, keep=True)
    else:
        _, indices = b.top_k(x, count, axis, largest=largest)
        if n.keyword("sort", "value", "index", "none") == "index":
            indices, _ = b.top_k(indices, count, axis, largest=False)
    return [b.gather_elements(x, indices, axis), b.cast(indices, n.element_type("index_element_type", "i32"))]


@operator("Unique")
def unique(b: GraphBuilder, n: Node, x: Value, axis: Value | None = None) -> list[Value]:
    x, chosen = (x, n.axis(axis)) if axis else (b.reshape(x, [x.size]), 0)
    first, inverse, counts = b.unique(b.move_axis(x, chosen, 0), ordered=n.flag("sorted", True))
    index, count = (n.element_type(f"{name}_element_type", "i64") for name in ("index", "count"))
    return [b.gather(x, first, chosen), b.cast(first, index), b.cast(inverse, index), b.cast(counts, count)]


def _places(b: GraphBuilder, bounds: Value, values: Value, *, after_equals: bool) -> Value:
    """How many of the sorted bounds come before each value."""
    return b.sum(b.cast(bounds <= values[..., None] if after_equals else bounds < values[..., None], I64), -1)


@operator("Bucketize", ranks="* 1")
def bucketize(b: GraphBuilder, n: Node, x: Value, bounds: Value) -> Value:
    if x.dtype != bounds.dtype:
        x, bounds = b.cast(x, "float64"), b.cast(bounds, "float64")
    places = _places(b, bounds, x, after_equals=not n.flag("with_right_bound", True))
    return b.cast(places, n.element_type("output_type", "i64"))


@operator("SearchSorted", ranks="1+")
def search_sorted(b: GraphBuilder, n: Node, bounds: Value, x: Value) -> Value:
    places = _places(b, bounds[..., None, :] if bounds.rank > 1 else bounds, x, after_equals=n.flag("right_mode"))
    return b.cast(places, n.element_type("output_type", "i64"))


def _by_segment(b: GraphBuilder, rows: Value, segments: Value, count: Dim, combine: Combine) -> tuple[Value, Value]:
    """The rows of each segment combined, and their number. Rows of other segments are left out."""
    segments = b.cast(segments, I64)
    places = b.where((segments < 0) | (segments > count), count, segments)[:, None]
    start = b.full([count + 1, *rows.shape[1:]], identity(combine, rows.dtype), rows.dtype)
    sizes = b.scatter_nd(b.full([count + 1], 0), places, b.full(segments.shape, 1), combine="add")
    combined = b.scatter_nd(start, places, rows, combine=combine)
    return b.narrow(combined, 0, 0, count), b.along(b.narrow(sizes, 0, 0, count), 0, rows.rank)


@operator("SegmentMax", ranks="1+ 1")
def segment_max(b: GraphBuilder, n: Node, x: Value, segments: Value, count: Value | None = None) -> Value:
    total = n.size(count or b.relu(b.reduce("max", segments) + 1), low=0)
    lowest = float(float_info(x.dtype).min) if is_float(x.dtype) else identity("max", x.dtype)
    largest, sizes = _by_segment(b, x, segments, total, "max")
    return b.where(sizes > 0, largest, n.choice("fill_mode", {"zero": 0, "lowest": lowest}))


def _embeddings(b: GraphBuilder, table: Value, indices: Value, weights: Value | None) -> Value:
    rows = b.gather(table, indices)
    return rows * b.reshape(weights, indices.shape + (1,) * (table.rank - 1)) if weights else rows


def _bags(b: GraphBuilder, n: Node, table: Value, rows: Value, bags: Value, count: Dim, default: Value | None) -> Value:
    """An empty bag takes the `default` row of the table, or zeros if that is −1."""
    total, sizes = _by_segment(b, rows, bags, count, "add")
    if n.keyword("reduction", "sum", "mean") == "mean":
        total /= b.cast(b.clip(sizes, 1), total.dtype)
    if default is None:
        return total
    default = b.reshape(default, ())
    return b.where((sizes > 0) | (default < 0), total, b.gather(table, b.relu(default)))


@operator("EmbeddingBagPacked", "EmbeddingBagPackedSum", ranks="1+ 2")
def packed_bags(b: GraphBuilder, n: Node, table: Value, indices: Value, weights: Value | None = None) -> Value:
    rows = _embeddings(b, table, indices, weights)
    return b.mean(rows, 1) if n.keyword("reduction", "sum", "mean") == "mean" else b.sum(rows, 1)


@operator("EmbeddingBagOffsets", "EmbeddingBagOffsetsSum", ranks="1+ 1 1")
def offset_bags(
    b: GraphBuilder,
    n: Node,
    table: Value,
    indices: Value,
    offsets: Value,
    default: Value | None = None,
    weights: Value | None = None,
) -> Value:
    starts = b.scatter_nd(b.full([indices.size + 1], 0), offsets[:, None], b.full(offsets.shape, 1), combine="add")
    bags = b.narrow(b.cumulate("add", starts, 0), 0, 0, indices.size) - 1
    return _bags(b, n, table, _embeddings(b, table, indices, weights), bags, offsets.size, default)


@operator("EmbeddingSegmentsSum", ranks="1+ 1 1")
def segment_bags(
    b: GraphBuilder,
    n: Node,
    table: Value,
    indices: Value,
    segments: Value,
    count: Value,
    default: Value | None = None,
    weights: Value | None = None,
) -> Value:
    return _bags(b, n, table, _embeddings(b, table, indices, weights), segments, n.size(count, low=0), default)
