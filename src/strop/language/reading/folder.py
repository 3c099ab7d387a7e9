"""A Hugging Face folder: config.json, weights in safetensors files, and the tokenizer's files."""

import os
import re
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from strop.errors import ModelError, UnsupportedError
from strop.files import limits
from strop.files.containment import real
from strop.files.locations import NoSuchFile, sibling
from strop.files.model_file import LFS_ADVICE, LFS_POINTER, ModelFile
from strop.files.safetensors import read_table
from strop.files.tensors import json_object
from strop.language.architecture import Blocks, Weights
from strop.language.reading import tokenizer_json
from strop.language.reading.config import describe, text_config
from strop.language.reading.settings import Settings, is_whole
from strop.language.reading.weights import Tensors
from strop.language.vocabulary import Vocabulary

CONFIG, WEIGHTS, INDEX = "config.json", "model.safetensors", "model.safetensors.index.json"
SMALL_FILES = [INDEX, "generation_config.json", "chat_template.jinja", "chat_template.json"]
SMALL_FILES += ["tokenizer.json", "tokenizer_config.json", "special_tokens_map.json"]

_LAYER = {
    "attention_norm": "input_layernorm",
    "feed_forward_norm": "post_attention_layernorm",
    **{part: f"self_attn.{part}" for part in ("q_norm", "k_norm")},
    **{part: f"self_attn.{part}_proj" for part in ("q", "k", "v", "qkv", "o")},
    **{part: f"mlp.{part}_proj" for part in ("gate", "up", "gate_up", "down")},
}
_WITH_POST_NORMS = {
    "post_attention_norm": "post_attention_layernorm",
    "feed_forward_norm": "pre_feedforward_layernorm",
    "post_feed_forward_norm": "post_feedforward_layernorm",
}
_NOT_NEEDED = r"(model\.)?(vision_tower|multi_modal_projector)\.|.*\.rotary_emb\.inv_freq$"
_SAMPLING = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")


class FolderSettings:
    """All that a folder says beside the model itself."""

    def __init__(self, anchor: Path) -> None:
        """`anchor` is the path of one of its files."""
        self._folder, self._anchor = real(anchor.parent), ModelFile.open(anchor)
        self._config = self._text_config = self._settings(CONFIG)

    def _has(self, name: str) -> bool:
        return os.path.lexists(self._folder / name)

    def _bytes(self, name: str) -> memoryview:
        contents = self._anchor.peek(name)
        limits.HEADER.check(contents.size, f"the size of {name}")
        if re.match(LFS_POINTER, contents.head(512)):
            raise ModelError(f"its file {name!r} is {LFS_ADVICE}")
        return contents.data

    def _settings(self, name: str) -> Settings:
        """None at all, if there is no such file."""
        return Settings(json_object(self._bytes(name), name) if self._has(name) else {}, f"{name}'s ")

    @cached_property
    def _tokenizer_config(self) -> Settings:
        return self._settings("tokenizer_config.json")

    @cached_property
    def _generation(self) -> Settings:
        return self._settings("generation_config.json")

    def vocabulary(self) -> Vocabulary:
        if not self._has("tokenizer.json"):
            raise ModelError("it has no tokenizer.json. transformers writes one when it saves a tokenizer")
        stops = [token for config in (self._generation, self._config, self._text_config) for token in _stops(config)]
        spec, older = self._settings("tokenizer.json"), self._settings("special_tokens_map.json")
        return tokenizer_json.read(spec, self._tokenizer_config, older, stops)

    def chat_template(self) -> str | None:
        if self._has("chat_template.jinja"):
            try:
                return str(self._bytes("chat_template.jinja"), "utf-8-sig")
            except UnicodeDecodeError:
                raise ModelError("chat_template.jinja is not in UTF-8") from None
        for config in (self._tokenizer_config, self._settings("chat_template.json")):
            if isinstance(config.get("chat_template"), list):
                named = config.items("chat_template", lambda x: isinstance(x, dict), "objects")
                usual = [entry for entry in named if entry.get("name") == "default"]
                return Settings(usual[0], f"{config.where}chat_template.").text("template") if usual else None
            if config.has("chat_template"):
                return config.text("chat_template")
        return None

    def sampling(self) -> dict[str, float]:
        config = self._generation
        values = {key: config.real(key) for key in _SAMPLING if config.has(key)}
        return values if config.flag("do_sample", True) else values | {"temperature": 0.0}

    def metadata(self) -> dict[str, str]:
        notes = ("model_type", "dtype", "torch_dtype", "transformers_version")
        return {key: value for key in notes if isinstance(value := self._config.get(key), str)}


