from pathlib import Path

import numpy as np
import onnx
import pytest
from PIL import Image

import strop
from tests.formats.models import model, model_bytes

A, B = np.array([[5, 7]], np.float32), np.array([[1, 2]], np.float32)


@pytest.fixture(autouse=True)
def files(shell):
    Path("minus.onnx").write_bytes(
        model_bytes(
            "(float[n, 2] a, float[n, 2] b) => (float[n, 2] y, float[n, 2] file) { y = Sub(a, b) file = Neg(a) }"
        )
    )
    Path("colour.onnx").write_bytes(
        model_bytes("(float[1, 3, 8, 8] x) => (float[1, 3] y) { p = GlobalAveragePool(x) y = Flatten(p) }")
    )
    np.save("a.npy", A)
    np.save("b.npy", B)
    np.save("doubles.npy", A[0].astype(np.float64))
    np.savez("named.npz", b=B, a=A, extra=0)
    np.savez("unnamed.npz", A, B)
    np.savez("misnamed.npz", p=A, q=B)
    Path("cut.npy").write_bytes(Path("a.npy").read_bytes()[:-3])
    Image.new("RGB", (20, 10), (51, 255, 102)).save("green.png")
    Path("colours.txt").write_text("red\ngreen\nblue\n")


def test_a_picture_is_classified_and_its_preprocessing_shown(shell, backend):
    lines = shell.text("run", "colour.onnx", "green.png", "--labels", "colours.txt", "--backend", backend).splitlines()
    assert lines[0] == "x <- green.png: 20x10, stretch to 8x8, RGB, NCHW, (pixel - 0) * 1/255 as float32"
    assert [line.split() for line in lines[2:]] == [["1", "#1", "green"], ["0.4", "#2", "blue"], ["0.2", "#0", "red"]]


def test_preprocessing_flags_and_a_new_shape(shell):
    flags = ["--mean", "2,5,1", "--scale", "1/10", "--channel-order", "BGR", "--fit", "crop", "--shape", "2x3x4x4"]
    result = shell.json("run", "colour.onnx", "green.png", *flags, "--threads", "1", "--top", "1")
    assert result["inputs"][0]["shape"] == [2, 3, 4, 4]
    assert result["outputs"][0]["values"] == pytest.approx([10, 25, 5] * 2)


@pytest.mark.parametrize(
    "inputs",
    [
        ["a.npy", "b.npy"],
        ["b.npy", "a=a.npy"],
        ["named.npz"],
        ["unnamed.npz"],
        ["b=named.npz", "doubles.npy"],
        ["a=[[5, 7]]", "b=[1,2]"],
    ],
)
def test_ways_to_give_several_inputs(shell, inputs):
    assert shell.json("run", "minus.onnx", *inputs)["outputs"][0]["values"] == [4, 5]


@pytest.mark.parametrize("names", [("MODÈLE.ONNX", "a b=c.PNG", "标签.TXT"), ("模型", "picture", "labels")])
def test_paths_as_people_name_them(shell, names):
    (folder := Path("mes données 数据")).mkdir()
    net, picture, labels = (folder / name for name in names)
    Path("colour.onnx").rename(net)
    Path("green.png").rename(picture)
    labels.write_bytes("\ufeffrouge\r\n绿\r\nbleu\r\n".encode())
    result = shell.json("run", net, picture, "--labels", labels, "--backend", "reference")
    assert [x["label"] for x in result["outputs"][0]["top"][0]] == ["绿", "bleu", "rouge"]


def test_outputs_are_saved(shell):
    shell.text("run", "minus.onnx", "named.npz", "-o", "out.NPZ")
    with np.load("out.NPZ") as saved:
        np.testing.assert_equal(dict(saved), {"y": A - B, "file": -A})
    assert "3 labels" in shell.error("run", "minus.onnx", "named.npz", "-o", "kept.npz", "--labels", "colours.txt")
    assert Path("kept.npz").exists()
    shell.text("run", "colour.onnx", "green.png", "-o", "out.npy")
    np.testing.assert_allclose(np.load("out.npy"), [[0.2, 1, 0.4]], 1e-5)


