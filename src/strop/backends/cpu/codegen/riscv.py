"""RV64GC. It has no vectors: LLVM gives each lane a register."""

from __future__ import annotations

from strop.backends.cpu.codegen.target import Machine, Target
from strop.backends.cpu.codegen.vectors import Emitter, Vec
from strop.ir.records import record
from strop.ir.types import I32

_TO_NEAREST = 1


@record
class RiscvMachine(Machine):
    architecture = "riscv64"
    abi = "lp64d"

    def current_mode(self, f: Emitter) -> Vec:
        return f.call("llvm.get.rounding", result=I32)

    def set_mode(self, f: Emitter, *, flush: bool = False) -> None:
        """Only rounding has a mode."""
        self.restore_mode(f, f.constant(_TO_NEAREST, I32))

    def restore_mode(self, f: Emitter, mode: Vec) -> None:
        f.perform("llvm.set.rounding", mode)


RV64GC = Target("rv64gc", RiscvMachine("generic-rv64", ("m", "a", "f", "d", "c")), 8, 14, True, level2=128 << 10)
