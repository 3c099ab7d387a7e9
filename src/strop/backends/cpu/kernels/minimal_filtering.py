"""The matrices of Winograd's minimal filtering: y = Aᵀ[(GwGᵀ) ⊙ (BᵀdB)]A.

They evaluate polynomials at 0, at infinity, and at pairs of `points` ±p, which share most of their work. Each pair
makes a tile two results wider.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import TypeAlias

import numpy as np

from strop.backends.cpu.codegen.vectors import Vec
from strop.ir.types import Array

Points: TypeAlias = tuple[float, ...]


def roots_of(points: Points) -> list[float]:
    return [0.0, *(sign * p for p in points for sign in (1, -1))]


def weight_divisors(points: Points) -> Array:
    """What each row of `weight_powers` is divided by, to give G."""
    roots = roots_of(points)
    return np.array([*(np.prod([r - other for other in roots if other != r]) for r in roots), 1])


def weight_powers(points: Points) -> Array:
    return np.array([*([1, r, r * r] for r in roots_of(points)), [0, 0, 1]])


def weight_matrix(points: Points) -> Array:
    """G, which is [tile + 2, 3]."""
    return np.asarray(weight_powers(points) / weight_divisors(points)[:, None])


def weighted(factors: Iterable[float], values: Iterable[Vec]) -> Vec:
    """Σ factor × value. A factor of 0 costs nothing, and one of 1 no multiplication."""
    terms = [(_plain(factor), x) for factor, x in zip(factors, values, strict=False) if factor]
    (factor, first), *others = sorted(terms, key=lambda term: term[0] != 1)
    total = first if factor == 1 else first * factor
    for factor, x in others:
        if factor == 1:
            total += x
        elif factor == -1:
            total -= x
        else:
            total = x.multiply_add(factor, total)
    return total


def _plain(factor: float) -> float:
    """A whole number as an int, so that it can multiply integers too."""
    return int(factor) if factor == int(factor) else float(factor)


def _polynomial(roots: Sequence[float]) -> Array:
    """Its coefficients, from the constant up."""
    return np.poly(roots)[::-1]


def input_matrix(points: Points) -> Array:
    """Bᵀ. Each row is the polynomial whose roots are all the other points."""
    roots = roots_of(points)
    rows = [np.append(_polynomial([other for other in roots if other != r]), 0) for r in roots]
    return np.array([*rows, _polynomial(roots)])


def input_transform(points: Points, d: Sequence[Vec]) -> list[Vec]:
    """Bᵀd for one line of a tile."""
    roots = roots_of(points)
    results = [weighted(_polynomial(roots[1:]), d)]
    for p in points:
        others = _polynomial([r for r in roots if abs(r) != p])
        odd, even = weighted(others, d), weighted(others, d[1:])
        results += [weighted([1, sign * p], [even, odd]) for sign in (1, -1)]
    return [*results, weighted(_polynomial(roots), d)]


def output_transform(points: Points, m: Sequence[Vec]) -> list[Vec]:
    """Aᵀm: the results for one line of products."""
    pairs, tile = list(zip(m[1:-1:2], m[2:-1:2], strict=True)), 2 * len(points)
    by_parity = [a + b for a, b in pairs], [a - b for a, b in pairs]
    return [
        weighted([i == 0, i == tile - 1, *(p**i for p in points)], [m[0], m[-1], *by_parity[i % 2]])
        for i in range(tile)
    ]
