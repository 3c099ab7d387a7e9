"""*Choose* and *pack* for weights in a block format: the integer instruction, and a layout that feeds it.

A *panel* has one vector's worth of outputs. For each of its blocks, it holds:

    the scales, [the minima], and for each group: [the sub-scales], [the sub-minima], the planes

A code's bits are cut into planes of 8, 4, 2 or 1 bits. A plane of p bits takes p vectors for a group, and each element
of those has the fields of several steps. So a shift and a mask give the operand of one dot product.
"""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from strop.backends.cpu.codegen.target import PAIRS, SIGNED_QUADS, UNSIGNED_QUADS, Dot, Target
from strop.ir.dims import Shape
from strop.ir.records import record
from strop.ir.types import I32, U8, U16, U32, Array, DType
from strop.ops.base import ints
from strop.ops.blocks import ALL_FORMATS, GROUP, BlockFormat
from strop.schedule.buffers import Buffer

PANELS_AT_ONCE = 4  # a matrix is filled up to a multiple of so many
_PIECE = 1 << 18  # weights that are rearranged at a time, in the cache


def dot_for(block: BlockFormat, target: Target) -> Dot:
    if target.dot != PAIRS:
        return UNSIGNED_QUADS if target.dot == UNSIGNED_QUADS else SIGNED_QUADS
    return UNSIGNED_QUADS if target.has_saturating_quads and highest_level(block) < 128 else PAIRS


def highest_level(block: BlockFormat) -> int:
    return max(block.levels, default=2**block.bits - 1)


def level_shift(block: BlockFormat, dot: Dot) -> int:
    """What is taken from each level, so that a signed byte holds it."""
    return 128 if dot == SIGNED_QUADS and highest_level(block) >= 128 else 0


@record
class BlockPanels:
    name: str  # of the block format
    outputs: int
    depth: int
    lanes: int
    dot: Dot
    dtype = U8

    @staticmethod
    def of(name: str, shape: Shape, target: Target) -> BlockPanels:
        """`shape` is that of the matrix's bytes."""
        block, (outputs, row_bytes) = ALL_FORMATS[name], ints(shape)
        return BlockPanels(name, outputs, block.columns(row_bytes), target.lanes(I32), dot_for(block, target))

    @property
    def block(self) -> BlockFormat:
        return ALL_FORMATS[self.name]

    @property
    def unit(self) -> DType:
        """The type of one operand of the dot product."""
        return U16 if self.dot == PAIRS else U8

    @property
    def ones(self) -> int:
        """The 32-bit word that has 1 in each of its units."""
        return 0x01010101 if self.unit == U8 else 0x00010001

    @property
    def planes(self) -> list[int]:
        """The bits of each, from a code's lowest."""
        return [bits for bits in (8, 4, 2, 1) if self.block.bits & bits]

    @property
    def header_bytes(self) -> int:
        return self.block.scale_dtype.itemsize * self.lanes * (1 + self.block.has_minimum)

    @property
    def sub_scale_bytes(self) -> int:
        """Of a group, with its sub-minima."""
        block = self.block
        return self.lanes * (GROUP // block.sub_block) * (1 + block.has_minimum) * block.has_sub_scales

    @property
    def group_bytes(self) -> int:
        return self.sub_scale_bytes + 4 * self.lanes * self.block.bits

    @property
    def block_bytes(self) -> int:
        return self.header_bytes + self.block.elements // GROUP * self.group_bytes

    @property
    def panel_bytes(self) -> int:
        return self.depth // self.block.elements * self.block_bytes

    @property
    def tasks(self) -> int:
        return -(-self.outputs // (PANELS_AT_ONCE * self.lanes))

    @property
    def size(self) -> int:
        return self.tasks * PANELS_AT_ONCE * self.panel_bytes

    def pieces(self, buffer: Buffer) -> Iterator[Array]:
        assert buffer.data is not None
        together = PANELS_AT_ONCE * self.lanes
        count = max(_PIECE // (self.depth * together), 1) * together
        for first in range(0, self.outputs, count):
            rows = buffer.data[first : first + count]
            yield self._panels(np.pad(rows, [(0, -len(rows) % together), (0, 0)]) if len(rows) % together else rows)

    def _panels(self, rows: Array) -> Array:
        block, blocks = self.block, self.depth // self.block.elements
        fields, groups = block.fields(rows.reshape(-1, block.bytes)), block.elements // GROUP

        def by_lane(x: Array, *parts: int) -> Array:
            """[panels, blocks, *parts, bytes], with the lanes innermost."""
            x = np.moveaxis(x.reshape(len(rows) // self.lanes, self.lanes, blocks, *parts, -1), 1, -1)
            return np.ascontiguousarray(x).reshape(*x.shape[:-2], -1).view(U8)

        codes = fields.codes if block.levels else fields.codes ^ np.uint8(level_shift(block, self.dot))
        subs = [x for x in (fields.sub_scales, fields.sub_minima) if x is not None]
        body = np.concatenate([by_lane(x, groups) for x in (*subs, *self._planes(codes))], -1)
        header = [by_lane(x) for x in (fields.scale, fields.minimum) if x is not None]
        return np.concatenate([*header, body.reshape(*body.shape[:2], -1)], -1)

    def _planes(self, codes: Array) -> Iterator[Array]:
        """Each as 32-bit words, of which one holds the fields for one lane."""
        steps, lowest = codes.astype(self.unit, copy=False).reshape(-1, GROUP).view(U32), 0
        for bits in self.planes:
            fields = 8 * self.unit.itemsize // bits
            parts = (steps >> lowest & self.ones * (2**bits - 1)).reshape(-1, fields)
            words = parts[:, 0].copy()
            for field in range(1, fields):
                words |= parts[:, field] << field * bits
            yield words
            lowest += bits
