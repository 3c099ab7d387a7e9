"""Brings a graph into the operators and the layout of ONNX."""

from dataclasses import replace

import numpy as np

from strop.builder.windows import rounded_to_zero
from strop.formats.common.simplify import FUSING, TIDYING, first_operand_made_by, simplified
from strop.formats.common.write import decompositions
from strop.formats.common.write.functions import DECOMPOSITIONS
from strop.formats.common.write.operators import Layer, OverOwnRange
from strop.ir.dims import at_least, bounds
from strop.ir.graph import Graph, Value
from strop.ir.structure import without_dead_code
from strop.ir.types import (
    BOOL,
    F16,
    F32,
    F64,
    I8,
    I16,
    I32,
    I64,
    U8,
    U16,
    U32,
    U64,
    DType,
    TensorType,
    category,
    is_float,
)
from strop.ops.base import AlongAxes, Op
from strop.ops.composites import AveragePool
from strop.ops.elementwise import Cast, Elementwise, Map, Where
from strop.ops.indexing import Gather, GatherElements, GatherND, ScatterND
from strop.ops.linear import MatMul
from strop.ops.movement import Concat, Pad, Reshape, View
from strop.ops.ordering import TopK
from strop.ops.quantized import Dequantize, Quantize
from strop.ops.reduction import ArgReduce, Cumulate, Normalize, Reduce, Softmax
from strop.ops.spatial import Conv, ConvTranspose, Pool, Resize
from strop.passes import hoisting, layout, lowering, products, stored, unpacking, views
from strop.passes.engine import Rewriter, RuleSet, rewrite
from strop.passes.matching import operands_of, under_views
from strop.passes.packed import packed

_DYNAMIC = RuleSet()  # first, while the arithmetic is still as the reader built it
_CHANNELS_FIRST = RuleSet(TIDYING, decompositions.COMMON)
_SETTLING = RuleSet(TIDYING, views.SETTLING, hoisting.HOISTING)
_DECOMPOSING = RuleSet(TIDYING, decompositions.COMMON)

_CHANNELS_FIRST.on(AlongAxes)(layout.through_one_operand)
_CHANNELS_FIRST.on(Elementwise, Concat)(layout.through_many_operands)
_CHANNELS_FIRST.on(Normalize)(layout.through_group_norm)
_SETTLING.on(MatMul)(products.transpose_before_flatten)
_SETTLING.on(View)(stored.movement)

# The standard allows more types than runtimes implement.
_NUMBERS = (I32, I64, F16, F32, F64)
_MOVED = (BOOL, I8, U8, I16, U16, U32, U64, *_NUMBERS)
_BITWISE = ("and", "or", "xor", "not")


def legalized(graph: Graph) -> Graph:
    graph = simplified(rewrite(without_dead_code(graph), _DYNAMIC), keeps_blocks=True)
    for rules in (_CHANNELS_FIRST, _SETTLING, _DECOMPOSING, FUSING):
        graph = rewrite(graph, rules)
    return graph


def _extremes(b: Rewriter, x: Value) -> tuple[Value, Value]:
    return b.clip(b.reduce("min", x), high=0), b.relu(b.reduce("max", x))


@_DYNAMIC.on(Where)
def dynamic_scale(b: Rewriter, op: Where, *inputs: Value) -> Value | None:
    """The steps are known by building them again: the builder gives back nodes that it already has."""
    if inputs[0].rank or not (least := first_operand_made_by(inputs[0], "Reduce")) or least.operands[0].dtype != F32:
        return None
    low, high = _extremes(b, x := least.operands[0])
    return b.add(OverOwnRange("scale"), x) if inputs == (high > low, (high - low) / 255, b.tensor(1.0)) else None


@_DYNAMIC.on(Cast)
def dynamic_integers(b: Rewriter, op: Cast, whole: Value) -> Value | None:
    quotient = first_operand_made_by(whole, "div") if op.dtype == U8 else None
    if not quotient or (scale := quotient.operands[1]).op != OverOwnRange("scale"):
        return None
    (x,) = scale.operands
    zero = b.add(OverOwnRange("zero_point"), x)
    if whole is b.map("round", b.clip(-_extremes(b, x)[0] / scale, 0, 255)):
        return zero
    stored_steps = b.clip(b.map("round", x / scale) + b.cast(zero, F32), 0, 255)
    return b.add(OverOwnRange("stored"), x) if whole is stored_steps else None


@_CHANNELS_FIRST.on(Reshape)
def while_still_an_image(b: Rewriter, op: Reshape, x: Value) -> Value | None:
    """Beyond a reshape into a sequence come products, which want the channels last."""
    return layout.through_reshape(b, op, x) if len(op.shape) >= min(x.rank, 4) else None


