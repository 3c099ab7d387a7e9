"""The gradient of a layer's weights: a product whose shared axis, the pixels, is long and is the outermost in memory.

The usual product would stride through all of both operands for each register tile. Here a block of the result stays in
scratch memory, while both operands are copied beside it a short run of pixels at a time.
"""

from __future__ import annotations

import math

from strop.backends.cpu.codegen.target import Target
from strop.backends.cpu.codegen.vectors import Vec
from strop.backends.cpu.kernels.axes import Loop, binding, blocks, vectors, width
from strop.backends.cpu.kernels.evaluate import At, evaluate, pointer, write
from strop.backends.cpu.kernels.kernel import Kernel
from strop.backends.cpu.kernels.tiles import Tile
from strop.ir import dims
from strop.ir.dims import Dim, Shape
from strop.ir.graph import Role
from strop.ir.records import record
from strop.ir.types import DType, TensorType
from strop.ops.base import Op, Rules, ints
from strop.ops.spatial import Window
from strop.schedule.elements import Element, Load, Operand, Sink

_MOST_PIXELS, _MOST_ROWS, _MOST_COLUMNS = 128, 192, 192  # all three blocks then fit a second-level cache of 512 KiB
_FRUGAL_BLOCK = 16
_AHEAD = 4  # pixels
_LINE = 16  # floats in a cache line
_CHANNEL_VECTORS = 8  # that a depthwise sum keeps in registers


