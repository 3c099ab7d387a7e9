"""Operators that take positions from data, or give them."""

from strop.builder import GraphBuilder
from strop.builder.detection import selected_boxes
from strop.builder.movement import axis_of
from strop.builder.rearranging import reversed_within
from strop.errors import ModelError
from strop.formats.common.registry import check_rank
from strop.formats.onnx.read.registry import Node, operator
from strop.ir.graph import Value
from strop.ir.types import I64, OBJECT, is_float, working_type
from strop.ops.indexing import Combine

_REDUCTIONS: dict[str, Combine | None] = {"none": None, "add": "add", "mul": "mul", "min": "min", "max": "max"}


@operator("Gather")
def gather(b: GraphBuilder, node: Node, x: Value, indices: Value) -> Value:
    return b.gather(x, indices, node.get("axis", 0))


@operator("GatherElements")
def gather_elements(b: GraphBuilder, node: Node, x: Value, indices: Value) -> Value:
    return b.gather_elements(x, indices, node.get("axis", 0))


@operator("GatherND", "com.microsoft.GatherND")
def gather_nd(b: GraphBuilder, node: Node, x: Value, indices: Value) -> Value:
    return b.gather_nd(x, indices, batch_axes=node.get("batch_dims", 0))


@operator("Scatter", "ScatterElements", "ScatterND")
def scatter(b: GraphBuilder, node: Node, x: Value, indices: Value, updates: Value) -> Value:
    def scattered(into: Value, values: Value, combine: Combine | None) -> Value:
        if node.op == "ScatterND":
            return b.scatter_nd(into, indices, values, combine=combine)
        return b.scatter_elements(into, indices, values, node.get("axis", 0), combine=combine)

    if node.get("reduction") != "mean":
        return scattered(x, updates, node.choice("reduction", "none", _REDUCTIONS))
    wide = working_type(x.dtype) if is_float(x.dtype) else x.dtype if x.dtype.itemsize == 8 else I64
    total = scattered(b.cast(x, wide), b.cast(updates, wide), "add")
    count = scattered(b.full(x.shape, 1, wide), b.full(updates.shape, 1, wide), "add")
    return b.cast(total / count if is_float(wide) else total // count, x.dtype)


@operator("TensorScatter")
def tensor_scatter(b: GraphBuilder, node: Node, cache: Value, update: Value, starts: Value | None = None) -> Value:
    axis = axis_of(node.get("axis", -2), cache.rank)
    check_rank(update, str(cache.rank), "the update")
    if not axis:
        raise ModelError("the axis cannot be that of the batch")
    places = b.positions(update.shape, axis) + (b.along(starts, 0, cache.rank) if starts else 0)
    if node.keyword("mode", "linear", "circular") == "circular":
        places %= cache.shape[axis]
    leading = update.shape[: axis + 1]
    places = b.reshape(places, places.shape[: axis + 1])
    coordinates = [b.expand(x, leading) for x in (*(b.positions(leading, i) for i in range(axis)), places)]
    return b.scatter_nd(cache, b.stack(coordinates, -1), update)


@operator("ReverseSequence", ranks="2+ 1")
def reverse_sequence(b: GraphBuilder, node: Node, x: Value, lengths: Value) -> Value:
    return reversed_within(b, x, lengths, node.get("time_axis", 0), node.get("batch_axis", 1))


@operator("NonZero")
def nonzero(b: GraphBuilder, node: Node, x: Value) -> Value:
    return b.transpose(b.nonzero(x), [1, 0])


def _along_axis(b: GraphBuilder, node: Node, x: Value) -> tuple[Value, int]:
    """Without an axis, the operator works on the flattened tensor."""
    return (x, node["axis"]) if "axis" in node.attributes else (b.reshape(x, [x.size]), 0)


@operator("Compress", ranks="* 1")
def compress(b: GraphBuilder, node: Node, x: Value, condition: Value) -> Value:
    x, axis = _along_axis(b, node, x)
    return b.gather(x, b.true_positions(condition), axis)


@operator("Unique", python="on strings")
def unique(b: GraphBuilder, node: Node, x: Value) -> tuple[Value, ...]:
    x, axis = _along_axis(b, node, x)
    keys = b.callback("string_ranks", [x], [(I64, x.shape)])[0] if x.dtype == OBJECT else x
    first, inverse, counts = b.unique(b.move_axis(keys, axis, 0), ordered=bool(node.get("sorted", 1)))
    return b.gather(x, first, axis), first, inverse, counts


@operator("TopK", ranks="1+")
def top_k(b: GraphBuilder, node: Node, x: Value, k: Value | None = None) -> tuple[Value, Value]:
    count = b.one_dim(k, "k", low=0) if k else node["k"]
    return b.top_k(x, count, node.get("axis", -1), largest=bool(node.get("largest", 1)))


@operator("NonMaxSuppression", ranks="3 3 one one one")
def non_max_suppression(
    b: GraphBuilder,
    node: Node,
    boxes: Value,
    scores: Value,
    limit: Value | None = None,
    overlap: Value | None = None,
    least_score: Value | None = None,
) -> Value:
    centred = bool(node.get("center_point_box"))
    return selected_boxes(b, boxes, scores, limit or 0, overlap or 0.0, least_score, centred=centred)
