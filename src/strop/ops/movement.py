"""Operators that rearrange elements by their positions alone."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Literal, Self

import numpy as np

from strop.ir.axes import Order, inverse, permuted
from strop.ir.dims import Shape, positive, product, total
from strop.ir.records import record
from strop.ir.types import Array, TensorType, show_shape
from strop.ops.base import AlongAxes, Op, Rules, ints, replaced

PadMode = Literal["constant", "edge", "reflect", "symmetric", "wrap"]


@record
class View(Op):
    """Each element of the result is one element of the only input."""

    moves = True


def _slots(shape: Shape) -> str:
    return show_shape("{}" for _ in shape)


@record
class Reshape(View):
    shape: Shape

    def infer(self, rules: Rules, x: TensorType) -> TensorType:
        message = f"cannot reshape {_slots(x.shape)} to {_slots(self.shape)}"
        rules.guard(x.size - product(self.shape), True, message, *x.shape, *self.shape)
        return x.with_shape(self.shape)

    def evaluate(self, x: Array) -> Array:
        return x.reshape(ints(self.shape))

    def folding_cost(self, size: int, *arrays: Array) -> int:
        return 0 if arrays[0].flags.c_contiguous else size


@record
class Transpose(View):
    order: tuple[int, ...]

    def infer(self, rules: Rules, x: TensorType) -> TensorType:
        rules.require(sorted(self.order) == [*range(x.rank)], f"{list(self.order)} is not an order of {x.rank} axes")
        return x.with_shape(x.shape[axis] for axis in self.order)

    def evaluate(self, x: Array) -> Array:
        return x.transpose(self.order)

    def folding_cost(self, size: int, *arrays: Array) -> int:
        return 0


@record
class Expand(View, AlongAxes):
    """Repeats axes of size 1. The rank stays."""

    shape: Shape

    def infer(self, rules: Rules, x: TensorType) -> TensorType:
        rules.require(len(self.shape) == x.rank, f"cannot broadcast {show_shape(x.shape)} to {show_shape(self.shape)}")
        for size, target in zip(x.shape, self.shape, strict=True):
            rules.stretches(size, target)
        return x.with_shape(self.shape)

    def evaluate(self, x: Array) -> Array:
        return np.broadcast_to(x, ints(self.shape))

    def working_axes(self, shape: Shape) -> Sequence[int]:
        return [axis for axis, size in enumerate(shape) if size != self.shape[axis]]

    def on_source_axes(self, order: Order) -> Self:
        return replace(self, shape=permuted(self.shape, inverse(order)))


@record
class Slice(View, AlongAxes):
    """result[i] = x[starts + steps × i]. Nothing is clamped or counted from the end."""

    starts: Shape
    steps: Shape
    shape: Shape

    def infer(self, rules: Rules, x: TensorType) -> TensorType:
        rules.require(len(self.starts) == len(self.steps) == len(self.shape) == x.rank, "a slice must cover every axis")
        for start, step, count, size in zip(self.starts, self.steps, self.shape, x.shape, strict=True):
            if (start, step, count) != (0, 1, size):
                message = "a slice of {} elements from index {} does not fit an axis of size {}"
                for end in (start, start + step * (count - 1)):
                    for room in (end, size - 1 - end):
                        rules.guard(room * positive(count), False, message, count, start, size)
        return x.with_shape(self.shape)

    def evaluate(self, x: Array) -> Array:
        spans = zip(ints(self.starts), ints(self.steps), ints(self.shape), strict=True)
        for axis, (start, step, count) in enumerate(spans):
            if step:
                x = x[(slice(None),) * axis + (slice(start, None, step),)][(slice(None),) * axis + (slice(count),)]
            else:
                x = x.take([start] * count, axis)
        return x

    def working_axes(self, shape: Shape) -> Sequence[int]:
        spans = zip(self.starts, self.steps, self.shape, strict=True)
        return [axis for axis, span in enumerate(spans) if span != (0, 1, shape[axis])]

    def on_source_axes(self, order: Order) -> Self:
        starts, steps, shape = (permuted(x, inverse(order)) for x in (self.starts, self.steps, self.shape))
        return replace(self, starts=starts, steps=steps, shape=shape)

    def folding_cost(self, size: int, *arrays: Array) -> int:
        return 0


@record
class Concat(Op):
    axis: int
    moves = True

    def infer(self, rules: Rules, *parts: TensorType) -> TensorType:
        rules.require(parts, "there is nothing to concatenate")
        rules.same_dtype(*parts)
        rules.axes(parts[0], self.axis)
        shape = replaced(parts[0].shape, self.axis, 0)
        for part in parts[1:]:
            rules.require(part.rank == len(shape), f"cannot concatenate {parts[0]} and {part}")
            others = replaced(part.shape, self.axis, 0)
            shape = tuple(rules.equal(a, b, "the axes that are not joined") for a, b in zip(shape, others, strict=True))
        return parts[0].with_shape(replaced(shape, self.axis, total(part.shape[self.axis] for part in parts)))

    def evaluate(self, *parts: Array) -> Array:
        return np.concatenate(parts, self.axis)

    def working_axes(self, shape: Shape) -> Sequence[int]:
        return (self.axis,)

    def on_source_axes(self, order: Order) -> Self:
        return replace(self, axis=order[self.axis])


@record
class Pad(AlongAxes):
    """Pads as `numpy.pad` does; the second input is the scalar that the constant mode uses."""

    before: Shape
    after: Shape
    mode: PadMode = "constant"
    moves = True

    def infer(self, rules: Rules, x: TensorType, fill: TensorType) -> TensorType:
        rules.same_dtype(x, fill)
        rules.require(fill.rank == 0, "the padding value must be a scalar")
        rules.require(len(self.before) == len(self.after) == x.rank, f"padding must cover all {x.rank} axes")
        for before, after, size in zip(self.before, self.after, x.shape, strict=True):
            rules.at_least(before, 0, "padding")
            rules.at_least(after, 0, "padding")
            if self.mode != "constant":
                rules.at_least(size, positive(before + after), "the size of a padded axis")
        return x.with_shape(map(total, zip(self.before, x.shape, self.after, strict=True)))

    def evaluate(self, x: Array, fill: Array) -> Array:
        widths = list(zip(ints(self.before), ints(self.after), strict=True))
        if self.mode != "constant":
            return np.pad(x, widths, self.mode) if widths else x
        result = np.full([a + size + b for (a, b), size in zip(widths, x.shape, strict=True)], fill, x.dtype)
        result[tuple(slice(a, a + size) for (a, _), size in zip(widths, x.shape, strict=True))] = x
        return result

    def working_axes(self, shape: Shape) -> Sequence[int]:
        return [axis for axis in range(len(shape)) if (self.before[axis], self.after[axis]) != (0, 0)]

    def on_source_axes(self, order: Order) -> Self:
        back = inverse(order)
        return replace(self, before=permuted(self.before, back), after=permuted(self.after, back))
