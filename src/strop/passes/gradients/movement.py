"""The gradients of operators that move elements: each gradient goes back to where its element came from."""

import itertools

from strop.builder import GraphBuilder
from strop.ir.axes import inverse
from strop.ir.dims import Dim, Shape, evaluate, maximum, product, typical
from strop.ir.graph import Value
from strop.ir.types import I64
from strop.ops.base import Op, replaced
from strop.ops.indexing import Gather, GatherElements, GatherND, ScatterND
from strop.ops.linear import MatMul
from strop.ops.movement import Concat, Expand, Pad, Reshape, Slice, Transpose
from strop.ops.spatial import Resize
from strop.passes.gradients.engine import Differentiator, Sparse, Term, rule
from strop.passes.lowering import repeats_evenly, sample_positions

_THIN = 8  # a slice with this many times fewer elements than its source is scattered, and not padded


def _scattered(b: GraphBuilder, g: Value, indices: Value, axis: int, length: Dim) -> Value:
    """The gradient of a gather along `axis` by a vector of indices."""
    rows = b.move_axis(g, axis, 0)
    zeros = b.full([length, *rows.shape[1:]], 0, g.dtype)
    return b.move_axis(b.scatter_nd(zeros, indices[:, None], rows, combine="add"), 0, axis)


@rule(Reshape)
def reshape(b: Differentiator, op: Reshape, g: Value, y: Value, x: Value) -> Value:
    return b.reshape(g, x.shape)


@rule(Transpose)
def transpose(b: Differentiator, op: Transpose, g: Value, y: Value, x: Value) -> Value:
    if isinstance(g.op, MatMul) and op.order == (*range(g.rank - 2), g.rank - 1, g.rank - 2):
        left, right = (b.move_axis(factor, -1, -2) for factor in g.operands)
        return right @ left
    return b.transpose(g, inverse(op.order))


@rule(Expand)
def expand(b: Differentiator, op: Op, g: Value, y: Value, x: Value) -> Value:
    return g


@rule(Slice)
def slice_(b: Differentiator, op: Slice, g: Value, y: Value, x: Value) -> Term:
    axes = op.working_axes(x.shape)
    in_loop = not all(isinstance(start, int) for start in op.starts)
    is_thin = in_loop or (x.rank - 1 not in axes and _THIN * typical(y.size) <= typical(x.size))
    if axes and (is_thin or not all(isinstance(step, int) and step for step in op.steps)):
        leading = y.shape[: max(axes) + 1]
        places = [b.positions(leading, axis) * op.steps[axis] + op.starts[axis] for axis in range(len(leading))]
        return Sparse(b.stack([b.expand(along, leading) for along in places], -1), g)
    for axis in axes:
        start, step, count = op.starts[axis], evaluate(op.steps[axis], {}), op.shape[axis]
        if step < 0:
            g, start, step = b.flip(g, axis), start + step * (count - 1), -step
        if step > 1:
            spaced = _padded(b, b.unsqueeze(g, axis + 1), axis + 1, 0, step - 1)
            g = b.reshape(spaced, replaced(g.shape, axis, count * step))
        g = _padded(b, g, axis, start, x.shape[axis] - start - count * step)
    return g


def _padded(b: GraphBuilder, x: Value, axis: int, before: Dim, after: Dim) -> Value:
    none: Shape = (0,) * x.rank
    return b.pad(x, replaced(none, axis, before), replaced(none, axis, after))


@rule(Concat)
def concat(b: Differentiator, op: Concat, g: Value, y: Value, *parts: Value) -> list[Term]:
    starts = itertools.accumulate((x.shape[op.axis] for x in parts), initial=0)
    return [b.narrow(g, op.axis, start, x.shape[op.axis]) for x, start in zip(parts, starts, strict=False)]


@rule(Pad)
def pad(b: Differentiator, op: Pad, g: Value, y: Value, x: Value, fill: Value) -> tuple[Term, ...]:
    if op.mode == "constant":
        inside = b.pad(b.full(x.shape, True), op.before, op.after, fill=False) if fill.data is None else True
        return b.add(Slice(op.before, (1,) * x.rank, x.shape), g), b.where(inside, 0, g)
    for axis in op.working_axes(x.shape):
        sources = b.pad(b.iota(x.shape[axis]), [op.before[axis]], [op.after[axis]], mode=op.mode)
        g = _scattered(b, g, sources, axis, x.shape[axis])
    return (g,)


@rule(Gather)
def gather(b: Differentiator, op: Gather, g: Value, y: Value, x: Value, indices: Value) -> Term:
    if op.axis == 0:
        return Sparse(b.unsqueeze(indices, -1), g)
    flat = b.reshape(g, replaced(x.shape, op.axis, indices.size))
    return _scattered(b, flat, b.reshape(indices, [indices.size]), op.axis, x.shape[op.axis])


@rule(GatherElements)
def gather_elements(b: Differentiator, op: GatherElements, g: Value, y: Value, x: Value, indices: Value) -> Value:
    return b.scatter_elements(b.full(x.shape, 0, g.dtype), indices, g, op.axis, combine="add")


@rule(GatherND)
def gather_nd(b: Differentiator, op: GatherND, g: Value, y: Value, x: Value, indices: Value) -> Term:
    return Sparse(indices, g)


@rule(ScatterND)
def scatter(
    b: Differentiator, op: ScatterND, g: Value, y: Value, x: Value, indices: Value, updates: Value
) -> tuple[Term, ...]:
    def taken(source: Value) -> Value:
        return b.gather_nd(source, indices)

    if op.combine == "add":
        return g, None, taken(g)
    if op.combine is None:  # of the updates for one place, the last wins
        order = b.reshape(b.iota(product(indices.shape[:-1])), indices.shape[:-1])
        places = x.shape[: evaluate(indices.shape[-1], {})]
        wins = b.map("equal", taken(b.scatter_nd(b.full(places, 0, I64), indices, order)), order)
        wins = b.reshape(wins, order.shape + (1,) * (updates.rank - order.rank))
        return b.scatter_nd(g, indices, b.full(updates.shape, 0, g.dtype)), None, b.where(wins, taken(g), 0)
    if op.combine == "mul":  # by the product of the other factors, of which some may be zero
        is_zero = b.cast(b.map("equal", updates, 0), g.dtype)
        zeros = taken(b.scatter_nd(b.full(x.shape, 0, g.dtype), indices, is_zero, combine="add"))
        others = taken(b.scatter_nd(g * x, indices, updates + is_zero, combine="mul")) / (updates + is_zero)
        return b.scatter_nd(g, indices, updates, combine="mul"), None, b.where(zeros > is_zero, 0, others)
    kept, written = (b.cast(b.map("equal", *pair), g.dtype) for pair in ((x, y), (updates, taken(y))))
    share = g / b.scatter_nd(kept, indices, written, combine="add")
    return share * kept, None, taken(share) * written


@rule(Resize)
def resize(b: Differentiator, op: Resize, g: Value, y: Value, x: Value) -> Value:
    for s in op.samplings:
        length = x.shape[s.axis]
        if not op.linear and repeats_evenly(s, length):
            repeats = b.reshape(g, replaced(g.shape, s.axis, length, s.size // length))
            g = b.sum(repeats, s.axis + 1)
            continue
        index, part = sample_positions(b, x, s)
        if op.linear:
            share = b.along(b.cast(part, g.dtype) / maximum(s.unit, 1), s.axis, g.rank)
            g, index = b.concat([g * (1 - share), g * share], s.axis), b.concat([index, index + b.clip(part, high=1)])
        g = _scattered(b, g, index, s.axis, length)
    return g
