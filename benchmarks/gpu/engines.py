"""Each engine on a GPU. A run starts from NumPy arrays and ends with them, so its time includes the transfers."""

import json
import os
import re
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np

from benchmarks.cases import Case
from benchmarks.engines import Runner, onnx_runtime_runner

EVERY_NODE = "every node"
_VIEWS = {"Reshape", "Squeeze", "Unsqueeze", "Flatten", "Identity", "Shape"}  # ONNX Runtime moves no data for these


@dataclass(frozen=True)
class Settings:
    device: str
    adapter: str  # its name
    precision: str


@dataclass
class Counts:
    """Of one run after the first. None where the engine does not tell."""

    dispatches: int | None = None
    transferred: int | None = None  # bytes, to and from the device
    traffic: int | None = None  # bytes that kernels read and write
    on_cpu: str = ""  # what the engine leaves there


# An engine takes the file that its process's standard error goes to. It gives a runner, and a way to count a run.
Opened = tuple[Runner, Callable[[], Counts]]


def strop(case: Case, settings: Settings, log: Path) -> Opened:
    from strop import Session
    from strop.runtime.cache import Cache
    from strop.runtime.gpu.runner import GpuRunner

    with mock.patch.object(Cache, "load", return_value=None):  # a cached program has no steps. Tunings are still kept
        session = Session(case.path, device=settings.device, precision=settings.precision)
    feeds = {spec.name: x for spec, x in zip(session.inputs, case.inputs, strict=True)}

    def count() -> Counts:
        dispatches, transfers, traffic, run_stage = [], [], [], GpuRunner._run_stage

        def counted(runner: GpuRunner, number: int, stage: Any, run: Any) -> Any:
            plan = run_stage(runner, number, stage, run)
            calls = [call for submission in plan.submissions for call in submission.calls]
            dispatches.extend(calls)
            transfers.extend(plan.value(x.type.size) * x.type.dtype.itemsize for x in stage.uploads + stage.downloads)
            traffic.extend(plan.value(runner.program.steps[x].traffic) for x in {call.dispatch.step for call in calls})
            return plan

        with mock.patch.object(GpuRunner, "_run_stage", counted):
            session.run(feeds)
        on_cpu = "some nodes" if "cpu" in session.devices else ""
        return Counts(len(dispatches), sum(transfers), sum(traffic), on_cpu if dispatches else EVERY_NODE)

    return lambda: list(session.run(feeds).values()), count


def onnx_runtime(case: Case, settings: Settings, log: Path) -> Opened:
    os.environ["ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER"] = "1"
    import onnxruntime
    import onnxruntime_ep_webgpu as plugin

    def devices() -> list[Any]:
        return [x for x in onnxruntime.get_ep_devices() if x.ep_name == plugin.get_ep_name()]

    def session(**attributes: object) -> Any:
        options = onnxruntime.SessionOptions()
        for name, value in attributes.items():
            setattr(options, name, value)
        options.add_provider_for_devices(devices()[:1], {})
        opened = onnxruntime.InferenceSession(case.path, options)
        opened.disable_fallback()
        if plugin.get_ep_name() not in opened.get_providers():
            raise RuntimeError("its WebGPU provider did not start")
        return opened

    def count() -> Counts:
        with tempfile.TemporaryDirectory() as folder:
            logged = session(log_severity_level=1, enable_profiling=True, profile_file_prefix=f"{folder}/profile")
            run = onnx_runtime_runner(logged, case.inputs)
            run()
            start, results = log.stat().st_size, run()
            dispatches = log.read_bytes()[start:].count(b'Starting program "')
            events = json.loads(Path(logged.end_profiling()).read_text(encoding="utf-8"))
        began = max(x["ts"] for x in events if x["name"] == "model_run")
        nodes = [x["args"] for x in events if x["name"].endswith("_kernel_time") and x["ts"] >= began]
        copies = [x for x in nodes if x["op_name"].startswith("Memcpy")]
        others = [x for x in nodes if not x["op_name"].startswith("Memcpy")]
        on_gpu = [x for x in others if x["provider"] == plugin.get_ep_name()]
        transferred = sum(x.nbytes for x in [*case.inputs, *results]) + sum(int(x["output_size"]) for x in copies)
        on_cpu = f"{len(others) - len(on_gpu)} of {len(others)} nodes" if on_gpu != others else ""
        return Counts(dispatches, transferred, sum(map(_traffic, on_gpu)), on_cpu if on_gpu else EVERY_NODE)

    if not devices():
        onnxruntime.register_execution_provider_library("webgpu", plugin.get_library_path())
    return onnx_runtime_runner(session(log_severity_level=3), case.inputs), count


