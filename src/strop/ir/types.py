"""Element types, quantization and tensor types."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

import numpy as np
import numpy.typing as npt

from strop.ir.dims import Dim, Shape, product
from strop.ir.records import record

Array: TypeAlias = npt.NDArray[Any]
DType: TypeAlias = np.dtype[Any]
Category: TypeAlias = Literal["bool", "int", "uint", "float", "complex", "object"]

BOOL, OBJECT = np.dtype(np.bool_), np.dtype(object)
I8, I16, I32, I64 = np.dtype(np.int8), np.dtype(np.int16), np.dtype(np.int32), np.dtype(np.int64)
U8, U16, U32, U64 = np.dtype(np.uint8), np.dtype(np.uint16), np.dtype(np.uint32), np.dtype(np.uint64)
F16, F32, F64 = np.dtype(np.float16), np.dtype(np.float32), np.dtype(np.float64)

_CATEGORIES: dict[str, Category] = {"b": "bool", "i": "int", "u": "uint", "f": "float", "c": "complex", "O": "object"}


@functools.cache
def dtype_named(name: str) -> DType:
    if name != "object" and not hasattr(np, name):
        import ml_dtypes

        dtype: DType = np.dtype(getattr(ml_dtypes, name))
        return dtype
    return np.dtype(name if name != "object" else object)


@functools.cache
def category(dtype: DType) -> Category:
    """The kind of number, also for ml_dtypes' types, whose `kind` says nothing."""
    if dtype.kind != "V":
        return _CATEGORIES[dtype.kind]
    if dtype.name.startswith("int"):
        return "int"
    return "uint" if dtype.name.startswith("uint") else "float"


def is_integer(dtype: DType) -> bool:
    return category(dtype) in ("int", "uint")


def is_float(dtype: DType) -> bool:
    return category(dtype) == "float"


def is_half(dtype: DType) -> bool:
    """float16 or bfloat16."""
    return dtype.itemsize == 2 and is_float(dtype)


@functools.cache
def integer_range(dtype: DType) -> tuple[int, int]:
    bits = int(dtype.name.rpartition("int")[2])
    return (0, 2**bits - 1) if category(dtype) == "uint" else (-(2 ** (bits - 1)), 2 ** (bits - 1) - 1)


def float_info(dtype: npt.DTypeLike) -> Any:
    """`numpy.finfo`, for narrow floats too. Their library takes most of a second to import."""
    if issubclass(np.dtype(dtype).type, np.floating):
        return np.finfo(np.dtype(dtype).name)
    import ml_dtypes

    return ml_dtypes.finfo(dtype)  # type: ignore[no-untyped-call]


def working_type(dtype: DType) -> DType:
    """The type that arithmetic on `dtype` is done in: narrow types are for storage only."""
    if is_float(dtype):
        return F32 if dtype.itemsize < 4 else dtype
    if dtype.kind != "V":
        return dtype
    return I8 if category(dtype) == "int" else U8


@dataclass(frozen=True, eq=False)
class Quantization:
    """real = scale × (stored − zero_point).

    With no axis, both parameters are scalars. With an axis they are vectors along it. With a block size too, they
    have the tensor's rank, and each entry along the axis serves `block` neighbours.

    Constant 4-bit weights in blocks may have a code book, `levels`. Then real = scale × levels[stored].
    """

    scale: Array
    zero_point: Array
    axis: int | None = None
    block: int | None = None
    levels: tuple[float, ...] | None = None

    @staticmethod
    def of(
        scale: npt.ArrayLike, zero_point: npt.ArrayLike = 0, axis: int | None = None, block: int | None = None
    ) -> Quantization:
        """Normalised, so that equal quantizations compare equal. `axis` must not be negative."""
        scales, zeros = np.asarray(scale).astype(F32), np.asarray(zero_point).astype(I32)
        if scales.size == zeros.size == 1:
            return Quantization(scales.reshape(()), zeros.reshape(()))
        scales, zeros = np.broadcast_arrays(scales, zeros)
        return Quantization(scales, zeros, axis, block)

    def parameters(self, shape: Shape) -> tuple[Array, Array]:
        """Scale and zero point, shaped to broadcast against a tensor."""
        if self.axis is None:
            return self.scale, self.zero_point
        if self.block is None:
            lined_up = (-1,) + (1,) * (len(shape) - self.axis - 1)
            return self.scale.reshape(lined_up), self.zero_point.reshape(lined_up)
        size = shape[self.axis]
        assert isinstance(size, int)
        blocks = np.arange(size) // self.block
        return self.scale.take(blocks, self.axis), self.zero_point.take(blocks, self.axis)

    def transposed(self, order: Sequence[int]) -> Quantization:
        """For the tensor with its axes in this order."""
        if self.axis is None:
            return self
        scale, zero_point = (x.transpose(order) if self.block else x for x in (self.scale, self.zero_point))
        return Quantization(scale, zero_point, order.index(self.axis), self.block, self.levels)

    def quantize(self, real: npt.ArrayLike, dtype: DType) -> Array:
        """Divide in float32, round ties to even, add the zero point and saturate. NaN gives the lowest value."""
        real = np.asarray(real, F32)
        scale, zero_point = self.parameters(real.shape)
        low, high = integer_range(dtype)
        with np.errstate(all="ignore"):
            steps = np.rint(real / scale).astype(F64 if dtype.itemsize > 2 else F32)
        return np.asarray(np.fmin(np.fmax(steps + zero_point.astype(steps.dtype), low), high)).astype(dtype)

    def dequantize(self, stored: npt.ArrayLike) -> Array:
        stored = np.asarray(stored)
        scale, zero_point = self.parameters(stored.shape)
        if self.levels:
            return np.asarray(np.array(self.levels, F32)[stored.astype(U8)] * scale)
        return np.asarray((stored.astype(I64 if stored.itemsize > 4 else I32) - zero_point).astype(F32) * scale)

    def _key(self) -> tuple[object, ...]:
        return self.axis, self.block, self.levels, self.scale.shape, self.scale.tobytes(), self.zero_point.tobytes()

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Quantization) and self._key() == other._key())

    def __hash__(self) -> int:
        return hash((self.axis, self.block, self.scale.shape, self.scale.flat[:4].tobytes()))

    def __repr__(self) -> str:
        if self.axis is None:
            return f"scale {float(self.scale):.6g}, zero point {int(self.zero_point)}"
        if self.block:
            return f"blocks of {self.block} along axis {self.axis}"
        return f"a scale per index of axis {self.axis}"


def show_shape(shape: Iterable[Dim | str]) -> str:
    return f"[{', '.join(map(str, shape))}]"


@record
class TensorType:
    dtype: DType
    shape: Shape
    quantization: Quantization | None = None

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> Dim:
        return product(self.shape)

    def with_shape(self, shape: Iterable[Dim]) -> TensorType:
        return TensorType(self.dtype, tuple(shape), self.quantization)

    def __repr__(self) -> str:
        return f"{self.dtype.name}{show_shape(self.shape)}" + (f" ({self.quantization})" if self.quantization else "")
