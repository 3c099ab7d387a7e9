"""Reverse-mode differentiation, as a pass: the backward graph is made of the same operators as any other."""

from collections.abc import Callable, Mapping, Sequence
from importlib import import_module

from strop.builder import GraphBuilder
from strop.builder.control import traced
from strop.builder.replay import ValueMap
from strop.ir.graph import Graph, Node, Value
from strop.ops.base import Op
from strop.passes.gradients.engine import Differentiator
from strop.passes.gradients.preparing import prepared

__all__ = ["differentiated", "prepared", "pulled_back"]

for _rules in ("control", "elementwise", "movement", "reductions", "windows"):
    import_module(f"{__name__}.{_rules}")


def differentiated(graph: Graph, wanted: Mapping[str, Value]) -> Graph:
    """A graph that gives the only output, a scalar, and then its gradient for each `wanted` input that it depends on.

    Each gradient is named by its key. Variables count as constants.
    """
    b = Differentiator(graph)
    tape = b.record(graph, b.new, wanted.values())
    (loss,) = graph.results
    sums = b.backward(tape, [(loss, b.constant(1, loss.dtype))])
    gradients = {name: total for name, x in wanted.items() if (total := sums.total(x))}
    return b.closed(outputs={graph.result_names[0]: b.new[loss], **gradients})


def pulled_back(b: GraphBuilder, function: Callable[..., Value], inputs: Sequence[Value], g: Value) -> list[Value]:
    """Adds the gradient of each input to a builder, given the gradient g of `function(*inputs)`."""
    graph, arguments = traced(b, function, inputs)
    graph = prepared(graph)
    inner, wanted = Differentiator(graph), graph.parameters[: len(inputs)]
    inner.extras.append(seed := inner.parameter(graph.results[0].type, "gradient"))
    sums = inner.backward(inner.record(graph, inner.new, wanted), [(graph.results[0], seed)])
    backward = inner.closed(outputs={str(i): sums.total(x) or sums.zeros(x) for i, x in enumerate(wanted)})

    def added(node: Node, operands: tuple[Value, ...]) -> Sequence[Value]:
        assert isinstance(node.op, Op)
        return b.emit(node.op, operands)

    with b.rules() as rules:
        rules.guards += backward.guards
    given = [*arguments, b.reshape(b.cast(g, seed.dtype), seed.shape)]
    new = ValueMap(lambda x: b.constant(x.data), zip(backward.parameters, given, strict=True))  # type: ignore[arg-type]
    new.translate(backward.nodes, added)
    return [new[x] for x in backward.results]
