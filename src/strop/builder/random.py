"""Random numbers, drawn from a key that is a variable."""

from __future__ import annotations

import zlib
from collections.abc import Sequence
from typing import TYPE_CHECKING, Literal

import numpy as np
import numpy.typing as npt

from strop.builder.sizes import as_shape
from strop.errors import ModelError
from strop.files import limits
from strop.ir.dims import Dim
from strop.ir.graph import RANDOM_KEY, Value, random_key
from strop.ir.types import F32, U64, TensorType, is_float
from strop.ops.composites import KEY_STEP, Random
from strop.ops.selection import search_sorted

if TYPE_CHECKING:
    from strop.builder.core import GraphBuilder


def joint_seed(first: int, second: int) -> int | None:
    """One seed from TensorFlow's two, which TFLite and OpenVINO took over. Two zeros mean that there is none."""
    return zlib.crc32(f"{first} {second}".encode()) if first or second else None


def draw(
    b: GraphBuilder,
    distribution: Literal["uniform", "normal"],
    shape: Sequence[Dim],
    dtype: npt.DTypeLike = F32,
    *,
    seed: int | None = None,
) -> Value:
    """With a `seed`, a node draws from a key of its own, so that every session gives the same series of runs."""
    limits.RANK.check(len(shape), "the rank of a tensor")
    if not is_float(np.dtype(dtype)):
        raise ModelError(f"random numbers must be floats, got {np.dtype(dtype).name}")
    name = RANDOM_KEY if seed is None else f"{RANDOM_KEY} of {b.source}, seed {seed}"
    b.variable(name, TensorType(U64, ()) if seed is None else b.constant(random_key(seed)))
    op, key = Random(distribution, as_shape(shape), np.dtype(dtype), seed), b.read(name)
    result = b.composite(op, key)
    b.assign(name, key + b.tensor(op.draws, U64) * KEY_STEP)
    return result


def random_uniform(b: GraphBuilder, shape: Sequence[Dim], dtype: npt.DTypeLike = F32) -> Value:
    """In [0, 1), different at each run, and repeatable through `Session(seed=...)`."""
    return b.draw("uniform", shape, dtype)


def random_normal(b: GraphBuilder, shape: Sequence[Dim], dtype: npt.DTypeLike = F32) -> Value:
    """Mean 0 and variance 1."""
    return b.draw("normal", shape, dtype)


def random_choice(b: GraphBuilder, logits: Value, count: Dim, *, seed: int | None = None) -> Value:
    """int64 [batch, count] class indices, drawn by the unnormalised log-probabilities [batch, classes]."""
    totals = b.cumulate("add", b.softmax(b.cast(logits, F32)), 1)
    draws = b.draw("uniform", [logits.shape[0], count], seed=seed) * totals[:, -1:]
    return b.clip(b.cast(search_sorted(b, totals, draws), "int64"), high=logits.shape[1] - 1)
