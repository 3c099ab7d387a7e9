"""Tensors made from attributes and sizes."""

import numpy as np

from strop.builder import GraphBuilder
from strop.builder.rearranging import real_range
from strop.errors import ModelError
from strop.formats.onnx.read.registry import Node, operator
from strop.formats.onnx.tensors import element_type
from strop.ir.graph import Value
from strop.ir.types import F32, I64, OBJECT, DType, is_integer

_CONSTANTS = {
    "value": None,
    "sparse_value": None,
    **dict.fromkeys(("value_float", "value_floats"), F32),
    **dict.fromkeys(("value_int", "value_ints"), I64),
    **dict.fromkeys(("value_string", "value_strings"), OBJECT),
}


def chosen_type(node: Node, default: DType, name: str = "dtype") -> DType:
    return element_type(node[name]) if node.get(name) else default


@operator("Constant")
def constant(b: GraphBuilder, node: Node) -> Value:
    for name, dtype in _CONSTANTS.items():
        if name in node.attributes:
            return b.constant(node[name], dtype)
    raise ModelError("it has no value")


@operator("ConstantOfShape")
def constant_of_shape(b: GraphBuilder, node: Node, shape: Value) -> Value:
    return b.full(b.dims(shape, low=0), node.get("value", np.zeros(1, F32)).reshape(()))


@operator("Shape")
def shape_of(b: GraphBuilder, node: Node, x: Value) -> Value:
    return b.tensor(x.shape[node.get("start") : node.get("end")], I64)


@operator("Size")
def size_of(b: GraphBuilder, node: Node, x: Value) -> Value:
    return b.tensor(x.size, I64)


@operator("Range")
def arange(b: GraphBuilder, node: Node, start: Value, limit: Value, delta: Value) -> Value:
    return b.range(start, limit, delta) if is_integer(start.dtype) else real_range(b, start, limit, delta)


@operator("EyeLike", ranks="2")
def eye_like(b: GraphBuilder, node: Node, x: Value) -> Value:
    rows, columns = x.shape
    return b.cast(b.map("equal", b.iota(rows)[:, None] + node.get("k", 0), b.iota(columns)), chosen_type(node, x.dtype))


@operator("OneHot")
def one_hot(b: GraphBuilder, node: Node, indices: Value, depth: Value, values: Value) -> Value:
    count, axis = b.one_dim(b.cast(depth, I64), "the depth", low=0), node.get("axis", -1)
    values = b.reshape(values, [2])
    indices = b.unsqueeze(b.cast(indices, I64), axis)
    if node.version >= 11:
        indices = b.where(indices < 0, indices + count, indices)
    return b.where(b.map("equal", indices, b.along(b.iota(count), axis, indices.rank)), values[1], values[0])
