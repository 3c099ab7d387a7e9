"""Operators that move elements. Some keep ONNX's operands, though only their parameters count."""

from strop.builder import GraphBuilder
from strop.builder.movement import axis_of
from strop.builder.windows import whole
from strop.errors import ModelError, UnsupportedError
from strop.formats.common.caffe_layers import cropped, cut_at, shuffled_channels
from strop.formats.tengine.read.operators.layers import UNUSED_AXIS
from strop.formats.tengine.read.registry import Call, lowers
from strop.ir.dims import Dim, ceildiv
from strop.ir.graph import Value
from strop.ir.types import I64
from strop.ops.movement import PadMode

_COPY_ONE, _COPY_REST, _MERGE, _SPLIT = 0, -2, -3, -4  # in a target shape; all but the first are MXNet's
_PAD_MODES: dict[int, PadMode] = {0: "constant", 1: "edge", 2: "reflect"}
_CROPPED = {1: "channel top left", 2: "top left"}  # by Caffe's first axis


def _per_axis(fields: str) -> str:
    return " ".join(f"{field}{axis}" for axis in range(4) for field in fields.split())


def _used(n: Call) -> list[int]:
    return [item for item in n.each("a b c d") if item != UNUSED_AXIS]


@lowers("Concat", "axis")
def _concat(b: GraphBuilder, n: Call, first: Value, *others: Value) -> Value:
    return b.concat([first, *others], n["axis"])


@lowers("Flatten", "first last")
def _flatten(b: GraphBuilder, n: Call, x: Value) -> Value:
    return b.flatten(x, n["first"], min(n["last"], x.rank - 1))


