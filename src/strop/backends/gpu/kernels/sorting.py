"""Kernels that look for the best of a row: its extreme, its largest few, and the boxes that suppress the others."""

from __future__ import annotations

from strop.backends.gpu.codegen.scalars import SIGN, Scalar
from strop.backends.gpu.kernels.evaluate import apply_function, evaluate, write
from strop.backends.gpu.kernels.kernel import Kernel
from strop.backends.gpu.kernels.reductions import reader
from strop.backends.gpu.kernels.rows import Team, rows_of
from strop.ir import dims
from strop.ir.dims import Dim
from strop.ir.types import BOOL, F32, I32, I64, integer_range
from strop.ops.ordering import TopK
from strop.ops.reduction import ArgReduce
from strop.ops.selection import SelectBoxes
from strop.schedule.elements import Operand, Sink

_NONE = dims.MAX_SIZE  # the position of no element
_FEW, _MOST_RANKED = 64, 1 << 14


def _key(x: Scalar, *, largest: bool, nan_wins: bool) -> Scalar:
    """An integer that is greater for the better of two elements."""
    if not x.is_float:
        x = x.to(I32) if x.dtype == BOOL else x
        return x if largest else ~x
    size = x.bitcast(I32) & SIGN - 1
    key = ((x.bitcast(I32) < 0) ^ (not largest)).select(-size, size)
    return x.differs(x).select(dims.MAX_SIZE if nan_wins else -dims.MAX_SIZE, key)


def _beats(a: list[Scalar], b: list[Scalar]) -> Scalar:
    """Each is a key and a position. Of equal keys, the earlier wins."""
    return (a[0] > b[0]) | (a[0].equals(b[0]) & (a[1] < b[1]))


def _better(a: list[Scalar], b: list[Scalar]) -> list[Scalar]:
    return _chosen(_beats(a, b), a, b)


def _chosen(condition: Scalar, a: list[Scalar], b: list[Scalar]) -> list[Scalar]:
    return [condition.select(x, y) for x, y in zip(a, b, strict=True)]


def _nothing(k: Kernel, x: Operand) -> list[Scalar]:
    """What every element beats."""
    dtype = I32 if x.dtype in (BOOL, F32) else x.dtype
    return [k.constant(integer_range(dtype)[0], dtype), k.constant(_NONE, I32)]


def arg_reduce(k: Kernel, op: ArgReduce, x: Operand, team: Team, sink: Sink) -> None:
    with rows_of(k, x.shape, [op.axis], team, 12) as row:
        read = reader(k, x, row)

        def entry(i: Dim) -> list[Scalar]:
            return [_key(read(i), largest=op.combine == "max", nan_wins=True), k.index(-i if op.last else i)]

        _, position = row.folded(_nothing(k, x), entry, _better)
        with row.leading():
            write(k, sink, [row.start], [abs(position).to(I64)])


def top_k(k: Kernel, op: TopK, x: Operand, team: Team, sink: Sink) -> None:
    """A few are found one after another. For many, each element counts those that beat it."""
    length = x.shape[-1]

    def entry(start: dims.Shape, i: Dim) -> list[Scalar]:
        return [_key(evaluate(k, x.element((*start, i))), largest=op.largest, nan_wins=op.largest), k.index(i)]

    if dims.typical(op.count) > _FEW and dims.typical(length) <= _MOST_RANKED:
        with k.each(dims.product(x.shape), dims.product(x.shape) * length * 12) as position:
            *start, own = k.coordinates(position, x.shape)
            mine, rank = entry(tuple(start), own), k.variable(k.constant(0, I32))
            for i in k.range(length):
                rank.value = rank.value + _beats(entry(tuple(start), i), mine).to(I32)
            with k.when(rank.value < k.index(op.count)):
                write(k, sink, [(*start, k.bind(rank.value))], [k.index(own).to(I64)])
        return

    with rows_of(k, x.shape, [len(x.shape) - 1], team, 16 * op.count) as row:
        nothing = _nothing(k, x)
        latest = [k.variable(k.constant(integer_range(nothing[0].dtype)[1], nothing[0].dtype)), k.variable(k.index(-1))]

        def if_left(i: Dim) -> list[Scalar]:
            candidate = entry(row.start[:-1], i)
            return _chosen(_beats([x.value for x in latest], candidate), candidate, nothing)

        for place in k.range(op.count):
            latest[0].value, latest[1].value = row.folded(nothing, if_left, _better)
            with row.leading():
                write(k, sink, [row.at(place)], [latest[1].value.to(I64)])
            k.barrier()  # before the next turn writes the shared arrays again


def select_boxes(k: Kernel, op: SelectBoxes, inputs: list[Operand], team: Team, sink: Sink) -> None:
    """Each member keeps the scores of its own boxes, and whether they are still in the running."""
    boxes, scores, candidates, *scalars = inputs
    length = scores.shape[-1]
    with rows_of(k, scores.shape, [len(scores.shape) - 1], team, 40 * op.count) as row:
        threshold, *soft = (evaluate(k, x.element(())) for x in scalars)
        nothing, count = _nothing(k, scores), max(-(-int(dims.bounds(length)[1]) // team.members), 1)
        now, left = k.private(scores.dtype, count), k.private(BOOL, count)
        for i in k.range(row.member, length, team.members):
            now[i // team.members], left[i // team.members] = (reader(k, x, row)(i) for x in (scores, candidates))

        def box(i: Dim) -> list[Scalar]:
            return [evaluate(k, boxes.element((*row.at(i), side))) for side in range(4)]

        for place in k.range(op.count):
            best = list(map(k.variable, nothing))
            for i in k.range(row.member, length, team.members):
                entry = [_key(now[i // team.members], largest=True, nan_wins=True), k.index(i)]
                so_far = [x.value for x in best]
                best[0].value, best[1].value = _chosen(left[i // team.members], _better(entry, so_far), so_far)
            _, found = row.combined([x.value for x in best], _better)
            with row.leading():
                write(k, sink, [row.at(place)], [found.equals(_NONE).select(-1, found).to(I64)])
            with k.when(found.differs(_NONE)):
                kept = box(k.bind(found))
                for i in k.range(row.member, length, team.members):
                    own, overlap = i // team.members, _overlap(box(i), kept)
                    stays = left[own] & k.index(i).differs(found) & ~(overlap > threshold)
                    if soft:
                        overlap = (overlap > 0).select(overlap, 0)
                        now[own] = now[own] * apply_function("exp", soft[0] * (overlap * overlap))
                        stays = stays & (now[own] > soft[1])
                    left[own] = stays
            k.barrier()


def _overlap(a: list[Scalar], b: list[Scalar]) -> Scalar:
    height, width = ((a[i + 2].minimum(b[i + 2]) - a[i].maximum(b[i])).maximum(0) for i in range(2))
    first, second = ((x[2] - x[0]) * (x[3] - x[1]) for x in (a, b))
    return apply_function("div", height * width, first + second - height * width)
