"""Items share runs where that is safe, and a row's result never depends on its neighbours."""

import random

import numpy as np
import onnxruntime
import pytest
from PIL import Image

import strop
from strop.passes.independence import Rows, Tracer
from strop.session import Session
from tests.batch.helpers import batch, failures, triples, write_arrays, write_model, write_table
from tests.campaigns import seeds

pytestmark = pytest.mark.usefixtures("shell")

RANDOM = np.random.default_rng(0)
CONSTANTS = {
    "w": RANDOM.standard_normal([4, 4]).astype(np.float32),
    "gates": RANDOM.standard_normal([1, 12, 4]).astype(np.float32),
    "flat": np.array([-1, 4]),
    "one_row": np.array([1, 8]),
    "zero": np.array([0]),
    "back": np.array([-1]),
    "corner": np.zeros([1, 1, 1], np.int64),
    "far": np.array([-(2**62)]),
}


@pytest.fixture
def runs(monkeypatch):
    """The shape of the first input in each run."""
    shapes, run = [], Session.run

    def spy(self, feeds):
        shapes.append(feeds[self.inputs[0].name].shape)
        return run(self, feeds)

    monkeypatch.setattr(Session, "run", spy)
    return shapes


# The batch's size, the nodes, the output's batch axis, and how many runs five items take.
CASES = {
    "dense": ("n", "y = MatMul(x, w)", 0, 1),
    "fixed at one": (1, "p = MatMul(x, w) y = Reshape(p, one_row)", 0, 1),
    "fixed at three": (3, "y = MatMul(x, w)", 0, 2),
    "attention": ("n", "t = Transpose<perm=[0,2,1]>(x) s = MatMul(x, t) p = Softmax(s) y = MatMul(p, x)", 0, 1),
    "fused attention": ("n", "y = com.microsoft.MultiHeadAttention<num_heads=2>(x, x, x)", 0, 1),
    "folded into rows": ("n", "s = Shape(x) f = Reshape(x, flat) p = MatMul(f, w) y = Reshape(p, s)", 0, 1),
    "recurrent": ("n", "t = Transpose<perm=[1,0,2]>(x) y = GRU<hidden_size=4>(t, gates, gates)", 2, 1),
    "left folded": ("n", "y = Reshape(x, flat)", None, 5),
    "no batch axis": ("n", "y = ReduceSum<keepdims=0>(x, zero)", None, 5),
    "one number": ("n", "y = ReduceMax<keepdims=0>(x)", None, 5),
    "sizes from data": ("n", "p = Relu(x) y = NonZero(p)", None, 5),
    "centred": ("n", "m = ReduceMean(x, zero) y = Sub(x, m)", 0, 5),
    "centred, fixed": (3, "m = ReduceMax(x, zero) y = Add(x, m)", 0, 5),
    "the first row's, fixed": (3, "f = GatherElements<axis=2>(x, corner) y = Add(x, f)", 0, 5),
    "no batch axis, fixed": (2, "y = ReduceMax<keepdims=0>(x, zero)", None, 5),
    "mixed, fixed at one": (1, "y = Softmax<axis=0>(x)", 0, 5),
    "running sum": ("n", "a = Squeeze(zero) y = CumSum(x, a)", 0, 5),
    "reversed": ("n", "y = Slice(x, back, far, zero, back)", 0, 5),
    "one scale for all": ("n", "y, s, z = DynamicQuantizeLinear(x)", 0, 5),
    "the batch's size": ("n", "s = Size(x) f = Cast<to=1>(s) y = Mul(x, f)", 0, 5),
}


@pytest.mark.parametrize("case", CASES)
def test_each_row_is_what_its_item_gives_alone(case, runs, capsys):
    size, nodes, axis, count = CASES[case]
    write_model(f"(float[{size}, 2, 4] x) => (y) {{ {nodes} }}", **CONSTANTS)
    items = np.random.default_rng(1).standard_normal([5, 2, 4]).astype(np.float32)
    write_arrays(items)

    rows = batch()["y"]

    assert len(runs) == count
    assert ("each item runs alone" in capsys.readouterr().err) == (count == 5 and size != 1)
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    oracle = onnxruntime.InferenceSession("m.onnx", options)
    for item, row in zip(items, rows, strict=True):
        (alone,) = oracle.run(None, {"x": np.stack([item] * (1 if size == "n" else size))})
        np.testing.assert_allclose(
            np.array(row, alone.dtype), alone if axis is None else alone.take(0, axis), atol=1e-5, strict=True
        )


def test_items_of_one_shape_find_each_other(runs):
    write_model("(float[n, t] x) => (float[n, t] y, float[3] c) { y = Neg(x) c = Identity(k) }", k=triples(1)[0])
    items = [[at] * (2 + at % 2) for at in range(7)]
    write_arrays(items)
    result = batch("--batch-size", "3")
    assert result["y"] == [[-x for x in item] for item in items]
    assert result["c"] == [[0, 1, 2]] * 7
    assert runs == [(3, 2), (3, 3), (1, 2)]


