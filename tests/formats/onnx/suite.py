"""Runs the node tests that come with the onnx package."""

import functools
import warnings

import numpy as np
import onnx
from onnx import numpy_helper
from onnx.backend.test.loader import load_model_tests
from onnx.backend.test.runner import Runner

from strop import onnx_backend


@functools.cache
def node_cases():
    with warnings.catch_warnings(action="ignore"):
        return {case.name: case for case in load_model_tests(kind="node")}


def plain(item):
    if isinstance(item, onnx.TensorProto):
        return numpy_helper.to_array(item)
    return item if item is None or isinstance(item, list) else np.asarray(item)


def _compare(got, want, case):
    if want is None:
        assert got is None
    elif isinstance(want, list):
        assert isinstance(got, list) and len(got) == len(want)
        for pair in zip(got, want, strict=True):
            _compare(*pair, case)
    else:
        want = want.astype(object) if want.dtype.kind == "U" else want
        Runner.assert_similar_outputs([want], [got], case.rtol, case.atol)


def check(case, backend):
    """Raises unless every output is as recorded, by the rule and the tolerances of ONNX's own runner."""
    prepared = onnx_backend.prepare(case.model, backend=backend, cache=False, seed=0)
    for inputs, outputs in case.data_sets:
        for got, want in zip(prepared.run([plain(x) for x in inputs]), outputs, strict=True):
            _compare(got, plain(want), case)
