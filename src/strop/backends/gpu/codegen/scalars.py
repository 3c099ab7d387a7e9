"""Values of the shader language. Python's operators on them emit statements.

WGSL has only 32-bit numbers. A narrower integer is held widened, a narrow float as its bits, and a 64-bit integer as
two words (`wide.py`).

A driver may fuse, regroup and simplify float arithmetic, and may assume that nothing is NaN. So every float result
passes through `opaque`, which makes it round as written, and NaN is told by its bits.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, TypeAlias

import numpy as np

from strop.backends.gpu.codegen import wide
from strop.ir.types import BOOL, F32, I32, U32, DType

if TYPE_CHECKING:
    from strop.backends.gpu.codegen.function import Function

Number: TypeAlias = "Scalar | float"

ZERO = "sizes.zero"  # a word that the driver cannot know to be zero
SIGN, INFINITY = 0x80000000, 0x7F800000
_COMPARISONS = ("<", "<=", "==", "!=")
_BUILTINS = {"roundeven": "round", "floor": "floor", "ceil": "ceil", "sqrt": "sqrt", "exp": "exp"}


def type_text(dtype: DType) -> str:
    if dtype in (BOOL, F32):
        return "bool" if dtype == BOOL else "f32"
    if dtype.itemsize == 8:
        return "vec2<u32>"
    return "i32" if dtype.kind == "i" else "u32"


def literal(value: float, dtype: DType) -> str:
    if dtype == BOOL:
        return "true" if value else "false"
    if dtype.kind not in "iu":
        with np.errstate(over="ignore"):
            number = np.asarray(value).astype(dtype)
        bits = int(number.view(f"u{dtype.itemsize}"))
        if dtype != F32:
            return f"{bits}u"
        is_normal = bits == 0 or 1 << 23 <= bits & ~SIGN < INFINITY  # WGSL cannot spell the others
        return f"({float(number)!r}f)" if is_normal else f"bitcast<f32>({bits}u ^ {ZERO})"
    whole = int(value) % (1 << 8 * dtype.itemsize)
    if dtype.itemsize == 8:
        return f"vec2({whole % 2**32}u, {whole >> 32}u)"
    if dtype.kind == "u":
        return f"{whole}u"
    return f"{whole}i" if whole < 1 << 8 * dtype.itemsize - 1 else f"i32({whole - (1 << 8 * dtype.itemsize)})"


def _operator(symbol: str, *, swapped: bool = False) -> Callable[[Scalar, Number], Scalar]:
    def method(self: Scalar, other: Number) -> Scalar:
        a, b = self.f.alike(self, other)
        return _binary(symbol, b, a) if swapped else _binary(symbol, a, b)

    return method


def _binary(symbol: str, a: Scalar, b: Scalar) -> Scalar:
    f = a.f
    if a.dtype.itemsize == 8:
        return wide.OPERATORS[symbol](a, b)
    if a.dtype == BOOL:
        return _logical(symbol, a, b)
    if a.is_float and a.ref == b.ref and symbol in ("==", "!="):
        is_nan = (a.bitcast(U32) & SIGN - 1) > INFINITY
        return is_nan if symbol == "!=" else ~is_nan
    if a.constant is not None and b.constant is not None:  # WGSL refuses an overflow that it can foresee
        a = a.opaque()
    if symbol in _COMPARISONS:
        return f.pure(f"{a.ref} {symbol} {b.ref}", BOOL)
    if symbol in ("<<", ">>"):
        count = f"u32({b.ref})" if b.constant is None else f"{int(b.constant) % 32}u"
        shifted = f.pure(f"{a.ref} {symbol} {count}", a.dtype)
        return shifted.wrapped() if symbol == "<<" else shifted
    if a.is_float and 0 in (a.constant, b.constant):  # x + 0 and x × 0 are not always x and 0
        a, b = a.unfolded(), b.unfolded()
    result = f.pure(f"{a.ref} {symbol} {b.ref}", a.dtype)
    return result.opaque() if a.is_float else result.wrapped()


def _logical(symbol: str, a: Scalar, b: Scalar) -> Scalar:
    if symbol in ("<", "<="):
        return _binary(symbol, a.to(U32), b.to(U32))
    for known, other in ((a, b), (b, a)):
        if symbol in ("&", "|") and known.constant is not None:
            return other if bool(known.constant) == (symbol == "&") else known
    return a.f.pure(f"{a.ref} {'!=' if symbol == '^' else symbol} {b.ref}", BOOL)


class Scalar:
    """A number in a register of one thread. `/` on floats may be off by 2.5 ulp, and on integers it truncates."""

    __slots__ = ("constant", "dtype", "f", "ref")
    lanes = 1

    def __init__(self, f: Function, ref: str, dtype: DType, constant: float | None = None) -> None:
        self.f, self.ref, self.dtype, self.constant = f, ref, dtype, constant

    @property
    def is_float(self) -> bool:
        return self.dtype == F32

    @property
    def is_signed(self) -> bool:
        return self.dtype.kind == "i"

    __add__, __radd__ = _operator("+"), _operator("+", swapped=True)
    __sub__, __rsub__ = _operator("-"), _operator("-", swapped=True)
    __mul__, __rmul__ = _operator("*"), _operator("*", swapped=True)
    __truediv__, __rtruediv__ = _operator("/"), _operator("/", swapped=True)
    __and__, __or__, __xor__ = _operator("&"), _operator("|"), _operator("^")
    __lshift__, __rshift__ = _operator("<<"), _operator(">>")
    __lt__, __gt__ = _operator("<"), _operator("<", swapped=True)
    __le__, __ge__ = _operator("<="), _operator("<=", swapped=True)
    equals, differs = _operator("=="), _operator("!=")

    def __bool__(self) -> bool:
        raise TypeError("a generated value is not known yet: use `when` or `select`")

    def __neg__(self) -> Scalar:
        return (self.bitcast(U32) ^ SIGN).bitcast(F32) if self.is_float else 0 - self

    def __invert__(self) -> Scalar:
        if self.dtype != BOOL:
            return self ^ -1
        return self.f.pure(f"!{self.ref}", BOOL) if self.constant is None else self.f.constant(not self.constant, BOOL)

    def __abs__(self) -> Scalar:
        if self.is_float:
            return (self.bitcast(U32) & SIGN - 1).bitcast(F32)
        return self.maximum(-self) if self.is_signed else self

    def opaque(self) -> Scalar:
        """The same number, of which the driver knows nothing."""
        if self.dtype.itemsize == 8 or self.dtype == BOOL:
            return self.f.pure(f"select({self.ref}, {literal(0, self.dtype)}, {ZERO} != 0u)", self.dtype)
        return self.f.pure(f"bitcast<{type_text(self.dtype)}>(bitcast<u32>({self.ref}) ^ {ZERO})", self.dtype)

    def wrapped(self) -> Scalar:
        """A narrow integer, brought back into its range."""
        if not (spare := 32 - 8 * self.dtype.itemsize):
            return self
        x = self.unfolded()
        text = f"({x.ref} << {spare}u) >> {spare}u" if self.is_signed else f"{x.ref} & {0xFFFFFFFF >> spare}u"
        return self.f.pure(text, self.dtype)

    def unfolded(self) -> Scalar:
        """The same number, but no constant, which WGSL would compute with by stricter rules."""
        return self if self.constant is None else self.opaque()

    def intrinsic(self, name: str, *others: Number) -> Scalar:
        if name == "copysign":
            sign = self.f.alike(self, *others)[1].bitcast(U32) & SIGN
            return (abs(self).bitcast(U32) | sign).bitcast(F32)
        return self.f.pure(f"{_BUILTINS[name]}({self.unfolded().ref})", F32)

    def select(self, yes: Number, no: Number) -> Scalar:
        """`yes` if this boolean is true, and else `no`. One of the two must be a Scalar."""
        a, b = self.f.alike(yes, no)
        if self.constant is not None:
            return a if self.constant else b
        return self.f.pure(f"select({b.ref}, {a.ref}, {self.ref})", a.dtype)

    def maximum(self, other: Number, *, quick: bool = False) -> Scalar:
        """The larger of the two, or NaN if either is NaN. With `quick`, NaN may be ignored."""
        return self._extreme("max", other, quick)

    def minimum(self, other: Number, *, quick: bool = False) -> Scalar:
        return self._extreme("min", other, quick)

    def _extreme(self, which: str, other: Number, quick: bool) -> Scalar:
        a, b = self.f.alike(self, other)
        if a.dtype.itemsize == 8:
            return (a > b if which == "max" else a < b).select(a, b)
        result = self.f.pure(f"{which}({a.ref}, {b.ref})", a.dtype)
        for x in (a, b) if a.is_float and not quick else ():
            if x.constant is None or math.isnan(x.constant):
                result = x.differs(x).select(x, result)
        return result

    def multiply_add(self, factor: Number, addend: Number) -> Scalar:
        """self × factor + addend, fused where the device can."""
        return self.quick_multiply_add(factor, addend).opaque() if self.is_float else self * factor + addend

    def quick_multiply_add(self, factor: Number, addend: Number) -> Scalar:
        """For the sums of an inner loop, which the driver is welcome to regroup."""
        if not self.is_float:
            return self * factor + addend
        a, b, c = self.f.alike(self.unfolded(), factor, addend)
        return self.f.pure(f"fma({a.ref}, {b.ref}, {c.ref})", F32)

    def dot_of_bytes(self, other: Number) -> Scalar:
        """The dot product of two words that each hold four int8."""
        a, b = self.f.alike(self, other)
        return self.f.pure(f"dot4I8Packed({a.ref}, {b.ref})", I32)

    def half(self, which: Scalar | int = 0) -> Scalar:
        """The float16 in the lower (0) or upper (1) half of a word."""
        pair = f"unpack2x16float({self.unfolded().ref})"
        if isinstance(which, int):
            return self.f.pure(f"{pair}.{'xy'[which]}", F32)
        return self.f.pure(f"select({pair}.x, {pair}.y, {which.ref} != 0)", F32)

    def as_half(self) -> Scalar:
        """The bits of a float16 nearby, as a word. Numbers beyond its range become its largest."""
        return self.f.pure(f"pack2x16float(vec2({self.maximum(-65504).minimum(65504).ref}, 0f))", U32)

    def converted_half(self) -> Scalar:
        raise AssertionError("a device's own conversion may round in any way, so `converts_half` is false")

    def to(self, dtype: DType) -> Scalar:
        """C's conversion between bool, integers and float32. A float must fit the integer that it becomes."""
        if dtype == self.dtype:
            return self
        if dtype == BOOL:
            return self.differs(0)
        if 8 in (dtype.itemsize, self.dtype.itemsize):
            return wide.converted(self, dtype)
        if self.is_float or dtype == F32 or self.dtype == BOOL:
            return self.f.pure(f"{type_text(dtype)}({self.unfolded().ref})", dtype)
        fits = np.can_cast(self.dtype, dtype)
        return self._retyped(dtype) if fits else self._retyped(dtype).wrapped()

    def bitcast(self, dtype: DType) -> Scalar:
        """The same bits, as a type of the same width."""
        is_same = dtype.itemsize >= 4 or type_text(dtype) == type_text(self.dtype)
        return self._retyped(dtype) if is_same else self._retyped(dtype).wrapped()

    def _retyped(self, dtype: DType) -> Scalar:
        if type_text(dtype) == type_text(self.dtype):
            return Scalar(self.f, self.unfolded().ref, dtype)
        return self.f.pure(f"bitcast<{type_text(dtype)}>({self.unfolded().ref})", dtype)

    def words(self) -> tuple[Scalar, Scalar]:
        """The lower and the upper word of a 64-bit integer."""
        if self.constant is not None:
            return self.f.constant(int(self.constant), U32), self.f.constant(int(self.constant) >> 32, U32)
        return Scalar(self.f, f"{self.ref}.x", U32), Scalar(self.f, f"{self.ref}.y", U32)

    def with_upper_word(self, upper: Number, dtype: DType) -> Scalar:
        low, high = self.f.alike(self.unfolded(), upper)
        return self.f.pure(f"vec2({low.ref}, {high.ref})", dtype)

    def leading_zeros(self) -> Scalar:
        return self.f.pure(f"countLeadingZeros({self.ref})", U32)
