"""Element types, and the constants in the .bin file."""

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import numpy as np

from strop.builder import GraphBuilder
from strop.errors import ModelError, UnsupportedError
from strop.files import limits
from strop.files.locations import beside
from strop.files.model_file import ModelFile
from strop.formats.openvino.read.model import Attributes
from strop.ir.types import BOOL, F32, I8, U8, Array, DType, dtype_named

# A type's name in NumPy, and its spellings in attributes and in ports.
_SPELLINGS = {
    **{f"float{bits}": (f"f{bits}", f"fp{bits}") for bits in (16, 32, 64)},
    **{f"int{bits}": (f"i{bits}",) for bits in (4, 8, 16, 32, 64)},
    **{f"uint{bits}": (f"u{bits}",) for bits in (2, 4, 8, 16, 32, 64)},
    "bfloat16": ("bf16",),
    "bool": ("boolean", "bool"),
    "float8_e4m3fn": ("f8e4m3",),
    "float8_e5m2": ("f8e5m2",),
    "float8_e8m0fnu": ("f8e8m0",),
    "float4_e2m1fn": ("f4e2m1",),
}
_TYPES = {spelling: name for name, spellings in _SPELLINGS.items() for spelling in spellings}
_PACKED_BITS = {"u1": 1, "bin": 1, "u2": 2, "u4": 4, "i4": 4, "nf4": 4, "f4e2m1": 4}
# The quantiles of a normal distribution that QLoRA's 4-bit codes stand for.
_NF4 = (
    *(-1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453, -0.28444138169288635),
    *(-0.18477343022823334, -0.09105003625154495, 0.0, 0.07958029955625534, 0.16093020141124725),
    *(0.24611230194568634, 0.33791524171829224, 0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0),
)


def element_type(spelled: str) -> DType:
    if spelled.lower() not in _TYPES:
        raise UnsupportedError(f"the element type {spelled!r} is not supported")
    return dtype_named(_TYPES[spelled.lower()])


def carried(dtype: DType) -> DType:
    """OpenVINO stores weights in 16-bit floats, but computes in float32."""
    return F32 if dtype.name in ("float16", "bfloat16") else dtype


def _unpacked(raw: Array, spelled: str, count: int) -> Array:
    if (bits := _PACKED_BITS[spelled]) == 1:
        return np.unpackbits(raw)[:count]
    fields = (raw[:, None] >> np.arange(0, 8, bits, dtype=U8) & (2**bits - 1)).ravel()[:count]
    if spelled == "nf4":
        return np.asarray(np.array(_NF4, F32)[fields])
    if spelled == "i4":
        return np.asarray(((fields ^ 8).view(I8) - 8).astype(element_type(spelled)))
    return np.asarray(fields.view(element_type(spelled)))


def _decoded(raw: Array, spelled: str, count: int) -> Array:
    if spelled in _PACKED_BITS:
        return _unpacked(raw, spelled, count)
    dtype = element_type(spelled)
    return np.asarray(raw != 0 if dtype == BOOL else np.require(raw.view(dtype), carried(dtype), "A"))


def _bin_names(model: Path) -> list[str]:
    stem = model.stem if model.suffix.lower() == ".xml" else model.name
    return [f"{stem}.bin", f"{stem}.BIN", f"{model.stem}.bin"]


@dataclass
class Weights:
    file: ModelFile
    b: GraphBuilder
    _arrays: dict[tuple[int, int, str], Array] = field(default_factory=dict)  # equal constants share their bytes

    @cached_property
    def _data(self) -> memoryview:
        """The file of the same stem. A model without constants needs none."""
        if (known := self.file.known_side(".bin")) is not None:
            return known
        if self.file.path is None:
            return self.file.side("model.bin")
        places = (home.with_name(name) for home in self.file.homes() for name in _bin_names(home))
        found = next(filter(os.path.lexists, places), None)
        return self.file.side_at(found or beside(self.file.path, _bin_names(self.file.path)[0]))

    def array(self, place: Attributes, spelled: str, shape: Sequence[int] | None = None) -> Array:
        """The constant at `place`'s offset and size: a view of the file wherever it is used as it is stored."""
        offset, size, spelled = place.wide("offset"), place.wide("size"), spelled.lower()
        bits = _PACKED_BITS.get(spelled) or 8 * element_type(spelled).itemsize
        shape = [size * 8 // bits] if shape is None else shape
        limits.RANK.check(len(shape), "the rank of a constant")
        count = math.prod(shape)
        needed = -(-count * bits // 8)
        if min(shape, default=0) < 0 or size < needed or (size > needed > 0) or math.prod(filter(None, shape)) >> 48:
            raise ModelError(f"{size} bytes do not hold a constant of type {spelled} and shape {list(shape)}")
        if (offset, count, spelled) not in self._arrays:
            raw = self._bytes(offset, needed)
            self.b.afford(max(2 * needed, count), "its constant")  # any number of them may overlap
            self._arrays[offset, count, spelled] = _decoded(raw, spelled, count)
        return self._arrays[offset, count, spelled].reshape(shape)

    def _bytes(self, offset: int, size: int) -> Array:
        if not size:
            return np.empty(0, U8)
        if not 0 <= offset <= len(self._data) - size:
            raise ModelError(f"its {size} bytes at offset {offset} lie outside the {len(self._data)} of the .bin file")
        return np.frombuffer(self._data[offset : offset + size], U8)
