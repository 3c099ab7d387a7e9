"""Puts small launches that do not depend on each other into one dispatch, and gives their buffers rooms.

On a real GPU a dispatch costs tens of microseconds, which is more than most small kernels take.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from strop.backends.gpu.emitting import KernelCode
from strop.backends.gpu.kernels.kernel import Constants, Journal, Slot
from strop.backends.gpu.variants import Described, Tuning
from strop.ir import dims
from strop.ops.indexing import ScatterND
from strop.runtime.gpu.limits import Limits
from strop.schedule.buffers import Buffer
from strop.schedule.kernels import Stored
from strop.schedule.steps import Checkpoint, Launch

_LOOK_AHEAD, _MOST_PARTS = 48, 8
_LITTLE_WORK = 1 << 28  # instructions
_MOST_TEXT = 1 << 17  # characters of a shader, since drivers compile long ones slowly


@dataclass(eq=False)
class Job:
    """A launch, with the tuning of each of its variants and the code that each would have alone."""

    launch: Launch
    described: Described
    tunings: Sequence[Tuning]
    alone: Sequence[KernelCode]
    checkpoint: Checkpoint | None

    @cached_property
    def reads(self) -> set[Buffer]:
        terms = self.launch.kernel.terms
        stored = {self.launch.buffers[term.slot] for term in terms if isinstance(term, Stored) and not term.content}
        return stored | self.writes if any(isinstance(x.op, ScatterND) for x in self.launch.nodes.values()) else stored

    @cached_property
    def writes(self) -> set[Buffer]:
        return {self.launch.buffers[stage.slot] for stage in self.launch.kernel.stages if stage.slot is not None}

    def follows(self, other: Job) -> bool:
        """Two that write to one buffer have different parts of it, unless one of them reads it too."""
        return not (self.reads.isdisjoint(other.writes) and self.writes.isdisjoint(other.reads))

    @cached_property
    def form(self) -> object:
        """What the jobs of a bundle must have in common. None for one that stays alone."""
        applies = [variant.applies for variant in self.described.variants]
        is_small = all(dims.typical(code.work) <= _LITTLE_WORK for code in self.alone)
        if not is_small or self.launch.starts or len(set(applies)) < len(applies):
            return None
        return applies, [tuning.threads for tuning in self.tunings], self.checkpoint is None

    @cached_property
    def bindings(self) -> set[object]:
        found: set[object] = set()
        for x in (argument for code in self.alone for argument in code.arguments):
            match x:
                case Slot():
                    found.add((self.launch.buffers[x.number], x.plane))
                case Journal():
                    found.add(self.checkpoint)
                case _:
                    found.add(Constants if isinstance(x, Constants) else x)
        return found


def bundled(jobs: Sequence[Job], most_bindings: int) -> Iterator[list[Job]]:
    """Later jobs join an earlier one, if they are ready by then."""
    waiting = list(jobs)
    while waiting:
        bundle = [waiting[0]]
        for i, job in enumerate(waiting[1:_LOOK_AHEAD] if bundle[0].form else (), 1):
            if (
                job.form == bundle[0].form
                and _fit([*bundle, job], most_bindings)
                and not any(map(job.follows, waiting[:i]))
            ):
                bundle.append(job)
        waiting[:_LOOK_AHEAD] = [job for job in waiting[:_LOOK_AHEAD] if job not in bundle]
        yield bundle


def _fit(jobs: Sequence[Job], most_bindings: int) -> bool:
    text = sum(max(len(code.text) for code in job.alone) for job in jobs)
    bindings = {binding for job in jobs for binding in job.bindings}
    shared = functools.reduce(operator.or_, (code.shared_bytes for job in jobs for code in job.alone))
    if shared.total() > Limits.MOST_SHARED:
        return False
    return len(jobs) <= _MOST_PARTS and text <= _MOST_TEXT and len(bindings) <= most_bindings


def rooms_for(bundles: Sequence[Sequence[Job]], lasting: set[Buffer]) -> list[list[Buffer]]:
    """Sets of buffers that are never live together. The `lasting` ones are left out, since others use them too.

    The largest choose first, and each takes the smallest room that is free for all its life.
    """
    spans: dict[Buffer, tuple[int, int]] = {}
    for step, bundle in enumerate(bundles):
        for buffer in (x for job in bundle for x in job.launch.buffers if x.data is None and x not in lasting):
            spans[buffer] = spans.get(buffer, (step,))[0], step
    rooms: list[list[Buffer]] = []
    busy: list[int] = []  # each room's steps, as a set of bits
    for buffer in sorted(spans, key=lambda x: -dims.typical(x.size)):
        life = (2 << spans[buffer][1]) - (1 << spans[buffer][0])
        number = next((i for i in reversed(range(len(rooms))) if not busy[i] & life), len(rooms))
        if number == len(rooms):
            rooms.append([])
            busy.append(0)
        rooms[number].append(buffer)
        busy[number] |= life
    return rooms
