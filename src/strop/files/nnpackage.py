"""An nnpackage: a folder, or a zip of one, whose manifest names the Circle or TFLite model in it."""

import json
import zipfile
import zlib
from io import BytesIO
from pathlib import Path, PurePosixPath

from strop.errors import ModelError, StropError, UnsupportedError
from strop.files import limits
from strop.files.containment import relative_path, require_inside

MANIFEST = "metadata/MANIFEST"

_LONGEST_MANIFEST = 1 << 20
_FREE_TO_EXPAND = 1 << 24  # bytes; a small model may well be all zeros
_ZIP_ERRORS = (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, ValueError, OverflowError, OSError)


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
        archive = zipfile.ZipFile(BytesIO(data))
    except _ZIP_ERRORS:
        return None
    with archive:
        members = {PurePosixPath(x.filename.replace("\\", "/")): x for x in archive.infolist()}
        manifests = [path for path in members if path.match(MANIFEST)]
        if not manifests:
            return None
        manifest = min(manifests, key=lambda path: len(path.parts))
        model = manifest.parent.parent / _model_named_in(_unpacked(archive, members[manifest], len(data)))
        if model not in members:
            raise ModelError(f"its manifest names {str(model)!r}, which is not in the archive")
        return _unpacked(archive, members[model], len(data))


def _unpacked(archive: zipfile.ZipFile, member: zipfile.ZipInfo, archive_size: int) -> bytes:
    """Never more than the header admits to. Only for these two methods does `zipfile` stop there."""
    what = f"its member {member.filename!r}"
    if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise UnsupportedError(f"{what} is not compressed in the usual way, by deflation: unpack the archive first")
    if member.file_size > _FREE_TO_EXPAND:
        limits.EXPANSION.check(member.file_size // archive_size, f"the expansion of {what}")
    try:
        with archive.open(member) as file:
            content = file.read(member.file_size + 1)  # the checksum is tested on meeting the end
    except _ZIP_ERRORS as error:
        raise ModelError(f"{what} cannot be unpacked: {str(error) or 'it is cut short'}") from None
    if len(content) != member.file_size:
        raise ModelError(f"{what} has {len(content):,} bytes, but its header says {member.file_size:,}")
    return content
