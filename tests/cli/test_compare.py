from pathlib import Path

import numpy as np
import onnx
import pytest
from PIL import Image

import strop
from strop.analysis.comparing import layers
from strop.ir.types import Quantization
from strop.session import Session
from tests.formats.models import model, model_bytes

QUICKLY = ("--backend", "reference")
RANDOM = np.random.default_rng(0)
WEIGHTS = {
    name: RANDOM.normal(size=shape).astype(np.float32) / 4
    for name, shape in {"w1": (6, 3, 3, 3), "w2": (6, 6, 1, 1), "w3": (6, 6, 1, 1), "gain": (6, 1, 1)}.items()
}
NET = """(float[n, 3, 8, 8] x) => (float[n, 6] y) {
    c1 = Conv(x, w1)  scaled = Mul(c1, gain)  r1 = Relu(scaled)
    c2 = Conv(r1, w2)  r2 = Relu(c2)  c3 = Conv(r2, w3)  sum = Add(c3, r1)
    pool = GlobalAveragePool(sum)  y = Flatten(pool)
}"""


def write(path, text=NET, **changes):
    Path(path).write_bytes(model_bytes(text, **(WEIGHTS | changes if "Conv" in text else changes)))


def anonymous(path, **changes):
    """Folded, channels-last inside, and with names that say nothing."""
    strop.save(strop.load(model_bytes(NET, **WEIGHTS | changes)), path)
    proto = onnx.load(path)
    names = {name: f"t{number}" for number, name in enumerate(x for node in proto.graph.node for x in node.output)}
    for node in proto.graph.node:
        node.input[:], node.output[:] = ([names.get(x, x) for x in side] for side in (node.input, node.output))
    proto.graph.output[0].name = names["y"]
    del proto.graph.value_info[:]
    onnx.save(proto, path)


@pytest.fixture(autouse=True)
def net(shell):
    write("a.onnx")


def test_one_model_on_both_back_ends(shell):
    Image.new("RGB", (8, 8), "teal").save("teal.png")
    report = shell.json("compare", "a.onnx", "teal.png")
    assert [side["backend"] for side in report["models"]] == ["reference", "native"]
    assert report["inputs"][0]["source"] == "teal.png"
    assert [row["name"] for row in report["layers"]] == ["c1", "scaled", "r1", "c2", "r2", "c3", "sum", "pool", "y"]
    assert (report["agree"], report["first_diverging"]) == (True, None)


def test_figures_are_those_of_another_runtime(shell):
    import onnxruntime

    write("b.onnx", w2=WEIGHTS["w2"] * 1.01)
    np.save("x.npy", x := RANDOM.random((2, 3, 8, 8), np.float32))
    report = shell.json("compare", "a.onnx", "b.onnx", "x.npy", *QUICKLY, "--min-snr", 70, status=3)
    a, b = (onnxruntime.InferenceSession(path).run(None, {"x": x})[0] for path in ("a.onnx", "b.onnx"))
    assert report["outputs"][0]["snr"] == pytest.approx(10 * np.log10((a * a).sum() / ((a - b) ** 2).sum()), abs=0.01)
    assert (report["first_diverging"]["name"], report["first_diverging"]["snr"]) == ("c2", pytest.approx(40, abs=0.01))
    table = shell.text("compare", "a.onnx", "b.onnx", *QUICKLY, "--min-snr", 30)
    assert "no layer diverges" in table
    assert ["c2", "[1,", "6,", "6,", "6]", "40.0", "1.000000"] in [line.split()[:7] for line in table.splitlines()]


@pytest.mark.parametrize(("path", "most_bytes"), [("b.tflite", 1 << 20), ("b.onnx", 2000)])
def test_a_fault_is_found_through_other_names_layouts_and_folding(shell, monkeypatch, path, most_bytes):
    monkeypatch.setattr(layers, "MOST_BYTES", most_bytes)

    def convert(**changes):
        if path.endswith(".onnx"):
            anonymous(path, **changes)
        else:
            strop.save(strop.load(model_bytes(NET, **WEIGHTS | changes)), path)

    convert()
    report = shell.json("compare", "a.onnx", path, *QUICKLY)
    assert {"r1", "r2", "c3", "sum"} <= {row["name"] for row in report["layers"] if not row["diverges"]}
    assert report["first_diverging"] is None
    convert(w2=WEIGHTS["w2"][::-1].copy())
    assert shell.json("compare", "a.onnx", path, *QUICKLY, status=3)["first_diverging"]["name"] == "c2"


