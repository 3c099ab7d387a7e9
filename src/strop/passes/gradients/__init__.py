"""Reverse-mode differentiation, as a pass: the backward graph is made of the same operators as any other."""

from collections.abc import Mapping
from importlib import import_module

from strop.ir.graph import Graph, Value
from strop.passes.gradients.engine import Differentiator
from strop.passes.gradients.preparing import prepared

__all__ = ["differentiated", "prepared"]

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
