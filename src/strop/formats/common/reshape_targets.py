"""Works out how a constant Reshape target must change when the shape of its source does."""

import operator
from dataclasses import dataclass, field
from itertools import accumulate

from strop.ir.dims import Dim, Shape, divides


@dataclass
class Changes:
    """What is known to differ between the two readings."""

    batches: list[tuple[Dim, Dim]] = field(default_factory=list)  # the old and new first size of an input
    sizes: set[Dim] = field(default_factory=set)  # the old value of any other size


def _following_axis(
    axis: int, source: Shape, now: Shape, target: Shape, free: int | None, changes: Changes, lost: bool
) -> int | None:
    """The axis of the target that must grow with an axis of the source, or None if that cannot be told.

    `free` is the axis written as −1. `lost` says that a batch of 1 has grown, and may be inside this axis.
    """
    # An axis spans the stretch between two running products of its shape.
    marks = list(accumulate(source, operator.mul, initial=1))
    cuts = list(accumulate(target, operator.mul, initial=1))
    start, end = marks[axis : axis + 2]
    around = [j for j in range(len(target)) if divides(cuts[j], start) and divides(end, cuts[j + 1])]
    inside = [j for j in range(len(target)) if divides(start, cuts[j]) and divides(cuts[j + 1], end)]
    if source[axis] == 1:
        ones = [i for i, size in enumerate(source) if size == 1 and marks[i] == start]
        if len(ones) == len(inside):
            return inside[ones.index(axis)]
        if len(inside) == 1 and sum(source[i] != now[i] for i in ones) == 1:
            return inside[0]
        return free if free in around else 0 if axis == 0 and target else None
    if around:
        return None if lost and around[0] != free and any(target[j] == 1 for j in inside) else around[0]
    if free is None or divides(cuts[free + 1], start) or divides(end, cuts[free]):
        return None
    return None if any(j != free and target[j] in changes.sizes for j in inside) else free


def adapted_target(source: Shape, target: Shape, written: Shape, now: Shape, changes: Changes) -> Shape | None:
    """`written` made `target` of `source`. This is what to write for the source's new shape."""
    free = written.index(-1) if -1 in written else None
    result, lost = list(target), any(old == 1 for old, _ in changes.batches)
    for old, new in changes.batches:
        if target[:1] == (old,) and source[:1] != now[:1] and divides(old, source[0]) and divides(new, now[0]):
            result[0], lost = new, False
            source, now, target = (source[0] // old, *source[1:]), (now[0] // new, *now[1:]), (1, *target[1:])
            break
    changed = [axis for axis in range(len(source)) if source[axis] != now[axis]]
    changes.sizes.update(source[axis] for axis in changed if source[axis] != 1)
    lost = lost and all(source[axis] != 1 for axis in changed)
    for axis in changed:
        if (follower := _following_axis(axis, source, now, target, free, changes, lost)) is None:
            return None
        result[follower] = result[follower] // source[axis] * now[axis]
    return tuple(-1 if axis == free else size for axis, size in enumerate(result))
