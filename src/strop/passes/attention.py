"""Recognises attention in the products, masks and softmax that exporters spell it with."""

import math
from dataclasses import dataclass, field, replace

from strop.ir import dims
from strop.ir.dims import Dim, Shape
from strop.ir.graph import Value
from strop.ir.types import BOOL, I64, is_half
from strop.ops.attention import Attention
from strop.ops.elementwise import Cast, Where
from strop.ops.linear import MatMul
from strop.ops.movement import Expand, Reshape
from strop.ops.reduction import Softmax
from strop.passes.engine import Rewriter, RuleSet
from strop.passes.exactness import is_moderate_scale
from strop.passes.matching import function_of, is_wide_float, operands_of, under_views, uniform

RECOGNISING = RuleSet()

AS_GOOD_AS_INFINITE = 1e30  # added to a score, it leaves nothing of it
_MOST_STEPS = 12  # between the first product and the softmax


@dataclass
class _Scores:
    """The way from the first product to the softmax. `batch` has the leading axes of the scores where masks apply."""

    product: Value
    batch: Shape | None = None
    scale: float = 1.0
    factors: list[Value] = field(default_factory=list)  # scales that are known only at run time
    cap: float = 0.0
    masks: list[Value] = field(default_factory=list)
    hidden: float | None = None
    reshaped: bool = False


@RECOGNISING.on(MatMul)
def attention(b: Rewriter, op: MatMul, weights: Value, v: Value) -> Value | None:
    softmax, guarded = _without_nan_guard(_same_matrices(weights))
    if not is_wide_float(weights) or softmax.op != Softmax(softmax.rank - 1) or not (guarded or b.sole(softmax)):
        return None
    if (scores := _scores(b, softmax.operands[0])) is None or not (guarded or b.sole(scores.product)):
        return None
    q, k = scores.product.operands
    (q, q_scale), (k, k_scale) = _unscaled(b, q), _unscaled(b, k)
    k = b.move_axis(k, -1, -2)
    for factor in scores.factors:
        q = q * b.reshape(factor, ())
    shape = (*b.broadcast_shape(weights.shape[:-2], v.shape[:-2]), weights.shape[-2], v.shape[-1])
    batch = scores.product.shape[:-2] if scores.batch is None else scores.batch
    if scores.reshaped or weights.shape[:-2] != softmax.shape[:-2]:  # the batch and the heads were merged somewhere
        if len({dims.product(batch), *(dims.product(x.shape[:-2]) for x in (q, k, v))}) > 1:
            return None
        q, k, v = (b.reshape(x, (*batch, *x.shape[-2:])) for x in (q, k, v))
    if (operands := _with_four_axes(b, [q, k, v, *scores.masks])) is None:
        return None
    q, k, v, *masks = operands
    k, v = _without_repeated_heads(b, k, v)
    if (group := _group(q.shape[1], k.shape[1])) is None or any(_exceeds(x, q, k) for x in masks):
        return None
    if _group(k.shape[1], v.shape[1]) != 1:
        return None
    hidden = -math.inf if scores.hidden is None else scores.hidden
    whole = Attention(scores.scale * q_scale * k_scale, group, cap=scores.cap, zero_nan_rows=guarded, hidden=hidden)
    return b.reshape(b.add(whole, q, k, v, b.constant(0, I64), *masks), shape)


def _same_matrices(x: Value) -> Value:
    """x before the steps that change only its leading axes, or round weights between 0 and 1 to 16 bits."""
    while True:
        regrouped = isinstance(x.op, Reshape) and x.shape[-2:] == x.operands[0].shape[-2:]
        rounded = isinstance(x.op, Cast) and not is_half(x.dtype) and is_half(x.operands[0].dtype)
        if rounded and isinstance(x.operands[0].op, Cast) and x.operands[0].operands[0].dtype == x.dtype:
            x = x.operands[0].operands[0]
        elif regrouped:
            (x,) = x.operands
        else:
            return x


def _without_nan_guard(x: Value) -> tuple[Value, bool]:
    """PyTorch turns the weights of a query that sees no key from NaN to zero."""
    if isinstance(x.op, Where):
        condition, kept, replaced = x.operands
        while function_of(condition) == "not":
            condition, kept, replaced = condition.operands[0], replaced, kept
        if operands_of(condition, "equal") == (kept, kept) and uniform(replaced.data) == 0:
            return kept, True
    return x, False


def _scalar(x: Value) -> float | None:
    """Also of a constant that was expanded."""
    return uniform((x.operands[0] if isinstance(x.op, Expand) else x).data)


