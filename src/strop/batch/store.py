"""The output folder. Its parts are the only record of what is done, and each appears whole or not at all."""

import hashlib
import json
import re
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, Self, TextIO

import filelock
import numpy as np
import pyarrow as pa

from strop.batch.chunks import ROW, SOURCE, Done, Failure, Inputs, Results
from strop.batch.parts import KEY, can_migrate, migrate, write_part
from strop.batch.tables import open_parquet
from strop.errors import InputError
from strop.ir.types import Array

FAILURES = "_failures.jsonl"  # readers of Parquet folders pass over a name that starts so
_PART, _TEMPORARY = re.compile(r"part-(\d{6,})\.parquet"), re.compile(r"\.[0-9a-f]{16}\.part")
_PART_BYTES, _PART_SECONDS = 64 << 20, 60


def _record(path: Path) -> dict[str, Any] | None:
    """The job that wrote a part, and the digests of its sources. A file of the user's has none."""
    if not _PART.fullmatch(path.name):
        return None
    try:
        with open_parquet(path) as file:
            text = (file.metadata.metadata or {}).get(KEY)
            return dict(json.loads(text)) if text else None
    except InputError as error:
        raise InputError(f"{path}: {error}. Once it is removed, its rows will be computed again") from None


def _schema_of(path: Path) -> pa.Schema:
    with open_parquet(path) as file:
        return file.schema_arrow


def is_output(folder: Path, path: Path) -> bool:
    if path.name != FAILURES and not _PART.fullmatch(path.name):
        return False
    return path.parent.resolve() == folder.resolve() and (path.name == FAILURES or _record(path) is not None)


class Store:
    """Holds the folder against other jobs. On the way out, however that comes, it saves what has been added."""

    def __init__(self, folder: Path, job: Mapping[str, Any], schema: pa.Schema) -> None:
        self._folder, self._job, self._schema = folder, json.loads(json.dumps(job)), schema
        self._waiting: list[Results] = []
        self._size = self._number = self._parts = 0
        self._began = self._saved = time.monotonic()
        self._failures: TextIO | None = None
        self._cleanup = ExitStack()

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise InputError(f"cannot write to {self._folder}: {error.strerror or error}") from None

    def __enter__(self) -> Self:
        with self._writing():
            if self._folder.is_file():
                raise InputError(f"{self._folder} is a file, and the results need a folder")
            self._folder.mkdir(parents=True, exist_ok=True)
            try:
                self._cleanup.enter_context(filelock.FileLock(self._folder / ".strop.lock", timeout=0))
            except filelock.Timeout:
                raise InputError(f"another job is writing to {self._folder}") from None
        return self

    def __exit__(self, *exception: object) -> None:
        with self._writing(), self._cleanup:
            self._save()

    def resume(self, inputs: Inputs, overwrite: bool) -> Done:
        """The rows that have results. Parts that no longer hold are refused, or else removed."""
        done: dict[str, Array] = {}
        digests: dict[str, str | None] = {}
        outdated: dict[Path, dict[str, Any]] = {}
        with self._writing():
            paths = sorted(self._folder.iterdir())
            obsolete = [path for path in paths if _TEMPORARY.fullmatch(path.name) or path.name == FAILURES]
            for path in paths:
                if match := _PART.fullmatch(path.name):
                    self._number = max(self._number, int(match[1]) + 1)
                if (record := _record(path)) is None:
                    continue
                if not record["sources"]:  # it only told the columns
                    obsolete.append(path)
                elif not (why := self._why_stale(path, record, inputs, digests)):
                    if not _schema_of(path).equals(self._schema):
                        outdated[path] = record
                    _mark(done, path, by_row=ROW in inputs.schema.names)
                    self._parts += 1
                elif overwrite:
                    obsolete.append(path)
                else:
                    raise InputError(
                        f"{self._folder} holds results {why}. Give another folder, or --overwrite to replace them"
                    )
            for path in obsolete:
                path.unlink(missing_ok=True)
            for path, record in outdated.items():
                migrate(path, self._schema, inputs.partitions, record)
        return done

    def _why_stale(
        self, path: Path, record: Mapping[str, Any], inputs: Inputs, digests: dict[str, str | None]
    ) -> str | None:
        if record["model"] != self._job["model"]:
            return "of another model"
        before, now = record["options"], self._job["options"]
        if changed := sorted(name for name in {*before, *now} if before.get(name) != now.get(name)):
            return f"made with another {' and '.join('--' + name for name in changed)}"
        if not can_migrate(stored := _schema_of(path), self._schema, inputs.partitions):
            return f"with other columns or types ({', '.join(stored.names)})"
        return _other_inputs(record, inputs, digests)

    def add(self, results: Results) -> None:
        if results.failures:
            self._note(results.failures)
        if len(results.table):
            self._waiting.append(results)
            self._size += results.table.nbytes
        # Soon at first and then ever more seldom, so that a kill costs a small share of the work, in few files.
        patience = min(max((self._saved - self._began) / 4, 0.5), _PART_SECONDS)
        if self._size >= _PART_BYTES or time.monotonic() - self._saved >= patience:
            self._save()

    def finish(self) -> None:
        """Even with no rows there is a part, which tells a reader the columns."""
        self._save()
        if not self._parts:
            self._write(self._schema.empty_table(), {})

    def _note(self, failures: list[Failure]) -> None:
        with self._writing():
            if self._failures is None:
                self._failures = self._cleanup.enter_context((self._folder / FAILURES).open("w", encoding="utf-8"))
            self._failures.writelines(json.dumps(failure._asdict()) + "\n" for failure in failures)
            self._failures.flush()

    def _save(self) -> None:
        waiting, self._waiting, self._size = self._waiting, [], 0  # first, or Ctrl-C could have them saved twice
        if waiting:
            digests = {name: digest for results in waiting for name, digest in results.digests.items()}
            self._write(pa.concat_tables(results.table for results in waiting), digests)
            self._saved = time.monotonic()

    def _write(self, table: pa.Table, digests: Mapping[str, str]) -> None:
        path = self._folder / f"part-{self._number:06}.parquet"
        self._number, self._parts = self._number + 1, self._parts + 1
        write_part(path, table, {**self._job, "sources": digests})


def _other_inputs(record: Mapping[str, Any], inputs: Inputs, digests: dict[str, str | None]) -> str | None:
    for name, digest in record["sources"].items():
        if name not in inputs.sources:
            return f"for {name}, which is not among the inputs"
        if name not in digests:
            try:
                with inputs.sources[name].open("rb") as file:
                    digests[name] = hashlib.file_digest(file, "sha256").hexdigest()
            except OSError as error:
                raise InputError(f"cannot check that {inputs.sources[name]} is unchanged: {error.strerror}") from None
        if digests[name] != digest:
            return f"for {name}, which has changed since"
    return None


def _mark(done: dict[str, Array], part: Path, by_row: bool) -> None:
    with open_parquet(part) as file:
        table = file.read([SOURCE, ROW] if by_row else [SOURCE], use_threads=False)
    if not by_row:
        done.update(dict.fromkeys(table[SOURCE].to_pylist(), np.ones(1, bool)))
        return
    sources, numbers = table[SOURCE].combine_chunks().dictionary_encode(), table[ROW].to_numpy()
    for index, name in enumerate(sources.dictionary.to_pylist()):
        rows, known = numbers[sources.indices.to_numpy() == index], done.get(name, np.zeros(0, bool))
        done[name] = np.pad(known, (0, max(rows.max() + 1 - len(known), 0)))
        done[name][rows] = True
