"""A checkpoint is a safetensors file. Its metadata has the format's version, and the settings as JSON."""

from __future__ import annotations

import json
import math
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from strop.errors import InputError, ModelError, UnsupportedError
from strop.files import safetensors
from strop.files.contents import hasher
from strop.files.writing import replacing
from strop.ir.types import U8, Array, dtype_named

VERSION = 1
_KEY = "strop.checkpoint"


@dataclass(frozen=True)
class Checkpoint:
    tensors: Mapping[str, Array]
    settings: Mapping[str, Any]
    notes: Mapping[str, Any]

    def write(self, path: str | os.PathLike[str]) -> None:
        """Whole or not at all: after a failure, an older file is as it was."""
        described = {"version": VERSION, "digest": _digest(self.tensors), **self.settings, "notes": self.notes}
        try:
            text = json.dumps(described)
        except (TypeError, ValueError) as error:
            raise InputError(f"the notes cannot be saved as JSON: {error}") from None
        with replacing(Path(path)) as file:
            safetensors.write(file, self.tensors, {_KEY: text})

    @staticmethod
    def read(path: str | os.PathLike[str]) -> Checkpoint:
        name = os.fspath(path)
        try:
            data = np.fromfile(name, U8)
        except OSError as error:
            raise InputError(f"cannot read the checkpoint {name}: {error.strerror or error}") from None
        table = safetensors.read_table(data.data, name)
        try:
            settings = json.loads(safetensors.read_metadata(data.data, name)[_KEY])
            version, notes = settings["version"], dict(settings.get("notes", {}))
        except (KeyError, TypeError, ValueError):
            raise ModelError(f"{name} is not a checkpoint that a strop Trainer has saved") from None
        if version != VERSION:
            raise UnsupportedError(f"{name} has version {version!r} of the format, and needs a newer strop")
        tensors = {}
        for stored in table:
            part, dtype = data[stored.start : stored.stop], dtype_named(safetensors.TYPES.get(stored.type, "uint8"))
            if part.size != math.prod(stored.shape) * dtype.itemsize:
                raise ModelError(f"{name} is cut short or damaged, at the tensor {stored.name!r}")
            tensors[stored.name] = part.view(dtype).reshape(stored.shape)
        if settings.get("digest") != _digest(tensors):
            raise ModelError(f"{name} is damaged: its tensors are not those that were saved")
        return Checkpoint(tensors, settings, notes)


def _digest(tensors: Mapping[str, Array]) -> str:
    digest = hasher()
    for name in sorted(tensors):
        digest.update(np.ravel(tensors[name]).view(U8).data)
    return str(digest.hexdigest())
