"""A kernel: a function that does a range of its tasks, and that gets all it needs from an array of arguments."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from enum import Enum, auto
from typing import TypeAlias

from strop.backends.cpu.codegen.blocks import Variable
from strop.backends.cpu.codegen.function import Function
from strop.backends.cpu.codegen.memory import Pointer
from strop.backends.cpu.codegen.module import Module
from strop.backends.cpu.codegen.vectors import ADDRESS, Vec, type_text
from strop.backends.cpu.packing import Packing
from strop.ir import dims
from strop.ir.dims import Atom, Dim, Shape
from strop.ir.graph import Node
from strop.ir.records import record
from strop.ir.types import I64, U8, DType
from strop.runtime.memory import ALIGNMENT
from strop.runtime.pool import CONTINUING
from strop.runtime.program import Call
from strop.schedule.buffers import Buffer

THREADS = dims.Symbol("threads", 1, 1 << 16, 1)  # of the call. How work is cut may depend on it, but no result
UNDIVIDED = dims.MAX_SIZE  # a grain that leaves each thread's share whole
NEVER_SHARED = 1000  # cycles; such a kernel is not even cut into tasks


@record
class Packed:
    """A constant, rearranged as the kernel wants it."""

    buffer: Buffer
    format: Packing


@record
class Check:
    """A way that a node can fail. The argument is the status to report."""

    node: Node
    message: str


class Given(Enum):
    STATUS = auto()  # the address of the call's status
    SCRATCH = auto()  # of the first thread's scratch memory
    SCRATCH_STRIDE = auto()


Argument: TypeAlias = Buffer | Packed | Atom | Check | Given


@record
class Upcoming:
    """Memory that a kernel will read soon. Its products fetch it meanwhile, a few lines with each tile."""

    address: Variable
    size: int  # in bytes, typically


def _in_a_chosen_lane(value: Vec, chosen: Vec) -> Vec:
    """The value in one of the lanes where `chosen` is true, as a scalar."""
    return chosen.select(value, 0).fold(lambda a, b: a.differs(0).select(a, b))


class Kernel(Function):
    """`void kernel(arguments, first task, end task, thread)`.

    Addresses and the graph's sizes are arguments, numbered as they are first used, so layers that differ only in
    those share their code.
    """

    def __init__(self, module: Module) -> None:
        super().__init__(module.target, [ADDRESS, I64, I64, I64])
        self.module = module
        self.arguments: dict[Argument, Vec] = {}
        self.local: dict[Buffer, Pointer] = {}  # buffers that live in this thread's scratch memory
        self.scratch_bytes: Dim = 0
        self.tasks: Dim = 1
        self.cycles: Dim = 0  # a rough count, to decide whether threads pay
        self.grain = 1  # the fewest tasks in a chunk, when a thread's share is cut finer to even out the load
        self.whole = False  # set while `runs` must cover everything, because the tasks are already given out
        self.upcoming: Upcoming | None = None

    def argument(self, key: Argument, dtype: DType = I64) -> Vec:
        if key not in self.arguments:
            slot = Pointer(self.parameters[0], dtype, len(self.arguments)).address
            self.arguments[key] = self.emit(f"load {type_text(dtype)}, {slot.typed}", dtype, level=0)
        return self.arguments[key]

    def atom(self, atom: Atom) -> Vec:
        return self.argument(atom) if atom.symbols.isdisjoint(self.values) else super().atom(atom)

    def pointer(self, buffer: Buffer, dtype: DType) -> Pointer:
        if buffer in self.local:
            return self.local[buffer].cast(dtype)
        return Pointer(self.argument(buffer, ADDRESS), dtype)

    def packed(self, buffer: Buffer, format_: Packing) -> Pointer:
        return Pointer(self.argument(Packed(buffer, format_), ADDRESS), format_.dtype)

    def scratch(self, dtype: DType, count: Dim) -> Pointer:
        """Memory that only this thread uses, during this kernel."""
        own = self.bind((self.parameters[3] & CONTINUING - 1) * self.argument(Given.SCRATCH_STRIDE))
        start = Pointer(self.argument(Given.SCRATCH, ADDRESS), U8, own + self.scratch_bytes)
        self.scratch_bytes += dims.round_up(count * dtype.itemsize, ALIGNMENT)
        return Pointer(start.address, dtype)

    def resumes(self, start: Dim) -> Vec:
        """Whether this thread's last call did the task before `start`, in the same one of the `runs`.

        Its scratch memory then still holds what it prepared for that run.
        """
        return (self.parameters[3] >= CONTINUING) & self.holds(start - 1)

    def fail_if(self, wrong: Vec, failure: Check, details: Sequence[Vec] = ()) -> None:
        """Makes the run fail. The kernel goes on, so it must still stay inside its buffers.

        `details` are the int64 numbers for the message, of which those in one of the `wrong` lanes are reported.
        """
        with self.when(self.any(wrong)):
            status = Pointer(self.argument(Given.STATUS, ADDRESS), I64)
            with self.when(status.load_atomic().equals(0)):  # the first failure is the cause
                if not details or self.target.machine.triple:  # an exported library's messages have no numbers
                    status.store_atomic(self.argument(failure))
                    return
                with self.when(status.replace_atomic(0, self.argument(failure))):
                    for i, detail in enumerate(details):
                        status[Call.DETAILS - Call.STATUS + i] = _in_a_chosen_lane(detail, wrong)

    def runs(self, shape: Sequence[Dim], cycles: Dim) -> Iterator[tuple[Shape, Dim, Dim]]:
        """Makes each index of `shape` a task, and walks this thread's share as runs along the last axis.

        Gives the index in the other axes, and the start and stop in the last. `cycles` is the cost of all tasks.
        """
        *outer, last = shape
        if self.whole or dims.product(shape) == 1 or dims.at_least(NEVER_SHARED, cycles):
            yield from ((index, 0, last) for index in self.grid(outer))
            return
        self.tasks, self.cycles = dims.product(shape), cycles
        most = dims.bounds(self.tasks)[1]
        begin, end = self.bind(self.parameters[1], 0, most - 1), self.bind(self.parameters[2], 1, most)
        if dims.product(outer) == 1:
            yield (0,) * len(outer), begin, end
            return
        for run in self.range(begin // last, (end - 1) // last + 1):
            index = [self.named(i, size - 1) for i, size in zip(dims.unflatten(run, outer), outer, strict=True)]
            start, stop = dims.maximum(begin - run * last, 0), dims.minimum(end - run * last, last)
            yield tuple(index), self.named(start, last - 1), self.named(stop, last)

    def each(self, shape: Sequence[Dim], cycles: Dim) -> Iterator[Shape]:
        """Makes each index of `shape` a task, and walks this thread's share."""
        for outer, start, stop in self.runs(shape or [1], cycles):
            yield from ((*outer, i)[: len(shape)] for i in self.range(start, stop))

    def named(self, dim: Dim, most: Dim) -> Dim:
        """One symbol for a value that is known to lie in 0..most. Formulas over it simplify better and faster."""
        if most == 0:
            return 0
        if isinstance(dim, int):
            return dim
        return self.bind(self.index(dim), 0, dims.bounds(most)[1])
