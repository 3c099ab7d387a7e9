"""Float models put through ONNX Runtime's, NNCF's and LiteRT's quantizers, with a scale for each channel."""

import os
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import nncf
import numpy as np
import onnx
import openvino
from ai_edge_litert.interpreter import Interpreter
from ai_edge_quantizer import quantizer, recipe
from onnxruntime import quantization

import strop
from benchmarks import networks
from benchmarks.exporting import folder_of, pictures

_SAMPLES = 16
Source = Callable[[], tuple[Path, list[np.ndarray]]]  # a float model, and inputs to calibrate on


def _resnet18() -> tuple[Path, list[np.ndarray]]:
    return folder_of("resnet18") / "model.onnx", pictures.normalised(_SAMPLES)


def _mobilenet_v2() -> tuple[Path, list[np.ndarray]]:
    return networks.saved(networks.mobilenet_v2, (1, 3, 224, 224)), pictures.normalised(_SAMPLES)


def _hand_landmark() -> tuple[Path, list[np.ndarray]]:
    path = Path(os.environ["STROP_TEST_MODELS"], "tflite/mediapipe_hand_landmark_lite.tflite")
    return path, pictures.crops(_SAMPLES, 224, 224)


def _by_onnx_runtime(path: Path, samples: list[np.ndarray], folder: Path) -> None:
    name = onnx.load(path).graph.input[0].name
    reader = SimpleNamespace(get_next=partial(next, ({name: x} for x in samples), None))
    quantization.quant_pre_process(path, prepared := folder / "prepared.onnx", skip_symbolic_shape=True)
    # Unsigned activations are what ONNX Runtime is fastest with on x86.
    types = {"activation_type": quantization.QuantType.QUInt8, "weight_type": quantization.QuantType.QInt8}
    quantization.quantize_static(prepared, folder / "model.onnx", reader, per_channel=True, **types)
    prepared.unlink()


def _by_nncf(path: Path, samples: list[np.ndarray], folder: Path) -> None:
    model = nncf.quantize(openvino.Core().read_model(path), nncf.Dataset(samples), subset_size=len(samples))
    openvino.save_model(model, folder / "model.xml", compress_to_fp16=False)


def _by_litert(path: Path, samples: list[np.ndarray], folder: Path) -> None:
    """strop writes the float TFLite file, which keeps TensorFlow out of this."""
    graph = strop.load(path)
    strop.save(replace(graph, metadata={"signatures": "serving_default"}), source := folder / "float.tflite")
    ((signature, ends),) = Interpreter(str(source)).get_signature_list().items()
    job = quantizer.Quantizer(str(source), recipe.static_wi8_ai8())
    for end in ("INPUT", "OUTPUT"):  # these stay float
        job.update_quantization_recipe(".*", end, algorithm_key="no_quantize")
    ranges = job.calibrate({signature: [{ends["inputs"][0]: x} for x in samples]})
    job.quantize(ranges).export_model(str(folder / "model.tflite"))
    source.unlink()


def _make(source: Source, quantize: Callable[[Path, list[np.ndarray], Path], None], folder: Path) -> None:
    path, samples = source()
    quantize(path, samples, folder)
    exact = openvino.Core().compile_model(path, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    np.savez(folder / "inputs.npz", samples[0])
    np.savez(folder / "float.npz", *exact(samples[0]).to_tuple())


MAKERS: dict[str, Callable[[Path], None]] = {
    "resnet18_int8_ort": partial(_make, _resnet18, _by_onnx_runtime),
    "resnet18_int8_nncf": partial(_make, _resnet18, _by_nncf),
    "resnet18_int8_tflite": partial(_make, _resnet18, _by_litert),
    "mobilenet_v2_int8_ort": partial(_make, _mobilenet_v2, _by_onnx_runtime),
    "mobilenet_v2_int8_nncf": partial(_make, _mobilenet_v2, _by_nncf),
    "hand_landmark_int8_nncf": partial(_make, _hand_landmark, _by_nncf),
}
