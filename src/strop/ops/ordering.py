"""Sorting, and the greedy choice of boxes."""

from collections.abc import Sequence

import numpy as np

from strop.ir.dims import Dim, Shape
from strop.ir.graph import Role
from strop.ir.records import record
from strop.ir.types import BOOL, F32, I64, Array, TensorType
from strop.ops.base import PYTHON_STEP, Op, Rules, ints
from strop.ops.elementwise import ORDERED


@record
class TopK(Op):
    """The indices of the largest (or smallest) `count` elements of the last axis, in order.

    Equal elements keep their order, and NaN is larger than every number.
    """

    count: Dim
    largest: bool = True
    role = Role.ANCHOR

    def infer(self, rules: Rules, x: TensorType) -> TensorType:
        rules.axes(x, x.rank - 1)
        rules.category(x, ORDERED)
        rules.at_least(x.shape[-1], self.count, "the number of elements to choose from")
        return TensorType(I64, (*x.shape[:-1], self.count))

    def evaluate(self, x: Array) -> Array:
        if self.largest:
            order = x.shape[-1] - 1 - np.argsort(x[..., ::-1], -1, kind="stable")[..., ::-1]
        else:
            order = np.argsort(x, -1, kind="stable")
        return np.asarray(order[..., slice(*ints([self.count]))])

    def working_axes(self, shape: Shape) -> Sequence[int]:
        return (len(shape) - 1,)

    def folding_cost(self, size: int, *arrays: Array) -> int:
        return 4 * super().folding_cost(size, *arrays)


@record
class Suppress(Op):
    """Non-maximum suppression: which boxes to keep, going through them in order.

    Boxes are float32 [..., n, 4], as (low y, low x, high y, high x). One is kept if it is a candidate, fewer than
    `limit` are kept so far, and its intersection over union with each of those is not above `threshold`.
    """

    role = Role.ANCHOR

    def infer(
        self, rules: Rules, boxes: TensorType, candidates: TensorType, threshold: TensorType, limit: TensorType
    ) -> TensorType:
        rules.require(boxes.dtype == F32 and boxes.rank > 1, f"boxes must be float32[..., n, 4], got {boxes}")
        rules.require(candidates == TensorType(BOOL, boxes.shape[:-1]), f"{candidates} does not choose among {boxes}")
        rules.require(threshold == TensorType(F32, ()), f"the threshold must be a float32 scalar, got {threshold}")
        rules.require(limit == TensorType(I64, ()), f"the limit must be an int64 scalar, got {limit}")
        rules.equal(boxes.shape[-1], 4, "the coordinates of a box")
        return candidates

    def evaluate(self, boxes: Array, candidates: Array, threshold: Array, limit: Array) -> Array:
        keep = np.zeros_like(candidates)
        for group in np.ndindex(*candidates.shape[:-1]):
            low, high = boxes[group][:, :2], boxes[group][:, 2:]
            areas = (high - low).prod(-1)
            kept: list[int] = []
            for i in np.flatnonzero(candidates[group]):
                if len(kept) >= limit:
                    break
                shared = np.maximum(np.minimum(high[kept], high[i]) - np.maximum(low[kept], low[i]), 0).prod(-1)
                if not (shared / (areas[kept] + areas[i] - shared) > threshold).any():
                    kept.append(int(i))
            keep[group][kept] = True
        return keep

    def folding_cost(self, size: int, *arrays: Array) -> int:
        return size * (PYTHON_STEP + int(arrays[1].shape[-1]))
