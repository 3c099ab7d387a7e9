"""Non-maximum suppression, and the decoding of SSD detectors."""

import math

from strop.builder import GraphBuilder
from strop.builder.selection import select_boxes
from strop.errors import ModelError
from strop.formats.tflite.read.registry import CUSTOM, Node, lowers
from strop.ir.dims import MAX_SIZE, maximum, minimum
from strop.ir.graph import Value
from strop.ir.types import F32, I32
from strop.ops.selection import overlaps

_COUNTS = ("max_detections", "max_classes_per_detection", "num_classes", "detections_per_class")
_THRESHOLDS = ("nms_score_threshold", "nms_iou_threshold")
_SCALES = ("y_scale", "x_scale", "h_scale", "w_scale")


@lowers("NON_MAX_SUPPRESSION_V4", "NON_MAX_SUPPRESSION_V5")
def _non_max_suppression(b: GraphBuilder, n: Node) -> list[Value]:
    """V5 may also lower the scores of the boxes that overlap a chosen one by less than the threshold."""
    p, q = b.split(n.ranked(0, 2), 2, 1)
    boxes, scores = b.concat([b.map("min", p, q), b.map("max", p, q)], 1), n.ranked(1, 1)
    (room,), most_overlap, least_score = n.dims(2, 1), b.reshape(n[3], ()), b.reshape(n[4], ())
    sigma = b.reshape(n.optional(5) or b.constant(0.0), ())
    decay = b.where(sigma > 0, -0.5 / sigma, 0)
    soft = () if decay.data is not None and not decay.data else (decay, least_score)
    just_below = most_overlap * (1 - 2.0**-24)  # an overlap that equals the threshold suppresses too, even one of 0
    found = select_boxes(b, boxes, scores, scores > least_score, room, just_below, *soft)
    turns, indices = b.iota(found.size), b.relu(found)
    chosen = (found >= 0) & ((most_overlap > 0) | b.map("equal", turns, 0))
    scores = b.gather(scores, indices)
    if soft:
        kept = b.gather(boxes, indices)
        earlier = b.where(turns < turns[:, None], overlaps(b, kept[:, None], kept), 0)
        scores *= b.map("exp", decay * b.sum(earlier * earlier, 1))
    indices, scores = (b.pad(b.where(chosen, x, 0), [0], [room - found.size]) for x in (b.cast(indices, I32), scores))
    count = b.sum(b.cast(chosen, I32))
    return [indices, scores, count] if n.operator.name.endswith("5") else [indices, count]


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
    found = select_boxes(b, boxes[:, None], scores, scores >= limits[0], limits[2], limits[1])
    (batch, groups, each), anchors = found.shape, b.relu(found)
    left = b.reshape(b.where(found >= 0, b.gather_elements(scores, anchors, 2), -math.inf), [batch, groups * each])
    spare = [0, 0], [0, maximum(count - groups * each, 0)]
    best, places = b.top_k(b.pad(left, *spare, fill=-math.inf), count)
    return [
        best,
        places // maximum(each, 1),
        b.gather_elements(b.pad(b.reshape(anchors, left.shape), *spare), places, 1),
    ]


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
