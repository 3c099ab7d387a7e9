"""Non-maximum suppression, and the decoding of SSD detectors."""

import math

from strop.builder import GraphBuilder
from strop.builder.control import Step
from strop.errors import ModelError
from strop.formats.tflite.read.registry import CUSTOM, Node, lowers
from strop.ir.dims import MAX_SIZE, Dim, maximum, minimum
from strop.ir.graph import Value
from strop.ir.types import F32, I32

_COUNTS = ("max_detections", "max_classes_per_detection", "num_classes", "detections_per_class")
_THRESHOLDS = ("nms_score_threshold", "nms_iou_threshold")
_SCALES = ("y_scale", "x_scale", "h_scale", "w_scale")


@lowers("NON_MAX_SUPPRESSION_V4", "NON_MAX_SUPPRESSION_V5")
def _non_max_suppression(b: GraphBuilder, n: Node) -> list[Value]:
    """Each round takes the best box, drops those that overlap it too much, and in V5 lowers the others' scores."""
    corners = b.transpose(b.pad(n.ranked(0, 2), [0, 0], [1, 0]), [1, 0])  # a spare box, so that there is always a best
    low, high = (b.map(extreme, corners[:2], corners[2:]) for extreme in ("min", "max"))
    areas = (high[0] - low[0]) * (high[1] - low[1])
    most_overlap, least_score = (b.reshape(n[i], ()) for i in (3, 4))
    sigma = b.reshape(n.optional(5) or b.constant(0.0), ())
    decay = b.where(sigma > 0, -0.5 / sigma, 0)

    def choose(_: Dim, scores: Value) -> Step:
        best = b.arg_reduce("max", scores, 0)
        score = b.gather(scores, best)
        start, end = b.map("max", low, b.gather(low, best[None], 1)), b.map("min", high, b.gather(high, best[None], 1))
        sides = b.relu(end - start)
        shared = sides[0] * sides[1]
        overlap = b.where(shared > 0, shared / (areas + b.gather(areas, best) - shared), 0)
        stays = (scores > least_score) & (overlap < most_overlap) & ~b.map("equal", b.iota(scores.size), best)
        return Step([b.where(stays, scores * b.map("exp", decay * overlap * overlap), -math.inf)], [best, score])

    scores = b.pad(n.ranked(1, 1), [0], [1], fill=-math.inf)
    _, indices, scores = b.loop(choose, [scores], limit=n.dims(2, 1)[0])
    chosen = scores > least_score
    indices, count = b.cast(b.where(chosen, indices, 0), I32), b.sum(b.cast(chosen, I32))
    return [indices, b.where(chosen, scores, 0), count] if n.operator.name.endswith("5") else [indices, count]


def _decoded(b: GraphBuilder, encodings: Value, anchors: Value, scales: list[float]) -> Value:
    """Corners, from offsets to the centres and logarithms of the sizes of anchors."""
    encodings = encodings[..., :4] / scales
    centres = encodings[..., :2] * anchors[:, 2:] + anchors[:, :2]
    halves = b.map("exp", encodings[..., 2:]) * 0.5 * anchors[:, 2:]
    return b.concat([centres - halves, centres + halves], -1)


def _best(b: GraphBuilder, boxes: Value, scores: Value, limits: tuple[float, float, int], count: int) -> list[Value]:
    """Suppresses within each group of scores [batch, groups, anchors], by limits on score, overlap and number.

    Gives the score, group and anchor of the best `count` that are left, with a score of −∞ past their end.
    """
    batch, groups, anchors = scores.shape
    scores, order = b.top_k(scores, anchors)
    in_order = b.gather_nd(boxes, order[..., None], batch_axes=1)
    kept = b.suppress(in_order, scores >= limits[0], limits[1], limits[2])
    left = b.reshape(b.where(kept, scores, -math.inf), [batch, groups * anchors])
    best, places = b.top_k(b.pad(left, [0, 0], [0, maximum(count - groups * anchors, 0)], fill=-math.inf), count)
    places = b.clip(places, high=groups * anchors - 1)
    return [best, places // anchors, b.gather_elements(b.reshape(order, left.shape), places, 1)]


@CUSTOM.register("TFLite_Detection_PostProcess")
def _detection_post_process(b: GraphBuilder, n: Node) -> list[Value]:
    """Boxes, classes, scores and their number. The fast kind suppresses once, by each anchor's best score."""
    options = {"detections_per_class": 100, "use_regular_nms": False, **n.attributes}
    if missing := [name for name in (*_COUNTS, *_THRESHOLDS, *_SCALES) if type(options.get(name)) not in (int, float)]:
        raise ModelError(f"its options lack {', '.join(missing)}")
    if wrong := [f"{name} = {options[name]}" for name in _COUNTS if not 0 <= options[name] <= MAX_SIZE]:
        raise ModelError(f"it cannot have {', '.join(wrong)}")
    most, per_box, classes, per_class = (int(options[name]) for name in _COUNTS)
    thresholds = float(options[_THRESHOLDS[0]]), float(options[_THRESHOLDS[1]])
    boxes = _decoded(b, n.ranked(0, 3), b.dequantize(n.ranked(2, 2)), [options[name] for name in _SCALES])
    scores = b.dequantize(b.narrow(n.ranked(1, 3), 2, n[1].shape[2] - classes, classes))  # without the background
    if options["use_regular_nms"]:
        limits = (*thresholds, min(most, per_class))
        best, labels, anchors = _best(b, boxes, b.transpose(scores, [0, 2, 1]), limits, most)
        top, labels, room = best[..., None], labels[..., None], (most * per_box, 1)
    else:
        best, _, anchors = _best(b, boxes, b.reduce("max", scores, 2)[:, None], (*thresholds, most), most)
        top, labels = b.top_k(b.gather_nd(scores, anchors[..., None], batch_axes=1), minimum(per_box, classes))
        room = (most, per_box)
    found = best > -math.inf

    def listed(x: Value) -> Value:
        """[batch, detection, class, ...] as one list, with zeros where there is nothing."""
        x = b.where(b.unsqueeze(found, range(2, x.rank)), b.cast(x, F32), 0)
        after = [0, room[0] - x.shape[1], room[1] - x.shape[2], *[0] * (x.rank - 3)]
        return b.reshape(b.pad(x, [0] * x.rank, after), [x.shape[0], most * per_box, *x.shape[3:]])

    picked = b.expand(b.gather_nd(boxes, anchors[..., None], batch_axes=1)[:, :, None], [*top.shape, 4])
    return [listed(picked), listed(labels), listed(top), b.sum(b.cast(found, F32), 1)]
