"""Random graphs give the same results before and after the passes, and as native code."""

import random
from collections import defaultdict
from functools import partial

import numpy as np
import pytest

import strop
from strop import InputError
from strop.ir.structure import without_dead_code
from strop.passes import defined_arithmetic, integer_forms, lower, optimize
from tests.campaigns import seeds
from tests.passes.helpers import apply, assert_same, feeds_for, interpret
from tests.passes.random_graphs import FloatMaker, QuantizedMaker


def cases(maker_type, batch, steps):
    for seed in batch:
        maker = maker_type(seed)
        graph = maker.graph(steps)
        print(f"seed {seed}")
        yield graph, feeds_for(graph, maker.sizes, seed)


def natively(graph, feeds):
    return list(strop.Session(graph, cache=False).run(feeds).values())


@seeds(200, 3000, batch=100)
def test_float_graphs_keep_their_values(batch):
    for graph, feeds in cases(FloatMaker, batch, 14):
        wanted = interpret(graph, feeds)
        for passes in ([lower], [integer_forms, optimize], [optimize, lower]):
            assert_same(interpret(apply(graph, *passes), feeds), wanted, tolerance=1e-4)


@seeds(50, 1000, batch=50)
def test_other_sizes_are_taken_or_refused_as_before(batch):
    compared = 0
    for graph, _ in cases(FloatMaker, batch, 10):
        after, sizes = apply(graph, optimize, lower), random.Random(len(graph.nodes))
        for _ in range(4 * bool(graph.symbols)):
            feeds = feeds_for(graph, defaultdict(partial(sizes.choice, [0, 1, 1, 2, 5])))
            try:
                wanted = interpret(without_dead_code(graph), feeds)
            except InputError:
                with pytest.raises(InputError):
                    interpret(after, feeds)
            else:
                got = interpret(after, feeds)
                if all(np.isfinite(y).all() for y in wanted):  # the mean of nothing spreads through any zero weight
                    assert_same(got, wanted, tolerance=1e-4)
                    compared += 1
    assert compared > len(batch) / 4


@seeds(200, 2000, batch=100)
def test_an_integer_form_is_within_one_step(batch):
    for graph, feeds in cases(QuantizedMaker, batch, 1):
        assert_same(interpret(apply(graph, integer_forms), feeds), interpret(graph, feeds), steps=1)


@seeds(100, 1500, batch=100)
def test_integer_forms_keep_every_bit(batch):
    for graph, feeds in cases(QuantizedMaker, batch, 7):
        graph = apply(graph, integer_forms)
        assert_same(interpret(apply(graph, optimize, lower), feeds), interpret(graph, feeds))


@seeds(20, 400, batch=20)
def test_native_float_graphs(batch):
    for graph, feeds in cases(FloatMaker, batch, 14):
        assert_same(natively(graph, feeds), interpret(defined_arithmetic(graph), feeds), tolerance=1e-4)


@seeds(10, 200, batch=10)
def test_native_quantized_graphs(batch):
    for graph, feeds in cases(QuantizedMaker, batch, 7):
        assert_same(natively(graph, feeds), interpret(integer_forms(graph), feeds))
