"""Values of the vector language. Python's operators on them emit instructions."""

from __future__ import annotations

import functools
import math
import struct
from collections.abc import Callable, Sequence
from typing import Protocol, TypeAlias

import numpy as np

from strop.ir.dims import Dim, Expr
from strop.ir.types import BOOL, F16, F32, F64, DType, category

ADDRESS = np.dtype((np.void, 8))  # the element type of a raw pointer

Number: TypeAlias = "Vec | Expr | int | float"

_FLOATS = frozenset([F32, F64])
_ELEMENTS = {F32: "float", F64: "double", BOOL: "i1", ADDRESS: "ptr"}
_ARITHMETIC = {  # for floats, signed and unsigned integers
    "add": ("fadd", "add", "add"),
    "sub": ("fsub", "sub", "sub"),
    "mul": ("fmul", "mul", "mul"),
    "div": ("fdiv", "sdiv", "udiv"),
    "shr": ("", "ashr", "lshr"),
    "lt": ("fcmp olt", "icmp slt", "icmp ult"),
    "le": ("fcmp ole", "icmp sle", "icmp ule"),
    "eq": ("fcmp oeq", "icmp eq", "icmp eq"),
    "ne": ("fcmp une", "icmp ne", "icmp ne"),
}


class InstructionSet(Protocol):
    """What arithmetic on vectors needs to know about the CPU. `Target` implements and documents it."""

    @property
    def fused(self) -> bool: ...
    @property
    def rounds(self) -> bool: ...
    @property
    def converts_half(self) -> bool: ...
    def extreme(self, which: str, a: Vec, b: Vec, quick: bool) -> Vec: ...
    def square_root(self, x: Vec) -> Vec: ...


class Emitter(Protocol):
    """What vectors and targets need of the function that they write into. `Function` implements and documents it."""

    @property
    def target(self) -> InstructionSet: ...
    def constant(self, value: float, dtype: DType, lanes: int = 1) -> Vec: ...
    def alike(self, *numbers: Number, lanes: int = 1) -> list[Vec]: ...
    def statement(self, text: str) -> None: ...
    def emit(self, text: str, dtype: DType, lanes: int = 1) -> Vec: ...
    def pure(self, text: str, dtype: DType, lanes: int, *operands: Vec) -> Vec: ...
    def call_text(self, callee: str | Vec, result: str, arguments: Sequence[Vec]) -> str: ...
    def call(self, callee: str | Vec, *arguments: Vec | Dim, result: DType, lanes: int = 1) -> Vec: ...
    def perform(self, callee: str | Vec, *arguments: Vec | Dim) -> None: ...
    def either(self, condition: Vec, yes: Callable[[], Vec], no: Callable[[], Vec]) -> Vec: ...
    def allocate(self, size: int) -> Vec: ...


@functools.cache
def type_text(dtype: DType, lanes: int = 1) -> str:
    """The type as LLVM writes it. Narrow floats, and the handles of Python objects, are integers there."""
    element = _ELEMENTS.get(dtype) or f"i{8 * dtype.itemsize}"
    return element if lanes == 1 else f"<{lanes} x {element}>"


@functools.cache
def _suffix(dtype: DType, lanes: int) -> str:
    element = f"f{8 * dtype.itemsize}" if dtype in _FLOATS else type_text(dtype).replace("ptr", "p0")
    return element if lanes == 1 else f"v{lanes}{element}"


@functools.lru_cache(1024)
def _shuffle_mask(lanes: tuple[int, ...]) -> str:
    elements = f"<{', '.join(f'i32 {i}' for i in lanes)}>" if any(lanes) else "zeroinitializer"
    return f"<{len(lanes)} x i32> {elements}"


def literal(value: float, dtype: DType) -> str:
    if dtype.kind == "b":
        return "true" if value else "false"
    if dtype in _FLOATS:
        with np.errstate(over="ignore"):
            return f"0x{struct.pack('>d', dtype.type(value)).hex().upper()}"
    if category(dtype) == "float":
        value = int(np.asarray(value, dtype).view(f"u{dtype.itemsize}"))
    half = 1 << (8 * dtype.itemsize - 1)
    return str((int(value) + half) % (2 * half) - half)


@functools.cache
def _instruction(name: str, dtype: DType) -> str:
    """LLVM's instruction for an operation on values of this type."""
    if name not in _ARITHMETIC:
        return name
    for_floats, for_signed, for_unsigned = _ARITHMETIC[name]
    if dtype in _FLOATS:
        return for_floats
    return for_signed if dtype.kind == "i" else for_unsigned


def _operator(name: str, *, swapped: bool = False) -> Callable[[Vec, Number], Vec]:
    def method(self: Vec, other: Number) -> Vec:
        a, b = self.f.alike(self, other)
        a, b = (b, a) if swapped else (a, b)
        instruction = _instruction(name, a.dtype)
        text = f"{instruction} {a.typed}, {b.ref}"
        if name == "div":  # it may trap, so it stays where it was asked for
            return self.f.emit(text, a.dtype, a.lanes)
        return self.f.pure(text, BOOL if "cmp" in instruction else a.dtype, a.lanes, a, b)

    return method


