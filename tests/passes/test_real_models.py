"""What the passes leave of real models."""

from collections import Counter

import pytest

import strop
from strop.passes import integer_forms, lower, optimize
from strop.passes.composites import expand_composites
from tests.passes.helpers import apply, names, nodes


@pytest.mark.parametrize(
    "path",
    [
        "onnx/ch_PP-OCRv4_det_infer.onnx",
        "onnx/silero_vad.onnx",
        "onnx/tengine_mnist.onnx",
        "onnx/ultraface_rfb_320.onnx",
        "onnx/yunet_n_dynamic.onnx",
        "onnx/zoo_mnist_2017.onnx",
        "circle/tico_inverted_residual_cnn.circle",
        "tflite/mediapipe_face_detection_short_range.tflite",
    ],
)
def test_no_transposes_remain_inside(models, path):
    graph = apply(strop.load(models / path), integer_forms, optimize)
    assert nodes(graph, "Conv")
    for node in nodes(graph, "Transpose"):
        source = node.inputs[0]
        assert source in graph.parameters or node.outputs[0] in graph.results, node.source
    apply(graph, lower)


def test_a_transformers_pieces_are_recognised(models):
    counts = Counter(
        names(apply(strop.load(models / "onnx/ch_PP-OCRv4_rec_infer.onnx"), expand_composites, optimize, lower)).split()
    )
    assert (counts["Normalize"], counts["sqrt"]) == (5, 0)
    assert counts["Transpose"] == 1 + 2 * 4  # the input, and the heads of two attention layers


@pytest.mark.parametrize(
    "name", ["mlperf_kws_int8", "mlperf_resnet8_int8", "coral_mobilenet_v2_1.0_224_quant", "tflm_seanet_conv10"]
)
def test_quantized_models_sum_only_integers(models, name):
    graph = apply(strop.load(models / f"tflite/{name}.tflite"), integer_forms, optimize, lower)
    sums = [node for kind in ("Conv", "MatMul", "Pool") for node in nodes(graph, kind)]
    assert sums and all(node.outputs[0].dtype.kind == "i" for node in sums)
