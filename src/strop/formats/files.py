"""A model's bytes, mapped and not read, and the files beside it that it names."""

from __future__ import annotations

import mmap
import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from strop.errors import ModelError
from strop.formats.identify import LFS_ADVICE, LFS_POINTER, matches
from strop.locations import beside
from strop.side_files import real, relative_path, require_inside


def _mapped(path: Path) -> memoryview:
    try:
        with path.open("rb") as file:
            return memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) if path.stat().st_size else b"")
    except OSError as error:
        raise ModelError(f"cannot read {path}: {error.strerror}") from None


@dataclass
class ModelFile:
    name: str
    data: memoryview
    path: Path | None = None
    side_files: dict[Path, memoryview] = field(default_factory=dict)  # the cache watches these too
    may_make_up_weights: bool = False  # for commands that look at a network or time it, and never show results

    @staticmethod
    def open(model: Path | bytes) -> ModelFile:
        if isinstance(model, bytes):
            return ModelFile("the model", memoryview(model))
        return ModelFile(model.name, _mapped(model), model)

    def side(self, name: str) -> memoryview:
        """Another file of the model, by the name that the model gives it."""
        relative = relative_path(name)
        if self.path is None:
            raise ModelError(f"it needs the file {name!r}, so it must be given as a path and not as bytes")
        places = (beside(home, relative) for home in self.homes())
        return self.side_at(next(filter(os.path.lexists, places), self.path.parent / relative))

    def side_at(self, path: Path) -> memoryview:
        """Another file of the model, which a reader has found beside one of its `homes`."""
        assert self.path is not None
        if path not in self.side_files:
            require_inside(path, self.path.parent, real(self.path).parent)
            self.side_files[path] = _mapped(path)
        if matches(LFS_POINTER, self.side_files[path]):
            raise ModelError(f"its file {path.name!r} is {LFS_ADVICE}")
        return self.side_files[path]

    def homes(self) -> Iterator[Path]:
        """The paths that its other files may lie beside: its own, and then, if that is a link, the one it leads to."""
        if self.path is not None:
            yield self.path
            if self.path.is_symlink():
                self.watch(self.path.parent)
                yield real(self.path)

    def watch(self, folder: Path) -> None:
        """For a folder in which a new file or a changed link would give the model other side files."""
        self.side_files[folder] = memoryview(b"")
