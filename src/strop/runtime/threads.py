"""The system's own threads and locks, even where gevent or eventlet has made those of `threading` green.

Generated code never yields to an event loop. A worker or a timer that was a green thread would therefore either never
run, or never let anything else run.
"""

from __future__ import annotations

import importlib.util
import threading
import time
import weakref
from collections.abc import Callable
from importlib.machinery import BuiltinImporter, ModuleSpec
from types import ModuleType

from strop.runtime.system import at_fork

_LOCK_POLL = 0.001  # seconds


def _unpatched_thread_module() -> ModuleType:
    """A second instance of `_thread`. Monkey patching changes only the one in `sys.modules`."""
    module = importlib.util.module_from_spec(ModuleSpec("_thread", BuiltinImporter()))
    BuiltinImporter.exec_module(module)
    return module


_thread = _unpatched_thread_module()
native_lock: Callable[[], threading.Lock] = _thread.allocate_lock


def _threads_are_green() -> bool:
    return bool(threading.get_ident() != _thread.get_ident())


def may_handle_signals() -> bool:
    """Whether this is the main thread. Every green thread may be running on that."""
    return threading.current_thread() is threading.main_thread() or _threads_are_green()


def start_thread(function: Callable[[], object], name: str) -> Callable[[], object]:
    """Calls `function` in a daemon thread of the system. Returns a function that waits for its end."""
    if not _threads_are_green():
        thread = threading.Thread(target=function, name=name, daemon=True)  # which debuggers and profilers list
        thread.start()
        return thread.join

    def run() -> None:
        try:
            function()
        finally:
            running.release()

    running = native_lock()
    running.acquire()
    _thread.start_new_thread(run, ())
    return running.acquire


def yield_while_held(lock: threading.Lock) -> None:
    """To be called before waiting for a native lock, whose holder may be a green thread on this very thread."""
    while lock.locked() and _threads_are_green():
        time.sleep(_LOCK_POLL)


class ForkSafeLock:
    """Holds a native lock that a forked child finds free. The child lacks the other threads that may have held it."""

    def __init__(self) -> None:
        self.lock = native_lock()
        _fork_safe_locks.add(self)


_fork_safe_locks: weakref.WeakSet[ForkSafeLock] = weakref.WeakSet()


def _replace_locks() -> None:
    for holder in _fork_safe_locks:
        holder.lock = native_lock()


at_fork(after_in_child=_replace_locks)
