"""Constants as the bytes that files hold."""

from collections.abc import Hashable, Iterator
from typing import BinaryIO

import numpy as np

from strop.ir.types import U8, Array

MOST_INLINE = 2**31 - 2**27  # bytes of weights; protobuf and FlatBuffers end at 2 GB, and the graph needs room too
LEAST_OUTSIDE = 1024  # bytes; smaller constants stay inline, where runtimes look for shapes
_PIECE = 1 << 22  # elements


def identity(array: Array) -> Hashable:
    """Equal for equal small constants, and for equal views of one large one, which are then stored once."""
    content = array.tobytes() if array.nbytes < LEAST_OUTSIDE else (array.ctypes.data, array.strides)
    return array.dtype.name, array.shape, content


def byte_count(array: Array, bits: int) -> int:
    return -(-array.size * bits // 8)


def pieces(array: Array, bits: int) -> Iterator[bytes]:
    """The elements in row-major order, a few at a time. Those narrower than a byte are packed, lowest first."""
    if array.size > _PIECE and array.ndim > 1 and not array.flags.c_contiguous:
        rows = max(_PIECE * len(array) // array.size // 8, 1) * 8  # whole bytes
        for start in range(0, len(array), rows):
            yield from pieces(np.ascontiguousarray(array[start : start + rows]), bits)
        return
    flat = np.ascontiguousarray(array).reshape(-1)
    for start in range(0, flat.size, _PIECE):
        piece = flat[start : start + _PIECE]
        if bits < 8:
            piece = np.packbits(np.unpackbits(piece.view(U8)[:, None], 1, bits, "little"), bitorder="little")
        yield piece.tobytes()


def append(file: BinaryIO, array: Array, bits: int, alignment: int) -> int:
    """Writes the elements at the next aligned offset, and gives that."""
    file.write(bytes(-file.tell() % alignment))
    offset = file.tell()
    file.writelines(pieces(array, bits))
    return offset
