"""Products and sums of quantized tensors, as exact integer sums that one float32 multiplier then scales."""

import functools
import math
from dataclasses import dataclass, replace

import numpy as np

from strop.ir.dims import Dim, bounds, product
from strop.ir.graph import Value
from strop.ir.types import F32, F64, I32, I64, Array, DType, Quantization, integer_range
from strop.ops.base import Op
from strop.ops.linear import MatMul
from strop.ops.quantized import Dequantize, Quantize
from strop.ops.reduction import Reduce
from strop.ops.spatial import Conv, Pool
from strop.passes.engine import Rewriter, RuleSet
from strop.passes.matching import PRODUCTS, before_clips, broadcasts, function_of, operands_of, with_constant
from strop.passes.packed import packed
from strop.passes.products import channel_step, widened
from strop.passes.stored import dequantized

REQUANTIZING = RuleSet()
SUMMING = RuleSet()  # runs afterwards, on the sums that no Quantize has taken

_BIAS_ERROR = 2**-10  # of a step of the result: what rounding a bias to the sum's own steps may cost


@dataclass(frozen=True)
class Sum:
    """Real numbers as `integers × scale + offset`. Those are float64, so that a multiplier is rounded only once."""

    integers: Value
    scale: Array | np.float64
    largest: float
    offset: Array | None = None  # a bias that does not lie on the integers' steps

    def times(self, b: Rewriter, factor: float = 1.0) -> Value:
        scaled = b.cast(self.integers, F32) * np.asarray(self.scale * factor, F32)
        return scaled if self.offset is None else scaled + np.asarray(self.offset * factor, F32)


def _reach(stored: Value, q: Quantization) -> int:
    """How far an element can lie from its zero point."""
    low, high = integer_range(stored.dtype)
    return max(high - int(q.zero_point.min()), int(q.zero_point.max()) - low)


def _type_for(largest: float) -> DType:
    return I32 if largest <= integer_range(I32)[1] else I64


def _centred(b: Rewriter, stored: Value, q: Quantization, dtype: DType) -> Value:
    zero = b.constant(q.zero_point, dtype) if q.zero_point.any() else None
    return widened(b, b.reinterpret(stored, None), dtype, zero)


def _product(b: Rewriter, op: Op, x: Value, weights: Value) -> Sum | None:
    if not (left := dequantized(x)) or not isinstance(weights.op, Dequantize):
        return None
    (stored,), q = weights.operands, weights.op.quantization
    if q.block or q.axis not in (None, weights.rank - 1) or stored.dtype.itemsize > 2:
        return None
    depth: Dim = weights.shape[-2] if isinstance(op, MatMul) else product(weights.shape[:-1])
    term = _reach(*left) * _reach(stored, q)
    largest = term * bounds(depth)[1]
    if stored.data is not None and _type_for(largest) == I64 and stored.data.size:
        sizes = np.abs(stored.data.astype(I32) - q.zero_point)
        largest = _reach(*left) * int(sizes.reshape(-1, sizes.shape[-1]).sum(0, I64).max())
    elif not isinstance(depth, int) and term < 1 << 16:
        # Attention over a sequence of any length: a check on entry keeps it on the fast kernels.
        with b.rules() as rules:
            longest = integer_range(I32)[1] // term
            rules.guard(longest - depth, False, f"a quantized product sums at most {longest} terms, got {{}}", depth)
        largest = min(largest, longest * term)
    dtype = _type_for(largest)
    integers = b.add(op, _centred(b, *left, dtype), _centred(b, stored, q, dtype))
    return Sum(integers, left[1].scale.astype(F64) * q.scale, largest)


def _sum(b: Rewriter, op: Op, inputs: tuple[Value, ...]) -> Sum | None:
    count: Dim
    match op:
        case Pool("add", windows):
            count = product(w.size for w in windows)
        case Reduce("add", axes):
            count = product(inputs[0].shape[axis] for axis in axes)
        case _:
            return _product(b, op, *inputs) if isinstance(op, PRODUCTS) else None
    terms = operands_of(inputs[0], "mul") or inputs  # a product here is a dot product, such as an SVDF's time filter
    factors = [found for x in terms if (found := dequantized(x))]
    if len(factors) < len(terms):
        return None
    largest = math.prod(_reach(*found) for found in factors) * bounds(count)[1]
    integers = functools.reduce(Value.__mul__, (_centred(b, *found, _type_for(largest)) for found in factors))
    return Sum(b.add(op, integers), np.prod([q.scale for _, q in factors], dtype=F64), largest)


