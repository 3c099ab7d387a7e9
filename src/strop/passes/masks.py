"""Finds the part of an attention mask that is a window: causal, sliding or both.

Such a mask depends only on the distance `key − query`, and is a step function of it. Comparisons of positions and
banded constants give the first step functions, and elementwise operators are evaluated on their steps.
"""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from strop.ir import dims
from strop.ir.dims import Call, Dim, Expr, Shape, Symbol
from strop.ir.graph import Value
from strop.ir.types import BOOL, I32, I64, Array
from strop.ops.attention import Attention
from strop.ops.elementwise import Cast, Elementwise, Where
from strop.ops.interpreter import compute
from strop.ops.movement import Expand, Reshape, Slice, Transpose, View
from strop.ops.sizes import Dims, Iota
from strop.passes.engine import Rewriter
from strop.passes.matching import function_of, under_views, uniform
from strop.passes.views import can_fail

AS_GOOD_AS_INFINITE = 1e30  # added to a score, it leaves nothing of it

_QUERY, _KEY = Symbol("query"), Symbol("key")
_UNKNOWN = Symbol("unknown")  # in any index that a window must not depend on
_DEPTH = 12
_LARGEST_SHIFT = 1 << 30  # of a position; a larger one might wrap around


class _Steps(NamedTuple):
    """`values[n]` is for the distances from `edges[n - 1]` to just before `edges[n]`. Edges differ by known amounts."""

    edges: Shape
    values: Array


class _Window(NamedTuple):
    """The least and the greatest distance that is seen. None sets no limit."""

    low: Dim | None
    high: Dim | None


def unexpanded(x: Value) -> Value:
    while isinstance(x.op, Expand):
        (x,) = x.operands
    return x


def number_in(x: Value) -> float | None:
    """The one number that fills a constant, or a view of one."""
    return uniform(under_views(x)[0].data)


def without_windows(
    b: Rewriter, op: Attention, q: Value, k: Value, v: Value, offset: Value, *extras: Value
) -> Value | None:
    """A rule that moves a window from a mask into the operator."""
    if op.behind is not None or op.ahead is not None:
        return None
    sink, masks = op.sink_and_masks(extras)
    full = (_UNKNOWN.dim, _UNKNOWN.dim, q.shape[2], k.shape[2])
    for at, mask in enumerate(masks):
        index = _broadcast((_UNKNOWN.dim, _UNKNOWN.dim, _QUERY.dim, _KEY.dim), full, mask.shape)
        found = None
        if op.hidden == -math.inf:
            found = _take_window(b, mask, index, False if mask.dtype == BOOL else -math.inf, _DEPTH)
        if not found and len(masks) == 1:
            found = _finite_window(b, op, mask, index, q.shape[2], k.shape[2])
        if not found:
            continue
        (low, high), rest = found
        is_neutral = number_in(rest) == (mask.dtype == BOOL)
        left = [*masks[:at], *([] if is_neutral else [unexpanded(rest)]), *masks[at + 1 :]]
        position, behind, ahead = (low, 0, None) if high is None else (high, None if low is None else high - low, 0)
        assert position is not None
        assert isinstance(behind, int | None)
        (batch,) = b.broadcast_shape(*(x.shape[:1] for x in (q, k, v, offset, *extras) if x.rank == 4))
        q = b.expand(q, (batch, *q.shape[1:]))
        windowed = replace(op, behind=behind, ahead=ahead, hidden=-math.inf)
        return b.add(windowed, q, k, v, b.tensor(position, I64), *([sink] if sink else []), *left)
    return None


def _finite_window(
    b: Rewriter, op: Attention, mask: Value, index: Shape, queries: Dim, keys: Dim
) -> tuple[_Window, Value] | None:
    """A huge negative number hides as −∞ does, but only if each query sees a key: or else it weighs all alike."""
    if (steps := _steps(mask, index, _DEPTH)) is None:
        return None
    added = np.where(steps.values, 0, op.hidden) if mask.dtype == BOOL else steps.values.astype(float)
    if (window := _window(steps.edges, added == 0, added <= -AS_GOOD_AS_INFINITE)) is None:
        return None
    first_sees = window.high is None or dims.at_least(window.high, 0)
    last_sees = window.low is None or dims.at_least(keys, queries + window.low)
    return (window, b.constant(mask.dtype == BOOL, mask.dtype)) if first_sees and last_sees else None


