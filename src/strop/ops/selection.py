"""Composites that find a few elements among many. A back end that keeps them spends next to nothing on the others."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from strop.ir.dims import Dim, Shape
from strop.ir.graph import Role, Value
from strop.ir.records import record
from strop.ir.types import BOOL, F32, F64, I32, I64, Array, TensorType
from strop.ops.base import NUMBER, PYTHON_STEP, Composite, Rules, ints
from strop.ops.elementwise import ORDERED
from strop.ops.ordering import TopK

if TYPE_CHECKING:
    from strop.builder import GraphBuilder

_FEW_KEYS = 8  # which are all compared


@record
class TruePositions(Composite):
    """The positions of the true elements of a vector, of which there must be exactly `count`."""

    count: Dim
    role = Role.ANCHOR

    def infer(self, rules: Rules, mask: TensorType) -> TensorType:
        rules.require(mask.dtype == BOOL and mask.rank == 1, f"the mask must be a vector of bool, got {mask}")
        return TensorType(I64, (self.count,))

    def evaluate(self, mask: Array) -> Array:
        return np.flatnonzero(mask)

    def expand(self, b: GraphBuilder, mask: Value) -> Value:
        places = b.where(mask, b.cumulate("add", b.cast(mask, I64), 0) - 1, self.count)  # the false go to a spare place
        return b.narrow(b.scatter_nd(b.full([self.count + 1], 0), places[:, None], b.iota(mask.size)), 0, 0, self.count)


@record
class FirstEqual(Composite):
    """For each element of a vector, the position of the first that equals it. NaN equals only itself."""

    role = Role.ANCHOR

    def infer(self, rules: Rules, x: TensorType) -> TensorType:
        rules.require(x.rank == 1, f"the input must be a vector, got {x}")
        rules.category(x, ORDERED)
        return TensorType(I64, x.shape)

    def evaluate(self, x: Array) -> Array:
        _, first, which = np.unique(x, return_index=True, return_inverse=True)
        return np.where(x == x, first[which], np.arange(x.size))

    def expand(self, b: GraphBuilder, x: Value) -> Value:
        in_order, order = b.top_k(x, x.size, largest=False)
        return first_of_equal_rows(b, in_order[:, None], order)


def first_of_equal_rows(b: GraphBuilder, in_order: Value, order: Value) -> Value:
    """`FirstEqual` for the rows of a matrix, from the result of a stable sort and where each of its rows came from."""
    places = b.iota(order.size)
    previous = b.gather(in_order, b.relu(places - 1))
    starts = ~b.reduce("min", b.map("equal", in_order, previous), 1) | b.map("equal", places, 0)
    first = b.gather(b.gather(order, b.true_positions(starts)), b.cumulate("add", b.cast(starts, I64), 0) - 1)
    return b.scatter_nd(order, order[:, None], first)


def overlaps(b: GraphBuilder, boxes: Value, others: Value) -> Value:
    """The intersection over union of boxes [..., 4] that broadcast. It is 0 where they do not meet."""

    def area(low: Value, high: Value) -> Value:
        sides = b.relu(high - low)
        return sides[..., 0] * sides[..., 1]

    shared = area(b.map("max", boxes[..., :2], others[..., :2]), b.map("min", boxes[..., 2:], others[..., 2:]))
    both = area(boxes[..., :2], boxes[..., 2:]) + area(others[..., :2], others[..., 2:])
    return b.where(shared > 0, shared / (both - shared), 0)


@record
class SelectBoxes(Composite):
    """Non-maximum suppression by score: the positions of up to `count` boxes, best first, and −1 after the last.

    It takes boxes [..., n, 4] as `Suppress` does, but in any order; scores and candidates [..., n]; and a threshold.
    Soft suppression has positive scores and two more scalars. Each box that is kept multiplies the others' scores by
    exp(`decay` × overlap²), and those that are not above `floor` then are dropped.
    """

    count: Dim
    role = Role.ANCHOR

    def infer(
        self, rules: Rules, boxes: TensorType, scores: TensorType, candidates: TensorType, *scalars: TensorType
    ) -> TensorType:
        rules.axes(scores, scores.rank - 1)
        rules.category(scores, ORDERED)
        rules.require(boxes == TensorType(F32, (*scores.shape, 4)), f"the boxes {boxes} do not suit {scores}")
        rules.require(candidates == TensorType(BOOL, scores.shape), f"{candidates} does not choose among {scores}")
        rules.require(all(x == TensorType(F32, ()) for x in scalars), "the thresholds must be float32 scalars")
        rules.at_least(scores.shape[-1], self.count, "the number of boxes")
        return TensorType(I64, (*scores.shape[:-1], self.count))

    def evaluate(self, boxes: Array, scores: Array, candidates: Array, threshold: Array, *soft: Array) -> Array:
        found = np.full((*scores.shape[:-1], *ints([self.count])), -1, I64)
        for group in np.ndindex(*scores.shape[:-1]):
            low, high, now = boxes[group][:, :2], boxes[group][:, 2:], scores[group]
            areas, left = (high - low).prod(-1), np.flatnonzero(candidates[group])
            for place in range(found.shape[-1]):
                if not left.size:
                    break
                found[*group, place] = best = left[TopK(1).evaluate(now[left])[0]]
                shared = np.maximum(np.minimum(high, high[best]) - np.maximum(low, low[best]), 0).prod(-1)
                overlap = shared / (areas + areas[best] - shared)
                left = left[(left != best) & ~(overlap[left] > threshold)]
                if soft:
                    now = now * np.exp(soft[0] * np.where(overlap > 0, overlap, 0) ** 2)
                    left = left[now[left] > soft[1]]
        return found

    def folding_cost(self, size: int, *arrays: Array) -> int:
        return size * (PYTHON_STEP + int(arrays[1].shape[-1]))

    def expand(
        self, b: GraphBuilder, boxes: Value, scores: Value, candidates: Value, threshold: Value, *soft: Value
    ) -> Value:
        if soft:
            return self._softly(b, boxes, b.where(candidates, scores, -math.inf), threshold, *soft)
        _, order = b.top_k(scores, scores.shape[-1])
        ranked = b.gather_nd(boxes, order[..., None], batch_axes=order.rank - 1)
        kept = b.suppress(ranked, b.gather_elements(candidates, order, -1), threshold, b.tensor(self.count))
        is_kept, places = b.top_k(b.cast(kept, I32), self.count)
        return b.where(is_kept > 0, b.gather_elements(order, places, -1), -1)

    def _softly(self, b: GraphBuilder, boxes: Value, scores: Value, threshold: Value, *soft: Value) -> Value:
        decay, floor = soft
        places, turns = b.iota(scores.shape[-1]), b.iota(self.count)

        def choose(turn: Value, scores: Value, found: Value) -> list[Value]:
            best = b.arg_reduce("max", b.pad(scores, [0] * scores.rank, spare, fill=-math.inf), -1, keep=True)
            is_best = b.map("equal", places, best)
            overlap = overlaps(b, boxes, b.sum(b.where(is_best[..., None], boxes, 0), -2, keep=True))
            lowered = scores * b.map("exp", decay * overlap * overlap)
            stays = (lowered > floor) & ~(overlap > threshold) & ~is_best
            is_found = b.map("equal", turns, turn) & (b.reduce("max", scores, -1, keep=True) > -math.inf)
            return [turn + 1, b.where(stays, lowered, -math.inf), b.where(is_found, best, found)]

        spare = [0] * (scores.rank - 1) + [1]  # so that there is a best of no boxes
        start = [b.tensor(0), scores, b.full([*scores.shape[:-1], self.count], -1)]
        return b.while_loop(lambda turn, *_: turn < self.count, choose, start)[2]


def search_sorted(b: GraphBuilder, table: Value, x: Value) -> Value:
    """How many elements of an ascending table [..., n] are not above each of x [..., m], as int32. NaN is above all.

    A table of rank 1 serves an x of any shape.
    """
    size, count = table.shape[-1], b.full(x.shape, 0, I32)
    if isinstance(size, int) and size <= _FEW_KEYS:
        rows = table if table.rank == 1 else table[..., None, :]
        return b.sum(b.cast(~(x[..., None] < rows), I32), -1)

    def advanced(step: Value, count: Value) -> list[Value]:
        probe = b.map("min", count + step, size)
        entry = b.gather(table, probe - 1) if table.rank == 1 else b.gather_elements(table, probe - 1, -1)
        return [step // 2, b.where(x < entry, count, probe)]

    powers = b.constant(1 << np.arange(31), I32)
    first = b.reduce("max", b.where(b.cast(powers, F64) <= b.tensor(size, F64), powers, 0))
    return b.while_loop(lambda step, _: step > 0, advanced, [first, count])[1]


@record
class Find(Composite):
    """Where each element of x last stands among constant keys, as int32, or −1. NaN finds NaN."""

    def infer(self, rules: Rules, x: TensorType, keys: TensorType) -> TensorType:
        rules.same_dtype(x, keys)
        rules.category(x, NUMBER)
        rules.require(keys.rank == 1 and keys.size != 0, f"the keys must be a vector that is not empty, got {keys}")
        return TensorType(I32, x.shape)

    def evaluate(self, x: Array, keys: Array) -> Array:
        distinct, places = last_places(keys)
        at = np.minimum(np.searchsorted(distinct, x), distinct.size - 1)
        return np.where((distinct[at] == x) | ((distinct[at] != distinct[at]) & (x != x)), places[at], -1)

    def working_axes(self, shape: Shape) -> Sequence[int]:
        return ()

    def expand(self, b: GraphBuilder, x: Value, keys: Value) -> Value:
        distinct, places = last_places(b.array(keys))
        if distinct.size <= _FEW_KEYS:
            found = b.full(x.shape, -1, I32)
            for key, place in zip(distinct, places, strict=True):
                found = b.where(b.map("equal", x, key) if key == key else ~b.map("equal", x, x), place, found)
            return found
        table = b.constant(distinct[distinct == distinct])
        at = b.relu(search_sorted(b, table, x) - 1)
        found = b.where(b.map("equal", b.gather(table, at), x), b.gather(b.constant(places), at), -1)
        return found if table.size == distinct.size else b.where(b.map("equal", x, x), found, places[-1])


def last_places(keys: Array) -> tuple[Array, Array]:
    """The distinct keys in ascending order, and where each last stands."""
    distinct, from_the_end = np.unique(keys[::-1], return_index=True)
    return distinct, (keys.size - 1 - from_the_end).astype(I32)
