"""The gradients of reductions, norms, matrix products and attention."""

from strop.builder import GraphBuilder
from strop.ir.dims import product
from strop.ir.graph import Value
from strop.ir.types import BOOL, F64
from strop.ops.attention import Attention
from strop.ops.composites import Mean
from strop.ops.linear import MatMul
from strop.ops.reduction import Cumulate, LogSoftmax, Normalize, Reduce, Softmax
from strop.passes.gradients.engine import Differentiator, Term, rule, tolerant


@rule(Reduce, Mean)
def reduction(b: Differentiator, op: Reduce, g: Value, y: Value, x: Value) -> Value:
    if isinstance(op, Mean):
        return b.expand(g / product(x.shape[axis] for axis in op.axes), x.shape)
    if op.combine == "add":
        return b.expand(g, x.shape)
    if op.combine == "mul":  # by the product of the other factors, of which some may be zero
        is_zero = b.cast(b.map("equal", x, 0), x.dtype)
        others = b.reduce("mul", x + is_zero, op.axes, keep=True) / (x + is_zero)
        return b.where(b.sum(is_zero, op.axes, keep=True) > is_zero, 0, g * others)
    ties = b.cast(b.map("equal", x, y), x.dtype)
    return ties * (g / b.sum(ties, op.axes, keep=True))


@rule(Cumulate)
def running_total(b: Differentiator, op: Cumulate, g: Value, y: Value, x: Value) -> Value:
    if op.combine == "add":
        return b.cumulate("add", g, op.axis, reverse=True)
    if op.combine == "mul":  # nothing after a line's first zero counts
        is_zero = b.map("equal", x, 0)
        zeros = b.cumulate("add", b.cast(is_zero, x.dtype), op.axis)
        is_first = is_zero & (zeros < 2)
        without_first = b.sum(b.where(zeros > 0, g * b.add(op, b.where(is_first, 1, x)), 0), op.axis, keep=True)
        return b.where(
            zeros > 0, b.where(is_first, without_first, 0), b.cumulate("add", g * y, op.axis, reverse=True) / x
        )
    latest = b.cumulate("max", b.where(b.map("equal", x, y), b.positions(x.shape, op.axis), 0), op.axis)
    return b.scatter_elements(b.full(x.shape, 0, x.dtype), latest, g, op.axis, combine="add")


@rule(Softmax)
def softmax(b: Differentiator, op: Softmax, g: Value, y: Value, x: Value) -> Value:
    return y * (g - b.sum(g * y, op.axis, keep=True))


@rule(LogSoftmax)
def log_softmax(b: Differentiator, op: LogSoftmax, g: Value, y: Value, x: Value) -> Value:
    return g - b.map("exp", y) * b.sum(g, op.axis, keep=True)


@rule(Normalize)
def norm(b: Differentiator, op: Normalize, g: Value, y: Value, x: Value) -> Value:
    def mean(z: Value) -> Value:
        return b.mean(z, op.axes, keep=True)

    centred = x - mean(x) if op.centre else x
    scale = tolerant(b, "div", 1, tolerant(b, "sqrt", mean(centred * centred) + op.epsilon))
    rest = g - y * mean(g * y)
    return (rest - mean(g) if op.centre else rest) * scale


def _swapped(b: GraphBuilder, x: Value) -> Value:
    return b.move_axis(x, -1, -2)


@rule(MatMul)
def matmul(b: Differentiator, op: MatMul, g: Value, y: Value, left: Value, right: Value) -> tuple[Term, ...]:
    if right.rank > 2:
        by_right = _swapped(b, left) @ g
    else:  # one product over all rows, and not one for each matrix of the batch
        by_right = _swapped(b, b.flatten(left, 0, -2)) @ b.reshape(g, [product(left.shape[:-1]), g.shape[-1]])
    return g @ _swapped(b, right), by_right


@rule(Attention)
def attention(
    b: Differentiator, op: Attention, g: Value, y: Value, q: Value, k: Value, v: Value, offset: Value, *extras: Value
) -> list[Term]:
    """The weights are computed again, since to keep them would take memory with the square of the length."""

    def repeated(x: Value) -> Value:
        batch, heads, *rest = x.shape
        return b.reshape(b.expand(x[:, :, None], [batch, heads, op.group, *rest]), [batch, q.shape[1], *rest])

    def by_group(x: Value) -> Value:
        return b.sum(b.reshape(x, [x.shape[0], k.shape[1], op.group, *x.shape[2:]]), 2) if op.group != 1 else x

    stages = op.stages(b, q, k, v, offset, *extras)
    sink, masks = op.sink_and_masks(extras)
    weights = b.expand(stages.weights, [*g.shape[:3], k.shape[2]])
    expected = b.sum(g * y, -1, keep=True)
    by_v = by_group(_swapped(b, weights) @ g)
    by_scores = weights * (g @ _swapped(b, repeated(v)) - expected)
    by_extras: list[Term] = []
    for mask in reversed(masks):
        by_scores = b.where(mask, by_scores, 0) if mask.dtype == BOOL else by_scores
        by_extras.insert(0, by_scores)
    if sink:
        by_extras.insert(0, (b.sum(weights, -1, keep=True) - 1) * expected)
    if op.cap > 0:
        by_scores = by_scores * (1 - (stages.capped / op.cap) ** 2)
    scale = b.cast(b.tensor(q.shape[-1], F64) ** -0.5 if op.scale is None else b.tensor(op.scale, F64), g.dtype)
    by_q, by_k = by_scores @ repeated(k) * scale, by_group(_swapped(b, by_scores) @ q * scale)
    return [by_q, by_k, by_v, None, *by_extras]