def _take_window(b: Rewriter, x: Value, index: Shape, hides: float, depth: int) -> tuple[_Window, Value] | None:
    """A window outside which x is `hides`, and a value that is equal to x inside it."""
    if steps := _steps(x, index, depth):
        shows = not hides if x.dtype == BOOL else 0
        window = _window(steps.edges, steps.values == shows, steps.values == hides)
        return window and (window, b.expand(b.constant(shows, x.dtype), x.shape))
    for at, inner_hides in _hiding_operands(x, hides) if depth else []:
        inner_index = _index_of_operand(x, at, index)
        if found := _take_window(b, x.operands[at], inner_index, inner_hides, depth - 1):
            window, rest = found
            return window, b.again(x, *x.operands[:at], rest, *x.operands[at + 1 :])
    return None


def _hiding_operands(x: Value, hides: float) -> list[tuple[int, float]]:
    """The operands that can make x `hides` by themselves, each with the value that does so."""
    if isinstance(x.op, View):
        return [(0, hides)]
    if isinstance(x.op, Where):
        _, if_true, if_false = map(number_in, x.operands)
        if hides == if_true:
            return [(0, True), (2, hides)]
        return [(0, False), (1, hides)] if hides == if_false else []
    if function_of(x) == "not" and x.dtype == BOOL:
        return [(0, not hides)]
    joins = ("or" if hides else "and") if x.dtype == BOOL else "add"
    return [(0, hides), (1, hides)] if function_of(x) == joins else []


def _window(edges: Shape, shown: Array, hidden: Array) -> _Window | None:
    """If one run of steps is shown, and all the others are hidden."""
    (run,) = np.nonzero(shown)
    if not (shown | hidden).all() or not 0 < run.size < shown.size or run[-1] - run[0] >= run.size:
        return None
    first, last = int(run[0]), int(run[-1])
    return _Window(edges[first - 1] if first else None, edges[last] - 1 if last < len(edges) else None)


def _steps(x: Value, index: Shape, depth: int) -> _Steps | None:
    """The element of x at `index`, if the distance alone decides it."""
    if x.data is not None:
        return _diagonals(x.data, index)
    if not depth or not isinstance(x.op, View | Elementwise) or can_fail(x.op, x.operands[0]):
        return None
    if function_of(x) in ("less", "less_equal") and (compared := _comparison(x, index, depth)):
        return compared
    parts = []
    for at, operand in enumerate(x.operands):
        if (part := _steps(operand, _index_of_operand(x, at, index), depth - 1)) is None:
            return None
        parts.append(part)
    if isinstance(x.op, View):
        return parts[0]
    origin = next((edge for part in parts for edge in part.edges), 0)
    relative = [dims.known(edge - origin for edge in part.edges) for part in parts]
    known = [edges for edges in relative if edges is not None]
    if len(known) < len(parts):
        return None
    merged = sorted({edge for edges in known for edge in edges})
    starts = [-math.inf, *merged]
    arrays = [part.values[np.searchsorted(edges, starts, "right")] for part, edges in zip(parts, known, strict=True)]
    return _Steps(tuple(origin + edge for edge in merged), compute(x.op, arrays, [x.type])[0])


def _comparison(x: Value, index: Shape, depth: int) -> _Steps | None:
    low, high = (_position(y, _index_of_operand(x, at, index), depth - 1) for at, y in enumerate(x.operands))
    if low is None or high is None:
        return None
    margin = high - low - (function_of(x) == "less")  # x is true where this is not negative
    distance = _KEY.dim - _QUERY.dim
    if _is_fixed(margin - distance):
        return _Steps((distance - margin,), np.array([False, True]))
    if _is_fixed(margin + distance):
        return _Steps((margin + distance + 1,), np.array([True, False]))
    return None