class Folder(FolderSettings):
    def __init__(self, config: Path, name: str, context: int | None) -> None:
        """`config` is the path of its config.json."""
        super().__init__(config)
        self._family, self._text_config = text_config(self._config)
        self.architecture = describe(self._family, self._text_config, context)
        # The weights stand for the model, since all the fine-tunings of one model have the same config.json.
        self._sharded = self._has(INDEX) and not self._has(WEIGHTS)
        self.file = self._open(INDEX if self._sharded else WEIGHTS)
        self.file.name = name
        self.file.side(CONFIG)
        self._anchor.release()

    def _open(self, name: str) -> ModelFile:
        if not os.path.lexists(path := sibling(self._folder / CONFIG, name)):
            raise NoSuchFile(f"it has no {name}")
        if re.match(LFS_POINTER, self._anchor.peek(name).head(512)):
            raise ModelError(f"its file {name!r} is {LFS_ADVICE}")
        return ModelFile.open(path)

    def weights(self) -> Weights:
        files = {WEIGHTS: self.file.data}
        if self._sharded:
            places = Settings(json_object(self.file.data, INDEX), f"{INDEX}'s ").part("weight_map")
            shards = {places.text(name) for name in places.values if not re.match(_NOT_NEEDED, name)}
            files = {shard: self.file.side(shard) for shard in sorted(shards)}
        tensors = Tensors()
        for name, data in files.items():
            needed = (tensor for tensor in read_table(data, name) if not re.match(_NOT_NEEDED, tensor.name))
            tensors.add((replace(tensor, name=_text_name(tensor.name)) for tensor in needed), data)

        tied = self._text_config.flag("tie_word_embeddings") or self._config.flag("tie_word_embeddings")
        embedding, output = "model.embed_tokens.weight", "lm_head.weight"
        if tied and embedding not in tensors.left and output in tensors.left:  # safetensors keeps either of a pair
            tensors.left[embedding] = tensors.left.pop(output)
        if not tied and output not in tensors.left:
            raise ModelError(f"it lacks the tensor {output!r}, and tie_word_embeddings is not set")
        layer = _LAYER | _WITH_POST_NORMS if self._family.post_norms else _LAYER
        names = {part: f"model.layers.{{}}.{name}" for part, name in layer.items()}
        names |= {"embedding": "model.embed_tokens", "norm": "model.norm", "output": "lm_head"}
        weights = {}
        for name, x in tensors.weights(self.architecture, self._family, names).items():
            if isinstance(x, Blocks):
                raise UnsupportedError(f"a safetensors file cannot hold tensors of the type {x.format}")
            if name.endswith("_bias") and not self._has_bias(name.split(".")[1]):
                raise ModelError(f"it has a bias for {name.removesuffix('_bias')!r}, where {CONFIG} gives it none")
            weights[name] = x + 1 if self._family.gains_from_one and name.endswith("norm") else x
        if tied and "output" in weights and _same_bytes(weights["output"], weights["embedding"]):
            del weights["output"]
        return weights

    def _has_bias(self, part: str) -> bool:
        if self._family.qkv_biases:
            return part in ("q_bias", "k_bias", "v_bias")
        return self._text_config.flag("mlp_bias" if part.startswith(("gate", "up", "down")) else "attention_bias")


def _text_name(name: str) -> str:
    """A tensor's name in a multimodal model, as it would be in the decoder alone."""
    return re.sub(r"^model\.language_model\.", "model.", name.removeprefix("language_model."))


def _same_bytes(x: Any, y: Any) -> bool:
    pieces = zip(np.array_split(x, 64), np.array_split(y, 64), strict=True)  # so that little memory is needed
    return x.dtype == y.dtype and all(a.tobytes() == b.tobytes() for a, b in pieces)


def _stops(config: Settings) -> list[int]:
    if isinstance(config.get("eos_token_id"), list):
        return config.items("eos_token_id", is_whole, "tokens")
    return [config.get("eos_token_id")] if is_whole(config.get("eos_token_id")) else []  # -1 stands for none
