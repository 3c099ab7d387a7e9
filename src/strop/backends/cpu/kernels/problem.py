"""A product as formulas for its operands, and the loops that those formulas allow."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from strop.backends.cpu.kernels.axes import Axes
from strop.ir import dims
from strop.ir.dims import Dim, Shape
from strop.ir.types import Array, DType, Quantization
from strop.schedule.elements import Element, Index, Store

_MUCH_WORK = 8192  # multiply-adds for a row


@dataclass(frozen=True)
class Problem:
    """result[outer, column] = Σ over depth of left[outer, depth] × right[outer, depth, column].

    If the right side is constant, `weights` holds it as [groups, depth, columns], and `group` picks by `outer`.
    A left side narrower than `dtype` is multiplied by the target's dot-product instructions.
    """

    dtype: DType
    outer: Shape
    depth: Shape
    columns: Dim
    left: Callable[[Shape, Shape], Element]
    right: Callable[[Shape, Shape, Dim], Element]
    store: Callable[[Shape, Dim], Store]
    weights: Array | None = None
    quantization: Quantization | None = None
    group: Callable[[Shape], Dim] = lambda outer: 0

    @property
    def groups(self) -> int:
        return 1 if self.weights is None else len(self.weights)

    def outer_axes(self) -> tuple[Axes, bool]:
        """The outer loops, and whether the last is one of rows: one along which the right side does not change."""
        depth, column, apart = Axes.apart(self.depth).index, Index(self.columns).dim, Axes.apart(self.outer)
        constant = self.weights is not None
        used = dims.symbols(self.group(apart.index)) if constant else self.right(apart.index, depth, column).indices
        is_row = {group[0]: symbol not in used for group, symbol in zip(apart.groups, apart.symbols, strict=True)}
        axes = Axes.merged(
            self.outer, lambda i: [self.left(i, depth), self.store(i, column)], lambda a: is_row[a] or -a - 1
        )
        groups = list(axes.groups)
        while len(groups) > 1 and is_row[groups[-1][0]] and is_row[groups[-2][0]] and self._joins(*groups[-2:]):
            groups[-2:] = [groups[-2] + groups[-1]]
        return Axes(axes.shape, tuple(groups)), bool(groups) and is_row[groups[-1][0]]

    def _joins(self, outer: tuple[int, ...], inner: tuple[int, ...]) -> bool:
        """Short rows waste part of a tile. Joining them costs divisions for each tile, which much work makes up for."""
        count, length = (dims.product(self.outer[axis] for axis in group) for group in (outer, inner))
        much_work = dims.typical(dims.product(self.depth) * self.columns) >= _MUCH_WORK
        if not isinstance(length, int):
            return much_work
        return length < (8 if not much_work else 12 if dims.typical(count) == 1 else 48)

    def depth_axes(self, outer: Shape) -> Axes:
        if self.quantization is not None:  # blocks, and the elements of one
            return Axes(self.depth, ((0,), (1,)))
        return Axes.merged(self.depth, lambda index: [self.left(outer, index)])
