"""Chooses each next token from the logits.

The steps are in transformers' order: the repetition penalty, the temperature, top-k, top-p and min-p. Nothing sorts the
vocabulary, and with top-k it is read only once. Arrays' methods are used, since NumPy's functions take longer to call
than the work on 50 numbers does.
"""

import math
import random
from collections.abc import Iterable
from dataclasses import dataclass
from numbers import Integral, Real

import numpy as np

from strop.errors import InputError, ModelError
from strop.ir.types import Array

_COLDEST = 1e-6  # a lower temperature counts as 0
_GROUP = 48
_BLOCK = 512


def check_number(name: str, value: object, low: float, high: float = math.inf, *, whole: bool = False) -> None:
    fits = isinstance(value, Integral if whole else Real) and not isinstance(value, bool)
    if not (fits and low <= value <= high):  # type: ignore[operator]
        bounds = f" from {low:g} to {high:g}" if high < math.inf else f" of at least {low:g}" * (low > -math.inf)
        raise InputError(f"{name} must be a {'whole ' * whole}number{bounds}, got {value!r:.50}")


@dataclass(frozen=True)
class Sampling:
    """The defaults are for what neither the caller nor the model sets."""

    temperature: float = 0.7
    top_k: int = 50
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    seed: int | None = None

    def __post_init__(self) -> None:
        check_number("temperature", self.temperature, 0, 1000)
        check_number("top_k", self.top_k, 0, whole=True)
        check_number("top_p", self.top_p, 0, 1)
        check_number("min_p", self.min_p, 0, 1)
        check_number("repetition_penalty", self.repetition_penalty, 0.001, 1000)
        if self.seed is not None:
            check_number("seed", self.seed, -math.inf, whole=True)


class Sampler:
    """The choices of one reply. The repetition penalty counts the prompt's tokens too."""

    def __init__(self, settings: Sampling, prompt: Iterable[int] = ()) -> None:
        self._settings = settings
        self._random = random.Random(None if settings.seed is None else int(settings.seed) % 2**64)
        self._seen = set(prompt) if settings.repetition_penalty != 1 else set()
        self._seen_array = np.fromiter(self._seen, np.intp)

    def choose(self, logits: Array) -> int:
        tokens, weights = self.weights(logits)
        index = _draw(weights, self._random.random())
        token = index if tokens is None else int(tokens[index])
        if self._settings.repetition_penalty != 1 and token not in self._seen:
            self._seen.add(token)
            self._seen_array = np.append(self._seen_array, token)
        return token

    def weights(self, logits: Array) -> tuple[Array | None, Array]:
        """The tokens that may come next, or None for all, and numbers in proportion to their probabilities."""
        settings, logits, tokens = self._settings, self._penalized(logits), None
        if settings.temperature >= _COLDEST and 0 < settings.top_k < len(logits):
            tokens = _top(logits, settings.top_k)
            logits = logits[tokens]
        best = logits.argmax()  # the first NaN, if there is one
        highest = logits[best]
        if not math.isfinite(highest):
            raise ModelError(f"the model gave {highest} as a logit, so its weights are probably damaged")
        if settings.temperature < _COLDEST:
            return np.array([best]), np.ones(1)

        if tokens is None and settings.min_p and settings.top_p == 1:  # top-p would need the sum over all tokens
            (tokens,) = (logits >= highest + settings.temperature * math.log(settings.min_p)).nonzero()
            logits = logits[tokens]
        with np.errstate(over="ignore", under="ignore"):
            weights = logits - highest
            weights *= 1 / settings.temperature
            np.exp(weights, out=weights)

        least = max(settings.min_p, _least_of_nucleus(weights, settings.top_p))  # the best token weighs 1
        if not least:
            return tokens, weights
        (kept,) = (weights >= least).nonzero()
        return (kept if tokens is None else tokens[kept]), weights[kept]

    def _penalized(self, logits: Array) -> Array:
        if not self._seen:
            return logits
        penalty, seen, logits = self._settings.repetition_penalty, logits[self._seen_array], logits.copy()
        logits[self._seen_array] = np.where(seen < 0, seen * penalty, seen / penalty)
        return logits


def _top(logits: Array, count: int) -> Array:
    """The tokens with the `count` highest logits, in the vocabulary's order. A NaN counts as highest."""
    groups = len(logits) // _GROUP
    if groups < 2 * count:
        tokens = logits.argpartition(-count)[-count:]
    else:
        # They all lie in the `count` groups with the highest maxima, or after the last whole group.
        end = groups * _GROUP
        best_groups = logits[:end].reshape(_GROUP, groups).max(axis=0).argpartition(-count)[-count:]
        members = np.arange(0, end, groups)[:, None] + best_groups
        near = np.concatenate([members.ravel(), np.arange(end, len(logits))])
        tokens = near[logits[near].argpartition(-count)[-count:]]
    tokens.sort()  # so that a seed chooses the same on every CPU
    return tokens


def _least_of_nucleus(weights: Array, share: float) -> float:
    """The least weight among the fewest tokens that have this share of the total."""
    if share == 1:
        return 0.0
    total = float(weights.sum())
    negligible = min(1.0, (1 - share) * total / len(weights))  # all below it together have under 1 - share
    rising = weights[(weights >= negligible).nonzero()]
    rising.sort()
    last = rising[::-1].astype(np.float64).cumsum().searchsorted(share * total)
    return float(rising[max(len(rising) - 1 - int(last), 0)])


def _draw(weights: Array, fraction: float) -> int:
    """The index at which the running sum passes this fraction of the total."""
    if len(weights) <= _BLOCK:
        return _passing(weights, fraction)[0]
    # A running sum is slow, so find the block first.
    block, fraction = _passing(np.add.reduceat(weights, np.arange(0, len(weights), _BLOCK)), fraction)
    return block * _BLOCK + _passing(weights[block * _BLOCK : (block + 1) * _BLOCK], fraction)[0]


def _passing(weights: Array, fraction: float) -> tuple[int, float]:
    """The index, and how far into its weight the fraction lies."""
    sums = weights.astype(np.float64).cumsum()
    point = min(fraction * sums[-1], math.nextafter(sums[-1], 0))
    index = int(sums.searchsorted(point, side="right"))
    before = sums[index - 1] if index else 0.0
    return index, float((point - before) / weights[index])
