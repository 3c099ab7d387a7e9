"""What libsndfile overlooks in a sound file. Left alone, it would give a part of the sound as if that were all."""

import re
import struct
from itertools import pairwise

from strop.errors import InputError

MP3_HEADER = re.compile(rb"\xff[\xe2-\xfb]..\0{9,32}(Xing|Info)", re.DOTALL)  # the frame that gives the length
_FLAC_HEADER = re.compile(rb"fLaC[\0\x80]\0\0\x22")
# For each file that is made of chunks: the byte order of their lengths, and the chunk that holds the samples.
_CHUNKED = {b"RIFF": ("<", b"data"), b"RF64": ("<", b"data"), b"RIFX": (">", b"data"), b"FORM": (">", b"SSND")}
_STREAMED = 0x7F000000  # a program that writes to a pipe gives the length as about 2 or 4 GB, or as 0
_OGG_HEADER, _OGG_BEGINS = 27, 2  # the bytes before a page's table of lengths; the flag of a stream's first page


def streams_in(data: bytes) -> list[bytes]:
    """The recordings that follow each other in a file, each as a file of its own. Refuses one that is cut short."""
    if data[:4] in _CHUNKED:
        return [_with_true_length(data)]
    if data.startswith(b"OggS"):
        starts = _ogg_starts(data)
    else:
        header = _FLAC_HEADER if _FLAC_HEADER.search(data) else MP3_HEADER
        starts = [match.start() for match in header.finditer(data)]
    return [data[start:end] for start, end in pairwise([0, *starts[1:], len(data)])]


def _with_true_length(data: bytes) -> bytes:
    order, wanted = _CHUNKED[data[:4]]
    total = int.from_bytes(data[4:8], "little" if order == "<" else "big") + 8
    start = 20  # of a chunk's content, after its name and its length
    while start <= len(data):
        name, length = struct.unpack_from(f"{order}4sI", data, start - 8)
        if name == wanted:
            break
        start += length + length % 2 + 8
    else:
        if len(data) < total < _STREAMED:
            raise InputError("it is cut short: it ends before its sound begins")
        return data  # libsndfile says what is wrong

    present, is_large = len(data) - start, data.startswith(b"RF64")
    if is_large:
        length = int.from_bytes(data[28:36], "little")
    if present < length and (is_large or length < _STREAMED):
        raise InputError(f"it is cut short: it has {present:,} of {length:,} bytes of sound")
    if length or total == len(data):
        return data
    if is_large:
        return data[:28] + struct.pack("<Q", present) + data[36:]
    return data[: start - 4] + struct.pack(f"{order}I", min(present, 0xFFFFFFFF)) + data[start:]


def _ogg_starts(data: bytes) -> list[int]:
    """Where each link of a chain begins. Streams that begin together run side by side, and are one link."""
    starts, at, beginning = [], 0, False
    while data.startswith(b"OggS", at):
        table = at + _OGG_HEADER
        count = data[table - 1] if table <= len(data) else 0
        end = table + count + sum(data[table : table + count])
        if end > len(data):
            raise InputError("it is cut short: its last Ogg page is incomplete")
        was_beginning, beginning = beginning, bool(data[at + 5] & _OGG_BEGINS)
        if beginning and not was_beginning:
            starts.append(at)
        at = data.find(b"OggS\0", end)  # past any tag that was put between two links
        if at < 0:
            break
    return starts
