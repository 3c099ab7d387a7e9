"""Whole networks, converted by OpenVINO."""

import numpy as np
import pytest

import strop
from benchmarks import cases
from strop.backends.cpu.compiler import generate
from strop.backends.cpu.targets import host_target
from tests.formats.openvino.oracle import core, ov, run_openvino, run_session

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("name", ["onnx/minilm.onnx", "onnx/ultraface_rfb_320.onnx"])
def test_converted_models_give_their_recorded_outputs(name, models, tmp_path):
    case = cases.recorded(models, name)
    ov.save_model(core().read_model(case.path), path := tmp_path / "converted.xml", compress_to_fp16=False)
    assert case.fault(run_session(strop.Session(path, cache=False), case.inputs)) is None


def test_minilm_with_float16_weights_at_any_length(models, tmp_path):
    ov.save_model(core().read_model(cases.recorded(models, "onnx/minilm.onnx").path), path := tmp_path / "minilm.xml")
    tokens = [np.random.default_rng(0).integers(1000, 20000, shape) for shape in ((1, 7), (3, 20))]
    runs = [[ids, (ids % 5 > 0).astype(np.int64), ids * 0] for ids in tokens]
    session = strop.Session(path, cache=False)
    for feeds, (want,) in zip(runs, run_openvino(path, *runs), strict=True):
        assert cases.relative_error(*run_session(session, feeds), want) < 1e-4


@pytest.mark.parametrize(
    ("name", "twin"),
    [
        ("mlperf_resnet8_v11_int8.xml", "tflite/mlperf_resnet8_int8.tflite"),
        ("face_detection_short_range_v11.xml", "tflite/mediapipe_face_detection_short_range.tflite"),
        ("yunet_dynamic_v11_fp16.xml", "onnx/yunet_n_dynamic.onnx"),
    ],
)
def test_a_network_compiles_alike_in_either_format(name, twin, models):
    own, other = (
        generate(strop.load(path), host_target()).steps for path in (models / "openvino" / name, models / twin)
    )
    assert len(own) <= len(other) + 1
