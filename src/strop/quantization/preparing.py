"""The float graph that the quantizer works on."""

from strop.formats.common.simplify import simplified
from strop.formats.common.write import decompositions
from strop.ir.graph import Graph, Value
from strop.ir.structure import without_dead_code
from strop.ir.types import F32, is_float
from strop.ops.base import Op
from strop.ops.elementwise import Bitcast, Cast
from strop.ops.foreign import Callback
from strop.ops.linear import MatMul
from strop.passes.engine import Rewriter, RuleSet, rewrite

_PLAIN = RuleSet()


def prepared(graph: Graph) -> Graph:
    """Norms are folded into weights. Means and activations that files have whole are one node each."""
    return simplified(rewrite(without_dead_code(graph), _PLAIN))


def _is_half(x: Value) -> bool:
    return is_float(x.dtype) and x.dtype.itemsize == 2


@_PLAIN.on(Op)
def half_as_float32(b: Rewriter, op: Op, *inputs: Value) -> Value | None:
    """Only float32 can be quantized, and rounding to halves between the layers would serve nothing."""
    if op == Cast(F32) and _is_half(inputs[0]) and isinstance(inputs[0].op, Cast):
        return source if (source := inputs[0].operands[0]).dtype == F32 else None
    if isinstance(op, Cast | Bitcast | Callback) or not any(map(_is_half, inputs)):
        return None
    return decompositions.widened(b, op, inputs, [F32])


@_PLAIN.on(MatMul)
def weights_to_the_right(b: Rewriter, op: MatMul, weights: Value, x: Value) -> Value | None:
    if weights.data is None or weights.rank != 2 or x.data is not None or weights.dtype != F32:
        return None
    return b.move_axis(b.matmul(b.move_axis(x, -1, -2), b.transpose(weights, (1, 0))), -1, -2)
