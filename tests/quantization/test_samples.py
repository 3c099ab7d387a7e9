import io
import tracemalloc

import numpy as np
import pytest
from PIL import Image

import strop
from tests.quantization.nets import built, cnn, floats, inputs, mlp, roundings, weights

ROWS = floats(6, 32)


def ranges(graph, samples, **options):
    return roundings(strop.quantize(graph, samples, calibration="minmax", **options))


def saved(folder, name, *arrays, **named):
    (folder / name).parent.mkdir(exist_ok=True)
    with (folder / name).open("wb") as file:
        (np.save if name.lower().endswith(".npy") else np.savez_compressed)(file, *arrays, **named)
    return folder / name


def folder_of_arrays(folder):
    saved(folder, "a.npy", ROWS[0])
    saved(folder, "deeper/B.NPY", ROWS[1:3])
    saved(folder, "@eaDir/a.npy", 9 * ROWS)
    saved(folder, "c.npz", x=ROWS[3:])
    saved(folder, ".hidden/d.npy", 9 * ROWS)
    (folder / "labels.txt").write_text("cat")
    return folder


@pytest.mark.parametrize(
    "held",
    [
        lambda folder: ({"x": row[None]} for row in ROWS),
        lambda folder: [(row,) for row in ROWS],
        lambda folder: [[row[None]] for row in ROWS],
        lambda folder: ROWS.tolist(),
        lambda folder: ROWS.astype(">f8"),
        lambda folder: {"x": ROWS[:, None]},
        lambda folder: str(saved(folder, "all.npz", x=ROWS)),
        lambda folder: saved(folder, "all.npz", data=np.asfortranarray(ROWS), labels=np.arange(99)),
        lambda folder: saved(folder, "all.npz", *ROWS),
        lambda folder: saved(folder, "all.npy", ROWS[:, None]),
        folder_of_arrays,
    ],
)
def test_every_way_to_hold_samples(held, tmp_path):
    assert ranges(mlp(1), held(tmp_path)) == ranges(mlp(1), [ROWS])


def test_an_input_with_one_sample_has_it_in_all(tmp_path):
    b = strop.GraphBuilder()
    b.output("y", b.dense(b.input("x", [2, 32]) * b.input("gain", []), weights(4, 32)))
    assert ranges(b.graph(), saved(tmp_path, "all.npz", x=ROWS, gain=2)) == ranges(mlp(1), [2 * ROWS])
    with pytest.raises(strop.InputError, match=r"different numbers of them: \{'x': 3, 'gain': 2\}"):
        ranges(b.graph(), {"x": ROWS, "gain": [1, 2]})


def pictures(folder):
    pixels = np.random.default_rng(0).integers(0, 200, (3, 8, 8, 3), np.uint8)
    folder.mkdir()
    for number, picture in enumerate(pixels):
        Image.fromarray(picture).save(folder / f"é {number}.PNG")
    return pixels


def test_pictures_are_prepared_as_for_a_run(tmp_path):
    same = (pictures(tmp_path / "data")[..., ::-1] - [10, 20, 30]).transpose(0, 3, 1, 2) / 64
    got = ranges(cnn(), tmp_path / "data", mean=[10, 20, 30], scale=1 / 64, channel_order="bgr")
    assert got[0] == ranges(cnn(), same)[0]


@pytest.mark.parametrize("options", [{"calibration": "kl"}, {"calibration": "minmax", "max_error": 1}])
@pytest.mark.parametrize("in_file", [False, True])
def test_memory_does_not_grow(in_file, options, tmp_path):
    graph = built(lambda b, x: b.dense(x, weights(64, 64)), 1, 256, 64)

    def peak(count):
        samples = (floats(1, 256, 64, seed=n) for n in range(count))
        samples = saved(tmp_path, "all.npz", x=np.zeros((count, 256, 64)) + ROWS[0, 0]) if in_file else samples
        tracemalloc.start()
        strop.quantize(graph, samples, **options)
        highest = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return highest

    assert peak(4) + 2**19 > peak(44)  # 40 samples are five times that


def test_a_terminal_shows_progress(monkeypatch):
    terminal = io.StringIO()
    monkeypatch.setattr(terminal, "isatty", lambda: True)
    monkeypatch.setattr("sys.stderr", terminal)
    monkeypatch.setenv("TERM", "xterm")
    strop.quantize(mlp(1), inputs(1, 32, count=7))
    assert "calibrating" in terminal.getvalue() and "7/7" in terminal.getvalue()


def damaged(folder):
    path = saved(folder, "all.npy", ROWS)
    path.write_bytes(path.read_bytes()[:-9])
    return path


@pytest.mark.parametrize(
    ("held", "message"),
    [
        (lambda folder: None, "the scheme int8 needs samples"),
        (lambda folder: iter([]), "there are no samples: "),
        (lambda folder: ROWS[:0], "there are no samples: "),
        (lambda folder: folder, "there are no samples in "),
        (lambda folder: folder / "missing", "there is no such file or folder"),
        (lambda folder: 3, "samples are an iterable"),
        (lambda folder: [ROWS, ROWS[:, :5]], r"sample 1: input 'x' must have shape \[batch, 32\]"),
        (lambda folder: [{"image": ROWS}], "sample 0: input 'x' is missing"),
        (lambda folder: [(ROWS, 7)], "sample 0: it has 2 inputs"),
        (lambda folder: [ROWS, ROWS * np.nan], "sample 1: input 'x' holds NaN"),
        (lambda folder: [{"x": [[1], [2, 3]]}], "sample 0: input 'x' is not an array"),
        (lambda folder: {"x": [[1], [2, 3]]}, "input 'x' is not an array"),
        (lambda folder: saved(folder, "all.npz", x=np.array([{}])), "all.npz: cannot read it"),
        (damaged, "all.npy: cannot read it"),
    ],
)
def test_wrong_samples(held, message, tmp_path):
    with pytest.raises(strop.InputError, match=message):
        strop.quantize(mlp(1), held(tmp_path))


def test_the_command(shell, tmp_path):
    strop.save(cnn(), "float.onnx")
    pictures(tmp_path / "data")
    command = "quantize", "float.onnx", "--data", "data", "-o", "small.tflite", "--mean", "100", "--scale", "1/50"
    text = shell.text(*command, "--exclude", "stem")
    assert "4 int8, 1 float" in text and "it is excluded" in text and "on 3 of the 3 samples" in text
    report = shell.json(*command, "--integer-io", "--scheme", "uint8")
    assert 0 < report["error"] < 0.05 and {layer["precision"] for layer in report["layers"]} == {"uint8"}
    assert strop.load("small.tflite").inputs[0].quantization.scale == pytest.approx(4 / 255, rel=0.02)

    before = {path: path.read_bytes() for path in tmp_path.glob("*.*")}
    (tmp_path / "data/z.jpg").write_text("not a picture")
    assert "z.jpg: it is not a picture" in shell.error(*command)
    assert "needs samples" in shell.error("quantize", "float.onnx", "-o", "small.tflite")
    assert "must end in .onnx" in shell.error("quantize", "float.onnx", "-o", "small.bin")
    assert {path: path.read_bytes() for path in tmp_path.glob("*.*")} == before
