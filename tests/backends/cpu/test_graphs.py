"""Whole graphs, between guard pages and with every target's tiling: random ones, extreme ones and real ones."""

import itertools
import random
from collections import defaultdict
from functools import partial

import ml_dtypes
import numpy as np
import pytest

import strop
from benchmarks.cases import recorded
from strop.backends.cpu.compiler import generate
from strop.backends.cpu.targets import host_target
from strop.builder import GraphBuilder
from strop.ops.foreign import Callback
from strop.ops.spatial import Window
from tests.backends.cpu.kernels.cases import THREADS, TILINGS, Case, compare, compiled, program_of, refused_runs
from tests.backends.cpu.kernels.guarded import Guarded
from tests.campaigns import seeds
from tests.passes.helpers import feeds_for
from tests.passes.random_graphs import FloatMaker

MODES = ("constant", "constant", "edge", "reflect", "wrap")


@seeds(8, 128)
def test_random_graphs(seed):
    maker, other = FloatMaker(10**6 + seed), partial(random.Random(seed).choice, [0, 1, 2, 5, 19])
    graph = maker.graph(14)
    if any(isinstance(node.op, Callback) for node in graph.walk()):
        pytest.skip("the guarded caller serves no callbacks")
    runs = [feeds_for(graph, sizes, seed).values() for sizes in (maker.sizes, defaultdict(other), defaultdict(other))]
    compare(graph, runs, TILINGS[seed % len(TILINGS)], tolerance=1e-4, refused=refused_runs(graph, runs))


@seeds(4, 48)
def test_views_and_windows_whose_amounts_come_from_data(seed):
    c = Case(seed, symbolic=True)
    b, x = c.b, c.viewed([c.symbol(1, 2, 1), c.size(1, 6, 21), c.size(3, 8, 19)])

    amounts = [0]

    def amount(*choices):
        amounts.extend(b.dims(c.input([], "int64", fill=lambda shape, run: c.pick(*choices))))
        return amounts[-1]

    def slid(x):
        windows = [Window(3, c.pick(1, 2), 1, amount(0, 1, 2, 7), amount(-1, 0, 1, 2, 2, 7))]
        return b.pool("add", x, windows)

    steps = (
        lambda x, axis: b.slice(x, axis, amount(-30, -2, 0, 1), amount(-40, -1, 5, 2**40), amount(-3, -1, 1, 1, 2, 9)),
        lambda x, axis: b.narrow(x, axis, amount(0, 0, 2), amount(0, 1, 3), amount(-1, 0, 1, 2)),
        lambda x, axis: b.pad(x, [0, amount(-1, 0, 3), 1], [0, 0, amount(-1, 0, 12)], mode=c.pick(*MODES), fill=2),
        lambda x, axis: b.tile(x, [1, amount(0, 1, 3), amount(1, 2)]),
        lambda x, axis: b.softmax(x, axis),
        lambda x, axis: slid(x),
    )
    for _ in range(c.pick(1, 2)):
        x = c.pick(*steps)(x, c.pick(1, 2))
    graph = c.graph(x + 1, b.tensor(amounts))  # the checks on an amount that no result needs may be left out
    runs = [run for _ in range(4) for run in c.runs()]  # many, since some amounts are invalid
    compare(graph, runs, c.target, refused=refused_runs(graph, runs))


def test_a_thousand_operators_in_a_row():
    c = Case(3)
    y = x = c.input([5, 5])
    for i in range(500):
        y = c.b.map("max", c.b.transpose(y, [1, 0]) if i % 50 == 0 else -y, x)
    c.check(y)


def test_a_value_that_is_read_in_ever_more_ways():
    """Fused whole, the last value would be a formula of 2³⁰ loads."""
    c = Case(3)
    x = c.input([100])
    for _ in range(30):
        x = x[1:] - x[:-1]
    c.check(x, tolerance=1e-3)


def test_hundreds_of_inputs_and_outputs():
    c = Case(3)
    parts = [c.input([i % 3]) for i in range(200)]
    c.check(c.b.concat(parts), *parts[:100])


