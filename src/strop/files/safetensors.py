"""The table of a safetensors file. The library of that name gives copies of the tensors, and strop needs views."""

from strop.errors import ModelError
from strop.files.tensors import StoredTensor, json_object


def read_table(data: memoryview, name: str) -> list[StoredTensor]:
    end = 8 + int.from_bytes(data[:8], "little")
    if bytes(data[8:9]) != b"{":
        raise ModelError(f"{name} is not a safetensors file")
    if end > len(data):
        raise ModelError(f"{name} is cut short: it ends within its header")
    entries = json_object(data[8:end], f"the header of {name}")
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
