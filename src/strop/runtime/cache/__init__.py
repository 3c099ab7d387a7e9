"""Compiled programs on disk. The cache is disposable: whatever cannot be read or written only costs time."""

from __future__ import annotations

import mmap
import os
from collections.abc import Iterable, Sequence

from strop.errors import ModelError
from strop.files.model_file import ModelFile
from strop.runtime import cpu
from strop.runtime.cache.entries import TUNED, Entry, Key, label_for, packed, short_hash, source_hash
from strop.runtime.cache.folder import SIZE, Folder, log
from strop.runtime.program import Program

_QUICK_TO_SUM = 4 << 20  # bytes of weights. More are summed only at the first start after the entry was touched
_DAMAGED = "is damaged"
_DIFFERENCES = {  # by the field of a key, from the farthest miss to the nearest
    "content": "was compiled from other model content",
    "code": "was compiled by another version of strop",
    "convention": "was compiled for another operating system or architecture",
    "options": "was compiled with other options (shapes, outputs or signature)",
}


class _Miss(Exception):
    """Why an entry will not do."""


class Cache:
    """The entries for one model with one set of options. `target` is the only one that will do, if it is named."""

    def __init__(self, folder: Folder, model: ModelFile, options: object, target: str | None) -> None:
        self._folder, self._model, self._target = folder, model, target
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
        self._model.adopt(entry.side_files)
        return entry

    def _best(self, keys: Sequence[Key], reasons: list[str]) -> Entry | None:
        """The sound one that uses the most of this CPU."""
        opened = []
        for key in keys:
            try:
                opened.append((key, *self._open(key)))
            except _Miss as miss:
                reasons.append(str(miss))
        for key, entry, status in sorted(opened, key=lambda candidate: -len(candidate[1].program.features)):
            large = entry.program.weights.size > _QUICK_TO_SUM
            if large and self._folder.was_checked(status):
                return entry
            if entry.weights_are_intact():
                if large:
                    self._folder.mark_checked(status)
                return entry
            reasons.append(f"{_title(key)} {_DAMAGED}: its weights fail their checksum")
        return None

    def _open(self, key: Key) -> tuple[Entry, os.stat_result]:
        if key.cpu != self._key.cpu and not (key.warmed and self._target in (None, key.cpu)):
            raise _Miss(f"{_title(key)} is for another CPU, or another STROP_TARGET")
        try:
            with (self._folder.path / key.file_name).open("rb") as file:
                self._folder.require_trust(status := os.fstat(file.fileno()))
                entry = Entry(key, memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)))
        except (OSError, ImportError) as error:  # the last: another NumPy's pickle
            raise _Miss(f"{_title(key)} cannot be used: {getattr(error, 'strerror', None) or error}") from None
        except ValueError as error:
            raise _Miss(f"{_title(key)} {_DAMAGED}: {error}") from None
        if key.warmed and (lacking := sorted(set(entry.program.features) - cpu.features())):
            raise _Miss(f"this CPU is too old for {_title(key)}: it lacks {', '.join(lacking)}")
        try:
            if self._side_hash(entry.side_files) == key.side_files:
                return entry, status
        except (OSError, ModelError):
            pass
        raise _Miss(f"{_title(key)} was compiled from other side files ({', '.join(entry.side_files)})")

    def _side_hash(self, names: Iterable[str]) -> str:
        """The model's name counts here, since its side files may be named after it."""
        digests = [(name, self._model.side_digest(name)) for name in names]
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

    def store(self, program: Program) -> None:
        """For this very CPU."""
        side_files = self._model.dependencies()
        try:
            key = self._key._replace(side_files=self._side_hash(side_files))
            parts = packed(key, program, side_files)
            if sum(map(len, parts)) > SIZE.value:
                raise OSError(f"it is larger than the {SIZE.value:,} bytes that {SIZE.variable} allows")
            self._folder.write(key.file_name, parts)
            self._folder.trim()
        except OSError as error:
            log().info("strop cannot keep %r in the cache in %s: %s", self._model.name, self._folder.path, error)

    def warm(self, program: Program) -> None:
        """For every CPU that has the program's features, and for every user unless the folder is private."""
        side_files = self._model.dependencies()
        key = self._key._replace(cpu=program.target, side_files=self._side_hash(side_files))
        self._folder.write(key.file_name, packed(key, program, side_files), for_all=not self._folder.private)


def _title(key: Key) -> str:
    return f"the entry for {key.cpu}" if key.warmed else "its entry"
