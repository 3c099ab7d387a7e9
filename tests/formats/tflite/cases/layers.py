"""Float convolutions, products, pooling, resizing and detection."""

import struct

import numpy as np

from tests.formats.tflite.models import const, fed, op
from tests.formats.tflite.oracle import XNNPACK, Case, as_cases, floats, seed, x

seed(2)

F32, SAME, VALID = "float32", 0, 1
STRIDES = {"strideH": 2, "strideW": 1}
POOL = {"filterHeight": 3, "filterWidth": 2, "strideH": 2, "strideW": 3}
STRIDES_3D = {"strideD": 2, "strideH": 1, "strideW": 2}
RESIZE_MODES = [{"alignCorners": False}, {"alignCorners": True}, {"halfPixelCenters": True}]


def _boxes(count):
    corner = floats(count, 2, low=0, high=1)
    return fed(np.hstack([corner, corner + floats(count, 2, low=0.3, high=0.9)])[:, [2, 1, 0, 3]])


def detection(anchors=40, **options):
    """With the defaults, it finds as many boxes as it has room for. LiteRT leaves the rest unset."""
    options = {
        **{"max_detections": 6, "max_classes_per_detection": 1, "num_classes": 3},
        **{"nms_score_threshold": 0.3, "nms_iou_threshold": 0.3},
        **{"y_scale": 10.0, "x_scale": 9.0, "h_scale": 5.0, "w_scale": 4.0},
        **options,
    }
    inputs = x(1, anchors, 4), x(1, anchors, 4, low=0, high=1), floats(anchors, 4, low=0.1, high=0.9)
    return op("TFLite_Detection_PostProcess", *inputs, out=[F32] * 4, custom=options)


def _mediapipe_transposed(padding, size, lengths):
    options = struct.pack("<3i", padding, 2, 2)
    result = op("Convolution2DTransposeBias", x(1, 4, 5, 3), floats(2, size, size, 3), floats(2), custom=options)
    result.shape = (1, *lengths, 2)
    return Case(result, kernels=XNNPACK)  # only XNNPACK has it


CASES = as_cases(
    [
        op("CONV_2D", x(2, 8, 7, 3), floats(5, 3, 2, 3), floats(5), padding=SAME, **STRIDES, fusedActivationFunction=3),
        op("CONV_2D", x(1, 9, 8, 4), floats(6, 2, 3, 2), floats(6), padding=VALID, **STRIDES, dilationWFactor=2),
        op("CONV_2D", x(1, 5, 5, 2), x(3, 2, 2, 2), x(3), padding=SAME, **STRIDES),
        op("DEPTHWISE_CONV_2D", x(2, 8, 7, 3), floats(1, 3, 3, 6), floats(6), depthMultiplier=2, **STRIDES),
        op("DEPTHWISE_CONV_2D", x(1, 8, 7, 5), floats(1, 2, 3, 5), padding=VALID, dilationHFactor=3, **STRIDES),
        op("CONV_3D", x(1, 5, 4, 6, 2), floats(2, 3, 2, 2, 3), floats(3), **STRIDES_3D, dilationHFactor=2),
        op("TRANSPOSE_CONV", [1, 7, 4, 2], floats(2, 3, 2, 3), x(1, 4, 4, 3), floats(2), out=F32, **STRIDES),
        op("TRANSPOSE_CONV", [1, 10, 5, 2], floats(2, 3, 2, 3), x(1, 4, 4, 3), out=F32, padding=VALID, **STRIDES),
        op("TRANSPOSE_CONV", fed([1, 8, 4, 2]), floats(2, 1, 4, 3), x(1, 4, 4, 3), out=F32, **STRIDES),
        op(
            "CONV_3D_TRANSPOSE",
            [1, 6, 2, 5, 2],
            floats(3, 2, 2, 2, 3),
            x(1, 3, 2, 3, 3),
            floats(2),
            out=F32,
            **STRIDES_3D,
        ),
        *(
            [
                op(name, x(2, 7, 8, 3), padding=padding, **POOL, fusedActivationFunction=2 * padding)
                for padding in (0, 1)
            ]
            for name in ("MAX_POOL_2D", "AVERAGE_POOL_2D", "L2_POOL_2D")
        ),
        op("FULLY_CONNECTED", x(2, 3, 4), floats(5, 6), floats(5), fusedActivationFunction=1),
        op("FULLY_CONNECTED", x(2, 3, 4), x(5, 4), None, keepNumDims=True),
        [op("BATCH_MATMUL", x(2, 1, 4, 4), x(3, 4, 4), adjX=bool(i & 1), adjY=bool(i & 2)) for i in range(4)],
        *(
            [op(name, x(2, 5, 4, 3), size, **mode) for size in ([8, 3], [1, 9]) for mode in RESIZE_MODES]
            for name in ("RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR")
        ),
        op("RESIZE_BILINEAR", x(1, 5, 4, 3), fed([7, 1]), alignCorners=True),
        op("RESIZE_NEAREST_NEIGHBOR", x(1, 5, 4, 3), fed([10, 3]), halfPixelCenters=True),
        Case([op("RESIZE_NEAREST_NEIGHBOR", x(1, 2, 14, 1), [82, 46], **mode) for mode in RESIZE_MODES], "ties"),
        op("NON_MAX_SUPPRESSION_V4", _boxes(20), x(20), const(15), fed(0.3), fed(-0.5), out=["int32", "int32"]),
        op("NON_MAX_SUPPRESSION_V4", _boxes(20), x(20), fed(3), 0.0, -5.0, out=["int32", "int32"]),
        op("NON_MAX_SUPPRESSION_V5", _boxes(20), x(20, low=0), 18, 0.6, 0.3, 0.5, out=["int32", F32, "int32"]),
        op("NON_MAX_SUPPRESSION_V5", _boxes(20), x(20), 9, 0.4, 0.0, 0.0, out=["int32", F32, "int32"]),
        Case(detection(), "fast"),
        Case(detection(max_classes_per_detection=2), "two classes"),
        Case(detection(use_regular_nms=True, detections_per_class=3), "regular"),
        Case(detection(4, use_regular_nms=True, num_classes=4, max_detections=20), "few"),
        _mediapipe_transposed(1, 2, (8, 10)),
        _mediapipe_transposed(1, 4, (8, 10)),
        _mediapipe_transposed(1, 3, (7, 9)),
        _mediapipe_transposed(2, 3, (9, 11)),
    ]
)