def _scores(b: Rewriter, x: Value, depth: int = _MOST_STEPS) -> _Scores | None:
    """None unless x is a product of two tensors that is scaled, capped and masked, in that order."""
    if isinstance(x.op, MatMul):
        return _Scores(x) if x.operands[1].data is None else None
    if not depth:
        return None
    if isinstance(x.op, Reshape):
        scores = _scores(b, x.operands[0], depth - 1) if x.shape[-2:] == x.operands[0].shape[-2:] else None
        return scores and replace(scores, reshaped=True)
    if isinstance(x.op, Where):
        condition, kept, replaced = x.operands
        if _scalar(kept) is not None:
            condition, kept, replaced = ~condition, replaced, kept
        hidden = _scalar(replaced)
        if hidden is None or (scores := _scores(b, kept, depth - 1)) is None or scores.hidden not in (None, hidden):
            return None
        return _masked(replace(scores, hidden=hidden), condition, x)
    if function_of(x) == "tanh":
        scores = _scores(b, x.operands[0], depth - 1)
        return replace(scores, cap=1.0) if scores and not scores.masks and not scores.cap else None
    operands = operands_of(x, "add", "mul", "div", "max")
    for inner, other in [operands] if function_of(x) == "div" else [operands, operands[::-1]] if operands else []:
        if inner.rank == x.rank and (scores := _scores(b, inner, depth - 1)):
            return _after_step(b, scores, x, other)
    return None


def _after_step(b: Rewriter, scores: _Scores, x: Value, other: Value) -> _Scores | None:
    """With the arithmetic that makes x of the scores and `other`."""
    function, number = function_of(x), _scalar(other)
    if function == "add":
        return _masked(scores, other, x)
    if function == "max":  # it turns −∞ into the least float, which only the mask can reach
        if number is None or number > -AS_GOOD_AS_INFINITE or [mask.dtype for mask in scores.masks] != [x.dtype]:
            return None
        return replace(scores, masks=[b.map("max", scores.masks[0], number)])
    if scores.masks:
        return None
    if number is None:
        factor = other if function == "mul" else 1 / other
        return replace(scores, factors=[*scores.factors, factor]) if other.size == 1 and not scores.cap else None
    if not 0 < number < math.inf:
        return None
    number = number if function == "mul" else 1 / number
    return replace(scores, scale=scores.scale * number, cap=scores.cap * number)  # c tanh(s) is c tanh(c s / c)


def _masked(scores: _Scores, mask: Value, x: Value) -> _Scores | None:
    if scores.reshaped and scores.batch not in (None, x.shape[:-2]):
        return None
    while isinstance(mask.op, Expand):
        (mask,) = mask.operands
    return replace(scores, batch=x.shape[:-2], masks=[*scores.masks, mask])


def _unscaled(b: Rewriter, x: Value) -> tuple[Value, float]:
    """x without the constant factor that it got last, and that factor."""
    source, views = under_views(x)
    if function_of(source) in ("mul", "div") and b.sole(source):
        y, c = source.operands
        if c.data is not None and c.size == 1 and y.shape == source.shape and is_moderate_scale(c.data):
            return b.replayed(views, y), float(c.data.item()) ** (1 if function_of(source) == "mul" else -1)
    return x, 1.0


def _with_four_axes(b: Rewriter, operands: list[Value]) -> list[Value] | None:
    """Axes of size 1 are added, or neighbours are merged: the last two of the batch's, or else the first two."""
    rank = max(4, *(x.rank for x in operands))
    shapes = [(1,) * (rank - x.rank) + x.shape for x in operands]
    while len(shapes[0]) > 4:
        merged = (_merged(shapes, axis) for axis in (len(shapes[0]) - 4, 0))
        if not (shapes := next(filter(None, merged), [])):
            return None
    return list(map(b.reshape, operands, shapes))


def _merged(shapes: list[Shape], axis: int) -> list[Shape] | None:
    """If every shape has both axes of the queries or neither. Keys and values may lack the second of the heads."""
    both = shapes[0][axis : axis + 2]
    for number, shape in enumerate(shapes):
        shared_heads = number in (1, 2) and axis == len(shape) - 4 and shape[axis : axis + 2] == (both[0], 1)
        if shape[axis : axis + 2] not in (both, (1, 1)) and not shared_heads:
            return None
    return [(*shape[:axis], shape[axis] * shape[axis + 1], *shape[axis + 2 :]) for shape in shapes]


def _without_repeated_heads(b: Rewriter, k: Value, v: Value) -> tuple[Value, Value]:
    """Exporters repeat each head of the keys and values for its group, by expanding a new axis and merging it."""

    def once(x: Value) -> Value:
        if not isinstance(x.op, Reshape) or not isinstance((expanded := x.operands[0]).op, Expand):
            return x
        (source,) = expanded.operands
        if source.rank != 5 or source.shape[2] != 1 or x.shape[2:] != expanded.shape[3:]:
            return x
        if x.shape[1] != expanded.shape[1] * expanded.shape[2] or source.shape[1:2] != expanded.shape[1:2]:
            return x
        return b.expand(b.squeeze(source, 2), (x.shape[0], source.shape[1], *x.shape[2:]))

    keys, values = once(k), once(v)
    return (keys, values) if keys.shape[1] == values.shape[1] else (k, v)


def _group(heads: Dim, shared: Dim) -> Dim | None:
    """How many of `heads` there are for each of the `shared` ones, if that is known."""
    return heads // shared if heads == shared or (shared != 0 and dims.divides(shared, heads)) else None


def _exceeds(mask: Value, q: Value, k: Value) -> bool:
    """Whether the mask would broadcast the scores to a larger shape, or is of a kind that attention does not take."""
    sizes = zip(mask.shape[1:], (*q.shape[1:3], k.shape[2]), strict=True)
    return mask.dtype not in (BOOL, q.dtype) or any(own == 1 and size != 1 for size, own in sizes)
