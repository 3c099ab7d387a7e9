"""ONNX's element types, and its stored tensors as arrays."""

from __future__ import annotations

import functools
import math
import re

import numpy as np

from strop.builder import GraphBuilder
from strop.errors import ModelError, UnsupportedError
from strop.files.model_file import ModelFile
from strop.formats.onnx.proto import pb, readable
from strop.ir.types import BOOL, OBJECT, U8, Array, DType, dtype_named

_NUMPY_NAMES = {
    "FLOAT": "float32",
    "DOUBLE": "float64",
    "STRING": "object",
    "FLOAT8E4M3FN": "float8_e4m3fn",
    "FLOAT8E4M3FNUZ": "float8_e4m3fnuz",
    "FLOAT8E5M2": "float8_e5m2",
    "FLOAT8E5M2FNUZ": "float8_e5m2fnuz",
    "FLOAT8E8M0": "float8_e8m0fnu",
    "FLOAT6E2M3": "float6_e2m3fn",
    "FLOAT6E3M2": "float6_e3m2fn",
    "FLOAT4E2M1": "float4_e2m1fn",
}
_NAMES = {number: _NUMPY_NAMES.get(name, name.lower()) for name, number in pb.TensorProto.DataType.items() if number}
_NUMBERS = {name: number for number, name in _NAMES.items()}
_PACKED_BITS = {
    "int2": 2,
    "uint2": 2,
    "int4": 4,
    "uint4": 4,
    "float4_e2m1fn": 4,
    "float6_e2m3fn": 6,
    "float6_e3m2fn": 6,
}
# The field that holds a type's elements when they are not raw bytes, and what they are in it. The rest use int32_data.
_FIELDS = {
    "float32": ("float_data", "f4"),
    "complex64": ("float_data", "f4"),
    "float64": ("double_data", "f8"),
    "complex128": ("double_data", "f8"),
    "int64": ("int64_data", "i8"),
    "uint32": ("uint64_data", "u4"),
    "uint64": ("uint64_data", "u8"),
}


def element_type(given: int | str) -> DType:
    """By its number, or by its name as in the first opsets."""
    number = dict(pb.TensorProto.DataType.items()).get(given) if isinstance(given, str) else given
    if number not in _NAMES:
        raise UnsupportedError(f"there is no element type {given!r}")
    return dtype_named(_NAMES[number])


def type_number(dtype: DType) -> int:
    return _NUMBERS[dtype.name]


@functools.cache  # NumPy is slow to name a type
def bit_width(dtype: DType) -> int:
    return _PACKED_BITS.get(dtype.name, 8 * dtype.itemsize)


def text(stored: bytes) -> str:
    return stored.decode(errors="surrogateescape")


def unpacked(packed: Array, bits: int) -> Array:
    """Bytes whose last axis holds `bits`-wide fields, lowest first, as one field a byte."""
    group = math.lcm(bits, 8) // 8
    if group > 1:
        packed = np.pad(packed, (0, -packed.size % group)).reshape(-1, group)
        packed = (packed.astype(np.uint32) << np.arange(0, 8 * group, 8, dtype=np.uint32)).sum(-1, np.uint32)
    fields = [(packed >> shift) & (2**bits - 1) for shift in range(0, 8 * group, bits)]
    return np.stack(fields, -1).astype(U8, copy=False).reshape(*packed.shape[:-1], -1 if packed.size else 0)


def to_array(b: GraphBuilder, tensor: pb.TensorProto, file: ModelFile) -> Array:
    """A view of the file wherever the elements are whole bytes."""
    dtype = element_type(tensor.data_type)
    count = b.stated_size(tensor.dims, dtype, f"tensor {tensor.name!r}")
    if dtype == OBJECT:
        flat = np.array([text(item) for item in tensor.string_data], OBJECT)
    else:
        bits = bit_width(dtype)
        if bits == 6 and tensor.int32_data:  # only raw bytes are packed
            bits = 8
        stored, needed = _stored_bytes(tensor, dtype, file), -(-count * bits // 8)
        if stored.size < needed or (stored.size > needed and tensor.data_location != tensor.EXTERNAL):
            raise ModelError(f"tensor {tensor.name!r} needs {needed} bytes of data, but has {stored.size}")
        flat = (unpacked(stored[:needed], bits)[:count] if bits < 8 else stored[:needed]).view(dtype)
    if flat.size != count:
        raise ModelError(f"tensor {tensor.name!r} needs {count} elements, but has {flat.size}")
    if (
        bit_width(dtype) < 8 or dtype == BOOL or tensor.data_location != tensor.EXTERNAL
    ):  # it is a copy, made at each use
        b.afford(flat.nbytes, f"tensor {tensor.name!r}")
    return (flat.view(U8) != 0 if dtype == BOOL else flat).reshape(tuple(tensor.dims))


def _stored_bytes(tensor: pb.TensorProto, dtype: DType, file: ModelFile) -> Array:
    if tensor.data_location == tensor.EXTERNAL:
        place = {entry.key: readable(entry.value) for entry in tensor.external_data}
        data = file.side(place["location"]) if "location" in place else file.data
        offset, length = place.get("offset", "0"), place.get("length", str(len(data)))
        if not (re.fullmatch("[0-9]{1,20}", offset) and re.fullmatch("[0-9]{1,20}", length)):
            raise ModelError(f"tensor {tensor.name!r} has the offset {offset!r} and the length {length!r}")
        return np.frombuffer(data[int(offset) :][: int(length) or None], U8)
    if tensor.HasField("raw_data"):
        return np.frombuffer(tensor.raw_data, U8)
    field, held = _FIELDS.get(dtype.name, ("int32_data", f"i{dtype.itemsize}"))
    return np.array(getattr(tensor, field)).astype(held).view(U8)


def to_dense(b: GraphBuilder, tensor: pb.SparseTensorProto, file: ModelFile) -> Array:
    """The indices are a position in the flattened tensor for each value, or a row of coordinates."""
    values, indices = to_array(b, tensor.values, file), to_array(b, tensor.indices, file)
    what, shape = f"sparse tensor {tensor.values.name!r}", tuple(tensor.dims)
    count = b.stated_size(shape, values.dtype, what)
    b.afford(count * values.itemsize, what)
    grid, rows = ((count,), indices[:, None]) if indices.ndim == 1 else (shape, indices)
    suit = indices.dtype.kind in "iu" and values.ndim == 1 and rows.shape == (values.size, len(grid))
    if not (suit and grid and ((rows >= 0) & (rows < np.array(grid))).all()):
        raise ModelError(f"the indices of {what} do not suit its values and its shape")
    dense = np.full(grid, "" if values.dtype == OBJECT else 0, values.dtype)
    dense[tuple(rows.T)] = values
    return dense.reshape(shape)
