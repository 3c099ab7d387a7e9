"""Calls a program."""

from __future__ import annotations

import ctypes
import functools
import math
from collections.abc import Sequence
from typing import Any, NoReturn

import numpy as np

from strop.errors import InputError
from strop.ir import dims
from strop.ir.boxes import unboxed
from strop.ir.shapes import bind_shapes
from strop.ir.spec import Spec
from strop.ir.types import I64, OBJECT, Array, DType
from strop.runtime.callbacks import CallPython, PythonContext
from strop.runtime.cancel import Cancel
from strop.runtime.feeds import NO_MEMORY, as_input
from strop.runtime.memory import address_of, aligned, copied_from
from strop.runtime.outputs import Out, check_shape, is_direct
from strop.runtime.pool import Pool
from strop.runtime.program import MOST_DETAILS, Call, Program, Status
from strop.runtime.system import Executable
from strop.runtime.trampoline import Trampoline
from strop.runtime.variables import Variables

_STATUS, _STATE, _TENSORS = int(Call.STATUS), int(Call.STATE), int(Call.TENSORS)  # enums are slow to look up
_ndarray, _empty = np.ndarray, np.empty
_PLAIN = 0x101  # NumPy's flags for contiguous and aligned
_REMEMBERED_SHAPES = 64
_LARGE_OUTPUT = 1 << 19  # bytes
_MOST_ELEMENTS = 1 << 58  # beyond this, NumPy refuses a shape before it tries to allocate


class _Call:
    """The words and the arena of a call. They are kept for the next, and each concurrent call has its own."""

    def __init__(self, program: Program, weights: Array, threads: int, pool: Pool | None) -> None:
        late_words = sum(x.type.rank for x, late in zip(program.outputs, program.late, strict=True) if late)
        self.words: Any = (
            ctypes.c_int64 * (_TENSORS + len(program.inputs) + len(program.outputs) + len(program.sizes) + late_words)
        )()
        self.address = ctypes.c_size_t(ctypes.addressof(self.words))
        self.words[Call.WEIGHTS], self.words[Call.THREADS] = address_of(weights), threads
        if pool:
            self.words[Call.PARALLEL], self.words[Call.POOL] = pool.parallel, pool.address
        # The inputs and outputs of the last call, for which the sizes are set, each with the position of its word.
        self.inputs: list[tuple[int, int, DType, tuple[int, ...]]] = []
        self.outputs: list[tuple[int, tuple[int, ...], DType]] = []
        self.trampoline = Trampoline(self.words)
        self.handler = self.trampoline.handler

    def interrupt(self) -> None:
        self.words[_STATUS] = Status.CANCELLED

    def taken_from_arena(self, address: int, dtype: DType, shape: tuple[int, ...]) -> Array:
        """An output. A large one that fills most of the arena keeps it, and the next run asks for another."""
        size, block = math.prod(shape) * dtype.itemsize, self.handler.arena[-1]
        if (
            size < _LARGE_OUTPUT
            or 2 * size < block.size
            or not 0 <= (start := address - address_of(block)) < block.size
        ):
            return copied_from(address, dtype, shape)
        self.words[Call.CAPACITY] = 0
        self.handler.arena.append(aligned(0))
        return block[start : start + size].view(dtype).reshape(shape)


