"""Photos as a network's inputs."""

import itertools
import os
from pathlib import Path

import numpy as np
from PIL import Image

_PHOTOS = ("cat_720p.jpg", "hot_dog.jpg", "owl.jpg", "parrot.jpg")
_MEAN, _DEVIATION = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])  # ImageNet's


def crops(count: int, height: int, width: int) -> list[np.ndarray]:
    """Seeded crops, each as [1, height, width, 3] between 0 and 1."""
    folder, random, pictures = Path(os.environ["STROP_TEST_MODELS"], "inputs"), np.random.default_rng(0), []
    for photo in itertools.islice(itertools.cycle(Image.open(folder / name).convert("RGB") for name in _PHOTOS), count):
        sides = random.uniform(0.6, 1, 2) * photo.size
        corner = random.random(2) * (photo.size - sides)
        pictures.append(np.asarray(photo.resize((width, height), box=(*corner, *(corner + sides))), np.float32) / 255)
    return [picture[None] for picture in pictures]


def normalised(count: int, height: int = 224, width: int = 224) -> list[np.ndarray]:
    """As [1, 3, height, width], the way that networks trained on ImageNet take them."""
    return [((x - _MEAN) / _DEVIATION).transpose(0, 3, 1, 2).copy() for x in crops(count, height, width)]
