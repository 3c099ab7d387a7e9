"""Compiled programs on disk. The cache is disposable: whatever cannot be read or written only costs time."""

from __future__ import annotations

import contextlib
import mmap
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Protocol

from strop.errors import ModelError
from strop.files.model_file import ModelFile
from strop.runtime import cpu
from strop.runtime.cache import segments
from strop.runtime.cache.entries import TUNED, Entry, Key, label_for, packed, short_hash, source_hash
from strop.runtime.cache.folder import SIZE, Folder, log
from strop.runtime.program import Program
from strop.runtime.weights import Segment

if TYPE_CHECKING:
    from strop.runtime.gpu.program import GpuProgram

_QUICK_TO_SUM = 4 << 20  # bytes of weights. More are summed only at the first start after the entry was touched
_DAMAGED = "is damaged"
_DIFFERENCES = {  # by the field of a key, from the farthest miss to the nearest
    "content": "was compiled from other model content",
    "code": "was compiled by another version of strop",
    "convention": "was compiled for another operating system or architecture",
    "options": "was compiled with other options (shapes, outputs or signature)",
}


class Model(Protocol):
    """A model's file, or a Graph."""

    name: str

    @property
    def digest(self) -> str: ...


class _Miss(Exception):
    """Why an entry will not do."""


