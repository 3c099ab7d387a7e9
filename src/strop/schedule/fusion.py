"""Decides which values are stored in memory. All others are computed inside the kernel that uses them."""

from __future__ import annotations

import heapq
from collections import defaultdict
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from enum import Flag, auto
from typing import TypeAlias

from strop.ir import dims
from strop.ir.graph import Graph, Node, Role, Value
from strop.ir.structure import Uses
from strop.ir.types import is_integer
from strop.ops.attention import Attention
from strop.ops.elementwise import Cast, Elementwise, Map, Require
from strop.ops.indexing import Gather, GatherElements, GatherND, ScatterND
from strop.ops.movement import Concat, Pad, Reshape, Transpose, View
from strop.ops.quantized import Dequantize, Reinterpret
from strop.ops.sizes import Dims, Iota
from strop.schedule.products import is_product, operands

GATHERS = Gather | GatherElements | GatherND
ALIASES = Reshape | Reinterpret  # their result is the same bytes

_MOST_FUSED = 48  # operators in a row
_SMALL_MASK = 1024  # elements, which are as well stored
_MOST_COPIES = 4  # of one operator in one kernel


@dataclass(eq=False)
class Group:
    """One kernel: an `anchor` with the `epilogue` that follows it, or a node that draws all it needs into one loop."""

    node: Node
    epilogue: list[Node] = field(default_factory=list)

    @property
    def last(self) -> Node:
        return self.epilogue[-1] if self.epilogue else self.node

    @property
    def result(self) -> Value:
        return self.last.outputs[0]


@dataclass(eq=False)
class Pipeline:
    """Groups that a back end runs as one kernel, a part at a time. Only the last result is stored whole.

    `form` is the back end's own account of how they are joined.
    """

    groups: list[Group]
    form: Hashable


_Path: TypeAlias = tuple[tuple[Node, int], ...]  # the views on the way to a kernel, each with the operand taken
_Use: TypeAlias = tuple[Group | Node, _Path]


class Need(Flag):
    """What a value's users ask of it."""

    NOTHING = 0
    DENSE = auto()  # contiguous memory
    STRIDED = auto()  # memory, in any even layout
    WINDOWED = auto()  # read many times, so at most converted on the way
    REPEATED = auto()  # elements are asked for more than once
    MERGED = auto()  # axes are joined, which is free only if they are contiguous
    MASKED = auto()  # elements that do not exist are asked for, and must not fail


