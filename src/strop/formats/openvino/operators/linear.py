"""Matrix products and attention."""

import math

from strop.builder import GraphBuilder
from strop.builder.einsum import einsum
from strop.formats.openvino.registry import Node, operator
from strop.ir.graph import Value
from strop.ir.types import BOOL, F64


def _transposed(b: GraphBuilder, x: Value, when: bool = True) -> Value:
    return b.move_axis(x, -1, -2) if when and x.rank > 1 else x


@operator("MatMul")
def matmul(b: GraphBuilder, n: Node, x: Value, y: Value) -> Value:
    return _transposed(b, x, n.flag("transpose_a")) @ _transposed(b, y, n.flag("transpose_b"))


@operator("Einsum")
def einstein_sum(b: GraphBuilder, n: Node, first: Value, *others: Value) -> Value:
    return einsum(b, n.text("equation"), [first, *others])


@operator("ScaledDotProductAttention", ranks="2+ 2+ 2+")
def attention(
    b: GraphBuilder,
    n: Node,
    q: Value,
    k: Value,
    v: Value,
    mask: Value | None = None,
    scale: Value | None = None,
    sink: Value | None = None,
) -> Value:
    """In the form that the compiler fuses. `sink` is one more score, which takes weight but has no value."""
    factor = b.reshape(scale, ()) if scale else b.tensor(q.shape[-1], F64) ** -0.5
    scores = (q @ _transposed(b, k)) * b.cast(factor, q.dtype)
    if n.flag("causal"):
        mask = b.iota(k.shape[-2]) <= b.iota(q.shape[-2])[:, None]
    if mask and mask.rank:  # a scalar stands for no mask
        scores = b.where(mask, scores, -math.inf) if mask.dtype == BOOL else scores + mask
    if sink is None:
        return b.softmax(scores) @ v
    return b.softmax(b.concat([scores, b.expand(sink, [*scores.shape[:-1], 1])], -1))[..., :-1] @ v
