"""Elementwise functions, reductions, products, convolution and pooling."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Sequence
from numbers import Real
from typing import TYPE_CHECKING, Literal, TypeAlias

import numpy as np
import numpy.typing as npt

from strop.builder.movement import axes_of, axis_of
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
from strop.ops.reduction import ArgReduce, Cumulate, LogSoftmax, Normalize, Reduce, Softmax, identity
from strop.ops.spatial import Conv, ConvTranspose, Pool, Resize, Sampling, Window

if TYPE_CHECKING:
    from strop.builder.core import GraphBuilder, Operand

Axes: TypeAlias = int | Iterable[int] | None


def map_elements(b: GraphBuilder, function: str, *operands: Operand) -> Value:
    """An elementwise function by name, such as "exp", "tanh", "max" or "equal"."""
    return b.add(Map(function), *b.operands(*operands))


def where(builder: GraphBuilder, condition: Operand, a: Operand, b: Operand) -> Value:
    return builder.add(Where(), builder.tensor(condition, BOOL), *builder.operands(a, b))


def add_n(b: GraphBuilder, terms: Sequence[Value]) -> Value:
    """The sum of tensors of one shape and type. Nothing is broadcast."""
    return functools.reduce(Value.__add__, b.alike(terms))


def require(b: GraphBuilder, x: Value, ok: Value, message: str) -> Value:
    """x, broadcast with `ok`; using it where `ok` is false fails the run with an InputError."""
    return b.add(Require(message), x, ok)


def bitcast(b: GraphBuilder, x: Value, dtype: npt.DTypeLike) -> Value:
    return x if x.dtype == dtype else b.add(Bitcast(np.dtype(dtype)), x)


def quantize(b: GraphBuilder, x: Value, dtype: npt.DTypeLike, quantization: Quantization) -> Value:
    if x.dtype == dtype and x.quantization == quantization:
        return x
    return b.add(Quantize(np.dtype(dtype), quantization), b.cast(b.dequantize(x), F32))


def dequantize(b: GraphBuilder, x: Value) -> Value:
    """The real values; a tensor that is not quantized stays as it is."""
    return b.add(Dequantize(x.quantization), x) if x.quantization else x


def reinterpret(b: GraphBuilder, x: Value, quantization: Quantization | None) -> Value:
    """The same stored integers under another quantization, or under none."""
    return x if x.quantization == quantization else b.add(Reinterpret(quantization), x)


def clip(b: GraphBuilder, x: Value, low: Operand | None = None, high: Operand | None = None) -> Value:
    x = x if low is None else b.map("max", x, low)
    return x if high is None else b.map("min", x, high)


def _on_floats(b: GraphBuilder, op: Composite, x: Value, *others: Value) -> Value:
    """Formats and kernels have these composites only for real numbers, so for integers they are expanded."""
    x = b.dequantize(x)
    return b.composite(op, x, *others) if is_float(x.dtype) else op.expand(b, x, *others)


def relu(b: GraphBuilder, x: Value) -> Value:
    return b.clip(x, 0)


def relu6(b: GraphBuilder, x: Value) -> Value:
    return b.clip(x, 0, 6)


def leaky_relu(b: GraphBuilder, x: Value, slope: Operand) -> Value:
    return _on_floats(b, Activation("leaky_relu"), *b.operands(x, slope))


def hard_sigmoid(b: GraphBuilder, x: Value, slope: float = 1 / 6, offset: float = 0.5) -> Value:
    return b.clip(x * slope + offset, 0, 1)


def hard_swish(b: GraphBuilder, x: Value) -> Value:
    return _on_floats(b, Activation("hard_swish"), b.tensor(x))


def elu(b: GraphBuilder, x: Value, alpha: float = 1.0) -> Value:
    if isinstance(alpha, Real) and alpha == 1:
        return _on_floats(b, Activation("elu"), b.tensor(x))
    return b.where(x < 0, b.map("expm1", x) * alpha, x)


def softplus(b: GraphBuilder, x: Value) -> Value:
    return b.relu(x) + b.map("log1p", b.map("exp", -abs(x)))


def sigmoid(b: GraphBuilder, x: Value) -> Value:
    return b.map("sigmoid", x)


def tanh(b: GraphBuilder, x: Value) -> Value:
    return b.map("tanh", x)


def silu(b: GraphBuilder, x: Value) -> Value:
    return x * b.sigmoid(x)


def mish(b: GraphBuilder, x: Value) -> Value:
    return x * b.tanh(b.softplus(x))


def gelu(b: GraphBuilder, x: Value, *, approximate: bool = False) -> Value:
    if not approximate:
        return b.map("gelu", x)
    scale = 2 * math.sqrt(2 / math.pi)  # (1 + tanh(y)) / 2 is sigmoid(2y)
    return x * b.map("sigmoid", x * (x * x * (scale * 0.044715) + scale))


def _kept(b: GraphBuilder, x: Value, axes: Sequence[int], keep: bool) -> Value:
    return x if keep else b.squeeze(x, axes)


def reduce(
    b: GraphBuilder, combine: Combine | Literal["mean"], x: Value, axes: Axes = None, *, keep: bool = False
) -> Value:
    """ "add", "mul", "min" or "max" over `axes` (all, by default); `keep` leaves them with size 1."""
    axes = axes_of(axes, x.rank)
    op = Mean(combine, axes) if combine == "mean" else Reduce(combine, axes)
    return _kept(b, b.add(op, x), axes, keep) if axes else x


def reduce_sum(b: GraphBuilder, x: Value, axes: Axes = None, *, keep: bool = False) -> Value:
    return b.reduce("add", x, axes, keep=keep)


def mean(b: GraphBuilder, x: Value, axes: Axes = None, *, keep: bool = False) -> Value:
    x, axes = b.dequantize(x), axes_of(axes, x.rank)
    return _kept(b, _on_floats(b, Mean("mean", axes), x), axes, keep) if axes else x


def arg_reduce(
    b: GraphBuilder, combine: Literal["min", "max"], x: Value, axis: int, *, keep: bool = False, last: bool = False
) -> Value:
    axis = axis_of(axis, x.rank)
    return _kept(b, b.add(ArgReduce(combine, axis, last), x), [axis], keep)


def cumulate(
    b: GraphBuilder, combine: Combine, x: Value, axis: int, *, exclusive: bool = False, reverse: bool = False
) -> Value:
    x, axis = b.dequantize(x), axis_of(axis, x.rank)
    if reverse:
        return b.flip(b.cumulate(combine, b.flip(x, axis), axis, exclusive=exclusive), axis)
    if exclusive:
        first = [int(i == axis) for i in range(x.rank)]
        x = b.narrow(b.pad(x, first, [0] * x.rank, fill=identity(combine, x.dtype)), axis, 0, x.shape[axis])
    return b.add(Cumulate(combine, axis), x)


def softmax(b: GraphBuilder, x: Value, axis: int = -1) -> Value:
    return b.add(Softmax(axis_of(axis, x.rank)), x)


def log_softmax(b: GraphBuilder, x: Value, axis: int = -1) -> Value:
    return b.composite(LogSoftmax(axis_of(axis, x.rank)), x)


def normalize(b: GraphBuilder, x: Value, axes: Axes = -1, *, epsilon: float = 1e-5, centre: bool = True) -> Value:
    """To unit variance over `axes`; without `centre`, to unit mean square (an RMS norm)."""
    return b.add(Normalize(axes_of(axes, x.rank), float(epsilon), centre), x)


def matmul(builder: GraphBuilder, a: Operand, b: Operand) -> Value:
    """As `numpy.matmul`."""
    a, b = builder.operands(a, b)
    if b.rank == 1:
        return builder.squeeze(builder.matmul(a, builder.unsqueeze(b, 1)), -1)
    if a.rank == 1:
        return builder.squeeze(builder.matmul(builder.unsqueeze(a, 0), b), -2)
    return builder.add(MatMul(), a, b)


def convolve(b: GraphBuilder, x: Value, weights: Value, windows: Iterable[Window], *, groups: int = 1) -> Value:
    """x is [batch, *space, channels], and weights are [*window, input channels / groups, output channels]."""
    return b.add(Conv(tuple(windows), int(groups)), x, weights)


def convolve_transposed(
    b: GraphBuilder, x: Value, weights: Value, windows: Iterable[Window], *, groups: int = 1
) -> Value:
    """Laid out as for `convolve`. The windows' padding crops the result, and extends it where negative."""
    return b.add(ConvTranspose(tuple(windows), int(groups)), x, weights)


