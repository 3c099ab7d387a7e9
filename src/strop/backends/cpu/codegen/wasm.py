"""WebAssembly with 128-bit SIMD."""

from __future__ import annotations

from strop.backends.cpu.codegen.target import PAIRS, Dot, Machine, Target
from strop.backends.cpu.codegen.vectors import Vec
from strop.ir.records import record
from strop.ir.types import I32


@record
class WasmMachine(Machine):
    architecture = "wasm32"
    pointer_bytes = 4
    threaded = False


@record
class Wasm(Target):
    @property
    def rounds(self) -> bool:
        return True

    def add_dot(self, dot: Dot, sums: Vec, left: Vec, right: Vec) -> Vec:
        assert dot == PAIRS
        return sums + sums.f.call("llvm.wasm.dot", left, right, result=I32, lanes=4)


# An engine on x86 has 16 registers, and keeps two for itself.
SIMD = Wasm("wasm-simd", WasmMachine("mvp", ("simd128", "sign-ext", "nontrapping-fptoint")), 16, 14, False)
