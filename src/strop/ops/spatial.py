"""Convolution, pooling and resizing. Images are channels-last: [batch, *space, channels]."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, Literal, Self

import numpy as np

from strop.errors import ModelError
from strop.ir.axes import Order
from strop.ir.dims import MAX_SIZE, Dim, Shape, ceildiv, known, maximum, positive
from strop.ir.graph import Role
from strop.ir.records import record
from strop.ir.types import I64, Array, TensorType
from strop.ops.base import FLOAT, NUMBER, PYTHON_STEP, AlongAxes, Op, Rules, ints, replaced
from strop.ops.elementwise import ORDERED
from strop.ops.linear import matrix_product
from strop.ops.reduction import identity


@record
class Window:
    """How a filter slides along one axis, which is padded by `before` and `after`."""

    size: int
    stride: int = 1
    dilation: int = 1
    before: Dim = 0
    after: Dim = 0

    @property
    def span(self) -> int:
        return (self.size - 1) * self.dilation + 1

    def count(self, length: Dim) -> Dim:
        """How many positions fit."""
        return (length + self.before + self.after - self.span) // self.stride + 1

    def source(self, position: Dim, tap: Dim) -> Dim:
        """The input index under one tap of the filter."""
        return position * self.stride + tap * self.dilation - self.before

    def same(self, length: Dim, *, extra_first: bool = False) -> "Window":
        """Padded to give ceil(length / stride) positions. An odd amount has its extra at the end, or first."""
        padding = maximum((ceildiv(length, self.stride) - 1) * self.stride + self.span - length, 0)
        before = (padding + extra_first) // 2
        return replace(self, before=before, after=padding - before)

    def __repr__(self) -> str:
        extras = {"stride": self.stride != 1, "dilation": self.dilation != 1}
        text = "".join(f" {name} {getattr(self, name)}" for name, shown in extras.items() if shown)
        return f"{self.size}{text}" + (f" pad {self.before}+{self.after}" if self.before or self.after else "")


def _check_windows(rules: Rules, x: TensorType, windows: Sequence[Window]) -> None:
    rules.require(windows and x.rank == len(windows) + 2, f"{len(windows)} spatial axes do not suit {x}")
    for w in windows:
        rules.require(min(w.size, w.stride, w.dilation) > 0, "a window needs positive sizes and steps")
        extents = (w.span, w.stride, w.dilation, w.before, w.after)
        if any(isinstance(n, int) and abs(n) > MAX_SIZE for n in extents):
            raise ModelError(f"the window {w} reaches beyond the longest axis, of {MAX_SIZE}")


def _counts(rules: Rules, x: TensorType, windows: Sequence[Window]) -> Shape:
    _check_windows(rules, x, windows)
    for window, length in zip(windows, x.shape[1:], strict=False):
        rules.at_least(window.before, 0, "padding")
        rules.at_least(window.after, 0, "padding")
        rules.guard(window.count(length), False, f"a window of {window.span} does not fit an axis of size {{}}", length)
    return tuple(window.count(length) for window, length in zip(windows, x.shape[1:], strict=False))


def under_taps(x: Array, windows: Sequence[Window], fill: float) -> Iterator[tuple[tuple[int, ...], Array]]:
    """Each tap of the filter, with the input element that it meets at every position."""
    counts = ints([w.count(length) for w, length in zip(windows, x.shape[1:], strict=False)])
    widths = [(0, 0), *(ints([w.before, w.after]) for w in windows), (0, 0)]
    padded = np.pad(x, widths, constant_values=x.dtype.type(fill))
    for tap in np.ndindex(*(w.size for w in windows)):
        spans = zip(windows, tap, counts, strict=True)
        yield tap, padded[:, *(slice(t * w.dilation, t * w.dilation + n * w.stride, w.stride) for w, t, n in spans)]


def _cost_of_taps(x: Array, windows: Sequence[Window], each: int) -> int:
    """The folding cost of padding x, and then going through `each` elements for every tap."""
    batch, *lengths, channels = x.shape
    padded = ints([n + w.before + w.after for n, w in zip(lengths, windows, strict=True)])
    return int(abs(batch * math.prod(padded) * channels) + math.prod(w.size for w in windows) * (PYTHON_STEP + each))


def _mix_channels(x: Array, weights: Array, groups: int) -> Any:
    """[..., groups × i] with weights [i, groups × o] gives [..., groups × o]."""
    inner, outer = weights.shape[0], weights.shape[1] // groups
    if inner == 1:
        return np.repeat(x, outer, -1) * weights[0]
    rows = x.reshape(int(np.prod(x.shape[:-1])), groups, inner).transpose(1, 0, 2)
    mixed = matrix_product(rows, weights.reshape(inner, groups, outer).transpose(1, 0, 2))
    return mixed.transpose(1, 0, 2).reshape(*x.shape[:-1], groups * outer)


@record
class _Filter(Op):
    """Weights are [*window, input channels / groups, output channels]."""

    windows: tuple[Window, ...]
    groups: int = 1

    def check_weights(self, rules: Rules, x: TensorType, weights: TensorType) -> None:
        rules.same_dtype(x, weights)
        rules.category(x, NUMBER)
        sizes = tuple(window.size for window in self.windows)
        rules.require(weights.shape[:-2] == sizes, f"weights {weights} do not have the window's size {list(sizes)}")
        rules.require(self.groups > 0, f"the number of groups must be positive, got {self.groups}")
        rules.equal(x.shape[-1], weights.shape[-2] * self.groups, "the channels of the input and of the weights")
        message = f"{{}} output channels cannot form {self.groups} groups"
        rules.guard(weights.shape[-1] % self.groups, True, message, weights.shape[-1])

    def working_axes(self, shape: Shape) -> Sequence[int]:
        return range(1, len(shape))

    def folding_cost(self, size: int, *arrays: Array) -> int:
        x, weights = arrays
        return _cost_of_taps(x, self.windows, super().folding_cost(size, *arrays) + size * weights.shape[-2] // 16)


@record
class Conv(_Filter):
    role = Role.ANCHOR
    rereads = True

    def infer(self, rules: Rules, x: TensorType, weights: TensorType) -> TensorType:
        counts = _counts(rules, x, self.windows)
        self.check_weights(rules, x, weights)
        return x.with_shape((x.shape[0], *counts, weights.shape[-1]))

    def evaluate(self, x: Array, weights: Array) -> Any:
        return sum(_mix_channels(part, weights[tap], self.groups) for tap, part in under_taps(x, self.windows, 0))


@record
class ConvTranspose(_Filter):
    """Input position p adds to output `window.source(p, tap)`. So padding crops the result, and may be negative."""

    def _lengths(self, shape: Shape) -> Shape:
        return tuple(
            (n - 1) * w.stride + w.span - w.before - w.after for w, n in zip(self.windows, shape[1:], strict=False)
        )

    def infer(self, rules: Rules, x: TensorType, weights: TensorType) -> TensorType:
        _check_windows(rules, x, self.windows)
        self.check_weights(rules, x, weights)
        return x.with_shape((x.shape[0], *self._lengths(x.shape), weights.shape[-1]))

    def evaluate(self, x: Array, weights: Array) -> Array:
        lengths = ints(self._lengths(x.shape))
        result = np.zeros((x.shape[0], *lengths, weights.shape[-1]), x.dtype)
        for tap in np.ndindex(*weights.shape[:-2]):
            spans = zip(self.windows, tap, x.shape[1:], strict=False)
            places = [np.array([w.source(p, t) for p in range(n)], I64) for w, t, n in spans]
            inside = [np.flatnonzero((p >= 0) & (p < length)) for p, length in zip(places, lengths, strict=True)]
            targets: Any = np.ix_(*(p[i] for p, i in zip(places, inside, strict=True)))
            sources: Any = np.ix_(*inside)
            result[:, *targets] += _mix_channels(x[:, *sources], weights[tap], self.groups)
        return result


@record
class Pool(Op):
    """The sum or the maximum under a window. Padding takes no part."""

    combine: Literal["add", "max"]
    windows: tuple[Window, ...]
    role = Role.ANCHOR
    rereads = True

    def infer(self, rules: Rules, x: TensorType) -> TensorType:
        rules.category(x, NUMBER)
        counts = _counts(rules, x, self.windows)
        return x.with_shape((x.shape[0], *counts, x.shape[-1]))

    def evaluate(self, x: Array) -> Array:
        combine = np.add if self.combine == "add" else np.maximum
        result, *parts = (part for _, part in under_taps(x, self.windows, identity(self.combine, x.dtype)))
        for part in parts:
            result = combine(result, part)
        return result

    def working_axes(self, shape: Shape) -> Sequence[int]:
        return range(1, len(shape))

    def folding_cost(self, size: int, *arrays: Array) -> int:
        return _cost_of_taps(arrays[0], self.windows, super().folding_cost(size, *arrays))


@record
class Sampling:
    """Along `axis`, element i of `size` lies at (i × step + offset) / unit in the input, so ties are exact."""

    axis: int
    size: Dim
    step: Dim
    offset: Dim
    unit: Dim


@record
class Resize(AlongAxes):
    """Takes the element at the floor of each position, or blends the two around it. Positions stop at the edges."""

    samplings: tuple[Sampling, ...]
    linear: bool

    def infer(self, rules: Rules, x: TensorType) -> TensorType:
        rules.axes(x, *(s.axis for s in self.samplings))
        rules.category(x, FLOAT if self.linear else ORDERED)
        shape = x.shape
        for s in self.samplings:
            rules.at_least(x.shape[s.axis], positive(s.size), "the size of a resized axis")
            rules.at_least(s.unit, positive(s.size), "the unit of a resize")
            if fixed := known([s.size * s.step, s.offset, x.shape[s.axis] * s.unit, s.step, s.unit]):
                rules.require(sum(map(abs, fixed)) < 2**63, "the positions of the resize do not fit in 64 bits")
            shape = replaced(shape, s.axis, s.size)
        return x.with_shape(shape)

    def evaluate(self, x: Array) -> Array:
        for s in self.samplings:
            size, step, offset, unit = ints([s.size, s.step, s.offset, s.unit])
            last = x.shape[s.axis] - 1
            index, part = np.divmod(np.clip(np.arange(size, dtype=I64) * step + offset, 0, last * unit), max(unit, 1))
            low = x.take(index, s.axis)
            if self.linear:
                share = (part / unit).astype(x.dtype).reshape(-1, *[1] * (x.ndim - s.axis - 1))
                low = low * (1 - share) + x.take(np.minimum(index + (part > 0), last), s.axis) * share
            x = low
        return x

    def working_axes(self, shape: Shape) -> Sequence[int]:
        return [s.axis for s in self.samplings]

    def on_source_axes(self, order: Order) -> Self:
        return replace(self, samplings=tuple(replace(s, axis=order[s.axis]) for s in self.samplings))
