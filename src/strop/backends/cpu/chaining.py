"""Finds the groups that run better together, a few rows at a time."""

from __future__ import annotations

from collections.abc import Container
from dataclasses import dataclass

from strop.backends.cpu.codegen.target import Target
from strop.backends.cpu.kernels.exact_winograd import IntoExactTiles
from strop.backends.cpu.kernels.winograd import IntoTiles
from strop.ir import dims
from strop.ir.graph import Node, Role, Value
from strop.ops.movement import Pad
from strop.ops.spatial import Conv, Pool, Window
from strop.schedule.fusion import Fusion, Group, Pipeline
from strop.schedule.products import is_product, operands

_NARROWEST_ROW = 20  # pixels; shorter rows fill register tiles badly
_SAME_ROW = Window(1)


@dataclass(frozen=True)
class Rows:
    """The form of a pipeline of image layers. Each has the window of rows that it needs of the one before."""

    windows: tuple[Window, ...]


@dataclass(frozen=True)
class Tiles:
    """The form of the three steps of a Winograd convolution, for `height` tiles at a time."""

    height: int


class Chainer:
    def __init__(self, fusion: Fusion, target: Target) -> None:
        self._fusion, self._target = fusion, target
        self._obstacles: dict[Group, str] = {}

    def order(self) -> list[Group | Node | Pipeline]:
        """A pipeline runs when its last group would have."""
        joined: dict[Group | Node, Pipeline] = {}
        for group in self._fusion.order:
            if isinstance(group, Group) and group not in joined:
                found = self._tiled(group) or self._chain(group, joined)
                joined.update(dict.fromkeys(found.groups, found) if found else {})
        last = [step for step in self._fusion.order if step not in joined or joined[step].groups[-1] is step]
        return [joined.get(step, step) for step in last]

    def obstacle(self, group: Group) -> str | None:
        return self._obstacles.get(group)

    def _next(self, group: Group) -> Group | None:
        """The only reader of a result that keeps its anchor's indices."""
        readers = self._fusion.readers[group.result]
        if len(readers) != 1 or group.result in self._fusion.dense or not _keeps_indices(group):
            return None
        (reader,) = readers
        return reader if isinstance(reader, Group) else None

    def _tiled(self, first: Group) -> Pipeline | None:
        product = self._next(first) if type(first.node.op) in (IntoTiles, IntoExactTiles) else None
        if product is None or (last := self._next(product)) is None:
            return None
        tiles = first.result.shape[1]
        height = next((n for n in (12, 16, 8, 14, 10) if tiles % n == 0 and dims.typical(tiles) >= 2 * n), 12)
        between = (_bytes(first.result) + _bytes(product.result)) * height // max(dims.typical(tiles), 1)
        weights = dims.typical(product.node.inputs[1].size) * first.result.dtype.itemsize
        fits = between <= self._target.level2 * 5 // 8 and weights <= self._target.level2 * 2
        weights_are_copied = product.node.inputs[1].data is None and not dims.at_least(64, product.result.shape[-1])
        fits &= not weights_are_copied  # and would be for each band again
        return Pipeline([first, product, last], Tiles(height)) if fits and dims.typical(tiles) >= 2 * height else None

    def _chain(self, first: Group, taken: Container[Group | Node]) -> Pipeline | None:
        groups, windows = [first], [op.windows[0] if isinstance(op := first.node.op, Conv | Pool) else _SAME_ROW]
        while (following := self._next(last := groups[-1])) and following not in taken:
            window = self._rows_read(following, last.result) if _is_layer(last) and _is_layer(following) else None
            if window is None:
                break
            if obstacle := self._why_too_long([*groups, following], [*windows, window]):
                self._obstacles[last] = obstacle
                if len(groups) > 1 and _bytes(groups[-2].result) < _bytes(last.result) and _is_wide(following):
                    self._obstacles[groups[-2]] = "the next chain starts here, where the tensor is smaller"
                    del groups[-1], windows[-1]
                break
            groups.append(following)
            windows.append(window)
        return Pipeline(groups, Rows(tuple(windows))) if len(groups) > 1 else None

    def _why_too_long(self, groups: list[Group], windows: list[Window]) -> str | None:
        """Why a chain should not have its last layer."""
        if not all(map(_is_wide, groups[-2:])):
            return "the rows are too short to be taken one at a time"
        if _bytes(groups[-2].result) <= self._target.level1:
            return "it is small enough to stay in the cache anyway"
        if sum(_bytes(g.node.inputs[1]) for g in groups if isinstance(g.node.op, Conv)) > self._target.level2 // 4:
            return "the layers' weights together would not stay in the cache from row to row"
        overlap = 0
        for group, window in zip(reversed(groups[:-1]), reversed(windows), strict=False):
            overlap = overlap * window.stride + window.span - window.stride
            if overlap * 12 > dims.typical(group.result.shape[1]):
                return "two threads would compute too many rows twice"
        return None

    def _rows_read(self, group: Group, wanted: Value) -> Window | None:
        """Which rows of `wanted` a row of the group needs, if the group reads it in just one such way."""
        found: set[Window | None] = set()

        def follow(value: Value, window: Window | None) -> None:
            if value is wanted:
                found.add(window)
            elif value.node and value not in self._fusion.readers:
                visit(value.node, window)

        def visit(node: Node, window: Window | None) -> None:
            op, shape = node.op, node.outputs[0].shape
            for position, value in enumerate(operands(node)):
                if op.role is Role.POINTWISE:
                    follow(value, window if value.shape == shape else None)
                elif position or window != _SAME_ROW:
                    follow(value, None)
                elif isinstance(op, Conv | Pool):
                    follow(value, op.windows[0])
                elif (
                    isinstance(op, Pad)
                    and op.mode == "constant"
                    and op.before[0] == op.after[0] == 0
                    and value.rank == 4
                ):
                    follow(value, Window(1, before=op.before[1], after=op.after[1]))
                else:
                    follow(value, None)

        visit(group.node, _SAME_ROW)
        for node in group.epilogue:
            visit(node, _SAME_ROW if _keeps_indices(group) else None)
        return found.pop() if len(found) == 1 else None


def _keeps_indices(group: Group) -> bool:
    return all(node.op.role is Role.POINTWISE for node in group.epilogue)


def _is_layer(group: Group) -> bool:
    """Whether the group can make one row of an image at a time."""
    node, shape = group.node, group.node.outputs[0].shape
    packs_weights = isinstance(node.op, Conv) and node.inputs[1].data is None
    local = isinstance(node.op, Conv | Pool | Pad) or node.op.role is Role.POINTWISE
    return len(shape) == 4 and 0 not in shape and local and not packs_weights


def _is_wide(group: Group) -> bool:
    return dims.typical(group.node.outputs[0].shape[2]) >= _NARROWEST_ROW // (1 if is_product(group.node) else 2)


def _bytes(value: Value) -> int:
    return dims.typical(value.size) * value.dtype.itemsize
