"""Large matrices of 16-bit floats or small integers stay narrow when they are widened: the Cast is not folded.

A product reads such weights as they are, so no copy of two or four times their size is ever made. Any other operator
on constants folds as if the Cast had been.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from strop.builder.weights import folded_from
from strop.ir import dims
from strop.ir.graph import Operation, Value
from strop.ir.types import F32, I8, I16, I32, U8, integer_range, is_half
from strop.ops.base import Op
from strop.ops.elementwise import Cast, Map
from strop.ops.movement import View

if TYPE_CHECKING:
    from strop.builder.core import GraphBuilder

_FEWEST = 1 << 18  # elements


def stays_narrow(op: Operation | None, x: Value) -> bool:
    if type(op) is not Cast or x.data is None or x.rank != 2 or not dims.at_least(x.size, _FEWEST):
        return False
    return op.dtype == F32 if is_half(x.dtype) else op.dtype == I32 and x.dtype in (I8, U8, I16)


def narrow_constant(x: Value) -> Value | None:
    """The constant of which x is the widened form."""
    return x.operands[0] if x.node and x.operands and stays_narrow(x.op, x.operands[0]) else None


def widened_constant(b: GraphBuilder, x: Value) -> Value:
    """x as a constant of its own type, if it has stayed narrow."""
    stored = narrow_constant(x)
    if stored is None or stored.data is None:
        return x
    return folded_from(b, b.constant(stored.data.astype(x.dtype)), Cast(x.dtype), (stored,))


def folded(b: GraphBuilder, op: Op, inputs: tuple[Value, ...]) -> tuple[Value, ...] | None:
    """The operator's results, if its inputs are constants of which some have stayed narrow."""
    stored = [narrow_constant(x) for x in inputs]
    if op.binds or op.graphs or not any(stored):
        return None
    if any(x.data is None and not narrow for x, narrow in zip(inputs, stored, strict=True)):
        return None
    if stored[0] and isinstance(op, View):
        return (b.add(Cast(inputs[0].dtype), b.add(op, stored[0])),)
    if op == Map("sub") and inputs[1].data is not None and inputs[1].rank < 2 and not inputs[1].data.any():
        return inputs[:1]  # a zero point of zero
    return tuple(_narrowed(b, x) for x in b.emit(op, [widened_constant(b, x) for x in inputs]))


def _narrowed(b: GraphBuilder, x: Value) -> Value:
    """Integers less their zero point are still small."""
    if x.data is not None and x.dtype == I32 and x.rank == 2 and x.data.size >= _FEWEST:
        for dtype in (I8, I16):
            low, high = integer_range(dtype)
            if low <= x.data.min() and x.data.max() <= high:
                return b.add(Cast(I32), b.constant(x.data.astype(dtype)))
    return x