class Vec:
    """A scalar (one lane) or a vector in a register. Scalars and Python numbers broadcast. `/` on integers truncates.

    `level` is the depth of the scope that defines it, and `constant` the number in every lane, if that is known.
    `ref` is its name in the IR, `type` its type there, and `typed` the two together.
    """

    __slots__ = ("constant", "dtype", "f", "lanes", "level", "ref", "type", "typed")

    def __init__(
        self, f: Emitter, ref: str, dtype: DType, lanes: int, level: int, constant: float | None = None
    ) -> None:
        self.f, self.ref, self.dtype, self.lanes, self.level, self.constant = f, ref, dtype, lanes, level, constant
        self.type = type_text(dtype, lanes)
        self.typed = f"{self.type} {ref}"

    @property
    def suffix(self) -> str:
        """The type, as the names of overloaded intrinsics spell it."""
        return _suffix(self.dtype, self.lanes)

    @property
    def is_float(self) -> bool:
        return self.dtype in _FLOATS

    @property
    def is_signed(self) -> bool:
        return self.dtype.kind == "i"

    __add__, __radd__ = _operator("add"), _operator("add", swapped=True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", swapped=True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", swapped=True)
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", swapped=True)
    __and__, __or__, __xor__ = _operator("and"), _operator("or"), _operator("xor")
    __lshift__, __rshift__ = _operator("shl"), _operator("shr")
    __lt__, __gt__ = _operator("lt"), _operator("lt", swapped=True)
    __le__, __ge__ = _operator("le"), _operator("le", swapped=True)
    equals, differs = _operator("eq"), _operator("ne")

    def __bool__(self) -> bool:
        raise TypeError("a generated value is not known yet: use `when` or `select`")

    def __neg__(self) -> Vec:
        return self.f.pure(f"fneg {self.typed}", self.dtype, self.lanes, self) if self.is_float else 0 - self

    def __invert__(self) -> Vec:
        return self ^ -1

    def __abs__(self) -> Vec:
        if self.is_float:
            return self.intrinsic("fabs")
        return self.maximum(-self) if self.is_signed else self

    def intrinsic(self, name: str, *others: Number) -> Vec:
        """An LLVM intrinsic whose operands and result all have one type."""
        if name == "sqrt":  # the one that some targets lack
            return self.f.target.square_root(self)
        operands = self.f.alike(self, *others)
        first = operands[0]
        text = self.f.call_text(f"llvm.{name}.{first.suffix}", first.type, operands)
        return self.f.pure(text, first.dtype, first.lanes, *operands)

    def select(self, yes: Number, no: Number) -> Vec:
        """`yes` in the lanes where this boolean is true, and `no` in the others. One of the two must be a Vec."""
        a, b = self.f.alike(yes, no, lanes=self.lanes)
        return self.f.pure(f"select {self.typed}, {a.typed}, {b.typed}", a.dtype, a.lanes, self, a, b)

    def maximum(self, other: Number, *, quick: bool = False) -> Vec:
        """The larger of the two, or NaN if either is NaN. With `quick`, a NaN in `other` may be ignored."""
        return self._extreme("max", other, quick)

    def minimum(self, other: Number, *, quick: bool = False) -> Vec:
        return self._extreme("min", other, quick)

    def _extreme(self, which: str, other: Number, quick: bool) -> Vec:
        a, b = self.f.alike(self, other)
        if not a.is_float:
            return a.intrinsic(("s" if a.is_signed else "u") + which, b)
        a, b = (b, a) if a.constant is not None else (a, b)
        quick = quick or (b.constant is not None and not math.isnan(b.constant))
        return self.f.target.extreme(which, a, b, quick)

    def multiply_add(self, factor: Number, addend: Number) -> Vec:
        """self × factor + addend, fused where the target can. Nothing else is ever fused."""
        return self.intrinsic("fmuladd", factor, addend) if self.is_float else self * factor + addend

    def to(self, dtype: DType) -> Vec:
        """C's conversion between bool, integers, float32 and float64. A float must fit the integer that it becomes."""
        if dtype == self.dtype:
            return self
        if dtype == BOOL:
            return self.differs(0)
        wider = self.dtype == BOOL or dtype.itemsize > self.dtype.itemsize
        if self.is_float and dtype in (F32, F64):
            instruction = "fpext" if wider else "fptrunc"
        elif self.is_float:
            instruction = "fptosi" if dtype.kind == "i" else "fptoui"
        elif dtype in (F32, F64):
            instruction = "sitofp" if self.is_signed else "uitofp"
        elif wider:
            instruction = "sext" if self.is_signed else "zext"
        elif dtype.itemsize < self.dtype.itemsize:
            instruction = "trunc"
        else:
            return self.bitcast(dtype)
        return self.f.pure(f"{instruction} {self.typed} to {type_text(dtype, self.lanes)}", dtype, self.lanes, self)

    def bitcast(self, dtype: DType) -> Vec:
        """The same bits; the number of lanes changes with the width of the type."""
        lanes = self.lanes * self.dtype.itemsize // dtype.itemsize
        if (wanted := type_text(dtype, lanes)) == self.type:
            return Vec(self.f, self.ref, dtype, lanes, self.level)
        return self.f.pure(f"bitcast {self.typed} to {wanted}", dtype, lanes, self)

    def converted_half(self) -> Vec:
        """The bits of a float16 as a float32, or the other way round, on a target that `converts_half`."""
        f, floats = self.f, type_text(F32, self.lanes)
        halves = floats.replace("float", "half")
        if self.dtype == F16:
            half = f.pure(f"bitcast {self.typed} to {halves}", F16, self.lanes, self)
            return f.pure(f"fpext {halves} {half.ref} to {floats}", F32, self.lanes, half)
        half = f.pure(f"fptrunc {self.typed} to {halves}", F16, self.lanes, self)
        return f.pure(f"bitcast {halves} {half.ref} to {half.type}", F16, self.lanes, half)

    def broadcast(self, lanes: int) -> Vec:
        if lanes == self.lanes:
            return self
        assert self.lanes == 1, f"{self.lanes} lanes cannot become {lanes}"
        if self.constant is not None:
            return self.f.constant(self.constant, self.dtype, lanes)
        text = f"insertelement {type_text(self.dtype, lanes)} poison, {self.typed}, i32 0"
        return self.f.pure(text, self.dtype, lanes, self).shuffle([0] * lanes)

    def __getitem__(self, lane: int) -> Vec:
        return self if self.lanes == 1 else self.f.pure(f"extractelement {self.typed}, i32 {lane}", self.dtype, 1, self)

    def at(self, lane: Vec) -> Vec:
        """A lane that only the run knows."""
        return self.f.pure(f"extractelement {self.typed}, {lane.typed}", self.dtype, 1, self, lane)

    def shuffle(self, lanes: Sequence[int], other: Vec | None = None) -> Vec:
        """A vector of the lanes with these numbers. Those of `other` are numbered after this vector's own."""
        if len(lanes) == 1:
            return self[lanes[0]] if other is None or lanes[0] < self.lanes else other[lanes[0] - self.lanes]
        if self.lanes == 1 and other is not None:
            return from_lanes([other if lane else self for lane in lanes])
        if self.lanes == 1 or list(lanes) == list(range(self.lanes)):
            return self.broadcast(len(lanes))
        mask = _shuffle_mask(tuple(lanes))
        second = self if other is None else other
        text = f"shufflevector {self.typed}, {self.type} {'poison' if other is None else other.ref}, {mask}"
        return self.f.pure(text, self.dtype, len(lanes), self, second)

    def resized(self, lanes: int) -> Vec:
        """This vector cut to `lanes` lanes, or filled up to that many with copies of its first lane."""
        return self.shuffle([i if i < self.lanes else 0 for i in range(lanes)])

    def fold(self, combine: Callable[[Vec, Vec], Vec]) -> Vec:
        """All lanes combined into a scalar."""
        if self.lanes == 1:
            return self
        half = self.lanes // 2
        folded = combine(self.shuffle(range(half)), self.shuffle(range(half, 2 * half))).fold(combine)
        return combine(folded, self[self.lanes - 1]) if self.lanes % 2 else folded


