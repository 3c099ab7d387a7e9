"""Elementwise functions, movement, indexing, reductions and quantization."""

import math

import numpy as np

from strop.formats.common.write.emitter import ABSENT, Native, constant, slice_ends
from strop.formats.common.write.operators import Clip, OverOwnRange
from strop.formats.onnx.tensors import type_number
from strop.formats.onnx.write.emitter import OnnxEmitter, handles
from strop.ir.graph import Value
from strop.ir.types import BOOL, F32, I64, U8, TensorType, is_integer
from strop.ops.base import Op
from strop.ops.composites import Activation, Mean, Random
from strop.ops.elementwise import Bitcast, Cast, Map, Where
from strop.ops.indexing import Gather, GatherElements, GatherND, ScatterND
from strop.ops.movement import Concat, Expand, Pad, Reshape, Slice, Transpose
from strop.ops.ordering import TopK
from strop.ops.quantized import Dequantize, Quantize, Reinterpret
from strop.ops.reduction import ArgReduce, Cumulate, Reduce, Softmax
from strop.ops.sizes import Iota

_REDUCTIONS = {"add": "ReduceSum", "mul": "ReduceProd", "min": "ReduceMin", "max": "ReduceMax", "mean": "ReduceMean"}
# Functions that ONNX does not simply capitalize.
_FUNCTIONS: dict[str, tuple[str, dict[str, int | str]]] = {
    "less_equal": ("LessOrEqual", {}),
    "rem": ("Mod", {"fmod": 1}),
    "shift_left": ("BitShift", {"direction": "LEFT"}),
    "shift_right": ("BitShift", {"direction": "RIGHT"}),
}
_LOGICAL = ("and", "or", "xor", "not")


@handles(Map)
def _map(e: OnnxEmitter, op: Map, out: TensorType, *inputs: Value) -> Value:
    if op.function == "floor_div":  # of integers
        a, b = inputs
        return e.add("Div", out, e.add("Sub", out, a, e.add("Mod", out, a, b)), b)
    prefix = "Bitwise" if op.function in _LOGICAL and out.dtype != BOOL else ""
    code, options = _FUNCTIONS.get(op.function, (prefix + op.function.capitalize(), {}))
    return e.add(code, out, *inputs, **options)


@handles(Clip)
def _clip(e: OnnxEmitter, op: Clip, out: TensorType, x: Value) -> Value:
    if (op.low, op.high) == (0, math.inf):
        return e.add("Relu", out, x)
    return e.add("Clip", out, x, constant(op.low, x.dtype), constant(op.high, x.dtype))


@handles(Activation)
def _activation(e: OnnxEmitter, op: Activation, out: TensorType, x: Value, slope: Value | None = None) -> Value:
    if slope is None:
        return e.add({"hard_swish": "HardSwish", "elu": "Elu"}[op.function], out, x)
    if slope.data is not None and not slope.rank:
        return e.add("LeakyRelu", out, x, alpha=float(slope.data))
    return e.add("PRelu", out, x if x.shape == out.shape else e.expand(x, out.shape), slope)


@handles(Where, Concat, Gather, GatherElements, GatherND, Softmax)
def _namesake(e: OnnxEmitter, op: Op, out: TensorType, *inputs: Value) -> Value:
    return e.add(op.name, out, *inputs, **op.attributes)


@handles(Cast, Bitcast)
def _cast(e: OnnxEmitter, op: Cast | Bitcast, out: TensorType, x: Value) -> Value:
    options = {"saturate": int(op.saturate)} if isinstance(op, Cast) and out.dtype.name.startswith("float8") else {}
    wraps = isinstance(op, Cast) or (is_integer(x.dtype) and is_integer(out.dtype))
    return e.add("Cast" if wraps else "BitCast", out, x, to=type_number(out.dtype), **options)


@handles(Random)
def _random(e: OnnxEmitter, op: Random, out: TensorType, _: Value) -> Value:
    options = {} if op.seed is None else {"seed": float(op.seed % 2**24)}  # as much as a float32 holds
    like = e.add("ConstantOfShape", out, e.sizes(out.shape))
    return e.add(f"Random{op.distribution.capitalize()}Like", out, like, **options)


