"""A graph as text."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from strop.ir.graph import Graph, Value


def show(graph: Graph) -> str:
    return "\n".join(_lines(graph, "graph", {}))


def _lines(graph: Graph, title: str, numbers: dict[Value, int]) -> Iterator[str]:
    def name(value: Value) -> str:
        if value.data is None:
            return f"%{numbers.setdefault(value, len(numbers))}"
        return str(value.data.tolist()) if value.data.size <= 4 else f"<{value.type}>"

    def declare(values: Iterable[Value]) -> str:
        return ", ".join(f"{name(value)}: {value.type}" for value in values)

    yield f"{title}({declare(graph.sources)}):"
    for guard in graph.guards:
        yield f"  require {guard.dim} {'==' if guard.exact else '>='} 0"
    for node in graph.nodes:
        graphs = node.op.graphs
        attributes = [f"{key}={value}" for key, value in node.op.attributes.items() if key not in (*graphs, "function")]
        call = f"{node.op.name}({', '.join([*map(name, node.inputs), *attributes])})"
        yield f"  {declare(node.outputs)} = {call}" if node.outputs else f"  {call}"
        for key, inner in graphs.items():
            yield from ("    " + line for line in _lines(inner, key, numbers))
    yield f"  return {', '.join(map(name, graph.sinks))}"
