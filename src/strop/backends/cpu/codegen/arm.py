"""AArch64: NEON, and its dot-product and matrix extensions."""

from __future__ import annotations

import functools
import struct
from dataclasses import dataclass

from strop.backends.cpu.codegen.target import PAIRS, SIGNED_MATRIX, SIGNED_QUADS, Dot, Execute, Machine, Target
from strop.backends.cpu.codegen.vectors import Emitter, Vec
from strop.ir.types import I32, I64, DType

FLUSH_TO_ZERO = 1 << 24
_READ_ISAR, _RETURN = 0xD5380600, 0xD65F03C0  # mrs x0, ID_AA64ISAR0_EL1; ret
_FIELDS = {"dotprod": (0, 44), "i8mm": (1, 52)}  # which ISAR register, and where its four bits start


@dataclass(frozen=True)
class ArmMachine(Machine):
    architecture = "aarch64"
    has_clock = True
    switches = ("+reserve-x18", "-outline-atomics")  # all systems but Linux keep x18; those atomics would be imports

    def is_present(self, f: Emitter, execute: Execute) -> Vec:
        """Linux answers for these registers since 4.11, with what all cores have."""
        fields = [
            execute(struct.pack("<II", _READ_ISAR | number << 5, _RETURN)) >> shift & 15
            for number, shift in (_FIELDS[name] for name in self.features if name != "neon")
        ]
        return functools.reduce(Vec.__and__, [field.differs(0) for field in fields])

    def current_mode(self, f: Emitter) -> Vec:
        return f.call("llvm.aarch64.get.fpcr", result=I64)

    def set_mode(self, f: Emitter, *, flush: bool = False) -> None:
        self.restore_mode(f, f.constant(FLUSH_TO_ZERO if flush else 0, I64))

    def restore_mode(self, f: Emitter, mode: Vec) -> None:
        f.perform("llvm.aarch64.set.fpcr", mode)

    def pause(self, f: Emitter) -> None:
        f.perform("llvm.aarch64.isb", f.constant(15, I32))  # `yield` does nothing on most cores


@dataclass(frozen=True)
class Arm(Target):
    @property
    def rounds(self) -> bool:
        return True

    @property
    def converts_half(self) -> bool:
        return True

    def multiplies_by_lane(self, dot: Dot | None) -> bool:
        return dot in (None, SIGNED_QUADS)

    def loaded_as(self, dtype: DType, lanes: int) -> DType:
        """LLVM would widen four bytes to 16 bits each, and then pack them again."""
        return I32 if dtype.itemsize < 4 and dtype.itemsize * lanes == 4 else dtype

    def extreme(self, which: str, a: Vec, b: Vec, quick: bool) -> Vec:
        return a.intrinsic(f"{which}imum", b)

    def nearest_integer(self, x: Vec) -> Vec:
        if x.lanes != 4:
            return x.intrinsic("roundeven").to(I32)
        return x.f.call("llvm.aarch64.neon.fcvtns.v4i32.v4f32", x, result=I32, lanes=4)

    def add_dot(self, dot: Dot, sums: Vec, left: Vec, right: Vec) -> Vec:
        f = sums.f
        if dot == PAIRS:
            low, high = (left.shuffle(half).to(I32) * right.shuffle(half).to(I32) for half in (range(4), range(4, 8)))
            return sums + f.call("llvm.aarch64.neon.addp.v4i32", low, high, result=I32, lanes=4)
        name = "smmla"
        if dot == SIGNED_QUADS:
            name, left, right = "sdot", right, left  # only its last operand can come from a lane
        return f.call(f"llvm.aarch64.neon.{name}.v4i32.v16i8", sums, left, right, result=I32, lanes=4)


TARGETS = [  # best first
    Arm("neon-i8mm", ArmMachine("generic", ("neon", "dotprod", "i8mm")), 16, 32, True, SIGNED_MATRIX),
    Arm("neon-dotprod", ArmMachine("generic", ("neon", "dotprod")), 16, 32, True, SIGNED_QUADS),
    Arm("neon", ArmMachine("generic", ("neon",)), 16, 32, True, level2=256 << 10),
]
