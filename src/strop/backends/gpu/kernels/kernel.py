"""What all kernels have: their grid of workgroups, their buffers, and a way to fail."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TypeAlias

from strop.backends.gpu.codegen.memory import QUAD, Binding, Tensor, remainder
from strop.backends.gpu.codegen.scalars import Scalar
from strop.backends.gpu.codegen.shader import Shader
from strop.backends.gpu.packing import Plane
from strop.ir import dims
from strop.ir.dims import Dim, Shape
from strop.ir.graph import Node
from strop.ir.types import I64, U32, DType
from strop.runtime.gpu.program import StatusWord
from strop.schedule.buffers import Buffer

THREADS = 64  # of a workgroup, unless it has a reason for more


@dataclass(frozen=True)
class Slot:
    """One of a dispatch's buffers. With a `plane`, its packed copy."""

    number: int
    plane: Plane | None = None


@dataclass(frozen=True)
class Constants:
    """Devices allow few bindings, so small constants share one. Each starts at a multiple of 16 bytes."""

    numbers: tuple[int, ...]


@dataclass(frozen=True)
class Journal:
    part: int


@dataclass(frozen=True)
class Status:
    """See StatusWord."""


Argument: TypeAlias = Slot | Constants | Journal | Status
CONSTANTS = Constants(())  # stands for them until all are known


@dataclass(frozen=True)
class Placed:
    """What a kernel is told about a buffer."""

    number: int
    joined_bytes: int | None  # its size, if it is one of the Constants
    halved: bool  # whether it keeps float32 as float16


@dataclass(frozen=True)
class Check:
    node: Node
    message: str


def lanes_for(size: Dim) -> int:
    """How many neighbours along an axis one thread takes."""
    return QUAD if remainder(size, QUAD) == 0 else 1


def power_of_two(least: float, most: int) -> int:
    """The first that is at least `least`, but no more than `most`."""
    return min(1 << max(int(-(-least // 1)) - 1, 0).bit_length(), most)


class Kernel(Shader):
    """It has one or more independent *parts*. `work` is about how many instructions all its threads run."""

    def __init__(self, threads: int) -> None:
        super().__init__(threads)
        self.constants: dict[int, int] = {}  # the first word of each
        self.checks: list[Check] = []
        self.groups: Dim = 0
        self.work: Dim = 0
        self._placed: Mapping[Buffer, Placed] = {}
        self._part, self._first_check, self._constant_words = -1, 0, 0

    def start_part(self, placed: Mapping[Buffer, Placed]) -> None:
        self._placed, self._part, self._first_check = placed, self._part + 1, len(self.checks)
        self.reuse_shared_arrays()

    def tensor(self, buffer: Buffer, dtype: DType) -> Tensor:
        placed = self._placed[buffer]
        if placed.joined_bytes is None:
            return Tensor(self, self.binding(Slot(placed.number)), dtype, halved=placed.halved)
        if placed.number not in self.constants:
            self.constants[placed.number] = self._constant_words
            self._constant_words += -(-placed.joined_bytes // 16) * QUAD
        return Tensor(self, self.binding(CONSTANTS), dtype, self.constants[placed.number])

    def packed(self, buffer: Buffer, plane: Plane) -> Binding:
        return self.binding(Slot(self._placed[buffer].number, plane))

    def journal(self) -> Binding:
        return self.binding(Journal(self._part))

    @contextmanager
    def workgroups(self, shape: Sequence[Dim], work: Dim) -> Iterator[Shape]:
        """Adds a workgroup for each index of a shape."""
        first, count = self.groups, dims.product(shape)
        self.groups, self.work = first + count, self.work + work
        with self.when(self.holds(self.group - first, first + count - 1 - self.group)):
            yield self.coordinates(self.position(self.group - first, count), shape)

    @contextmanager
    def each(self, count: Dim, work: Dim) -> Iterator[Dim]:
        """Adds a thread for each of `count` positions."""
        with self.workgroups([dims.ceildiv(count, self.threads)], work) as (group,):
            position = group * self.threads + self.thread
            with self.when(self.holds(count - 1 - position)):
                yield self.position(position, count)

    def fail_if(self, wrong: Scalar, check: Check, details: Sequence[Scalar] = ()) -> None:
        """The first thread to fail says why. All go on, with harmless values."""
        if check not in self.checks[self._first_check :]:
            self.checks.append(check)
        status, number = self.binding(Status()), self.checks.index(check, self._first_check)
        with self.when(wrong), self.when(status.exchange(StatusWord.FAILED, self.constant(1, U32)).equals(0)):
            status.store(StatusWord.FAILURE, [(self.first_failure + number).bitcast(U32)])
            status.store(StatusWord.DETAILS, [word for x in details for word in x.to(I64).words()])
