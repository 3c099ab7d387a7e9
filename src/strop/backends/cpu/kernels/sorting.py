"""Kernels that order elements or pick some out: TopK, the positions of true elements, and repeats."""

from collections.abc import Iterator

from strop.backends.cpu.codegen.memory import Pointer
from strop.backends.cpu.codegen.vectors import Vec
from strop.backends.cpu.kernels.axes import Axes, Loop, binding, lanes_for, vectors, width
from strop.backends.cpu.kernels.evaluate import At, evaluate, write
from strop.backends.cpu.kernels.kernel import Kernel
from strop.backends.cpu.kernels.reductions import Total
from strop.ir import dims
from strop.ir.dims import Dim
from strop.ir.types import BOOL, I32, I64, U32, U64, DType, integer_range
from strop.ops.ordering import TopK
from strop.schedule.elements import Element, Operand, Sink

_WIDEST_MASK = 32  # lanes
_FEWEST_BY_DIGITS, _LEAST_SHARE_BY_DIGITS = 48, 32  # a heap is quicker for fewer, or for less than 1/32 of a row
_NARROW_DIGIT, _WIDE_DIGIT = 8, 11  # bits
_MIXERS = (0xBF58476D1CE4E5B9, 0x94D049BB133111EB)


def key_type(dtype: DType) -> DType:
    return I64 if dtype.itemsize == 8 else I32


def sort_key(x: Vec, *, descending: bool) -> Vec:
    """A signed integer that is least for the element that comes first. NaN is the largest number, and −0 is 0."""
    dtype = key_type(x.dtype)
    low, high = integer_range(dtype)
    if x.is_float:
        size = abs(x).bitcast(dtype)
        key = x.differs(x).select(high, (x.bitcast(dtype) < 0).select(-size, size))
    elif x.dtype in (U32, U64):
        key = x.bitcast(dtype) ^ low
    else:
        key = x.to(dtype)
    return ~key if descending else key


def true_lanes(k: Kernel, mask: Vec, index: Dim) -> Iterator[Dim]:
    """A loop over those positions of a vector index at which `mask` is true."""
    lanes = width(k, index)
    if lanes == 1:
        with k.when(mask):
            yield index
        return
    mask, packed = mask.broadcast(lanes), k.fresh()
    k.statement(f"{packed} = bitcast {mask.typed} to i{lanes}")
    left = k.variable(k.emit(f"{'bitcast' if lanes == 32 else 'zext'} i{lanes} {packed} to i32", I32))
    with k.as_long_as(lambda: left.value.differs(0)):
        below_lowest = ~left.value & (left.value - 1)
        left.value = left.value & (left.value - 1)
        yield index - k.lane(lanes) + k.bind(below_lowest.intrinsic("ctpop"), 0, lanes - 1)


def where_true(k: Kernel, condition: Element, at: At, loop: Loop) -> Iterator[Dim]:
    """A loop over the positions at which the condition holds. It is tested a vector at a time."""
    for i in vectors(k, loop.size, min(lanes_for(k, condition), _WIDEST_MASK)):
        yield from true_lanes(k, evaluate(k, condition, {**at, loop.symbol: i}), i)


def true_positions(k: Kernel, mask: Operand, sink: Sink) -> None:
    step, place = Loop.over(mask.shape[0]), Loop.over(sink.shape[0])
    store, count = sink.store((place.symbol.dim,)), k.variable(0)
    for i in where_true(k, mask.element((step.symbol.dim,)), {}, step):
        with k.when(count.value < place.size):
            write(k, store, {place.symbol: k.bind(count.value, 0, place.symbol.high)}, k.index(i))
        count.value = count.value + 1


def first_equal(k: Kernel, x: Operand, sink: Sink) -> None:
    """By a hash table that is at most half full. Its address seeds the hash, so that no input is always slow."""
    step, size = Loop.over(x.shape[0]), 2 * x.shape[0]
    element, store = x.element((step.symbol.dim,)), sink.store((step.symbol.dim,))
    keys, slots = k.scratch(key_type(x.dtype), step.size), k.scratch(I32, size)
    seed = k.emit(f"ptrtoint {slots.address.typed} to i64", U64)
    for i in vectors(k, size, k.target.lanes(I32)):
        slots[i] = -1
    for i in k.range(step.size):
        value, first = evaluate(k, element, {step.symbol: i}), k.variable(i)
        keys[i] = key = sort_key(value, descending=False)
        mixed = key.to(U64) ^ seed
        for factor in _MIXERS:
            mixed = (mixed ^ mixed >> 32) * factor
        slot = k.variable(((mixed >> 32) * size >> 32).bitcast(I64))
        searching = k.variable(value.equals(value))
        with k.as_long_as(lambda searching=searching: searching.value):  # type: ignore[misc]
            place = slots + k.bind(slot.value)
            owner = place.load()
            with k.when(owner < 0):
                place[0] = i
            first.value = (owner < 0).select(i, owner.to(I64))
            searching.value = keys[k.bind(first.value)].differs(key)
            slot.value = (slot.value + 1).equals(size).select(0, slot.value + 1)
        write(k, store, {step.symbol: i}, first.value)


