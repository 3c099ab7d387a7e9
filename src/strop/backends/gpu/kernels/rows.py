"""How threads share the rows of a tensor: a *team* of a workgroup's threads takes each row."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from strop.backends.gpu.codegen.memory import run_from
from strop.backends.gpu.codegen.scalars import Scalar
from strop.backends.gpu.kernels.kernel import THREADS, Kernel, lanes_for, power_of_two
from strop.ir import dims
from strop.ir.dims import Dim, Shape

Combine = Callable[[list[Scalar], list[Scalar]], list[Scalar]]

MOST_THREADS = 256  # of a workgroup: all that WebGPU promises
_LONGEST_ALONE = 2048  # elements of a row that one thread may be left with


@dataclass(frozen=True)
class Team:
    threads: int
    members: int


def _row_count(shape: Shape, axes: Sequence[int]) -> Dim:
    return dims.product(size for axis, size in enumerate(shape) if axis not in axes)


def _is_contiguous(shape: Shape, axes: Sequence[int]) -> bool:
    """Whether a row's last axis has its elements next to each other."""
    return all(size == 1 for size in shape[max(axes, default=0) + 1 :])


def tunings(shape: Shape, axes: Sequence[int]) -> list[Team]:
    """A GPU with many cores wants a thread for every few elements. A small one loses more at the barriers."""
    length = dims.product(shape[axis] for axis in axes)
    count = dims.typical(_row_count(shape, axes))
    # A size that is free may be anything.
    longest = length if isinstance(length, int) else max(dims.typical(length), 1 << 16)
    wanted = max(16384 / max(count, 1), 16 if _is_contiguous(shape, axes) else 1)
    few = power_of_two(longest / _LONGEST_ALONE, MOST_THREADS)
    many = max(power_of_two(min(wanted, dims.typical(length) / 8), MOST_THREADS), few)
    return [Team(max(THREADS, members), members) for members in (many, few)]


class Row:
    """One thread's view of its team's row."""

    def __init__(self, k: Kernel, shape: Shape, axes: Sequence[int], team: Team, group: Dim) -> None:
        self._k, self._shape, self._axes, self.members = k, shape, sorted(axes), team.members
        self.length = dims.product(shape[axis] for axis in axes)
        kept = [1 if axis in axes else size for axis, size in enumerate(shape)]
        rows, count = team.threads // team.members, _row_count(shape, axes)
        # Neighbouring threads read neighbouring elements.
        if is_contiguous := _is_contiguous(shape, axes):
            (slot, self.member), self._step = k.coordinates(k.thread, [rows, team.members]), 1
        else:
            (self.member, slot), self._step = k.coordinates(k.thread, [team.members, rows]), rows
        self._lanes = lanes_for(self.length) if is_contiguous else 1
        # Spare teams go through the last row too, since they must reach the barriers.
        self.is_live = k.holds(0 if dims.divides(rows, count) else count - 1 - (group * rows + slot))
        self.start = k.coordinates(k.position(dims.minimum(group * rows + slot, count - 1), count), kept)

    def at(self, position: Dim) -> Shape:
        """The index of an element of the row."""
        index = list(self.start)
        for axis, i in zip(self._axes, dims.unflatten(position, [self._shape[x] for x in self._axes]), strict=True):
            index[axis] = i
        return tuple(index)

    def thread_of(self, member: Dim) -> Dim:
        return self._k.thread + (member - self.member) * self._step

    def share(self) -> Iterator[list[Dim]]:
        """A loop over this thread's positions in the row, a few neighbours at a time."""
        for i in self._k.range(self.member, self.length // self._lanes, self.members):
            yield run_from(i * self._lanes, self._lanes)

    def folded(self, start: list[Scalar], terms: Callable[[Dim], list[Scalar]], combine: Combine) -> list[Scalar]:
        """The terms of all positions, combined. Every member gets the result."""
        totals = list(map(self._k.variable, start))
        for positions in self.share():
            values = [total.value for total in totals]
            for position in positions:
                values = combine(values, terms(position))
            for total, value in zip(totals, values, strict=True):
                total.value = value
        return self.combined([total.value for total in totals], combine)

    def combined(self, values: list[Scalar], combine: Combine) -> list[Scalar]:
        """The members' values. A barrier costs more than a few loads, so up to 16 are combined between two."""
        k, count = self._k, self.members
        while count > 1:
            arrays = [k.shared(x.dtype, k.threads) for x in values]
            for array, value in zip(arrays, values, strict=True):
                array[k.thread] = value
            k.barrier()
            fan = min(count, 16)
            count //= fan
            places = [self.thread_of(self.member % count * fan + i) for i in range(fan)]
            values = [array[places[0]] for array in arrays]
            for place in places[1:]:
                values = combine(values, [array[place] for array in arrays])
        return values

    @contextmanager
    def leading(self) -> Iterator[None]:
        """For one member of each team."""
        with self._k.when(self.is_live & self._k.holds(-self.member)):
            yield


@contextmanager
def rows_of(k: Kernel, shape: Shape, axes: Sequence[int], team: Team, cost: Dim) -> Iterator[Row]:
    """Adds a team for each row along the axes. `cost` is the instructions for an element."""
    count = _row_count(shape, axes)
    with k.workgroups([dims.ceildiv(count, team.threads // team.members)], dims.product(shape) * cost) as (group,):
        yield Row(k, shape, axes, team, group)