class Runner:
    devices: tuple[str, ...] = ("cpu",)

    def __init__(self, program: Program, threads: int, call_python: CallPython) -> None:
        self.program, self._threads, self._call_python = program, threads, call_python
        self._inputs, self._outputs, self.metadata = program.inputs, program.outputs, program.metadata
        self.inputs = tuple(Spec.of(x.name, x.type) for x in program.inputs)
        self.outputs = tuple(Spec.of(x.name, x.type) for x in program.outputs)
        self.state, self._weights = program.state, program.weights.table()
        self.answers, self.overridable = program.answers, program.overridable
        self._code = Executable(program.image)
        self._entry = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_size_t)(self._code.address + program.entry)
        self._pool = Pool.of(threads, program) if threads > 1 else None
        self._objects = np.fromiter(program.objects, OBJECT, len(program.objects))
        self._idle: list[_Call] = []
        has_objects = any(x.type.dtype == OBJECT for x in (*self._inputs, *self._outputs))
        self._plain = not (program.callbacks or has_objects)
        # Each output that lies in the arena, with the positions of the words that give its address and its shape.
        self._late: list[tuple[int, int, slice]] = []
        at = _TENSORS + len(self._inputs) + len(self._outputs) + len(program.sizes)
        for i, output in enumerate(self._outputs):
            if program.late[i]:
                self._late.append((i, _TENSORS + len(self._inputs) + i, slice(at, at + output.type.rank)))
                at += output.type.rank
        self._plan = functools.lru_cache(_REMEMBERED_SHAPES)(functools.partial(_plan, program))

    def output_shapes(self, inputs: Sequence[tuple[int, ...]]) -> list[tuple[int, ...] | None]:
        """For inputs of these shapes. None where only a run can tell."""
        planned = self._plan(tuple(inputs))[1]
        return [None if late else shape for (shape, _), late in zip(planned, self.program.late, strict=True)]

    def run(
        self, given: Sequence[Any], state: Variables | None, cancel: Cancel | None = None, out: Out | None = None
    ) -> list[Array]:
        """The outputs. Each is the array in `out`, if the program could write straight into that."""
        if self._pool and not self._pool.started:
            self._pool.start()
        try:
            call = self._idle.pop()
        except IndexError:
            call = _Call(self.program, self._weights, self._threads, self._pool)
        try:
            if state is not None:
                call.words[_STATE], call.handler.state = state.address, state
            # The usual call, spelled out: on a tiny model each line here shows in the time.
            if call.inputs and cancel is None and out is None:
                words, results = call.words, []
                for i, position, dtype, shape in call.inputs:
                    x = given[i]
                    if type(x) is not _ndarray or x.dtype is not dtype or x.shape != shape or ~x.flags.num & _PLAIN:
                        break
                    words[position] = address_of(x)
                else:
                    for position, shape, dtype in call.outputs:
                        results.append(x := _empty(shape, dtype))
                        words[position] = address_of(x)
                    words[_STATUS] = 0
                    if status := self._entry(call.address):
                        self._fail(call, status, None)
                    return self._with_late(call, results) if self._late else results
            return self._run_in_full(call, given, cancel, out)
        except MemoryError as error:
            raise InputError(f"{NO_MEMORY}: {error}") from None
        finally:
            call.handler.state = None
            del call.handler.arena[:-1]
            self._idle.append(call)

    def _run_in_full(self, call: _Call, given: Sequence[Any], cancel: Cancel | None, out: Out | None) -> list[Array]:
        arrays = [as_input(x.name, x.type, array) for x, array in zip(self._inputs, given, strict=True)]
        sizes, outputs = self._plan(tuple(x.shape for x in arrays))
        start, call.inputs = _TENSORS + len(arrays), []  # an interrupt must not leave it with another call's sizes
        call.words[start + len(outputs) : start + len(outputs) + len(sizes)] = sizes
        call.outputs = [(start + i, *output) for i, output in enumerate(outputs)]
        call.inputs = [(i, _TENSORS + i, x.dtype, x.shape) for i, x in enumerate(arrays)] if self._plain else []
        results = [np.empty(shape, dtype) for shape, dtype in outputs]
        for i, wanted in (out or {}).items():
            if not self.program.late[i]:
                check_shape(self._outputs[i].name, wanted, results[i].shape)
                if is_direct(wanted, results[i].dtype, arrays + results):
                    results[i] = wanted
        if self._plain:
            self._enter(call, arrays + results, cancel)
            return self._with_late(call, results)
        return self._run_with_extras(call, arrays, results, cancel)

    @functools.cached_property
    def _tick_rate(self) -> float:
        return Pool(1, self.program).tick_rate(0.02)

    def step_seconds(self, given: Sequence[Any], state: Variables | None) -> Array:
        """Runs once, and gives the time that each step took. No other thread may use the runner meanwhile."""
        ticks = np.zeros(len(self.program.steps), I64)
        self._idle = self._idle[-1:] or [_Call(self.program, self._weights, self._threads, self._pool)]
        words = self._idle[0].words
        words[Call.TICKS] = address_of(ticks)
        try:
            self.run(given, state)
        finally:
            words[Call.TICKS] = 0
        return ticks / self._tick_rate

    def _run_with_extras(
        self, call: _Call, arrays: list[Array], results: list[Array], cancel: Cancel | None
    ) -> list[Array]:
        context = PythonContext(self.program, self._objects, self._call_python)
        try:
            call.handler.operator = context.handle_call
            self._enter(call, [*map(context.to_handles, arrays), *results], cancel)
            pairs = zip(self._with_late(call, results), self._outputs, strict=True)
            return [unboxed(context.from_handles(x, output.type)) for x, output in pairs]
        finally:
            call.handler.operator = None

    def _with_late(self, call: _Call, results: list[Array]) -> list[Array]:
        for i, address, shape in self._late:
            results[i] = call.taken_from_arena(call.words[address], results[i].dtype, tuple(call.words[shape]))
        return results

    def _enter(self, call: _Call, tensors: list[Array], cancel: Cancel | None) -> None:
        for i, tensor in enumerate(tensors, _TENSORS):
            call.words[i] = address_of(tensor)
        call.words[_STATUS] = 0
        if cancel is None:
            status = self._entry(call.address)
        else:
            with cancel.interrupting(call.interrupt):
                status = self._entry(call.address)
        if status:
            self._fail(call, status, cancel)

    def _fail(self, call: _Call, status: int, cancel: Cancel | None) -> NoReturn:
        call.trampoline.raise_error()
        if cancel:
            cancel.check()
        failure = self.program.failures[status - Status.FIRST_FAILURE]
        details = call.words[Call.DETAILS : Call.DETAILS + MOST_DETAILS] + ["?"] * failure.message.count("{}")
        raise failure.error(details)


def _plan(
    program: Program, shapes: tuple[tuple[int, ...], ...]
) -> tuple[list[int], list[tuple[tuple[int, ...], DType]]]:
    """The program's sizes, and the shape and type of each output to allocate. A negative size fails a guard later."""
    values = bind_shapes((x.name, x.type, shape) for x, shape in zip(program.inputs, shapes, strict=True))
    outputs = [
        (
            () if late else tuple(max(dims.evaluate(dim, values), 0) for dim in x.type.shape),
            I64 if x.type.dtype == OBJECT else _canonical(x.type.dtype),
        )
        for x, late in zip(program.outputs, program.late, strict=True)
    ]
    for shape, _ in outputs:
        if math.prod(filter(None, shape)) > _MOST_ELEMENTS:
            raise MemoryError(f"an output would have shape {list(shape)}")
    return [values[symbol] for symbol in program.sizes], outputs


def _canonical(dtype: DType) -> DType:
    """The very object that arrays of this type have. One that comes from the cache only equals it."""
    return np.dtype(dtype.type)
