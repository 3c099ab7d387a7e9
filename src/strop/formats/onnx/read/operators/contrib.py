"""Operators that exporters took from ONNX Runtime before ONNX had its own, and ONNX's withdrawn experiments."""

from dataclasses import replace

from strop.builder import GraphBuilder
from strop.builder.control import Step
from strop.builder.images import channels_first, channels_last
from strop.builder.movement import axis_of
from strop.formats.onnx.read.operators.convolution import conv_transpose
from strop.formats.onnx.read.registry import OPERATORS, Node, counted, operator, required
from strop.ir.dims import Dim, maximum
from strop.ir.graph import Value
from strop.ir.types import F64, I64


@operator("MemcpyFromHost", "MemcpyToHost")
def copy(b: GraphBuilder, node: Node, x: Value) -> Value:
    return x


@operator("Scale")
def scale(b: GraphBuilder, node: Node, x: Value) -> Value:
    return x * float(node.get("scale", 1.0))


@operator("Crop", ranks="4")
def crop(b: GraphBuilder, node: Node, x: Value) -> Value:
    left, top, right, bottom = counted(node["border"], 4, "borders")
    size = node.get("scale") or [x.shape[2] - top - bottom, x.shape[3] - left - right]
    height, width = counted(size, 2, "sizes")
    return b.narrow(b.narrow(x, 2, top, height), 3, left, width)


@operator("com.microsoft.ExpandDims", ranks="* one")
def expand_dims(b: GraphBuilder, node: Node, x: Value, axis: Value) -> Value:
    return b.unsqueeze(x, node.integers(axis, "the axis"))


@operator("com.microsoft.Range")
def arange(b: GraphBuilder, node: Node, start: Value, limit: Value, delta: Value | None = None) -> Value:
    result: Value = OPERATORS["Range"].apply(b, node, [start, limit, delta or b.tensor(1, start.dtype)])[0]
    return result


@operator("com.microsoft.Pad", ranks="* 1|2 one")
def pad(b: GraphBuilder, node: Node, x: Value, pads: Value, fill: Value | None = None) -> Value:
    result: Value = OPERATORS["Pad"].apply(b, replace(node, version=11), [x, b.reshape(pads, [pads.size]), fill])[0]
    return result


@operator("com.microsoft.Unique", ranks="1")
def unique(b: GraphBuilder, node: Node, x: Value) -> tuple[Value, Value, Value]:
    first, inverse, counts = b.unique(x, ordered=False)
    return b.gather(x, first), inverse, counts


@operator("com.microsoft.UnfoldTensor", ranks="1+")
def unfold(b: GraphBuilder, node: Node, x: Value) -> Value:
    """As `torch.Tensor.unfold`."""
    axis, size, step = axis_of(node.get("dim", -1), x.rank), node["size"], node.get("step", 1)
    with b.rules() as rules:
        rules.at_least(x.shape[axis], size, "the length of the axis")
    places = b.iota((x.shape[axis] - size) // step + 1)[:, None] * step + b.iota(size)
    return b.move_axis(b.gather(x, places, axis), axis + 1, -1)


@operator("com.microsoft.ConvTransposeWithDynamicPads", ranks="3+ 3+ 1 1")
def conv_transpose_with_pads(
    b: GraphBuilder, node: Node, x: Value, weights: Value, pads: Value | None = None, bias: Value | None = None
) -> Value:
    attributes = {**node.attributes, "pads": node.integers(required(pads, 2), "the pads")}
    return conv_transpose(b, replace(node, attributes=attributes), x, weights, bias)


@operator("com.microsoft.CropAndResize", ranks="4 2 1 1")
def crop_and_resize(b: GraphBuilder, node: Node, x: Value, boxes: Value, owners: Value, size: Value) -> Value:
    """As TensorFlow's, but on channels-first images. A box is (top, left, bottom, right), as shares of the image."""
    image, blends = channels_last(b, x), node.keyword("mode", "bilinear", "nearest") == "bilinear"
    taps, inside = [], b.tensor(True)
    for axis, count in enumerate(counted(b.dims(size, low=1), 2, "sizes of a crop")):
        start, end, last = boxes[:, axis, None], boxes[:, axis + 2, None], x.shape[2 + axis] - 1
        steps = start * last + b.iota(count, x.dtype) * ((end - start) * last / maximum(count - 1, 1))
        place = b.unsqueeze(b.where(b.tensor(count) > 1, steps, (start + end) * 0.5 * last), 2 - axis)
        inside &= (place >= 0) & (place <= last)
        place = b.where(place >= 0, b.clip(place, high=last), 0)
        low = b.map("floor", place if blends else place + 0.5)
        taps.append([(low, 1 - (place - low)), (b.map("ceil", place), place - low)] if blends else [(low, 1)])
    pixels = b.reshape(image, [x.shape[0] * x.shape[2] * x.shape[3], x.shape[1]])
    first_rows = b.along(b.cast(owners, I64), 0, 3) * x.shape[2]
    terms = [
        b.gather(pixels, (first_rows + b.cast(row, I64)) * x.shape[3] + b.cast(column, I64))
        * (b.tensor(down * across, x.dtype)[..., None])
        for row, down in taps[0]
        for column, across in taps[1]
    ]
    return channels_first(b, b.where(inside[..., None], b.add_n(terms), node.get("extrapolation_value", 0.0)))


@operator("com.microsoft.Inverse", ranks="2+")
def inverse(b: GraphBuilder, node: Node, x: Value) -> Value:
    """Gauss-Jordan elimination in place. Rows stay where they are, and `turns` says when each was the pivot."""
    size = x.shape[-2]
    with b.rules() as rules:
        rules.equal(size, x.shape[-1], "the sides of a matrix")
    places = b.iota(size)

    def eliminate(k: Dim, matrix: Value, turns: Value) -> Step:
        """Column k is not needed afterwards, so it takes the identity's column for the pivot."""
        column = b.narrow(matrix, -1, k, 1)
        pivot = b.arg_reduce("max", b.where(turns < k, -1, abs(column)), -2, keep=True)
        is_pivot, is_column = b.map("equal", places[:, None], pivot), b.map("equal", places, k)
        top = b.where(is_column, 1, b.gather_elements(matrix, b.expand(pivot, [*x.shape[:-2], 1, size]), -2))
        top /= b.gather_elements(column, pivot, -2)
        return Step([b.where(is_pivot, top, b.where(is_column, 0, matrix) - column * top), b.where(is_pivot, k, turns)])

    matrix, turns = b.loop(eliminate, [b.cast(x, F64), b.full([*x.shape[:-1], 1], size)], limit=size)
    matrix = b.gather_elements(matrix, b.expand(b.top_k(turns, size, -2, largest=False)[1], x.shape), -2)
    return b.cast(b.gather_elements(matrix, b.expand(b.move_axis(turns, -1, -2), x.shape), -1), x.dtype)
