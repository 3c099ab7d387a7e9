"""Follows the rows of a batch through a graph, to prove that none of them depends on another.

Trying some inputs would not do: a scale that is taken from the whole batch, say, shows only on unusual data.
"""

from collections.abc import Sequence
from dataclasses import replace

from strop.ir.dims import Dim, Shape, divides, product, symbols
from strop.ir.graph import Graph, Node, Value
from strop.ir.records import record
from strop.ops.base import Op
from strop.ops.control import If, Loop
from strop.ops.elementwise import Elementwise
from strop.ops.indexing import Gather, GatherElements
from strop.ops.linear import MatMul
from strop.ops.movement import Concat, Expand, Reshape, Slice, Transpose


@record
class Rows:
    """Index i of `axis` belongs to row i // run % batch. A tensor that all rows share has None instead."""

    axis: int
    run: Dim = 1


class _Mixes(Exception):
    """The node may let a row see other rows, their number, or its own place among them."""


def _require(condition: object) -> None:
    if not condition:
        raise _Mixes


class Tracer:
    """After `trace`, `mixer` names the first node that may mix rows, if there is one."""

    def __init__(self, batch: Dim) -> None:
        self._batch = batch
        self.mixer: str | None = None

    def trace(self, graph: Graph, parameters: Sequence[Rows | None]) -> list[Rows | None]:
        """Where the rows are in each result."""
        where = dict(zip(graph.parameters, parameters, strict=True))
        for node in graph.nodes:
            rows = [where.get(value) for value in node.inputs]
            if not any(rows) and node.symbols.isdisjoint(symbols(self._batch)):
                continue
            try:
                results = self._control(node, rows) if node.op.graphs else [self.operator(node, rows)]
                _require(all(map(self._only_counts_rows, node.outputs, results)))
            except _Mixes:
                self.mixer = self.mixer or node.source
                results = [_likely(node, rows, value) for value in node.outputs]
            where.update(zip(node.outputs, results, strict=True))
        return [where.get(value) for value in graph.results]

    def _free(self, *dims: Dim) -> bool:
        return symbols(*dims).isdisjoint(symbols(self._batch))

    def _only_counts_rows(self, value: Value, rows: Rows | None) -> bool:
        """Whether every row has its part of the tensor, of the same shape in a batch of any size."""
        if rows and not divides(rows.run * self._batch, value.shape[rows.axis]):
            return False
        return self._free(*(x // self._batch if rows and at == rows.axis else x for at, x in enumerate(value.shape)))

    def operator(self, node: Node, rows: list[Rows | None]) -> Rows | None:
        """Where the rows are in a node's result. A subclass may know more operators."""
        op, x = node.op, rows[0] if rows else None
        _require(isinstance(op, Reshape | Expand | Slice) or self._free(*op.dims()))
        match op:
            case Elementwise():
                return _lined_up(node, rows)
            case Concat() | GatherElements():
                return _spared(_lined_up(node, rows), op.axis)
            case MatMul():
                return _multiplied(node, rows)
            case Gather() if rows[1] and not x:
                return replace(rows[1], axis=op.axis + rows[1].axis)
            case Expand() if not x:  # a start state or a mask, repeated for each row
                axes = [at for at, size in enumerate(op.shape) if not self._free(size)]
                _require(axes and op.shape[axes[0]] == self._batch)
                return Rows(axes[0])
        if x is None or any(rows[1:]):
            raise _Mixes
        return self._of_one(node, x)

    def _of_one(self, node: Node, x: Rows) -> Rows:
        """For a node whose first input alone has rows."""
        op, shape = node.op, node.inputs[0].shape
        match op:
            case Reshape() if op.shape[: x.axis + 1] == shape[: x.axis + 1]:
                pass
            case Reshape():
                return self._reshaped(x.run * product(shape[x.axis + 1 :]), op.shape)
            case Transpose():
                return replace(x, axis=op.order.index(x.axis))
            case Gather():
                return replace(_spared(x, op.axis), axis=x.axis + (node.inputs[1].rank - 1) * (x.axis > op.axis))
            case Slice() if not self._free(*op.starts, *op.steps):
                raise _Mixes
            case _:
                assert isinstance(op, Op)
                _spared(x, *op.working_axes(shape))
        return x

    def _reshaped(self, stride: Dim, shape: Shape) -> Rows:
        """The axis that holds the rows, which lie `stride` elements apart."""
        for axis, size in enumerate(shape):
            inner = product(shape[axis + 1 :])
            if divides(inner, stride) and divides(stride // inner * self._batch, size):
                return Rows(axis, stride // inner)
        raise _Mixes

    def _control(self, node: Node, rows: list[Rows | None]) -> list[Rows | None]:
        """Every row must take the same way."""
        op, (condition, *arguments) = node.op, rows
        _require(not condition and self._free(*(x for x in op.dims() if isinstance(op, Loop))))
        if isinstance(op, If):
            results = self.trace(op.then, arguments)
            _require(results == self.trace(op.otherwise, arguments))
            return results
        assert isinstance(op, Loop)
        condition, *results = self.trace(op.body, arguments)
        carried, stacked = results[: op.carried], results[op.carried :]
        _require(not condition and carried == arguments[: op.carried])
        return [*carried, *(x and replace(x, axis=x.axis + 1) for x in stacked)]


def _spared(rows: Rows, *axes: int) -> Rows:
    _require(rows.axis not in axes)
    return rows


def _lined_up(node: Node, rows: list[Rows | None], *, check_shared: bool = True) -> Rows:
    """The place of the rows, on which all inputs must agree once they are broadcast."""
    rank, inputs = node.outputs[0].rank, list(zip(node.inputs, rows, strict=True))
    places = {replace(x, axis=x.axis + rank - value.rank) for value, x in inputs if x}
    _require(len(places) == 1)
    (place,) = places
    _require(not check_shared or all(x or _uniform(value, place.axis + value.rank - rank) for value, x in inputs))
    return place


def _multiplied(node: Node, rows: list[Rows | None]) -> Rows:
    """The rows may be those of the first matrix, the columns of the second, or lie along a leading axis."""
    a, b = (x and x.axis - value.rank for value, x in zip(node.inputs, rows, strict=True))
    _require(a != -1 and b != -2)
    return _lined_up(node, rows, check_shared=a != -2 and b != -1)


def _uniform(value: Value, axis: int) -> bool:
    """Whether a shared tensor is the same for every row."""
    if axis < 0 or value.shape[axis] == 1:
        return True
    if value.data is not None:
        return value.data.size > 0 and bool((value.data == value.data.take([0], axis)).all())
    return isinstance(value.op, Expand) and _uniform(value.operands[0], axis)


def _likely(node: Node, rows: list[Rows | None], result: Value) -> Rows | None:
    """Where rows stay although they mix, as in a softmax over the batch."""
    for value, x in zip(node.inputs, rows, strict=True):
        if x and value.shape == result.shape and not isinstance(node.op, MatMul):
            return x
    return None
