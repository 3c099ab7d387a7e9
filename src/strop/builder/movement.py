"""Rearranging and indexing tensors."""

from __future__ import annotations

import operator
import reprlib
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import accumulate
from typing import TYPE_CHECKING, Any

import numpy as np
import numpy.typing as npt

from strop.builder.sizes import as_shape
from strop.errors import ModelError
from strop.files import limits
from strop.ir import dims
from strop.ir.dims import MAX_SIZE, Dim, Expr, clamp, maximum, minimum, positive, product
from strop.ir.graph import Value
from strop.ir.types import F32, I64, is_half, is_integer, show_shape, working_type
from strop.ops.base import replaced
from strop.ops.elementwise import Cast
from strop.ops.indexing import Combine, Gather, GatherElements, GatherND, ScatterND
from strop.ops.movement import Concat, Expand, Pad, PadMode, Reshape, Slice, Transpose
from strop.ops.sizes import Iota

if TYPE_CHECKING:
    from strop.builder.core import GraphBuilder, Operand


def axis_of(axis: int, rank: int) -> int:
    """An axis that may count from the end, as one that does not."""
    if not -rank <= axis < rank:
        raise ModelError(f"there is no axis {axis} in a tensor of rank {rank}")
    return int(axis) % rank


def axes_of(axes: int | Iterable[int] | None, rank: int) -> tuple[int, ...]:
    """Sorted; None means all."""
    listed = range(rank) if axes is None else axes if isinstance(axes, Iterable) else [axes]
    return tuple(sorted({axis_of(axis, rank) for axis in listed}))


def distinct_axes(axes: Sequence[int], rank: int) -> list[int]:
    """In the order given."""
    if len(axes_of(axes, rank)) < len(axes):
        raise ModelError(f"the axes {reprlib.repr(axes)} repeat")
    return [axis_of(axis, rank) for axis in axes]


def _from_end(index: Dim, size: Dim) -> Dim:
    return index + size * positive(-index)


def cast(b: GraphBuilder, x: Operand, dtype: npt.DTypeLike) -> Value:
    x = b.tensor(x)
    return x if x.dtype == dtype and not x.quantization else b.add(Cast(np.dtype(dtype)), x)


def saturating_cast(b: GraphBuilder, x: Value, dtype: npt.DTypeLike) -> Value:
    """What lies outside the type's range becomes its least or greatest number."""
    return x if x.dtype == dtype and not x.quantization else b.add(Cast(np.dtype(dtype), saturate=True), x)


def widened(b: GraphBuilder, x: Value) -> Value:
    """In the type that arithmetic is done in, so that a composition rounds to a narrow type only once."""
    return b.cast(x, working_type(x.dtype))


def restore_type(b: GraphBuilder, x: Value, dtype: npt.DTypeLike) -> Value:
    """`cast`, for an operator that computed in a wider type than it declares. A 16-bit float is rounded only if
    it is stored: see `passes/halves.py`."""
    nominal = x.dtype == F32 and is_half(np.dtype(dtype))
    return b.add(Cast(np.dtype(dtype), nominal=True), x) if nominal else b.cast(x, dtype)


def iota(b: GraphBuilder, size: Dim, dtype: npt.DTypeLike = I64) -> Value:
    """0, 1, …, size − 1."""
    return b.cast(b.add(Iota(*as_shape([size]))), dtype)


def positions(b: GraphBuilder, shape: Sequence[Dim], axis: int) -> Value:
    """Each element's index along `axis`, ready to broadcast to `shape`."""
    return b.along(b.iota(shape[axis_of(axis, len(shape))]), axis, len(shape))


def along(b: GraphBuilder, vector: Operand, axis: int, rank: int) -> Value:
    """A vector, shaped to broadcast along one axis of a tensor of `rank`."""
    vector = b.tensor(vector)
    return b.reshape(vector, replaced((1,) * rank, axis_of(axis, rank), vector.size))


def full(b: GraphBuilder, shape: Sequence[Dim], fill: Operand, dtype: npt.DTypeLike | None = None) -> Value:
    return b.expand(b.tensor(fill, dtype), shape)


def reshape(b: GraphBuilder, x: Value, shape: Sequence[Dim]) -> Value:
    """One size may be −1, for whatever is left."""
    limits.RANK.check(len(shape), "the rank of a tensor")
    shape = as_shape(shape)
    if shape.count(-1) > 1:
        raise ModelError(f"only one size of {show_shape(shape)} may be -1")
    if -1 in shape:
        have, want = Counter(x.shape), Counter(size for size in shape if size != -1)
        rest = dims.floordiv(product((have - want).elements()), product((want - have).elements()))
        shape = replaced(shape, shape.index(-1), rest)
    return x if shape == x.shape else b.add(Reshape(shape), x)


def flatten(b: GraphBuilder, x: Value, first: int = 1, last: int = -1) -> Value:
    """Merges the axes from `first` to `last`, both included."""
    start, stop = axis_of(first, x.rank), axis_of(last, x.rank) + 1
    if stop <= start:
        raise ModelError(f"axis {first} comes after axis {last}")
    return b.reshape(x, [*x.shape[:start], dims.product(x.shape[start:stop]), *x.shape[stop:]])


