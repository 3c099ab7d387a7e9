"""Elementwise functions, movement, indexing and reductions."""

import math

from strop.formats.common.write.emitter import Native, constant, native, slice_ends
from strop.formats.common.write.operators import Clip, Segments
from strop.formats.tflite.write import integers
from strop.formats.tflite.write.emitter import LiteEmitter, handles
from strop.formats.tflite.write.kernels import FUNCTIONS
from strop.ir.graph import Value
from strop.ir.types import F32, I16, I32, TensorType
from strop.ops.base import Op
from strop.ops.composites import Activation, Mean, Random
from strop.ops.elementwise import Bitcast, Cast, Map, Where
from strop.ops.indexing import Gather, GatherND
from strop.ops.movement import Concat, Expand, Pad, Reshape, Slice, Transpose
from strop.ops.ordering import TopK
from strop.ops.quantized import Reinterpret
from strop.ops.reduction import ArgReduce, Cumulate, Reduce, Softmax
from strop.ops.sizes import Iota

_CODES = {Where: "SELECT_V2", Cast: "CAST", Bitcast: "BITCAST", GatherND: "GATHER_ND"}
_REDUCTIONS = {"add": "SUM", "mul": "REDUCE_PROD", "min": "REDUCE_MIN", "max": "REDUCE_MAX", "mean": "MEAN"}
_SEGMENTS = {"mul": "UNSORTED_SEGMENT_PROD", "min": "UNSORTED_SEGMENT_MIN", "max": "UNSORTED_SEGMENT_MAX"}
# Each has an operator of its own, and a number as a fused activation.
_CLIPS = {(0.0, math.inf): ("RELU", 1), (-1.0, 1.0): ("RELU_N1_TO_1", 2), (0.0, 6.0): ("RELU6", 3)}
_FUSING = ("CONV_2D", "DEPTHWISE_CONV_2D", "CONV_3D", "FULLY_CONNECTED", "ADD", "SUB", "MUL")
_INT64 = 4  # in the schema


@handles(Map)
def _map(e: LiteEmitter, op: Map, out: TensorType, *inputs: Value) -> Value:
    if op.function == "atan2":  # its kernel does not broadcast
        inputs = tuple(e.expand(x, out.shape) for x in inputs)
    return e.add(FUNCTIONS[op.function][0], out, *inputs)


@handles(*_CODES)
def _plain(e: LiteEmitter, op: Op, out: TensorType, *inputs: Value) -> Value:
    return e.add(_CODES[type(op)], out, *inputs)


@handles(Clip)
def _clip(e: LiteEmitter, op: Clip, out: TensorType, x: Value) -> Value:
    if (op.low, op.high) not in _CLIPS:
        for code, bound in (("MAXIMUM", op.low), ("MINIMUM", op.high)):
            x = e.add(code, out, x, constant(bound, F32)) if math.isfinite(bound) else x
        return x
    code, number = _CLIPS[op.low, op.high]
    before = native(x.node)
    if before.code in _FUSING and x not in e.shared and "fusedActivationFunction" not in before.options:
        return e.add(before.code, out, *x.operands, **before.options, fusedActivationFunction=number)
    return e.add(code, out, x)


@handles(Activation)
def _activation(e: LiteEmitter, op: Activation, out: TensorType, x: Value, slope: Value | None = None) -> Value:
    if slope is None:
        return e.add(op.function.upper(), out, x)
    if slope.data is not None and not slope.rank:
        return e.add("LEAKY_RELU", out, x, alpha=float(slope.data))
    return e.add("PRELU", out, e.expand(x, out.shape), slope)


@handles(Random)
def _random(e: LiteEmitter, op: Random, out: TensorType, _: Value) -> Value:
    code = "RANDOM_UNIFORM" if op.distribution == "uniform" else "RANDOM_STANDARD_NORMAL"
    return e.add(code, out, e.sizes(out.shape), seed=op.seed or 0, seed2=int(op.seed is not None))


@handles(Iota)
def _iota(e: LiteEmitter, op: Iota, out: TensorType) -> Value:
    ends = constant(0, I32), e.reshape(e.size(op.size), ()), constant(1, I32)
    return e.cast(e.add("RANGE", TensorType(I32, out.shape), *ends), out.dtype)


