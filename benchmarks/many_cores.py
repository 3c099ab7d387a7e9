"""Predicts the speed-up on more cores than this machine has, from each kernel's own tasks.

The program is run as for that many threads, but each chunk of tasks is done here in turn, and timed. The chunks are
then dealt out as the pool would deal them. That shows serial steps, work that threads repeat, and uneven shares. It
takes no account of memory bandwidth, or of data that moves between cores' caches, so a real machine will gain less.
"""

import argparse
import ctypes
import functools
import itertools
import statistics
import time
from collections import deque
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any
from unittest import mock

import numpy as np

import strop
from benchmarks import suites
from benchmarks.cases import Case
from strop.runtime.pool import CONTINUING, Pool

LAUNCH_SECONDS = 2e-6  # assumed, for handing out a kernel and waiting for its end
_WORD = ctypes.c_int64
_Kernel = ctypes.CFUNCTYPE(None, _WORD, _WORD, _WORD, _WORD)  # arguments, first task, end task, thread
_Parallel = ctypes.CFUNCTYPE(None, _WORD, _WORD, _WORD, _WORD, _WORD)  # pool, kernel, arguments, tasks, chunks


def makespan(own: Sequence[float], stolen: Sequence[float], speeds: Sequence[float]) -> float:
    """When the last chunk ends, from each one's seconds on its `own` thread and on another.

    A thread does its share, and then helps the next ones from the ends of theirs.
    """
    threads, each = len(speeds), len(own) // len(speeds)
    queues, clocks = [deque(range(i * each, (i + 1) * each)) for i in range(threads)], [0.0] * threads
    for _ in own:
        me = min(range(threads), key=clocks.__getitem__)
        queue = next(queue for queue in (*queues[me:], *queues[:me]) if queue)
        clocks[me] += (own[queue.popleft()] if queue is queues[me] else stolen[queue.pop()]) / speeds[me]
    return max(clocks)


class SerialPool:
    """Stands in for the thread pool. `launches` gets the seconds of each chunk, and `spent` is all its time."""

    def __init__(self, threads: int) -> None:
        self.threads, self.launches, self.spent = threads, list[list[float]](), 0.0
        self.steals = False  # whether each chunk is done as by a thread that has not done the one before
        self._callback = _Parallel(self._run)
        nothing = _Kernel(ctypes.cast(ctypes.pythonapi.Py_IsInitialized, ctypes.c_void_p).value)
        self._call_seconds = 0.0
        self._call_seconds = statistics.median(self._timed(nothing, 0, 0, 1, 0) for _ in range(1000))

    def session(self, case: Case) -> strop.Session:
        pool = SimpleNamespace(started=True, address=0, parallel=ctypes.cast(self._callback, ctypes.c_void_p).value)
        with mock.patch.object(Pool, "of", return_value=pool):
            session = strop.Session(case.path, threads=self.threads)
            session(*case.inputs)
        return session

    def _timed(self, kernel: Any, *arguments: int) -> float:
        start = time.perf_counter()
        kernel(*arguments)
        return max(time.perf_counter() - start - self._call_seconds, 0)

    def _run(self, pool: int, address: int, arguments: int, tasks: int, chunks: int) -> None:
        start, kernel, count = time.perf_counter(), _Kernel(address), self.threads * chunks
        edges, seconds = [tasks * i // count for i in range(count + 1)], []
        for i, (first, end) in enumerate(itertools.pairwise(edges)):
            continues = not self.steals and edges[i - i % chunks] < first
            seconds.append(self._timed(kernel, arguments, first, end, CONTINUING * continues) if first < end else 0)
        self.launches.append(seconds)
        self.spent += time.perf_counter() - start


def _seconds(run: Any) -> float:
    start = time.perf_counter()
    run()
    return time.perf_counter() - start


def measure(case: Case, threads: int, rounds: int) -> tuple[float, float, list[list[list[float]]]]:
    """The seconds on one thread, those outside shared kernels, and each launch's two lists for `makespan`.

    Noise only adds to a time, so each is the least of the rounds.
    """
    pool = SerialPool(threads)
    one, many = (functools.partial(s, *case.inputs) for s in (strop.Session(case.path, threads=1), pool.session(case)))
    alone, serial, launches = [], [], []
    for _ in range(rounds):
        alone.append(min(_seconds(one), _seconds(one)))
        both = []
        for pool.steals in (True, False):
            pool.launches, pool.spent = [], 0.0
            serial.append(_seconds(many) - pool.spent)
            both.insert(0, pool.launches)
        launches.append(list(zip(*both, strict=True)))
    return min(alone), min(serial), [np.min(times, axis=0).tolist() for times in zip(*launches, strict=True)]


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.many_cores", description=__doc__)
    parser.add_argument("patterns", nargs="*", default=["transformers", "float", "quantized"], metavar="PATTERN")
    parser.add_argument("--threads", type=int, default=16)
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    threads = arguments.threads
    # Half of the cores at half the speed stand for a CPU with cores of two kinds.
    alike, mixed = [1.0] * threads, [1.0, 0.5] * (threads // 2) + [1.0] * (threads % 2)
    print(f"| model | one thread, ms | on {threads} cores | on mixed cores, of {sum(mixed):g} |\n|---|--:|--:|--:|")
    for name, open_case in suites.select(arguments.patterns).items():
        alone, serial, launches = measure(open_case(), threads, arguments.rounds)
        shared = (sum(makespan(*x, speeds) + LAUNCH_SECONDS for x in launches) for speeds in (alike, mixed))
        print(f"| {name} | {alone * 1e3:.3g} |", *(f"{alone / (serial + x):.1f}× |" for x in shared), flush=True)


if __name__ == "__main__":
    main()
