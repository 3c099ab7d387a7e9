"""Quantized constants. Views fold into them, so that weights can stay packed until a kernel reads them."""

import numpy as np

from strop.builder.narrow import narrow_constant
from strop.ir.axes import refine
from strop.ir.dims import Shape, known
from strop.ir.graph import Value
from strop.ir.types import Array, Quantization
from strop.ops.base import Op
from strop.ops.indexing import Gather
from strop.ops.movement import Reshape, Slice, Transpose
from strop.ops.quantized import Dequantize
from strop.passes.engine import Rewriter, RuleSet

PACKING = RuleSet()


def packed(x: Value) -> tuple[Array, Quantization] | None:
    """The integers and the quantization of a dequantized constant."""
    match x:
        case Value(op=Dequantize(quantization), operands=[Value(data=np.ndarray() as stored)]):
            return stored, quantization
    return None


def _reshaped_quantization(q: Quantization, before: Shape, after: Shape) -> Quantization | None:
    assert q.axis is not None
    if not (fine := refine(before, after)):
        return None
    run = fine.before[q.axis]
    axis = next((axis for axis, merged in enumerate(fine.after) if run and set(run) <= set(merged)), None)
    if axis is None or (q.block and fine.after[axis] != run):
        return None
    if q.block:
        shape = known(q.scale.shape[q.axis] if i == axis else size for i, size in enumerate(after))
        assert shape
        return Quantization(q.scale.reshape(shape), q.zero_point.reshape(shape), axis, q.block, q.levels)
    merged = known(fine.sizes[i] for i in fine.after[axis])
    assert merged
    own = [size if i in run else 1 for i, size in zip(fine.after[axis], merged, strict=True)]
    scale, zero_point = (np.broadcast_to(x.reshape(own), merged).ravel() for x in (q.scale, q.zero_point))
    return Quantization(scale, zero_point, axis)


def _sliced_quantization(q: Quantization, op: Slice) -> Quantization | None:
    assert q.axis is not None
    if q.block:
        return None
    along = Slice(*((part[q.axis],) for part in (op.starts, op.steps, op.shape)))
    return Quantization.of(along.evaluate(q.scale), along.evaluate(q.zero_point), q.axis)


@PACKING.on(Gather)
def gather_before_widening(b: Rewriter, op: Gather, table: Value, indices: Value) -> Value | None:
    return b.cast(b.add(op, stored, indices), table.dtype) if (stored := narrow_constant(table)) else None


@PACKING.on(Reshape, Transpose, Slice)
def view_of_packed(b: Rewriter, op: Op, x: Value) -> Value | None:
    if not (found := packed(x)) or next(op.dims(), None) is not None:
        return None
    stored, q = found
    moved: Quantization | None = q
    if q.axis is not None:
        match op:
            case Transpose(order):
                moved = q.transposed(order)
            case Reshape(shape):
                moved = _reshaped_quantization(q, x.shape, shape)
            case Slice():
                moved = _sliced_quantization(q, op)
    return None if moved is None else b.dequantize(b.constant(op.evaluate(stored), quantization=moved))
