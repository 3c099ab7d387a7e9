"""Rules that bare the causal mask of an OpenVINO export, so that its attention is seen to be plain."""

from strop.builder.symbolic import content
from strop.ir import dims
from strop.ir.dims import Dim
from strop.ir.graph import Value
from strop.ir.types import I32, I64
from strop.ops.attention import Attention
from strop.ops.elementwise import Cast, Map, Where
from strop.ops.movement import Reshape, View
from strop.ops.sizes import Iota
from strop.passes.engine import Rewriter, RuleSet
from strop.passes.masks import number_in, without_windows

BARING = RuleSet()

_LOWEST_HALF = -65504.0


def _range(x: Value) -> tuple[Dim, Dim] | None:
    """The least and the greatest element of a size, or of the positions along an axis."""
    while x.dtype in (I32, I64):
        if (elements := content(x)) is not None and elements.size == 1:
            return elements.item(), elements.item()
        if isinstance(x.op, Iota):
            return 0, x.op.size - 1
        if not isinstance(x.op, View | Cast):
            break
        (x,) = x.operands
    return None


@BARING.on("less", "less_equal")
def always_true(b: Rewriter, op: Map, x: Value, y: Value) -> Value | None:
    """OpenVINO's Gather tests whether its indices are in range."""
    lower, upper = _range(x), _range(y)
    if lower and upper and dims.at_least(upper[0], lower[1] + (op.function == "less")):
        return b.full(b.broadcast_shape(x.shape, y.shape), True)
    return None


@BARING.on(Attention)
def finite_mask(b: Rewriter, op: Attention, q: Value, k: Value, v: Value, offset: Value, *masks: Value) -> Value | None:
    """optimum-intel hides with float16's lowest number. Feeding in pieces relies on such a key having no weight."""
    if op.has_sink or len(masks) != 1:
        return None
    (mask,) = masks
    chosen = mask.operands[0] if isinstance(mask.op, Reshape) else mask
    if not isinstance(chosen.op, Where):
        return None
    visible, shown, hidden = chosen.operands
    if visible.shape != chosen.shape or number_in(shown) != 0 or not (number_in(hidden) or 0) <= _LOWEST_HALF:
        return None
    y = without_windows(b, op, q, k, v, offset, b.reshape(visible, mask.shape))
    return y if y and isinstance(y.op, Attention) and y.op.ahead == 0 and len(y.operands) == 4 else None
