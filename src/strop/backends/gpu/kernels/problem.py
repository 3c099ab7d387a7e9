"""A matrix product or a convolution, as the one problem that the product kernel solves.

For each index of the `batch`, it multiplies [rows, depth] by [depth, columns]. The depth goes through `taps`, each with
some `units`: a unit is one channel, or a word of four for a product of bytes.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from strop.backends.gpu import packing
from strop.backends.gpu.codegen.memory import QUAD, is_run, packed, remainder, run_from
from strop.backends.gpu.codegen.scalars import Scalar
from strop.backends.gpu.kernels.decoding import Weights
from strop.backends.gpu.kernels.evaluate import evaluate, evaluate_or
from strop.backends.gpu.kernels.kernel import Kernel
from strop.backends.gpu.kernels.windows import source_of
from strop.backends.gpu.operators import ByteProduct
from strop.ir import dims
from strop.ir.dims import Dim, Shape
from strop.ir.graph import Node
from strop.ir.types import F16, F32, I8, I32, U8, U32
from strop.ops.decoding import BlockMatMul
from strop.ops.spatial import Conv
from strop.schedule.elements import Load, Operand
from strop.schedule.indexing import broadcast_index

# Computes some channels of a pixel in the place of loading them.
Producer = Callable[[Kernel, Shape, Sequence[Dim]], list[Scalar]]


class Problem:
    """With `halved`, float32 weights are packed as float16."""

    def __init__(self, node: Node, inputs: Sequence[Operand], *, halved: bool) -> None:
        self.bytes = node.op if isinstance(node.op, ByteProduct) else None
        op, self._inputs, self.shape = self.bytes.product if self.bytes else node.op, inputs, node.outputs[0].shape
        x, w = inputs[:2]
        self.dtype, self.conv = node.outputs[0].dtype, op if isinstance(op, Conv) else None
        self.unit = U32 if self.bytes else self.dtype
        self.producer: Producer | None = None
        self.batch: Shape = ()
        self.rows, self.columns, self.channels = self.shape[:-1], self.shape[-1], x.shape[-1]
        self.taps = tuple(window.size for window in self.conv.windows) if self.conv else ()
        if self.conv:
            self.batch, self.columns, self.channels = (self.conv.groups,), self.columns // self.conv.groups, w.shape[-2]
        elif len(w.shape) > 2:
            self.batch, self.rows = self.shape[:-2], self.shape[-2:-1]
        self.units = dims.ceildiv(self.channels, QUAD) if self.bytes else self.channels
        self.matrix = self._packed_as(op, w, halved)

    @property
    def multiply_adds(self) -> Dim:
        return dims.product(self.shape) * math.prod(self.taps) * self.channels

    def _packed_as(self, op: object, w: Operand, halved: bool) -> packing.Matrix | None:
        if w.content is None or self.dtype not in (F32, I32) or (self.batch and not self.conv) or 0 in w.shape:
            return None
        sizes = (math.prod(self.taps), self.channels, self.conv.groups if self.conv else 1, self.columns)
        shape = packing.Dimensions(*(dims.evaluate(size, {}) for size in sizes))
        if isinstance(op, BlockMatMul):
            return packing.in_blocks(shape, op.format)
        if self.bytes:
            return packing.plain(shape, I8, self.bytes.shift)
        if w.content.blocks and self.dtype == F32:
            return packing.quantized(shape, w.dtype, w.content.blocks)
        return packing.plain(shape, F16 if halved and w.content.narrowest == F32 else w.content.narrowest)

    def _below(self, index: Dim, size: Dim, multiple: int) -> Dim:
        """The condition that an index exists. Its loop goes to a `multiple`, and neighbours share a condition."""
        if remainder(size, multiple) == 0:
            return 0
        return size - 1 - index + ((remainder(index, QUAD) or 0) if remainder(size, QUAD) == 0 else 0)

    def left(
        self, k: Kernel, batch: Shape, row: Shape, tap: Shape, first: Dim, step: int, valid: Scalar
    ) -> list[Scalar]:
        """Four units of a row, and zeros beyond the last. The loop over the units has this `step`."""
        x, index = self._inputs[0], (*batch, *row)
        start: Dim = 0
        inside = k.holds()
        if self.conv:
            index, conditions = source_of(self.conv.windows, x.shape, row, tap)
            start, inside = batch[0] * self.channels, k.holds(*conditions)
        elif batch:
            index = (*broadcast_index(batch, x.shape[:-2], self.batch), *row)
        units = run_from(first)
        exist = [valid & k.holds(self._below(unit, self.units, step)) for unit in units]
        if self.producer:
            channels = run_from(k.position(dims.minimum(first, self.units - QUAD) // QUAD, self.units // QUAD) * QUAD)
            return [exists.select(x, 0) for exists, x in zip(exist, self.producer(k, index, channels), strict=True)]
        if not self.bytes:
            return [
                evaluate_or(k, x.element((*index, start + c)), inside & ok, 0)
                for c, ok in zip(units, exist, strict=True)
            ]
        return [
            self._word(k, index, start, unit * QUAD, inside, exists) for unit, exists in zip(units, exist, strict=True)
        ]

    def _word(self, k: Kernel, index: Shape, start: Dim, first: Dim, inside: Scalar, exists: Scalar) -> Scalar:
        """Four activations as int8."""
        x, _, padding = self._inputs
        if exists.constant is False:
            return k.constant(0, U32)
        fill, flip = evaluate(k, padding.element(())), 0x80 if x.dtype == U8 else 0
        elements = [x.element((*index, start + c)) for c in run_from(first)]
        loads = [element for element in elements if isinstance(element, Load)]
        if remainder(self.channels, QUAD) == 0 and is_run([load.offset for load in loads]):
            word = k.tensor(loads[0].buffer, x.dtype).word(loads[0].offset, inside & exists)
            return exists.select(inside.select(word, fill.bitcast(U8).to(U32) * 0x01010101) ^ flip * 0x01010101, 0)
        fields = []
        for c, element in zip(run_from(first), elements, strict=True):
            there = exists & k.holds(self.channels - 1 - c)
            fields.append(there.select(evaluate_or(k, element, inside & there, fill).bitcast(U8).to(U32) ^ flip, 0))
        return packed(fields)

    def right(
        self, k: Kernel, batch: Shape, tap: Shape, unit: Dim, quad: Dim, step: int, valid: Scalar
    ) -> list[Scalar]:
        """A unit of four columns, and zeros beyond the last unit. Columns beyond the last hold anything."""
        w, columns = self._inputs[1], run_from(quad * QUAD)
        exists = valid & k.holds(self._below(unit, self.units, step))
        if exists.constant is False:
            return [k.constant(0, self.unit)] * QUAD
        if self.matrix:
            assert w.buffer
            weights, plane = Weights(k, w.buffer, self.matrix), self.matrix.planes[0]
            row = dims.flatten(tap, self.taps) * plane.shape.run + unit * (QUAD if self.bytes else 1)
            start, mask = dims.total(batch) * plane.shape.width, None if exists.constant else exists
            if self.bytes:
                return [weights.word(plane, row, start + c, mask) for c in columns]
            return [exists.select(weights.weight(row, start + c, mask), 0) for c in columns]
        if remainder(self.columns, QUAD) != 0:
            columns = [dims.minimum(c, self.columns - 1) for c in columns]
        if self.conv:
            return [evaluate_or(k, w.element((*tap, unit, batch[0] * self.columns + c)), exists, 0) for c in columns]
        index = broadcast_index(batch, w.shape[:-2], self.batch)
        return [evaluate_or(k, w.element((*index, unit, c)), exists, 0) for c in columns]

    @property
    def sums(self) -> int:
        """For each row of a tile: one for each column, and perhaps that of the activations."""
        return QUAD + bool(self.bytes and self.bytes.shift)

    def added(self, totals: list[Scalar], left: Scalar, right: list[Scalar]) -> list[Scalar]:
        if self.bytes:
            return [
                total + left.dot_of_bytes(x)
                for total, x in zip(totals, [*right, left.f.constant(0x01010101, U32)], strict=False)
            ]
        return [left.quick_multiply_add(x, total) for total, x in zip(totals, right, strict=True)]

    def results(self, totals: list[Scalar]) -> list[Scalar]:
        return (
            [x + totals[QUAD] * self.bytes.shift for x in totals[:QUAD]] if self.bytes and self.bytes.shift else totals
        )

    def result_index(self, batch: Shape, row: Shape, column: Dim) -> Shape:
        return (*row, batch[0] * self.columns + column) if self.conv else (*batch, *row, column)
