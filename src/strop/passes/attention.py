"""Recognises attention in the products, masks and softmax that exporters spell it with, and simplifies it.

The match walks back from the second product to the first, and collects the operands on its way forward again. Exporters
merge and split the batch and the heads between any two steps, so each operand is brought into one common layout.
"""

import itertools
import math
from dataclasses import replace

import numpy as np

from strop.ir import dims
from strop.ir.dims import Dim, Shape
from strop.ir.graph import Value
from strop.ir.records import record
from strop.ir.types import BOOL, I64, is_half
from strop.ops.attention import Attention
from strop.ops.base import replaced
from strop.ops.elementwise import Cast, Map, Where
from strop.ops.indexing import Gather
from strop.ops.linear import MatMul
from strop.ops.movement import Expand, Reshape, Transpose
from strop.ops.quantized import Dequantize
from strop.ops.reduction import Reduce, Softmax
from strop.passes.engine import Rewriter, RuleSet
from strop.passes.exactness import is_moderate_scale
from strop.passes.masks import AS_GOOD_AS_INFINITE, number_in, unexpanded, without_windows
from strop.passes.matching import function_of, is_wide_float, operands_of, under_views, with_constant

RECOGNISING = RuleSet()
RECOGNISING.on(Attention)(without_windows)

_MOST_STEPS = 12  # between a product and the softmax
_NEVER_A_SCORE = -1e9  # float32 is in steps of 64 there, so a softmax of such scores is only rounding errors


@record
class _Scores:
    """What has gone into the scores so far. The masks broadcast to [*rows, keys], and q and k to the same batch."""

    q: Value
    k: Value
    rows: Shape
    keys: Dim
    masks: tuple[Value, ...] = ()
    scale: float = 1.0
    cap: float = 0.0
    hidden: float | None = None
    zero_hidden_rows: bool = False
    zero_nan_rows: bool = False


@RECOGNISING.on(MatMul)
def attention(b: Rewriter, op: MatMul, weights: Value, v: Value) -> Value | None:
    if not is_wide_float(weights):
        return None
    if _swaps_last_axes(v):  # convolutional networks keep their channels first, with vᵀ · weightsᵀ
        scores = _weights(b, v.operands[0])
        if scores and (result := _attention(b, scores, v.operands[0], _swapped(b, weights))):
            return _swapped(b, result)
    scores = _weights(b, weights)
    return _attention(b, scores, weights, v) if scores else None


def _attention(b: Rewriter, found: _Scores, weights: Value, v: Value) -> Value | None:
    if _is_layer_weights(v):
        return None
    before = weights.shape[:-1]
    after = (*b.broadcast_shape(before[:-1], v.shape[:-2]), before[-1])
    scores: _Scores | None = found
    if before == after and found.rows[-1] == after[-1] and len(found.rows) >= len(after):
        v = _regrouped(b, v, after[:-1], found.rows[:-1], 2)
    else:
        scores = _broadcast(b, found, before, after)
    if scores is None:
        return None
    batch, heads = _batch_and_heads(scores)
    q, k, v, *masks = (
        _regrouped(b, x, scores.rows[:-1], (batch, heads), 2) for x in (scores.q, scores.k, v, *scores.masks)
    )
    q = b.expand(q, (batch, heads, scores.rows[-1], q.shape[3]))
    k = b.expand(k, (k.shape[0], heads, scores.keys, k.shape[3]))
    v = b.expand(v, replaced(v.shape, 1, heads))
    hidden = -math.inf if scores.hidden is None else scores.hidden
    whole = Attention(
        scores.scale,
        cap=scores.cap,
        zero_hidden_rows=scores.zero_hidden_rows,
        zero_nan_rows=scores.zero_nan_rows,
        hidden=hidden,
    )
    return b.reshape(b.add(whole, q, k, v, b.constant(0, I64), *masks), (*after, v.shape[3]))


def _batch_and_heads(scores: _Scores) -> Shape:
    """The leading axes as two. Heads that share their keys take two axes, of which the keys lack the second."""
    leading = scores.rows[:-1]
    if len(leading) < 2:
        return dims.product(leading), 1
    is_grouped = len(leading) > 2 and leading[-1] != 1 and scores.k.shape[-3:-2] == (1,)
    first_of_heads = -2 if is_grouped else -1
    return dims.product(leading[:first_of_heads]), dims.product(leading[first_of_heads:])


