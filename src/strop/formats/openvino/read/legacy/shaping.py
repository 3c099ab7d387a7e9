"""Legacy layers that move, resize and decode."""

from strop.builder import GraphBuilder, resizing
from strop.builder.movement import axis_of
from strop.builder.resizing import Method
from strop.errors import ModelError, UnsupportedError
from strop.formats.openvino.read.model import Port
from strop.formats.openvino.read.registry import Node, also_legacy, legacy_layer
from strop.ir.dims import Shape
from strop.ir.graph import Value
from strop.ir.types import I32, I64
from strop.ops.base import replaced

_UNCHANGED = (
    *("Concat", "Squeeze", "Unsqueeze", "ShuffleChannels", "DepthToSpace", "SpaceToDepth", "ReverseSequence"),
    *(
        "Broadcast",
        "Range",
        "DetectionOutput",
        "RegionYolo",
        "ReorgYolo",
        "ROIPooling",
        "CTCGreedyDecoder",
        "GatherTree",
    ),
)
also_legacy(*_UNCHANGED, "Proposal", "PSROIPooling")


def _declared(port: Port, x: Value) -> tuple[int, ...]:
    """The shape of a port that must have the rank of x."""
    if len(port.shape) != x.rank:
        raise ModelError(f"the shape {list(port.shape)} of port {port.id} does not suit {x.type}")
    return port.shape


@legacy_layer("Permute")
def permute(b: GraphBuilder, n: Node, x: Value) -> Value:
    order = n.integers("order")
    return b.transpose(x, order + [axis for axis in range(x.rank) if axis not in order])


@legacy_layer("Reshape", "Flatten")
def reshape(b: GraphBuilder, n: Node, x: Value, shape: Value | None = None) -> Value:
    """`dim` replaces `num_axes` axes from `axis`, as in Caffe. Without it, the declared shape is the target."""
    if shape:
        return n.recast("Reshape", 1, {"special_zero": 1}).lower(x, b.cast(shape, I64))
    if n.type == "Flatten" and n.has("axis"):
        return b.flatten(x, n.integer("axis"), n.integer("end_axis", -1))
    if not n.has("dim"):
        return b.reshape_as_saved(x, n.layer.outputs[0].shape, n.layer.name)
    start, count = axis_of(n.integer("axis", 0), x.rank + 1), n.integer("num_axes", -1, least=-1)
    sizes = [size or x.shape[axis_of(axis, x.rank)] for axis, size in enumerate(n.integers("dim"), start)]
    if len(sizes) != len(n.layer.outputs[0].shape):  # converters mostly write all the sizes, and leave `axis` as it was
        sizes = [*x.shape[:start], *sizes, *(x.shape[start + count :] if count >= 0 else ())]
    return b.reshape_as_saved(x, sizes, n.layer.name)


@legacy_layer("Split", "Slice")
def split(b: GraphBuilder, n: Node, x: Value) -> list[Value]:
    axis = axis_of(n.integer("axis", 1), x.rank)
    return b.split(x, [_declared(port, x)[axis] for port in n.layer.outputs], axis)


@legacy_layer("Crop")
def crop(b: GraphBuilder, n: Node, x: Value, like: Value | None = None) -> Value:
    """The sizes come from a second input, from `dim`, or from what is cut off both ends."""
    axes = [axis_of(axis, x.rank) for axis in n.integers("axis")]
    starts = n.integers("crop_begin", n.integers("offset"), count=len(axes))
    if like and like.rank != x.rank:
        raise ModelError(f"{x.type} cannot be cropped to {like.type}")
    for i, (axis, start) in enumerate(zip(axes, starts, strict=True)):
        if like:
            size = like.shape[axis]
        elif n.has("crop_end"):
            size = x.shape[axis] - start - n.integers("crop_end", count=len(axes))[i]
        else:
            size = n.integers("dim", count=len(axes))[i] if n.has("dim") else _declared(n.layer.outputs[0], x)[axis]
        x = b.narrow(x, axis, start, size)
    return x


