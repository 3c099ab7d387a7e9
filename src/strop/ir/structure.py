"""The order of a graph: what is defined before what, and what is needed at all."""

from collections.abc import Iterable
from dataclasses import replace

from strop.errors import ModelError
from strop.ir.dims import Symbol, symbols
from strop.ir.graph import Graph, Node, Value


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
    sizes = {s for guard in graph.guards for s in symbols(guard.dim, *guard.details)} if graph.pruned else set()
    any_binds = any(node.op.binds for node in graph.nodes)
    live: list[Node] = []
    lost: set[Symbol] = set()
    for node in reversed(graph.nodes):
        if needed.isdisjoint(node.outputs) and sizes.isdisjoint(node.op.binds):
            lost.update(node.op.binds)
            continue
        live.append(node)
        needed.update(node.inputs)
        if any_binds:
            sizes |= node.symbols
    guards = tuple(guard for guard in graph.guards if lost.isdisjoint(symbols(guard.dim, *guard.details)))
    return replace(graph, nodes=tuple(reversed(live)), guards=guards, named={}, pruned=True)
