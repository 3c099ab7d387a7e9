"""Each engine at its best settings, as a function that runs one case through the engine's Python API."""

import statistics
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from benchmarks.cases import Case
from benchmarks.timing import in_turns

Runner = Callable[[], list[np.ndarray]]


def strop(case: Case, threads: int) -> Runner:
    from strop import Session

    session = Session(case.path, threads=threads)
    feeds = {spec.name: x for spec, x in zip(session.inputs, case.inputs, strict=True)}
    return lambda: list(session.run(feeds).values())


def onnx_runtime(case: Case, threads: int) -> Runner:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_ALL
    options.intra_op_num_threads, options.inter_op_num_threads, options.log_severity_level = threads, 1, 3
    session = onnxruntime.InferenceSession(case.path, options, providers=["CPUExecutionProvider"])
    return onnx_runtime_runner(session, case.inputs)


def onnx_runtime_runner(session: Any, inputs: Sequence[np.ndarray]) -> Runner:
    feeds = {spec.name: x for spec, x in zip(session.get_inputs(), inputs, strict=True)}
    names = [spec.name for spec in session.get_outputs()]
    return lambda: session.run(names, feeds)


def openvino(case: Case, threads: int) -> Runner:
    """Pinning its threads, as it does by default, can cost it dearly on a shared machine. So both ways are tried."""
    runners = {"pinned": _openvino(case, threads, pinned=True), "free": _openvino(case, threads, pinned=False)}
    seconds = in_turns(runners, rounds=3)
    return runners[min(seconds, key=lambda name: statistics.median(seconds[name]))]


def _openvino(case: Case, threads: int, *, pinned: bool) -> Runner:
    import openvino

    settings = {
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_PRECISION_HINT": "f32",  # or else it computes in 16 bits on CPUs that can
        "INFERENCE_NUM_THREADS": threads,
        "ENABLE_CPU_PINNING": pinned,
    }
    request = openvino.Core().compile_model(case.path, "CPU", settings).create_infer_request()
    return lambda: list(request.infer(case.inputs, share_inputs=True, share_outputs=True).to_tuple())


def litert(case: Case, threads: int) -> Runner:
    from ai_edge_litert.interpreter import Interpreter

    interpreter = Interpreter(str(case.path), num_threads=threads)  # with XNNPACK, its default delegate
    for detail, x in zip(interpreter.get_input_details(), case.inputs, strict=True):
        if tuple(detail["shape"]) != x.shape:
            interpreter.resize_tensor_input(detail["index"], x.shape)
    return litert_runner(interpreter, case.inputs)


def litert_runner(interpreter: Any, inputs: Sequence[np.ndarray]) -> Runner:
    interpreter.allocate_tensors()
    feeds = [(detail["index"], x) for detail, x in zip(interpreter.get_input_details(), inputs, strict=True)]
    outputs = [detail["index"] for detail in interpreter.get_output_details()]

    def run() -> list[np.ndarray]:
        for index, x in feeds:
            interpreter.set_tensor(index, x)
        interpreter.invoke()
        return [interpreter.get_tensor(index) for index in outputs]

    return run


# By name: how to open a case, and the files that the engine reads.
ENGINES: dict[str, tuple[Callable[[Case, int], Runner], tuple[str, ...]]] = {
    "strop": (strop, (".onnx", ".tflite", ".xml")),
    "ONNX Runtime": (onnx_runtime, (".onnx",)),
    "OpenVINO": (openvino, (".onnx", ".tflite", ".xml")),
    "LiteRT": (litert, (".tflite",)),
}
