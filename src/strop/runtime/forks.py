"""A forked child has only the thread that forked. It must not inherit a lock that another thread held."""

from __future__ import annotations

import threading
import weakref

from strop.runtime.system import at_fork


class Renewed:
    """Holds a lock that a forked child finds free."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        _all.add(self)


_all: weakref.WeakSet[Renewed] = weakref.WeakSet()


def _renew() -> None:
    for holder in _all:
        holder.lock = threading.Lock()


at_fork(after_in_child=_renew)
