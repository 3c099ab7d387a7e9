"""What a model's file declares, in another engine's terms. It is cached, so that a warm start needs no reader."""

import contextlib
import os
import pickle
import zlib
from importlib import import_module
from typing import Any

from strop.errors import StropError
from strop.files.model_file import ModelFile
from strop.runtime.cache.entries import short_hash, source_hash
from strop.runtime.cache.folder import Folder


def declared(file: ModelFile, engine: str) -> Any:
    """What the engine's `parser` finds in the file."""
    folder, note = None, _note_name(file, engine)
    with contextlib.suppress(OSError, zlib.error, ImportError):  # the last: another NumPy's pickle
        folder = Folder.chosen()
        with (folder.path / note).open("rb") as stored:
            folder.require_trust(os.fstat(stored.fileno()))
            return pickle.loads(zlib.decompress(stored.read()))  # which has a checksum
    found = _read(file, engine)
    if folder:
        with contextlib.suppress(OSError):
            folder.write(note, _packed(found))
    return found


def warm(file: ModelFile, folder: Folder) -> None:
    """Stores what `declared` will look for, if the model is of either engine's format."""
    for engine in ("onnxruntime", "litert"):
        with contextlib.suppress(StropError):
            folder.write(_note_name(file, engine), _packed(_read(file, engine)), for_all=not folder.private)


def _read(file: ModelFile, engine: str) -> Any:
    return import_module(f"strop.compat.{engine}.parser").declared(file)


def _note_name(file: ModelFile, engine: str) -> str:
    return f"{short_hash(file.digest, engine, source_hash(), length=32)}.note"


def _packed(declared: object) -> list[bytes]:
    return [zlib.compress(pickle.dumps(declared))]
