"""Replaces composite operators by their expansions."""

from collections.abc import Callable

from strop.ir.graph import Graph, Value
from strop.ir.structure import without_dead_code
from strop.ops.base import Composite
from strop.ops.reduction import Normalize
from strop.passes.engine import Rewriter, RuleSet, rewrite


def is_norm(op: Composite, *inputs: Value) -> bool:
    """Every back end keeps these: the idioms make more of them, and the reference computes them in float64."""
    return isinstance(op, Normalize)


def expand_composites(graph: Graph, keeps: Callable[..., bool] = is_norm) -> Graph:
    """The graph without composites, but for those where `keeps(op, *inputs)` holds."""
    composites = (node for node in graph.walk() if isinstance(node.op, Composite))
    if all(keeps(node.op, *node.inputs) for node in composites):
        return graph
    rules = RuleSet()

    @rules.on(Composite)
    def expansion(b: Rewriter, op: Composite, *inputs: Value) -> Value | None:
        return None if keeps(op, *inputs) else op.expand(b, *inputs)

    return rewrite(without_dead_code(graph), rules)
