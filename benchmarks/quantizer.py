"""Compares strop's quantizer with onnxruntime.quantization, on inputs that neither has calibrated on.

    python -m benchmarks.quantizer [resnet18] [ultraface] [minilm]

It needs STROP_TEST_MODELS and the Hugging Face hub. A figure is the signal-to-noise ratio of the worst output against
the float model, over all held-out inputs. ONNX Runtime gets the best of several settings, chosen on those very inputs.
"""

import contextlib
import io
import itertools
import logging
import os
import re
import runpy
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, replace
from importlib.resources import files
from pathlib import Path
from unittest import mock

import numpy as np
import onnxruntime
from ai_edge_litert.interpreter import Interpreter
from huggingface_hub import hf_hub_download
from onnxruntime import quantization as theirs
from PIL import Image
from tokenizers import Tokenizer

import strop
from benchmarks.timing import in_turns

Feeds = list[dict[str, np.ndarray]]
COUNT = 32  # of calibration inputs, and of held-out ones
LAYERS = ["Conv", "Gemm", "MatMul"]


@dataclass
class Task:
    model: Path
    calibration: Feeds
    held_out: Feeds
    schemes: tuple[str, ...] = ("int8",)


def crops(models: Path, size: tuple[int, int]) -> Iterator[list[np.ndarray]]:
    """Seeded crops of four photos to calibrate on, then of three others."""
    own, sklearn = models / "inputs", files("sklearn.datasets.images")
    first = [own / "cat_720p.jpg", own / "hot_dog.jpg", own / "owl.jpg", sklearn / "china.jpg"]
    random = np.random.default_rng(0)
    for paths in (first, [own / "grace_hopper.bmp", own / "parrot.jpg", sklearn / "flower.jpg"]):
        pictures = []
        for photo in itertools.islice(itertools.cycle(Image.open(path).convert("RGB") for path in paths), COUNT):
            sides = random.uniform(0.5, 1, 2) * photo.size
            corner = random.random(2) * (photo.size - sides)
            pictures.append(np.asarray(photo.resize(size, box=(*corner, *(corner + sides))))[None])
        yield pictures


def resnet18(models: Path, folder: Path) -> Task:
    """The example's network, up to its logits."""
    with mock.patch("sys.argv", ["", models / "inputs/owl.jpg"]), contextlib.redirect_stdout(io.StringIO()):
        graph = runpy.run_path(str(Path(__file__).parents[1] / "examples/resnet18.py"))["b"].graph()
    strop.save(replace(graph, results=graph.results[0].operands), folder / "float.onnx")
    return Task(folder / "float.onnx", *([{"pixels": x} for x in part] for part in crops(models, (224, 224))))


def ultraface(models: Path, folder: Path) -> Task:
    """ONNX has scales per channel only from opset 13 on, so both start from a copy that has been brought there."""
    strop.save(strop.load(models / "onnx/ultraface_rfb_320.onnx"), folder / "float.onnx")
    parts = crops(models, (320, 240))
    feeds = ([{"input": (x.transpose(0, 3, 1, 2).astype(np.float32, "C") - 127) / 128} for x in part] for part in parts)
    return Task(folder / "float.onnx", *feeds)


def minilm(models: Path, folder: Path) -> Task:
    """The sentences are from the descriptions of scikit-learn's data sets, half of the files for each part."""
    import onnx

    repository = "Xenova/all-MiniLM-L6-v2"
    model = onnx.load(hf_hub_download(repository, "onnx/model.onnx"))
    onnx.save(
        onnx.version_converter.convert_version(model, max(model.opset_import[0].version, 13)), folder / "float.onnx"
    )
    tokenizer = Tokenizer.from_file(hf_hub_download(repository, "tokenizer.json")).compile()
    pages = sorted((x for x in files("sklearn.datasets.descr").iterdir() if x.name.endswith(".rst")), key=str)
    parts = []
    for half in (pages[::2], pages[1::2]):
        text = " ".join(" ".join(page.read_text("utf-8") for page in half).split())
        ids = [tokenizer.encode(x).ids for x in re.findall(r"[A-Z][a-z]* [\w ,()'-]{30,200}\.", text)[:COUNT]]
        rows = [np.trim_zeros(np.array(row, np.int64))[None] for row in ids]
        parts.append([{"input_ids": x, "attention_mask": np.ones_like(x), "token_type_ids": 0 * x} for x in rows])
    return Task(folder / "float.onnx", *parts, schemes=("int8", "dynamic"))


def in_onnx_runtime(path: Path, inputs: Feeds, optimized: bool = True) -> list[list[np.ndarray]]:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    if not optimized:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    return [session.run(None, feeds) for feeds in inputs]


def in_litert(path: Path, inputs: Feeds) -> list[list[np.ndarray]]:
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


def snr(expected: list[list[np.ndarray]], actual: list[list[np.ndarray]]) -> float:
    def joined(runs: list[list[np.ndarray]]) -> list[np.ndarray]:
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


def their_best(task: Task, scheme: str, folder: Path) -> tuple[float, str]:
    """With its optimizer off its integer sums cannot saturate, so it is run both ways."""
    expected = in_onnx_runtime(task.model, task.held_out)
    return max(
        (snr(expected, in_onnx_runtime(path, task.held_out, optimized)), name)
        for name, path in their_models(task, scheme, folder)
        for optimized in (True, False)
    )


def ours(task: Task, scheme: str, folder: Path) -> tuple[strop.Graph, list[float]]:
    """With the default options. The figures are for strop, and for the saved files in ONNX Runtime and LiteRT."""
    graph = strop.quantize(strop.load(task.model), task.calibration, scheme=scheme)
    session, results = strop.Session(graph), []
    results.append([list(session.run(feeds).values()) for feeds in task.held_out])
    for name, runtime in (("ours.onnx", in_onnx_runtime), ("ours.tflite", in_litert)):
        strop.save(graph, folder / name)
        results.append(runtime(folder / name, task.held_out))
    expected = in_onnx_runtime(task.model, task.held_out)
    return graph, [snr(expected, actual) for actual in results]


def speedup(task: Task, graph: strop.Graph) -> float:
    sessions = {"float": strop.Session(task.model, threads=1), "quantized": strop.Session(graph, threads=1)}
    seconds = in_turns({name: lambda x=x: x.run(task.held_out[0]) for name, x in sessions.items()}, rounds=9)
    return float(np.median(np.divide(seconds["float"], seconds["quantized"])))


TASKS = {task.__name__: task for task in (resnet18, ultraface, minilm)}


def main(names: list[str]) -> None:
    logging.disable(logging.WARNING)
    print(
        "| model | scheme | strop | its ONNX in ONNX Runtime | its TFLite in LiteRT | ONNX Runtime's best | speed-up |"
    )
    print("|---" * 7 + "|")
    for name in names or TASKS:
        with tempfile.TemporaryDirectory() as temporary:
            task = TASKS[name](Path(os.environ["STROP_TEST_MODELS"]), folder := Path(temporary))
            for scheme in task.schemes:
                (graph, figures), (best, setting) = ours(task, scheme, folder), their_best(task, scheme, folder)
                cells = [*(f"{x:.1f}" for x in figures), f"{best:.1f} ({setting})", f"{speedup(task, graph):.2f}×"]
                print(f"| {name} | {scheme} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
