"""The facts of a graph, as JSON's types."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

from strop.ir.graph import Graph, Operation, Value
from strop.ir.spec import Spec
from strop.ops.elementwise import Map
from strop.ops.foreign import Callback


def operator_name(op: Operation) -> str:
    return op.function if isinstance(op, Map) else op.name


def describe_spec(spec: Spec) -> dict[str, Any]:
    q = spec.quantization
    quantization = q and {"scale": q.scale.tolist(), "zero_point": q.zero_point.tolist(), "axis": q.axis}
    return {"name": spec.name, "dtype": spec.dtype.name, "shape": spec.shape, "quantization": quantization}


def describe_graph(graph: Graph) -> dict[str, Any]:
    nodes = list(graph.walk())
    operators = Counter(operator_name(node.op) for node in nodes)
    constants = [x.data for x in set(_used(graph)) if x.data is not None and x.rank]
    return {
        "operators": dict(operators.most_common()),
        "parameters": {"count": sum(x.size for x in constants), "bytes": sum(x.nbytes for x in constants)},
        "state": [describe_spec(Spec.of(variable.name, variable.before.type)) for variable in graph.variables],
        "callbacks": [{"node": x.source, "function": x.op.function} for x in nodes if isinstance(x.op, Callback)],
    }


def _used(graph: Graph) -> Iterator[Value]:
    yield from graph.sinks
    for node in graph.nodes:
        yield from node.inputs
        for inner in node.op.graphs.values():
            yield from _used(inner)
