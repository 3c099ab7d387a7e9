"""Non-maximum suppression."""

from collections.abc import Iterator, Sequence

from strop.backends.arithmetic import functions
from strop.backends.cpu.codegen.vectors import Vec
from strop.backends.cpu.kernels.axes import Axes, Loop, binding, vectors
from strop.backends.cpu.kernels.evaluate import evaluate, write
from strop.backends.cpu.kernels.kernel import Kernel
from strop.backends.cpu.kernels.reductions import Total
from strop.backends.cpu.kernels.sorting import Heap, key_type, sort_key, where_true
from strop.ir import dims
from strop.ir.dims import MAX_SIZE, Dim
from strop.ir.types import BOOL, F32, I32, I64
from strop.schedule.elements import Operand, Sink


def _area(box: Sequence[Vec]) -> Vec:
    return (box[2] - box[0]) * (box[3] - box[1])


class _Kept:
    """The boxes that have been kept so far, with a column for each coordinate."""

    def __init__(self, k: Kernel, most: Dim) -> None:
        self.k, self.columns = k, [k.scratch(F32, most) for _ in range(4)]

    def overlaps(self, box: Sequence[Vec], start: Dim, stop: Dim) -> Iterator[Vec]:
        """A loop over vectors of the box's intersection over union with some of them."""
        for i in vectors(self.k, self.k.named(stop - start, MAX_SIZE), self.k.target.lanes(F32)):
            other = [column[start + i] for column in self.columns]
            high, wide = ((box[a + 2].minimum(other[a + 2]) - box[a].maximum(other[a])).maximum(0) for a in (0, 1))
            shared = high * wide
            yield shared / (_area(other) + _area(box) - shared)

    def put(self, box: Sequence[Vec], place: Dim) -> None:
        for column, corner in zip(self.columns, box, strict=True):
            column[place] = corner


def suppress(k: Kernel, boxes: Operand, candidates: Operand, threshold: Operand, limit: Operand, sink: Sink) -> None:
    outer, step = Axes.apart(sink.shape[:-1]), Loop.over(sink.shape[-1])
    index = (*outer.index, step.symbol.dim)
    corners = [boxes.element((*index, i)) for i in range(4)]
    candidate, store, kept = candidates.element(index), sink.store(index), _Kept(k, step.size)
    bound, most = evaluate(k, threshold.element(()), {}), evaluate(k, limit.element(()), {})
    for position in k.each(outer.sizes, dims.product(sink.shape) * 50):
        count = k.variable(0)
        for i in k.range(step.size):
            at = {**binding(outer.loops, position), step.symbol: i}
            keep = k.variable(evaluate(k, candidate, at) & (count.value < most))
            with k.when(keep.value):
                box, so_far = [evaluate(k, corner, at) for corner in corners], k.bind(count.value, 0, MAX_SIZE)
                for overlap in kept.overlaps(box, 0, so_far):
                    keep.value = keep.value & ~k.any(overlap > bound)
                kept.put(box, so_far)
                count.value = count.value + keep.value.to(I64)
            write(k, store, at, keep.value)


def select_boxes(k: Kernel, inputs: Sequence[Operand], sink: Sink) -> None:
    """Only the candidates enter a heap, and only as many leave it as it takes to fill the result.

    In soft suppression, a box's score is brought up to date when it reaches the top. If that lowers it, it sinks again.
    """
    boxes, scores, candidates, *scalars = inputs
    outer, step, place = Axes.apart(sink.shape[:-1]), Loop.over(scores.shape[-1]), Loop.over(sink.shape[-1])
    index = (*outer.index, step.symbol.dim)
    corners = [boxes.element((*index, i)) for i in range(4)]
    score, candidate = scores.element(index), candidates.element(index)
    store, kept = sink.store((*outer.index, place.symbol.dim)), _Kept(k, place.size)
    bound, *soft = (evaluate(k, x.element(()), {}) for x in scalars)
    keys, origins = k.scratch(key_type(scores.dtype), step.size), k.scratch(I32, step.size)
    lowered, compared = (k.scratch(dtype, step.size if soft else 0) for dtype in (F32, I32))
    heap = Heap(k, keys, k.scratch(I32, step.size), greatest_on_top=False)

    for position in k.each(outer.sizes, dims.product(scores.shape) * 2):
        at, left, count = binding(outer.loops, position), k.variable(0), k.variable(0)
        for i in where_true(k, candidate, at, step):
            entry, value = k.bind(left.value), evaluate(k, score, {**at, step.symbol: i})
            keys[entry], origins[entry] = sort_key(value, descending=True), i
            if soft:
                lowered[entry], compared[entry] = value, 0
            left.value = left.value + 1
        heap.fill(k.bind(left.value, 0, MAX_SIZE))
        with k.as_long_as(lambda left=left, count=count: (left.value > 0) & (count.value < place.size)):  # type: ignore[misc]
            top, so_far = heap.slots[0], k.bind(count.value, 0, place.symbol.high)
            entry = k.bind(top)
            origin = k.bind(origins[entry], 0, step.symbol.high)
            box = [evaluate(k, corner, {**at, step.symbol: origin}) for corner in corners]
            keep, stays = k.variable(k.constant(True, BOOL)), k.constant(False, BOOL)
            squares = Total(k, "add", F32, k.target.lanes(F32), 1)
            for overlap in kept.overlaps(box, k.bind(compared[entry], 0) if soft else 0, so_far):
                keep.value = keep.value & ~k.any(overlap > bound)
                if soft:
                    squares.add([(overlap > 0).select(overlap * overlap, 0)])
            if soft:
                (decay, floor), old = soft, lowered[entry]
                new = old * functions.FUNCTIONS["exp"](decay * squares.result())
                keys[entry], lowered[entry], compared[entry] = sort_key(new, descending=True), new, so_far
                stays = keep.value & new.differs(old) & (new > floor)
                keep.value = keep.value & new.equals(old)
            with k.when(keep.value):
                kept.put(box, so_far)
                write(k, store, {**at, place.symbol: so_far}, k.index(origin))
                count.value = count.value + 1
            last = heap.slots[k.bind(left.value - 1)]
            left.value = left.value - (~stays).to(I64)
            heap.sift_down(stays.select(top, last), 0, k.bind(left.value, 0, MAX_SIZE))
        for i in k.range(k.bind(count.value, 0, MAX_SIZE), place.size):
            write(k, store, {**at, place.symbol: i}, k.constant(-1, I64))
