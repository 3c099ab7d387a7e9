"""LLVM's instruction selection, which is most of a first load: made cheaper, and run on several threads."""

import ctypes
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import llvmlite.binding as llvm
from llvmlite.binding import ffi

_lock = threading.Lock()
_emitting = 0


@contextmanager
def _without_strength_reduction() -> Iterator[None]:
    """That pass takes two thirds of LLVM's time, and gains under 2% on loops whose addresses are already split by
    depth. Its switch is global, so it is put back for whoever else uses llvmlite."""
    global _emitting
    with _lock:
        if not _emitting:
            llvm.set_option("strop", "-disable-lsr=1")
        _emitting += 1
    try:
        yield
    finally:
        with _lock:
            _emitting -= 1
            if not _emitting:
                llvm.set_option("strop", "-disable-lsr=0")


def emit(machine: Any, module: Any, *, assembly: bool = False) -> bytes:
    """The module's object file. It skips llvmlite's lock, so no other thread may use `machine` or the module."""
    with _without_strength_reduction(), ffi.OutputString() as problem:
        buffer = ffi.lib.LLVMPY_TargetMachineEmitToMemory._cfn(machine, module, int(not assembly), problem)
        assert buffer, str(problem)
    code = ctypes.string_at(ffi.lib.LLVMPY_GetBufferStart(buffer), ffi.lib.LLVMPY_GetBufferSize(buffer))
    ffi.lib.LLVMPY_DisposeMemoryBuffer(buffer)
    return code
