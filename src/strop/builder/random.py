"""Random numbers, as a hash of a counter: ordinary integer arithmetic that every back end runs alike."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
import numpy.typing as npt

from strop.builder.selection import Selection
from strop.errors import ModelError
from strop.files import limits
from strop.ir.dims import Dim, product
from strop.ir.graph import Value
from strop.ir.types import F32, F64, U64, TensorType, float_info, is_float

_KEY = "random key"
_GOLDEN = 0x9E3779B97F4A7C15


class Random(Selection):
    def _random_bits(self, shape: Sequence[Dim]) -> Value:
        """The next values of SplitMix64, whose state is a variable."""
        self.variable(_KEY, TensorType(U64, ()))
        limits.RANK.check(len(shape), "the rank of a tensor")
        count, key = product(shape), self.read(_KEY)
        z = self.reshape(self.iota(count, U64), shape) * _GOLDEN + key
        self.assign(_KEY, key + self.tensor(count, U64) * _GOLDEN)
        z = (z ^ (z >> 30)) * 0xBF58476D1CE4E5B9
        z = (z ^ (z >> 27)) * 0x94D049BB133111EB
        return z ^ (z >> 31)

    def random_uniform(self, shape: Sequence[Dim], dtype: npt.DTypeLike = F32) -> Value:
        """In [0, 1), different at each run, and repeatable through `Session(seed=...)`."""
        if not is_float(np.dtype(dtype)):
            raise ModelError(f"random numbers must be floats, got {np.dtype(dtype).name}")
        bits = float_info(dtype).nmant + 1
        whole = self.cast(self._random_bits(shape) >> (64 - bits), "int64" if bits > 24 else "int32")
        return self.cast(self.cast(whole, F64 if bits > 24 else F32) * 2.0**-bits, dtype)

    def random_normal(self, shape: Sequence[Dim], dtype: npt.DTypeLike = F32) -> Value:
        """Mean 0 and variance 1, by the Box-Muller transform."""
        working = F64 if dtype == F64 else F32
        radius = self.map("sqrt", self.map("log", 1 - self.random_uniform(shape, working)) * -2)
        return self.cast(radius * self.map("cos", self.random_uniform(shape, working) * (2 * math.pi)), dtype)

    def random_choice(self, logits: Value, count: Dim) -> Value:
        """int64 [batch, count] class indices, drawn by the unnormalised log-probabilities [batch, classes]."""
        totals = self.cumulate("add", self.softmax(self.cast(logits, F32)), 1)
        draws = self.random_uniform([logits.shape[0], count, 1]) * totals[:, None, -1:]
        return self.clip(self.sum(self.cast(totals[:, None, :] <= draws, "int64"), 2), high=logits.shape[1] - 1)
