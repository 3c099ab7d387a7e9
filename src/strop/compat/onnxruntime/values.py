"""OrtValue, which here holds an array, a list for a sequence, or None for an empty optional."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from strop.compat.errors import Failed
from strop.ir.types import Array, DType, dtype_named

# NumPy's names in the order of ONNX's numbers, which start at 1, and ONNX's names where they differ.
_DTYPES = (  # noqa: SIM905
    "float32 uint8 int8 uint16 int16 int32 int64 object bool float16 float64 uint32 uint64 complex64 complex128"
    " bfloat16 float8_e4m3fn float8_e4m3fnuz float8_e5m2 float8_e5m2fnuz"
).split()
_SPELLINGS = {"float32": "float", "float64": "double", "object": "string"}


def tensor_type(dtype: DType) -> str:
    return f"tensor({_SPELLINGS.get(dtype.name, dtype.name.replace('_', ''))})"


def dtype_of(element_type: Any) -> DType:
    """From ONNX's number, or from whatever NumPy takes."""
    if not isinstance(element_type, int):
        dtype: DType = np.dtype(element_type)
        return dtype
    if not 1 <= element_type <= len(_DTYPES):
        raise Failed(f"a buffer cannot have the ONNX element type {element_type}")
    return dtype_named(_DTYPES[element_type - 1])


def require_cpu(device_type: str) -> None:
    if device_type != "cpu":
        raise Failed(f"Can't use memory on the device {device_type!r}: strop runs on the CPU")


def at_address(element_type: Any, shape: Sequence[int], address: int) -> Array:
    """A view of the caller's memory."""
    dtype = dtype_of(element_type)
    if not (size := math.prod(map(int, shape)) * dtype.itemsize):
        return np.empty(tuple(shape), dtype)
    if not address or dtype.hasobject:
        raise Failed("a bound buffer must hold numbers, at an address that is not null")
    return np.frombuffer(memoryview((ctypes.c_char * size).from_address(address)), dtype).reshape(tuple(shape))


def unwrapped(value: Any) -> Any:
    return value._content if isinstance(value, OrtValue) else value


class OrtValue:
    def __init__(self, content: Any) -> None:
        self._content = content

    @classmethod
    def ortvalue_from_numpy(
        cls, numpy_obj: Array, /, device_type: str = "cpu", device_id: int = 0, vendor_id: int = -1
    ) -> OrtValue:
        """It shares the array's memory, if that is contiguous."""
        require_cpu(device_type)
        return cls(np.asarray(numpy_obj, order="C"))

    @classmethod
    def ortvalue_from_numpy_with_onnx_type(cls, data: Array, /, onnx_element_type: int) -> OrtValue:
        return cls.ortvalue_from_numpy(data.view(dtype_of(onnx_element_type)))

    @classmethod
    def ortvalue_from_shape_and_type(
        cls, shape: Sequence[int], element_type: Any, device_type: str = "cpu", device_id: int = 0, vendor_id: int = -1
    ) -> OrtValue:
        return cls.ortvalue_from_numpy(np.zeros(shape, dtype_of(element_type)), device_type)

    @classmethod
    def from_dlpack(cls, data: Any, /) -> OrtValue:
        return cls.ortvalue_from_numpy(np.from_dlpack(data))

    def numpy(self) -> Array:
        if not isinstance(self._content, np.ndarray):
            raise Failed("Only OrtValues that are Tensors are convertible to Numpy objects")
        return self._content

    def update_inplace(self, data: Array | OrtValue) -> None:
        new, old = np.asarray(data), self.numpy()
        if (new.dtype, new.size) != (old.dtype, old.size):
            raise Failed(f"the value has {old.size} elements of {old.dtype}, and cannot take {new.size} of {new.dtype}")
        old[...] = new.reshape(old.shape)

    def shape(self) -> list[int]:
        return list(self.numpy().shape)

    def data_type(self) -> str:
        if self.is_tensor_sequence() and self._content:
            return f"seq({OrtValue(self._content[0]).data_type()})"
        return tensor_type(self.numpy().dtype)

    def element_type(self) -> int:
        return _DTYPES.index(self.numpy().dtype.name) + 1

    def data_ptr(self) -> int:
        return self.numpy().ctypes.data

    def tensor_size_in_bytes(self) -> int:
        return self.numpy().nbytes

    def device_name(self) -> str:
        return "cpu"

    def has_value(self) -> bool:
        return self._content is not None

    def is_tensor(self) -> bool:
        return isinstance(self._content, np.ndarray)

    def is_tensor_sequence(self) -> bool:
        return isinstance(self._content, list) and all(isinstance(item, np.ndarray) for item in self._content)

    def is_sparse_tensor(self) -> bool:
        return False

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.asarray(self.numpy(), dtype, copy=copy)

    def __dlpack__(self, **options: Any) -> Any:
        return self.numpy().__dlpack__(**options)

    def __dlpack_device__(self) -> Any:
        return self.numpy().__dlpack_device__()
