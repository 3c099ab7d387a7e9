"""Resize and Upsample."""

from strop.builder import GraphBuilder, resizing
from strop.builder.movement import distinct_axes
from strop.builder.resizing import Change, Method
from strop.errors import ModelError
from strop.formats.onnx.read.registry import Node, operator, required
from strop.ir import dims
from strop.ir.graph import Value
from strop.ir.types import F32, F64, I64
from strop.ops.indexing import Combine

_CROP = "tf_crop_and_resize"
_MODES = {"nearest": "nearest", "linear": "linear", "bilinear": "linear", "cubic": "cubic"}
_POLICIES: dict[str, Combine | None] = {"stretch": None, "not_larger": "min", "not_smaller": "max"}


def _method(node: Node) -> Method:
    mode = node.choice("mode", "nearest", _MODES)
    if node.version < 11:
        return Method(mode, "asymmetric", "simple")
    return Method(
        mode,
        node.keyword("coordinate_transformation_mode", *resizing.COORDINATES, _CROP),
        node.keyword("nearest_mode", "round_prefer_floor", "round_prefer_ceil", "floor", "ceil"),
        antialias=bool(node.get("antialias")),
        exclude_outside=bool(node.get("exclude_outside")),
        cubic=node.get("cubic_coeff_a", -0.75),
    )


def _by_sizes(b: GraphBuilder, node: Node, x: Value, axes: list[int], sizes: Value) -> list[Change]:
    if (policy := node.choice("keep_aspect_ratio_policy", "stretch", _POLICIES)) is None:
        return resizing.by_sizes(x, axes, b.dims(sizes, low=0))
    lengths = b.tensor([x.shape[axis] for axis in axes], F64)
    scale = b.reduce(policy, b.cast(sizes, F64) / lengths)
    kept = b.dims(b.cast(lengths * scale + 0.5, I64), low=0)
    return [Change(axis, size, scale, b.tensor(1, F64)) for axis, size in zip(axes, kept, strict=True)]


@operator("Resize")
@operator("Upsample", most_inputs=2)
def resize(
    b: GraphBuilder,
    node: Node,
    x: Value,
    roi: Value | None = None,
    scales: Value | None = None,
    sizes: Value | None = None,
) -> Value:
    axes, how = distinct_axes(node.get("axes", range(x.rank)), x.rank), _method(node)
    if node.version < 11:  # the scales were the second input, and before that attributes
        scales = roi or b.constant(node.get("scales") or [1, 1, node["height_scale"], node["width_scale"]], F32)
    if sizes and sizes.size != 0:
        changes = _by_sizes(b, node, x, axes, sizes)
    elif scales and scales.size != 0:
        changes = resizing.by_scales(b, x, axes, scales)
    else:
        raise ModelError("it has neither scales nor sizes")
    if how.transform == _CROP:
        return _cropped(b, x, how, changes, required(roi, 1), node.get("extrapolation_value", 0.0))
    return resizing.resized(b, x, changes, how)


def _cropped(b: GraphBuilder, x: Value, how: Method, changes: list[Change], roi: Value, fill: float) -> Value:
    roi = b.reshape(roi, [2 * len(changes)])
    y, outside = resizing.for_blending(b, x, how), b.tensor(False)
    for i, c in enumerate(changes):
        start, end, last = b.cast(roi[i], F64), b.cast(roi[len(changes) + i], F64), x.shape[c.axis] - 1
        share = b.where(b.tensor(c.size) > 1, b.iota(c.size, F64) / dims.maximum(c.size - 1, 1), 0.5)
        places = (share * (end - start) + start) * last
        outside |= b.along((places < 0) | (places > last), c.axis, x.rank)
        y = resizing.interpolated(b, y, how, c, places)
    return resizing.rounded_like(b, b.where(outside, b.cast(fill, y.dtype), y), x)
