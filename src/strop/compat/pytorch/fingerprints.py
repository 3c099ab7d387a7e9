"""Tells whether weights have changed, by reading all of their bytes.

PyTorch's version counters cannot tell: they miss a write through `.data`, through a NumPy view, or through a pointer.
Small weights are compared with a copy. Large ones are hashed, which reads half as much memory and needs no copy.
"""

import ctypes
import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from strop.builder import GraphBuilder
from strop.ir.types import U8, U64, Array
from strop.session import Session

_ROW = 1024  # 64-bit words that are hashed together
_LEAST_HASHED = 1 << 16  # bytes
_LOW_HALF = (1 << 32) - 1
_KEY = np.frombuffer(os.urandom(8 * _ROW), U64)


def bytes_at(address: int, size: int) -> Array:
    """A view that owns nothing."""
    return np.frombuffer(memoryview((ctypes.c_char * size).from_address(address)), U8)


def _hashing(counts: Sequence[int], settings: Mapping[str, Any]) -> Session:
    """UMAC's NH hash of each row. Whatever the change, a row keeps its hash with a probability of about 2⁻³¹."""
    b = GraphBuilder()
    key, hashes = b.input("key", [_ROW], U64), []
    for index, count in enumerate(counts):
        words = b.input(f"weight {index}", [count, _ROW], U64) + key
        hashes.append(b.sum((words & _LOW_HALF) * (words >> 32), 1))
    b.output("hashes", b.concat(hashes))
    return Session(b.graph(), threads=settings["threads"], cache=settings.get("cache", True))


class Fingerprinter:
    """For lists of dense tensors that always have these sizes in bytes."""

    def __init__(self, sizes: Sequence[int], settings: Mapping[str, Any]) -> None:
        self._sizes = sizes
        # A row is spared, so that the hashed part can start on a word wherever the tensor starts.
        self._rows = [(size - 8) // (8 * _ROW) if size >= _LEAST_HASHED else 0 for size in sizes]
        self._hash = _hashing([count for count in self._rows if count], settings) if any(self._rows) else None
        self._views: tuple[tuple[int, ...], list[Array], list[Array]] = (), [], []

    def _parts(self, addresses: tuple[int, ...]) -> tuple[list[Array], list[Array]]:
        """What is hashed, and what is copied. The views own nothing, so they serve only while tensors lie there."""
        known, hashed, copied = self._views
        if addresses != known:
            hashed, copied = [], []
            for address, size, count in zip(addresses, self._sizes, self._rows, strict=True):
                data = bytes_at(address, size)
                start = -address % 8 if count else 0
                stop = start + count * 8 * _ROW
                hashed += [data[start:stop].view(U64).reshape(count, _ROW)] if count else []
                copied += [part for part in (data[:start], data[stop:]) if part.size]
            self._views = addresses, hashed, copied
        return hashed, copied

    def __call__(self, addresses: tuple[int, ...]) -> tuple[bytes, bytes]:
        """The caller must hold the tensors that lie there."""
        hashed, copied = self._parts(addresses)
        return self._hash(_KEY, *hashed).tobytes() if self._hash else b"", b"".join(copied)  # type: ignore[arg-type]
