"""The machine's limits, each measured by a loop that does nothing else. The best try counts: noise only lowers it."""

import ctypes
import functools
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from strop.backends.cpu.codegen.function import Function
from strop.backends.cpu.codegen.link import link
from strop.backends.cpu.codegen.memory import Pointer
from strop.backends.cpu.codegen.module import Module
from strop.backends.cpu.codegen.vectors import ADDRESS, Vec
from strop.backends.cpu.targets import host_target
from strop.ir.dims import Dim
from strop.ir.types import F32, Array
from strop.runtime.memory import address_of, aligned
from strop.runtime.system import Executable

_SUMS, _ROUNDS = 12, 2_000_000
_STREAMED = 1 << 28  # bytes, more than any cache holds


def _probe(rounds: int, step: Callable[[Pointer, Vec, Vec, Dim], Vec]) -> Executable:
    """Updates several independent sums by `step(memory, sum, some vector, a number that counts all steps)`."""
    target = host_target()
    f, lanes = Function(target, [ADDRESS]), target.lanes(F32)
    memory = Pointer(f.parameters[0], F32, f.lane(lanes))
    x, *starts = (memory[i * lanes] for i in range(_SUMS + 1))
    sums = [f.variable(start) for start in starts]
    for number in f.range(rounds):
        for i, total in enumerate(sums):
            total.value = step(memory, total.value, x, (number * _SUMS + i) * lanes)
    for i, total in enumerate(sums):
        memory[i * lanes] = total.value
    module = Module(target)
    module.add(f, "probe", exported=True)
    return Executable(link(module.object_code())[0])


def _quickest(code: Executable, memories: Sequence[Array], tries: int) -> float:
    probe, times = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(code.address), []
    with ThreadPoolExecutor(len(memories)) as pool:
        for _ in range(tries):
            start = time.perf_counter()
            list(pool.map(probe, map(address_of, memories)))
            times.append(time.perf_counter() - start)
    return min(times)


@functools.cache
def _multiplying() -> Executable:
    return _probe(_ROUNDS, lambda memory, total, x, position: total.multiply_add(x, x))


def peak_gflops(threads: int, tries: int = 15) -> float:
    """Of float32 multiply-adds, which count twice."""
    seconds = _quickest(_multiplying(), [aligned(1024) for _ in range(threads)], tries)
    return threads * 2 * _SUMS * host_target().lanes(F32) * _ROUNDS / seconds / 1e9


def peak_bandwidth(threads: int) -> float:
    """In GB/s, reading from main memory."""
    step = _SUMS * host_target().vector_bytes
    rounds = _STREAMED // threads // step
    code = _probe(rounds, lambda memory, total, x, position: total + memory[position])
    memories = [np.ones(rounds * step // F32.itemsize, F32) for _ in range(threads)]
    return threads * rounds * step / _quickest(code, memories, tries=4) / 1e9
