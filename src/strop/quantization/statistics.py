"""What calibration learns about a tensor, in one pass and in memory of a fixed size."""

import math

import numpy as np

from strop.ir.graph import Value
from strop.ir.types import F32, F64, I64, U32, Array

# A bin holds the float32 that share their upper 16 bits. So bins need no range beforehand, and are under 1% wide.
_BINS = 1 << 16
_MOST_CHANNELS = 1 << 16
FAR_APART = 32  # between two ranges: beside the wider one, the other would have under 8 of an int8's steps
_FEWEST_ROWS = 4  # in fewer, a channel may be narrow by chance
_MASK = -9000  # exporters write −10000, −1e9 or the lowest float for minus infinity


class Statistics:
    """Channels lie along `axis`. Where its size varies, they count as one."""

    def __init__(self, x: Value, axis: int = -1) -> None:
        self._axis, size = axis, x.shape[axis] if x.shape else 1
        channels = size if isinstance(size, int) and 0 < size <= _MOST_CHANNELS else 1
        self._lows, self._highs = np.full(channels, math.inf, F32), np.full(channels, -math.inf, F32)
        self._sums, self._rows = np.zeros(channels, F64), 0
        self._counts = np.zeros(_BINS, I64)

    def add(self, array: Array) -> None:
        if not array.size:
            return
        rows = np.moveaxis(np.atleast_1d(array), self._axis, -1).reshape(-1, len(self._sums))
        np.minimum(self._lows, rows.min(0), out=self._lows)
        np.maximum(self._highs, rows.max(0), out=self._highs)
        with np.errstate(all="ignore"):
            self._sums += rows.sum(0, F64)
        self._rows += len(rows)
        counts = np.bincount((rows.view(U32) >> 16).ravel())
        self._counts[: len(counts)] += counts

    @property
    def low(self) -> float:
        return float(self._lows.min())

    @property
    def high(self) -> float:
        return float(self._highs.max())

    @property
    def reaches(self) -> Array:
        """The largest magnitude in each channel."""
        return np.maximum(-self._lows, self._highs).clip(0).astype(F64)

    @property
    def reach(self) -> float:
        return float(self.reaches.max())

    @property
    def narrow(self) -> Array:
        """The channels that one range for all would leave with too few steps."""
        return (self._rows >= _FEWEST_ROWS) & (self.reaches > 0) & (self.reaches < self.reach / FAR_APART)

    @property
    def means(self) -> Array:
        return self._sums / max(self._rows, 1)

    def histogram(self) -> tuple[Array, Array, Array]:
        """The lower ends, upper ends and counts of the bins that are not empty, in order. Zeros are left out."""
        bins = np.flatnonzero(self._counts).astype(U32)
        bins = bins[bins % (_BINS // 2) > 0]
        ends = np.sort([(bins << 16).view(F32), (bins << 16 | 0xFFFF).view(F32)], 0).astype(F64)
        order = np.argsort(ends[0])
        lower, upper = ends[:, order].clip(self.low, self.high)
        return lower, upper, self._counts[bins[order]].astype(F64)

    def why_no_range(self) -> str:
        """Empty if the samples show a range that other inputs can be expected to keep."""
        if not self._rows:
            return "is empty on every sample"
        if not math.isfinite(self.low) or not math.isfinite(self.high):
            return "holds NaN or infinity"
        if self.low == self.high:
            return "has one value on every sample"
        return "holds a mask" if self.low < min(_MASK, -FAR_APART * self.high) else ""
