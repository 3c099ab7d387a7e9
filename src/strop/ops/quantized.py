"""Into and out of quantized types. Every other operator computes on the real numbers between the two."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Self

import numpy as np

from strop.ir.axes import Order, inverse
from strop.ir.dims import Shape, ceildiv
from strop.ir.graph import Role
from strop.ir.records import record
from strop.ir.types import F32, Array, DType, Quantization, TensorType, show_shape
from strop.ops.base import INTEGER, AlongAxes, Op, Rules, replaced


def check_quantization(rules: Rules, x: TensorType) -> TensorType:
    if (q := x.quantization) is None:
        return x
    rules.category(x, INTEGER, "a quantized tensor")
    if q.axis is None:
        rules.require(q.scale.shape == (), f"{q.scale.size} quantization scales need an axis")
        return x
    rules.axes(x, q.axis)
    wanted = replaced(x.shape, q.axis, ceildiv(x.shape[q.axis], q.block)) if q.block else (x.shape[q.axis],)
    rules.require(
        q.scale.shape == wanted, f"quantization scales must have shape {show_shape(wanted)}, got {list(q.scale.shape)}"
    )
    return x


def _scaled_axes(q: Quantization | None) -> Sequence[int]:
    return () if q is None or q.axis is None else (q.axis,)


@record
class Quantize(AlongAxes):
    dtype: DType
    quantization: Quantization
    role = Role.POINTWISE

    def infer(self, rules: Rules, x: TensorType) -> TensorType:
        rules.require(x.dtype == F32, f"the input must be float32, got {x.dtype.name}")
        return check_quantization(rules, TensorType(self.dtype, x.shape, self.quantization))

    def evaluate(self, x: Array) -> Array:
        return self.quantization.quantize(x, self.dtype)

    def working_axes(self, shape: Shape) -> Sequence[int]:
        return _scaled_axes(self.quantization)

    def on_source_axes(self, order: Order) -> Self:
        return replace(self, quantization=self.quantization.transposed(inverse(order)))


@record
class Dequantize(AlongAxes):
    quantization: Quantization
    role = Role.POINTWISE
    takes_quantized = True

    def infer(self, rules: Rules, x: TensorType) -> TensorType:
        rules.require(x.quantization == self.quantization, f"the input must be quantized with {self.quantization}")
        return TensorType(F32, x.shape)

    def evaluate(self, x: Array) -> Array:
        return self.quantization.dequantize(x)

    def working_axes(self, shape: Shape) -> Sequence[int]:
        return _scaled_axes(self.quantization)

    def on_source_axes(self, order: Order) -> Self:
        return replace(self, quantization=self.quantization.transposed(inverse(order)))


@record
class Reinterpret(AlongAxes):
    """The same integers under another quantization, or under none."""

    quantization: Quantization | None
    role = Role.POINTWISE
    takes_quantized = moves = True

    def infer(self, rules: Rules, x: TensorType) -> TensorType:
        return check_quantization(rules, TensorType(x.dtype, x.shape, self.quantization))

    def evaluate(self, x: Array) -> Array:
        return x

    def working_axes(self, shape: Shape) -> Sequence[int]:
        return _scaled_axes(self.quantization)

    def on_source_axes(self, order: Order) -> Self:
        return replace(self, quantization=self.quantization.transposed(inverse(order))) if self.quantization else self

    def folding_cost(self, size: int, *arrays: Array) -> int:
        return 0


@record
class Steps(Op):
    """What Quantize gives, less its zero point, as int16 or float32: x / scale, rounded, within `low` and `high`."""

    scale: float
    low: int
    high: int
    dtype: DType
    role = Role.POINTWISE

    def infer(self, rules: Rules, x: TensorType) -> TensorType:
        return TensorType(self.dtype, x.shape)

    def evaluate(self, x: Array) -> Array:
        return np.asarray(np.fmin(np.fmax(np.rint(x / F32.type(self.scale)), self.low), self.high), self.dtype)

    def working_axes(self, shape: Shape) -> Sequence[int]:
        return ()
