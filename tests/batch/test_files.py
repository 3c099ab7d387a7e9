"""Folders of pictures, sounds and arrays."""

import json
import os
import shutil
import sys
import wave
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from strop.cli.batch import BatchCommand
from tests.batch.helpers import EXAMPLES, batch, failures, triples, write_arrays, write_model
from tests.session.models import in_new_process

pytestmark = pytest.mark.usefixtures("shell")


def test_pictures_give_what_run_gives(shell, backend):
    names = ["_DSC1.JPG", "a b/deep/no extension", "a b/中文 é.png"]
    for number, name in enumerate(names):
        Path("in", name).parent.mkdir(parents=True, exist_ok=True)
        pixels = np.random.default_rng(number).integers(0, 256, [20 + number, 30, 3], np.uint8)
        Image.fromarray(pixels).save(Path("in", name), "PNG" if number else "JPEG")
    for name in (".DS_Store", "Thumbs.db", "a b/._x.png", "a b/desktop.ini", "__MACOSX/x.png", ".git/config"):
        Path("in", name).parent.mkdir(exist_ok=True)
        Path("in", name).write_text("no input")
    options = "--fit", "crop", "--mean", "20", "--scale", "1/200"

    batch(*options, model=EXAMPLES / "digits.onnx", backend=backend)

    frame = pd.read_parquet("out")
    assert list(frame["source"]) == names
    assert not Path("out/_failures.jsonl").exists()
    for name, scores in zip(names, frame["digit"], strict=True):
        shell.text("run", EXAMPLES / "digits.onnx", Path("in", name), "-o", "y.npy", "--backend", backend, *options)
        np.testing.assert_allclose(scores, np.load("y.npy")[0], atol=1e-6)


def write_sounds():
    Path("in").mkdir()
    for name, samples in {"a": [0, 0.5, -0.25, 0.125], "b": [0.25, 0.25]}.items():
        with wave.open(f"in/{name}.wav", "wb") as file:
            file.setparams((1, 2, 16000, 0, "NONE", ""))
            file.writeframes((np.array(samples) * 32768).astype("<i2").tobytes())


def test_sounds_and_their_rate():
    write_model("(float[n, t] x, int64 sr) => (float[n, t] y, int64 told) { y = Neg(x) told = Identity(sr) }")
    write_sounds()
    assert batch() == {
        "source": ["a.wav", "b.wav"],
        "y": [[0, -0.5, 0.25, -0.125], [-0.25, -0.25]],
        "told": [16000] * 2,
    }
    halved = batch("--sample-rate", "8000", out="halved")
    assert (list(map(len, halved["y"])), halved["told"]) == ([2, 1], [8000] * 2)


def test_state_passes_between_windows_and_not_between_sounds():
    write_model("(float[n, t] x, float s) => (float y, float next) { y = ReduceSum<keepdims=0>(x) next = Add(s, y) }")
    write_sounds()
    result = batch("--window", "2", "--carry", "next=s")
    assert (result["y"], result["next"]) == ([[0.5, -0.125], [0.5]], [0.375, 0.5])


def test_bad_files_are_reported_and_tried_again(capsys):
    write_model()
    write_arrays([[1, 2, 3], [[4, 5, 6]], [1, 2], triples(2), [7, 8, 9], [0, 0, 0]])
    Path("in/005.npy").write_bytes(Path("in/005.npy").read_bytes()[:-4])
    Path("in/cut.png").write_bytes((EXAMPLES / "seven.png").read_bytes()[:50])
    Path("in/empty.npz").touch()
    Path("in/film.mp4").write_bytes(bytes(5 << 20))

    assert batch() == {"source": ["000.npy", "001.npy", "004.npy"], "y": [[2, 4, 6], [8, 10, 12], [14, 16, 18]]}

    errors = {failure["source"]: failure["error"] for failure in failures()}
    assert sorted(errors) == ["002.npy", "003.npy", "005.npy", "cut.png", "empty.npz", "film.mp4"]
    assert "must have shape [n, 3], got [1, 2]" in errors["002.npy"]
    assert "[2, 3] is not the shape of one item" in errors["003.npy"]
    assert errors["film.mp4"].startswith("it is not a picture, a sound")
    assert capsys.readouterr().err.count("strop: skipped ") == 6

    for name in errors:
        shutil.copy("in/000.npy", Path("in", name))
    assert sorted(batch()["source"]) == sorted(os.listdir("in"))  # noqa: PTH208
    assert not Path("out/_failures.jsonl").exists()


