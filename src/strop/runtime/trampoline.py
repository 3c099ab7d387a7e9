"""The way from generated code back into Python: for an operator, for memory, or so that Ctrl-C can stop a long run.

Python runs a signal's handler only when its main thread runs Python. So a run that has lasted a while polls: between
two kernels it calls back with nothing to do. Whatever handlers there are then run as usual: one that raises stops the
run, and one that returns lets it go on. No handler is installed, and no thread is needed.
"""

from __future__ import annotations

import ctypes
import time
from collections.abc import Callable, Generator
from typing import Any

from strop.runtime.memory import address_of, aligned
from strop.runtime.program import Call, Request, Status
from strop.runtime.threads import may_handle_signals
from strop.runtime.variables import Variables

_Callback = ctypes.CFUNCTYPE(None, ctypes.POINTER(ctypes.c_int64))
_STATUS, _CANCELLED = int(Call.STATUS), int(Status.CANCELLED)
_POLL_INTERVAL = 0.05  # seconds. Each poll must wait for the GIL
_FEWEST_TICKS, _MOST_TICKS = 1 << 20, 1 << 28  # that interval on the slowest and on the fastest clock
_NEVER = 1 << 62


class Handler:
    """What a callback reaches. It is apart from the Trampoline so that no cycle keeps a closed session's memory."""

    operator: Callable[[Any], None] | None = None  # gets the words of an operator's call
    state: Variables | None = None
    error: BaseException | None = None

    def __init__(self) -> None:
        self.arena = [aligned(0)]  # the latest block is last. A run may still read the earlier ones

    def serve(self, request: Any, call: Any) -> None:
        if request[0] == Request.ARENA:
            self.arena.append(block := aligned(max(call[Call.NEEDED], self.arena[-1].size * 3 // 2), zeroed=False))
            call[Call.ARENA], call[Call.CAPACITY] = address_of(block), block.size
        elif request[0] == Request.VARIABLE:
            assert self.state
            self.state.each[request[1]].reserve(call[Call.NEEDED])
        else:
            assert self.operator
            self.operator(request)


class Trampoline:
    """Puts a C function that leads to `handler` into the words of a call."""

    def __init__(self, words: Any) -> None:
        self._words, self.handler = words, Handler()
        words[Call.POLL_INTERVAL] = _FEWEST_TICKS
        self._install()

    def _install(self) -> None:
        next(dispatcher := _dispatch(self._words, self.handler))
        function = _Callback(dispatcher.send)
        self._function, self._words[Call.CALLBACK] = function, ctypes.c_size_t.from_buffer(function).value

    def raise_error(self) -> None:
        """An exception cannot pass through generated code, so it waits here until that has returned."""
        if self.handler.error is not None:
            self._install()
            try:
                raise self.handler.error
            finally:
                self.handler.error = None


def _dispatch(words: Any, handler: Handler) -> Generator[None, Any, None]:
    """A generator, since it is entered in the middle of its `try`. A function would meet a waiting KeyboardInterrupt
    before its own, and ctypes would drop it."""
    try:
        first_poll = None
        while True:
            if request := (yield):
                handler.serve(request, words)
                continue
            ticks, seconds = words[Call.POLL_START], time.perf_counter()
            if first_poll is None:
                first_poll = ticks, seconds
            else:  # no system tells how fast the ticks are, but two polls do
                rate = (ticks - first_poll[0]) / (seconds - first_poll[1])
                words[Call.POLL_INTERVAL] = min(max(int(rate * _POLL_INTERVAL), _FEWEST_TICKS), _MOST_TICKS)
            if not may_handle_signals():
                words[Call.POLL_START] = _NEVER
    except GeneratorExit:
        raise
    except BaseException as error:
        handler.error = error
    while True:
        words[_STATUS] = _CANCELLED
        yield
