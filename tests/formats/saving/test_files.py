"""What a saved file keeps, how it is laid out, and what happens when it cannot be written."""

import subprocess
import sys
from importlib.util import find_spec

import numpy as np
import onnx
import pytest
from ai_edge_litert.interpreter import Interpreter

import strop
from strop.builder import GraphBuilder
from strop.formats.common.write import storage
from strop.ir.types import Quantization, dtype_named
from strop.ops.spatial import Sampling, Window
from tests.formats.saving.graphs import built, floats
from tests.formats.saving.runtimes import check, in_litert, in_peer, in_strop, operators

every_format = pytest.mark.parametrize("suffix", ["onnx", "tflite", "circle"])


def channels_first_network(b, x):
    """As a reader of an NCHW format builds it."""

    def on_image(layer, y):
        return b.move_axis(layer(b.move_axis(y, 1, -1)), -1, 1)

    def convolution(y, size, groups=1):
        weights, windows = floats(size, size, y.shape[1] // groups, 8) / 4, [Window(size, 1, 1, size // 2, size // 2)]
        y = on_image(lambda image: b.convolve(image, b.constant(weights), windows * 2, groups=groups), y)
        return y * floats(8, 1, 1) + floats(8, 1, 1)

    y = b.relu(convolution(x, 3))
    y = b.relu(y + convolution(b.clip(convolution(y, 3, groups=8), 0, 6), 1))
    y = y * b.map("sigmoid", convolution(b.mean(y, [2, 3], keep=True), 1))
    low = on_image(lambda image: b.pool("max", image, [Window(2, 2)] * 2), y)
    high = b.resample(low, [Sampling(axis, 2 * low.shape[axis], 1, 0, 2) for axis in (2, 3)], linear=False)
    return b.hard_swish(convolution(b.concat([y, high], 1), 1))


@pytest.mark.parametrize("varying", [(), (0,)])
def test_channels_first_network(varying, tmp_path):
    arrays = [floats(2, 3, 8, 8)]
    graph = built(channels_first_network, arrays, varying)
    check(graph, arrays, tmp_path / "net.onnx")
    assert " ".join(operators(tmp_path / "net.onnx")) == (
        "Conv Relu Conv Clip Conv Add Relu GlobalAveragePool Conv Sigmoid Mul MaxPool Resize Concat Conv HardSwish"
    )
    check(graph, arrays, tmp_path / "net.tflite")
    assert " ".join(operators(tmp_path / "net.tflite")) == (
        "TRANSPOSE CONV_2D DEPTHWISE_CONV_2D CONV_2D ADD MEAN CONV_2D LOGISTIC MUL MAX_POOL_2D "
        "RESIZE_NEAREST_NEIGHBOR CONCATENATION CONV_2D HARD_SWISH TRANSPOSE"
    )


@pytest.mark.skipif(not find_spec("onert"), reason="onert is not installed")
def test_onert_runs_circle(tmp_path):
    """It can crash, so it has a process of its own."""

    def network(b, x):
        y = b.relu(b.convolve(x, b.constant(floats(3, 3, 3, 4)), [Window(3, 2, 1, 1, 1)] * 2) + floats(4))
        return b.softmax(b.mean(b.pool("max", y, [Window(2, 2)] * 2), [1, 2]) @ (floats(4, 5) / 8))

    np.save(tmp_path / "x.npy", x := floats(1, 8, 8, 3))
    strop.save(graph := built(network, [x]), tmp_path / "m.circle")
    program = "import numpy as n, onert; n.save('y.npy', onert.infer.session('m.circle').infer([n.load('x.npy')])[0])"
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, check=True)
    np.testing.assert_allclose(np.load(tmp_path / "y.npy"), in_strop(graph, [x])[0], 1e-3, 1e-3)


@every_format
def test_names_order_types_and_metadata(suffix, tmp_path):
    b = GraphBuilder(keeps_composites=True)
    z, a, _ = b.input("z 输入", ["batch", 2], "int32"), b.input("Add", []), b.input("unused", [1], "bool")
    b.output("second", b.name(z + z, "Add") > 0)
    b.output("first", a)
    b.output("z 输入", z)
    b.metadata.update(description="é", doc_string="two\nlines", model_version="7", graph_name="g", labels="cat,dog")
    graph, path = b.graph(), tmp_path / f"模型 é.{suffix.upper()}"
    strop.save(graph, str(path))
    loaded = strop.load(path)
    assert loaded.metadata == graph.metadata
    for ours, theirs in ((graph.inputs, loaded.inputs), (graph.outputs, loaded.outputs)):
        assert [(x.name, x.dtype, x.shape[1:]) for x in ours] == [(x.name, x.dtype, x.shape[1:]) for x in theirs]
    assert loaded.inputs[0].shape[0] == ("batch" if suffix == "onnx" else "z 输入.0")
    assert path.read_bytes()[4:8] == {"tflite": b"TFL3", "circle": b"CIR0"}.get(suffix, path.read_bytes()[4:8])


def test_a_signature_is_kept(tmp_path):
    graph = built(lambda b, x: -x, [floats(2)])
    graph.metadata["signatures"] = "serving_default"
    strop.save(graph, tmp_path / "m.tflite")
    runner = Interpreter(str(tmp_path / "m.tflite")).get_signature_runner()
    assert runner(x0=np.ones(2, "float32"))["y0"].tolist() == [-1, -1]


