"""Rewrites a graph before it is differentiated, so that its gradient is cheap and has no false kinks."""

from strop.builder import GraphBuilder
from strop.ir.dims import typical
from strop.ir.graph import Graph, Value
from strop.ir.structure import without_dead_code
from strop.ir.types import is_half
from strop.ops.base import Composite
from strop.ops.composites import Mean
from strop.ops.decoding import BlockMatMul
from strop.ops.elementwise import Map
from strop.ops.selection import Find, FirstEqual, SelectBoxes, TruePositions
from strop.passes import halves, optimize, recognise_attention
from strop.passes.composites import expand_composites
from strop.passes.engine import Rewriter, RuleSet, rewrite
from strop.passes.gradients.engine import rule_for
from strop.passes.matching import PRODUCTS, broadcasts, operands_of, uniform

_SMOOTHING, _FOLDING = RuleSet(), RuleSet()
_WITHOUT_GRADIENT = (BlockMatMul, Find, FirstEqual, SelectBoxes, TruePositions)


def prepared(graph: Graph) -> Graph:
    """The graph in operators that have rules. 16-bit floats are widened, since gradients would vanish in them."""

    def keeps(op: Composite, *inputs: Value) -> bool:
        return isinstance(op, _WITHOUT_GRADIENT) or (rule_for(op) is not None and not isinstance(op, Mean))

    graph = expand_composites(without_dead_code(graph), keeps)
    if any(is_half(x.dtype) for node in graph.walk() for x in node.inputs):
        graph = rewrite(graph, halves.DROPPING)
    return rewrite(optimize(recognise_attention(rewrite(graph, _SMOOTHING))), _FOLDING)


def _inside(x: Value, *functions: str) -> Value | None:
    for function in functions:
        if not (operands := operands_of(x, function)):
            return None
        x = operands[0]
    return x


def softplus(b: GraphBuilder, x: Value) -> Value:
    """log(1 + eˣ). Both halves turn at the same comparison, so the slope at zero is the true ½."""
    negative = x < 0
    return b.where(negative, 0, x) + b.map("log1p", b.map("exp", b.where(negative, x, -x)))


@_SMOOTHING.on("add")
def smooth_softplus(b: Rewriter, op: Map, ramp: Value, rest: Value) -> Value | None:
    """As the builder spells it, max(x, 0) and |x| would each have a slope of 0 at zero."""
    match operands_of(ramp, "max"):
        case (x, zero) if uniform(zero.data) == 0 and x is _inside(rest, "log1p", "exp", "neg", "abs"):
            return softplus(b, x) if x.shape == ramp.shape else None
    return None


def _is_per_channel(c: Value, x: Value) -> bool:
    return broadcasts(c.shape, x) and c.shape[-1:] in ((), (c.size,)) and c.size != x.size


@_FOLDING.on("mul")
def scale_into_weights(b: Rewriter, op: Map, x: Value, scale: Value) -> Value | None:
    """A batch norm's scale joins weights that are computed anyway. Its gradient then comes from theirs, and the
    layer's result need not be kept for it."""
    if not _is_per_channel(scale, x) or b.exact:
        return None
    layer, shifts = x, list[Value]()
    while (terms := operands_of(layer, "add")) and _is_per_channel(terms[1], layer) and terms[0].shape == x.shape:
        layer, shifts = terms[0], [*shifts, terms[1]]
    if not isinstance(layer.op, PRODUCTS) or not b.sole(layer):
        return None
    image, weights = layer.operands
    if not _is_trained(weights) or typical(weights.size) > typical(x.size):
        return None
    y = b.again(layer, image, weights * b.reshape(scale, [scale.size]))
    return y + sum(shifts[1:], shifts[0]) * scale if shifts else y


def _is_trained(weights: Value) -> bool:
    return weights.node is None and weights.data is None


@_FOLDING.on("add")
def joined_shifts(b: Rewriter, op: Map, x: Value, shift: Value) -> Value | None:
    match operands_of(x, "add"):
        case (y, first) if isinstance(y.op, PRODUCTS) and _is_per_channel(first, y) and _is_per_channel(shift, y):
            return y + (first + shift) if b.sole(x) and not b.exact else None
    return None
