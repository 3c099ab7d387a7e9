"""A graph with some of its symbols replaced."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from strop.builder.replay import Replayer
from strop.errors import InputError
from strop.ir.dims import Dim, Symbol, substitute
from strop.ir.graph import Graph, Node, Value
from strop.ir.types import TensorType


class _Substitution(Replayer):
    def __init__(self, graph: Graph, sizes: Mapping[Symbol, Dim]) -> None:
        self._sizes = sizes
        super().__init__(graph)

    def new_type(self, old: Value) -> TensorType:
        return old.type.with_shape(substitute(dim, self._sizes) for dim in old.shape)

    def new_constant(self, old: Value) -> Value:
        return old

    def replay(self, node: Node, inputs: tuple[Value, ...]) -> Sequence[Value]:
        return self.copied(replace(node, op=node.op.substituted(self._sizes)), inputs)

    def subgraph(self, graph: Graph) -> Graph:
        return substituted(graph, self._sizes)


def substituted(graph: Graph, sizes: Mapping[Symbol, Dim]) -> Graph:
    """Raises InputError if the sizes break one of the graph's guards."""
    guards = [
        replace(g, dim=substitute(g.dim, sizes), details=tuple(substitute(d, sizes) for d in g.details))
        for g in graph.guards
    ]
    is_subgraph = not graph.result_names  # its guards count only if it runs
    for guard in guards:
        if not is_subgraph and isinstance(guard.dim, int) and not guard.holds(guard.dim):
            raise InputError(f"{guard.source}: {guard.message.format(*guard.details)}")
    undecided = tuple(guard for guard in guards if not (isinstance(guard.dim, int) and guard.holds(guard.dim)))
    return replace(_Substitution(graph, sizes).run().whole(), guards=undecided)
