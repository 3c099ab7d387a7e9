"""A plan's commands, ready to be sent. WebGPU uses a command buffer only once, so each run replays this list."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from strop.runtime.gpu.device import Buffer, Device, Pipeline
from strop.runtime.gpu.native import ffi, lib
from strop.runtime.gpu.plan import Call, Plan, record_bytes
from strop.runtime.gpu.program import Memory

_Command = tuple[Any, Any, Any, int]  # a pipeline, a bind group, the offset of a record, and a number of workgroups


class Recorder:
    """Keeps one stage's commands for as long as its plan and its buffers stay the same."""

    def __init__(self, device: Device) -> None:
        self._device, self._sizes = device, device.buffer(0, "sizes")
        self._plan: Plan | None = None
        self._memory: Mapping[Memory, Buffer] = {}
        self._groups: dict[int, tuple[list[Buffer], Pipeline, Any]] = {}  # by a dispatch's identity
        self._recorded: dict[int, list[_Command]] = {}  # by that of a list of calls

    def use(self, plan: Plan, memory: Mapping[Memory, Buffer]) -> None:
        """`memory` must be another object whenever one of its buffers is."""
        if plan is self._plan and memory is self._memory:
            return
        is_new, self._plan, self._recorded = plan is not self._plan, None, {}
        if plan.records.nbytes > self._sizes.size:
            self._sizes, self._groups = self._device.buffer(2 * plan.records.nbytes, "sizes"), {}
        if is_new:
            self._device.write(self._sizes, plan.records)
        self._plan, self._memory = plan, memory

    def _command(self, call: Call) -> _Command:
        dispatch = call.dispatch
        buffers, known = [self._memory[x] for x in dispatch.memory], self._groups.get(id(dispatch))
        if known is None or known[0] != buffers:
            pipeline = self._device.pipeline(dispatch.shader)
            group = self._device.bind_group(pipeline, self._sizes, record_bytes(dispatch), buffers)
            known = self._groups[id(dispatch)] = buffers, pipeline, group
        return known[1].handle, known[2], ffi.new("uint32_t*", call.record), call.groups

    def encode(self, encoder: Any, calls: Sequence[Call], descriptor: Any = ffi.NULL, *, keep: bool = False) -> None:
        """As one compute pass. `keep` is for the plan's own lists."""
        if (commands := self._recorded.get(id(calls))) is None:
            commands = list(map(self._command, calls))
            if keep:
                self._recorded[id(calls)] = commands
        set_pipeline, set_group = lib.wgpuComputePassEncoderSetPipeline, lib.wgpuComputePassEncoderSetBindGroup
        dispatch = lib.wgpuComputePassEncoderDispatchWorkgroups
        compute = lib.wgpuCommandEncoderBeginComputePass(encoder, descriptor)
        try:
            for pipeline, group, record, groups in commands:
                set_pipeline(compute, pipeline)
                set_group(compute, 0, group, 1, record)
                dispatch(compute, groups, 1, 1)
        finally:
            lib.wgpuComputePassEncoderEnd(compute)
            lib.wgpuComputePassEncoderRelease(compute)
