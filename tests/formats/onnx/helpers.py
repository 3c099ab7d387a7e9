"""Small ONNX models, and ONNX Runtime as their oracle."""

from dataclasses import dataclass

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper, numpy_helper

import strop

_rng = np.random.default_rng(0)


def real(*shape, scale=1.0):
    return np.asarray(_rng.standard_normal(shape) * scale, np.float32)


def whole(low, high, *shape, dtype=np.int64):
    return _rng.integers(low, high, shape).astype(dtype)


def ints(*values, dtype=np.int64):
    return np.array(values, dtype)


def floats(*values):
    return np.array(values, np.float32)


@dataclass
class Fixed:
    """An operand that is an initializer."""

    array: np.ndarray


@dataclass
class Varying:
    """An operand that is an input whose given axes are symbolic."""

    array: np.ndarray
    axes: tuple = (0,)


def _declared(name, x):
    array, axes = (x.array, x.axes) if isinstance(x, Varying) else (np.asarray(x), ())
    shape = [f"size{size}" if axis in axes else size for axis, size in enumerate(array.shape)]
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), shape)


def one_node(op, *operands, opset=21, outputs=1, **attributes):
    """A serialized model and its feeds. `op` may start with a domain, and None leaves an operand out."""
    domain, _, op = op.rpartition(".")
    attributes = {name.removesuffix("_"): value for name, value in attributes.items()}
    given = {f"in{i}": x for i, x in enumerate(operands) if x is not None}
    fed = {name: x for name, x in given.items() if not isinstance(x, Fixed)}
    results = [f"out{i}" for i in range(outputs)] if isinstance(outputs, int) else outputs
    names = ["" if x is None else f"in{i}" for i, x in enumerate(operands)]
    graph = helper.make_graph(
        [helper.make_node(op, names, results, domain=domain, **attributes)],
        op,
        [_declared(name, x) for name, x in fed.items()],
        [onnx.ValueInfoProto(name=name) for name in results if name],
        [numpy_helper.from_array(np.asarray(x.array), name) for name, x in given.items() if name not in fed],
    )
    opsets = {"": 21, domain: 1 if domain == "com.microsoft" else opset}
    model = helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid(*o) for o in opsets.items()])
    return model.SerializeToString(), {n: x.array if isinstance(x, Varying) else np.asarray(x) for n, x in fed.items()}


def parsed(text, opset=21):
    """A serialized model from ONNX's text form of a graph and its functions."""
    header = f'<ir_version: 10, opset_import: ["": {opset}, "local": 1]>'
    return onnx.parser.parse_model(header + text).SerializeToString()


def run(model, feeds, backend):
    return list(strop.Session(model, backend=backend, cache=False).run(feeds).values())


def oracle(model, feeds):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    return onnxruntime.InferenceSession(model, options).run(None, feeds)


def assert_close(results, expected, steps=0):
    """`steps` is how far apart integers may be."""
    for got, want in zip(results, expected, strict=True):
        assert (got.dtype, got.shape) == (want.dtype, want.shape)
        if want.dtype.kind == "f":
            tolerance = 4e-3 if want.dtype == np.float16 else 1e-4
            np.testing.assert_allclose(got, want, rtol=tolerance, atol=tolerance)
        elif steps:
            np.testing.assert_allclose(got.astype(np.int64), want.astype(np.int64), rtol=0, atol=steps)
            assert np.mean(got != want) < 0.05
        else:
            np.testing.assert_array_equal(got, want)


def assert_as_onnxruntime(model, feeds, backend, steps=0):
    assert_close(run(model, feeds, backend), oracle(model, feeds), steps)


def case(op, *operands, **attributes):
    """The parameters `model, feeds` of a test."""
    words = [f"{name}={value}" for name, value in attributes.items() if len(str(value)) < 22]
    return pytest.param(*one_node(op, *operands, **attributes), id=" ".join([op.rpartition(".")[2], *words]))
