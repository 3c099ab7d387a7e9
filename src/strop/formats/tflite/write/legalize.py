"""Brings a graph into the operators, ranks and types that LiteRT has kernels for. Circle takes the same."""

from dataclasses import replace

from strop.builder.quantized import hybrid
from strop.formats.common.simplify import FUSING, TIDYING, first_operand_made_by, simplified
from strop.formats.common.write import decompositions
from strop.formats.common.write.functions import DECOMPOSITIONS
from strop.formats.common.write.operators import Layer, Segments
from strop.formats.tflite.write.high_ranks import HIGH_RANKS
from strop.formats.tflite.write.kernels import types_of
from strop.formats.tflite.write.layers import is_depthwise, is_same
from strop.ir.dims import MAX_SIZE, product
from strop.ir.graph import Graph, Value
from strop.ir.structure import without_dead_code
from strop.ir.types import F32, F64, I8, I16, I32, I64, U8, Quantization, category, is_float, is_integer
from strop.ops.base import Op
from strop.ops.composites import AveragePool
from strop.ops.elementwise import Cast, Map
from strop.ops.foreign import Callback
from strop.ops.indexing import Gather, GatherElements, GatherND, ScatterND
from strop.ops.linear import MatMul
from strop.ops.movement import Pad
from strop.ops.ordering import TopK
from strop.ops.quantized import Dequantize, Quantize
from strop.ops.reduction import ArgReduce, Cumulate, Normalize, Reduce, Softmax
from strop.ops.sizes import Dims, Iota
from strop.ops.spatial import Conv, ConvTranspose, Pool, Resize, Window
from strop.passes import hoisting, lowering, views
from strop.passes.engine import Rewriter, RuleSet, rewrite
from strop.passes.matching import PRODUCTS, function_of, uniform
from strop.passes.packed import PACKING, packed
from strop.passes.transposed import transposed_convolution

_HYBRID = RuleSet(PACKING)  # first, while the arithmetic is still as the reader built it
_LAYERS = RuleSet(TIDYING, views.SETTLING, hoisting.HOISTING, decompositions.COMMON)
_DECOMPOSING = RuleSet(TIDYING, views.SETTLING, decompositions.COMMON)

_BITWISE = ("and", "or", "xor", "not")
_UNROUNDED = ("floor", "ceil", "round", "abs", "neg", "sign", "min", "max", "equal", "less", "less_equal")


def legalized(graph: Graph) -> Graph:
    graph = simplified(rewrite(without_dead_code(graph), _HYBRID))
    for rules in (_LAYERS, _DECOMPOSING, FUSING, HIGH_RANKS):
        graph = rewrite(graph, rules)
    return graph


@_LAYERS.on(*PRODUCTS)
def product_of_other_types(b: Rewriter, op: Op, x: Value, weights: Value) -> Value | None:
    if is_integer(x.dtype):
        return decompositions.product_in_floats(b, op, x, weights)
    return lowering.in_wider_type(b, op, [x, weights], [F32])


@_LAYERS.on(Conv, ConvTranspose, Pool)
def line_as_image(b: Rewriter, op: Conv | ConvTranspose | Pool, x: Value, *w: Value) -> Value | None:
    if len(op.windows) > 1:
        return None
    op = replace(op, windows=(Window(1), *op.windows))
    op = replace(op, uncounted=((0, 0), *op.uncounted)) if isinstance(op, AveragePool) else op
    y = b.add(op, b.unsqueeze(x, 1), *(b.unsqueeze(v, 0) for v in w))
    return b.squeeze(y, 1)


@_LAYERS.on(Pool)
def pool(b: Rewriter, op: Pool, x: Value) -> Value | None:
    if x.dtype != F32 or len(op.windows) > 2 or any(w.dilation > 1 for w in op.windows):
        return op.expand(b, x) if isinstance(op, AveragePool) else lowering.pool_by_slices(b, op, x)
    if op.combine == "add":
        return decompositions.sum_by_average(b, op, x)
    return other_padding(b, op, x)


@_LAYERS.on(Conv)
def other_padding(b: Rewriter, op: Conv | Pool, x: Value, *weights: Value) -> Value | None:
    counted = isinstance(op, AveragePool) and not op.counts_no_padding
    if not any(w.before or w.after for w in op.windows) or (is_same(op.windows, x.shape[1:-1]) and not counted):
        return None
    return decompositions.padded_first(b, op, x, *weights)


@_LAYERS.on(Conv)
def groups_of_a_volume(b: Rewriter, op: Conv, x: Value, weights: Value) -> Value | None:
    if len(op.windows) < 3 or op.groups == 1:
        return None
    parts = zip(b.split(x, op.groups, -1), b.split(weights, op.groups, -1), strict=True)
    return b.concat([b.convolve(*part, op.windows) for part in parts], -1)


@_LAYERS.on(ConvTranspose)
def transposed_as_ordinary(b: Rewriter, op: ConvTranspose, x: Value, weights: Value) -> Value | None:
    plain = len(op.windows) == 2 and op.groups == 1 and all(w.dilation == 1 for w in op.windows)
    return None if plain else transposed_convolution(b, op, x, weights)


