"""Into and out of quantized types, and products of integers.

In ONNX a quantized tensor is plain integers, with its parameters beside it. Constant parameters become a quantized
type for as long as one operator lasts; those known only at run time, and narrow floats, stay arithmetic.
"""

import math
from dataclasses import dataclass

import numpy as np

from strop.builder import GraphBuilder
from strop.builder.images import channels_first, channels_last
from strop.builder.movement import axis_of
from strop.builder.narrow import narrow_constant
from strop.builder.quantized import block_gather, block_matmul
from strop.errors import ModelError, UnsupportedError
from strop.formats.onnx.read.operators.convolution import convolved
from strop.formats.onnx.read.operators.creation import chosen_type
from strop.formats.onnx.read.operators.elementwise import convert
from strop.formats.onnx.read.operators.linear import transposed
from strop.formats.onnx.read.registry import Node, operator
from strop.ir import dims
from strop.ir.dims import Dim
from strop.ir.graph import Value
from strop.ir.types import (
    F32,
    F64,
    I32,
    I64,
    U8,
    Array,
    DType,
    Quantization,
    dtype_named,
    integer_range,
    is_float,
    is_integer,
)
from strop.ops.base import NUMBER, Rules
from strop.ops.blocks import GROUP, n_bits_matrix
from strop.ops.quantized import Reinterpret


