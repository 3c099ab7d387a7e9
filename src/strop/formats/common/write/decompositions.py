"""Operators in terms of others. Each format's rules say when they are needed."""

import math
from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from strop.builder.control import Step
from strop.formats.common.write.operators import Coordinates, Rescale
from strop.ir.dims import Dim, at_least, known, maximum, product
from strop.ir.graph import Value
from strop.ir.types import (
    BOOL,
    F32,
    I8,
    I32,
    I64,
    Quantization,
    TensorType,
    float_info,
    integer_range,
    is_float,
    is_integer,
    working_type,
)
from strop.ops.base import Op, Rules, replaced
from strop.ops.composites import AveragePool, Random
from strop.ops.elementwise import Cast
from strop.ops.indexing import Gather
from strop.ops.interpreter import infer
from strop.ops.movement import Pad, Slice
from strop.ops.ordering import Suppress
from strop.ops.quantized import Dequantize, Quantize
from strop.ops.reduction import Cumulate, identity
from strop.ops.spatial import Conv, ConvTranspose, Pool, Resize, Sampling, Window
from strop.passes.engine import Rewriter, RuleSet
from strop.passes.lowering import repeats_evenly
from strop.passes.matching import function_of, under_views

COMMON = RuleSet()  # what no format has


def result_of(op: Op, *inputs: Value) -> TensorType:
    return infer(op, Rules(), (x.type for x in inputs))[0]


@COMMON.on(Cast)
def saturating_cast(b: Rewriter, op: Cast, x: Value) -> Value | None:
    """Runtimes leave it open what becomes of a float beyond an integer's range. Wide integers are not guarded."""
    if not is_float(x.dtype) or function_of(x) == "min":
        return None
    if op.saturate and op.dtype.itemsize > 1:
        largest = float(float_info(op.dtype).max)
        return b.verbatim(Cast(op.dtype), b.clip(x, -largest, largest))
    if is_integer(op.dtype) and op.dtype.itemsize < 4:
        return b.verbatim(op, b.clip(b.widened(x), *integer_range(working_type(op.dtype))))
    return None


def quantization_by_arithmetic(b: Rewriter, op: Quantize | Dequantize, x: Value) -> Value:
    """All in float32, which every runtime has. The compiler's exact steps, in `passes/unpacking.py`, need float64."""
    scale, zero_point = op.quantization.parameters(x.shape)
    if isinstance(op, Dequantize):
        return (b.cast(b.reinterpret(x, None), F32) - zero_point) * scale
    low, high = integer_range(op.dtype)
    steps = b.clip(b.map("round", x / scale) + zero_point, low, min(high, 2**31 - 128))  # the last float32 that fits
    return b.reinterpret(b.cast(steps, op.dtype), op.quantization)


def _reach(x: Value) -> float:
    """A bound on the size of an integer operand."""
    if x.data is not None:
        return max(int(x.data.max(initial=0)), -int(x.data.min(initial=0)))
    x = under_views(x)[0]
    if function_of(x) == "sub":
        return sum(map(_reach, x.operands))
    source = x.operands[0] if isinstance(x.op, Cast) and is_integer(x.operands[0].dtype) else x
    return max(map(abs, integer_range(source.dtype)))


def product_in_floats(b: Rewriter, op: Op, x: Value, weights: Value) -> Value | None:
    """An integer product, if float32 holds its sums or they are about to be rounded anyway."""
    depth = product(weights.shape[:-1]) if isinstance(op, Conv | ConvTranspose) else weights.shape[-2]
    exact = isinstance(depth, int) and _reach(x) * _reach(weights) * depth <= 2**24
    if not exact and not (b.only_read_as(Cast, 0) and isinstance(depth, int) and _reach(x) * _reach(weights) < 2**19):
        return None
    real = b.cast(weights, F32) if weights.data is None or weights.data.size == 0 else _as_bytes(b, weights)
    return b.cast(b.add(op, b.cast(x, F32), real), x.dtype)


def _as_bytes(b: Rewriter, weights: Value) -> Value:
    """Integer weights as floats that still take a byte each in the file, where each channel's range allows."""
    assert weights.data is not None
    columns = weights.data.reshape(-1, weights.data.shape[-1])
    low, high = columns.min(0, initial=0), columns.max(0, initial=0)
    if (high - low).max() > 255:
        return b.cast(weights, F32)
    zero = np.where((low >= -128) & (high <= 127), 0, -128 - low)
    q = Quantization.of(1, zero if zero.any() else 0, weights.rank - 1)
    return b.dequantize(b.constant(weights.data + zero, I8, quantization=q))


def padded_first(b: Rewriter, op: Conv | Pool, x: Value, *weights: Value) -> Value:
    """The windows' padding as an operator of its own."""
    if isinstance(op, AveragePool) and not op.counts_all_padding:
        return op.expand(b, x)
    fill = identity("max", x.dtype) if isinstance(op, Pool) and op.combine == "max" else 0
    x = b.pad(x, [0, *(w.before for w in op.windows), 0], [0, *(w.after for w in op.windows), 0], fill=fill)
    return b.add(replace(op, windows=_unpadded(op.windows)), x, *weights)


def _unpadded(windows: Iterable[Window]) -> tuple[Window, ...]:
    return tuple(replace(w, before=0, after=0) for w in windows)


@COMMON.on(ConvTranspose)
def cropped_afterwards(b: Rewriter, op: ConvTranspose, x: Value, weights: Value) -> Value | None:
    """Formats crop by fixed amounts, and extend only the end, by less than a stride."""
    if all(
        known([w.before, w.after]) and at_least(w.before, 0) and at_least(w.after, 1 - w.stride) for w in op.windows
    ):
        return None
    y = b.add(replace(op, windows=_unpadded(op.windows)), x, weights)
    return b.pad(y, [0, *(-w.before for w in op.windows), 0], [0, *(-w.after for w in op.windows), 0])


