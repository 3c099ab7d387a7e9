"""The float graph that the quantizer works on."""

import numpy as np

from strop.formats.common.simplify import simplified
from strop.ir.graph import Graph, Value
from strop.ir.structure import without_dead_code
from strop.ir.types import F32
from strop.ops.composites import Activation
from strop.ops.elementwise import Map
from strop.ops.linear import MatMul
from strop.passes import halves
from strop.passes.engine import Rewriter, RuleSet, rewrite
from strop.passes.matching import with_constant

_PLAIN = RuleSet(halves.DROPPING)  # only float32 can be quantized
_FACTORS = RuleSet()


def prepared(graph: Graph) -> Graph:
    """Norms are folded into weights. Means and activations that files have whole are one node each."""
    return rewrite(simplified(rewrite(without_dead_code(graph), _PLAIN), keeps_blocks=True), _FACTORS)


@_PLAIN.on(MatMul)
def weights_to_the_right(b: Rewriter, op: MatMul, weights: Value, x: Value) -> Value | None:
    if weights.data is None or weights.rank != 2 or x.data is not None or weights.dtype != F32:
        return None
    return b.move_axis(b.matmul(b.move_axis(x, -1, -2), b.transpose(weights, (1, 0))), -1, -2)


@_FACTORS.on("mul", "div")
def one_factor_after_an_activation(b: Rewriter, op: Map, x: Value, c: Value) -> Value | None:
    """Exporters spell hard swish with a division, and some models scale it again. Each step would be rounded."""
    y, factor = with_constant(x, "mul") or (x, np.float32(1))
    if not isinstance(y.op, Activation) or c.data is None or (y is x and op.function == "mul") or not c.data.all():
        return None
    product = factor * c.data if op.function == "mul" else factor / c.data
    return y if product.shape == () and product == 1 else y * product