@record
class PartialSums(Op):
    """FilterGradient for each of some equal `parts` of the pixels. Threads can share those where the result is small.

    With one part for each image and a window of 1, it is a batch of products aᵀ × b.
    """

    windows: tuple[Window, ...]
    groups: int
    parts: Dim
    role = Role.ANCHOR
    rereads = True

    def infer(self, rules: Rules, x: TensorType, g: TensorType) -> TensorType:
        return x.with_shape((self.parts, *(w.size for w in self.windows), x.shape[-1] // self.groups, g.shape[-1]))


def merges_taps(op: PartialSums) -> bool:
    """Whether the taps along a row read one contiguous run of channels."""
    last = op.windows[-1]
    return op.groups == last.dilation == 1 and last.before == last.after == 0


def _even(size: int, most: int, multiple: int) -> int:
    """The length of the fewest equal pieces, of about `most` at most, that cover `size`."""
    length = -(-size // -(-size // most))
    return min(length + -length % multiple, size + -size % multiple)


def _tile(target: Target, dtype: DType, columns: int) -> Tile:
    breadth = max(min(target.registers // 8, -(-columns // target.lanes(dtype))), 1)
    return Tile(min((target.registers - breadth - 2) // breadth, 12), breadth)


def _share(part: Dim, parts: Dim, count: Dim) -> tuple[Dim, Dim]:
    """The start and the length of one of equal parts."""
    size = dims.ceildiv(count, parts)
    return part * size, size if size * parts == count else dims.clamp(count - part * size, 0, size)


class _Dense:
    """The result's rows are `segments` of `length` each: a segment is a tap, or a row of taps if those merge."""

    def __init__(self, k: Kernel, op: PartialSums, x: Operand, g: Operand, sink: Sink) -> None:
        self.k, self.op, self.x, self.g, self.lanes = k, op, x, g, k.target.lanes(x.dtype)
        *self.taps, self.inputs, outputs = ints(sink.shape[1:])
        self.columns = outputs // op.groups
        self.length = self.inputs * (self.taps[-1] if merges_taps(op) else 1)
        self.segments = math.prod(self.taps) * self.inputs // self.length
        self.tile = _tile(k.target, x.dtype, self.columns)
        self.width = self.tile.vectors * self.lanes
        limits = [_FRUGAL_BLOCK] * 3 if k.target.frugal else [_MOST_PIXELS, _MOST_ROWS, _MOST_COLUMNS]
        self.depth, most_rows, most_columns = limits
        # A block has `together` segments, or a `piece` of each of those.
        self.piece = self.length if self.length <= most_rows else _even(self.length, most_rows, self.lanes)
        fitting = range(1, max(most_rows // self.piece, 1) + 1)
        self.together = max(n for n in fitting if self.segments % n == 0)
        self.breadth = _even(self.columns, most_columns, self.width)
        rows = -(-self.together * self.piece // self.tile.rows) * self.tile.rows
        self.pitch = (
            rows if k.target.frugal else (-(-rows // _LINE) | 1) * _LINE
        )  # odd, to spread over the cache's sets
        self.left, self.right = (
            k.scratch(x.dtype, self.depth * self.pitch),
            k.scratch(x.dtype, self.depth * self.breadth),
        )
        self.sums, self.rows = k.scratch(x.dtype, rows * self.breadth), rows
        self.pixel, self.tap = list(map(Loop.over, g.shape[:-1])), list(map(Loop.over, self.taps))
        self.part, self.group, self.along, self.column = map(
            Loop.over, (op.parts, op.groups, self.length, self.columns)
        )
        self._describe(sink)

    def _describe(self, sink: Sink) -> None:
        image, *place = (loop.symbol.dim for loop in self.pixel)
        taps: list[Dim] = [loop.symbol.dim for loop in self.tap]
        channel: Dim = self.along.symbol.dim
        group = self.group.symbol.dim
        if merges_taps(self.op):
            taps[-1], channel = dims.unflatten(channel, (self.taps[-1], self.inputs))
        sources = [w.source(i, tap) for w, i, tap in zip(self.op.windows, place, taps, strict=True)]
        self.margins: list[Dim] = []  # none is negative inside the image
        for w, source, size in zip(self.op.windows, sources, self.x.shape[1:], strict=False):
            self.margins += [source] * (w.before != 0) + [size - 1 - source] * (w.after != 0)
        output = group * self.columns + self.column.symbol.dim
        self.input = self.x.element((image, *sources, group * self.inputs + channel))
        self.gradient = self.g.element((image, *place, output))
        self.store = sink.store((self.part.symbol.dim, *taps, channel, output))

    def emit(self) -> None:
        k, pixels = self.k, dims.product(self.g.shape[:-1])
        row_blocks = self.segments // self.together, -(-self.length // self.piece)
        tasks = [self.op.parts, self.op.groups, *row_blocks, -(-self.columns // self.breadth)]
        cycles = pixels * self.segments * self.length * self.columns * self.op.groups // (2 * self.lanes)
        for part, group, segment, piece, block in k.each(tasks, cycles + pixels):
            at = binding([self.part, self.group], [part, group])
            corner = segment * self.together, piece * self.piece, block * self.breadth
            for i in k.range(self.rows * self.breadth // self.lanes):
                self.sums[i * self.lanes + k.lane(self.lanes)] = k.constant(0, self.x.dtype)
            first, length = _share(part, self.op.parts, pixels)
            for done in k.range(0, length, self.depth):
                count = k.named(dims.minimum(length - done, self.depth), self.depth)
                for i in k.range(count):
                    self._copy({**at, **self._indices(self.pixel, first + done + i)}, i, corner)
                self._multiply(count, dims.ceildiv(self._extent(self.columns, corner[2], self.breadth), self.width))
            self._finish(at, corner)

    def _indices(self, loops: list[Loop], position: Dim) -> At:
        sizes = [loop.size for loop in loops]
        index = dims.unflatten(self.k.named(position, dims.product(sizes) - 1), sizes)
        return binding(loops, [self.k.named(i, size - 1) for i, size in zip(index, sizes, strict=True)])

    def _segment(self, number: Dim) -> At:
        return self._indices(self.tap[:-1] if merges_taps(self.op) else self.tap, number)

    def _extent(self, size: int, start: Dim, most: int) -> Dim:
        if size <= most or size % most == 0:
            return min(size, most)
        return self.k.named(dims.minimum(size - start, most), most)

    def _copy(self, at: At, pixel: Dim, corner: Shape) -> None:
        """One pixel of both operands: the input as a row, and the gradient into panels as wide as the tile."""
        k, (segment, start, column) = self.k, corner
        length = self._extent(self.length, start, self.piece)
        for n in k.range(self.together):
            here, row = {**at, **self._segment(segment + n)}, self.left + pixel * self.pitch + n * self.piece
            inside = k.holds(0, *(dims.substitute(margin, here) for margin in self.margins))
            with k.when(inside):
                for i in vectors(k, length, self.lanes):
                    row[i] = self._fetched(self.input, here, self.along, start, i)
            if self.margins:
                with k.when(~inside):
                    for i in vectors(k, length, self.lanes):
                        row[i] = k.constant(0, self.x.dtype)
        columns = self._extent(self.columns, column, self.breadth)

        def fill(panel: Dim, count: Dim) -> None:
            row = self.right + (panel * self.depth + pixel) * self.width
            for i in vectors(k, count, self.lanes):
                row[i] = self._fetched(self.gradient, at, self.column, column + panel * self.width, i)

        for panel in k.range(columns // self.width):
            fill(panel, self.width)
        if self.columns % self.width:
            with k.provided(self.breadth - 1 - columns):
                fill(columns // self.width, self.columns % self.width)

    def _fetched(self, element: Element, at: At, loop: Loop, start: Dim, i: Dim) -> Vec:
        """The vector at `start + i` along a loop. A later pixel's is asked for, since the CPU would not foresee it."""
        k, lanes = self.k, width(self.k, i)
        if isinstance(element, Load) and lanes == self.lanes > 1:
            step = dims.coefficient(element.offset, self.pixel[-1].symbol) or 0
            (pointer(k, element, {**at, loop.symbol: start + i - k.lane(lanes)}) + step * _AHEAD).prefetch()
        return evaluate(k, element, {**at, loop.symbol: start + i}).broadcast(lanes)

    def _multiply(self, count: Dim, panels: Dim) -> None:
        """Whole tiles only. What lies past the last row or column may be anything, and is never stored."""
        k, tile, lane = self.k, self.tile, self.k.lane(self.lanes)
        columns = range(0, self.width, self.lanes)
        for top in k.range(0, self.rows, tile.rows):
            for panel in k.range(panels):
                left, right = self.left + top, self.right + panel * self.depth * self.width
                sums = [[k.variable(k.constant(0, left.dtype, self.lanes)) for _ in columns] for _ in range(tile.rows)]
                for i in k.range(count, unroll=4):
                    factors = [right[i * self.width + column + lane] for column in columns]
                    for row, line in enumerate(sums):
                        x = left[i * self.pitch + row].broadcast(self.lanes)
                        for total, factor in zip(line, factors, strict=True):
                            total.value = x.multiply_add(factor, total.value)
                for row, line in enumerate(sums):
                    for column, total in zip(columns, line, strict=True):
                        place = (top + row) * self.breadth + panel * self.width + column + lane
                        self.sums[place] = self.sums[place] + total.value

    def _finish(self, at: At, corner: Shape) -> None:
        k, (segment, start, column) = self.k, corner
        for n in k.range(self.together):
            here = {**at, **self._segment(segment + n)}
            for row in k.range(self._extent(self.length, start, self.piece)):
                for i in vectors(k, self._extent(self.columns, column, self.breadth), self.lanes):
                    place = {**here, self.along.symbol: start + row, self.column.symbol: column + i}
                    write(k, self.store, place, self.sums[(n * self.piece + row) * self.breadth + i])


def _depthwise(k: Kernel, op: PartialSums, x: Operand, g: Operand, sink: Sink) -> None:
    """Each row of the gradient meets each tap's row of the input while both are in the cache."""
    sizes, channels, lanes = sink.shape[1:-2], g.shape[-1], k.target.lanes(x.dtype)
    pixel, tap, channel = list(map(Loop.over, g.shape[:-1])), list(map(Loop.over, sizes)), Loop.over(channels)
    part = Loop.over(op.parts)
    (image, *place), taps, c = [a.symbol.dim for a in pixel], [a.symbol.dim for a in tap], channel.symbol.dim
    sources = [w.source(i, t) for w, i, t in zip(op.windows, place, taps, strict=True)]
    left = x.element((image, *sources, c // (channels // op.groups)))
    right, store = g.element((image, *place, c)), sink.store((part.symbol.dim, *taps, 0, c))
    sums, last = k.scratch(x.dtype, dims.product(sizes) * channels), op.windows[-1]
    for (number,) in k.each([op.parts], dims.product((*g.shape, *sizes)) // lanes):
        for i in vectors(k, dims.product(sizes) * channels, lanes):
            sums[i] = k.constant(0, x.dtype)
        first, count = _share(number, op.parts, dims.product(g.shape[:-2]))
        for row in k.range(count):
            for index in k.grid(sizes):
                at = binding(pixel[:-1], dims.unflatten(first + row, g.shape[:-2])) | binding(tap, index)
                rows = [(dims.substitute(i, at), size) for i, size in zip(sources[:-1], x.shape[1:], strict=False)]
                origin = last.source(0, index[-1])
                start = dims.maximum(dims.ceildiv(-origin, last.stride), 0)
                stop = dims.minimum(dims.ceildiv(x.shape[-2] - origin, last.stride), g.shape[-2])
                line = sums + dims.flatten(index, sizes) * channels
                with k.provided(*(margin for i, size in rows for margin in (i, size - 1 - i))):
                    for block in blocks(k, channels, lanes, _CHANNEL_VECTORS):
                        totals = [k.variable(k.constant(0, x.dtype, width(k, i))) for i in block]
                        for column in k.range(start, stop):
                            for i, total in zip(block, totals, strict=True):
                                here = {**at, pixel[-1].symbol: column, channel.symbol: i}
                                a, b, so_far = k.alike(evaluate(k, left, here), evaluate(k, right, here), total.value)
                                total.value = a.multiply_add(b, so_far)
                        for i, total in zip(block, totals, strict=True):
                            line[i] = line[i] + total.value
        for index in k.grid(sizes):
            for i in vectors(k, channels, lanes):
                at = {part.symbol: number, **binding(tap, index), channel.symbol: i}
                write(k, store, at, sums[dims.flatten(index, sizes) * channels + i])


def partial_sums(k: Kernel, op: PartialSums, x: Operand, g: Operand, sink: Sink) -> None:
    if op.groups > 1 and sink.shape[-2] == 1:
        _depthwise(k, op, x, g, sink)
    else:
        _Dense(k, op, x, g, sink).emit()
