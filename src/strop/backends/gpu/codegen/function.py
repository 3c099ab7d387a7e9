"""A shader's statements. Indices are the graph's own symbolic integers, so loop nests read as plain arithmetic.

As on the CPU, `for i in f.range(n)` emits a loop and runs its Python body once, and `with f.when(x)` emits a branch.
"""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from strop.backends.gpu.codegen.scalars import Number, Scalar, literal, type_text
from strop.ir import dims
from strop.ir.dims import Atom, Call, Dim, Expr, Symbol
from strop.ir.types import BOOL, F32, I32, I64, U32, DType


class Target:
    """What the routines of `backends/arithmetic` may count on."""

    rounds = True
    fused = converts_half = has_float64 = False


class Variable:
    """A value that loops and branches may change."""

    def __init__(self, f: Function, initial: Scalar) -> None:
        self._f, self._name, self.dtype = f, f.fresh(), initial.dtype
        f.statement(f"var {self._name}: {type_text(self.dtype)} = {initial.ref};")

    @property
    def value(self) -> Scalar:
        return self._f.emit(self._name, self.dtype)

    @value.setter
    def value(self, new: Scalar) -> None:
        assert new.dtype == self.dtype, f"{new.dtype} is stored in a variable of {self.dtype}"
        self._f.statement(f"{self._name} = {new.ref};")


