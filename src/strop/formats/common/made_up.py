"""Weights for files that have none, good for looking at a network and timing it, and for nothing else."""

import math
from collections.abc import Sequence

import numpy as np

from strop.builder import GraphBuilder
from strop.errors import ModelError
from strop.ir.types import F32, Array, DType, is_float

NOTICE = {"weights": "made up, since the model has none: its results mean nothing"}  # for the graph's metadata


def made_up_weights(b: GraphBuilder, shape: Sequence[int], dtype: DType, seed: int) -> Array:
    """Filters keep the size of what passes through them. Vectors are positive, as variances and divisors must be."""
    if min(shape, default=0) < 0:
        raise ModelError(f"weights of shape {list(shape)} cannot be made up")
    count = math.prod(shape)
    b.budget.make_up(count * max(dtype.itemsize, F32.itemsize))
    rng = np.random.default_rng(seed)
    if not is_float(dtype):  # bytes are quantized weights; wider integers may be indices
        return rng.integers(1, 128, shape, dtype) if dtype.itemsize == 1 else np.zeros(shape, dtype)
    is_filter = len(shape) > 1 and count > max(shape)
    low, width = (-math.sqrt(3 * shape[0] / count), math.sqrt(12 * shape[0] / count)) if is_filter else (0.5, 0.5)
    weights = rng.random(shape, F32)
    weights *= width
    weights += low
    return weights.astype(dtype, copy=False)