def counter(b, x):
    b.variable("total", b.constant([1.0, 2.0]))
    b.assign("total", b.read("total") + x)
    return b.read("total") * 2


def test_state_lasts_in_tflite(tmp_path):
    x = np.array([1, 10], "float32")
    strop.save(built(counter, [x]), path := tmp_path / "m.tflite")
    assert in_litert(path, [x], runs=3)[0].tolist() == [8, 64]
    session = strop.Session(path)
    assert [session(x).tolist() for _ in range(3)] == [[4, 24], [6, 44], [8, 64]]


@pytest.mark.parametrize(
    ("suffix", "causes"),
    [("onnx", ["state that lasts between runs ('total')"]), ("circle", ["exp with float64, at node 'e'"])],
)
def test_one_error_names_all_that_cannot_be_held(suffix, causes, tmp_path):
    def network(b, x):
        with b.at("node 'e'"):
            wide = b.map("exp", b.cast(x, "float64"))
        return [counter(b, x), wide, *b.callback("mine", [x], [("float32", [2])])]

    (path := tmp_path / f"m.{suffix}").write_bytes(b"good")
    with pytest.raises(strop.UnsupportedError, match=f"^m.{suffix}: .* cannot hold ") as caught:
        strop.save(built(network, [floats(2)]), path)
    assert all(cause in str(caught.value) for cause in [*causes, "'mine', which runs in Python"])
    assert list(tmp_path.iterdir()) == [path] and path.read_bytes() == b"good"


def test_strings(tmp_path):
    graph = built(lambda b, i: b.gather(b.constant(["cat", "dög"], object), i), arrays := [np.array([1, 0])])
    check(graph, arrays, tmp_path / "m.onnx")
    with pytest.raises(strop.UnsupportedError, match="tensors of strings"):
        strop.save(graph, tmp_path / "m.tflite")


def heavy(b, x):
    q = Quantization.of(0.1)
    packed = b.constant(q.quantize(floats(41, 67) / 3, dtype_named("int4")), quantization=q)
    return b.map("tanh", x @ floats(41, 33).T) @ packed


@every_format
def test_large_weights_lie_outside(suffix, tmp_path, monkeypatch):
    monkeypatch.setattr(storage, "MOST_INLINE", 2000)
    monkeypatch.setattr(storage, "_PIECE", 64)
    arrays, path = [floats(2, 33)], tmp_path / f"m.{suffix}"
    check(built(heavy, arrays), arrays, path)
    if suffix == "onnx":
        assert path.stat().st_size < 1000 and (tmp_path / "m.onnx.data").stat().st_size > 41 * 33 * 4
    else:
        from ai_edge_litert.schema_py_generated import Model

        model = Model.GetRootAs(path.read_bytes())
        assert sorted(model.Buffers(i).Size() for i in range(model.BuffersLength()))[-2:] == [1374, 41 * 33 * 4]


@every_format
@pytest.mark.parametrize("failure", [OSError(28, "No space left on device"), KeyboardInterrupt()])
def test_an_interrupted_save_keeps_the_old_files(suffix, failure, tmp_path, monkeypatch):
    def failing(array, bits):
        yield b"half"
        raise failure

    monkeypatch.setattr(storage, "MOST_INLINE", 2000)
    strop.save(built(heavy, [floats(2, 33)]), tmp_path / f"m.{suffix}")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    monkeypatch.setattr(storage, "pieces", failing)
    with pytest.raises(strop.InputError if isinstance(failure, OSError) else KeyboardInterrupt):
        strop.save(built(heavy, [floats(2, 33)]), tmp_path / f"m.{suffix}")
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


@every_format
def test_shared_weights_are_stored_once(suffix, tmp_path):
    weights = floats(64, 64)
    strop.save(built(lambda b, x: b.relu(b.relu(x @ weights) @ weights), [floats(1, 64)]), tmp_path / f"m.{suffix}")
    assert (tmp_path / f"m.{suffix}").stat().st_size < 1.2 * weights.nbytes


def test_the_opset_is_no_later_than_needed(tmp_path):
    for function, opset in (("tanh", 19), ("gelu", 20)):
        strop.save(built(lambda b, x, f=function: b.map(f, x), [floats(2)]), tmp_path / "m.onnx")
        assert onnx.load(tmp_path / "m.onnx").opset_import[0].version == opset


@pytest.mark.slow
@pytest.mark.parametrize("suffix", ["onnx", "tflite"])
def test_over_two_gigabytes(suffix, tmp_path):
    """The tables are views of one column, so only the file is large."""
    column = np.arange(70_000, dtype="float32")[:, None]
    tables = [np.broadcast_to(column + k, (70_000, 4096)) for k in (0, 1)]
    rows = np.array([3, 69_999])
    path = tmp_path / f"m.{suffix}"
    strop.save(built(lambda b, i: [b.gather(b.constant(table), i) for table in tables], [rows]), path)
    try:
        assert sum(file.stat().st_size for file in tmp_path.iterdir()) > 2**31
        for results in (in_strop(path, [rows]), in_peer(path, [rows])):
            assert [y[:, -1].tolist() for y in results] == [[3, 69_999], [4, 70_000]]
    finally:
        for file in tmp_path.iterdir():
            file.unlink()