class Function:
    """`parameters` are the formulas that the host computes for each shape. `turns` bounds a thread's loops in all."""

    target = Target()

    def __init__(self) -> None:
        self.lines: list[str] = []
        self.declarations: list[str] = []
        self.parameters: dict[Dim, int] = {}
        self.values: dict[Symbol, Scalar] = {}
        self.turns: Dim = 0
        self._scopes: list[dict[Hashable, Any]] = [{}]
        self._repeats: Dim = 1  # of the innermost scope
        self._names = itertools.count()
        self._routines: dict[Hashable, tuple[str, DType]] = {}

    def fresh(self) -> str:
        return f"v{next(self._names)}"

    def statement(self, text: str) -> None:
        self.lines.append(" " * len(self._scopes) + text)

    def emit(self, text: str, dtype: DType) -> Scalar:
        self.statement(f"let {(name := self.fresh())} = {text};")
        return Scalar(self, name, dtype)

    def pure(self, text: str, dtype: DType) -> Scalar:
        """As `emit`, for an expression whose value never changes. It is computed once in a scope."""
        known: Scalar | None = self.recall(text)
        return self.remember(text, self.emit(text, dtype)) if known is None else Scalar(self, known.ref, dtype)

    def recall(self, key: Hashable) -> Any:
        for scope in self._scopes:
            if key in scope:
                return scope[key]
        return None

    def remember(self, key: Hashable, value: Scalar) -> Scalar:
        self._scopes[-1][key] = value
        return value

    def constant(self, value: float, dtype: DType, lanes: int = 1) -> Scalar:
        return Scalar(self, literal(value, dtype), dtype, value)

    def alike(self, *numbers: Number) -> list[Scalar]:
        """The numbers in one type, which the first Scalar among them decides."""
        dtype = next(x.dtype for x in numbers if isinstance(x, Scalar))
        values = [x if isinstance(x, Scalar) else self.constant(x, dtype) for x in numbers]
        assert all(x.dtype == dtype for x in values), f"mixed types: {[x.dtype.name for x in values]}"
        return values

    def variable(self, initial: Scalar) -> Variable:
        return Variable(self, initial)

    def looked_up(self, table: Sequence[float], index: Scalar) -> Scalar:
        """An entry of a constant table of float32."""
        if (key := tuple(table)) not in self._routines:
            self._routines[key] = self.fresh(), F32
            entries = ", ".join(literal(x + 0.0, F32) for x in table)
            self.declarations.append(f"var<private> {self._routines[key][0]} = array({entries});")
        return self.pure(f"{self._routines[key][0]}[{index.ref}]", F32)

    def any(self, mask: Scalar) -> Scalar:
        return mask

    def call(self, routine: Callable[..., Scalar], *arguments: Scalar, inline_constants: bool = True) -> Scalar:
        """`routine(*arguments)`, as a function of the shader, so that its text is there only once."""
        fixed = [x.constant if inline_constants else None for x in arguments]
        key = (routine, *(x.dtype for x in arguments), *map(repr, fixed))
        if key not in self._routines:
            outer = self.lines, self._scopes
            self.lines, self._scopes = [], [{}]
            given = [Scalar(self, f"p{i}", x.dtype) if fixed[i] is None else x for i, x in enumerate(arguments)]
            result, name = routine(*given), self.fresh()
            parameters = ", ".join(f"p{i}: {type_text(x.dtype)}" for i, x in enumerate(arguments))
            head = f"fn {name}({parameters}) -> {type_text(result.dtype)} {{"
            self.declarations += [head, *self.lines, f" return {result.ref};", "}"]
            self.lines, self._scopes = outer
            self._routines[key] = name, result.dtype
        name, dtype = self._routines[key]
        return self.pure(f"{name}({', '.join(x.ref for x in arguments)})", dtype)

    @contextmanager
    def _block(self, head: str, repeats: Dim = 1) -> Iterator[None]:
        self.statement(f"{head} {{")
        outer, self._repeats = self._repeats, self._repeats * repeats
        self._scopes.append({})
        yield
        self._scopes.pop()
        self._repeats = outer
        self.statement("}")

    @contextmanager
    def when(self, condition: Scalar) -> Iterator[None]:
        with self._block("" if condition.constant else f"if {condition.ref}"):
            yield

    @contextmanager
    def repeat(self, again: Callable[[], Scalar]) -> Iterator[None]:
        """Runs the body once, and then for as long as `again` holds. That must not be for long."""
        with self._block("loop"):
            yield
            self.statement(f"if !{again().ref} {{ break; }}")

    @contextmanager
    def as_long_as(self, condition: Callable[[], Scalar]) -> Iterator[None]:
        with self.when(condition()), self.repeat(condition):
            yield

    def leave(self) -> None:
        self.statement("return;")

    def range(self, start: Dim, stop: Dim | None = None, step: int = 1, *, most: Dim | None = None) -> Iterator[Dim]:
        """As Python's `range`. `most` bounds the stop in terms of sizes alone, where the stop itself does not."""
        start, stop = (0, start) if stop is None else (start, stop)
        if isinstance(stop, int) and dims.bounds(start)[1] < stop <= dims.bounds(start)[0] + step:
            yield start
            return
        count = dims.maximum(dims.ceildiv(stop if most is None else most, step), 0)
        assert self.is_size(count), f"{count} is no bound"
        self.turns = self.turns + self._repeats * count
        name, first, end = self.fresh(), self.index(start).ref, self.index(stop).ref
        with self._block(f"for (var {name} = {first}; {name} < {end}; {name} += {step})", count):
            high = min(dims.bounds(stop)[1], dims.MAX_SIZE)
            yield self.bind(self.emit(name, I32), dims.bounds(start)[0], max(high - 1, dims.bounds(start)[0]))

    def grid(self, shape: Sequence[Dim]) -> Iterator[tuple[Dim, ...]]:
        """Nested loops over every index of a shape."""
        if not shape:
            yield ()
            return
        for i in self.range(shape[0]):
            yield from ((i, *rest) for rest in self.grid(shape[1:]))

    def bind(self, value: Scalar, low: float = 0, high: float = dims.MAX_SIZE) -> Dim:
        """A new symbol for an int32 in a register, which must lie between `low` and `high`."""
        symbol = Symbol(value.ref, low, high)
        self.values[symbol] = value
        return symbol.dim

    def position(self, dim: Dim, size: Dim) -> Dim:
        """A symbol for a formula that is an index of an axis of `size`. Formulas built on it stay short."""
        if isinstance(dim, int) or size == 1:
            return 0 if size == 1 else dim
        return self.bind(self.index(dim), 0, min(max(dims.bounds(size)[1] - 1, 0), dims.MAX_SIZE))

    def coordinates(self, position: Dim, shape: Sequence[Dim]) -> tuple[Dim, ...]:
        """The index at a row-major position."""
        return tuple(map(self.position, dims.unflatten(position, shape), shape))

    def is_size(self, dim: Dim) -> bool:
        """Whether the host can compute it."""
        return self.values.keys().isdisjoint(dims.symbols(dim))

    def index(self, dim: Dim) -> Scalar:
        """The value of a symbolic integer, as int32."""
        if isinstance(dim, int):
            return self.constant(dim, I32)
        terms = []
        for monomial, factor in sorted(dim.terms.items(), key=lambda term: term[0][-1].serial):
            term = functools.reduce(operator.mul, map(self._atom, monomial))
            terms.append(term if factor == 1 else term * factor)
        total: Scalar = functools.reduce(operator.add, terms)
        return total + dim.constant if dim.constant else total

    def long_index(self, dim: Dim) -> Scalar:
        """As int64. Sizes may be that large, and their products too."""
        if isinstance(dim, int):
            return self.constant(dim, I64)
        if self.is_size(dim):
            low, high = (self._parameter(x).bitcast(U32) for x in ((dim + 2**31) % 2**32 - 2**31, dim // 2**32))
            return low.with_upper_word(high, I64)
        terms = [self.constant(dim.constant, I64)] if dim.constant else []
        for monomial, factor in dim.terms.items():
            size = dims.product(atom.dim for atom in monomial if self.is_size(atom.dim)) * factor
            place = self.index(dims.product(atom.dim for atom in monomial if not self.is_size(atom.dim))).to(I64)
            terms.append(place if size == 1 else place * self.long_index(size))
        total: Scalar = functools.reduce(operator.add, terms)
        return total

    def _parameter(self, size: Dim) -> Scalar:
        if isinstance(size, int):
            return self.constant(size, I32)
        return Scalar(self, f"sizes.s{self.parameters.setdefault(size, len(self.parameters))}", I32)

    def _atom(self, atom: Atom) -> Scalar:
        if atom in self.values:
            assert isinstance(atom, Symbol)
            return self.values[atom]
        if self.values.keys().isdisjoint(atom.symbols):
            return self._parameter(atom.dim)
        assert isinstance(atom, Call)
        a, b = self.index(atom.a), self.index(atom.b)
        if atom.kind == "floordiv":
            return self._quotient(atom, a, b)
        if isinstance(atom.b, int):  # a bound that stands for infinity
            b = self.index(max(min(atom.b, dims.MAX_SIZE), -dims.MAX_SIZE))
        if isinstance(atom.a, int):
            a = self.index(max(min(atom.a, dims.MAX_SIZE), -dims.MAX_SIZE))
        return a.minimum(b) if atom.kind == "min" else a.maximum(b)

    def _quotient(self, call: Call, a: Scalar, b: Scalar) -> Scalar:
        """a // b, rounded down, and 0 where b is 0, as in `dims.floordiv`."""
        if isinstance(call.b, int) and call.b > dims.MAX_SIZE:
            return a >> 31
        if isinstance(call.b, int) and call.b.bit_count() == 1:
            return a >> int(math.log2(call.b))
        if dims.bounds(call.b)[0] < 0:
            a, b = (b < 0).select(-a, a), abs(b)
        if dims.bounds(call.a)[0] >= 0 and dims.bounds(call.b)[0] >= 0:
            quotient = (a.bitcast(U32) / self._divisor(b)).bitcast(I32)
        else:
            quotient = ((a ^ a >> 31).bitcast(U32) / self._divisor(b)).bitcast(I32) ^ a >> 31
        return quotient if dims.bounds(call.b)[0] > 0 else b.equals(0).select(0, quotient)

    def _divisor(self, b: Scalar) -> Scalar:
        return b.bitcast(U32) if b.constant is None else self.constant(b.constant, U32)

    def holds(self, *conditions: Dim) -> Scalar:
        """Whether none of these is negative."""
        result = self.constant(True, BOOL)
        for dim in conditions:
            low, high = dims.bounds(dim)
            if high < 0:
                return self.constant(False, BOOL)
            if low < 0:
                assert isinstance(dim, Expr)
                result = result & (self.index(dim - dim.constant) >= -dim.constant)
        return result
