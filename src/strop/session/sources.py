"""What a Session keeps of its model, so that it can be compiled again: for another case, or in another process."""

from __future__ import annotations

import contextlib
import copy
import hashlib
import mmap
import os
import time
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, TypeAlias

import numpy as np

from strop.errors import InputError, UnsupportedError
from strop.ir.types import OBJECT, U8, Array
from strop.locations import locate
from strop.runtime import cpu
from strop.runtime.cache.entries import own_code, short_hash
from strop.runtime.cache.folder import QUICK_TO_HASH, Folder, file_digest, last_change
from strop.runtime.memory import aligned, checksum
from strop.runtime.program import Program

if TYPE_CHECKING:
    from strop.formats.files import ModelFile
    from strop.ir.graph import Graph


class Files:
    """A model's file and its side files, by name, as they were when it was opened.

    Bytes and small files are kept. Of a large file only the hash is, since a copy would double a session's memory.
    """

    def __init__(self, model: Path | bytes) -> None:
        self._opened, self._path = time.time_ns(), model.absolute() if isinstance(model, Path) else None
        self.name = model.name if isinstance(model, Path) else "the model"
        self.side_files: tuple[str, ...] = ()
        self._contents = {self.name: model} if isinstance(model, bytes) else {}
        self._digests: dict[str, str] = {}
        self._all_kept = False

    def digest(self, name: str, folder: Folder | None) -> str:
        if name not in self._digests:
            self._digests[name] = self._first_digest(name, folder)
        return self._digests[name]

    def _first_digest(self, name: str, folder: Folder | None) -> str:
        if name not in self._contents:
            if (path := self._place(name)).is_dir():  # a folder that was searched for a side file
                return short_hash(sorted(file.name for file in path.iterdir()))
            if path.stat().st_size > QUICK_TO_HASH:
                return file_digest(path, folder)
            self._contents[name] = path.read_bytes()
        return hashlib.sha256(self._contents[name]).hexdigest()

    def _place(self, name: str) -> Path:
        if self._path is None:
            raise FileNotFoundError(name)
        return self._path.parent / name

    def read(self, folder: Folder | None, **options: Any) -> Graph:
        """`options` are those of `formats.read`."""
        from strop.builder.core import NeedsInputs
        from strop.formats import read
        from strop.formats.files import ModelFile

        with self._on_disk() as path:
            file = ModelFile.open(path) if path else ModelFile(self.name, memoryview(self._contents[self.name]))
            try:
                graph = read(file, **options)
            except NeedsInputs:
                self._note(file, folder)
                raise
            self._note(file, folder)
        return graph

    def _note(self, file: ModelFile, folder: Folder | None) -> None:
        if file.path:
            self.add_side_files(Path(os.path.relpath(side, file.path.parent)).as_posix() for side in file.side_files)
        for name in (self.name, *self.side_files):
            self.digest(name, folder)

    def add_side_files(self, names: Iterable[str]) -> None:
        self.side_files = tuple(dict.fromkeys([*self.side_files, *names]))

    @contextlib.contextmanager
    def _on_disk(self) -> Iterator[Path | None]:
        """Readers find side files by their paths, so those that were kept are written out for a moment."""
        if self._path and not (self._all_kept and self._differs_from_disk()):
            yield self._path
        elif not self.side_files:
            yield None
        else:
            import tempfile

            with tempfile.TemporaryDirectory(prefix="strop-", ignore_cleanup_errors=True) as scratch:
                for name, content in self._contents.items():
                    Path(scratch, name).parent.mkdir(parents=True, exist_ok=True)
                    Path(scratch, name).write_bytes(content)
                yield Path(scratch, self.name)

    def _differs_from_disk(self) -> bool:
        try:
            return any(self._place(name).read_bytes() != content for name, content in self._contents.items())
        except OSError:
            return True

    def untouched(self) -> bool:
        """Whether the files are still those that were opened. If not, what was read may not be what was hashed."""
        try:
            changes = [last_change(self._place(name).stat()) for name in (self.name, *self.side_files) if self._path]
        except OSError:
            return False
        return not any(self._opened <= change <= time.time_ns() for change in changes)

    def keep_all(self) -> bool:
        """Reads the large files into memory. False if one is gone, or has changed."""
        for name in {self.name, *self.side_files} - self._contents.keys() if self._path else ():
            try:
                if (path := self._place(name)).is_dir():
                    continue
                content = path.read_bytes()
            except OSError:
                return False
            if hashlib.sha256(content).hexdigest() != self._digests[name]:
                return False
            self._contents[name] = content
        self._all_kept = True
        return True

    def portable(self) -> Self | None:
        """The same with no need of this machine's disk, unless it is too late for that."""
        other = copy.copy(self)
        other._contents, other._digests = dict(self._contents), dict(self._digests)
        complete, other._path = other.keep_all(), None
        return other if complete else None


class Built:
    """A Graph. Its constants are not its own: they are a user's arrays, or views of a mapped file."""

    def __init__(self, graph: Graph) -> None:
        self.graph, self._sums = graph, _checksums(graph)

    def portable(self) -> Self | None:
        return self if self._sums is not None and _checksums(self.graph) == self._sums else None


def _checksums(graph: Graph) -> list[int] | None:
    """None if a constant's file was cut short: to read it would end the process."""
    values = dict.fromkeys([*graph.sinks, *graph.named.values(), *(x for node in graph.walk() for x in node.inputs)])
    held = [*(value.data for value in values), *(variable.initial for variable in graph.variables)]
    arrays = [array for array in held if array is not None and array.dtype != OBJECT]
    if any(_is_cut_short(mapping) for mapping in _mappings(arrays)):
        return None
    return [checksum(np.ascontiguousarray(array.ravel("K")).view(U8)) for array in arrays]


def _mappings(arrays: Iterable[Array]) -> set[mmap.mmap]:
    def owner(x: Any) -> Any:
        below = x.obj if isinstance(x, memoryview) else getattr(x, "base", None)
        return x if below is None else owner(below)

    return {x for x in map(owner, arrays) if isinstance(x, mmap.mmap)}


def _is_cut_short(mapping: mmap.mmap) -> bool:
    try:
        return mapping.size() < len(mapping)
    except (OSError, ValueError):  # it maps no file
        return False


class Compiled:
    """The program itself, which travels in place of a model that is no longer to be had."""

    def __init__(self, program: Program) -> None:
        self._program, self._made_for = replace(program, steps=()), (own_code(), cpu.convention())

    def program(self) -> Program:
        if self._made_for != (own_code(), cpu.convention()) or not cpu.features().issuperset(self._program.features):
            raise UnsupportedError(
                "this session's model had changed or was gone when the session was pickled, and the code that came in "
                f"its place (for {self._program.target}) does not suit this CPU or this version of strop"
            )
        weights = aligned(self._program.weights.size)
        weights[:] = self._program.weights
        self._program.weights = weights
        return self._program

    def portable(self) -> Self:
        return self


Source: TypeAlias = Files | Built | Compiled


def source_of(model: object) -> Files | Built:
    if isinstance(model, str | os.PathLike | bytes | bytearray | memoryview):
        return Files(locate(model))  # type: ignore[arg-type]
    from strop.ir.graph import Graph

    if not isinstance(model, Graph):
        raise InputError(f"a model is a path, bytes, a Graph or an hf:// address, got {type(model).__name__}")
    return Built(model)
