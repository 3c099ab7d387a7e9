"""A model's file and the side files that it names, as they were when it was opened."""

from __future__ import annotations

import contextlib
import hashlib
import io
import os
import re
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any, TypeAlias

from strop.errors import InputError, ModelError
from strop.files.containment import real, relative_path, require_inside
from strop.files.contents import Contents
from strop.files.locations import beside, locate

if TYPE_CHECKING:
    from onnx import ModelProto

# What a user may give as a model's file.
FileLike: TypeAlias = "str | os.PathLike[str] | bytes | IO[bytes] | ModelProto | ModelFile"

LFS_POINTER = rb"(\xef\xbb\xbf)?\s*version https://git-lfs"
LFS_ADVICE = "a Git LFS pointer, and not the file that it stands for: run `git lfs pull`"

_NO_NAME = "the model"
# A side file's name is its path from the folder that it was found in. No such path starts in one of these ways.
_LISTING = "/"  # "/.a/.b" stands for the names that end so, in the folders that a reader has searched
_AT_TARGET = "../"  # "../w" is the w beside a link's target, where there is another beside the link


def is_file_like(model: object) -> bool:
    if isinstance(model, str | os.PathLike | bytes | bytearray | memoryview | ModelFile):
        return True
    return hasattr(model, "read") or _is_onnx_proto(model)


def is_exported_program(model: object) -> bool:
    """Whoever has one has imported PyTorch."""
    return isinstance(model, getattr(sys.modules.get("torch.export"), "ExportedProgram", ()))


def _is_onnx_proto(model: object) -> bool:
    """Without importing onnx, which would slow a cached start."""
    return getattr(getattr(model, "DESCRIPTOR", None), "full_name", None) == "onnx.ModelProto"


