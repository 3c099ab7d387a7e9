"""Whole networks, against the outputs of other runtimes."""

import os
from pathlib import Path

import numpy as np
import pytest

import strop
from benchmarks import cases, networks, suites

FOLDER = os.environ.get("STROP_TEST_MODELS")
ENTRIES = cases.manifest(Path(FOLDER), "") if FOLDER else {}


def run(case, **options):
    session = strop.Session(case.path, **options)
    return list(session.run({spec.name: x for spec, x in zip(session.inputs, case.inputs, strict=True)}).values())


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name, entry in ENTRIES.items() if "refuse" not in entry] or [None])
def test_recorded_outputs(models, name, backend):
    case = cases.recorded(models, name)
    assert case.fault(run(case, backend=backend)) is None


@pytest.mark.parametrize("name", [name for name, entry in ENTRIES.items() if "refuse" in entry] or [None])
def test_a_model_that_needs_foreign_operators_names_them_all(models, name):
    with pytest.raises(strop.UnsupportedError) as refusal:
        strop.Session(models / name)
    assert [operator for operator in ENTRIES[name]["refuse"] if operator not in str(refusal.value)] == []


def test_every_format_is_among_them(models):
    assert {Path(name).suffix for name in ENTRIES} >= {".onnx", ".tflite", ".circle", ".xml", ".tmfile", ".prototxt"}


@pytest.mark.slow
@pytest.mark.parametrize("build", [networks.resnet50, networks.mobilenet_v2])
def test_classic_networks_match_onnx_runtime(build, backend):
    case = suites.built(build, 1, 3, 224, 224)
    assert 0.3 < case.expected[0].std() < 3, "the activations must neither die nor blow up"
    assert cases.relative_error(*run(case, backend=backend), *case.expected) <= 1e-4


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        "onnx/ultraface_rfb_320.onnx",
        "onnx/zoo_mnist_2017.onnx",
        "tflite/mediapipe_face_detection_short_range.tflite",
        "tflite/tflm_person_detect.tflite",
    ],
)
def test_a_model_saved_at_batch_1_runs_at_batch_2(models, name):
    case = cases.recorded(models, name)
    (spec,), (x,) = strop.load(case.path).inputs, case.inputs
    case.inputs = [np.concatenate([np.flip(x), x])]
    results = run(case, shapes={spec.name: case.inputs[0].shape})
    assert case.fault([y[1:] for y in results]) is None
