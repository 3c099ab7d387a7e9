"""Decides which nodes run on a device and which on the host, with as few and as small transfers as it can."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from strop.ir import dims
from strop.ir.dims import Dim, Symbol
from strop.ir.graph import Graph, Node, Role, Value
from strop.ir.structure import Uses
from strop.ops.movement import Reshape
from strop.ops.sizes import Bind, Dims

Obstacle = Callable[[Node], str | None]  # why the device cannot run a node

_NEIGHBOUR = "the nodes beside it are on the CPU, and it saves a transfer to be there too"
_TOO_LITTLE = "there is too little work between two turns of the CPU to be worth the transfers"


def named_size(node: Node) -> tuple[Symbol, Dim] | None:
    """The symbol and its formula, if the node only gives a name to a formula of other sizes."""
    if not isinstance(node.op, Bind):
        return None
    x = node.inputs[0]
    while isinstance(x.op, Reshape):
        (x,) = x.operands
    return (node.op.symbol, x.op.values[0]) if isinstance(x.op, Dims) else None


def _is_heavy(node: Node) -> bool:
    return node.op.role is Role.ANCHOR and node.op.rereads


def _bytes(values: Iterable[Value]) -> int:
    return sum(dims.typical(x.size) * x.dtype.itemsize for x in set(values))


class Assignment:
    """The device has the even `turns`, and the host the odd ones. `reasons` says why a node is on the host.

    A `free` node follows from constants and sizes alone. It has no turn, and each side computes it for itself.
    """

    def __init__(self, graph: Graph, obstacle: Obstacle) -> None:
        self._graph = graph
        self.named_sizes = dict(filter(None, map(named_size, graph.nodes)))
        self._nodes = [node for node in graph.nodes if not named_size(node)]
        self.reasons = {node: reason for node in self._nodes if (reason := obstacle(node))}
        self.free: set[Node] = set()
        for node in self._nodes:
            if node not in self.reasons and node.op.role is not Role.ANCHOR and not self._transferred(node.inputs):
                self.free.add(node)
        self._binders = {symbol: node for node in self._nodes for symbol in node.op.binds}
        if self.reasons:
            self._move_boundaries()
            self._drop_small_turns()
        self.turns = self._fewest_turns()

    def _transferred(self, values: Iterable[Value]) -> list[Value]:
        return [x for x in values if x.data is None and x.node not in self.free]

    def _move_boundaries(self) -> None:
        """A light node joins the host if it shrinks what comes from there, or enlarges what goes there."""
        light = [node for node in self._nodes if not _is_heavy(node) and node not in self.free]
        inputs, uses = set(self._graph.parameters), Uses.of(self._graph)
        for node in light:
            operands = self._transferred(node.inputs)
            computed = [x for x in operands if x not in inputs]
            if computed and all(x.node in self.reasons for x in computed) and _bytes(node.outputs) <= _bytes(operands):
                self.reasons.setdefault(node, _NEIGHBOUR)
        for node in reversed(light):
            needed = [x for x in self._transferred(node.inputs) if x not in inputs and x.node not in self.reasons]
            only_for_host = all(uses.only_read_by(x, self.reasons.__contains__) for x in node.outputs)
            if only_for_host and _bytes(node.outputs) >= _bytes(needed):
                self.reasons.setdefault(node, _NEIGHBOUR)

    def _drop_small_turns(self) -> None:
        turns = {node: turn for node, turn in self._fewest_turns().items() if node not in self.free}
        worthwhile = {turn for node, turn in turns.items() if _is_heavy(node)}
        for node, turn in turns.items():
            if turn not in worthwhile:
                self.reasons.setdefault(node, _TOO_LITTLE)

    def binders(self, symbols: Iterable[Symbol]) -> list[Node]:
        """The nodes that must have run before these sizes are known."""
        found, pending, seen = [], list(symbols), set()
        while pending:
            if (symbol := pending.pop()) not in seen:
                seen.add(symbol)
                pending += dims.symbols(self.named_sizes.get(symbol, 0))
                found += [self._binders[symbol]] if symbol in self._binders else []
        return found

    def _fewest_turns(self) -> dict[Node, int]:
        choices = [self._earliest_turns(first) for first in (0, 1)[: 1 + bool(self.reasons)]]
        return min(choices, key=lambda turns: len({turn for node, turn in turns.items() if node not in self.free}))

    def _earliest_turns(self, first: int) -> dict[Node, int]:
        turns: dict[Node, int] = {}
        for node in self._nodes:
            before = [x.node for x in node.inputs if x.node]
            before += self.binders(node.symbols) if self._binders else []
            turn = max([first, *(turns[other] for other in before if other is not node)])
            is_right_side = node in self.free or turn % 2 == (node in self.reasons)
            turns[node] = turn if is_right_side else turn + 1
        return turns
