"""16-bit floats are computed in float32, and stay so from one operator to the next.

Only a model's own Cast, an output and stored state round. So x² may pass 65,504 on its way into a norm.

Each operator becomes its float32 form and a *nominal* cast, which gives the result its declared type. The next
operator reads what lies before that cast, and the casts that nobody reads are dead code.
"""

from strop.ir.graph import Value
from strop.ir.types import F32, is_half
from strop.ops.base import Op, Rules
from strop.ops.elementwise import Bitcast, Cast
from strop.ops.foreign import Callback
from strop.ops.interpreter import infer
from strop.passes.engine import Rewriter, RuleSet
from strop.passes.lowering import in_wider_type

WIDENING = RuleSet()
DROPPING = RuleSet()  # for the quantizer, where even the model's own rounding between layers would serve nothing


def _unrounded(x: Value) -> Value | None:
    return x.operands[0] if isinstance(x.op, Cast) and x.op.nominal else None


@WIDENING.on(Op)
def in_float32(b: Rewriter, op: Op, *inputs: Value) -> Value | None:
    halves = [x for x in inputs if is_half(x.dtype)]
    if not halves or isinstance(op, Bitcast | Callback):
        return None
    if (op.moves or isinstance(op, Cast)) and not any(map(_unrounded, halves)):
        return None  # there are no digits to lose, and the narrow type moves faster
    (wanted,) = infer(op, Rules(), (x.type for x in inputs))
    wide = [_unrounded(x) or b.cast(x, F32) if x in halves else x for x in inputs]
    if op == Cast(F32):
        return wide[0]
    result = b.add(op, *wide)
    return result if result.dtype == wanted.dtype else b.restore_type(result, wanted.dtype)


@DROPPING.on(Op)
def without_halves(b: Rewriter, op: Op, *inputs: Value) -> Value | None:
    """Unlike `in_float32`, it also widens what only moves elements, and undoes any cast from float32."""
    if op == Cast(F32) and is_half(inputs[0].dtype) and isinstance(inputs[0].op, Cast):
        return source if (source := inputs[0].operands[0]).dtype == F32 else None
    if isinstance(op, Cast | Bitcast | Callback) or not any(is_half(x.dtype) for x in inputs):
        return None
    return in_wider_type(b, op, inputs, [F32])
