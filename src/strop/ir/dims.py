"""Symbolic integers: polynomials over symbols, floor quotients, minima and maxima.

One algebra serves tensor shapes and the index arithmetic of kernels. A remainder is spelled `a - b * (a // b)`, so
splitting an index into coordinates and joining them again cancels by itself.
"""

from __future__ import annotations

import itertools
import math
import operator
import weakref
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, Literal, TypeAlias

MAX_SIZE = 2**31 - 1  # of one axis
LONGEST_FORMULA = 128  # by `length`. A longer one is computed by a run, and gets a symbol

Monomial: TypeAlias = "tuple[Atom, ...]"
Bounds: TypeAlias = tuple[float, float]
Kind: TypeAlias = Literal["floordiv", "min", "max"]

_serials = itertools.count()
_SERIAL = operator.attrgetter("serial")
_NO_SYMBOLS: frozenset[Symbol] = frozenset()


class Atom:
    """A factor of a polynomial. Equal atoms are the same object."""

    __slots__ = ("__weakref__", "dim", "high", "length", "low", "serial", "symbols")
    symbols: frozenset[Symbol]
    length: int

    def __init__(self, low: float, high: float) -> None:
        self.serial = next(_serials)
        self.low, self.high = low, high
        self.dim = Expr(Terms({(self,): 1}), 0)


class Symbol(Atom):
    """An unknown between `low` and `high`. Cost models take it to be `typical`."""

    __slots__ = ("name", "typical")

    def __init__(self, name: str, low: float = 0, high: float = MAX_SIZE, typical: int = 64) -> None:
        super().__init__(low, high)
        self.name, self.typical = name, typical
        self.symbols, self.length = frozenset([self]), 1

    def __repr__(self) -> str:
        return self.name

    def __reduce__(self) -> tuple[Any, ...]:
        return Symbol, (self.name, self.low, self.high, self.typical)


class Call(Atom):
    """A floor quotient, a minimum or a maximum that does not simplify."""

    __slots__ = ("a", "b", "kind")

    def __init__(self, kind: Kind, a: Dim, b: Dim) -> None:
        super().__init__(*call_bounds(kind, bounds(a), bounds(b)))
        self.length = 1 + length(a) + length(b)
        self.kind, self.a, self.b = kind, a, b
        self.symbols = symbols(a) | symbols(b)

    def __repr__(self) -> str:
        if self.kind != "floordiv":
            return f"{self.kind}({self.a}, {self.b})"
        return f"({_as_operand(self.a)}//{_as_operand(self.b)})"

    def __reduce__(self) -> tuple[Any, ...]:
        return _intern, (self.kind, self.a, self.b)


def call_bounds(kind: Kind, a: Bounds, b: Bounds) -> Bounds:
    """A range that holds the result, for operands in these ranges."""
    (a_low, a_high), (b_low, b_high) = a, b
    if kind != "floordiv":
        pick = min if kind == "min" else max
        return pick(a_low, b_low), pick(a_high, b_high)
    if b_low == b_high > 0:
        return a_low if math.isinf(a_low) else a_low // b_low, a_high if math.isinf(a_high) else a_high // b_low
    if b_low >= 0:
        return min(a_low, 0), max(a_high, 0)
    return -max(-a_low, a_high), max(-a_low, a_high)


def _as_operand(dim: Dim) -> str:
    """The text of `dim`, in parentheses unless it is a number or an atom."""
    if isinstance(dim, int):
        return str(dim)
    return str(dim.atom) if dim.atom else f"({dim})"


_calls: weakref.WeakValueDictionary[Hashable, Call] = weakref.WeakValueDictionary()


def _intern(kind: Kind, a: Dim, b: Dim) -> Call:
    key = (kind, _hashable(a), _hashable(b))
    known = _calls.get(key) or (None if kind == "floordiv" else _calls.get((kind, key[2], key[1])))
    return known or _calls.setdefault(key, Call(kind, a, b))


