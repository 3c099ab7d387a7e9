"""What guards have promised about sizes, and the shorter formulas that follow from it.

After a convolution, T = (samples − 400) // 320 + 1 is promised not to be negative. A slice of T + 1 frames that drops
the last then has T frames, and not max(T, 0). Left in, such minima and maxima multiply from layer to layer.
"""

from __future__ import annotations

import math

from strop.ir import dims
from strop.ir.dims import Atom, Bounds, Call, Dim, Expr, Terms
from strop.ir.graph import Guard


def _normalised(dim: Expr) -> tuple[Expr, int]:
    """The formula without its constant and the common factor of its terms, and that factor."""
    factor = math.gcd(*dim.terms.values())
    return Expr(Terms({monomial: n // factor for monomial, n in dim.terms.items()}), 0), factor


class Facts:
    def __init__(self, outer: Facts | None = None) -> None:
        self._least: dict[Expr, int] = dict(outer._least) if outer else {}  # of normalised formulas
        self._bounds: dict[Atom, Bounds] = {}
        self._simplified: dict[Atom, Dim] = {}
        self._equal: dict[tuple[Dim, Dim], bool] = {}

    def learn(self, guard: Guard) -> None:
        dim = self.simplified(guard.dim)
        self._not_negative(dim)
        if guard.exact:
            self._not_negative(-dim)

    def _not_negative(self, dim: Dim) -> None:
        if isinstance(dim, int) or self.bounds(dim)[0] >= 0:
            return
        formula, factor = _normalised(dim)
        self._least[formula] = least = -(dim.constant // factor)
        self._bounds.clear()
        self._simplified.clear()
        self._equal.clear()
        if isinstance(call := formula.atom, Call):
            self._operands_reach(call, 1, least)
        elif isinstance(negated := -formula, Expr) and isinstance(call := negated.atom, Call):
            self._operands_reach(call, -1, least)

    def _operands_reach(self, call: Call, sign: int, least: int) -> None:
        """Learns what sign × call ≥ least says about the call's operands."""
        if call.kind == "floordiv":
            if isinstance(divisor := call.b, int):
                self._not_negative(sign * call.a - least * divisor + (divisor - 1 if sign < 0 else 0))
            return
        holds_for_both = (call.kind == "min") == (sign > 0)
        for one, other in ((call.a, call.b), (call.b, call.a)):
            if holds_for_both or self.bounds(sign * other)[1] < least:
                self._not_negative(sign * one - least)

    def bounds(self, dim: Dim) -> Bounds:
        low, high = dims.bounds(dim, self._atom_bounds)
        if isinstance(dim, int):
            return low, high
        formula, factor = _normalised(dim)
        least, most = self._promised(formula)
        return max(low, least * factor + dim.constant), min(high, most * factor + dim.constant)

    def _promised(self, formula: Expr) -> Bounds:
        negated = Expr(Terms({monomial: -n for monomial, n in formula.terms.items()}), 0)
        return self._least.get(formula, -math.inf), -self._least.get(negated, -math.inf)

    def _atom_bounds(self, atom: Atom) -> Bounds:
        if atom not in self._bounds:
            ranges = [(atom.low, atom.high), self._promised(atom.dim)]
            if isinstance(atom, Call):
                ranges.append(dims.call_bounds(atom.kind, self.bounds(atom.a), self.bounds(atom.b)))
            self._bounds[atom] = max(low for low, _ in ranges), min(high for _, high in ranges)
        return self._bounds[atom]

    def at_least(self, a: Dim, b: Dim) -> bool:
        """Whether a ≥ b can be proved."""
        return dims.at_least(a, b, bounds=self.bounds)

    def equal(self, a: Dim, b: Dim) -> bool:
        if (known := self._equal.get((a, b))) is None:
            gap = self.simplified(a - b)
            known = self._equal[a, b] = self.at_least(gap, 0) and self.at_least(0, gap)
        return known

    def simplified(self, dim: Dim) -> Dim:
        """Without the minima and maxima whose outcome is promised."""
        if isinstance(dim, int) or not self._least:
            return dim
        if all(self._atom(atom) == atom.dim for monomial in dim.terms for atom in monomial if isinstance(atom, Call)):
            return dim
        terms = (dims.product(map(self._atom, monomial)) * factor for monomial, factor in dim.terms.items())
        return dims.total(terms) + dim.constant

    def _atom(self, atom: Atom) -> Dim:
        if not isinstance(atom, Call):
            return atom.dim
        if atom not in self._simplified:
            self._simplified[atom] = self._call(atom)
        return self._simplified[atom]

    def _call(self, call: Call) -> Dim:
        a, b = self.simplified(call.a), self.simplified(call.b)
        if call.kind == "floordiv":
            return call.dim if (a, b) == (call.a, call.b) else a // b
        for greater, lesser in ((a, b), (b, a)):
            if self.at_least(greater, lesser):
                return greater if call.kind == "max" else lesser
        return dims.maximum(a, b) if call.kind == "max" else dims.minimum(a, b)
