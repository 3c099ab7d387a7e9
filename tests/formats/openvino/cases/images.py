import numpy as np

from tests.formats.openvino.nets import Const, floats, ints
from tests.formats.openvino.oracle import case

IMAGE = floats(2, 4, 7, 6)
REGIONS = np.array([[1, 2, 9, 11], [-1, 0, 4.5, 3], [3, 3, 3.4, 15]], np.float32)
LISTED = np.insert(np.abs(np.tile(REGIONS, [2, 1])), 0, [0, 1, 1, 0, -1, 0], 1)
_TRANSFORMS = ("half_pixel", "pytorch_half_pixel", "asymmetric", "tf_half_pixel_for_nn", "align_corners")
_ROUNDINGS = ("round_prefer_floor", "round_prefer_ceil", "floor", "ceil", "simple")


def _resize(mode, target, **attributes):
    by = "scales" if isinstance(target[0], float) else "sizes"
    return case("Interpolate-11", IMAGE, target, [2, 3], mode=mode, shape_calculation_mode=by, **attributes)


def _boxes(*shape):
    low = floats(*shape, 2, low=0, high=0.6)
    return np.concatenate([low, low + floats(*shape, 2, low=0.2, high=0.4)], -1)


def _detection(opset=8, *, each=1, rows=2, more=(), pixels=False, **attributes):
    priors = np.stack([_boxes(12).ravel(), floats(48, low=0.1, high=0.2)])[None, :rows]
    if pixels:
        boxes = np.pad(_boxes(12) * np.float32([30, 20, 30, 20]), [(0, 0), (1, 0)])
        priors, attributes = boxes.reshape(1, 1, 60), attributes | {"input_width": 30, "input_height": 20}
    usual = {"code_type": "caffe.PriorBoxParameter.CENTER_SIZE", "nms_threshold": 0.4, "confidence_threshold": 0.3}
    usual |= {"top_k": 8, "keep_top_k": 20, "background_label_id": 0, "normalized": not pixels}
    usual |= {"share_location": each == 1, "variance_encoded_in_target": rows == 1}
    offsets, scores = floats(2, 48 * each) / (1 if rows == 2 else 9), floats(2, 36, low=0, high=1)
    return case(f"DetectionOutput-{opset}", offsets, scores, priors, *more, **usual | attributes)


def _suppression(opset, outputs=1, **attributes):
    operands = _boxes(2, 9), floats(2, 2, 9, low=0, high=1), 4, 0.3, 0.45
    return case(f"NonMaxSuppression-{opset}", *operands, outputs=outputs, **attributes)


def _by_class(operator, *operands, **attributes):
    usual = {"sort_result_type": "score", "sort_result_across_batch": False, "output_type": "i32", "nms_top_k": -1}
    usual |= {"score_threshold": 0.3, "keep_top_k": -1, "background_class": -1, "normalized": True}
    if operator == "MatrixNms-8":
        usual |= {"decay_function": "linear", "gaussian_sigma": 2.0, "post_threshold": 0.3}
    else:
        usual |= {"iou_threshold": 0.2, "nms_eta": 1.0}
    scale = 1 if attributes.get("normalized", True) else 6
    operands = operands or (_boxes(2, 20) * scale, floats(2, 3, 20, low=0, high=1))
    return case(operator, *operands, outputs=3, **usual | attributes)


def _prior(opset=1, **attributes):
    return case(f"PriorBox-{opset}", [3, 4], [30, 50], **{"offset": 0.5, "variance": [0.1, 0.1, 0.2, 0.2]} | attributes)


def _proposal(opset, outputs, **attributes):
    usual = {"base_size": 16, "feat_stride": 8, "min_size": 6, "ratio": [0.5, 1.5], "scale": [1, 2], "nms_thresh": 0.5}
    usual |= {"pre_nms_topn": 20, "post_nms_topn": 9}
    operands = floats(2, 8, 3, 4, low=0, high=1), floats(2, 16, 3, 4) / 4, np.float32([30, 44, 1.5])
    return case(f"Proposal-{opset}", *operands, outputs=outputs, **usual | attributes)


def _planes(*shapes, dtype=np.float32):
    return (ints(*shape, low=0, high=256, dtype=dtype) for shape in shapes)