def test_inputs_with_no_batch_axis_must_agree(runs):
    write_model("(float[n, 3] x, float k) => (float[n, 3] y) { y = Mul(x, k) }")
    write_table(x=[[1, 2, 3]] * 3, k=[1, 2, 1])
    assert batch(inputs="in.parquet")["y"] == [[1, 2, 3], [2, 4, 6], [1, 2, 3]]
    assert runs == [(2, 3), (1, 3)]


def test_a_first_axis_that_counts_frames():
    write_model()
    write_arrays([triples(1), triples(4), triples(2)])
    assert batch()["y"] == [(2 * triples(count)).tolist() for count in (1, 4, 2)]


def test_a_fixed_batch_holds_different_pictures(runs):
    write_model("(uint8[2, 1, 2, 2] x) => (uint8[2, 1, 2, 2] y) { y = Identity(x) }")
    write_arrays([])
    for shade in range(3):
        Image.new("L", (2, 2), shade).save(f"in/{shade}.png")
    assert batch()["y"] == [[[[shade] * 2] * 2] for shade in range(3)]
    assert len(runs) == 2


def test_an_item_that_fails_the_run_spares_its_batch(backend):
    write_model("(int64[n] x) => (float[n, 3] y) { y = Gather(table, x) }", table=triples(4))
    write_table(x=[0, 1, 99, 3, 2])
    assert batch(inputs="in.parquet", backend=backend)["y"] == triples(4)[[0, 1, 3, 2]].tolist()
    assert [(failure["row"], "out of range" in failure["error"]) for failure in failures()] == [(2, True)]


def test_state_starts_anew_for_each_item(backend):
    b = strop.GraphBuilder()
    b.variable("total", b.tensor(np.zeros([1, 3], np.float32)))
    b.assign("total", b.read("total") + b.input("x", [1, 3], "float32"))
    b.output("y", b.read("total"))
    strop.save(b.graph(), "m.tflite")
    write_arrays(triples(3))
    assert batch(model="m.tflite", backend=backend)["y"] == triples(3).tolist()


def test_random_numbers_are_the_same_for_each_item_and_job():
    write_model("(float[n, 3] x) => (float[n, 3] y) { y = RandomUniformLike(x) }")
    write_arrays(triples(3))
    assert len({tuple(row) for row in batch()["y"] + batch(out="again")["y"]}) == 1


def test_a_model_that_is_built_for_its_inputs():
    write_model("(float[n, 2, 2] x, int64[1] axis) => (float[n, a, b] y) { y = ReduceSum(x, axis) }")
    write_table(x=[[[1, 2], [3, 4]]] * 2, axis=[1, 2])
    assert batch(inputs="in.parquet")["y"] == [[[4, 6]], [[3], [7]]]


STEPS = {
    "turn": lambda b, x, k: b.transpose(x, list(np.roll(range(x.rank), 1 + k))),
    "swap": lambda b, x, k: b.transpose(x, [*range(x.rank - 2), x.rank - 1, x.rank - 2]),
    "reshape": lambda b, x, k: b.reshape(x, [[-1, 2], [2, -1], [2, -1, 2], [-1, 2, 2]][k]),
    "softmax": lambda b, x, k: b.softmax(x, k % x.rank),
    "join": lambda b, x, k: b.concat([x, x * x], k % x.rank),
    "gram": lambda b, x, k: x @ STEPS["swap"](b, x, k),
    "symmetric": lambda b, x, k: x + STEPS["swap"](b, x, k),
    "first": lambda b, x, k: x + x[(slice(None),) * (k % x.rank) + (slice(1),)],
    "ramp": lambda b, x, k: x * np.array([1, 2], np.float32).reshape([2] + [1] * (k % x.rank)),
}


def proved_and_held(steps):
    """Whether the items of a batch were proved not to mix. If so, an item gives the same in either place."""
    b = strop.GraphBuilder()
    x = b.input("x", [2, 2, 2], "float32")  # every size is that of the batch, so that shapes give nothing away
    try:
        for name, k in steps:
            x = STEPS[name](b, x, k)
    except strop.ModelError:
        return False
    b.output("y", x)
    tracer = Tracer(2)
    (rows,) = tracer.trace(graph := b.graph(), [Rows(0)])
    if tracer.mixer is not None:
        return False
    session = strop.Session(graph, backend="reference")
    items = np.random.default_rng(0).standard_normal([3, 2, 2]).astype(np.float32)
    owners = np.arange(x.shape[rows.axis]) // rows.run % 2
    first = session(items[[0, 1]]).compress(owners == 0, rows.axis)
    second = session(items[[2, 0]]).compress(owners == 1, rows.axis)
    np.testing.assert_allclose(first, second, rtol=1e-5, atol=1e-6, err_msg=str(steps))
    return True


@seeds(300, 3000, batch=300)
def test_what_is_proved_holds(batch):
    proved = 0
    for rng in map(random.Random, batch):
        proved += proved_and_held([(rng.choice(sorted(STEPS)), rng.randrange(4)) for _ in range(rng.randint(1, 4))])
    assert proved > len(batch) / 10
