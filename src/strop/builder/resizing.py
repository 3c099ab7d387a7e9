"""Resizing, in all the ways that ONNX and OpenVINO have.

Element i of a resized axis lies at (i × step + offset) / unit in the input. Where the scale is known at load these are
integers, and nearest and linear modes are one core operator. Everything else gathers taps and weighs them.
"""

import math
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import Any

import numpy as np

from strop.builder import GraphBuilder
from strop.errors import ModelError
from strop.ir import dims
from strop.ir.dims import Dim
from strop.ir.graph import Value
from strop.ir.records import record
from strop.ir.types import F32, F64, I64, is_float, working_type
from strop.ops.spatial import Sampling


@record
class Change:
    """The scale is `up / down`, which are both sizes, or both float64 scalars."""

    axis: int
    size: Dim
    up: Any
    down: Any


@record
class Method:
    """The words are ONNX's. The rounding "simple" goes up where an axis shrinks, and down elsewhere."""

    mode: str
    transform: str
    rounding: str = "round_prefer_floor"
    antialias: bool = False
    exclude_outside: bool = False
    cubic: float = -0.75


# (step, offset, unit) from the old and new lengths, the scale, and 1 if the new length is above 1, else 0.
COORDINATES: dict[str, Callable[[Any, Any, Any, Any, Any], tuple[Any, Any, Any]]] = {
    "half_pixel": lambda old, new, up, down, many: (2 * down, down - up, 2 * up),
    "half_pixel_symmetric": lambda old, new, up, down, many: (2 * down, (old - 1) * up - (new - 1) * down, 2 * up),
    "pytorch_half_pixel": lambda old, new, up, down, many: (2 * down, (down - up) * many, 2 * up),
    "align_corners": lambda old, new, up, down, many: (old - 1, 0 * old, new - many),
    "asymmetric": lambda old, new, up, down, many: (down, 0 * old, up),
    "tf_half_pixel_for_nn": lambda old, new, up, down, many: (2 * down, down, 2 * up),
}
# What to add before taking the floor: halves of an element, and whether to stop just short of that.
_ROUNDING = {"floor": (0, 0), "round_prefer_ceil": (1, 0), "round_prefer_floor": (1, 1), "ceil": (2, 1)}


def _fraction(scale: float, slack: float = 0) -> Fraction:
    """A simple fraction that rounds to this float32 or lies within `slack` above it: 10 × 0.7 is 7, not just below."""
    if not 1 / dims.MAX_SIZE <= scale <= dims.MAX_SIZE:
        raise ModelError(f"a scale must be positive, and between 2⁻³¹ and 2³¹, got {scale:g}")
    candidates = (Fraction(scale).limit_denominator(10**digits) for digits in range(1, 10))
    close = (f for f in candidates if np.float32(f) == np.float32(scale) or 0 <= f - scale <= slack)
    return next(close, Fraction(scale))


def by_scales(b: GraphBuilder, x: Value, axes: Sequence[int], scales: Value, *, slack: float = 0) -> list[Change]:
    """A new size is floor(old size × (scale + slack)), so that with some slack 3 × 0.333333 is 1."""
    with b.rules() as rules:
        rules.require(scales.rank == 1 and is_float(scales.dtype), f"scales must be a float vector, got {scales.type}")
        rules.equal(scales.size, len(axes), "the numbers of scales and of axes")
    if scales.data is None:
        sizes = b.dims(
            b.cast((scales + slack if slack else scales) * b.tensor([x.shape[axis] for axis in axes], F32), I64), low=0
        )
        return [Change(axis, sizes[i], b.cast(scales[i], F64), b.tensor(1, F64)) for i, axis in enumerate(axes)]
    changes = []
    for axis, scale in zip(axes, map(float, scales.data), strict=True):
        exact, generous, length = _fraction(scale), _fraction(scale, slack), x.shape[axis]
        size = length * generous.numerator // generous.denominator
        changes.append(Change(axis, size, exact.numerator, exact.denominator))
    return changes


def by_sizes(x: Value, axes: Sequence[int], sizes: Sequence[Dim]) -> list[Change]:
    if len(sizes) != len(axes):
        raise ModelError(f"{len(sizes)} sizes do not suit {len(axes)} axes")
    result = []
    for axis, size in zip(axes, sizes, strict=True):
        factor = dims.floordiv(size, x.shape[axis])
        whole = isinstance(factor, int) and factor > 0 and factor * x.shape[axis] == size
        result.append(Change(axis, size, *((factor, 1) if whole else (size, x.shape[axis]))))
    return result


