"""Products with weights in a block format. One kernel serves every format, by its description.

The activations are rounded to 8 bits a group at a time, so each group is an integer dot product and then two scales.
For a few rows the weights are decoded in registers, as they stream from memory. For many, a stretch of them is decoded
once into the first-level cache, and all the rows meet it there.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace

from strop.backends.cpu.block_packing import PANELS_AT_ONCE, BlockPanels, highest_level, level_shift
from strop.backends.cpu.codegen.function import Function
from strop.backends.cpu.codegen.memory import Pointer, stack_array
from strop.backends.cpu.codegen.target import PAIRS, UNSIGNED_QUADS, Target
from strop.backends.cpu.codegen.vectors import ADDRESS, Vec
from strop.backends.cpu.kernels.axes import Loop, binding, vectors
from strop.backends.cpu.kernels.block_decoding import DecodedGroup, PackedGroup, Scales
from strop.backends.cpu.kernels.evaluate import evaluate, pointer, write
from strop.backends.cpu.kernels.kernel import Kernel
from strop.ir import dims
from strop.ir.dims import MAX_SIZE, Dim
from strop.ir.graph import Role
from strop.ir.types import F32, I8, I16, I32, I64, U8, U32, DType, TensorType
from strop.ops.base import Op, Rules
from strop.ops.blocks import GROUP
from strop.ops.decoding import LEAST_PEAK
from strop.schedule.elements import Load, Operand, Sink

_MANY_ROWS = 8  # from here on, decoding the weights beforehand pays
_MOST_DIRECT_ROWS = 4
_SOON = 512  # bytes
_DECODED_BYTES = 1 << 14  # of weights at a time


@dataclass(frozen=True)
class RoundGroups(Op):
    """Rounds activations. For each group it gives its integers, its scale, and an offset for each sub-block, all as
    the bytes of int32s. An offset is the sum of the rounded activations, times `factor`."""

    dtype: DType
    sub_block: int
    factor: int
    role = Role.ANCHOR
    rereads = False

    @staticmethod
    def suiting(panels: BlockPanels) -> RoundGroups:
        block = panels.block
        factor = -1 if block.has_minimum else level_shift(block, panels.dot) - block.zero
        return RoundGroups(I16 if panels.dot == PAIRS else I8, block.sub_block, factor)

    @property
    def scale_word(self) -> int:
        return GROUP * self.dtype.itemsize // 4

    @property
    def words(self) -> int:
        return self.scale_word + 1 + GROUP // self.sub_block

    def infer(self, rules: Rules, x: TensorType) -> TensorType:
        return TensorType(I32, (x.shape[0], x.shape[1] // GROUP * self.words))


@dataclass(frozen=True)
class BlockProduct(Op):
    """BlockMatMul, on what RoundGroups gives."""

    panels: BlockPanels
    role = Role.ANCHOR
    rereads = True

    def infer(self, rules: Rules, x: TensorType, weights: TensorType) -> TensorType:
        return TensorType(F32, (x.shape[0], weights.shape[0]))


def round_groups(k: Kernel, op: RoundGroups, x: Operand, sink: Sink) -> None:
    rows, groups, lanes = x.shape[0], x.shape[1] // GROUP, k.target.lanes(F32)
    loops = Loop.over(rows), Loop.over(x.shape[1])
    element, start = x.element(tuple(loop.symbol.dim for loop in loops)), pointer(k, sink.store((0, 0)).place, {})
    for row, group in k.each([rows, groups], dims.product(x.shape) * 2):
        places = [group * GROUP + i + k.lane(lanes) for i in range(0, GROUP, lanes)]
        parts = [evaluate(k, element, binding(loops, (row, place))).broadcast(lanes) for place in places]
        peak = functools.reduce(Vec.maximum, [abs(part).bitcast(I32) for part in parts])  # NaN is the greatest
        peak = peak.fold(Vec.maximum).bitcast(F32)
        scale, inverse = peak / 127, 127 / peak.maximum(LEAST_PEAK)
        record = start + (row * groups + group) * op.words
        steps = [k.target.nearest_integer(part * inverse) for part in parts]
        for i, step in enumerate(steps):
            record.cast(op.dtype)[i * lanes + k.lane(lanes)] = k.target.narrowed(step, op.dtype)
        floats, each = record.cast(F32) + op.scale_word, op.sub_block // lanes
        floats[0] = scale
        for sub in range(GROUP // op.sub_block):
            total = functools.reduce(Vec.__add__, steps[sub * each : (sub + 1) * each]).fold(Vec.__add__)
            floats[1 + sub] = (total * op.factor).to(F32) * scale


def block_product(k: Kernel, op: BlockProduct, x: Operand, weights: Operand, sink: Sink) -> None:
    """A task has one panel from each quarter of the matrix. Four long streams come from memory half as fast again as
    one does. Its sums are a subroutine, which products with other widths and epilogues share."""
    first, panels, rows, lanes = x.element((0, 0)), op.panels, x.shape[0], op.panels.lanes
    assert isinstance(first, Load)
    assert weights.buffer
    width, packed = PANELS_AT_ONCE * lanes, k.packed(weights.buffer, panels)
    totals, loops = k.scratch(F32, rows * width), (Loop.over(rows), Loop.over(panels.outputs))
    store = sink.store(tuple(loop.symbol.dim for loop in loops))
    sums = k.module.subroutine("blocksums", _task, replace(panels, outputs=width))
    cycles = panels.size // 8 + rows * (panels.outputs * panels.depth // 40)
    for (task,) in k.each([panels.tasks], cycles):
        places = pointer(k, first, {}), packed + task * panels.panel_bytes, totals
        k.perform(sums, *(place.address for place in places), rows, panels.tasks * panels.panel_bytes)
        for row, panel in k.grid([rows, PANELS_AT_ONCE]):
            start = (panel * panels.tasks + task) * lanes
            count = k.named(dims.clamp(panels.outputs - start, 0, lanes), lanes)
            for column in vectors(k, lanes if panels.outputs % width == 0 else count, lanes):
                write(k, store, binding(loops, (row, start + column)), totals[row * width + panel * lanes + column])


def _task(target: Target, panels: BlockPanels) -> Function:
    """`void task(rounded activations, first panel, totals, rows, bytes from one panel to the next)`"""
    f = Function(target, [ADDRESS, ADDRESS, ADDRESS, I64, I64])
    _Task(f, panels).emit()
    return f


class _Task:
    def __init__(self, f: Function, panels: BlockPanels) -> None:
        self.f, self.panels, self.lanes, self.rounding = f, panels, panels.lanes, RoundGroups.suiting(panels)
        x, weights, totals, rows, stride = f.parameters
        self.x, self.weights, self.totals = Pointer(x, I32), Pointer(weights, U8), Pointer(totals, F32)
        self.rows, self.stride = f.bind(rows, 0, MAX_SIZE), f.bind(stride, 0)
        self.pitch = panels.depth // GROUP * self.rounding.words
        self.width, self.blocks = PANELS_AT_ONCE * self.lanes, panels.depth // panels.block.elements
        self.groups = panels.block.elements // GROUP  # in a block
        self.height = 4 if f.target.registers < 32 else 8

    def emit(self) -> None:
        f = self.f
        tiled = self.rows // self.height * self.height * dims.positive(self.rows - _MANY_ROWS + 1)
        for row, panel in f.grid([self.rows, PANELS_AT_ONCE]):
            self._total(row, panel).store(f.constant(0, F32))
        with f.provided(tiled - 1):
            self._many_rows(tiled)
        for row in f.range(tiled, self.rows, _MOST_DIRECT_ROWS):
            left = dims.minimum(self.rows - row, _MOST_DIRECT_ROWS)
            for height in range(1, _MOST_DIRECT_ROWS + 1):
                with f.provided(left - height, height - left):
                    self._few_rows(row, height)

    def _total(self, row: Dim, panel: Dim) -> Pointer:
        return self.totals + (row * self.width + panel * self.lanes + self.f.lane(self.lanes))

    def _packed(self, panel: Dim, block: Dim, group: Dim) -> PackedGroup:
        start = self.weights + (panel * self.stride + block * self.panels.block_bytes)
        return PackedGroup(self.f, self.panels, start, group)

    def _fetch_ahead(self, groups: Sequence[PackedGroup], *, soon: bool = False) -> None:
        """What the next task reads, or with `soon`, what is only a little way ahead."""
        distance = _SOON if soon else self.panels.panel_bytes
        for group in groups:
            for line in range(0, self.panels.group_bytes + self.panels.header_bytes // self.groups, 64):
                (group.start + (distance + line)).prefetch(first_level=soon)

    def _few_rows(self, row: Dim, height: int) -> None:
        f, breadth = self.f, PANELS_AT_ONCE if height == 1 else 2
        for panel in f.range(0, PANELS_AT_ONCE, breadth):
            for block, group in f.grid([self.blocks, self.groups]):
                weights = [self._packed(panel + i, block, group) for i in range(breadth)]
                self._fetch_ahead(weights, soon=height == 1)
                self._add_group(weights, row, height, panel, block * self.groups + group)

    def _many_rows(self, rows: Dim) -> None:
        f, words = self.f, DecodedGroup.words(self.panels)
        stretch = min(max(_DECODED_BYTES // (8 * words * self.groups), 1), self.blocks)
        room = stack_array(f, U32, stretch * self.groups * 2 * words)

        def decoded(number: Dim) -> list[DecodedGroup]:
            return [DecodedGroup(f, self.panels, room + (2 * number + i) * words) for i in range(2)]

        for panel in f.range(0, PANELS_AT_ONCE, 2):
            for start in f.range(0, self.blocks, stretch):
                count = dims.minimum(self.blocks - start, stretch)
                for block, group in f.grid([count, self.groups]):
                    packed = [self._packed(panel + i, start + block, group) for i in range(2)]
                    self._fetch_ahead(packed)
                    for place, source in zip(decoded(block * self.groups + group), packed, strict=True):
                        place.fill(source)
                for row in f.range(0, rows, self.height):
                    for number in f.range(count * self.groups):
                        self._add_group(decoded(number), row, self.height, panel, start * self.groups + number)

    def _add_group(
        self, weights: Sequence[PackedGroup | DecodedGroup], row: Dim, height: int, panel: Dim, number: Dim
    ) -> None:
        """Adds one group's share to a tile of totals. They stay in memory: the integer sums need the registers."""
        rounding, steps = self.rounding, self.panels.block.sub_block // self.panels.dot.depth
        records = [self.x + ((row + r) * self.pitch + number * rounding.words) for r in range(height)]
        for sub in range(GROUP // rounding.sub_block):
            sums = self._sums(weights, records, range(sub * steps, (sub + 1) * steps))
            scales = [group.scales(sub) for group in weights]
            for r, record in enumerate(records):
                floats = record.cast(F32) + rounding.scale_word
                scale, offset = (floats[i].broadcast(self.lanes) for i in (0, 1 + sub))
                for i, own in enumerate(scales):
                    total = self._total(row + r, panel + i)
                    total.store(_scaled_sum(sums[r][i].to(F32), scale, offset, own, total.load()))

    def _sums(
        self, weights: Sequence[PackedGroup | DecodedGroup], records: Sequence[Pointer], steps: range
    ) -> list[list[Vec]]:
        target, dot = self.f.target, self.panels.dot
        sums = [[self.f.constant(0, I32, self.lanes) for _ in weights] for _ in records]
        # Without an instruction for four bytes, pairs are added in 16 bits for as long as that cannot overflow.
        in_halves = dot == UNSIGNED_QUADS and not target.fuses(dot)
        run = 32767 // (2 * 127 * highest_level(self.panels.block)) if in_halves else 1
        halves: dict[tuple[int, int], Vec] = {}
        for count, step in enumerate(steps, 1):
            levels = [group.levels(step).bitcast(dot.left) for group in weights]
            for r, record in enumerate(records):
                x = record[step].broadcast(self.lanes).bitcast(dot.right)
                for i, w in enumerate(levels):
                    if not in_halves:
                        sums[r][i] = target.in_order(target.add_dot(dot, sums[r][i], w, x))
                        continue
                    pairs = target.byte_pairs(w, x)
                    halves[r, i] = target.in_order(halves[r, i] + pairs if (r, i) in halves else pairs)
                    if count % run == 0 or count == len(steps):
                        ones = self.f.constant(1, I16, 2 * self.lanes)
                        sums[r][i] = target.add_dot(PAIRS, sums[r][i], halves.pop((r, i)), ones)
        return sums


def _scaled_sum(steps: Vec, scale: Vec, offset: Vec, weights: Scales, total: Vec) -> Vec:
    if weights.minimum is None:
        return steps.multiply_add(scale, offset).multiply_add(weights.scale, total)
    return (steps * scale).multiply_add(weights.scale, offset.multiply_add(weights.minimum, total))
