"""The float graph that the quantizer works on."""

from strop.formats.common.simplify import simplified
from strop.ir.graph import Graph, Value
from strop.ir.structure import without_dead_code
from strop.ir.types import F32
from strop.ops.linear import MatMul
from strop.passes import halves
from strop.passes.engine import Rewriter, RuleSet, rewrite

_PLAIN = RuleSet(halves.DROPPING)  # only float32 can be quantized


def prepared(graph: Graph) -> Graph:
    """Norms are folded into weights. Means and activations that files have whole are one node each."""
    return simplified(rewrite(without_dead_code(graph), _PLAIN), keeps_blocks=True)


@_PLAIN.on(MatMul)
def weights_to_the_right(b: Rewriter, op: MatMul, weights: Value, x: Value) -> Value | None:
    if weights.data is None or weights.rank != 2 or x.data is not None or weights.dtype != F32:
        return None
    return b.move_axis(b.matmul(b.move_axis(x, -1, -2), b.transpose(weights, (1, 0))), -1, -2)
