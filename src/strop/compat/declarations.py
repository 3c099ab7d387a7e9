"""What a file declares and a compiled program no longer knows. It is cached, so that a warm start needs no reader."""

from importlib import import_module
from pathlib import Path
from typing import Any

from strop.errors import ModelError
from strop.runtime.cache import Cache, default_folder


def declarations(model: Path | bytes, engine: str) -> Any:
    """The result of `declared` in that engine's `reading` module."""

    def read() -> Any:
        return import_module(f"strop.compat.{engine}.reading").declared(model)

    try:
        return Cache(default_folder()).remembered(model, engine, read)
    except OSError as error:
        raise ModelError(f"cannot read {error.filename}: {error.strerror}") from None
