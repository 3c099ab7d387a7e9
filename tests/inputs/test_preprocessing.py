import struct

import numpy as np
import pytest
from PIL import Image, ImageCms

from strop import InputError
from strop.inputs.preprocessing import Preprocessing
from strop.ir.spec import Spec
from strop.ir.types import Quantization

RGB = np.random.default_rng(0).integers(0, 256, (5, 6, 3), np.uint8)
GREY = RGB[..., 0]


def spec(*shape, dtype="float32", quantization=None):
    return Spec("x", np.dtype(dtype), shape, quantization)


@pytest.fixture
def prepare(tmp_path):
    def prepare(image, spec, name="picture.png", save=None, **options):
        (Image.fromarray(image) if isinstance(image, np.ndarray) else image).save(tmp_path / name, **save or {})
        return Preprocessing(**options).apply(tmp_path / name, spec)[0]

    return prepare


def with_palette():
    image = Image.fromarray(np.arange(30, dtype=np.uint8).reshape(5, 6))
    image.putpalette(RGB.tobytes())
    return image, "p.png", {"transparency": 0}, np.where(np.arange(30).reshape(5, 6, 1), RGB, 255)


def half_transparent():
    alpha = np.tile(np.array([255, 0], np.uint8), 15).reshape(5, 6, 1)
    return np.dstack([RGB, alpha]), "p.png", {}, np.where(alpha, RGB, 255)