def test_high_rank():
    c = Case(3)
    x = c.b.transpose(c.input([2, 3, 1, 2, c.symbol(1, 2, 5), 2, 3, 2, 2]), c.order(9))
    c.check(x * 2, c.b.sum(x, [0, 2, 5, 7]), c.b.softmax(x, 4))


@pytest.mark.parametrize("window", [Window(31, 1, 1, 15, 15), Window(40), Window(2, 17, 19, 25, 25), Window(1, 50)])
def test_very_large_windows_and_steps(window):
    c = Case(3)
    x = c.input([1, 40, 41, 9])
    weights = (c.b.constant(c.noise([window.size, window.size, inner, 9])) for inner in (1, 9))
    filtered = [c.b.convolve(x, w, [window] * 2, groups=9 // w.shape[2]) for w in weights]
    c.check(*filtered, c.b.pool("max", x, [window] * 2))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "target"),
    list(
        zip(
            [
                "onnx/ultraface_rfb_320.onnx",
                "tflite/mlperf_vww_int8.tflite",
                "tflite/coral_mobilenet_v2_1.0_224_quant.tflite",
                "onnx/ch_PP-OCRv4_rec_infer.onnx",
                "onnx/yunet_n_dynamic.onnx",
                "tflite/coral_tf2_mobilenet_v2_1.0_224_ptq.tflite",
                "tflite/mlperf_vww_int8.tflite",
                "onnx/silero_vad.onnx",
            ],
            TILINGS,
            strict=False,
        )
    ),
)
def test_real_models(models, name, target):
    case = recorded(models, name)
    guarded = Guarded(program_of(compiled(strop.load(case.path), target)))
    first, *others = (guarded.run(case.inputs, threads, at_end=threads < 3) for threads in THREADS)
    assert case.fault(first) is None
    for results in others:
        assert all(map(np.array_equal, results, first)), "the number of threads must not change a bit"


def test_lookups_that_use_their_table_as_indices_do_not_double_the_code_each_time():
    c = Case(0)
    x = c.indices([16], 16)
    for _ in range(40):
        x = c.b.gather(x, (x + 1) % 16)
    c.check(x)


@pytest.mark.parametrize("dtype", [ml_dtypes.int2, ml_dtypes.int4])
def test_negative_indices_of_a_narrow_type(dtype, backend):
    b = GraphBuilder()
    x, indices = b.input("x", [3]), b.input("indices", [4], dtype)
    b.output("picked", b.gather(x, indices))
    b.output("scattered", b.scatter_nd(x, indices[:1, None], x[:1]))
    picked, scattered = strop.Session(b.graph(), backend=backend)(
        np.float32([5, 6, 7]), np.array([-2, -1, 0, 1], dtype)
    )
    assert (picked.tolist(), scattered.tolist()) == ([6, 7, 5, 6], [5, 5, 7])


def test_rewrites_end_on_an_empty_tensor():
    b = GraphBuilder()
    b.output("y", (b.input("x", [2, 0]) + 1) * 0.5)
    assert strop.Session(b.graph())(np.zeros((2, 0), np.float32)).shape == (2, 0)


def test_the_steps_of_an_unrolled_loop_share_their_kernels():
    b, steps = strop.GraphBuilder(), 100
    x, state, rows = b.input("x", [steps, 4, 8]), b.constant(np.zeros((4, 8), np.float32)), []
    for t in range(steps):
        state = b.tanh(state + x[t])
        rows.append(state @ x[t, 0])
    b.output("y", b.stack(rows))
    assert len(generate(b.graph(), host_target(None)).kernels) < 8
    data = np.random.default_rng(0).standard_normal((steps, 4, 8), np.float32)
    states = list(itertools.accumulate(data, lambda h, item: np.tanh(h + item), initial=0))[1:]
    want = [h @ item[0] for h, item in zip(states, data, strict=True)]
    np.testing.assert_allclose(strop.Session(b.graph(), cache=False)(data), want, atol=1e-4)
