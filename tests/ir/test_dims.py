"""Random expressions, built once from symbols and once from plain integers. The two must always agree."""

import itertools
import math
import operator
import pickle
import random

import numpy as np
import pytest

from strop.ir import dims
from strop.ir.dims import Symbol
from strop.ir.types import I64
from tests.backends.cpu.codegen.harness import NATIVE, Job, execute
from tests.campaigns import seeds

RANGES = [(0, 1), (0, 3), (0, 7), (1, 4), (2, 2), (-3, 3), (-8, -1), (-1, 0), (5, 40), (0, dims.MAX_SIZE)]
RANGES += [(1, math.inf), (-math.inf, 2), (-math.inf, math.inf)]
CONSTANTS = [-12, -4, -3, -2, -1, 0, 1, 1, 2, 2, 3, 4, 4, 5, 6, 8, 12, 16, 24]

# A name, what it does to Dims, and what it does to integers.
OPERATIONS = {
    "+": (operator.add, operator.add),
    "-": (operator.sub, operator.sub),
    "*": (operator.mul, operator.mul),
    "//": (dims.floordiv, operator.floordiv),
    "%": (lambda a, b: a - b * dims.floordiv(a, b) if isinstance(a + b, int) else a % b, operator.mod),
    "min": (dims.minimum, min),
    "max": (dims.maximum, max),
    "!=": (dims.differs, lambda a, b: int(a != b)),
}


in_many_worlds = seeds(400, 12000, batch=3000)


@pytest.fixture
def worlds(batch):
    return map(World, batch)


class World:
    """A few symbols, points to try them at, and trees over them. A tree is a symbol, an integer or (name, a, b)."""

    def __init__(self, seed):
        self.rng = rng = random.Random(seed)
        self.symbols = [Symbol(name, *rng.choice(RANGES)) for name in "xyz"]
        self.points = [{s: self._value(s) for s in self.symbols} for _ in range(24)]
        self.trees = [*self.symbols]

    def _value(self, symbol):
        reach = self.rng.choice([5, 50])
        low, high = max(symbol.low, -reach), min(symbol.high, reach)
        return self.rng.choice([low, high, self.rng.randint(low, high), self.rng.randint(low, high)])

    def tree(self, depth=3):
        """Earlier trees come back, and sums are like flattened indices, because that is what simplifies."""
        rng, kind = self.rng, self.rng.random()
        if not depth or kind < 0.15:
            return rng.choice(self.trees if kind < 0.15 else self.symbols)
        a, constant = self.tree(depth - 1), rng.choice(CONSTANTS)
        if kind < 0.35:
            tree = ("+", ("*", a, constant), ("+", self.tree(depth - 1), rng.choice([0, *CONSTANTS])))
        elif kind < 0.55:
            tree = (rng.choice(["//", "//", "%"]), a, constant or 2)
        elif kind < 0.6:
            b = self.tree(depth - 1)
            tree = ("//", ("+", ("*", a, b), rng.choice([0, b, constant])), b)
        else:
            tree = (rng.choice(list(OPERATIONS)), *rng.sample([a, rng.choice([constant, self.tree(depth - 1)])], 2))
        if depth < 3:
            self.trees.append(tree)
        return tree

    def values(self, *trees):
        """Each point, and the trees' values there. A point where one divides by zero is left out."""
        for point in self.points:
            try:
                yield point, *(plain(tree, point) for tree in trees)
            except ZeroDivisionError:
                continue


def symbolic(tree):
    if isinstance(tree, tuple):
        return OPERATIONS[tree[0]][0](symbolic(tree[1]), symbolic(tree[2]))
    return tree.dim if isinstance(tree, Symbol) else tree


def plain(tree, point):
    if isinstance(tree, tuple):
        return OPERATIONS[tree[0]][1](plain(tree[1], point), plain(tree[2], point))
    return point.get(tree, tree)


def replaced(tree, trees):
    return (tree[0], *(replaced(x, trees) for x in tree[1:])) if isinstance(tree, tuple) else trees.get(tree, tree)


@in_many_worlds
def test_simplification_keeps_values_and_bounds_hold_them(worlds):
    for world in worlds:
        for tree in [world.tree() for _ in range(3)]:
            dim = symbolic(tree)
            low, high = dims.bounds(dim)
            for point, value in world.values(tree):
                assert dims.evaluate(dim, point) == value, (tree, dim, point)
            for point in world.points:  # zero divisors too
                assert low <= dims.evaluate(dim, point) <= high, (tree, dim, point)


@in_many_worlds
def test_at_least_proves_nothing_false(worlds):
    """The claim is always one more than the least gap that was seen, which is the nearest false one."""
    tight = 0
    for world in worlds:
        for _ in range(4):
            a = world.tree()
            b = world.rng.choice([0, world.tree(2), *world.trees[-3:]])
            if gaps := [x - y for _, x, y in world.values(a, b)]:
                assert not dims.at_least(symbolic(a), symbolic(b) + min(gaps) + 1, 5), (a, b)
                assert not dims.at_least(symbolic(b) + max(gaps) - 1, symbolic(a), 5), (a, b)
                tight += dims.at_least(symbolic(a), symbolic(b) + min(gaps))
    assert tight > 300


