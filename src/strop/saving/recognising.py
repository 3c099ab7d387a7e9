"""Finds the compositions that files have as one operator, before `optimize` can rearrange their arithmetic."""

import math

import numpy as np

from strop.formats.writing.composites import Activation, AveragePool, Clip, Layer, Mean, Uniform
from strop.ir.dims import known, product
from strop.ir.graph import Graph, Value
from strop.ir.structure import without_dead_code
from strop.ir.types import F16, F32, U64, is_float
from strop.ops.elementwise import Cast, Map, Where
from strop.ops.linear import MatMul
from strop.ops.movement import Reshape
from strop.ops.quantized import Quantize
from strop.ops.reduction import Normalize, Reduce
from strop.ops.spatial import Pool
from strop.passes import arithmetic, idioms, layout, optimize, packed, products, stored, views
from strop.passes.engine import Rewriter, RuleSet, rewrite
from strop.passes.matching import broadcasts, operands_of, under_views, uniform, with_constant

TIDYING = RuleSet(views.MERGING, packed.PACKING)
FUSING = RuleSet(TIDYING)  # for when the layers are in the file's layout
_RANDOM, _RECOGNISING = RuleSet(), RuleSet(TIDYING)
_LAYOUT = RuleSet(TIDYING, arithmetic.IDENTITIES, layout.SINKING, idioms.IDIOMS)
_LAST_MIXER = 0x94D049BB133111EB  # of the builder's random bits

_RECOGNISING.on(Quantize)(stored.clip_that_saturation_does)


def simplified(graph: Graph) -> Graph:
    graph = without_dead_code(graph)
    if any(variable.initial is None for variable in graph.variables):
        graph = rewrite(graph, _RANDOM)
    return recognised(graph)


def recognised(graph: Graph) -> Graph:
    return optimize(rewrite(rewrite(graph, _LAYOUT), _RECOGNISING))


@_RANDOM.on(Cast)
def random_integers(b: Rewriter, op: Cast, x: Value) -> Value | None:
    if x.dtype != U64 or not (shifted := with_constant(x, "shift_right")) or not operands_of(shifted[0], "xor"):
        return None
    if not (mixed := with_constant(shifted[0].operands[0], "mul")) or mixed[1] != _LAST_MIXER:
        return None
    return b.cast(b.add(Uniform(), x) * 2.0 ** (64 - int(shifted[1])), op.dtype)


def first_operand_made_by(x: Value, name: str, depth: int = 8) -> Value | None:
    """Follows first operands back to an operator with this name."""
    if x.op and x.op.name == name:
        return x
    return first_operand_made_by(x.operands[0], name, depth - 1) if depth and x.operands else None


def _scalar(x: Value, *functions: str) -> tuple[Value, float] | None:
    found = with_constant(x, *functions)
    return (found[0], float(found[1])) if found and not found[1].ndim else None


@_RECOGNISING.on("mul")
def hard_swish(b: Rewriter, op: Map, *factors: Value) -> Value | None:
    """x × clip(a × x + c, 0, top), for any top that leaves the bends at ±3."""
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


@_RECOGNISING.on(Where)
def bent_at_zero(b: Rewriter, op: Where, condition: Value, below: Value, x: Value) -> Value | None:
    if x.dtype != F32 or _scalar(condition, "less") != (x, 0):
        return None
    if operands_of(below, "expm1") == (x,):
        return b.add(Activation("elu"), x)
    match operands_of(below, "mul"):
        case (y, slope) if y is x and broadcasts(slope.shape, x) and _is_constant(slope):
            return b.add(Activation("leaky_relu"), x, slope)
    return None


def _is_constant(x: Value) -> bool:
    return x.data is not None or packed.packed(x) is not None


def mean(b: Rewriter, x: Value, axes: tuple[int, ...]) -> Value:
    return b.add(Mean("mean", axes), x)


@_RECOGNISING.on("div")
def mean_of_axes(b: Rewriter, op: Map, total: Value, count: Value) -> Value | None:
    summed = total.operands[0] if isinstance(total.op, Reshape) else total
    if not isinstance(summed.op, Reduce) or summed.op.combine != "add" or not is_float(total.dtype):
        return None
    (x,), axes = summed.operands, summed.op.axes
    if count is not b.tensor(product(x.shape[axis] for axis in axes), x.dtype):
        return None
    return b.reshape(mean(b, x, axes), total.shape)


@_RECOGNISING.on("mul")
def average_pool(b: Rewriter, op: Map, total: Value, share: Value) -> Value | None:
    if not isinstance(pool := total.op, Pool) or pool.combine != "add" or share.data is None or total.dtype != F32:
        return None
    (x,), windows = total.operands, pool.windows
    if not broadcasts(share.shape, total):
        return None
    if np.allclose(share.data * math.prod(w.size for w in windows), 1, 1e-6, 0):
        if all(w.size == n and w.count(n) == 1 and not w.before for w, n in zip(windows, x.shape[1:], strict=False)):
            return mean(b, x, tuple(range(1, x.rank - 1)))
        return b.add(AveragePool(windows, counts_padding=True), x)
    if not (lengths := known(x.shape[1:-1])) or next(pool.dims(), None) is not None:
        return None
    inside = pool.evaluate(np.ones((1, *lengths, 1), F32))
    return (
        b.add(AveragePool(windows, counts_padding=False), x) if np.allclose(share.data * inside, 1, 1e-6, 0) else None
    )


@_RECOGNISING.on(MatMul)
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
