"""OpenVINO's CPU plugin in float32, on files that OpenVINO itself has written."""

from dataclasses import dataclass
from functools import cache

import numpy as np
import openvino as ov
import pytest

import strop
from tests.formats.openvino.nets import Net, single

_OPTIONS = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": 1, "DYNAMIC_QUANTIZATION_GROUP_SIZE": 0}
_OPTIONS["LP_TRANSFORMS_MODE"] = "NO"  # its integer kernels can saturate
core = cache(ov.Core)
native_is_slow = pytest.mark.parametrize("backend", ["reference", pytest.param("native", marks=pytest.mark.slow)])


@dataclass
class Case:
    name: str
    net: Net
    tolerance: float = 2e-5

    @property
    def operators(self):
        return {layer.get("type") for layer in self.net.root.iter("layer")}


def case(operator, *operands, tolerance=2e-5, **attributes):
    return Case(operator, single(operator, *operands, **attributes), tolerance)


def read(net):
    return core().read_model(net.xml, bytes(net.data))


def rewritten(net, folder, **options):
    ov.save_model(read(net), path := folder / "saved.xml", **{"compress_to_fp16": False, **options})
    return path


def run_openvino(model, *runs):
    """The outputs of each run, one after the other with the same state."""
    request = core().compile_model(model, "CPU", _OPTIONS).create_infer_request()
    return [[y.copy() for y in request.infer(feeds).to_tuple()] for feeds in runs]


def run_session(session, feeds):
    return list(session.run({spec.name: x for spec, x in zip(session.inputs, feeds, strict=True)}).values())


def assert_alike(results, expected, tolerance=2e-5):
    for got, want in zip(results, expected, strict=True):
        assert (got.dtype, got.shape) == (want.dtype, want.shape)
        if got.dtype.kind == "f":
            np.testing.assert_allclose(got, want, rtol=tolerance, atol=tolerance)
        else:
            np.testing.assert_array_equal(got, want)


def check(net, folder, backend, tolerance=2e-5, runs=None):
    path, runs = rewritten(net, folder), runs or [net.feeds]
    session = strop.Session(path, backend=backend, cache=False)
    for feeds, expected in zip(runs, run_openvino(path, *runs), strict=True):
        assert_alike(run_session(session, feeds), expected, tolerance)
    return session
