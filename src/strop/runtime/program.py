"""A compiled model, and the layout of the one argument of its entry function."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import TYPE_CHECKING, Any

import numpy as np

from strop.errors import InputError, OtherCase
from strop.ir.dims import Dim, Symbol, known
from strop.ir.records import record
from strop.ir.spec import Spec
from strop.ir.types import Array, TensorType
from strop.runtime.weights import Weights

if TYPE_CHECKING:
    from strop.ir.graph import Variable

MOST_DETAILS = 16
# An export's random key is its seed xor this. A seed is often 0, and the first number drawn with that key would be too.
SEED_MASK = 0x5851F42D4C957F2D


class Call(IntEnum):
    """The 64-bit words of a call. The inputs' addresses follow, then the outputs' addresses, then the sizes that the
    inputs give, and then the shape of each output whose size depends on data.

    The entry fills in those last shapes, and the addresses of those outputs, which lie in the arena.
    """

    WEIGHTS = 0  # their table: see runtime/weights.py
    STATE = 1  # a table of the address of each variable, or of its VariableWords if it grows
    ARENA = 2
    CAPACITY = 3
    NEEDED = 4  # the bytes that a Request asks for, also after Status.ARENA_SHORT
    THREADS = 5
    PARALLEL = 6  # void (pool, kernel, arguments, tasks, chunks for each thread); unused with one thread
    POOL = 7
    CALLBACK = 8  # null, or void (words): see runtime/trampoline.py. With null, it only lets Python handle signals
    TICKS = 9  # null, or a counter for each step, which gains the time that the step takes
    STATUS = 10  # zero on entry. Another thread may set it to Status.CANCELLED
    POLL_INTERVAL = 11  # zero, or the ticks after which a run calls back with null
    POLL_START = 12  # the entry's own: when it began to count those
    JOURNAL = 13  # the entry's own: its latest record of rows that it has overwritten in a variable
    DETAILS = 14  # the numbers in a failure's message
    TENSORS = DETAILS + MOST_DETAILS


class Request(IntEnum):
    """The first word of a callback that asks for memory. That of any other is the number of a PythonCall."""

    ARENA = -1
    VARIABLE = -2  # the second word has its number


class VariableWord(IntEnum):
    ADDRESS = 0
    CAPACITY = 1  # in bytes
    SHAPE = 2  # and on


class Status(IntEnum):
    OK = 0
    ARENA_SHORT = 1
    CANCELLED = 2
    FIRST_FAILURE = 3  # and on, through Program.failures


@record
class Failure:
    """A way that a run can fail. `message` has a {} for each detail."""

    source: str
    message: str
    question: int | None = None  # as a guard's

    def error(self, details: Sequence[Any]) -> InputError:
        message = f"{self.source}: {self.message.format(*details)}"
        return InputError(message) if self.question is None else OtherCase(message, self.question, details[0])


@record
class Tensor:
    name: str
    type: TensorType


@record
class PythonCall:
    source: str
    function: str
    attributes_json: str
    inputs: tuple[TensorType, ...]
    outputs: tuple[TensorType, ...]

    @property
    def is_users(self) -> bool:
        return self.function.startswith("user:")


@record
class State:
    name: str
    type: TensorType
    initial: Array | None  # None for the random key

    @staticmethod
    def of(variable: Variable) -> State:
        """The initial value is copied, so as not to stay a view of the model's bytes."""
        initial = variable.initial
        if initial is None:
            return State(variable.name, variable.before.type, None)
        return _broadcast_state(variable.name, variable.before.type, _distinct(initial).copy(), initial.shape)

    def __reduce__(self) -> tuple[Any, ...]:
        if self.initial is None:
            return State, (self.name, self.type, None)
        return _broadcast_state, (self.name, self.type, _distinct(self.initial), self.initial.shape)

    @property
    def grows(self) -> bool:
        return known(self.type.shape) is None


def _distinct(array: Array) -> Array:
    """Without its broadcast. The zeros that an optimizer starts from then take no room, here or in the cache."""
    return array[*(slice(None if stride else 1) for stride in array.strides), ...]


def _broadcast_state(name: str, type_: TensorType, distinct: Array, shape: tuple[int, ...]) -> State:
    return State(name, type_, np.broadcast_to(distinct, shape))


@record
class Step:
    """One kernel launch, for people to read."""

    kernel: str
    sources: tuple[str, ...]
    result: TensorType
    multiply_adds: Dim
    traffic: Dim  # bytes read and written, each counted once
    repeats: bool  # in a loop
    unfused: str  # why the result is stored


@dataclass
class Program:
    target: str
    features: tuple[str, ...]  # that the CPU must have
    image: bytes  # position-independent code without imports
    entry: int  # the offset of `int64 entry(int64 *call)`, which returns the status
    pool_image: bytes  # the thread pool, which is a module of its own
    pool_functions: dict[str, int]
    weights: Weights
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    sizes: tuple[Symbol, ...]
    late: tuple[bool, ...]  # for each output, whether its size depends on data
    state: tuple[State, ...]
    failures: tuple[Failure, ...]
    callbacks: tuple[PythonCall, ...]
    objects: tuple[object, ...]  # constant strings and the like. Generated code holds indices into this table
    steps: tuple[Step, ...]  # the cache leaves them out
    metadata: dict[str, str]
    answers: tuple[int, ...]
    overridable: tuple[Spec, ...]

    @property
    def size(self) -> int:
        """In bytes."""
        return self.weights.size + len(self.image)

    @property
    def calls_user(self) -> bool:
        """Such a program is not cached, since the next process may register another shape rule."""
        return any(call.is_users for call in self.callbacks)
