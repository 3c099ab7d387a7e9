"""Spells the operators that have no kernel of their own in those that do."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from strop.builder import GraphBuilder
from strop.ir.axes import joined
from strop.ir.dims import Dim, at_least, floordiv, maximum, product, typical
from strop.ir.graph import Value
from strop.ir.types import F64, OBJECT, DType, is_float, working_type
from strop.ops.base import Op, Rules
from strop.ops.elementwise import Cast, Where
from strop.ops.foreign import Callback
from strop.ops.indexing import Gather, GatherElements, GatherND, ScatterND
from strop.ops.interpreter import infer
from strop.ops.quantized import Dequantize, Quantize
from strop.ops.reduction import LogSoftmax, Normalize, Softmax, identity
from strop.ops.spatial import Pool, Resize, Sampling
from strop.passes.engine import Rewriter, RuleSet

LOWERING = RuleSet()
ROWS = RuleSet()  # for kernels that work along the last axis alone
_SHORTEST_ROW = 8  # a shorter one fills no vector, so its reductions do better across rows


def is_narrow(x: Value) -> bool:
    return x.dtype != OBJECT and x.dtype != working_type(x.dtype)


def in_wider_type(b: Rewriter, op: Op, inputs: Sequence[Value], types: Sequence[DType]) -> Value | None:
    """The operator computed in the first of `types` that can hold its data. None if none can, or the data has one."""
    indexing = isinstance(op, Gather | GatherElements | GatherND | ScatterND)
    data = [i for i in range(len(inputs)) if not (indexing and i == 1) and not (isinstance(op, Where) and i == 0)]
    if not data or (dtype := inputs[data[0]].dtype) in types or dtype == OBJECT:
        return None
    wider = (x for x in types if is_float(x) == is_float(dtype) and np.can_cast(working_type(dtype), x))
    if (wide := next(wider, None)) is None:
        return None
    (wanted,) = infer(op, Rules(), (x.type for x in inputs))
    operands = [b.cast(b.reinterpret(x, None), wide) if i in data else x for i, x in enumerate(inputs)]
    return b.reinterpret(b.cast(b.add(op, *operands), wanted.dtype), wanted.quantization)


@LOWERING.on(Op)
def narrow_arithmetic(b: Rewriter, op: Op, *inputs: Value) -> Value | None:
    if op.moves or not any(map(is_narrow, inputs)) or isinstance(op, Cast | Callback | Quantize | Dequantize):
        return None
    (wanted,) = infer(op, Rules(), (x.type for x in inputs))
    return b.cast(b.add(op, *(b.cast(x, working_type(x.dtype)) for x in inputs)), wanted.dtype)


@LOWERING.on(Gather, GatherElements, GatherND)
def narrow_indices(b: Rewriter, op: Op, x: Value, indices: Value) -> Value | None:
    return b.add(op, x, b.cast(indices, working_type(indices.dtype))) if is_narrow(indices) else None


def _is_row(x: Value, axes: Sequence[int]) -> bool:
    """Whether the axes form one contiguous row that is long enough for a kernel."""
    length = product(x.shape[axis] for axis in axes)
    trailing = all(axis in axes or x.shape[axis] == 1 for axis in range(min(axes, default=0), x.rank))
    return trailing and (not isinstance(length, int) or length >= _SHORTEST_ROW)


@ROWS.on(Softmax, LogSoftmax, Normalize)
def as_rows(b: Rewriter, op: Softmax | LogSoftmax | Normalize, x: Value) -> Value | None:
    axes = op.axes if isinstance(op, Normalize) else (op.axis,)
    if axes == (x.rank - 1,) or not _is_row(x, axes):
        return None
    rows = b.reshape(x, [*x.shape[: axes[0]], product(x.shape[axes[0] :])])
    return b.reshape(b.add(replace(op, axes=axes[:1]) if isinstance(op, Normalize) else op, rows), x.shape)


@ROWS.on(Softmax)
def softmax_across_rows(b: Rewriter, op: Softmax, x: Value) -> Value | None:
    if _is_row(x, [op.axis]):
        return None
    powers = b.map("exp", x - b.reduce("max", x, op.axis, keep=True))
    return powers / b.sum(powers, op.axis, keep=True)


@ROWS.on(LogSoftmax)
def log_softmax_across_rows(b: Rewriter, op: LogSoftmax, x: Value) -> Value | None:
    return None if _is_row(x, [op.axis]) else op.expand(b, x)


@ROWS.on(Normalize)
def normalize_across_rows(b: Rewriter, op: Normalize, x: Value) -> Value | None:
    if _is_row(x, op.axes):
        return None

    # In float64 the squares of float32 neither overflow nor vanish, and they have digits to spare for a large mean.
    def statistic(term: Callable[[Value], Value]) -> Value:
        return b.mean(term(b.cast(x, F64)), op.axes, keep=True)

    if not op.centre:
        return x * b.cast(1 / b.map("sqrt", statistic(lambda y: y * y) + op.epsilon), x.dtype)
    mean = statistic(lambda y: y)
    scale = 1 / b.map("sqrt", statistic(lambda y: (y - mean) * (y - mean)) + op.epsilon)
    rounded = b.cast(mean, x.dtype)
    return (x - rounded - b.cast(mean - b.cast(rounded, F64), x.dtype)) * b.cast(scale, x.dtype)


def pool_by_slices(b: Rewriter, op: Pool, x: Value) -> Value:
    """The pool as elementwise operators on slices. A window is a box, so it is combined one axis at a time."""
    counts = [w.count(size) for w, size in zip(op.windows, x.shape[1:], strict=False)]
    before, after = (0, *(w.before for w in op.windows), 0), (0, *(w.after for w in op.windows), 0)
    x = b.pad(x, before, after, fill=identity(op.combine, x.dtype))
    for axis, (w, count) in enumerate(zip(op.windows, counts, strict=True), 1):
        taps = [b.narrow(x, axis, tap * w.dilation, count, w.stride) for tap in range(w.size)]
        x = functools.reduce(functools.partial(b.map, op.combine), taps)
    return x


def repeats_evenly(s: Sampling, length: Dim) -> bool:
    """Whether nearest sampling takes each element equally often."""
    count = floordiv(s.size, length)
    if not isinstance(count, int) or (s.size, s.unit) != (count * length, count * s.step) or not at_least(s.offset, 0):
        return False
    return at_least(s.step - 1, s.offset) or at_least(s.step, 2 * s.offset)


def sample_positions(b: GraphBuilder, x: Value, s: Sampling) -> tuple[Value, Value]:
    """The index at or before each sample, and how many units beyond it the sample lies."""
    unit = maximum(s.unit, 1)
    place = b.clip(b.iota(s.size) * s.step + s.offset, 0, maximum(x.shape[s.axis] - 1, 0) * unit)
    index = place // unit
    return index, place - index * unit


@LOWERING.on(Resize)
def repeat_within_rows(b: Rewriter, op: Resize, x: Value) -> Value | None:
    """Along the last axis, a gather takes one element at a time, and a broadcast takes vectors."""
    if op.linear or x.rank - 1 not in op.working_axes(x.shape):
        return None
    if not all(repeats_evenly(s, x.shape[s.axis]) for s in op.samplings):
        return None
    counts = {s.axis: floordiv(s.size, x.shape[s.axis]) for s in op.samplings}
    pairs = [(size, counts[axis]) if axis in counts else (size,) for axis, size in enumerate(x.shape)]
    spread = b.reshape(x, joined([(size, *[1] * len(count)) for size, *count in pairs]))
    return b.reshape(b.expand(spread, joined(pairs)), list(map(product, pairs)))


@LOWERING.on(Resize)
def resize_rows_first(b: Rewriter, op: Resize, x: Value) -> Value | None:
    """Gathers along the last axis are slow, so they are done before the other axes grow."""
    rows = [s for s in op.samplings if s.axis == x.rank - 1]
    others = [s for s in op.samplings if s not in rows]
    if (
        not rows
        or b.exact
        or typical(product(s.size for s in others)) <= typical(product(x.shape[s.axis] for s in others))
    ):
        return None
    return b.resample(b.resample(x, rows, linear=op.linear), others, linear=op.linear)


@LOWERING.on(Resize)
def resize_by_gathers(b: Rewriter, op: Resize, x: Value) -> Value:
    """Each corner is gathered from x itself, so that the blend is one loop with no image in between."""
    corners, shares = [x], []
    for s in op.samplings:
        index, part = sample_positions(b, x, s)
        indices = [index, index + b.clip(part, high=1)] if op.linear else [index]
        corners = [b.gather(corner, i, s.axis) for i in indices for corner in corners]
        if op.linear:
            shares.append(b.along(b.cast(part, x.dtype) / maximum(s.unit, 1), s.axis, x.rank))
    for share in shares:
        corners = [low * (1 - share) + high * share for low, high in zip(corners[::2], corners[1::2], strict=True)]
    return corners[0]
