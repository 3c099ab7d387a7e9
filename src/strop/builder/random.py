"""Builder methods that draw random numbers, from a key that is a variable."""

from __future__ import annotations

import zlib
from collections.abc import Sequence
from typing import Literal

import numpy as np
import numpy.typing as npt

from strop.builder.movement import as_shape
from strop.builder.selection import Selection
from strop.errors import ModelError
from strop.files import limits
from strop.ir.dims import Dim
from strop.ir.feeds import random_key
from strop.ir.graph import RANDOM_KEY, Value
from strop.ir.types import F32, U64, TensorType, is_float
from strop.ops.composites import KEY_STEP, Random


def joint_seed(first: int, second: int) -> int | None:
    """One seed from TensorFlow's two, which TFLite and OpenVINO took over. Two zeros mean that there is none."""
    return zlib.crc32(f"{first} {second}".encode()) if first or second else None


class RandomNumbers(Selection):
    """With a `seed`, a node draws from a key of its own, so that every session gives the same series of runs."""

    def _random(
        self, distribution: Literal["uniform", "normal"], shape: Sequence[Dim], dtype: npt.DTypeLike, seed: int | None
    ) -> Value:
        limits.RANK.check(len(shape), "the rank of a tensor")
        if not is_float(np.dtype(dtype)):
            raise ModelError(f"random numbers must be floats, got {np.dtype(dtype).name}")
        name = RANDOM_KEY if seed is None else f"{RANDOM_KEY} of {self.source}, seed {seed}"
        self.variable(name, TensorType(U64, ()) if seed is None else self.constant(random_key(seed)))
        op, key = Random(distribution, as_shape(shape), np.dtype(dtype), seed), self.read(name)
        result = self.composite(op, key)
        self.assign(name, key + self.tensor(op.draws, U64) * KEY_STEP)
        return result

    def random_uniform(self, shape: Sequence[Dim], dtype: npt.DTypeLike = F32, *, seed: int | None = None) -> Value:
        return self._random("uniform", shape, dtype, seed)

    def random_normal(self, shape: Sequence[Dim], dtype: npt.DTypeLike = F32, *, seed: int | None = None) -> Value:
        return self._random("normal", shape, dtype, seed)

    def random_choice(self, logits: Value, count: Dim, *, seed: int | None = None) -> Value:
        """int64 [batch, count] class indices, drawn by the unnormalised log-probabilities [batch, classes]."""
        totals = self.cumulate("add", self.softmax(self.cast(logits, F32)), 1)
        draws = self.random_uniform([logits.shape[0], count, 1], seed=seed) * totals[:, None, -1:]
        return self.clip(self.sum(self.cast(totals[:, None, :] <= draws, "int64"), 2), high=logits.shape[1] - 1)
