"""Calls a program with every buffer flush against an inaccessible page, so that a stray read or write crashes."""

import ctypes
import mmap
import sys

import numpy as np
import pytest

from strop.ir import dims
from strop.ir.shapes import bind_shapes
from strop.runtime.memory import address_of, copied_from
from strop.runtime.pool import Pool
from strop.runtime.program import Call, Status
from strop.runtime.system import Executable

POISON = 0xFF  # NaN as a float, so that reading what was never written spoils the result
_GUARD = 1 << 20


def _protect(address, size, access):
    assert not ctypes.CDLL(None).mprotect(ctypes.c_size_t(address), ctypes.c_size_t(size), access)


def fenced(array, at_end, *, writable=True):
    """A copy that ends, or else starts, where the accessible memory does."""
    if sys.platform == "win32":
        pytest.skip("guard pages are made with mprotect")
    size = array.nbytes + -array.nbytes % mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, size + 2 * _GUARD, flags=mmap.MAP_PRIVATE), np.uint8)
    start = _GUARD + (size - array.nbytes if at_end else 0)
    copy = np.ndarray(array.shape, array.dtype, memory, start)
    copy[...] = array
    _protect(address_of(memory), memory.size, 0)
    _protect(address_of(memory) + _GUARD, size, mmap.PROT_READ | mmap.PROT_WRITE * writable)
    return copy


def poisoned(shape, dtype):
    return np.full(np.prod(shape, dtype=int) * np.dtype(dtype).itemsize, POISON, np.uint8).view(dtype).reshape(shape)


def sizes_for(program, inputs):
    return bind_shapes((x.name, x.type, array.shape) for x, array in zip(program.inputs, inputs, strict=True))


def blank_outputs(program, sizes):
    return [
        poisoned([] if late else [max(dims.evaluate(dim, sizes), 0) for dim in x.type.shape], x.type.dtype)
        for x, late in zip(program.outputs, program.late, strict=True)
    ]


class Guarded:
    """A second caller beside the runtime's own. Its arena is exactly as large as the program asks."""

    pools = {}  # noqa: RUF012 (kept, since starting threads would take longer than most cases)

    def __init__(self, program):
        self.program, self.code = program, Executable(program.image)
        self.entry = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p)(self.code.address + program.entry)
        self.arena_bytes = 0

    def run(self, inputs, threads=1, at_end=True):
        """The outputs, or None if the program reports a failure."""
        program, sizes = self.program, sizes_for(self.program, inputs)
        weights, *inputs = (fenced(x, at_end, writable=False) for x in (program.weights.joined(), *inputs))
        outputs = [fenced(x, at_end) for x in blank_outputs(program, sizes)]
        given = [*map(address_of, inputs + outputs), *(sizes[symbol] for symbol in program.sizes)]
        words = np.array([0] * Call.TENSORS + given + [0] * sum(x.type.rank for x in program.outputs), np.int64)
        words[Call.WEIGHTS], words[Call.THREADS], words[Call.STATUS] = address_of(weights), threads, Status.ARENA_SHORT
        if threads > 1:
            pool = self.pools[threads] = Pool.of(threads, program)
            pool.start()
            words[Call.PARALLEL], words[Call.POOL] = pool.parallel, pool.address
        while words[Call.STATUS] == Status.ARENA_SHORT:
            self.arena_bytes = int(words[Call.NEEDED])
            arena = fenced(poisoned([self.arena_bytes], np.uint8), at_end)
            words[Call.ARENA], words[Call.CAPACITY], words[Call.STATUS] = address_of(arena), arena.size, 0
            self.entry(address_of(words))
        if words[Call.STATUS]:
            return None
        late_sizes = iter(words[Call.TENSORS + len(given) :].tolist())
        for i in np.flatnonzero(program.late):
            shape = tuple(next(late_sizes) for _ in program.outputs[i].type.shape)
            outputs[i] = copied_from(int(words[Call.TENSORS + len(inputs) + i]), outputs[i].dtype, shape)
        return outputs
