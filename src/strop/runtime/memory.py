"""NumPy arrays as raw memory."""

import ctypes
import zlib

import numpy as np

from strop.ir.types import U8, U64, Array, DType

ALIGNMENT = 64  # of the weights, the variables and the arena
_PAGE = 4096
_word_at = ctypes.c_size_t.from_address
_DATA = object.__basicsize__  # NumPy's ABI puts an array's data pointer right after the object's header


def address_of(array: Array) -> int:
    """`array.ctypes.data`, in a fifth of the time."""
    return _word_at(id(array) + _DATA).value


def aligned(size: int, *, zeroed: bool = True) -> Array:
    """Bytes that start on a cache line. The system provides pages only as they are touched."""
    block = (np.zeros if zeroed else np.empty)(size + 2 * ALIGNMENT, U8)
    return block[-address_of(block) % (2 * ALIGNMENT) :][:size]


def checksum(data: Array) -> int:
    """Of contiguous bytes: the CRC of each page's sum, which goes as fast as memory does."""
    whole = data.size - data.size % _PAGE
    return zlib.crc32(data[whole:].data, zlib.crc32(data[:whole].view(U64).reshape(-1, _PAGE // 8).sum(1).data))


def copied_from(address: int, dtype: DType, shape: tuple[int, ...]) -> Array:
    array = np.empty(shape, dtype)
    ctypes.memmove(address_of(array), address, array.nbytes)
    return array
