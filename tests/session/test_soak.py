"""A long life: nothing grows, and every answer is right. `pytest -s` shows the figures."""

import gc
import os
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import strop
from tests.formats.models import model_bytes
from tests.session.models import WEIGHTS, in_new_process, linux_only, rows

pytestmark = [pytest.mark.slow, linux_only]

MODEL = """(float[n, 64] x) => (float[n, 64] y, int64[1, m] chosen) {
    product = MatMul(x, w) y = Softmax(product) first = Gather<axis = 1>(x, zero) sign = Relu(first)
    chosen = NonZero(sign)
}"""
X = rows(300)
Y = np.exp(X @ WEIGHTS) / np.exp(X @ WEIGHTS).sum(1, keepdims=True)


def check(session, i):
    part = slice(i % 7, i % 7 + i * 37 % 293)
    y, chosen = session.run({"x": X[part]}, timeout=None if i % 100 else 600).values()
    assert np.abs(y - Y[part]).max(initial=0) < 1e-4 and np.array_equal(chosen[0], np.flatnonzero(X[part, 0] > 0))


def holdings():
    gc.collect()
    for thread in threading.enumerate():
        if isinstance(thread, threading.Timer):
            thread.join()
    return {
        "megabytes": int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE") / 1e6,
        "threads": threading.active_count(),
        "descriptors": len(list(Path("/proc/self/fd").iterdir())),
        "mappings": Path("/proc/self/maps").read_text().count("\n"),
    }


def calls(path):
    session, levels = strop.Session(path, threads=2), []

    def caller(numbers):
        for i in numbers:
            check(session, i)

    with ThreadPoolExecutor(4) as callers:
        for count in (5_000, 100_000):
            list(callers.map(caller, [range(first, count, 4) for first in range(4)]))
            levels.append(holdings())
    return levels


def sessions(path):
    levels, data = [], pickle.dumps(strop.Session(path, threads=3))
    for count in (100, 1_000):
        for i in range(count):
            session = strop.Session(path, threads=1 + i % 4, cache=i % 20 > 0) if i % 7 else pickle.loads(data)
            check(session, i)
            if i % 2:
                session.close()
        del session
        levels.append(holdings())
    return levels


@pytest.mark.parametrize("life", ["calls", "sessions"])
def test_nothing_grows(path, life):
    path.write_bytes(model_bytes(MODEL, w=WEIGHTS, zero=np.array(0)))
    before, after = in_new_process(f"from {__name__} import {life}; result = {life}(sys.argv[1])", path, timeout=900)
    print(life, before, after)
    assert (after["threads"], after["descriptors"]) == (before["threads"], before["descriptors"])
    assert after["megabytes"] - before["megabytes"] < 5 and after["mappings"] - before["mappings"] < 10