def squeeze(b: GraphBuilder, x: Value, axes: int | Iterable[int]) -> Value:
    chosen = axes_of(axes, x.rank)
    with b.rules() as rules:
        for axis in chosen:
            rules.guard(x.shape[axis] - 1, True, f"axis {axis} has size {{}}, so it cannot be removed", x.shape[axis])
    return b.reshape(x, [size for axis, size in enumerate(x.shape) if axis not in chosen])


def unsqueeze(b: GraphBuilder, x: Value, axes: int | Sequence[int]) -> Value:
    """`axes` are counted in the result."""
    listed = axes if isinstance(axes, Sequence) else [axes]
    rank = x.rank + len(listed)
    chosen, sizes = set(distinct_axes(listed, rank)), iter(x.shape)
    return b.reshape(x, [1 if axis in chosen else next(sizes) for axis in range(rank)])


def transpose(b: GraphBuilder, x: Value, order: Iterable[int]) -> Value:
    order = tuple(axis_of(axis, x.rank) for axis in order)
    return x if order == tuple(range(x.rank)) else b.add(Transpose(order), x)


def move_axis(b: GraphBuilder, x: Value, source: int, destination: int) -> Value:
    order = list(range(x.rank))
    order.insert(axis_of(destination, x.rank), order.pop(axis_of(source, x.rank)))
    return b.transpose(x, order)


def expand(b: GraphBuilder, x: Value, shape: Sequence[Dim]) -> Value:
    """As `numpy.broadcast_to`."""
    x = b.reshape(x, (1,) * (len(shape) - x.rank) + x.shape)
    return x if as_shape(shape) == x.shape else b.add(Expand(as_shape(shape)), x)


def alike(b: GraphBuilder, values: Sequence[Value]) -> list[Value]:
    """The values, which must have one shape."""
    if not values:
        raise ModelError("at least one tensor is needed")
    with b.rules() as rules:
        for x in values[1:]:
            rules.require(x.rank == values[0].rank, f"the shapes must agree, got {values[0].type} and {x.type}")
            for axis, sizes in enumerate(zip(values[0].shape, x.shape, strict=True)):
                rules.equal(*sizes, f"the sizes of axis {axis}")
    return [b.reshape(x, values[0].shape) for x in values]


def tile(b: GraphBuilder, x: Value, repeats: Sequence[Dim]) -> Value:
    if len(repeats) != x.rank:
        raise ModelError(f"{len(repeats)} repeats do not suit {x.type}")
    pairs = list(zip(as_shape(repeats), x.shape, strict=True))
    spread = b.reshape(x, [dim for _, size in pairs for dim in (1, size)])
    return b.reshape(b.expand(spread, [dim for pair in pairs for dim in pair]), [n * size for n, size in pairs])


def narrow(b: GraphBuilder, x: Value, axis: int, start: Dim, count: Dim, step: Dim = 1) -> Value:
    """Exactly `count` elements from `start`; leaving the axis is an error."""
    axis, (start, count, step) = axis_of(axis, x.rank), as_shape([start, count, step])
    step = 1 if count in (0, 1) else step  # it may be too large to multiply
    if (start, count, step) == (0, x.shape[axis], 1):
        return x
    starts, steps = replaced((0,) * x.rank, axis, start), replaced((1,) * x.rank, axis, step)
    return b.add(Slice(starts, steps, replaced(x.shape, axis, count)), x)


def slice_axis(
    b: GraphBuilder, x: Value, axis: int, start: Dim | None = None, stop: Dim | None = None, step: Dim = 1
) -> Value:
    """As Python's `start:stop:step`: negative ends count from the back, and both stop at the edges."""
    size, (step,) = x.shape[axis_of(axis, x.rank)], as_shape([step])
    with b.rules() as rules:
        rules.guard(dims.differs(step, 0) - 1, True, "a slice's step must not be zero")
    if isinstance(start, Expr) and isinstance(stop, Expr) and (last := dims.as_symbol(stop)) in b._binders:
        assert last
        last.typical = max(last.typical, 4 * dims.typical(start))  # or cost models would expect an empty slice
    back = positive(-step)
    low, high = -back, size - back

    def end(given: Dim | None, missing: Dim) -> Dim:
        if given is None:
            return missing
        (given,) = as_shape([given])
        if isinstance(given, int) and abs(given) >= MAX_SIZE and not isinstance(size, int):
            return high if given > 0 else low
        return b.facts.simplified(clamp(b.facts.simplified(_from_end(given, size)), low, high))

    start, stop = end(start, back * high), end(stop, size - back * (size + 1))
    sign = 1 - 2 * back
    return b.narrow(x, axis, start, maximum(dims.ceildiv((stop - start) * sign, step * sign), 0), step)


