"""Fine-tunes the hub's ResNet-18 on scikit-learn's digits with `strop train`.

python -m benchmarks.digits FOLDER [OPTIONS OF STROP TRAIN]
"""

import contextlib
import io
import runpy
import sys
from pathlib import Path
from unittest import mock

import numpy as np
from PIL import Image
from sklearn.datasets import load_digits

import strop
from strop.cli import main

EXAMPLES = Path(__file__).parents[1] / "examples"


def prepare(folder: Path) -> None:
    digits = load_digits()
    for number, (image, label) in enumerate(zip(digits.images, digits.target, strict=True)):
        (folder / f"digits/{label}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(np.uint8(image * 255 / 16)).save(folder / f"digits/{label}/{number}.png")
    with mock.patch("sys.argv", ["", str(EXAMPLES / "seven.png")]), contextlib.redirect_stdout(io.StringIO()):
        builder = runpy.run_path(str(EXAMPLES / "resnet18.py"))["b"]
    strop.save(builder.graph(), folder / "resnet18.onnx")


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    if not (folder / "resnet18.onnx").exists():
        prepare(folder)
    paths = [folder / "resnet18.onnx", "--data", folder / "digits", "-o", folder / "tuned.onnx"]
    sys.exit(main(["train", *map(str, paths), *sys.argv[2:]]))
