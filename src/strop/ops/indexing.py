"""Operators that take positions from data. A negative index counts from the end; one out of range is an error."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Literal, Self

import numpy as np

from strop.errors import InputError
from strop.ir.axes import Order
from strop.ir.dims import Dim, Shape, positive
from strop.ir.graph import Node
from strop.ir.records import record
from strop.ir.types import I64, Array, TensorType
from strop.ops.base import INTEGER, AlongAxes, Op, Rules, replaced
from strop.ops.elementwise import FUNCTIONS, ORDERED

BAD_INDEX = "an index is out of range: {}, for an axis of size {}"
_MOST_TRACED = 200  # values, so that a deep graph of gathers takes linear time
Combine = Literal["add", "mul", "min", "max"]


class BadIndex(InputError):
    """An index from data lies outside its axis."""


def origin_of_indices(node: Node) -> str:
    """The end of the message for a bad index, which names the inputs that the node's indices are computed from."""
    traced = [node.inputs[1]]
    seen = set(traced)
    for value in traced:
        if len(traced) < _MOST_TRACED:
            traced += [x for x in dict.fromkeys(value.operands) if x not in seen]
            seen.update(value.operands)
    names = [repr(x.name) for x in traced if x.node is None and x.data is None and x.name]
    return f". The indices come from {', '.join(names)}" if names else ""


def _checked(indices: Array, size: int) -> Array:
    if (outside := (indices < -size) | (indices >= size)).any():
        raise BadIndex(BAD_INDEX.format(indices[outside].flat[0], size))
    return indices.astype(I64)


def _check_indices(rules: Rules, indices: TensorType, *sizes: Dim) -> None:
    rules.category(indices, INTEGER, "indices")
    for size in sizes:
        rules.guard(size - positive(indices.size), False, "an empty axis cannot be indexed")


def _coordinate_count(rules: Rules, x: TensorType, indices: TensorType) -> int:
    count = indices.shape[-1] if indices.rank else None
    rules.require(isinstance(count, int) and count <= x.rank, f"indices {indices} do not hold coordinates of {x}")
    assert isinstance(count, int)
    _check_indices(rules, indices, *x.shape[:count])
    return count


def _rows(x: Array, indices: Array) -> tuple[Array, Array]:
    """x with the indexed axes flattened, and the position that each coordinate means there."""
    count = indices.shape[-1]
    positions = np.zeros(indices.shape[:-1], I64)
    for axis, size in enumerate(x.shape[:count]):
        positions = positions * size + _checked(indices[..., axis], size) % max(size, 1)
    return x.reshape(int(np.prod(x.shape[:count])), *x.shape[count:]), positions


@record
class Gather(AlongAxes):
    """As `numpy.take`."""

    axis: int
    moves = True

    def infer(self, rules: Rules, x: TensorType, indices: TensorType) -> TensorType:
        rules.axes(x, self.axis)
        _check_indices(rules, indices, x.shape[self.axis])
        return x.with_shape(replaced(x.shape, self.axis, *indices.shape))

    def evaluate(self, x: Array, indices: Array) -> Array:
        return x.take(_checked(indices, x.shape[self.axis]), self.axis)

    def working_axes(self, shape: Shape) -> Sequence[int]:
        return (self.axis,)

    def on_source_axes(self, order: Order) -> Self:
        return replace(self, axis=order[self.axis])

    def folding_cost(self, size: int, *arrays: Array) -> int:
        return max(size, arrays[1].size)


@record
class GatherElements(Op):
    """result[i, j, k] = x[i, indices[i, j, k], k] for axis 1."""

    axis: int
    moves = True

    def infer(self, rules: Rules, x: TensorType, indices: TensorType) -> TensorType:
        rules.axes(x, self.axis)
        rules.require(x.rank == indices.rank, f"indices {indices} must have the rank of {x}")
        _check_indices(rules, indices, x.shape[self.axis])
        for axis, (size, count) in enumerate(zip(x.shape, indices.shape, strict=True)):
            if axis != self.axis:
                rules.at_least(size, count, f"axis {axis} of the data")
        return x.with_shape(indices.shape)

    def evaluate(self, x: Array, indices: Array) -> Array:
        corner = x[tuple(slice(None if axis == self.axis else size) for axis, size in enumerate(indices.shape))]
        return np.take_along_axis(corner, _checked(indices, x.shape[self.axis]), self.axis)

    def folding_cost(self, size: int, *arrays: Array) -> int:
        return max(size, arrays[1].size)


@record
class GatherND(Op):
    """The last axis of the indices holds coordinates in the leading axes of x."""

    moves = True

    def infer(self, rules: Rules, x: TensorType, indices: TensorType) -> TensorType:
        return x.with_shape(indices.shape[:-1] + x.shape[_coordinate_count(rules, x, indices) :])

    def evaluate(self, x: Array, indices: Array) -> Array:
        rows, positions = _rows(x, indices)
        return rows.take(positions, 0)

    def folding_cost(self, size: int, *arrays: Array) -> int:
        return max(size, arrays[1].size)


@record
class ScatterND(Op):
    """x with updates stored (or combined) where GatherND would read them, in order: the last one wins."""

    combine: Combine | None = None

    def infer(self, rules: Rules, x: TensorType, indices: TensorType, updates: TensorType) -> TensorType:
        rules.same_dtype(x, updates)
        rules.category(x, FUNCTIONS[self.combine].accepts if self.combine else ORDERED)
        shape = indices.shape[:-1] + x.shape[_coordinate_count(rules, x, indices) :]
        rules.require(len(shape) == updates.rank, f"updates {updates} do not suit indices {indices} into {x}")
        for a, b in zip(shape, updates.shape, strict=True):
            rules.equal(a, b, "the sizes of the updates and of their places")
        return x

    def evaluate(self, x: Array, indices: Array, updates: Array) -> Array:
        rows, positions = _rows(x.copy(), indices)
        updates = updates.reshape(positions.size, *rows.shape[1:])
        if self.combine:
            FUNCTIONS[self.combine].numpy.at(rows, positions.ravel(), updates)  # type: ignore[attr-defined]
        else:
            rows[positions.ravel()] = updates
        return rows.reshape(x.shape)

    def folding_cost(self, size: int, *arrays: Array) -> int:
        return 4 * super().folding_cost(size, *arrays)
