"""Arithmetic on shapes and orders of axes."""

from collections.abc import Sequence
from typing import TypeVar

from strop.ir.dims import Dim, Shape, floordiv
from strop.ir.records import record

T = TypeVar("T")
Order = tuple[int, ...]  # of the axes, as a transpose takes it
Runs = list[list[int]]


def permuted(items: Sequence[T], order: Sequence[int]) -> tuple[T, ...]:
    return tuple(items[axis] for axis in order)


def inverse(order: Sequence[int]) -> tuple[int, ...]:
    return tuple(sorted(range(len(order)), key=order.__getitem__))


def joined(runs: Sequence[Sequence[T]]) -> list[T]:
    return [item for run in runs for item in run]


def keeps_order(shape: Shape, order: Sequence[int]) -> bool:
    """Whether a transpose moves only axes of size 1, and so no element."""
    moved = [axis for axis in order if shape[axis] != 1]
    return moved == sorted(moved)


@record
class Refinement:
    """A reshape as a split into `sizes` and then a merge.

    For each axis of the two shapes, `before` and `after` list the positions in `sizes` that make it up; an axis of size
    1 has none. [6, 4] to [2, 12] has the sizes (2, 3, 4), with [[0, 1], [2]] before and [[0], [1, 2]] after.
    """

    sizes: Shape
    before: Runs
    after: Runs


def refine(before: Shape, after: Shape) -> Refinement | None:
    """The coarsest refinement, or None if the reshape does more than split and merge axes, as [6, 4] to [4, 6] does."""
    if 0 in before or 0 in after:
        return None
    sizes: list[Dim] = []
    runs: tuple[Runs, Runs] = ([[] for _ in before], [[] for _ in after])
    left = [[(axis, size) for axis, size in enumerate(shape) if size != 1] for shape in (before, after)]
    while all(left):
        a, b = (side[0][1] for side in left)
        if a == b or floordiv(b, a) * a == b:
            size = a
        elif floordiv(a, b) * b == a:
            size = b
        else:
            return None
        for side, side_runs in zip(left, runs, strict=True):
            axis, whole = side.pop(0)
            side_runs[axis].append(len(sizes))
            if whole != size:
                side.insert(0, (axis, floordiv(whole, size)))
        sizes.append(size)
    return None if any(left) else Refinement(tuple(sizes), *runs)