def _hashable(dim: Dim) -> Hashable:
    """A value that Python hashes and compares without calling back into this module."""
    return dim if isinstance(dim, int) else (dim.terms.key, dim.constant)


def _sorted(atoms: Iterable[Atom]) -> Monomial:
    return tuple(sorted(atoms, key=_SERIAL))


class Terms(dict[Monomial, int]):
    """The factor of each product of atoms, none of them zero.

    Unrolled code has many formulas that differ only in their constant. They share one of these, which never changes,
    and so they share what has been worked out about it.
    """

    _key: frozenset[tuple[Monomial, int]] | None = None
    _symbols: frozenset[Symbol] | None = None
    _bounds: Bounds | None = None

    @property
    def key(self) -> frozenset[tuple[Monomial, int]]:
        """A hashable form."""
        if self._key is None:
            self._key = frozenset(self.items())
        return self._key

    @property
    def symbols(self) -> frozenset[Symbol]:
        if self._symbols is None:
            self._symbols = _NO_SYMBOLS.union(*[atom.symbols for monomial in self for atom in monomial])
        return self._symbols

    def bounds(self, of_atom: Callable[[Atom], Bounds] | None = None) -> Bounds:
        if self._bounds and not of_atom:
            return self._bounds
        low: float = 0
        high: float = 0
        for monomial, factor in self.items():
            least: float = factor
            most = least
            for atom in monomial:
                first, last = of_atom(atom) if of_atom else (atom.low, atom.high)
                if least == most != 0:  # a plain factor
                    corners = [least * first, least * last]
                else:
                    corners = [a * b if a and b else 0 for a in (least, most) for b in (first, last)]
                least, most = min(corners), max(corners)
            low, high = low + least, high + most
        if not of_atom:
            self._bounds = low, high
        return low, high

    def add(self, other: Terms, times: int) -> None:
        """Only while these terms are being made. Those that cancel stay, as zeros."""
        for monomial, factor in other.items():
            self[monomial] = self.get(monomial, 0) + factor * times


class Expr:
    """A sum of products of atoms, plus a constant. Arithmetic gives a plain int whenever no atom is left."""

    __slots__ = ("constant", "terms")

    def __init__(self, terms: Terms, constant: int) -> None:
        self.terms, self.constant = terms, constant

    @property
    def atom(self) -> Atom | None:
        """The atom that this expression is, if it is nothing more."""
        if len(self.terms) == 1 and not self.constant:
            ((monomial, factor),) = self.terms.items()
            if factor == 1 and len(monomial) == 1:
                return monomial[0]
        return None

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Expr) and self.constant == other.constant and self.terms == other.terms

    def __hash__(self) -> int:
        return hash((self.terms._key or self.terms.key, self.constant))

    def __reduce__(self) -> tuple[Any, ...]:
        return _from_terms, (list(self.terms.items()), self.constant)

    def __add__(self, other: Dim) -> Dim:
        if isinstance(other, int):
            return Expr(self.terms, self.constant + other) if other else self
        if not isinstance(other, Expr):
            return NotImplemented
        terms = Terms(self.terms)
        terms.add(other.terms, 1)
        return _polynomial(terms, self.constant + other.constant)

    def __sub__(self, other: Dim) -> Dim:
        if isinstance(other, int):
            return Expr(self.terms, self.constant - other) if other else self
        if not isinstance(other, Expr):
            return NotImplemented
        terms = Terms(self.terms)
        terms.add(other.terms, -1)
        return _polynomial(terms, self.constant - other.constant)

    def __mul__(self, other: Dim) -> Dim:
        if isinstance(other, int):
            if other in (0, 1):
                return self if other else 0
            terms = Terms()
            for monomial, factor in self.terms.items():
                terms[monomial] = factor * other
            return Expr(terms, self.constant * other)
        if not isinstance(other, Expr):
            return NotImplemented
        terms = Terms()
        for left, a in self.terms.items():
            for right, b in other.terms.items():
                monomial = left + right if left[-1].serial <= right[0].serial else _sorted(left + right)
                terms[monomial] = terms.get(monomial, 0) + a * b
            if other.constant:
                terms[left] = terms.get(left, 0) + a * other.constant
        if self.constant:
            terms.add(other.terms, self.constant)
        return _polynomial(terms, self.constant * other.constant)

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Dim:
        return self * -1

    def __rsub__(self, other: int) -> Dim:
        return -self + other

    def __floordiv__(self, other: Dim) -> Dim:
        return floordiv(self, other)

    def __rfloordiv__(self, other: int) -> Dim:
        return floordiv(other, self)

    def __mod__(self, other: Dim) -> Dim:
        return self - other * floordiv(self, other)

    def __rmod__(self, other: int) -> Dim:
        return other - self * floordiv(other, self)

    def __repr__(self) -> str:
        if isinstance(atom := self.atom, Call) and atom.kind == "floordiv":
            return repr(atom)[1:-1]
        text = ""
        for monomial, factor in (*self.terms.items(), ((), self.constant)):
            if factor:
                factors = monomial if abs(factor) == 1 and monomial else (abs(factor), *monomial)
                text += (" - " if factor < 0 else " + ") + "*".join(map(str, factors))
        return text[3:] if text[1] == "+" else "-" + text[3:]


