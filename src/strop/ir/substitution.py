"""A graph with some of its symbols replaced."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from strop.errors import InputError
from strop.ir.dims import Dim, Symbol, substitute
from strop.ir.graph import Graph, Node, Value


def substituted(graph: Graph, sizes: Mapping[Symbol, Dim]) -> Graph:
    values: dict[Value, Value] = {}

    def new(old: Value, node: Node | None = None) -> Value:
        if old not in values:
            type_ = old.type.with_shape(substitute(dim, sizes) for dim in old.shape)
            values[old] = Value(old.owner, type_, node=node, data=old.data, name=old.name)
        return values[old]

    nodes = []
    for old in graph.nodes:
        inner: dict[str, Any] = {name: substituted(subgraph, sizes) for name, subgraph in old.op.graphs.items()}
        node = Node(replace(old.op.substituted(sizes), **inner), tuple(map(new, old.inputs)), old.source)
        nodes.append(node)
        node.outputs = tuple(new(value, node) for value in old.outputs)
    guards = [
        replace(g, dim=substitute(g.dim, sizes), details=tuple(substitute(d, sizes) for d in g.details))
        for g in graph.guards
    ]
    is_subgraph = not graph.result_names  # its guards count only if it runs
    for guard in guards:
        if not is_subgraph and isinstance(guard.dim, int) and not guard.holds(guard.dim):
            raise InputError(f"{guard.source}: {guard.message.format(*guard.details)}")
    return replace(
        graph,
        parameters=tuple(map(new, graph.parameters)),
        nodes=tuple(nodes),
        results=tuple(map(new, graph.results)),
        guards=tuple(guard for guard in guards if not (isinstance(guard.dim, int) and guard.holds(guard.dim))),
        variables=tuple(replace(v, before=new(v.before), after=new(v.after)) for v in graph.variables),
        named={name: new(value) for name, value in graph.named.items()},
    )