def _traffic(node: dict[str, Any]) -> int:
    """As for strop, a table that is looked up counts only as far as the result is large."""
    read, written = int(node["activation_size"]) + int(node["parameter_size"]), int(node["output_size"])
    if node["op_name"] in _VIEWS:
        return 0
    return written + (min(read, written) if node["op_name"].startswith(("Gather", "Slice")) else read)


def litert(case: Case, settings: Settings, log: Path) -> Opened:
    from ai_edge_litert.compiled_model import CompiledModel
    from ai_edge_litert.options import GpuOptions, HardwareAccelerator, Options

    gpu = GpuOptions(enforce_f32=settings.precision == "float32")
    options = Options(HardwareAccelerator.GPU | HardwareAccelerator.CPU, gpu_options=gpu)
    start, model = log.stat().st_size, CompiledModel.from_file(str(case.path), options=options)
    said = log.read_bytes()[start:].decode(errors="replace")
    if (chosen := re.search(r"Selected adapter: (.*), arch=", said)) and chosen[1] != settings.adapter:
        raise RuntimeError(f"it chose another adapter, {chosen[1]}")
    input_order, output_order = _litert_order(case.path, model.get_signature_by_index(0))
    feeds = [case.inputs[i] for i in input_order]
    for i, (buffer, x) in enumerate(zip(model.create_input_buffers(0), feeds, strict=True)):
        if tuple(buffer.get_tensor_details()["shape"]) != x.shape:
            model.resize_input_tensor(i, x.shape)
    inputs, outputs = model.create_input_buffers(0), model.create_output_buffers(0)
    wanted = [outputs[i] for i in np.argsort(output_order)]

    def run() -> list[np.ndarray]:
        for buffer, x in zip(inputs, feeds, strict=True):
            buffer.write(x)
        model.run_by_index(0, inputs, outputs)
        return [y.read(x.size, x.dtype).reshape(x.shape) for y, x in zip(wanted, case.expected, strict=True)]

    if "Initializing WebGPU-based API" not in said:
        return run, lambda: Counts(on_cpu=EVERY_NODE)
    return run, lambda: Counts(on_cpu="" if model.is_fully_accelerated() else "some nodes")


def _litert_order(path: Path, signature: dict[str, Any]) -> tuple[list[int], list[int]]:
    """The place in the file of each input and each output of a signature, which has an order of its own."""
    from ai_edge_litert.interpreter import Interpreter

    interpreter = Interpreter(str(path))
    named = interpreter.get_signature_runner(signature["key"]) if interpreter.get_signature_list() else None

    def places(names: list[str], method: str) -> list[int]:
        in_file = getattr(interpreter, method)()
        by_name = getattr(named, method)() if named else {x["name"]: x for x in in_file}
        return [[x["index"] for x in in_file].index(by_name[name]["index"]) for name in names]

    return places(signature["inputs"], "get_input_details"), places(signature["outputs"], "get_output_details")


def pytorch(case: Case, settings: Settings, log: Path) -> Opened:
    """The same architecture with other weights, in eager mode. It is there for scale, and its answer is not checked."""
    import torch
    import transformers

    if case.path.name.startswith("resnet50"):
        model = transformers.ResNetForImageClassification(transformers.ResNetConfig(num_labels=1000))
    elif case.path.name.startswith("mobilenet_v2"):
        config = transformers.MobileNetV2Config(num_labels=1000, tf_padding=False)
        model = transformers.MobileNetV2ForImageClassification(config)
    else:
        sizes = {"hidden_size": 384, "num_hidden_layers": 6, "num_attention_heads": 12, "intermediate_size": 1536}
        model = transformers.BertModel(transformers.BertConfig(**sizes), add_pooling_layer=False)
    model = model.eval().to("cuda", dtype := getattr(torch, settings.precision))
    torch.backends.cudnn.benchmark, torch.backends.cudnn.allow_tf32 = True, False
    inputs = [torch.tensor(x) for x in case.inputs]

    @torch.inference_mode()
    def run() -> list[np.ndarray]:
        result = model(*(x.to("cuda", dtype if x.is_floating_point() else x.dtype) for x in inputs))
        return [result[0].cpu().numpy()]

    return run, Counts


def has_cuda() -> bool:
    import torch

    return torch.cuda.is_available()


ENGINES = {"strop": strop, "ONNX Runtime": onnx_runtime, "LiteRT": litert, "PyTorch": pytorch}
PEERS = {".onnx": "ONNX Runtime", ".tflite": "LiteRT"}
IN_PYTORCH = re.compile(r"resnet50|mobilenet_v2(_batch_16)?|minilm(_\d+_tokens)?")  # the names of models
