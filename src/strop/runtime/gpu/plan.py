"""A stage's numbers for one set of sizes: how much memory it needs, and its dispatches in submissions.

An exported model does the same in JavaScript (`aot/templates/webgpu.mjs.in`), so a change here belongs there too.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from strop.ir import dims
from strop.ir.dims import Dim, Symbol
from strop.ir.types import I32, Array
from strop.runtime.gpu.limits import Limits
from strop.runtime.gpu.program import MOST_TURNS, Dispatch, Memory, Stage

_ALIGNMENT = 256  # of a record of sizes
_HEADER = 3  # words before a dispatch's own sizes


class TooLarge(Exception):
    """These sizes are beyond the device."""


def record_bytes(dispatch: Dispatch) -> int:
    """Of what the dispatch has at binding 0."""
    return -(-4 * (_HEADER + len(dispatch.sizes)) // 16) * 16


class Call(NamedTuple):
    """Some of a dispatch's workgroups. Their record of sizes starts at byte `record`."""

    dispatch: Dispatch
    record: int
    groups: int


@dataclass(eq=False)
class Submission:
    calls: list[Call] = field(default_factory=list)
    undo: list[Call] = field(default_factory=list)
    work: int = 0


class Plan:
    """Raises InputError if the sizes break a condition, and TooLarge if they are beyond the limits.

    No submission has much more than `most_work`, so that none wakes a watchdog, and a run can be stopped between two.
    """

    def __init__(self, stage: Stage, sizes: Mapping[Symbol, int], limits: Limits, most_work: int) -> None:
        self.value = functools.cache(functools.partial(dims.evaluate, values=dict(sizes)))
        for condition in stage.conditions:
            if (value := self.value(condition.dim)) < 0 or (condition.exact and value):
                raise condition.failure.error(list(map(self.value, condition.details)))
        self.needs: dict[Memory, int] = {memory: max(0, *map(self.value, x)) for memory, x in stage.needs.items()}
        if (largest := max(self.needs.values(), default=0)) > limits.binding_bytes:
            raise TooLarge(f"a tensor has {largest:,} bytes, and the GPU can bind {limits.binding_bytes:,}")
        self._most_work, self._words, self._records = most_work, list[int](), dict[tuple[int, ...], int]()
        self.submissions = [Submission()]
        for dispatch in stage.dispatches:
            self._add(dispatch)
        self.records: Array = np.array(self._words, I32)

    def shape(self, shape: Sequence[Dim]) -> tuple[int, ...]:
        return tuple(max(self.value(size), 0) for size in shape)

    def _add(self, dispatch: Dispatch) -> None:
        if (groups := self.value(dispatch.groups)) <= 0:
            return
        if self.value(dispatch.turns) > MOST_TURNS or groups > dims.MAX_SIZE >> 8:
            raise TooLarge(f"{dispatch.shader.name} would run for too long")
        work = self.value(dispatch.work)
        for i, call in enumerate(self._calls(dispatch)):
            share, last = work * call.groups // groups, self.submissions[-1]
            if last.work and last.work + share > self._most_work and not (dispatch.undo and i):  # an undo is whole
                self.submissions.append(last := Submission())
            last.calls.append(call)
            last.work += share
        if dispatch.undo:
            self.submissions[-1].undo += self._calls(dispatch.undo)

    def _calls(self, dispatch: Dispatch) -> list[Call]:
        groups, sizes = self.value(dispatch.groups), list(map(self.value, dispatch.sizes))
        if not all(-(2**31) <= size < 2**31 for size in sizes):
            raise TooLarge(f"a size of {dispatch.shader.name} does not fit 32 bits")
        step = max(min(groups * self._most_work // max(self.value(dispatch.work), 1), Limits.MOST_GROUPS), 1)
        return [
            Call(dispatch, self._record((0, first, dispatch.first_failure, *sizes)), min(step, groups - first))
            for first in range(0, groups, step)
        ]

    def _record(self, words: tuple[int, ...]) -> int:
        if words not in self._records:
            self._records[words] = 4 * len(self._words)
            self._words += [*words, *[0] * (-len(words) % (_ALIGNMENT // 4))]
        return self._records[words]
