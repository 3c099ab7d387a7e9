"""Finds the other file of a network: the caffemodel of a prototxt, or the prototxt of a caffemodel."""

import contextlib
from pathlib import Path

from strop.errors import ModelError
from strop.files.locations import beside
from strop.files.model_file import ModelFile

NETWORK, WEIGHTS = ".prototxt", ".caffemodel"


def partner(file: ModelFile, suffix: str) -> memoryview | None:
    if (known := file.known_side(suffix)) is not None or file.path is None:
        return known
    with contextlib.suppress(ModelError):
        beside(file.path, file.path.stem + suffix)  # downloads it, for a model from the hub
    for home in file.homes():
        try:
            found = _candidates(home, file.listing(home.parent), suffix)
        except OSError as error:
            raise ModelError(f"cannot list {home.parent}: {error.strerror}") from None
        if len(found) > 1:
            names = ", ".join(path.name for path in found)
            raise ModelError(f"its {suffix} file could be any of {names}: rename the right one to {home.stem}{suffix}")
        if not found or found[0].stem != home.stem:
            file.watch_folders()
        if found:
            return file.side_at(found[0])
    return None


def _candidates(given: Path, neighbours: list[Path], suffix: str) -> list[Path]:
    """The file of the same name; or else, as deploy.prototxt is usually kept, those with no twin of their own."""
    found = [path for path in neighbours if path.suffix.lower() == suffix and path != given]
    if twins := [path for path in found if path.stem == given.stem]:
        return twins
    taken = {path.stem for path in neighbours if path.suffix.lower() in {NETWORK, WEIGHTS} - {suffix}}
    found = [path for path in found if path.stem not in taken]
    return [path for path in found if suffix == NETWORK and "deploy" in path.stem.lower()] or found
