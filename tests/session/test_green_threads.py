"""Sessions in a process whose threads gevent or eventlet has made green, as gunicorn and Celery do."""

import subprocess
import sys
import textwrap

import pytest

PATCHES = {
    "gevent": "from gevent import monkey; monkey.patch_all()",
    "eventlet": "import eventlet; eventlet.monkey_patch()",
}
CHECKS = """
    import os, signal, threading, time
    import numpy as np, pytest, strop
    from strop.ops.foreign import PYTHON_FUNCTIONS
    from tests.session.models import assert_dense, counter, dense_model

    def in_green_threads(*functions):
        results = []
        threads = [threading.Thread(target=lambda f=f: results.append(f())) for f in functions]
        [thread.start() for thread in threads], [thread.join() for thread in threads]
        assert len(results) == len(functions)
        return results

    def count_system_threads():
        return len(os.listdir("/proc/self/task"))

    dense = strop.Session(dense_model().SerializeToString(), threads=3)
    before = count_system_threads() if sys.platform == "linux" else 0
    in_green_threads(*[lambda: assert_dense(dense, 2000)] * 3)
    assert sys.platform != "linux" or count_system_threads() == before + 2
    dense.close()

    session = strop.Session(counter(), threads=2)

    def time_out():
        with pytest.raises(strop.StropError, match="timeout"):
            session.run({"trips": 2**31 - 1}, timeout=0.05)

    def interrupt():
        signal.signal(signal.SIGALRM, lambda *_: 1 / 0)
        signal.setitimer(signal.ITIMER_REAL, 0.3)
        with pytest.raises(ZeroDivisionError):
            session(2**31 - 1)

    time_out(), in_green_threads(time_out)
    if sys.platform != "win32":
        in_green_threads(interrupt)
    assert session.run({"trips": 1}, timeout=600)["runs"] == 1

    # A run that yields to the event loop while it has the state, and others that wait for it.
    PYTHON_FUNCTIONS["user:nap"] = lambda x: time.sleep(0.01) or x
    b = strop.builder.GraphBuilder()
    b.variable("total", b.tensor(0))
    b.assign("total", b.read("total") + b.callback("user:nap", [b.input("x", [], "int64")], [("int64", [])])[0])
    b.output("total", b.read("total"))
    napping = strop.Session(b.graph())
    runs = [lambda: napping(1), lambda: napping.run({"x": 1}, timeout=600)["total"], lambda: napping(1)]
    assert sorted(in_green_threads(*runs)) == [1, 2, 3]
"""


@pytest.mark.parametrize("library", PATCHES)
@pytest.mark.parametrize("imported_first", ["", "import strop.session"], ids=["patched first", "patched later"])
def test_workers_timeouts_and_signals(library, imported_first):
    script = "\n".join(["import sys", imported_first, PATCHES[library], textwrap.dedent(CHECKS)])
    subprocess.run([sys.executable, "-W", "ignore", "-c", script], check=True, timeout=120)
