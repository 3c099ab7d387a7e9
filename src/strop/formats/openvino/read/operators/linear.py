"""Matrix products and attention."""

from dataclasses import replace

from strop.builder import GraphBuilder
from strop.builder.einsum import einsum
from strop.formats.openvino.read.registry import Node, operator
from strop.ir.graph import Value
from strop.ops.attention import Attention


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
    """The leading axes broadcast. With four axes and heads that are known to suit, it is the composite."""
    factor = None
    if scale and scale.data is not None and scale.size == 1:
        factor = float(scale.data.item())
    elif scale:
        q, factor = q * b.cast(b.reshape(scale, ()), q.dtype), 1.0
    causal = n.flag("causal")
    masks = [mask] if mask and mask.rank and not causal else []  # a scalar stands for no mask
    op = Attention(factor, ahead=0 if causal else None, has_sink=sink is not None)
    inputs = [q, k, v, b.tensor(0), *([sink] if sink else []), *masks]
    if q.rank == k.rank == v.rank == 4 and k.shape[1] == v.shape[1] and k.shape[1] in (1, q.shape[1]):
        return b.composite(replace(op, group=q.shape[1] if k.shape[1] == 1 else 1), *inputs)
    return op.expand(b, *inputs)
