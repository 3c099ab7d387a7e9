"""Writes files whole or not at all, so that a failure never leaves half of one in place of a good one."""

import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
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
    drafts: dict[str, tuple[Path, BinaryIO]] = {}
    try:
        with ExitStack() as cleanup:

            def create(name: str) -> BinaryIO:
                draft = path.parent / f".{os.urandom(8).hex()}.part"
                file = draft.open("xb")
                cleanup.callback(draft.unlink, missing_ok=True)
                drafts[name] = draft, cleanup.enter_context(file)
                return file

            yield create
            for _, file in drafts.values():
                file.flush()
                os.fsync(file.fileno())
                file.close()
            for name, (draft, _) in drafts.items():
                draft.replace(path.parent / name)
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror or error}") from None
