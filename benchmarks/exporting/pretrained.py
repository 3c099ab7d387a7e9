"""Models of the transformers library, exported to ONNX with their sizes left free."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

from benchmarks.exporting.pictures import normalised

_BATCH, _SEQUENCE = {0: "batch"}, {0: "batch", 1: "length"}


class _ByPosition(torch.nn.Module):
    def __init__(self, model: Any, inputs: list[str], outputs: list[str], options: dict[str, Any]) -> None:
        super().__init__()
        self.model, self.inputs, self.outputs, self.options = model, inputs, outputs, options

    def forward(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        results = self.model(**dict(zip(self.inputs, tensors, strict=True)), **self.options)
        return tuple(results[name] for name in self.outputs)


def _export(
    folder: Path, model: Any, feeds: dict[str, np.ndarray], free: dict[int, str], outputs: list[str], **options: Any
) -> None:
    torch.onnx.export(
        _ByPosition(model, list(feeds), outputs, options).eval(),
        tuple(map(torch.from_numpy, feeds.values())),
        folder / "model.onnx",
        input_names=list(feeds),
        output_names=outputs,
        dynamic_axes=dict.fromkeys(feeds, free),
        opset_version=17,
        dynamo=False,
    )
    np.savez(folder / "inputs.npz", *feeds.values())


def dinov2_small(folder: Path) -> None:
    model = transformers.AutoModel.from_pretrained("facebook/dinov2-small")
    _export(folder, model, {"pixel_values": normalised(1)[0]}, _BATCH, ["last_hidden_state"])


def vit_base(folder: Path) -> None:
    model = transformers.AutoModelForImageClassification.from_pretrained("google/vit-base-patch16-224")
    _export(folder, model, {"pixel_values": normalised(1)[0]}, _BATCH, ["logits"])


def whisper_tiny_encoder(folder: Path) -> None:
    model = transformers.AutoModel.from_pretrained("openai/whisper-tiny").encoder
    features = np.random.default_rng(0).normal(0, 0.4, (1, 80, 3000)).astype(np.float32)
    _export(folder, model, {"input_features": features}, _BATCH, ["last_hidden_state"])


def wav2vec2_base(folder: Path) -> None:
    """Two seconds of sound."""
    model = transformers.AutoModelForCTC.from_pretrained("facebook/wav2vec2-base-960h")
    sound = np.random.default_rng(0).standard_normal((1, 32000), np.float32)
    _export(folder, model, {"input_values": sound}, _SEQUENCE, ["logits"])


def detr_resnet50(folder: Path) -> None:
    """With the library's own ResNet-50 as its backbone, since the published one needs timm and torchvision."""
    backbone = transformers.AutoBackbone.from_pretrained("microsoft/resnet-50", out_indices=[1, 2, 3, 4])
    config = transformers.DetrConfig(backbone_config=backbone.config, num_labels=91)
    model = transformers.DetrForObjectDetection.from_pretrained("facebook/detr-resnet-50", config=config)
    model.model.backbone.model.load_state_dict(backbone.state_dict())
    free = {0: "batch", 2: "height", 3: "width"}
    _export(folder, model, {"pixel_values": normalised(1, 384, 512)[0]}, free, ["logits", "pred_boxes"])


def smollm2_prompt(folder: Path) -> None:
    """A prompt of 128 tokens, with the logits of every one."""
    model = transformers.AutoModelForCausalLM.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct", dtype="float32")
    ids = np.random.default_rng(0).integers(100, 40000, (1, 128))
    _export(
        folder, model, {"input_ids": ids, "attention_mask": np.ones_like(ids)}, _SEQUENCE, ["logits"], use_cache=False
    )


def resnet18(folder: Path) -> None:
    """With fixed sizes, since it is also written as TFLite."""
    model = transformers.AutoModelForImageClassification.from_pretrained("microsoft/resnet-18")
    _export(folder, model, {"pixel_values": normalised(1)[0]}, {}, ["logits"])


MAKERS: dict[str, Callable[[Path], None]] = {
    make.__name__: make
    for make in (dinov2_small, vit_base, whisper_tiny_encoder, wav2vec2_base, detr_resnet50, smollm2_prompt, resnet18)
}
