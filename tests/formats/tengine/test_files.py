"""Whole files: damaged ones, and benchmarks without weights."""

import json

import numpy as np
import pytest
from typer.testing import CliRunner

import strop
from strop.cli import app
from strop.cli.options import read_graph
from tests.formats.caffe.helpers import normal
from tests.formats.tengine import oracle
from tests.formats.tengine.helpers import Tensor, Writer, constant, one_node, run, tmfile

X, W = normal((1, 3, 6, 5), (2, 3, 3, 3))
CONVOLUTION = [3, 3, 1, 1, 1, 1, 1, 2, 1, -1, 0, 0, 0, 0]


def network(shape=X.shape, **options):
    return one_node(5, CONVOLUTION, [Tensor("x", shape), constant(W)], **options)


def test_an_input_without_a_shape_takes_any_image(backend):
    assert strop.load(network(())).inputs[0].shape[1] == 3
    np.testing.assert_allclose(run(network(()), [X], backend)[0], oracle.conv(X, W), atol=1e-5)
    assert strop.load(network(()), shapes={"x": (2, 3, 9, 9)}).outputs[0].shape == (2, 2, 7, 7)


def test_tensors_need_no_names():
    graph = strop.load(tmfile([Tensor("", (2,)), Tensor("")], [(36, [], [0], [1])]))
    assert [spec.name for spec in (*graph.inputs, *graph.outputs)] == ["tensor0", "tensor1"]


def test_a_record_of_unknown_length_gives_its_oldest_fields():
    assert run(one_node(9, [17, 0, 5.0, 5.0], [X]), [X])[0].tolist() == X.tolist()


def test_one_error_lists_every_missing_operator():
    nodes = [(code, [], [i], [i + 1]) for i, code in enumerate([34, 104, 19])]
    with pytest.raises(strop.UnsupportedError, match=r"does not have: LSTM, Region, operator 104$"):
        strop.load(tmfile([Tensor(f"t{i}", (1,)) for i in range(4)], nodes))


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (network(layout=1), "NHWC"),
        (network()[:-20], "cut short"),
        (one_node(5, [], [X, constant(W)]), "no parameters"),
        (one_node(5, CONVOLUTION, [X]), "input 1 is missing"),
        (
            one_node(5, CONVOLUTION, [X, Tensor("w", (2, 3, 3, 4), data=W)]),
            r"'w' is float32\[2, 3, 3, 4\], but has 216",
        ),
        (one_node(36, [], [Tensor("x", (1,), "int8", None, [(4e7, 40000000)])]), "zero point 40000000"),
        (tmfile([Tensor("x", (1,))], [(36, [], [7], [0])]), "node 0: it refers to tensor 7, but has only 1"),
        (tmfile([Tensor("x", (1,)), Tensor("y")], [(36, [], [0], [1])] * 2), "'y' has a value already"),
        (network((1,) * 33), "tensor 0: .* STROP_MAX_RANK"),
        (network((1, 3, -6, 5)), "input 'x' cannot have the shape"),
        (one_node(20, [float("nan")], [X]), r"node 1 'it' \(ReLU\): its slope is not a number"),
        (one_node(11, [7], [X, constant(np.ones((90, 2), np.float32))]), "do not give 7 outputs"),
        (one_node(16, [0, 1, 1, 1, 1, 0, 0, 1, 1, 1, 1], [X]), "larger than its padding"),
        (tmfile([Tensor("a"), Tensor("b")], [(36, [], [1], [0]), (36, [], [0], [1])]), "'b' is used before"),
    ],
    ids=range(14),
)
def test_errors_name_the_cause(model, message):
    with pytest.raises(strop.StropError, match=message):
        strop.load(model)


def test_records_that_share_a_long_name_are_paid_for():
    writer = Writer(weights=True)
    tensor = writer.record(0, 0, 0, writer.string("a" * 1_000_000), 0, 0, 1, 0)
    subgraph = writer.record(0, 0, 0, 0, 0, 0, [tensor] * 10_000, 0, 0)
    writer.data[8:12] = writer.record(2, 0, [subgraph], 0).to_bytes(4, "little")
    with pytest.raises(strop.ModelError, match=r"tensor 1\d\d: with a name, .* STROP_MAX_FOLDING"):
        strop.load(writer.data)


def test_made_up_weights_serve_only_inspect_and_bench(tmp_path):
    path = tmp_path / "benchmark.tmfile"
    path.write_bytes(network(weights=False))
    np.save(tmp_path / "x.npy", X)

    def command(*arguments):
        return CliRunner().invoke(app, [arguments[0], str(path), *arguments[1:]])

    assert "made up" in json.loads(command("inspect", "--json").stdout)["metadata"]["weights"]
    assert "weights: made up" in command("bench", "--runs", "1").stdout
    assert json.loads(command("bench", "--runs", "1", "--json", "--shape", "2,3,8,8").stdout)["runs"] == 1
    assert command("run", str(tmp_path / "x.npy")).exit_code
    for open_it in (strop.Session, strop.load):  # after the benchmark, which must not have cached its program
        with pytest.raises(strop.ModelError, match="without weights"):
            open_it(path)


CLASSES = [(1, 1000, 1, 1)]
BENCHMARKS = {
    "squeezenet_v1.1": ((227, 227), CLASSES),
    **dict.fromkeys(["mobilenet", "mobilenet_v2", "shufflenet_v2", "googlenet"], ((224, 224), CLASSES)),
    **dict.fromkeys(["resnet18", "resnet50", "vgg16"], ((224, 224), CLASSES)),
    "mobilenet_v3": ((224, 224), [(1, 1000)]),
    "inception_v3": ((299, 299), CLASSES),
    "mssd": ((300, 300), None),
    "retinaface": ((320, 240), None),
    "yolov3_tiny": ((416, 416), [(1, 255, 13, 13), (1, 255, 26, 26)]),
    "mobilefacenets": ((112, 112), [(1, 128, 1, 1)]),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", BENCHMARKS)
def test_tengines_benchmarks_run(name, models):
    path, (size, expected) = str(models / f"tmfile/benchmark/{name}_benchmark.tmfile"), BENCHMARKS[name]
    (x,) = normal((1, 3, *size))
    graph = read_graph(path, [",".join(map(str, x.shape))], None, may_make_up_weights=True)
    results = strop.Session(graph).run({graph.inputs[0].name: x}).values()
    shapes = [y.shape for y in results]
    assert all(np.isfinite(y).all() for y in results)
    if name == "mssd":
        assert shapes in ([(1, count, 6, 1)] for count in range(101))
    else:
        assert len(shapes) == 12 if name == "retinaface" else shapes == expected
