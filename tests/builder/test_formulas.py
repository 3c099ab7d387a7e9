"""The formulas for sizes stay short, however deep a network is."""

import itertools
import random

import numpy as np
import pytest

import strop
from strop.ir import dims
from strop.ir.facts import Facts
from strop.ir.graph import Guard
from strop.ops.base import Rules

A, B = dims.Symbol("a"), dims.Symbol("b")
POINTS = [dict(zip((A, B), point, strict=True)) for point in itertools.product(range(9), repeat=2)]


def formula(rng, depth):
    if not depth:
        return rng.choice([A.dim, B.dim, A.dim - rng.randint(0, 5), rng.randint(-2, 6)])
    x, y = formula(rng, depth - 1), formula(rng, rng.randrange(depth))
    return rng.choice([x + y, x - y, x * y, 2 * x, x // rng.randint(2, 4), x // y if y else x, *extremes(x, y)])


def extremes(x, y):
    return dims.minimum(x, y), dims.maximum(x, y), dims.differs(x, y)


@pytest.mark.parametrize("seed", range(6))
def test_what_follows_from_facts_holds_wherever_they_do(seed):
    rng, shortened = random.Random(seed), 0
    for _ in range(60):
        facts, points, parts = Facts(), POINTS, [formula(rng, rng.randint(1, 3)) for _ in range(3)]
        for part in parts:
            guard = Guard(part, rng.random() < 0.25, "", "")
            if kept := [point for point in points if guard.holds(dims.evaluate(part, point))]:
                facts.learn(guard)
                points = kept
        for dim in [formula(rng, 3), *extremes(*parts[:2]), *extremes(parts[2], rng.randint(-1, 1))]:
            simple, (low, high) = facts.simplified(dim), facts.bounds(dim)
            shortened += dims.length(simple) < dims.length(dim)
            for point in points:
                assert low <= dims.evaluate(dim, point) == dims.evaluate(simple, point) <= high
    assert shortened > 30


@pytest.mark.parametrize("seed", range(3))
def test_sizes_broadcast_as_in_numpy(seed):
    rng = random.Random(seed)
    for _ in range(100):
        sizes, rules = [dims.maximum(formula(rng, rng.randint(0, 2)), rng.randint(0, 1)) for _ in range(2)], Rules()
        try:
            (result,) = rules.broadcast(*([size] for size in sizes))
        except strop.ModelError:
            result = None
        for point in POINTS:
            x, y = (dims.evaluate(size, point) for size in sizes)
            passes = result is not None and all(g.holds(dims.evaluate(g.dim, point)) for g in rules.guards)
            assert passes == (x == y or 1 in (x, y))
            assert not passes or (dims.evaluate(result, point),) == np.broadcast_shapes(x, y)


def test_a_slice_after_a_convolution_needs_no_maximum():
    b = strop.GraphBuilder()
    x = b.conv(b.input("x", [1, 1, "samples"]), np.ones((1, 1, 400), np.float32), stride=320)
    for _ in range(30):
        x = x + b.pad(x, [0, 0, 1], [0, 0, 0])[:, :, :-1]
    b.output("y", x)
    assert b.graph().outputs[0].shape == (1, 1, "((samples + 240)//320) - 1")


def tangled(layers):
    """Nothing here simplifies: each size has the last one in it several times."""
    b = strop.GraphBuilder()
    x = b.input("x", ["n"])
    for i in range(layers):
        x = b.concat([x[1 + i % 3 :: 2], x[:-2:3], x[-7:]])
    b.output("y", x)
    return b.graph()


def test_a_formula_that_keeps_growing_gets_names(backend):
    shallow, deep = tangled(20), tangled(200)
    assert len(deep.nodes) < 12 * len(shallow.nodes)
    lengths = [dims.length(x.shape[0]) for node in deep.nodes for x in node.outputs if x.rank]
    assert max(lengths) < 10 * dims.LONGEST_FORMULA
    assert len(str(deep.outputs[0])) < 100
    session = strop.Session(tangled(12), backend=backend, cache=False)
    for length in (0, 1, 5, 300):
        want = x = np.arange(length, dtype=np.float32)
        for i in range(12):
            want = np.concatenate([want[1 + i % 3 :: 2], want[:-2:3], want[-7:]])
        np.testing.assert_array_equal(session(x), want)


def test_cost_models_expect_enough_samples_to_leave_many_frames():
    b = strop.GraphBuilder()
    x = b.conv(b.input("x", ["batch", 1, "samples"]), np.ones((1, 1, 400), np.float32), stride=320)
    b.output("y", x)
    assert [dims.typical(size) for size in b.graph().results[0].shape] == [1, 1, 204]


def test_cost_models_expect_elements_between_two_ends_from_data():
    b = strop.GraphBuilder()
    start, stop = b.dims(b.input("ends", [2], np.int64))
    assert dims.typical(b.input("x", [768])[start:stop].shape[0]) > 64
