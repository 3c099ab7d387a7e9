"""Calls a program on a GPU."""

from __future__ import annotations

import contextlib
import functools
import math
import time
import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from strop.errors import InputError, StropError
from strop.ir import dims
from strop.ir.boxes import unboxed
from strop.ir.dims import Symbol
from strop.ir.shapes import bind_shapes
from strop.ir.spec import Spec
from strop.ir.types import F64, I32, I64, Array
from strop.runtime.cancel import Cancel
from strop.runtime.feeds import NO_MEMORY, as_input
from strop.runtime.gpu.device import Device
from strop.runtime.gpu.memory import STATUS, Buffers
from strop.runtime.gpu.native import check_process, lib
from strop.runtime.gpu.plan import Plan, Submission, TooLarge
from strop.runtime.gpu.program import GpuProgram, HostStep, Memory, Stage, StatusWord, Transfer
from strop.runtime.gpu.recording import Recorder
from strop.runtime.gpu.timing import Stopwatch
from strop.runtime.outputs import Out, check_shape
from strop.runtime.program import Program
from strop.runtime.runner import Runner
from strop.runtime.system import allowed_cores
from strop.runtime.threads import ForkSafeLock, yield_while_held
from strop.runtime.variables import Variables
from strop.runtime.weights import Weights

_REMEMBERED_SHAPES = 64
_STATUS_BYTES = 4 * StatusWord.COUNT


@dataclass
class _Run:
    values: dict[int, Any]  # on the host
    sizes: dict[Symbol, int]
    state: Variables | None
    cancel: Cancel | None
    seconds: Array | None  # for each step, if the run is timed
    submitted: list[tuple[Recorder, Submission]] = field(default_factory=list)


