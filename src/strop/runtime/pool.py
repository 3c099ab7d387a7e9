"""The worker threads. They run only the code of `backends/cpu/pool.py`, and never hold the GIL."""

from __future__ import annotations

import ctypes
import functools
import os
import time
import warnings
import weakref
from collections.abc import Callable
from enum import IntEnum
from typing import ClassVar

from strop.ir.types import I64, Array
from strop.runtime.memory import address_of, aligned
from strop.runtime.program import Program
from strop.runtime.system import Executable, at_fork
from strop.runtime.threads import ForkSafeLock, start_thread

LINE = 16  # words: two cache lines, since CPUs fetch them in pairs
# Added to the thread's number in a kernel's call, if its last call was for the tasks just before these.
CONTINUING = 1 << 30
SPIN_SECONDS = 0.0005  # seconds that a worker spins before it sleeps


class PoolWord(IntEnum):
    """The pool's words."""

    THREADS = 0
    SPIN_TICKS = 1
    ACQUIRE = 2  # int (lock, 1)
    RELEASE = 3  # void (lock)
    STOP = 4
    BUSY = LINE
    WORKERS = 2 * LINE  # a line for each thread; the caller has the first


class WorkerWord(IntEnum):
    """The words in one thread's line."""

    UNCLAIMED = 0
    UNFINISHED = 1
    KERNEL = 2
    ARGUMENTS = 3
    TASKS = 4
    CHUNKS = 5
    ASLEEP = 6
    LOCK = 7
    TAKEN = 8  # chunks that this thread has begun, from the front
    STOLEN = 9  # chunks that others have, from the back


# CPython's own locks are the one kind of semaphore that every system has, and they do not need the GIL.
_new_lock = ctypes.PYFUNCTYPE(ctypes.c_size_t)(("PyThread_allocate_lock", ctypes.pythonapi))
_free_lock = ctypes.PYFUNCTYPE(None, ctypes.c_size_t)(("PyThread_free_lock", ctypes.pythonapi))
_acquire = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_size_t, ctypes.c_int)(("PyThread_acquire_lock", ctypes.pythonapi))
_release = ctypes.PYFUNCTYPE(None, ctypes.c_size_t)(("PyThread_release_lock", ctypes.pythonapi))


class Pool:
    """Sessions with the same number of threads share one, which ends with the last of them."""

    _shared: ClassVar[weakref.WeakValueDictionary[int, Pool]] = weakref.WeakValueDictionary()

    @classmethod
    def of(cls, threads: int, program: Program) -> Pool:
        return cls._shared.get(threads) or cls._shared.setdefault(threads, Pool(threads, program))

    def __init__(self, threads: int, program: Program) -> None:
        self._code, self._threads = Executable(program.pool_image), threads
        self._functions = {name: self._code.address + offset for name, offset in program.pool_functions.items()}
        self._words = aligned(8 * (PoolWord.WORKERS + threads * LINE)).view(I64)
        self.address, self.parallel = address_of(self._words), self._functions["parallel"]
        self.started = False
        self._starting = ForkSafeLock()

    def tick_rate(self, seconds: float) -> float:
        """How fast the generated code's clock runs, measured over this long."""
        clock = ctypes.CFUNCTYPE(ctypes.c_int64)(self._functions["ticks"])
        start, first = time.perf_counter(), clock()
        while time.perf_counter() - start < seconds:
            pass
        ticks: int = clock() - first
        return ticks / (time.perf_counter() - start)

    def start(self) -> None:
        with self._starting.lock:
            if not self.started:
                self._start()

    def _start(self) -> None:
        words = self._words
        words[:] = 0
        words[PoolWord.THREADS], words[PoolWord.SPIN_TICKS] = self._threads, SPIN_SECONDS * self.tick_rate(1e-4)
        words[PoolWord.ACQUIRE], words[PoolWord.RELEASE] = (
            ctypes.cast(f, ctypes.c_void_p).value or 0 for f in (_acquire, _release)
        )
        locks = [_new_lock() for _ in range(self._threads)]
        for lock in locks:
            _acquire(lock, 1)
        words[PoolWord.WORKERS + WorkerWord.LOCK :: LINE] = locks
        serve = ctypes.CFUNCTYPE(None, ctypes.c_size_t, ctypes.c_int64)(self._functions["serve"])
        joins: list[Callable[[], object]] = []
        weakref.finalize(self, _stop, os.getpid(), self._code, self._functions["stop"], words, joins, locks)
        self.started = True  # even if the rest fails: the others do the chunks of a worker that is missing
        try:
            for i in range(1, self._threads):
                joins.append(start_thread(functools.partial(serve, self.address, i), f"strop-{i}"))
        except RuntimeError as error:
            warnings.warn(f"strop runs on {len(joins) + 1} of {self._threads} threads: {error}", stacklevel=1)

    @classmethod
    def _forget_threads(cls) -> None:
        """A forked child has none of them, and starts its own when it first runs a model."""
        for pool in cls._shared.values():
            pool.started = False


def _stop(
    owner: int, code: Executable, stop: int, words: Array, joins: list[Callable[[], object]], locks: list[int]
) -> None:
    """Holds `code` and `words` until the workers have left them."""
    if os.getpid() == owner:
        ctypes.CFUNCTYPE(None, ctypes.c_size_t)(stop)(address_of(words))
        for join in joins:
            join()
        for lock in locks:
            _free_lock(lock)


at_fork(after_in_child=Pool._forget_threads)
