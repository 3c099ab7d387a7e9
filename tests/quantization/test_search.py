import itertools

import numpy as np
import pytest

import strop
from strop.builder import GraphBuilder
from tests.quantization.nets import built, floats, inputs, loss, mlp, run, weights, with_choices

SAMPLES = inputs(16, 32, count=4)


def with_a_fragile_layer(b, x):
    """The third layer's input is mostly an offset, which its bias takes away again."""
    for n in range(5):
        w = weights(32, 32, seed=n)
        x = b.dense(b.map("tanh", x) if n != 2 else b.map("abs", x + 200), w, -200 * w.sum(1) * (n == 2))
    return x


@pytest.mark.parametrize("speed", ["reference", pytest.param("native", marks=pytest.mark.slow)])
def test_only_the_worst_layer_stays_float(speed, monkeypatch):
    graph = built(with_a_fragile_layer, "batch", 32)
    assert loss(graph, strop.quantize(graph, SAMPLES), floats(16, 32)) > 0.1
    quantized, choices = with_choices(monkeypatch, graph, iter(SAMPLES), max_error=0.04)
    assert choices == ["int8", "int8", "float", "int8", "int8"]
    assert loss(graph, quantized, floats(16, 32)) < 0.04


@pytest.mark.parametrize(("bound", "floats_kept"), [(1, 0), (0, 3)])
def test_the_ends_of_the_search(bound, floats_kept, monkeypatch):
    assert with_choices(monkeypatch, mlp(), SAMPLES, max_error=bound)[1].count("float") == floats_kept


def test_a_metric_decides_which_layers_matter(monkeypatch):
    b = GraphBuilder(keeps_composites=True)
    x = b.input("x", ["batch", 32])
    for n, name in enumerate("abc"):
        b.output(name, b.dense(x, weights(8, 32, seed=n)))

    def metric(expected, actual):
        return np.abs(expected["b"] - actual["b"]).max()

    assert with_choices(monkeypatch, b.graph(), SAMPLES, metric=metric, max_error=1e-4)[1] == ["int8", "float", "int8"]


def test_a_bound_that_integer_outputs_cannot_keep():
    with pytest.raises(strop.InputError, match=r"the error cannot be 1e-05: it is .* with every layer in floats"):
        strop.quantize(mlp(), SAMPLES, integer_io=True, max_error=1e-5)


@pytest.mark.parametrize(("exclude", "kept"), [("fc1", [1]), (["fc0", "fc2"], [0, 2]), (["fc*"], [0, 1, 2])])
def test_excluded_layers_stay_float(exclude, kept, monkeypatch):
    quantized, choices = with_choices(monkeypatch, mlp(), SAMPLES, exclude=exclude)
    assert [n for n, choice in enumerate(choices) if choice == "float"] == kept
    assert np.allclose(run(quantized, SAMPLES[0]), run(mlp(), SAMPLES[0]), atol=1e-5) == (len(kept) == 3)


def test_a_node_is_excluded_by_its_name_in_the_file(monkeypatch):
    def named(b, x):
        for name in ("/head/[0]", "/head/1"):
            with b.at(f"node 0 {name!r} (Gemm)"):
                x = b.relu(b.dense(x, weights(32, 32)))
        return x

    assert with_choices(monkeypatch, built(named, 16, 32), SAMPLES, exclude="/head/[0]")[1] == ["float", "int8"]


def test_a_metric_that_no_single_layer_moves_still_finds_the_worst(monkeypatch):
    graph, calls = built(with_a_fragile_layer, "batch", 32), itertools.count()

    def metric(expected, actual):
        return next(calls) < len(SAMPLES)  # only the first trial, of all layers at once, fails

    assert with_choices(monkeypatch, graph, SAMPLES, metric=metric, max_error=0)[1].index("float") == 2