@legacy_layer("StridedSlice")
def strided_slice(b: GraphBuilder, n: Node, x: Value, begin: Value, end: Value, strides: Value | None = None) -> Value:
    """Here a 1 in the mask of the beginnings or the ends means that the number counts."""
    masks = {name: [1 - bit for bit in n.integers(name)] for name in ("begin_mask", "end_mask")}
    return n.recast("StridedSlice", 1, masks).lower(x, begin, end, *([strides] if strides else []))


@legacy_layer("Tile")
def tile(b: GraphBuilder, n: Node, x: Value) -> Value:
    return b.tile(x, replaced((1,) * x.rank, axis_of(n.integer("axis"), x.rank), n.positive("tiles")))


@legacy_layer("Pad")
def pad(b: GraphBuilder, n: Node, x: Value) -> Value:
    margins = (b.constant(n.integers(name), I64) for name in ("pads_begin", "pads_end"))
    return n.recast("Pad").lower(x, *margins, b.constant(n.real("pad_value", 0.0)))


@legacy_layer("Gather")
def gather(b: GraphBuilder, n: Node, x: Value, indices: Value) -> Value:
    return n.recast("Gather").lower(x, b.cast(indices, I64), b.constant(n.integer("axis", 0)))


@legacy_layer("Shape")
def shape_of(b: GraphBuilder, n: Node, x: Value) -> Value:
    return b.tensor(x.shape, I32)


@legacy_layer("Fill")
def fill(b: GraphBuilder, n: Node, shape: Value, x: Value) -> Value:
    return b.expand(b.reshape(x, ()), n.sizes(shape, low=0))


@legacy_layer("OneHot")
def one_hot(b: GraphBuilder, n: Node, indices: Value) -> Value:
    on, off = b.constant(n.real("on_value", 1.0)), b.constant(n.real("off_value", 0.0))
    return n.recast("OneHot").lower(indices, b.constant(n.integer("depth")), on, off)


def _new_sizes(n: Node, x: Value) -> Shape:
    """Converters spell the factor in many ways, but the declared shapes always show it."""
    before, after = (_declared(ports[0], x)[2:] for ports in (n.layer.inputs, n.layer.outputs))
    if min(*before, *after) < 1:
        raise ModelError(f"it cannot resize {list(before)} to {list(after)}")
    sides = zip(x.shape[2:], before, after, strict=True)
    return tuple(new if n.integer("height", 0) else size * new // old for size, old, new in sides)


@legacy_layer("Resample", ranks="3+")
def resample(b: GraphBuilder, n: Node, x: Value, _: Value | None = None) -> Value:
    mode, smooth = n.keyword("type", "nearest", "linear"), n.flag("antialias")
    how = Method(mode, "half_pixel", "round_prefer_ceil", antialias=smooth, exclude_outside=smooth)
    return resizing.resized(b, x, resizing.by_sizes(x, range(2, x.rank), _new_sizes(n, x)), how)


@legacy_layer("Interp", ranks="3+")
def interpolate(b: GraphBuilder, n: Node, x: Value, _: Value | None = None) -> Value:
    if n.integer("pad_beg", 0) or n.integer("pad_end", 0):
        raise UnsupportedError("it cannot have padding")
    how = Method("linear", "align_corners" if n.flag("align_corners", True) else "asymmetric")
    return resizing.resized(b, x, resizing.by_sizes(x, range(2, x.rank), _new_sizes(n, x)), how)


@legacy_layer("PriorBox", "PriorBoxClustered", ranks="4 4")
def prior_box(b: GraphBuilder, n: Node, features: Value, image: Value) -> Value:
    stated = [n.integer(f"img_{side}", 0) or n.integer("img_size", 0) for side in "hw"]
    pixels = [size or own for size, own in zip(stated, image.shape[2:], strict=True)]
    return n.recast(n.type).lower(b.tensor(features.shape[2:]), b.tensor(pixels))[None]
