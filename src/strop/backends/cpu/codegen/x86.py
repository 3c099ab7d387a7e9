"""x86-64: SSE2, AVX2 with FMA, and AVX-512, each of the last two with and without VNNI."""

from __future__ import annotations

from dataclasses import dataclass

from strop.backends.cpu.codegen.target import PAIRS, UNSIGNED_QUADS, Dot, Execute, Machine, Target
from strop.backends.cpu.codegen.vectors import Emitter, Vec
from strop.ir.types import F32, I16, I32, U8
from strop.runtime import cpuid

_NO_TRAPS, _FLUSH = 0x1F80, 0x8040  # bits of MXCSR
_ZEN3 = ("sse4a", "vaes")  # they only tell that CPU from others: AMD alone has the first, and Zen 3 brought the second


@dataclass(frozen=True)
class X86Machine(Machine):
    architecture = "x86_64"
    has_clock = True
    switches = ("-sse4a",)  # its instructions are very slow

    def is_present(self, f: Emitter, execute: Execute) -> Vec:
        needed = set(self.features).difference(_ZEN3)  # the code does not use those, and some hypervisors hide them

        def has_features() -> Vec:
            saved = cpuid.AVX512_REGISTERS if "avx512f" in self.features else cpuid.AVX_REGISTERS
            present = (execute(cpuid.XGETBV) & saved).equals(saved)
            for question, bits in cpuid.FEATURE_BITS.items():
                if mask := sum(1 << bit for name, bit in bits.items() if name in needed):
                    present &= (execute(cpuid.question(*question)) & mask).equals(mask)
            return present

        has_leaves = execute(cpuid.question(0, 0, cpuid.EAX)) >= 7
        can_ask = has_leaves & (execute(cpuid.question(1, 0, cpuid.ECX)) & cpuid.SYSTEM_SAVES_REGISTERS).differs(0)
        return f.either(can_ask, has_features, lambda: can_ask)

    def current_mode(self, f: Emitter) -> Vec:
        slot = f.allocate(4)
        f.perform("llvm.x86.sse.stmxcsr", slot)
        return f.emit(f"load i32, {slot.typed}, align 4", I32)

    def set_mode(self, f: Emitter, *, flush: bool = False) -> None:
        self.restore_mode(f, f.constant(_NO_TRAPS | _FLUSH if flush else _NO_TRAPS, I32))

    def restore_mode(self, f: Emitter, mode: Vec) -> None:
        slot = f.allocate(4)
        f.statement(f"store {mode.typed}, {slot.typed}, align 4")
        f.perform("llvm.x86.sse.ldmxcsr", slot)

    def pause(self, f: Emitter) -> None:
        f.perform("llvm.x86.sse2.pause")


@dataclass(frozen=True)
class X86(Target):
    @property
    def rounds(self) -> bool:
        return self.vector_bytes > 16

    @property
    def converts_half(self) -> bool:
        return "f16c" in self.machine.features

    @property
    def has_saturating_quads(self) -> bool:
        return self.dot == PAIRS and self.vector_bytes > 16

    def nearest_integer(self, x: Vec) -> Vec:
        names = {4: "llvm.x86.sse2.cvtps2dq", 8: "llvm.x86.avx.cvt.ps2dq.256"}
        if x.lanes not in names or x.lanes > self.lanes(F32):
            return super().nearest_integer(x)
        return x.f.call(names[x.lanes], x, result=I32, lanes=x.lanes)

    def add_dot(self, dot: Dot, sums: Vec, left: Vec, right: Vec) -> Vec:
        f, lanes = sums.f, sums.lanes
        if self.dot == UNSIGNED_QUADS:
            name = "vpdpbusd" if dot == UNSIGNED_QUADS else "vpdpwssd"
            return f.call(f"llvm.x86.avx512.{name}.{lanes * 32}", sums, left, right, result=I32, lanes=lanes)
        if dot == UNSIGNED_QUADS:
            left, right = self.byte_pairs(left, right), f.constant(1, I16, 2 * lanes)
        name = {4: "sse2.pmadd.wd", 8: "avx2.pmadd.wd", 16: "avx512.pmaddw.d.512"}[lanes]
        return sums + f.call(f"llvm.x86.{name}", left, right, result=I32, lanes=lanes)

    def byte_pairs(self, unsigned: Vec, signed: Vec) -> Vec:
        name = {32: "avx2.pmadd.ub.sw", 64: "avx512.pmaddubs.w.512"}[unsigned.lanes]
        return unsigned.f.call(f"llvm.x86.{name}", unsigned, signed, result=I16, lanes=unsigned.lanes // 2)

    def in_order(self, x: Vec, *kept: Vec) -> Vec:
        if x.lanes * x.dtype.itemsize != self.vector_bytes:
            return x
        constraints, operands = "=v,0" + ",v" * len(kept), ", ".join(value.typed for value in (x, *kept))
        return x.f.emit(f'call {x.type} asm sideeffect "", "{constraints}"({operands})', x.dtype, x.lanes)

    def looked_up_bytes(self, table: Vec, indices: Vec) -> Vec:
        if (name := {32: "avx2.pshuf.b", 64: "avx512.pshuf.b.512"}.get(indices.lanes)) is None:
            return super().looked_up_bytes(table, indices)
        repeated = table.shuffle([i % 16 for i in range(indices.lanes)])
        return table.f.call(f"llvm.x86.{name}", repeated, indices, result=U8, lanes=indices.lanes)


_V3 = ("avx2", "fma", "f16c", "bmi", "bmi2", "lzcnt", "movbe", "popcnt", "sse4.2")
_V4 = (*_V3, "avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl")

TARGETS = [  # best first
    X86("avx512-vnni", X86Machine("x86-64-v4", (*_V4, "avx512vnni")), 64, 32, True, UNSIGNED_QUADS, level2=1 << 20),
    X86("avx512", X86Machine("x86-64-v4", _V4), 64, 32, True, level2=1 << 20),
    X86("avx-vnni", X86Machine("x86-64-v3", (*_V3, "avxvnni")), 32, 16, True, UNSIGNED_QUADS, level2=1 << 20),
    X86("avx2-zen3", X86Machine("x86-64-v3", (*_V3, *_ZEN3)), 32, 16, True, spare_adders=True),
    X86("avx2", X86Machine("x86-64-v3", _V3), 32, 16, True),
    X86("sse2", X86Machine("x86-64", ("sse2",)), 16, 16, False, level2=256 << 10),
]
