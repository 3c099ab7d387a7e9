"""Where an input comes from. Its readers use only `open` and `read_bytes`, and its name in errors."""

import io
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, TypeAlias

from strop.errors import InputError


@dataclass(frozen=True)
class InMemory:
    """A file's content: a cell of a table, what came through a pipe, or what was sent to another machine."""

    name: str
    content: bytes

    def open(self, mode: Literal["rb"]) -> io.BufferedReader:
        return io.BufferedReader(io.BytesIO(self.content))

    def read_bytes(self) -> bytes:
        return self.content

    def __str__(self) -> str:
        return self.name


Source: TypeAlias = Path | InMemory


def source_at(path: Path) -> Source:
    """A pipe, such as /dev/stdin, can be read only once, and readers look at a file's start before they read it."""
    try:
        return InMemory(str(path), path.read_bytes()) if path.is_fifo() else path
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None


def starts_with(path: Source, pattern: bytes) -> bool:
    """False for a file that cannot be read, which whoever reads it then reports."""
    try:
        with path.open("rb") as file:
            return re.match(pattern, file.read(512), re.DOTALL) is not None
    except OSError:
        return False
