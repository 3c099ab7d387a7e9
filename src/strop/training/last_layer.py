"""A classifier's last layer, and a new one for another number of classes."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from strop.builder.replay import Replayer
from strop.errors import InputError
from strop.ir import dims
from strop.ir.graph import Graph, Node, Value
from strop.ir.structure import without_dead_code
from strop.ir.types import F32, is_float
from strop.ops.linear import MatMul
from strop.ops.reduction import LogSoftmax, Softmax
from strop.ops.spatial import Conv
from strop.passes.parameters import parameters_of
from strop.training.losses import last_operator

NEW_PARAMETERS = ("last_layer.weight", "last_layer.bias")


@dataclass(frozen=True)
class LastLayer:
    """`node` is the dense layer or the convolution that makes the scores. `parameters` are its own, if it is float."""

    node: Node
    classes: int
    parameters: tuple[str, ...]

    @staticmethod
    def of(graph: Graph) -> LastLayer:
        if len(graph.parameters) != 1 or len(graph.results) != 1:
            counts = f"{len(graph.parameters)} and {len(graph.results)}"
            raise InputError(f"a classifier has one input and one output, and this model has {counts}")
        graph, (y,) = without_dead_code(graph), graph.results
        classes, varying = dims.product(y.shape[1:]), set(graph.sources)
        for node in graph.nodes:
            if not varying.isdisjoint(node.inputs):
                varying.update(node.outputs)
        x: Value | None = y
        while x and not isinstance(x.op, Conv | MatMul):
            x = next((operand for operand in x.operands if operand in varying), None)
        if not (x and x.node and isinstance(classes, int) and x.shape[-1] == classes and is_float(x.dtype)):
            raise InputError(
                f"it is no classifier: no dense layer or convolution gives the scores in {graph.outputs[0]}"
            )
        tail = parameters_of(replace(graph, nodes=graph.nodes[graph.nodes.index(x.node) :]))
        own = [name for name, parameter in tail.items() if parameter.looks_learnt]
        return LastLayer(x.node, classes, tuple(own) if x.operands[1].origin else ())


class _Copy(Replayer):
    def new_constant(self, old: Value) -> Value:
        return old


def with_new_last_layer(graph: Graph, old: LastLayer, classes: int) -> Graph:
    """It starts as zeros, so that the first steps send no noise into the layers that are already trained."""
    b = _Copy(without_dead_code(graph)).run()
    b.source, b.tracks_weights, b.keeps_composites = "the new last layer", True, True
    x, scores = b.cast(b.new[old.node.inputs[0]], F32), old.node.outputs[0]
    if dims.product(scores.shape[1:-1]) != 1:  # it scored each position, and the model pooled those
        x = b.mean(x, range(1, x.rank - 1))
    x = b.reshape(x, [graph.results[0].shape[0], dims.product(x.shape[1:])])
    if not isinstance(features := x.shape[1], int):
        raise InputError(f"the last layer's input is {x.type}, whose size varies: fix it with --shape")
    weights = b.weights(np.zeros((classes, features), F32), name=NEW_PARAMETERS[0])
    y = b.dense(x, weights, b.weights(np.zeros(classes, F32), name=NEW_PARAMETERS[1]))
    if isinstance(ending := last_operator(graph.results[0])[0].op, Softmax | LogSoftmax):
        y = b.softmax(y) if isinstance(ending, Softmax) else b.log_softmax(y)
    return b.closed(outputs={graph.result_names[0]: y})
