"""Reads weights from their planes."""

from __future__ import annotations

from dataclasses import dataclass

from strop.backends.arithmetic.casts import cast
from strop.backends.gpu.codegen.memory import run_from
from strop.backends.gpu.codegen.scalars import Scalar
from strop.backends.gpu.kernels.evaluate import evaluate, write
from strop.backends.gpu.kernels.kernel import Check, Kernel
from strop.backends.gpu.packing import Matrix, Plane
from strop.ir.dims import Dim
from strop.ir.graph import Node
from strop.ir.types import F16, F32, I32, U16, U32, is_float
from strop.ops.decoding import NO_SUCH_ROW
from strop.schedule.buffers import Buffer
from strop.schedule.elements import Operand, Sink


@dataclass(frozen=True)
class Weights:
    """A row counts through the taps' runs, and a column through the groups' widths."""

    k: Kernel
    buffer: Buffer
    matrix: Matrix

    def word(self, plane: Plane, row: Dim, column: Dim, mask: Scalar | None) -> Scalar:
        start = row // (plane.span * plane.per_word) * (plane.shape.groups * plane.shape.width)
        return self.k.packed(self.buffer, plane).load(start + column, mask)

    def _field(self, plane: Plane, row: Dim, column: Dim, mask: Scalar | None) -> Scalar:
        """As float32 or int32."""
        word, lane = self.word(plane, row, column, mask), row // plane.span % plane.per_word
        if plane.bits == 32:
            return word.bitcast(F32 if plane.dtype == F32 else I32)
        if plane.dtype == F16 and plane.part != "values":  # a scale is often subnormal, which a device may flush
            return cast((word >> self.k.index(lane * 16).bitcast(U32)).to(U16).bitcast(F16), F32)
        if plane.dtype == F16:
            return word.half(lane if isinstance(lane, int) else self.k.index(lane))
        spare, word = 32 - plane.bits, word.bitcast(I32)
        if is_float(plane.dtype):  # bfloat16 is the upper half of a float32
            return (word << self.k.index(spare - lane * plane.bits) & -1 << spare).bitcast(F32)
        if plane.dtype.kind == "i":
            return word << self.k.index(spare - lane * plane.bits) >> spare
        return word >> self.k.index(lane * plane.bits) & (1 << plane.bits) - 1

    def weight(self, row: Dim, column: Dim, mask: Scalar | None = None) -> Scalar:
        fields: dict[str, Scalar] = {}
        for plane in self.matrix.planes:
            field = self._field(plane, row, column, mask)
            fields[plane.part] = fields["codes"] | field << plane.lowest if plane.lowest else field
        if not self.matrix.is_coded:
            return fields["values"]

        def factor(name: str, sub_name: str) -> Scalar:
            return fields[name] * fields[sub_name].to(F32) if sub_name in fields else fields[name]

        if self.matrix.levels:
            steps = self.k.looked_up([level - self.matrix.zero for level in self.matrix.levels], fields["codes"])
        else:
            zero = fields["zero_point"] + self.matrix.zero if "zero_point" in fields else self.matrix.zero
            steps = (fields["codes"] - zero).to(F32)
        shift = -factor("minimum", "sub_minima") if "minimum" in fields else 0
        return steps.quick_multiply_add(factor("scale", "sub_scales"), shift)


def block_rows(k: Kernel, node: Node, numbers: Operand, weights: Weights, sink: Sink) -> None:
    """The table's rows are the columns of its planes, so that a product with it shares them."""
    count, length = sink.shape
    with k.each(count * length // 4, count * length * 12) as position:
        i, quad = k.coordinates(position, [count, length // 4])
        number = evaluate(k, numbers.element((i,)))
        outside = number.bitcast(U32) >= weights.matrix.planes[0].shape.columns
        k.fail_if(outside, Check(node, NO_SUCH_ROW))
        column, rows = k.bind(outside.select(0, number)), run_from(quad * 4)
        write(k, sink, [(i, row) for row in rows], [weights.weight(row, column) for row in rows])
