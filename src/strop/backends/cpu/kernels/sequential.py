"""Kernels that go along an axis one element after another: running totals, searches and scattering."""

from collections.abc import Iterator

from strop.backends.arithmetic import functions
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
from strop.ir.types import F32, I32, I64
from strop.ops.base import replaced
from strop.ops.indexing import ScatterND
from strop.ops.reduction import ArgReduce, Cumulate, identity
from strop.schedule.elements import Checked, Element, Index, Operand, Sink, Store

_WIDE_ROW, _STRIP = 64, 1024  # elements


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
    if dims.typical(dims.product(x.shape[op.axis + 1 :])) >= _WIDE_ROW:
        _cumulate_rows(k, op, x, sink, step)
        return
    for element, store, at, lanes in _lines(k, x, sink, op.axis, step, step.symbol.dim):
        total = k.variable(k.constant(identity(op.combine, x.dtype), x.dtype, lanes))
        for i in k.range(step.size):
            here = {**at, step.symbol: i}
            total.value = functions.FUNCTIONS[op.combine](*k.alike(total.value, evaluate(k, element, here)))
            write(k, store, here, total.value)


def _cumulate_rows(k: Kernel, op: Cumulate, x: Operand, sink: Sink, step: Loop) -> None:
    """Goes down a wide strip a row at a time, with the totals in scratch memory, so that memory is read in order."""

    def elements(index: Shape) -> tuple[Element, Store]:
        index = replaced(index, op.axis, step.symbol.dim)
        return x.element(index), sink.store(index)

    axes = Axes.merged(replaced(x.shape, op.axis, 1), elements)
    element, store = elements(axes.index)
    lanes = lanes_for(k, element)
    inner = cheapest_to_vectorise(axes.loops, lanes, element)
    outer, totals = [loop for loop in axes.loops if loop != inner], k.scratch(x.dtype, dims.minimum(inner.size, _STRIP))
    for *index, strip in k.each([*sizes_of(outer), dims.ceildiv(inner.size, _STRIP)], dims.product(x.shape) // 2):
        size = k.named(dims.minimum(inner.size - strip * _STRIP, _STRIP), _STRIP)
        for j in vectors(k, size, lanes):
            totals[j] = k.constant(identity(op.combine, x.dtype), x.dtype)
        for i in k.range(step.size):
            for j in vectors(k, size, lanes):
                at = {**binding(outer, index), inner.symbol: strip * _STRIP + j, step.symbol: i}
                totals[j] = total = functions.FUNCTIONS[op.combine](*k.alike(totals[j], evaluate(k, element, at)))
                write(k, store, at, total)


def _beats(a: Vec, b: Vec, largest: bool) -> Vec:
    """Whether `a` ranks strictly before `b`. NaN ranks first."""
    better = a > b if largest else a < b
    return better | (a.differs(a) & b.equals(b)) if a.is_float else better


def arg_reduce(k: Kernel, op: ArgReduce, x: Operand, sink: Sink) -> None:
    step = Loop.over(x.shape[op.axis])
    for element, store, at, lanes in _lines(k, x, sink, op.axis, step, 0):
        first = step.size - 1 if op.last else 0
        best = k.variable(evaluate(k, element, {**at, step.symbol: first}).broadcast(lanes))
        found = k.variable(k.index(first).to(I32).broadcast(lanes))
        for count in k.range(1, step.size):
            i = step.size - 1 - count if op.last else count
            value = evaluate(k, element, {**at, step.symbol: i}).broadcast(lanes)
            better = _beats(value, best.value, op.combine == "max")
            best.value, found.value = better.select(value, best.value), better.select(i, found.value)
        write(k, store, at, found.value.to(I64))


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