@handles(Iota)
def _iota(e: OnnxEmitter, op: Iota, out: TensorType) -> Value:
    return e.add("Range", out, constant(0, I64), e.reshape(e.size(op.size), ()), constant(1, I64))


@handles(Reshape)
def _reshape(e: OnnxEmitter, op: Reshape, out: TensorType, x: Value) -> Value:
    shape = e.target_shape(op.shape)
    may_be_zero = shape.data is None or not shape.data.all()
    return e.add("Reshape", out, x, shape, **{"allowzero": 1} if may_be_zero else {})


@handles(Transpose)
def _transpose(e: OnnxEmitter, op: Transpose, out: TensorType, x: Value) -> Value:
    return e.add("Transpose", out, x, perm=op.order)


@handles(Expand)
def _expand(e: OnnxEmitter, op: Expand, out: TensorType, x: Value) -> Value:
    return e.add("Expand", out, x, e.sizes([1 if a == b else b for a, b in zip(x.shape, op.shape, strict=True)]))


@handles(Slice)
def _slice(e: OnnxEmitter, op: Slice, out: TensorType, x: Value) -> Value:
    axes = [i for i in range(x.rank) if (op.starts[i], op.steps[i], op.shape[i]) != (0, 1, x.shape[i])]
    lists = (op.starts, slice_ends(op, x), range(x.rank), op.steps)
    return e.add("Slice", out, x, *(e.sizes([numbers[axis] for axis in axes]) for numbers in lists)) if axes else x


@handles(Pad)
def _pad(e: OnnxEmitter, op: Pad, out: TensorType, x: Value, fill: Value) -> Value:
    return e.add("Pad", out, x, e.sizes((*op.before, *op.after)), fill, mode=op.mode)


@handles(ScatterND)
def _scatter(e: OnnxEmitter, op: ScatterND, out: TensorType, *inputs: Value) -> Value:
    return e.add("ScatterND", out, *inputs, reduction=op.combine or "none")


@handles(Reduce, Mean)
def _reduce(e: OnnxEmitter, op: Reduce, out: TensorType, x: Value) -> Value:
    if isinstance(op, Mean) and x.rank == 4 and op.axes == (2, 3):
        return e.add("GlobalAveragePool", out, x)
    return e.add(_REDUCTIONS[op.combine], out, x, e.sizes(op.axes))


@handles(ArgReduce)
def _arg_reduce(e: OnnxEmitter, op: ArgReduce, out: TensorType, x: Value) -> Value:
    return e.add(f"Arg{op.combine.capitalize()}", out, x, axis=op.axis, select_last_index=int(op.last))


@handles(Cumulate)
def _running_sum(e: OnnxEmitter, op: Cumulate, out: TensorType, x: Value) -> Value:
    return e.add("CumSum", out, x, constant(op.axis, I64))


@handles(TopK)
def _top_k(e: OnnxEmitter, op: TopK, out: TensorType, x: Value) -> Value:
    types = [x.type.with_shape(out.shape), out]
    return e.node(Native("TopK", {"largest": int(op.largest)}), types, [x, e.size(op.count)])[1]


@handles(Reinterpret)
def _reinterpret(e: OnnxEmitter, op: Reinterpret, out: TensorType, x: Value) -> Value:
    return x


@handles(OverOwnRange)
def _dynamic_quantization(e: OnnxEmitter, op: OverOwnRange, out: TensorType, x: Value) -> Value:
    if x not in e.over_own_range:
        types = [TensorType(U8, x.shape), TensorType(F32, ()), TensorType(U8, ())]
        e.over_own_range[x] = e.node(Native("DynamicQuantizeLinear", {}), types, [x])
    return e.over_own_range[x][("stored", "scale", "zero_point").index(op.part)]


@handles(Quantize, Dequantize)
def _quantization(e: OnnxEmitter, op: Quantize | Dequantize, out: TensorType, x: Value) -> Value:
    q, stored = op.quantization, out.dtype if isinstance(op, Quantize) else x.dtype
    options = {key: value for key, value in (("axis", q.axis), ("block_size", q.block)) if value is not None}
    zero = ABSENT if q.block and isinstance(op, Dequantize) and not q.zero_point.any() else q.zero_point
    zero = constant(zero.astype(stored)) if isinstance(zero, np.ndarray) else zero
    return e.add(f"{op.name}Linear", out, x, constant(q.scale), zero, **options)
