"""What kernels need to know about a CPU, and the portable meaning of each operation that a CPU may do better."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar

from strop.backends.cpu.codegen.vectors import Emitter, Vec, joined, looked_up
from strop.ir.types import I8, I16, I32, U8, DType, integer_range

Execute = Callable[[bytes], Vec]  # calls these instructions as a function that returns an int64


@dataclass(frozen=True)
class Dot:
    """An instruction that adds `depth` neighbouring products to each 32-bit lane, exactly.

    With `rows` 2 it is a matrix instruction: each 128 bits hold two rows by two columns of sums.
    """

    left: DType
    right: DType
    depth: int
    rows: int = 1


PAIRS = Dot(I16, I16, 2)
UNSIGNED_QUADS = Dot(U8, I8, 4)
SIGNED_QUADS = Dot(I8, I8, 4)
SIGNED_MATRIX = Dot(I8, I8, 8, rows=2)


@dataclass(frozen=True)
class Machine:
    """What LLVM compiles for. `features` must all be present for the code to run."""

    architecture: ClassVar[str]
    pointer_bytes: ClassVar[int] = 8
    threaded: ClassVar[bool] = True  # if not, nothing needs to be atomic, and code lies where it was linked
    has_clock: ClassVar[bool] = False  # whether programs may read a cycle counter
    abi: ClassVar[str] = ""
    switches: ClassVar[tuple[str, ...]] = ()  # LLVM features that ask nothing of the CPU
    flushing_feature: ClassVar[str] = ""  # one whose instructions flush subnormal numbers in every mode
    cpu: str
    features: tuple[str, ...] = ()
    triple: str = ""  # none for code that runs in this process

    @property
    def llvm_features(self) -> str:
        return ",".join([*(f"+{name}" for name in self.features), *self.switches])

    def is_present(self, f: Emitter, execute: Execute) -> Vec:
        """Asks the CPU whether it has the features."""
        raise NotImplementedError

    def current_mode(self, f: Emitter) -> Vec:
        """This thread's floating-point mode, for `restore_mode`."""
        return f.constant(0, I32)

    def set_mode(self, f: Emitter, *, flush: bool = False) -> None:
        """Makes this thread round to nearest, without traps. With `flush`, subnormal numbers count as zero, if the
        machine has such a mode."""

    def restore_mode(self, f: Emitter, mode: Vec) -> None:
        pass

    def pause(self, f: Emitter) -> None:
        """A hint that this thread is only waiting."""


@dataclass(frozen=True)
class Target:
    """Each method is a portable implementation, in IR that any machine runs. An instruction set overrides some."""

    name: str
    machine: Machine
    vector_bytes: int
    registers: int
    fused: bool  # has a fused multiply-add
    dot: Dot = PAIRS
    level1: int = 32 << 10  # data cache sizes, in bytes a core
    level2: int = 512 << 10
    spare_adders: bool = False  # whether two vector additions can run beside two multiplications

    def lanes(self, dtype: DType) -> int:
        return self.vector_bytes // dtype.itemsize

    def fuses(self, dot: Dot | None) -> bool:
        """Whether one instruction multiplies and adds: for floats, or for this kind of integer product."""
        return self.fused if dot is None else (dot == self.dot and dot != PAIRS)

    def multiplies_by_lane(self, dot: Dot | None) -> bool:
        """Whether that instruction can take one factor from any lane of a register, so that one load serves several."""
        return False

    @property
    def frugal(self) -> bool:
        """Whether memory is so scarce that no tensor or weight should be made larger for the sake of speed."""
        return False

    @property
    def dot_tile(self) -> tuple[int, int] | None:
        """The rows and vectors of an integer product's tile, on a CPU whose few registers leave no choice."""
        return None

    def loaded_as(self, dtype: DType, lanes: int) -> DType:
        """The type in which a vector is best read from memory."""
        return dtype

    @property
    def rounds(self) -> bool:
        """Whether floor, ceil, trunc and roundeven are instructions. If not, their intrinsics become library calls."""
        return False

    @property
    def has_float64(self) -> bool:
        return True

    @property
    def converts_half(self) -> bool:
        """Whether conversions between float16 and float32 are instructions."""
        return False

    @property
    def has_saturating_quads(self) -> bool:
        """Whether `add_dot` takes UNSIGNED_QUADS by way of 16-bit sums of pairs. Those are exact only for weights
        whose neighbouring pairs cannot reach 2¹⁵, which the compiler must prove."""
        return False

    def extreme(self, which: str, a: Vec, b: Vec, quick: bool) -> Vec:
        """The "max" or "min" of floats. It is NaN if `a` is, and unless `quick`, also if `b` is."""
        chosen = (b > a if which == "max" else b < a).select(b, a)
        return chosen if quick else b.differs(b).select(b, chosen)

    def square_root(self, x: Vec) -> Vec:
        return x.f.pure(x.f.call_text(f"llvm.sqrt.{x.suffix}", x.type, [x]), x.dtype, x.lanes, x)

    def nearest_integer(self, x: Vec) -> Vec:
        """float32 of less than 2²² in size to int32; ties go to even."""
        return (x + 1.5 * 2**23).bitcast(I32) - 0x4B400000

    def narrowed(self, x: Vec, dtype: DType) -> Vec:
        """int32 to a narrower integer, saturating."""
        low, high = integer_range(dtype)
        return x.maximum(low).minimum(high).to(dtype)

    def add_dot(self, dot: Dot, sums: Vec, left: Vec, right: Vec) -> Vec:
        """Lane i of `sums` gains the dot product of the i-th groups of `left` and `right`."""
        lanes = range(sums.lanes)
        if dot.rows == 1:
            lefts = rights = [lane * dot.depth for lane in lanes]
        else:
            lefts = [(lane // 2) * dot.depth for lane in lanes]
            rights = [(lane // 4 * 2 + lane % 2) * dot.depth for lane in lanes]
        left, right = left.to(I32), right.to(I32)
        for step in range(dot.depth):
            sums = sums + left.shuffle([i + step for i in lefts]) * right.shuffle([i + step for i in rights])
        return sums

    def byte_pairs(self, unsigned: Vec, signed: Vec) -> Vec:
        """The 16-bit sum of each two neighbouring products of bytes, which must not overflow."""
        products = unsigned.to(I16) * signed.to(I16)
        return products.shuffle(range(0, products.lanes, 2)) + products.shuffle(range(1, products.lanes, 2))

    def looked_up_bytes(self, table: Vec, indices: Vec) -> Vec:
        """For a table of 16 bytes, and indices below 16."""
        parts = [looked_up(table, indices.shuffle(range(i, i + 16))) for i in range(0, indices.lanes, 16)]
        return functools.reduce(joined, parts)

    def in_order(self, x: Vec, *kept: Vec) -> Vec:
        """The same vector, computed where the code says. LLVM reorders a tile's sums until its registers spill.

        The `kept` vectors hold their registers until then, so that a sum does not move into one of its factors'.
        """
        return x
