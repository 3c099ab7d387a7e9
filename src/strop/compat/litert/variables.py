"""One interpreter's variables. Each signature and size is a Session of its own, so they pass from one to the next."""

from strop.ir.types import Array
from strop.session import Session
from strop.session.internal import restart, variables_of


class Variables:
    """Resource variables belong to the whole model. The others, the states of recurrent layers, are one subgraph's."""

    def __init__(self, resources: frozenset[str]) -> None:
        self._resources = resources
        self._kept: dict[tuple[int | None, str], Array] = {}
        self._holder: tuple[Session, int] | None = None

    def hand_to(self, session: Session, subgraph: int) -> None:
        """Before it runs."""
        if self._holder != (session, subgraph):
            self._take_back()
            restart(session, {name: x for (owner, name), x in self._kept.items() if owner in (None, subgraph)})
            self._holder = session, subgraph

    def reset(self, subgraph: int) -> None:
        """As in LiteRT, resource variables keep their values."""
        self._take_back()
        self._kept = {key: x for key, x in self._kept.items() if key[0] != subgraph}

    def _take_back(self) -> None:
        if self._holder:
            (session, subgraph), self._holder = self._holder, None
            for name, x in variables_of(session).items():
                self._kept[None if name in self._resources else subgraph, name] = x
