"""Turns the nodes that fuse into a kernel into elements: formulas for one element at a symbolic index."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from strop.ir import dims
from strop.ir.dims import Dim, Shape
from strop.ir.graph import Node, Role, Value
from strop.ir.types import I64, OBJECT, DType
from strop.ops.base import Op, replaced
from strop.ops.elementwise import Cast
from strop.ops.indexing import Gather, GatherElements, GatherND, ScatterND
from strop.ops.movement import Expand, Pad, PadMode, Reshape, Slice, Transpose
from strop.ops.quantized import Reinterpret
from strop.ops.sizes import Dims, Iota
from strop.schedule.buffers import Buffer, Place, regroup
from strop.schedule.elements import (
    Apply,
    Checked,
    Constant,
    Element,
    Index,
    Load,
    Lookup,
    Operand,
    Padded,
    Position,
    Result,
    Sink,
    Store,
    walk,
)
from strop.schedule.fusion import Group
from strop.schedule.kernels import KernelGraph


def held_as(dtype: DType) -> DType:
    """Generated code holds a Python object as its index in a table."""
    return I64 if dtype == OBJECT else dtype


def broadcast_index(index: Sequence[Dim], shape: Shape, full: Sequence[Dim]) -> Shape:
    """Where a tensor of `shape` is read for an index in `full`. A size that may be 1 gets a run-time stride."""
    lead = len(full) - len(shape)
    return tuple(
        i if size == whole else i * dims.positive(size - 1)
        for i, size, whole in zip(index[lead:], shape, full[lead:], strict=True)
    )


def _folded_back(i: Dim, size: Dim, mode: PadMode) -> Dim:
    """The index inside an axis that a position in its padding repeats."""
    if mode == "edge":
        return dims.clamp(i, 0, size - 1)
    if mode == "wrap":
        return i % size
    turn = int(mode == "symmetric")
    period = dims.maximum(2 * (size - 1 + turn), 1)
    i = dims.maximum(i, -i - turn)
    i = i if dims.at_least(period - turn, i) else i % period
    return dims.minimum(i, period - turn - i)


class Indexer:
    def __init__(self, graph: KernelGraph) -> None:
        self._places, self._contents = graph.places, graph.contents
        self._known: dict[tuple[Value, Shape], Element] = {}
        self.tables: set[Buffer] = set()  # that were read at positions from data

    def operand(self, value: Value) -> Operand:
        content = self._contents.get(value)
        buffer = self._places[value].buffer if content else None
        return Operand(held_as(value.dtype), value.shape, lambda index: self.read(value, index), buffer, content)

    def copy(self, value: Value, place: Place) -> Sink:
        return _sink(value, lambda index: _store(place, index, self.read(value, index)))

    def sink(self, group: Group) -> Sink:
        """A group's result: the epilogue of what an anchor computes, or else a formula of its operands alone."""
        place, first = self._places[group.result], group.node.outputs[0]
        anchored = group.node.op.role is Role.ANCHOR or isinstance(group.node.op, ScatterND)

        def store(index: Shape) -> Store:
            if not anchored:
                return _store(place, index, self._define(group.node, index))
            members: dict[Value, tuple[Shape, Element]] = {first: (index, Result(held_as(first.dtype), index))}
            for node in group.epilogue:
                (index, element), result = next(members[x] for x in node.inputs if x in members), node.outputs[0]
                if isinstance(node.op, Reshape):
                    index = regroup(index, node.inputs[0].shape, result.shape)
                elif isinstance(node.op, Transpose):
                    index = tuple(index[axis] for axis in node.op.order)
                else:
                    element = self._pointwise(node, index, {value: member[1] for value, member in members.items()})
                members[result] = (index, element)
            return _store(place, *members[group.result])

        return _sink(first, store)

    def padded_parts(self, group: Group) -> tuple[Sink, Sink]:
        """For a Pad: the result where it is the input, and where it is the padding."""
        op, (x, fill), place = group.node.op, group.node.inputs, self._places[group.result]
        assert isinstance(op, Pad)

        def inside(index: Shape) -> Store:
            return _store(place, index, self.read(x, tuple(i - n for i, n in zip(index, op.before, strict=True))))

        def outside(index: Shape) -> Store:
            return _store(
                place, index, self.read(fill, ()) if op.mode == "constant" else self._padded(op, x, fill, index)
            )

        return _sink(group.result, inside), _sink(group.result, outside)

    def read(self, value: Value, index: Shape) -> Element:
        if (value, index) not in self._known:
            self._known[value, index] = self._read(value, index)
        return self._known[value, index]

    def _read(self, value: Value, index: Shape) -> Element:
        dtype = held_as(value.dtype)
        if value.data is not None:
            return Constant(dtype, value.data.item())
        if value in self._places:
            return Load(dtype, self._places[value].buffer, self._places[value].layout.offset(index))
        assert value.node is not None
        return self._define(value.node, index)

    def _define(self, node: Node, index: Shape) -> Element:
        op, result = node.op, node.outputs[0]
        if op.role is Role.POINTWISE:
            return self._pointwise(node, index, {})
        if isinstance(op, Iota):
            return Position(I64, index[0])
        if isinstance(op, Dims):
            at = dims.flatten(index, op.shape)
            return Position(op.dtype, dims.total(dim * (1 - dims.differs(at, i)) for i, dim in enumerate(op.values)))
        x, *others = node.inputs
        match op:
            case Reshape():
                return self.read(x, regroup(index, result.shape, x.shape))
            case Transpose():
                return self.read(x, tuple(index[axis] for axis in np.argsort(op.order)))
            case Expand():
                return self.read(x, broadcast_index(index, x.shape, result.shape))
            case Slice():
                return self.read(
                    x, tuple(start + step * i for start, step, i in zip(op.starts, op.steps, index, strict=True))
                )
            case Pad():
                return self._padded(op, x, others[0], index)
            case Gather():
                own = slice(op.axis, op.axis + others[0].rank)
                return self._lookup(node, [op.axis], [index[own]], (*index[: own.start], 0, *index[own.stop :]))
            case GatherElements():
                return self._lookup(node, [op.axis], [index], index)
            case GatherND():
                outer, count = others[0].rank - 1, dims.evaluate(others[0].shape[-1], {})
                return self._lookup(
                    node, [*range(count)], [(*index[:outer], i) for i in range(count)], (*[0] * count, *index[outer:])
                )
        raise AssertionError(f"{op.name} cannot be fused")

    def _pointwise(self, node: Node, index: Shape, given: Mapping[Value, Element]) -> Element:
        result = node.outputs[0]
        parts = tuple(given.get(x) or self.read(x, broadcast_index(index, x.shape, result.shape)) for x in node.inputs)
        assert isinstance(node.op, Op)
        if isinstance(node.op, Reinterpret):
            return parts[0]
        return Apply(held_as(result.dtype), node.op, parts, node)

    def _padded(self, op: Pad, x: Value, fill: Value, index: Shape) -> Element:
        inner, conditions = list(index), list[Dim]()
        for axis, (before, after, size) in enumerate(zip(op.before, op.after, x.shape, strict=True)):
            inner[axis] = i = index[axis] - before
            if op.mode == "constant":
                conditions += [*([i] if before != 0 else []), *([size - 1 - i] if after != 0 else [])]
            elif before != 0 or after != 0:
                inner[axis] = _folded_back(i, size, op.mode)
        body = self.read(x, tuple(inner))
        return Padded(body.dtype, tuple(conditions), body, self.read(fill, ())) if conditions else body

    def _lookup(self, node: Node, axes: list[int], places: list[Shape], index: Shape) -> Element:
        """x at `index`, where each of `axes` is instead read from one of `places` in the indices."""
        x, indices = node.inputs
        symbols = [Index(x.shape[axis]) for axis in axes]
        for axis, symbol in zip(axes, symbols, strict=True):
            index = replaced(index, axis, symbol.dim)
        body = self.read(x, index)
        self.tables.update(element.buffer for element in walk(body) if isinstance(element, Load))
        bounds = self._contents[indices].bounds if indices in self._contents else None
        if indices.data is not None:
            bounds = (indices.data.item(),) * 2
        for axis, symbol, place in zip(axes, symbols, places, strict=True):
            position = self.read(indices, place)
            if bounds and bounds[0] >= 0 and dims.at_least(x.shape[axis] - 1, bounds[1]):
                position = Apply(I64, Cast(I64), (position,), node)
            else:
                position = Checked(I64, position, x.shape[axis], node)
            body = Lookup(body.dtype, symbol, position, body)
        return body


def _store(place: Place, index: Shape, element: Element) -> Store:
    return Store(element.dtype, Load(element.dtype, place.buffer, place.layout.offset(index)), element)


def _sink(value: Value, store: Callable[[Shape], Store]) -> Sink:
    return Sink(value.shape, (0,) * value.rank, store)