def as_layer(b: Rewriter, op: Op, x: Value, weights: Value) -> tuple[Layer, Value] | None:
    """The layer, and its weights in the file's order."""
    match op:
        case MatMul() if weights.rank == 2 and (weights.data is not None or packed(weights)):
            order = [1, 0]
        case Conv() if is_depthwise(op, x.shape[-1]):
            order = [2, 0, 1, 3]
        case Conv(windows) | ConvTranspose(windows) if len(windows) <= 3:
            order = [3, 0, 1, 2] if len(windows) == 2 else [*range(5)]
        case _:
            return None
    return Layer(op, decompositions.result_of(op, x, weights), -1), b.transpose(weights, order)


@_DECOMPOSING.on(*PRODUCTS)
def layer(b: Rewriter, op: Op, x: Value, weights: Value) -> Value | None:
    return b.add(found[0], x, found[1]) if (found := as_layer(b, op, x, weights)) else None


@_HYBRID.on("mul")
def hybrid_layer(b: Rewriter, op: Map, total: Value, factor: Value) -> Value | None:
    """It is known by building the reader's steps again: the builder gives back nodes that it already has."""
    sums = total.operands[0] if total.op == Cast(F32) else total
    if not isinstance(inner := sums.op, MatMul | Conv) or sums.dtype != I32 or function_of(factor) != "mul":
        return None
    if isinstance(inner, Conv) and len(inner.windows) != 2:
        return None
    (steps, weights), (scale, weight_scale) = sums.operands, factor.operands
    if weights.data is None or weight_scale.data is None or weight_scale.rank > 1 or abs(weights.data).max() > 128:
        return None
    if not (scaled := first_operand_made_by(steps, "mul")) or scaled.dtype != F32:
        return None
    x, asymmetric, seen = scaled.operands[0], function_of(steps) == "sub", list[Value]()

    def note(built: Value, _: Value) -> Value:
        seen.append(built)
        return b.constant(0, I32)

    axes, one = [-1] if isinstance(inner, MatMul) else range(1, x.rank), Quantization.of(1)
    again = hybrid(b, note, x, b.constant(0, I8, quantization=one), axes, asymmetric=asymmetric)
    q = Quantization.of(weight_scale.data, 0, weights.rank - 1)
    if seen != [steps] or again.operands[1].operands[0] is not scale or q.scale.shape not in ((), weights.shape[-1:]):
        return None
    found = as_layer(b, inner, x, b.dequantize(b.constant(weights.data, I8, quantization=q)))
    return found and b.add(replace(found[0], hybrid="asymmetric" if asymmetric else "symmetric"), x, found[1])


_DECOMPOSING.on(Normalize)(lambda b, op, x: op.expand(b, x))


@_DECOMPOSING.on(Resize)
def resize(b: Rewriter, op: Resize, x: Value) -> Value:
    rescale = decompositions.as_rescale(op, x, {1, 2}) if x.dtype == F32 else None
    return b.add(rescale, x) if rescale else lowering.resize_by_gathers(b, op, x)


@_DECOMPOSING.on(Softmax)
def softmax(b: Rewriter, op: Softmax, x: Value) -> Value | None:
    return None if op.axis == x.rank - 1 else b.move_axis(b.softmax(b.move_axis(x, op.axis, -1)), -1, op.axis)


@_DECOMPOSING.on(Pad)
def pad(b: Rewriter, op: Pad, x: Value, fill: Value) -> Value | None:
    return (
        decompositions.pad_by_gathers(b, op, x)
        if op.mode in ("edge", "wrap") or decompositions.mirrors_twice(op, x)
        else None
    )


@_DECOMPOSING.on(Quantize, Dequantize)
def other_quantization(b: Rewriter, op: Quantize | Dequantize, x: Value) -> Value | None:
    q, dtype = op.quantization, op.dtype if isinstance(op, Quantize) else x.dtype
    if q.levels and x.data is not None:
        return b.constant(q.dequantize(x.data))
    if x.data is not None or (q.axis is None and (dtype in (I8, U8) or (dtype == I16 and not q.zero_point))):
        return None
    return decompositions.quantization_by_arithmetic(b, op, x)


@_DECOMPOSING.on(Op)
def narrow_type(b: Rewriter, op: Op, *inputs: Value) -> Value | None:
    if isinstance(op, Cast | Callback | Segments | GatherElements | ScatterND | Layer) or not (types := types_of(op)):
        return None
    return lowering.in_wider_type(b, op, inputs, types)


