"""Lowers Quantize and Dequantize: kernels know only one scale per tensor, and the packed weights of a MatMul."""

import numpy as np

from strop.ir.graph import Value
from strop.ir.types import F32, F64, I32, I64, Array, Quantization, integer_range, is_half
from strop.ops.base import replaced
from strop.ops.elementwise import Cast
from strop.ops.indexing import Gather
from strop.ops.linear import MatMul
from strop.ops.quantized import Dequantize, Quantize
from strop.passes.engine import Rewriter, RuleSet
from strop.passes.lowering import is_narrow
from strop.passes.packed import packed

KEEPING_PACKED = RuleSet()  # runs first, since it changes who reads a dequantized constant
UNPACKING = RuleSet()


def _real(b: Rewriter, stored: Value, scale: Value, zero_point: Value) -> Value:
    """The steps of `Quantization.dequantize`."""
    wide = I64 if stored.dtype.itemsize > 4 else I32
    return b.cast(b.cast(stored, wide) - b.cast(zero_point, wide), F32) * scale


@KEEPING_PACKED.on(Gather)
def gather_before_dequantize(b: Rewriter, op: Gather, table: Value, indices: Value) -> Value | None:
    if isinstance(table.op, Cast) and (rows := gather_before_dequantize(b, op, table.operands[0], indices)):
        return b.again(table, rows)
    if not (found := packed(table)) or found[1].levels:
        return None
    stored, q = found
    if q.axis is None:
        return b.dequantize(b.add(op, table.operands[0], indices))

    def parameter(array: Array) -> Value:
        assert q.axis is not None
        if (array == array.flat[0]).all():
            return b.constant(array.flat[0])
        whole = b.constant(array) if q.block else b.along(array, q.axis, table.rank)
        blocks = np.arange(stored.shape[q.axis]) // (q.block or 1)
        if q.axis == op.axis:
            return b.add(op, whole, b.gather(b.constant(blocks), indices) if q.block else indices)
        if not q.block:
            return b.reshape(whole, replaced(whole.shape, op.axis, *(1,) * indices.rank))
        return b.gather(b.add(op, whole, indices), blocks, q.axis + (indices.rank - 1) * (q.axis > op.axis))

    return _real(b, b.add(op, b.constant(stored), indices), parameter(q.scale), parameter(q.zero_point))


@KEEPING_PACKED.on(MatMul)
def narrow_product_of_packed(b: Rewriter, op: MatMul, x: Value, weights: Value) -> Value | None:
    """Weights that are dequantized to 16 bits are multiplied in float32, so they need not be rounded on the way."""
    match weights:
        case Value(op=Cast(), operands=[Value(op=Cast(narrow), operands=[real])]) if is_half(narrow) and packed(real):
            return b.add(op, x, real) if x.dtype == F32 else None
    return None


def _has_kernel(q: Quantization, stored: Value) -> bool:
    return q.axis is None and not is_narrow(stored)


@UNPACKING.on(Dequantize)
def dequantize_by_arithmetic(b: Rewriter, op: Dequantize, x: Value) -> Value | None:
    q = op.quantization
    if x.data is not None:
        return None if b.only_read_as(MatMul, 1) else b.constant(q.dequantize(x.data))
    if _has_kernel(q, x):
        return None
    scale, zero_point = map(b.constant, q.parameters(x.shape))
    return _real(b, b.reinterpret(x, None), scale, zero_point)


@UNPACKING.on(Quantize)
def quantize_by_arithmetic(b: Rewriter, op: Quantize, x: Value) -> Value | None:
    """The steps of `Quantization.quantize`."""
    q = op.quantization
    if _has_kernel(q, b.constant(0, op.dtype)):
        return None
    scale, zero_point = q.parameters(x.shape)
    low, high = integer_range(op.dtype)
    steps = b.cast(b.map("round", x / scale), F64 if op.dtype.itemsize > 2 else F32) + zero_point
    return b.reinterpret(b.cast(b.where(steps > low, b.clip(steps, high=high), low), op.dtype), q)
