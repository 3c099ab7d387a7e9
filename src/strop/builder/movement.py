"""Builder methods that rearrange and index tensors, and that pass between tensors and symbolic sizes."""

from __future__ import annotations

import operator
import reprlib
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate
from typing import Any

import numpy as np
import numpy.typing as npt

from strop.builder import symbolic
from strop.builder.core import Operand
from strop.builder.reading import Reading
from strop.errors import ModelError
from strop.files import limits
from strop.ir import dims
from strop.ir.dims import MAX_SIZE, Dim, Expr, Shape, clamp, maximum, minimum, positive, product
from strop.ir.graph import Value
from strop.ir.types import F32, I64, is_half, is_integer, show_shape
from strop.ops.base import replaced
from strop.ops.elementwise import Cast, Map
from strop.ops.indexing import Combine, Gather, GatherElements, GatherND, ScatterND
from strop.ops.movement import Concat, Expand, Pad, PadMode, Reshape, Slice, Transpose
from strop.ops.sizes import Bind, Iota


def as_shape(sizes: Iterable[Any]) -> Shape:
    return tuple(size if isinstance(size, Expr) else int(size) for size in sizes)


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


def _joined_parts(x: Value) -> Iterator[Value]:
    """What a vector was concatenated from, however deeply, but for the empty parts."""
    pending = [x]
    while pending:
        if isinstance((part := pending.pop()).op, Concat):
            pending += [inner for inner in reversed(part.operands) if inner.size != 0]
        else:
            yield part


