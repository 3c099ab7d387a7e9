"""Finds the tensors whose channels must be scaled together.

ReLU(x / s) is ReLU(x) / s for a positive s, and so it is with sums, pools and moves. A channel's scale passes through
such nodes, from the layers that make the channel to those that read it, whose weights absorb it. Any other node needs a
multiplication beside it. Channels lie along the last axis.
"""

from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from strop.ir.graph import Graph, Node, Value
from strop.ir.structure import Uses
from strop.ir.types import Array
from strop.ops.composites import Activation, AveragePool, Mean
from strop.ops.elementwise import Map
from strop.ops.movement import Concat, Pad, Reshape, Slice, Transpose
from strop.ops.spatial import Pool, Resize
from strop.passes.matching import uniform, with_constant
from strop.quantization.layers import Layer
from strop.quantization.placement import Placement, given_quantization
from strop.quantization.statistics import channel_count


@dataclass(frozen=True, eq=False)
class Group:
    """`channels` says which of the group's `size` scales each channel of a tensor has."""

    channels: dict[Value, Array]
    size: int
    passing: list[Node]  # which the scales pass through
    multiplies: bool  # whether some node cannot absorb the scales


class _DisjointSets:
    def __init__(self) -> None:
        self._parents: dict[Any, Any] = {}

    def find(self, item: Hashable) -> Any:
        parents = self._parents
        while (parent := parents.get(item, item)) != item:
            parents[item] = parents.get(parent, parent)
            item = parents[item]
        return item

    def join(self, first: Hashable, second: Hashable) -> None:
        self._parents[self.find(second)] = self.find(first)


def carriers(node: Node) -> Sequence[Value]:
    """The operands whose scales pass through the node. There are none if it changes the function to scale them."""
    if len(node.outputs) != 1 or not node.inputs or not channel_count(result := node.outputs[0]):
        return ()
    x, varying = node.inputs[0], [x for x in node.inputs if x.data is None]
    if not isinstance(node.op, Map) and not all(map(channel_count, varying)):
        return ()
    same = [x for x in varying if channel_count(x) == channel_count(result)]
    match node.op:
        case Map("mul") if x is not node.inputs[1]:  # the other factor may be a gate
            return sorted([x for x in same if x.shape == result.shape], key=_is_gate)[:1]
        case Map("add" | "sub" | "min" | "max"):
            return varying if same == varying else ()
        case Concat():
            return varying if len(varying) == len(node.inputs) else ()
        case Slice(starts, steps):
            passes = isinstance(starts[-1], int) and isinstance(steps[-1], int)
        case Reshape():
            passes = channel_count(result) % channel_count(x) == 0
        case Transpose(order):
            passes = order[-1] == x.rank - 1
        case Pad(before, after):
            passes = bool(node.inputs[1].data == 0) and before[-1] == after[-1] == 0
        case Activation("leaky_relu") | Pool("max") | AveragePool() | Mean():
            passes = x in same
        case Resize(samplings):
            passes = all(sampling.axis != x.rank - 1 for sampling in samplings)
        case _:
            passes = False
    return [x] if passes and varying == [x] else ()


def gated(node: Node) -> tuple[Value, Value] | None:
    """The signal and the gate of a product of two tensors. In floats, the gate can take on any scales."""
    if node.op.name != "mul" or any(x.data is not None for x in node.inputs) or not (carried := carriers(node)):
        return None
    return carried[0], node.inputs[node.inputs[0] is carried[0]]


def _is_gate(x: Value) -> bool:
    return bool(x.op and x.op.name in ("sigmoid", "tanh", "min"))


def upper_bound(x: Value) -> float | None:
    """The 6 of ReLU6, which is a clip that rounding does anyway."""
    found = with_constant(x, "min")
    bound = uniform(found[1]) if found else None
    return bound if bound and bound > 0 else None


def groups(graph: Graph, layers: Collection[Layer], placement: Placement, unfit: Iterable[Value]) -> list[Group]:
    """In the order of their first tensors. Those that hold an `unfit` tensor are left out."""
    tensors, channels, fixed = _DisjointSets(), _DisjointSets(), set(unfit)
    makers = {node for layer in layers for node in (layer.node, layer.end) if layer.end in placement.integer}
    members = {*placement.rounded, *(layer.input for layer in layers)}
    passing: dict[Node, Sequence[Value]] = {}
    for node in graph.nodes:
        if node in makers or node not in placement.integer:
            continue
        if (carried := carriers(node)) and _keeps_its_kernel(node, placement):
            passing[node], (result,) = carried, node.outputs
            members.update((*carried, result))
            for x, own, results in same_channels(node, carried):
                tensors.join(x, result)
                for i, j in zip(own.tolist(), results.tolist(), strict=True):
                    channels.join((x, i), (result, j))
        elif not isinstance(node.op, Activation):
            fixed.update((*node.inputs, *node.outputs))

    uses, found = Uses.of(graph), defaultdict(list)
    readers = {layer.node for layer in layers}
    for x in (*graph.sources, *(x for node in graph.nodes for x in node.outputs)):
        if x in members:
            found[tensors.find(x)].append(x)

    def passes(node: Node, x: Value) -> bool:
        gating = gated(node) if node not in placement.integer else None
        return x in passing.get(node, ()) or bool(gating and gating[0] is x and gating[1].shape != x.shape)

    def multiplies(x: Value) -> bool:
        is_made_so = x.node in makers or any(passes(x.node, operand) for operand in x.operands if x.node)
        return not (is_made_so and uses.only_read_by(x, lambda node: node in readers or passes(node, x)))

    fixed.update(x for x in members if channel_count(x) < 2 or given_quantization(x))
    kept = filter(fixed.isdisjoint, found.values())
    return [
        Group(*_numbered(xs, channels), [x.node for x in xs if x.node in passing], any(map(multiplies, xs)))
        for xs in kept
    ]


def _keeps_its_kernel(node: Node, placement: Placement) -> bool:
    """Integer kernels have no clip with a bound for each channel."""
    bounds = [x.data for x in node.inputs if x.data is not None and node.op.name in ("min", "max")]
    result = node.outputs[0]
    return not any(x.any() for x in bounds) or (placement.rounded.get(result) is result and bool(upper_bound(result)))


def same_channels(node: Node, carried: Sequence[Value]) -> Iterator[tuple[Value, Array, Array]]:
    """Each of these operands, with the numbers of its channels and of those in the result that they become."""
    op, start = node.op, 0
    for x in carried:
        own, results = channel_count(x), np.arange(channel_count(node.outputs[0]))
        if isinstance(op, Concat) and op.axis == x.rank - 1:
            yield x, np.arange(own), results[start : start + own]
            start += own
        elif isinstance(op, Slice):
            yield x, np.array(op.starts[-1]) + results * np.array(op.steps[-1]), results
        elif own:  # a reshape that flattens has each channel several times
            yield x, results % own, results


def _numbered(tensors: Sequence[Value], sets: _DisjointSets) -> tuple[dict[Value, Array], int]:
    numbers: dict[Hashable, int] = {}
    channels = {
        x: np.array([numbers.setdefault(sets.find((x, i)), len(numbers)) for i in range(channel_count(x))])
        for x in tensors
    }
    return channels, len(numbers)
