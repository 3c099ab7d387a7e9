"""Finds a user's files in a folder."""

import os
from collections.abc import Iterator
from pathlib import Path

_SYSTEM_NAMES = {"thumbs.db", "ehthumbs.db", "desktop.ini", "icon\r", "__macosx", "@eadir", "lost+found"}
_SYSTEM_NAMES |= {"$recycle.bin", "system volume information"}


def files_in(folder: Path, above: frozenset[Path] = frozenset()) -> Iterator[Path]:
    """In order, at any depth and through links, without hidden files and those of the system.

    A folder that cannot be listed is given as a file, so that it is reported like one.
    """
    if (real := folder.resolve()) in above:  # a link to a folder that holds it
        return
    try:
        names = sorted(path.name for path in folder.iterdir())
    except OSError:
        yield folder
        return
    for name in names:
        if not name.startswith(".") and name.lower() not in _SYSTEM_NAMES:
            path = folder / name
            yield from files_in(path, above | {real}) if os.path.isdir(path) else [path]  # noqa: PTH112, it never raises