def resized(b: GraphBuilder, x: Value, changes: Sequence[Change], how: Method) -> Value:
    y = for_blending(b, x, how)
    changes = [c for c in changes if (c.size, c.up) != (x.shape[c.axis], c.down)]
    changes = [c for c in changes if c.axis or not b.was_batch(c.size, x.shape[0])]  # constant sizes hold the batch too
    simple = how.mode == "nearest" or (how.mode == "linear" and not how.antialias)
    if simple and not any(isinstance(c.up, Value) for c in changes):
        y = b.resample(y, [_sampling(how, c, x.shape[c.axis]) for c in changes], linear=how.mode == "linear")
    else:
        for c in changes:
            known = (x.shape[c.axis], c.size, c.up, c.down, dims.positive(c.size - 1))
            step, offset, unit = COORDINATES[how.transform](*(b.tensor(v, F64) for v in known))
            y = interpolated(b, y, how, c, (b.iota(c.size, F64) * step + offset) / unit)
    return rounded_like(b, y, x)


def for_blending(b: GraphBuilder, x: Value, how: Method) -> Value:
    return x if how.mode == "nearest" else b.cast(x, working_type(x.dtype) if is_float(x.dtype) else F32)


def rounded_like(b: GraphBuilder, y: Value, x: Value) -> Value:
    return b.restore_type(b.map("round", y) if is_float(y.dtype) and not is_float(x.dtype) else y, x.dtype)


def _rounding(how: Method, shrinks: bool) -> tuple[int, int]:
    return _ROUNDING[("ceil" if shrinks else "floor") if how.rounding == "simple" else how.rounding]


def _sampling(how: Method, c: Change, length: Dim) -> Sampling:
    step, offset, unit = COORDINATES[how.transform](length, c.size, c.up, c.down, dims.positive(c.size - 1))
    if how.mode == "nearest":
        halves, short = _rounding(how, dims.at_least(c.down, c.up + 1))
        step, offset, unit = 2 * step, 2 * offset + halves * unit - short, 2 * unit
    if isinstance(step, int) and isinstance(unit, int) and isinstance(offset, int):
        common = math.gcd(step, unit, 0 if how.mode == "nearest" else offset) or 1
        step, offset, unit = step // common, offset // common, unit // common
    return Sampling(c.axis, c.size, step, offset, unit)


def cubic_weight(b: GraphBuilder, distance: Value, a: float) -> Value:
    """Keys' cubic convolution kernel."""
    near = (distance * (a + 2) - (a + 3)) * distance * distance + 1
    far = (((distance - 5) * distance + 8) * distance - 4) * a
    return b.where(distance <= 1, near, b.where(distance < 2, far, 0))


def interpolated(b: GraphBuilder, x: Value, how: Method, c: Change, places: Value) -> Value:
    """x at the given float64 places along one axis."""
    last, scale = x.shape[c.axis] - 1, b.tensor(c.up, F64) / b.tensor(c.down, F64)
    if how.mode == "nearest":
        shrunk, grown = (
            b.map("ceil", places + (halves / 2 - 1)) if short else b.map("floor", places + halves / 2)
            for halves, short in (_rounding(how, True), _rounding(how, False))
        )
        return b.gather(x, b.clip(b.cast(b.where(scale < 1, shrunk, grown), I64), 0, last), c.axis)
    narrowing = b.clip(scale, high=1) if how.antialias else b.tensor(1, F64)
    (reach,) = b.dims(b.cast(b.map("ceil", (2 if how.mode == "cubic" else 1) / narrowing), I64), low=1)
    taps = b.cast(b.map("floor", places), I64)[:, None] + (b.iota(2 * reach) + (1 - reach))
    distance = abs(b.cast(taps, F64) - places[:, None]) * narrowing
    weights = cubic_weight(b, distance, how.cubic) if how.mode == "cubic" else b.relu(1 - distance)
    if how.exclude_outside:
        weights = b.where((taps >= 0) & (taps <= last), weights, 0)
    weights = b.cast(weights / b.sum(weights, 1, keep=True), x.dtype)
    weights = b.reshape(weights, weights.shape + (1,) * (x.rank - 1 - c.axis))
    return b.sum(b.gather(x, b.clip(taps, 0, last), c.axis) * weights, c.axis + 1)
