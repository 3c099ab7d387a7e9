"""Simplifies a graph for writers and the quantizer, and leaves whole the operators that files have as one."""

import math

import numpy as np

from strop.builder.narrow import narrow_constant, stays_narrow
from strop.formats.common.write.operators import Clip, Layer
from strop.ir.graph import Graph, Value
from strop.ir.structure import without_dead_code
from strop.ir.types import F16, F32, F64, is_float
from strop.ops.base import Composite
from strop.ops.blocks import N_BITS_FORMATS
from strop.ops.composites import Activation, AveragePool, Mean, Random
from strop.ops.decoding import BlockMatMul, BlockRows
from strop.ops.elementwise import Cast, Map
from strop.ops.linear import MatMul
from strop.ops.quantized import Quantize
from strop.ops.reduction import Normalize
from strop.passes import arithmetic, idioms, layout, optimize, packed, products, stored, views
from strop.passes.composites import expand_composites
from strop.passes.engine import Rewriter, RuleSet, rewrite
from strop.passes.matching import broadcasts, under_views, uniform, with_constant

TIDYING = RuleSet(views.MERGING, packed.PACKING)
FUSING = RuleSet(TIDYING)  # for when the layers are in the file's layout
_IDIOMS = RuleSet(TIDYING)
_LAYOUT = RuleSet(TIDYING, arithmetic.IDENTITIES, layout.SINKING, idioms.IDIOMS)
_IDIOMS.on(Quantize)(stored.clip_that_saturation_does)


_WIDENING = RuleSet()


@_WIDENING.on(Cast)
def fold_widening(b: Rewriter, op: Cast, x: Value) -> Value | None:
    """Writers and the quantizer want weights as constants of the type that they are used in."""
    return b.constant(x.data.astype(op.dtype)) if x.data is not None and stays_narrow(op, x) else None


def simplified(graph: Graph, *, keeps_blocks: bool = False) -> Graph:
    """`keeps_blocks`: weights in the block formats of ONNX Runtime's MatMulNBits stay as they are."""

    def keeps(op: Composite, *inputs: Value) -> bool:
        if isinstance(op, BlockMatMul | BlockRows):
            return keeps_blocks and op.format in N_BITS_FORMATS
        return _files_have(op, *inputs)

    if any(narrow_constant(x) for node in graph.walk() for x in node.outputs):
        graph = rewrite(without_dead_code(graph), _WIDENING)
    graph = expand_composites(without_dead_code(graph), keeps)
    return optimize(rewrite(rewrite(graph, _LAYOUT), _IDIOMS))


def _files_have(op: Composite, x: Value, *others: Value) -> bool:
    match op:
        case Activation():
            return x.dtype == F32 and all(_is_constant(slope) and broadcasts(slope.shape, x) for slope in others)
        case AveragePool() | Mean():
            return x.dtype in (F16, F32, F64)
    return isinstance(op, Normalize | Random)


def first_operand_made_by(x: Value, name: str, depth: int = 8) -> Value | None:
    """Follows first operands back to an operator with this name."""
    if x.op and x.op.name == name:
        return x
    return first_operand_made_by(x.operands[0], name, depth - 1) if depth and x.operands else None


def _scalar(x: Value, *functions: str) -> tuple[Value, float] | None:
    found = with_constant(x, *functions)
    return (found[0], float(found[1])) if found and not found[1].ndim else None


@_IDIOMS.on("mul")
def hard_swish(b: Rewriter, op: Map, *factors: Value) -> Value | None:
    """As exporters spell it: x × clip(a × x + c, 0, top), for any top that leaves the bends at ±3."""
    for x, gate in (factors, factors[::-1]):
        gate, scale = _scalar(gate, "mul") or (gate, 1)
        gate, divisor = _scalar(gate, "div") or (gate, 1)
        if x.dtype != F32 or not (top := _scalar(gate, "min")) or not (floor := _scalar(top[0], "max")):
            continue
        if floor[1] == 0 and divisor and (shifted := _scalar(floor[0], "add")):
            y, slope = (shifted[0], 1) if shifted[0] is x else _scalar(shifted[0], "mul") or (gate, 0)
            if y is x and top[1] > 0 and np.allclose([6 * slope, 2 * shifted[1]], top[1], 1e-5, 0):
                return b.add(Activation("hard_swish"), x) * (top[1] * scale / divisor)
    return None


@_IDIOMS.on(Activation)
def one_slope_for_all(b: Rewriter, op: Activation, x: Value, slope: Value | None = None) -> Value | None:
    number = uniform(slope.data) if slope and slope.rank else None
    return None if number is None else b.add(op, x, b.constant(number, x.dtype))


def _is_constant(x: Value) -> bool:
    return x.data is not None or packed.packed(x) is not None


@_IDIOMS.on(MatMul)
def transpose_before_quantized_flatten(b: Rewriter, op: MatMul, x: Value, weights: Value) -> Value | None:
    source, moves = under_views(found[0]) if (found := stored.dequantized(x)) else (x, [])
    real = b.replayed(moves, b.dequantize(source))
    return products.transpose_before_flatten(b, op, real, weights) if moves else None


def _per_channel(b: Rewriter, x: Value, c: Value) -> Value | None:
    """A constant that varies only along the channels of a layer, as a vector."""
    if not isinstance(x.op, Layer) or not is_float(x.dtype) or not b.sole(x) or not _is_constant(c):
        return None
    channels, shape = x.shape[x.op.channel_axis], (1,) * (x.rank - c.rank) + c.shape
    if not broadcasts(c.shape, x) or shape[x.op.channel_axis] != c.size or not isinstance(channels, int):
        return None
    return b.expand(b.reshape(c, [c.size]), [channels])


@FUSING.on("add")
def bias(b: Rewriter, op: Map, *terms: Value) -> Value | None:
    for x, c in (terms, terms[::-1]):
        if isinstance(x.op, Layer) and len(x.operands) == 2 and (vector := _per_channel(b, x, c)):
            return b.again(x, *x.operands, vector)
    return None


@FUSING.on("mul")
def gain(b: Rewriter, op: Map, x: Value, c: Value) -> Value | None:
    if not isinstance(x.op, Layer) or not isinstance(x.op.inner, Normalize) or len(x.operands) != 2:
        return None
    vector = _per_channel(b, x, c) if uniform(x.operands[1].data) == 1 else None
    return vector and b.again(x, x.operands[0], vector)


@FUSING.on("min", "max")
def clip(b: Rewriter, op: Map, x: Value, bound: Value) -> Value | None:
    if x.dtype not in (F16, F32) or bound.data is None or bound.rank or not np.isfinite(bound.data):
        return None
    number = float(bound.data)
    if op.function == "max":
        return b.add(Clip(number, math.inf), x)
    if isinstance(x.op, Clip) and x.op.low <= number <= x.op.high and b.sole(x):
        return b.add(Clip(x.op.low, number), *x.operands)
    return b.add(Clip(-math.inf, number), x)
