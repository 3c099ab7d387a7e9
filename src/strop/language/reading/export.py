"""A decoder that was exported as ONNX or OpenVINO IR, with the settings and the tokenizer in its folder."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

from strop.errors import InputError, ModelError
from strop.files.containment import relative_path
from strop.files.locations import sibling
from strop.files.model_file import ModelFile
from strop.language.reading.folder import CONFIG, FolderSettings
from strop.language.reading.settings import Settings

GENAI = "genai_config.json"
SUFFIXES = (".onnx", ".xml", ".ort")
_USUAL_FILES = ("openvino_model.xml", "model.onnx", "decoder_model_merged.onnx")
_SUBFOLDER = "onnx"
_LENGTHS = ("context_length", "max_position_embeddings", "n_positions", "max_seq_len", "seq_length")
_USUAL_CONTEXT = 2048


@dataclass
class Sizes:
    vocabulary: int
    context: int


def _settings_in(folder: Path) -> Path | None:
    return next(filter(os.path.lexists, (folder / GENAI, folder / CONFIG)), None)


def usual_file(folder: Path) -> Path | None:
    return next(filter(os.path.isfile, (folder / sub / x for sub in ("", _SUBFOLDER) for x in _USUAL_FILES)), None)


class Export(FolderSettings):
    def __init__(self, folder: Path, file: Path | None, context: int | None) -> None:
        """Without a `file`, the folder's settings name one. They may be one level above it."""
        if not (anchor := _settings_in(folder) or _settings_in(folder.parent)):
            raise ModelError(f"there is no {CONFIG} or {GENAI} in its folder, or in the one above")
        super().__init__(anchor)
        genai = self._settings(GENAI)
        model = genai.part("model")
        self._decoder = model.part("decoder")
        self._text_config = model if genai.values else self._config.part("text_config")
        if genai.values and not self._has("generation_config.json"):
            self._generation = genai.part("search")
        if self._config.flag("is_encoder_decoder") or model.has("encoder"):
            raise ModelError("it has an encoder, and a language model must be a decoder alone")
        own = self._size(*_LENGTHS)
        vocabulary = self._size("vocab_size") or self._config.size("vocab_size")
        self.architecture, self._asked = Sizes(vocabulary, context or own or _USUAL_CONTEXT), context
        if own:
            self.limit_context(own)
        for rope in map(self._config.part, ("rope_scaling", "rope_parameters")):
            if {"longrope", "su"} & {rope.text("rope_type", ""), rope.text("type", "")}:
                key = "original_max_position_embeddings"  # beyond that, the cached keys would no longer hold
                self.limit_context(self._size(key) or rope.size(key))
        self.key_heads = self._size("num_key_value_heads", "num_attention_heads")
        self.head_size = self._size("head_size", "head_dim")
        self._names = {
            role: names.text(role)
            for names in (self._decoder.part("inputs"), self._decoder.part("outputs"))
            for role, name in names.values.items()
            if isinstance(name, str)
        }
        self.file = ModelFile.open(file or sibling(anchor, str(relative_path(self._decoder.text("filename")))))
        self._anchor.release()

    def limit_context(self, most: int) -> None:
        if self._asked and self._asked > most:
            raise InputError(f"the context of this export can be at most {most:,} tokens, got {self._asked:,}")
        self.architecture.context = min(self.architecture.context, most)

    def _size(self, *keys: str) -> int | None:
        places: tuple[Settings, ...] = self._decoder, self._text_config, self._config
        return next((place.size(key) for place in places for key in keys if place.has(key)), None)

    @property
    def key(self) -> object:
        """All that the graph depends on, beside the file."""
        return "exported", self._names, self.key_heads, self.head_size

    def role(self, name: str) -> str:
        """The usual name of an input or an output."""
        return next((role for role, own in self._names.items() if own == name), name)

    def present(self, name: str) -> str | None:
        """The output that is this input's next value, if it is a part of the past."""
        for role, pattern in self._names.items():
            start, _, end = pattern.partition("%d")
            layer = name.removeprefix(start).removesuffix(end)
            if role.startswith("past") and name == start + layer + end and layer.isdecimal():
                return self._names.get(role.replace("past", "present"), "").replace("%d", layer) or None
        return re.sub(r"^past(_key_values)?", "present", name) if name.startswith("past") else None
