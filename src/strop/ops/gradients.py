"""The two operators that only training needs. Each is whole until a pass expands it."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

import numpy as np

from strop.ir.dims import product
from strop.ir.graph import Role, Value
from strop.ir.records import record
from strop.ir.types import Array, TensorType
from strop.ops.base import FLOAT, Composite, Rules
from strop.ops.elementwise import Elementwise
from strop.ops.spatial import Window, under_taps

if TYPE_CHECKING:
    from strop.builder import GraphBuilder


@record
class Detach(Composite, Elementwise):
    """Its input, through which no gradient passes."""

    def infer(self, rules: Rules, x: TensorType) -> TensorType:
        return x

    def evaluate(self, x: Array) -> Array:
        return x

    def expand(self, b: GraphBuilder, x: Value) -> Value:
        return x


@record
class FilterGradient(Composite):
    """From a Conv's input and the gradient of its result, the gradient of its weights, in their layout."""

    windows: tuple[Window, ...]
    groups: int = 1
    role = Role.ANCHOR
    rereads = True

    def infer(self, rules: Rules, x: TensorType, g: TensorType) -> TensorType:
        rules.same_dtype(x, g)
        rules.category(x, FLOAT)
        rules.require(x.rank == g.rank == len(self.windows) + 2, f"the windows do not suit {x} and {g}")
        return x.with_shape((*(w.size for w in self.windows), x.shape[-1] // self.groups, g.shape[-1]))

    def evaluate(self, x: Array, g: Array) -> Array:
        pixels, inputs = math.prod(g.shape[:-1]), x.shape[-1] // self.groups
        right = g.reshape(pixels, self.groups, g.shape[-1] // self.groups).transpose(1, 0, 2)
        result = np.empty((*(w.size for w in self.windows), inputs, g.shape[-1]), x.dtype)
        for tap, part in under_taps(x, self.windows, 0):
            left = part.reshape(pixels, self.groups, inputs).transpose(1, 2, 0)
            result[tap] = (left @ right).transpose(1, 0, 2).reshape(inputs, g.shape[-1])
        return result

    def expand(self, b: GraphBuilder, x: Value, g: Value) -> Value:
        """A product over all pixels for each tap."""
        pixels, inputs = product(g.shape[:-1]), x.shape[-1] // self.groups
        right = b.reshape(g, [pixels, self.groups, g.shape[-1] // self.groups])
        parts = [b.pad(x, [0, *(w.before for w in self.windows), 0], [0, *(w.after for w in self.windows), 0])]
        for axis, w in enumerate(self.windows, 1):
            starts = range(0, w.span, w.dilation)
            parts = [b.narrow(part, axis, start, g.shape[axis], w.stride) for part in parts for start in starts]

        def for_tap(part: Value) -> Value:
            left = b.reshape(part, [pixels, self.groups, inputs])
            if inputs == 1:
                return b.sum(left * right, 0, keep=True)
            return b.transpose(b.transpose(left, [1, 2, 0]) @ b.transpose(right, [1, 0, 2]), [1, 0, 2])

        return b.reshape(b.stack(list(map(for_tap, parts))), [*(w.size for w in self.windows), inputs, g.shape[-1]])
