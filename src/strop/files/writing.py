"""Writes files whole or not at all, so that a failure never leaves half of one in place of a good one."""

import os
import stat
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from strop.errors import InputError


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A file that takes this name once it is whole."""
    with replacing_several(path) as create:
        yield create(path.name)


@contextmanager
def replacing_several(path: Path) -> Iterator[Callable[[str], BinaryIO]]:
    """Gives a way to create `path` and files beside it. They get their names, in order, once all are on the disk."""
    temporaries: dict[str, tuple[Path, BinaryIO]] = {}
    try:
        with ExitStack() as cleanup:

            def create(name: str) -> BinaryIO:
                temporary = path.parent / f".{os.urandom(8).hex()}.part"
                file = temporary.open("xb")
                cleanup.callback(temporary.unlink, missing_ok=True)
                temporaries[name] = temporary, cleanup.enter_context(file)
                return file

            yield create
            for _, file in temporaries.values():
                file.flush()
                os.fsync(file.fileno())
                file.close()
            for name, (temporary, _) in temporaries.items():
                temporary.replace(path.parent / name)
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror or error}") from None


@contextmanager
def removable(path: Path) -> Iterator[None]:
    """While inside, a read-only file may be removed or replaced. Only Windows needs to be told."""
    if sys.platform == "win32":
        with suppress(FileNotFoundError):
            path.chmod(stat.S_IREAD | stat.S_IWRITE)
    try:
        yield
    finally:
        if sys.platform == "win32":
            with suppress(OSError):
                path.chmod(stat.S_IREAD)