@pytest.mark.skipif(sys.platform != "linux", reason="other systems have no such names")
def test_links_pipes_and_names_that_are_not_text():
    write_model()
    write_arrays(triples(1))
    write_arrays(triples(1), "elsewhere")
    shutil.copy("in/000.npy", os.fsdecode(b"in/caf\xe9.npy"))
    for name, target in {"linked": "../elsewhere", "loop": ".", "broken": "nowhere"}.items():
        Path("in", name).symlink_to(target)
    os.mkfifo("in/pipe")
    for _ in range(2):
        assert batch()["source"] == ["000.npy", "caf\\xe9.npy", "linked/000.npy"]
        assert [failure["source"] for failure in failures()] == ["broken", "pipe"]


def test_several_inputs_and_one_that_all_share():
    write_model("(float[n, 2] a, float[m, 2] b, float k) => (float[n, 2] y) { d = Sub(a, b) y = Mul(d, k) }")
    Path("in").mkdir()
    np.savez("in/1.npz", b=[1, 1], a=[2, 3])
    np.savez("in/2.npz", a=[5, 5], b=[1, 2])
    np.savez("in/3.npz", a=[5, 5])
    assert batch("--set", "k=10")["y"] == [[10, 20], [40, 30]]
    assert "nothing for the input 'b'" in failures()[0]["error"]


def test_a_job_with_nothing_to_show_fails(shell):
    write_model()
    assert "cannot read in" in shell.error("batch", "m.onnx", "in", "-o", "out")
    write_arrays([])
    assert "no inputs" in shell.error("batch", "m.onnx", "in", "-o", "out")
    write_arrays([[1, 2]])
    status, _, err = shell._run(["batch", "m.onnx", "in", "-o", "out", "--backend", "reference"])
    assert status == 1
    assert "every input failed" in err
    write_model("(float[n, 2] x) => (float[n, 2] y) { y = Neg(x) }")
    assert batch()["y"] == [[-1, -2]]


def test_the_summary_and_the_progress_bar(shell, monkeypatch):
    write_model()
    write_arrays(triples(7))
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    monkeypatch.setenv("TERM", "xterm")
    status, out, err = shell._run(["batch", "m.onnx", "in", "-o", "out", "--backend", "reference", "--json"])
    assert (status, json.loads(out)) == (0, {"output": "out", "rows": 7, "resumed": 0, "failed": 0})
    assert "7/7" in err


@pytest.mark.parametrize(("options", "package", "extra"), [([], "pyarrow", "parquet"), (["--ray"], "ray", "ray")])
def test_a_missing_extra_is_named(shell, monkeypatch, options, package, extra):
    monkeypatch.setitem(sys.modules, package, None)
    assert f"pip install '.[{extra}]'" in shell.error("batch", "m.onnx", "in", "-o", "out", *options)


def test_the_command_line_imports_no_extra():
    script = "import strop.cli\nresult = [name for name in ('ray', 'pyarrow', 'pandas') if name in sys.modules]"
    assert in_new_process(script) == []


@pytest.mark.parametrize(
    ("line", "address"),
    [
        ("m in -o out", None),
        ("m in -o out --ray", "local"),
        ("--ray m in -o out", "local"),
        ("m in --ray -o out", "local"),
        ("m in --ray auto -o out", "auto"),
        ("--ray head:6379 m in -o out", "head:6379"),
        ("m in -o out --ray=head:6379", "head:6379"),
    ],
)
def test_the_address_is_optional(shell, monkeypatch, line, address):
    given = {}
    monkeypatch.setattr(BatchCommand, "invoke", lambda self, context: given.update(context.params))
    shell.text("batch", *line.split())
    assert (given["model"], str(given["inputs"]), given["ray"]) == ("m", "in", address)


@pytest.mark.parametrize(
    "output", ["string[n, 1] y) { y = Identity(x)", "seq(string[n, 1]) y) { y = SequenceConstruct(x)"]
)
def test_only_text_reaches_a_column_of_strings(shell, output):
    write_model(f"(string[n, 1] x) => ({output} }}")
    write_arrays([["é"], ["é".encode()], [b"\xff"], [1.5]])
    first, second = batch()["y"]
    assert first == second and first in (["é"], json.dumps([[["é"]]]))
    assert [x["error"] for x in failures()] == [
        "output 'y' holds a string that is not UTF-8",
        "input 'x' must hold strings, got float64",
    ]
