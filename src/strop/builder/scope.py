"""What the builder keeps of each graph that is open."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

from strop.ir.dims import Dim, Shape
from strop.ir.facts import Facts
from strop.ir.graph import Guard, Node, Value
from strop.ops.base import Op


@dataclass(eq=False)
class Scope:
    """A graph or subgraph under construction."""

    parent: Scope | None = None
    nodes: list[Node] = field(default_factory=list)
    guards: dict[Guard, None] = field(default_factory=dict)
    shared: dict[tuple[Op, tuple[Value, ...]], tuple[Value, ...]] = field(default_factory=dict)
    own: set[Value] = field(default_factory=set)
    captures: dict[Value, Value] = field(default_factory=dict)  # a value of the parent: the parameter for it
    bound: dict[object, Dim] = field(default_factory=dict)  # the symbols for what a run computes here
    facts: Facts = field(init=False)
    waits_for: Shape = field(init=False)  # the latest size from data that a question was about

    def __post_init__(self) -> None:
        self.facts = Facts(self.parent.facts if self.parent else None)
        self.waits_for = self.parent.waits_for if self.parent else ()

    def add_guard(self, guard: Guard) -> None:
        """A guard is checked once its details are known. It must wait for the questions whose answers it rests on."""
        if self.waits_for:
            guard = replace(guard, details=(*guard.details, *self.waits_for))
        self.guards.setdefault(guard)

    def open_scopes(self) -> list[Scope]:
        """From the whole graph's inwards."""
        return [*(self.parent.open_scopes() if self.parent else ()), self]
