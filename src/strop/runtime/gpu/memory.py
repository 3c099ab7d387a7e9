"""The buffers of one program on its device."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from strop.ir.types import Array
from strop.runtime.gpu.device import Buffer, Device
from strop.runtime.gpu.program import GpuProgram, Memory, StatusWord
from strop.runtime.variables import Variable, Variables

STATUS = Memory("status")


@dataclass
class Resident:
    """A variable's value, while it stays on a device."""

    device: Device
    buffer: Buffer

    def read(self, size: int) -> Array:
        return self.device.read(self.buffer, min(size, self.buffer.size))


class Buffers:
    """`now` is replaced, and not changed, whenever one of its buffers is."""

    def __init__(self, device: Device, program: GpuProgram) -> None:
        self._device = device
        self._residents: list[Resident] = []
        self.now: dict[Memory, Buffer] = {STATUS: device.buffer(4 * StatusWord.COUNT)}
        weights, uploaded = program.weights, dict[tuple[int, int], Buffer]()
        for number, (place, size) in enumerate(zip(weights.places, program.weight_sizes, strict=True)):
            if place not in uploaded or uploaded[place].size < size:  # an empty weight shares its place
                uploaded[place] = device.buffer(size)
                device.write(uploaded[place], weights.segments[place[0]].data[place[1] : place[1] + size])
            self.now[Memory("weight", number)] = uploaded[place]

    def attach(self, state: Variables | None) -> None:
        """The variables of this run. They move to the device if they are not there."""
        self._residents = [self._resident(variable) for variable in (state.each if state else ())]
        current = {Memory("variable", number): x.buffer for number, x in enumerate(self._residents)}
        if any(self.now.get(memory) is not buffer for memory, buffer in current.items()):
            self.now = self.now | current

    def _resident(self, variable: Variable) -> Resident:
        if isinstance(variable.away, Resident) and variable.away.device is self._device:
            return variable.away
        value = variable.array
        resident = Resident(self._device, self._device.buffer(value.nbytes))
        self._device.write(resident.buffer, value)
        variable.away = resident
        return resident

    def reserve(self, needs: Mapping[Memory, int]) -> None:
        """A room loses its contents as it grows. A variable keeps them, and doubles."""
        for memory, size in needs.items():
            if (old := self.now.get(memory)) is None or old.size < size:
                self.now = self.now | {memory: self._grown(memory, old, size)}

    def _grown(self, memory: Memory, old: Buffer | None, size: int) -> Buffer:
        device, is_variable = self._device, memory.kind == "variable"
        ample = old.size * (8 if is_variable else 5) // 4 if old else 0
        new = device.buffer(max(size, min(ample, device.adapter.limits.binding_bytes)))
        if old and is_variable:
            with device.commands() as encoder:
                device.copy(encoder, old, new, old.size)
            self._residents[memory.number].buffer = new
        return new
