"""A file of packed weights. All the entries of one model share such files."""

import struct
import zlib

import numpy as np

from strop.ir.types import U8
from strop.runtime.cache.entries import Key
from strop.runtime.memory import checksum
from strop.runtime.weights import Segment

SUFFIX = ".weights"

_HEADER = struct.Struct("<QQII")  # the number of weights, the length of the data, and the two parts' checksums
_INDEX = struct.Struct("<32sQ")  # a weight's digest and its offset
_PAGE = 4096


def prefix_for(key: Key) -> str:
    """How the names of the files for this entry's model start."""
    return f"{key.content}+{key.code}+"


def file_name(key: Key, segment: str) -> str:
    return prefix_for(key) + segment + SUFFIX


def segment_in(key: Key, file: str) -> str | None:
    """The name of the segment in a file, if that is one of this entry's model."""
    prefix = prefix_for(key)
    return file[len(prefix) : -len(SUFFIX)] if file.startswith(prefix) and file.endswith(SUFFIX) else None


def _index_sum(name: str, count: int, index: bytes | memoryview) -> int:
    return zlib.crc32(index, zlib.crc32(f"{name} {count}".encode()))


def packed(segment: Segment) -> list[bytes | memoryview]:
    index = b"".join(_INDEX.pack(*item) for item in segment.offsets.items())
    index += bytes(-(_HEADER.size + len(index)) % _PAGE)  # the data is mapped, and starts a page
    sums = _index_sum(segment.name, len(segment.offsets), index), checksum(segment.data)
    return [_HEADER.pack(len(segment.offsets), segment.data.size, *sums), index, segment.data.data]


def unpacked(name: str, file: memoryview, *, check_data: bool) -> Segment:
    """Raises ValueError unless it is as it was written."""
    count, size, index_sum, data_sum = _HEADER.unpack(bytes(file[: _HEADER.size]).ljust(_HEADER.size))
    end = _HEADER.size + count * _INDEX.size
    index, data = file[_HEADER.size : end + -end % _PAGE], np.frombuffer(file[end + -end % _PAGE :], U8)
    intact = data.size == size and _index_sum(name, count, index) == index_sum
    if not intact or (check_data and checksum(data) != data_sum):
        raise ValueError("its weights fail their checksum")
    return Segment(name, data, dict(_INDEX.iter_unpack(index[: count * _INDEX.size])))
