"""The header of a GGUF file: its metadata and its table of tensors."""

import struct
from dataclasses import dataclass
from typing import Any

import numpy as np

from strop.errors import ModelError, UnsupportedError
from strop.files import limits
from strop.files.contents import Contents
from strop.files.tensors import StoredTensor

MAGIC = b"GGUF"

# By number. A dash stands for one that is no longer used.
_TENSOR_TYPES = """
    F32 F16 Q4_0 Q4_1 - - Q5_0 Q5_1 Q8_0 Q8_1 Q2_K Q3_K Q4_K Q5_K Q6_K Q8_K IQ2_XXS IQ2_XS IQ3_XXS IQ1_S IQ4_NL IQ3_S
    IQ2_S IQ4_XS I8 I16 I32 I64 F64 IQ1_M BF16 Q4_0_4_4 Q4_0_4_8 Q4_0_8_8 TQ1_0 TQ2_0 - - - MXFP4 NVFP4 Q1_0
"""
TENSOR_TYPES = {number: name for number, name in enumerate(_TENSOR_TYPES.split()) if name != "-"}
_NUMBERS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_STRING, _ARRAY = 8, 9
_LENGTH = 8  # the bytes in front of a string
_WINDOW = 1 << 16  # the bytes in which strings are looked for at once


class Strings:
    """An array of strings, which is decoded only when it is needed."""

    def __init__(self, data: memoryview, starts: np.ndarray) -> None:
        """Each string has its length in front, at one of the `starts` in `data`."""
        self._data, self._starts = data, starts

    def __len__(self) -> int:
        return len(self._starts)

    def __repr__(self) -> str:
        return f"a list of {len(self)} strings"

    def decoded(self) -> list[str]:
        """Bytes that are not UTF-8 become surrogates, as in a file's name."""
        data = np.frombuffer(self._data, np.uint8)
        kept = np.ones(len(data), bool)
        for offset in range(_LENGTH - 1):
            kept[self._starts + offset] = False
        # What is left of each length is its top byte, a zero, and one split at those is much quicker than a loop.
        texts = str(data[kept].data, "utf-8", "surrogateescape").split("\0")[1:]
        if len(texts) == len(self):
            return texts
        starts = self._starts.tolist()  # a string has a zero of its own
        spans = zip(starts, [*starts[1:], len(data)], strict=True)
        return [str(self._data[start + _LENGTH : stop], "utf-8", "surrogateescape") for start, stop in spans]


@dataclass(frozen=True)
class Header:
    metadata: dict[str, Any]  # numbers, strings, NumPy arrays and Strings
    tensors: list[StoredTensor]
    data: memoryview  # its own bytes


class _Reader:
    """Reads no more of a file than its header needs."""

    def __init__(self, contents: Contents) -> None:
        self._contents, self.data, self.at = contents, contents.head(1 << 12), 0

    def fetch(self, size: int) -> None:
        """Brings the next bytes into `data`, as far as the file has them."""
        if len(self.data) < min(self.at + size, self._contents.size):
            limits.HEADER.check(self.at + size, "the size of its header")
            self.data = self._contents.head(max(self.at + size, 2 * len(self.data)))

    def require(self, size: int) -> None:
        if self.at + size > self._contents.size:
            raise ModelError("it is cut short or damaged: it ends within its header")

    def take(self, size: int) -> memoryview:
        self.require(size)
        self.fetch(size)
        self.at += size
        return self.data[self.at - size : self.at]

    def number(self, code: str) -> Any:
        return struct.unpack(f"<{code}", self.take(struct.calcsize(f"<{code}")))[0]

    def string(self) -> str:
        return str(self.take(self.number("Q")), "utf-8", "replace")

    def value(self, key: str) -> Any:
        kind = self.number("I")
        if kind == _STRING:
            return self.string()
        if kind in _NUMBERS:
            return self.number(_NUMBERS[kind])
        if kind == _ARRAY:
            kind, count = self.number("I"), self.number("Q")
            if kind == _STRING:
                return self.strings(count)
            if kind in _NUMBERS:
                dtype = np.dtype(f"<{_NUMBERS[kind]}")
                return np.frombuffer(self.take(count * dtype.itemsize), dtype).copy()
        raise ModelError(f"its value of {key!r} has the unknown type {kind}")

    def strings(self, count: int) -> Strings:
        self.require(count * _LENGTH)
        self.fetch(count * _LENGTH)
        first, starts, done = self.at, np.empty(count, np.int64), 0
        while done < count:
            run = self._run_of_strings(count - done) if count - done > 64 else starts[:0]
            starts[done : done + len(run)] = run
            done += len(run)
            # What ended the run is read by its length. Some more are too, so that many short runs cannot be slow.
            for _ in range(min(count - done, 1 if len(run) > 64 else 64)):
                starts[done], done = self.at, done + 1
                self.take(self.number("Q"))
        return Strings(memoryview(bytes(self.data[first : self.at])), starts - first)

    def _run_of_strings(self, most: int) -> np.ndarray:
        """Passes over many strings at once, and returns their starts.

        A short string's length is a byte that is not zero, and then zeros. Such places are guesses, which hold for as
        long as each one's length leads to the next.
        """
        self.fetch(_WINDOW)
        window = np.frombuffer(self.data[self.at : self.at + _WINDOW], np.uint8)
        zero = window == 0
        guesses = np.flatnonzero(zero[1 : 2 - _LENGTH] > zero[: 1 - _LENGTH])[: most + 1]
        if len(guesses) < 2 or guesses[0]:
            return guesses[:0]
        lengths = np.ndarray(len(window) + 1 - _LENGTH, "<i8", window, strides=(1,))[guesses]
        count = int(np.append(np.diff(guesses) - _LENGTH == lengths[:-1], False).argmin())
        run = self.at + guesses[:count]
        self.at += int(guesses[count])
        return run


def read_header(contents: Contents) -> Header:
    reader = _Reader(contents)
    if reader.data[:4] != MAGIC:
        raise ModelError("it is not a GGUF file")
    reader.take(4)
    if (version := reader.number("I")) not in (2, 3):
        what = f"of version {version}" if version & 0xFFFF else "for big-endian machines"
        raise UnsupportedError(f"it is a GGUF file {what}, and strop reads little-endian ones of versions 2 and 3")
    tensor_count, key_count = reader.number("Q"), reader.number("Q")
    limits.NODES.check(tensor_count + key_count, "the number of its tensors and keys")
    metadata: dict[str, Any] = {}
    for _ in range(key_count):
        if (key := reader.string()) in metadata:
            raise ModelError(f"it has the key {key!r} twice")
        metadata[key] = reader.value(key)
    entries = [_entry(reader) for _ in range(tensor_count)]
    alignment = metadata.get("general.alignment", 32)
    if type(alignment) is not int or alignment < 1 or alignment.bit_count() != 1:
        raise ModelError(f"general.alignment must be a power of two, got {alignment!r:.60}")
    base = reader.at + -reader.at % alignment
    tensors = [StoredTensor(name, kind, shape, base + offset) for name, kind, shape, offset in entries]
    return Header(metadata, tensors, reader.data[: reader.at])


def _entry(reader: _Reader) -> tuple[str, str, tuple[int, ...], int]:
    name, rank = reader.string(), reader.number("I")
    limits.RANK.check(rank, f"the rank of {name!r:.80}")
    *sizes, kind, offset = struct.unpack(f"<{rank}QIQ", reader.take(8 * rank + 12))
    return name, TENSOR_TYPES.get(kind, f"number {kind}"), tuple(reversed(sizes)), offset