def sum_by_average(b: Rewriter, op: Pool, x: Value) -> Value:
    return b.add(AveragePool("mean", op.windows, ((0, 0),) * len(op.windows)), x) * math.prod(
        w.size for w in op.windows
    )


@COMMON.on(AveragePool)
def partly_counted_padding(b: Rewriter, op: AveragePool, x: Value) -> Value | None:
    return None if op.counts_all_padding or op.counts_no_padding else op.expand(b, x)


@COMMON.on(Random)
def random_float32(b: Rewriter, op: Random, key: Value) -> Value | None:
    """Runtimes draw no other type. A narrower one must not round up to 1."""
    if op.dtype == F32:
        return None
    drawn = b.add(replace(op, dtype=F32), key)
    if op.distribution == "uniform" and op.dtype.itemsize < 4:
        steps = 2.0 ** (float_info(op.dtype).nmant + 1)
        drawn = b.map("floor", drawn * steps) / steps
    return b.cast(drawn, op.dtype)


def as_rescale(op: Resize, x: Value, *spaces: set[int]) -> Rescale | None:
    """The resize that files have, if `op` is one, along one of these pairs of axes."""
    if x.rank != 4 or not any({s.axis for s in op.samplings} <= space for space in spaces):
        return None
    modes: list[Coordinates] = ["asymmetric", "half_pixel", "align_corners"] if op.linear else ["asymmetric"]
    for mode in modes:
        if all(
            _lies_at(s, x.shape[s.axis], mode) if op.linear else repeats_evenly(s, x.shape[s.axis])
            for s in op.samplings
        ):
            return Rescale(result_of(op, x).shape, op.linear, mode)
    return None


def _lies_at(s: Sampling, length: Dim, mode: Coordinates) -> bool:
    step, offset, unit = {
        "asymmetric": (length, 0, s.size),
        "half_pixel": (2 * length, length - s.size, 2 * s.size),
        "align_corners": (length - 1, 0, maximum(s.size - 1, 1)),
    }[mode]
    return length == 1 or (s.step * unit, s.offset * unit) == (step * s.unit, offset * s.unit)


def pad_by_gathers(b: Rewriter, op: Pad, x: Value) -> Value:
    for axis, (before, after, size) in enumerate(zip(op.before, op.after, x.shape, strict=True)):
        if before or after:
            places = b.iota(before + size + after) - before
            if op.mode == "edge":
                places = b.clip(places, 0, size - 1)
            elif op.mode == "wrap":
                places %= maximum(size, 1)
            else:
                repeated = op.mode == "symmetric"
                period = maximum(2 * (size - 1 + repeated), 1)
                places = b.map("min", places % period, (-places - int(repeated)) % period)
            x = b.gather(x, places, axis)
    return x


def mirrors_twice(op: Pad, x: Value) -> bool:
    sides = (pair for side in (op.before, op.after) for pair in zip(side, x.shape, strict=True))
    return op.mode != "constant" and any(amount and at_least(amount, size) for amount, size in sides)


@COMMON.on(Slice)
def odd_slice_by_gather(b: Rewriter, op: Slice, x: Value) -> Value | None:
    """A step that is zero or varies; or one backwards that may take nothing, from a start that is then anywhere."""
    for axis, (start, step, count) in enumerate(zip(op.starts, op.steps, op.shape, strict=True)):
        safe = at_least(count, 1) or start == x.shape[axis] - 1
        if not isinstance(step, int) or step == 0 or (step < 0 and not safe):
            rest = Slice(replaced(op.starts, axis, 0), replaced(op.steps, axis, 1), op.shape)
            return b.add(rest, b.add(Gather(axis), x, b.iota(count) * step + start))
    return None


@COMMON.on(Cumulate)
def cumulate_by_loop(b: Rewriter, op: Cumulate, x: Value) -> Value | None:
    if op.combine == "add":
        return None
    rows = b.move_axis(x, op.axis, 0)

    def step(i: Dim, total: Value) -> Step:
        total = b.map(op.combine, total, rows[i])
        return Step([total], [total])

    first = b.full(rows.shape[1:], identity(op.combine, x.dtype), x.dtype)
    return b.move_axis(b.loop(step, [first], limit=rows.shape[0])[1], 0, op.axis)


@COMMON.on(Suppress)
def suppress_by_loop(
    b: Rewriter, op: Suppress, boxes: Value, candidates: Value, threshold: Value, limit: Value
) -> Value:
    """Each iteration keeps the first box that is left in each group, and strikes out those that overlap it."""
    low, high = boxes[..., :2], boxes[..., 2:]

    def area(sides: Value) -> Value:
        return sides[..., 0] * sides[..., 1]

    def any_of(mask: Value) -> Value:
        return b.sum(b.cast(mask, I32)) > 0

    areas, places = area(high - low), b.iota(boxes.shape[-2])

    def step(i: Dim, left: Value, kept: Value) -> Step:
        first = b.map("equal", places, b.arg_reduce("max", b.cast(left, I32), -1, keep=True))
        box = b.sum(b.where(first[..., None], boxes, 0), -2, keep=True)
        shared = area(b.relu(b.map("min", high, box[..., 2:]) - b.map("max", low, box[..., :2])))
        overlap = shared / (area(box[..., 2:] - box[..., :2]) + areas - shared)
        rest = left & ~(first | (overlap > threshold))
        return Step([rest, kept | (first & left)], go=any_of(rest) & (b.tensor(i + 1, I64) < limit))

    return b.loop(step, [candidates, b.full(candidates.shape, False, BOOL)], go=any_of(candidates) & (limit > 0))[1]
