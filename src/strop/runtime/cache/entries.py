"""A cached program's file: its name, which is its key, and its bytes."""

from __future__ import annotations

import functools
import hashlib
import io
import os
import pickle
import struct
import zlib
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from strop.runtime.program import Program

if TYPE_CHECKING:
    from strop.runtime.gpu.program import GpuProgram

SUFFIX = ".program"
TUNED = "own-"  # starts the `cpu` of a program that a Session compiled for the very CPU that it ran on

_HEADER = struct.Struct("<I")  # the checksum of the rest


def short_hash(*parts: object, length: int = 16) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:length]


@functools.cache
def source_hash() -> str:
    """The hash of strop's own code. Every start pays for it, so it avoids pathlib and buffers, which are slower."""
    digest = hashlib.sha256()
    for path in _python_files(str(Path(__file__).parents[2])):
        with io.FileIO(path) as file:
            digest.update(file.readall())
    return digest.hexdigest()[:16]


def _python_files(folder: str) -> Iterator[str]:
    for entry in sorted(os.scandir(folder), key=lambda entry: entry.name):
        if entry.name.endswith(".py"):
            yield entry.path
        elif entry.name != "__pycache__" and entry.is_dir():
            yield from _python_files(entry.path)


class Key(NamedTuple):
    """Nothing in it depends on a path or a time, which change from one layer of an image to the next."""

    content: str
    options: str
    code: str
    convention: str
    cpu: str  # a target's name, if the cache was warmed for that
    side_files: str
    label: str  # the model's name, for people. It decides nothing

    @staticmethod
    def of(file_name: str) -> Key | None:
        fields = file_name.removesuffix(SUFFIX).split("+")
        return Key(*fields) if file_name.endswith(SUFFIX) and len(fields) == len(Key._fields) else None

    @property
    def file_name(self) -> str:
        return "+".join(self) + SUFFIX

    @property
    def warmed(self) -> bool:
        return not self.cpu.startswith(TUNED)

    @property
    def checksum_seed(self) -> int:
        """Where a checksum starts, so that a file fails it under another key."""
        return zlib.crc32(os.fsencode("+".join(self[:-1])))


def label_for(model_name: str) -> str:
    return "".join(c if c.isascii() and (c.isalnum() or c in ".-") else "_" for c in model_name[-40:])


def packed(key: Key, program: Program | GpuProgram, side_files: tuple[str, ...]) -> list[bytes | memoryview]:
    """The weights lie in files of their own, which the entry names."""
    names = [segment.name for segment in program.weights.segments]
    bare = replace(program, weights=replace(program.weights, segments=()), steps=())
    description = pickle.dumps((bare, names, side_files))
    return [_HEADER.pack(zlib.crc32(description, key.checksum_seed)), description]


class Entry:
    """Raises ValueError unless it is as it was written. Its program still lacks the `segments`."""

    def __init__(self, key: Key, data: bytes) -> None:
        description = memoryview(data)[_HEADER.size :]
        if data[: _HEADER.size] != _HEADER.pack(zlib.crc32(description, key.checksum_seed)) or not description:
            raise ValueError("it fails its checksum")
        self.program: Program | GpuProgram
        self.segments: list[str]
        self.side_files: tuple[str, ...]
        self.program, self.segments, self.side_files = pickle.loads(description)
