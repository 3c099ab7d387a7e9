"""Builder methods that compute: elementwise functions, reductions, products, convolution and pooling."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from numbers import Real
from typing import Literal, TypeAlias

import numpy as np
import numpy.typing as npt

from strop.builder.core import Operand
from strop.builder.movement import Movement, axes_of, axis_of
from strop.builder.windows import whole
from strop.ir.dims import Dim
from strop.ir.graph import Value
from strop.ir.types import BOOL, F32, Quantization, is_float
from strop.ops.base import Composite
from strop.ops.composites import Activation, AveragePool, Mean
from strop.ops.elementwise import Bitcast, Map, Require, Where
from strop.ops.indexing import Combine
from strop.ops.linear import MatMul
from strop.ops.quantized import Dequantize, Quantize, Reinterpret
from strop.ops.reduction import ArgReduce, Cumulate, Normalize, Reduce, Softmax, identity
from strop.ops.spatial import Conv, ConvTranspose, Pool, Resize, Sampling, Window

Axes: TypeAlias = int | Iterable[int] | None


class Arithmetic(Movement):
    def map(self, function: str, *operands: Operand) -> Value:
        """An elementwise function by name, such as "exp", "tanh", "max" or "equal"."""
        return self.add(Map(function), *self._operands(*operands))

    def where(self, condition: Operand, a: Operand, b: Operand) -> Value:
        return self.add(Where(), self.tensor(condition, BOOL), *self._operands(a, b))

    def require(self, x: Value, ok: Value, message: str) -> Value:
        """x, broadcast with `ok`; using it where `ok` is false fails the run with an InputError."""
        return self.add(Require(message), x, ok)

    def bitcast(self, x: Value, dtype: npt.DTypeLike) -> Value:
        return x if x.dtype == dtype else self.add(Bitcast(np.dtype(dtype)), x)

    def quantize(self, x: Value, dtype: npt.DTypeLike, quantization: Quantization) -> Value:
        if x.dtype == dtype and x.quantization == quantization:
            return x
        return self.add(Quantize(np.dtype(dtype), quantization), self.cast(self.dequantize(x), F32))

    def dequantize(self, x: Value) -> Value:
        """The real values; a tensor that is not quantized stays as it is."""
        return self.add(Dequantize(x.quantization), x) if x.quantization else x

    def reinterpret(self, x: Value, quantization: Quantization | None) -> Value:
        """The same stored integers under another quantization, or under none."""
        return x if x.quantization == quantization else self.add(Reinterpret(quantization), x)

    def clip(self, x: Value, low: Operand | None = None, high: Operand | None = None) -> Value:
        x = x if low is None else self.map("max", x, low)
        return x if high is None else self.map("min", x, high)

    def _on_floats(self, op: Composite, x: Value, *others: Value) -> Value:
        """Formats and kernels have these composites only for real numbers, so for integers they are expanded."""
        x = self.dequantize(x)
        return self.composite(op, x, *others) if is_float(x.dtype) else op.expand(self, x, *others)  # type: ignore[arg-type]

    def relu(self, x: Value) -> Value:
        return self.clip(x, 0)

    def leaky_relu(self, x: Value, slope: Operand) -> Value:
        return self._on_floats(Activation("leaky_relu"), *self._operands(x, slope))

    def hard_sigmoid(self, x: Value, slope: float = 1 / 6, offset: float = 0.5) -> Value:
        return self.clip(x * slope + offset, 0, 1)

    def hard_swish(self, x: Value) -> Value:
        return self._on_floats(Activation("hard_swish"), self.tensor(x))

    def elu(self, x: Value, alpha: float = 1.0) -> Value:
        if isinstance(alpha, Real) and alpha == 1:
            return self._on_floats(Activation("elu"), self.tensor(x))
        return self.where(x < 0, self.map("expm1", x) * alpha, x)

    def softplus(self, x: Value) -> Value:
        return self.relu(x) + self.map("log1p", self.map("exp", -abs(x)))

    def gelu(self, x: Value, *, approximate: bool = False) -> Value:
        if not approximate:
            return self.map("gelu", x)
        scale = 2 * math.sqrt(2 / math.pi)  # (1 + tanh(y)) / 2 is sigmoid(2y)
        return x * self.map("sigmoid", x * (x * x * (scale * 0.044715) + scale))

    def _kept(self, x: Value, axes: Sequence[int], keep: bool) -> Value:
        return x if keep else self.squeeze(x, axes)

    def reduce(self, combine: Combine | Literal["mean"], x: Value, axes: Axes = None, *, keep: bool = False) -> Value:
        """ "add", "mul", "min" or "max" over `axes` (all, by default); `keep` leaves them with size 1."""
        axes = axes_of(axes, x.rank)
        op = Mean(combine, axes) if combine == "mean" else Reduce(combine, axes)
        return self._kept(self.add(op, x), axes, keep) if axes else x

    def sum(self, x: Value, axes: Axes = None, *, keep: bool = False) -> Value:
        return self.reduce("add", x, axes, keep=keep)

    def mean(self, x: Value, axes: Axes = None, *, keep: bool = False) -> Value:
        x, axes = self.dequantize(x), axes_of(axes, x.rank)
        return self._kept(self._on_floats(Mean("mean", axes), x), axes, keep) if axes else x

    def arg_reduce(
        self, combine: Literal["min", "max"], x: Value, axis: int, *, keep: bool = False, last: bool = False
    ) -> Value:
        axis = axis_of(axis, x.rank)
        return self._kept(self.add(ArgReduce(combine, axis, last), x), [axis], keep)

    def cumulate(
        self, combine: Combine, x: Value, axis: int, *, exclusive: bool = False, reverse: bool = False
    ) -> Value:
        x, axis = self.dequantize(x), axis_of(axis, x.rank)
        if reverse:
            return self.flip(self.cumulate(combine, self.flip(x, axis), axis, exclusive=exclusive), axis)
        if exclusive:
            first = [int(i == axis) for i in range(x.rank)]
            x = self.narrow(self.pad(x, first, [0] * x.rank, fill=identity(combine, x.dtype)), axis, 0, x.shape[axis])
        return self.add(Cumulate(combine, axis), x)

    def softmax(self, x: Value, axis: int = -1) -> Value:
        return self.add(Softmax(axis_of(axis, x.rank)), x)

    def log_softmax(self, x: Value, axis: int = -1) -> Value:
        shifted = x - self.reduce("max", x, axis, keep=True)
        # The peak's own 1 stays out of the sum, where it would swallow the small terms.
        peaks = self.map("equal", shifted, 0)
        ties = self.sum(self.cast(peaks, shifted.dtype), axis, keep=True) - 1
        rest = self.sum(self.where(peaks, 0, self.map("exp", shifted)), axis, keep=True)
        return shifted - self.map("log1p", rest + ties)

    def normalize(self, x: Value, axes: Axes = -1, *, epsilon: float = 1e-5, centre: bool = True) -> Value:
        """To unit variance over `axes`; without `centre`, to unit mean square (an RMS norm)."""
        return self.add(Normalize(axes_of(axes, x.rank), float(epsilon), centre), x)

    def matmul(self, a: Operand, b: Operand) -> Value:
        """As `numpy.matmul`."""
        a, b = self._operands(a, b)
        if b.rank == 1:
            return self.squeeze(self.matmul(a, self.unsqueeze(b, 1)), -1)
        if a.rank == 1:
            return self.squeeze(self.matmul(self.unsqueeze(a, 0), b), -2)
        return self.add(MatMul(), a, b)

    def convolve(self, x: Value, weights: Value, windows: Iterable[Window], *, groups: int = 1) -> Value:
        """x is [batch, *space, channels], and weights are [*window, input channels / groups, output channels]."""
        return self.add(Conv(tuple(windows), int(groups)), x, weights)

    def convolve_transposed(self, x: Value, weights: Value, windows: Iterable[Window], *, groups: int = 1) -> Value:
        """Laid out as for `convolve`. The windows' padding crops the result, and extends it where negative."""
        return self.add(ConvTranspose(tuple(windows), int(groups)), x, weights)

    def grouped_by_output(self, weights: Value, groups: int) -> Value:
        """Weights [*window, inputs, outputs / groups] as `convolve_transposed` takes them."""
        *size, inputs, outputs = weights.shape
        with self.rules() as rules:
            left = inputs % whole(groups, "groups", 1)
            rules.guard(left, True, f"{{}} input channels cannot form {groups} groups", inputs)
        grouped = self.move_axis(self.reshape(weights, [*size, groups, inputs // groups, outputs]), -3, -2)
        return self.reshape(grouped, [*size, inputs // groups, groups * outputs])

    def pool(self, combine: Literal["add", "max"], x: Value, windows: Iterable[Window]) -> Value:
        """The sum or maximum under each window of a channels-last image. Padding takes no part."""
        return self.add(Pool(combine, tuple(windows)), x)

    def average_pool(
        self, x: Value, windows: Sequence[Window], *, counted: Sequence[tuple[Dim, Dim]] | None = None
    ) -> Value:
        """`counted` is how much of each window's padding, before and after, counts in the divisor: by default none."""
        return self._on_floats(AveragePool.counting(windows, counted or [(0, 0)] * len(windows)), x)

    def resample(self, x: Value, samplings: Iterable[Sampling], *, linear: bool) -> Value:
        """Resizes along some axes; each Sampling says exactly where its elements lie in the input."""
        changed = tuple(s for s in samplings if (s.size, s.step, s.offset) != (x.shape[s.axis], s.unit, 0))
        return self.add(Resize(changed, linear), x) if changed else x
