"""A model's files, as a Session found them."""

from __future__ import annotations

import contextlib
import copy
import hashlib
import os
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from strop.locations import locate
from strop.runtime.cache.entries import short_hash
from strop.runtime.cache.folder import Folder, file_digest, last_change

if TYPE_CHECKING:
    from strop.formats.files import ModelFile
    from strop.ir.graph import Graph

QUICK_TO_HASH = 1 << 20  # bytes
_LISTING = "/"  # the side file "/.a/.b" stands for the names that end so, in a folder that a reader has searched


class Files:
    """A model's file and its side files, by name, as they were when it was opened.

    Bytes and small files are kept. Of a large file only the hash is, since a copy would double a session's memory.
    """

    def __init__(self, given: str | os.PathLike[str] | bytes) -> None:
        model, self._opened = locate(given), time.time_ns()
        self._path = model.absolute() if isinstance(model, Path) else None
        self._from_hub = isinstance(given, str) and given.startswith("hf://")
        self.name = model.name if isinstance(model, Path) else "the model"
        self.side_files: tuple[str, ...] = ()
        self._contents = {self.name: model} if isinstance(model, bytes) else {}
        self._digests: dict[str, str] = {}
        self._all_kept, self._name_beside_them = False, self.name

    def digest(self, name: str, folder: Folder | None) -> str:
        if name not in self._digests:
            self._digests[name] = self._first_digest(name, folder)
        return self._digests[name]

    def _first_digest(self, name: str, folder: Folder | None) -> str:
        if name.startswith(_LISTING):
            return self._listing_digest(name)
        if name not in self._contents:
            if not (path := self._place(name)).is_file():
                raise FileNotFoundError(f"{path} is gone")
            if path.stat().st_size > QUICK_TO_HASH:
                return file_digest(path, folder)
            self._contents[name] = path.read_bytes()
        return hashlib.sha256(self._contents[name]).hexdigest()

    def _listing_digest(self, name: str) -> str:
        suffixes = tuple(name.split(_LISTING)[1:])
        listings = {home: sorted(file.name for file in home.parent.iterdir()) for home in self._homes()}
        return short_hash(
            [(home.name, [x for x in names if x.lower().endswith(suffixes)]) for home, names in listings.items()]
        )

    def _homes(self) -> list[Path]:
        """Side files lie beside the model's path or, if that is a link, beside what it leads to."""
        if self._path is None:
            raise FileNotFoundError("the model has no path")
        return [self._path, self._path.resolve()] if self._path.is_symlink() else [self._path]

    def _place(self, name: str) -> Path:
        places = [home.parent / name for home in self._homes()]
        return next(filter(os.path.lexists, places), places[0])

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
        sides = [path for path in file.side_files if not path.is_dir()]
        for side in sides:
            home = next(home for home in file.homes() if side.is_relative_to(home.parent))
            self.add_side_files([side.relative_to(home.parent).as_posix()])
        if len(sides) < len(file.side_files):  # only files like those that were found could have been chosen
            suffixes = sorted({path.suffix.lower() for path in (Path(self.name), *sides)}) if sides else [""]
            self.add_side_files(["".join(_LISTING + suffix for suffix in suffixes)])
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
                for name, content in {**self._contents, self._name_beside_them: self._contents[self.name]}.items():
                    Path(scratch, name).parent.mkdir(parents=True, exist_ok=True)
                    Path(scratch, name).write_bytes(content)
                yield Path(scratch, self._name_beside_them)

    def _differs_from_disk(self) -> bool:
        try:
            return any(self._place(name).read_bytes() != content for name, content in self._contents.items())
        except OSError:
            return True

    def untouched(self) -> bool:
        """Whether the files are still those that were opened. If not, what was read may not be what was hashed."""
        if self._from_hub:  # its files never change, but they may have been downloaded just now
            return True
        try:
            changes = [last_change(self._place(name).stat()) for name in self._names() if self._path]
        except OSError:
            return False
        return not any(self._opened <= change <= time.time_ns() for change in changes)

    def _names(self) -> set[str]:
        return {name for name in (self.name, *self.side_files) if not name.startswith(_LISTING)}

    def keep_all(self) -> bool:
        """Reads the large files into memory. False if one is gone, or has changed."""
        for name in self._names() - self._contents.keys():
            try:
                content = self._place(name).read_bytes()
            except OSError:
                return False
            if hashlib.sha256(content).hexdigest() != self._digests[name]:
                return False
            self._contents[name] = content
        if self._path and not all(os.path.lexists(self._path.parent / name) for name in self._names()):
            self._name_beside_them = self._homes()[-1].name
        self._all_kept = True
        return True

    def portable(self) -> Self | None:
        """The same with no need of this machine's disk, unless it is too late for that."""
        other = copy.copy(self)
        other._contents, other._digests = dict(self._contents), dict(self._digests)
        complete, other._path = other.keep_all(), None
        return other if complete else None
