"""Turns a graph's weights into inputs, and back. `builder/weights.py` says how they are found once folded."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np

from strop.builder.replay import Replayer
from strop.ir.graph import Graph, Node, Value, Weight
from strop.ir.structure import without_dead_code
from strop.ir.types import Array, TensorType, working_type
from strop.ops.base import Op
from strop.ops.elementwise import Map
from strop.passes.matching import PRODUCTS, under_views

_MASKING = 1e4  # a constant this large hides something, or is a bound


@dataclass(eq=False)
class Parameter:
    """A float tensor of the model, as its file has it. A body that was read twice has two `values` for it."""

    data: Array
    learnt: bool
    values: list[Value] = field(default_factory=list)

    @property
    def looks_learnt(self) -> bool:
        """Files store an epsilon, a scale or a mask just as they store a weight."""
        return self.learnt or (self.data.size > 1 and -_MASKING < self.data.min() <= self.data.max() < _MASKING)


def _constants(graphs: Iterable[Graph]) -> Iterator[Value]:
    for graph in graphs:
        for node in graph.nodes:
            yield from (x for x in node.inputs if x.data is not None)
            yield from _constants(node.op.graphs.values())
        yield from (x for x in graph.sinks if x.data is not None)


def _stored_under(constants: Iterable[Value]) -> Iterator[Value]:
    """The weights that the constants were folded from."""
    pending, seen = list(constants)[::-1], set()
    while pending:
        if (x := pending.pop()) not in seen:
            seen.add(x)
            if isinstance(x.origin, Node):
                pending += x.origin.inputs[::-1]
            elif x.origin:
                yield x


def _biases(graph: Graph) -> set[Value]:
    sums = (node.inputs for node in graph.walk() if node.op == Map("add"))
    after_products = (terms for terms in sums if any(_has_weights(under_views(x)[0]) for x in terms))
    return set(_stored_under(x for terms in after_products for x in terms))


def _has_weights(x: Value) -> bool:
    return isinstance(x.op, PRODUCTS) and x.operands[1].origin is not None


def parameters_of(graph: Graph) -> dict[str, Parameter]:
    """In the order of their first use. Different tensors of one name are told apart as "name#2"."""
    found: dict[str, Parameter] = {}
    biases = _biases(graph)
    for x in _stored_under(_constants([graph])):
        assert isinstance(x.origin, Weight)
        assert x.data is not None
        name, number = x.origin.name, 1
        while name in found and not np.array_equal(found[name].data, x.data, equal_nan=True):
            number += 1
            name = f"{x.origin.name}#{number}"
        found.setdefault(name, Parameter(x.data, x.origin.learnt or x in biases)).values.append(x)
    return found


class _Unfolder(Replayer):
    """Computes each constant again from its origin: as nodes where that is trained, and else from copies."""

    def __init__(self, graph: Graph, trained: set[Value]) -> None:
        super().__init__(graph)
        self._trained, self.tracks_weights = trained, True

    def run(self) -> Self:
        super().run()
        self.new.update({x: self.new[x] for x in self.old.sinks})  # a constant result may need nodes too
        return self

    def new_constant(self, old: Value) -> Value:
        assert old.data is not None
        if isinstance(folded := old.origin, Node):
            assert isinstance(folded.op, Op)
            with self.at(folded.source):
                return self.add(folded.op, *(self.new[x] for x in folded.inputs))
        copy = self.constant(old.data.copy("K"), quantization=old.quantization)  # a view would keep the whole file
        return self.as_weight(copy, folded.name, learnt=folded.learnt) if folded else copy

    def replay(self, node: Node, inputs: tuple[Value, ...]) -> Sequence[Value]:
        """What a subgraph makes of trained weights is computed once, outside, and passed in."""
        inner = dict.fromkeys(_constants(node.op.graphs.values()))
        passed = [x for x in inner if not self._trained.isdisjoint(_stored_under([x]))]
        graphs: dict[str, Any] = {name: self._subgraph(graph, passed) for name, graph in node.op.graphs.items()}
        op = replace(node.op, **graphs) if graphs else node.op
        assert isinstance(op, Op)
        return self._create(op, (*inputs, *(self.new[x] for x in passed)), tuple(x.type for x in node.outputs))

    def _subgraph(self, graph: Graph, passed: Sequence[Value]) -> Graph:
        inner = _Unfolder(graph, self._trained)
        inner.extras = [inner.parameter(x.type, x.name) for x in passed]
        inner.new.update(zip(passed, inner.extras, strict=True))
        return inner.finished()

    def finished(self) -> Graph:
        """Values refer to their builder, which must not keep the old graph, and with it the file's weights."""
        graph = self.run().closed()
        self.old, self._trained = graph, set()
        return graph


def unfolded(graph: Graph, trained: Mapping[str, Parameter]) -> Graph:
    """The graph with an input for each parameter, after its own. Those are at least float32."""
    b = _Unfolder(without_dead_code(graph), {x for parameter in trained.values() for x in parameter.values})
    for name, parameter in trained.items():
        b.extras.append(
            given := b.parameter(TensorType(working_type(parameter.data.dtype), parameter.data.shape), name)
        )
        b.new.update(dict.fromkeys(parameter.values, b.cast(given, parameter.data.dtype)))
    return b.finished()


class _Folder(Replayer):
    def new_constant(self, old: Value) -> Value:
        return old

    def replay(self, node: Node, inputs: tuple[Value, ...]) -> Sequence[Value]:
        assert isinstance(node.op, Op)
        if inputs and not node.op.graphs and all(x.data is not None for x in inputs):
            return self.emit(node.op, inputs)
        return self.copied(node, inputs)


def folded(graph: Graph, weights: Mapping[Value, Array]) -> Graph:
    """The inverse of `unfolded`: these inputs become constants."""
    b = _Folder(graph)
    b.tracks_weights = True
    b.new.update({x: b.as_weight(b.constant(array), x.name, learnt=True) for x, array in weights.items()})
    graph = b.run().closed()
    return replace(graph, named={x.name: x for node in graph.nodes for x in node.outputs if x.name}, overridable=())
