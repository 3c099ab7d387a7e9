"""Quantized arithmetic as LiteRT and ONNX Runtime define it, which readers, writers and the quantizer do alike."""

from collections.abc import Callable, Sequence

import numpy as np

from strop.builder import GraphBuilder
from strop.ir import dims
from strop.ir.graph import Value
from strop.ir.types import F32, I8, I16, I32, I64, U8, Array, DType, Quantization, integer_range
from strop.ops.decoding import BlockMatMul, BlockRows


def signed(b: GraphBuilder, weights: Value) -> Value:
    """Early converters wrote the int8 weights of hybrid layers as uint8, with a zero point of 0."""
    if weights.dtype != U8 or (q := weights.quantization) is None or q.zero_point.any():
        return weights
    return b.reinterpret(b.bitcast(b.reinterpret(weights, None), I8), q)


def hybrid(
    b: GraphBuilder,
    product: Callable[[Value, Value], Value],
    x: Value,
    weights: Value,
    axes: Sequence[int],
    *,
    asymmetric: bool,
) -> Value:
    """`product` in integers. Each slice of x over `axes` is quantized to int8 by its own range, as LiteRT does."""
    assert weights.quantization
    if asymmetric:
        low, high = b.clip(b.reduce("min", x, axes, keep=True), high=0), b.relu(b.reduce("max", x, axes, keep=True))
        scale = b.where(high > low, (high - low) / 255, 1)
        zero = b.clip(b.map("round", -128 - low / scale), -128, 127)
        stored = b.cast(b.clip(b.map("round", x * (1 / scale)) + zero, -128, 127), I8)
        steps = b.cast(stored, I32) - b.cast(b.cast(zero, I8), I32)
    else:
        reach = b.reduce("max", abs(x), axes, keep=True)
        reach = b.where(reach > 0, reach, 127)
        scale = reach / 127
        steps = b.cast(b.cast(b.clip(b.map("round", x * (127 / reach)), -127, 127), I8), I32)
    total = b.cast(product(steps, b.cast(b.reinterpret(signed(b, weights), None), I32)), F32)
    return total * (scale * np.asarray(weights.quantization.scale))


def spanning(low: int, dtype: DType) -> Quantization:
    """The only quantization that LiteRT takes for the result of a function that goes from `low` to 1."""
    if dtype == I16:
        return Quantization.of(2**-15)
    return Quantization.of((1 - low) / 256, integer_range(dtype)[0] - 128 * low)


def block_matmul(b: GraphBuilder, x: Value, format_: str, matrix: Array) -> Value:
    """x, of any rank, times the transpose of a matrix in a block format."""
    rows = b.reshape(x, [dims.product(x.shape[:-1]), x.shape[-1]])
    return b.reshape(b.add(BlockMatMul(format_), rows, b.constant(matrix)), [*x.shape[:-1], len(matrix)])


def block_gather(b: GraphBuilder, indices: Value, format_: str, matrix: Array) -> Value:
    """Rows of a matrix in a block format. A negative index counts from the end."""
    numbers, count = b.cast(b.reshape(indices, [indices.size]), I64), len(matrix)
    numbers = b.where(numbers < 0, numbers + count, numbers)
    numbers = b.where(numbers < 0, count, b.clip(numbers, high=count))  # a bad one stays bad in 32 bits
    rows = b.add(BlockRows(format_), b.cast(numbers, I32), b.constant(matrix))
    return b.reshape(rows, [*indices.shape, rows.shape[1]])
