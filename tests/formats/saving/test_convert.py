"""`strop convert`."""

from pathlib import Path

import numpy as np
import pytest

import strop
from strop.formats import saving
from tests.cli.conftest import shell
from tests.formats.saving.graphs import built, floats

__all__ = ["shell"]
QUICKLY = ("--backend", "reference")


def source(function=lambda b, x: b.softmax(x * 3)):
    strop.save(built(function, [floats(2, 5)], [0]), "in.onnx")


def test_it_converts_and_checks(shell):
    source()
    lines = shell.text("convert", "in.onnx", "out.tflite").splitlines()
    assert lines[:2] == ["saved out.tflite", "x0 <- made up: float32[1, 5]"]
    assert float(lines[-1].removeprefix("largest difference: ")) < 1e-6
    assert strop.load("out.tflite").outputs[0].name == "y0"


def test_the_check_finds_a_difference(shell, monkeypatch):
    source(lambda b, x: x * 2)
    np.save("x.npy", np.arange(15, dtype="float32").reshape(3, 5))
    save = saving.save
    monkeypatch.setattr(saving, "save", lambda _, path: save(built(lambda b, x: x * 2.5, [floats(3, 5)]), path))
    report = shell.json("convert", "in.onnx", "out.circle", "x.npy", *QUICKLY)
    assert report["outputs"] == [{"name": "y0", "difference": 7, "largest": 28}]
    assert (report["largest_difference"], report["inputs"][0]["source"]) == (7, "x.npy")


def test_a_file_can_replace_itself_with_fixed_shapes(shell):
    source()
    assert shell.json("convert", "in.onnx", "in.onnx", "--shape", "4,5", *QUICKLY)["largest_difference"] == 0
    assert strop.load("in.onnx").inputs[0].shape == (4, 5)


def test_made_up_inputs_that_do_not_suit(shell):
    source(lambda b, x: b.reshape(x, [-1, 10]))
    assert "give some, or --no-check" in shell.error("convert", "in.onnx", "out.tflite", *QUICKLY)
    assert shell.text("convert", "in.onnx", "out.tflite", "--no-check") == "saved out.tflite\n"


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["in.onnx", "out.xml"], "must end in .onnx, .tflite or .circle"),
        (["in.onnx", "nowhere/out.onnx"], "there is no folder nowhere"),
        (["in.onnx", "folder.onnx"], "it is a folder"),
        (["in.onnx", "x" * 300 + ".onnx"], "cannot write"),
        (["missing.onnx", "out.onnx"], "missing.onnx"),
        (["in.onnx", "out.onnx", "x0=[1,2]"], "must have shape"),
        (["in.onnx", "out.tflite"], "out.tflite: TFLite cannot hold exp with float64"),
        (["in.onnx"], "OUTPUT"),
    ],
)
def test_mistakes(shell, arguments, cause):
    source(lambda b, x: b.map("exp", b.cast(x, "float64")))
    Path("folder.onnx").mkdir()
    assert cause in shell.error("convert", *arguments, *QUICKLY)
    assert sorted(path.name for path in Path().iterdir()) == ["folder.onnx", "in.onnx"]
