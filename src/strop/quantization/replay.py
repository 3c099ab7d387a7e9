"""The float graph that the quantizer works on, and the builder that makes runnable copies of it."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Self

from strop.builder import GraphBuilder
from strop.builder.scope import Scope
from strop.formats.common.simplify import simplified
from strop.formats.common.write import decompositions
from strop.ir.graph import Graph, Node, Value
from strop.ir.structure import without_dead_code
from strop.ir.types import F32, TensorType, is_float
from strop.ops.base import Op
from strop.ops.elementwise import Bitcast, Cast
from strop.ops.foreign import Callback
from strop.ops.linear import MatMul
from strop.passes.engine import Rewriter, RuleSet, rewrite

_PLAIN = RuleSet()


def prepared(graph: Graph) -> Graph:
    """Norms are folded into weights. Means and activations that files have whole are one node each."""
    return simplified(rewrite(without_dead_code(graph), _PLAIN))


def _is_half(x: Value) -> bool:
    return is_float(x.dtype) and x.dtype.itemsize == 2


@_PLAIN.on(Op)
def half_as_float32(b: Rewriter, op: Op, *inputs: Value) -> Value | None:
    """Only float32 can be quantized, and rounding to halves between the layers would serve nothing."""
    if op == Cast(F32) and _is_half(inputs[0]) and isinstance(inputs[0].op, Cast):
        return source if (source := inputs[0].operands[0]).dtype == F32 else None
    if isinstance(op, Cast | Bitcast | Callback) or not any(map(_is_half, inputs)):
        return None
    return decompositions.widened(b, op, inputs, [F32])


@_PLAIN.on(MatMul)
def weights_to_the_right(b: Rewriter, op: MatMul, weights: Value, x: Value) -> Value | None:
    if weights.data is None or weights.rank != 2 or x.data is not None or weights.dtype != F32:
        return None
    return b.move_axis(b.matmul(b.move_axis(x, -1, -2), b.transpose(weights, (1, 0))), -1, -2)


class Replay:
    """Builds a prepared graph again. A subclass overrides `node` to change some on the way."""

    def __init__(self, graph: Graph) -> None:
        self._start(graph)

    def _start(self, graph: Graph) -> None:
        self.graph, self.b = graph, GraphBuilder()
        self.nodes: list[Node] = []
        self.b._scope = Scope(nodes=self.nodes, guards=dict.fromkeys(graph.guards))
        self.new = {old: self.parameter(old.type, old.name) for old in graph.sources}
        self.extras: list[Value] = []  # further inputs, which reach every subgraph

    def parameter(self, type_: TensorType, name: str) -> Value:
        return self.b._parameter(type_, name)

    def __getitem__(self, old: Value) -> Value:
        if old not in self.new:
            assert old.data is not None
            self.new[old] = self.b.constant(old.data, quantization=old.quantization)
        return self.new[old]

    def node(self, node: Node) -> Sequence[Value]:
        return self.copied(node, map(self.__getitem__, node.inputs))

    def copied(self, node: Node, operands: Iterable[Value]) -> Sequence[Value]:
        b, inputs, op = self.b, tuple(operands), node.op
        assert isinstance(op, Op)
        if op.graphs:
            graphs: dict[str, Any] = {name: self._inner(graph).closed() for name, graph in op.graphs.items()}
            op, inputs = replace(op, **graphs), (*inputs, *self.extras)
        return b._create(op, inputs, tuple(x.type for x in node.outputs))

    def _inner(self, graph: Graph) -> Self:
        inner = copy.copy(self)
        inner._start(graph)
        inner.extras = [inner.parameter(x.type, x.name) for x in self.extras]
        return inner.replayed()

    def replayed(self) -> Self:
        for node in self.graph.nodes:
            self.b.source = node.source
            for old, value in zip(node.outputs, self.node(node), strict=True):
                self.new[old], value.name = value, value.name or old.name
        return self

    def closed(self, inputs: Sequence[Value] | None = None, outputs: Mapping[str, Value] | None = None) -> Graph:
        """The new graph, which may be given other inputs and outputs."""
        old = self.graph
        graph = replace(
            old,
            parameters=(*(inputs or map(self.__getitem__, old.parameters)), *self.extras),
            nodes=tuple(self.nodes),
            results=tuple(outputs.values() if outputs else map(self.__getitem__, old.results)),
            result_names=tuple(outputs or old.result_names),
            guards=tuple(self.b._scope.guards),
            variables=tuple(replace(v, before=self[v.before], after=self[v.after]) for v in old.variables),
            metadata=dict(old.metadata),
        )
        return without_dead_code(graph)
