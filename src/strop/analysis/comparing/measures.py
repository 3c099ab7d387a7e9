"""How far one tensor lies from another."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from strop.ir.spec import Spec
from strop.ir.types import BOOL, F64, Array, category, is_integer

_BLOCK = 1 << 18  # elements in float64 at a time


@dataclass(frozen=True)
class Difference:
    """`snr` is in decibels, with the first tensor as the signal. `peak` is that tensor's largest finite magnitude.

    NaNs and infinities that both have in the same place agree, and are counted in `not_finite`.
    """

    snr: float
    cosine: float
    largest_error: float
    peak: float
    not_finite: int = 0


INCOMPARABLE = Difference(-math.inf, math.nan, math.inf, math.nan)


def real(spec: Spec, result: Any) -> Array:
    """What a Session gave, as the numbers or strings that it stands for."""
    if not isinstance(result, np.ndarray):  # a sequence, a map or an empty optional
        items = result.values() if isinstance(result, dict) else result if isinstance(result, list | tuple) else None
        if items is None:
            return np.asarray([] if result is None else result)
        return np.concatenate([real(spec, item).ravel() for item in items] or [np.zeros(0)])
    if category(result.dtype) == "complex":
        return np.stack([result.real, result.imag], axis=-1)
    return spec.dequantize(result) if spec.quantization else result


def _is_discrete(array: Array) -> bool:
    """Indices and flags, of which one is no nearer than another. Narrow integers are pixels or samples."""
    return array.dtype == BOOL or (is_integer(array.dtype) and array.itemsize >= 4)


def measure(a: Array, b: Array) -> Difference:
    """Between discrete tensors the noise is the share of elements that differ, so 20 dB is one in a hundred."""
    if a.shape != b.shape:
        return INCOMPARABLE
    a, b = a.ravel(), b.ravel()
    text = a.dtype.kind in "OU" or b.dtype.kind in "OU"
    gap = _numeric(np.zeros(a.size), a != b) if text else _numeric(a, b)
    if text or (_is_discrete(a) and _is_discrete(b)):
        return replace(gap, snr=_decibels(a.size, int(np.count_nonzero(a != b))))
    return gap


def _numeric(a: Array, b: Array) -> Difference:
    norms, products, error, peak, not_finite, lone = np.zeros(3), 0.0, 0.0, 0.0, 0, False
    for start in range(0, a.size, _BLOCK):
        x, y = (array[start : start + _BLOCK].astype(F64) for array in (a, b))
        if (odd := ~(np.isfinite(x) & np.isfinite(y))).any():
            lone |= not np.array_equal(x[odd], y[odd], equal_nan=True)
            not_finite += int(odd.sum())
            x[odd] = y[odd] = 0
        with np.errstate(all="ignore"):
            difference = x - y
            norms += x @ x, y @ y, difference @ difference
            products += float(x @ y)
        error, peak = max(error, float(np.abs(difference).max())), max(peak, float(np.abs(x).max()))
    if lone:
        return Difference(-math.inf, math.nan, math.inf, peak, not_finite)
    signal, other, noise = norms.tolist()
    lengths = math.sqrt(signal) * math.sqrt(other)
    cosine = 1.0 if not error else products / lengths if lengths else 0.0
    return Difference(_decibels(signal, noise), float(np.clip(cosine, -1, 1)), error, peak, not_finite)


def _decibels(signal: float, noise: float) -> float:
    if not noise:
        return math.inf
    return 10 * math.log10(signal / noise) if signal / noise > 0 else -math.inf
