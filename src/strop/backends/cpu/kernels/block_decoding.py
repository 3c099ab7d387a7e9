"""Decodes packed weights of any block format, for a product or for a look-up of rows."""

from __future__ import annotations

import functools
import operator
from typing import NamedTuple

from strop.backends.arithmetic import functions
from strop.backends.cpu.block_packing import BlockPanels, level_shift
from strop.backends.cpu.codegen.function import Function
from strop.backends.cpu.codegen.memory import Pointer, stack_array
from strop.backends.cpu.codegen.vectors import Vec
from strop.backends.cpu.kernels.axes import Loop, binding, vectors, width
from strop.backends.cpu.kernels.evaluate import evaluate, write
from strop.backends.cpu.kernels.kernel import Check, Kernel
from strop.ir.dims import Dim
from strop.ir.graph import Node
from strop.ir.types import F32, I8, I32, U8, U32
from strop.ops.blocks import GROUP
from strop.ops.decoding import NO_SUCH_ROW, BlockRows
from strop.schedule.elements import Operand, Sink


class Scales(NamedTuple):
    scale: Vec
    minimum: Vec | None


class PackedGroup:
    """Decodes one group of a panel. `block` is where its block starts."""

    def __init__(self, f: Function, panels: BlockPanels, block: Pointer, group: Dim) -> None:
        self.f, self.panels, self.lane, self.header = f, panels, f.lane(panels.lanes), block
        self.start = block + (panels.header_bytes + group * panels.group_bytes)
        self._words: dict[int, Vec] = {}

    def _word(self, number: int) -> Vec:
        if number not in self._words:
            words = Pointer((self.start + self.panels.sub_scale_bytes).address, U32)
            self._words[number] = words[number * self.panels.lanes + self.lane]
        return self._words[number]

    def levels(self, step: int) -> Vec:
        """The weights of one dot product, as 32-bit words."""
        panels, block, parts, lowest = self.panels, self.panels.block, [], 0
        unit_bits, ones = 8 * panels.unit.itemsize, panels.ones
        for bits in panels.planes:
            number, field = divmod(step, unit_bits // bits)
            word, shift = self._word(lowest + number), field * bits - lowest
            if bits == unit_bits:
                parts.append(word)
            elif unit_bits == 16 and not lowest and shift + bits == 16:
                parts.append((word.bitcast(panels.unit) >> shift).bitcast(U32))
            else:
                word = word >> shift if shift > 0 else word << -shift if shift else word
                parts.append(word & (ones * (2**bits - 1) << lowest))
            lowest += bits
        codes: Vec = functools.reduce(operator.or_, parts)
        if not block.levels:
            return codes
        table = self.f.constants([level - level_shift(block, panels.dot) for level in block.levels], U8)
        return self.f.target.looked_up_bytes(table, codes.bitcast(U8)).bitcast(U32) & ones * 0xFF

    def scales(self, sub: int) -> Scales:
        panels, found = self.panels, []
        for part in range(1 + panels.block.has_minimum):
            header = Pointer(self.header.address, panels.block.scale_dtype)
            factor = functions.cast(header[part * panels.lanes + self.lane], F32)
            if panels.block.has_sub_scales:
                place = (part * GROUP // panels.block.sub_block + sub) * panels.lanes + self.lane
                factor = factor * self.start.cast(I8)[place].to(I32).to(F32)
            found.append(factor)
        return Scales(found[0], found[1] if len(found) > 1 else None)


class DecodedGroup:
    """The same, once it has been written out: a vector for each step, and then the scales."""

    def __init__(self, f: Function, panels: BlockPanels, start: Pointer) -> None:
        self.panels, self.lane, self.start, self.steps = panels, f.lane(panels.lanes), start, GROUP // panels.dot.depth

    @staticmethod
    def words(panels: BlockPanels) -> int:
        return panels.lanes * (GROUP // panels.dot.depth + 2 * GROUP // panels.block.sub_block)

    def _vector(self, number: int) -> Pointer:
        return self.start + (number * self.panels.lanes + self.lane)

    def fill(self, source: PackedGroup) -> None:
        for step in range(self.steps):
            self._vector(step).store(source.levels(step))
        for sub in range(GROUP // self.panels.block.sub_block):
            for part, factor in enumerate(source.scales(sub)):
                if factor is not None:
                    self._vector(self.steps + 2 * sub + part).store(factor.bitcast(U32))

    def levels(self, step: int) -> Vec:
        return self._vector(step).load()

    def scales(self, sub: int) -> Scales:
        scale = self._vector(self.steps + 2 * sub).load().bitcast(F32)
        if not self.panels.block.has_minimum:
            return Scales(scale, None)
        return Scales(scale, self._vector(self.steps + 2 * sub + 1).load().bitcast(F32))


def block_rows(k: Kernel, node: Node, numbers: Operand, weights: Operand, sink: Sink) -> None:
    """Reads the layout that products read, since a model's output layer is often its table of embeddings."""
    assert weights.buffer
    assert isinstance(node.op, BlockRows)
    panels = BlockPanels.of(node.op.format, weights.shape, k.target)
    block, lanes, table = panels.block, panels.lanes, k.packed(weights.buffer, panels)
    loops = Loop.over(numbers.shape[0]), Loop.over(panels.depth)
    element, store = numbers.element((loops[0].symbol.dim,)), sink.store(tuple(loop.symbol.dim for loop in loops))
    group_size, real = block.elements // GROUP, stack_array(k, F32, GROUP * lanes)
    for (row,) in k.each(numbers.shape, numbers.shape[0] * panels.depth * 4):
        number = evaluate(k, element, {loops[0].symbol: row})
        k.fail_if(outside := number.bitcast(U32) >= panels.outputs, Check(node, NO_SUCH_ROW))
        chosen = k.bind(outside.select(0, number), 0, panels.outputs - 1)
        for i, group in k.grid([panels.depth // block.elements, group_size]):
            packed = PackedGroup(
                k, panels, table + (chosen // lanes * panels.panel_bytes + i * panels.block_bytes), group
            )
            _write_out(packed, real)
            for column in vectors(k, GROUP, lanes):
                at = binding(loops, (row, (i * group_size + group) * GROUP + column))
                write(k, store, at, real[column * lanes + chosen % lanes].resized(width(k, column)))


def _write_out(group: PackedGroup, real: Pointer) -> None:
    """A vector of the panel's real weights, for each position in the group."""
    panels, block = group.panels, group.panels.block
    shift, unit_bits = level_shift(block, panels.dot), 8 * panels.unit.itemsize
    for sub in range(GROUP // block.sub_block):
        scale, minimum = group.scales(sub)
        for i in range(sub * block.sub_block, (sub + 1) * block.sub_block):
            step, part = divmod(i, panels.dot.depth)
            level = (group.levels(step).bitcast(I32) >> part * unit_bits & 0xFF) ^ shift
            weight = (level - block.zero).to(F32) * scale
            real[i * panels.lanes + group.lane] = weight if minimum is None else weight - minimum