class Heap:
    """Positions in `keys`. On top is that of the least key, or of the greatest. Of equal keys, the first is less."""

    def __init__(self, k: Kernel, keys: Pointer, slots: Pointer, *, greatest_on_top: bool) -> None:
        self.k, self.keys, self.slots, self.greatest_on_top = k, keys, slots, greatest_on_top

    def _is_above(self, a: Vec, b: Vec) -> Vec:
        a, b = (b, a) if self.greatest_on_top else (a, b)
        x, y = self.keys[self.k.bind(a)], self.keys[self.k.bind(b)]
        if x.dtype == I32:  # one comparison, which needs no branch
            return (x.to(I64) << 32) + a.to(I64) < (y.to(I64) << 32) + b.to(I64)
        return (x < y) | (x.equals(y) & (a < b))

    def fill(self, size: Dim) -> None:
        """With the first `size` positions."""
        for done in self.k.range(size):
            i = size - 1 - done
            self.sift_down(self.k.index(i).to(I32), i, size)

    def sift_down(self, item: Vec, start: Dim, size: Dim) -> None:
        """Puts `item` into the hole at `start`, or below it."""
        k = self.k
        hole, moving = k.variable(start), k.variable(k.constant(True, BOOL))
        with k.as_long_as(lambda: moving.value & (hole.value * 2 + 1 < size)):
            left = hole.value * 2 + 1
            right = (left + 1).minimum(size - 1)
            child = left + self._is_above(self.slots[k.bind(right)], self.slots[k.bind(left)]).to(I64)
            upper = self.slots[k.bind(child)]
            moving.value = self._is_above(upper, item)
            with k.when(moving.value):
                self.slots[k.bind(hole.value)] = upper
                hole.value = child
        self.slots[k.bind(hole.value)] = item


def _select_by_heap(k: Kernel, keys: Pointer, order: Pointer, size: Dim, count: Dim) -> None:
    """Puts the positions of the `count` least keys into `order`. Most vectors of keys take one comparison."""
    heap = Heap(k, keys, order, greatest_on_top=True)
    heap.fill(count)
    if count != size:
        worst = k.variable(keys[k.bind(order[0])])
        for rest in vectors(k, k.named(size - count, size), k.target.lanes(keys.dtype)):
            for i in true_lanes(k, keys[count + rest] < worst.value, count + rest):
                with k.when(keys[i] < worst.value):
                    heap.sift_down(k.index(i).to(I32), 0, count)
                    worst.value = keys[k.bind(order[0])]
    for done in k.range(count - 1):
        last = count - 1 - done
        top = order[0]
        heap.sift_down(order[last], 0, last)
        order[last] = top


def _sort_by_digits(k: Kernel, keys: Pointer, order: Pointer, size: Dim) -> Vec:
    """A radix sort, on as many digits as the range of the keys has. It goes to and fro between the two halves of
    `keys` and of `order`, and gives the offset of the half that it ends in."""
    lanes, unsigned = k.target.lanes(keys.dtype), U64 if keys.dtype == I64 else U32
    least, most = (Total(k, combine, keys.dtype, lanes, 1) for combine in ("min", "max"))
    for i in vectors(k, size, lanes):
        least.add([keys[i]])
        most.add([keys[i]])
        order[i] = i
    base = least.result()
    spread = k.variable((most.result() - base).bitcast(unsigned))
    bits = _WIDE_DIGIT if dims.at_least(size, 2 << _WIDE_DIGIT) else _NARROW_DIGIT
    starts, half, shift = k.scratch(I32, 1 << bits), k.variable(0), k.variable(k.constant(0, unsigned))

    def start_for(key: Vec) -> Pointer:
        return starts + k.bind((key - base).bitcast(unsigned) >> shift.value & (1 << bits) - 1)

    with k.as_long_as(lambda: spread.value.differs(0)):
        source = k.bind(half.value)
        for digit in vectors(k, 1 << bits, k.target.lanes(I32)):
            starts[digit] = 0
        for i in k.range(size):
            start = start_for(keys[source + i])
            start.store(start.load() + 1)
        total = k.variable(k.constant(0, I32))
        for digit in k.range(1 << bits):
            starts[digit], total.value = total.value, total.value + starts[digit]
        for i in k.range(size):
            start = start_for(key := keys[source + i])
            start.store((place := start.load()) + 1)
            target = size - source + k.bind(place)
            keys[target], order[target] = key, order[source + i]
        half.value, shift.value, spread.value = k.index(size - source), shift.value + bits, spread.value >> bits
    return half.value


def top_k(k: Kernel, op: TopK, x: Operand, sink: Sink) -> None:
    outer, step, place = Axes.apart(x.shape[:-1]), Loop.over(x.shape[-1]), Loop.over(op.count)
    element, store = x.element((*outer.index, step.symbol.dim)), sink.store((*outer.index, place.symbol.dim))
    margin = dims.minimum(op.count - _FEWEST_BY_DIGITS, op.count * _LEAST_SHARE_BY_DIGITS - step.size)
    may_sort = not (dims.at_least(-1, margin) or k.target.frugal)
    keys = k.scratch(key_type(x.dtype), 2 * step.size if may_sort else step.size)
    order = k.scratch(I32, 2 * step.size if may_sort else op.count)
    for index in k.each(outer.sizes, dims.product(x.shape) * 4 + dims.product(sink.shape) * 30):
        at, half = binding(outer.loops, index), k.variable(0)
        for i in vectors(k, step.size, min(lanes_for(k, element), k.target.lanes(I32))):
            keys[i] = sort_key(evaluate(k, element, {**at, step.symbol: i}), descending=op.largest)
        if may_sort:
            with k.provided(margin):
                half.value = _sort_by_digits(k, keys, order, step.size)
        if not (may_sort and dims.at_least(margin, 0)):
            with k.provided(-1 - margin if may_sort else 0):
                _select_by_heap(k, keys, order, step.size, op.count)
        first = k.bind(half.value)
        for i in vectors(k, op.count, k.target.lanes(I64)):
            write(k, store, {**at, place.symbol: i}, order[first + i].to(I64))
