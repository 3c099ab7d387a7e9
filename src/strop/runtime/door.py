"""The way from generated code back into Python: for an operator, or so that Ctrl-C can stop a long loop.

Python runs a signal's handler only when its main thread runs Python. So a loop that has been alone for a while calls
in for nothing. Whatever handlers there are then run as usual: one that raises stops the run, and one that returns lets
it go on. No handler is installed, and no thread is needed.
"""

from __future__ import annotations

import ctypes
import threading
import time
from collections.abc import Callable, Generator
from typing import Any

from strop.runtime.program import Call, Status

_Callback = ctypes.CFUNCTYPE(None, ctypes.POINTER(ctypes.c_int64))
_STATUS, _CANCELLED = int(Call.STATUS), int(Status.CANCELLED)
_FIRST_PATIENCE = 1 << 22  # ticks: a sixth of a second on the slowest clock
_SHORTEST_WAIT = 0.05  # seconds between calls for nothing, each of which must wait for the GIL
_NEVER = 1 << 62


class Desk:
    """What lies behind the door. It is apart so that no cycle keeps a closed session's memory."""

    answer: Callable[[Any], None] | None = None  # gets the words of an operator's call
    error: BaseException | None = None


class Door:
    def __init__(self, words: Any) -> None:
        self._words, self.desk = words, Desk()
        words[Call.PATIENCE] = _FIRST_PATIENCE
        self._open()

    def _open(self) -> None:
        next(server := _serving(self._words, self.desk))
        function = _Callback(server.send)
        self._function, self._words[Call.CALLBACK] = function, ctypes.c_size_t.from_buffer(function).value

    def raise_error(self) -> None:
        """An exception cannot pass through generated code, so it waits here until that has returned."""
        if self.desk.error is not None:
            self._open()
            try:
                raise self.desk.error
            finally:
                self.desk.error = None


def _serving(words: Any, desk: Desk) -> Generator[None, Any, None]:
    """A generator, since it is entered in the middle of its `try`. A function would meet a waiting KeyboardInterrupt
    before its own, and ctypes would drop it."""
    try:
        last = time.monotonic()
        while True:
            if (request := (yield)) and desk.answer:
                desk.answer(request)
            elif threading.current_thread() is not threading.main_thread():
                words[Call.ALONE_SINCE] = _NEVER
            else:
                if time.monotonic() - last < _SHORTEST_WAIT:  # nobody tells how fast the ticks are
                    words[Call.PATIENCE] *= 2
                last = time.monotonic()
    except GeneratorExit:
        raise
    except BaseException as error:
        desk.error = error
    while True:
        words[_STATUS] = _CANCELLED
        yield
