"""A generated function. Indices are the graph's own symbolic integers, so loop nests read as plain arithmetic.

Python code that uses a `Function` runs while the model compiles, and only writes instructions. `for i in f.range(n)`
emits a loop and runs its Python body once, with a symbol for `i`. `with f.when(x)` emits a branch likewise.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import NamedTuple, cast

from strop.backends.cpu.codegen.blocks import Blocks, Variable
from strop.backends.cpu.codegen.target import Target
from strop.backends.cpu.codegen.vectors import ADDRESS, Number, Vec, literal, type_text
from strop.ir import dims
from strop.ir.dims import Atom, Call, Dim, Expr, Monomial, Symbol
from strop.ir.types import BOOL, I32, I64, DType

_OUTERMOST_FIRST = operator.attrgetter("lanes", "level")


class Spread(NamedTuple):
    """How an index lies across a vector."""

    lanes: int
    stride: Dim | None  # from one lane to the next, or None if that varies
    first: Dim  # the index in the first lane, if there is a stride


class Function(Blocks):
    hot = True  # whether much time is spent in the function itself
    cold = False  # whether next to none is, so that optimizing it would gain nothing

    def __init__(self, target: Target, parameters: Sequence[DType], result: DType | None = None) -> None:
        super().__init__()
        self.target, self.result = target, result
        self.parameters = [Vec(self, f"%p{i}", dtype, 1, 0) for i, dtype in enumerate(parameters)]
        self.declarations: dict[str, str] = {}
        self.values: dict[Symbol, Vec] = {}
        self._attributes = "#0"
        self._lanes: dict[int, Symbol] = {}
        self._vectors: set[Symbol] = set()  # those of `values` that have several lanes
        self._constants: dict[tuple[int | str, DType, int], Vec] = {}
        self._spreads: dict[Hashable, Spread] = {}

    def signature_and_body(self) -> str:
        """Everything but the name, so that equal functions have equal text."""
        parameters = ", ".join(parameter.typed for parameter in self.parameters)
        return f"({parameters}) {self._attributes} {{\n{self.body()}}}\n"

    def keep_subnormals(self) -> None:
        """Does without the instructions that flush subnormal numbers whatever the mode."""
        machine = self.target.machine
        if machine.flushing_feature in machine.features:
            self._attributes = f'#0 "target-features"="{machine.llvm_features},-{machine.flushing_feature}"'

    def constant(self, value: float, dtype: DType, lanes: int = 1) -> Vec:
        key = (value if type(value) is int else repr(value), dtype, lanes)  # as numbers, −0.0 equals 0.0
        if key not in self._constants:
            text = literal(value, dtype)
            text = text if lanes == 1 else f"splat ({type_text(dtype)} {text})"
            self._constants[key] = Vec(self, text, dtype, lanes, 0, value)
        return self._constants[key]

    def constants(self, values: Sequence[float], dtype: DType) -> Vec:
        """A vector with a constant of its own in each lane."""
        if len(values) == 1:
            return self.constant(values[0], dtype)
        elements = ", ".join(f"{type_text(dtype)} {literal(value, dtype)}" for value in values)
        return Vec(self, f"<{elements}>", dtype, len(values), 0)

    def variable(self, initial: Vec | Dim) -> Variable:
        return Variable(self, initial if isinstance(initial, Vec) else self.index(initial))

    def alike(self, *numbers: Number, lanes: int = 1) -> list[Vec]:
        """The numbers as vectors of one type and width. The first Vec among them decides the type."""
        dtype: DType | None = None
        for x in numbers:
            if isinstance(x, Vec):
                assert dtype is None or x.dtype == dtype, f"mixed types: {dtype.name} and {x.dtype.name}"
                dtype = x.dtype
                if x.lanes > lanes:
                    lanes = x.lanes
        values = [x if isinstance(x, Vec) else self._scalar(x, I64 if dtype is None else dtype) for x in numbers]
        return values if lanes == 1 else [x.broadcast(lanes) for x in values]

    def _scalar(self, number: Expr | float, dtype: DType) -> Vec:
        return self.index(number).to(dtype) if isinstance(number, Expr) else self.constant(number, dtype)

    def call_text(self, callee: str | Vec, result: str, arguments: Sequence[Vec]) -> str:
        if isinstance(callee, str) and callee not in self.declarations and callee.startswith("llvm."):
            self.declarations[callee] = f"declare {result} @{callee}({', '.join(x.type for x in arguments)})"
        name = f"@{callee}" if isinstance(callee, str) else callee.ref
        return f"call {result} {name}({', '.join([x.typed for x in arguments])})"

    def call(self, callee: str | Vec, *arguments: Vec | Dim, result: DType, lanes: int = 1) -> Vec:
        """Calls an intrinsic or a function of the module by name, or any function by its address."""
        values = [x if isinstance(x, Vec) else self.index(x) for x in arguments]
        return self.emit(self.call_text(callee, type_text(result, lanes), values), result, lanes)

    def perform(self, callee: str | Vec, *arguments: Vec | Dim) -> None:
        """As `call`, for a function without a result."""
        self.statement(self.call_text(callee, "void", [x if isinstance(x, Vec) else self.index(x) for x in arguments]))

    def address_of(self, function: str) -> Vec:
        return Vec(self, f"@{function}", ADDRESS, 1, 0)

    def allocate(self, size: int) -> Vec:
        """The address of `size` bytes in the function's stack frame."""
        room = self.emit(f"alloca i8, i64 {size}, align 64", ADDRESS, level=0)
        if "windows" in self.target.machine.triple:  # outside the first block, even a small one needs a stack probe
            self.blocks[0].lines.insert(0, self.scopes[0].block.lines.pop())
        return room

    def bind(self, value: Vec, low: float = -math.inf, high: float = math.inf, *, typical: int = 64) -> Dim:
        """A new symbol for an integer in a register, which must lie between `low` and `high`."""
        symbol = Symbol(value.ref, low, high, typical)
        self.values[symbol] = value.to(I64)
        if value.lanes > 1:
            self._vectors.add(symbol)
        return symbol.dim

    def lane(self, lanes: int) -> Dim:
        """A symbol that is 0, 1, 2 and so on across a vector. An index that holds it addresses `lanes` elements."""
        if lanes == 1:
            return 0
        if lanes not in self._lanes:
            self._lanes[lanes] = symbol = Symbol(f"lane{lanes}", 0, lanes - 1, 0)
            self.values[symbol] = self.constants(range(lanes), I64)
            self._vectors.add(symbol)
        return self._lanes[lanes].dim

    def varying(self, dim: Dim) -> list[Symbol]:
        """The symbols of `dim` that differ from lane to lane."""
        return [] if isinstance(dim, int) else list(dim.terms.symbols & self._vectors)

    def is_lane(self, symbol: Symbol) -> bool:
        return self._lanes.get(self.values[symbol].lanes) is symbol

    def spread(self, dim: Dim) -> Spread:
        if isinstance(dim, int):
            return Spread(1, 1, dim)
        if (known := self._spreads.get(key := dim.terms.key)) is None:  # unrolled code varies only the constant
            known = self._spreads[key] = self._spread(dim - dim.constant)
        return Spread(known.lanes, known.stride, known.first + dim.constant) if dim.constant else known

    def _spread(self, dim: Dim) -> Spread:
        varying = self.varying(dim)
        if not varying:
            return Spread(1, 1, dim)
        even = len(varying) == 1 and self.is_lane(varying[0])
        stride = dims.coefficient(dim, varying[0]) if even else None
        first = 0 if stride is None else dims.substitute(dim, {varying[0]: 0})
        return Spread(self.values[varying[0]].lanes, stride, first)

    def index(self, dim: Dim) -> Vec:
        """The value of a symbolic integer, as int64."""
        if isinstance(dim, int):
            return self.constant(dim, I64)
        known: Vec | None = self.recall(dim)
        if known is None:
            if dim.constant:
                known = self.index(dim - dim.constant) + dim.constant
            else:
                known = functools.reduce(Vec.__add__, self.terms(dim))
            self.remember(dim, known, known.level)
        return known

    def terms(self, dim: Expr) -> list[Vec]:
        """The values of the polynomial's terms, outermost first, so that partial sums leave the inner loops."""
        terms = [self._term(monomial, factor) for monomial, factor in dim.terms.items()]
        return sorted(terms, key=_OUTERMOST_FIRST)

    def _term(self, monomial: Monomial, factor: int) -> Vec:
        known: Vec | None = self.recall((monomial, factor))
        if known is None:
            first, *others = sorted(map(self.atom, monomial), key=_OUTERMOST_FIRST)
            known = functools.reduce(Vec.__mul__, others, first if factor == 1 else first * factor)
            self.remember((monomial, factor), known, known.level)
        return known

    def atom(self, atom: Atom) -> Vec:
        if isinstance(atom, Symbol):
            return self.values[atom]
        assert isinstance(atom, Call)
        known: Vec | None = self.recall(atom)
        if known is None:
            a, b = self.alike(self.index(atom.a), self.index(atom.b))
            known = self._quotient(atom, a, b) if atom.kind == "floordiv" else a.intrinsic(f"s{atom.kind}", b)
            self.remember(atom, known, known.level)
        return known

    def _quotient(self, call: Call, a: Vec, b: Vec) -> Vec:
        """a // b, rounded down, and 0 where b is 0, as in `dims.floordiv`."""
        if isinstance(call.b, int) and call.b.bit_count() == 1:
            return a >> (call.b.bit_length() - 1)
        if dims.bounds(call.b)[0] < 0:
            a, b = (b < 0).select(-a, a), abs(b)
        natural = dims.bounds(call.a)[0] >= 0 and dims.bounds(call.b)[0] >= 0
        safe = b.to(self._index_type(call.a, call.b) if natural else I64)
        safe = safe if isinstance(call.b, int) else safe.maximum(1)  # it may leave the branch in which its bounds hold

        def unsigned(x: Vec) -> Vec:
            x = x.to(safe.dtype)
            return self.pure(f"udiv {x.typed}, {safe.ref}", x.dtype, x.lanes, x, safe).to(I64)

        quotient = unsigned(a) if natural else unsigned(a ^ (a >> 63)) ^ (a >> 63)
        return quotient if dims.bounds(call.b)[0] > 0 else b.equals(0).select(0, quotient)

    def holds(self, *conditions: Dim) -> Vec:
        """Whether none of these is negative."""
        return functools.reduce(Vec.__and__, [self._not_negative(dim) for dim in conditions])

    def _not_negative(self, dim: Dim) -> Vec:
        match self.varying(dim):
            case [lane] if self.is_lane(lane) and (step := dims.coefficient(dim, lane)) in (1, -1):
                # 32-bit lanes are as wide as the data that the mask is for.
                lanes = self.values[lane].lanes
                reach = self.index(dims.clamp(dims.substitute(dim, {lane: 0}), -lanes, lanes)).to(I32)
                return self.constants([-i if step == 1 else i for i in range(lanes)], I32) <= reach
        return self.index(dim) >= 0

    @contextmanager
    def provided(self, *conditions: Dim) -> Iterator[None]:
        """Runs the body if none of these is negative."""
        doubtful = [dim for dim in conditions if not dims.at_least(dim, 0)]
        with self.when(self.holds(*doubtful)) if doubtful else nullcontext():
            yield

    def range(self, start: Dim, stop: Dim | None = None, step: int = 1, *, unroll: int = 1) -> Iterator[Dim]:
        """A loop over the indices, as Python's `range`, with `unroll` copies of its body. Never `break` out of it."""
        start, stop = (0, start) if stop is None else (start, stop)
        count = dims.ceildiv(stop - start, step)
        if isinstance(count, int) and count < 2 * unroll:
            yield from (start + i * step for i in range(count))
        elif unroll == 1:
            yield from (start + i * step for i in self._count(count))
        else:
            rounds = dims.maximum(count, 0) // unroll
            for i in self.range(rounds):
                yield from (start + (i * unroll + j) * step for j in range(unroll))
            yield from self.range(
                start + rounds * unroll * step, stop, step, unroll=unroll if isinstance(count, int) else 1
            )

    def _count(self, count: Dim) -> Iterator[Dim]:
        high = dims.bounds(count)[1]
        if high <= 0:
            return
        with self.provided(count - 1):
            if high == 1:
                yield 0
                return
            limit = self.index(count).to(self._index_type(count))
            counter = self.variable(self.constant(0, limit.dtype))
            with self.repeat(lambda: counter.value.differs(limit)):
                yield self.bind(counter.value, 0, high - 1, typical=0)
                counter.value = self.emit(f"add nuw nsw {counter.value.typed}, 1", limit.dtype)

    def _index_type(self, *values: Dim) -> DType:
        """int32 on a 32-bit machine, if that holds all these values. Else int64."""
        narrow = self.target.machine.pointer_bytes == 4
        return I32 if narrow and all(dims.bounds(value)[1] <= dims.MAX_SIZE for value in values) else I64

    def grid(self, shape: Sequence[Dim]) -> Iterator[tuple[Dim, ...]]:
        """Nested loops over every index of a shape."""
        if not shape:
            yield ()
            return
        for i in self.range(shape[0]):
            yield from ((i, *rest) for rest in self.grid(shape[1:]))

    def ticks(self) -> Vec:
        """A counter that rises with time. On a machine without a clock, it counts the function's own readings."""
        if self.target.machine.has_clock:
            return self.call("llvm.readcyclecounter", result=I64)
        if (slot := self.recall("readings")) is None:
            slot = self.remember("readings", self.emit("alloca i64", ADDRESS, level=0), 0)
            self.scopes[0].block.lines.append(f"store i64 0, {slot.typed}")
        count = self.emit(f"load i64, {slot.typed}", I64)
        self.statement(f"store {(count + 1).typed}, {slot.typed}")
        return count

    def any(self, mask: Vec) -> Vec:
        return mask if mask.lanes == 1 else self.call(f"llvm.vector.reduce.or.{mask.suffix}", mask, result=BOOL)


def function_of(x: Vec) -> Function:
    """The function that `x` belongs to, for code that needs more of it than `Emitter` has, such as loops."""
    return cast(Function, x.f)
