"""Parquet files as inputs, with an item in each row."""

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from io import BufferedReader
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from strop.batch.cells import cells, holds_tensors
from strop.batch.chunks import CHUNK_BYTES, ROW, SOURCE, Chunk, Done, Failure, Item, taken, unused
from strop.batch.schemas import common_type, partition_column, partition_types, storable
from strop.errors import InputError
from strop.ir.types import Array

_SUFFIXES = ".parquet", ".parq", ".pq", ".pqt"
_ITEM_SUFFIXES = ".npy", ".npz", ".wav", ".jpg", ".jpeg", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".avif"


def tables_among(sources: Mapping[str, Path]) -> dict[str, Path]:
    """The Parquet files, unless they only accompany pictures, sounds or arrays, as a table of captions does."""
    if len(sources) == 1 and _has_magic(*sources.values()):
        return dict(sources)
    tables = {name: path for name, path in sources.items() if _is_table(name, path)}
    return tables if len(tables) > sum(path.suffix.lower() in _ITEM_SUFFIXES for path in sources.values()) else {}


def _is_table(name: str, path: Path) -> bool:
    if "/_" in f"/{name}":  # by custom no data: _metadata, _temporary/, _delta_log/
        return False
    return path.suffix.lower() in _SUFFIXES if path.suffix else _has_magic(path)


def _has_magic(path: Path) -> bool:
    try:
        if not path.is_file():
            return False
        with path.open("rb") as file:
            return file.read(4) == b"PAR1"
    except OSError:
        return False


@contextmanager
def _reading() -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, pa.ArrowException) as error:
        raise InputError(f"cannot read it as Parquet: {getattr(error, 'strerror', None) or error}") from None


@contextmanager
def open_parquet(path: Path, **options: Any) -> Iterator[pq.ParquetFile]:
    with _reading(), path.open("rb") as file:
        yield _parquet(file, **options)


def _parquet(file: BufferedReader, **options: Any) -> pq.ParquetFile:
    """It is read a page at a time, however large its row groups are."""
    return pq.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False, page_checksum_verification=True, **options)


class Tables:
    """`columns` feeds inputs from columns of other names, and `keep` chooses the columns that are carried through."""

    def __init__(
        self,
        sources: dict[str, Path],
        inputs: Sequence[str],
        outputs: Sequence[str],
        columns: Mapping[str, str],
        keep: Sequence[str] | None,
    ) -> None:
        self.sources, self.count = sources, 0
        types: dict[str, dict[pa.DataType, None]] = {}
        errors = []
        for name, path in sources.items():
            try:
                with open_parquet(path) as file:
                    self.count += file.metadata.num_rows
                    for field in file.schema_arrow:
                        types.setdefault(field.name, {})[storable(field.type)] = None
            except InputError as error:
                errors.append(f"{name}: {error}")
        if len(errors) == len(sources):
            raise InputError(errors[0])
        self.count += len(errors)

        self._columns = {name: columns.get(name, name) for name in inputs}
        tensors = [name for name, seen in types.items() if any(map(holds_tensors, seen))]
        if len(inputs) == len(tensors) == 1 and not columns and inputs[0] not in types:
            self._columns = {inputs[0]: tensors[0]}
        self._partition_types = {key: x for key, x in partition_types(sources).items() if key not in types}
        types |= {key: {type_: None} for key, type_ in self._partition_types.items()}
        has = f"The columns are: {', '.join(map(repr, types))}"
        for name, column in self._columns.items():
            if column not in types:
                raise InputError(
                    f"there is no column {column!r} for an input: give --column {name}=COLUMN, or --set. {has}"
                )
        if unknown := [column for column in keep or () if column not in types]:
            raise InputError(f"there is no column {unknown[0]!r} to keep. {has}")
        others = [column for column in types if column not in self._columns.values()]
        self._kept = others if keep is None else list(dict.fromkeys(keep))

        self.schema = pa.schema([(SOURCE, pa.string()), (ROW, pa.int64())])
        self.partitions: dict[str, str] = {}
        for column in self._kept:
            name = unused(column, [*self.schema.names, *outputs], "input_")
            self.schema = self.schema.append(pa.field(name, common_type(column, list(types[column]))))
            if column in self._partition_types:
                self.partitions[name] = column
        self.options: dict[str, Any] = {"column": self._columns}

    def chunks(self, done: Done, most_rows: int) -> Iterator[Chunk]:
        for name, path in self.sources.items():
            try:
                with _reading(), path.open("rb") as stream:
                    file = _parquet(stream)
                    pending = np.ones(file.metadata.num_rows, bool)
                    pending[: len(done.get(name, ()))] = np.logical_not(done.get(name, ()))
                    if pending.any():
                        stream.seek(0)
                        digest = hashlib.file_digest(stream, "sha256").hexdigest()
                        yield from self._file(name, file, digest, pending, most_rows)
            except InputError as error:
                yield self._failed([Failure(name, None, str(error))])

    def _failed(self, failures: list[Failure]) -> Chunk:
        return Chunk(self.schema.empty_table(), [], {}, failures)

    def _file(self, name: str, file: pq.ParquetFile, digest: str, pending: Array, most_rows: int) -> Iterator[Chunk]:
        present = file.schema_arrow.names
        wanted = [column for column in dict.fromkeys([*self._columns.values(), *self._kept]) if column in present]
        for column in (*self._columns.values(), *wanted):
            if present.count(column) != 1 and column not in self._partition_types:
                raise InputError(f"it has {present.count(column) or 'no'} columns named {column!r}")
        digests, end = {name: digest}, 0
        for index in range(file.num_row_groups):
            group = file.metadata.row_group(index)
            start, end = end, end + group.num_rows
            if not pending[start:end].any():
                continue
            size = min(most_rows, 1 + CHUNK_BYTES * group.num_rows // max(group.total_byte_size, 1))
            try:
                with _reading():
                    for batch in file.iter_batches(size, [index], wanted, use_threads=False):
                        if len(rows := np.flatnonzero(pending[start : start + len(batch)])):
                            yield self._chunk(name, batch, rows, start, digests)
                        start += len(batch)
            except InputError as error:  # the other row groups may be sound
                lost = start + np.flatnonzero(pending[start:end])
                yield self._failed([Failure(name, row, str(error)) for row in lost.tolist()])

    def _chunk(self, name: str, batch: pa.RecordBatch, rows: Array, start: int, digests: dict[str, str]) -> Chunk:
        """Of these rows of a batch, whose first row has the number `start` in its file."""
        sources, folder = pa.repeat(name, len(batch)), self.sources[name].parent
        for key, type_ in self._partition_types.items():
            batch = batch.append_column(key, partition_column(sources, key, type_))
        columns = [cells(batch[column], batch.schema.field(column), folder) for column in self._columns.values()]
        items: list[Item] = [
            {input_: column[row] for input_, column in zip(self._columns, columns, strict=True)}
            for row in rows.tolist()
        ]
        kept = [
            batch[column].cast(type_) if column in batch.schema.names else pa.nulls(len(batch), type_)
            for column, type_ in zip(self._kept, self.schema.types[2:], strict=True)
        ]
        table = pa.table([sources, start + np.arange(len(batch)), *kept], schema=self.schema)
        return Chunk(taken(table, rows), items, digests)