@in_many_worlds
def test_substituting_expressions_keeps_values(worlds):
    for world in worlds:
        tree, symbol = world.tree(), world.rng.choice(world.symbols)
        inner = world.tree(2)  # a symbol may only stand for what lies in its range
        inner = inner if math.isinf(symbol.low) else ("max", inner, symbol.low)
        inner = inner if math.isinf(symbol.high) else ("min", inner, symbol.high)
        dim = dims.substitute(symbolic(tree), {symbol: symbolic(inner)})
        for point, value, _ in world.values(replaced(tree, {symbol: inner}), inner):
            assert dims.evaluate(dim, point) == value, (tree, symbol, inner, point)


@in_many_worlds
def test_a_coefficient_is_the_growth_with_each_step(worlds):
    steady = 0
    for world in worlds:
        dim = symbolic(world.tree(2))
        for symbol in dims.symbols(dim):
            if (step := dims.coefficient(dim, symbol)) is not None:
                steady += 1
                assert symbol not in dims.symbols(step)
                assert dims.substitute(dim, {symbol: 0}) + step * symbol.dim == dim
                for point in world.points[:4]:
                    growth = dims.evaluate(dim, {**point, symbol: point[symbol] + 1}) - dims.evaluate(dim, point)
                    assert dims.evaluate(step, point) == growth, (dim, symbol, point)
    assert steady > 50


@in_many_worlds
def test_pickling_keeps_values_and_identity(worlds):
    for world in worlds:
        a, b = symbolic(tree := world.tree()), symbolic(world.tree())
        # The symbols come back in another order, which is what the terms are sorted by.
        a_copy, b_copy, both, symbols = pickle.loads(pickle.dumps((a, b, a * b + a, world.symbols)))
        assert both == a_copy * b_copy + a_copy and hash(both) == hash(a_copy * b_copy + a_copy)
        assert dims.bounds(a_copy) == dims.bounds(a)
        for point, value in world.values(tree):
            assert dims.evaluate(a_copy, dict(zip(symbols, point.values(), strict=True))) == value


@in_many_worlds
def test_the_printed_form_is_python_with_the_same_value(worlds):
    for world in worlds:
        dim = symbolic(tree := world.tree())
        for point, value in itertools.islice(world.values(tree), 2):
            assert eval(repr(dim), {s.name: x for s, x in point.items()}) == value, (tree, dim, point)


@in_many_worlds
def test_generated_code_agrees(worlds):
    def case(world, lanes):
        dim, count = symbolic(world.tree()), len(world.points)

        def body(f, columns, result):
            for i in f.range(0, count, lanes):
                at = i + f.lane(lanes)
                f.values.update({s: columns[at + k * count] for k, s in enumerate(world.symbols)})
                result[at] = f.index(dim)

        columns = np.array([[point[s] for point in world.points] for s in world.symbols], I64)
        return Job(body, [columns, np.zeros(count, I64)]), dim, [dims.evaluate(dim, point) for point in world.points]

    cases = [case(world, 1 if number % 4 else 3) for number, world in enumerate(worlds)]
    for (_, dim, wanted), got in zip(cases, execute(NATIVE[0], [job for job, _, _ in cases]), strict=True):
        assert max(map(abs, wanted)) > 2**40 or got.tolist() == wanted, dim


def test_quotients_of_linear_forms_exhaustively():
    """The shape of every split index: (a x + b y + c) // d, with y short enough that it may be dropped."""
    x = Symbol("x", -math.inf, math.inf)
    for y in (Symbol("y", 0, 1), Symbol("y", -1, 2)):
        for a, b, c, d in itertools.product([-6, -4, 2, 3, 8], [-2, -1, 1, 2, 4], range(-4, 5), [-4, 2, 4, 6, 12]):
            dim = dims.floordiv(a * x.dim + b * y.dim + c, d)
            for i, j in itertools.product(range(-3, 3), range(y.low, y.high + 1)):
                assert dims.evaluate(dim, {x: i, y: j}) == (a * i + b * j + c) // d, (a, b, c, d, dim)


def test_splitting_an_index_and_joining_it_cancels():
    rng, n, m = random.Random(0), Symbol("n", 1), Symbol("m", 1)
    position = Symbol("position")
    for _ in range(100):
        shape = [*rng.choices([1, 2, 3, n.dim, m.dim, n.dim + 1], k=rng.randint(0, 3)), rng.choice([2, n.dim])]
        index = dims.unflatten(position.dim, shape)
        assert dims.flatten(index, shape) == position.dim
        sizes = [dims.evaluate(size, {n: 3, m: 2}) for size in shape]
        at = rng.randrange(math.prod(sizes))
        assert tuple(dims.evaluate(i, {n: 3, m: 2, position: at}) for i in index) == np.unravel_index(at, sizes)


def test_what_shape_rules_rely_on_simplifies():
    n, m, i = Symbol("n").dim, Symbol("m").dim, Symbol("i", 0, 7).dim
    assert (8 * n + i) // 8 == n and (8 * n + i) % 8 == i and (8 * n + i) // 16 == n // 2
    assert n // 2 // 3 == n // 6 and dims.ceildiv(dims.ceildiv(n, 2), 2) == dims.ceildiv(n, 4)
    assert (n * n - m * m) // (n + m) == n - m and 6 * n * m // (2 * m) == 3 * n
    assert dims.minimum(n, m) == dims.minimum(m, n) and dims.maximum(dims.minimum(n, m), n) == n
    assert dims.at_least(dims.round_up(n, 8), n) and dims.at_least(7, n % 8) and dims.differs(2 * n, 2 * m + 1) == 1


def test_a_zero_divisor_gives_zero():
    n = Symbol("n")
    assert dims.floordiv(n.dim, 0) == 0 and dims.evaluate(7 // n.dim, {n: 0}) == 0
