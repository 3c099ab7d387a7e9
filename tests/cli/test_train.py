import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import strop
from strop.cli import main
from strop.training import finetuning
from tests.training.models import batch, classifier

COLOURS = ["red", "green", "blue"]
TRAIN = ("train", "model.onnx", "--data", "pictures", "--epochs", 4, "--batch-size", 4, "--learning-rate", 0.02)


@pytest.fixture
def pictures(shell):
    for i, (x, label) in enumerate(zip(*batch(30), strict=True)):
        (folder := Path("pictures", COLOURS[label])).mkdir(parents=True, exist_ok=True)
        Image.fromarray(np.uint8(x.transpose(1, 2, 0) * 255)).save(folder / f"{i}.png")
    Path("pictures/red/.DS_Store").write_bytes(b"\0")
    Path("pictures/README.txt").write_text("colours")


def best_label(shell, model, picture):
    return shell.json("run", model, picture, "--labels", f"{model}.labels.txt")["outputs"][0]["top"][0][0]["label"]


def test_a_new_last_layer_and_a_run_that_is_killed(shell, pictures, monkeypatch):
    strop.save(classifier(7, batch=1), "model.onnx")
    text = shell.text(*TRAIN, "-o", "whole.onnx")
    assert "24 pictures in 3 classes, and 6 held out" in text
    assert "with a new last layer" in text
    assert "held-out accuracy 100.0%" in text.splitlines()[-2]
    assert best_label(shell, "whole.onnx", "pictures/green/1.png") == "green"
    assert strop.load("whole.onnx").inputs == strop.load("model.onnx").inputs

    step = strop.Trainer.step
    with monkeypatch.context() as patch:
        patch.setattr(finetuning, "CHECKPOINT_SECONDS", 0)
        patch.setattr(strop.Trainer, "step", lambda self, *batch: step(self, *batch) / (self.steps < 9))
        with pytest.raises(ZeroDivisionError):
            main([*map(str, TRAIN), "-o", "parts.onnx"])
    shell.capsys.readouterr()
    assert "other options" in shell.error(*TRAIN, "-o", "parts.onnx", "--seed", 1)
    result = shell.json(*TRAIN, "-o", "parts.onnx")
    assert (result["resumed_at_step"], len(result["epochs"])) == (8, 4)
    assert Path("parts.onnx").read_bytes() == Path("whole.onnx").read_bytes()
    assert not list(Path().glob("*.checkpoint"))


def test_a_last_layer_that_suits_is_kept(shell, pictures):
    strop.save(classifier(3, batch=5, softmax=False), "model.onnx")
    result = shell.json(*TRAIN, "-o", "tuned.tflite", "--last-layer-only", "--held-out", 0)
    assert (result["new_last_layer"], len(result["parameters"]), result["pictures"]) == (False, 2, 30)
    assert result["epochs"][-1]["loss"] < result["epochs"][0]["loss"]


def test_a_quantized_model_gets_a_float_last_layer(shell, pictures, capsys):
    strop.save(strop.quantize(classifier(3, batch=1), [{"x": x[None]} for x in batch(12)[0]]), "model.tflite")
    Path("pictures/blue/cut.png").write_bytes(Path("pictures/blue/2.png").read_bytes()[:100])
    assert main(["train", "model.tflite", "--data", "pictures", "-o", "tuned.tflite", "--epochs", "30"]) == 0
    out, err = capsys.readouterr()
    assert "training 2 tensors, with a new last layer" in out
    assert "left out" in err
    assert best_label(shell, "tuned.tflite", "pictures/blue/2.png") == "blue"


def test_what_cannot_be_trained(shell, pictures):
    strop.save(classifier(), "model.onnx")
    assert "must end in .onnx" in shell.error(*TRAIN, "-o", "tuned.pt")
    assert "no float weight" in shell.error(*TRAIN, "-o", "tuned.onnx", "--parameters", "head*")
    for colour in COLOURS[1:]:
        shutil.rmtree(f"pictures/{colour}")
    assert "two or more classes, and has 1" in shell.error(*TRAIN, "-o", "tuned.onnx")
    b = strop.GraphBuilder()
    b.output("y", b.relu(b.input("x", [1, 3, 8, 8])))
    strop.save(b.graph(), "model.onnx")
    assert "no classifier" in shell.error(*TRAIN, "-o", "tuned.onnx")
