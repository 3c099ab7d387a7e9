"""Means, average pools, activations and random numbers, each whole until a pass expands it."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from strop.ir.dims import Dim, Shape, product
from strop.ir.graph import Value
from strop.ir.records import record
from strop.ir.types import F32, F64, U64, Array, DType, TensorType, float_info, is_float
from strop.ops.base import FLOAT, Composite, Rules, ints
from strop.ops.elementwise import Elementwise
from strop.ops.reduction import Reduce
from strop.ops.spatial import Pool, Window

if TYPE_CHECKING:
    from strop.builder import GraphBuilder

KEY_STEP = 0x9E3779B97F4A7C15  # what a random key gains with each number that is drawn
_MIXERS = ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB))


@record
class Activation(Composite, Elementwise):
    """A leaky ReLU has its slope as a second input."""

    function: Literal["hard_swish", "elu", "leaky_relu"]

    @property
    def name(self) -> str:
        return self.function

    def infer(self, rules: Rules, *inputs: TensorType) -> TensorType:
        rules.same_dtype(*inputs)
        rules.category(inputs[0], FLOAT)
        return inputs[0].with_shape(rules.broadcast(*(x.shape for x in inputs)))

    def evaluate(self, x: Array, *slope: Array) -> Any:
        if self.function == "hard_swish":
            return x * np.clip(x / 6 + 0.5, 0, 1)
        return np.where(x < 0, x * slope[0] if slope else np.expm1(x), x)

    def expand(self, b: GraphBuilder, x: Value, *slope: Value) -> Value:
        if self.function == "hard_swish":
            return x * b.hard_sigmoid(x)
        return b.where(x < 0, x * slope[0] if slope else b.map("expm1", x), x)


@record
class Mean(Composite, Reduce):
    """A kind of Reduce, so that the rules about a reduction's axes hold for it."""

    combine: Literal["mean"]  # type: ignore[assignment]

    def infer(self, rules: Rules, x: TensorType) -> TensorType:
        return Reduce("add", self.axes).infer(rules, x)

    def evaluate(self, x: Array) -> Any:
        return x.sum(self.axes, F64, keepdims=True) / math.prod(x.shape[axis] for axis in self.axes)

    def expand(self, b: GraphBuilder, x: Value) -> Value:
        total = b.sum(b.widened(x), self.axes, keep=True)
        return b.restore_type(total / product(x.shape[axis] for axis in self.axes), x.dtype)


@record
class AveragePool(Composite, Pool):
    """`uncounted` is how much of each window's padding, from its outer ends, stays out of the divisor.

    The rest counts as zeros. So this is a kind of Pool: a rule may move a Pad of zeros into its windows.
    """

    combine: Literal["mean"]  # type: ignore[assignment]
    uncounted: tuple[tuple[Dim, Dim], ...]

    @staticmethod
    def counting(windows: Sequence[Window], counted: Sequence[tuple[Dim, Dim]]) -> AveragePool:
        """From how much of each window's padding, before and after, does count."""
        pairs = zip(windows, counted, strict=True)
        return AveragePool("mean", tuple(windows), tuple((w.before - x, w.after - y) for w, (x, y) in pairs))

    @property
    def counts_all_padding(self) -> bool:
        return all(sides == (0, 0) for sides in self.uncounted)

    @property
    def counts_no_padding(self) -> bool:
        return self.uncounted == tuple((w.before, w.after) for w in self.windows)

    def evaluate(self, x: Array) -> Array:
        counted, bare = np.ones((1, *x.shape[1:-1], 1), F64), []
        for axis, (w, (first, last)) in enumerate(zip(self.windows, self.uncounted, strict=True), 1):
            widths = [(0, 0)] * x.ndim
            widths[axis] = ints([w.before - first, w.after - last])  # type: ignore[assignment]
            counted = np.pad(counted, widths, constant_values=1)
            bare.append(Window(w.size, w.stride, w.dilation, first, last))
        return Pool("add", self.windows).evaluate(x) / Pool("add", tuple(bare)).evaluate(counted)

    def expand(self, b: GraphBuilder, x: Value) -> Value:
        total = b.pool("add", b.widened(x), self.windows)
        counts = []
        for axis, (w, (first, last)) in enumerate(zip(self.windows, self.uncounted, strict=True), 1):
            if (first, last) == (0, 0):
                counts.append(b.tensor(w.size, total.dtype))
                continue
            taps = b.iota(total.shape[axis])[:, None] * w.stride + b.iota(w.size) * w.dilation - w.before
            inside = b.cast((taps >= first - w.before) & (taps < x.shape[axis] + w.after - last), total.dtype)
            counts.append(b.along(b.sum(inside, 1), axis, x.rank))
        count = functools.reduce(Value.__mul__, counts)
        return b.restore_type(total / count, x.dtype)


@record
class Random(Composite):
    """Floats that are uniform in [0, 1), or normal with mean 0 and variance 1. The input is a uint64 key.

    They are SplitMix64's hash of a counter: integer arithmetic that every back end runs alike. `seed` is what the key
    started from, if the model says so; it serves only the writers.
    """

    distribution: Literal["uniform", "normal"]
    shape: Shape
    dtype: DType
    seed: int | None = None

    @property
    def draws(self) -> Dim:
        """By how many steps the key must move on."""
        return product(self.shape) * (2 if self.distribution == "normal" else 1)

    def infer(self, rules: Rules, key: TensorType) -> TensorType:
        rules.require(is_float(self.dtype), f"random numbers must be floats, got {self.dtype.name}")
        return TensorType(self.dtype, self.shape)

    def evaluate(self, key: Array) -> Any:
        shape, (draws,) = ints(self.shape), ints([self.draws])
        z = np.arange(draws, dtype=U64) * U64.type(KEY_STEP) + key
        for shift, factor in _MIXERS:
            z = (z ^ (z >> shift)) * U64.type(factor)
        bits = float_info(self._drawn_type).nmant + 1
        uniform = ((z ^ (z >> 31)) >> (64 - bits)) * 2.0**-bits
        if self.distribution == "uniform":
            return uniform.reshape(shape)
        first, second = uniform.reshape(2, *shape)
        return np.sqrt(-2 * np.log(1 - first)) * np.cos(2 * np.pi * second)

    @property
    def _drawn_type(self) -> DType:
        return self.dtype if self.distribution == "uniform" or self.dtype == F64 else F32

    def expand(self, b: GraphBuilder, key: Value) -> Value:
        first = self._uniform(b, key)
        if self.distribution == "uniform":
            return first
        second = self._uniform(b, key + b.tensor(product(self.shape), U64) * KEY_STEP)
        radius = b.map("sqrt", b.map("log", 1 - first) * -2)  # the Box-Muller transform
        return b.cast(radius * b.map("cos", second * (2 * math.pi)), self.dtype)

    def _uniform(self, b: GraphBuilder, key: Value) -> Value:
        z = b.reshape(b.iota(product(self.shape), U64), self.shape) * KEY_STEP + key
        for shift, factor in _MIXERS:
            z = (z ^ (z >> shift)) * factor
        bits = float_info(self._drawn_type).nmant + 1
        whole = b.cast((z ^ (z >> 31)) >> (64 - bits), "int64" if bits > 24 else "int32")
        return b.cast(b.cast(whole, F64 if bits > 24 else F32) * 2.0**-bits, self._drawn_type)
