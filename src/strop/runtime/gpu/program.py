"""A model that is compiled for a GPU.

Each shader's binding 0 holds 32-bit words: a zero, the number of the dispatch's first workgroup, the number of its
first failure, and then its `sizes`. The dispatch's `memory` follows from binding 1 on.

One buffer cannot be read-only and writable in one dispatch. So there is no arena. Tensors that are never live together
take turns in a *room*, which is a buffer of its own.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from enum import IntEnum
from typing import Literal, NamedTuple

from strop.ir.dims import Dim, Shape, Symbol
from strop.ir.spec import Spec
from strop.ir.types import TensorType
from strop.runtime.program import Failure, Program, State, Step, Tensor
from strop.runtime.weights import Weights

# Of all the loops of one thread. More might wake a watchdog, and some drivers silently end a loop at 65,535.
MOST_TURNS = 60_000


class StatusWord(IntEnum):
    FAILED = 0
    FAILURE = 1  # its number
    DETAILS = 2  # two int64
    COUNT = 8


class Memory(NamedTuple):
    kind: Literal["weight", "room", "variable", "status"]
    number: int = 0


@dataclass(frozen=True)
class ShaderText:
    name: str
    text: str
    writes: tuple[bool, ...]  # for each binding after the first


@dataclass(frozen=True)
class Dispatch:
    """It is left out where it has no workgroups. `undo` takes back what it did to a variable."""

    shader: ShaderText
    memory: tuple[Memory, ...]
    sizes: tuple[Dim, ...]
    groups: Dim
    work: Dim  # about how many instructions all its threads run
    turns: Dim
    first_failure: int = 0
    step: int = 0
    undo: Dispatch | None = None


@dataclass(frozen=True)
class Transfer:
    """Between the device and one of the host's numbered values. The inputs are the first of those."""

    value: int
    memory: Memory
    type: TensorType


@dataclass(frozen=True)
class Condition:
    """`dim` must be zero if `exact`, and else not negative."""

    dim: Dim
    exact: bool
    details: Shape
    failure: Failure


@dataclass(frozen=True)
class HostStep:
    """A part that runs on the CPU. Its program takes the values that it `reads` and then sizes, and gives likewise."""

    program: Program
    reads: tuple[int, ...]
    sizes_read: tuple[Symbol, ...]
    gives: tuple[int, ...]
    sizes_given: tuple[Symbol, ...]
    step: int


@dataclass
class Stage:
    """What happens between two turns of the CPU, in this order. All its sizes are known when it begins."""

    named_sizes: list[tuple[Symbol, Dim]] = field(default_factory=list)
    conditions: list[Condition] = field(default_factory=list)
    needs: dict[Memory, list[Dim]] = field(default_factory=dict)  # each must hold the largest of these numbers of bytes
    uploads: list[Transfer] = field(default_factory=list)
    dispatches: list[Dispatch] = field(default_factory=list)
    downloads: list[Transfer] = field(default_factory=list)
    host: HostStep | None = None


@dataclass
class GpuProgram:
    target: str
    stages: tuple[Stage, ...]
    weights: Weights
    weight_sizes: tuple[int, ...]
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    results: tuple[int, ...]  # the host's value that each output is
    state: tuple[State, ...]
    next_state: tuple[tuple[Memory, TensorType], ...]  # where each variable's new value lies after the last stage
    failures: tuple[Failure, ...]
    steps: tuple[Step, ...]  # the cache leaves them out
    metadata: dict[str, str]
    answers: tuple[int, ...]
    overridable: tuple[Spec, ...]
    features: tuple[str, ...] = ()  # as a Program's

    @property
    def host_programs(self) -> list[Program]:
        return [stage.host.program for stage in self.stages if stage.host]

    @property
    def shaders(self) -> list[ShaderText]:
        return list(dict.fromkeys(dispatch.shader for stage in self.stages for dispatch in stage.dispatches))

    @property
    def size(self) -> int:
        return self.weights.size + sum(len(x.text) for x in self.shaders) + sum(x.size for x in self.host_programs)

    @property
    def calls_user(self) -> bool:
        return any(program.calls_user for program in self.host_programs)
