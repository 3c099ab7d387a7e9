"""What holds whatever the command: pipes, values, JSON, and output that cannot be written."""

import os
import sys
from pathlib import Path

import numpy as np
import pytest
import soundfile
import typer
from PIL import Image

import strop
from strop.cli import app, main
from tests.formats.models import model_bytes

QUICKLY = ("--backend", "reference")
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="it needs /dev/fd and /dev/full")


def negation(type_):
    Path("m.onnx").write_bytes(model_bytes(f"({type_} x) => ({type_} y) {{ y = Neg(x) }}"))


@linux_only
@pytest.mark.parametrize("command", [["run"], ["compare", "m.onnx"]], ids=lambda command: command[0])
@pytest.mark.parametrize(("name", "shape"), [("x.npy", "1, 4"), ("x.png", "1, 1, 2, 2"), ("x.wav", "1, 1000")])
def test_an_input_may_be_a_pipe(shell, command, name, shape):
    negation(f"float[{shape}]")
    np.save("x.npy", np.arange(4))
    Image.new("L", (2, 2), 51).save("x.png")
    soundfile.write("x.wav", np.linspace(-0.5, 0.25, 1000), 8000)
    reading, writing = os.pipe()
    with os.fdopen(reading, "rb"):
        with os.fdopen(writing, "wb") as pipe:
            pipe.write(Path(name).read_bytes())
        piped = shell.json(*command, "m.onnx", f"/dev/fd/{reading}", *QUICKLY)
    assert piped["inputs"][0]["source"] == f"/dev/fd/{reading}"
    assert piped["outputs"] == shell.json(*command, "m.onnx", name, *QUICKLY)["outputs"]


@pytest.mark.parametrize("text", ["missing.npy", "[[1,2],[3]]", '"text"', "[" * 3000], ids=lambda text: text[:12])
def test_what_is_neither_a_file_nor_a_value(shell, text):
    negation("float[2, 2]")
    assert "there is no such file, and it is no value like" in shell.error("run", "m.onnx", f"x={text}", *QUICKLY)


def test_a_bar_that_nothing_could_fall_below(shell):
    assert "--min-snr" in shell.error("compare", "m.onnx", "--min-snr", "nan")


def test_every_command_but_exec_takes_json(shell):
    commands = typer.main.get_command(app).commands
    commands = {**commands, **commands["cache"].commands}
    assert [name for name, x in commands.items() if all("--json" not in y.opts for y in x.params)] == ["exec"]
    negation("float[2]")
    assert len(shell.json("cache", "warm", "m.onnx", "--folder", "c")["targets"]) == 1
    size = sum(path.stat().st_size for path in Path("c").iterdir())
    assert shell.json("cache", "clear", "--folder", "c")["bytes"] == size > 0


@linux_only
@pytest.mark.parametrize("buffering", [1, -1])
def test_a_full_disk_under_standard_output(shell, monkeypatch, buffering):
    with Path("/dev/full").open("w", buffering) as full, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", full)
        assert main(["cache"]) == 1
    assert shell.capsys.readouterr().err == "strop: [Errno 28] No space left on device\n"


def test_the_version_is_the_changelogs_latest(shell):
    assert shell.text("--version") == f"strop {strop.__version__}\n"
    changelog = (Path(__file__).parents[2] / "CHANGELOG.md").read_text("utf-8")
    assert changelog.split("\n## ")[1].split()[0] == strop.__version__
