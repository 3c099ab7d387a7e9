"""When float arithmetic may be rearranged. Every rule that changes a rounding must pass the three tests here.

1. Nothing downstream magnifies a last bit (`exact_nodes`). floor(41 / 41) is 1, but floor(41 × (1 / 41)) is 0. And
   log(1 − x + 1e-9) is finite at x = 1, but log((1 + 1e-9) − x) is not.
2. Constants are regrouped only on a value that has a rounding error of its own already (`is_inexact`), such as a
   layer's result. An input is exact, and (x − 50000) × 100 has digits that x × 100 − 5000000 has lost.
3. A merged constant stands for both of its parts (`merged_scale`, `merged_shift`).

Folding a scale into a layer's weights needs only the first and the last: it cancels nothing.
"""

import math

import numpy as np

from strop.ir.graph import Graph, Node, Value
from strop.ir.types import F64, Array, is_float
from strop.ops.attention import Attention
from strop.ops.control import If, Loop
from strop.ops.elementwise import Bitcast, Cast, Map, TolerantMap, Where
from strop.ops.movement import Concat, View
from strop.ops.quantized import Quantize
from strop.ops.reduction import Normalize, Reduce, Softmax
from strop.ops.spatial import Pool, Resize
from strop.passes.matching import PRODUCTS, function_of, uniform

JUMPING = {"floor", "ceil", "round", "sign", "floor_div", "rem", "mod", "equal", "less", "less_equal"}
_POLES = {"log": 0, "log1p": -1, "sqrt": 0, "pow": 0, "acosh": 1}  # where each function's domain ends
_STEEP = {"asin", "acos", "atanh", "atan2", "sin", "cos", "tan"}  # at ±1, at 0, or for large angles
_UNORDERED_SUMS = (*PRODUCTS, Attention, Normalize, Softmax)  # their last bits are the kernel's choice anyway
_MUL, _DIV = Map("mul"), Map("div")

_SAFE_DISTANCE = 0.1  # from a pole
_LARGEST_GAIN = 1e6  # a larger factor makes a whole number of a rounding error
_LARGEST_SCALE = 1e12  # beyond it lie the stand-ins for infinity in masks, which must not meet
_LARGEST_SHIFT = 1e3  # a larger one would cancel too many digits of a result near 1


def exact_nodes(graph: Graph, exact_results: bool) -> set[Node]:
    """The nodes that must round as written, because they lead to a jump or to a steep part of a function."""
    before_jump = set(graph.sinks if exact_results else ())
    before_slope: set[Value] = set()
    nodes: set[Node] = set()
    kinks = kinks_of(graph)
    for node in reversed(graph.nodes):
        inputs = [] if isinstance(node.op, _UNORDERED_SUMS) else [x for x in node.inputs if is_float(x.dtype)]
        if not before_jump.isdisjoint(node.outputs) or (_jumps(node) and node not in kinks):
            nodes.add(node)
            before_jump.update(inputs)
        elif not before_slope.isdisjoint(node.outputs):
            nodes.add(node)
            if not (isinstance(node.op, Reduce | Pool) and node.op.combine == "add"):
                before_slope.update(inputs)
        before_slope.update(_magnified(node))
    return nodes


def kinks_of(graph: Graph) -> set[Node | None]:
    """Comparisons with zero whose two outcomes meet there, as in a leaky ReLU or an ELU."""

    def is_kink(condition: Value, *arms: Value) -> bool:
        compared = condition.operands
        return any(x in arms for x in compared) and any(x.data is not None and not x.data.any() for x in compared)

    return {node.inputs[0].node for node in graph.nodes if isinstance(node.op, Where) and is_kink(*node.inputs)}