@handles(Reshape)
def _reshape(e: LiteEmitter, op: Reshape, out: TensorType, x: Value) -> Value:
    return e.add("RESHAPE", out, x, e.target_shape(op.shape))


@handles(Transpose)
def _transpose(e: LiteEmitter, op: Transpose, out: TensorType, x: Value) -> Value:
    return e.add("TRANSPOSE", out, x, e.sizes(op.order))


@handles(Expand)
def _expand(e: LiteEmitter, op: Expand, out: TensorType, x: Value) -> Value:
    return e.add("BROADCAST_TO", out, x, e.sizes(op.shape))


@handles(Slice)
def _slice(e: LiteEmitter, op: Slice, out: TensorType, x: Value) -> Value:
    whole = [(op.starts[i], op.steps[i], op.shape[i]) == (0, 1, x.shape[i]) for i in range(x.rank)]
    ends = [0 if kept else end for kept, end in zip(whole, slice_ends(op, x), strict=True)]
    mask = sum(kept << axis for axis, kept in enumerate(whole))
    return e.add("STRIDED_SLICE", out, x, *map(e.sizes, (op.starts, ends, op.steps)), beginMask=mask, endMask=mask)


@handles(Concat)
def _concat(e: LiteEmitter, op: Concat, out: TensorType, *parts: Value) -> Value:
    if out.dtype == I16 and out.quantization and out.quantization.zero_point:  # which the kernel refuses
        plain = [e.emit(Reinterpret(None), x) for x in parts]
        return e.emit(Reinterpret(out.quantization), e.emit(op, *plain))
    return e.add("CONCATENATION", out, *parts, axis=op.axis)


@handles(Pad)
def _pad(e: LiteEmitter, op: Pad, out: TensorType, x: Value, fill: Value) -> Value:
    amounts = e.sizes([size for pair in zip(op.before, op.after, strict=True) for size in pair])
    amounts = e.reshape(amounts, (x.rank, 2)) if amounts.data is None else constant(amounts.data.reshape(-1, 2))
    if op.mode != "constant":
        return e.add("MIRROR_PAD", out, x, amounts, mode=int(op.mode == "symmetric"))
    return e.add("PAD", out, x, amounts) if fill.data == 0 else e.add("PADV2", out, x, amounts, fill)


@handles(Gather)
def _gather(e: LiteEmitter, op: Gather, out: TensorType, x: Value, indices: Value) -> Value:
    return e.add("GATHER", out, x, indices, axis=op.axis)


@handles(Segments)
def _segments(e: LiteEmitter, op: Segments, out: TensorType, rows: Value, numbers: Value) -> Value:
    if op.combine == "add":
        return e.add("SCATTER_ND", out, e.reshape(numbers, (numbers.size, 1)), rows, e.sizes(out.shape))
    return e.add(_SEGMENTS[op.combine], out, rows, numbers, e.size(op.count))


@handles(Reduce, Mean)
def _reduce(e: LiteEmitter, op: Reduce, out: TensorType, x: Value) -> Value:
    return e.add(_REDUCTIONS[op.combine], out, x, e.sizes(op.axes), keepDims=True)


@handles(ArgReduce)
def _arg_reduce(e: LiteEmitter, op: ArgReduce, out: TensorType, x: Value) -> Value:
    without_axis = out.with_shape(size for axis, size in enumerate(out.shape) if axis != op.axis)
    stored = integers.stored(e, x)
    x = stored if stored and stored.dtype.itemsize == 1 else x
    return e.reshape(e.add(f"ARG_{op.combine.upper()}", without_axis, x, e.size(op.axis), outputType=_INT64), out.shape)


@handles(Cumulate)
def _running_sum(e: LiteEmitter, op: Cumulate, out: TensorType, x: Value) -> Value:
    return e.add("CUMSUM", out, x, constant(op.axis, I32), exclusive=False)


@handles(Softmax)
def _softmax(e: LiteEmitter, op: Softmax, out: TensorType, x: Value) -> Value:
    return e.add("SOFTMAX", out, x, beta=1.0)


@handles(TopK)
def _largest(e: LiteEmitter, op: TopK, out: TensorType, x: Value) -> Value:
    types = [x.type.with_shape(out.shape), TensorType(I32, out.shape)]
    return e.cast(e.node(Native("TOPK_V2", {}), types, [x, e.size(op.count)])[1], out.dtype)