def _weights(b: Rewriter, x: Value, *, shared: bool = False) -> _Scores | None:
    """None unless x is the softmax of scores. `shared`: it has a second reader within the match."""
    if x.op == Softmax(x.rank - 1):
        return _scores(b, x.operands[0], _MOST_STEPS) if shared or b.sole(x) else None
    if isinstance(x.op, Reshape | Expand):
        (inner,) = x.operands
        keeps_keys = inner.shape[-1:] == x.shape[-1:] or (isinstance(x.op, Expand) and inner.shape[-1] != 1)
        scores = _weights(b, inner, shared=shared) if x.rank and keeps_keys else None
        if scores and isinstance(x.op, Expand):
            return _broadcast(b, scores, inner.shape[:-1], x.shape[:-1])
        return scores
    if inner_weights := _before_rounding(x):
        return _weights(b, inner_weights, shared=shared)
    if not shared and isinstance(x.op, Where) and b.sole(x) and (scores := _guarded(b, x)):
        return scores
    return _masked_again(b, x, shared=shared)


def _masked_again(b: Rewriter, x: Value, *, shared: bool) -> _Scores | None:
    """Keras zeroes the weights of hidden keys, which only changes those of a query that sees no key."""
    match x:
        case Value(op=Where(), operands=[visible, inner, zero]) if number_in(zero) == 0:
            is_product = False
        case Value(op=Map("mul"), operands=[inner, Value(op=Cast(), operands=[visible])]) if visible.dtype == BOOL:
            is_product = True
        case _:
            return None
    if inner.shape != x.shape or not isinstance(inner.op, Softmax) or not (scores := _weights(b, inner, shared=shared)):
        return None
    if scores.hidden is None or scores.hidden > _NEVER_A_SCORE or (is_product and scores.hidden == -math.inf):
        return None
    mask, *others = scores.masks
    if others or not _are_equal(mask, _regrouped(b, unexpanded(visible), x.shape[:-1], scores.rows, 1)):
        return None
    return replace(scores, hidden=-math.inf, zero_hidden_rows=True)


def _are_equal(x: Value, y: Value) -> bool:
    return x is y or (x.data is not None and y.data is not None and np.array_equal(x.data, y.data))


def _before_rounding(x: Value) -> Value | None:
    """16-bit models round their weights, which lie between 0 and 1. The kernel keeps all their digits."""
    match x:
        case Value(op=Cast(), operands=[Value(op=Cast(), operands=[source]) as narrow]):
            return source if is_half(narrow.dtype) and source.dtype == x.dtype else None
    return None


def _guarded(b: Rewriter, x: Value) -> _Scores | None:
    """PyTorch gives zeros for a query that sees no key. Its exporters test either the weights or the scores."""
    condition, kept, other = x.operands
    while function_of(condition) == "not":
        condition, kept, other = condition.operands[0], other, kept
    if number_in(other) != 0 or kept.shape != x.shape:
        return None
    tests_weights = operands_of(condition, "equal") == (kept, kept)
    tests_scores = isinstance(kept.op, Softmax) and _is_any_seen(condition, kept.operands[0])
    scores = _weights(b, kept, shared=True) if tests_weights or tests_scores else None
    if scores is None:
        return None
    return replace(scores, zero_nan_rows=True) if tests_weights else replace(scores, zero_hidden_rows=True)


def _is_any_seen(condition: Value, scores: Value) -> bool:
    """Whether the condition says of each row that it has a score other than −∞."""
    if condition.shape != (*scores.shape[:-1], 1):
        return False
    while isinstance(condition.op, Cast | Reshape):
        (condition,) = condition.operands
    if condition.op != Reduce("max", (scores.rank - 1,)):
        return False
    (seen,) = condition.operands
    seen = seen.operands[0] if isinstance(seen.op, Cast) else seen
    compared = operands_of(seen.operands[0], "equal") if function_of(seen) == "not" else ()
    return compared[:1] == (scores,) and number_in(compared[1]) == -math.inf


def _scores(b: Rewriter, x: Value, depth: int) -> _Scores | None:
    """None unless x is a product of two tensors that is scaled, capped and masked."""
    if isinstance(x.op, MatMul):
        return None if _is_layer_weights(x.operands[1]) else _product(b, x)
    if not depth or not x.rank:
        return None
    for position in _places_of_scores(x):
        inner = x.operands[position]
        if (scores := _scores(b, inner, depth - 1)) is None:
            continue
        if isinstance(x.op, Reshape):
            return scores if inner.shape[-1] == x.shape[-1] else None
        if isinstance(x.op, Transpose):
            return _transposed(b, scores, inner)
        if after := _after_step(b, replace(scores, keys=x.shape[-1]), x, position):
            return after
    return None


