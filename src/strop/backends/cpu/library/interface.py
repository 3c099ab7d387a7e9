"""The C API's status codes, and the layout of its one structure. `aot/templates/net.h.in` describes both."""

import itertools
from enum import IntEnum
from typing import NamedTuple

from strop.backends.cpu.assembly import Assembly
from strop.ir import dims
from strop.runtime.memory import ALIGNMENT

POOL_ALIGNMENT = 128  # the pool's words start at the first such address in a net_pool


class Code(IntEnum):
    """These numbers are promised."""

    OK = 0
    ARENA_SHORT = 1
    WRONG_CPU = 2
    BAD_POINTER = 3
    BAD_SIZE = 4
    NO_THREADS = 5
    BAD_INPUT = 16  # and on, through the model's failures


MESSAGES: dict[int, str] = {
    Code.OK: "success",
    Code.ARENA_SHORT: "the arena is too small: arena_needed says how much is needed",
    Code.WRONG_CPU: "this CPU lacks instructions that the model was exported for",
    Code.BAD_POINTER: "an input, an output, the arena or the state is null or misaligned",
    Code.BAD_SIZE: "a size is negative, or too large for this machine",
    Code.NO_THREADS: "the threads could not be started",
}


class Field(NamedTuple):
    offset: int
    stride: int


def state_offsets(assembly: Assembly) -> list[int]:
    """Where each variable starts in the caller's one block of state, and where that block ends."""
    sizes = (dims.evaluate(state.type.size, {}) * state.type.dtype.itemsize for state in assembly.state)
    return list(itertools.accumulate((size + -size % ALIGNMENT for size in sizes), initial=0))


def state_bytes(assembly: Assembly) -> int:
    return state_offsets(assembly)[-1]


def most_axes(assembly: Assembly) -> int:
    return max([1, *(value.rank for value in assembly.graph.results)])


def call_layout(assembly: Assembly) -> tuple[dict[str, Field], int]:
    """The fields of a net_call, and its size. C has no empty arrays, so each has at least one element."""
    word, graph = assembly.module.target.machine.pointer_bytes, assembly.graph
    inputs, outputs = max(len(graph.parameters), 1), max(len(graph.results), 1)
    members = {
        "sizes": (8, max(len(assembly.sizes), 1)),
        "inputs": (word, inputs),
        "outputs": (word, outputs),
        "arena": (word, 1),
        "arena_bytes": (word, 1),
        "state": (word, 1),
        "pool": (word, 1),
        "arena_needed": (word, 1),
        "input_bytes": (word, inputs),
        "output_bytes": (word, outputs),
        "output_shapes": (8, outputs * most_axes(assembly)),
        "private_checked": (8, 1),
    }
    fields, end = {}, 0
    for name, (stride, count) in members.items():
        fields[name] = Field(end + -end % stride, stride)
        end = fields[name].offset + stride * count
    return fields, end