def _on_channels_first(b: Rewriter, op: Op, result: TensorType, x: Value, *others: Value) -> Value:
    """`result` is the type that the core gives."""
    result = result.with_shape((result.shape[0], result.shape[-1], *result.shape[1:-1]))
    return b.move_axis(b.add(Layer(op, result, 1), b.move_axis(x, -1, 1), *others), 1, -1)


def _holds_padding(op: Conv | Pool, x: Value) -> bool:
    if next(op.dims(), None) is not None:
        same = zip(op.windows, x.shape[1:], strict=False)
        return all(w == w.same(length) and w.dilation == 1 and w.size >= w.stride for w, length in same)
    return isinstance(op, Conv) or all(at_least(w.size - 1, side) for w in op.windows for side in (w.before, w.after))


def _without_overhang(op: Pool, x: Value) -> Pool:
    """The pool that ONNX Runtime runs as `op`: it lets a window overhang a short axis by itself."""
    windows = tuple(replace(w, after=int(max(bounds(w.after)[0], 0))) for w in op.windows)
    if tuple(map(rounded_to_zero, windows, x.shape[1:])) != op.windows or windows == op.windows:
        return op
    if not isinstance(op, AveragePool):
        return replace(op, windows=windows)
    return AveragePool.counting(windows, [(0, 0)] * len(windows)) if op.counts_no_padding else op


@_CHANNELS_FIRST.on(Pool)
def pool(b: Rewriter, op: Pool, x: Value) -> Value:
    if x.dtype not in (F16, F32) or len(op.windows) > 3:
        return op.expand(b, x) if isinstance(op, AveragePool) else lowering.pool_by_slices(b, op, x)
    if op.combine == "add":
        return decompositions.sum_by_average(b, op, x)
    written = _without_overhang(op, x)
    if not _holds_padding(written, x):
        return decompositions.padded_first(b, op, x)
    return _on_channels_first(b, written, decompositions.result_of(op, x), x)


