"""The models that can be raced, and named sets of them."""

import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import onnx
from huggingface_hub import hf_hub_download

from benchmarks import engines, exporting, networks
from benchmarks.cases import Case, judged_by_onnx_runtime, manifest, recorded, relative_error

_TRANSFORMERS = [*exporting.TRANSFORMERS, "onnx/minilm.onnx", "minilm_16_sentences"]
_FLOAT = [
    "resnet50",
    "mobilenet_v2",
    "onnx/ultraface_rfb_320.onnx",
    "onnx/yunet_n_dynamic.onnx",
    "tflite/mediapipe_face_detection_short_range.tflite",
    "tflite/mediapipe_hand_landmark_lite.tflite",
    "onnx/ch_PP-OCRv4_det_infer.onnx",
    "onnx/ch_PP-OCRv4_rec_infer.onnx",
    "piper",
]
_QUANTIZED = [
    "tflite/coral_mobilenet_v2_1.0_224_quant.tflite",
    "tflite/coral_tf2_mobilenet_v2_1.0_224_ptq.tflite",
    "onnx/minilm_int8.onnx",
    *exporting.QUANTIZED,
]
_TINY = [
    "tflite/mlperf_resnet8_fp32.tflite",
    "tflite/mlperf_vww_fp32.tflite",
    "onnx/silero_vad.onnx",
    "tflite/mlperf_ad01_int8.tflite",
    "tflite/mlperf_kws_int8.tflite",
    "tflite/mlperf_resnet8_int8.tflite",
    "tflite/mlperf_vww_int8.tflite",
]
SUITES = {
    "transformers": _TRANSFORMERS,
    "float": _FLOAT,
    "quantized": _QUANTIZED,
    "tiny": _TINY,
    "full": [*_TRANSFORMERS, *_FLOAT, *_QUANTIZED, *_TINY],
    "sizes": ["one_operator", "minilm_16_tokens", "minilm_512_tokens", "mobilenet_v2_batch_16", "matmul_1024"],
}
# Those of `full` that need no exporting and no other engine's quantizer.
SUITES["ready"] = [name for name in SUITES["full"] if "/" in name or name in ("resnet50", "mobilenet_v2")]
_VOICE = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"


def is_transformer(name: str) -> bool:
    """Whether the model of this short name is a float transformer."""
    return name in map(short_name, _TRANSFORMERS) or name.endswith(("_tokens", "_token"))


def built(build: Callable[[tuple[int, ...]], onnx.ModelProto], *shape: int) -> Case:
    image = np.random.default_rng(1).standard_normal(shape, np.float32)
    return judged_by_onnx_runtime(networks.saved(build, shape), [image])


def _minilm(folder: Path, tokens: int) -> Case:
    ids = np.random.default_rng(1).integers(1000, 30000, (1, tokens), np.int64)
    return judged_by_onnx_runtime(recorded(folder, "onnx/minilm.onnx").path, [ids, np.ones_like(ids), ids * 0])


def _sentences(folder: Path) -> Case:
    """A batch that is padded to its longest sentence, of 30 tokens."""
    random = np.random.default_rng(1)
    mask = (np.arange(30) < np.append(random.integers(8, 30, 15), 30)[:, None]).astype(np.int64)
    ids = random.integers(1000, 30000, mask.shape, np.int64) * mask
    return judged_by_onnx_runtime(recorded(folder, "onnx/minilm.onnx").path, [ids, mask, ids * 0])


def _piper() -> Case:
    """About a second of speech, with the voice's noise turned off."""
    phonemes = np.zeros((1, 41), np.int64)
    phonemes[0, ::2] = np.random.default_rng(1).integers(14, 38, 21)
    inputs = [phonemes, np.array([41], np.int64), np.float32([0, 1, 0])]
    return judged_by_onnx_runtime(Path(hf_hub_download("rhasspy/piper-voices", _VOICE)), inputs, tolerance=2e-3)


def _exported(folder: Path) -> Case:
    """A quantized model may be twice as far from its float source as it is on its quantizer's own engine."""
    (path,) = (path for path in folder.glob("model.*") if path.suffix != ".bin")
    inputs = list(np.load(folder / "inputs.npz").values())
    if not (folder / "float.npz").exists():
        return judged_by_onnx_runtime(path, inputs)
    case = Case(path, inputs, list(np.load(folder / "float.npz").values()), [])
    own = {".onnx": engines.onnx_runtime, ".xml": engines.openvino, ".tflite": engines.litert}[path.suffix](case, 1)
    worst = max(map(relative_error, own(), case.expected))
    return replace(case, rules=[{"tolerance": 2 * worst}] * len(case.expected))


def _next_token(path: Path) -> Case:
    """One step of generating text, after 64 tokens, with the file that examples/export_distilgpt2.py writes."""
    random = np.random.default_rng(1)
    past = [random.standard_normal((1, 12, 64, 64), np.float32) for _ in range(12)]
    return judged_by_onnx_runtime(path, [np.array([[464]], np.int64), *past])


def available() -> dict[str, Callable[[], Case]]:
    cases: dict[str, Callable[[], Case]] = {
        "resnet50": partial(built, networks.resnet50, 1, 3, 224, 224),
        "mobilenet_v2": partial(built, networks.mobilenet_v2, 1, 3, 224, 224),
        "mobilenet_v2_batch_16": partial(built, networks.mobilenet_v2, 16, 3, 224, 224),
        "matmul_1024": partial(built, networks.matmul, 1024, 1024),
        "one_operator": partial(built, networks.one_operator, 1, 16),
        "piper": _piper,
    }
    for name in (*exporting.TRANSFORMERS, *exporting.QUANTIZED, "resnet18"):
        if exporting.folder_of(name).exists():
            cases[name] = partial(_exported, exporting.folder_of(name))
    if "STROP_TEST_MODELS" in os.environ:
        folder = Path(os.environ["STROP_TEST_MODELS"])
        cases |= {name: partial(recorded, folder, name) for name in manifest(folder)}
        cases |= {f"minilm_{tokens}_tokens": partial(_minilm, folder, tokens) for tokens in (16, 512)}
        cases["minilm_16_sentences"] = partial(_sentences, folder)
    if "STROP_DISTILGPT2" in os.environ:
        cases["distilgpt2_token"] = partial(_next_token, Path(os.environ["STROP_DISTILGPT2"]))
    return cases


def select(patterns: Sequence[str]) -> dict[str, Callable[[], Case]]:
    """A pattern is a suite, a model's name, or a part of some names. A model that is not there is a LookupError."""
    cases, names = available(), list[str]()
    for pattern in patterns:
        exact = [name for name in cases if pattern in (name, short_name(name))]
        names += SUITES.get(pattern) or exact or [name for name in cases if pattern in name] or [pattern]
    if missing := [name for name in names if name not in cases]:
        sources = "the folder in STROP_TEST_MODELS, and from `python-zoo -m benchmarks.exporting`"
        raise LookupError(f"no model is named {missing[0]!r}. Real models come from {sources}")
    return {short_name(name): cases[name] for name in names}


def short_name(name: str) -> str:
    return Path(name).stem
