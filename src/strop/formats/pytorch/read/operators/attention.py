"""Scaled dot-product attention, and its gradient."""

import math
from collections.abc import Sequence

from strop.builder import GraphBuilder
from strop.errors import UnsupportedError
from strop.formats.pytorch.read.numbers import Real
from strop.formats.pytorch.read.operators.activations import dropped
from strop.formats.pytorch.read.operators.linear import factors
from strop.formats.pytorch.read.operators.reduction import log_of_summed_powers
from strop.formats.pytorch.read.registry import Node, converted, operator
from strop.ir import dims
from strop.ir.dims import Shape
from strop.ir.graph import Value
from strop.ir.types import BOOL
from strop.ops.attention import Attention


def _with_four_axes(b: GraphBuilder, x: Value, batch: Shape) -> Value:
    """[batch, heads, time, size], with any further batch axes merged into the first."""
    if len(batch) <= 1:
        return b.reshape(x, (1,) * (4 - x.rank) + x.shape)
    last = ((1,) * 3 + x.shape)[-3:]
    return b.reshape(b.expand(x, batch + last), [dims.product(batch), *last])


def _attention(
    b: GraphBuilder, n: Node, given: Sequence[Value], mask: Value | None, is_causal: bool, scale: float | None
) -> tuple[Attention, list[Value]]:
    """The operator and its inputs, from the query, the key and the value. A query that sees no key gives zeros."""
    batch = b.broadcast_shape(*(x.shape[:-3] for x in given))
    q, k, v = (_with_four_axes(b, x, batch) for x in factors(b, n, *given))
    masks = [_with_four_axes(b, mask if mask.dtype == BOOL else b.cast(mask, q.dtype), batch)] if mask else []
    if q.shape[1] == 1:
        q = b.expand(q, [q.shape[0], k.shape[1], *q.shape[2:]])
    group, ahead = dims.floordiv(q.shape[1], k.shape[1]), 0 if is_causal else None
    op = Attention(None if scale is None else float(scale), group, ahead=ahead, zero_hidden_rows=bool(masks))
    with b.rules() as rules:
        op.infer(rules, *(x.type for x in (q, k, v, b.tensor(0), *masks)))
    return op, [q, k, v, b.tensor(0), *masks]


def _for_each_head(b: GraphBuilder, op: Attention, x: Value) -> Value:
    """Keys or values, repeated for the queries' heads that share them."""
    batch, heads, *rest = x.shape
    return b.reshape(b.expand(b.unsqueeze(x, 2), [batch, heads, op.group, *rest]), [batch, heads * op.group, *rest])


@operator("scaled_dot_product_attention", ranks="2+ 2+ 2+", ignores="enable_gqa")
@operator("_scaled_dot_product_flash_attention_for_cpu", ranks="4 4 4")
def attention(
    b: GraphBuilder,
    n: Node,
    query: Value,
    key: Value,
    value: Value,
    attn_mask: Value | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | Real | None = None,
) -> list[Value]:
    """The output, and the logarithm of the softmax's divisor."""
    if isinstance(scale, Real):
        query, scale = query * converted(b, scale, query.dtype), 1.0
    op, inputs = _attention(b, n, (query, key, value), attn_mask, is_causal, scale)
    if dropout_p:
        output = dropped(b, op.stages(b, *inputs).weights, dropout_p)[0] @ _for_each_head(b, op, inputs[2])
    else:
        output = b.composite(op, *inputs)
    batch = b.broadcast_shape(*(x.shape[:-3] for x in (query, key, value)))
    output = b.reshape(output, (*batch, *output.shape[1:])[-max(query.rank, key.rank, value.rank) :])
    if not n.wants(1):
        return [output]
    totals = log_of_summed_powers(b, b.widened(op.stages(b, *inputs).masked), [-1])[..., 0]
    return [output, b.where(totals > -math.inf, totals, 0)]


@operator("_scaled_dot_product_flash_attention_for_cpu_backward", ranks="4 4 4 4 4 3")
def attention_backward(
    b: GraphBuilder,
    n: Node,
    grad_out: Value,
    query: Value,
    key: Value,
    value: Value,
    out: Value,
    logsumexp: Value,
    dropout_p: float,
    is_causal: bool,
    attn_mask: Value | None = None,
    scale: float | None = None,
) -> list[Value]:
    if dropout_p:
        raise UnsupportedError("it has dropout, whose mask is not known")
    op, inputs = _attention(b, n, (query, key, value), attn_mask, is_causal, scale)
    g, q, k, v = n.operands(grad_out, inputs[0], *(_for_each_head(b, op, x) for x in inputs[1:3]))
    weights = b.map("exp", n.operand(op.stages(b, *inputs).masked) - n.operand(logsumexp)[..., None])
    by_scores = weights * (g @ b.move_axis(v, 2, 3) - b.sum(g * n.operand(out), -1, keep=True))
    by_scores *= n.operand(q.shape[3]) ** -0.5 if scale is None else scale
    by_shared = (b.move_axis(by_scores, 2, 3) @ q, b.move_axis(weights, 2, 3) @ g)
    grouped = (b.reshape(x, [x.shape[0], key.shape[1], op.group, *x.shape[2:]]) for x in by_shared)
    return [by_scores @ k, *(b.sum(x, 2) for x in grouped)]
