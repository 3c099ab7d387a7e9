"""The distributions of random operators."""

import math

import numpy as np
import pytest

import strop
from tests.formats.onnx.helpers import Fixed, floats, one_node

COUNT = 40_000
LIKE = np.zeros(COUNT, np.float32)


def draw(backend, op, *operands, **attributes):
    model, feeds = one_node(op, *operands, **attributes)
    return list(strop.Session(model, backend=backend, seed=1).run(feeds).values())


def assert_distributed(sample, cdf):
    """Kolmogorov and Smirnov's test at the 0.1% level, and no correlation between neighbours."""
    assert np.abs(cdf(np.sort(sample)) - (np.arange(COUNT) + 0.5) / COUNT).max() < 1.95 / math.sqrt(COUNT)
    assert abs(np.corrcoef(sample[1:], sample[:-1])[0, 1]) < 4 / math.sqrt(COUNT)


def assert_frequent(hits, probability):
    assert abs(hits.mean() - probability) <= 4 * math.sqrt(probability * (1 - probability) / hits.size)


@pytest.mark.parametrize(("op", "operands", "extra"), [("", [], {"shape": [COUNT]}), ("Like", [LIKE], {"dtype": 11})])
def test_uniform_and_normal(op, operands, extra, backend):
    (uniform,) = draw(backend, "RandomUniform" + op, *operands, low=-1.0, high=3.0, **extra)
    (normal,) = draw(backend, "RandomNormal" + op, *operands, mean=5.0, scale=2.0, **extra)
    assert uniform.dtype == normal.dtype == (np.float64 if operands else np.float32)
    assert_distributed(uniform, lambda x: (x + 1) / 4)
    assert_distributed(normal, np.vectorize(lambda x: (1 + math.erf((x - 5) / 2 / math.sqrt(2))) / 2))


def test_bernoulli(backend):
    chances = floats(0, 0.2, 0.9, 1)
    (sample,) = draw(backend, "Bernoulli", LIKE + chances[:, None])
    for row, chance in zip(sample, chances, strict=True):
        assert_frequent(row, chance)


def test_multinomial(backend):
    (sample,) = draw(backend, "Multinomial", floats([0, math.log(3), -np.inf]), sample_size=COUNT)
    assert (sample.dtype, sample.shape) == (np.int32, (1, COUNT))
    for index, chance in enumerate([0.25, 0.75, 0]):
        assert_frequent(sample == index, chance)


def test_dropout_in_training_scales_what_it_keeps(backend):
    y, kept = draw(backend, "Dropout", LIKE + 1, Fixed(np.float32(0.75)), np.True_, outputs=2)
    assert_frequent(kept, 0.25)
    np.testing.assert_array_equal(y, kept * 4)


def test_the_seed_repeats_a_series_of_different_runs(backend):
    model, _ = one_node("RandomUniform", shape=[8])
    first, same, other = (strop.Session(model, backend=backend, seed=seed) for seed in (3, 3, 4))
    series = [first().tolist(), first().tolist()]
    assert series == [same().tolist(), same().tolist()]
    assert series[1] != series[0] != other().tolist()
