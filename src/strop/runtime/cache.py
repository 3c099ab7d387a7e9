"""Compiled programs on disk. The cache is disposable: whatever cannot be read or written only costs time."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import mmap
import os
import pickle
import struct
import time
import zlib
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from strop.ir.types import U8
from strop.runtime.program import Program
from strop.runtime.system import cpu_identity

MOST_BYTES = 8 << 30
_HEADER = struct.Struct("<QQQII")  # lengths of the description and the weights, modification time, their checksums
_PAGE = 4096
_QUICK_TO_HASH = 1 << 20


def default_folder() -> Path:
    if folder := os.environ.get("STROP_CACHE_DIR"):
        return Path(folder)
    import platformdirs

    return platformdirs.user_cache_path("strop")


def _hash(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:40]


@functools.cache
def _own_code() -> str:
    digest = hashlib.sha256()
    for folder, _, names in sorted(os.walk(Path(__file__).parent.parent)):
        for name in sorted(name for name in names if name.endswith(".py")):
            digest.update(Path(folder, name).read_bytes())
    return digest.hexdigest()


class Cache:
    def __init__(self, folder: Path) -> None:
        self._folder, self._made = folder, time.time_ns()

    def digest(self, model: Path | bytes) -> str:
        """A hash of the content. That of a large file is remembered by its path, size and times."""
        if isinstance(model, bytes):
            return hashlib.sha256(model).hexdigest()
        if model.is_dir():  # a folder that was searched for a side file
            return _hash(sorted((x.name, x.is_symlink() and os.path.realpath(x)) for x in model.iterdir()))
        if not model.is_file():  # a pipe or a device would never end; the reader says what is wrong
            return ""
        status = model.stat()
        note = (
            self._folder / f"{_hash(str(model.resolve()), status.st_size, status.st_mtime_ns, status.st_ctime_ns)}.hash"
        )
        with contextlib.suppress(OSError):
            if len(remembered := note.read_bytes()) == 32:
                return remembered.hex()
        with model.open("rb") as file:
            digest = hashlib.file_digest(file, "sha256").digest()
        # A file that has only just changed could change again within one tick of the file system's clock.
        if status.st_size > _QUICK_TO_HASH and time.time_ns() - _changed(status) > 2e9:
            self._write(note, [digest], time.time_ns())
        return digest.hex()

    def entry(self, model: Path | bytes, options: object) -> Path:
        """The model's name counts, since its side files may be named after it."""
        name = model.name if isinstance(model, Path) else None
        return self._folder / f"{_hash(self.digest(model), name, options, _own_code(), cpu_identity())}.program"

    def load(self, entry: Path, model: Path | bytes) -> Program | None:
        try:
            with entry.open("rb") as file:
                modified = os.fstat(file.fileno()).st_mtime_ns
                data = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
            length, size, written, description_sum, weights_sum = _HEADER.unpack_from(data)
            description, weights = data[_HEADER.size :][:length], data[_weights_start(length) :]
            # Summing the weights would take longer than all the rest, so a file that is as we left it is trusted.
            intact = len(weights) == size and (modified == written or zlib.crc32(weights) == weights_sum)
            if not intact or zlib.crc32(description) != description_sum:
                return None
            program, side_files = pickle.loads(description)
            if any(self.digest(_home(model) / name) != digest for name, digest in side_files.items()):
                return None
        except (OSError, ValueError, struct.error, ImportError):  # the last: another NumPy's pickle
            return None
        assert isinstance(program, Program)
        program.weights = np.frombuffer(weights, U8)
        return program

    def store(self, entry: Path, program: Program, model: Path | bytes, side_files: Sequence[Path]) -> None:
        """Unless a file has changed since this object was made: the program might then not be the one for its hash."""
        try:
            digests = {os.path.relpath(path, _home(model)): self.digest(path) for path in side_files}
            files = [*side_files, model] if isinstance(model, Path) else []
            if any(self._made <= _changed(path.stat()) <= time.time_ns() for path in files):
                return
        except OSError:
            return
        description, weights = (
            pickle.dumps((replace(program, weights=np.empty(0, U8), steps=()), digests)),
            program.weights.data,
        )
        written = (int(time.time()) - 2) * 10**9
        header = _HEADER.pack(len(description), len(weights), written, zlib.crc32(description), zlib.crc32(weights))
        self._write(entry, [(header + description).ljust(_weights_start(len(description)), b"\0"), weights], written)
        self._trim(keep=entry)

    def _write(self, path: Path, parts: Iterable[bytes | memoryview], modified: int) -> None:
        """Whole or not at all. The folder is private to its user, since it holds code."""
        draft = path.with_suffix(f".{os.urandom(6).hex()}.draft")
        try:
            self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            with draft.open("wb") as file:
                file.writelines(parts)
            os.utime(draft, ns=(time.time_ns(), modified))
            draft.replace(path)
        except OSError:
            with contextlib.suppress(OSError):
                draft.unlink()

    def _trim(self, keep: Path) -> None:
        """Removes the programs that were read longest ago."""
        with contextlib.suppress(OSError):
            entries = sorted(
                ((path.stat(), path) for path in self._folder.glob("*.program")), key=lambda e: -e[0].st_atime
            )
            total = 0
            for status, path in entries:
                total += status.st_size
                if total > MOST_BYTES and path != keep:
                    path.unlink()


def _home(model: Path | bytes) -> Path:
    """The folder of the model's side files."""
    return model.parent if isinstance(model, Path) else Path()


def _changed(status: os.stat_result) -> int:
    return max(status.st_mtime_ns, status.st_ctime_ns)  # on Windows the second is the time of creation


def _weights_start(description_length: int) -> int:
    return -(-(_HEADER.size + description_length) // _PAGE) * _PAGE
