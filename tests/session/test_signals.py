"""Ctrl-C, and other signals, during a run that would take very long."""

import asyncio
import os
import signal
import sys
import threading

import numpy as np
import pytest

import strop
from strop.builder import GraphBuilder
from strop.builder.control import Step
from strop.ops.foreign import PYTHON_FUNCTIONS
from tests.session.models import WEIGHTS, counter

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="there, os.kill ends the process")
FOREVER, ONCE = np.array(2**31 - 1), np.array(1)


@pytest.fixture(autouse=True)
def usual_handler():
    """A test run that was started in the background ignores SIGINT."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


def press_ctrl_c():
    threading.Timer(0.05, os.kill, [os.getpid(), signal.SIGINT]).start()


@pytest.mark.parametrize(("backend", "threads"), [("native", 1), ("native", 3), ("reference", 1)])
def test_ctrl_c_stops_a_loop_and_leaves_the_state(backend, threads):
    session = strop.Session(counter(), backend=backend, threads=threads)
    for runs, endless in enumerate((lambda: session(FOREVER), lambda: session.run({"trips": FOREVER}, timeout=600)), 1):
        assert session(ONCE)[0] == runs
        with pytest.raises(KeyboardInterrupt):
            press_ctrl_c()
            endless()
    assert session(ONCE)[0] == 3


@pytest.mark.parametrize("calls_python", [False, True])
def test_ctrl_c_stops_a_loop_with_no_kernel(monkeypatch, calls_python):
    monkeypatch.setitem(PYTHON_FUNCTIONS, "user:same", lambda x: x)
    b = GraphBuilder()
    (trips,) = b.dims(b.input("trips", [], "int64"))

    def step(i, x):
        return Step(b.callback("user:same", [x], [("int64", [])]) if calls_python else [x])

    b.output("y", b.loop(step, [b.input("x", [], "int64")], limit=trips * trips)[0])
    session = strop.Session(b.graph())
    with pytest.raises(KeyboardInterrupt):
        press_ctrl_c()
        session(FOREVER, 5)
    assert session(2, 5) == 5


@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize("layer", [lambda b, x: b.tanh(x @ WEIGHTS), lambda b, x: b.cumulate("add", x, 0)])
def test_ctrl_c_stops_a_run_between_two_kernels(layer, threads):
    b = GraphBuilder()
    x = b.input("x", ["n", 64])
    for _ in range(200):
        x = layer(b, x)
    b.variable("runs", b.tensor(0))
    b.assign("runs", b.read("runs") + 1)
    b.output("runs", b.read("runs"))
    b.output("y", x)
    session, large = strop.Session(b.graph(), threads=threads), np.zeros([300_000, 64], np.float32)
    with pytest.raises(KeyboardInterrupt):
        press_ctrl_c()
        session(large)
    assert session(WEIGHTS)[0] == 1  # the run that was stopped has not counted


def test_the_run_goes_on_until_a_user_s_handler_raises(backend):
    session, presses = strop.Session(counter(), backend=backend), []

    def handler(number, frame):
        presses.append(np.float32(1e-40) * 2 > 0)  # in the caller's floating-point mode
        if len(presses) == 3:
            raise SystemExit
        press_ctrl_c()

    signal.signal(signal.SIGINT, handler)
    with pytest.raises(SystemExit):
        press_ctrl_c()
        session(FOREVER)
    assert presses == [True] * 3 and signal.getsignal(signal.SIGINT) is handler


def test_ctrl_c_under_asyncio():
    session = strop.Session(counter())

    async def main():
        press_ctrl_c()
        await session.run_async({"trips": FOREVER})

    with pytest.raises(KeyboardInterrupt):
        asyncio.run(main())
    assert session(ONCE)[0] == 1
