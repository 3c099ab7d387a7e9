"""Reductions, and the two operators that reduce a row and then rescale it: softmax and normalisation."""

import functools
import math
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence

from strop.backends.arithmetic import functions
from strop.backends.cpu.codegen.memory import Pointer
from strop.backends.cpu.codegen.vectors import Vec
from strop.backends.cpu.kernels.axes import (
    Axes,
    Loop,
    binding,
    blocks,
    cheapest_to_vectorise,
    lanes_for,
    sizes_of,
    vectors,
    width,
)
from strop.backends.cpu.kernels.evaluate import At, evaluate, hoist, write
from strop.backends.cpu.kernels.kernel import Kernel
from strop.ir import dims
from strop.ir.dims import Dim, Shape
from strop.ir.types import F32, F64, I32, I64, DType
from strop.ops.indexing import Combine
from strop.ops.reduction import ArgReduce, Normalize, Reduce, identity
from strop.schedule.elements import Element, Load, Operand, Sink, Store, instructions

_LEAST_VARIANCE = 2.0**-100  # beside it, squares that underflow do not count
_LARGEST_MEAN = 64  # in standard deviations
_RUN = 512  # terms of a long sum that are added up before they join the total
_CHAINS = 4  # independent running totals, to hide the latency of an addition


class Total:
    """Combines vectors of any width into one scalar."""

    def __init__(
        self, k: Kernel, combine: Combine, dtype: DType, lanes: int, chains: int, *, quick: bool = False
    ) -> None:
        self.nothing = k.constant(identity(combine, dtype), dtype)
        self.combine: Callable[[Vec, Vec], Vec] = functions.FUNCTIONS[combine]
        if quick and combine == "max":
            self.combine = lambda a, b: a.maximum(b, quick=True)
        self.wide = [k.variable(self.nothing.broadcast(lanes)) for _ in range(chains)]
        self.single = k.variable(self.nothing)

    def add(self, values: list[Vec]) -> None:
        for total, value in zip(self.wide, values, strict=False):
            lanes = total.current.lanes
            if value.lanes == 1:
                total = self.single
            elif value.lanes < lanes:
                value = value.shuffle([min(i, value.lanes) for i in range(lanes)], self.nothing.broadcast(value.lanes))
            total.value = self.combine(total.value, value)

    def result(self) -> Vec:
        folded = functools.reduce(self.combine, [total.value for total in self.wide]).fold(self.combine)
        return folded if self.single.value is self.nothing else self.combine(folded, self.single.value)