@dataclass(frozen=True)
class Parameters:
    """Vectors lie along `axis`. With a block size they have the tensor's rank; without one, higher ranks broadcast."""

    scale: Value
    zero: Value | None = None
    axis: int = -1
    block: int = 0

    def __post_init__(self) -> None:
        for x in filter(None, (self.scale, self.zero)):
            Rules().category(x.type, NUMBER, "a scale or a zero point")

    def as_type(self, x: Value, dtype: DType) -> Quantization | None:
        scale, zero = self.scale.data, self.zero.data if self.zero else 0
        if scale is None or zero is None or not is_integer(dtype) or (self.zero and not is_integer(self.zero.dtype)):
            return None
        if scale.size == 1 and (not self.zero or self.zero.size == 1):
            return Quantization.of(scale, zero)
        if self.zero and self.zero.shape != scale.shape and 1 not in (self.zero.size, scale.size):
            raise ModelError(f"the zero points {self.zero.type} do not suit the scales {self.scale.type}")
        axis = axis_of(self.axis, x.rank)
        if dims.known(x.shape if self.block else [x.shape[axis]]) is None or (scale.ndim > 1 and not self.block):
            return None
        return Quantization.of(scale, zero, axis, self.block or None)

    def lined_up(self, b: GraphBuilder, parameter: Value, x: Value) -> Value:
        if parameter.size == 1:
            return b.reshape(parameter, ())
        if self.block:
            return b.gather(parameter, b.iota(x.shape[axis_of(self.axis, x.rank)]) // self.block, self.axis)
        return b.along(parameter, self.axis, x.rank) if parameter.rank == 1 else parameter


def dequantized(b: GraphBuilder, x: Value, p: Parameters) -> Value:
    """float32."""
    if quantization := p.as_type(x, x.dtype):
        return b.dequantize(b.reinterpret(x.operands[0] if isinstance(x.op, Reinterpret) else x, quantization))
    exact = I32 if is_integer(x.dtype) and (not p.zero or is_integer(p.zero.dtype)) else F32
    steps = b.cast(x, exact) - b.cast(p.lined_up(b, p.zero, x), exact) if p.zero else x
    return b.cast(steps, F32) * b.cast(p.lined_up(b, p.scale, x), F32)


def quantized(b: GraphBuilder, x: Value, p: Parameters, dtype: DType, precision: DType = F32) -> Value:
    """Plain integers. `precision` is that of the division."""
    if not is_integer(dtype):
        raise UnsupportedError(f"its quantized result must be integers, got {dtype.name}")
    if precision == F32 and (quantization := p.as_type(x, dtype)):
        return b.reinterpret(b.quantize(x, dtype, quantization), None)
    steps = b.cast(b.map("round", _steps(b, x, p, precision)), F32 if dtype.itemsize < 4 else F64)
    if p.zero:
        steps += b.cast(p.lined_up(b, p.zero, x), steps.dtype)
    low, high = integer_range(dtype)
    return b.cast(b.where(steps > low, b.clip(steps, high=high), low), dtype)


def _steps(b: GraphBuilder, x: Value, p: Parameters, precision: DType) -> Value:
    return b.cast(x, precision) / b.cast(p.lined_up(b, p.scale, x), precision)


def _computing_type(scale: Value) -> DType:
    return F32 if scale.dtype.itemsize == 1 or is_integer(scale.dtype) else scale.dtype


@operator("QuantizeLinear", "com.microsoft.QuantizeLinear")
def quantize_linear(b: GraphBuilder, node: Node, x: Value, scale: Value, zero: Value | None = None) -> Value:
    p = Parameters(scale, zero, node.get("axis", 1), node.get("block_size", 0))
    dtype = zero.dtype if zero else chosen_type(node, U8, "output_dtype")
    precision = chosen_type(node, _computing_type(scale), "precision")
    if is_integer(dtype):
        return quantized(b, x, p, dtype, precision)
    steps = b.widened(_steps(b, x, p, precision))
    return convert(b, node, steps + b.cast(p.lined_up(b, zero, x), steps.dtype) if zero else steps, dtype)


@operator("DequantizeLinear", "com.microsoft.DequantizeLinear")
def dequantize_linear(b: GraphBuilder, node: Node, x: Value, scale: Value, zero: Value | None = None) -> Value:
    real = dequantized(b, x, Parameters(scale, zero, node.get("axis", 1), node.get("block_size", 0)))
    return b.restore_type(real, chosen_type(node, _computing_type(scale), "output_dtype"))


def _dynamically_quantized(b: GraphBuilder, x: Value) -> tuple[Value, Value, Value]:
    low, high = b.clip(b.reduce("min", x), high=0), b.relu(b.reduce("max", x))
    scale = b.where(high > low, (high - low) / 255, 1)
    zero = b.cast(b.map("round", b.clip(-low / scale, 0, 255)), U8)
    return b.cast(b.clip(b.map("round", x / scale) + b.cast(zero, F32), 0, 255), U8), scale, zero


@operator("DynamicQuantizeLinear")
def dynamic_quantize_linear(b: GraphBuilder, node: Node, x: Value) -> tuple[Value, Value, Value]:
    return _dynamically_quantized(b, x)


def _centred(b: GraphBuilder, x: Value, zero: Value | None, axis: int) -> Value:
    wide = b.cast(x, I32)
    return wide - b.cast(Parameters(zero, axis=axis).lined_up(b, zero, x), I32) if zero else wide


@operator("MatMulInteger", "com.microsoft.MatMulInteger16")
def matmul_integer(
    b: GraphBuilder, node: Node, x: Value, y: Value, x_zero: Value | None = None, y_zero: Value | None = None
) -> Value:
    return _centred(b, x, x_zero, -2) @ _centred(b, y, y_zero, -1)


@operator("ConvInteger")
def conv_integer(
    b: GraphBuilder, node: Node, x: Value, w: Value, x_zero: Value | None = None, w_zero: Value | None = None
) -> Value:
    image = _centred(b, channels_last(b, x), x_zero, -1)
    return channels_first(b, convolved(b, node, image, _centred(b, w, w_zero, 0)))


def scaled_product(b: GraphBuilder, x: Value, y: Value, p: Parameters, q: Parameters) -> Value:
    total = _centred(b, x, p.zero, -2) @ _centred(b, y, q.zero, -1)
    return b.cast(total, F32) * (b.cast(p.scale, F32) * b.cast(q.scale, F32))


def dynamic_product(b: GraphBuilder, x: Value, weights: Value, scale: Value, zero: Value | None = None) -> Value:
    """x, quantized over its own range, times integer weights."""
    stored, *own = _dynamically_quantized(b, x)
    return scaled_product(b, stored, weights, Parameters(own[0], own[1]), Parameters(scale, zero))


@operator("com.microsoft.DynamicQuantizeMatMul")
def dynamic_quantize_matmul(
    b: GraphBuilder, node: Node, x: Value, w: Value, scale: Value, zero: Value | None = None, bias: Value | None = None
) -> Value:
    y = dynamic_product(b, x, w, scale, zero)
    return y + bias if bias else y


@operator("com.microsoft.MatMulIntegerToFloat")
def matmul_integer_to_float(
    b: GraphBuilder,
    node: Node,
    x: Value,
    w: Value,
    x_scale: Value,
    w_scale: Value,
    x_zero: Value | None = None,
    w_zero: Value | None = None,
    bias: Value | None = None,
) -> Value:
    y = b.cast(scaled_product(b, x, w, Parameters(x_scale, x_zero), Parameters(w_scale, w_zero)), x_scale.dtype)
    return y + bias if bias else y


def _bits(node: Node) -> int:
    return node.choice("bits", 4, {bits: bits for bits in (2, 4, 8)})


def _fields(b: GraphBuilder, packed: Value, bits: int, count: Dim) -> Value:
    """The first `count` unsigned fields of the bytes along the last axis, lowest bits first."""
    if packed.dtype != U8:
        raise ModelError(f"packed weights must be uint8, got {packed.dtype.name}")
    shifts, dtype = range(0, 8, bits), dtype_named(f"uint{bits}")
    shape = [*packed.shape[:-1], packed.shape[-1] * len(shifts)]
    if packed.data is None:
        flat = b.cast(b.reshape((packed[..., None] >> list(shifts)) & (2**bits - 1), shape), dtype)
    else:  # at once, since the builder leaves large results for run time
        flat = b.reshape(b.constant(np.stack([packed.data >> n & 2**bits - 1 for n in shifts], -1).view(dtype)), shape)
    return b.narrow(flat, -1, 0, count)


def packed_weights(
    b: GraphBuilder,
    packed: Value,
    scales: Value,
    zeros: Value | None,
    bits: int,
    depth: Dim,
    block: int,
    groups: Value | None = None,
) -> Value:
    """Weights [depth, columns], from a row of bytes, of scales and of zero points for each column."""
    stored = _fields(b, packed, bits, depth)
    if zeros is None:
        zeros = b.constant(np.broadcast_to(np.int32(2 ** (bits - 1)), b.array(b.tensor(scales.shape))))
    zeros = b.reshape(zeros, [scales.shape[0], -1])
    if zeros.dtype == U8:
        zeros = _fields(b, zeros, bits, scales.shape[1])
    if groups:  # each row of the weights names its block
        scales, zeros, block = b.gather(scales, groups[:depth], 1), b.gather(zeros, groups[:depth], 1), 1
    return dequantized(b, transposed(b, stored), Parameters(transposed(b, scales), transposed(b, zeros), 0, block))


def _block_matrix(
    b: GraphBuilder, packed: Value, scales: Value, rows: Dim, depth: Dim, bits: int, block: int
) -> tuple[str, Array] | None:
    """The format and the bytes of weights with no zero points. None if no block format holds them."""
    codes, factors = packed.data, (narrow_constant(scales) or scales).data
    if codes is None or factors is None or codes.dtype != U8 or bits == 2 or not is_float(scales.dtype):
        return None
    if not isinstance(rows, int) or not isinstance(depth, int) or min(rows, depth, block) < 1:
        return None
    if block % GROUP or depth % block or codes.size * 8 != rows * depth * bits or factors.size * block != rows * depth:
        return None
    b.afford(2 * codes.size, "the weights")
    return n_bits_matrix(codes.reshape(rows, depth // block, -1), factors.reshape(rows, -1), bits)


@operator("com.microsoft.MatMulNBits")
def matmul_n_bits(
    b: GraphBuilder,
    node: Node,
    x: Value,
    packed: Value,
    scales: Value,
    zeros: Value | None = None,
    groups: Value | None = None,
    bias: Value | None = None,
) -> Value:
    node.choice("weight_prepacked", 0, {0: None})
    in_integers = node.get("accuracy_level") == 4 and not zeros and not groups and x.rank and x.data is None
    sizes = node["N"], node["K"], _bits(node), node["block_size"]
    if in_integers and (matrix := _block_matrix(b, packed, scales, *sizes)):
        y = b.restore_type(block_matmul(b, b.cast(x, F32), *matrix), x.dtype)
        return y + bias if bias else y
    packed, scales = (b.reshape(part, [node["N"], -1]) for part in (packed, scales))
    weights = packed_weights(b, packed, scales, zeros, _bits(node), node["K"], node["block_size"], groups)
    y = b.restore_type(b.cast(x, F32) @ weights, x.dtype)
    return y + bias if bias else y


# What the codes of bitsandbytes stand for. FP4 has a sign bit. NF4 has quantiles of the normal distribution.
_FP4 = tuple(sign * n / 12 for sign in (1, -1) for n in (0, 0.0625, 8, 12, 4, 6, 2, 3))
_NF4 = (
    *(-1.0, -0.6961928, -0.52507305, -0.3949175, -0.28444138, -0.18477343, -0.091050036, 0.0),
    *(0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1.0),
)


@operator("com.microsoft.MatMulBnb4", ranks="1+")
def matmul_bitsandbytes(b: GraphBuilder, node: Node, x: Value, packed: Value, scales: Value) -> Value:
    """The weights [N, K] are one run of codes, the high half of each byte first. Its blocks may cross rows."""
    rows, depth, block = node["N"], node["K"], node["block_size"]
    node.choice("transB", 1, {1: None})  # 0 serves the backward pass of training
    levels = node.choice("quant_type", None, {0: _FP4, 1: _NF4})
    stored, scale = b.array(packed, "the weights").ravel(), b.array(b.cast(scales, F32), "the scales").ravel()
    if stored.dtype != U8 or stored.size * 2 < rows * depth or scale.size * block < rows * depth:
        raise ModelError(f"{packed.type} and {scales.type} do not hold {rows} by {depth} weights in blocks of {block}")
    b.afford(2 * stored.size, "the weights")
    codes = np.stack([stored >> 4, stored & 15], -1).ravel()[: rows * depth].reshape(rows, depth)
    run = math.gcd(block, depth)  # the longest that crosses neither a block nor a row
    scale = scale[np.arange(0, rows * depth, run) // block].reshape(rows, -1)
    quantization = Quantization(scale.T, np.broadcast_to(I32.type(0), scale.T.shape), 0, run, levels)
    weights = b.dequantize(b.constant(codes.T.view(dtype_named("uint4")), quantization=quantization))
    return b.restore_type(b.cast(x, F32) @ weights, x.dtype)


@operator("com.microsoft.GatherBlockQuantized", ranks="1+ * 1+ 1+")
def gather_block_quantized(
    b: GraphBuilder, node: Node, table: Value, indices: Value, scales: Value, zeros: Value | None = None
) -> Value:
    axes, block = (node.get("gather_axis", 0), node.get("quantize_axis", 1)), node.get("block_size", 128)
    if table.dtype == U8:
        bits = _bits(node)
        by_rows = table.rank == scales.rank == 2 and table.shape[0] == scales.shape[0] and axes in ((0, 1), (0, -1))
        if by_rows and not zeros and indices.dtype in (I32, I64):  # then it is stored once with a product's weights
            matrix = _block_matrix(b, table, scales, table.shape[0], table.shape[1] * (8 // bits), bits, block)
            if matrix:
                return b.restore_type(block_gather(b, indices, *matrix), scales.dtype)
        table = _fields(b, table, bits, table.shape[-1] * (8 // bits))
        zeros = _fields(b, zeros, bits, scales.shape[-1]) if zeros else b.tensor(2 ** (bits - 1))
    real = dequantized(b, table, Parameters(scales, zeros, axes[1], block))
    return b.restore_type(b.gather(real, indices, axes[0]), scales.dtype)
