"""Operators that read an image at fractional places which data decides."""

from strop.builder import GraphBuilder, sampling
from strop.builder.images import filter_size
from strop.errors import ModelError
from strop.formats.common.registry import check_rank
from strop.formats.onnx.read.operators.convolution import stated_windows
from strop.formats.onnx.read.registry import Node, counted, operator
from strop.ir import dims
from strop.ir.dims import product
from strop.ir.graph import Value

_TAPS = {"nearest": 1, "linear": 2, "bilinear": 2, "cubic": 4, "bicubic": 4}
_POOLINGS: dict[str, sampling.Pooling] = {"avg": "mean", "max": "largest term"}


@operator("GridSample", "com.microsoft.GridSample", ranks="3+")
def grid_sample(b: GraphBuilder, node: Node, x: Value, grid: Value) -> Value:
    taps, padding = node.choice("mode", "linear", _TAPS), node.keyword("padding_mode", "zeros", "border", "reflection")
    return sampling.grid_sampled(b, x, grid, taps, padding, aligned=bool(node.get("align_corners")))


@operator("AffineGrid", ranks="3 1")
def affine_grid(b: GraphBuilder, node: Node, theta: Value, size: Value) -> Value:
    space, wide = b.dims(size, low=0)[2:], b.widened(theta)
    if len(space) not in (2, 3):
        raise ModelError(f"the size must have 4 or 5 numbers, got {size.type}")
    columns = []
    for axis, length in reversed(list(enumerate(space))):
        doubled = b.cast(b.positions(space, axis) * 2, wide.dtype)
        aligned = doubled / dims.maximum(length - 1, 1) if node.get("align_corners") else (doubled + 1) / length
        columns.append(b.expand(aligned - 1, space))
    points = b.reshape(b.stack([*columns, b.full(space, 1, wide.dtype)], -1), [product(space), len(space) + 1])
    return b.cast(b.reshape(points @ b.move_axis(wide, 1, 2), [theta.shape[0], *space, len(space)]), theta.dtype)


@operator("DeformConv", ranks="3+ 3+ 3+ 1")
def deform_conv(
    b: GraphBuilder,
    node: Node,
    x: Value,
    weights: Value,
    offsets: Value,
    bias: Value | None = None,
    mask: Value | None = None,
) -> Value:
    windows, groups = stated_windows(node, filter_size(b, weights)), (node.get("group", 1), node.get("offset_group", 1))
    check_rank(x, str(weights.rank), "the input")
    check_rank(offsets, str(weights.rank), "the offsets")
    y = sampling.deformed_convolution(b, x, weights, offsets, mask, windows, groups)
    return y + b.along(bias, 1, y.rank) if bias else y


@operator("RoiAlign", ranks="4 2 1")
def roi_align(b: GraphBuilder, node: Node, x: Value, regions: Value, image_indices: Value) -> Value:
    default = "half_pixel" if node.version >= 16 else "output_half_pixel"
    shift = node.choice("coordinate_transformation_mode", default, {"half_pixel": 0.5, "output_half_pixel": 0.0})
    corners = b.widened(regions) * node.get("spatial_scale", 1.0) - shift
    cells, samples = (node.get("output_height", 1), node.get("output_width", 1)), node.get("sampling_ratio", 0)
    pooling = node.choice("mode", "avg", _POOLINGS)
    return sampling.regions_aligned(b, x, corners, image_indices, cells, samples, pooling, thin=bool(shift))


@operator("MaxRoiPool", ranks="4 2")
def max_roi_pool(b: GraphBuilder, node: Node, x: Value, regions: Value) -> Value:
    return sampling.regions_pooled(
        b, x, regions, counted(node["pooled_shape"], 2, "pooled sizes"), node.get("spatial_scale", 1.0)
    )
