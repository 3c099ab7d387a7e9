"""The schedule, as data. A back end walks it to make a program."""

from __future__ import annotations

from dataclasses import dataclass, field
from enum import Enum, auto

from strop.ir import dims
from strop.ir.dims import Dim, Symbol
from strop.ir.graph import Guard, Node
from strop.ir.types import TensorType
from strop.schedule.buffers import Buffer
from strop.schedule.kernels import KernelSpec
from strop.schedule.memory import Slot


@dataclass(eq=False)
class Launch:
    """A kernel, with the buffer for each of its slots and the graph's node for each of its computed terms."""

    kernel: KernelSpec
    buffers: list[Buffer]
    nodes: dict[int, Node]
    starts: dict[Symbol, int]  # the kernel's own symbols: see Describer
    result: TensorType
    why_stored: str
    overwrites: dict[Buffer, list[Buffer]]  # for a result, the inputs whose memory it may take
    commits: bool = False  # variables are being overwritten, so the run can no longer be stopped


@dataclass(eq=False)
class Checkpoint:
    """Saves the rows of a variable that a scatter is about to overwrite, so that a run that fails can put them back."""

    scatter: Node
    variable: Buffer
    indices: Buffer

    # A journal holds the previous one's address, the number of rows and the bytes of one; then each address and row.
    HEADER = 3

    def __post_init__(self) -> None:
        data, indices, _ = self.scatter.inputs
        self.coordinates = dims.evaluate(indices.shape[-1], {})
        self.rows = dims.product(indices.shape[:-1])
        self.row_bytes: Dim = dims.product(data.shape[self.coordinates :]) * data.dtype.itemsize
        self.journal = Buffer(8 * self.HEADER + self.rows * (8 + dims.round_up(self.row_bytes, 8)), indices.shape)

    @property
    def buffers(self) -> list[Buffer]:
        return [self.variable, self.indices, self.journal]


@dataclass(eq=False)
class Control:
    """A step that is no kernel: it binds a size or calls Python, unless it is a Branch or a Repeat."""

    node: Node
    inputs: list[Buffer]
    outputs: list[Buffer]
    placed_later: list[Buffer]  # the results that only the step itself can find room for
    private: list[Buffer]

    @property
    def buffers(self) -> list[Buffer]:
        return [*self.inputs, *self.outputs, *self.private]


@dataclass(eq=False)
class Branch(Control):
    then: Region
    otherwise: Region


class Carry(Enum):
    """How a value gets from one iteration to the next."""

    IN_PLACE = auto()  # the body changes it where it lies
    SWAP = auto()  # it alternates between two buffers
    APPEND = auto()  # the body gives only its new parts, and its room doubles when it is full
    RESIZE = auto()  # its size changes in some other way, so it is copied


@dataclass(eq=False)
class Carried:
    how: Carry
    results: list[Buffer]  # of the body: the next value, or the parts to append
    spare: Buffer | None


@dataclass(eq=False)
class Repeat(Control):
    """The body's first sink is the condition, and its last ones are the items to stack."""

    body: Region
    carried: list[Carried]


@dataclass(eq=False)
class Phase:
    """The steps up to one that may bind symbols. Their sizes are all known when the phase begins.

    `slots` are placed in the arena then, from the bottom up, and the variables in `grown` get room for those sizes.
    """

    guards: list[Guard] = field(default_factory=list)
    slots: list[Slot] = field(default_factory=list)
    grown: dict[Buffer, Dim] = field(default_factory=dict)
    steps: list[Launch | Checkpoint] = field(default_factory=list)
    end: Control | None = None


@dataclass(eq=False)
class Region:
    """The schedule of a graph or a subgraph. A sink that is updated in place has its source's buffer."""

    sources: list[Buffer]
    sinks: list[Buffer]
    phases: list[Phase]
