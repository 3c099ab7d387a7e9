"""Pooling of images whose channels are too few to fill a vector. Neighbouring pixels fill it instead.

A window is a box. So the rows under it are combined into one line first, and the window then slides along that line.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator

from strop.backends.arithmetic import functions
from strop.backends.cpu.codegen.vectors import Vec
from strop.backends.cpu.kernels.axes import Axes, Loop, binding, blocks, cheapest_to_vectorise, sizes_of, vectors, width
from strop.backends.cpu.kernels.evaluate import At, evaluate, pointer, write
from strop.backends.cpu.kernels.kernel import Kernel
from strop.backends.cpu.kernels.windows import each_tap, taps_inside
from strop.ir import dims
from strop.ir.dims import Dim, Shape
from strop.ops.reduction import identity
from strop.ops.spatial import Pool
from strop.schedule.buffers import Buffer
from strop.schedule.elements import Element, Load, Operand, Sink, Store

_WIDEST_SPAN = 1 << 12  # the line holds the padding too
_MOST_UNROLLED = 5  # taps
_CHAINS = 4


def has_few_channels(k: Kernel, op: Pool, x: Operand) -> bool:
    """With a stride, only one or two channels leave the pixels near enough to each other."""
    window = op.windows[-1]
    most = k.target.lanes(x.dtype) - 1 if window.stride == 1 else 2
    padding = dims.typical(window.before + window.after)
    return dims.at_least(most, x.shape[-1]) and max(window.span, padding) <= _WIDEST_SPAN


def pool_by_lines(k: Kernel, op: Pool, x: Operand, sink: Sink) -> None:
    *outer_windows, window = op.windows
    length, channels = x.shape[-2:]
    outer, taps = list(map(Loop.over, sink.shape[:-2])), [Loop.over(w.size) for w in op.windows]
    batch, *positions = (start + loop.symbol.dim for start, loop in zip(sink.origin, outer, strict=False))
    rows = [w.source(i, tap.symbol.dim) for w, i, tap in zip(outer_windows, positions, taps, strict=False)]
    line, nothing = Buffer(0), k.constant(identity(op.combine, x.dtype), x.dtype)
    k.local[line] = k.scratch(x.dtype, (window.before + length + window.after) * channels)

    def in_line(column: Dim, channel: Dim) -> Load:
        return Load(x.dtype, line, (window.before + column) * channels + channel)

    def down(index: Shape) -> tuple[Element, Load]:
        return x.element((batch, *rows, *index)), in_line(*index)

    def across(index: Shape) -> tuple[Element, Store]:
        column, channel = sink.origin[-2] + index[0], sink.origin[-1] + index[1]
        source = in_line(window.source(column, taps[-1].symbol.dim), channel)
        return source, sink.store((batch, *positions, column, channel))

    def combined(axes: Axes, element: Element, at: At, each: Callable[[], Iterable[At]]) -> Iterator[tuple[At, Vec]]:
        """A loop over the axes, which gives the total of the element over `each` of the taps."""
        lanes = k.target.lanes(x.dtype)
        inner = cheapest_to_vectorise(axes.loops, lanes, element) if axes.loops else Loop.over(1)
        others = [loop for loop in axes.loops if loop != inner]
        for index in k.grid(sizes_of(others)):
            for block in blocks(k, inner.size, lanes, _CHAINS):
                places = [{**at, **binding(others, index), inner.symbol: i} for i in block]
                totals = [k.variable(nothing.broadcast(width(k, i))) for i in block]
                for tap in each():
                    for place, total in zip(places, totals, strict=True):
                        term = evaluate(k, element, {**place, **tap})
                        total.value = functions.FUNCTIONS[op.combine](*k.alike(total.value, term))
                yield from zip(places, (total.value for total in totals), strict=True)

    def along_the_line() -> Iterator[At]:
        numbers = range(window.size) if window.size <= _MOST_UNROLLED else k.range(window.size)
        return ({taps[-1].symbol: tap} for tap in numbers)

    for start, size in ((0, window.before), (window.before + length, window.after)):
        for i in vectors(k, size * channels, k.target.lanes(x.dtype)):
            k.local[line][start * channels + i] = nothing
    first, second = Axes.merged(x.shape[-2:], down), Axes.merged(sink.shape[-2:], across)
    (pixel, place), (source, store) = down(first.index), across(second.index)
    work = dims.product(sink.shape[:-2]) * length * channels * sum(w.size for w in op.windows)
    for index in k.each(sink.shape[:-2], work // k.target.lanes(x.dtype)):
        at = binding(outer, index)
        spans = zip(outer_windows, positions, x.shape[1:], strict=False)
        bounds = [taps_inside(w, dims.substitute(i, at), size) for w, i, size in spans]

        def down_the_rows(bounds: list[tuple[Dim, Dim]] = bounds) -> Iterator[At]:
            return (binding(taps[:-1], tap) for tap in each_tap(k, bounds))

        for here, total in combined(first, pixel, at, down_the_rows):
            pointer(k, place, here).store(total)
        for here, total in combined(second, source, at, along_the_line):
            write(k, store, here, total)
