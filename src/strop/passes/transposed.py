"""Lowers a transposed convolution to ordinary ones, whose results interleave.

With a stride of s, output position q × s + p has the *phase* p. Each phase meets only some of the filter's taps, so it
is a convolution with those. Neighbouring phases that read the same inputs are the output channels of one convolution.
Nothing is filled up with zero weights: they would cost time, and spread a NaN beyond its window.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from strop.ir.axes import joined
from strop.ir.dims import Dim, Shape, ceildiv, maximum, minimum
from strop.ir.graph import Value
from strop.ops.base import Rules
from strop.ops.interpreter import infer
from strop.ops.spatial import ConvTranspose, Window
from strop.passes.engine import Rewriter, RuleSet

LOWERING = RuleSet()
_WIDEST_FILLED = 4  # stride, in spans of the window, whose gaps are phases like any other


@dataclass(frozen=True)
class _Phases:
    """`count` neighbouring phases of one axis. Position q of each sums the inputs at q − lag, for these `lags`."""

    count: int
    lags: tuple[int, ...]  # descending, and evenly spaced
    taps: tuple[tuple[int, ...], ...]  # for each lag, the tap of each phase


def _phases_of(w: Window) -> list[_Phases]:
    taps: dict[int, dict[int, int]] = {}  # by phase and lag
    for tap in reversed(range(w.size)):
        lag, phase = divmod(tap * w.dilation, w.stride)
        taps.setdefault(phase, {})[lag] = tap
    runs, done = [], 0
    for (lags, _), group in itertools.groupby(enumerate(sorted(taps)), lambda at: (tuple(taps[at[1]]), at[1] - at[0])):
        phases = [phase for _, phase in group]
        runs.append(_Phases(phases[0] - done, (), ()))
        runs.append(_Phases(len(phases), lags, tuple(tuple(taps[phase][lag] for phase in phases) for lag in lags)))
        done = phases[-1] + 1
    return [run for run in (*runs, _Phases(w.stride - done, (), ())) if run.count]


def _convolved(
    b: Rewriter, x: Value, weights: Value, groups: int, phases: Sequence[_Phases], spans: Sequence[tuple[Dim, Dim]]
) -> Value:
    """One run of phases on each axis, as [batch, positions, phases, positions, phases, …, channels].

    `spans` has the first position and the number of positions, for each axis.
    """
    rank, inner, channels = len(phases), weights.shape[-2], weights.shape[-1]
    counts, lengths = [run.count for run in phases], [length for _, length in spans]
    shape = [x.shape[0], *joined(list(zip(lengths, counts, strict=True))), channels]
    if not all(run.lags for run in phases):
        return b.full(shape, b.constant(0, x.dtype))
    windows = []
    for axis, (run, (first, length)) in enumerate(zip(phases, spans, strict=True)):
        weights = b.gather(weights, np.array(run.taps), 2 * axis)
        before, after = run.lags[0] - first, first + length - run.lags[-1] - x.shape[1 + axis]
        spacing = run.lags[0] - run.lags[1] if len(run.lags) > 1 else 1
        windows.append(Window(len(run.lags), 1, spacing, maximum(before, 0), maximum(after, 0)))
    # From [lag, phase, lag, phase, …, inner, group, outer] to [*lags, inner, (group, *phases, outer)].
    end, outer = 2 * rank, channels // groups
    weights = b.reshape(weights, [*weights.shape[:-1], groups, outer])
    weights = b.transpose(weights, [*range(0, end, 2), end, end + 1, *range(1, end, 2), end + 2])
    weights = b.reshape(weights, [*weights.shape[:rank], inner, channels * int(np.prod(counts))])
    y = b.convolve(x, weights, windows, groups=groups)
    for axis, (run, (first, length)) in enumerate(zip(phases, spans, strict=True), 1):
        y = b.narrow(y, axis, maximum(first - run.lags[0], 0), length)
    y = b.reshape(y, [x.shape[0], *lengths, groups, *counts, outer])
    y = b.transpose(y, [0, *joined([(1 + axis, rank + 2 + axis) for axis in range(rank)]), rank + 1, end + 2])
    return b.reshape(y, shape)


def _spread_out(b: Rewriter, op: ConvTranspose, x: Value, weights: Value, shape: Shape) -> Value:
    """Computes the windows side by side, and scatters them over zeros. So the gaps between them cost nothing more."""
    close = [replace(w, stride=w.span, before=0, after=0) if _has_wide_gaps(w) else w for w in op.windows]
    y = b.convolve_transposed(x, weights, close, groups=op.groups)
    coordinates = [b.iota(shape[0])]
    for axis, w in enumerate(op.windows, 1):
        if not _has_wide_gaps(w):
            coordinates.append(b.iota(shape[axis]))
            continue
        ends = (maximum(end, 0) for end in (w.before, w.before + shape[axis]))
        start, stop = (
            minimum(end // w.stride * w.span + minimum(end % w.stride, w.span), y.shape[axis]) for end in ends
        )
        y, places = b.narrow(y, axis, start, stop - start), b.iota(stop - start) + start
        coordinates.append(places // w.span * w.stride + places % w.span - w.before)
    grid = [b.expand(b.along(along, axis, y.rank - 1), y.shape[:-1]) for axis, along in enumerate(coordinates)]
    return b.scatter_nd(b.full(shape, b.constant(0, y.dtype)), b.stack(grid, -1), y)


def _has_wide_gaps(w: Window) -> bool:
    return w.stride > _WIDEST_FILLED * w.span


@LOWERING.on(ConvTranspose)
def transposed_convolution(b: Rewriter, op: ConvTranspose, x: Value, weights: Value) -> Value:
    (wanted,) = infer(op, Rules(), (x.type, weights.type))
    if any(map(_has_wide_gaps, op.windows)):
        return _spread_out(b, op, x, weights, wanted.shape)
    phases, spans = [_phases_of(w) for w in op.windows], []
    for w, runs, size in zip(op.windows, phases, wanted.shape[1:], strict=False):
        # Whole positions that the crop would discard are not computed, as far as less padding can leave them out.
        first = minimum(w.before // w.stride, max(lag for run in runs for lag in run.lags))
        spans.append((first, ceildiv(w.before + size, w.stride) - first))

    def interleaved(*chosen: _Phases) -> Value:
        if (axis := len(chosen)) == len(phases):
            return _convolved(b, x, weights, op.groups, chosen, spans)
        return b.concat([interleaved(*chosen, run) for run in phases[axis]], 2 * axis + 2)

    lengths = [length * w.stride for w, (_, length) in zip(op.windows, spans, strict=True)]
    y = b.reshape(interleaved(), [x.shape[0], *lengths, wanted.shape[-1]])
    for axis, (w, (first, _)) in enumerate(zip(op.windows, spans, strict=True), 1):
        y = b.narrow(y, axis, w.before - first * w.stride, wanted.shape[axis])
    return y
