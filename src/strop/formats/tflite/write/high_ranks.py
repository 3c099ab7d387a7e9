"""LiteRT's kernels take only so many axes. These rules run last and alone, since merging views would undo them."""

from strop.formats.common.write import decompositions
from strop.ir.axes import permuted
from strop.ir.dims import product
from strop.ir.graph import Value
from strop.ops.base import Op, replaced
from strop.ops.composites import Activation
from strop.ops.elementwise import Map, Where
from strop.ops.linear import MatMul
from strop.ops.movement import Pad, Slice, Transpose
from strop.passes.engine import Rewriter, RuleSet

HIGH_RANKS = RuleSet()
_BROADCAST_RANKS = {"add": 6, "sub": 6, "mul": 6}  # 4 for the rest


@HIGH_RANKS.on(Map, Where, Activation)
def flat_broadcast(b: Rewriter, op: Op, *inputs: Value) -> Value | None:
    if max(x.rank for x in inputs) <= _BROADCAST_RANKS.get(op.name, 4) or len(inputs) == 1:
        return None
    shape = decompositions.result_of(op, *inputs).shape
    flat = [b.reshape(x, ()) if x.size == 1 else b.reshape(b.expand(x, shape), [product(shape)]) for x in inputs]
    return b.reshape(b.add(op, *flat), shape)


@HIGH_RANKS.on(Slice, Pad)
def one_axis_at_a_time(b: Rewriter, op: Slice | Pad, x: Value, *fill: Value) -> Value | None:
    if x.rank <= (5 if isinstance(op, Slice) else 4):
        return None
    for axis, size in enumerate(x.shape):
        rows = b.reshape(x, [product(x.shape[:axis]), size, product(x.shape[axis + 1 :])])
        if isinstance(op, Slice):
            y = b.narrow(rows, 1, op.starts[axis], op.shape[axis], op.steps[axis])
        else:
            y = b.pad(rows, (0, op.before[axis], 0), (0, op.after[axis], 0), mode=op.mode, fill=fill[0])
        x = x if y is rows else b.reshape(y, replaced(x.shape, axis, y.shape[1]))
    return x


@HIGH_RANKS.on(Transpose)
def transpose_in_steps(b: Rewriter, op: Transpose, x: Value) -> Value | None:
    """Each step brings one axis to its place, across the others taken as one."""
    if x.rank <= 6:
        return None
    now, moved = list(range(x.rank)), x
    for place, axis in enumerate(op.order):
        if (at := now.index(axis)) != place:
            runs = [now[:place], now[place:at], [axis], now[at + 1 :]]
            moved = b.transpose(b.reshape(moved, [product(permuted(x.shape, run)) for run in runs]), [0, 2, 1, 3])
            now.insert(place, now.pop(at))
    return b.reshape(moved, permuted(x.shape, op.order))


@HIGH_RANKS.on(MatMul)
def one_batch_axis(b: Rewriter, op: MatMul, *factors: Value) -> Value | None:
    if max(x.rank for x in factors) <= 5:
        return None
    shape = decompositions.result_of(op, *factors).shape
    flat = [b.reshape(b.expand(x, (*shape[:-2], *x.shape[-2:])), [product(shape[:-2]), *x.shape[-2:]]) for x in factors]
    return b.reshape(b.add(op, *flat), shape)
