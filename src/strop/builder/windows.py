"""Sliding windows and scales, from the plain numbers that users and files give."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace
from fractions import Fraction
from numbers import Integral
from typing import Any, Literal, TypeAlias

from strop.errors import ModelError
from strop.ir.dims import MAX_SIZE, Dim, Expr, ceildiv, maximum, minimum
from strop.ops.spatial import Window

PerAxis: TypeAlias = int | Sequence[int]
Padding: TypeAlias = int | Sequence[int | tuple[Dim, Dim]] | Literal["same", "valid"]


def per_axis(given: Any, rank: int, what: str) -> list[Any]:
    """One item for each spatial axis, from that or from one for all."""
    items = list(given) if isinstance(given, Iterable) else [given]
    if len(items) not in (1, rank):
        raise ModelError(f"{what} must be one number, or one for each of the {rank} spatial axes, got {given!r}")
    return items * (rank // len(items))


def whole(given: Any, what: str, least: int) -> Any:
    if isinstance(given, Expr):
        return given
    if not isinstance(given, Integral) or int(given) < least:
        raise ModelError(f"{what} must be a whole number of at least {least}, got {given!r}")
    return int(given)


def as_ratio(scale: float) -> Fraction:
    """The simple fraction that a float stands for."""
    if not 1 / 4096 <= scale <= MAX_SIZE:
        raise ModelError(f"a scale must be positive and finite, got {scale:g}")
    return Fraction(float(scale)).limit_denominator(4096)


def windows_over(
    lengths: Sequence[Dim], size: PerAxis, stride: PerAxis = 1, padding: Padding = 0, dilation: PerAxis = 1
) -> list[Window]:
    steps = {"the window's size": size, "the stride": stride, "the dilation": dilation}
    columns = [[whole(n, what, 1) for n in per_axis(given, len(lengths), what)] for what, given in steps.items()]
    windows = [Window(*fields) for fields in zip(*columns, strict=True)]
    if isinstance(padding, str):
        if padding not in ("same", "valid"):
            raise ModelError(f"padding must be 'same', 'valid' or numbers, got {padding!r}")
        return [w.same(length) if padding == "same" else w for w, length in zip(windows, lengths, strict=True)]
    return [_padded(w, sides) for w, sides in zip(windows, per_axis(padding, len(lengths), "padding"), strict=True)]


def _padded(w: Window, sides: Any) -> Window:
    pair = list(sides) if isinstance(sides, Iterable) else [sides, sides]
    if len(pair) != 2:
        raise ModelError(f"the padding of an axis is a number, or a pair (before, after), got {sides!r}")
    return replace(w, before=whole(pair[0], "padding", 0), after=whole(pair[1], "padding", 0))


def rounded_up(w: Window, length: Dim, *, start_inside: bool = True) -> Window:
    """With a last position that overhangs the end; with `start_inside`, unless that would start past the input."""
    count = ceildiv(length + w.before + w.after - w.span, w.stride) + 1
    if start_inside:
        count = minimum(count, ceildiv(length + w.before, w.stride))
    if count == w.count(length):
        return w
    return replace(w, after=maximum((count - 1) * w.stride + w.span - length - w.before, 0))


def rounded_to_zero(w: Window, length: Dim) -> Window:
    """With one position where the window is longer than the padded axis by less than a stride.

    ONNX Runtime's pools have it, since they count positions with C's division, which rounds towards zero.
    """
    shortest = w.span - w.before - w.after  # of the axes that the window fits
    if w.stride == 1 or length == 0 or not isinstance(shortest, int) or shortest <= 1:
        return w
    extended = maximum(length, shortest)
    if shortest > w.stride:
        extended = minimum(extended, length + w.stride - 1)
    return replace(w, after=w.after + extended - length)
