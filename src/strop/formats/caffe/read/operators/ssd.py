"""The layers of the single-shot detector."""

from strop.builder import GraphBuilder
from strop.builder.detection import Detector, aspect_ratios, detect, found_rows, prior_boxes, ssd_priors
from strop.errors import ModelError, UnsupportedError
from strop.formats.caffe.read.registry import Layer, lowers
from strop.ir.graph import Value
from strop.ir.types import F32


@lowers(
    "PriorBox",
    "prior_box_param",
    min_size=[float],
    max_size=[float],
    aspect_ratio=[float],
    variance=[float],
    flip=True,
    clip=False,
    img_size=0,
    img_h=0,
    img_w=0,
    step=0.0,
    step_h=0.0,
    step_w=0.0,
    offset=0.5,
)
def _prior_box(b: GraphBuilder, layer: Layer, features: Value, image: Value) -> Value:
    if (features.rank, image.rank) != (4, 4):
        raise ModelError(f"its inputs must be images, got {features.type} and {image.type}")
    if len(layer["max_size"]) not in (0, len(layer["min_size"])):
        raise ModelError("it needs one max_size for each min_size, or none")
    priors = ssd_priors(layer["min_size"], layer["max_size"], aspect_ratios(layer["aspect_ratio"], flip=layer["flip"]))
    size = [layer[f"img_{side}"] or layer["img_size"] or n for side, n in zip("hw", image.shape[2:], strict=True)]
    steps = [layer[f"step_{side}"] or layer["step"] for side in "hw"]
    options = {"offset": layer["offset"], "variances": layer["variance"], "clip": layer["clip"]}
    return prior_boxes(b, priors, features.shape[2:], size, steps=steps, **options)[None]


@lowers(
    "DetectionOutput",
    "detection_output_param",
    num_classes=0,
    share_location=True,
    background_label_id=0,
    nms_param={"nms_threshold": 0.3, "top_k": -1, "eta": 1.0},
    code_type="CORNER",
    variance_encoded_in_target=False,
    keep_top_k=-1,
    confidence_threshold=float("-inf"),
    objectness_score=0.01,  # from RefineDet
    clip=False,  # from OpenCV
    save_output_param=None,
    save_file=None,
    visualize=None,
    visualize_threshold=None,
)
def _detection_output(
    b: GraphBuilder,
    layer: Layer,
    offsets: Value,
    scores: Value,
    priors: Value,
    fourth: Value | None = None,
    fifth: Value | None = None,
) -> Value:
    """[1, 1, detections, 7], best first within an image, as OpenCV orders them; Caffe itself groups them by class.

    With no detection at all, each image has a row of its number and six −1s.
    One more input is the image, to draw on. Two more are the scores and offsets of RefineDet's first stage.
    """
    if (nms := layer["nms_param"])["eta"] != 1:
        raise UnsupportedError("strop does not have adaptive suppression: eta must be 1")
    if (coding := layer["code_type"].lower()) not in ("corner", "center_size", "corner_size"):
        raise ModelError(f"code_type must be CORNER, CENTER_SIZE or CORNER_SIZE, got {layer['code_type']}")
    detector = Detector(
        layer["num_classes"],
        layer["confidence_threshold"],
        nms["nms_threshold"],
        candidates=nms["top_k"],
        keep=layer["keep_top_k"],
        background=layer["background_label_id"],
        coding=coding,
        shared_boxes=layer["share_location"],
        use_variances=not layer["variance_encoded_in_target"],
        clip_after=layer["clip"],
        by_class=False,
        objectness=layer["objectness_score"],
    )
    rows, found = detect(b, detector, offsets, scores, priors, (fourth, fifth) if fourth and fifth else None)
    blanks = b.pad(b.iota(offsets.shape[0], F32)[:, None], [0, 0], [0, 6], fill=-1)
    nothing = b.expand(~b.reduce("max", found), blanks.shape[:1])
    return found_rows(b, b.concat([rows, blanks]), b.concat([found, nothing]))[None, None]
