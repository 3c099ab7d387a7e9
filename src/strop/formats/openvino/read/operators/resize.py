"""Interpolate, and operators that read an image at places which data decides."""

from strop.builder import GraphBuilder, resizing, sampling
from strop.builder.movement import distinct_axes
from strop.builder.resizing import Method
from strop.errors import ModelError
from strop.formats.openvino.read.registry import Node, operator
from strop.ir.graph import Value

_MODES = {
    **{"nearest": "nearest", "linear": "linear", "linear_onnx": "linear", "cubic": "cubic"},
    **{"bilinear_pillow": "linear", "bicubic_pillow": "cubic"},
}
_SLACK = 1e-6  # OpenVINO adds it to a scale, since files hold only six digits of one
_TRANSFORMS = ("half_pixel", "pytorch_half_pixel", "asymmetric", "tf_half_pixel_for_nn", "align_corners")


def _method(n: Node) -> Method:
    spelled = n.keyword("mode", *_MODES)
    mode, cubic = _MODES[spelled], n.real("cube_coeff", -0.75)
    if n.opset < 4:
        return Method(mode, "align_corners" if n.flag("align_corners", True) else "asymmetric", "simple")
    if spelled.endswith("pillow"):
        return Method(mode, "half_pixel", antialias=True, exclude_outside=True, cubic=cubic)
    transform, antialias = n.keyword("coordinate_transformation_mode", *_TRANSFORMS), n.flag("antialias")
    rounding = n.keyword("nearest_mode", "round_prefer_floor", "round_prefer_ceil", "floor", "ceil", "simple")
    smooth = antialias and spelled == "linear"
    return Method(mode, transform, rounding, antialias=smooth, exclude_outside=smooth, cubic=cubic)


@operator("Interpolate")
def interpolate(
    b: GraphBuilder, n: Node, x: Value, target: Value, third: Value | None = None, fourth: Value | None = None
) -> Value:
    """Opsets 4 to 10 take both sizes and scales before the axes; later ones take only the one that counts."""
    scales, axes = (third, fourth) if 4 <= n.opset < 11 else (target, third)
    chosen = distinct_axes(n.axes(axes) if axes else n.integers("axes", range(x.rank)), x.rank)
    before, after = ((n.integers(name) + [0] * x.rank)[: x.rank] for name in ("pads_begin", "pads_end"))
    x = b.pad(x, before, after)
    if n.keyword("shape_calculation_mode", "sizes", "scales") == "sizes":
        changes = resizing.by_sizes(x, chosen, n.sizes(target, low=0, count=len(chosen)))
    elif scales is None:
        raise ModelError("it has no scales")
    else:
        changes = resizing.by_scales(b, x, chosen, n.expect(scales, [len(chosen)], "the scales"), slack=_SLACK)
        if n.text("mode").endswith("pillow"):
            changes = resizing.by_sizes(x, chosen, [change.size for change in changes])
    return resizing.resized(b, x, changes, _method(n))


@operator("GridSample", ranks="4 4")
def grid_sample(b: GraphBuilder, n: Node, x: Value, grid: Value) -> Value:
    n.expect(grid, [x.shape[0], *grid.shape[1:3], 2], "the grid")
    taps = n.choice("mode", {"nearest": 1, "bilinear": 2, "bicubic": 4}, "bilinear")
    padding = n.keyword("padding_mode", "zeros", "border", "reflection")
    return sampling.grid_sampled(b, x, grid, taps, padding, aligned=n.flag("align_corners"))


@operator("ROIAlign", ranks="4 2 1")
def roi_align(b: GraphBuilder, n: Node, x: Value, regions: Value, which: Value) -> Value:
    n.expect(regions, [which.size, 4], "the regions")
    aligned = n.keyword("aligned_mode", "asymmetric", "half_pixel_for_nn", "half_pixel")
    inside, outside = {"asymmetric": (0, 0), "half_pixel_for_nn": (0, 0.5), "half_pixel": (0.5, 0.5)}[aligned]
    corners = (regions + inside) * n.real("spatial_scale") - outside
    cells, averaging = (n.positive("pooled_h"), n.positive("pooled_w")), n.keyword("mode", "avg", "max") == "avg"
    pooling: sampling.Pooling = "mean" if averaging else "largest sample"
    samples = n.integer("sampling_ratio", least=0)
    y = sampling.regions_aligned(b, x, corners, which, cells, samples, pooling, thin=bool(outside))
    return y if averaging else b.relu(y)  # OpenVINO's maximum starts from zero