@lowers("Reshape", "mxnet reverse shape:ints", "+ onnx", "a b c d count axis", most_inputs=2)
def _reshape(b: GraphBuilder, n: Call, x: Value, *leftovers: Value) -> Value:
    if n.get("reverse"):
        raise UnsupportedError("strop does not read a shape from its end")
    codes, old = iter(n["shape"] if "shape" in n.layout.fields else _used(n)), iter(x.shape)
    sizes: list[Dim] = []
    try:
        for code in codes:
            if code == _COPY_REST:
                sizes += old
            elif code == _MERGE:
                sizes.append(next(old) * next(old))
            elif code == _SPLIT:
                size, first, second = next(old), next(codes), next(codes)
                sizes += [size // second if first == -1 else first, size // first if second == -1 else second]
            elif code == _COPY_ONE:
                sizes.append(next(old))
            else:
                sizes.append(code)
                next(old, None)
    except (StopIteration, ZeroDivisionError):
        raise ModelError(f"its shape does not suit {x.type}") from None
    return b.reshape_as_saved(x, sizes, "shape")


@lowers("Permute", "flag a b c d")
def _permute(b: GraphBuilder, n: Call, x: Value) -> Value:
    return b.transpose(x, n.each("a b c d")[: x.rank])


@lowers("Transpose", "order:ints")
def _transpose(b: GraphBuilder, n: Call, x: Value) -> Value:
    return b.transpose(x, n["order"])


@lowers("SwapAxis", "a b")
def _swap_axis(b: GraphBuilder, n: Call, x: Value) -> Value:
    i, j = (axis_of(axis, x.rank) for axis in n.each("a b"))
    return b.transpose(x, [{i: j, j: i}.get(axis, axis) for axis in range(x.rank)])


@lowers(
    "Split", "", "axis parts caffe:bool onnx:bool sizes:ints", "axis parts squeeze caffe:bool sizes:ints", most_inputs=2
)
def _split(b: GraphBuilder, n: Call, x: Value, *leftovers: Value) -> list[Value]:
    """Caffe's copies. Where there is a flag for ONNX, only that makes the axis count."""
    if n.get("caffe", True):
        return [x] * n.outputs
    axis = n["axis"] if n.get("onnx", True) else 0
    parts = b.split(x, n["sizes"] or n.outputs, axis)
    return [b.squeeze(part, axis) for part in parts] if n.get("squeeze") else parts


@lowers(
    "Slice",
    "axis points:ints begins:ints sizes:ints caffe",
    "+ mxnet begin end",
    "axis points:ints begins:ints sizes:ints caffe mxnet onnx begin end",
    "+ step",
    most_inputs=5,
)
def _slice(b: GraphBuilder, n: Call, x: Value, *leftovers: Value) -> Value | list[Value]:
    """The flags after the first true one may be garbage."""
    if n["caffe"]:
        return cut_at(b, x, n["axis"], n["points"], n.outputs)
    if n.get("mxnet") or n.get("onnx"):
        return b.slice(x, n["axis"], n["begin"], n["end"] or None, 1 if n["mxnet"] else n.get("step") or 1)
    if not len(n["begins"]) == len(n["sizes"]) == x.rank:
        raise ModelError(f"begins {n['begins']} and sizes {n['sizes']} do not suit {x.type}")
    for axis, (begin, size) in enumerate(zip(n["begins"], n["sizes"], strict=True)):
        x = b.narrow(x, axis, begin, x.shape[axis] - begin if size == -1 else size)
    return x


@lowers("StridedSlice", _per_axis("begin end stride"), most_inputs=4)
def _strided_slice(b: GraphBuilder, n: Call, x: Value, *leftovers: Value) -> Value:
    """`end` is no index: its distance from `begin` is how much of the axis is left out."""
    for axis, length in enumerate(x.shape[:4]):
        begin, end, stride = n.each(f"begin{axis} end{axis} stride{axis}")
        x = b.narrow(x, axis, begin, ceildiv(length - abs(end - begin), whole(stride, "a stride", 1)), stride)
    return x


@lowers("ShuffleChannel", "group")
def _shuffle_channel(b: GraphBuilder, n: Call, x: Value) -> Value:
    return shuffled_channels(b, x, n["group"])


@lowers("Crop", "arguments channel top left height width centre:bool axis mxnet")
def _crop(b: GraphBuilder, n: Call, x: Value, like: Value | None = None) -> Value:
    if x.rank != 4:
        raise ModelError(f"its input must have four axes, got {x.type}")
    if n["mxnet"] and n["arguments"] == 1:
        size = n.each("height width")
        return cropped(b, x, [0, 0, *size], [(old - new) // 2 for old, new in zip(x.shape[2:], size, strict=True)])
    if like is None:
        raise ModelError("it needs two inputs")
    return cropped(b, x, like.shape, n.each("top left" if n["mxnet"] else n.choice("axis", _CROPPED)))


@lowers("Pad", _per_axis("before after") + " mode value:float", most_inputs=4)
def _pad(b: GraphBuilder, n: Call, x: Value, *leftovers: Value) -> Value:
    before, after = (n.each(_per_axis(side))[: x.rank] for side in ("before", "after"))
    return b.pad(b.dequantize(x), before, after, mode=n.choice("mode", _PAD_MODES), fill=n["value"])


@lowers("Squeeze", "a b c d", most_inputs=2)
def _squeeze(b: GraphBuilder, n: Call, x: Value, *leftovers: Value) -> Value:
    """Tengine takes the axes as NHWC's. Those of a file from another format fit only as they are."""
    axes = _used(n) or [axis for axis, size in enumerate(x.shape) if size == 1]
    moved = [(0, 2, 3, 1)[axis_of(axis, 4)] for axis in axes] if x.rank == 4 and _used(n) else axes
    return b.squeeze(x, moved if moved != axes and all(x.shape[axis] == 1 for axis in moved) else axes)


@lowers("Unsqueeze", "axes:ints", most_inputs=2)
def _unsqueeze(b: GraphBuilder, n: Call, x: Value, *leftovers: Value) -> Value:
    return b.unsqueeze(x, n["axes"])


@lowers("ExpandDims", "axis", most_inputs=2)
def _expand_dims(b: GraphBuilder, n: Call, x: Value, *leftovers: Value) -> Value:
    return b.unsqueeze(x, [n["axis"]])


@lowers("Gather", "axis count", "+ onnx:bool")
def _gather(b: GraphBuilder, n: Call, x: Value, indices: Value) -> Value:
    """There are no scalars, so ONNX's single index on axis 0 stands for one."""
    scalar = n.get("onnx") and n["axis"] == 0 and indices.size == 1 and x.rank > 1
    return b.gather(x, b.reshape(b.cast(indices, I64), () if scalar else [indices.size]), n["axis"])
