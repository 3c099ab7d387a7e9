"""Where each stored value lies. Results are written straight into the outputs and concatenations that they are for."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence

from strop.ir import dims
from strop.ir.graph import Graph, Node, Value
from strop.ir.types import is_float
from strop.ops.indexing import ScatterND
from strop.ops.movement import Concat, Pad, Transpose
from strop.schedule.buffers import Buffer, Layout, Part, Permuted, Place
from strop.schedule.fusion import ALIASES, Fusion, Group
from strop.schedule.products import is_product


class Places:
    """`copies` lists the values that still have to be written somewhere: for a group, and for the results (None).

    `updates` has the nodes that change their first operand where it lies, each with that buffer.
    """

    def __init__(
        self,
        graph: Graph,
        fusion: Fusion,
        sources: Sequence[Buffer],
        sinks: Sequence[Buffer],
        updates: Mapping[Node, Buffer],
    ) -> None:
        self._fusion = fusion
        self.of = {x: Place(buffer, Layout(x.shape)) for x, buffer in zip(graph.sources, sources, strict=True)}
        self.of |= {node.outputs[0]: Place(buffer, Layout(node.outputs[0].shape)) for node, buffer in updates.items()}
        self.owned: list[Buffer] = []  # those that need room in the arena
        self.copies: dict[Group | None, list[tuple[Value, Place]]] = {None: []}
        self._made_at: dict[Value, int] = {}  # how many symbols had been bound by then
        self._bound_here = {symbol for node in graph.nodes for symbol in node.op.binds}
        bound = 0
        for step in fusion.order:
            if isinstance(step, Group):
                self._made_at[step.result] = bound
            else:
                bound += len(step.op.binds)
        updated = set(sources)
        for value, buffer in zip(graph.sinks, sinks, strict=True):
            place = Place(buffer, Layout(value.shape))
            if buffer not in updated and not self._claim(value, place, None):
                self.copies[None].append((value, place))
        for step in reversed(fusion.order):
            for value in step.outputs if isinstance(step, Node) else [step.result]:
                if value not in self.of:
                    self.of[value] = Place(Buffer.of(value), self._best_layout(value))
                    self.owned.append(self.of[value].buffer)
            if isinstance(step, Group):
                pieces = self._pieces(step)[1 if step.node in updates else 0 :]
                self.copies[step] = [(x, place) for x, place in pieces if not self._claim(x, place, step)]

    def _best_layout(self, value: Value) -> Layout:
        """A padded copy of a transposed image keeps the order that it had, since float products read any layout."""
        if not isinstance(value.op, Pad) or value in self._fusion.dense or not is_float(value.dtype):
            return Layout(value.shape)
        source, users = value.operands[0], self._fusion.uses.readers(value)
        if not isinstance(source.op, Transpose) or source in self._made_at or not all(map(is_product, users)):
            return Layout(value.shape)
        return Permuted(value.shape, tuple(sorted(range(value.rank), key=source.op.order.__getitem__)))

    def _pieces(self, group: Group) -> list[tuple[Value, Place]]:
        """The operands that the group's result starts from, each with its place in that result."""
        node, place = group.node, self.of[group.result]
        if isinstance(node.op, ScatterND):
            return [(node.inputs[0], place)]
        if not isinstance(node.op, Concat):
            return []
        axis = node.op.axis
        starts = itertools.accumulate((part.shape[axis] for part in node.inputs), initial=0)
        return [
            (x, Place(place.buffer, Part(x.shape, place.layout, axis, start)))
            for x, start in zip(node.inputs, starts, strict=False)
        ]

    def _claim(self, value: Value, place: Place, user: Group | None) -> bool:
        """Has the kernel that makes the value write it to `place`, if it can."""
        while value not in self._made_at and isinstance(value.op, ALIASES):
            value = value.operands[0]
        if value not in self._made_at or value in self.of:
            return False
        if not self._bound_here.isdisjoint(dims.symbols(*place.layout.shape) - dims.symbols(*value.shape)):
            return False  # the place's size may not be known yet when the value is made
        if user is not None:
            if value in self._fusion.dense or self._made_at[value] != self._made_at[user.result]:
                return False
            # A scatter changes the data, so no one else may read it, and the scatter only as its data.
            if isinstance(user.node.op, ScatterND) and not self._only_data_of(value, user.node):
                return False
        self.of[value] = Place(place.buffer, place.layout.reshaped(value.shape))
        return True

    def _only_data_of(self, value: Value, scatter: Node) -> bool:
        alone = set(self._fusion.uses.readers(value)) == {scatter} and value not in scatter.inputs[1:]
        return alone and not isinstance(value.op, Concat)  # whose parts may have readers of their own
