"""Stopping a run from another thread."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from numbers import Real

from strop.errors import InputError, StropError
from strop.runtime.threads import native_lock, start_thread

_POLL = 0.005  # seconds


class Cancel:
    def __init__(self) -> None:
        self.reason = ""
        self._lock = native_lock()
        self._interrupt: Callable[[], None] | None = None

    def request(self, reason: str) -> None:
        with self._lock:
            self.reason = self.reason or reason
            if self._interrupt:
                self._interrupt()

    def check(self) -> None:
        if self.reason:
            raise StropError(self.reason)

    @contextmanager
    def interrupting(self, interrupt: Callable[[], None]) -> Iterator[None]:
        """While inside, a request calls `interrupt`."""
        with self._lock:
            self.check()
            self._interrupt = interrupt
        try:
            yield
        finally:
            with self._lock:
                self._interrupt = None

    @contextmanager
    def acquiring(self, lock: threading.Lock) -> Iterator[None]:
        """As `with lock`, except that a request ends the wait."""
        while not lock.acquire(timeout=_POLL):
            self.check()
            time.sleep(_POLL / 100)  # the holder may be a green thread, which this lets run
        try:
            yield
        finally:
            lock.release()

    @contextmanager
    def timeout(self, seconds: float | None) -> Iterator[None]:
        if seconds is None:
            yield
            return
        if not (isinstance(seconds, int | float | Real) and seconds >= 0):
            raise InputError(f"timeout must be a number of seconds that is not negative, got {seconds!r}")
        reason = f"the run was stopped after its timeout of {seconds:g} s"
        limit, running = min(float(seconds), threading.TIMEOUT_MAX), native_lock()

        def timer() -> None:
            if not running.acquire(timeout=limit):
                self.request(reason)

        with running:
            start_thread(timer, "strop-timeout")
            yield
