"""*Pack*: rearranges constant weights into planes, which a product reads four columns at a time.

A matrix has a plane for its numbers or its codes, and one for each kind of scale. In a plane, a word holds the fields
of one column for some neighbouring rows, and the words of neighbouring columns lie side by side. So one layout serves
every tile, and every format keeps its size.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

import numpy as np

from strop.ir.types import F16, F32, I8, U8, U32, Array, DType, integer_range
from strop.ops.blocks import ALL_FORMATS
from strop.schedule.buffers import Buffer
from strop.schedule.constants import Blocks

Part = Literal["values", "codes", "scale", "zero_point", "minimum", "sub_scales", "sub_minima"]

_PIECE = 1 << 20  # elements that are rearranged at a time
_LARGEST_HALF = 65504


@dataclass(frozen=True)
class Dimensions:
    """Weights of [taps, channels, groups × columns]. A tap's channels and a group's columns are filled up to fours."""

    taps: int
    channels: int
    groups: int
    columns: int

    @property
    def run(self) -> int:
        return self.channels + -self.channels % 4

    @property
    def width(self) -> int:
        return self.columns + -self.columns % 4


@dataclass(frozen=True)
class Plane:
    """A field has `bits` of a number of `dtype`, from its bit `lowest` on, and serves `span` rows."""

    shape: Dimensions
    part: Part
    dtype: DType
    bits: int
    span: int = 1
    lowest: int = 0
    less: int = 0  # what is first taken from an integer
    block_format: str | None = None  # if the weights are such blocks, with a row of bytes for each column

    @property
    def per_word(self) -> int:
        return 32 // self.bits

    @property
    def rows(self) -> int:
        """Of words."""
        return -(-self.shape.taps * self.shape.run // (self.span * self.per_word))

    @property
    def size(self) -> int:
        """In bytes."""
        return 4 * self.rows * self.shape.groups * self.shape.width

    def pieces(self, buffer: Buffer) -> Iterator[Array]:
        shape = self.shape
        words = np.zeros((self.rows, shape.groups, shape.width), U32)
        count = max(_PIECE // (shape.taps * shape.run), 1)
        for group in range(shape.groups):
            for start in range(0, shape.columns, count):
                stop = min(start + count, shape.columns)
                first = group * shape.columns
                words[:, group, start:stop] = self._words(self._fields(buffer, slice(first + start, first + stop))).T
        yield words

    def _fields(self, buffer: Buffer, columns: slice) -> Array:
        """[columns, taps, fields]."""
        data, shape = buffer.data, self.shape
        assert data is not None
        if self.block_format:
            block, rows = ALL_FORMATS[self.block_format], data[columns]
            fields: Array = getattr(block.fields(rows.reshape(-1, block.bytes)), self.part)
            return fields.reshape(len(rows), 1, -1)
        if self.part in ("scale", "zero_point"):
            parameter = getattr(buffer.quantization, self.part)
            return np.broadcast_to(parameter, (-(-shape.channels // self.span), shape.columns))[:, columns].T[:, None]
        return data.reshape(shape.taps, shape.channels, -1)[..., columns].transpose(2, 0, 1)

    def _words(self, fields: Array) -> Array:
        if self.less:
            fields = fields.astype(np.int32) - self.less
        if self.dtype == F16 and fields.dtype == F32:
            fields = fields.clip(-_LARGEST_HALF, _LARGEST_HALF, where=np.isfinite(fields), out=fields.copy())
        columns, taps, count = fields.shape
        padded = np.zeros((columns, self.rows * self.per_word), self.dtype)
        run = self.shape.run if taps > 1 else count
        padded[:, : taps * run].reshape(columns, taps, run)[..., :count] = fields
        if self.bits >= 8:
            return padded.view(U32)
        codes = (padded >> self.lowest & (1 << self.bits) - 1).reshape(columns, -1, 8 // self.bits)
        packed = codes[..., 0].copy()
        for i in range(1, codes.shape[-1]):
            packed |= codes[..., i] << i * self.bits
        return packed.view(U32)


@dataclass(frozen=True)
class Matrix:
    """A weight is its value, or else scale × sub-scale × (level − zero) − minimum × sub-minimum."""

    planes: tuple[Plane, ...]
    zero: int = 0
    levels: tuple[float, ...] = ()

    @property
    def is_coded(self) -> bool:
        return self.planes[0].part == "codes"


def plain(shape: Dimensions, dtype: DType, less: int = 0) -> Matrix:
    return Matrix((Plane(shape, "values", dtype, 8 * dtype.itemsize, less=less),))


def in_blocks(shape: Dimensions, name: str) -> Matrix:
    """Codes of 3, 5 or 6 bits take two planes."""
    block = ALL_FORMATS[name]

    def plane(part: Part, dtype: DType, bits: int, span: int, lowest: int = 0) -> Plane:
        return Plane(shape, part, dtype, bits, span, lowest, block_format=name)

    low = 1 << block.bits.bit_length() - 1
    planes = [plane("codes", U8, low, 1)]
    if low < block.bits:
        planes.append(plane("codes", U8, block.bits - low, 1, low))
    for part, sub_part in (("scale", "sub_scales"), ("minimum", "sub_minima"))[: 1 + block.has_minimum]:
        planes.append(plane(part, block.scale_dtype, 8 * block.scale_dtype.itemsize, block.elements))  # type: ignore[arg-type]
        if block.has_sub_scales:
            planes.append(plane(sub_part, I8, 8, block.sub_block))  # type: ignore[arg-type]
    return Matrix(tuple(planes), block.zero, block.levels)


def quantized(shape: Dimensions, dtype: DType, blocks: Blocks) -> Matrix:
    """Integers of `dtype`, with a quantization."""
    (low, high), span = integer_range(dtype), blocks.size or shape.run
    planes = [
        Plane(shape, "codes", U8, (high - low).bit_length(), less=low),
        Plane(shape, "scale", blocks.scale_dtype, 8 * blocks.scale_dtype.itemsize, span),
    ]
    if blocks.levels:
        return Matrix(tuple(planes), 0, blocks.levels)
    if blocks.zero_point is None:
        planes.append(Plane(shape, "zero_point", blocks.zero_point_dtype, 8 * blocks.zero_point_dtype.itemsize, span))
    return Matrix(tuple(planes), (blocks.zero_point or 0) - low)
