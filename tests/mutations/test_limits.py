"""A file past a limit is refused at little cost, and the error says how to move the limit."""

import time
import tracemalloc

import numpy as np
import pytest

import strop
from strop.files import limits
from strop.ir import dims
from tests.formats.onnx.helpers import Fixed, ints, one_node, parsed
from tests.mutations.bombs import BOMBS, GROWING_FORMULAS, sparse_initializer

_COSTLY = ("GROWTH", "FOLDING", "NODES")


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * (limit in _COSTLY)) for name, (limit, _) in BOMBS.items()]
)
def test_a_bomb_is_refused(name):
    limit, build = BOMBS[name]
    data, start = build(), time.process_time()
    with pytest.raises(strop.ModelError, match=rf"the model: .* over the limit of .* STROP_MAX_{limit} sets the limit"):
        strop.load(data)
    assert time.process_time() - start < 10  # of work, with room for a slow machine: without the limit it takes hours


@pytest.mark.parametrize("name", GROWING_FORMULAS)
def test_a_growing_formula_is_cut_short(name):
    graph = strop.load(GROWING_FORMULAS[name]())
    assert max(dims.length(dim) for node in graph.nodes for dim in node.op.dims()) <= dims.LONGEST_FORMULA


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name, (limit, _) in BOMBS.items() if limit == "FOLDING"])
def test_refusing_takes_little_memory(name):
    data = BOMBS[name][1]()
    tracemalloc.start()
    try:
        with pytest.raises(strop.ModelError):
            strop.load(data)
        assert tracemalloc.get_traced_memory()[1] < 400 << 20
    finally:
        tracemalloc.stop()


def test_a_variable_moves_a_limit(monkeypatch):
    model, _ = one_node("Relu", np.ones((1, 1, 1), "float32"))
    monkeypatch.setenv(limits.RANK.variable, "3")
    assert strop.load(model).outputs[0].shape == (1, 1, 1)
    monkeypatch.setenv(limits.RANK.variable, "2")
    with pytest.raises(strop.ModelError, match="the rank of input 'in0' is 3, over the limit of 2"):
        strop.load(model)
    monkeypatch.setenv(limits.RANK.variable, "many")
    with pytest.raises(strop.InputError, match="STROP_MAX_RANK must be a whole number"):
        strop.load(model)


def test_a_large_constant_within_the_limits_is_left_to_run_time():
    graph = strop.load(one_node("ConstantOfShape", Fixed(ints(1 << 16, 1 << 16)))[0])
    assert graph.outputs[0].shape == (1 << 16, 1 << 16) and graph.results[0].data is None


def test_a_limit_holds_in_a_branch_that_may_never_be_taken():
    text = """g (bool c, float[1] x) => (float[] y) { y = If <then_branch = a () => (float[] p) { p = Relu(x) },
        else_branch = b () => (float[] q) { s = Constant <value = int64[1] {1099511627776}> () q = Expand(x, s) }
    > (c) }"""
    with pytest.raises(strop.ModelError, match="STROP_MAX_TENSOR"):
        strop.load(parsed(text))


def test_a_failed_allocation_is_an_error(monkeypatch):
    monkeypatch.setenv(limits.FOLDING.variable, str(1 << 62))
    monkeypatch.setenv(limits.TENSOR.variable, str(1 << 62))
    with pytest.raises(strop.ModelError, match="the model: there is not enough memory"):
        strop.load(sparse_initializer(1 << 29))
