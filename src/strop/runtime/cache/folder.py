"""The cache's folder: whose files are trusted, how they are written, and which make way."""

from __future__ import annotations

import contextlib
import os
import re
import stat
import sys
import time
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

from strop.files.limits import Limit
from strop.files.writing import removable
from strop.runtime.cache.entries import Key, short_hash, source_hash
from strop.runtime.cache.segments import prefix_for
from strop.runtime.system import user

if TYPE_CHECKING:
    import logging

SIZE = Limit("STROP_MAX_CACHE", 8 << 30)  # bytes
_MOST_FILES = 4000  # every start lists them
_ABANDONED = 3600  # seconds after which a temporary file's writer is taken to be dead
_OWN_FILE = r"[0-9a-f]{32}(\.note|\.part|(\+[0-9a-f]+){2}\.weights|(\+[^+]*){6}\.program)"
_ALL_MAY_LIST = 0o555
_HAS_TIME_OF_CHANGE = sys.platform != "win32"  # there, st_ctime is the time of creation


def log() -> logging.Logger:
    import logging  # it would add several milliseconds to a cached start

    return logging.getLogger("strop.cache")


def remove(path: Path) -> None:
    """Removes one of the cache's files, if it is still there."""
    with removable(path):
        path.unlink(missing_ok=True)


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

    def names(self) -> list[str]:
        return os.listdir(self.path)  # noqa: PTH208, it is slow

    def keys(self) -> list[Key]:
        return [key for name in self.names() if (key := Key.of(name))]

    def _mark(self, entry: os.stat_result) -> Path:
        stamp = entry.st_dev, entry.st_ino, entry.st_size, entry.st_mtime_ns, entry.st_ctime_ns
        return self.path / f"{short_hash(stamp, length=32)}.note"

    def was_checked(self, entry: os.stat_result) -> bool:
        """Whether the entry has passed its checksum since it was last touched.

        This holds only for the cache's own files. They are read-only, and making one writable sets its time of change.
        """
        with contextlib.suppress(OSError):
            return _HAS_TIME_OF_CHANGE and self._trusts(self._mark(entry).stat())
        return False

    def mark_checked(self, entry: os.stat_result) -> None:
        if _HAS_TIME_OF_CHANGE:
            with contextlib.suppress(OSError):
                self.write(self._mark(entry).name, [])
                self.trim()

    def write(self, name: str, parts: Iterable[bytes | memoryview], *, for_all: bool = False) -> None:
        """Whole or not at all. Unlike a user's file, it need not reach the disk first, as it has a checksum.

        It is read-only, since a copy onto an entry would truncate it under the processes that have it mapped.
        """
        self._make(for_all)
        temporary, mode = self.path / f"{os.urandom(16).hex()}.part", 0o400 if self.private else 0o444
        try:
            with open(temporary, "xb", opener=lambda path, flags: os.open(path, flags, mode)) as file:
                file.writelines(parts)
            if for_all:
                temporary.chmod(mode)  # whatever the umask
            with removable(self.path / name):
                temporary.replace(self.path / name)
        finally:
            remove(temporary)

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
        """Removes abandoned temporary files, and what was read longest ago. What was warmed for this strop stays."""
        room, count, files = SIZE.value, 0, self.own_files()
        warmed = [key for path in files if (key := Key.of(path.name)) and key.warmed and key.code == source_hash()]
        kept = (*(key.file_name for key in warmed), *map(prefix_for, warmed))
        for path, status in sorted(files.items(), key=lambda file: -max(file[1].st_atime, file[1].st_mtime)):
            if path.name.startswith(kept):
                continue
            if path.suffix == ".part":
                stays = time.time() - status.st_mtime < _ABANDONED
            else:
                room, count = room - status.st_size, count + 1
                stays = room >= 0 and count <= _MOST_FILES
            if not stays:
                with contextlib.suppress(OSError):  # Windows keeps a file that is in use
                    remove(path)
