"""ONNX's standard back-end interface."""

import unittest

import numpy as np
import onnx
import onnx.backend.test
import pytest
from onnx import helper

import strop
from strop import onnx_backend
from tests.formats.onnx.helpers import floats, parsed

MODEL = onnx.load_from_string(
    parsed("g (float[2] a, float[2] b) => (float[2] s, float[2] d) { s = Add(a, b) d = Sub(a, b) }")
)


def test_inputs_and_results_go_by_position_and_by_name(backend):
    prepared = onnx_backend.prepare(MODEL, backend=backend)
    for inputs in ([floats(3, 4), floats(1, 1)], {"b": floats(1, 1), "a": floats(3, 4)}):
        results = prepared.run(inputs)
        assert (results[0].tolist(), results["d"].tolist()) == ([4, 5], [2, 3])
    with pytest.raises(strop.InputError, match="takes 2 inputs, got 1"):
        prepared.run(floats(1, 2))


def test_run_node_follows_the_opset(backend):
    node, x = helper.make_node("Softmax", ["x"], ["y"]), np.zeros((1, 2, 2), np.float32)
    assert onnx_backend.run_node(node, [x], backend=backend)[0].max() == 0.5
    assert onnx_backend.run_node(node, [x], opset_version=11, backend=backend)[0].max() == 0.25


def test_devices_and_compatibility():
    assert onnx_backend.supports_device("CPU") and onnx_backend.is_compatible(MODEL)
    assert not onnx_backend.supports_device("CUDA:0") and not onnx_backend.is_compatible(MODEL, "CUDA")
    assert not onnx_backend.is_compatible(onnx.load_from_string(parsed("g (float x) => (float y) { y = Foo(x) }")))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_the_simple_models_through_onnxs_own_runner():
    runner = onnx.backend.test.BackendTest(onnx_backend, __name__).exclude("gradient")
    result = unittest.TestResult()
    unittest.defaultTestLoader.loadTestsFromTestCase(runner.test_cases["OnnxBackendSimpleModelTest"]).run(result)
    assert result.failures + result.errors == []
    assert result.testsRun - len(result.skipped) > 20
