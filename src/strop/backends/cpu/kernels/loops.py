"""The generic loop nest: any chain of elementwise operators and data movement, in one pass."""

import functools

from strop.backends.cpu.codegen.vectors import joined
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
from strop.backends.cpu.kernels.evaluate import At, evaluate, hoist, pointer, write
from strop.backends.cpu.kernels.kernel import Kernel
from strop.backends.cpu.kernels.transposing import Transposing
from strop.ir import dims
from strop.ir.dims import Dim, Shape
from strop.ir.types import BOOL, F32, I8, U8
from strop.ops.movement import Pad
from strop.schedule.elements import Sink, Store, instructions

_ENOUGH_TASKS = 8
_LIGHT = 16  # instructions
_MOST_INTERLEAVED, _MOST_UNROLLED = 4, 64  # vectors, and their instructions


def loop_nest(k: Kernel, sink: Sink) -> None:
    axes = Axes.merged(sink.shape, lambda index: [sink.store(sink.absolute(index))])
    store, loops = sink.store(sink.absolute(axes.index)), axes.loops
    if not loops:
        write(k, store, {})
        return
    lanes = lanes_for(k, store)
    if (
        store.dtype in (I8, U8)
        and lanes == k.target.lanes(F32)
        and instructions(store) <= _LIGHT
        and not k.target.frugal
    ):
        lanes *= 2  # an instruction that narrows takes two vectors at once
    cycles = dims.product(sink.shape) * (2 + instructions(store)) // (2 * lanes)
    if transposing := Transposing.find(k, store, loops):
        transposing.emit(k, lanes, cycles)
        return
    inner = cheapest_to_vectorise(loops, lanes, store)
    position = loops.index(inner)
    # A few short loops may stay inside the vector loop, so that memory is still visited in order.
    after = loops[position + 1 :]
    within = after if dims.typical(dims.product(sizes_of(after))) <= lanes else []
    outer = [loop for loop in loops if loop is not inner and loop not in within]
    interleaves = _interleaves(store, inner, within)

    def row(index: Shape, start: Dim, stop: Dim | None) -> None:
        at = binding(outer, index)
        hoist(k, store, at)
        for i in vectors(k, inner.size, lanes, start, stop):
            if interleaves and width(k, i) > 1:
                _write_interleaved(k, store, {**at, inner.symbol: i}, inner, within[0])
                continue
            for rest in k.grid(sizes_of(within)):
                write(k, store, {**at, inner.symbol: i, **binding(within, rest)})

    if dims.typical(dims.product(sizes_of(outer))) >= _ENOUGH_TASKS:
        for index in k.each(sizes_of(outer), cycles):
            row(index, 0, None)
    else:
        for index, start, stop in k.runs([*sizes_of(outer), dims.ceildiv(inner.size, lanes)], cycles):
            row(index, start, stop)


def _interleaves(store: Store, inner: Loop, within: list[Loop]) -> bool:
    """Whether the few vectors that one short loop makes are stored as one contiguous run."""
    if len(within) != 1 or not isinstance(count := within[0].size, int) or store.dtype == BOOL:
        return False
    steps = [dims.coefficient(store.place.offset, loop.symbol) for loop in (inner, *within)]
    return steps == [count, 1] and 0 < count <= _MOST_INTERLEAVED and count * instructions(store) <= _MOST_UNROLLED


def _write_interleaved(k: Kernel, store: Store, at: At, inner: Loop, short: Loop) -> None:
    count, lanes = dims.typical(short.size), width(k, at[inner.symbol])
    parts = [evaluate(k, store.value, {**at, short.symbol: i}).broadcast(lanes) for i in range(count)]
    run = functools.reduce(joined, parts).shuffle([i * lanes + lane for lane in range(lanes) for i in range(count)])
    start = pointer(k, store.place, {**at, inner.symbol: at[inner.symbol] - k.lane(lanes), short.symbol: 0})
    start[k.lane(run.lanes)] = run


def padded_nest(k: Kernel, op: Pad, inner: Shape, body: Sink, fill: Sink) -> None:
    """Pads an input of shape `inner` box by box, so that no element is tested. `body` copies, and `fill` fills."""
    padded = [axis for axis in range(len(inner)) if op.before[axis] != 0 or op.after[axis] != 0]
    rows = min(padded[0] + 1, len(inner) - 1)
    rows = max([rows, *(axis + 1 for axis, start in enumerate(fill.origin) if start != 0)])
    whole, one = k.whole, (1,) * rows
    for index in k.each(fill.shape[:rows], dims.product(fill.shape) * 2 // k.target.lanes(F32)):
        k.whole = True
        origin = tuple(start + i for start, i in zip(fill.origin, index, strict=False))
        margins: list[Dim] = []  # none is negative where this row holds a part of the input
        for axis in padded:
            if axis < rows:
                margins += [origin[axis] - op.before[axis], op.before[axis] + inner[axis] - 1 - origin[axis]]
        inside = k.holds(0, *margins)
        with k.when(inside):
            loop_nest(k, body.part((*origin, *op.before[rows:]), (*one, *inner[rows:])))
            for axis in (axis for axis in padded if axis >= rows):
                for start, size in ((0, op.before[axis]), (op.before[axis] + inner[axis], op.after[axis])):
                    if size != 0:
                        corner, shape = (*origin, *op.before[rows:axis], start), (*one, *inner[rows:axis], size)
                        loop_nest(k, fill.part(corner, shape))
        if margins:
            with k.when(~inside):
                loop_nest(k, fill.part(origin, one))
    k.whole = whole