def grouped_by_output(b: GraphBuilder, weights: Value, groups: int) -> Value:
    """Weights [*window, inputs, outputs / groups] as `convolve_transposed` takes them."""
    *size, inputs, outputs = weights.shape
    with b.rules() as rules:
        left = inputs % whole(groups, "groups", 1)
        rules.guard(left, True, f"{{}} input channels cannot form {groups} groups", inputs)
    grouped = b.move_axis(b.reshape(weights, [*size, groups, inputs // groups, outputs]), -3, -2)
    return b.reshape(grouped, [*size, inputs // groups, groups * outputs])


def pool(b: GraphBuilder, combine: Literal["add", "max"], x: Value, windows: Iterable[Window]) -> Value:
    """The sum or maximum under each window of a channels-last image. Padding takes no part."""
    return b.add(Pool(combine, tuple(windows)), x)


def average_pool(
    b: GraphBuilder, x: Value, windows: Sequence[Window], *, counted: Sequence[tuple[Dim, Dim]] | None = None
) -> Value:
    """`counted` is how much of each window's padding, before and after, counts in the divisor: by default none."""
    return _on_floats(b, AveragePool.counting(windows, counted or [(0, 0)] * len(windows)), x)


def resample(b: GraphBuilder, x: Value, samplings: Iterable[Sampling], *, linear: bool) -> Value:
    """Resizes along some axes; each Sampling says exactly where its elements lie in the input."""
    changed = tuple(s for s in samplings if (s.size, s.step, s.offset) != (x.shape[s.axis], s.unit, 0))
    return b.add(Resize(changed, linear), x) if changed else x
