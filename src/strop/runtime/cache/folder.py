"""The cache's folder: whose files are trusted, how they are written, and which make way."""

from __future__ import annotations

import contextlib
import hashlib
import os
import re
import stat
import time
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

from strop.limits import Limit
from strop.runtime.cache.entries import Key, own_code, short_hash
from strop.runtime.system import user

if TYPE_CHECKING:
    import logging

SIZE = Limit("STROP_MAX_CACHE", 8 << 30)  # bytes
_MOST_FILES = 4000  # every start lists them
_ABANDONED = 3600  # seconds after which a draft's writer is taken to be dead
_OWN_FILE = r"[0-9a-f]{32}(\.note|\.draft|(\+[^+]*){6}\.program)"
_ALL_MAY_LIST = 0o555


def log() -> logging.Logger:
    import logging  # it would add several milliseconds to a cached start

    return logging.getLogger("strop.cache")


def last_change(status: os.stat_result) -> int:
    return max(status.st_mtime_ns, status.st_ctime_ns)  # on Windows the second is the time of creation


class Folder:
    """Its files are code. So the default folder is `private`: kept to its user, and unused if it is another's. One
    that the user names is trusted as the module path is, unless everybody may write there."""

    def __init__(self, path: Path, *, private: bool) -> None:
        self.path, self.private = path, private

    @staticmethod
    def chosen(named: Path | None = None) -> Folder:
        """Raises OSError if the default one is wanted and cannot be had."""
        if path := named or os.environ.get("STROP_CACHE_DIR"):
            return Folder(Path(path).absolute(), private=False)
        import platformdirs

        default = Path()
        with contextlib.suppress(RuntimeError):
            default = platformdirs.user_cache_path("strop")
        if not default.is_absolute():
            raise FileNotFoundError("this user has no home folder. STROP_CACHE_DIR names a folder for the cache")
        folder = Folder(default, private=True)
        with contextlib.suppress(FileNotFoundError):
            folder._keep_private()
        return folder

    def _keep_private(self) -> None:
        status = self.path.stat()
        if user() not in (None, status.st_uid):
            raise PermissionError(f"{self.path} belongs to another user. STROP_CACHE_DIR names a folder to trust")
        if user() is not None and status.st_mode & 0o077:
            with contextlib.suppress(OSError):  # on a read-only disk, `_trusts` still holds
                self.path.chmod(status.st_mode & 0o700)

    def _trusts(self, file: os.stat_result) -> bool:
        if user() is None:
            return True
        if self.private:
            return file.st_uid == user() and not file.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
        planted = file.st_uid not in (user(), 0) and self.path.stat().st_mode & stat.S_IWOTH
        return not (planted or file.st_mode & stat.S_IWOTH)

    def require_trust(self, file: os.stat_result) -> None:
        if not self._trusts(file):
            raise PermissionError("another user could have written it")

    def keys(self) -> list[Key]:
        return [key for name in os.listdir(self.path) if (key := Key.of(name))]  # noqa: PTH208, it is slow

    def _note(self, file: os.stat_result) -> Path:
        """A note lasts for as long as the file is not touched: no program can set its time of change."""
        stamp = file.st_dev, file.st_ino, file.st_size, file.st_mtime_ns, file.st_ctime_ns
        return self.path / f"{short_hash(stamp, length=32)}.note"

    def recall(self, file: os.stat_result) -> str:
        """What was noted about the file, if anything."""
        with contextlib.suppress(OSError, ValueError), self._note(file).open("rb") as note:
            self.require_trust(os.fstat(note.fileno()))
            text, _, check = note.read().decode().partition(" ")
            if check == short_hash(text):
                return text
        return ""

    def remember(self, file: os.stat_result, text: str) -> None:
        with contextlib.suppress(OSError):
            self.write(self._note(file).name, [f"{text} {short_hash(text)}".encode()])
            self.trim()

    def write(self, name: str, parts: Iterable[bytes | memoryview], *, for_all: bool = False) -> None:
        """Whole or not at all. Unlike a user's file, it need not reach the disk first, as it has a checksum."""
        self._make(for_all)
        draft, mode = self.path / f"{os.urandom(16).hex()}.draft", 0o600 if self.private else 0o644
        try:
            with open(draft, "xb", opener=lambda path, flags: os.open(path, flags, mode)) as file:
                file.writelines(parts)
            if for_all:
                draft.chmod(mode)  # whatever the umask
            draft.replace(self.path / name)
        finally:
            draft.unlink(missing_ok=True)

    def _make(self, for_all: bool) -> None:
        new = [parent for parent in self.path.parents if not parent.exists()]
        self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
        for folder in [*new, self.path] if for_all else ():
            if ~(mode := folder.stat().st_mode) & _ALL_MAY_LIST:
                folder.chmod(mode | _ALL_MAY_LIST)

    def own_files(self) -> dict[Path, os.stat_result]:
        """The folder may hold other files, and other processes may be removing these."""
        files = {}
        for path in self.path.iterdir() if self.path.exists() else ():
            with contextlib.suppress(FileNotFoundError):
                if re.fullmatch(_OWN_FILE, path.name) and stat.S_ISREG((status := path.lstat()).st_mode):
                    files[path] = status
        return files

    def trim(self) -> None:
        """Removes abandoned drafts, and what was read longest ago. What was warmed for this strop stays."""
        room, count = SIZE.value, 0
        for path, status in sorted(self.own_files().items(), key=lambda file: -max(file[1].st_atime, file[1].st_mtime)):
            if (key := Key.of(path.name)) and key.warmed and key.code == own_code():
                continue
            if path.suffix == ".draft":
                stays = time.time() - status.st_mtime < _ABANDONED
            else:
                room, count = room - status.st_size, count + 1
                stays = room >= 0 and count <= _MOST_FILES
            if not stays:
                with contextlib.suppress(OSError):  # Windows keeps a file that is in use
                    path.unlink()


def file_digest(path: Path, folder: Folder | None = None) -> str:
    """The file's SHA-256, of which the folder keeps a note."""
    with path.open("rb") as file:
        status = os.fstat(file.fileno())
        if folder and (digest := folder.recall(status)):
            return digest
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    # A file that has only just changed could change again within one tick of the file system's clock.
    if folder and time.time_ns() - last_change(status) > 2e9:
        folder.remember(status, digest)
    return digest
