"""Other libraries' tensors as NumPy arrays, without a copy."""

import ctypes
from types import SimpleNamespace
from typing import Any

import numpy as np

from strop.errors import InputError
from strop.ir.types import Array, dtype_named

_IN_MAIN_MEMORY = (1, 3, 11, 13)  # the CPU's, and that which a GPU's driver has pinned or manages
_DEVICES = {2: "CUDA", 4: "OpenCL", 7: "Vulkan", 8: "Metal", 10: "ROCm", 14: "oneAPI", 15: "WebGPU"}
_TYPE_CODE = 20  # its offset in a DLTensor
_UNSIGNED = 1
_UNKNOWN_TO_NUMPY = {
    4: "bfloat16",
    10: "float8_e4m3fn",
    11: "float8_e4m3fnuz",
    12: "float8_e5m2",
    13: "float8_e5m2fnuz",
}

_pointer_in = ctypes.PYFUNCTYPE(ctypes.c_size_t, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def view_of(name: str, tensor: Any) -> Array:
    device = int(tensor.__dlpack_device__()[0]) if hasattr(tensor, "__dlpack_device__") else 1
    if device not in _IN_MAIN_MEMORY:
        kind = _DEVICES.get(device, f"DLPack's type {device}")
        raise InputError(f"input {name!r} is on another device ({kind}): copy it to the CPU first")
    try:
        return np.from_dlpack(tensor)
    except (BufferError, RuntimeError):
        capsule = tensor.__dlpack__()
        if (code := type_code(capsule)).value not in _UNKNOWN_TO_NUMPY:
            raise
    # NumPy takes the same bits as unsigned integers.
    dtype, code.value = dtype_named(_UNKNOWN_TO_NUMPY[code.value]), _UNSIGNED
    return np.from_dlpack(SimpleNamespace(__dlpack__=lambda **_: capsule)).view(dtype)


def type_code(capsule: object) -> ctypes.c_uint8:
    return ctypes.c_uint8.from_address(_pointer_in(capsule, b"dltensor") + _TYPE_CODE)
