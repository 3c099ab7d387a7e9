"""What passes between the readers, the workers and the output folder. It holds content, so that it can travel."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Protocol, TypeAlias

import pyarrow as pa

from strop.errors import InputError
from strop.ir.types import Array

SOURCE, ROW = "source", "row"
CHUNK_BYTES = 4 << 20

Cell: TypeAlias = Array | bytes | InputError  # the bytes are a file's
Item: TypeAlias = bytes | dict[str, Cell]  # a file, or the cells of a Parquet row by input
# For each source with results, its rows that have one. A file that is one item has row 0.
Done: TypeAlias = Mapping[str, Array]


class Failure(NamedTuple):
    source: str
    row: int | None
    error: str


@dataclass
class Chunk:
    """`table` has a row for each item: where it is from, and the columns that are carried through."""

    table: pa.Table
    items: list[Item]
    digests: dict[str, str]
    failures: list[Failure] = field(default_factory=list)

    def failure(self, item: int, error: str) -> Failure:
        row = self.table[ROW][item].as_py() if ROW in self.table.schema.names else None
        return Failure(self.table[SOURCE][item].as_py(), row, error)

    def split(self, size: int) -> list[Chunk]:
        """Into chunks of at most this many items. The first has the failures."""
        return [
            Chunk(self.table.slice(at, size), self.items[at : at + size], self.digests, [] if at else self.failures)
            for at in range(0, len(self.items), size)
        ]


@dataclass
class Results:
    table: pa.Table
    digests: dict[str, str]
    failures: list[Failure]


class Inputs(Protocol):
    sources: dict[str, Path]
    schema: pa.Schema  # of the chunks' tables
    partitions: dict[str, str]  # the columns of that schema that come from Hive's folders, each with its key there
    count: int
    options: dict[str, Any]  # those that decide the results

    def chunks(self, done: Done, most_rows: int) -> Iterator[Chunk]: ...


def unused(name: str, taken: list[str], prefix: str) -> str:
    while name in taken:
        name = prefix + name
    return name


def taken(table: Any, rows: Sequence[int] | Array) -> Any:
    """Some rows of a table or a record batch, in order."""
    return table if len(rows) == len(table) else table.take(pa.array(rows, pa.int64()))
