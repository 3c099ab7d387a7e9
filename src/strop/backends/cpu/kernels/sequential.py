"""Kernels that go along an axis one element after another: running totals, searches, sorting and scattering."""

from collections.abc import Iterator

from strop.backends.cpu.codegen import functions
from strop.backends.cpu.codegen.memory import Pointer
from strop.backends.cpu.codegen.vectors import Vec
from strop.backends.cpu.kernels.axes import (
    Axes,
    Loop,
    binding,
    cheapest_to_vectorise,
    lanes_for,
    sizes_of,
    vectors,
    width,
)
from strop.backends.cpu.kernels.evaluate import At, evaluate, pointer, write
from strop.backends.cpu.kernels.kernel import Kernel
from strop.ir import dims
from strop.ir.dims import Dim, Shape
from strop.ir.graph import Node
from strop.ir.types import BOOL, F32, I32, I64
from strop.ops.base import replaced
from strop.ops.indexing import ScatterND
from strop.ops.ordering import TopK
from strop.ops.reduction import ArgReduce, Cumulate, identity
from strop.schedule.elements import Checked, Element, Index, Operand, Sink, Store


def _lines(
    k: Kernel, x: Operand, sink: Sink, axis: int, step: Loop, stored: Dim
) -> Iterator[tuple[Element, Store, At, int]]:
    """Each line along `axis`. Lines that lie side by side in memory go together, as the lanes of a vector."""

    def elements(index: Shape) -> tuple[Element, Store]:
        return x.element(replaced(index, axis, step.symbol.dim)), sink.store(replaced(index, axis, stored))

    axes = Axes.merged(replaced(x.shape, axis, 1), elements)
    element, store = elements(axes.index)
    lanes = min(lanes_for(k, element), k.target.lanes(F32))
    inner = cheapest_to_vectorise(axes.loops, lanes, element) if axes.loops else Loop.over(1)
    outer = [loop for loop in axes.loops if loop != inner]
    for index, start, stop in k.runs([*sizes_of(outer), dims.ceildiv(inner.size, lanes)], dims.product(x.shape)):
        for i in vectors(k, inner.size, lanes, start, stop):
            yield element, store, {**binding(outer, index), inner.symbol: i}, width(k, i)


def cumulate(k: Kernel, op: Cumulate, x: Operand, sink: Sink) -> None:
    step = Loop.over(x.shape[op.axis])
    for element, store, at, lanes in _lines(k, x, sink, op.axis, step, step.symbol.dim):
        total = k.variable(k.constant(identity(op.combine, x.dtype), x.dtype, lanes))
        for i in k.range(step.size):
            here = {**at, step.symbol: i}
            total.value = functions.FUNCTIONS[op.combine](*k.alike(total.value, evaluate(k, element, here)))
            write(k, store, here, total.value)


def _beats(a: Vec, b: Vec, largest: bool, *, nan_wins: bool) -> Vec:
    """Whether `a` ranks strictly before `b`. NaN ranks first if `nan_wins`, else last."""
    better = a > b if largest else a < b
    if not a.is_float:
        return better
    return better | (a.differs(a) & b.equals(b) if nan_wins else b.differs(b) & a.equals(a))


def arg_reduce(k: Kernel, op: ArgReduce, x: Operand, sink: Sink) -> None:
    step = Loop.over(x.shape[op.axis])
    for element, store, at, lanes in _lines(k, x, sink, op.axis, step, 0):
        first = step.size - 1 if op.last else 0
        best = k.variable(evaluate(k, element, {**at, step.symbol: first}).broadcast(lanes))
        found = k.variable(k.index(first).to(I32).broadcast(lanes))
        for count in k.range(1, step.size):
            i = step.size - 1 - count if op.last else count
            value = evaluate(k, element, {**at, step.symbol: i}).broadcast(lanes)
            better = _beats(value, best.value, op.combine == "max", nan_wins=True)
            best.value, found.value = better.select(value, best.value), better.select(i, found.value)
        write(k, store, at, found.value.to(I64))


class _Heap:
    """A heap of the indices of the best elements so far, with the worst of them on top."""

    def __init__(self, k: Kernel, keys: Pointer, size: Dim, largest: bool) -> None:
        self.k, self.keys, self.largest, self.slots = k, keys, largest, k.scratch(I64, size)

    def precedes(self, a: Vec, b: Vec) -> Vec:
        x, y = self.keys[self.k.bind(a)], self.keys[self.k.bind(b)]
        ahead, behind = (_beats(*pair, self.largest, nan_wins=self.largest) for pair in ((x, y), (y, x)))
        return ahead | (~behind & (a < b))

    def sift_down(self, item: Vec, start: Dim, size: Dim) -> None:
        """Puts `item` into the hole at `start`, or below it."""
        k = self.k
        hole, moving = k.variable(start), k.variable(k.constant(True, BOOL))
        with k.as_long_as(lambda: moving.value & (hole.value * 2 + 1 < size)):
            left = hole.value * 2 + 1
            right = (left + 1).minimum(size - 1)
            child = self.precedes(self.slots[k.bind(left)], self.slots[k.bind(right)]).select(right, left)
            worse = self.slots[k.bind(child)]
            moving.value = self.precedes(item, worse)
            with k.when(moving.value):
                self.slots[k.bind(hole.value)] = worse
                hole.value = child
        self.slots[k.bind(hole.value)] = item


