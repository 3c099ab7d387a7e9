"""Calls from generated code into Python. `runtime/trampoline.py` is the other side."""

from strop.backends.cpu.codegen.function import Function
from strop.backends.cpu.codegen.memory import Pointer, stack_array
from strop.backends.cpu.codegen.target import Target
from strop.backends.cpu.codegen.vectors import ADDRESS, Vec
from strop.ir.types import I64, DType
from strop.runtime.program import Call, Status


def call_python(f: Function, call: Pointer, mode: Vec, request: Vec | int) -> None:
    """In the caller's floating-point `mode`."""
    f.target.machine.restore_mode(f, mode)
    f.perform(call.cast(ADDRESS)[Call.CALLBACK], request)
    f.target.machine.set_mode(f)


def request_function(target: Target, mode: DType) -> Function:
    """`int64 request(call, the caller's floating-point mode, Request, number)`: asks for Call.NEEDED bytes.

    It gives zero if they were granted.
    """
    f = Function(target, [ADDRESS, mode, I64, I64], I64)
    call, request = Pointer(f.parameters[0], I64), stack_array(f, I64, 2)
    if not target.machine.triple:  # an exported library has no Python to call
        with f.when(call[Call.CALLBACK].differs(0) & call[Call.STATUS].equals(0)):
            request[0], request[1] = f.parameters[2:]
            call_python(f, call, f.parameters[1], request.address)
            f.leave(call[Call.STATUS])
    with f.when(call[Call.STATUS].equals(0) | call[Call.CALLBACK].equals(0)):
        call[Call.STATUS] = Status.ARENA_SHORT
    f.leave(call[Call.STATUS])
    return f


def poll_function(target: Target, mode: DType) -> Function:
    """`void poll(call, the caller's floating-point mode)`: lets Python handle signals, if it has waited long enough."""
    f = Function(target, [ADDRESS, mode])
    call = Pointer(f.parameters[0], I64)
    with f.when(call[Call.POLL_INTERVAL].differs(0)):
        now = f.ticks()
        with f.when(call[Call.POLL_START].equals(0)):
            call[Call.POLL_START] = now
        with f.when(now - call[Call.POLL_START] > call[Call.POLL_INTERVAL]):
            call[Call.POLL_START] = now
            call_python(f, call, f.parameters[1], 0)
    return f
