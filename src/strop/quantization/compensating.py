"""Rounds a matrix to blocks of 4 or 8 bits. With the Hessian of its inputs, each error is made up for by the weights
that are rounded later, as in GPTQ (Frantar and others, 2022).

Matrices are [inputs, outputs], and a block is some neighbouring inputs of one output. Its weights are scale × level.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from strop.ir.types import F16, F32, F64, I8, U8, Array
from strop.ops.blocks import n_bits_matrix
from strop.quantization.weights import sum_of_squares

_REACHES = (7.5, 8.0, 8.5, -7.0)  # the levels below zero that are tried for a block's largest weight
_DAMPING = 0.01  # of the mean of the Hessian's diagonal
_SHRINKING = 0.03  # of the correlations, which few samples overstate
_BATCH = 32  # inputs whose errors are passed on together
_PIECE = 1 << 16  # weights at a time, in the cache
_WIDEST = 4096  # outputs at a time


@dataclass(frozen=True)
class Blocks:
    bits: int
    levels: Array  # int8 [inputs, outputs]
    scales: Array  # [blocks, outputs]

    def real(self, outputs: slice = slice(None)) -> Array:
        levels, scales = self.levels[:, outputs], self.scales[:, None, outputs]
        result: Array = (levels.reshape(len(scales), -1, levels.shape[1]) * scales).reshape(levels.shape)
        return result

    @cached_property
    def packed(self) -> tuple[str, Array]:
        """Its block format, and its bytes with a row for each output."""
        codes: Array = np.ascontiguousarray(self.levels.T).view(U8) + np.uint8(1 << self.bits - 1)
        if self.bits == 4:
            codes = codes[:, ::2] | codes[:, 1::2] << 4
        return n_bits_matrix(codes.reshape(len(codes), len(self.scales), -1), self.scales.T, self.bits)


def rounded(weights: Array, bits: int, block: int, hessians: Sequence[Array] = ()) -> Blocks:
    """`hessians` are those of consecutive spans of the inputs. Without them, each weight gets its nearest level."""
    weights, hessians = np.ascontiguousarray(weights), list(map(_regularized, hessians))
    importance = np.concatenate([np.diag(x) for x in hessians]) if hessians else np.ones(len(weights))
    scales = _scales(weights, bits, block, (importance / importance.max()).astype(F32))
    levels, low, high, start = np.empty(weights.shape, I8), -(1 << bits - 1), (1 << bits - 1) - 1, 0
    if not hessians:
        for row, scale in enumerate(scales):
            own = slice(row * block, (row + 1) * block)
            levels[own] = np.rint(weights[own] / scale).clip(low, high)
    for hessian in hessians:
        order = np.argsort(-np.diag(hessian), kind="stable")  # the most important first, while others can make up
        factor, rows = _feedback(hessian[np.ix_(order, order)]), start + order
        for first in range(0, weights.shape[1], _WIDEST):
            part = slice(first, first + _WIDEST)
            levels[rows, part] = _compensated(weights[rows, part], scales[rows // block, part], factor, low, high)
        start += len(hessian)
    return Blocks(bits, levels, scales)


def loss(weights: Array, blocks: Blocks, hessians: Sequence[Array]) -> float:
    """The sum of eᵀ H e over the errors e of each output. Without Hessians, H is the identity."""
    total = 0.0
    for first in range(0, weights.shape[1], _WIDEST):
        part, start = slice(first, first + _WIDEST), 0
        errors = weights[:, part] - blocks.real(part)
        if not hessians:
            total += sum_of_squares(errors)
        for hessian in hessians:
            span = errors[start : start + len(hessian)]
            total += float(((_regularized(hessian).astype(F32) @ span) * span).sum(dtype=F64))
            start += len(hessian)
    return total


def _regularized(hessian: Array) -> Array:
    diagonal = np.diag(hessian).astype(F64)
    result: Array = hessian.astype(F64) * (1 - _SHRINKING)
    np.fill_diagonal(result, diagonal + (_DAMPING * diagonal.mean() or 1e-30))
    return result


def _scales(weights: Array, bits: int, block: int, importance: Array) -> Array:
    """With 4 bits, each is the one of a few that gives the least weighted error. A scale may be negative, so that the
    one level that has no opposite serves either side."""
    blocks = weights.reshape(-1, block, weights.shape[1])
    scales, width = np.empty((len(blocks), weights.shape[1]), F32), _PIECE // block
    for row, first in np.ndindex(len(blocks), -(-weights.shape[1] // width)):
        place = slice(first * width, (first + 1) * width)
        x, counts = blocks[row, :, place], importance[row * block : (row + 1) * block]
        lowest, highest = x.min(0), x.max(0)
        peak = np.where(-lowest > highest, lowest, highest)
        scales[row, place] = peak / -127 if bits == 8 else peak * _best_fit(x / np.where(peak, peak, 1), counts)
    return _storable(scales)


def _best_fit(x: Array, counts: Array) -> Array:
    """For each column, whose peak is 1, the scale with which its 4-bit levels fit it best."""
    best, chosen = np.zeros(x.shape[1], F32), np.zeros(x.shape[1], F32)
    for reach in _REACHES:
        levels = np.rint(x * F32.type(-reach)).clip(-8, 7)
        along, length = counts @ (levels * x), counts @ (levels * levels)
        scale = along / np.maximum(length, 1e-30)
        explained = along * scale  # by least squares, the error is the weights' own square less this
        chosen, best = np.where(explained > best, scale, chosen), np.maximum(explained, best)
    return chosen


def _storable(scales: Array) -> Array:
    """Rounded to float16, unless the matrix's are outside its range. None is zero."""
    largest = float(np.abs(scales).max())
    if 2.0**-14 <= largest <= 65504:
        halves = scales.astype(F16).astype(F32)
        return np.where(halves, halves, F32.type(2.0**-24))
    return np.where(np.abs(scales) > np.finfo(F32).tiny, scales, F32.type(largest or 1))


def _feedback(hessian: Array) -> Array:
    """The unit upper triangle U of H = U D Uᵀ. Column i says how the errors before it move the target of input i."""
    upper = np.linalg.cholesky(hessian[::-1, ::-1])[::-1, ::-1]
    result: Array = (upper / np.diag(upper)).astype(F32)
    return result


def _compensated(weights: Array, scales: Array, feedback: Array, low: int, high: int) -> Array:
    """The levels. `scales` has one for each weight."""
    levels, errors, inverses, shares = np.empty_like(weights), np.empty_like(weights), 1 / scales, feedback.T.copy()
    for first in range(0, len(weights), _BATCH):
        batch = slice(first, first + _BATCH)
        targets = weights[batch] + shares[batch, :first] @ errors[:first]
        for i, target in enumerate(targets, first):
            target += shares[i, first:i] @ errors[first:i]
            levels[i] = np.minimum(np.maximum(np.rint(target * inverses[i]), low), high)
            errors[i] = weights[i] - levels[i] * scales[i]
    return levels
