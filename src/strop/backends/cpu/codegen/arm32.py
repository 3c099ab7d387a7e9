"""32-bit Arm: ARMv7-A with NEON, and the Cortex-M4 with its DSP instructions and single-precision unit."""

from __future__ import annotations

import math

from strop.backends.arithmetic.floats import BIAS, MANTISSA, bits, like
from strop.backends.cpu.codegen.arm import FLUSH_TO_ZERO
from strop.backends.cpu.codegen.target import PAIRS, SIGNED_QUADS, Dot, Machine, Target
from strop.backends.cpu.codegen.vectors import Emitter, Vec, from_lanes
from strop.ir.records import record
from strop.ir.types import F64, I32, DType


@record
class Arm32Machine(Machine):
    architecture = "arm"
    pointer_bytes = 4
    flushing_feature = "neon"

    def current_mode(self, f: Emitter) -> Vec:
        return f.call("llvm.arm.get.fpscr", result=I32)

    def set_mode(self, f: Emitter, *, flush: bool = False) -> None:
        self.restore_mode(f, f.constant(FLUSH_TO_ZERO if flush else 0, I32))

    def restore_mode(self, f: Emitter, mode: Vec) -> None:
        f.perform("llvm.arm.set.fpscr", mode)

    def pause(self, f: Emitter) -> None:
        f.perform("llvm.arm.hint", f.constant(1, I32))  # yield


@record
class Microcontroller(Arm32Machine):
    threaded = False


@record
class Dsp(Target):
    """It has no vectors: LLVM gives each lane a register. A word holds four bytes or two halves of a dot product."""

    @property
    def frugal(self) -> bool:
        return True

    @property
    def dot_tile(self) -> tuple[int, int]:
        return 2, 1

    def loaded_as(self, dtype: DType, lanes: int) -> DType:
        return I32 if dtype.itemsize < 4 and lanes * dtype.itemsize % 4 == 0 else dtype

    def add_dot(self, dot: Dot, sums: Vec, left: Vec, right: Vec) -> Vec:
        f = sums.f

        def pairs(words: Vec, lane: int) -> list[Vec]:
            word = words.bitcast(I32)[lane]
            if dot == PAIRS:
                return [word]
            rotated = word.intrinsic("fshr", word, 8)
            return [f.pure(f.call_text("llvm.arm.sxtb16", "i32", [x]), I32, 1, x) for x in (word, rotated)]

        totals = []
        for lane in range(sums.lanes):
            total = sums[lane]
            for a, b in zip(pairs(left, lane), pairs(right, lane), strict=True):
                total = f.call("llvm.arm.smlad", a, b, total, result=I32)
            totals.append(total)
        return from_lanes(totals)

    def square_root(self, x: Vec) -> Vec:
        """That of a float64 would be the C library's, so it is found by Newton's method, to the last bit but one."""
        if x.dtype != F64:
            return super().square_root(x)
        tiny = x < 2.0**-1000
        scaled = tiny.select(x * 2.0**200, x)
        root = ((bits(scaled) >> 1) + (BIAS[F64] << MANTISSA[F64] - 1)).bitcast(F64)
        for _ in range(5):
            root = (root + scaled / root) * 0.5
        special = (x < 0).select(like(x, math.nan), x)
        return ((x > 0) & (x < math.inf)).select(tiny.select(root * 2.0**-100, root), special)


NEON = Target("armv7-neon", Arm32Machine("generic", ("neon", "vfp3", "d32")), 16, 16, False, level2=256 << 10)
CORTEX_M4 = Dsp("cortex-m4", Microcontroller("cortex-m4"), 8, 14, True, SIGNED_QUADS)
