"""The blobs of a caffemodel, read straight from protobuf's wire format so that they stay mapped."""

import math
from collections.abc import Iterable

import numpy as np

from strop.errors import ModelError
from strop.files import limits
from strop.ir.types import F32, Array

# Field numbers. A net holds layers in the new form or the old, and each has its own for the name and the blobs.
_LAYER_FORMS = {100: (1, 7), 2: (4, 6)}
_OLD_SIZES, _SHAPE, _SHAPE_SIZES = (1, 2, 3, 4), 7, 1
_NUMBERS = {5: "<f4", 8: "<f8"}
_RAW_TYPE, _RAW_DATA, _RAW_TYPES = 10, 12, {0: "<f8", 1: "<f4", 2: "<f2"}  # NVIDIA's fork

_VARINT, _LENGTH_PREFIXED, _FIXED_WIDTHS = 0, 2, {1: 8, 5: 4}
_LONGEST_VARINT = 10
_DAMAGED = "it is cut short or damaged"


def blobs_by_layer(data: memoryview) -> dict[str, list[Array]]:
    found: dict[str, list[Array]] = {}
    place = "the caffemodel"
    try:
        net = _fields(data, _LAYER_FORMS)
        if not any(net.values()):
            raise ModelError("it holds no layers")
        limits.NODES.check(sum(map(len, net.values())), "the number of layers")
        for number, form in _LAYER_FORMS.items():
            for index, layer in enumerate(net[number]):
                place = f"the caffemodel's layer {index}"
                names, blobs = _fields(layer, form).values()
                name = str(b"".join(names[-1:]), "utf-8", "replace")
                place += f" {name!r}"
                if blobs:
                    found[name] = list(map(_blob, blobs))
    except ModelError as error:
        raise ModelError(f"{place}: {error}") from None
    return found


def _varint(data: memoryview, at: int) -> tuple[int, int]:
    value = 0
    for count, byte in enumerate(data[at : at + _LONGEST_VARINT]):
        value |= (byte & 127) << 7 * count
        if byte < 128:
            return value, at + count + 1
    raise ModelError(_DAMAGED)


def _fields(data: memoryview, numbers: Iterable[int]) -> dict[int, list[memoryview]]:
    """The bytes of these fields. Joined, those of a repeated number are the same whether packed or not."""
    fields: dict[int, list[memoryview]] = {number: [] for number in numbers}
    at = 0
    while at < len(data):
        tag, start = _varint(data, at)
        number, kind = divmod(tag, 8)
        if not number or kind not in (_VARINT, _LENGTH_PREFIXED, *_FIXED_WIDTHS):
            raise ModelError(_DAMAGED)
        if kind == _LENGTH_PREFIXED:
            length, start = _varint(data, start)
            at = start + length
        else:
            at = _varint(data, start)[1] if kind == _VARINT else start + _FIXED_WIDTHS[kind]
        if at > len(data):
            raise ModelError(_DAMAGED)
        if number in fields:
            fields[number].append(data[start:at])
    return fields


def _joined(parts: list[memoryview]) -> memoryview:
    return parts[0] if len(parts) == 1 else memoryview(b"".join(parts))


def _integers(parts: list[memoryview]) -> list[int]:
    """The sizes of a shape, or a single number."""
    data, at, numbers = _joined(parts), 0, list[int]()
    while at < len(data):
        limits.RANK.check(len(numbers) + 1, "the rank of a blob")
        number, at = _varint(data, at)
        numbers.append(number)
    return numbers


def _blob(data: memoryview) -> Array:
    blob = _fields(data, (*_OLD_SIZES, _SHAPE, *_NUMBERS, _RAW_TYPE, _RAW_DATA))
    shape = [size for number in _OLD_SIZES for size in _integers(blob[number][-1:])[-1:]]
    shape = shape or _integers(_fields(_joined(blob[_SHAPE]), [_SHAPE_SIZES])[_SHAPE_SIZES])
    if blob[_RAW_DATA]:
        codes = _integers(blob[_RAW_TYPE][-1:])
        if not codes or codes[-1] not in _RAW_TYPES:
            raise ModelError(f"a blob has the unknown type {codes}")
        content, dtype = blob[_RAW_DATA][-1], np.dtype(_RAW_TYPES[codes[-1]])
    else:
        field = max(_NUMBERS, key=lambda number: len(blob[number]))
        content, dtype = _joined(blob[field]), np.dtype(_NUMBERS[field])
    if len(content) != math.prod(shape) * dtype.itemsize or math.prod(filter(None, shape)) >> 48:
        raise ModelError(f"a blob is {dtype.name}{shape}, but has {len(content)} bytes")
    return np.frombuffer(content, dtype).reshape(shape).astype(F32, copy=False)
