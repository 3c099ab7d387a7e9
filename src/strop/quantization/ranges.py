"""The calibration methods: each picks the range that a tensor's integers span. Values beyond it saturate."""

from collections.abc import Callable

import numpy as np

from strop.ir.types import I16, Array, DType, Quantization, integer_range
from strop.quantization.schemes import Calibration, Options
from strop.quantization.statistics import Statistics

Range = tuple[float, float]

_SHARES = np.geomspace(1, 1 / 16, 48)  # of the observed range, which the searches try
_KL_BINS = 2048
_KL_MOST_CLIPPED = 1e-3  # a spiky histogram would otherwise be cut down to its spike
_SMALLEST_STEP = 1e-20  # products of scales must stay normal floats


def calibrated(seen: Statistics, options: Options, dtype: DType) -> Range:
    """It includes zero."""
    least, most = integer_range(dtype)
    low, high = _METHODS[options.calibration](seen, most - least, options)
    return min(low, 0), max(high, 0)


def covering(low: float, high: float, dtype: DType) -> Quantization:
    least, most = integer_range(dtype)
    if dtype == I16:  # LiteRT's kernels take no zero point
        return Quantization.of(max(-low / most, high / most, _SMALLEST_STEP))
    scale = max((high - low) / (most - least), _SMALLEST_STEP)
    return Quantization.of(scale, least + round(-low / scale))


def _observed(seen: Statistics, steps: int, options: Options) -> Range:
    return seen.low, seen.high


def _percentile(seen: Statistics, steps: int, options: Options) -> Range:
    lower, upper, counts = seen.histogram()
    if not counts.size:
        return seen.low, seen.high
    inside = counts.sum() * options.percentile / 100
    first, last = (min(int(np.searchsorted(x.cumsum(), inside)), len(x) - 1) for x in (counts[::-1], counts))
    return float(lower[::-1][first]), float(upper[last])


def _least_squared_error(seen: Statistics, steps: int, options: Options) -> Range:
    """Rounding costs a twelfth of a step squared, except that a value under half a step just becomes zero."""
    lower, upper, counts = seen.histogram()
    values = (lower + upper) / 2

    def errors(lows: Array, highs: Array) -> Array:
        step = ((highs - lows) / steps)[:, None]
        rounding = np.where(np.abs(values) < step / 2, values**2, step**2 / 12)
        return np.asarray((rounding + (values - values.clip(lows[:, None], highs[:, None])) ** 2) @ counts)

    lows, highs = min(seen.low, 0) * _SHARES, max(seen.high, 0) * _SHARES
    low = lows[0]
    for _ in range(2):  # one end at a time
        high = highs[errors(np.full_like(highs, low), highs).argmin()]
        low = lows[errors(lows, np.full_like(lows, high)).argmin()]
    return float(low), float(high)


def _least_divergence(seen: Statistics, steps: int, options: Options) -> Range:
    """The bound on magnitudes whose rounded histogram has the least Kullback-Leibler divergence from the true one."""
    lower, upper, counts = seen.histogram()
    if not counts.size:
        return seen.low, seen.high
    edges = np.linspace(0, seen.reach, _KL_BINS + 1)
    knots, shares = (
        np.stack([lower, upper], 1).ravel(),
        np.repeat(np.append(0, counts.cumsum()), 2)[1:-1] / counts.sum(),
    )
    within = np.interp(edges, knots, shares, 0, 1) - np.interp(-edges, knots, shares, 0, 1)
    within[-1] = 1

    def bounded(bins: int) -> Range:
        return max(seen.low, -edges[bins]), min(seen.high, edges[bins])

    def divergence(bins: int) -> float:
        low, high = bounded(bins)
        levels = steps * edges[bins] / (max(high, 0) - min(low, 0))
        kept = np.diff(within[: bins + 1])
        true = np.append(kept[:-1], 1 - within[bins - 1])  # what saturates lands in the last bin
        level, used = (np.arange(bins) * min(levels / bins, 1)).astype(int), true > 0
        spread = (np.bincount(level, kept) / np.maximum(np.bincount(level, used), 1))[level]
        return float(true[used] @ np.log(true[used] / np.maximum(spread[used] / within[bins], 1e-12)))

    candidates = [bins for bins in np.rint(_SHARES * _KL_BINS).astype(int) if within[bins] >= 1 - _KL_MOST_CLIPPED]
    return bounded(min(candidates, key=divergence))


_METHODS: dict[Calibration, Callable[[Statistics, int, Options], Range]] = {
    "minmax": _observed,
    "percentile": _percentile,
    "kl": _least_divergence,
    "mse": _least_squared_error,
}