CASES = [
    *(
        _resize(mode, [10, 5], coordinate_transformation_mode=t)
        for t in _TRANSFORMS
        for mode in ("linear_onnx", "cubic")
    ),
    *(
        _resize("nearest", [11, 5], nearest_mode=r, coordinate_transformation_mode=t)
        for r, t in zip(_ROUNDINGS, _TRANSFORMS, strict=True)
    ),
    *(_resize(mode, [1.5, 0.6]) for mode in ("nearest", "linear", "linear_onnx", "cubic")),
    *(
        _resize(mode, target, cube_coeff=-0.5)
        for mode in ("bilinear_pillow", "bicubic_pillow")
        for target in ([10, 3], [1.5, 0.6])
    ),
    # The CPU plugin ignores `antialias`; OpenVINO's reference, which folds constants, follows the specification.
    case(
        "Interpolate-4",
        Const(IMAGE),
        [3, 4],
        [3 / 7, 4 / 6],
        [2, 3],
        mode="linear",
        shape_calculation_mode="sizes",
        antialias=True,
    ),
    _resize("linear_onnx", [5, 9], pads_begin=[0, 0, 1, 0], pads_end=[0, 0, 0, 2]),
    case("Interpolate-4", IMAGE, [14, 9], [2.0, 1.5], [2, 3], mode="nearest", shape_calculation_mode="sizes"),
    case("Interpolate-4", IMAGE, [1, 1, 1, 1], [1.0, 1.0, 2.0, 1.5], mode="linear", shape_calculation_mode="scales"),
    *(
        case("Interpolate", IMAGE, [10, 5], axes=[2, 3], mode=mode, align_corners=aligned, antialias=False)
        for mode in ("nearest", "linear", "cubic")
        for aligned in (True, False)
    ),
    *(
        case("GridSample-9", IMAGE, floats(2, 3, 5, 2) * 0.7, mode=mode, padding_mode=padding, align_corners=aligned)
        for mode, padding, aligned in [
            ("bilinear", "zeros", False),
            ("bilinear", "reflection", True),
            ("nearest", "border", True),
            ("bicubic", "reflection", False),
        ]
    ),
    *(
        case(
            "ROIAlign-9",
            *(IMAGE, REGIONS, np.array([0, 1, 1], np.int32)),
            **{"pooled_h": 2, "pooled_w": 3, "spatial_scale": 0.5},
            **{"sampling_ratio": samples, "mode": mode, "aligned_mode": aligned},
        )
        for samples, mode, aligned in [
            (2, "avg", "asymmetric"),
            (0, "avg", "half_pixel"),
            (2, "max", "half_pixel_for_nn"),
        ]
    ),
    *(
        case("ROIPooling-2", IMAGE, regions, pooled_h=2, pooled_w=3, spatial_scale=0.5, method=method)
        for method, regions in [
            ("max", LISTED),
            ("bilinear", np.insert(_boxes(3), 0, [0, 1, 1], 1)),
        ]
    ),
    case("PSROIPooling", floats(2, 8, 7, 6), LISTED, output_dim=2, group_size=2, spatial_scale=0.5, mode="average"),
    *(
        _by_class(operator, **attributes)
        for operator in ("MulticlassNms-9", "MatrixNms-8")
        for attributes in (
            {},
            {"sort_result_type": "classid", "nms_top_k": 6, "keep_top_k": 7, "background_class": 1},
            {"sort_result_type": "classid", "sort_result_across_batch": True, "normalized": False},
            {"sort_result_across_batch": True, "keep_top_k": 4, "output_type": "i64"},
            {"score_threshold": 2},
        )
    ),
    _by_class("MulticlassNms-8", iou_threshold=0.7, nms_eta=0.6),
    _by_class("MulticlassNms-8", iou_threshold=0),
    _by_class("MulticlassNms-9", _boxes(3, 12), floats(3, 12, low=0, high=1), np.int32([5, 0, 7]), nms_top_k=4),
    _by_class("MatrixNms-8", decay_function="gaussian", gaussian_sigma=1.5),
    _proposal(4, 2),
    _proposal(1, 1, nms_thresh=0.1),
    _proposal(
        4,
        2,
        framework="tensorflow",
        box_size_scale=5,
        box_coordinate_scale=10,
        normalize=True,
        clip_before_nms=False,
        clip_after_nms=True,
    ),
    _prior(min_size=[8, 12], max_size=[14, 20], aspect_ratio=[2, 3], flip=True, clip=True, step=9),
    _prior(min_size=[8], aspect_ratio=[1, 2], offset=0.2, variance=[0.3]),
    _prior(8, min_size=[8], max_size=[14], aspect_ratio=[2], min_max_aspect_ratios_order=False, step=0),
    *(_prior(min_size=[0.2, 0.3], aspect_ratio=[1, 2, 0.5], scale_all_sizes=False, step=step) for step in (-1, 0.3)),
    _prior(fixed_size=[9, 16], density=[3, 2], fixed_ratio=[2], step=8),
    _prior(fixed_size=[9, 16], density=[2, 1], aspect_ratio=[2], step=8),
    *(
        case("PriorBoxClustered", [3, 4], [30, 50], width=[9, 20], height=[12, 7], offset=0.4, variance=[0.2], **more)
        for more in ({"clip": True}, {"clip": False, "step": 8}, {"clip": False, "step_h": 7, "step_w": 11})
    ),
    _detection(1, num_classes=3),
    _detection(keep_top_k=5, clip_after_nms=True, background_label_id=-1),
    _detection(keep_top_k=-1, each=3, code_type="caffe.PriorBoxParameter.CORNER"),
    _detection(keep_top_k=-1, top_k=-1, rows=1, clip_before_nms=True),
    _detection(rows=1, pixels=True),
    _detection(decrease_label_id=True),
    _detection(more=(floats(2, 24, low=0, high=1), floats(2, 48)), objectness_score=0.3),
    *(_suppression(opset) for opset in (1, 3, 4)),
    _suppression(5, 3, sort_result_descending=True),
    _suppression(9, 3, sort_result_descending=False, box_encoding="center", output_type="i32"),
    case("RegionYolo", floats(1, 16, 3, 2), coords=4, classes=3, num=2, do_softmax=True, axis=1, end_axis=3),
    case(
        "RegionYolo", floats(1, 16, 3, 2), coords=4, classes=3, num=6, do_softmax=False, mask=[0, 1], axis=1, end_axis=3
    ),
    case("ReorgYolo-2", floats(2, 8, 4, 6), stride=[2, 2]),
    case("NV12toRGB-8", *_planes((2, 6, 4, 1)), tolerance=1e-3),
    case("NV12toBGR-8", *_planes((1, 4, 6, 1), (1, 2, 3, 2)), tolerance=1e-3),
    case("I420toRGB-8", *_planes((1, 4, 6, 1), (1, 2, 3, 1), (1, 2, 3, 1), dtype=np.uint8)),
    case("I420toBGR-8", *_planes((2, 6, 4, 1)), tolerance=1e-3),
]
