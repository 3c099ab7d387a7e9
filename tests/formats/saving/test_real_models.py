"""Every real model in every format that can hold it, against the outputs recorded from its own runtime."""

import os
from pathlib import Path

import pytest

import strop
from benchmarks import cases
from tests.formats.saving.runtimes import in_litert, in_onnx_runtime, in_strop
from tests.formats.tflite.oracle import XNNPACK

FOLDER = os.environ.get("STROP_TEST_MODELS")
ENTRIES = cases.manifest(Path(FOLDER), "").values() if FOLDER else []
NOT_AS_ONNX = dict.fromkeys(
    ["tflite/tflm_keyword_scrambled.tflite", "tflite/tflm_trained_lstm.tflite", "tflite/tflm_trained_lstm_int8.tflite"],
    "state that lasts between runs",
)


@pytest.mark.slow
@pytest.mark.parametrize("name", [entry["path"] for entry in ENTRIES if "refuse" not in entry] or [None])
def test_recorded_outputs(models, name, tmp_path):
    case = cases.recorded(models, name)
    graph = strop.load(case.path)
    onnx, tflite, circle = (tmp_path / f"model.{suffix}" for suffix in ("onnx", "tflite", "circle"))
    if name in NOT_AS_ONNX:
        with pytest.raises(strop.UnsupportedError, match=NOT_AS_ONNX[name]):
            strop.save(graph, onnx)
    else:
        strop.save(graph, onnx)
        assert case.fault(in_onnx_runtime(onnx, case.inputs)) is None
        assert case.fault(in_strop(onnx, case.inputs)) is None
    strop.save(graph, tflite)
    assert case.fault(in_litert(tflite, case.inputs, XNNPACK)) is None
    strop.save(graph, circle)
    assert circle.read_bytes()[8:] == tflite.read_bytes()[8:]
    assert case.fault(in_strop(circle, case.inputs)) is None
    for path in tmp_path.iterdir():
        path.unlink()
