"""What other parts of strop need of a Session, and its users do not. Only this package touches its private members."""

from strop.ir.types import Array
from strop.runtime.runner import Runner
from strop.session import Session

# (session, inputs by position, a Cancel or None) -> a list of outputs. It is the method itself, to save a call.
run_in_order = Session._run


def runner_of(session: Session) -> Runner | None:
    """None unless the session is one compiled program."""
    return session._backend if isinstance(session._backend, Runner) else None


def variables_of(session: Session) -> dict[str, Array]:
    """Copies of its state, by name."""
    return session._state.variables()


def restart(session: Session, variables: dict[str, Array]) -> None:
    """As `reset`, except that these variables start with these values."""
    session._start(variables)
