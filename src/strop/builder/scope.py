"""What the builder keeps of each graph that is open."""

from __future__ import annotations

from dataclasses import dataclass, field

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
