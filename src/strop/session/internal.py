"""What other parts of strop need of a Session, and its users do not. Only this package touches its private members."""

from __future__ import annotations

from typing import TYPE_CHECKING

from strop.ir.types import Array
from strop.runtime.runner import Runner
from strop.session import Session

if TYPE_CHECKING:
    from strop.runtime.gpu.runner import GpuRunner

# (session, inputs by position, a Cancel or None) -> a list of outputs. It is the method itself, to save a call.
run_in_order = Session._run


def runner_of(session: Session) -> Runner | None:
    """None unless the session is one compiled program."""
    return session._backend if isinstance(session._backend, Runner) else None


def gpu_runner_of(session: Session) -> GpuRunner | None:
    """None unless the session is one program for a GPU."""
    runner: GpuRunner = session._backend
    return runner if hasattr(runner, "device") else None


def variables_of(session: Session) -> dict[str, Array]:
    """Copies of its state, by name."""
    return session._state.variables()


def restart(session: Session, variables: dict[str, Array]) -> None:
    """As `reset`, except that these variables start with these values."""
    session._start(variables)
