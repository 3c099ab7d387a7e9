"""Variables and carried values change in place, and a run that fails leaves the state as it was."""

import copy
import pickle

import numpy as np
import pytest

import strop
from strop.builder import GraphBuilder
from strop.builder.control import Step
from strop.ir import dims
from strop.ops.foreign import PYTHON_FUNCTIONS
from strop.session.internal import variables_of
from tests.backends.cpu.kernels.cases import Case, program_of
from tests.campaigns import seeds


def both(graph):
    return [strop.Session(graph, backend=backend, cache=False) for backend in ("native", "reference")]


def traffic(session):
    return sum(dims.typical(step.traffic) for step in program_of(session).steps if step.kernel.startswith("copy"))


def table_of(rows):
    """Writes a row twice, and then reads one: that fails if `at` is out of range."""
    b = GraphBuilder()
    b.variable("table", b.constant(np.zeros((rows, 64), np.float32)))
    b.variable("idle", b.constant(np.ones(100_000, np.float32)))
    row, places, at = b.input("row", ["n", 64]), b.input("places", ["n", 1], "int32"), b.input("at", [], "int64")
    table = b.scatter_nd(b.scatter_nd(b.read("table"), places, row), places, row, combine="add")
    b.assign("table", table)
    b.output("y", b.gather(table, at) + b.read("idle")[0])
    return b.graph()


def test_a_row_is_written_where_it_lies():
    native, reference = both(table_of(4096))
    assert traffic(native) == 0
    for places in ([3], [3, -1, 3], [], [7, 4095]):
        inputs = np.random.default_rng(0).random((len(places), 64), np.float32), np.int32(places).reshape(-1, 1), 3
        np.testing.assert_array_equal(native(*inputs), reference(*inputs))
    np.testing.assert_array_equal(*(variables_of(session)["table"] for session in (native, reference)))


@pytest.mark.parametrize(("places", "at"), [([1, 2, 1], 99), ([1, 99, 2], 0), ([-9], 0)])
def test_a_failed_run_takes_its_rows_back(places, at):
    session, _ = both(table_of(8))
    session(np.random.default_rng(0).random((8, 64), np.float32), np.arange(8, dtype=np.int32)[:, None], 0)
    before = variables_of(session)["table"]
    with pytest.raises(strop.InputError, match="out of range"):
        session(np.ones((len(places), 64), np.float32), np.int32(places)[:, None], at)
    np.testing.assert_array_equal(variables_of(session)["table"], before)


def test_a_stopped_run_takes_its_rows_back():
    b = GraphBuilder()
    b.variable("table", b.constant(np.zeros((8, 4), np.float32)))
    b.assign("table", table := b.scatter_nd(b.read("table"), b.constant([[2]]), b.input("row", [1, 4])))
    b.output("y", b.loop(lambda i, x: Step([x + 1], go=b.sum(x) > -1), [table[2]])[0])
    session, _ = both(b.graph())
    with pytest.raises(strop.StropError, match="timeout"):
        session.run({"row": np.ones((1, 4), np.float32)}, timeout=0.02)
    assert not variables_of(session)["table"].any()


@pytest.mark.parametrize("old", [lambda b, x: x, lambda b, x: b.reshape(x, [-1]), lambda b, x: x * 2])
def test_what_still_needs_the_old_rows_gets_them(old):
    b = GraphBuilder()
    b.variable("table", b.constant(np.arange(12, dtype=np.float32).reshape(4, 3)))
    before = b.read("table")
    b.assign("table", after := b.scatter_nd(before, b.constant([[1], [0]]), before[:2] + b.input("x", [3])))
    b.output("y", b.reshape(old(b, before), [4, 3]) - b.reshape(after, [4, 3]))
    b.output("old", old(b, before))
    native, reference = both(b.graph())
    for _ in range(3):
        np.testing.assert_equal(native([1, 2, 3]), reference([1, 2, 3]))


def cache_of(keep=None):
    """A decoder's cache of [1, heads, time, size], attended to. `at` makes the run fail if it is out of range."""
    b = GraphBuilder()
    b.variable("keys", b.constant(np.zeros((1, 2, 0, 8), np.float32)))
    new, at = b.input("new", [1, 2, "t", 8]), b.input("at", [], "int64")
    keys = b.concat([b.read("keys"), new], 2)
    b.assign("keys", keys if keep is None else keys[:, :, -keep:])
    b.output("y", b.gather(b.softmax(new @ b.move_axis(keys, 2, 3)) @ keys, at, 1))
    b.output("length", b.tensor(keys.shape[2]))
    return b.graph()


