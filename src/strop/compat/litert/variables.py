"""One interpreter's variables. Each signature and size is a Session of its own, so they pass from one to the next."""

from strop.compat.errors import Failed
from strop.ir.types import Array
from strop.runtime.runner import Runner
from strop.session import Session


class Variables:
    def __init__(self, resources: frozenset[str]) -> None:
        self._resources = resources
        self._kept: dict[tuple[int | None, str], Array] = {}  # the latest bytes of each, in some session's state
        self._holder: Session | None = None

    def hand_to(self, session: Session, subgraph: int) -> None:
        """Before it runs."""
        if session is self._holder:
            return
        if self._resources and self._holder and not all(map(_is_compiled, (session, self._holder))):
            raise Failed("variables cannot be shared with a signature whose structure depends on its inputs' values")
        for name, own in _variables_of(session).items():
            key = None if name in self._resources else subgraph, name
            if (latest := self._kept.get(key)) is not None:
                if latest.size != own.size:
                    raise Failed(f"variable {name!r} cannot change its size from {latest.size} to {own.size} bytes")
                own[:] = latest
            self._kept[key] = own
        self._holder = session

    def reset(self, session: Session, subgraph: int) -> None:
        """Zeroes a subgraph's variable tensors. As in LiteRT, resource variables keep their values."""
        self._kept = {key: latest for key, latest in self._kept.items() if key[0] != subgraph}
        if _is_compiled(session) or not self._resources:
            session.reset()
            self._holder = None


def _is_compiled(session: Session) -> bool:
    return isinstance(session._backend, Runner)


def _variables_of(session: Session) -> dict[str, Array]:
    """Views of its state."""
    if not isinstance(runner := session._backend, Runner):
        return {}
    state = session._stream[0]
    return {x.name: state[x.offset :][: x.initial.nbytes] for x in runner.program.state if x.initial is not None}
