"""Runs a saved file in the runtime that its format belongs to."""

from pathlib import Path

import numpy as np
import onnx
import onnxruntime

import strop
from strop.builder import GraphBuilder
from strop.files.model_file import ModelFile
from strop.formats.tflite.read.parsing import parse
from tests.formats.tflite.oracle import OPTIMIZED, run_litert, run_session


def in_onnx_runtime(path, arrays, optimized=False):
    onnx.checker.check_model(path, full_check=True)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    if not optimized:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    return session.run(None, {spec.name: x for spec, x in zip(session.get_inputs(), arrays, strict=True)})


def in_litert(path, arrays, kernels=OPTIMIZED, runs=1):
    """Circle differs from TFLite only in its identifier, as far as strop writes it."""
    data = Path(path).read_bytes()
    return run_litert(data[:4] + b"TFL3" + data[8:], arrays, runs, kernels)[-1]


def in_peer(path, arrays, **options):
    return (in_onnx_runtime if path.suffix == ".onnx" else in_litert)(path, arrays, **options)


def in_strop(model, arrays):
    return run_session(strop.Session(model, backend="reference"), arrays)


def operators(path):
    """The names of the main graph's operators, in order."""
    if path.suffix == ".onnx":
        return [node.op_type for node in onnx.load(path, load_external_data=False).graph.node]
    return [operator.name for operator in parse(ModelFile.open(path), GraphBuilder()).subgraphs[0].operators]


def check(graph, arrays, path, tolerance=2e-5, steps=1):
    """Saves the graph. The peer and strop must then give what the graph itself gives."""
    strop.save(graph, path)
    expected = in_strop(graph, arrays)
    for results in (in_peer(path, arrays), in_strop(path, arrays)):
        for spec, got, want in zip(graph.outputs, results, expected, strict=True):
            assert (got.dtype, got.shape) == (want.dtype, want.shape)
            if want.dtype.kind == "f":
                size = np.abs(want[np.isfinite(want)]).max(initial=1)
                np.testing.assert_allclose(got, want, tolerance, tolerance * size)
            elif spec.quantization:
                np.testing.assert_allclose(got.astype(int), want.astype(int), 0, steps)
            else:
                np.testing.assert_array_equal(got, want)
