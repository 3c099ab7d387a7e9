"""The float models, with inputs to calibrate on and others to test on."""

import contextlib
import io
import itertools
import re
import runpy
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from importlib.resources import files
from pathlib import Path
from unittest import mock

import numpy as np
from huggingface_hub import hf_hub_download
from PIL import Image
from tokenizers import Tokenizer

import strop
from benchmarks.quantizer import depthwise, text_lines

Feeds = list[dict[str, np.ndarray]]
Runs = list[list[np.ndarray]]  # the outputs for each input
COUNT = 32  # of calibration inputs, and of held-out ones that have no labels
LINES = 200


@dataclass
class Task:
    """`accuracy` is the share of the held-out inputs whose label is found."""

    model: Path
    calibration: Feeds
    held_out: Feeds
    schemes: tuple[str, ...] = ("int8",)
    accuracy: Callable[[Runs], float] | None = None


def descriptions() -> Iterator[str]:
    """Those of scikit-learn's data sets: half of the files to calibrate on, then the others."""
    pages = sorted((x for x in files("sklearn.datasets.descr").iterdir() if x.name.endswith(".rst")), key=str)
    for half in (pages[::2], pages[1::2]):
        yield " ".join(" ".join(page.read_text("utf-8") for page in half).split())


def crops(models: Path, size: tuple[int, int], with_portrait: bool = False) -> Iterator[list[np.ndarray]]:
    """Seeded crops of four photos to calibrate on, then of three others."""
    own, sklearn = models / "inputs", files("sklearn.datasets.images")
    first = [own / "cat_720p.jpg", own / "hot_dog.jpg", own / "owl.jpg", sklearn / "china.jpg"]
    first += [own / "grace_hopper.bmp"] * 2 * with_portrait
    random = np.random.default_rng(0)
    for paths in (first, [own / "grace_hopper.bmp", own / "parrot.jpg", sklearn / "flower.jpg"]):
        pictures = []
        for photo in itertools.islice(itertools.cycle(Image.open(path).convert("RGB") for path in paths), COUNT):
            sides = random.uniform(0.5, 1, 2) * photo.size
            corner = random.random(2) * (photo.size - sides)
            pictures.append(np.asarray(photo.resize(size, box=(*corner, *(corner + sides))))[None])
        yield pictures


def resnet18(models: Path, folder: Path) -> Task:
    """The example's network, up to its logits."""
    with mock.patch("sys.argv", ["", models / "inputs/owl.jpg"]), contextlib.redirect_stdout(io.StringIO()):
        graph = runpy.run_path(str(Path(__file__).parents[2] / "examples/resnet18.py"))["b"].graph()
    strop.save(replace(graph, results=graph.results[0].operands), folder / "float.onnx")
    return Task(folder / "float.onnx", *([{"pixels": x} for x in part] for part in crops(models, (224, 224))))


def ultraface(models: Path, folder: Path) -> Task:
    """ONNX has scales per channel only from opset 13 on, so both start from a copy that has been brought there."""
    strop.save(strop.load(models / "onnx/ultraface_rfb_320.onnx"), folder / "float.onnx")
    parts = crops(models, (320, 240))
    feeds = ([{"input": (x.transpose(0, 3, 1, 2).astype(np.float32, "C") - 127) / 128} for x in part] for part in parts)
    return Task(folder / "float.onnx", *feeds)


def minilm(models: Path, folder: Path) -> Task:
    import onnx

    repository = "Xenova/all-MiniLM-L6-v2"
    model = onnx.load(hf_hub_download(repository, "onnx/model.onnx"))
    onnx.save(
        onnx.version_converter.convert_version(model, max(model.opset_import[0].version, 13)), folder / "float.onnx"
    )
    tokenizer = Tokenizer.from_file(hf_hub_download(repository, "tokenizer.json")).compile()
    parts = []
    for text in descriptions():
        ids = [tokenizer.encode(x).ids for x in re.findall(r"[A-Z][a-z]* [\w ,()'-]{30,200}\.", text)[:COUNT]]
        rows = [np.trim_zeros(np.array(row, np.int64))[None] for row in ids]
        parts.append([{"input_ids": x, "attention_mask": np.ones_like(x), "token_type_ids": 0 * x} for x in rows])
    return Task(folder / "float.onnx", *parts, schemes=("int8", "dynamic"))


def selfie(models: Path, folder: Path) -> Task:
    """There is only one portrait, so both parts have crops of it."""
    strop.save(strop.load(models / "tflite/mediapipe_selfie_segmentation.tflite"), folder / "float.onnx")
    parts = crops(models, (256, 256), with_portrait=True)
    return Task(folder / "float.onnx", *([{"input_1": x / np.float32(255)} for x in part] for part in parts))


def ppocr(models: Path, folder: Path) -> Task:
    """A line counts if every character is right."""
    shapes = {"x": [1, 3, text_lines.HEIGHT, text_lines.WIDTH]}
    graph = strop.load(models / "onnx/ch_PP-OCRv4_rec_infer.onnx", shapes=shapes)
    strop.save(graph, folder / "float.onnx")
    random, characters = np.random.default_rng(0), graph.metadata["character"].splitlines()
    texts = [text_lines.phrases(text, n, random) for text, n in zip(descriptions(), (COUNT, LINES), strict=True)]
    feeds = [[{"x": text_lines.rendered(text, random)} for text in part] for part in texts]

    def accuracy(runs: Runs) -> float:
        return np.mean([text_lines.read(run[0], characters) == text for run, text in zip(runs, texts[1], strict=True)])

    return Task(folder / "float.onnx", *feeds, accuracy=accuracy)


def digits(models: Path, folder: Path) -> Task:
    """It calibrates on some of the pictures that it was trained on."""
    training, (pictures, labels) = depthwise.digits()
    strop.save(depthwise.trained(*training), folder / "float.onnx")
    feeds = ([{"image": x[None]} for x in part] for part in (training[0][:COUNT], pictures))
    return Task(folder / "float.onnx", *feeds, accuracy=lambda runs: np.mean([x.argmax() for (x,) in runs] == labels))


TASKS = {task.__name__: task for task in (resnet18, ultraface, selfie, ppocr, digits, minilm)}