def _chains(size: Dim, lanes: int, *elements: Element) -> int:
    """How many running totals to keep. Costly elements hide the latency themselves."""
    return 1 if instructions(*elements) > 8 else max(1, min(_CHAINS, dims.typical(size) // lanes))


def _vector_at(k: Kernel, element: Element, at: At, loop: Loop, i: Dim) -> Vec:
    """The element at the vector index `i` of a loop, in all of that index's lanes."""
    return evaluate(k, element, {**at, loop.symbol: i}).broadcast(width(k, i))


def _totals(k: Kernel, combine: Combine, nothing: list[Vec], rows: Iterable[Iterable[Vec]]) -> list[Vec]:
    """Combines rows of vectors, column by column."""
    totals = [k.variable(start) for start in nothing]
    for row in rows:
        for total, value in zip(totals, row, strict=True):
            total.value = functions.FUNCTIONS[combine](total.value, value)
    return [total.value for total in totals]


def _runs(k: Kernel, shape: Shape) -> Iterator[Iterator[Shape]]:
    """Every index of a shape, in short runs. Summed one by one, a million like terms would be off by 1%."""
    for leading in k.grid(shape[:-1]):
        for start in k.range(0, shape[-1], _RUN):
            yield ((*leading, i) for i in k.range(start, dims.minimum(start + _RUN, shape[-1])))


def reduce(k: Kernel, op: Reduce, x: Operand, sink: Sink) -> None:
    def elements(index: Shape) -> tuple[Element, Store]:
        return x.element(index), sink.store(tuple(0 if axis in op.axes else i for axis, i in enumerate(index)))

    axes = Axes.merged(x.shape, elements, kind=lambda axis: axis in op.axes)
    element, store = elements(axes.index)
    reduced = [loop for loop, group in zip(axes.loops, axes.groups, strict=True) if group[0] in op.axes]
    reduced = reduced or [Loop.over(1)]
    kept = [loop for loop in axes.loops if loop not in reduced]
    lanes = lanes_for(k, element) if x.dtype.kind != "b" else k.target.vector_bytes
    inner = cheapest_to_vectorise(axes.loops or reduced, lanes, element)
    cycles = dims.product(x.shape) * (1 + instructions(element)) // (2 * lanes)
    outer, others = ([loop for loop in loops if loop != inner] for loops in (kept, reduced))
    is_long = op.combine == "add" and x.dtype == F32 and dims.bounds(dims.product(sizes_of(others)))[1] > 4 * _RUN

    for index in k.each(sizes_of(outer), cycles):
        at = binding(outer, index)
        if inner in reduced:
            chains = _chains(inner.size, lanes, element)
            total = Total(k, op.combine, x.dtype, lanes, chains)
            for rest in k.grid(sizes_of(others)):
                here = {**at, **binding(others, rest)}
                for block in blocks(k, inner.size, lanes, chains):
                    total.add([_vector_at(k, element, here, inner, i) for i in block])
            write(k, store, at, total.result())
            continue
        for block in blocks(k, inner.size, lanes, 2 * _chains(inner.size, lanes, element, store)):
            places = [{**at, inner.symbol: i} for i in block]
            nothing = [k.constant(identity(op.combine, x.dtype), x.dtype, width(k, i)) for i in block]

            def terms(rest: Shape, places: Sequence[At] = places) -> Iterator[Vec]:
                for place in places:
                    yield _vector_at(k, element, {**place, **binding(others, rest)}, inner, place[inner.symbol])

            totalled = functools.partial(_totals, k, op.combine, nothing)
            if is_long:
                totals = totalled(totalled(map(terms, run)) for run in _runs(k, tuple(sizes_of(others))))
            else:
                totals = totalled(map(terms, k.grid(sizes_of(others))))
            for place, value in zip(places, totals, strict=True):
                write(k, store, place, value)


class _Row:
    """One row of a kernel that makes several passes along the last axis."""

    def __init__(self, k: Kernel, x: Operand, sink: Sink, *, quick: bool = False) -> None:
        self.quick = quick  # whether a maximum may pass over NaN
        self.k, self.dtype, self.loop = k, x.dtype, Loop.over(x.shape[-1])

        def elements(index: Shape) -> tuple[Element, Store]:
            index = sink.absolute((*index, self.loop.symbol.dim))
            return x.element(index), sink.store(index)

        self.axes = Axes.merged(sink.shape[:-1], elements)
        self.element, self.store = elements(self.axes.index)
        self.lanes = min(k.target.lanes(x.dtype), k.target.lanes(I32))
        self.copy: Pointer = k.scratch(x.dtype, dims.round_up(self.loop.size, self.lanes))
        self.at: At = {}

    def each(self, work: int) -> Iterator[None]:
        cycles = dims.product(self.axes.sizes) * self.loop.size * (work + instructions(self.element, self.store))
        for index in self.k.each(self.axes.sizes, cycles // (2 * self.lanes)):
            self.at = binding(self.axes.loops, index)
            yield

    def total(
        self, combine: Combine, term: Callable[[Dim], Vec], *, light: bool = True, size: Dim | None = None
    ) -> Vec:
        chains = _chains(self.loop.size, self.lanes) if light else 1
        total = Total(self.k, combine, self.dtype, self.lanes, chains, quick=self.quick)
        for block in blocks(self.k, self.loop.size if size is None else size, self.lanes, chains):
            total.add([term(i) for i in block])
        return total.result()

    def fetch(self, combine: Combine, term: Callable[[Vec], Vec] = lambda x: x) -> Vec:
        """Copies the row into `copy`, and gives the total of `term` over its elements."""

        def fetched(i: Dim) -> Vec:
            self.copy[i] = value = _vector_at(self.k, self.element, self.at, self.loop, i)
            return term(value)

        hoist(self.k, self.element, self.at)
        return self.total(combine, fetched, light=isinstance(self.element, Load) or instructions(self.element) < 6)

    def finish(self, result: Callable[[Vec], Vec]) -> None:
        hoist(self.k, self.store, self.at)
        for i in vectors(self.k, self.loop.size, self.lanes):
            write(self.k, self.store, {**self.at, self.loop.symbol: i}, result(self.copy[i]))


def softmax(k: Kernel, x: Operand, sink: Sink) -> None:
    row = _Row(k, x, sink, quick=True)
    padded = dims.round_up(row.loop.size, row.lanes)
    for _ in row.each(work=20):
        if padded != row.loop.size:  # so that the costly pass has no tail
            with k.provided(padded - 1):
                row.copy[padded - row.lanes + k.lane(row.lanes)] = k.constant(float("-inf"), x.dtype)
        largest = row.fetch("max").broadcast(row.lanes)

        def power(i: Dim, largest: Vec = largest) -> Vec:
            row.copy[i] = value = functions.exp_of_nonpositive(row.copy[i] - largest)
            return value

        reciprocal = 1 / row.total("add", power, light=False, size=padded)
        row.finish(functools.partial(operator.mul, reciprocal))


def log_softmax(k: Kernel, x: Operand, sink: Sink) -> None:
    row = _Row(k, x, sink)
    for _ in row.each(work=22):
        _log_softmax_row(row)


def _log_softmax_row(row: _Row) -> None:
    largest = row.fetch("max")

    def is_peak(i: Dim) -> Vec:
        return (row.copy[i] - largest).equals(0)

    def power(i: Dim) -> Vec:
        return is_peak(i).select(0, functions.FUNCTIONS["exp"](row.copy[i] - largest))

    ties = row.total("add", lambda i: is_peak(i).to(row.dtype)) - 1
    logarithm = functions.FUNCTIONS["log1p"](row.total("add", power, light=False) + ties)
    row.finish(lambda x: x - largest - logarithm)


def arg_reduce_rows(k: Kernel, op: ArgReduce, x: Operand, sink: Sink) -> None:
    """Along the last axis: finds the extreme, and then where it is."""
    row = _Row(k, x, Sink(x.shape, sink.origin, lambda index: sink.store((*index[:-1], 0))))
    for _ in row.each(work=6):
        extreme = row.fetch(op.combine)
        found = Total(k, "max" if op.last else "min", I32, row.lanes, 1)
        for i in vectors(k, row.loop.size, row.lanes):
            value, lanes = row.copy[i], width(k, i)
            places = k.constants(range(lanes), I32) + (i - k.lane(lanes))
            found.add([(value.equals(extreme) | value.differs(value)).select(places, found.nothing)])
        write(k, row.store, row.at, found.result().to(I64))


def normalize(k: Kernel, op: Normalize, x: Operand, sink: Sink) -> None:
    row = _Row(k, x, sink)
    for _ in row.each(work=6):
        _normalize_row(op, row)


def _normalize_row(op: Normalize, row: _Row) -> None:
    k, size = row.k, row.loop.size
    mean = k.variable(k.constant(0, row.dtype))
    if op.centre:  # in two passes: the mean of squares less the squared mean would cancel badly
        mean.value = row.fetch("add") / size
        squares = row.total("add", lambda i: _square(row.copy[i] - mean.value))
    else:
        squares = row.fetch("add", _square)
    variance = squares / size + op.epsilon
    scale = k.variable(1 / variance.intrinsic("sqrt"))
    if row.dtype == F32:
        in_range = (variance > _LEAST_VARIANCE) & (variance < math.inf)
        with k.when(~(in_range & (abs(mean.value) * scale.value < _LARGEST_MEAN))):
            _normalize_in_float64(op, row)
            mean.value, scale.value = k.constant(0, F32), k.constant(1, F32)
    row.finish(lambda x: (x - mean.value if op.centre else x) * scale.value)


def _normalize_in_float64(op: Normalize, row: _Row) -> None:
    """For the rare row whose squares overflow or vanish in float32, or whose mean takes most of its digits."""
    k, size, lanes = row.k, row.loop.size, row.k.target.lanes(F64)

    def average(term: Callable[[Vec], Vec]) -> Vec:
        total = Total(k, "add", F64, lanes, 1)
        for i in vectors(k, size, lanes):
            total.add([term(row.copy[i].to(F64))])
        return total.result() / size

    mean = average(lambda x: x) if op.centre else k.constant(0, F64)
    scale = 1 / (average(lambda x: _square(x - mean)) + op.epsilon).intrinsic("sqrt")
    for i in vectors(k, size, lanes):
        row.copy[i] = ((row.copy[i].to(F64) - mean) * scale).to(F32)


def _square(x: Vec) -> Vec:
    return x * x
