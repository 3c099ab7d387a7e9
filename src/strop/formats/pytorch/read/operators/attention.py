"""Scaled dot-product attention."""

import math

from strop.builder import GraphBuilder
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


@operator(
    "scaled_dot_product_attention _scaled_dot_product_flash_attention_for_cpu", ranks="2+ 2+ 2+", ignores="enable_gqa"
)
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
    """The output, and the logarithm of the softmax's divisor. A query that sees no key gives zeros."""
    given = factors(b, n, query, key, value)
    batch, rank = b.broadcast_shape(*(x.shape[:-3] for x in given)), max(x.rank for x in given)
    q, k, v, *masks = (_with_four_axes(b, x, batch) for x in (*given, *([attn_mask] if attn_mask else [])))
    masks = [mask if mask.dtype == BOOL else b.cast(mask, q.dtype) for mask in masks]
    if q.shape[1] == 1:
        q = b.expand(q, [q.shape[0], k.shape[1], *q.shape[2:]])
    if isinstance(scale, Real):
        q, scale = q * converted(b, scale, q.dtype), 1.0
    group = dims.floordiv(q.shape[1], k.shape[1])
    op = Attention(scale and float(scale), group, ahead=0 if is_causal else None, zero_hidden_rows=bool(masks))
    inputs = q, k, v, b.tensor(0), *masks
    output = b.composite(op, *inputs)
    if dropout_p:
        heads = b.gather(v, b.iota(q.shape[1]) // group, 1)
        output = dropped(b, op.stages(b, *inputs).weights, dropout_p)[0] @ heads
    output = b.reshape(output, (*batch, *output.shape[1:])[-rank:])
    if not n.wants(1):
        return [output]
    totals = log_of_summed_powers(b, b.widened(op.stages(b, *inputs).masked), [-1])[..., 0]
    return [output, b.where(totals > -math.inf, totals, 0)]
