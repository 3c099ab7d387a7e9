"""NumPy's files, in and out."""

import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from strop.errors import InputError
from strop.files.writing import replacing
from strop.inputs.sources import Source, starts_with
from strop.ir.boxes import boxed
from strop.ir.types import OBJECT, Array, working_type


def as_arrays(results: Mapping[str, Any]) -> dict[str, Array]:
    """A run's results, where a sequence or an empty optional has become an array of one object."""
    return {name: x if isinstance(x, np.ndarray) else boxed(x) for name, x in results.items()}


def holds_arrays(path: Path) -> bool:
    """An archive of something else may be a model."""
    return starts_with(path, rb"\x93NUMPY|PK\x03\x04.{26}[^\0]*\.npy")


def load_arrays(path: Source) -> Array | dict[str, Array] | None:
    """What a .npy or a .npz file holds, or None if it is neither."""
    try:
        with path.open("rb") as file:
            if not file.peek(6).startswith((b"\x93NUMPY", b"PK\x03\x04")):
                return None
            loaded = np.load(file)
            return loaded if isinstance(loaded, np.ndarray) else {name: np.asarray(x) for name, x in loaded.items()}
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror or error}") from None
    except Exception as error:  # a damaged file fails in the zip, zlib, tokenizer or header code
        raise InputError(f"{path}: NumPy cannot read it: {error}") from None


def check_destination(path: Path, count: int) -> None:
    if path.suffix.lower() not in (".npz", ".npy"):
        raise InputError(f"{path}: outputs are saved as .npz, or as .npy if there is only one")
    if path.suffix.lower() == ".npy" and count != 1:
        raise InputError(f"{path}: a .npy file holds one array, and the model has {count} outputs: use .npz")


def save_arrays(path: Path, arrays: Mapping[str, Array]) -> None:
    check_destination(path, len(arrays))
    plain = {name: _plain(name, array) for name, array in arrays.items()}
    with replacing(path) as file:
        if path.suffix.lower() == ".npy":
            np.save(file, next(iter(plain.values())))
            return
        with zipfile.ZipFile(file, "w") as archive:  # `savez` would take some names for its own options
            for name, array in plain.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.save(member, array)


def _plain(name: str, array: Array) -> Array:
    """In a type that NumPy can load with no pickle and no extension."""
    array = np.asarray(array)
    if array.dtype != OBJECT:
        return array.astype(working_type(array.dtype)) if array.dtype.isbuiltin != 1 else array
    if not all(isinstance(item, str) for item in array.flat):
        raise InputError(f"output {name!r} is not a tensor, so it cannot be saved")
    return array.astype(str)
