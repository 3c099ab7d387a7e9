"""The file's records: little-endian C structs that point at each other by offsets from its start, where 0 is none.

Writers never cleared their structs, so a field is looked at only when it is needed.
"""

from __future__ import annotations

import math
import struct
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from strop.errors import ModelError, UnsupportedError
from strop.files import limits
from strop.ir.types import F16, F32, I8, I16, I32, U8, Array, DType, Quantization, integer_range

T = TypeVar("T")

_DTYPES: dict[int, DType] = {0: F32, 1: F16, 2: I8, 3: U8, 4: I32, 5: I16}

_CONSTANT = 2  # the kind of a tensor
_BYTES_PER_ITEM = 128  # of a list, once it is Python's


@dataclass(frozen=True)
class Bytes:
    """Any number of records may point at one long list or name, so each that is read is paid for."""

    data: memoryview
    afford: Callable[[int, str], None]

    def span(self, at: int, length: int) -> memoryview:
        if not 0 < at <= len(self.data) - length:
            raise ModelError(f"it is cut short or damaged: it has no {length} bytes at offset {at}")
        return self.data[at : at + length]

    def record(self, at: int, layout: str) -> tuple[Any, ...]:
        return struct.unpack("<" + layout, self.span(at, struct.calcsize("<" + layout)))

    def vector(self, at: int, item: str = "I", limit: limits.Limit = limits.NODES) -> list[Any]:
        (count,) = self.record(at, "I") if at else (0,)
        if not count:
            return []
        items = self.span(at + 4, 4 * count)
        limit.check(count, f"the length of the list at offset {at}")
        self.afford(count * _BYTES_PER_ITEM, "a list")
        return list(struct.unpack(f"<{count}{item}", items))

    def string(self, at: int) -> str:
        length, characters = self.record(at, "II") if at else (0, 0)
        text = self.span(characters, length) if length else b""
        self.afford(length, "a name")
        return bytes(text).partition(b"\0")[0].decode(errors="replace")


@dataclass(frozen=True)
class Tensor:
    file: Bytes
    name: str
    shape: tuple[int, ...]
    type_code: int
    quantization_at: int
    buffer: tuple[int, int] | None  # a constant's size, and its offset: 0 in a file without weights

    @property
    def dtype(self) -> DType:
        if self.type_code not in _DTYPES:
            raise ModelError(f"tensor {self.name!r} has the unknown type {self.type_code}")
        return _DTYPES[self.type_code]

    @property
    def is_left_out(self) -> bool:
        return self.buffer is not None and self.buffer[0] > 0 and self.buffer[1] == 0

    def array(self) -> Array | None:
        """A constant's elements, unless they are left out."""
        assert self.buffer is not None
        size, at = self.buffer
        shape = self.shape or (size // self.dtype.itemsize,)
        if min(shape) < 0 or math.prod(shape) * self.dtype.itemsize != size or math.prod(filter(None, shape)) >> 32:
            raise ModelError(f"tensor {self.name!r} is {self.dtype.name}{list(shape)}, but has {size} bytes")
        if self.is_left_out:
            return None
        return np.frombuffer(self.file.span(at, size) if size else b"", self.dtype.newbyteorder("<")).reshape(shape)

    def quantization(self) -> Quantization | None:
        """Several scales are one for each index of axis 0. Those of a bias are left to its layer."""
        pairs = [self.file.record(at, "if") for at in self.file.vector(self.quantization_at * (self.dtype in (I8, U8)))]
        if not pairs:
            return None
        (zeros, scales), (low, high) = zip(*pairs, strict=True), integer_range(self.dtype)
        for zero, scale in pairs:
            if not (low <= zero <= high and 0 <= scale < math.inf):
                raise ModelError(
                    f"tensor {self.name!r} is {self.dtype.name} with scale {scale:g} and zero point {zero}"
                )
        return Quantization.of(scales, zeros, 0)


@dataclass(frozen=True)
class Node:
    name: str
    type_code: int
    inputs: list[int]
    outputs: list[int]
    parameters_at: int
    parameters_length: int  # not stored: it shows only in that the operator's record comes next
    version: int
    attributes: list[str]  # the names of those outside the record


@dataclass(frozen=True)
class Model:
    file: Bytes
    name: str
    nodes: list[Node]
    tensors: list[Tensor]
    inputs: list[int]  # tensors, where the file lists nodes
    outputs: list[int]


def parse(file: Bytes) -> Model:
    """Only the first subgraph is one: a count of two merely signals a plan for devices."""
    subgraphs, name = file.record(file.record(8, "I")[0], "8xII")
    count, subgraph = file.record(subgraphs, "II")
    if not count:
        raise ModelError("it holds no graph")
    *layouts, inputs, outputs, node_list, tensor_list, buffer_list = file.record(subgraph, "4xiiIIIII")
    if any(layouts):
        raise UnsupportedError("it has the NHWC layout, which strop does not read: use the model that it was made from")
    buffers = file.vector(buffer_list)
    tensor_places, node_places = file.vector(tensor_list), file.vector(node_list)
    tensors = _each("tensor", tensor_places, lambda index, at: _tensor(file, at, buffers, index))
    nodes = _each("node", node_places, lambda _, at: _node(file, at, len(tensors)))
    ends = [
        [tensor for node in dict.fromkeys(_indices(file, at, len(nodes), "node")) for tensor in nodes[node].outputs]
        for at in (inputs, outputs)
    ]
    return Model(file, file.string(name), nodes, tensors, *(list(dict.fromkeys(end)) for end in ends))


def _each(kind: str, places: list[int], read: Callable[[int, int], T]) -> list[T]:
    records = []
    for index, at in enumerate(places):
        try:
            records.append(read(index, at))
        except ModelError as error:
            raise ModelError(f"{kind} {index}: {error}") from None
    return records


def _indices(file: Bytes, at: int, count: int, what: str) -> list[int]:
    indices = file.vector(at)
    if max(indices, default=-1) >= count:
        raise ModelError(f"it refers to {what} {max(indices)}, but has only {count}")
    return indices


def _tensor(file: Bytes, at: int, buffers: list[int], index: int) -> Tensor:
    buffer, shape, name_at, quantization, kind, type_code = file.record(at, "4xIIII4xii")
    name = file.string(name_at) or f"tensor{index}"
    if kind == _CONSTANT and buffer >= len(buffers):
        raise ModelError(f"it refers to buffer {buffer}, but there are only {len(buffers)}")
    place = file.record(buffers[buffer], "II") if kind == _CONSTANT else None
    return Tensor(file, name, tuple(file.vector(shape, "i", limits.RANK)), type_code, quantization, place)


def _node(file: Bytes, at: int, tensors: int) -> Node:
    *lists, operator, name, attribute_list = file.record(at, "4xIIIII")
    version, type_code, parameters = file.record(operator, "III")
    attributes = [file.string(*file.record(place, "I")) for place in file.vector(attribute_list)]
    length = operator - parameters if parameters else 0
    inputs, outputs = (_indices(file, vector, tensors, "tensor") for vector in lists)
    return Node(file.string(name), type_code, inputs, outputs, parameters, length, version, attributes)
