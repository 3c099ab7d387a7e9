"""Operators that combine the elements along axes. Reduced axes stay, with size 1."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Literal, Self

import numpy as np

from strop.ir.axes import Order, permuted
from strop.ir.dims import Shape
from strop.ir.graph import Role, Value
from strop.ir.records import record
from strop.ir.types import BOOL, F64, I64, Array, DType, TensorType, integer_range, is_float
from strop.ops.base import FLOAT, AlongAxes, Composite, Rules, replaced
from strop.ops.elementwise import FUNCTIONS, ORDERED
from strop.ops.indexing import Combine

if TYPE_CHECKING:
    from strop.builder import GraphBuilder


def identity(combine: Combine, dtype: DType) -> float:
    """The result of combining nothing."""
    Rules().category(TensorType(dtype, ()), FUNCTIONS[combine].accepts)
    if combine in ("add", "mul"):
        return int(combine == "mul")
    low, high = (-np.inf, np.inf) if is_float(dtype) else (0, 1) if dtype == BOOL else integer_range(dtype)
    return high if combine == "min" else low


def _ufunc(combine: Combine) -> Any:
    return FUNCTIONS[combine].numpy


def _precise(x: Array) -> Array:
    return x.astype(F64) if is_float(x.dtype) else x


@record
class Reduce(AlongAxes):
    combine: Combine
    axes: tuple[int, ...]
    role = Role.ANCHOR

    def infer(self, rules: Rules, x: TensorType) -> TensorType:
        rules.axes(x, *self.axes)
        rules.category(x, FUNCTIONS[self.combine].accepts)
        return x.with_shape(1 if axis in self.axes else size for axis, size in enumerate(x.shape))

    def evaluate(self, x: Array) -> Any:
        x = _precise(x)
        return _ufunc(self.combine).reduce(
            x, self.axes, x.dtype, keepdims=True, initial=identity(self.combine, x.dtype)
        )

    def working_axes(self, shape: Shape) -> Sequence[int]:
        return self.axes

    def on_source_axes(self, order: Order) -> Self:
        return replace(self, axes=tuple(sorted(permuted(order, self.axes))))


@record
class ArgReduce(AlongAxes):
    """The index of the first (or `last`) extreme element. NaN counts as the extreme."""

    combine: Literal["min", "max"]
    axis: int
    last: bool = False
    role = Role.ANCHOR

    def infer(self, rules: Rules, x: TensorType) -> TensorType:
        rules.axes(x, self.axis)
        rules.category(x, ORDERED)
        rules.at_least(x.shape[self.axis], 1, "the size of the axis")
        return TensorType(I64, replaced(x.shape, self.axis, 1))

    def evaluate(self, x: Array) -> Any:
        find = np.argmax if self.combine == "max" else np.argmin
        if self.last:
            return x.shape[self.axis] - 1 - find(np.flip(x, self.axis), self.axis, keepdims=True)
        return find(x, self.axis, keepdims=True)

    def working_axes(self, shape: Shape) -> Sequence[int]:
        return (self.axis,)

    def on_source_axes(self, order: Order) -> Self:
        return replace(self, axis=order[self.axis])


@record
class Cumulate(AlongAxes):
    """Running totals, each including its own element."""

    combine: Combine
    axis: int
    role = Role.ANCHOR

    def infer(self, rules: Rules, x: TensorType) -> TensorType:
        rules.axes(x, self.axis)
        rules.category(x, FUNCTIONS[self.combine].accepts)
        return x

    def evaluate(self, x: Array) -> Any:
        return _ufunc(self.combine).accumulate(x, self.axis, x.dtype)

    def working_axes(self, shape: Shape) -> Sequence[int]:
        return (self.axis,)

    def on_source_axes(self, order: Order) -> Self:
        return replace(self, axis=order[self.axis])


@record
class Softmax(AlongAxes):
    axis: int
    role = Role.ANCHOR

    def infer(self, rules: Rules, x: TensorType) -> TensorType:
        rules.axes(x, self.axis)
        rules.category(x, FLOAT)
        return x

    def evaluate(self, x: Array) -> Any:
        powers = np.exp(_precise(x) - x.max(self.axis, keepdims=True, initial=-np.inf))
        return powers / powers.sum(self.axis, keepdims=True)

    def working_axes(self, shape: Shape) -> Sequence[int]:
        return (self.axis,)

    def on_source_axes(self, order: Order) -> Self:
        return replace(self, axis=order[self.axis])


@record
class LogSoftmax(Composite, AlongAxes):
    """The peak's own 1 stays out of the sum, where it would swallow the small terms."""

    axis: int
    role = Role.ANCHOR

    def infer(self, rules: Rules, x: TensorType) -> TensorType:
        return Softmax(self.axis).infer(rules, x)

    def evaluate(self, x: Array) -> Any:
        shifted = _precise(x) - x.max(self.axis, keepdims=True, initial=-np.inf)
        ties = (shifted == 0).sum(self.axis, keepdims=True) - 1
        return shifted - np.log1p(np.where(shifted == 0, 0, np.exp(shifted)).sum(self.axis, keepdims=True) + ties)

    def expand(self, b: GraphBuilder, x: Value) -> Value:
        shifted = x - b.reduce("max", x, self.axis, keep=True)
        peaks = b.map("equal", shifted, 0)
        ties = b.sum(b.cast(peaks, shifted.dtype), self.axis, keep=True) - 1
        rest = b.sum(b.where(peaks, 0, b.map("exp", shifted)), self.axis, keep=True)
        return shifted - b.map("log1p", rest + ties)

    def working_axes(self, shape: Shape) -> Sequence[int]:
        return (self.axis,)

    def on_source_axes(self, order: Order) -> Self:
        return replace(self, axis=order[self.axis])


@record
class Normalize(Composite, AlongAxes):
    """x / sqrt(mean(x²) + epsilon), after taking away the mean if `centre`: layer, RMS, instance and group norms."""

    axes: tuple[int, ...]
    epsilon: float
    centre: bool = True
    role = Role.ANCHOR

    def infer(self, rules: Rules, x: TensorType) -> TensorType:
        rules.axes(x, *self.axes)
        rules.category(x, FLOAT)
        return x

    def evaluate(self, x: Array) -> Any:
        x = _precise(x)
        count = np.prod([x.shape[axis] for axis in self.axes])
        if self.centre:
            x = x - x.sum(self.axes, keepdims=True) / count
        return x / np.sqrt((x * x).sum(self.axes, keepdims=True) / count + self.epsilon)

    def expand(self, b: GraphBuilder, x: Value) -> Value:
        y = b.widened(x)
        y = y - b.reduce("mean", y, self.axes, keep=True) if self.centre else y
        mean_square = b.reduce("mean", y * y, self.axes, keep=True)
        return b.restore_type(y / b.map("sqrt", mean_square + self.epsilon), x.dtype)

    def working_axes(self, shape: Shape) -> Sequence[int]:
        return self.axes

    def on_source_axes(self, order: Order) -> Self:
        return replace(self, axes=tuple(sorted(permuted(order, self.axes))))
