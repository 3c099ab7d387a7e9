"""Matrix products and distances."""

from collections.abc import Mapping, Sequence
from typing import Any

from strop.builder import GraphBuilder
from strop.builder.einsum import einsum
from strop.builder.movement import distinct_axes
from strop.errors import ModelError
from strop.formats.pytorch.read.operators.elementwise import scaled
from strop.formats.pytorch.read.operators.reduction import p_norm
from strop.formats.pytorch.read.registry import Node, Operand, operator
from strop.ir.graph import Value

_FIRST_LABEL = 0x4E00  # of a long run of letters, for an equation


def factors(b: GraphBuilder, n: Node, *operands: Value) -> list[Value]:
    """In the result's own type, so that 16-bit weights stay narrow."""
    return [b.cast(x, n.dtype) for x in operands]


def dense(b: GraphBuilder, x: Value, weight: Value, bias: Value | None = None) -> Value:
    y = x @ b.transpose(weight, reversed(range(weight.rank)))
    return y + b.cast(bias, y.dtype) if bias else y


@operator("linear", ranks="1+ 1|2")
def linear(b: GraphBuilder, n: Node, x: Value, weight: Value, bias: Value | None = None) -> Value:
    x, weight = factors(b, n, x, weight)
    return dense(b, x, weight, bias)


@operator("matmul linalg_matmul", ranks="1+ 1+")
def matmul(b: GraphBuilder, n: Node, x: Value, other: Value) -> Value:
    return b.matmul(*factors(b, n, x, other))


@operator("mm bmm", ranks="2|3 2|3")
def matrix_product(b: GraphBuilder, n: Node, x: Value, mat2: Value) -> Value:
    return matmul(b, n, x, mat2)


@operator("mv", ranks="2 1")
def with_vector(b: GraphBuilder, n: Node, x: Value, vec: Value) -> Value:
    return matmul(b, n, x, vec)


@operator("dot", ranks="1 1")
def dot(b: GraphBuilder, n: Node, x: Value, tensor: Value) -> Value:
    return matmul(b, n, x, tensor)


@operator("outer ger", ranks="1 1")
def outer(b: GraphBuilder, n: Node, x: Value, vec2: Value) -> Value:
    return b.map("and" if n.dtype == bool else "mul", n.operand(x)[:, None], n.operand(vec2))


@operator("addmm", ranks="* 2 2")
def add_product(
    b: GraphBuilder, n: Node, x: Value, mat1: Value, mat2: Value, beta: Operand = 1, alpha: Operand = 1
) -> Value:
    """With a `beta` of zero, even NaN in x is left out."""
    product = scaled(b, n, matmul(b, n, mat1, mat2), alpha)
    return product if beta == 0 else product + scaled(b, n, x, beta)


@operator("baddbmm", ranks="* 3 3")
def add_products(
    b: GraphBuilder, n: Node, x: Value, batch1: Value, batch2: Value, beta: Operand = 1, alpha: Operand = 1
) -> Value:
    return add_product(b, n, x, batch1, batch2, beta, alpha)


@operator("bilinear", ranks="1+ 1+ 3")
def bilinear(b: GraphBuilder, n: Node, input1: Value, input2: Value, weight: Value, bias: Value | None = None) -> Value:
    y = einsum(b, "...i,oij,...j->...o", factors(b, n, input1, weight, input2))
    return y + b.cast(bias, y.dtype) if bias else y


def _only_rearranges(arguments: Mapping[str, Any]) -> bool:
    given, arrow, wanted = str(arguments.get("equation")).replace(" ", "").partition("->")
    return "," not in given and (set(given) <= set(wanted) if arrow else len(set(given)) == len(given))


@operator("einsum", view=_only_rearranges, ignores="path")
def einstein_sum(b: GraphBuilder, n: Node, equation: str, tensors: Sequence[Value]) -> Value:
    return einsum(b, equation, tensors if len(tensors) == 1 else factors(b, n, *tensors))


@operator("tensordot")
def tensordot(
    b: GraphBuilder, n: Node, x: Value, other: Value, dims_self: Sequence[int], dims_other: Sequence[int]
) -> Value:
    if len(dims_self) != len(dims_other):
        raise ModelError("both tensors must have as many axes to sum over")
    labels = [chr(_FIRST_LABEL + axis) for axis in range(x.rank + other.rank)]
    left, right = labels[: x.rank], labels[x.rank :]
    for own, its in zip(distinct_axes(dims_self, x.rank), distinct_axes(dims_other, other.rank), strict=True):
        right[its] = left[own]
    free = [label for label in left + right if (label in left) != (label in right)]
    return einsum(b, "{},{}->{}".format(*map("".join, (left, right, free))), factors(b, n, x, other))


@operator("cdist _cdist_forward _euclidean_dist", ranks="2+ 2+", ignores="compute_mode")
def distances(b: GraphBuilder, n: Node, x1: Value, x2: Value, p: float = 2) -> Value:
    """Always from the differences, which keep the digits that PyTorch's matrix product loses."""
    return p_norm(b, n.operand(x1)[..., :, None, :] - n.operand(x2)[..., None, :, :], p, [-1])


@operator("pdist _pdist_forward", ranks="2")
def distances_within(b: GraphBuilder, n: Node, x: Value, p: float = 2) -> Value:
    count = x.shape[0]
    pairs = b.true_positions(b.iota(count)[:, None] < b.iota(count))
    return b.gather(b.reshape(distances(b, n, x, x, p), [count * count]), pairs)


@operator("pairwise_distance")
def pairwise_distance(
    b: GraphBuilder, n: Node, x1: Value, x2: Value, p: float = 2, eps: float = 1e-6, keepdim: bool = False
) -> Value:
    return p_norm(b, n.operand(x1) - n.operand(x2) + eps, p, [-1], keep=keepdim)


@operator("cosine_similarity")
def cosine_similarity(b: GraphBuilder, n: Node, x1: Value, x2: Value, dim: int = 1, eps: float = 1e-8) -> Value:
    shape = b.broadcast_shape(x1.shape, x2.shape)
    x, y = (b.expand(z, shape) for z in n.operands(x1, x2))
    x, y = (z / b.clip(p_norm(b, z, 2, [dim], keep=True), eps) for z in (x, y))
    return b.sum(x * y, dim)
