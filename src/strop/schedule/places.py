"""Where each stored value lies. Results are written straight into the outputs and concatenations that they are for."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from strop.backends.cpu.kernels.kernel import Buffer
from strop.ir import dims
from strop.ir.dims import Dim, Shape
from strop.ir.graph import Graph, Node, Value
from strop.ir.types import is_float
from strop.ops.base import replaced
from strop.ops.indexing import ScatterND
from strop.ops.movement import Concat, Pad, Transpose
from strop.schedule.fusion import ALIASES, Fusion, Group, is_product


def regroup(index: Shape, shape: Shape, wanted: Shape) -> Shape:
    """The same element's index after a reshape. Axes that the two shapes share keep their index as it is."""
    result: list[Dim] = []
    start, ends = 0, {dims.product(wanted[:end]): end for end in range(len(wanted) + 1)}
    for stop in range(1, len(shape) + 1):
        end = len(wanted) if stop == len(shape) else ends.get(dims.product(shape[:stop]), 0)
        if end > len(result):
            position = dims.flatten(index[start:stop], shape[start:stop])
            result += dims.unflatten(position, wanted[len(result) : end])
            start = stop
    return (*result, *[0] * (len(wanted) - len(result)))


@dataclass(frozen=True)
class Place:
    buffer: Buffer
    shape: Shape
    offset: Callable[[Shape], Dim]  # of an element, in elements
    whole: bool = False  # whether the value fills the buffer, in order

    @staticmethod
    def permuted(buffer: Buffer, shape: Shape, order: Sequence[int]) -> Place:
        """`order` lists the axes from the slowest to the fastest."""
        return Place(buffer, shape, lambda index: dims.flatten([index[i] for i in order], [shape[i] for i in order]))

    @staticmethod
    def dense(buffer: Buffer, shape: Shape) -> Place:
        return Place(buffer, shape, lambda index: dims.flatten(index, shape), whole=True)

    def reshaped(self, shape: Shape) -> Place:
        if self.whole:
            return Place.dense(self.buffer, shape)
        return Place(self.buffer, shape, lambda index: self.offset(regroup(index, shape, self.shape)))

    def part(self, axis: int, start: Dim, shape: Shape) -> Place:
        return Place(self.buffer, shape, lambda index: self.offset(replaced(index, axis, index[axis] + start)))


def buffer_for(value: Value) -> Buffer:
    return Buffer(value.size * value.dtype.itemsize)


class Places:
    """`copies` lists the values that still have to be written somewhere: for a group, and for the results (None)."""

    def __init__(self, graph: Graph, fusion: Fusion, sources: Sequence[Buffer], destinations: Sequence[Buffer]) -> None:
        self.fusion = fusion
        self.of = {
            value: Place.dense(buffer, value.shape) for value, buffer in zip(graph.sources, sources, strict=True)
        }
        self.owned: dict[Buffer, Shape] = {}  # the buffers that need room in the arena
        self.copies: dict[Group | None, list[tuple[Value, Place]]] = {None: []}
        self._made_at: dict[Value, int] = {}  # how many symbols had been bound by then
        self._bound_here = {symbol for node in graph.nodes for symbol in node.op.binds}
        bound = 0
        for step in fusion.order:
            if isinstance(step, Group):
                self._made_at[step.result] = bound
            else:
                bound += len(step.op.binds)
        for value, buffer in zip(graph.sinks, destinations, strict=True):
            place = Place.dense(buffer, value.shape)
            if not self._claim(value, place, None):
                self.copies[None].append((value, place))
        for step in reversed(fusion.order):
            for value in step.outputs if isinstance(step, Node) else [step.result]:
                if value not in self.of:
                    buffer, order = buffer_for(value), self.axis_order(value)
                    self.of[value] = (
                        Place.permuted(buffer, value.shape, order) if order else Place.dense(buffer, value.shape)
                    )
                    self.owned[buffer] = value.shape
            if isinstance(step, Group):
                pieces = self._pieces(step)
                self.copies[step] = [(x, place) for x, place in pieces if not self._claim(x, place, step)]

    def axis_order(self, value: Value) -> list[int] | None:
        """A padded copy of a transposed image keeps the order that it had, since float products read any layout."""
        if not isinstance(value.op, Pad) or value in self.fusion.dense or not is_float(value.dtype):
            return None
        source, users = value.operands[0], self.fusion.users[value]
        if not isinstance(source.op, Transpose) or source in self._made_at or not all(map(is_product, users)):
            return None
        return sorted(range(value.rank), key=source.op.order.__getitem__)

    def _pieces(self, group: Group) -> list[tuple[Value, Place]]:
        node, place = group.node, self.of[group.result]
        if isinstance(node.op, ScatterND):
            return [(node.inputs[0], place)]
        if not isinstance(node.op, Concat):
            return []
        axis = node.op.axis
        starts = itertools.accumulate((part.shape[axis] for part in node.inputs), initial=0)
        return [(x, place.part(axis, start, x.shape)) for x, start in zip(node.inputs, starts, strict=False)]

    def _claim(self, value: Value, place: Place, user: Group | None) -> bool:
        """Has the kernel that makes the value write it to `place`, if it can."""
        while value not in self._made_at and isinstance(value.op, ALIASES):
            value = value.operands[0]
        if value not in self._made_at or value in self.of:
            return False
        if not self._bound_here.isdisjoint(dims.symbols(*place.shape) - dims.symbols(*value.shape)):
            return False  # the place's size may not be known yet when the value is made
        if user is not None:
            if value in self.fusion.dense or self._made_at[value] != self._made_at[user.result]:
                return False
            # A scatter changes the data, so no one else may read it, and the scatter only as its data.
            if isinstance(user.node.op, ScatterND) and not self._only_data_of(value, user.node):
                return False
        self.of[value] = place.reshaped(value.shape)
        return True

    def _only_data_of(self, value: Value, scatter: Node) -> bool:
        alone = self.fusion.users[value] == [scatter] and value not in scatter.inputs[1:]
        return alone and not isinstance(value.op, Concat)  # whose parts may have readers of their own
