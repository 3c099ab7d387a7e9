"""An nnpackage: a folder, or a zip of one, whose manifest names the Circle or TFLite model in it."""

import json
from pathlib import Path, PurePosixPath

from strop.errors import ModelError, StropError, UnsupportedError
from strop.files.archives import Archive
from strop.files.containment import relative_path, require_inside

MANIFEST = "metadata/MANIFEST"

_LONGEST_MANIFEST = 1 << 20


def _model_named_in(manifest: bytes) -> PurePosixPath:
    try:
        facts = json.loads(manifest[:_LONGEST_MANIFEST])
    except (ValueError, RecursionError):
        facts = None
    match facts:
        case {"model-connect": [_, *_]}:
            raise UnsupportedError('its manifest joins several models by "model-connect": open each model\'s own file')
        case {"models": [str(name), *_], "model-types": [str(kind), *_]}:
            if kind not in ("circle", "tflite"):
                raise UnsupportedError(f"its model is of type {kind!r}, and not Circle or TFLite")
            return relative_path(name)
    raise ModelError(f'its {MANIFEST} must be JSON that lists "models" and "model-types"')


def in_folder(folder: Path) -> Path:
    try:
        require_inside(manifest := folder / MANIFEST, folder)
        with manifest.open("rb") as file:
            model = folder / _model_named_in(file.read(_LONGEST_MANIFEST))
        require_inside(model, folder)
    except StropError as error:
        raise type(error)(f"{folder.name}: {error}") from None
    return model


def in_zip(data: memoryview) -> bytes | None:
    """None if the archive is no nnpackage. The package may be the archive's top level, or a folder in it."""
    try:
        archive = Archive(data)
    except ModelError:
        return None
    members = {PurePosixPath(name): name for name in archive.members}
    manifests = [path for path in members if path.match(MANIFEST)]
    if not manifests:
        return None
    manifest = min(manifests, key=lambda path: len(path.parts))
    model = manifest.parent.parent / _model_named_in(archive.unpacked(members[manifest]))
    if model not in members:
        raise ModelError(f"its manifest names {str(model)!r}, which is not in the archive")
    return archive.unpacked(members[model])