class Movement(Reading):
    def dims(self, x: Value, *, low: int | None = None) -> Shape:
        """The elements of a small integer tensor as symbolic integers.

        Those that only a run can tell are bound then: below `low` is an error, and without it they saturate at ±2³¹.
        """
        if not is_integer(x.dtype):
            raise ModelError(f"sizes and indices must be integers, got {x.dtype.name}")
        self.budget.foresee(x.size if isinstance(x.size, int) else 0)
        known = symbolic.content(x) if x.data is None else x.data
        if known is not None:
            sizes = as_shape(known.ravel())
            if low is not None and (least := min((n for n in sizes if isinstance(n, int)), default=low)) < low:
                raise ModelError(f"a size must be at least {low}, got {least}")
            return sizes
        if isinstance(x.op, Concat) and x.rank == 1:  # some parts may be known
            return tuple(size for part in _joined_parts(x) for size in self.dims(part, low=low))
        if not isinstance(count := x.size, int):
            raise self.needs(self.tensor(count), "the rank")
        flat = self.cast(self.reshape(x, [count]), I64)
        if low is None:
            flat = self.add(Map("min"), self.add(Map("max"), flat, self.tensor(-MAX_SIZE)), self.tensor(MAX_SIZE))
        return tuple(self._bind(self.subscript(flat, i), -MAX_SIZE if low is None else low) for i in range(count))

    def _bind(self, scalar: Value, low: int) -> Dim:
        if (scalar, low) not in self._bound:
            self.emit(Bind(symbol := self.symbol("n", low)), [scalar])
            self._bound[scalar, low] = symbol.dim
        return self._bound[scalar, low]

    def one_dim(self, x: Value, what: str, *, low: int | None = None) -> Dim:
        """`dims` of a tensor that must hold one number."""
        if isinstance(x.size, int) and x.size != 1:
            raise ModelError(f"{what} must be one number, got {x.type}")
        return self.dims(x if x.size == 1 else self.reshape(x, ()), low=low)[0]

    def cast(self, x: Operand, dtype: npt.DTypeLike, *, saturate: bool = False) -> Value:
        x = self.tensor(x)
        return x if x.dtype == dtype and not x.quantization else self.add(Cast(np.dtype(dtype), saturate), x)

    def restore_type(self, x: Value, dtype: npt.DTypeLike) -> Value:
        """`cast`, for an operator that computed in a wider type than it declares. A 16-bit float is rounded only if
        it is stored: see `passes/halves.py`."""
        nominal = x.dtype == F32 and is_half(np.dtype(dtype))
        return self.add(Cast(np.dtype(dtype), nominal=True), x) if nominal else self.cast(x, dtype)

    def iota(self, size: Dim, dtype: npt.DTypeLike = I64) -> Value:
        """0, 1, …, size − 1."""
        return self.cast(self.add(Iota(*as_shape([size]))), dtype)

    def positions(self, shape: Sequence[Dim], axis: int) -> Value:
        """Each element's index along `axis`, ready to broadcast to `shape`."""
        return self.along(self.iota(shape[axis_of(axis, len(shape))]), axis, len(shape))

    def along(self, vector: Operand, axis: int, rank: int) -> Value:
        """A vector, shaped to broadcast along one axis of a tensor of `rank`."""
        vector = self.tensor(vector)
        return self.reshape(vector, replaced((1,) * rank, axis_of(axis, rank), vector.size))

    def full(self, shape: Sequence[Dim], fill: Operand, dtype: npt.DTypeLike | None = None) -> Value:
        return self.expand(self.tensor(fill, dtype), shape)

    def reshape(self, x: Value, shape: Sequence[Dim]) -> Value:
        """One size may be −1, for whatever is left."""
        limits.RANK.check(len(shape), "the rank of a tensor")
        shape = as_shape(shape)
        if shape.count(-1) > 1:
            raise ModelError(f"only one size of {show_shape(shape)} may be -1")
        if -1 in shape:
            have, want = Counter(x.shape), Counter(size for size in shape if size != -1)
            rest = dims.floordiv(product((have - want).elements()), product((want - have).elements()))
            shape = replaced(shape, shape.index(-1), rest)
        return x if shape == x.shape else self.add(Reshape(shape), x)

    def squeeze(self, x: Value, axes: int | Iterable[int]) -> Value:
        chosen = axes_of(axes, x.rank)
        with self.rules() as rules:
            for axis in chosen:
                rules.guard(
                    x.shape[axis] - 1, True, f"axis {axis} has size {{}}, so it cannot be removed", x.shape[axis]
                )
        return self.reshape(x, [size for axis, size in enumerate(x.shape) if axis not in chosen])

    def unsqueeze(self, x: Value, axes: int | Sequence[int]) -> Value:
        """`axes` are counted in the result."""
        listed = axes if isinstance(axes, Sequence) else [axes]
        rank = x.rank + len(listed)
        chosen, sizes = set(distinct_axes(listed, rank)), iter(x.shape)
        return self.reshape(x, [1 if axis in chosen else next(sizes) for axis in range(rank)])

    def transpose(self, x: Value, order: Iterable[int]) -> Value:
        order = tuple(axis_of(axis, x.rank) for axis in order)
        return x if order == tuple(range(x.rank)) else self.add(Transpose(order), x)

    def move_axis(self, x: Value, source: int, destination: int) -> Value:
        order = list(range(x.rank))
        order.insert(axis_of(destination, x.rank), order.pop(axis_of(source, x.rank)))
        return self.transpose(x, order)

    def expand(self, x: Value, shape: Sequence[Dim]) -> Value:
        """As `numpy.broadcast_to`."""
        x = self.reshape(x, (1,) * (len(shape) - x.rank) + x.shape)
        return x if as_shape(shape) == x.shape else self.add(Expand(as_shape(shape)), x)

    def broadcast_shape(self, *shapes: Sequence[Dim]) -> Shape:
        with self.rules() as rules:
            return rules.broadcast(*map(as_shape, shapes))

    def tile(self, x: Value, repeats: Sequence[Dim]) -> Value:
        if len(repeats) != x.rank:
            raise ModelError(f"{len(repeats)} repeats do not suit {x.type}")
        pairs = list(zip(as_shape(repeats), x.shape, strict=True))
        spread = self.reshape(x, [dim for _, size in pairs for dim in (1, size)])
        return self.reshape(
            self.expand(spread, [dim for pair in pairs for dim in pair]), [n * size for n, size in pairs]
        )

    def narrow(self, x: Value, axis: int, start: Dim, count: Dim, step: Dim = 1) -> Value:
        """Exactly `count` elements from `start`; leaving the axis is an error."""
        axis, (start, count, step) = axis_of(axis, x.rank), as_shape([start, count, step])
        step = 1 if count in (0, 1) else step  # it may be too large to multiply
        if (start, count, step) == (0, x.shape[axis], 1):
            return x
        starts, steps = replaced((0,) * x.rank, axis, start), replaced((1,) * x.rank, axis, step)
        return self.add(Slice(starts, steps, replaced(x.shape, axis, count)), x)

    def slice(self, x: Value, axis: int, start: Dim | None = None, stop: Dim | None = None, step: Dim = 1) -> Value:
        """As Python's `start:stop:step`: negative ends count from the back, and both stop at the edges."""
        size, (step,) = x.shape[axis_of(axis, x.rank)], as_shape([step])
        with self.rules() as rules:
            rules.guard(dims.differs(step, 0) - 1, True, "a slice's step must not be zero")
        back = positive(-step)
        low, high = -back, size - back

        def end(given: Dim | None, missing: Dim) -> Dim:
            if given is None:
                return missing
            (given,) = as_shape([given])
            if isinstance(given, int) and abs(given) >= MAX_SIZE and not isinstance(size, int):
                return high if given > 0 else low
            return clamp(_from_end(given, size), low, high)

        start, stop = end(start, back * high), end(stop, size - back * (size + 1))
        sign = 1 - 2 * back
        return self.narrow(x, axis, start, maximum(dims.ceildiv((stop - start) * sign, step * sign), 0), step)

    def subscript(self, x: Value, key: Any) -> Value:
        """`x[key]`, with NumPy's integers, slices, None and `...`."""
        keys = list(key) if isinstance(key, tuple) else [key]
        if ... in keys:
            at = keys.index(...)
            keys[at : at + 1] = [slice(None)] * (x.rank - sum(k is not None for k in keys) + 1)
        axis = 0
        for k in keys:
            if k is None:
                x = self.unsqueeze(x, axis)
            elif isinstance(k, slice):
                x = self.slice(x, axis, k.start, k.stop, 1 if k.step is None else k.step)
            else:
                (index,) = as_shape([k])
                x = self.squeeze(self.narrow(x, axis, _from_end(index, x.shape[axis_of(axis, x.rank)]), 1), axis)
                continue
            axis += 1
        return x

    def flip(self, x: Value, axis: int) -> Value:
        return self.slice(x, axis, step=-1)

    def split(self, x: Value, parts: int | Sequence[Dim], axis: int = 0) -> list[Value]:
        """Into a number of equal parts, or into parts of the given sizes."""
        size = x.shape[axis_of(axis, x.rank)]
        self.budget.foresee(parts if isinstance(parts, int) else len(parts))
        sizes = (size // max(parts, 1),) * parts if isinstance(parts, int) else as_shape(parts)
        with self.rules() as rules:
            rules.equal(dims.total(sizes), size, "the sum of the parts and the size of the axis")
        starts = accumulate(sizes, operator.add, initial=0)
        return [self.narrow(x, axis, start, count) for start, count in zip(starts, sizes, strict=False)]

    def concat(self, parts: Sequence[Operand], axis: int = 0) -> Value:
        values = self._operands(*parts)
        if len(values) == 1:
            return values[0]
        return self.add(Concat(axis_of(axis, values[0].rank) if values else 0), *values)

    def stack(self, parts: Sequence[Operand], axis: int = 0) -> Value:
        return self.concat([self.unsqueeze(part, axis) for part in self._operands(*parts)], axis)

    def pad(
        self, x: Value, before: Sequence[Dim], after: Sequence[Dim], *, mode: PadMode = "constant", fill: Operand = 0
    ) -> Value:
        """As `numpy.pad`, except that a negative amount crops."""
        if not len(before) == len(after) == x.rank:
            raise ModelError(f"padding must cover all {x.rank} axes")
        for axis, (a, b) in enumerate(zip(as_shape(before), as_shape(after), strict=True)):
            x = self.narrow(x, axis, -minimum(a, 0), x.shape[axis] + minimum(a, 0) + minimum(b, 0))
        before, after = (tuple(maximum(size, 0) for size in as_shape(side)) for side in (before, after))
        if not any((*before, *after)):
            return x
        return self.add(Pad(before, after, mode), x, self.reshape(self._operands(x, fill)[1], ()))

    def gather(self, x: Value, indices: Operand, axis: int = 0) -> Value:
        """As `numpy.take`."""
        indices = self.tensor(indices)
        if indices.data is not None and indices.size == 1 and is_integer(indices.dtype) and x.data is None:
            axis = axis_of(axis, x.rank)
            picked = self.narrow(x, axis, _from_end(int(indices.data.item()), x.shape[axis]), 1)
            return self.reshape(picked, replaced(x.shape, axis, *indices.shape))
        return self.add(Gather(axis_of(axis, x.rank)), x, indices)

    def gather_elements(self, x: Value, indices: Value, axis: int = 0) -> Value:
        return self.add(GatherElements(axis_of(axis, x.rank)), x, indices)

    def gather_nd(self, x: Value, indices: Value, *, batch_axes: int = 0) -> Value:
        """The first `batch_axes` axes of x and of the indices run side by side."""
        if not 0 <= batch_axes < max(indices.rank, 1):
            raise ModelError(f"{batch_axes} batch axes do not suit indices {indices.type}")
        if batch_axes:
            shape = (*indices.shape[:-1], 1)
            batch = [self.expand(self.positions(shape, axis), shape) for axis in range(batch_axes)]
            indices = self.concat([*batch, self.cast(indices, I64)], -1)
        return self.add(GatherND(), x, indices)

    def scatter_nd(self, x: Value, indices: Value, updates: Value, *, combine: Combine | None = None) -> Value:
        return self.add(ScatterND(combine), x, indices, updates)

    def scatter_elements(
        self, x: Value, indices: Value, updates: Value, axis: int = 0, *, combine: Combine | None = None
    ) -> Value:
        """The inverse of `gather_elements`."""
        shape, axis = indices.shape, axis_of(axis, x.rank)
        parts = [
            self.cast(indices, I64) if i == axis else self.expand(self.positions(shape, i), shape)
            for i in range(len(shape))
        ]
        return self.scatter_nd(x, self.stack(parts, -1), updates, combine=combine)
