"""The losses that models compute for themselves."""

from typing import Literal, TypeAlias

from strop.builder import GraphBuilder
from strop.formats.pytorch.read.registry import Node, operator
from strop.ir.dims import Dim
from strop.ir.graph import Value
from strop.ir.types import is_float

Reduction: TypeAlias = Literal[0, 1, 2]  # none, the mean or the sum


def _reduced(b: GraphBuilder, losses: Value, reduction: Reduction, total_weight: Value | None = None) -> Value:
    if reduction == 1:
        return b.sum(losses) / total_weight if total_weight else b.mean(losses)
    return b.sum(losses) if reduction else losses


@operator("mse_loss l1_loss")
def distance(b: GraphBuilder, n: Node, x: Value, target: Value, reduction: Reduction = 1) -> Value:
    error = n.operand(x) - n.operand(target)
    return _reduced(b, error * error if n.name == "mse_loss" else abs(error), reduction)


@operator("nll_loss nll_loss2d nll_loss_nd nll_loss_forward nll_loss2d_forward cross_entropy_loss", ranks="1+")
def negative_log_likelihood(
    b: GraphBuilder,
    n: Node,
    x: Value,
    target: Value,
    weight: Value | None = None,
    reduction: Reduction = 1,
    ignore_index: Dim = -100,
    label_smoothing: float = 0.0,
) -> list[Value]:
    """The loss, and the total weight of the targets that count."""
    axis, x = min(x.rank - 1, 1), n.operand(x)
    x = b.log_softmax(x, axis) if n.name == "cross_entropy_loss" else x
    weights = n.operand(weight) if weight else b.full([x.shape[axis]], 1, x.dtype)
    weighted, even_share = x * b.along(weights, axis, x.rank), label_smoothing / n.operand(x.shape[axis])
    if is_float(target.dtype):
        shares = n.operand(target) * (1 - label_smoothing) + even_share
        return [_reduced(b, -b.sum(weighted * shares, axis), reduction)]
    target = b.cast(target, "int64")
    counts = ~b.map("equal", target, ignore_index)
    classes = b.where(counts, target, 0)
    classes = b.require(classes, classes >= 0, "a class is negative")
    losses = -b.squeeze(b.gather_elements(weighted, b.unsqueeze(classes, axis), axis), axis)
    if label_smoothing:
        losses = losses * (1 - label_smoothing) - b.sum(weighted, axis) * even_share
    total = b.sum(b.where(counts, b.gather(weights, classes), 0))
    return [_reduced(b, b.where(counts, losses, 0), reduction, total), total if reduction or x.rank == 1 else total * 0]