def _jumps(node: Node) -> bool:
    match node.op:
        case TolerantMap():
            return False
        case Map(function):
            return function in JUMPING and is_float(node.inputs[0].dtype)
        case Cast(dtype) | Bitcast(dtype):
            return not is_float(dtype) and is_float(node.inputs[0].dtype)
        case If() | Loop():
            return any(exact_nodes(graph, False) for graph in node.op.graphs.values())
    return isinstance(node.op, Quantize)


def _magnified(node: Node) -> tuple[Value, ...]:
    """The inputs in which a tiny error can make a large one in the result."""
    if type(node.op) is not Map or not is_float(node.inputs[0].dtype):
        return ()
    function, first, last = node.op.function, node.inputs[0], node.inputs[-1]
    if function == "pow" and uniform(last.data) in (1, 2, 3, 4):
        return ()
    if function in _POLES:
        return (first,) if _least(first) < _POLES[function] + _SAFE_DISTANCE else ()
    if function in _STEEP or amplifies(node):
        return node.inputs
    return (last,) if function == "div" and _least(last) < _SAFE_DISTANCE else ()


def amplifies(node: Node) -> bool:
    """Whether the node multiplies by a very large constant, or divides by a very small one."""
    if node.op == _MUL:
        return any(x.data is not None and not _within(x.data, _LARGEST_GAIN) for x in node.inputs)
    divisor = node.inputs[1].data if node.op == _DIV else None
    return divisor is not None and float(np.abs(divisor).min(initial=1)) * _LARGEST_GAIN < 1


def _least(x: Value, depth: int = 6) -> float:
    """A lower bound on the elements."""
    if x.data is not None:
        return float(x.data.min()) if x.data.size else math.inf
    function = function_of(x)
    if function in ("exp", "abs", "sqrt", "sigmoid") or (function == "mul" and x.operands[0] is x.operands[1]):
        return 0
    if depth and (function in ("add", "max") or isinstance(x.op, View)):
        bounds = [_least(operand, depth - 1) for operand in x.operands]
        return sum(bounds) if function == "add" else max(bounds)
    return -math.inf


def is_inexact(x: Value, depth: int = 8) -> bool:
    """Whether x derives from a sum whose order is the kernel's choice."""
    if isinstance(x.op, _UNORDERED_SUMS):
        return True
    passes_on = isinstance(x.op, Map | Where | View | Concat | Pool | Resize) and is_float(x.dtype)
    return passes_on and depth > 0 and any(is_inexact(operand, depth - 1) for operand in x.operands)


def _within(array: Array, limit: float) -> bool:
    """Also false for NaN."""
    return float(np.abs(array).max(initial=0)) <= limit


def is_moderate_scale(scale: Array) -> bool:
    """Single channels may be all but switched off, as pruning leaves them."""
    return _within(scale, _LARGEST_SCALE) and not _within(scale, 1 / _LARGEST_SCALE)


def is_moderate_shift(shift: Array) -> bool:
    return _within(shift, _LARGEST_SHIFT)


def merged_scale(a: Array, b: Array) -> Array | None:
    return np.asarray(a * b) if is_moderate_scale(a) and is_moderate_scale(b) else None


def merged_shift(a: Array, b: Array) -> Array | None:
    """None if the sum would swallow a scalar: that is a guard, whereas a bias may well be negligible."""
    total = np.asarray(a + b)
    for term, other in ((a, b), (b, a)):
        if term.size == 1 and not np.allclose(total.astype(F64) - other, term, rtol=1e-2, atol=0):
            return None
    return total if is_moderate_shift(a) and is_moderate_shift(b) else None


def reciprocal(divisor: Array, x: Value) -> Array | None:
    """The factor that may replace a division of x. The top of a range, such as x = 255 in x / 255, must stay 1."""
    factor = np.asarray(1 / divisor)
    if not is_moderate_scale(factor):
        return None
    is_power_of_two = (np.abs(np.frexp(divisor)[0]) == 0.5).all()
    return factor if is_power_of_two or (is_inexact(x) and (divisor.size > 1 or divisor * factor == 1)) else None