def _diagonals(array: Array, index: Shape) -> _Steps | None:
    """Of a constant that is one number, or a matrix with at most three bands of equal diagonals."""
    if uniform(array) is not None:
        return _Steps((), array.flat[:1])
    for axis, i in enumerate(index):  # a mask may have been repeated for each head
        if array.shape[axis] > 1 and _UNKNOWN in dims.symbols(i) and (array == array.take([0], axis)).all():
            array = array.take([0], axis)
    matrix, place = array.squeeze(), [i for i, size in zip(index, array.shape, strict=True) if size != 1]
    if matrix.ndim != 2 or not matrix.size:
        return None
    row, column = place[0] - _QUERY.dim, place[1] - _KEY.dim
    diagonals = np.concatenate([matrix[:0:-1, 0], matrix[0]])
    (changes,) = np.nonzero(diagonals[1:] != diagonals[:-1])
    if not _is_fixed(row) or not _is_fixed(column) or changes.size > 2 or (matrix[1:, 1:] != matrix[:-1, :-1]).any():
        return None
    first = row - column - (len(matrix) - 1)  # the distance of the first diagonal
    return _Steps(tuple(first + int(at) + 1 for at in changes), diagonals[[0, *changes + 1]])


def _position(x: Value, index: Shape, depth: int) -> Dim | None:
    """The element of an integer tensor at `index`, if it is a formula of that index."""
    if x.dtype not in (I32, I64) or not depth:
        return None
    if x.data is not None:
        return _progression(x.data, index)
    if isinstance(x.op, Iota):
        return index[0]
    if isinstance(x.op, Dims):
        return x.op.values[0] if len(x.op.values) == 1 else None
    function = function_of(x)
    if not isinstance(x.op, View | Cast) and function not in ("add", "sub", "neg"):
        return None
    terms = []
    for at, operand in enumerate(x.operands):
        if (term := _position(operand, _index_of_operand(x, at, index), depth - 1)) is None:
            return None
        terms.append(term)
    if function in ("sub", "neg"):
        terms[-1] = -terms[-1]
    return dims.total(terms)


def _progression(array: Array, index: Shape) -> Dim | None:
    """Of a constant that is one number, or counts up along one axis."""
    line, place = array.squeeze(), [i for i, size in zip(index, array.shape, strict=True) if size != 1]
    if line.ndim > 1 or not line.size or abs(first := int(line.flat[0])) > _LARGEST_SHIFT:
        return None
    return first + dims.total(place) if (line == first + np.arange(line.size)).all() else None


def _is_fixed(dim: Dim) -> bool:
    return dims.symbols(dim).isdisjoint((_QUERY, _KEY, _UNKNOWN))


def _index_of_operand(x: Value, at: int, index: Shape) -> Shape:
    """Where a view or an elementwise operator reads one operand, for its element at `index`."""
    shape = x.operands[at].shape
    match x.op:
        case Transpose(order):
            return tuple(index[order.index(axis)] for axis in range(x.rank))
        case Slice(starts, steps):
            return tuple(start + step * i for start, step, i in zip(starts, steps, index, strict=True))
        case Reshape():
            return _before_reshape(index, x.shape, shape)
        case Expand() | Elementwise():
            return _broadcast(index, x.shape, shape)
    return (_UNKNOWN.dim,) * len(shape)


def _before_reshape(index: Shape, new: Shape, old: Shape) -> Shape:
    """Known for the last axes, as far back as the reshape only adds and removes axes of size 1."""
    result: list[Dim] = [0 if size == 1 else _UNKNOWN.dim for size in old]
    old_axes, new_axes = ([axis for axis, size in enumerate(shape) if size != 1] for shape in (old, new))
    for old_axis, new_axis in zip(old_axes[::-1], new_axes[::-1], strict=False):
        if old[old_axis] != new[new_axis]:
            break
        result[old_axis] = index[new_axis]
    return tuple(result)


def _broadcast(index: Shape, full: Shape, shape: Shape) -> Shape:
    """Where a tensor of `shape` is read for an index in `full`."""
    lead = len(full) - len(shape)
    result: list[Dim] = []
    for i, whole, size in zip(index[lead:], full[lead:], shape, strict=True):
        if size == 1:
            result.append(0)
        else:
            result.append(_UNKNOWN.dim if _may_stretch(size, whole) else i)
    return tuple(result)


def _may_stretch(size: Dim, whole: Dim) -> bool:
    """Whether `size` could be 1 at run time while `whole` is more. A slice's size is often min(whole, 1024)."""
    if isinstance(size, Expr) and isinstance(call := size.atom, Call) and call.kind == "min":
        return _may_stretch(call.a, whole) or _may_stretch(call.b, whole)
    return not dims.at_least(size, whole) and not dims.at_least(size, 2)
