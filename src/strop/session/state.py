"""A model's variables and random numbers, from one run to the next."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from strop.ir.types import Array
from strop.runtime.cancel import Cancel
from strop.runtime.threads import ForkSafeLock, yield_while_held
from strop.session.opening import Backend


class SessionState:
    """Runs that share it take turns. It can pass between back ends of one model: to another case, or another CPU."""

    def __init__(self, seed: int | None, variables: dict[str, Array]) -> None:
        self._seed, self._variables, self._mutex = seed, variables, ForkSafeLock()
        self._backend: Backend | None = None
        self._state: Any = None

    def run(self, backend: Backend, inputs: Sequence[Any], cancel: Cancel | None) -> list[Array]:
        lock = self._mutex.lock
        if lock.locked() and cancel is None:
            yield_while_held(lock)
        with lock if cancel is None else cancel.acquiring(lock):
            if backend is not self._backend:
                self.enter(backend)
            return backend.run(inputs, self._state, cancel)

    def enter(self, backend: Backend) -> None:
        known, state = self._current(), backend.new_state(self._seed)
        variables = backend.variables(state)
        for name, variable in variables.items():
            if name in known and (known[name].dtype, known[name].shape) == (variable.dtype, variable.shape):
                variable[...] = known[name]
        self._variables = {name: value for name, value in known.items() if name not in variables}
        self._backend, self._state = backend, state

    def _current(self) -> dict[str, Array]:
        return {**self._variables, **(self._backend.variables(self._state) if self._backend else {})}

    def variables(self) -> dict[str, Array]:
        """Copies, from between two runs."""
        yield_while_held(self._mutex.lock)
        with self._mutex.lock:
            return {name: value.copy() for name, value in self._current().items()}
