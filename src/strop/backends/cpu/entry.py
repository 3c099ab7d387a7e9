"""The program's one exported function. `runtime/program.py` describes its argument."""

from strop.backends.cpu.assembly import Assembly
from strop.backends.cpu.codegen.function import Function
from strop.backends.cpu.codegen.memory import Pointer
from strop.backends.cpu.codegen.vectors import ADDRESS, Vec
from strop.backends.cpu.frame import Frame
from strop.backends.cpu.kernels.kernel import Buffer
from strop.backends.cpu.region import run_region
from strop.ir.graph import Value
from strop.ir.types import I64, U8
from strop.runtime.program import Call, Status
from strop.schedule.places import buffer_for


def add_entry(assembly: Assembly) -> None:
    machine = assembly.module.target.machine
    f = Function(assembly.module.target, [ADDRESS], I64)
    mode = machine.current_mode(f)
    machine.set_mode(f)
    status = f.call(assembly.module.add(_steps(assembly, mode), "steps"), f.parameters[0], mode, result=I64)
    machine.restore_mode(f, mode)
    f.leave(status)
    assembly.module.add(f, "entry", exported=True)


def _steps(assembly: Assembly, mode: Vec) -> Frame:
    f, graph = Frame(assembly, mode), assembly.graph

    def at(pointer: Pointer, value: Value) -> Buffer:
        f.addresses[buffer := buffer_for(value)] = pointer
        return buffer

    f.words[Call.POLL_START] = 0
    outputs_at = Call.TENSORS + len(graph.parameters)
    word = outputs_at + len(graph.results)
    f.values.update({symbol: f.words[word + i] for i, symbol in enumerate(assembly.sizes)})
    word += len(assembly.sizes)
    inputs = [at(Pointer(f.pointers[Call.TENSORS + i], U8), value) for i, value in enumerate(graph.parameters)]
    state = [
        at(Pointer(f.pointers[Call.STATE], U8, entry.offset), variable.before)
        for entry, variable in zip(assembly.state, graph.variables, strict=True)
    ]
    given = [
        None if late else at(Pointer(f.pointers[outputs_at + i], U8), value)
        for i, (value, late) in enumerate(zip(graph.results, assembly.late, strict=True))
    ]
    results, _ = run_region(f, graph, [*inputs, *state], [*given, *[None] * len(state)], 0)

    f.stop_if_failed()  # the state changes only if the whole run succeeds
    for old, new in zip(state, results[len(given) :], strict=True):
        f.move(f.address(old), f.address(new), old.size)
    for i, value in enumerate(graph.results):
        if assembly.late[i]:
            f.pointers[outputs_at + i] = f.address(results[i]).address
            for dim in value.shape:
                f.words[word] = dim
                word += 1
    f.leave(f.index(Status.OK))  # even if a cancellation has come since the state changed
    return f
