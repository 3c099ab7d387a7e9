"""Calls from many threads, and stopping them."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import strop
from strop import InputError, StropError
from strop.builder import GraphBuilder
from strop.builder.control import Step
from strop.ops.foreign import PYTHON_FUNCTIONS
from tests.session.models import assert_dense, counter

FOREVER = {"trips": 2**31 - 1}


@pytest.mark.parametrize("threads", [1, 3])
def test_concurrent_calls_with_different_shapes(path, threads):
    sessions = [strop.Session(path, threads=threads) for _ in range(2)]
    with ThreadPoolExecutor(6) as callers:
        list(callers.map(lambda i: assert_dense(sessions[i % 2], 1 + i * 37 % 400), range(200)))


def test_calls_run_side_by_side_without_the_gil():
    b = GraphBuilder()
    (trips,) = b.dims(b.input("trips", [], "int64"))
    b.output("y", b.loop(lambda i, x: Step([x + 1]), [b.tensor(0)], limit=trips * trips)[0])
    session = strop.Session(b.graph())

    async def main():
        endless = asyncio.create_task(session.run_async(FOREVER))
        for _ in range(20):
            await asyncio.sleep(0.001)
            assert session(3) == 9 and not endless.done()
        endless.cancel()

    asyncio.run(main())


def test_calls_that_share_state_take_turns(backend):
    session = strop.Session(counter(), backend=backend)
    with ThreadPoolExecutor(6) as callers:
        assert sorted(callers.map(lambda _: session(3)[0], range(100))) == list(range(1, 101))


def test_a_timeout_stops_the_run_and_leaves_the_state(backend):
    session = strop.Session(counter(), backend=backend, threads=2)
    for timeout in (0.02, 0):
        with pytest.raises(StropError, match=f"timeout of {timeout} s"):
            session.run(FOREVER, timeout=timeout)
    assert [session.run({"trips": 2}, timeout=timeout)["runs"] for timeout in (None, 600, np.inf)] == [1, 2, 3]


@pytest.mark.parametrize("timeout", [-1, np.nan, "1"])
def test_a_bad_timeout(timeout):
    with pytest.raises(InputError, match="timeout"):
        strop.Session(counter(), backend="reference").run({"trips": 1}, timeout=timeout)


def test_cancelling_a_task_stops_its_run(backend):
    session = strop.Session(counter(), backend=backend)

    async def main():
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(session.run_async(FOREVER), 0.02)
        return await asyncio.gather(*(session.run_async({"trips": 1}) for _ in range(3)))  # they wait for its turn

    assert sorted(results["runs"] for results in asyncio.run(main())) == [1, 2, 3]


@pytest.fixture
def paused(monkeypatch):
    """A session with state, in the middle of a run that ends once `resume()` is called."""
    entered, released = threading.Event(), threading.Event()
    monkeypatch.setitem(PYTHON_FUNCTIONS, "pause", lambda x: (entered.set(), released.wait(60), x)[-1])
    b = GraphBuilder()
    b.variable("total", b.constant(np.ones(1 << 16, np.int64)))
    b.assign("total", b.read("total") + b.callback("pause", [b.input("x", [], "int64")], [("int64", [])])[0])
    b.output("total", b.sum(b.read("total")))
    session = strop.Session(b.graph())
    with ThreadPoolExecutor(1) as caller:
        running = caller.submit(session, 2)
        assert entered.wait(60)
        yield session, lambda: (released.set(), running.result())[-1]
        released.set()


def test_a_timeout_counts_the_wait_for_a_turn(paused):
    session, resume = paused
    with pytest.raises(StropError, match="timeout"):
        session.run({"x": 1}, timeout=0.01)
    assert (resume(), session(0)) == (3 << 16, 3 << 16)


@pytest.mark.parametrize("action", ["close", "reset"])
def test_a_run_in_progress_outlives_its_state(paused, action):
    session, resume = paused
    getattr(session, action)()
    assert resume() == 3 << 16


def test_a_run_in_progress_outlives_its_session(path):
    session = strop.Session(path, threads=3)

    def until_closed(count):
        with pytest.raises(StropError, match="closed"):
            for _ in range(10**6):
                assert_dense(session, count)
                calls.append(count)
                if len(calls) > 50:
                    session.close()

    calls = []
    with ThreadPoolExecutor(4) as callers:
        list(callers.map(until_closed, [1, 100, 1000, 3000]))


def test_an_operator_is_called_once_though_the_arena_grows(monkeypatch, backend):
    seen = []
    monkeypatch.setitem(PYTHON_FUNCTIONS, "user:longer", lambda x: seen.append(x.size) or np.tile(x, 4))
    b = GraphBuilder()
    x = b.input("x", ["n"])
    for _ in range(4):
        x = b.softmax(b.callback("user:longer", [x], [("float32", [None])])[0]) * 2
    b.output("y", x)
    session = strop.Session(b.graph(), backend=backend)
    for size in (2, 100):
        np.testing.assert_allclose(session(np.ones(size, np.float32)), np.full(size * 256, 2 / size / 256), rtol=1e-4)
    assert seen == [size * 4**i for size in (2, 100) for i in range(4)]


def test_an_exception_in_a_callback_reaches_the_caller(monkeypatch, backend):
    monkeypatch.setitem(PYTHON_FUNCTIONS, "invert", lambda x: np.float32(1 / float(x)))
    b = GraphBuilder()
    b.output("y", b.callback("invert", [b.input("x", []) - 1], [("float32", [])])[0] * 2)
    session = strop.Session(b.graph(), backend=backend)
    with pytest.raises(ZeroDivisionError):
        session(1)
    assert session(5) == 0.5
