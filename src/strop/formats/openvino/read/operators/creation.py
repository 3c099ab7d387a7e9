"""Tensors made from the .bin file, from sizes and from chance."""

from strop.builder import GraphBuilder
from strop.builder.random import joint_seed
from strop.builder.rearranging import real_range
from strop.formats.openvino.read.registry import Node, operator
from strop.ir.graph import Value
from strop.ir.types import F32, F64, I64, is_integer


@operator("Const")
def constant(b: GraphBuilder, n: Node) -> Value:
    """The first files of version 10 leave the type and the shape to the port."""
    port = n.layer.outputs[0]
    shape = n.integers("shape") if "shape" in n.attributes else port.shape
    array = n.translation.weights.array(n, n.text("element_type", port.precision), shape)
    return b.as_weight(b.constant(array), n.layer.name)


@operator("ShapeOf")
def shape_of(b: GraphBuilder, n: Node, x: Value) -> Value:
    return b.tensor(x.shape, n.element_type("output_type", "i64"))


@operator("Range")
def arange(b: GraphBuilder, n: Node, start: Value, stop: Value, step: Value) -> Value:
    dtype = n.element_type("output_type") if n.has("output_type") else start.dtype
    if is_integer(dtype) or all(is_integer(x.dtype) for x in (start, stop, step)):
        return b.cast(b.range(*(b.cast(x, I64) for x in (start, stop, step))), dtype)
    return b.cast(real_range(b, *(b.cast(x, F64) for x in (start, stop, step))), dtype)


@operator("OneHot")
def one_hot(b: GraphBuilder, n: Node, indices: Value, depth: Value, on: Value, off: Value) -> Value:
    count, axis = n.size(depth, low=0), n.integer("axis", -1)
    indices = b.unsqueeze(b.cast(indices, I64), axis)
    if n.keyword("negative_indices_mode", "ignore_negative", "normalize") == "normalize":
        indices = b.where(indices < 0, indices + count, indices)
    hot = b.map("equal", indices, b.along(b.iota(count), axis, indices.rank))
    return b.where(hot, b.reshape(on, ()), b.reshape(off, ()))


@operator("Eye")
def eye(b: GraphBuilder, n: Node, rows: Value, columns: Value, diagonal: Value, batch: Value | None = None) -> Value:
    height, width, shift = n.size(rows, low=0), n.size(columns, low=0), n.size(diagonal)
    matrix = b.cast(b.map("equal", b.iota(height)[:, None] + shift, b.iota(width)), n.element_type("output_type"))
    return b.expand(matrix, [*(n.sizes(batch, low=0) if batch else ()), height, width])


@operator("RandomUniform")
def random_uniform(b: GraphBuilder, n: Node, shape: Value, low: Value, high: Value) -> Value:
    dtype, seed = n.element_type("output_type"), joint_seed(n.wide("global_seed", 0), n.wide("op_seed", 0))
    low, high = (b.cast(b.reshape(x, ()), F32 if dtype == F32 else F64) for x in (low, high))
    drawn = b.draw("uniform", n.sizes(shape, low=0), low.dtype, seed=seed) * (high - low) + low
    return b.cast(b.map("floor", drawn) if is_integer(dtype) else drawn, dtype)
