"""Copying a graph a node at a time, with changes on the way.

Rewrite passes, the quantizer and the substitution of sizes are each a `Replayer`. The writers, whose nodes are a
file's own and need no builder, use its `ValueMap` alone.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Self

from strop.builder.core import GraphBuilder
from strop.builder.scope import Scope
from strop.ir.graph import Graph, Node, Value
from strop.ir.structure import without_dead_code
from strop.ir.types import TensorType
from strop.ops.base import Op


class ValueMap(dict[Value, Value]):
    """The new value for each old one. A constant is made by `new_constant` when it is first asked for."""

    def __init__(self, new_constant: Callable[[Value], Value], sources: Iterable[tuple[Value, Value]]) -> None:
        super().__init__(sources)
        self._new_constant = new_constant

    def __missing__(self, old: Value) -> Value:
        assert old.data is not None, f"{old} is used before it is defined"
        self[old] = value = self._new_constant(old)
        return value

    def translate(self, nodes: Iterable[Node], results: Callable[[Node, tuple[Value, ...]], Sequence[Value]]) -> None:
        """Maps the outputs of each node to `results(node, new inputs)`. A result with no name takes the old one."""
        for node in nodes:
            inputs = tuple([self[old] for old in node.inputs])
            for old, value in zip(node.outputs, results(node, inputs), strict=True):
                self[old], value.name = value, value.name or old.name


class Replayer(GraphBuilder):
    """A builder that builds the graph `old` again: `Replayer(graph).run().closed()` is a copy.

    | to change | a subclass |
    |---|---|
    | what a node becomes | overrides `replay` |
    | types | overrides `new_type` |
    | a source | sets `new[source]` before `run` |
    | the inputs or the outputs | gives them to `closed` |
    | what every branch and loop is given | adds a `parameter` to `extras` |

    Each subgraph is replayed by a shallow copy of this object, with its own `old`, `new`, `extras` and nodes.
    """

    _shortens_formulas = False  # a copy keeps its types

    def __init__(self, graph: Graph) -> None:
        self._start(graph)

    def _start(self, graph: Graph) -> None:
        super().__init__()
        self._scope = Scope(guards=dict.fromkeys(graph.guards))
        self.old = graph
        sources = [(x, self.parameter(self.new_type(x), x.name)) for x in graph.sources]
        self.new = ValueMap(self.new_constant, sources)
        self.extras: list[Value] = []

    @property
    def nodes(self) -> Sequence[Node]:
        """All that have been added so far."""
        return self._scope.nodes

    def parameter(self, type_: TensorType, name: str) -> Value:
        return self._parameter(type_, name)

    def new_type(self, old: Value) -> TensorType:
        """The type of a source, or of the result of a node that is `copied`."""
        return old.type

    def new_constant(self, old: Value) -> Value:
        assert old.data is not None
        return self._checked_constant(old.data, old.type)

    def run(self) -> Self:
        self.new.translate(self.old.nodes, self._replay_at_source)
        return self

    def _replay_at_source(self, node: Node, inputs: tuple[Value, ...]) -> Sequence[Value]:
        self.source = node.source
        return self.replay(node, inputs)

    def replay(self, node: Node, inputs: tuple[Value, ...]) -> Sequence[Value]:
        """The values that stand for an old node's outputs, given those that stand for its inputs."""
        return self.copied(node, inputs)

    def copied(self, node: Node, inputs: Iterable[Value]) -> Sequence[Value]:
        """The node on other inputs. Its types are not inferred again, and it is neither folded nor shared."""
        op = node.op
        assert isinstance(op, Op)
        if subgraphs := op.graphs:
            graphs: dict[str, Any] = {name: self.subgraph(graph) for name, graph in subgraphs.items()}
            op, inputs = replace(op, **graphs), (*inputs, *self.extras)
        return self._create(op, tuple(inputs), tuple(map(self.new_type, node.outputs)))

    def subgraph(self, graph: Graph) -> Graph:
        """The new form of a branch or of a loop's body."""
        inner = copy.copy(self)
        inner._start(graph)
        inner.extras = [inner.parameter(x.type, x.name) for x in self.extras]
        return inner.run().closed()

    def whole(self, inputs: Sequence[Value] | None = None, outputs: Mapping[str, Value] | None = None) -> Graph:
        """The new graph, with its dead code. By default, a parameter that has become a constant is left out."""
        old, new = self.old, self.new
        if inputs is None:
            inputs = [new[x] for x in old.parameters if new[x].data is None]
        return replace(
            old,
            parameters=(*inputs, *self.extras),
            nodes=tuple(self.nodes),
            results=tuple(new[x] for x in old.results) if outputs is None else tuple(outputs.values()),
            result_names=old.result_names if outputs is None else tuple(outputs),
            guards=tuple(self._scope.guards),
            variables=tuple(replace(v, before=new[v.before], after=new[v.after]) for v in old.variables),
            named={name: new[x] for name, x in old.named.items() if x in new or x.data is not None},
            metadata=dict(old.metadata),
        )

    def closed(self, inputs: Sequence[Value] | None = None, outputs: Mapping[str, Value] | None = None) -> Graph:
        """The new graph, with only the nodes that its outputs need. `new` is empty afterwards."""
        graph = without_dead_code(self.whole(inputs, outputs))
        self.new.clear()  # values refer to their builder, which must not keep the weights that were folded away
        self._scope.shared.clear()
        return graph
