"""Models that their makers' own tools export or quantize. `python-zoo -m benchmarks.exporting` writes them once.

Each is a folder in the user's cache, with the model and its `inputs.npz`. A quantized one also has `float.npz`, the
outputs of the model that it was made from.
"""

from pathlib import Path

import platformdirs

TRANSFORMERS = ("dinov2_small", "vit_base", "whisper_tiny_encoder", "wav2vec2_base", "detr_resnet50", "smollm2_prompt")
QUANTIZED = (
    "resnet18_int8_ort",
    "resnet18_int8_nncf",
    "resnet18_int8_tflite",
    "mobilenet_v2_int8_ort",
    "mobilenet_v2_int8_nncf",
    "hand_landmark_int8_nncf",
)


def folder_of(name: str) -> Path:
    return platformdirs.user_cache_path("strop-benchmarks") / name
