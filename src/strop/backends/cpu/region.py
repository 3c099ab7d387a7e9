"""Generates the steps of a region's schedule."""

from __future__ import annotations

from collections.abc import Sequence

from strop.backends.checks import failure_of
from strop.backends.cpu import control
from strop.backends.cpu.chunks import chunk_counts
from strop.backends.cpu.codegen.memory import Pointer
from strop.backends.cpu.codegen.vectors import ADDRESS
from strop.backends.cpu.emitting import FailureStatus, KernelCode, SlotAddress
from strop.backends.cpu.frame import Frame
from strop.backends.cpu.journal import save_rows
from strop.backends.cpu.kernels.kernel import Given
from strop.ir import dims
from strop.ir.dims import Atom, Dim
from strop.runtime.program import Call, Step
from strop.schedule.memory import Slot
from strop.schedule.steps import Launch, Region

_LITTLE_TRAFFIC = 1 << 16  # bytes


def run_region(f: Frame, region: Region, tail: Dim) -> Dim:
    """The arena is free from `tail` on; gives the new tail. The sources and the given sinks have their addresses."""
    for phase in region.phases:
        for guard in phase.guards:
            f.check(guard)
        for variable, size in phase.grown.items():
            f.reserve_variable(variable, size)
        codes = {step: f.assembly.kernel(step.kernel) for step in phase.steps if isinstance(step, Launch)}
        offsets, tail = _offsets(f, phase.slots, tail)
        scratch = f.largest([0, *(code.scratch_bytes for code in codes.values())])
        if phase.slots or scratch != 0:
            f.reserve(tail + scratch * f.threads)
        arena = f.arena
        f.addresses.update({buffer: arena + offsets[slot] for slot in phase.slots for buffer in slot.buffers})
        chunks = dict(zip(codes, chunk_counts(f, list(codes.values())), strict=True))
        for step in phase.steps:
            if isinstance(step, Launch):
                if step.commits:
                    f.commit()
                _launch(f, step, codes[step], chunks[step], arena + tail)
            else:
                save_rows(f, step)
        if phase.end:
            f.stop_if_failed()
            tail = control.run_step(f, phase.end, tail, run_region)
    return tail


def _offsets(f: Frame, slots: Sequence[Slot], tail: Dim) -> tuple[dict[Slot, Dim], Dim]:
    """Where each slot starts, and where the highest ends."""
    offsets: dict[Slot, Dim] = {}
    for slot in slots:
        f.check_size(slot.buffers[0].shape)
        offsets[slot] = f.largest([offsets[lower] + lower.size for lower in slot.below] or [tail])
    covered = {lower for slot in slots for lower in slot.below}
    return offsets, f.largest([offsets[slot] + slot.size for slot in slots if slot not in covered] or [tail])


def _launch(f: Frame, launch: Launch, code: KernelCode, chunks: Dim, scratch: Pointer) -> None:
    words = f.words_for(len(code.parameters))
    for i, parameter in enumerate(code.parameters):
        match parameter:
            case SlotAddress():
                words.cast(ADDRESS)[i] = f.address(launch.buffers[parameter.slot], parameter.format).address
            case Atom():
                words[i] = dims.substitute(parameter.dim, launch.starts)
            case FailureStatus():
                words[i] = f.assembly.status(failure_of(launch.nodes[parameter.term], parameter.message))
            case Given.STATUS:
                words.cast(ADDRESS)[i] = (f.words + Call.STATUS).address
            case Given.SCRATCH:
                words.cast(ADDRESS)[i] = scratch.address
            case Given.SCRATCH_STRIDE:
                words[i] = code.scratch_bytes
    sources = tuple(dict.fromkeys(node.source for node in launch.nodes.values()))
    traffic = dims.total(_traffic(launch, x) for x in code.parameters if isinstance(x, SlotAddress))
    steps, repeats = f.assembly.steps, f.assembly.loops > 0
    steps.append(Step(code.name, sources, launch.result, code.multiply_adds, traffic, repeats, launch.why_stored))
    if code.cycles == 0 and not dims.at_least(_LITTLE_TRAFFIC, traffic):
        f.poll_signals()  # a kernel that cannot be shared has no chunks, however long it takes
    f.launch(code.name, words, code.tasks, chunks, len(steps) - 1)


def _traffic(launch: Launch, address: SlotAddress) -> Dim:
    """A table that is looked up is read only as far as the result is large."""
    size = address.format.size if address.format else launch.buffers[address.slot].size
    return dims.minimum(size, launch.result.size * launch.result.dtype.itemsize) if address.is_table else size
