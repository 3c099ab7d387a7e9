"""The gradients of convolutions and pools."""

import functools
import math
from collections.abc import Sequence
from dataclasses import replace

from strop.builder import GraphBuilder
from strop.ir.dims import Dim, ceildiv, maximum, minimum
from strop.ir.graph import Value
from strop.ir.types import I32
from strop.ops.gradients import FilterGradient
from strop.ops.spatial import Conv, ConvTranspose, Pool, Window
from strop.passes.gradients.engine import Differentiator, Term, rule, tolerant


def _reversed_filter(b: GraphBuilder, weights: Value, groups: int) -> Value:
    """With the inputs and the outputs of each group exchanged."""
    swapped = b.move_axis(weights, -1, -2)
    return b.grouped_by_output(swapped, groups) if groups > 1 else swapped


@rule(Conv)
def convolution(b: Differentiator, op: Conv, g: Value, y: Value, x: Value, weights: Value) -> tuple[Term, ...]:
    by_weights = b.reshape(b.add(FilterGradient(op.windows, op.groups), x, g), weights.shape)
    spans = zip(op.windows, x.shape[1:], g.shape[1:], strict=False)
    windows = [replace(w, after=(count - 1) * w.stride + w.span - w.before - length) for w, length, count in spans]
    by_x = b.convolve_transposed(g, _reversed_filter(b, weights, op.groups), windows, groups=op.groups)
    return b.reshape(by_x, x.shape), by_weights


@rule(ConvTranspose)
def transposed(b: Differentiator, op: ConvTranspose, g: Value, y: Value, x: Value, weights: Value) -> tuple[Term, ...]:
    before, after = [minimum(w.before, 0) for w in op.windows], [minimum(w.after, 0) for w in op.windows]
    g = b.pad(g, [0, *before, 0], [0, *after, 0])  # what was added beyond the windows' reach is cropped
    windows = tuple(replace(w, before=maximum(w.before, 0), after=maximum(w.after, 0)) for w in op.windows)
    by_weights = _reversed_filter(b, b.add(FilterGradient(windows, op.groups), g, x), op.groups)
    by_x = b.convolve(g, _reversed_filter(b, weights, op.groups), windows, groups=op.groups)
    return b.reshape(by_x, x.shape), b.reshape(by_weights, weights.shape)


Table = tuple[Value, Value]  # along one axis, positions [n, m] to gather, and the tap of each, or −1 if there is none


def _inputs_of_windows(b: GraphBuilder, w: Window, length: Dim, count: Dim) -> Table:
    taps = b.iota(w.size, I32)
    places = b.iota(count, I32)[:, None] * w.stride + taps * w.dilation - w.before
    return b.clip(places, 0, length - 1), b.where((places >= 0) & (places < length), taps, -1)


def _windows_of_inputs(b: GraphBuilder, w: Window, length: Dim, count: Dim) -> Table:
    places = b.iota(length, I32)[:, None] + w.before
    windows = b.clip(places // w.stride, high=count - 1) - b.iota(minimum(ceildiv(w.span, w.stride), count), I32)
    offsets = places - windows * w.stride
    is_tap = (windows >= 0) & (offsets < w.span) & b.map("equal", offsets % w.dilation, 0)
    return b.clip(windows, 0), b.where(is_tap, offsets // w.dilation, -1)


def _gathered(b: GraphBuilder, image: Value, tables: Sequence[Table]) -> Value:
    """[batch, n, m, n, m, …, channels]."""
    for axis, (places, _) in enumerate(tables):
        image = b.gather(image, places, 1 + 2 * axis)
    return image


def _tap_numbers(b: GraphBuilder, windows: Sequence[Window], tables: Sequence[Table], like: Value) -> Value:
    """Lined up with what is gathered: the number of each tap in its window, or infinity where there is none."""
    terms = []
    for axis, (_, taps) in enumerate(tables):
        numbers = b.cast(taps, like.dtype) * math.prod(w.size for w in windows[axis + 1 :])
        lined_up = taps.shape + (1,) * (2 * (len(tables) - axis) - 1)
        terms.append(b.reshape(b.where(taps < 0, math.inf, numbers), lined_up))
    return functools.reduce(Value.__add__, terms)


@rule(Pool)
def pool(b: Differentiator, op: Pool, g: Value, y: Value, x: Value) -> Value:
    """Each input gathers from the windows that hold it, which unlike a scatter runs in vectors and on all threads.

    Of equal maxima, the first gets the gradient.
    """
    spans = list(zip(op.windows, x.shape[1:], y.shape[1:], strict=False))
    inner = list(range(2, 2 * len(spans) + 1, 2))
    holders = [_windows_of_inputs(b, *span) for span in spans]
    taps = _tap_numbers(b, op.windows, holders, g)
    if op.combine == "add":
        return b.sum(b.where(taps < math.inf, _gathered(b, g, holders), 0), inner)
    contents = [_inputs_of_windows(b, *span) for span in spans]
    is_peak = tolerant(b, "equal", _gathered(b, x, contents), b.unsqueeze(y, inner))
    last = math.prod(w.size for w in op.windows)  # stands for no tap, and differs from infinity
    first = b.reduce("min", b.where(is_peak, b.clip(_tap_numbers(b, op.windows, contents, g), high=last), last), inner)
    return b.sum(b.where(tolerant(b, "equal", _gathered(b, first, holders), taps), _gathered(b, g, holders), 0), inner)
