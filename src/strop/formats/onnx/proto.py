"""ONNX's protobuf messages, parsed without copying the weights."""

import sys
from collections.abc import Container, Iterator
from importlib import util
from pathlib import Path
from typing import TYPE_CHECKING, Any

from google.protobuf.message import DecodeError

from strop.errors import ModelError


def _generated_module() -> Any:
    """Importing the `onnx` package builds every operator's schema, which takes longer than reading most models."""
    if "onnx" in sys.modules:
        return sys.modules["onnx"]
    package = util.find_spec("onnx")
    assert package and package.origin
    spec = util.spec_from_file_location("onnx_ml_pb2", Path(package.origin).with_name("onnx_ml_pb2.py"))
    assert spec and spec.loader
    module = util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


if TYPE_CHECKING:
    import onnx as pb
else:
    pb = _generated_module()

__all__ = ["WORTH_MAPPING", "parse", "pb", "readable", "refer"]

WORTH_MAPPING = 1024  # bytes
_LENGTH_PREFIXED = 2
_FIXED_WIDTHS = {1: 8, 5: 4}
# For each message, the fields (by number) through which it can hold a tensor.
_HOLDERS = {
    "model": {7: "graph", 25: "function"},
    "function": {7: "node"},
    "graph": {1: "node", 5: "tensor"},
    "node": {5: "attribute"},
    "attribute": {5: "tensor", 6: "graph"},
}
_LISTS = {"attribute": (7, 8, 9)}  # floats, ints and strings: a field for each item, and no tensor beside them
_PLAIN_DATA = (4, 9, 10)  # float_data, raw_data and double_data are all little-endian arrays on the wire


def parse(data: memoryview, location: str = "") -> "pb.ModelProto":
    """Large tensors come out as external data whose offset points into `data`. No `location` means the model itself."""
    try:
        model = pb.ModelProto.FromString(_without_weights(data, 0, len(data), "model", location))
    except (DecodeError, IndexError, RecursionError):
        raise ModelError("it is not an ONNX model, or it is cut short, damaged or nested too deeply") from None
    if not model.HasField("graph"):
        raise ModelError("it is not an ONNX model: it holds no graph")
    return model


def readable(name: str | bytes) -> str:
    """Protobuf gives bytes for a string that is not UTF-8, as tools on Windows write them."""
    return name if isinstance(name, str) else name.decode(errors="backslashreplace")


def _read_varint(data: memoryview, at: int) -> tuple[int, int]:
    value = 0
    for shift in range(0, 70, 7):
        byte, at = data[at], at + 1
        value |= (byte & 127) << shift
        if byte < 128:
            return value, at
    raise DecodeError


def _varint(value: int) -> bytes:
    return bytes([value]) if value < 128 else bytes([value & 127 | 128]) + _varint(value >> 7)


def _large_fields(
    data: memoryview, at: int, end: int, stop_at: Container[int] = ()
) -> Iterator[tuple[int, int, int, int]]:
    """The number of each, and where its tag starts, its content starts, and it ends."""
    while at < end:
        tag, after_tag = _read_varint(data, at)
        if tag >> 3 in stop_at:
            return
        if tag & 7 in _FIXED_WIDTHS:
            at = after_tag + _FIXED_WIDTHS[tag & 7]
            continue
        value, content = _read_varint(data, after_tag)
        length = value if tag & 7 == _LENGTH_PREFIXED else 0
        if content + length > end or tag & 7 not in (0, _LENGTH_PREFIXED) or tag < 8:
            raise DecodeError
        if length >= WORTH_MAPPING:
            yield tag >> 3, at, content, content + length
        at = content + length


def _without_weights(data: memoryview, start: int, end: int, message: str, location: str) -> bytes:
    if message == "tensor":
        return _tensor_by_reference(data, start, end, location)
    parts: list[bytes | memoryview] = []
    for number, field, content, field_end in _large_fields(data, start, end, _LISTS.get(message, ())):
        if number in _HOLDERS[message]:
            inner = _without_weights(data, content, field_end, _HOLDERS[message][number], location)
            parts += [data[start:field], _varint(number << 3 | _LENGTH_PREFIXED), _varint(len(inner)), inner]
            start = field_end
    return b"".join([*parts, data[start:end]])


def _tensor_by_reference(data: memoryview, start: int, end: int, location: str) -> bytes:
    arrays = [field for field in _large_fields(data, start, end) if field[0] in _PLAIN_DATA]
    if len(arrays) != 1:
        return bytes(data[start:end])
    _, field, content, field_end = arrays[0]
    tensor = pb.TensorProto.FromString(b"".join([data[start:field], data[field_end:end]]))
    if tensor.float_data or tensor.double_data or tensor.data_location == tensor.EXTERNAL:
        return bytes(data[start:end])
    refer(tensor, location, content, field_end - content)
    return tensor.SerializeToString()


def refer(tensor: "pb.TensorProto", location: str, offset: int, length: int) -> None:
    """Makes the tensor's elements external data."""
    tensor.data_location = tensor.EXTERNAL
    del tensor.external_data[:]
    if location:
        tensor.external_data.add(key="location", value=location)
    tensor.external_data.add(key="offset", value=str(offset))
    tensor.external_data.add(key="length", value=str(length))