@_CHANNELS_FIRST.on(Conv, ConvTranspose)
def convolution(b: Rewriter, op: Conv | ConvTranspose, x: Value, weights: Value) -> Value | None:
    space = range(len(op.windows))
    if not is_float(x.dtype):
        image, kernel = _narrow(b, x), _narrow(b, weights)
        if not (image and kernel and not kernel[1].rank and isinstance(op, Conv) and _holds_padding(op, x)):
            return decompositions.product_in_floats(b, op, x, weights)
        moved = b.transpose(kernel[0], [-1, -2, *space])
        return _on_channels_first(b, op, decompositions.result_of(op, x, weights), image[0], moved, image[1], kernel[1])
    if wide := lowering.in_wider_type(b, op, [x, weights], _NUMBERS):
        return wide
    if isinstance(op, Conv):
        if not _holds_padding(op, x):
            return decompositions.padded_first(b, op, x, weights)
        return _on_channels_first(
            b, op, decompositions.result_of(op, x, weights), x, b.transpose(weights, [-1, -2, *space])
        )
    *window, inner, outer = weights.shape
    grouped = b.transpose(b.reshape(weights, [*window, inner, op.groups, outer // op.groups]), [-2, -3, -1, *space])
    return _on_channels_first(
        b, op, decompositions.result_of(op, x, weights), x, b.reshape(grouped, [-1, outer // op.groups, *window])
    )


def _narrow(b: Rewriter, x: Value) -> tuple[Value, Value] | None:
    """An int32 operand as uint8, whose products no CPU saturates, and its zero point."""
    if x.dtype != I32:
        return None
    if x.data is not None:
        for axes in (None, tuple(range(x.rank - 1)))[: 1 + (x.rank == 2)]:
            low, high = x.data.min(axes, initial=0), x.data.max(axes, initial=0)
            if np.all(high.astype(I64) - low <= 255):
                return b.constant(x.data - low, U8), b.constant(-low, U8)
        return None
    source, moves = under_views(x)
    if not (found := products.narrow_operand(source)) or found[0].dtype not in (I8, U8):
        return None
    bytes_, zero = b.replayed(moves, found[0]), found[1] or b.constant(0, I32)
    origin = under_views(zero)[0]
    fits = zero.data.astype(bytes_.dtype) == zero.data if zero.data is not None else isinstance(origin.op, Cast)
    if not fits or (zero.data is None and origin.operands[0].dtype != bytes_.dtype):
        return None
    if bytes_.dtype == I8:
        return b.bitcast(bytes_, U8) ^ 128, b.cast(zero + 128, U8)
    return bytes_, b.cast(zero, U8) if zero.data is not None else b.reshape(origin.operands[0], ())


@_DECOMPOSING.on(MatMul)
def matrix_product(b: Rewriter, op: MatMul, x: Value, weights: Value) -> Value | None:
    layer = Layer(op, decompositions.result_of(op, x, weights), -1)
    if (left := _narrow(b, x)) and (right := _narrow(b, weights)) and not left[1].rank:
        return b.add(layer, left[0], right[0], left[1], right[1])
    return b.add(layer, x, weights) if x.dtype in (F16, F32) and x.rank == weights.rank == 2 else None


@_DECOMPOSING.on(MatMul)
def zero_point_for_each_row(b: Rewriter, op: MatMul, x: Value, weights: Value) -> Value | None:
    """ONNX Runtime takes only one for all rows. But Σ (stored − zero) × w is Σ stored × w − zero × Σ w."""
    match operands_of(x, "sub"):
        case (wide, zero) if zero.shape[-1:] == (1,) and wide.shape == x.shape and _narrow(b, wide):
            if weights.data is not None:
                return b.add(op, wide, weights) - zero * b.constant(weights.data.sum(-2, I32, keepdims=True))
    return None


@_DECOMPOSING.on("mul")
def scale_for_each_row(b: Rewriter, op: Map, total: Value, factor: Value) -> Value | None:
    """ONNX Runtime would fuse integer sums × (a × b) into a kernel that takes only one scale for all rows."""
    if not isinstance(total.op, Cast) or not isinstance(total.operands[0].op, Layer) or factor.rank < 2:
        return None
    match operands_of(factor, "mul"):
        case (first, second):
            return total * first * second
    return None


@_DECOMPOSING.on(Gather)
def rows_of_packed_table(b: Rewriter, op: Gather, table: Value, indices: Value) -> Value | None:
    """ONNX Runtime would dequantize the whole table in every run. It gathers nothing narrower than a byte."""
    found = packed(table)
    return unpacking.gather_before_dequantize(b, op, table, indices) if found and found[0].dtype in (I8, U8) else None


@_DECOMPOSING.on(Normalize)
def normalize(b: Rewriter, op: Normalize, x: Value) -> Value:
    axis = x.rank - 1 if op.axes == (x.rank - 1,) else 1 if op.axes == tuple(range(2, x.rank)) != () else None
    if axis is None or not op.centre or not isinstance(channels := x.shape[axis], int) or x.dtype not in (F16, F32):
        return op.expand(b, x)
    return b.add(Layer(op, x.type, axis), x, b.constant(np.ones(channels, x.dtype)))


@_DECOMPOSING.on(Resize)
def resize(b: Rewriter, op: Resize, x: Value) -> Value:
    rescale = decompositions.as_rescale(op, x, {2, 3}, {1, 2}) if x.dtype in (F16, F32, I8, U8, I32) else None
    return b.add(rescale, x) if rescale else lowering.resize_by_gathers(b, op, x)


@_DECOMPOSING.on(Pad)
def pad(b: Rewriter, op: Pad, x: Value, fill: Value) -> Value | None:
    return (
        decompositions.pad_by_gathers(b, op, x)
        if op.mode == "symmetric" or decompositions.mirrors_twice(op, x)
        else None
    )


@_DECOMPOSING.on(Gather, GatherElements, GatherND, ScatterND)
def index_type(b: Rewriter, op: Op, x: Value, indices: Value, *updates: Value) -> Value | None:
    suits = indices.dtype == I64 or (indices.dtype == I32 and isinstance(op, Gather | GatherElements))
    return None if suits else b.add(op, x, b.cast(indices, I64), *updates)


@_DECOMPOSING.on(Quantize, Dequantize)
def wide_quantization(b: Rewriter, op: Quantize | Dequantize, x: Value) -> Value | None:
    q, dtype = op.quantization, op.dtype if isinstance(op, Quantize) else x.dtype
    if (dtype.itemsize < 4 and not q.levels) or (
        dtype == I32 and isinstance(op, Dequantize) and not q.zero_point.any()
    ):
        return None
    return decompositions.quantization_by_arithmetic(b, op, x) if x.data is None else b.constant(q.dequantize(x.data))


def _types(op: Op) -> tuple[DType, ...]:
    match op:
        case Map(function) if function in _BITWISE:
            return _MOVED
        case Map("shift_left" | "shift_right"):
            return I32, U32, I64, U64
        case Where():
            return U8, *_NUMBERS
        case Pad():
            return BOOL, I8, U8, *_NUMBERS
    return _MOVED if op.moves else _NUMBERS


@_DECOMPOSING.on(Map, Where, View, Concat, Pad, Gather, GatherElements, GatherND, ScatterND)
@_DECOMPOSING.on(MatMul, Reduce, ArgReduce, Cumulate, Softmax, TopK)
def narrow_type(b: Rewriter, op: Op, *inputs: Value) -> Value | None:
    return lowering.in_wider_type(b, op, inputs, _types(op))


@_DECOMPOSING.on(Map)
def function(b: Rewriter, op: Map, *inputs: Value) -> Value | None:
    lacking = {"float": ("floor_div", "mod"), "int": ("rem", "shift_left", "shift_right")}
    if op.function in ("expm1", "log1p", "atan2", *lacking.get(category(inputs[0].dtype), ())):
        return DECOMPOSITIONS[op.function](b, *inputs)
    return None