def top_k(k: Kernel, op: TopK, x: Operand, sink: Sink) -> None:
    outer, step, place = Axes.apart(x.shape[:-1]), Loop.over(x.shape[-1]), Loop.over(op.count)
    element, store = x.element((*outer.index, step.symbol.dim)), sink.store((*outer.index, place.symbol.dim))
    keys = k.scratch(x.dtype, step.size)
    heap = _Heap(k, keys, op.count, op.largest)
    for index in k.each(outer.sizes, dims.product(x.shape) * 20):
        at = binding(outer.loops, index)
        for i in vectors(k, step.size, lanes_for(k, element)):
            keys[i] = evaluate(k, element, {**at, step.symbol: i})
        for done in k.range(op.count):
            i = op.count - 1 - done
            heap.sift_down(k.index(i), i, op.count)
        for i in k.range(op.count, step.size):
            with k.when(heap.precedes(k.index(i), heap.slots[0])):
                heap.sift_down(k.index(i), 0, op.count)
        for done in k.range(op.count):
            last = op.count - 1 - done
            write(k, store, {**at, place.symbol: last}, heap.slots[0])
            heap.sift_down(heap.slots[last], 0, last)


def suppress(k: Kernel, boxes: Operand, candidates: Operand, threshold: Operand, limit: Operand, sink: Sink) -> None:
    outer, step, lanes = Axes.apart(sink.shape[:-1]), Loop.over(sink.shape[-1]), k.target.lanes(F32)
    index = (*outer.index, step.symbol.dim)
    corners = [boxes.element((*index, i)) for i in range(4)]
    candidate, store = candidates.element(index), sink.store(index)
    kept = [k.scratch(F32, step.size) for _ in range(4)]
    bound, most = evaluate(k, threshold.element(()), {}), evaluate(k, limit.element(()), {})

    def area(box: list[Vec]) -> Vec:
        return (box[2] - box[0]) * (box[3] - box[1])

    for position in k.each(outer.sizes, dims.product(sink.shape) * 50):
        count = k.variable(0)
        for i in k.range(step.size):
            at = {**binding(outer.loops, position), step.symbol: i}
            keep = k.variable(evaluate(k, candidate, at) & (count.value < most))
            with k.when(keep.value):
                box, so_far = [evaluate(k, corner, at) for corner in corners], k.bind(count.value, 0, dims.MAX_SIZE)
                for j in vectors(k, so_far, lanes):
                    other = [column[j] for column in kept]
                    high, wide = (
                        (box[a + 2].minimum(other[a + 2]) - box[a].maximum(other[a])).maximum(0) for a in (0, 1)
                    )
                    shared = high * wide
                    keep.value = keep.value & ~k.any(shared / (area(other) + area(box) - shared) > bound)
                for column, corner in zip(kept, box, strict=True):
                    column[so_far] = corner
                count.value = count.value + keep.value.to(I64)
            write(k, store, at, keep.value)


def scatter(k: Kernel, op: ScatterND, indices: Operand, updates: Operand, sink: Sink, node: Node) -> None:
    """Writes the updates over the data, which the sink already holds. It uses one thread, since indices may repeat."""
    count = dims.typical(indices.shape[-1]) if indices.shape[-1] != 0 else 0
    outer, coordinates = Axes.apart(indices.shape[:-1]), [Index(size) for size in sink.shape[:count]]

    def elements(index: Shape) -> tuple[Element, Store]:
        return updates.element((*outer.index, *index)), sink.store((*(c.dim for c in coordinates), *index))

    inner = Axes.merged(sink.shape[count:], elements)
    update, store = elements(inner.index)
    *middle, last = inner.loops or [Loop.over(1)]
    checked = [Checked(I64, indices.element((*outer.index, i)), sink.shape[i], node) for i in range(count)]
    for index in k.grid(outer.sizes):
        at = binding(outer.loops, index)
        at |= {
            c: k.bind(evaluate(k, element, at), c.low, c.high) for c, element in zip(coordinates, checked, strict=True)
        }
        for rest in k.grid(sizes_of(middle)):
            for i in vectors(k, last.size, lanes_for(k, update, store.place)):
                here = {**at, **binding(middle, rest), last.symbol: i}
                place, value = pointer(k, store.place, here), evaluate(k, update, here)
                place.store(functions.FUNCTIONS[op.combine](*k.alike(place.load(), value)) if op.combine else value)
