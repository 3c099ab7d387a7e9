"""A product as formulas for its operands, and the loops that those formulas allow."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from strop.backends.cpu.codegen.target import PAIRS, UNSIGNED_QUADS, Dot, Target
from strop.backends.cpu.kernels.axes import Axes, Loop, sizes_of
from strop.ir import dims
from strop.ir.dims import Dim, Shape
from strop.ir.types import I8, I16, U8, DType
from strop.schedule.buffers import Buffer
from strop.schedule.constants import Content
from strop.schedule.elements import Element, Index, Load, Store

_MUCH_WORK = 8192  # multiply-adds for a row


@dataclass(frozen=True)
class Weights:
    """A constant right side: `matrices` of [depth, groups × columns]. `choice` numbers the one for an outer index."""

    buffer: Buffer
    content: Content
    matrices: int
    groups: int
    choice: Callable[[Shape], Dim]
    is_filter: bool  # of a convolution


@dataclass(frozen=True)
class Problem:
    """result[outer, column] = Σ over depth of left[outer, depth] × right[outer, depth, column].

    A left side narrower than `dtype` is multiplied by the target's dot-product instructions.
    """

    dtype: DType
    outer: Shape
    depth: Shape
    columns: Dim
    left: Callable[[Shape, Shape], Element]
    right: Callable[[Shape, Shape, Dim], Element]
    store: Callable[[Shape, Dim], Store]
    weights: Weights | None = None

    def outer_axes(self, *, one_loop_of_rows: bool = False) -> tuple[Axes, bool]:
        """The outer loops, and whether the last of them runs over rows, which all meet the same right side."""
        depth, column, apart = Axes.apart(self.depth).index, Index(self.columns).dim, Axes.apart(self.outer)
        if self.weights:
            used = dims.symbols(self.weights.choice(apart.index))
        else:
            used = frozenset(self.right(apart.index, depth, column).indices)
        is_row = {group[0]: symbol not in used for group, symbol in zip(apart.groups, apart.symbols, strict=True)}

        def kind(axis: int) -> object:
            """Rows may share a loop. Any other axis keeps its own."""
            return "rows" if is_row[axis] else axis

        axes = Axes.merged(self.outer, lambda i: [self.left(i, depth), self.store(i, column)], kind)
        groups = list(axes.groups)
        while len(groups) > 1 and is_row[groups[-1][0]] and is_row[groups[-2][0]]:
            if not one_loop_of_rows and not self._joins(*groups[-2:]):
                break
            groups[-2:] = [groups[-2] + groups[-1]]
        return Axes(axes.shape, tuple(groups)), bool(groups) and is_row[groups[-1][0]]

    def _joins(self, outer: tuple[int, ...], inner: tuple[int, ...]) -> bool:
        """Whether two loops over rows should become one, although their addresses do not step evenly.

        A short loop wastes part of a tile. A joined one costs divisions for each tile, which much work makes up for.
        """
        count, length = (dims.product(self.outer[axis] for axis in group) for group in (outer, inner))
        much_work = dims.typical(dims.product(self.depth) * self.columns) >= _MUCH_WORK
        if not isinstance(length, int):
            return much_work
        if not much_work:
            return length < 8
        return length < (12 if dims.typical(count) == 1 else 48)

    def depth_axes(self, outer: Shape) -> Axes:
        if self.weights and self.weights.content.blocks:  # blocks, and the elements of one
            return Axes(self.depth, ((0,), (1,)))
        return Axes.merged(self.depth, lambda index: [self.left(outer, index)])


class ProductLoops:
    """A product's loops, with its elements in terms of those loops."""

    def __init__(self, problem: Problem, target: Target) -> None:
        self.problem, self.lanes = problem, target.lanes(problem.dtype)
        outer, has_rows = problem.outer_axes()
        depth = problem.depth_axes(outer.index)
        self.batch, self.depth, self.column = outer.loops, depth.loops or [Loop.over(1)], Loop.over(problem.columns)
        self.row = self.batch.pop() if has_rows else Loop.over(1)
        self.left = problem.left(outer.index, depth.index)
        self.right = None if problem.weights else problem.right(outer.index, depth.index, self.column.symbol.dim)
        self.choice = problem.weights.choice(outer.index) if problem.weights else 0
        self.store = problem.store(outer.index, self.column.symbol.dim)
        dots = {I16: PAIRS, U8: UNSIGNED_QUADS, I8: target.dot}
        self.dot: Dot | None = dots[self.left.dtype] if self.left.dtype != problem.dtype else None
        self.step = self.dot.depth if self.dot else 1
        # Whether a row's next few steps are loaded at once, and each then taken from its lane.
        self.by_lane = (
            target.multiplies_by_lane(self.dot)
            and isinstance(self.left, Load)
            and isinstance(run := self.depth[-1].size, int)
            and run >= self.lanes * self.step
            and dims.coefficient(self.left.offset, self.depth[-1].symbol) == 1
        )
        self.right_dtype = self.dot.right if self.dot else problem.dtype
        self.column_bytes = dims.product(problem.depth) * self.right_dtype.itemsize

    def tiles(self, height: int) -> Dim:
        """How many register tiles meet each panel."""
        return dims.product(sizes_of(self.batch)) * dims.ceildiv(self.row.size, height)
