"""Finds the input files, and reads those that are one item each."""

import hashlib
import os
import stat
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa

from strop.batch.chunks import CHUNK_BYTES, SOURCE, Chunk, Done, Failure, Item
from strop.errors import InputError
from strop.inputs.feeds import is_input
from strop.inputs.folders import files_in


def find(root: Path, is_output: Callable[[Path], bool]) -> dict[str, Path]:
    """The files in order, by the names that the results know them by."""
    try:
        status = root.stat()
    except OSError as error:
        raise InputError(f"cannot read {root}: {error.strerror}") from None
    if not stat.S_ISDIR(status.st_mode):
        return {_text(root.name): root}
    paths = (path for path in files_in(root) if not is_output(path))
    return {_text(path.relative_to(root).as_posix()): path for path in paths}


def _text(name: str) -> str:
    """Parquet's text is UTF-8, which a file's name need not be."""
    return os.fsencode(name).decode(errors="backslashreplace")


def content_of(path: Path) -> bytes:
    try:
        if path.exists() and not path.is_file() and not path.is_dir():  # a pipe would never end
            raise InputError("it is not a regular file")
        if path.stat().st_size > CHUNK_BYTES and not is_input(str(path)):  # a film, say, need not fit in memory
            raise InputError("it is not a picture, a sound, a .npy file or a .npz file")
        return path.read_bytes()
    except (OSError, ValueError) as error:
        raise InputError(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from None


class Files:
    """Pictures, sounds and arrays."""

    schema = pa.schema([(SOURCE, pa.string())])

    def __init__(self, sources: dict[str, Path]) -> None:
        self.sources, self.count = sources, len(sources)
        self.partitions: dict[str, str] = {}
        self.options: dict[str, Any] = {}

    def chunks(self, done: Done, most_rows: int) -> Iterator[Chunk]:
        contents: dict[str, bytes] = {}
        failures: list[Failure] = []
        size = 0
        for name, path in self.sources.items():
            if name in done:
                continue
            try:
                contents[name] = content_of(path)
                size += len(contents[name])
            except InputError as error:
                failures.append(Failure(name, None, str(error)))
            if size >= CHUNK_BYTES or len(contents) + len(failures) >= most_rows:
                yield self._chunk(contents, failures)
                contents, failures, size = {}, [], 0
        if contents or failures:
            yield self._chunk(contents, failures)

    def _chunk(self, contents: dict[str, bytes], failures: list[Failure]) -> Chunk:
        digests = {name: hashlib.sha256(content).hexdigest() for name, content in contents.items()}
        items: list[Item] = list(contents.values())
        return Chunk(pa.table([list(contents)], schema=self.schema), items, digests, failures)
