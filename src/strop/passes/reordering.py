"""Puts linear operators in the order that takes the fewest multiplications and copies."""

import numpy as np

from strop.ir.dims import typical
from strop.ir.graph import Operation, Value
from strop.ir.types import F64
from strop.ops.base import Op
from strop.ops.elementwise import Map
from strop.ops.linear import MatMul
from strop.ops.spatial import Conv, Resize
from strop.passes.engine import Rewriter, RuleSet
from strop.passes.exactness import is_moderate_scale, is_moderate_shift
from strop.passes.matching import is_unit, is_wide_float, operands_of, per_channel, under_views, with_constant

REORDERING = RuleSet()
_MOST_MULTIPLIED = 1 << 27  # at load time, to merge two layers


def _is_dense(op: Operation, weights: Value) -> bool:
    """Whether one constant float matrix mixes all the channels."""
    dense = (isinstance(op, Conv) and op.groups == 1) or (isinstance(op, MatMul) and weights.rank == 2)
    return dense and weights.data is not None and is_wide_float(weights)


def _is_pointwise(op: Op, weights: Value) -> bool:
    return _is_dense(op, weights) and (not isinstance(op, Conv) or all(map(is_unit, op.windows)))


@REORDERING.on(Conv, MatMul)
def two_linear_layers(b: Rewriter, op: Op, x: Value, weights: Value) -> Value | None:
    """With no activation between them they are one, which is cheaper unless they form a bottleneck."""
    first, bias = with_constant(x, "add") or (x, np.zeros(()))
    if not isinstance(first.op, Conv | MatMul) or not _is_dense(first.op, first.operands[1]):
        return None
    before, after = first.operands[1].data, weights.data
    if before is None or after is None or not _is_pointwise(op, weights) or (vector := per_channel(bias)) is None:
        return None
    if not is_moderate_shift(vector):
        return None
    middle, channels = after.shape[-2:]
    work = before.size * channels
    if not 0 < work < min(middle * (before.size + after.size), _MOST_MULTIPLIED) or not b.sole(first) or b.exact:
        return None
    matrix = after.reshape(middle, channels).astype(F64)
    merged = (before.reshape(-1, middle) @ matrix).reshape(*before.shape[:-1], channels)
    y = b.again(first, first.operands[0], b.constant(merged, x.dtype))
    return b.map("add", y, np.broadcast_to(vector, middle) @ matrix)


@REORDERING.on(Conv)
def pointwise_before_enlarging(b: Rewriter, op: Conv, x: Value, weights: Value) -> Value | None:
    if not isinstance(x.op, Resize) or not _is_pointwise(op, weights) or not b.sole(x) or b.exact:
        return None
    if any(s.axis == x.rank - 1 for s in x.op.samplings) or typical(x.size) <= typical(x.operands[0].size):
        return None
    return b.again(x, b.add(op, *x.operands, weights))


@REORDERING.on(MatMul)
def scale_after_attention_scores(b: Rewriter, op: MatMul, *factors: Value) -> Value | None:
    """A scale that no weights have absorbed is free in the epilogue, and leaves the operands plain views."""
    if any(x.data is not None for x in factors) or not is_wide_float(factors[0]):
        return None
    for i, x in enumerate(factors):
        source, views = under_views(x)
        found = with_constant(source, "mul")
        if found and found[1].size == 1 and is_moderate_scale(found[1]) and b.sole(source) and not b.exact:
            scores = b.add(op, *factors[:i], b.replayed(views, found[0]), *factors[i + 1 :])
            return b.map("mul", scores, found[1].reshape(()))
    return None


@REORDERING.on("add")
def gated_residual(b: Rewriter, op: Map, *terms: Value) -> Value | None:
    """x + x × g is x × (g + 1), and a squeeze-and-excite gate is far smaller than x."""
    for x, gated in (terms, terms[::-1]):
        if x in (factors := operands_of(gated, "mul")) and is_wide_float(x) and x.data is None:
            gate = factors[factors[0] is x]
            if typical(gate.size) < typical(x.size) and b.sole(gated) and not b.exact:
                return x * (gate + 1)
    return None
