"""Spells the operators that have no kernel of their own in those that do."""

from collections.abc import Sequence
from dataclasses import replace

from strop.ir.dims import Dim, maximum, product
from strop.ir.graph import Value
from strop.ir.types import OBJECT, working_type
from strop.ops.base import Op, Rules, replaced
from strop.ops.elementwise import Cast
from strop.ops.foreign import Callback
from strop.ops.indexing import Gather, GatherElements, GatherND
from strop.ops.interpreter import infer
from strop.ops.quantized import Dequantize, Quantize
from strop.ops.reduction import Normalize, Softmax
from strop.ops.spatial import ConvTranspose, Resize, Sampling, Window
from strop.passes.axes import joined
from strop.passes.engine import Rewriter, RuleSet

LOWERING = RuleSet()
_SHORTEST_ROW = 8  # a shorter one fills no vector, so its reductions do better across rows


def is_narrow(x: Value) -> bool:
    return x.dtype != OBJECT and x.dtype != working_type(x.dtype)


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


@LOWERING.on(Softmax, Normalize)
def as_rows(b: Rewriter, op: Softmax | Normalize, x: Value) -> Value | None:
    axes = op.axes if isinstance(op, Normalize) else (op.axis,)
    if axes == (x.rank - 1,) or not _is_row(x, axes):
        return None
    rows = b.reshape(x, [*x.shape[: axes[0]], product(x.shape[axes[0] :])])
    return b.reshape(b.add(replace(op, axes=axes[:1]) if isinstance(op, Normalize) else op, rows), x.shape)


@LOWERING.on(Softmax)
def softmax_across_rows(b: Rewriter, op: Softmax, x: Value) -> Value | None:
    if _is_row(x, [op.axis]):
        return None
    powers = b.map("exp", x - b.reduce("max", x, op.axis, keep=True))
    return powers / b.sum(powers, op.axis, keep=True)


@LOWERING.on(Normalize)
def normalize_across_rows(b: Rewriter, op: Normalize, x: Value) -> Value | None:
    if _is_row(x, op.axes):
        return None
    x = x - b.mean(x, op.axes, keep=True) if op.centre else x
    return x * (1 / b.map("sqrt", b.mean(x * x, op.axes, keep=True) + op.epsilon))


def _positions(b: Rewriter, x: Value, s: Sampling) -> tuple[Value, Value]:
    """The index at or before each sample, and how many units beyond it the sample lies."""
    unit = maximum(s.unit, 1)
    place = b.clip(b.iota(s.size) * s.step + s.offset, 0, maximum(x.shape[s.axis] - 1, 0) * unit)
    index = place // unit
    return index, place - index * unit


@LOWERING.on(Resize)
def resize_by_gathers(b: Rewriter, op: Resize, x: Value) -> Value:
    """Each corner is gathered from x itself, so that the blend is one loop with no image in between."""
    corners, shares = [x], []
    for s in op.samplings:
        index, part = _positions(b, x, s)
        indices = [index, index + b.clip(part, high=1)] if op.linear else [index]
        corners = [b.gather(corner, i, s.axis) for i in indices for corner in corners]
        if op.linear:
            shares.append(b.along(b.cast(part, x.dtype) / maximum(s.unit, 1), s.axis, x.rank))
    for share in shares:
        corners = [low * (1 - share) + high * share for low, high in zip(corners[::2], corners[1::2], strict=True)]
    return corners[0]


def _phases(b: Rewriter, weights: Value, axis: int, w: Window) -> tuple[Value, Window, Dim]:
    """One axis of a transposed convolution as `stride` ordinary ones, whose results interleave.

    Gives the weights with that axis split into [taps, stride], their window, and how much to crop from the front.
    Phases with fewer taps are filled up with zero weights, so an infinite input spoils a few more neighbours.
    """

    def padded(x: Value, at: int, amount: int) -> Value:
        return b.pad(x, [0] * x.rank, replaced((0,) * x.rank, at, amount))

    shape, size, dilation = weights.shape, w.size, w.dilation
    if w.stride > 1 and dilation > 1:
        spread = padded(b.unsqueeze(weights, axis + 1), axis + 1, dilation - 1)
        weights = b.narrow(b.reshape(spread, replaced(shape, axis, size * dilation)), axis, 0, w.span)
        size, dilation = w.span, 1
    taps = -(-size // w.stride)
    weights = b.reshape(padded(weights, axis, taps * w.stride - size), replaced(shape, axis, taps, w.stride))
    reach = (taps - 1) * dilation
    # Whole positions that the crop would discard are not computed, and those that it would add are.
    before = maximum(reach - w.before // w.stride, 0)
    after = maximum(reach - ((reach + 1) * w.stride - w.span + w.after) // w.stride, 0)
    return b.flip(weights, axis), Window(taps, 1, dilation, before, after), w.before - (reach - before) * w.stride


@LOWERING.on(ConvTranspose)
def transposed_convolution(b: Rewriter, op: ConvTranspose, x: Value, weights: Value) -> Value:
    (wanted,) = infer(op, Rules(), (x.type, weights.type))
    count, strides = len(op.windows), [w.stride for w in op.windows]
    inner, outer = weights.shape[-2], weights.shape[-1] // op.groups
    windows, crops = [], []
    for axis, w in enumerate(op.windows):
        weights, window, crop = _phases(b, weights, 2 * axis, w)
        windows.append(window)
        crops.append(crop)
    # From [tap, phase, tap, phase, …, inner, group, outer] to [*taps, inner, (group, *phases, outer)].
    end = 2 * count
    weights = b.reshape(weights, [*weights.shape[:-1], op.groups, outer])
    weights = b.transpose(weights, [*range(0, end, 2), end, end + 1, *range(1, end, 2), end + 2])
    weights = b.reshape(weights, [*weights.shape[:count], inner, product(weights.shape[count + 1 :])])
    y = b.convolve(x, weights, windows, groups=op.groups)
    batch, *space, _ = y.shape
    y = b.reshape(y, [batch, *space, op.groups, *strides, outer])
    y = b.transpose(y, [0, *joined([(1 + axis, count + 2 + axis) for axis in range(count)]), count + 1, end + 2])
    y = b.reshape(y, [batch, *map(product, zip(space, strides, strict=True)), wanted.shape[-1]])
    for axis, crop in enumerate(crops, 1):
        y = b.narrow(y, axis, crop, wanted.shape[axis])
    return y
