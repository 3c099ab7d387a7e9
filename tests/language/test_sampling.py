"""The sampler against the definitions, written plainly with a full sort in float64."""

import numpy as np
import pytest

from strop import InputError, ModelError
from strop.language.sampling import Sampler, Sampling, _draw


def plain_probabilities(logits, settings, seen=()):
    logits = logits.astype(np.float64)
    for token in set(seen):
        logits[token] *= settings.repetition_penalty if logits[token] < 0 else 1 / settings.repetition_penalty
    order = np.argsort(-logits)[: settings.top_k or None]
    chances = np.exp((logits[order] - logits.max()) / settings.temperature)
    chances /= chances.sum()
    kept = (np.cumsum(chances) - chances <= settings.top_p) & (chances >= settings.min_p * chances[0])
    result = np.zeros(len(logits))
    result[order[kept]] = chances[kept] / chances[kept].sum()
    return result


def probabilities(sampler, logits):
    tokens, weights = sampler.weights(logits)
    result = np.zeros(len(logits))
    result[slice(None) if tokens is None else tokens] = weights / weights.sum(dtype=np.float64)
    return result


@pytest.mark.parametrize("size", [3, 700, 2048, 50_257])
def test_the_distribution_is_that_of_the_definitions(size):
    rng = np.random.default_rng(size)
    for _ in range(60):
        logits = (rng.standard_normal(size) * rng.choice([1, 3, 8])).astype(np.float32)
        logits[-1] = logits.max() + 0.5  # it lies beyond the last whole group
        choices = [0.3, 1, 2], [0, 1, 2, 40, 1500], [0, 0.5, 0.95, 1, 1], [0, 0, 0.05, 1], [1, 1.3, 0.8]
        settings = Sampling(*(values[rng.integers(len(values))] for values in choices))
        seen, before = [*np.argsort(logits)[-2:], *rng.integers(size, size=20)], logits.copy()
        got, expected = probabilities(Sampler(settings, seen), logits), plain_probabilities(logits, settings, seen)
        assert np.abs(got - expected).sum() < 2e-4, settings
        assert (logits == before).all()


@pytest.mark.parametrize("size", [5, 1300])
def test_evenly_spread_fractions_draw_each_index_by_its_weight(size):
    rng = np.random.default_rng(0)
    weights = (rng.random(size) ** 8 * (np.arange(size) % 4 > 0)).astype(np.float32)
    weights[-1] = 0
    fractions = [*np.arange(5000) / 5000, np.nextafter(1, 0)]
    counts = np.bincount([_draw(weights, fraction) for fraction in fractions], minlength=size)
    assert np.abs(counts - 5000 * weights / weights.sum()).max() <= 2
    assert not counts[weights == 0].any()


def test_choices_follow_the_distribution_and_the_seed():
    logits = np.log(np.array([1e-9, 0.6, 0.05, 0.35], np.float32))

    def choices(seed, count=50):
        sampler = Sampler(Sampling(temperature=1, top_k=3, seed=seed))
        return [sampler.choose(logits) for _ in range(count)]

    np.testing.assert_allclose(np.bincount(choices(0, 3000)) / 3000, np.exp(logits), atol=0.03)
    assert choices(1) == choices(1) != choices(-1)
    assert choices(None) != choices(None)


def test_the_penalty_counts_the_prompt_and_each_choice_once():
    sampler = Sampler(Sampling(temperature=0, repetition_penalty=2), prompt=[0, 0])
    assert [sampler.choose(np.array([10, 9, 8, 3], np.float32)) for _ in range(5)] == [1, 2, 0, 0, 0]


@pytest.mark.parametrize("temperature", [0, 1e-300, 1e-6])
@pytest.mark.filterwarnings("error")
def test_a_tiny_temperature_is_greedy(temperature):
    assert Sampler(Sampling(temperature)).choose(np.array([-np.inf, -1e38, 5, 4], np.float32)) == 2


@pytest.mark.parametrize("bad", [np.nan, np.inf])
@pytest.mark.parametrize("settings", [Sampling(), Sampling(0), Sampling(top_k=0)])
def test_a_logit_that_is_no_number_is_an_error(bad, settings):
    logits = np.arange(50_000, dtype=np.float32)
    logits[1234] = bad
    with pytest.raises(ModelError, match="logit"):
        Sampler(settings).choose(logits)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *[("temperature", value) for value in (-1, np.nan, np.inf, "1", True)],
        *[("top_k", -1), ("top_k", 2.5), ("top_p", 1.1), ("min_p", -0.1), ("repetition_penalty", 0), ("seed", 0.5)],
    ],
)
def test_a_bad_setting_is_named(name, value):
    with pytest.raises(InputError, match=f"^{name} must be"):
        Sampling(**{name: value})
