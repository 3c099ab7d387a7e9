"""The bytes of one file, which stay the same whatever happens to the file."""

from __future__ import annotations

import io
import os
import sys
import weakref
from pathlib import Path
from typing import Any

import numpy as np

from strop.errors import ModelError

SMALL = 1 << 20  # bytes. Such a file stays in memory; a copy of a larger one would double a session's memory
_PART, _READERS = 1 << 24, 4  # bytes that a thread reads at a time; threads
_CHUNK = 1 << 18  # bytes that are hashed at a time, while they are still in the CPU's cache


class Contents:
    """Hashed and read through one open file, each only when it is needed.

    `digest` is always that of `data`. Where the bytes are read after they were hashed, they are hashed again and
    compared, since no timestamp proves that a file is unchanged.
    """

    def __init__(self, data: bytes | memoryview | None = None, path: Path | None = None) -> None:
        """Either the bytes themselves, or the path of a file, which is opened now."""
        self._data = None if data is None else memoryview(data)
        self._path, self._digest = path, ""
        self._file = self._open(path) if path else None
        self._status = os.fstat(self._file.fileno()) if self._file else None
        self.size = self._status.st_size if self._status else len(self.data)

    def _open(self, path: Path) -> io.FileIO:
        try:
            file = io.FileIO(path)
        except OSError as error:
            raise _unreadable(path, error) from None
        self._close = weakref.finalize(self, file.close)
        return file

    @property
    def data(self) -> memoryview:
        """Raises a ModelError if the bytes are not in memory, and the file no longer has them."""
        if (data := self._data) is None:
            data = self._data = self._read()
            self._close_file()
        return data

    def head(self, size: int) -> memoryview:
        return self.part(0, size)

    def part(self, start: int, stop: int) -> memoryview:
        """A slice of the bytes, for which a large file is not read whole."""
        if self._data is not None or self._file is None or self.size <= SMALL:
            return self.data[start:stop]
        part = np.empty(max(min(stop, self.size) - start, 0), np.uint8).data
        self._fill(self._file, part, start)
        return part

    @property
    def digest(self) -> str:
        if not self._digest:
            if self._data is None and self._file and self.size > SMALL:
                self._digest = self._hash_in_chunks(self._file)
            else:
                self._digest = hasher(self.data).hexdigest()
        return self._digest

    def release(self, *, keep_open: bool = False) -> None:
        """Closes the file, and keeps only the digest of a large one."""
        if self._path:
            _ = self.digest
            if self.size > SMALL:
                self._data = None
            if not keep_open:
                self._close_file()

    def give_up(self) -> list[memoryview]:
        """The bytes of a large file, for the caller to destroy. They are read again if they are needed."""
        data = self._data
        self.release(keep_open=True)
        return [data] if data is not None and self._data is None else []

    def is_still_at(self, path: Path) -> bool:
        """Whether `path` still leads to the file that was opened, or to an equal one."""
        if self._status is None:
            return True
        try:
            now = path.stat()
            if os.path.samestat(now, self._status) and _last_write(now) == _last_write(self._status):
                return True
            return path.is_file() and Contents(path=path).digest == self.digest
        except (OSError, ModelError):
            return False

    def _read(self) -> memoryview:
        assert self._path and self._status
        data = np.empty(self.size, np.uint8).data
        if file := self._file:
            self._fill_whole(file, data)
            if not self._digest and _last_write(os.fstat(file.fileno())) != _last_write(self._status):
                raise self._changed()
        elif self._path.is_file():
            with self._open(self._path) as file:
                self._fill_whole(file, data)
        else:
            raise self._changed()
        if self._digest and hasher(data).hexdigest() != self._digest:
            raise self._changed()
        return data.toreadonly()

    def _hash_in_chunks(self, file: io.FileIO) -> str:
        digest, buffer = hasher(), memoryview(bytearray(_CHUNK))
        for offset in range(0, self.size, _CHUNK):
            self._fill(file, chunk := buffer[: self.size - offset], offset)
            digest.update(chunk)
        return str(digest.hexdigest())

    def _fill_whole(self, file: io.FileIO, data: memoryview) -> None:
        """Most of the time goes on providing fresh pages, which threads can share. On Windows a read moves the file."""
        if len(data) < 2 * _PART or sys.platform == "win32":
            return self._fill(file, data, 0)
        from concurrent.futures import ThreadPoolExecutor

        with ThreadPoolExecutor(_READERS) as pool:
            list(pool.map(lambda at: self._fill(file, data[at : at + _PART], at), range(0, len(data), _PART)))
        return None

    def _fill(self, file: io.FileIO, buffer: memoryview, offset: int) -> None:
        while buffer:
            try:
                count = _read_at(file, buffer[: 1 << 30], offset)  # macOS refuses over 2 GB at once
            except OSError as error:
                raise _unreadable(self._path, error) from None
            if not count:
                raise self._changed()
            buffer, offset = buffer[count:], offset + count

    def _close_file(self) -> None:
        if self._file:
            self._file = None
            self._close()

    def _changed(self) -> ModelError:
        return ModelError(f"{self._path} has changed since it was opened")

    def in_memory(self) -> Contents:
        """The same bytes, with no need of the file. These contents stay as they are."""
        data = self._data
        return Contents(self._read() if data is None else data)

    def __reduce__(self) -> tuple[Any, ...]:
        return Contents, (bytes(self.data),)


def hasher(data: bytes | memoryview = b"") -> Any:
    """Every cached start hashes the whole model. BLAKE3 resists collisions as SHA-256 does, at four times its speed."""
    from blake3 import blake3

    return blake3(data)


def _read_at(file: io.FileIO, buffer: memoryview, offset: int) -> int:
    if sys.platform == "win32":
        file.seek(offset)
        return file.readinto(buffer) or 0
    return os.preadv(file.fileno(), [buffer], offset)  # a forked child shares the file's position


def _last_write(status: os.stat_result) -> tuple[int, int]:
    return status.st_size, status.st_mtime_ns


def _unreadable(path: Path | None, error: OSError) -> ModelError:
    return ModelError(f"cannot read {path}: {error.strerror}")
