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


def channel_count(x: Value, axis: int = -1) -> int:
    """0 if it varies, or if there are too many to tell apart."""
    size = x.shape[axis] if x.shape else 1
    return size if isinstance(size, int) and size <= _MOST_CHANNELS else 0


class Statistics:
    """Channels lie along `axis`. Where its size varies, they count as one."""

    def __init__(self, x: Value, axis: int = -1) -> None:
        self._axis, channels = axis, channel_count(x, axis) or 1
        self.lows, self.highs = np.full(channels, math.inf, F32), np.full(channels, -math.inf, F32)
        self._sums, self._squares, self.rows = np.zeros(channels, F64), np.zeros(channels, F64), 0
        self._counts = np.zeros(_BINS, I64)

    def add(self, array: Array) -> None:
        if not array.size:
            return
        rows = np.moveaxis(np.atleast_1d(array), self._axis, -1).reshape(-1, len(self._sums))
        np.minimum(self.lows, rows.min(0), out=self.lows)
        np.maximum(self.highs, rows.max(0), out=self.highs)
        with np.errstate(all="ignore"):
            self._sums += rows.sum(0, F64)
            self._squares += np.einsum("rc,rc->c", rows, rows, dtype=F64)
        self.rows += len(rows)
        counts = np.bincount((rows.view(U32) >> 16).ravel())
        self._counts[: len(counts)] += counts

    @property
    def low(self) -> float:
        return float(self.lows.min())

    @property
    def high(self) -> float:
        return float(self.highs.max())

    @property
    def reaches(self) -> Array:
        """The largest magnitude in each channel."""
        return np.maximum(-self.lows, self.highs).clip(0).astype(F64)

    @property
    def reach(self) -> float:
        return float(self.reaches.max())

    @property
    def narrow(self) -> Array:
        """The channels that one range for all would leave with too few steps."""
        return self.narrow_over(1)

    def narrow_over(self, scales: Array | int) -> Array:
        reaches = self.reaches / scales
        return np.asarray((self.rows >= _FEWEST_ROWS) & (reaches > 0) & (reaches < reaches.max() / FAR_APART))

    @property
    def means(self) -> Array:
        return self._sums / max(self.rows, 1)

    @property
    def powers(self) -> Array:
        """The mean square of each channel."""
        return self._squares / max(self.rows, 1)

    @property
    def variances(self) -> Array:
        return np.asarray(np.maximum(self.powers - self.means**2, 0))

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
        if not self.rows:
            return "is empty on every sample"
        if not math.isfinite(self.low) or not math.isfinite(self.high):
            return "holds NaN or infinity"
        if self.low == self.high:
            return "has one value on every sample"
        return "holds a mask" if self.low < min(_MASK, -FAR_APART * self.high) else ""
