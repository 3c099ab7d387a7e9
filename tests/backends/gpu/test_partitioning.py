"""Models that are partly on the CPU."""

import numpy as np
import pytest

import strop
from strop.builder import GraphBuilder
from strop.ir import dims
from strop.ops.foreign import PYTHON_FUNCTIONS
from strop.ops.spatial import Window
from strop.session.internal import gpu_runner_of
from tests.backends.cpu.kernels.cases import Case, assert_same
from tests.campaigns import seeds

RNG = np.random.default_rng(0)


def dense(b, x):
    return x @ RNG.standard_normal((16, 16), np.float32) / 4


def in_float64(b, x):
    return b.cast(b.map("sin", b.cast(x, "float64")), "float32")


def checked(b, device, *runs):
    session, reference = (strop.Session(b.graph(), **x) for x in ({"device": device}, {"backend": "reference"}))
    for feeds in runs:
        assert_same(list(session.run(feeds).values()), list(reference.run(feeds).values()), 1e-5)
    return session


def transfers(session):
    """The elements that go up and that come down in each stage."""
    stages = gpu_runner_of(session).program.stages
    return [tuple(sum(dims.typical(x.type.size) for x in way) for way in (s.uploads, s.downloads)) for s in stages]


def rows(count):
    return {"x": RNG.standard_normal((count, 16), np.float32)}


def test_a_tensor_that_passes_the_cpu_by_stays_on_the_gpu(device):
    b = GraphBuilder()
    y = dense(b, b.input("x", [100, 16]))
    b.output("y", dense(b, y * in_float64(b, y[:1])))
    session = checked(b, device, rows(100))
    assert (session.devices, transfers(session)) == (("gpu", "cpu"), [(1600, 16), (16, 1600)])


def test_independent_parts_share_one_turn_of_the_cpu(device):
    b = GraphBuilder()
    x = b.input("x", [4, 16])
    b.output("y", sum(dense(b, in_float64(b, dense(b, x))) for _ in range(3)))
    assert len(transfers(checked(b, device, rows(4)))) == 2


def test_a_little_work_between_two_turns_is_the_cpus_too(device):
    b = GraphBuilder()
    y = in_float64(b, dense(b, b.input("x", [4, 16])))
    b.output("y", in_float64(b, b.concat([y, y * 2])))
    assert transfers(checked(b, device, rows(4))) == [(64, 64), (0, 0)]


def test_sizes_from_data_reach_later_shaders(device):
    b = GraphBuilder()
    y = dense(b, b.input("x", ["n", 16]))
    kept = b.gather(y, b.true_positions(y[:, 0] > 0))
    b.output("y", b.softmax(dense(b, kept), 0))
    b.output("x again", b.graph().parameters[0])
    assert checked(b, device, rows(9), rows(0), rows(200)).devices == ("gpu", "cpu")


def test_a_subnormal_epsilon_still_keeps_a_logarithm_finite(device):
    b = GraphBuilder()
    b.output("y", b.map("log", b.relu(dense(b, b.input("x", [4, 16]))) + 1e-45))
    assert np.isfinite(checked(b, device, rows(4)).run(rows(4))["y"]).all()


@pytest.mark.parametrize("dtype", ["int8", "uint8"])
def test_a_product_of_bytes_in_a_loop_is_the_cpus(device, dtype):
    b, weights = GraphBuilder(), RNG.integers(-100, 150, (3, 8, 8), np.int32)

    def layer(x):
        sums = b.convolve(b.cast(x, "int32") - 5, b.constant(weights), [Window(3, 1, 1, 1, 1)])
        return b.cast(sums % 100, dtype)

    start = [b.tensor(0), layer(b.input("x", [1, 6, 8], dtype))]
    b.output("y", b.while_loop(lambda i, _: i < 2, lambda i, x: [i + 1, layer(x)], start)[1])
    assert checked(b, device, {"x": RNG.integers(0, 100, (1, 6, 8), dtype)}).devices == ("gpu", "cpu")


def test_a_model_with_nothing_for_the_gpu(device):
    b = GraphBuilder()
    b.output("y", in_float64(b, b.input("x", [4, 16])) + 1)
    assert checked(b, device, rows(4)).devices == ("cpu",)


def test_a_failure_on_the_cpu_leaves_the_state_on_the_gpu(device, monkeypatch):
    def picky(x):
        if x.any():
            raise strop.InputError("not that")
        return x

    monkeypatch.setitem(PYTHON_FUNCTIONS, "picky", picky)
    b = GraphBuilder()
    b.variable("table", b.constant(np.zeros((4, 16), np.float32)))
    x = b.input("x", [1, 16])
    b.assign("table", table := b.scatter_nd(b.read("table"), b.constant(np.int32([[1]])), x + 1, combine="add"))
    (y,) = b.callback("picky", [dense(b, table[1:2]) * x], [(x.dtype, x.shape)])
    b.output("y", dense(b, y) + table[1])
    session, zeros = strop.Session(b.graph(), device=device), np.zeros((1, 16), np.float32)
    with pytest.raises(strop.InputError, match="not that"):
        session(zeros + 1)
    assert [session(zeros)[0, 0] for _ in range(2)] == [1, 2]


@pytest.mark.slow
@seeds(3, 100)
def test_any_mix_of_sides(seed, on_gpu):
    c = Case(seed)
    b, values = c.b, [c.input([c.size(1, 3, 20), 16])]

    def filtered(b, x):
        return x + b.sum(dense(b, b.gather(x, b.true_positions(x[:, 0] > 0))), 0)

    def looped(b, x):
        return b.while_loop(lambda i, _: i < 2, lambda i, y: [i + 1, b.tanh(dense(b, y))], [b.tensor(0), x])[1]

    for _ in range(9):
        step = c.pick(dense, dense, dense, in_float64, filtered, looped, lambda b, x: b.tanh(x * c.pick(*values)))
        values.append(step(b, c.pick(*values[-3:])))
    c.check(values[-1], c.pick(*values), c.pick(*values), tolerance=2e-4)
