"""Calls from generated code into Python. `runtime/door.py` is the other side."""

from strop.codegen.vectors import Vec
from strop.compiler.frame import Frame
from strop.runtime.program import Call

_QUIET = 7  # iterations between two looks at the clock, which is slower than a short iteration


def call_python(f: Frame, words: Vec | int) -> None:
    """In the caller's floating-point mode."""
    f.target.machine.restore_mode(f, f.parameters[1])
    f.perform(f.pointers[Call.CALLBACK], words)
    f.target.machine.flush_denormals(f)


def let_signals_in(f: Frame, iteration: Vec) -> None:
    """Calls Python for nothing, if loops have kept it waiting. An exported library has no Python to call."""
    if f.target.machine.triple:
        return
    with f.when((iteration & _QUIET).equals(_QUIET)), f.when(f.words[Call.PATIENCE].differs(0)):
        now = f.ticks()
        with f.when(f.words[Call.ALONE_SINCE].equals(0)):
            f.words[Call.ALONE_SINCE] = now
        with f.when(now - f.words[Call.ALONE_SINCE] > f.words[Call.PATIENCE]):
            f.words[Call.ALONE_SINCE] = 0
            call_python(f, 0)
