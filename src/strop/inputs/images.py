"""Pictures as people save them, as plain 8-bit pixels."""

import io
from contextlib import suppress
from typing import Literal

import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from strop.errors import InputError
from strop.inputs.sources import Source, starts_with

Fit = Literal["stretch", "crop", "letterbox"]

_MODES = {1: "L", 3: "RGB", 4: "RGBA"}
_TURNS = {  # by EXIF orientation
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def is_picture(path: Source) -> bool:
    try:
        with path.open("rb") as file, Image.open(file):
            return True
    except Exception as error:
        return isinstance(error, Image.DecompressionBombError)


def open_image(path: Source, channels: int) -> Image.Image:
    """The picture as a viewer shows it: upright, and on white where it is transparent and the model has no alpha."""
    try:
        with path.open("rb") as file, Image.open(file) as stored:
            image = _eight_bits(_upright(stored), stored.format)
            image = image.convert("RGBA" if image.has_transparency_data else "RGB")
    except UnidentifiedImageError:
        if starts_with(path, rb".{4}ftyp(hei|hev|mif1)"):
            raise InputError(f"{path}: it is a HEIC picture, which Pillow does not read: save it as JPEG") from None
        sounds = "WAV, FLAC, Ogg, AIFF or MP3 sound"
        raise InputError(f"{path}: it is not a picture that Pillow reads, {sounds}, or a .npy or .npz file") from None
    except Exception as error:  # each of Pillow's decoders fails in its own way
        raise InputError(f"{path}: cannot read the picture: {error}") from None
    if channels < 4 and image.mode == "RGBA":
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image)
    return image.convert(_MODES[channels])


def _upright(image: Image.Image) -> Image.Image:
    """Pillow's `exif_transpose` also writes every tag anew, and so fails on any that a camera stored oddly."""
    image.load()  # first, since it turns a TIFF
    try:
        turn = _TURNS.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:  # viewers too show a picture whose EXIF data they cannot read
        turn = None
    return image if turn is None else image.transpose(turn)


def _eight_bits(image: Image.Image, file_format: str | None) -> Image.Image:
    if image.mode.startswith("I;16") or (image.mode, file_format) == ("I", "PPM"):  # Pillow would clip them at 255
        pixels = np.asarray(image)
        grey = Image.fromarray(np.rint(pixels / 257).astype(np.uint8))
        if "transparency" in image.info:
            grey.putalpha(Image.fromarray(pixels != image.info["transparency"]))
        return grey
    if image.mode.startswith(("I", "F")):
        raise ValueError("its signed or 32-bit pixels have no fixed range; save them as .npy")
    if image.mode == "CMYK" and (profile := image.info.get("icc_profile")):
        from PIL import ImageCms

        with suppress(ImageCms.PyCMSError):  # as viewers do, if the profile is damaged or is not one for CMYK
            stored, shown = ImageCms.getOpenProfile(io.BytesIO(profile)), ImageCms.createProfile("sRGB")
            return ImageCms.profileToProfile(image, stored, shown, outputMode="RGB") or image
    return image


def fitted(image: Image.Image, size: tuple[int, int], fit: Fit) -> Image.Image:
    """`size` is width and height. A crop keeps the middle, and a letterbox centres the picture on black."""
    bilinear = Image.Resampling.BILINEAR
    if fit == "crop":
        return ImageOps.fit(image, size, bilinear)
    if fit == "stretch":
        return image.resize(size, bilinear)
    # ImageOps.pad would fail on a picture so thin that it shrinks to no pixels.
    zoom = min(size[0] / image.width, size[1] / image.height)
    inner = image.resize((max(round(image.width * zoom), 1), max(round(image.height * zoom), 1)), bilinear)
    boxed = Image.new(image.mode, size)
    boxed.paste(inner, ((size[0] - inner.width) // 2, (size[1] - inner.height) // 2))
    return boxed
