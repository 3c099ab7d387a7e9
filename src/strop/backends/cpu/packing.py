"""*Pack*: rearranges constant weights into the order in which a product reads them.

A format is a value, so a weight is packed once for each format that is asked for. It comes out a few panels at a time,
and never needs memory for a second whole copy.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal, Protocol

import numpy as np

from strop.ir.types import F32, U8, Array, DType, integer_range
from strop.schedule.buffers import Buffer
from strop.schedule.constants import narrowed

_PIECE = 1 << 17  # elements that are rearranged at a time, in the cache


class Packing(Protocol):
    """A hashable description of how a constant is rearranged."""

    @property
    def dtype(self) -> DType: ...
    @property
    def size(self) -> int: ...
    def pieces(self, buffer: Buffer) -> Iterator[Array]: ...


@dataclass(frozen=True)
class Format:
    """From `matrices` of [depth, groups × columns] to [matrices × groups, panels, steps, width, step].

    The depth comes in runs of `run`. Each run is filled up with zeros to whole steps, and the columns to whole panels.
    Quantized weights have three parts, of which the last two have a row for each block.
    """

    dtype: DType
    matrices: int
    depth: int
    groups: int
    columns: int
    width: int
    step: int = 1
    run: int = 1
    part: Literal["values", "codes", "scales", "zero points"] = "values"
    nibbles: bool = False  # whether a byte holds the same lane of the panel's two vectors

    @property
    def size(self) -> int:
        """In bytes."""
        depth = self.depth // self.run * _round_up(self.run, self.step)
        count = self.matrices * self.groups * depth * _round_up(self.columns, self.width)
        return count // 2 if self.nibbles else count * self.dtype.itemsize

    def pieces(self, buffer: Buffer) -> Iterator[Array]:
        weights = self._source(buffer).reshape(self.matrices, self.depth, self.groups, self.columns).swapaxes(1, 2)
        matrices = max(_PIECE // (self.groups * self.depth * self.columns), 1)
        columns = self.columns if self.groups > 1 else _round_up(max(_PIECE // self.depth, 1), self.width)
        for matrix in range(0, self.matrices, matrices):
            for column in range(0, self.columns, columns):
                yield self._panels(weights[matrix : matrix + matrices, :, :, column : column + columns])

    def _source(self, buffer: Buffer) -> Array:
        assert buffer.data is not None
        if self.part in ("values", "codes"):
            return buffer.data
        assert buffer.quantization
        parameter = buffer.quantization.scale if self.part == "scales" else buffer.quantization.zero_point
        return np.broadcast_to(parameter, (self.depth, self.columns))

    def _panels(self, weights: Array) -> Array:
        if self.part == "codes":  # they count from the type's lowest value
            weights = (weights.astype(np.int16) - integer_range(weights.dtype)[0]).astype(U8)
        if weights.dtype == F32:
            weights = narrowed(weights, self.dtype)
        *leading, _, columns = weights.shape
        weights = weights.reshape(*leading, -1, self.run, columns)
        if self.run % self.step or columns % self.width:
            weights = np.pad(weights, [*[(0, 0)] * 3, (0, -self.run % self.step), (0, -columns % self.width)])
        steps = weights.reshape(*leading, -1, self.step, weights.shape[-1] // self.width, self.width)
        panels = np.ascontiguousarray(steps.transpose(0, 1, 4, 2, 5, 3), self.dtype)
        half = self.width // 2
        return panels[..., :half, :] | panels[..., half:, :] << 4 if self.nibbles else panels


def plain_pieces(data: Array) -> Iterator[Array]:
    """A constant as it is."""
    rows = data.reshape(1) if not data.ndim else data
    count = max(_PIECE * len(rows) // max(rows.size, 1), 1)
    for row in range(0, len(rows), count):
        yield np.ascontiguousarray(rows[row : row + count])


def _round_up(count: int, multiple: int) -> int:
    return count + -count % multiple