def test_json_stays_json_with_infinities(shell):
    result = shell.json("run", "minus.onnx", "a=[Infinity, NaN]", "b.npy")
    assert result["outputs"][0]["values"] == ["inf", "nan"]


def test_names_are_never_markup_or_terminal_controls(shell):
    name = "[bold red]x[/] :smile: \x1b[2J\x9b\u202e"
    proto = model("(float[3] x) => (float[3] y) { y = Neg(x) }")
    proto.graph.output[0].name = proto.graph.node[0].output[0] = proto.graph.node[0].name = name
    onnx.helper.set_model_props(proto, {name: f"{name}\n"})
    onnx.save(proto, "odd.onnx")
    Path("odd.txt").write_text(f"{name}\nb\nc", encoding="utf-8")
    shown = r"[bold red]x[/] :smile: \x1b[2J\x9b\u202e"
    assert shell.text("run", "odd.onnx", "x=[1,2,3]", "--labels", "odd.txt").count(shown) == 2
    assert shell.text("inspect", "odd.onnx").count(shown) == 3
    assert shown in shell.error("run", "odd.onnx", name)
    assert shell.json("inspect", "odd.onnx")["outputs"][0]["name"] == name


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("run", "MODEL"),
        ("walk", "No such command"),
        ("run absent.onnx", "absent.onnx: there is no such file"),
        ("run green.png colour.onnx", "it is a picture, not a model"),
        ("run colour.onnx", "input 'x' is missing"),
        ("run colour.onnx absent.png", "cannot read absent.png"),
        ("run colour.onnx .", "cannot read ."),
        ("run colour.onnx colours.txt", "not a picture"),
        ("run colour.onnx green.png green.png", "no input left"),
        ("run colour.onnx z=green.png", "there is no input 'z'"),
        ("run colour.onnx a.npy", "must have shape [1, 3, 8, 8], got [1, 2]"),
        ("run colour.onnx green.png --labels absent.txt", "cannot read absent.txt"),
        ("run colour.onnx green.png --mean 1/0", "--mean"),
        ("run colour.onnx green.png --fit zoom", "letterbox"),
        ("run colour.onnx green.png --threads 0", "--threads"),
        ("run colour.onnx green.png --shape x=1,3.5", "--shape"),
        ("run colour.onnx green.png --shape z=1,3", "there is no input 'z'"),
        ("run colour.onnx green.png -o out.png", "saved as .npz"),
        ("run colour.onnx green.png -o absent/out.npz", "cannot write"),
        ("run minus.onnx named.npz --shape 1,2", "one of: a, b"),
        ("run minus.onnx named.npz -o out.npy", "use .npz"),
        ("run minus.onnx misnamed.npz", "it holds 'p', 'q', and the model takes 'a', 'b'"),
        ("run minus.onnx a=a.npy a=b.npy", "given twice"),
        ("run minus.onnx cut.npy b.npy", "cut.npy: NumPy cannot read it"),
        ("run minus.onnx green.png b.npy", "does not take a picture"),
    ],
)
def test_a_mistake_gets_one_line(shell, command, message):
    assert message in shell.error(*command.split())


def test_the_quantized_mobilenet_sees_a_macaw(shell, models):
    files = [models / "tflite/coral_mobilenet_v2_1.0_224_quant.tflite", models / "inputs/parrot.jpg"]
    result = shell.json("run", *files, "--labels", models / "inputs/imagenet_labels.txt")
    assert result["outputs"][0]["top"][0][0]["label"] == "macaw"


def test_a_sequence_of_unequal_tensors_is_a_list_and_is_shown(shell):
    text = """(float[3] x) => (seq(float) y) {
        sizes = Constant <value = int64[2] {1, 2}> ()  y = SplitToSequence(x, sizes)
    }"""
    Path("split.onnx").write_bytes(model_bytes(text))
    assert [part.tolist() for part in strop.Session("split.onnx")([1, 2, 3])] == [[1], [2, 3]]
    (output,) = shell.json("run", "split.onnx", "x=[1,2,3]")["outputs"]
    assert "[2., 3.]" in output["values"][0]