class GpuRunner:
    """Runs take turns, as the GPU would make them anyway. Inputs that are too large for it go to `on_cpu()`."""

    def __init__(
        self, program: GpuProgram, device: Device, host: Callable[[Program], Runner], on_cpu: Callable[[], Any]
    ) -> None:
        self.device, self._on_cpu = device, functools.cache(on_cpu)
        self.inputs = tuple(Spec.of(x.name, x.type) for x in program.inputs)
        self.outputs = tuple(Spec.of(x.name, x.type) for x in program.outputs)
        self.state, self.metadata = program.state, program.metadata
        self.answers, self.overridable = program.answers, program.overridable
        self.devices: tuple[str, ...] = ("gpu", "cpu") if program.host_programs else ("gpu",)
        with ThreadPoolExecutor(allowed_cores()) as executor:
            pipelines = executor.map(device.pipeline, program.shaders)
            self._buffers = Buffers(device, program)
            self._pipelines = list(pipelines)  # the device keeps only those that are referred to
        self.program = replace(program, weights=Weights((), ()))  # the device has them now
        self._hosts = {stage.host.step: host(stage.host.program) for stage in program.stages if stage.host}
        self._recorders = [Recorder(device) for _ in program.stages]
        self._plan = functools.lru_cache(_REMEMBERED_SHAPES * len(program.stages))(
            functools.partial(_plan, program.stages, device)
        )
        self._staging, self._mutex = device.buffer(_STATUS_BYTES, "download"), ForkSafeLock()

    def run(
        self, given: Sequence[Any], state: Variables | None, cancel: Cancel | None = None, out: Out | None = None
    ) -> list[Array]:
        try:
            return self._run(given, state, cancel, out, None)
        except MemoryError as error:
            raise InputError(f"{NO_MEMORY}: {error}") from None
        except TooLarge as reason:
            warnings.warn(f"these inputs run on the CPU, because {reason}", stacklevel=2)
        for variable in state.each if state else ():
            variable.come_home()
        results: list[Array] = self._on_cpu().run(given, state, cancel, out)
        return results

    def step_seconds(self, given: Sequence[Any], state: Variables | None) -> Array:
        """Runs once, and gives the time that each step took."""
        seconds = np.zeros(len(self.program.steps), F64)
        try:
            self._run(given, state, None, None, seconds)
        except TooLarge as reason:
            raise InputError(f"these inputs cannot run on the GPU, because {reason}") from None
        return seconds

    def _run(
        self,
        given: Sequence[Any],
        state: Variables | None,
        cancel: Cancel | None,
        out: Out | None,
        seconds: Array | None,
    ) -> list[Array]:
        check_process()
        program = self.program
        arrays = [as_input(x.name, x.type, array) for x, array in zip(program.inputs, given, strict=True)]
        shapes = [(x.name, x.type, array.shape) for x, array in zip(program.inputs, arrays, strict=True)]
        shapes += [(x.name, x.type, own.shape) for x, own in zip(self.state, state.each if state else (), strict=True)]
        run, lock = _Run(dict(enumerate(arrays)), bind_shapes(shapes), state, cancel, seconds), self._mutex.lock
        yield_while_held(lock)
        with lock if cancel is None else cancel.acquiring(lock):
            try:
                for number, stage in enumerate(program.stages):
                    plan = self._run_stage(number, stage, run)
                results = self._results(run, out)
            except BaseException:
                self._undo(run)
                raise
            if state:
                self._commit(state, plan)
        return results

    def _run_stage(self, number: int, stage: Stage, run: _Run) -> Plan:
        for symbol, formula in stage.named_sizes:
            run.sizes[symbol] = dims.evaluate(formula, run.sizes)
        plan, recorder = self._plan(number, tuple(run.sizes.items())), self._recorders[number]
        if number == 0:  # only now, since inputs that are too large leave the state where it is
            self._buffers.attach(run.state)
        self._buffers.reserve(plan.needs)
        recorder.use(plan, self._buffers.now)
        for transfer in stage.uploads:
            self.device.write(self._buffers.now[transfer.memory], run.values[transfer.value])
        for submission in plan.submissions:
            downloads = stage.downloads if submission is plan.submissions[-1] else []
            if submission.calls or downloads:
                self._submit(recorder, submission, plan, downloads, run)
        if stage.host:
            self._run_host(stage.host, run)
        return plan

    def _submit(
        self, recorder: Recorder, submission: Submission, plan: Plan, downloads: Sequence[Transfer], run: _Run
    ) -> None:
        """Waits for its end. The status and the downloads come back in one buffer."""
        device, memory, end = self.device, self._buffers.now, _STATUS_BYTES
        parts = []
        for transfer in downloads:
            shape = plan.shape(transfer.type.shape)
            parts.append((transfer, shape, end, size := math.prod(shape) * transfer.type.dtype.itemsize))
            end += size + -size % 8
        if self._staging.size < end:
            if end > device.adapter.limits.binding_bytes * 2:  # which no device's largest buffer is below
                raise TooLarge(f"the results have {end:,} bytes")
            self._staging = device.buffer(end, "download")
        if run.cancel:
            run.cancel.check()
        if run.seconds is not None:
            self._time(recorder, submission, run.seconds)
        with device.commands() as encoder:
            recorder.encode(encoder, submission.calls if run.seconds is None else (), keep=True)
            device.copy(encoder, memory[STATUS], self._staging, _STATUS_BYTES)
            lib.wgpuCommandEncoderClearBuffer(encoder, memory[STATUS].handle, 0, _STATUS_BYTES)
            for transfer, _, start, size in parts:
                device.copy(encoder, memory[transfer.memory], self._staging, size, start)
        run.submitted.append((recorder, submission))
        with device.mapped(self._staging, end, run.cancel) as data:
            status = data[:_STATUS_BYTES].view(I32).copy()
            for transfer, shape, start, size in parts:
                run.values[transfer.value] = data[start : start + size].view(transfer.type.dtype).reshape(shape).copy()
        if status[StatusWord.FAILED]:
            failure = self.program.failures[status[StatusWord.FAILURE]]
            raise failure.error(status[StatusWord.DETAILS :].view(I64).tolist())

    def _time(self, recorder: Recorder, submission: Submission, seconds: Array) -> None:
        stopwatch = Stopwatch(self.device)
        for call in submission.calls:
            seconds[call.dispatch.step] += stopwatch.seconds(recorder, [call])

    def _run_host(self, step: HostStep, run: _Run) -> None:
        inputs = [*(run.values[x] for x in step.reads), *(np.array(run.sizes[x], I64) for x in step.sizes_read)]
        start, results = time.perf_counter(), self._hosts[step.step].run(inputs, None, run.cancel)
        if run.seconds is not None:
            run.seconds[step.step] = time.perf_counter() - start
        run.values.update(zip(step.gives, results, strict=False))
        run.sizes.update(zip(step.sizes_given, map(int, results[len(step.gives) :]), strict=True))

    def _results(self, run: _Run, out: Out | None) -> list[Array]:
        """Each is the caller's own, also where two outputs are one value, or one is an input."""
        results, inputs = [], range(len(self.inputs))
        for i, number in enumerate(self.program.results):
            value = run.values[number]
            if number in inputs:
                value = unboxed(value.copy())
            elif isinstance(value, np.ndarray) and number in self.program.results[:i]:
                value = value.copy()
            results.append(value)
        for i, array in (out or {}).items():
            check_shape(self.outputs[i].name, array, np.shape(results[i]))
        return results

    def _undo(self, run: _Run) -> None:
        """Gives the variables back the rows that a run has overwritten."""
        for recorder, submission in reversed(run.submitted):
            if submission.undo:
                with contextlib.suppress(StropError), self.device.commands() as encoder:
                    recorder.encode(encoder, submission.undo[::-1])

    def _commit(self, state: Variables, plan: Plan) -> None:
        """Nothing waits for these copies."""
        memory, copies = self._buffers.now, []
        for number, (place, type_) in enumerate(self.program.next_state):
            if place != (own := Memory("variable", number)):
                copies.append((memory[place], memory[own], plan.value(type_.size) * type_.dtype.itemsize))
        if copies:
            with self.device.commands() as encoder:
                for copy in copies:
                    self.device.copy(encoder, *copy)
        for variable, declared, (_, type_) in zip(state.each, self.state, self.program.next_state, strict=True):
            if type_.shape != declared.type.shape:
                variable.shape = plan.shape(type_.shape)


def _plan(stages: Sequence[Stage], device: Device, number: int, sizes: tuple[tuple[Symbol, int], ...]) -> Plan:
    return Plan(stages[number], dict(sizes), device.adapter.limits, device.most_work)
