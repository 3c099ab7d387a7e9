"""The program's one exported function. `runtime/program.py` describes its argument."""

from collections.abc import Sequence

from strop.backends.cpu.assembly import Assembly
from strop.backends.cpu.codegen.function import Function
from strop.backends.cpu.codegen.memory import Pointer
from strop.backends.cpu.codegen.vectors import ADDRESS, Vec
from strop.backends.cpu.frame import Frame
from strop.backends.cpu.journal import restore_rows
from strop.backends.cpu.region import run_region
from strop.ir import dims
from strop.ir.types import I64, U8
from strop.runtime.program import Call, Status, Step, VariableWord
from strop.schedule.buffers import Buffer
from strop.schedule.steps import Checkpoint, Region

_MUCH_TRAFFIC = 1 << 17  # bytes that a kernel reads and writes


def add_entry(assembly: Assembly, schedule: Region) -> None:
    machine = assembly.module.target.machine
    f = Function(assembly.module.target, [ADDRESS], I64)
    call, mode = Pointer(f.parameters[0], I64), machine.current_mode(f)
    machine.set_mode(f)
    call[Call.POLL_START] = call[Call.JOURNAL] = 0
    steps = assembly.module.add(_steps(assembly, schedule, mode), "steps")
    status = f.call(steps, call.address, mode, result=I64)
    if any(isinstance(step, Checkpoint) for phase in schedule.phases for step in phase.steps):
        with f.when(status.differs(0)):
            restore_rows(f, call)
    machine.restore_mode(f, mode)
    f.leave(status)
    assembly.module.add(f, assembly.entry, exported=True)


def _steps(assembly: Assembly, schedule: Region, mode: Vec) -> Frame:
    f, graph = Frame(assembly, mode), assembly.graph
    inputs, outputs = len(graph.parameters), len(graph.results)
    outputs_at = Call.TENSORS + inputs
    sizes_at = outputs_at + outputs
    f.values.update({symbol: f.words[sizes_at + i] for i, symbol in enumerate(assembly.sizes)})
    for i, buffer in enumerate(schedule.sources[:inputs]):
        f.addresses[buffer] = Pointer(f.pointers[Call.TENSORS + i], U8)
    for i, buffer in enumerate(schedule.sinks[:outputs]):
        if not assembly.late[i]:
            f.addresses[buffer] = Pointer(f.pointers[outputs_at + i], U8)
    for number, buffer in enumerate(schedule.sources[inputs:]):
        _open_variable(f, number, buffer)
    run_region(f, schedule, 0)
    f.stop_if_failed()  # the state changes for good only if the whole run succeeds
    for old, new, variable in zip(schedule.sources[inputs:], schedule.sinks[outputs:], graph.variables, strict=True):
        if new is not old:
            f.move(f.address(old), f.address(new), new.size)
        for axis, size in enumerate(variable.after.shape if old in f.growing else ()):
            f.growing[old][1][VariableWord.SHAPE + axis] = size
    word = sizes_at + len(assembly.sizes)
    for i, value in enumerate(graph.results):
        if assembly.late[i]:
            f.pointers[outputs_at + i] = f.address(schedule.sinks[i]).address
            for dim in value.shape:
                f.words[word] = dim
                word += 1
    f.leave(f.index(Status.OK))  # even if a cancellation has come since the state changed
    f.cold = _kernels_dominate(assembly.steps)
    return f


def _kernels_dominate(steps: Sequence[Step]) -> bool:
    """Whether they take hundreds of times as long as the 10 ns that a launch loses in unoptimized code."""
    if any(step.repeats for step in steps):
        return False
    return sum(dims.typical(step.traffic) for step in steps) > _MUCH_TRAFFIC * len(steps)


def _open_variable(f: Frame, number: int, buffer: Buffer) -> None:
    address = Pointer(f.pointers[Call.STATE], ADDRESS)[number]
    if f.assembly.state[number].grows:
        words = Pointer(address, I64)
        f.growing[buffer], address = (number, words), words.cast(ADDRESS)[VariableWord.ADDRESS]
        for axis, size in enumerate(buffer.shape):
            if symbol := dims.as_symbol(size):
                f.values[symbol] = words[VariableWord.SHAPE + axis]
    f.addresses[buffer] = Pointer(address, U8)
