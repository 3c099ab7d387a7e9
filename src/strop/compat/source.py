"""A model as it was when a program opened it, though it may be compiled much later, and more than once."""

import contextlib
import mmap
import os
import pickle
import zlib
from importlib import import_module
from pathlib import Path
from typing import Any

from strop.errors import ModelError, StropError
from strop.runtime.cache.entries import own_code, short_hash
from strop.runtime.cache.folder import Folder
from strop.session.files import Files
from strop.session.opening import failures_explained


class Source:
    """With `hold`, a file stays mapped as LiteRT keeps it, so that the program may delete or replace it."""

    def __init__(self, model: Path | bytes, *, hold: bool) -> None:
        self._model, self._held = model, None
        if isinstance(model, Path):
            with failures_explained():
                self._status = model.stat()
                if hold and model.is_file() and self._status.st_size:
                    with model.open("rb") as file:
                        self._held = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)

    def model(self) -> Path | bytes:
        if isinstance(self._model, bytes):
            return self._model
        now, then = self._model.stat() if self._model.exists() else None, self._status
        if now and os.path.samestat(now, then):
            if (now.st_size, now.st_mtime_ns) == (then.st_size, then.st_mtime_ns):
                return self._model
        elif self._held:
            return self._held[:]
        raise ModelError(f"{self._model} must be compiled for these inputs, but has changed since it was opened")

    def declared(self, engine: str) -> Any:
        """What the engine's `reading` finds in the file. It is cached, so that a warm start needs no reader."""
        files, folder, note = Files(self._model), None, ""
        with contextlib.suppress(OSError, zlib.error, ImportError):  # the last: another NumPy's pickle
            folder = Folder.chosen()
            note = _note_name(files, engine, folder)
            with (folder.path / note).open("rb") as file:
                folder.require_trust(os.fstat(file.fileno()))
                return pickle.loads(zlib.decompress(file.read()))  # which has a checksum
        found = _read(self._model, engine)
        if folder and note and files.untouched():
            with contextlib.suppress(OSError):
                folder.write(note, _packed(found))
        return found


def warm(model: Path | bytes, folder: Folder) -> None:
    """Stores what `Source.declared` will look for, if the model is of either engine's format."""
    files = Files(model)
    for engine in ("onnxruntime", "litert"):
        with contextlib.suppress(StropError):
            note = _packed(_read(model, engine))
            folder.write(_note_name(files, engine, folder), note, for_all=not folder.private)


def _read(model: Path | bytes, engine: str) -> Any:
    return import_module(f"strop.compat.{engine}.reading").declared(model)


def _note_name(files: Files, engine: str, folder: Folder) -> str:
    return f"{short_hash(files.digest(files.name, folder), engine, own_code(), length=32)}.note"


def _packed(declared: object) -> list[bytes]:
    return [zlib.compress(pickle.dumps(declared))]
