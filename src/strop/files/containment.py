"""Keeps the files that a model names inside the model's folder, so that opening one cannot read anything else."""

import os
import stat
from pathlib import Path, PurePosixPath, PureWindowsPath

from strop.errors import ModelError


def relative_path(name: str) -> PurePosixPath:
    """A file's name as a model gives it. Both kinds of slash divide it, so it means the same on every system."""
    path = PureWindowsPath(name)
    if any(PureWindowsPath(part).anchor for part in path.parts) or ".." in path.parts:
        raise ModelError(f"it names the file {name!r}, which is outside its folder")
    return PurePosixPath(*path.parts)


def real(path: Path) -> Path:
    """With every link followed. Unlike `Path.resolve`, it lets a loop of links be."""
    return Path(os.path.realpath(path))


def require_inside(path: Path, folder: Path, *others: Path) -> None:
    """`path` must lead to a regular file in one of the folders, or in the hub's cache if the first is part of that."""
    try:
        target, regular = real(path), stat.S_ISREG(path.stat().st_mode)
    except OSError as error:
        raise ModelError(f"cannot read {path}: {error.strerror}") from None
    except ValueError:
        raise ModelError(f"no file can have the name {path.name!r}") from None
    if not any(map(target.is_relative_to, [real(folder), *others, *_hub_stores(real(folder))])):
        raise ModelError(
            f"{path} is a link to {target}, which is outside its folder: keep a model's files together, or link them"
            " all to one place"
        )
    if not regular:
        raise ModelError(f"{path} is not a regular file")


def _hub_stores(folder: Path) -> list[Path]:
    """CACHE/REPOSITORY/snapshots/... links to REPOSITORY/blobs, and that may link on to CACHE/blobs."""
    repositories = [parent.parent for parent in folder.parents if parent.name == "snapshots"]
    return [home / "blobs" for repository in repositories for home in (repository, repository.parent)]