def test_layers_are_held_a_few_at_a_time(shell, monkeypatch):
    sizes, run = [], Session.run

    def counting(session, feeds):
        results = run(session, feeds)
        sizes.append(sum(x.nbytes for x in results.values()))
        return results

    monkeypatch.setattr(Session, "run", counting)
    monkeypatch.setattr(layers, "MOST_BYTES", 2000)
    write("b.onnx")
    assert len(shell.json("compare", "a.onnx", "b.onnx", *QUICKLY)["layers"]) == 9
    assert max(sizes) <= 2000


def test_a_quantized_channels_last_model_gets_the_same_picture(shell):
    write("float.onnx", "(float[n, 3, h, w] image) => (float[n, 3, h, w] y) { y = Sqrt(image) }")
    b, steps = strop.GraphBuilder(), Quantization.of(1 / 255, -128)
    x = b.input("serving_default_image:0", [1, 5, 7, 3], np.int8, quantization=steps)
    b.output("Identity", b.quantize(b.map("sqrt", b.dequantize(x)), np.dtype(np.int8), steps))
    strop.save(b.graph(), "int8.tflite")
    Image.fromarray(RANDOM.integers(0, 256, (20, 20, 3), np.uint8)).save("noise.png")
    for models in (("float.onnx", "int8.tflite"), ("int8.tflite", "float.onnx")):
        report = shell.json("compare", *models, "noise.png", *QUICKLY)
        assert report["min_snr"] == 20
        assert 0 < report["outputs"][0]["largest_error"] <= 0.51 / 255


def test_a_tensor_that_is_quantized_next_is_taken_after_rounding(shell):
    text = "(float[64] x) => (float[64] y) {{ a = Neg(x) {} y = Exp(b) }}"
    write("float.onnx", text.format("b = Identity(a)"))
    steps = {"s": np.float32(0.05), "z": np.int8(0)}
    write("qdq.onnx", text.format("q = QuantizeLinear(a, s, z) b = DequantizeLinear(q, s, z)"), **steps)
    first, _ = shell.json("compare", "float.onnx", "qdq.onnx", *QUICKLY)["layers"]
    assert (first["name"], first["other_name"]) == ("a", "a")
    assert first["largest_error"] == pytest.approx(0.025, abs=0.003)


def test_dynamic_quantization_lowers_the_bar(shell):
    write("float.onnx", "(float[2, 8] x) => (float[2, 8] y) { y = MatMul(x, w) }", w=np.eye(8, dtype=np.float32))
    text = """(float[2, 8] x) => (float[2, 8] y) {
        q, scale, zero = DynamicQuantizeLinear(x)  sums = MatMulInteger(q, w, zero)
        wide = Cast <to = 1> (sums)  y = Mul(wide, scale)
    }"""
    write("dynamic.onnx", text, w=np.eye(8, dtype=np.int8))
    assert shell.json("compare", "float.onnx", "dynamic.onnx", "--no-layers", *QUICKLY)["min_snr"] == 20


def test_a_difference_that_does_not_last_is_no_divergence(shell):
    text = "(float[9] x) => (float[9] y) { a = Mul(x, k) y = Div(a, k) }"
    write("two.onnx", text, k=np.float32(2))
    write("three.onnx", text, k=np.float32(3))
    report = shell.json("compare", "two.onnx", "three.onnx", *QUICKLY)
    assert (report["first_diverging"], report["layers"][0]["recovers"]) == (None, True)


def test_the_plain_run_decides(shell, monkeypatch):
    run = Session.run

    def wrong_when_fused(session, feeds):
        results = run(session, feeds)
        return {"y": results["y"] + 1} if len(results) == 1 and next(calls) else results

    calls = iter([False, True])
    monkeypatch.setattr(Session, "run", wrong_when_fused)
    assert "where layers are fused" in shell.text("compare", "a.onnx", "a.onnx", *QUICKLY, status=3)