class ModelFile:
    """Readers take their bytes from here, and the cache takes the digests of those same bytes.

    Links are followed once, on opening, so that switching one later cannot pair the model with another's side files.
    """

    def __init__(self, name: str, contents: Contents | memoryview, path: Path | None = None) -> None:
        """Side files are looked for beside `path`."""
        self.name, self.path = name, path and real(path.parent) / path.name
        self._homes = list(dict.fromkeys([self.path, real(self.path)])) if self.path else []
        self._contents = contents if isinstance(contents, Contents) else Contents(contents)
        self.side_files: dict[str, Contents] = {}  # those that the model is made of
        self._probed: dict[str, Contents] = {}  # those that only a cache entry has asked about
        self._listings: dict[Path, list[Path]] = {}
        self._searched = False
        self._listing_digests: dict[str, str] = {}
        self._keeps_data = self._keeps_open = False
        self.may_make_up_weights = False  # for commands that look at a network or time it, and never show results

    @staticmethod
    def open(model: FileLike) -> ModelFile:
        given: Any = model
        if isinstance(given, ModelFile):
            return given
        if _is_onnx_proto(given):
            return ModelFile(_NO_NAME, Contents(_serialized(given)))
        if hasattr(given, "read") and not isinstance(given, os.PathLike):
            return _from_stream(given)
        if isinstance(place := locate(given), bytes):
            return ModelFile(_NO_NAME, Contents(place))
        file = ModelFile(place.name, Contents(b""), place)
        file._contents = Contents(path=file._homes[-1])
        return file

    @property
    def data(self) -> memoryview:
        return self._contents.data

    def head(self, size: int) -> memoryview:
        return self._contents.head(size)

    @property
    def size(self) -> int:
        """In bytes, with the side files that were read so far."""
        return self._contents.size + sum(side.size for side in self.side_files.values())

    # For readers.

    def side(self, name: str) -> memoryview:
        """Another file of the model, by the name that the model gives it."""
        relative = relative_path(name)
        if known := self.side_files.get(str(relative)):
            return known.data
        return self._read_side(str(relative), self._find(name))

    def peek(self, name: str | None = None) -> Contents:
        """The model's own file or another, to read a part of. That does not make it one of the `side_files`."""
        return self._contents if name is None else self._open_side(self._find(name))

    def _find(self, name: str) -> Path:
        if self.path is None:
            raise ModelError(f"it needs the file {name!r}, so it must be given as a path and not as bytes")
        places = (beside(home, relative_path(name)) for home in self.homes())
        return next(filter(os.path.lexists, places), self.path.parent / relative_path(name))

    def side_at(self, path: Path) -> memoryview:
        """Another file of the model, which a reader has found beside one of its `homes`."""
        names = (path.relative_to(home.parent).as_posix() for home in self._homes if path.is_relative_to(home.parent))
        name = min(names, key=len)
        return self._read_side(name if self._place(name) == path else _AT_TARGET + name, path)

    def _read_side(self, name: str, path: Path) -> memoryview:
        if name not in self.side_files:
            contents = self._open_side(path)
            if re.match(LFS_POINTER, contents.data[:512]):
                raise ModelError(f"its file {path.name!r} is {LFS_ADVICE}")
            self.side_files[name] = contents
        return self.side_files[name].data

    def known_side(self, suffix: str) -> memoryview | None:
        """The side file of this kind that an earlier reading found, since the folder may have changed or be gone."""
        return next((side.data for name, side in self.side_files.items() if name.lower().endswith(suffix)), None)

    def homes(self) -> Iterator[Path]:
        """The paths that its other files may lie beside: its own, and then, if that is a link, the one it leads to."""
        if len(self._homes) > 1:
            with contextlib.suppress(OSError):
                self.listing(self._homes[0].parent)  # before the reader finds nothing there
        yield from self._homes[:1]
        for target in self._homes[1:]:
            self.watch_folders()
            yield target

    def listing(self, folder: Path) -> list[Path]:
        """The paths in the folder of one of the `homes`, as they were when it was first listed."""
        if folder not in self._listings:
            self._listings[folder] = sorted(folder.iterdir())
        return self._listings[folder]

    def watch_folders(self) -> None:
        """Notes that a new file in the folder of one of the `homes` could give the model other side files."""
        self._searched = True

    def _place(self, name: str) -> Path:
        if not self._homes:
            raise FileNotFoundError("the model has no path")
        if name.startswith(_AT_TARGET):
            return self._homes[-1].parent / name.removeprefix(_AT_TARGET)
        places = [home.parent / name for home in self._homes]
        return next(filter(os.path.lexists, places), places[0])

    def _open_side(self, path: Path) -> Contents:
        require_inside(path, *(home.parent for home in self._homes))
        contents = Contents(path=path)
        if not self._contents.is_still_at(self._homes[-1]) or not self._is_beside_its_model(path):
            raise ModelError(f"it has changed since it was opened, so {path.name!r} may belong to another version")
        return contents

    def _is_beside_its_model(self, side: Path) -> bool:
        """A side file beside a link goes with what the link leads to now. Kubernetes switches such links together."""
        link, target = self._homes[0], self._homes[-1]
        if link == target or (real(side) == side and side.is_relative_to(target.parent)):
            return True
        return self._contents.is_still_at(link)

    # For the cache.

    def dependencies(self) -> tuple[str, ...]:
        """The names of what a reading depended on besides the model's own file, for `side_digest`."""
        if not self._searched:
            return tuple(self.side_files)
        # Only files like those that were found could have been chosen.
        suffixes = {Path(name).suffix.lower() for name in (self.name, *self.side_files)} if self.side_files else {""}
        return (*self.side_files, "".join(_LISTING + suffix for suffix in sorted(suffixes)))

    @property
    def digest(self) -> str:
        return self._contents.digest

    def side_digest(self, name: str) -> str:
        """Raises an OSError or a ModelError if there is no such side file."""
        if name.startswith(_LISTING):
            return self._listing_digest(name)
        if name not in self.side_files and name not in self._probed:
            self._probed[name] = self._open_side(self._place(name))
            self._probed[name].release()  # a model may have more side files than a process may have open
        return (self.side_files.get(name) or self._probed[name]).digest

    def _listing_digest(self, name: str) -> str:
        if name not in self._listing_digests:
            if not self._homes:
                raise FileNotFoundError("the model has no path")
            suffixes = tuple(name.split(_LISTING)[1:])
            found = [
                (home.name, [path.name for path in self.listing(home.parent) if path.name.lower().endswith(suffixes)])
                for home in self._homes
            ]
            self._listing_digests[name] = hashlib.sha256(repr(found).encode()).hexdigest()
        return self._listing_digests[name]

    def adopt(self, dependencies: Iterable[str]) -> None:
        """Takes those of a cache entry, whose digests have matched, in place of a reading."""
        for name in dependencies:
            if name.startswith(_LISTING):
                self._searched = True
            elif name not in self.side_files:
                self.side_files[name] = self._probed[name]

    # For sessions.

    def release(self) -> None:
        """Closes the files and frees the memory of the large ones. They are read again if they are needed."""
        self._probed = {}
        if not self._keeps_data:
            self._contents.release(keep_open=self._keeps_open)
            for side in self.side_files.values():
                side.release()

    def give_up(self) -> list[memoryview]:
        """The memory that the large files were read into. Only one who has all the views of it may destroy it."""
        return [data for contents in (self._contents, *self.side_files.values()) for data in contents.give_up()]

    def keep_data(self) -> None:
        """From now on, all that was read stays in memory."""
        self._keeps_data = True
        for contents in (self._contents, *self.side_files.values()):
            _ = contents.data

    def keep_open(self) -> None:
        """From now on, `release` leaves the model's own file open, so that it outlives its name."""
        self._keeps_open = True

    def portable(self) -> ModelFile | None:
        """The same with no need of this machine's disk, or None if a large file has changed."""
        try:
            other = ModelFile(self.name, self._contents.in_memory())
            other.side_files = {name: side.in_memory() for name, side in self.side_files.items()}
        except ModelError:
            return None
        other._searched, other._listing_digests = self._searched, dict(self._listing_digests)
        return other


def _serialized(proto: ModelProto) -> bytes:
    from google.protobuf.message import EncodeError

    try:
        return bytes(proto.SerializeToString(deterministic=True))
    except (EncodeError, ValueError) as error:
        raise ModelError(
            f"the ModelProto cannot be serialized ({error}). If it is over 2 GB, write it with"
            " onnx.save(model, path, save_as_external_data=True) and open that path"
        ) from None


def _from_stream(stream: IO[bytes]) -> ModelFile:
    """The rest of an open file. If that has a path, side files are looked for beside it."""
    if isinstance(stream, io.TextIOBase):
        raise InputError("the model's file is open as text: open it with mode 'rb'")
    try:
        data = stream.read()
        is_at_its_end = not data and stream.seekable() and stream.tell() > 0
    except (OSError, ValueError) as error:
        raise InputError(f"cannot read the model from its open file: {error!r}") from None
    if not isinstance(data, bytes | bytearray):
        raise InputError("the model's file does not give bytes: open it with mode 'rb'")
    if is_at_its_end:
        raise InputError("the model's open file is at its end: call its seek(0) first")
    with contextlib.suppress(AttributeError, OSError, TypeError, ValueError):
        if os.path.samestat(os.fstat(stream.fileno()), (path := Path(os.fsdecode(stream.name))).stat()):
            return ModelFile(path.name, Contents(bytes(data)), path)
    return ModelFile(_NO_NAME, Contents(bytes(data)))
