"""Attention and rotary embeddings, each whole until a pass expands it. Tensors are [batch, heads, time, size]."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import numpy as np

from strop.ir.dims import Dim
from strop.ir.graph import Role, Value
from strop.ir.records import record
from strop.ir.types import BOOL, F64, I64, Array, TensorType, working_type
from strop.ops.base import FLOAT, NUMBER, Composite, Rules, ints

if TYPE_CHECKING:
    from strop.builder import GraphBuilder

T = TypeVar("T")


class Stages(NamedTuple):
    """What attention computes on its way. All but the output are [batch, heads, queries, keys]."""

    scaled: Value
    capped: Value
    masked: Value
    weights: Value
    output: Value


@record
class Attention(Composite):
    """softmax(mask(cap(q · k × scale))) · v. Inputs: q, k, v, the offset, the sink if there is one, then any masks.

    Query i stands at key `offset + i`, where the offset is an int64 scalar or [batch, 1, 1, 1]. It sees the keys from
    `behind` before that to `ahead` after it. None sets no limit, and causal attention has `ahead` = 0.

    Masks broadcast to [batch, heads, queries, keys]: a boolean one hides where it is false, and any other is added.
    The sink broadcasts to [batch, heads, queries, 1]. It is one more score, which takes weight but has no value.
    """

    scale: float | None = None  # None stands for 1 / sqrt(size)
    group: Dim = 1  # how many neighbouring heads of q share each head of k and v
    behind: int | None = None
    ahead: int | None = None
    cap: float = 0.0  # if positive, a score s becomes cap × tanh(s / cap)
    has_sink: bool = False
    zero_hidden_rows: bool = False  # whether a query that sees no key gives zeros, and not NaN
    zero_nan_rows: bool = False  # whether one whose weights are NaN for any reason does
    hidden: float = -math.inf  # the score that a boolean mask leaves where it hides. A window needs the default

    role = Role.ANCHOR
    rereads = True

    def sink_and_masks(self, extras: Sequence[T]) -> tuple[T | None, Sequence[T]]:
        """From the inputs after the offset."""
        return (extras[0], extras[1:]) if self.has_sink else (None, extras)

    def infer(
        self, rules: Rules, q: TensorType, k: TensorType, v: TensorType, offset: TensorType, *extras: TensorType
    ) -> TensorType:
        rules.require(q.rank == k.rank == v.rank == 4, f"the ranks of {q}, {k} and {v} must be 4")
        rules.require(all(x.rank <= 4 for x in extras), "a mask cannot have more than 4 axes")
        rules.require(offset.dtype == I64 and offset.rank in (0, 4), f"an offset cannot be {offset}")
        for x in (q, k, v):
            rules.category(x, FLOAT)
        rules.same_dtype(*(TensorType(working_type(x.dtype), ()) for x in (q, k, v)))
        if isinstance(k.shape[1], int) or not isinstance(self.group, int):  # else it may be an empty axis of a batch
            rules.at_least(k.shape[1], 1, "the number of heads")
        rules.equal(k.shape[1], v.shape[1], "the numbers of heads of the keys and of the values")
        rules.equal(q.shape[1], k.shape[1] * self.group, "the heads of the queries and a multiple of the keys' heads")
        rules.equal(q.shape[3], k.shape[3], "the sizes of the queries and of the keys")
        rules.equal(k.shape[2], v.shape[2], "the numbers of keys and of values")
        (batch,) = rules.broadcast(*(x.shape[:1] for x in (q, k, v, offset, *extras) if x.rank == 4))
        sink, masks = self.sink_and_masks(extras)
        for x, keys in [*((mask, k.shape[2]) for mask in masks), *([(sink, 1)] if sink else [])]:
            rules.category(x, (*NUMBER, "bool"), "a mask")
            for size, target in zip(x.shape[::-1], (keys, q.shape[2], q.shape[1]), strict=False):
                rules.stretches(size, target)
        return q.with_shape((batch, *q.shape[1:3], v.shape[3]))

    def evaluate(self, q: Array, k: Array, v: Array, offset: Array, *extras: Array) -> Any:
        sink, masks = self.sink_and_masks(extras)
        k, v = (np.repeat(x.astype(F64), ints([self.group])[0], 1) for x in (k, v))
        scores = q @ k.swapaxes(2, 3) * (np.float64(q.shape[3]) ** -0.5 if self.scale is None else self.scale)
        scores = np.tanh(scores / self.cap) * self.cap if self.cap > 0 else scores
        distance = np.arange(k.shape[2]) - np.arange(q.shape[2])[:, None] - offset
        behind, ahead = (math.inf if limit is None else limit for limit in (self.behind, self.ahead))
        for mask in (*masks, (distance >= -behind) & (distance <= ahead)):
            scores = np.where(mask, scores, self.hidden) if mask.dtype == BOOL else scores + mask
        best, extra = scores.max(-1, keepdims=True, initial=-np.inf), -np.inf if sink is None else sink
        peak = np.maximum(best, extra)
        powers = np.exp(scores - peak)
        weights = powers / (powers.sum(-1, keepdims=True) + np.exp(extra - peak))
        output = (np.nan_to_num(weights) if self.zero_nan_rows else weights) @ v
        return np.where(best == -np.inf, 0, output) if self.zero_hidden_rows else output

    def expand(self, b: GraphBuilder, q: Value, k: Value, v: Value, offset: Value, *extras: Value) -> Value:
        return self.stages(b, q, k, v, offset, *extras).output

    def window_masks(self, b: GraphBuilder, queries: Dim, keys: Dim, offset: Value) -> list[Value]:
        here, there, masks = b.iota(queries)[:, None] + offset, b.iota(keys), []
        if self.behind is not None:
            masks.append(there >= here - self.behind)
        if self.ahead is not None:
            masks.append(there <= (here + self.ahead if self.ahead else here))
        return masks

    def stages(self, b: GraphBuilder, q: Value, k: Value, v: Value, offset: Value, *extras: Value) -> Stages:
        """As a product, the masks, a softmax and a product.

        If no heads are shared, the tensors may have any leading axes that broadcast.
        """
        sink, given = self.sink_and_masks(extras)
        masks = [*given, *self.window_masks(b, q.shape[-2], k.shape[-2], offset)]

        def grouped(x: Value) -> Value:
            x = b.reshape(b.widened(x), (1,) * (q.rank - x.rank) + x.shape)
            if self.group == 1:
                return x
            heads = [k.shape[1], self.group] if x.shape[1] == q.shape[1] else [x.shape[1], 1]
            return b.reshape(x, [x.shape[0], *heads, *x.shape[2:]])

        def ungrouped(x: Value) -> Value:
            x = x if self.group == 1 else b.reshape(x, [x.shape[0], q.shape[1], *x.shape[-2:]])
            return b.restore_type(x, q.dtype)

        def with_masks(scores: Value) -> Value:
            for mask in map(grouped, masks):
                scores = (
                    b.where(mask, scores, self.hidden) if mask.dtype == BOOL else scores + b.cast(mask, scores.dtype)
                )
            return scores

        scores = grouped(q) @ b.move_axis(grouped(k), -1, -2)
        scale = b.tensor(q.shape[-1], F64) ** -0.5 if self.scale is None else b.tensor(self.scale, F64)
        scaled = scores * b.cast(scale, scores.dtype)
        capped = b.map("tanh", scaled / self.cap) * self.cap if self.cap > 0 else scaled
        masked = with_masks(capped)
        if sink:
            extra = b.expand(b.cast(grouped(sink), masked.dtype), [*masked.shape[:-1], 1])
            weights = b.narrow(b.softmax(b.concat([masked, extra], -1)), -1, 0, masked.shape[-1])
        else:
            weights = b.softmax(masked)
        if self.zero_nan_rows:
            weights = b.where(b.map("equal", weights, weights), weights, 0)
        output = weights @ grouped(v)
        if self.zero_hidden_rows and masks:
            seen = b.reduce("max", with_masks(b.tensor(0, scores.dtype)), -1, keep=True) > -math.inf
            output, weights = b.where(seen, output, 0), b.where(seen, weights, 0)
        return Stages(*map(ungrouped, (scaled, capped, masked, weights, output)))


@record
class RotaryEmbedding(Composite):
    """Turns pairs from the start of each head of x. Inputs: x, and cosines and sines [batch, time, pairs].

    The two of a pair are neighbours if `interleaved`, and else `pairs` apart.
    """

    interleaved: bool = False

    def infer(self, rules: Rules, x: TensorType, cos: TensorType, sin: TensorType) -> TensorType:
        rules.require(x.rank == 4, f"the input must have rank 4, got {x}")
        rules.category(x, FLOAT)
        rules.same_dtype(*(TensorType(working_type(y.dtype), ()) for y in (x, cos, sin)))
        for table in (cos, sin):
            rules.require(table.rank == 3, f"the cosines and sines at each position must have rank 3, got {table}")
            rules.stretches(table.shape[0], x.shape[0])
            rules.stretches(table.shape[1], x.shape[2])
        pairs = rules.equal(cos.shape[2], sin.shape[2], "the numbers of cosines and of sines")
        rules.at_least(x.shape[3], 2 * pairs, "the size of a head")
        return x

    def evaluate(self, x: Array, cos: Array, sin: Array) -> Array:
        pairs, result = cos.shape[2], x.copy()
        apart = slice(0, pairs), slice(pairs, 2 * pairs)
        first, second = (slice(0, 2 * pairs, 2), slice(1, 2 * pairs, 2)) if self.interleaved else apart
        turned = (x[..., first] + 1j * x[..., second]) * (cos + 1j * sin)[:, None]
        result[..., first], result[..., second] = turned.real, turned.imag
        return result

    def expand(self, b: GraphBuilder, x: Value, cos: Value, sin: Value) -> Value:
        pairs, size = cos.shape[-1], x.shape[-1]
        cos, sin, wide = (b.widened(y) for y in (cos[:, None], sin[:, None], x))
        if self.interleaved:
            first, second = (b.narrow(wide, -1, start, pairs, 2) for start in (0, 1))
        else:
            first, second = (b.narrow(wide, -1, start, pairs) for start in (0, pairs))
        turned = b.stack([first * cos - second * sin, first * sin + second * cos], -1 if self.interleaved else -2)
        turned = b.restore_type(b.reshape(turned, [*x.shape[:-1], 2 * pairs]), x.dtype)
        return turned if 2 * pairs == size else b.concat([turned, b.narrow(x, -1, 2 * pairs, size - 2 * pairs)], -1)