def _with_bias(total: Sum, bias: Value, step: float) -> Sum | None:
    """A bias joins the integers if it lies on their steps, and does not overflow them."""
    stored, scale = bias.data, np.ones(())
    if found := packed(bias):
        scale, zero_point = found[1].parameters(found[0].shape)
        stored = found[0].astype(F64) - zero_point
    if stored is None or not broadcasts(stored.shape, total.integers) or total.offset is not None:
        return None
    real = stored.astype(F64) * scale
    apart = replace(total, offset=real) if np.isfinite(real).all() else None
    if not total.scale.all():
        return apart
    if found and np.allclose(scale, total.scale, rtol=1e-5, atol=0):
        whole = stored
    else:
        whole = np.rint(real / total.scale)
        if not (np.abs(whole * total.scale - real) <= step * _BIAS_ERROR).all():
            return apart
    largest = total.largest + np.abs(whole).max(initial=0)
    if largest > integer_range(total.integers.dtype)[1]:
        return apart
    return Sum(total.integers + whole.astype(total.integers.dtype), total.scale, largest)


def _scaled_sum(b: Rewriter, x: Value, step: float, depth: int = 4) -> Sum | None:
    """x as a sum, with the bias or the divisor that follows it."""
    if x.node is None or not depth:
        return None
    if terms := operands_of(x, "add"):
        y, bias = terms[::-1] if packed(terms[0]) else terms
        total = _scaled_sum(b, y, step, depth - 1) if bias.data is not None or packed(bias) else None
        return total and _with_bias(total, bias, step)
    if (found := with_constant(x, "mul", "div")) and found[1].all():
        factor = found[1].astype(F64) ** (1 if function_of(x) == "mul" else -1)
        if not (total := _scaled_sum(b, found[0], step / float(np.abs(factor).max()), depth - 1)):
            return None
        return replace(
            total, scale=total.scale * factor, offset=None if total.offset is None else total.offset * factor
        )
    assert isinstance(x.node.op, Op)
    with b.at(x.node.source):
        return _sum(b, x.node.op, x.operands)


@REQUANTIZING.on(Conv)
def channel_scales_after_depthwise(b: Rewriter, op: Conv, x: Value, weights: Value) -> Value | None:
    """Activations with a scale for each channel have an integer sum only where channels do not mix."""
    if weights.shape[-2:] != (1, op.groups):
        return None
    if not (found := channel_step(b, x)) or found[0] != "mul" or not dequantized(found[1]):
        return None
    if weights.data is not None:
        return b.add(op, found[1], weights * found[2])
    return b.add(op, found[1], weights) * found[2]


@REQUANTIZING.on(Quantize)
def scale_before_clips(b: Rewriter, op: Quantize, x: Value) -> Value | None:
    """A positive factor keeps the order of values, so it may pass a ReLU, and join the multiplier of a sum."""
    if not (found := with_constant(x, "mul")) or not (found[1] > 0).all() or not np.isfinite(found[1]).all():
        return None
    (y, clips), factor = before_clips(found[0]), found[1]
    if not clips:
        return None
    y = y * factor
    for value, bound in clips:
        y = b.again(value, y, b.constant(bound * factor))
    return b.add(op, y)


@REQUANTIZING.on(Quantize)
def requantized_sum(b: Rewriter, op: Quantize, x: Value) -> Value | None:
    q = op.quantization
    if q.axis is not None or not q.scale > 0:
        return None
    x, clips = before_clips(x)
    if not (total := _scaled_sum(b, x, float(q.scale))):
        return None
    steps = total.times(b, 1 / float(q.scale))
    for clip, bound in clips:
        steps = b.again(clip, steps, b.constant(bound / q.scale))
    return b.reinterpret(b.verbatim(Quantize(op.dtype, Quantization.of(1, q.zero_point)), steps), q)


@SUMMING.on(*PRODUCTS, Pool, Reduce)
def sum_with_float_tail(b: Rewriter, op: Op, *inputs: Value) -> Value | None:
    return total.times(b) if (total := _sum(b, op, inputs)) else None
