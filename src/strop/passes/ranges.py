"""What is known about the integers of a tensor, for back ends that multiply narrow ones faster."""

from strop.ir.graph import Value
from strop.ir.types import I32, DType, integer_range, is_integer
from strop.ops.elementwise import Cast, Map
from strop.ops.movement import Pad, View
from strop.ops.quantized import Reinterpret, Steps
from strop.passes.engine import Rewriter


def range_of(x: Value, depth: int = 8) -> tuple[int, int]:
    """Bounds on the elements of an integer tensor."""
    low, high = own = integer_range(x.dtype)
    if x.data is not None and x.size:
        return int(x.data.min()), int(x.data.max())
    if isinstance(x.op, Steps):
        return x.op.low, x.op.high
    if not depth or not x.operands or not all(is_integer(operand.dtype) for operand in x.operands):
        return own
    parts = [range_of(operand, depth - 1) for operand in x.operands]
    match x.op:
        case Cast() | View() | Reinterpret() | Pad():
            low, high = min(part[0] for part in parts), max(part[1] for part in parts)
        case Map(function="add"):
            low, high = parts[0][0] + parts[1][0], parts[0][1] + parts[1][1]
        case Map(function="sub"):
            low, high = parts[0][0] - parts[1][1], parts[0][1] - parts[1][0]
    return (low, high) if own[0] <= low and high <= own[1] else own


def fits(x: Value, dtype: DType) -> bool:
    (low, high), (least, most) = range_of(x), integer_range(dtype)
    return least <= low and high <= most


def stored_and_zero(b: Rewriter, x: Value) -> tuple[Value, Value] | None:
    """For `cast(stored, int32) − zero`, with 8-bit `stored`."""
    zero = b.constant(0, I32)
    if x.op == Map("sub"):
        x, zero = x.operands
    elif x.op == Map("add") and x.operands[1].data is not None:
        x, zero = x.operands[0], -x.operands[1]
    if isinstance(x.op, Cast) and x.operands[0].dtype.name in ("int8", "uint8") and fits(zero, x.operands[0].dtype):
        return x.operands[0], zero
    return None
