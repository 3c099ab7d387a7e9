"""Pictures of known strings, so that their labels are true by construction, and a text recogniser's reading of them."""

import itertools
import re
from collections.abc import Sequence
from importlib.resources import files

import numpy as np
from PIL import Image, ImageDraw, ImageFilter, ImageFont

HEIGHT, WIDTH = 48, 320
_FONTS = ("DejaVuSans", "DejaVuSerif", "DejaVuSansMono", "DejaVuSans-BoldOblique", "STIXGeneral", "STIXGeneralItalic")


def phrases(text: str, count: int, random: np.random.Generator) -> list[str]:
    """Different runs of words that fit a line."""
    found = sorted(set(re.findall(r"(?<= )[A-Za-z0-9][A-Za-z0-9 ,.]{10,16}[A-Za-z0-9](?= )", text)))
    return random.choice(found, count, replace=False).tolist()


def rendered(text: str, random: np.random.Generator) -> np.ndarray:
    """As [1, 3, HEIGHT, WIDTH] between −1 and 1, in one of Matplotlib's fonts: small, tilted, blurred and noisy."""
    path = files("matplotlib") / f"mpl-data/fonts/ttf/{random.choice(_FONTS)}.ttf"
    font = ImageFont.truetype(str(path), int(random.integers(11, 28)))
    colours = [tuple(random.integers(low, low + 100, 3).tolist()) for low in (0, 156)]
    ink, paper = colours if random.random() < 0.75 else colours[::-1]
    picture = Image.new("RGB", (int(font.getlength(text)) + 8, int(font.size * 1.5)), paper)
    ImageDraw.Draw(picture).text((4, picture.height / 2), text, ink, font, anchor="lm")
    picture = picture.rotate(random.uniform(-1.5, 1.5), Image.Resampling.BILINEAR, fillcolor=paper)
    pixels = np.asarray(picture.filter(ImageFilter.GaussianBlur(random.uniform(0, 0.8))))
    pixels = (pixels + random.normal(0, random.uniform(0, 12), pixels.shape)).clip(0, 255).astype(np.uint8)
    width = min(picture.width * HEIGHT // picture.height, WIDTH)
    line = np.zeros((1, 3, HEIGHT, WIDTH), np.float32)
    line[0, :, :, :width] = np.asarray(Image.fromarray(pixels).resize((width, HEIGHT))).transpose(2, 0, 1) / 127.5 - 1
    return line


def read(probabilities: np.ndarray, characters: Sequence[str]) -> str:
    """Greedy CTC decoding. Class 0 is the blank, and the last is a space."""
    classes = ["", *characters, " "]
    return "".join(classes[best] for best, _ in itertools.groupby(probabilities[0].argmax(1))).strip()
