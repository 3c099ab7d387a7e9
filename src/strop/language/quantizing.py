"""Rounds a checkpoint's float matrices to a block format as they are loaded."""

import numpy as np

from strop.errors import InputError, ModelError
from strop.ir.types import F16, F32, U8, Array
from strop.language.architecture import Blocks, Weights
from strop.ops.blocks import BLOCK_FORMATS, GROUP

_PIECE = 1 << 18  # weights at a time


def quantized(weights: Weights, format_: str) -> Weights:
    """The output layer is the most sensitive to rounding, so it always gets 8 bits."""
    if any(isinstance(x, Blocks) for x in weights.values()):
        raise InputError("the model is quantized already")
    result = dict(weights)
    for name, x in weights.items():
        if not isinstance(x, Blocks) and x.ndim == 2 and x.shape[1] % GROUP == 0:
            result[name] = _matrix(name, x, "Q8_0" if name in ("embedding", "output") else format_)
    return result


def _matrix(name: str, x: Array, format_: str) -> Blocks:
    data = np.empty((len(x), x.shape[1] // GROUP * BLOCK_FORMATS[format_].bytes), U8)
    count = max(_PIECE // x.shape[1], 1)
    for first in range(0, len(x), count):
        groups = x[first : first + count].astype(F32).reshape(-1, GROUP)
        with np.errstate(all="ignore"):
            scales, codes = _eight_bits(groups) if format_ == "Q8_0" else _four_bits(groups)
        if not np.isfinite(scales).all():
            raise ModelError(f"the weights {name!r} are not finite, or too large for {format_}")
        data[first : first + count] = np.hstack([scales.view(U8), codes]).reshape(-1, data.shape[1])
    return Blocks(format_, data)


def _steps(groups: Array, scales: Array, low: int, high: int) -> Array:
    inverses = np.where(scales == 0, 0, 1 / scales.astype(F32))
    result: Array = np.rint(groups * inverses).clip(low, high).astype(np.int8).view(U8)
    return result


def _eight_bits(groups: Array) -> tuple[Array, Array]:
    scales = (np.abs(groups).max(1, keepdims=True) / 127).astype(F16)
    return scales, _steps(groups, scales, -127, 127)


def _four_bits(groups: Array) -> tuple[Array, Array]:
    """The weight that is largest in size gets the level −8, whatever its sign."""
    peaks = np.take_along_axis(groups, np.abs(groups).argmax(1, keepdims=True), 1)
    scales = (peaks / -8).astype(F16)
    codes = _steps(groups, scales, -8, 7) + 8
    return scales, codes[:, :16] | codes[:, 16:] << 4
