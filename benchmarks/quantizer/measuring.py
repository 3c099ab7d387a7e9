"""Runs both quantizers, and their results in each runtime."""

import contextlib
import io
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnxruntime
from ai_edge_litert.interpreter import Interpreter
from onnxruntime import quantization as theirs

import strop
from benchmarks.quantizer.tasks import Feeds, Runs, Task
from benchmarks.timing import in_turns

LAYERS = ["Conv", "Gemm", "MatMul"]


class Score(NamedTuple):
    snr: float
    accuracy: float | None


def in_onnx_runtime(path: Path, inputs: Feeds, optimized: bool = True) -> Runs:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    if not optimized:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    return [session.run(None, feeds) for feeds in inputs]


def in_litert(path: Path, inputs: Feeds) -> Runs:
    interpreter, results = Interpreter(str(path)), []
    for feeds in inputs:
        for details in interpreter.get_input_details():
            interpreter.resize_tensor_input(details["index"], feeds[details["name"]].shape)
        interpreter.allocate_tensors()
        for details in interpreter.get_input_details():
            interpreter.set_tensor(details["index"], feeds[details["name"]])
        interpreter.invoke()
        results.append([interpreter.get_tensor(details["index"]) for details in interpreter.get_output_details()])
    return results


def snr(expected: Runs, actual: Runs) -> float:
    def joined(runs: Runs) -> list[np.ndarray]:
        return [np.concatenate([x.ravel() for x in output]).astype(np.float64) for output in zip(*runs, strict=True)]

    pairs = zip(joined(expected), joined(actual), strict=True)
    return min(20 * np.log10(np.linalg.norm(want) / np.linalg.norm(want - got)) for want, got in pairs)


class Reader(theirs.CalibrationDataReader):
    def __init__(self, inputs: Feeds) -> None:
        self._inputs, self._rest = inputs, iter(inputs)

    def __len__(self) -> int:
        return len(self._inputs)

    def set_range(self, start_index: int, end_index: int) -> None:
        self._rest = iter(self._inputs[start_index:end_index])

    def get_next(self) -> dict[str, np.ndarray] | None:
        return next(self._rest, None)


def their_models(task: Task, scheme: str, folder: Path) -> Iterator[tuple[str, Path]]:
    """Each setting's name, with its file. All have its pre-processing and a scale per channel."""
    source, path = folder / "processed.onnx", folder / "theirs.onnx"
    theirs.quant_pre_process(task.model, source, auto_merge=True)
    for ops in (None, LAYERS):
        options = {"per_channel": True, "op_types_to_quantize": ops}
        which = "layers only" if ops else "all operators"
        if scheme == "dynamic":
            theirs.quantize_dynamic(source, path, **options)
            yield which, path
            continue
        extras = {"MatMulConstBOnly": True, "OpTypesToExcludeOutputQuantization": ["MatMul", "Gemm"]} if ops else {}
        if len({x.shape for feeds in task.calibration for x in feeds.values()}) > 1:
            extras["CalibStridedMinMax"] = 1  # its histograms take inputs of several shapes only one at a time
        for method in ("MinMax", "Percentile", "Entropy"):
            options |= {"calibrate_method": theirs.CalibrationMethod[method], "quant_format": theirs.QuantFormat.QDQ}
            with contextlib.redirect_stdout(io.StringIO()):
                theirs.quantize_static(source, path, Reader(task.calibration), extra_options=extras, **options)
            yield f"{method}, {which}", path


def _score(task: Task, expected: Runs, actual: Runs) -> Score:
    return Score(snr(expected, actual), task.accuracy and task.accuracy(actual))


def their_scores(task: Task, scheme: str, expected: Runs, folder: Path) -> list[tuple[Score, str]]:
    """With each setting's name. With its optimizer off its integer sums cannot saturate, so it is run both ways."""
    return [
        (_score(task, expected, in_onnx_runtime(path, task.held_out, optimized)), name)
        for name, path in their_models(task, scheme, folder)
        for optimized in (True, False)
    ]


def in_strop(task: Task, graph: strop.Graph, expected: Runs) -> Score:
    session = strop.Session(graph)
    return _score(task, expected, [list(session.run(feeds).values()) for feeds in task.held_out])


def our_scores(task: Task, graph: strop.Graph, expected: Runs, folder: Path) -> list[Score]:
    """In strop, and for the saved files in ONNX Runtime and LiteRT."""
    scores = [in_strop(task, graph, expected)]
    for name, runtime in (("ours.onnx", in_onnx_runtime), ("ours.tflite", in_litert)):
        strop.save(graph, folder / name)
        scores.append(_score(task, expected, runtime(folder / name, task.held_out)))
    return scores


def speedup(task: Task, graph: strop.Graph) -> float:
    sessions = {"float": strop.Session(task.model, threads=1), "quantized": strop.Session(graph, threads=1)}
    seconds = in_turns({name: lambda x=x: x.run(task.held_out[0]) for name, x in sessions.items()}, rounds=9)
    return float(np.median(np.divide(seconds["float"], seconds["quantized"])))