def from_lanes(scalars: Sequence[Vec]) -> Vec:
    first, lanes = scalars[0], len(scalars)
    if lanes == 1:
        return first
    vector = Vec(first.f, "poison", first.dtype, lanes, 0)
    for lane, scalar in enumerate(scalars):
        text = f"insertelement {vector.typed}, {scalar.typed}, i32 {lane}"
        vector = first.f.pure(text, first.dtype, lanes, vector, scalar)
    return vector


def looked_up(table: Vec, indices: Vec) -> Vec:
    """`table[index]` for each lane. The table's length is a power of two, and the indices' higher bits are ignored.

    From 8 lanes on, LLVM makes one permutation of this, provided that the table is no wider than a vector.
    """
    if table.lanes > indices.lanes >= 8:
        half = table.lanes // 2
        low, high = (looked_up(table.shuffle(range(start, start + half)), indices) for start in (0, half))
        return ((indices << 8 * indices.dtype.itemsize - half.bit_length()) < 0).select(high, low)
    indices = indices & table.lanes - 1
    return from_lanes([table.at(indices[lane]) for lane in range(indices.lanes)])


def joined(a: Vec, b: Vec) -> Vec:
    """The concatenation of two vectors. `b` must not have more lanes than `a`."""
    return a.shuffle(range(a.lanes + b.lanes), b.resized(a.lanes)) if a.lanes > 1 else from_lanes([a, b])