Dim: TypeAlias = int | Expr
Shape: TypeAlias = tuple[Dim, ...]


def _polynomial(terms: dict[Monomial, int], constant: int) -> Dim:
    if 0 in terms.values():
        terms = {monomial: factor for monomial, factor in terms.items() if factor}
    if not terms:
        return constant
    return Expr(terms if isinstance(terms, Terms) else Terms(terms), constant)


def _from_terms(terms: list[tuple[Monomial, int]], constant: int) -> Dim:
    return _polynomial({_sorted(monomial): factor for monomial, factor in terms}, constant)


def symbols(*dims: Dim) -> frozenset[Symbol]:
    found = _NO_SYMBOLS
    for dim in dims:
        if isinstance(dim, Expr):
            found = found | dim.terms.symbols if found else dim.terms.symbols
    return found


def as_symbol(dim: Dim) -> Symbol | None:
    return atom if isinstance(dim, Expr) and isinstance(atom := dim.atom, Symbol) else None


def length(dim: Dim) -> int:
    """How many symbols, quotients, minima and maxima the formula has when it is written out."""
    return 0 if isinstance(dim, int) else sum(atom.length for monomial in dim.terms for atom in monomial)


def bounds(dim: Dim, of_atom: Callable[[Atom], Bounds] | None = None) -> Bounds:
    """A range that holds every value of `dim`. `of_atom` may know narrower ranges than the atoms do."""
    if isinstance(dim, int):
        return dim, dim
    low, high = dim.terms.bounds(of_atom)
    return low + dim.constant, high + dim.constant


def at_least(a: Dim, b: Dim, effort: int = 3, bounds: Callable[[Dim], Bounds] = bounds) -> bool:
    """Whether a ≥ b can be proved."""
    return _not_negative(a - b, effort, bounds)


def _not_negative(dim: Dim, effort: int = 3, bounds: Callable[[Dim], Bounds] = bounds) -> bool:
    if isinstance(dim, int):
        return dim >= 0
    low, high = bounds(dim)
    if low >= 0 or high < 0 or not effort:
        return low >= 0
    calls = [m[0] for m in dim.terms if len(m) == 1 and isinstance(m[0], Call)]
    if not calls:
        return False
    call = max(calls, key=_SERIAL)  # the newest may hold the others
    factor = dim.terms[call,]
    rest = dim - call.dim * factor
    if call.kind != "floordiv":
        combine = any if (call.kind == "max") == (factor > 0) else all
        return combine(_not_negative(rest + x * factor, effort - 1, bounds) for x in (call.a, call.b))
    if isinstance(d := call.b, int):  # a - d < d * (a // d) ≤ a
        return at_least(rest * d + (call.a - (d - 1 if factor > 0 else 0)) * factor, 1 - d, effort - 1, bounds)
    return False


