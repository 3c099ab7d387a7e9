"""Keeps the formulas for sizes short while a graph is built, so that its cost grows linearly with its depth.

They are simplified by what guards have promised. One that is long all the same gets a name: a symbol that a run binds.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from strop.builder.sizes import as_shape, bind
from strop.ir import dims
from strop.ir.dims import Dim, Expr, Shape
from strop.ir.graph import Guard, Value
from strop.ops.base import Op
from strop.ops.movement import Reshape

if TYPE_CHECKING:
    from strop.builder.core import GraphBuilder

_ENOUGH_FRAMES, _LONGEST_TYPICAL = 128, 1 << 19


def simplified(b: GraphBuilder, dim: Dim) -> Dim:
    """A size that a tensor has already stays as it is, so that tensors of equal sizes keep equal formulas."""
    return dim if isinstance(dim, int) or dim in b._tensor_sizes else b.facts.simplified(dim)


def simplified_op(b: GraphBuilder, op: Op) -> Op:
    if op.binds or op.graphs or all(simplified(b, dim) == dim for dim in op.dims()):
        return op
    return op.with_dims(lambda dim: simplified(b, dim))


def aligned_shapes(b: GraphBuilder, shapes: Iterable[Shape]) -> list[Shape]:
    """With one formula for the sizes that are promised to be equal."""
    chosen: list[Dim] = []

    def earliest(size: Dim) -> Dim:
        if isinstance(size, int) or size in chosen:
            return size
        for other in chosen:
            if b.facts.equal(other, size):
                return other
        chosen.append(size)
        return size

    return [tuple(map(earliest, shape)) for shape in shapes]


def aligned(b: GraphBuilder, operands: tuple[Value, ...]) -> tuple[Value, ...]:
    """For operands that broadcast."""
    shapes = aligned_shapes(b, (x.shape for x in operands))
    return tuple(x if shape == x.shape else b.reshape(x, shape) for x, shape in zip(operands, shapes, strict=True))


def broadcast_shape(b: GraphBuilder, *shapes: Sequence[Dim]) -> Shape:
    with b.rules() as rules:
        return rules.broadcast(*aligned_shapes(b, map(as_shape, shapes)))


def shortened(b: GraphBuilder, x: Value) -> Value:
    """A new tensor, reshaped if one of its sizes has a simpler formula or needs a name."""
    if all(isinstance(size, int) or size in b._tensor_sizes for size in x.shape):
        return x
    shape = tuple(simplified(b, size) for size in x.shape)
    shape = tuple(_named(b, size) if dims.length(size) > dims.LONGEST_FORMULA else size for size in shape)
    b._tensor_sizes.update(size for size in shape if isinstance(size, Expr))
    return x if shape == x.shape else b.add(Reshape(shape), x)


def _named(b: GraphBuilder, size: Dim) -> Dim:
    least = int(max(b.facts.bounds(size)[0], 0))
    name = bind(b, b.tensor(size), least, dims.typical(size))
    b.facts.learn(Guard(name - size, True, "", ""))
    return name


def choose_typical_lengths(b: GraphBuilder) -> None:
    """Sound comes in far more samples than cost models would assume. That shows in layers that would be left empty."""
    for x in b._inputs.values():
        free = [symbol for size in x.shape[1:] if (symbol := dims.as_symbol(size))]
        if len(free) != 1:
            continue
        (length,) = free
        sizes = [size for size in b._tensor_sizes if dims.symbols(size) == {length}]
        growing = [size for size in sizes if dims.evaluate(size, {length: _LONGEST_TYPICAL}) > _ENOUGH_FRAMES]
        if any(dims.typical(size) == 1 for size in growing):
            while any(dims.typical(size) < _ENOUGH_FRAMES for size in growing):
                length.typical = min(2 * length.typical, _LONGEST_TYPICAL)
