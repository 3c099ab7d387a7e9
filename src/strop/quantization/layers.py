"""Finds the layers of a graph: the nodes that have float weights."""

import difflib
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase

import numpy as np

from strop.errors import InputError
from strop.ir.graph import Graph, Node, Value
from strop.ir.structure import Uses
from strop.ir.types import F32, Array
from strop.ops.elementwise import Elementwise
from strop.ops.indexing import Gather
from strop.ops.linear import MatMul
from strop.ops.movement import View
from strop.ops.spatial import Conv, ConvTranspose
from strop.passes.matching import PRODUCTS, per_channel, with_constant

_NARROWEST_TABLE, _SMALLEST_TABLE = 16, 4096  # elements; lesser ones hold anchors or coordinates, not embeddings


@dataclass(frozen=True, eq=False)
class Layer:
    """A product with its bias, or a lookup in a table of embeddings. The last axis of `weights` has the channels."""

    node: Node
    weights: Array
    end: Node  # which adds the bias, if there is one
    bias: Array

    @property
    def input(self) -> Value:
        return self.node.inputs[self.is_table]

    @property
    def output(self) -> Value:
        return self.end.outputs[0]

    @property
    def is_table(self) -> bool:
        return isinstance(self.node.op, Gather)

    @property
    def has_bias(self) -> bool:
        return self.end is not self.node

    @property
    def groups(self) -> int:
        return op.groups if isinstance(op := self.node.op, Conv | ConvTranspose) else 1

    @property
    def is_dense(self) -> bool:
        """Whether it is a plain convolution, or a product with one matrix."""
        op = self.node.op
        return self.groups == 1 if isinstance(op, Conv) else isinstance(op, MatMul) and self.weights.ndim == 2

    @property
    def _grouped(self) -> Array:
        """The weights as [taps, inputs, groups, outputs], where the inputs and outputs are those of one group."""
        inner, outer = self.weights.shape[-2:]
        return self.weights.reshape(-1, inner, self.groups, outer // self.groups)

    def gains(self, importance: Array | None = None) -> Array:
        """For each channel of the input, the sum of the squares of its weights, each times its output's importance."""
        counts = np.ones(self.weights.shape[-1]) if importance is None else importance
        return np.asarray(np.einsum("tigo,tigo,go->gi", *[self._grouped] * 2, counts.reshape(self.groups, -1)).ravel())

    def variances(self, inputs: Array) -> Array:
        """Those of the result's channels, if the input's had these and were independent."""
        by_group = np.broadcast_to(inputs, self.groups * self.weights.shape[-2]).reshape(self.groups, -1)
        return np.asarray(np.einsum("tigo,tigo,gi->go", *[self._grouped] * 2, by_group).ravel())

    def peaks(self) -> Array:
        """The largest magnitude over the taps, as [groups, inputs, outputs]."""
        return np.asarray(np.abs(self._grouped).max(0).transpose(1, 0, 2))

    def rescaled(self, before: Array | None, after: Array | None) -> "Layer":
        """For an input and a result that are held divided by these scales. A table absorbs none."""
        if self.is_table:
            return self
        weights, bias = self.weights, self.bias
        if before is not None:
            weights = (self._grouped * before.reshape(self.groups, -1).T[..., None]).reshape(weights.shape)
        if after is not None:
            weights, bias = weights / after, bias / after
        return replace(self, weights=weights, bias=bias)


def layers_of(graph: Graph) -> Iterator[Layer]:
    """Those in branches and loops too."""
    uses = Uses.of(graph)
    for node in graph.nodes:
        for inner in node.op.graphs.values():
            yield from layers_of(inner)
        if (weights := _weights(node)) is not None and np.isfinite([weights.min(), weights.max()]).all():
            after = uses.only_reader(node.outputs[0])
            added = with_constant(after.outputs[0], "add") if after and len(after.outputs) == 1 else None
            bias = per_channel(added[1]) if added and isinstance(node.op, PRODUCTS) else None
            if after and bias is not None and np.isfinite(bias).all():
                yield Layer(node, weights, after, bias)
            else:
                yield Layer(node, weights, node, np.zeros(1, F32))


def _weights(node: Node) -> Array | None:
    if not isinstance(node.op, (*PRODUCTS, Gather)):
        return None
    x, weights = node.inputs[::-1] if isinstance(node.op, Gather) else node.inputs
    if x.data is not None or (data := weights.data) is None or data.dtype != F32 or not data.size:
        return None
    if not isinstance(node.op, Gather):
        return data
    embeds = node.op.axis == 0 and data.ndim == 2 and data.shape[1] >= _NARROWEST_TABLE and data.size >= _SMALLEST_TABLE
    return data.T if embeds else None


def named_sources(graph: Graph, patterns: Sequence[str]) -> set[str]:
    """The sources of the nodes that the user means, in the graph as it was read.

    A node goes by its name, by the words that errors use for it, and by the names of its results.
    """
    names: defaultdict[str, list[Node]] = defaultdict(list)
    for node in graph.walk():
        for name in {node.source, *re.findall("'(.*)'", node.source), *(x.name for x in node.outputs)} - {""}:
            names[name].append(node)
    uses = Uses.of(graph)
    for name, value in graph.named.items():
        names[name] += [value.node] if value.node else uses.readers(value)
    meant: list[Node] = []
    for pattern in patterns:
        if not (matches := [pattern] if pattern in names else [name for name in names if fnmatchcase(name, pattern)]):
            alike = ", ".join(map(repr, difflib.get_close_matches(pattern, names)))
            raise InputError(
                f"the model has no node or tensor {pattern!r} to exclude" + f". Similar: {alike}" * bool(alike)
            )
        meant += [node for name in matches for node in names[name]]
    return {step.source for node in meant for step in _back_to_its_layer(node)}


def _back_to_its_layer(node: Node | None) -> Iterable[Node]:
    """A bias, a batch norm or an activation is part of the layer before it."""
    while node:
        yield node
        varying = [x for x in node.inputs if x.data is None]
        node = varying[0].node if isinstance(node.op, Elementwise | View) and len(varying) == 1 else None
