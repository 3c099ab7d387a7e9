"""The standard attention and rotary embeddings."""

import math
from typing import Any

from strop.builder import GraphBuilder
from strop.builder.core import Operand
from strop.formats.common.registry import check_rank
from strop.formats.onnx.read.registry import Node, counted, operator
from strop.ir import dims
from strop.ir.dims import Dim
from strop.ir.graph import Value
from strop.ir.types import BOOL, I64
from strop.ops.attention import Attention, RotaryEmbedding, Stages


def split_heads(b: GraphBuilder, x: Value, heads: Dim) -> Value:
    """[batch, time, heads × size] as [batch, heads, time, size]."""
    check_rank(x, "3", "a tensor whose heads are not yet apart")
    batch, time, width = x.shape
    return b.move_axis(b.reshape(x, [batch, time, heads, dims.floordiv(width, heads)]), 2, 1)


def merge_heads(b: GraphBuilder, x: Value) -> Value:
    batch, heads, time, size = x.shape
    return b.reshape(b.move_axis(x, 1, 2), [batch, time, heads * size])


def attention_of(node: Node, q: Value, k: Value, **fields: Any) -> Attention:
    """With the node's scale and cap, and the groups that these heads form."""
    check_rank(q, "4", "the queries")
    check_rank(k, "4", "the keys")
    group = dims.floordiv(q.shape[1], k.shape[1])
    return Attention(node.get("scale") or None, group, cap=float(node.get("softcap", 0)), **fields)


def attention_stages(b: GraphBuilder, op: Attention, *inputs: Value) -> Stages:
    """For a node that must give its scores too."""
    with b.rules() as rules:
        op.infer(rules, *(x.type for x in inputs))
    return op.stages(b, *inputs)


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
        mask = mask if mask.dtype == BOOL else b.cast(mask, b.widened(q).dtype)
        mask = b.pad(mask, [0] * mask.rank, short, fill=False if mask.dtype == BOOL else -math.inf)
        masks.append(b.reshape(mask, [*mask.shape[:-1], keys]))
    if key_counts:
        masks.append(b.iota(keys) < b.along(key_counts, 0, 4))
        offset = b.along(key_counts, 0, 4) - queries
    behind, ahead = node.get("left_window_size", -1), 0 if node.get("is_causal") else node.get("right_window_size", -1)
    window = {"behind": behind if behind >= 0 else None, "ahead": ahead if ahead >= 0 else None}
    op = attention_of(node, q, k, **window, zero_hidden_rows=bool(masks) or behind >= 0)
    inputs = q, k, v, b.tensor(offset), *masks
    stage = node.choice("qk_matmul_output_mode", 0, dict(enumerate(range(4))))
    if node.wants(3):
        stages = attention_stages(b, op, *inputs)
        output, scores = stages.output, [stages[stage]]
    else:
        output, scores = b.composite(op, *inputs), []
    return merge_heads(b, output) if flat else output, k, v, *scores


def _rotary(b: GraphBuilder, node: Node, x: Value, cos: Value, sin: Value, positions: Value | None) -> Value:
    heads = (
        x if x.rank == 4 else split_heads(b, x, node.get("num_heads") or dims.floordiv(x.shape[2], 2 * cos.shape[-1]))
    )
    pairs = node.get("rotary_embedding_dim", 0) // 2 or cos.shape[-1]
    cos, sin = (b.narrow(b.gather(table, positions) if positions else table, -1, 0, pairs) for table in (cos, sin))
    y = b.composite(RotaryEmbedding(bool(node.get("interleaved"))), heads, cos, sin)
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


@operator("com.microsoft.MRotaryEmbedding", ranks="3|4 3 2 2")
def rotary_by_sections(b: GraphBuilder, node: Node, x: Value, positions: Value, cos: Value, sin: Value) -> Value:
    """A token has a time, a row and a column, [3, batch, steps]. Each pair of channels turns by one of the three."""
    node.choice("is_packed_batching", 0, {0: None})
    node.choice("scale", 1.0, {1.0: None})
    times, rows, columns = counted(node["mrope_section"], 3, "sections")
    pair = b.iota(times + rows + columns)
    if node.choice("mrope_layout", 0, {0: False, 1: True}):  # they take turns
        source = b.where(pair < b.gather(b.tensor([0, 3 * rows, 3 * columns]), pair % 3), pair % 3, 0)
    else:
        source = b.cast(pair >= times, I64) + b.cast(pair >= times + rows, I64)
    chosen = b.move_axis(b.gather(b.cast(positions, I64), source), 0, -1)
    places = b.stack([chosen, b.expand(pair, chosen.shape)], -1)
    return _rotary(b, node, x, b.gather_nd(cos, places), b.gather_nd(sin, places), None)