@pytest.mark.parametrize("keep", [None, 5])
def test_a_variable_grows(keep):
    sessions, numbers = both(cache_of(keep)), np.random.default_rng(0)
    for length in (3, 1, 0, 1, 60, 1, 500, 1):
        new = numbers.standard_normal((1, 2, length, 8), np.float32)
        for session in sessions if length else ():
            with pytest.raises(strop.InputError):
                session(new + 1, 7)
        (got, got_length), (wanted, wanted_length) = (session(new, 1) for session in sessions)
        np.testing.assert_allclose(got, wanted, atol=1e-5)
        assert got_length == wanted_length
    assert got_length == (567 if keep is None else 6)
    for twin in (copy.copy(sessions[0]), pickle.loads(pickle.dumps(sessions[0]))):
        assert twin(new, 0)[1] == (568 if keep is None else 6)
    sessions[0].reset()
    assert sessions[0](new, 0)[1] == 1


def test_appending_to_a_variable_copies_only_what_is_new():
    steps = program_of(both(cache_of())[0]).steps
    copies = [step.result.size for step in steps if step.kernel.startswith("copy")]
    assert copies and all({symbol.name for symbol in dims.symbols(size)} <= {"t"} for size in copies)


def test_a_variable_that_grows_cannot_be_exported(tmp_path):
    with pytest.raises(strop.UnsupportedError, match="'keys' cannot grow"):
        strop.export(cache_of(), tmp_path)


@seeds(8, 96)
def test_loops_carry_values_in_every_way_at_once(seed):
    c = Case(seed, symbolic=True)
    b, trips, width = c.b, c.symbol(c.pick(0, 1), 7, c.pick(40, 300)), c.pick(1, 3, 40)
    x = c.input([trips, width])
    ways = {
        "swap": (c.input([width]), lambda i, v: b.map("tanh", v + x[i])),
        "same": (c.input([width]), lambda i, v: v),
        "scatter": (x * 2, lambda i, v: b.scatter_nd(v, b.reshape(b.tensor(i), [1, 1]), v[:1] + x[i])),
        "append": (c.input([c.pick(0, 2), width]), lambda i, v: b.concat([v, x[i][None]], 0)),
        "append more": (c.input([1]), lambda i, v: b.concat([v, x[i], x[: i % 3, 0] + v[-1]], 0)),
        "prepend": (c.input([1]), lambda i, v: b.concat([x[i], v], 0)),
        "resize": (c.input([2]), lambda i, v: b.concat([v, x[i]], 0)[::2]),
    }
    chosen = [way for way in ways.values() if c.chance(0.7)] or [ways["append"]]

    def body(i, *carried):
        return Step([step(i, v) for (_, step), v in zip(chosen, carried, strict=True)], [x[i] * 3])

    c.check(*b.loop(body, [start for start, _ in chosen], limit=trips))


def test_a_loop_that_scatters_or_stacks_copies_no_more_than_a_row():
    b = GraphBuilder()
    x = b.input("x", [500, 64])

    def body(i, table):
        return Step([b.scatter_nd(table, b.reshape(b.tensor(i), [1, 1]), -x[i][None])], [x[i] + 1], go=x[i][0] < 9)

    for name, y in zip("ab", b.loop(body, [x], limit=500), strict=True):
        b.output(name, y)
    steps = program_of(both(b.graph())[0]).steps
    assert max(dims.typical(step.result.size) for step in steps if step.repeats and "scatter" not in step.kernel) <= 64


def test_a_users_operator_is_called_once_however_the_arena_grows(monkeypatch):
    calls = []
    monkeypatch.setitem(PYTHON_FUNCTIONS, "user:big", lambda n: calls.append(n) or np.ones(int(n), np.float32))
    b = GraphBuilder()
    total = b.input("n", [], "int64")
    for _ in range(3):
        (ones,) = b.callback("user:big", [total], [("float32", [None])])
        total = b.cast(b.cumulate("add", ones, 0)[-1], "int64") * 10
    b.output("y", total)
    assert strop.Session(b.graph(), cache=False)(1000) == 1_000_000
    assert calls == [1000, 10_000, 100_000]