class Cache:
    """The entries for one model with one set of options. `target` is the only one that will do, if it is named."""

    def __init__(self, folder: Folder, model: Model, options: object, target: str | None) -> None:
        self._folder, self._model, self._target = folder, model, target
        self._sound: dict[str, Segment] = {}  # those that were found in the folder
        content, tuned = model.digest[:32], TUNED + short_hash(cpu.identity(), target)
        self._key = Key(content, short_hash(options), source_hash(), cpu.convention(), tuned, "", label_for(model.name))

    def load(self) -> Entry | None:
        """The entry for this very CPU, or else the best of those that were warmed. A miss is logged."""
        try:
            keys = self._folder.keys()
        except OSError as error:
            self._log_miss([f"the folder cannot be read: {error.strerror}"], [])
            return None
        reasons: list[str] = []
        alike = [key for key in keys if not self._difference(key)]
        tuned, others = ([key for key in alike if (key.cpu == self._key.cpu) is own] for own in (True, False))
        entry = self._best(tuned, reasons) or self._best(others, reasons)
        if not entry:
            self._log_miss(reasons or [self._nearest_miss(keys)], keys)
            return None
        if damage := [reason for reason in reasons if _DAMAGED in reason]:
            log().warning("strop starts %r from other code, maybe slower: %s", self._model.name, "; ".join(damage))
        if isinstance(self._model, ModelFile):
            self._model.adopt(entry.side_files)
        return entry

    def _best(self, keys: Sequence[Key], reasons: list[str]) -> Entry | None:
        """The sound one that uses the most of this CPU."""
        opened = []
        for key in keys:
            try:
                opened.append((key, self._open(key)))
            except _Miss as miss:
                reasons.append(str(miss))
        for key, entry in sorted(opened, key=lambda candidate: -len(candidate[1].program.features)):
            try:
                with _as_miss(key):
                    found = tuple(map(self._segment, entry.segments))
            except _Miss as miss:
                reasons.append(str(miss))
                continue
            entry.program.weights = replace(entry.program.weights, segments=found)
            return entry
        return None

    def _segment(self, name: str) -> Segment:
        with (self._folder.path / segments.file_name(self._key, name)).open("rb") as file:
            self._folder.require_trust(status := os.fstat(file.fileno()))
            data = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
        large = len(data) > _QUICK_TO_SUM
        checked = large and self._folder.was_checked(status)
        self._sound[name] = segments.unpacked(name, data, check_data=not checked)
        if large and not checked:
            self._folder.mark_checked(status)
        return self._sound[name]

    def segments(self) -> list[Segment]:
        """The weights that the cache has of this model, for a compilation to refer to."""
        found = []
        with contextlib.suppress(OSError):
            for name in filter(None, (segments.segment_in(self._key, file) for file in self._folder.names())):
                with contextlib.suppress(OSError, ValueError):
                    found.append(self._segment(name))
        return found

    def _open(self, key: Key) -> Entry:
        if key.cpu != self._key.cpu and not (key.warmed and self._target in (None, key.cpu)):
            raise _Miss(f"{_title(key)} is for another CPU, or another STROP_TARGET")
        with _as_miss(key), (self._folder.path / key.file_name).open("rb") as file:
            self._folder.require_trust(os.fstat(file.fileno()))
            entry = Entry(key, file.read())
        if key.warmed and (lacking := sorted(set(entry.program.features) - cpu.features())):
            raise _Miss(f"this CPU is too old for {_title(key)}: it lacks {', '.join(lacking)}")
        try:
            if self._side_hash(entry.side_files) == key.side_files:
                return entry
        except (OSError, ModelError):
            pass
        raise _Miss(f"{_title(key)} was compiled from other side files ({', '.join(entry.side_files)})")

    def _side_hash(self, names: Iterable[str]) -> str:
        """The model's name counts here, since its side files may be named after it."""
        model = self._model
        digests = [(name, model.side_digest(name)) for name in names] if isinstance(model, ModelFile) else []
        return short_hash(self._model.name, digests, length=32) if digests else ""

    def _difference(self, key: Key) -> str | None:
        return next((field for field in _DIFFERENCES if getattr(key, field) != getattr(self._key, field)), None)

    def _nearest_miss(self, keys: Sequence[Key]) -> str:
        alike = {
            self._difference(key) for key in keys if key.content == self._key.content or key.label == self._key.label
        }
        nearest = next((text for field, text in reversed(_DIFFERENCES.items()) if field in alike), None)
        return f"its entry {nearest}" if nearest else "no entry has this model's content"

    def _log_miss(self, reasons: Sequence[str], keys: Sequence[Key]) -> None:
        """A miss is routine, except in a folder that was warmed to prevent it."""
        write = log().warning if not self._folder.private and any(key.warmed for key in keys) else log().info
        reason = "; ".join(dict.fromkeys(reasons))
        write("strop compiles %r, as the cache in %s misses: %s", self._model.name, self._folder.path, reason)

    def store(self, program: Program | GpuProgram) -> None:
        """For this very CPU."""
        try:
            if program.size > SIZE.value:
                raise OSError(f"it is larger than the {SIZE.value:,} bytes that {SIZE.variable} allows")
            self._write(self._key, program, for_all=False)
            self._folder.trim()
        except OSError as error:
            log().info("strop cannot keep %r in the cache in %s: %s", self._model.name, self._folder.path, error)

    def warm(self, program: Program) -> None:
        """For every CPU that has the program's features, and for every user unless the folder is private."""
        self._write(self._key._replace(cpu=program.target), program, for_all=not self._folder.private)

    def _write(self, key: Key, program: Program | GpuProgram, *, for_all: bool) -> None:
        side_files = self._model.dependencies() if isinstance(self._model, ModelFile) else ()
        key = key._replace(side_files=self._side_hash(side_files))
        for segment in program.weights.segments:
            if for_all or self._sound.get(segment.name) is not segment:
                self._folder.write(segments.file_name(key, segment.name), segments.packed(segment), for_all=for_all)
        self._folder.write(key.file_name, packed(key, program, side_files), for_all=for_all)


@contextlib.contextmanager
def _as_miss(key: Key) -> Iterator[None]:
    try:
        yield
    except (OSError, ImportError) as error:  # the last: another NumPy's pickle
        raise _Miss(f"{_title(key)} cannot be used: {getattr(error, 'strerror', None) or error}") from None
    except ValueError as error:
        raise _Miss(f"{_title(key)} {_DAMAGED}: {error}") from None


def _title(key: Key) -> str:
    return f"the entry for {key.cpu}" if key.warmed else "its entry"