@_DECOMPOSING.on(Map)
def function(b: Rewriter, op: Map, *inputs: Value) -> Value | None:
    dtype, types = inputs[0].dtype, types_of(op) or ()
    if dtype in types:
        return None
    if op.function == "floor_div" and is_integer(dtype) and uniform(inputs[1].data) == 1 and not inputs[1].rank:
        return inputs[0]
    narrow = [y for x in inputs if dtype == F64 and op.function in _UNROUNDED and (y := _as_float32(b, x))]
    if len(narrow) == len(inputs):
        return b.cast(b.map(op.function, *narrow), decompositions.result_of(op, *inputs).dtype)
    if dtype == I64 and op.function in ("div", "floor_div", "pow") and all(map(_is_small, inputs)):
        return b.cast(b.add(op, *(b.cast(x, I32) for x in inputs)), I64)
    if op.function in DECOMPOSITIONS and (not types or op.function in _BITWISE or (dtype == I64 and len(inputs) == 1)):
        return lowering.in_wider_type(b, op, inputs, [I32, I64, F32]) or DECOMPOSITIONS[op.function](b, *inputs)
    return None


def _as_float32(b: Rewriter, x: Value) -> Value | None:
    """The same numbers, if float32 is known to hold them."""
    if x.data is not None:
        return b.cast(x, F32) if (x.data.astype(F32) == x.data).all() else None
    return x.operands[0] if isinstance(x.op, Cast) and x.operands[0].dtype == F32 else None


def _is_small(x: Value, depth: int = 12) -> bool:
    """Whether int64 data is made of sizes and positions, which LiteRT limits to int32 anyway."""
    if x.data is not None:
        return bool((abs(x.data) <= MAX_SIZE).all())
    if isinstance(x.op, Iota | Dims | ArgReduce | TopK) or x.dtype.itemsize < 4 or x.dtype == I32:
        return True
    moves = isinstance(x.op, Op) and (x.op.moves or isinstance(x.op, Cast | ScatterND | Cumulate | Reduce))
    arithmetic = function_of(x) in ("add", "sub", "mul", "neg", "min", "max", "mod")
    return x.dtype == I64 and (moves or arithmetic) and depth > 0 and all(_is_small(y, depth - 1) for y in x.operands)


def _from_start(b: Rewriter, indices: Value, sizes: Value) -> Value:
    """LiteRT does not count from the end."""
    if indices.dtype not in (I32, I64):
        return _from_start(b, b.cast(indices, I64), sizes) if category(indices.dtype) == "int" else b.cast(indices, I64)
    if isinstance(indices.op, TopK | ArgReduce | Iota):
        return indices
    return b.where(indices < 0, indices + b.cast(sizes, indices.dtype), indices)


@_DECOMPOSING.on(Gather, GatherND)
def negative_indices(b: Rewriter, op: Gather | GatherND, x: Value, indices: Value) -> Value:
    sizes = x.shape[op.axis] if isinstance(op, Gather) else x.shape[: _count(indices)]
    return b.verbatim(op, x, _from_start(b, indices, b.tensor(sizes, I64)))


def _count(coordinates: Value) -> int:
    count = coordinates.shape[-1]
    assert isinstance(count, int)
    return count


@_DECOMPOSING.on(GatherElements)
def elements_by_coordinates(b: Rewriter, op: GatherElements, x: Value, indices: Value) -> Value:
    shape = indices.shape
    parts = [b.cast(indices, I32) if i == op.axis else b.cast(b.positions(shape, i), I32) for i in range(x.rank)]
    return b.gather_nd(x, b.stack([b.expand(part, shape) for part in parts], -1))


@_DECOMPOSING.on(ScatterND)
def scatter_by_segments(b: Rewriter, op: ScatterND, x: Value, indices: Value, updates: Value) -> Value:
    if op.combine and (wide := lowering.in_wider_type(b, op, [x, indices, updates], [I32, I64, F32])):
        return wide
    count, total = _count(indices), product(indices.shape[:-1])
    coordinates = _from_start(b, b.reshape(b.cast(indices, I32), [total, count]), b.tensor(x.shape[:count], I64))
    places = b.sum(coordinates * b.tensor([product(x.shape[i + 1 : count]) for i in range(count)], I32), 1)
    length, width = product(x.shape[:count]), product(x.shape[count:])
    rows = b.concat([b.reshape(x, [length, width]), b.reshape(updates, [total, width])])
    places = b.concat([b.iota(length, I32), places])
    if op.combine:
        return b.reshape(b.add(Segments(op.combine, length), rows, places), x.shape)
    last = b.add(Segments("max", length), b.iota(length + total, I32), places)
    return b.reshape(b.gather(rows, last), x.shape)


@_DECOMPOSING.on(ArgReduce)
def other_extreme(b: Rewriter, op: ArgReduce, x: Value) -> Value | None:
    if op.last:
        return -b.add(replace(op, last=False), b.flip(x, op.axis)) + (x.shape[op.axis] - 1)
    if x.dtype == I64:
        extreme = b.map("equal", x, b.reduce(op.combine, x, op.axis, keep=True))
        return b.add(ArgReduce("max", op.axis), b.cast(extreme, I32))
    return None


@_DECOMPOSING.on(TopK)
def smallest(b: Rewriter, op: TopK, x: Value) -> Value | None:
    return None if op.largest else b.add(TopK(op.count), -x if is_float(x.dtype) else ~x)
