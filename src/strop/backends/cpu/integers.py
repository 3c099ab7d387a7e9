"""Puts integer products into the forms that the kernels and the target's instructions take. Every step is exact."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from strop.backends.convolutions import padded_apart
from strop.backends.cpu.codegen.target import PAIRS, UNSIGNED_QUADS, Target
from strop.builder.narrow import narrow_constant
from strop.ir import dims
from strop.ir.graph import Value
from strop.ir.types import F32, I8, I16, I32, U8, Array, integer_range
from strop.ops.elementwise import Cast, Map
from strop.ops.indexing import Gather
from strop.ops.linear import MatMul
from strop.ops.quantized import Dequantize, Quantize, Reinterpret, Steps
from strop.ops.spatial import Conv
from strop.passes.engine import Rewriter, RuleSet
from strop.passes.ranges import fits, range_of, stored_and_zero
from strop.schedule.products import Widen, is_depthwise

CONVERSIONS = RuleSet()
WIDENING = RuleSet()  # these cost memory

_EXACT_IN_FLOAT32 = 1 << 24
_FEW_ROWS = 16  # one in this many


def narrow_product(b: Rewriter, op: Conv | MatMul, x: Value, w: Value, target: Target) -> Value | None:
    """An int32 product of small integers, in the narrowest form that the target multiplies exactly."""
    weights = (narrow_constant(w) or w).data
    if x.dtype != I32 or weights is None or not w.size or isinstance(x.op, Widen):
        return None
    if isinstance(op, Conv) and is_depthwise(op, w):
        return None if target.frugal else _depthwise_in_float(b, op, x, w)
    if not (fits(x, I16) and fits(w, I16)):
        return None
    return _in_8_bits(b, op, x, weights, target) or _in_16_bits(b, op, x, w)


def _in_16_bits(b: Rewriter, op: Conv | MatMul, x: Value, w: Value) -> Value:
    narrow = b.cast(x, I16)
    if isinstance(op, Conv):
        op, narrow = padded_apart(b, op, narrow, 0)
    return b.verbatim(op, b.add(Widen(I32), narrow), w)


def _unsuitable_rows(weights: Array, *, saturating: bool) -> Array:
    """The places along the shared axis where some weight is no int8, or where 255 times it and its neighbour could
    leave 16 bits. Without those rows, the rest is exact."""
    rows = np.moveaxis(weights, -2, 0).reshape(weights.shape[-2], -1)
    unsuitable = (rows.min(1) < -128) | (rows.max(1) > 127)
    if saturating:
        unsuitable[1::2] |= np.abs(np.add(rows[::2], rows[1::2], dtype=I32)).max(1) > 128
    return np.flatnonzero(unsuitable)


def _in_8_bits(b: Rewriter, op: Conv | MatMul, x: Value, weights: Array, target: Target) -> Value | None:
    """Σ (stored − zero) × w is Σ stored × w − zero × Σ w, and the last sum is known now."""
    saturating = target.has_saturating_quads and weights.shape[-2] % 2 == 0
    dot, parts = UNSIGNED_QUADS if saturating else target.dot, stored_and_zero(b, x)
    if dot == PAIRS or parts is None or parts[0].shape != x.shape:
        return None
    stored, zero = parts
    if zero.size == 1:
        zero = b.reshape(zero, ())
    elif isinstance(op, Conv) or zero.shape[-1] != 1:
        return None

    rest = None
    if (rows := _unsuitable_rows(weights, saturating=saturating)).size:  # a few can get a small product of their own
        if weights.ndim > 2 or rows.size * _FEW_ROWS > len(weights):
            return None
        rest = _in_16_bits(
            b,
            op,
            b.cast(b.verbatim(Gather(x.rank - 1), stored, b.constant(rows)), I32) - zero,
            b.constant(weights[rows], I32),
        )
        weights = weights.copy()
        weights[rows] = 0

    if stored.dtype != dot.left:
        stored = b.bitcast(stored ^ np.array(128, U8).view(stored.dtype), dot.left)
        zero += 128 if dot.left == U8 else -128
    if isinstance(op, Conv):
        op, stored = padded_apart(b, op, stored, b.cast(zero, dot.left))
        column_sums = weights.sum(tuple(range(weights.ndim - 1)), I32)
    else:
        column_sums = weights.sum(-2, I32, keepdims=weights.ndim > 2)
    sums = b.verbatim(op, b.add(Widen(I32), stored), b.cast(b.constant(weights), I32)) + zero * b.constant(-column_sums)
    return sums if rest is None else sums + rest


def _depthwise_in_float(b: Rewriter, op: Conv, x: Value, w: Value) -> Value | None:
    """Few and small enough products have exact sums in float32, which has the better instructions for them."""
    assert w.data is not None
    largest = max(map(abs, range_of(x))) * int(
        np.abs(w.data.astype(np.int64)).reshape(-1, w.data.shape[-1]).sum(0).max()
    )
    if largest > _EXACT_IN_FLOAT32 // 2:
        return None
    return b.add(_WholeNumbers(I32), b.verbatim(op, b.cast(x, F32), b.cast(w, F32)))


@dataclass(frozen=True)
class _WholeNumbers(Cast):
    """From floats that are whole numbers of at most 2²³ in size."""


@CONVERSIONS.on(Cast)
def stay_in_float(b: Rewriter, op: Cast, x: Value) -> Value | None:
    """Leaves out conversions to integers and back, where both ways are exact."""
    if op.dtype != F32:
        return None
    if isinstance(x.op, _WholeNumbers):
        return x.operands[0]
    if x.op == Map("add") and isinstance(x.operands[0].op, _WholeNumbers):
        sums, bias = x.operands
        if max(map(abs, range_of(bias))) <= _EXACT_IN_FLOAT32 // 2:
            return sums.operands[0] + b.cast(bias, F32)
    return None


@WIDENING.on(Cast)
def requantize_into_the_wider_type(b: Rewriter, op: Cast, x: Value) -> Value | None:
    """Quantizing to 8 bits only to widen again, less the zero point, is rounding within shifted bounds."""
    if op.dtype not in (F32, I16) or x.dtype != I32 or not (parts := stored_and_zero(b, x)):
        return None
    stored, zero = parts
    quantized = stored.operands[0] if isinstance(stored.op, Reinterpret) else stored
    if not isinstance(q := quantized.op, Quantize) or zero.data is None or zero.size != 1 or not b.sole(quantized):
        return None
    if int(zero.data.item()) != int(q.quantization.zero_point) or dims.product(x.shape) != quantized.size:
        return None
    (low, high), shift = integer_range(q.dtype), int(q.quantization.zero_point)
    return b.reshape(
        b.add(Steps(float(q.quantization.scale), low - shift, high - shift, op.dtype), quantized.operands[0]), x.shape
    )


@WIDENING.on(Dequantize)
def round_without_narrowing(b: Rewriter, op: Dequantize, x: Value) -> Value | None:
    """The same for steps of 1 that go straight back to floats."""
    if not isinstance(q := x.op, Quantize) or q.quantization != op.quantization or q.quantization.axis is not None:
        return None
    if q.dtype not in (I8, U8) or q.quantization.scale != 1 or not b.sole(x):
        return None
    (low, high), shift = integer_range(q.dtype), int(q.quantization.zero_point)
    return b.add(Steps(1.0, low - shift, high - shift, F32), x.operands[0])


@CONVERSIONS.on("add")
def add_integer_constants_first(b: Rewriter, op: Map, x: Value, c: Value) -> Value | None:
    """The zero point's term joins the bias."""
    if x.dtype == I32 and c.data is not None and x.op == op and x.operands[1].data is not None and b.sole(x):
        return x.operands[0] + (x.operands[1] + c)
    return None
