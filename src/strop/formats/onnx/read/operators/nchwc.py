"""The operators of ONNX Runtime's NCHWc layout, on images that `blocked.py` keeps in plain order."""

from dataclasses import replace

from strop.builder import GraphBuilder
from strop.builder.images import channels_first, channels_last
from strop.formats.onnx.read.blocked import DOMAIN, plain_filters
from strop.formats.onnx.read.operators.fused import fused_conv
from strop.formats.onnx.read.operators.resize import resize
from strop.formats.onnx.read.registry import OPERATORS, Node, operator
from strop.ir.graph import Value
from strop.ir.types import F32


@operator(f"{DOMAIN}.ReorderInput", ranks="4")
def reorder_input(b: GraphBuilder, node: Node, x: Value) -> Value:
    """Zeros fill the last block of channels."""
    image = x if node.get("channels_last") else channels_last(b, x)
    return channels_first(b, b.pad(image, [0] * 4, [0, 0, 0, -image.shape[3] % node["block_size"]]))


@operator(f"{DOMAIN}.ReorderOutput", ranks="4")
def reorder_output(b: GraphBuilder, node: Node, x: Value) -> Value:
    image = b.narrow(channels_last(b, x), 3, 0, node["channels"])
    return image if node.get("channels_last") else channels_first(b, image)


@operator(f"{DOMAIN}.Conv", ranks="4 4 1 4")
def conv(
    b: GraphBuilder, node: Node, x: Value, weights: Value, bias: Value | None = None, residual: Value | None = None
) -> Value:
    stored = b.array(weights, "the filters")
    b.afford(stored.nbytes, "the filters")
    return fused_conv(b, node, x, b.constant(plain_filters(stored, node["block_size"])), bias, residual)


@operator(*(f"{DOMAIN}.{name}Pool" for name in ("Average", "Max", "GlobalAverage", "GlobalMax")), ranks="4")
def pool(b: GraphBuilder, node: Node, x: Value) -> Value:
    result: Value = OPERATORS[node.op].apply(b, node, [x])[0]
    return result


@operator(f"{DOMAIN}.Upsample", ranks="4")
def upsample(b: GraphBuilder, node: Node, x: Value) -> Value:
    attributes = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor", **node.attributes}
    return resize(b, replace(node, version=13, attributes=attributes), x, None, b.constant(node["scales"], F32))
