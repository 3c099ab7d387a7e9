"""Where an input comes from. Its readers use only `open`, and its name in errors."""

import io
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, TypeAlias


@dataclass(frozen=True)
class InMemory:
    """A file's content: a cell of a table, or what was sent to another machine."""

    name: str
    content: bytes

    def open(self, mode: Literal["rb"]) -> io.BufferedReader:
        return io.BufferedReader(io.BytesIO(self.content))

    def __str__(self) -> str:
        return self.name


Source: TypeAlias = Path | InMemory
