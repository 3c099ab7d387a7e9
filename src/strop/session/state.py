"""A model's variables and random numbers, from one run to the next."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from strop.ir.types import Array
from strop.runtime.cancel import Cancel
from strop.runtime.outputs import Out
from strop.runtime.threads import ForkSafeLock, yield_while_held
from strop.runtime.variables import Variable, Variables
from strop.session.opening import Backend


class _Values:
    """The variables by name, and as the back end that ran last uses them."""

    def __init__(self, values: Mapping[str, Array], seed: int | None) -> None:
        self.by_name, self._seed = {name: Variable(value) for name, value in values.items()}, seed
        self._latest: tuple[Backend, Variables] | None = None

    def of(self, backend: Backend) -> Variables:
        if self._latest is None or self._latest[0] is not backend:
            self._latest = backend, Variables(backend.state, self.by_name, self._seed)
        return self._latest[1]


class SessionState:
    """Runs that share it take turns. They may be of several back ends of one model: its cases, or its signatures."""

    def __init__(self, seed: int | None) -> None:
        self._seed, self._mutex, self._values = seed, ForkSafeLock(), _Values({}, seed)

    def restart(self, values: Mapping[str, Array], backend: Backend | None) -> None:
        """A run in progress goes on with the old variables."""
        fresh = _Values(values, self._seed)
        # The random key is drawn now, so that a copy has the same one even if there is no seed. Any other variable
        # starts as the signature that first runs says.
        Variables(
            [state for state in (backend.state if backend else ()) if state.initial is None], fresh.by_name, self._seed
        )
        self._values = fresh

    def run(self, backend: Backend, inputs: Sequence[Any], cancel: Cancel | None, out: Out | None) -> list[Array]:
        lock = self._mutex.lock
        if lock.locked() and cancel is None:
            yield_while_held(lock)
        with lock if cancel is None else cancel.acquiring(lock):
            return backend.run(inputs, self._values.of(backend), cancel, out)

    def variables(self) -> dict[str, Array]:
        """Copies, from between two runs."""
        yield_while_held(self._mutex.lock)
        with self._mutex.lock:
            return {name: variable.array.copy() for name, variable in self._values.by_name.items()}
