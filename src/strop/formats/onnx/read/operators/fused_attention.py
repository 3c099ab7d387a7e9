"""ONNX Runtime's attention operators."""

from dataclasses import replace

from strop.builder import GraphBuilder
from strop.builder.symbolic import content
from strop.errors import UnsupportedError
from strop.formats.onnx.read.operators.attention import (
    attention_of,
    attention_stages,
    merge_heads,
    split_heads,
    with_past,
)
from strop.formats.onnx.read.operators.quantized import Parameters, scaled_product
from strop.formats.onnx.read.registry import Node, counted, operator, required
from strop.ir import dims
from strop.ir.graph import Value
from strop.ir.types import I64
from strop.ops.attention import RotaryEmbedding


def _refuse(node: Node, *attributes: str) -> None:
    for name in attributes:
        if node.get(name) not in (None, 0, "NONE"):
            raise UnsupportedError(f"{name} = {node[name]!r} is not supported")


def _padding_mask(b: GraphBuilder, node: Node, mask: Value, q: Value, k: Value) -> Value:
    """What to add to the scores, from a mask of ones and zeros, or from the ends (and then starts) of the keys."""
    batch, key = q.shape[0], b.iota(k.shape[2])
    if mask.rank == 1:
        with b.rules() as rules:
            rules.guard(
                (mask.size - batch) * (mask.size - 2 * batch), True, "a mask needs one or two bounds a sequence"
            )
        bounds = b.concat([b.cast(mask, I64), b.full([batch], 0)])
        ends, starts = (b.along(b.narrow(bounds, 0, at, batch), 0, 4) for at in (0, batch))
        visible = (key >= starts) & (key < ends)
    elif mask.rank in (2, 3):
        visible = b.unsqueeze(mask > 0, [1, 2][: 4 - mask.rank])
    else:
        raise UnsupportedError(f"a mask of rank {mask.rank} is not supported")
    return b.where(visible, b.tensor(0, q.dtype), node.get("mask_filter_value", -10000.0))


def _multi_head(
    b: GraphBuilder,
    node: Node,
    q: Value,
    k: Value,
    v: Value,
    mask: Value | None,
    bias: Value | None,
    past: Value | None,
) -> tuple[Value, ...]:
    """The output, and the masked scores if they are wanted. k and v hold the past already."""
    masks = [_padding_mask(b, node, mask, q, k)] if mask else []
    masks += [bias] if bias else []
    queries, keys, offset = q.shape[2], k.shape[2], past.shape[-2] if past else 0
    op = attention_of(node, q, k, ahead=0 if node.get("unidirectional") else None)
    if op.ahead == 0 and not dims.at_least(offset + queries, keys):
        # In ONNX Runtime the last query sees every key, even where more new keys came than queries.
        (earlier,) = op.window_masks(b, queries, keys, b.tensor(offset))
        masks.append(earlier | (b.iota(queries)[:, None] >= queries - 1))
        op = replace(op, ahead=None)
    inputs = q, k, v, b.tensor(offset), *masks
    if node.wants(3):
        stages = attention_stages(b, op, *inputs)
        return merge_heads(b, stages.output), stages.masked
    return (merge_heads(b, b.composite(op, *inputs)),)


def _self_attention(
    b: GraphBuilder, node: Node, projected: Value, mask: Value | None, past: Value | None, bias: Value | None
) -> tuple[Value, Value]:
    _refuse(node, "do_rotary", "past_present_share_buffer")
    parts = counted(b.split(projected, node.get("qkv_hidden_sizes") or 3, -1), 3, "qkv_hidden_sizes")
    q, k, v = (split_heads(b, x, node["num_heads"]) for x in parts)
    k, v = with_past(b, past and past[0], k), with_past(b, past and past[1], v)
    output, *_ = _multi_head(b, node, q, k, v, mask, bias, past)
    return output, b.stack([k, v]) if node.wants(1) else k


@operator("com.microsoft.Attention", ranks="3 2 1 * 5")
def attention(
    b: GraphBuilder,
    node: Node,
    x: Value,
    weights: Value,
    bias: Value | None = None,
    mask: Value | None = None,
    past: Value | None = None,
    score_bias: Value | None = None,
) -> tuple[Value, Value]:
    return _self_attention(b, node, x @ weights + bias if bias else x @ weights, mask, past, score_bias)


@operator("com.microsoft.QAttention", ranks="3 2 1 * * * * * 5")
def quantized_attention(
    b: GraphBuilder,
    node: Node,
    x: Value,
    weights: Value,
    bias: Value,
    x_scale: Value,
    w_scale: Value,
    mask: Value | None = None,
    x_zero: Value | None = None,
    w_zero: Value | None = None,
    past: Value | None = None,
) -> tuple[Value, Value]:
    projected = scaled_product(b, x, weights, Parameters(x_scale, x_zero), Parameters(w_scale, w_zero))
    return _self_attention(b, node, b.cast(projected, bias.dtype) + bias, mask, past, None)