def minimum(a: Dim, b: Dim) -> Dim:
    if _not_negative(gap := a - b):
        return b
    return a if _not_negative(-gap) else _intern("min", a, b).dim


def maximum(a: Dim, b: Dim) -> Dim:
    if _not_negative(gap := a - b):
        return a
    return b if _not_negative(-gap) else _intern("max", a, b).dim


def clamp(dim: Dim, low: Dim, high: Dim) -> Dim:
    return minimum(maximum(dim, low), high)


def positive(dim: Dim) -> Dim:
    """1 where dim > 0, else 0: the way to branch inside an expression."""
    return clamp(dim, 0, 1)


def differs(a: Dim, b: Dim) -> Dim:
    """1 where a ≠ b, else 0."""
    gap = a - b
    if isinstance(gap, Expr) and gap.constant % math.gcd(*gap.terms.values()):
        return 1
    return positive(maximum(gap, -gap))


def floordiv(a: Dim, b: Dim) -> Dim:
    """The floor of a / b. A zero divisor gives zero, so that empty tensors need no special case."""
    if isinstance(b, Expr):
        if (exact := _exact_quotient(a, b)) is not None:
            return exact
        return _intern("floordiv", a, b).dim
    if b <= 0:
        return floordiv(-a, -b) if b else 0
    if isinstance(a, int):
        return a // b
    if b == 1:
        return a
    whole = _polynomial({m: factor // b for m, factor in a.terms.items() if factor % b == 0}, a.constant // b)
    return whole + _proper_quotient(a - whole * b, b)


def _proper_quotient(a: Dim, b: int) -> Dim:
    low, high = bounds(a)
    if isinstance(a, int) or (math.isfinite(low + high) and low // b == high // b):
        return int(low // b)
    # (g * x + small) // (g * d) is x // d while 0 ≤ small < g.
    terms = sorted(a.terms.items(), key=lambda term: abs(term[1]))
    for cut in range(len(terms)):
        if (g := math.gcd(b, *(factor for _, factor in terms[cut:]))) > 1:
            low, high = bounds(_polynomial(dict(terms[:cut]), a.constant % g))
            if low >= 0 and high < g:
                return floordiv(_polynomial({m: factor // g for m, factor in terms[cut:]}, a.constant // g), b // g)
    inner = Expr(a.terms, 0).atom
    if isinstance(inner, Call) and inner.kind == "floordiv" and isinstance(inner.b, int):
        return floordiv(inner.a + a.constant * inner.b, b * inner.b)
    return _intern("floordiv", a, b).dim


def _leading(dim: Expr) -> tuple[Monomial, int]:
    return max(dim.terms.items(), key=lambda term: (len(term[0]), [atom.serial for atom in reversed(term[0])]))


def _exact_quotient(a: Dim, b: Expr) -> Dim | None:
    """a / b by long division of polynomials, or None if that leaves a remainder."""
    divisor, scale = _leading(b)
    quotient: Dim = 0
    while isinstance(a, Expr):
        monomial, factor = _leading(a)
        if factor % scale or any(monomial.count(atom) < divisor.count(atom) for atom in divisor):
            return None
        left = list(monomial)
        for atom in divisor:
            left.remove(atom)
        step = product(atom.dim for atom in left) * (factor // scale)
        quotient, a = quotient + step, a - step * b
    return None if a else quotient


def divides(part: Dim, whole: Dim) -> bool:
    """Whether `whole` can be proved to be a multiple of `part`."""
    return part != 0 and whole % part == 0


def ceildiv(a: Dim, b: Dim) -> Dim:
    """The ceiling of a / b, for b > 0."""
    return floordiv(a + b - 1, b)


def round_up(a: Dim, multiple: int) -> Dim:
    return ceildiv(a, multiple) * multiple


def product(dims: Iterable[Dim]) -> Dim:
    result: Dim = 1
    for dim in dims:
        result = result * dim
    return result


def total(dims: Iterable[Dim]) -> Dim:
    result: Dim = 0
    for dim in dims:
        result = result + dim
    return result


_FUNCTIONS: dict[Kind, Callable[[Dim, Dim], Dim]] = {"floordiv": floordiv, "min": minimum, "max": maximum}


def substitute(dim: Dim, values: Mapping[Any, Dim], done: dict[Atom, Dim] | None = None) -> Dim:
    if isinstance(dim, int) or dim.terms.symbols.isdisjoint(values):
        return dim
    done = {} if done is None else done
    terms, constant = Terms(), dim.constant
    for monomial, factor in dim.terms.items():
        term: Dim = 1
        for atom in monomial:
            value = _substituted_call(atom, values, done) if isinstance(atom, Call) else values.get(atom, atom.dim)
            term = value if len(monomial) == 1 else term * value
        if isinstance(term, Expr):
            terms.add(term.terms, factor)
            constant += term.constant * factor
        else:
            constant += term * factor
    return _polynomial(terms, constant)


def _substituted_call(atom: Call, values: Mapping[Symbol, Dim], done: dict[Atom, Dim]) -> Dim:
    if atom not in done:
        a, b = substitute(atom.a, values, done), substitute(atom.b, values, done)
        done[atom] = atom.dim if a is atom.a and b is atom.b else _FUNCTIONS[atom.kind](a, b)
    return done[atom]


def evaluate(dim: Dim, values: Mapping[Symbol, int]) -> int:
    result = substitute(dim, values)
    assert isinstance(result, int), f"{result} is not bound"
    return result


def typical(dim: Dim) -> int:
    """The value that cost models assume."""
    return dim if isinstance(dim, int) else max(evaluate(dim, {s: s.typical for s in dim.terms.symbols}), 1)


def coefficient(dim: Dim, symbol: Symbol) -> Dim | None:
    """How much `dim` grows with each step of `symbol`, or None if `dim` is not linear in it."""
    if isinstance(dim, int) or symbol not in dim.terms.symbols:
        return 0
    terms = Terms()
    for monomial, factor in dim.terms.items():
        if len(monomial) == 1 and symbol not in monomial[0].symbols:  # the usual case, kept quick
            continue
        rest = tuple([atom for atom in monomial if symbol not in atom.symbols])
        if len(rest) < len(monomial):
            if len(rest) + 1 < len(monomial) or symbol not in monomial:
                return None
            terms[rest] = factor
    return _polynomial(terms, terms.pop((), 0))


def flatten(index: Sequence[Dim], shape: Sequence[Dim]) -> Dim:
    """The row-major position of an index."""
    position: Dim = 0
    for i, size in zip(index, shape, strict=True):
        position = position * size + i
    return position


def unflatten(position: Dim, shape: Sequence[Dim]) -> Shape:
    """The index at a row-major position, which must lie inside the shape."""
    index: list[Dim] = [0] * len(shape)
    axes = [axis for axis, size in enumerate(shape) if size != 1]
    for axis in reversed(axes):
        rest = floordiv(position, shape[axis]) if axis != axes[0] else 0
        index[axis], position = position - rest * shape[axis], rest
    return tuple(index)


def known(shape: Iterable[Dim]) -> tuple[int, ...] | None:
    """The shape as plain integers, if it has no symbols."""
    shape = tuple(shape)
    sizes = tuple(dim for dim in shape if isinstance(dim, int))
    return sizes if len(sizes) == len(shape) else None
