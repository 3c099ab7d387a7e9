"""The layers of the single-shot detector."""

import math

from strop.builder import GraphBuilder
from strop.builder.detection import Detector, detect, found_rows, prior_boxes, ssd_priors
from strop.errors import ModelError
from strop.formats.tengine.read.registry import Call, lowers
from strop.ir.graph import Value


@lowers(
    "PriorBox",
    "min_sizes:floats max_sizes:floats variances:floats ratios:floats flip clip size height width "
    "step_w:float step_h:float offset:float priors elements",
)
def _prior_box(b: GraphBuilder, n: Call, features: Value, image: Value) -> Value:
    """Tengine swaps the image's sides for flipped boxes. This does not, since the networks were trained in Caffe."""
    if (features.rank, image.rank) != (4, 4):
        raise ModelError(f"its inputs must be images, got {features.type} and {image.type}")
    if not all(0 < number < math.inf for name in ("min_sizes", "max_sizes", "ratios") for number in n[name]):
        raise ModelError("its sizes and aspect ratios must be positive")
    ratios = [r for ratio in n["ratios"] for r in ([ratio, 1 / ratio] if n["flip"] else [ratio])]
    priors = ssd_priors(list(map(int, n["min_sizes"])), list(map(int, n["max_sizes"])), ratios)
    size, steps = n.each("height width"), n.each("step_h step_w")
    boxes = prior_boxes(
        b,
        priors,
        features.shape[2:],
        size if all(size) else image.shape[2:],
        steps=steps if all(steps) else (0, 0),
        offset=n["offset"],
        variances=n["variances"],
        clip=bool(n["clip"]),
    )
    return b.expand(boxes[..., None], [features.shape[0], *boxes.shape, 1])


@lowers("DetectionOutput", "classes keep candidates confidence:float overlap:float")
def _detection_output(b: GraphBuilder, n: Call, offsets: Value, scores: Value, priors: Value) -> Value:
    """[1, detections, 6, 1], best first. Its rows do not say which image they are from."""
    with b.rules() as rules:
        rules.equal(offsets.shape[0], 1, "the batch size and the only one that Tengine's detections allow")
    detector = Detector(n["classes"], n["confidence"], n["overlap"], n["candidates"], n["keep"], by_class=False)
    rows = found_rows(b, *detect(b, detector, b.dequantize(offsets), b.dequantize(scores), b.dequantize(priors)))
    return rows[None, :, 1:, None]
