"""The table of a safetensors file. The library of that name gives copies of the tensors, and strop needs views."""

import json
from collections.abc import Mapping
from typing import Any, BinaryIO

import numpy as np
import numpy.typing as npt

from strop.errors import ModelError, UnsupportedError
from strop.files.tensors import StoredTensor, json_object

TYPES = {
    "BOOL": "bool",
    "BF16": "bfloat16",
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
}


def _header(data: memoryview, name: str) -> tuple[dict[str, Any], int]:
    """The entries, and where the tensors start."""
    end = 8 + int.from_bytes(data[:8], "little")
    if bytes(data[8:9]) != b"{":
        raise ModelError(f"{name} is not a safetensors file")
    if end > len(data):
        raise ModelError(f"{name} is cut short: it ends within its header")
    return json_object(data[8:end], f"the header of {name}"), end


def read_metadata(data: memoryview, name: str) -> Any:
    return _header(data, name)[0].get("__metadata__", {})


def read_table(data: memoryview, name: str) -> list[StoredTensor]:
    entries, end = _header(data, name)
    entries.pop("__metadata__", None)
    tensors = []
    for key, entry in entries.items():
        match entry:
            case {"dtype": str(kind), "shape": [*shape], "data_offsets": [start, stop]} if all(
                type(number) is int and number >= 0 for number in (*shape, start, stop)
            ):
                tensors.append(StoredTensor(key, kind, tuple(shape), end + start, end + stop))
            case _:
                raise ModelError(f"{name} has a damaged entry for the tensor {key!r}")
    return tensors


def write(file: BinaryIO, tensors: Mapping[str, npt.NDArray[Any]], metadata: Mapping[str, str]) -> None:
    """The widest types come first, so that every tensor is aligned."""
    ordered = sorted(tensors.items(), key=lambda item: -item[1].itemsize)
    kinds, entries, end = {name: kind for kind, name in TYPES.items()}, dict[str, Any](__metadata__=metadata), 0
    for name, array in ordered:
        if array.dtype.name not in kinds:
            raise UnsupportedError(f"a safetensors file cannot hold {name!r}, which is {array.dtype.name}")
        entries[name] = {
            "dtype": kinds[array.dtype.name],
            "shape": array.shape,
            "data_offsets": [end, end + array.nbytes],
        }
        end += array.nbytes
    header = json.dumps(entries).encode()
    header += b" " * (-len(header) % 8)
    file.write(len(header).to_bytes(8, "little") + header)
    for _, array in ordered:
        file.write(np.ravel(array).view(np.uint8).data)