@pytest.mark.parametrize(
    ("outputs", "nodes", "status", "said"),
    [
        ("float[4] v, float[4] u", "u = Neg(x) v = Exp(x)", 0, "they are equal"),
        ("float[4] p, float[4] q", "q = Neg(x) p = Exp(x)", 3, "diverge"),
        ("float[4] p", "p = Neg(x)", 3, "B has no such output"),
        ("float[4] p, float[8] q", "p = Neg(x) q = Concat <axis = 0> (x, x)", 3, "B has [8]"),
        ("float[4] p, float[4] q", "p = Neg(x) q = Log(p)", 3, "4 not finite"),
    ],
)
def test_outputs_that_are_renamed_swapped_missing_or_spoilt(shell, outputs, nodes, status, said):
    write("a.onnx", "(float[4] x) => (float[4] p, float[4] q) { p = Neg(x) q = Exp(x) }")
    write("b.onnx", f"(float[4] x) => ({outputs}) {{ {nodes} }}")
    assert said in shell.text("compare", "a.onnx", "b.onnx", *QUICKLY, "--html", "page.html", status=status)


def test_empty_tensors_strings_sequences_and_a_structure_that_an_input_decides(shell):
    text = """(float[2] x) => (int64[1, n] none, string[2] words, seq(float) parts) {
        zeros = Sub(x, x)  none = NonZero(zeros)  words = Cast <to = 8> (x)  parts = SplitToSequence(x)
    }"""
    write("odd.onnx", text)
    write("same.onnx", text)
    report = shell.json("compare", "odd.onnx", "same.onnx", *QUICKLY)
    assert [row["snr"] for row in report["outputs"]] == ["inf"] * 3
    write("axes.onnx", "(float[2] x, int64[1] axes) => (float[a, b] y) { y = Unsqueeze(x, axes) }")
    assert "layers were not compared" in shell.text("compare", "axes.onnx", "axes.onnx", "axes=[0]", *QUICKLY)


def test_inputs_in_another_order_and_a_new_shape(shell):
    write("a.onnx", "(float[2] left, float[2] right) => (float[2] y) { y = Sub(left, right) }")
    write("b.onnx", "(float[2] my_right, float[2] my_left) => (float[2] y) { y = Sub(my_left, my_right) }")
    assert shell.json("compare", "a.onnx", "b.onnx", "left=[5,6]", *QUICKLY)["agree"]
    for path in ("a.onnx", "b.onnx"):
        onnx.save(model("(float[2] x) => (float[2] y) { y = Neg(x) }"), path)
    assert shell.json("compare", "a.onnx", "b.onnx", "--shape", "5", *QUICKLY)["outputs"][0]["other_shape"] == [5]


def test_mistakes(shell):
    write("other.onnx", "(float[4] x) => (float[4] y) { y = Neg(x) }")
    write("lookup.onnx", "(int64[1] i) => (float[1] y) { y = Gather(table, i) }", table=np.ones(1, np.float32))
    Path("pointer.onnx").write_text("version https://git-lfs.github.com/spec/v1")
    assert "take different inputs" in shell.error("compare", "a.onnx", "other.onnx")
    assert "absent.onnx: there is no such file" in shell.error("compare", "a.onnx", "absent.onnx")
    assert "Git LFS" in shell.error("compare", "a.onnx", "pointer.onnx")
    assert "Made-up inputs do not suit" in shell.error("compare", "lookup.onnx")
    assert "cannot write" in shell.error("compare", "a.onnx", "a.onnx", *QUICKLY, "--html", "absent/page.html")


@pytest.mark.slow
def test_real_pairs(shell, models):
    resnets = (models / f"tflite/mlperf_resnet8_{kind}.tflite" for kind in ("fp32", "int8"))
    report = shell.json("compare", *resnets, models / "inputs/owl.jpg", "--scale", 1)
    assert [20 < row["snr"] < 50 for row in report["layers"]] == [True] * 16
    faces = "tflite/mediapipe_face_detection_short_range.tflite", "openvino/face_detection_short_range_v11.xml"
    report = shell.json("compare", *(models / name for name in faces), *QUICKLY)
    assert len(report["layers"]) == report["layer_counts"][0]
    assert not any(row["diverges"] for row in report["layers"])