def _places_of_scores(x: Value) -> list[int]:
    """Which operands of x may be the scores of the step before."""
    if isinstance(x.op, Where):
        return [1, 2]
    if function_of(x) in ("add", "mul"):
        return [0, 1]
    if isinstance(x.op, Reshape | Expand) or _swaps_last_axes(x) or function_of(x) in ("sub", "div", "max", "tanh"):
        return [0]
    return []


def _product(b: Rewriter, x: Value) -> _Scores:
    (q, q_scale), (k, k_scale) = (_unscaled(b, operand) for operand in x.operands)
    return _Scores(q, _swapped(b, k), x.shape[:-1], x.shape[-1], scale=q_scale * k_scale)


def _transposed(b: Rewriter, found: _Scores, inner: Value) -> _Scores | None:
    """TensorFlow's einsum multiplies the keys by the queries."""
    scores = _in_layout(b, found, inner.shape[:-1])
    if scores is None or scores.masks:
        return None
    return replace(scores, q=scores.k, k=scores.q, rows=(*inner.shape[:-2], inner.shape[-1]), keys=inner.shape[-2])


def _after_step(b: Rewriter, found: _Scores, x: Value, position: int) -> _Scores | None:
    """With the elementwise step that makes x of the scores, which are its operand at `position`."""
    before, after = x.operands[position].shape[:-1], x.shape[:-1]
    if before == after and (len(found.rows) >= len(after) or found.rows[-1] != after[-1]):
        scores: _Scores | None = found
    else:
        scores = _broadcast(b, found, before, after)
    if scores is None or isinstance(x.op, Expand):
        return scores
    rows, function = scores.rows, function_of(x)
    if function == "tanh":
        return None if scores.masks or scores.cap else replace(scores, cap=1.0)

    def aligned(operand: Value) -> Value:
        return _regrouped(b, unexpanded(operand), after, rows, 1)

    if isinstance(x.op, Where):
        condition, hidden = x.operands[0], number_in(x.operands[3 - position])
        if hidden is None or math.isnan(hidden) or scores.hidden not in (None, hidden):
            return None
        visible = condition if position == 1 else ~condition
        return replace(scores, masks=(*scores.masks, aligned(visible)), hidden=hidden)
    other = x.operands[1 - position]
    if function in ("add", "sub"):
        return replace(scores, masks=(*scores.masks, aligned(other if function == "add" else -other)))
    number = number_in(other)
    if function == "max":  # it turns −∞ into the least float, which only the mask can reach
        if number is None or number > -AS_GOOD_AS_INFINITE or [mask.dtype for mask in scores.masks] != [x.dtype]:
            return None
        return replace(scores, masks=(b.map("max", scores.masks[0], number),))
    if number is not None:
        return _scaled(scores, number if function == "mul" else 1 / number) if number > 0 else None
    if scores.masks or scores.cap or unexpanded(other).shape[-1:] not in ((), (1,)):
        return None
    return replace(scores, q=b.again(x, scores.q, aligned(other)))


def _scaled(scores: _Scores, factor: float) -> _Scores | None:
    """A cap grows with the scores: c tanh(s) is c tanh(c s / c)."""
    if scores.hidden is not None or not is_moderate_scale(np.asarray(factor)):
        return None
    masks = tuple(mask * factor for mask in scores.masks)
    return replace(scores, masks=masks, scale=scores.scale * factor, cap=scores.cap * factor)


def _broadcast(b: Rewriter, found: _Scores, before: Shape, after: Shape) -> _Scores | None:
    """For a step that takes scores whose rows are `before`, and gives those of `after`."""
    scores = _in_layout(b, found, before)
    return scores and replace(scores, rows=after)


def _in_layout(b: Rewriter, scores: _Scores, rows: Shape) -> _Scores | None:
    """The same scores, reshaped to [*rows, keys]. None if that moves queries between matrices."""
    if scores.rows[-1:] != rows[-1:]:
        return None
    q, k, *masks = (_regrouped(b, x, scores.rows[:-1], rows[:-1], 2) for x in (scores.q, scores.k, *scores.masks))
    return replace(scores, q=q, k=k, masks=tuple(masks), rows=rows)