@pytest.mark.parametrize(
    ("image", "name", "save", "expected"),
    [
        with_palette(),
        half_transparent(),
        (GREY, "grey.BMP", {}, np.dstack([GREY] * 3)),
        (np.dstack([GREY, GREY * 0 + 255]), "grey and alpha.png", {}, np.dstack([GREY] * 3)),
        (GREY.astype(np.uint16) * 257, "16.png", {}, np.dstack([GREY] * 3)),
        ((GREY.astype(np.uint16) * 257).astype(">u2"), "16.tiff", {}, np.dstack([GREY] * 3)),
        (GREY.astype(np.uint16) * 257, "16.pgm", {}, np.dstack([GREY] * 3)),
        (np.eye(5, 6, dtype=np.uint16), "clear 16.png", {"transparency": 1}, np.dstack([np.eye(5, 6) * 255] * 3)),
        (GREY > 127, "bits.png", {}, np.dstack([GREY > 127] * 3) * 255),
        (Image.fromarray(RGB).convert("CMYK"), "印刷.tiff", {}, RGB),
        (RGB, "no extension", {"format": "WEBP", "lossless": True}, RGB),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_pictures_as_people_save_them(prepare, image, name, save, expected):
    np.testing.assert_array_equal(prepare(image, spec(1, 5, 6, 3, dtype="uint8"), name, save)[0], expected)


STORED = {  # what a camera stores of an upright picture, for each EXIF orientation
    2: np.fliplr,
    3: lambda x: np.rot90(x, 2),
    4: np.flipud,
    5: lambda x: x.swapaxes(0, 1),
    6: np.rot90,
    7: lambda x: np.rot90(x, 2).swapaxes(0, 1),
    8: lambda x: np.rot90(x, -1),
}


@pytest.mark.parametrize("name", ["p.JPG", "p.png", "p.tiff", "p.webp"])
def test_every_orientation(prepare, name):
    upright, exif = RGB[:2, :3].repeat(16, 0).repeat(16, 1), Image.Exif()
    for orientation, stored in STORED.items():
        exif[0x0112] = orientation
        pixels = prepare(stored(upright), spec("h", "w", 3), name, {"exif": exif}, scale=(1,))
        np.testing.assert_allclose(pixels[8::16, 8::16], RGB[:2, :3], atol=8)


@pytest.mark.parametrize("name", ["p.jpg", "p.png", "p.webp"])
def test_odd_exif_data_does_not_stop_a_picture(prepare, name):
    turned = struct.pack("<HHI4s", 0x112, 3, 1, b"\6")
    resolution_as_text, pointer_to_nowhere = (
        struct.pack("<HHI4s", 0x11A, 2, 3, b"72"),
        struct.pack("<HHIf", 0x8769, 11, 1, 0.5),
    )
    for odd in (resolution_as_text, pointer_to_nowhere):
        exif = b"Exif\0\0II*\0\x08\0\0\0\2\0" + turned + odd + bytes(4)
        assert prepare(RGB, spec("h", "w", 3), name, {"exif": exif}).shape == (6, 5, 3)
    assert prepare(RGB, spec("h", "w", 3), name, {"exif": b"Exif\0\0no TIFF header"}).shape == (5, 6, 3)


@pytest.mark.parametrize(
    "profile", [None, ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes(), b"damaged"], ids=range(3)
)
def test_a_cmyk_jpeg_without_a_usable_profile(prepare, profile):
    picture = Image.new("RGB", (8, 8), (200, 30, 90)).convert("CMYK")
    pixels = prepare(picture, spec(8, 8, 3), "p.jpg", {"icc_profile": profile}, scale=(1,))
    np.testing.assert_allclose(pixels[4, 4], [200, 30, 90], atol=3)


@pytest.mark.parametrize(
    ("shape", "options", "expected"),
    [
        ((1, 3, 5, 6), {}, RGB.transpose(2, 0, 1)[None]),
        (("n", "h", "w", 3), {}, RGB[None]),
        ((2, 3, "h", "w"), {}, np.stack([RGB.transpose(2, 0, 1)] * 2)),
        (("n", 3, 5, "w"), {}, RGB.transpose(2, 0, 1)[None]),
        ((3, 5, 6), {"channel_order": "bgr"}, RGB.transpose(2, 0, 1)[::-1]),
        ((5, 6, 3), {}, RGB),
        (("a", "b", "c", "d"), {"layout": "nhwc"}, RGB[None]),
        ((1, 5, 6, 4), {"channel_order": "bgr"}, np.dstack([RGB[..., ::-1], GREY * 0 + 255])[None]),
    ],
)
def test_layouts(prepare, shape, options, expected):
    np.testing.assert_allclose(
        prepare(RGB, spec(*shape), **options) * 255, expected.astype(np.float32), 1e-6, strict=True
    )


@pytest.mark.parametrize("shape", [(1, 1, 5, 6), (1, 5, 6, 1), (1, 5, 6), ("n", 5, 6), (5, 6)])
def test_grey_inputs(prepare, shape):
    pixels = prepare(RGB, spec(*shape), scale=(1,))
    assert pixels.ndim == len(shape)
    np.testing.assert_allclose(pixels.reshape(5, 6), RGB @ [0.299, 0.587, 0.114], atol=0.51)


def test_fits(prepare):
    bands = np.repeat(np.array([[50, 150, 250]], np.uint8), 8, 1).repeat(8, 0)  # 8 high, 24 wide
    stretch, crop, box = (prepare(bands, spec(6, 6), fit=fit, scale=(1,)) for fit in ("stretch", "crop", "letterbox"))
    assert stretch[:, [0, -1]].tolist() == [[50, 250]] * 6
    assert (crop[:, 1:-1] == 150).all()
    assert box[:, 0].tolist() == [0, 0, 50, 50, 0, 0]
    assert prepare(bands, spec(1, 1, 4, "w")).shape == (1, 1, 4, 12)


def test_mean_and_scale_follow_the_channel_order(prepare):
    pixels = prepare(RGB, spec(5, 6, 3), mean=(1, 2, 3), scale=(0.5,), channel_order="bgr")
    np.testing.assert_array_equal(pixels, (RGB[..., ::-1] - np.array([1, 2, 3])) * 0.5)


def test_quantized_inputs(prepare):
    signed = spec(5, 6, 3, dtype="int8", quantization=Quantization.of(0.5, -100))
    np.testing.assert_array_equal(prepare(RGB, signed), RGB.astype(int) - 128)
    np.testing.assert_array_equal(prepare(RGB, signed, scale=(0.5,)), np.minimum(RGB.astype(int) - 100, 127))


@pytest.mark.parametrize(
    ("shape", "options", "message"),
    [
        ((1, 784), {}, "does not take a picture"),
        (("batch", "tokens"), {}, "does not take a picture"),
        ((1, 8, 8, 8), {}, "does not take a picture"),
        ((1, 3, 3, 3), {}, "--layout"),
        ((1, 3, 5, 6), {"mean": (1, 2)}, "2 values of mean do not suit the 3 channels"),
    ],
)
def test_inputs_that_a_picture_does_not_suit(prepare, shape, options, message):
    with pytest.raises(InputError, match=message):
        prepare(RGB, spec(*shape), **options)


def test_damaged_and_ambiguous_pictures(prepare, tmp_path):
    with pytest.raises(InputError, match="no fixed range"):
        prepare(GREY.astype(np.float32), spec(5, 6), "float.tiff")
    with pytest.raises(InputError, match="no fixed range"):
        prepare(GREY.astype(np.int32), spec(5, 6), "whole.tiff")
    (tmp_path / "phone.jpg").write_bytes(b"\0\0\0\x18ftypheic\0\0\0\0mif1heic")
    with pytest.raises(InputError, match="HEIC"):
        Preprocessing().apply(tmp_path / "phone.jpg", spec(5, 6))
    prepare(RGB, spec(5, 6))
    path = tmp_path / "picture.png"
    for length, message in ((80, "cannot read the picture"), (0, "not a picture")):
        path.write_bytes(path.read_bytes()[:length])
        with pytest.raises(InputError, match=message):
            Preprocessing().apply(path, spec(5, 6))
