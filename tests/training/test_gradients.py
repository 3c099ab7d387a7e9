"""Gradients against finite differences in float64, and the compiled ones against the reference interpreter's."""

import numpy as np
import pytest

import strop
from strop.ops import elementwise
from strop.ops.base import FLOAT
from strop.ops.spatial import Window
from strop.passes.gradients.engine import RULES
from tests.campaigns import seeds
from tests.training.cases import CASES, Case, assert_close, convolution, random_graph, target_for


def gradients(graph, feeds, target, backend="reference", **options):
    return strop.Trainer(graph, loss="mse", backend=backend, **options).gradients(feeds, target)


def test_every_float_function_has_a_rule_and_a_case():
    functions = {name for name, f in elementwise.FUNCTIONS.items() if set(FLOAT) <= set(f.accepts) and not f.predicate}
    assert functions <= RULES.keys() & CASES.keys()


@pytest.mark.parametrize("name", [name for name, case in CASES.items() if not case.ties])
def test_the_slope_in_any_direction_is_that_of_finite_differences(name):
    case, random = CASES[name], np.random.default_rng(1)
    weights = case.weights()
    graph, feeds = case.graph(weights, "float64")
    target = target_for(graph, feeds)
    found = gradients(graph, feeds, target)

    def loss(i, change):
        moved, _ = case.graph([x + change * (i == j) if i == j else x for j, x in enumerate(weights)], "float64")
        return np.mean((strop.Session(moved, backend="reference").run(feeds)["y"] - target) ** 2)

    for i, x in enumerate(weights):
        change = random.standard_normal(x.shape) * 1e-6
        slope = (loss(i, change) - loss(i, -change)) / 2e-6
        assert np.sum(found[f"w{i}"] * change) / 1e-6 == pytest.approx(slope, rel=1e-5, abs=1e-7)


def native_agrees(graph, feeds, target):
    expected = gradients(graph, feeds, target)
    assert_close(gradients(graph, feeds, target, "native", threads=2), expected, 2e-4)


@seeds(8, 1000)
def test_random_graphs_compile(seed):
    native_agrees(*random_graph(seed))


@seeds(6, 600)
def test_the_kernels_for_weights(seed, monkeypatch):
    """Sizes on both sides of the blocks, in the tilings of several CPUs."""
    random = np.random.default_rng(seed)

    def pick(*choices):
        return choices[random.integers(len(choices))]

    monkeypatch.setenv("STROP_TARGET", "portable-" + pick("avx2", "avx2", "avx512", "neon"))
    inputs, outputs = pick(3, 8, 20, 67, 200), pick(1, 5, 16, 40, 210)
    image = (pick("n", 2), pick(5, 14, 30), pick(9, 16))
    windows = [Window(size := pick(1, 2, 3), pick(1, 2), pick(1, 1, 2), pick(0, size - 1), pick(0, 1)) for _ in "yx"]
    sizes, groups = [w.size for w in windows], pick(1, 1, 2)
    cases = [
        convolution((*image, inputs * groups), (*sizes, inputs, outputs * groups), *windows, groups=groups),
        convolution((*image, inputs), (*sizes, 1, inputs * groups), *windows, groups=inputs),
        convolution((*image, 48), (3, 3, 48, pick(40, 72)), *[Window(3, 1, 1, pick(0, 1), 1) for _ in "yx"]),
        Case(lambda b, x, w: x @ w, (*image, inputs + 16), (inputs + 16, outputs + 16)),
        Case(lambda b, x, w: x @ w, (3, 300, inputs + 16), (3, inputs + 16, outputs + 16)),
    ]
    case = cases[seed % len(cases)]
    graph, feeds = case.graph(case.weights(), "float32")
    native_agrees(graph, feeds, target_for(graph, feeds))
