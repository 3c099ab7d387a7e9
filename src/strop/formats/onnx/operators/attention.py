"""Attention and rotary embeddings, in the one form that the compiler fuses: product, masks, softmax, product."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from strop.builder import GraphBuilder
from strop.builder.core import Operand
from strop.builder.rearranging import widened
from strop.formats.common.registry import check_rank
from strop.formats.onnx.operators.linear import transposed
from strop.formats.onnx.registry import Node, operator
from strop.ir import dims
from strop.ir.dims import Dim
from strop.ir.graph import Value
from strop.ir.types import BOOL, F64


def split_heads(b: GraphBuilder, x: Value, heads: Dim) -> Value:
    """[batch, time, heads × size] as [batch, heads, time, size]."""
    check_rank(x, "3", "a tensor whose heads are not yet apart")
    batch, time, width = x.shape
    return b.move_axis(b.reshape(x, [batch, time, heads, dims.floordiv(width, heads)]), 2, 1)


def merge_heads(b: GraphBuilder, x: Value) -> Value:
    batch, heads, time, size = x.shape
    return b.reshape(b.move_axis(x, 1, 2), [batch, time, heads * size])


def window_masks(b: GraphBuilder, queries: Dim, keys: Dim, offset: Operand, behind: int, ahead: int) -> list[Value]:
    """Which keys lie near enough to each query, the first of which stands at `offset`. −1 sets no limit."""
    here, there = b.iota(queries)[:, None] + offset, b.iota(keys)
    return [there >= here - behind] * (behind >= 0) + [there <= (here + ahead if ahead else here)] * (ahead >= 0)


@dataclass(frozen=True)
class Attended:
    """`stages` are the scores as multiplied, capped and masked, and then the weights."""

    output: Value
    stages: list[Value]


def attend(
    b: GraphBuilder,
    node: Node,
    q: Value,
    k: Value,
    v: Value,
    masks: Sequence[Value],
    *,
    zero_hidden_rows: bool = False,
    sink: Value | None = None,
) -> Attended:
    """All are [batch, heads, time, size], where several heads of q may share one of k and v.

    Masks broadcast to the scores: a boolean one hides where it is false, and any other is added. `sink` is one more
    score for each head, which takes weight but has no value.
    """
    with b.rules() as rules:
        rules.require(q.rank == k.rank == v.rank == 4, f"the ranks of {q.type}, {k.type} and {v.type} must agree")
        rules.require(all(mask.rank <= 4 for mask in masks), "a mask cannot have more than 4 axes")
        rules.at_least(k.shape[1], 1, "the number of heads")
        rules.equal(k.shape[1], v.shape[1], "the numbers of heads of the keys and of the values")
    dtype, (_, heads, _, size), shared = q.dtype, q.shape, k.shape[1]

    def grouped(x: Value) -> Value:
        x = b.reshape(x if x.dtype == BOOL else widened(b, x), (1,) * (4 - x.rank) + x.shape)
        if heads == shared:
            return x
        return b.reshape(
            x, [x.shape[0], *([shared, heads // shared] if x.shape[1] == heads else [x.shape[1], 1]), *x.shape[2:]]
        )

    def masked(scores: Value) -> Value:
        for mask in map(grouped, masks):
            scores = b.where(mask, scores, -math.inf) if mask.dtype == BOOL else scores + b.cast(mask, scores.dtype)
        return scores

    scores = grouped(q) @ transposed(b, grouped(k))
    stages = [scores * b.cast(node.get("scale") or b.tensor(size, F64) ** -0.5, scores.dtype)]
    cap = node.get("softcap", 0.0)
    stages.append(b.map("tanh", stages[0] / cap) * cap if cap > 0 else stages[0])
    stages.append(masked(stages[1]))
    if sink:
        extra = b.expand(grouped(b.along(sink, 1, 4)), [*scores.shape[:-1], 1])
        weights = b.narrow(b.softmax(b.concat([stages[2], extra], -1)), -1, 0, scores.shape[-1])
    else:
        weights = b.softmax(stages[2])
    output = weights @ grouped(v)
    if zero_hidden_rows and masks:  # after the second product, to leave the fused form whole
        seen = b.reduce("max", masked(b.tensor(0, scores.dtype)), -1, keep=True) > -math.inf
        output, weights = b.where(seen, output, 0), b.where(seen, weights, 0)
    output, *stages = (
        b.restore_type(b.reshape(x, [x.shape[0], heads, *x.shape[-2:]]), dtype) for x in (output, *stages, weights)
    )
    return Attended(output, stages)


def with_past(b: GraphBuilder, past: Value | None, new: Value) -> Value:
    return b.concat([past, new], 2) if past else new


@operator("Attention", ranks="3|4 3|4 3|4 1|2|3|4 4 4 1")
def attention(
    b: GraphBuilder,
    node: Node,
    q: Value,
    k: Value,
    v: Value,
    mask: Value | None = None,
    past_k: Value | None = None,
    past_v: Value | None = None,
    key_counts: Value | None = None,
) -> tuple[Value, ...]:
    flat = q.rank == 3
    if flat:
        q, (k, v) = split_heads(b, q, node["q_num_heads"]), (split_heads(b, x, node["kv_num_heads"]) for x in (k, v))
    k, v = with_past(b, past_k, k), with_past(b, past_v, v)
    check_rank(k, "4", "the keys")
    queries, keys, masks = q.shape[2], k.shape[2], []
    offset: Operand = past_k.shape[2] if past_k else 0
    if mask:
        short = [0] * (mask.rank - 1) + [dims.maximum(keys - mask.shape[-1], 0)]
        mask = mask if mask.dtype == BOOL else b.cast(mask, widened(b, q).dtype)
        mask = b.pad(mask, [0] * mask.rank, short, fill=False if mask.dtype == BOOL else -math.inf)
        masks.append(b.reshape(mask, [*mask.shape[:-1], keys]))
    if key_counts:
        masks.append(b.iota(keys) < b.along(key_counts, 0, 4))
        offset = b.along(key_counts, 0, 4) - queries
    behind, ahead = node.get("left_window_size", -1), 0 if node.get("is_causal") else node.get("right_window_size", -1)
    may_hide_rows = bool(masks) or behind >= 0
    masks += window_masks(b, queries, keys, offset, behind, ahead)
    result = attend(b, node, q, k, v, masks, zero_hidden_rows=may_hide_rows)
    stage = node.choice("qk_matmul_output_mode", 0, dict(enumerate(result.stages)))
    return merge_heads(b, result.output) if flat else result.output, k, v, stage


def rotated(b: GraphBuilder, x: Value, cos: Value, sin: Value, *, interleaved: object) -> Value:
    """Turns pairs from the start of each head of x by angles [batch, time, pairs]."""
    check_rank(cos, "3", "the cosines at each position")
    check_rank(sin, "3", "the sines at each position")
    pairs, size = cos.shape[-1], x.shape[-1]
    cos, sin, wide = (widened(b, y) for y in (cos[:, None], sin[:, None], x))
    first, second = (b.narrow(wide, -1, *((i, pairs, 2) if interleaved else (i * pairs, pairs))) for i in range(2))
    turned = b.stack([first * cos - second * sin, first * sin + second * cos], -1 if interleaved else -2)
    turned = b.restore_type(b.reshape(turned, [*x.shape[:-1], 2 * pairs]), x.dtype)
    return turned if 2 * pairs == size else b.concat([turned, b.narrow(x, -1, 2 * pairs, size - 2 * pairs)], -1)


def _rotary(b: GraphBuilder, node: Node, x: Value, cos: Value, sin: Value, positions: Value | None) -> Value:
    heads = (
        x if x.rank == 4 else split_heads(b, x, node.get("num_heads") or dims.floordiv(x.shape[2], 2 * cos.shape[-1]))
    )
    pairs = node.get("rotary_embedding_dim", 0) // 2 or cos.shape[-1]
    cos, sin = (b.narrow(b.gather(table, positions) if positions else table, -1, 0, pairs) for table in (cos, sin))
    y = rotated(b, heads, cos, sin, interleaved=node.get("interleaved"))
    return y if x.rank == 4 else merge_heads(b, y)


@operator("RotaryEmbedding", ranks="3|4 2|3 2|3 2")
def rotary(b: GraphBuilder, node: Node, x: Value, cos: Value, sin: Value, positions: Value | None = None) -> Value:
    return _rotary(b, node, x, cos, sin, positions)


@operator("com.microsoft.RotaryEmbedding", ranks="3|4 0|1|2 2 2")
def rotary_from_offset(b: GraphBuilder, node: Node, x: Value, positions: Value, cos: Value, sin: Value) -> Value:
    node.choice("is_packed_batching", 0, {0: None})
    node.choice("scale", 1.0, {1.0: None})
    if positions.rank < 2:  # then it is the position of the first step
        positions = (b.iota(x.shape[-2]) + b.reshape(positions, ()))[None]
    return _rotary(b, node, x, cos, sin, positions)
