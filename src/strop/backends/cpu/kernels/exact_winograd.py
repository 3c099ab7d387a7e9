"""Winograd's minimal filtering of integers, with the very sums of the direct convolution.

With the points ±1 and ±2, the tiles of 8-bit images and weights fit 16 bits. G's fractions are cleared by a common
multiple, which multiplies each result by 4 or by 576. Sums wrap around in 32 bits, where an odd factor can be undone
by its inverse. So only the power of two takes room: a result must fit 30 bits, or 26.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import ClassVar

import numpy as np

from strop.backends.cpu.codegen.vectors import Vec
from strop.backends.cpu.kernels import minimal_filtering
from strop.backends.cpu.kernels.minimal_filtering import Points
from strop.backends.cpu.kernels.winograd import FromTiles, IntoTiles
from strop.ir.records import record
from strop.ir.types import F32, I16, I64, Array

_POINTS: dict[int, Points] = {2: (1,), 4: (1, 2)}


def _multiple(tile: int) -> int:
    return math.lcm(*minimal_filtering.weight_divisors(_POINTS[tile]).astype(int))


def _row_factors(tile: int) -> tuple[Array, Array]:
    """What makes each row of G whole, as an odd factor for the weights and a power of two for the products."""
    factors = _multiple(tile) // minimal_filtering.weight_divisors(_POINTS[tile]).astype(int)
    powers = factors & -factors
    return factors // powers, powers


def _spare_bits(tile: int) -> int:
    """Those that the common multiple takes from a result."""
    square = _multiple(tile) ** 2
    return (square & -square).bit_length() - 1


def _weight_matrix(tile: int) -> Array:
    rows = minimal_filtering.weight_powers(_POINTS[tile]) * _row_factors(tile)[0][:, None]
    return np.kron(rows, rows)


def _bounds(matrix: Array, low: int, high: int) -> tuple[int, int]:
    """Of the matrix times any vector whose elements lie between `low` and `high`."""
    positive = np.maximum(matrix, 0).sum(-1, I64)
    negative = matrix.sum(-1, I64) - positive
    return int((positive * low + negative * high).min()), int((positive * high + negative * low).max())


def tile_bounds(tile: int, low: int, high: int) -> tuple[int, int]:
    """Of an image's tiles, from those of its pixels."""
    rows = minimal_filtering.input_matrix(_POINTS[tile]).astype(I64)
    return _bounds(np.kron(rows, rows), low, high)


def is_exact(tile: int, low: int, high: int, weights: Array) -> bool:
    """Whether nothing overflows, for any image between those bounds."""
    tiles = tile_bounds(tile, low, high)
    filters = _bounds(_weight_matrix(tile).astype(I64), int(weights.min()), int(weights.max()))
    results = _bounds(weights.reshape(-1, weights.shape[-1]).T, low, high)
    return max(map(abs, (*tiles, *filters))) < 1 << 15 and max(map(abs, results)) < 1 << 31 - _spare_bits(tile)


def transformed_weights(weights: Array, tile: int) -> Array:
    """[3, 3, inputs, outputs] as [(tile + 2)², inputs, outputs]. float32 holds these sums exactly, and is quick."""
    sums = _weight_matrix(tile).astype(F32) @ weights.reshape(9, -1).astype(F32)
    return np.asarray(sums, I16).reshape(-1, *weights.shape[2:])


@record
class IntoExactTiles(IntoTiles):
    """Of 16-bit integers. The results lie within `bounds`."""

    bounds: tuple[int, int]

    points_by_tile: ClassVar[dict[int, Points]] = _POINTS


@record
class FromExactTiles(FromTiles):
    points_by_tile: ClassVar[dict[int, Points]] = _POINTS

    def transformed(self, line: Sequence[Vec]) -> list[Vec]:
        powers = _row_factors(self.tile)[1].tolist()
        return super().transformed([x if power == 1 else x * power for x, power in zip(line, powers, strict=True)])

    def finished(self, result: Vec) -> Vec:
        bits = _spare_bits(self.tile)
        inverse = pow(_multiple(self.tile) ** 2 >> bits, -1, 1 << 32 - bits)
        return (result if inverse == 1 else result * inverse) >> bits