class Fusion:
    """`order` holds the groups and the control nodes as they run. `dense` are the values that must be contiguous."""

    def __init__(self, graph: Graph, *, frugal: bool = False, dense: Iterable[Value] = ()) -> None:
        self._frugal = frugal
        self.sinks = set(graph.sinks)
        needed = set(self.sinks)
        reads: dict[Node, tuple[Value, ...]] = {}
        for node in reversed(graph.nodes):
            if node.op.binds or not node.outputs or not needed.isdisjoint(node.outputs):
                reads[node] = operands(node)
                needed.update(reads[node])
        self.nodes = list(reversed(reads))
        self.uses = Uses(self.nodes, graph.sinks, reads.__getitem__)
        self._position = {node: i for i, node in enumerate(self.nodes)}
        self._home: dict[Node, Group] = {}
        for node in reversed(self.nodes):
            if node.op.role is Role.ANCHOR:
                group = Group(node, self._epilogue(node))
                self._home.update(dict.fromkeys([node, *group.epilogue], group))
        self.dense: set[Value] = set()
        self.readers: dict[Value, set[Group | Node]] = {}  # for each stored value
        self._choose_stored(graph, dense)
        self.order: list[Group | Node] = []
        for node in self.nodes:
            if node.op.role is Role.CONTROL:
                self.order.append(node)
            elif node in self._home and self._home[node].last is node:
                self.order.append(self._home[node])

    def _reader_positions(self, node: Node) -> set[int]:
        return {self._position[reader] for reader in self.uses.readers(node.outputs[0])}

    def _epilogue(self, anchor: Node) -> list[Node]:
        """The longest run of operators after the anchor that keeps each element apart, and leaves just one result."""
        paths: dict[Value, tuple[Node, ...]] = {anchor.outputs[0]: ()}  # the views that lead to each member
        taken: list[Node] = []
        best, waiting = 0, sorted(self._reader_positions(anchor))  # a heap
        while waiting and len(taken) < _MOST_FUSED and self.sinks.isdisjoint(paths):
            node = self.nodes[heapq.heappop(waiting)]
            if node in self._home or not (node.op.role is Role.POINTWISE or isinstance(node.op, Reshape | Transpose)):
                break
            inside = [value for value in node.inputs if value in paths]
            if len({paths[value] for value in inside}) > 1:
                break
            if self._frugal and isinstance(node.op, Cast | Dequantize) and inside[0].dtype.itemsize == 1:
                break  # the narrow integers are stored, and widened as they are read
            if node.op.role is Role.POINTWISE and all(value.shape == node.outputs[0].shape for value in inside):
                paths[node.outputs[0]] = paths[inside[0]]
            elif isinstance(node.op, Reshape) or (
                isinstance(node.op, Transpose) and node.op.order[-1] == inside[0].rank - 1
            ):
                paths[node.outputs[0]] = (*paths[inside[0]], node)
            else:
                break
            taken.append(node)
            if not waiting:
                best = len(taken)
            for position in self._reader_positions(node).difference(waiting):
                heapq.heappush(waiting, position)
        return taken[:best]

    def _choose_stored(self, graph: Graph, dense: Iterable[Value]) -> None:
        """Goes from the results back."""
        needs: dict[Value, Need] = defaultdict(lambda: Need.NOTHING, dict.fromkeys([*self.sinks, *dense], Need.DENSE))
        uses: dict[Value, set[_Use]] = defaultdict(set)
        depths: dict[Value, int] = defaultdict(int)
        for node in reversed(self.nodes):
            group, need, depth = self._home.get(node), Need.NOTHING, 0
            result = node.outputs[0] if node.outputs else None
            if result is not None and group is None and node.op.role is not Role.CONTROL:
                kernels = {kernel for kernel, _ in uses[result]}
                crowded = len(uses[result]) > _MOST_COPIES or depths[result] > _MOST_FUSED
                if _must_store(node, needs[result], len(kernels) > 1, crowded):
                    group = self._home[node] = Group(node)
                else:
                    need, depth = needs[result], depths[result] + 1
            if group or node.op.role is Role.CONTROL:
                inherited: set[_Use] = {(group or node, ())}
                for value in node.outputs:
                    self.readers[value] = {kernel for kernel, _ in uses[value]}
                    if Need.DENSE in needs[value]:
                        self.dense.add(value)
            else:
                inherited = uses[node.outputs[0]]
            moves = group is None and node.op.role is Role.INDEXING
            for position, value in enumerate(operands(node)):
                needs[value] |= _need_of(node, position, value, need)
                uses[value] |= (
                    {(kernel, (*path, (node, position))) for kernel, path in inherited} if moves else inherited
                )
                depths[value] = max(depths[value], depth)
        for value in graph.sources:
            self.readers[value] = {kernel for kernel, _ in uses[value]}


def unaliased(value: Value) -> Value:
    """The value whose bytes this one shares."""
    while isinstance(value.op, ALIASES):
        value = value.operands[0]
    return value


def _from_positions_alone(value: Value, depth: int = 6) -> bool:
    """Such as a causal mask: cheaper to compute again than to store."""
    if isinstance(value.op, Iota | Dims) or (value.data is not None and value.size == 1):
        return True
    plain = isinstance(value.op, View) or (isinstance(value.op, Elementwise) and not may_fail(value.node))
    return depth > 0 and plain and all(_from_positions_alone(operand, depth - 1) for operand in value.operands)