@operator("com.microsoft.MultiHeadAttention", ranks="3+ 3+ 3+ 1 * * 4 4")
def multi_head_attention(
    b: GraphBuilder,
    node: Node,
    q: Value,
    k: Value | None = None,
    v: Value | None = None,
    bias: Value | None = None,
    mask: Value | None = None,
    score_bias: Value | None = None,
    past_k: Value | None = None,
    past_v: Value | None = None,
) -> tuple[Value, ...]:
    heads, parts = node["num_heads"], []
    for x in filter(None, (q, k, v)):
        if x.rank == 5:  # several, packed as [batch, time, heads, which, size]
            parts += [b.move_axis(x[:, :, :, which], 2, 1) for which in range(3 if x is q else 2)]
        else:
            parts.append(x if x.rank == 4 else split_heads(b, x, heads))
    counted(parts, 3, "queries, keys and values")
    if bias:
        biases = b.split(bias, [heads * x.shape[3] for x in parts])
        projected = 1 if k and k.rank == 4 else 3  # keys and values that come in heads have their bias already
        parts[:projected] = [x + b.reshape(y, [heads, 1, -1]) for x, y in zip(parts[:projected], biases, strict=False)]
    q, k, v = parts
    k, v = with_past(b, past_k, k), with_past(b, past_v, v)
    output, *scores = _multi_head(b, node, q, k, v, mask, score_bias, past_k)
    return output, k, v, *scores


def _cached(b: GraphBuilder, past: Value | None, new: Value, before: Value, total: Value) -> Value:
    """The first `before` steps of each sequence's past, then its new steps, then zeros up to the cache's length."""
    room, steps = past.shape[2] if past else 0, new.shape[2]
    slot = b.iota(dims.maximum(room, b.dims(total, low=0)[0]))
    source = b.where(slot < before, slot, b.clip(slot - before + room, high=room + steps - 1))
    sources = b.expand(source[:, None, :, None], [*new.shape[:2], slot.size, 1])
    kept = b.gather_nd(with_past(b, past, new), sources, batch_axes=2)
    return b.where((slot < before + steps)[:, None, :, None], kept, 0)


@operator("com.microsoft.GroupQueryAttention", ranks="3 3 3 4 4 * * 2 2 2")
def group_query_attention(
    b: GraphBuilder,
    node: Node,
    q: Value,
    k: Value | None = None,
    v: Value | None = None,
    past_k: Value | None = None,
    past_v: Value | None = None,
    last_keys: Value | None = None,
    total: Value | None = None,
    cos: Value | None = None,
    sin: Value | None = None,
    positions: Value | None = None,
    score_bias: Value | None = None,
    sink: Value | None = None,
) -> tuple[Value, ...]:
    _refuse(node, "k_quant_type", "v_quant_type", "sliding_window_cache")
    counts = [node["num_heads"], node["kv_num_heads"], node["kv_num_heads"]]
    if k and v:
        q, k, v = map(split_heads, [b] * 3, (q, k, v), counts)
    else:
        q, k, v = b.split(split_heads(b, q, sum(counts)), counts, 1)
    steps, total = q.shape[2], b.reshape(b.cast(required(total, 6), I64), ())
    lengths = b.reshape(b.cast(required(last_keys, 5), I64), [q.shape[0], 1]) + 1
    room = past_k.shape[2] if past_k else 0
    is_full = all((known := content(x)) is not None and (known == room + steps).all() for x in (lengths, total))
    if is_full:  # nothing is padded, and the cache has no spare room
        before = b.full([q.shape[0], 1], b.tensor(room, I64))
    else:
        before = b.where(b.map("equal", total, steps), 0, lengths - steps)  # a first prompt may be padded on the right
        before = b.require(before, (before >= 0) & (lengths <= total), "seqlens_k does not suit total_sequence_length")
    if node.get("do_rotary"):
        cos, sin = (b.gather(x, positions or before + b.iota(steps)) for x in (required(cos, 7), required(sin, 8)))
        q, k = (b.composite(RotaryEmbedding(bool(node.get("rotary_interleaved"))), x, cos, sin) for x in (q, k))
    pairs = (past_k, k), (past_v, v)
    k, v = (with_past(b, *pair) if is_full else _cached(b, *pair, before, total) for pair in pairs)
    (used,), window = b.dims(total, low=0), node.get("local_window_size", -1)
    masks = [b.narrow(score_bias, -1, 0, used)] if score_bias else []
    masks += [] if is_full else [b.iota(used) < b.along(lengths, 0, 4)]
    if not sink and node.get("smooth_softmax") == 1:
        sink = b.tensor(0, q.dtype)
    keys, values = (b.narrow(x, 2, 0, used) for x in (k, v))
    limits = {"behind": window - 1 if window > 0 else None, "ahead": 0 if node.get("causal", 1) else None}
    op = attention_of(node, q, keys, **limits, has_sink=sink is not None, zero_hidden_rows=window > 0)
    extras = [b.along(sink, 1, 4), *masks] if sink else masks
    return merge_heads(b, b.composite(op, q, keys, values, b.along(before, 0, 4), *extras)), k, v
