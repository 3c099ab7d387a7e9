"""The frequencies of rotary embeddings, and the ways of scaling them for a longer context."""

import math

import numpy as np

from strop.errors import InputError, ModelError
from strop.ir.types import Array
from strop.language.architecture import Rotary


def plain(base: float, features: int, head_size: int) -> Array:
    """For the first `features` of a head."""
    if features % 2 or not 0 < features <= head_size:
        raise ModelError(f"a rotary embedding cannot turn {features} of a head's {head_size} features in pairs")
    if base <= 1:
        raise ModelError(f"the base of its rotary embedding must be above 1, got {base}")
    return np.asarray(base ** -(np.arange(0, features, 2) / features))


def llama3(frequencies: Array, factor: float, original: int, low: float, high: float) -> Array:
    """Slows the pairs that turn less than `low` times in the `original` context, and none that turn `high` times."""
    turns = original * frequencies / (2 * math.pi)
    if low >= high:
        return np.where(turns < low, frequencies / factor, frequencies)
    return _blend(frequencies, factor, np.interp(turns, [low, high], [1, 0]))


def yarn(
    frequencies: Array, base: float, factor: float, original: int, turns: tuple[float, float], truncate: bool
) -> Array:
    """As `llama3`, but the blend is linear in a pair's index. `turns` are beta_fast and beta_slow."""
    pairs = len(frequencies)
    first, last = (pairs * math.log(original / (2 * math.pi * count), base) for count in turns)
    if truncate:
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * pairs - 1)
    return _blend(frequencies, factor, np.clip((np.arange(pairs) - first) / (last - first or 0.001), 0, 1))


def _blend(frequencies: Array, factor: float, slowed: Array) -> Array:
    return np.asarray(frequencies * (1 - slowed + slowed / factor))


def yarn_magnitude(factor: float, weight: float = 1.0) -> float:
    return 1 + 0.1 * weight * math.log(max(factor, 1))


def longrope_magnitude(factor: float, original: int) -> float:
    return math.sqrt(1 + math.log(max(factor, 1), max(original, 2)))


def finished(frequencies: Array, magnitude: float = 1.0, interleaved: bool = False) -> Rotary:
    return Rotary(tuple(frequencies.tolist()), magnitude, interleaved)


def unturned(rotary: Rotary) -> Rotary:
    return Rotary((0.0,) * len(rotary.frequencies), interleaved=rotary.interleaved)


def context_of(asked: int | None, most: int, usual: int | None = None) -> int:
    """`usual` is for LongRoPE, whose factors for a long context would change the results of a short text too."""
    if asked is not None and asked > most:
        raise InputError(f"the context is {asked:,} tokens, and the model was made for at most {most:,}")
    return asked or min(usual or most, most)