def may_fail(node: Node | None) -> bool:
    assert node is not None
    divides = isinstance(node.op, Map) and node.op.function in ("div", "floor_div", "rem", "mod")
    return isinstance(node.op, Require | GATHERS) or (divides and is_integer(node.outputs[0].dtype))


def _widens(node: Node) -> bool:
    """Converting to a wider type, with an integer's zero point, is cheaper than storing the result."""
    x, *others = node.inputs
    if node.op in (Map("sub"), Map("add")) and others[0].size == 1 and x.node and isinstance(x.op, Cast):
        return _widens(x.node)
    return (
        isinstance(node.op, Cast | Dequantize)
        and x.dtype.kind != "b"
        and (is_integer(x.dtype) or x.dtype.itemsize > 1)
        and x.dtype.itemsize < node.outputs[0].dtype.itemsize
    )


def _must_store(node: Node, need: Need, shared: bool, crowded: bool) -> bool:
    op, result = node.op, node.outputs[0]
    if isinstance(op, ALIASES):
        return crowded and not need & (Need.DENSE | Need.STRIDED)
    fusable = op.role is Role.POINTWISE or isinstance(op, View | Pad | GATHERS | Iota | Dims)
    if crowded or Need.DENSE in need or not fusable:
        return True
    if isinstance(op, View):
        return Need.MERGED in need or (
            Need.WINDOWED in need and isinstance(op, Transpose) and op.order[-1] != result.rank - 1
        )
    if Need.STRIDED in need or (Need.MASKED in need and may_fail(node)):
        return True
    if isinstance(op, Iota | Dims):
        return isinstance(op, Dims) and result.size != 1
    if isinstance(op, Pad | GATHERS):
        return shared or bool(need & (Need.MERGED | Need.WINDOWED))
    if Need.MERGED in need and any(x.size != 1 and x.shape != result.shape for x in node.inputs):
        return True
    if _widens(node) or (_from_positions_alone(result) and dims.typical(result.size) > _SMALL_MASK):
        return False
    return shared or bool(need & (Need.REPEATED | Need.WINDOWED))


def _merges_axes(before: dims.Shape, after: dims.Shape) -> bool:
    def boundaries(shape: dims.Shape) -> set[dims.Dim]:
        return {dims.product(shape[:axis]) for axis in range(len(shape) + 1)}

    return not boundaries(before) <= boundaries(after)


def _moves_many_rows(node: Node, position: int) -> bool:
    """Whether a gather or a scatter takes about all the rows of that operand, which had better be contiguous."""
    if isinstance(node.op, ScatterND):
        return position == 2 and node.inputs[1].shape[-1] != node.inputs[0].rank
    if not isinstance(node.op, Gather) or position or node.op.axis == node.inputs[0].rank - 1:
        return False
    return dims.typical(node.inputs[1].size) >= dims.typical(node.inputs[0].shape[node.op.axis])


def _need_of(node: Node, position: int, value: Value, passed_on: Need) -> Need:
    """What `node` asks of one operand. `passed_on` is what is asked of the node itself, if it is not stored."""
    op = node.op
    if op.role is Role.CONTROL:
        return Need.DENSE
    if is_product(node) or isinstance(op, Attention):
        return Need.REPEATED if position else Need.STRIDED
    if op.rereads or (isinstance(value.op, Transpose) and _moves_many_rows(node, position)):
        return passed_on | Need.WINDOWED
    if op.role is Role.ANCHOR or isinstance(op, Concat):
        return Need.NOTHING
    if isinstance(op, Reshape):
        return passed_on | Need.MERGED if _merges_axes(value.shape, op.shape) else passed_on
    if isinstance(op, Pad):
        passed_on |= Need.MASKED
    elif dims.typical(node.outputs[0].size) > dims.typical(value.size):
        passed_on = (passed_on | Need.REPEATED) & ~Need.MERGED
    return passed_on
