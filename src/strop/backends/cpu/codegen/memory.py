"""Typed pointers. An offset that holds `f.lane(n)`, or a vector of indices, addresses several elements at once."""

from __future__ import annotations

import functools

from strop.backends.cpu.codegen.function import Function
from strop.backends.cpu.codegen.vectors import ADDRESS, Vec, from_lanes, type_text
from strop.ir import dims
from strop.ir.dims import Dim, Expr
from strop.ir.types import BOOL, I32, I64, U8, DType

_WIDEST_SHUFFLED_STRIDE = 4


class Pointer:
    """`offset` counts elements. A pointer never changes."""

    __slots__ = ("base", "dtype", "f", "offset")

    def __init__(self, base: Vec, dtype: DType, offset: Dim = 0) -> None:
        self.base, self.dtype, self.offset = base, dtype, offset
        self.f: Function = base.f  # type: ignore[assignment]

    def __add__(self, offset: Dim) -> Pointer:
        return Pointer(self.base, self.dtype, self.offset + offset)

    def __getitem__(self, offset: Dim) -> Vec:
        return (self + offset).load()

    def __setitem__(self, offset: Dim, value: Vec | Dim) -> None:
        (self + offset).store(value if isinstance(value, Vec) else self.f.index(value).to(self.dtype))

    def cast(self, dtype: DType) -> Pointer:
        if self.dtype.itemsize % dtype.itemsize:
            return Pointer(self.address, dtype)
        return Pointer(self.base, dtype, self.offset * (self.dtype.itemsize // dtype.itemsize))

    @property
    def _stored(self) -> DType:
        return U8 if self.dtype.kind == "b" else self.dtype

    @property
    def _alignment(self) -> int:
        return self.f.target.machine.pointer_bytes if self.dtype == ADDRESS else self.dtype.itemsize

    @property
    def address(self) -> Vec:
        """The address in a register. The offset's constant is added last, to become an instruction's displacement."""
        f, address, offset = self.f, self.base, self.offset
        if isinstance(offset, Expr):
            key = (address.ref, self.dtype.itemsize, offset.terms.key)
            if (known := f.recall(key)) is None:
                known = functools.reduce(self._advanced, f.terms(offset), address)
                f.remember(key, known, known.level)
            address, offset = known, offset.constant
        return self._advanced(address, f.index(offset)) if offset else address

    def _advanced(self, address: Vec, step: Vec) -> Vec:
        element = I64 if self.dtype == ADDRESS else self._stored  # an address has a whole word, on any machine
        text = f"getelementptr {type_text(element)}, {address.typed}, {step.typed}"
        return self.f.pure(text, ADDRESS, max(address.lanes, step.lanes), address, step)

    def _in_lane(self, lane: int) -> Pointer:
        varying = self.f.varying(self.offset)
        return Pointer(self.base, self.dtype, dims.substitute(self.offset, dict.fromkeys(varying, lane)))

    def _follows_from_lanes(self) -> bool:
        """Whether each lane's offset is a formula of its number alone, with no vector of indices in it."""
        return all(map(self.f.is_lane, self.f.varying(self.offset)))

    def load(self, mask: Vec | None = None) -> Vec:
        """Where `mask` is false, memory is not touched and the result is zero."""
        value = self._load(mask)
        return value.differs(0) if self.dtype == BOOL else value

    def _load(self, mask: Vec | None) -> Vec:
        f, dtype = self.f, self._stored
        lanes, stride, start = f.spread(self.offset)
        first = Pointer(self.base, self.dtype, start)
        if mask is not None and (mask.lanes == 1 or lanes == 1):
            return f.either(f.any(mask), lambda: self._load(None), lambda: f.constant(0, dtype, lanes))
        if stride == 1:
            return first._load_contiguous(lanes, mask)
        if isinstance(stride, Expr):  # such as a size that may broadcast
            return f.either(
                f.index(stride).equals(1),
                lambda: first._load_contiguous(lanes, mask),
                lambda: self._gather(lanes, mask),
            )
        if stride is not None and abs(stride) <= _WIDEST_SHUFFLED_STRIDE and mask is None:
            picks = [lane * stride - min(stride, 0) * (lanes - 1) for lane in range(lanes)]
            return self._in_lane(picks.index(0))._load_contiguous(max(picks) + 1, None).shuffle(picks)
        return self._gather(lanes, mask)

    def _load_contiguous(self, lanes: int, mask: Vec | None) -> Vec:
        f, dtype = self.f, self._stored
        if mask is None:
            unit = f.target.loaded_as(dtype, lanes)
            count = lanes * dtype.itemsize // unit.itemsize
            loaded = f.emit(
                f"load {type_text(unit, count)}, {self.address.typed}, align {self._alignment}", unit, count
            )
            return loaded if unit is dtype else loaded.bitcast(dtype)
        zero = f.constant(0, dtype, lanes)
        return f.call(f"llvm.masked.load.{zero.suffix}.p0", self.address, mask, zero, result=dtype, lanes=lanes)

    def _gather(self, lanes: int, mask: Vec | None) -> Vec:
        f, dtype = self.f, self._stored
        if mask is None and self._follows_from_lanes():
            return from_lanes([self._in_lane(lane)._load_contiguous(1, None) for lane in range(lanes)])
        zero, addresses = f.constant(0, dtype, lanes), self.address
        mask = f.constant(True, BOOL, lanes) if mask is None else mask
        return f.call(
            f"llvm.masked.gather.{zero.suffix}.{addresses.suffix}", addresses, mask, zero, result=dtype, lanes=lanes
        )

    def store(self, value: Vec) -> None:
        assert value.dtype == self.dtype, f"cannot store {value.dtype} as {self.dtype}"
        lanes, stride, start = self.f.spread(self.offset)
        value = value.to(self._stored).broadcast(lanes)
        if stride == 1:
            Pointer(self.base, self.dtype, start)._store_contiguous(value)
            return
        assert self._follows_from_lanes()
        for lane in range(lanes):
            self._in_lane(lane)._store_contiguous(value[lane])

    def _store_contiguous(self, value: Vec) -> None:
        self.f.statement(f"store {value.typed}, {self.address.typed}, align {self._alignment}")

    def prefetch(self, *, first_level: bool = False) -> None:
        """Asks for the line to be brought to the second-level cache, or the first. Any address will do."""
        f, locality = self.f, 3 if first_level else 2
        f.perform("llvm.prefetch.p0", self.address, *(f.constant(flag, I32) for flag in (0, locality, 1)))

    def load_atomic(self) -> Vec:
        if not self.f.target.machine.threaded:
            return self.load()
        text = f"load atomic {type_text(self.dtype)}, {self.address.typed} seq_cst, align {self.dtype.itemsize}"
        return self.f.emit(text, self.dtype)

    def store_atomic(self, value: Vec | Dim) -> None:
        """Whoever reads this value also sees every earlier store."""
        value = self.f.alike(self.f.constant(0, self.dtype), value)[1]
        if not self.f.target.machine.threaded:
            self.store(value)
            return
        self.f.statement(f"store atomic {value.typed}, {self.address.typed} release, align {self.dtype.itemsize}")

    def replace_atomic(self, expected: int, value: Vec) -> Vec:
        """Stores `value` if the memory holds `expected`, and gives whether it did."""
        f, type_ = self.f, type_text(self.dtype)
        pair = f.fresh()
        f.statement(f"{pair} = cmpxchg {self.address.typed}, {type_} {expected}, {value.typed} seq_cst seq_cst")
        return f.emit(f"extractvalue {{{type_}, i1}} {pair}, 1", BOOL)

    def update_atomic(self, operation: str, value: Vec | Dim) -> Vec:
        """LLVM's `atomicrmw` ("add", "xchg" and so on); gives the old value."""
        value = self.f.alike(self.f.constant(0, self.dtype), value)[1]
        return self.f.emit(f"atomicrmw {operation} {self.address.typed}, {value.typed} seq_cst", self.dtype)


def stack_array(f: Function, dtype: DType, count: int) -> Pointer:
    """A small array in the function's stack frame."""
    return Pointer(f.allocate(count * dtype.itemsize), dtype)
