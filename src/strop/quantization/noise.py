"""Estimates the noise of rounding as a function of the channels' scales, and finds the scales that make it least."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from strop.ir.types import F64, Array

# The search takes this norm in place of the maximum. That makes the noise smooth, and leaves narrow channels some room.
_NORM = 8
_ROUNDS = 40
_TINY = 1e-300


@dataclass(frozen=True, eq=False)
class Noise:
    """The square of a step, times what an error of one step costs. It is convex in the logarithms of the scales.

    Each row of `reaches` is something that one range must span, so its widest channel sets the step. The rows' steps
    add up, as the two sides of an activation's range do, or else their squares do, as for a layer's output channels.
    """

    channels: Array  # which of the scales each column has
    reaches: Array  # in units in which the range is one step
    costs: Array
    exponent: int  # 1 for what is multiplied by the scales, and −1 for what is divided by them
    sides: bool = False

    def power(self, scales: Array) -> float:
        factors = scales[self.channels] ** self.exponent
        steps = (self.reaches * factors).max(1)
        return float((steps.sum() ** 2 if self.sides else steps @ steps) * (self.costs / factors**2).sum() / 12)

    @cached_property
    def _raised(self) -> tuple[Array, Array]:
        """Each row's largest reach, and the others' shares of it to the power of the norm."""
        largest = self.reaches.max(1).astype(F64) + _TINY
        return largest, (self.reaches / largest[:, None]) ** _NORM

    def slopes(self, scales: Array) -> tuple[Array, Array]:
        """The rising and the falling part of the smooth noise's gradient, by the logarithm of each channel's scale."""
        factors, (largest, raised) = scales[self.channels] ** self.exponent, self._raised
        sums = raised @ factors**_NORM + _TINY
        steps = largest * sums ** (1 / _NORM)
        shares = steps * (steps.sum() if self.sides else steps)  # of the squared step
        costs = self.costs / factors**2
        widening = (shares / sums) @ raised * factors**_NORM * costs.sum()
        cheapening = costs * shares.sum()
        return (widening, cheapening) if self.exponent > 0 else (cheapening, widening)


def least_noisy(noises: Sequence[Noise], size: int, widest_ratio: float) -> Array:
    """Scales of which none is above 1. A channel that only one part of the gradient pulls on is not moved."""
    scales = np.ones(size)
    for _ in range(_ROUNDS):
        rising, falling = np.zeros((2, size))
        for noise in noises:
            for total, slope in zip((rising, falling), noise.slopes(scales), strict=True):
                total += np.bincount(noise.channels, slope, size)
        moves = (rising > 0) & (falling > 0)
        scales[moves] *= np.exp((np.log(falling[moves]) - np.log(rising[moves])) / (_NORM + 2))
        scales = (scales / scales.max()).clip(1 / widest_ratio)
    return scales
