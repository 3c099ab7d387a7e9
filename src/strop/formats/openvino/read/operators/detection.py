"""The heads of SSD and YOLO, and non-maximum suppression."""

from collections.abc import Sequence
from typing import Literal

from strop.builder import GraphBuilder, detection
from strop.builder.detection import Detector, Prior
from strop.errors import ModelError, UnsupportedError
from strop.formats.openvino.read.registry import Node, operator
from strop.ir import dims
from strop.ir.dims import Dim
from strop.ir.graph import Value
from strop.ir.types import F32, I64

_CODINGS: dict[str, Literal["corner", "center_size", "corner_size"]] = {
    "corner": "corner",
    "center_size": "center_size",
    "corner_size": "corner_size",
}


def _dense_priors(n: Node, ratios: Sequence[float]) -> list[Prior]:
    """FaceBoxes spreads density × density copies of each fixed size over its own square."""
    sizes, ratios = n.measures("fixed_size"), n.measures("fixed_ratio", [1, *ratios])
    densities = n.integers("density", count=len(sizes), least=1)
    detection.check_prior_count(sum(density**2 for density in densities) * len(ratios))
    priors = []
    for size, density in zip(sizes, densities, strict=True):
        shift = int(size / density)
        moves = [shift * (i + 0.5) - int(size) // 2 for i in range(density)]
        for box in detection.stretched(size, ratios):
            priors += [Prior(box.width, box.height, right, down, clip=True) for down in moves for right in moves]
    return priors


@operator("PriorBox")
def prior_box(b: GraphBuilder, n: Node, grid: Value, image: Value) -> Value:
    cells, pixels, step = n.sizes(grid, low=1, count=2), n.sizes(image, low=1, count=2), n.real("step", 0.0)
    ratios = detection.aspect_ratios(n.measures("aspect_ratio"), flip=n.flag("flip"))
    sizes, priors = n.measures("min_size"), _dense_priors(n, ratios)
    if n.flag("scale_all_sizes", True):
        max_last = not n.flag("min_max_aspect_ratios_order", True)
        priors += detection.ssd_priors(sizes, n.measures("max_size"), ratios, max_last=max_last)
    elif sizes:  # MXNet's sizes and step are fractions of the height, and only the first size has other ratios
        height, rows = n.axes(image, "the image's size")[0], n.axes(grid, "the grid's size")[0]
        sizes, step = [size * height for size in sizes], height / rows if step == -1 else step * height
        priors += [Prior(size, size) for size in sizes] + detection.stretched(sizes[0], ratios)
    steps = [n.real(f"step_{side}", 0.0) or step for side in "hw"]
    offset, variances = n.real("offset", 0.0) if any(steps) else 0.5, n.reals("variance")
    return detection.prior_boxes(
        b, priors, cells, pixels, steps=steps, offset=offset, variances=variances, clip=n.flag("clip")
    )


@operator("PriorBoxClustered")
def clustered_prior_box(b: GraphBuilder, n: Node, grid: Value, image: Value) -> Value:
    widths = n.measures("width")
    return detection.prior_boxes(
        b,
        list(map(Prior, widths, n.measures("height", count=len(widths)))),
        n.sizes(grid, low=1, count=2),
        n.sizes(image, low=1, count=2),
        steps=[n.real(f"step_{side}", 0.0) or n.real("step", 0.0) for side in "hw"],
        offset=n.real("offset", 0.0),
        variances=n.reals("variance"),
        clip=n.flag("clip", True),
    )


def _as_fractions(b: GraphBuilder, n: Node, priors: Value) -> Value:
    """Priors in pixels have an image's index before each box, though not before its variances."""
    batch, rows, count = *priors.shape[:2], priors.shape[2] // 5
    sides = [n.real("input_width", 1.0), n.real("input_height", 1.0)] * 2
    boxes = b.reshape(b.reshape(priors[:, :1], [batch, 1, count, 5])[..., 1:] / sides, [batch, 1, 4 * count])
    return b.concat([boxes, b.narrow(b.narrow(priors, 1, 1, rows - 1), 2, 0, 4 * count)], 1)


def _class_count(b: GraphBuilder, n: Node, scores: Value, priors: Dim) -> int:
    count = n.integer("num_classes", 0) or dims.product(scores.shape[1:]) // (priors or 1)
    return b.assume(count, "the number of classes")


@operator("DetectionOutput", ranks="1+ 1+ 3+")
def detection_output(
    b: GraphBuilder,
    n: Node,
    offsets: Value,
    scores: Value,
    priors: Value,
    first_scores: Value | None = None,
    first_offsets: Value | None = None,
) -> Value:
    if first_scores and not first_offsets:
        raise ModelError("it cannot take 4 inputs")
    priors = priors if n.flag("normalized", not n.layer.opset) else _as_fractions(b, n, priors)
    detector = Detector(
        classes=_class_count(b, n, scores, count := priors.shape[2] // 4),
        confidence=n.real("confidence_threshold", 0.0),
        overlap=n.real("nms_threshold"),
        candidates=n.integer("top_k", -1),
        keep=n.integers("keep_top_k", [-1])[0],
        background=n.integer("background_label_id", 0),
        coding=n.choice("code_type", _CODINGS, "corner"),
        shared_boxes=n.flag("share_location", True),
        use_variances=not n.flag("variance_encoded_in_target"),
        clip_before=n.flag("clip_before_nms") or n.flag("clip"),
        clip_after=n.flag("clip_after_nms"),
        best_class_only=n.flag("decrease_label_id"),
        objectness=n.real("objectness_score", 0.0),
    )
    first_stage = (first_scores, first_offsets) if first_scores and first_offsets else None
    each = detector.keep if detector.keep > 0 else max(detector.candidates, 0) * detector.classes
    rows = offsets.shape[0] * (each or count * detector.classes)
    found = detection.padded_rows(b, *detection.detect(b, detector, offsets, scores, priors, first_stage), rows)
    return b.reshape(found, [1, 1, rows, 7])


@operator("NonMaxSuppression", ranks="3 3")
def non_max_suppression(
    b: GraphBuilder,
    n: Node,
    boxes: Value,
    scores: Value,
    limit: Value | None = None,
    overlap: Value | None = None,
    least_score: Value | None = None,
    sigma: Value | None = None,
) -> list[Value]:
    """Every revision gives only the rows that it found, as in today's OpenVINO."""
    if sigma and b.array(b.cast(~b.map("equal", sigma, 0), I64), "the sigma of soft suppression").any():
        raise UnsupportedError("soft suppression is not supported")
    centred, floor = n.keyword("box_encoding", "corner", "center") == "center", least_score or b.constant(0.0)
    just_below = b.cast(overlap or 0.0, F32) * (1 - 2.0**-24)  # an overlap that equals the threshold suppresses too
    rows = detection.selected_boxes(b, boxes, scores, limit or 0, just_below, floor, centred=centred)
    found = b.gather_nd(scores, rows)
    if n.flag("sort_result_descending", True):
        found, order = b.top_k(found, found.size)
        rows = b.gather(rows, order)
    dtype = n.element_type("output_type", "i64")
    return [b.cast(rows, dtype), b.concat([b.cast(rows[:, :2], F32), found[:, None]], 1), b.tensor([found.size], dtype)]


@operator("RegionYolo", ranks="2+")
def region_yolo(b: GraphBuilder, n: Node, x: Value) -> Value:
    """Each anchor has channels for its coordinates, its objectness and the classes."""
    coordinates, classes, soft = n.integer("coords", least=2), n.integer("classes", least=0), n.flag("do_softmax", True)
    anchors = n.positive("num") if soft else len(n.integers("mask"))
    grouped = b.reshape(x, [x.shape[0], anchors, coordinates + 1 + classes, *x.shape[2:]])
    centre, size, objectness, scores = b.split(grouped, [2, coordinates - 2, 1, classes], 2)
    parts = [b.sigmoid(centre), size, b.sigmoid(objectness), b.softmax(scores, 2) if soft else b.sigmoid(scores)]
    y = b.reshape(b.concat(parts, 2), x.shape)
    return b.flatten(y, n.integer("axis", 1), n.integer("end_axis", -1)) if soft else y


@operator("ReorgYolo", ranks="4")
def reorg_yolo(b: GraphBuilder, n: Node, x: Value) -> Value:
    """Darknet's order, which reads the input as if it were `stride` times as high and as wide."""
    (batch, channels, height, width), stride = x.shape, max(strides := n.integers("stride", least=1), default=0)
    if len(set(strides)) != 1:
        raise ModelError(f"it needs one stride, got {strides}")
    blocks = b.reshape(x, [batch, channels // stride**2, height, stride, width, stride])
    shape = [batch, channels * stride**2, height // stride, width // stride]
    return b.reshape(b.transpose(blocks, [0, 3, 5, 1, 2, 4]), shape)
