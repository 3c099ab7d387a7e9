"""Rounds a layer's weights to 8 bits so that their errors cancel on inputs like the samples.

Neighbouring pixels, and many channels, rise and fall together. So the error of one weight can be made up for by those
that are rounded after it, as in GPTQ (Frantar and others, 2022). `compensating` does the same for weights in blocks.
"""

import math

import numpy as np

from strop.ir import dims
from strop.ir.types import F32, F64, Array
from strop.ops.spatial import Conv, ConvTranspose
from strop.quantization.layers import Layer

_LONGEST_SPAN = 256  # of inputs whose correlations are kept
_MOST_ROWS = 512  # that are drawn from one sample
_FEWEST_ROWS = 16
_SHRINKING, _MORE_SHRINKING = 0.03, 0.15  # of the correlations: always, and where few rows overstate them
_DAMPING = 0.01  # of the mean variance


class Covariance:
    """That of the inputs that one output sums, in spans. Arrays are [groups, spans, inputs of a span, ...]."""

    def __init__(self, layer: Layer) -> None:
        self._layer, self._random = layer, np.random.default_rng(0)
        # In a transposed convolution, each tap makes other outputs.
        self._taps = math.prod(layer.weights.shape[:-2]) if isinstance(layer.node.op, Conv) else 1
        self._depth = self._taps * layer.weights.shape[-2]
        count = math.ceil(self._depth / _LONGEST_SPAN)
        self._span = self._depth if count == 1 else 2 * math.ceil(self._depth / count / 2)  # pairs stay together
        self._sums = np.zeros((layer.groups, count, self._span, 1), F64)
        self._products = np.zeros((layer.groups, count, self._span, self._span), F32)
        self._origin = np.zeros(self._sums.shape, F32)  # near the mean, so that float32 does not lose the variance
        self._rows = 0

    @property
    def is_known(self) -> bool:
        return self._rows >= _FEWEST_ROWS and bool(np.isfinite(self._products).all())

    def _in_spans(self, x: Array) -> Array:
        """From [taps, inputs, groups, any], padded with zeros."""
        groups, count, span, _ = self._sums.shape
        spans = np.zeros((groups, count * span, x.shape[-1]), F32)
        spans[:, : self._depth] = x.reshape(self._depth, groups, -1).transpose(1, 0, 2)
        return spans.reshape(groups, count, span, -1)

    def _of_inputs(self, patches: Array) -> Array:
        """From [rows, taps, channels]."""
        return self._in_spans(patches.reshape(len(patches), self._taps, self._layer.groups, -1).transpose(1, 3, 2, 0))

    def add(self, x: Array) -> None:
        if not x.size:
            return
        rows = self._of_inputs(self._patches(x))
        with np.errstate(all="ignore"):
            if not self._rows:
                self._origin = rows.mean(-1, keepdims=True)
            rows -= self._origin
            self._sums += rows.sum(-1, keepdims=True)
            self._products += rows @ rows.swapaxes(-1, -2)
        self._rows += rows.shape[-1]

    def _patches(self, x: Array) -> Array:
        """What the weights meet at some positions, as [rows, taps, channels]."""
        op, count = self._layer.node.op, x.size // x.shape[-1]
        drawn = self._random.choice(count, min(count, _MOST_ROWS), replace=False)
        if not isinstance(op, Conv):
            return np.asarray(x.reshape(count, 1, -1)[drawn])
        image, *centres = np.unravel_index(drawn[:, None], x.shape[:-1])
        taps = np.unravel_index(np.arange(self._taps), [window.size for window in op.windows])
        places, inside = [], np.ones((len(drawn), self._taps), bool)
        for window, centre, tap, length in zip(op.windows, centres, taps, x.shape[1:], strict=False):
            before, after = dims.typical(window.before), dims.typical(window.after)
            place = centre % max(length + before + after - window.span + 1, 1) - before + tap * window.dilation
            inside &= (place >= 0) & (place < length)
            places.append(place.clip(0, length - 1))
        return np.asarray(np.where(inside[..., None], x[image, *places], 0))

    def _feedback(self, scales: Array | None) -> Array:
        """The unit upper triangle U of H = U D Uᵀ. Column i says how earlier errors move the target of input i."""
        means = self._sums / self._rows
        hessian = self._products / self._rows - means * means.swapaxes(-1, -2)
        variances = np.diagonal(hessian, axis1=-2, axis2=-1)[..., None].clip(0)
        hessian *= 1 - (shrinking := _SHRINKING + _MORE_SHRINKING * self._span / (self._span + self._rows))
        if isinstance(self._layer.node.op, ConvTranspose):  # one bias cannot cancel the mean error of each tap
            hessian += (means + self._origin) * (means + self._origin).swapaxes(-1, -2)
        if scales is not None:
            inverses = self._of_inputs(np.tile(1 / scales, (1, self._taps, 1))).astype(F64)
            hessian, variances = hessian * inverses * inverses.swapaxes(-1, -2), variances * inverses**2
        damping = _DAMPING * variances.mean((1, 2), keepdims=True) + 1e-5 * np.abs(hessian).max((2, 3), keepdims=True)
        hessian += np.eye(self._span) * (shrinking * variances + damping + 1e-100)
        upper = np.linalg.cholesky(hessian[..., ::-1, ::-1])[..., ::-1, ::-1]
        return np.asarray(upper / np.diagonal(upper, axis1=-2, axis2=-1)[..., None, :], F32)

    def rounded(self, steps: Array, scales: Array | None, low: int, high: int, *, paired: bool) -> Array:
        """Whole numbers from `low` to `high`, for the weights in units of their steps. `scales` divide the inputs.

        If `paired`, no two neighbours add up to more than 128.
        """
        inner, groups = steps.shape[-2], self._layer.groups
        others = math.prod(steps.shape[:-2]) // self._taps
        arranged = np.moveaxis(steps.reshape(others, self._taps, inner, groups, -1), 0, 3)
        weights = self._in_spans(arranged.reshape(self._taps, inner, groups, -1))
        levels, errors = np.zeros_like(weights), np.zeros_like(weights)
        shares = np.ascontiguousarray(self._feedback(scales).swapaxes(-1, -2))
        for i in range(self._span):
            level = np.rint(weights[:, :, i] + (shares[:, :, i, None, :i] @ errors[:, :, :i])[:, :, 0]).clip(low, high)
            if paired and i % 2:
                level = level.clip(-128 - levels[:, :, i - 1], 128 - levels[:, :, i - 1])
            levels[:, :, i], errors[:, :, i] = level, weights[:, :, i] - level
        flat = levels.reshape(groups, -1, weights.shape[-1])[:, : self._depth].transpose(1, 0, 2)
        return np.moveaxis(flat.reshape(arranged.shape), 3, 0).reshape(steps.shape)