def subscript(b: GraphBuilder, x: Value, key: Any) -> Value:
    """`x[key]`, with NumPy's integers, slices, None and `...`."""
    keys = list(key) if isinstance(key, tuple) else [key]
    if ... in keys:
        at = keys.index(...)
        keys[at : at + 1] = [slice(None)] * (x.rank - sum(k is not None for k in keys) + 1)
    axis = 0
    for k in keys:
        if k is None:
            x = b.unsqueeze(x, axis)
        elif isinstance(k, slice):
            x = b.slice(x, axis, k.start, k.stop, 1 if k.step is None else k.step)
        else:
            (index,) = as_shape([k])
            x = b.squeeze(b.narrow(x, axis, _from_end(index, x.shape[axis_of(axis, x.rank)]), 1), axis)
            continue
        axis += 1
    return x


def flip(b: GraphBuilder, x: Value, axis: int) -> Value:
    return b.slice(x, axis, step=-1)


def split(b: GraphBuilder, x: Value, parts: int | Sequence[Dim], axis: int = 0) -> list[Value]:
    """Into a number of equal parts, or into parts of the given sizes."""
    size = x.shape[axis_of(axis, x.rank)]
    b.budget.foresee(parts if isinstance(parts, int) else len(parts))
    sizes = (size // max(parts, 1),) * parts if isinstance(parts, int) else as_shape(parts)
    with b.rules() as rules:
        rules.equal(dims.total(sizes), size, "the sum of the parts and the size of the axis")
    starts = accumulate(sizes, operator.add, initial=0)
    return [b.narrow(x, axis, start, count) for start, count in zip(starts, sizes, strict=False)]


def concat(b: GraphBuilder, parts: Sequence[Operand], axis: int = 0) -> Value:
    values = b.operands(*parts)
    if len(values) == 1:
        return values[0]
    return b.add(Concat(axis_of(axis, values[0].rank) if values else 0), *values)


def stack(b: GraphBuilder, parts: Sequence[Operand], axis: int = 0) -> Value:
    return b.concat([b.unsqueeze(part, axis) for part in b.operands(*parts)], axis)


def pad(
    b: GraphBuilder,
    x: Value,
    before: Sequence[Dim],
    after: Sequence[Dim],
    *,
    mode: PadMode = "constant",
    fill: Operand = 0,
) -> Value:
    """As `numpy.pad`, except that a negative amount crops."""
    if not len(before) == len(after) == x.rank:
        raise ModelError(f"padding must cover all {x.rank} axes")
    shape = tuple(map(dims.total, zip(as_shape(before), x.shape, as_shape(after), strict=True)))
    for axis, (front, back) in enumerate(zip(as_shape(before), as_shape(after), strict=True)):
        x = b.narrow(x, axis, -minimum(front, 0), x.shape[axis] + minimum(front, 0) + minimum(back, 0))
    before, after = (tuple(maximum(size, 0) for size in as_shape(side)) for side in (before, after))
    if not any((*before, *after)):
        return x
    padded = b.add(Pad(before, after, mode), x, b.reshape(b.operands(x, fill)[1], ()))
    return b.reshape(padded, shape)  # the same sizes, where min(n, 0) + max(n, 0) is n again


def gather(b: GraphBuilder, x: Value, indices: Operand, axis: int = 0) -> Value:
    """As `numpy.take`."""
    indices = b.tensor(indices)
    if indices.data is not None and indices.size == 1 and is_integer(indices.dtype) and x.data is None:
        axis = axis_of(axis, x.rank)
        picked = b.narrow(x, axis, _from_end(int(indices.data.item()), x.shape[axis]), 1)
        return b.reshape(picked, replaced(x.shape, axis, *indices.shape))
    return b.add(Gather(axis_of(axis, x.rank)), x, indices)


def gather_elements(b: GraphBuilder, x: Value, indices: Value, axis: int = 0) -> Value:
    return b.add(GatherElements(axis_of(axis, x.rank)), x, indices)


def gather_nd(b: GraphBuilder, x: Value, indices: Value, *, batch_axes: int = 0) -> Value:
    """The first `batch_axes` axes of x and of the indices run side by side."""
    if not 0 <= batch_axes < max(indices.rank, 1):
        raise ModelError(f"{batch_axes} batch axes do not suit indices {indices.type}")
    if batch_axes:
        shape = (*indices.shape[:-1], 1)
        batch = [b.expand(b.positions(shape, axis), shape) for axis in range(batch_axes)]
        indices = b.concat([*batch, b.cast(indices, I64)], -1)
    return b.add(GatherND(), x, indices)


def scatter_nd(b: GraphBuilder, x: Value, indices: Value, updates: Value, *, combine: Combine | None = None) -> Value:
    return b.add(ScatterND(combine), x, indices, updates)


def scatter_elements(
    b: GraphBuilder, x: Value, indices: Value, updates: Value, axis: int = 0, *, combine: Combine | None = None
) -> Value:
    """The inverse of `gather_elements`."""
    shape, axis = indices.shape, axis_of(axis, x.rank)
    parts = [b.cast(indices, I64) if i == axis else b.expand(b.positions(shape, i), shape) for i in range(len(shape))]
    return b.scatter_nd(x, b.stack(parts, -1), updates, combine=combine)
