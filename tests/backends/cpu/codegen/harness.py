"""Compiles small jobs in the vector language into one module, and runs them in the mode of a call."""

import ctypes
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from strop.backends.cpu.codegen.function import Function
from strop.backends.cpu.codegen.link import link
from strop.backends.cpu.codegen.memory import Pointer
from strop.backends.cpu.codegen.module import Module
from strop.backends.cpu.codegen.vectors import ADDRESS
from strop.backends.cpu.targets import PORTABLE, TARGETS, host_target, runs_here
from strop.ir.dims import minimum
from strop.ir.types import U8
from strop.runtime.system import Executable
from tests.backends.cpu.codegen import arm

NATIVE = [target for target in TARGETS.values() if runs_here(target.machine)]
EMULATED = [t for t in TARGETS.values() if t.machine.architecture == "aarch64" and t not in NATIVE]
RUNNABLE = [*NATIVE, *EMULATED]
# Dot products are all that the Arm targets differ in, so the plainest stands for the rest.
DISTINCT = [*NATIVE, host_target(PORTABLE + "avx512"), *EMULATED[-1:]]

_QEMU_CPUS = {"neon": "cortex-a53", "neon-dotprod": "cortex-a76", "neon-i8mm": "max"}  # with no more than is needed
_GUARD = bytes([0xA5]) * 64


class Job(NamedTuple):
    """`body` takes the function and a pointer to each array. The last array is the result."""

    body: Callable
    arrays: list


def name_of(parameter):
    return getattr(parameter, "name", None)


def mapped(function, inputs, dtype, lanes):
    """The job that applies a function of vectors to whole arrays."""
    size = len(inputs[0])

    def body(f, *pointers):
        for i in f.range(-(-size // lanes)):
            at = minimum(i * lanes, size - lanes)
            pointers[-1][at + f.lane(lanes)] = function(*(x[at + f.lane(lanes)] for x in pointers[:-1]))

    assert size >= lanes
    return Job(body, [*inputs, np.zeros(size, dtype)])


def built(target, jobs):
    """The module, the memory that its entry takes, and where each result will lie in that."""
    module, memory, places = Module(target), bytearray(_GUARD), []
    entry = Function(target, [ADDRESS])
    mode = target.machine.current_mode(entry)
    target.machine.set_mode(entry)
    for body, arrays in jobs:
        starts = []
        for array in arrays:
            starts.append(len(memory))
            memory += array.tobytes() + _GUARD + bytes(-array.nbytes % 64)
        f = Function(target, [ADDRESS] * len(arrays))
        body(f, *(Pointer(parameter, array.dtype) for parameter, array in zip(f.parameters, arrays, strict=True)))
        entry.perform(module.add(f, "job"), *(Pointer(entry.parameters[0], U8, start).address for start in starts))
        places.append(starts[-1])
    target.machine.restore_mode(entry, mode)
    module.add(entry, "entry", exported=True)
    return module, bytes(memory), places


def execute(target, jobs, *, system_linker=False):
    """The result of each job."""
    if target in EMULATED:
        arm.require_tools()
    module, memory, places = built(target, jobs)
    image, offsets = link(object_code := module.object_code())
    if target not in EMULATED:
        code, buffer = Executable(image), np.frombuffer(memory, U8).copy()
        ctypes.CFUNCTYPE(None, ctypes.c_void_p)(code.address + offsets["entry"])(buffer.ctypes.data)
        memory = buffer.tobytes()
    elif system_linker:
        memory = arm.run_object(object_code, memory, _QEMU_CPUS[target.name])
    else:
        memory = arm.run_image(image, offsets["entry"], memory, _QEMU_CPUS[target.name])
    results = []
    for (_, (*_, blank)), place in zip(jobs, places, strict=True):
        assert memory.startswith(_GUARD, place + blank.nbytes), "a job wrote past its result"
        results.append(np.frombuffer(memory, blank.dtype, blank.size, place).reshape(blank.shape))
    return results


def lane_counts(target, dtype):
    """A register, a scalar, an odd count and more than a register."""
    return [target.lanes(dtype), 1, 5, 2 * target.lanes(dtype) + 3]