def _regrouped(b: Rewriter, x: Value, old: Shape, new: Shape, trailing: int) -> Value:
    """x broadcasts to `old` and `trailing` more axes. The result does to `new`, which is a reshape of `old`.

    It is only expanded along axes that are merged with others of its own.
    """
    shape = (1,) * (len(old) + trailing - x.rank) + x.shape
    expanded: list[Dim] = []
    regrouped: list[Dim] = []
    for (i, j), (i_end, j_end) in itertools.pairwise(_common_cuts(old, new)):
        own = shape[i:i_end]
        if all(size == 1 for size in own):
            expanded += own
            regrouped += [1] * (j_end - j)
        elif i_end - i == j_end - j == 1:
            expanded += own
            regrouped += own
        else:
            expanded += old[i:i_end]
            regrouped += new[j:j_end]
    rest = shape[len(old) :]
    return b.reshape(b.expand(x, (*expanded, *rest)), (*regrouped, *rest))


def _common_cuts(old: Shape, new: Shape) -> list[tuple[int, int]]:
    """The positions, from the start to the end, at which both shapes divide into parts of equal sizes."""
    if old == new:
        return [(i, i) for i in range(len(old) + 1)]
    cuts, end = [(0, 0)], (len(old), len(new))
    for i, j in itertools.product(range(len(old) + 1), range(len(new) + 1)):
        same = dims.product(old[:i]) == dims.product(new[:j]) and dims.product(old[i:]) == dims.product(new[j:])
        if (same or (i, j) == end) and j >= cuts[-1][1] and (i, j) != cuts[-1]:
            cuts.append((i, j))
    return cuts


def _swaps_last_axes(x: Value) -> bool:
    return x.rank > 1 and x.op == Transpose((*range(x.rank - 2), x.rank - 1, x.rank - 2))


def _swapped(b: Rewriter, x: Value) -> Value:
    return b.move_axis(x, -1, -2)


def _is_layer_weights(x: Value) -> bool:
    """A product's kernel packs these once, and attention's would on every run."""
    return (x.operands[0] if isinstance(x.op, Dequantize) else x).data is not None


def _unscaled(b: Rewriter, x: Value) -> tuple[Value, float]:
    """x without the constant factor that it got last, and that factor."""
    source, views = under_views(x)
    match with_constant(source, "mul", "div"):
        case (y, factor) if factor.size == 1 and is_moderate_scale(factor):
            number = float(factor.item())
            return b.replayed(views, y), number if function_of(source) == "mul" else 1 / number
    return x, 1.0


@RECOGNISING.on(Attention)
def without_repeated_heads(b: Rewriter, op: Attention, q: Value, k: Value, v: Value, *rest: Value) -> Value | None:
    """Exporters repeat each head of the keys and values for the group of queries that shares it."""
    if not (keys := _unrepeated(b, k, 1)) or not (values := _unrepeated(b, v, 1)) or keys[1] != values[1]:
        return None
    return b.add(replace(op, group=op.group * keys[1]), q, keys[0], values[0], *rest)


def _unrepeated(b: Rewriter, x: Value, axis: int, depth: int = _MOST_STEPS) -> tuple[Value, Dim] | None:
    """y and n, where x is `numpy.repeat(y, n, axis)`."""
    if not depth or not x.operands or x.shape[axis] in (0, 1):
        return None
    source, size = x.operands[0], x.shape[axis]
    match x.op:
        case Expand() if source.shape[axis] == 1:
            return b.expand(source, replaced(x.shape, axis, 1)), size
        case Expand() if source.shape[axis] == size and (found := _unrepeated(b, source, axis, depth - 1)):
            return b.expand(found[0], replaced(x.shape, axis, found[0].shape[axis])), found[1]
        case Transpose(order) if found := _unrepeated(b, source, order[axis], depth - 1):
            return b.transpose(found[0], order), found[1]
        case Reshape() if (inner := _axis_before_reshape(x, axis)) is not None:
            if (found := _unrepeated(b, source, inner, depth - 1)) and dims.divides(found[1], size):
                return b.reshape(found[0], replaced(x.shape, axis, size // found[1])), found[1]
        case Gather() if x.op.axis == axis and (indices := x.operands[1].data) is not None and indices.ndim == 1:
            count = int((indices == 0).sum())
            if count > 1 and source.shape[axis] * count == size and (indices == np.arange(indices.size) // count).all():
                return source, count
        case Cast() if found := _unrepeated(b, source, axis, depth - 1):
            return b.again(x, found[0]), found[1]
    return None


def _axis_before_reshape(x: Value, axis: int) -> int | None:
    """The axis of the operand along which one step is one step along `axis` of x."""
    shape = x.operands[0].shape
    outer, inner = dims.product(x.shape[: axis + 1]), dims.product(x.shape[axis + 1 :])
    for at, size in enumerate(shape):
        if size != 1 and (dims.product(shape[: at + 1]) == outer or dims.product(shape[at + 1 :]) == inner):
            return at
    return None
