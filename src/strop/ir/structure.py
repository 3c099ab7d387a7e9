"""The order of a graph: what is defined before what, what uses what, and what is needed at all."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Self

from strop.errors import ModelError
from strop.ir.dims import Symbol, symbols
from strop.ir.graph import Graph, Node, Value


class Uses:
    """Where each value is used: as an operand of `nodes`, or as one of `sinks`. Subgraphs have their own.

    `operands` gives the values that a node reads, where those are not its inputs.
    """

    def __init__(
        self, nodes: Iterable[Node], sinks: Iterable[Value], operands: Callable[[Node], Iterable[Value]] | None = None
    ) -> None:
        self.sinks = Counter(sinks)
        self._readers: dict[Value, list[Node]] = {}
        for node in nodes:
            for value in operands(node) if operands else node.inputs:
                self._readers.setdefault(value, []).append(node)

    @classmethod
    def of(cls, graph: Graph) -> Self:
        return cls(graph.nodes, graph.sinks)

    def readers(self, value: Value) -> Sequence[Node]:
        """In running order. A node that reads the value twice is there twice."""
        return self._readers.get(value, ())

    def count(self, value: Value) -> int:
        return len(self._readers.get(value, ())) + self.sinks.get(value, 0)

    def only_reader(self, value: Value) -> Node | None:
        """The node that reads the value, if that is its one use."""
        return self._readers[value][0] if self.count(value) == 1 and value not in self.sinks else None

    def only_read_by(self, value: Value, suits: Callable[[Node], bool]) -> bool:
        """Whether the value is no sink, and every node that reads it `suits`."""
        return value not in self.sinks and all(map(suits, self.readers(value)))


def check_structure(graph: Graph, outer: Iterable[Symbol] = ()) -> None:
    """Every value and every symbol must be defined once, before its first use."""
    defined = set(graph.sources)
    bound = {*outer, *symbols(*(dim for value in graph.sources for dim in value.shape))}

    def require(values: Iterable[Value], user: str) -> None:
        for value in values:
            if value.data is None and value not in defined:
                raise ModelError(f"{user} uses {value} before it is defined")

    for node in graph.nodes:
        require(node.inputs, node.source)
        bound.update(node.op.binds)
        for inner in node.op.graphs.values():
            check_structure(inner, bound)
        if unbound := symbols(*node.op.dims(), *(dim for value in node.outputs for dim in value.shape)) - bound:
            raise ModelError(f"{node.source} uses the size {min(map(str, unbound))} before it is known")
        if any(value in defined or value.node is not node for value in node.outputs):
            raise ModelError(f"{node.source} defines a value that belongs to another node")
        defined.update(node.outputs)
    require(graph.sinks, "an output")


def without_dead_code(graph: Graph) -> Graph:
    """Keep the nodes that the results need, through values or through the sizes that those nodes bind."""
    needed = set(graph.sinks)
    # A rewrite may leave a size without a use, but the model still fails where that size is wrong.
    kept = [guard for guard in graph.guards if graph.pruned or guard.question is not None]
    # The bound symbols for which no use has been seen yet, going backwards.
    unused = {symbol for node in graph.nodes for symbol in node.op.binds}
    unused -= symbols(*(dim for guard in kept for dim in (guard.dim, *guard.details)))
    live: list[Node] = []
    lost: set[Symbol] = set()
    for node in reversed(graph.nodes):
        binds = node.op.binds
        if needed.isdisjoint(node.outputs) and unused.issuperset(binds):
            lost.update(binds)
            continue
        live.append(node)
        needed.update(node.inputs)
        if unused:
            unused.difference_update(binds, node.symbols)
    guards = tuple(guard for guard in graph.guards if lost.isdisjoint(symbols(guard.dim, *guard.details)))
    return replace(graph, nodes=tuple(reversed(live)), guards=guards, named={}, pruned=True)
