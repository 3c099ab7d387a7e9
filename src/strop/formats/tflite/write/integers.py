"""Quantized operators. All is first emitted on floats; a Quantize then remakes what came before it on integers."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from strop.builder.quantized import spanning
from strop.formats.common.write.emitter import ABSENT, constant, native, tensor
from strop.formats.tflite.write.emitter import LiteEmitter, as_signed, handles
from strop.ir.graph import Value
from strop.ir.types import F32, F64, I8, I16, I32, I64, U8, DType, Quantization, TensorType, dtype_named, integer_range
from strop.ops.quantized import Dequantize, Quantize, Reinterpret

_INT4 = dtype_named("int4")
_BYTES, _ALL = (I8, U8), (I8, U8, I16)
# These choose among the elements of their float inputs, so it is all one whether rounding comes before or after.
_CHOOSING = {
    *("RESHAPE", "TRANSPOSE", "STRIDED_SLICE", "CONCATENATION", "PAD", "PADV2", "MIRROR_PAD", "GATHER", "GATHER_ND"),
    *("MAX_POOL_2D", "RESIZE_NEAREST_NEIGHBOR", "MAXIMUM", "MINIMUM", "REDUCE_MAX", "REDUCE_MIN"),
}
_COMPUTING: dict[str, tuple[DType, ...]] = {
    **dict.fromkeys(("ADD", "SUB", "MUL", "MEAN", "SUM", "RELU", "RELU6", "LEAKY_RELU"), _ALL),
    **dict.fromkeys(("AVERAGE_POOL_2D", "RESIZE_BILINEAR", "LOGISTIC", "TANH", "SOFTMAX"), _ALL),
    **dict.fromkeys(("HARD_SWISH", "PRELU", "RELU_N1_TO_1", "GELU"), _BYTES),
    **dict.fromkeys(("BATCH_MATMUL", "ABS", "EXP", "ELU"), (I8,)),
}
_KEEPING_SCALE = ("AVERAGE_POOL_2D", "RESIZE_BILINEAR")
_FIXED_RANGE = {"LOGISTIC": 0, "SOFTMAX": 0, "TANH": -1}  # from here to 1
# The places of the image and the bias among the inputs, and the axis of the output channels in the weights.
_LAYERS = {
    "CONV_2D": (0, 2, 0),
    "DEPTHWISE_CONV_2D": (0, 2, 3),
    "FULLY_CONNECTED": (0, 2, 0),
    "TRANSPOSE_CONV": (2, 3, 0),
}


def _q(x: Value | TensorType) -> Quantization:
    assert x.quantization
    return x.quantization


def _like(x: Value, other: Value | TensorType) -> TensorType:
    return TensorType(other.dtype, x.shape, other.quantization)


@handles(Reinterpret)
def _reinterpret(e: LiteEmitter, op: Reinterpret, out: TensorType, x: Value) -> Value:
    """Only a cast between equal types changes the parameters and leaves the integers alone."""
    if x.dtype != out.dtype and x.quantization:  # it is held as int8, and the result is not
        x = converted(e, x, TensorType(U8, x.shape, replace(_q(x), zero_point=_q(x).zero_point + I32.type(128))))
    if x.dtype != out.dtype:
        return converted(e, e.add("CAST", TensorType(U8, x.shape, op.quantization), x), out)
    return e.add("CAST", out, x)


def converted(e: LiteEmitter, x: Value, type_: TensorType) -> Value:
    """The same real numbers under another quantization."""
    if (x.dtype, x.quantization) == (type_.dtype, type_.quantization):
        return x
    if x.dtype.itemsize < type_.dtype.itemsize or (x.dtype, type_.dtype) == (I16, U8):
        x = e.add("DEQUANTIZE", TensorType(F32, x.shape), x)
    return e.add("QUANTIZE", _like(x, type_), x)


@handles(Dequantize)
def _dequantize(e: LiteEmitter, op: Dequantize, out: TensorType, x: Value) -> Value:
    if x.data is None:
        return e.add("DEQUANTIZE", out, x)
    data, q = x.data, _q(x)
    if data.dtype.name == "uint4":
        data, q = (data.astype(I8) - 8).astype(_INT4), replace(q, zero_point=q.zero_point - I32.type(8))
    elif data.dtype.name in ("int2", "uint2"):
        data = data.astype(I8).astype(_INT4)
    if q.block and q.axis == x.rank - 1 and data.shape[-1] % q.block == 0:  # a block is then a row with its own scale
        data, q = data.reshape(-1, q.block), Quantization.of(q.scale.ravel(), q.zero_point.ravel(), 0)
    if q.block or not (data.dtype in (*_BYTES, _INT4) or (data.dtype == I16 and q.axis is None and not q.zero_point)):
        return constant(q.dequantize(data))
    stored = tensor(TensorType(data.dtype, data.shape, q), x.name, data=data)
    return e.reshape(e.add("DEQUANTIZE", TensorType(F32, data.shape), stored), out.shape)


def stored(e: LiteEmitter, x: Value) -> Value | None:
    """The integers, with one scale, that a float tensor stands for exactly."""
    if x not in e.stored:
        e.stored[x] = _stored(e, x)
    return e.stored[x]


def _stored(e: LiteEmitter, x: Value) -> Value | None:
    if (code := native(x.node).code) == "DEQUANTIZE":
        (source,) = x.operands
        return source if source.dtype in _ALL and _q(source).axis is None and _q(source).scale > 0 else None
    if code not in _CHOOSING or x.dtype != F32 or not (first := stored(e, x.operands[0])):
        return None
    operands = [y if y.dtype != F32 else _exactly(e, y, first) for y in x.operands]
    return _again(e, x, _like(x, first), operands)


def _exactly(e: LiteEmitter, x: Value, like: Value) -> Value | None:
    if x.data is not None:
        data = _q(like).quantize(x.data, like.dtype)
        return constant(data, None, _q(like)) if np.array_equal(_q(like).dequantize(data), x.data) else None
    return found if (found := stored(e, x)) and found.type == _like(x, like) else None


def _again(e: LiteEmitter, x: Value, out: TensorType, operands: Sequence[Value | None]) -> Value | None:
    """The operator that made x, on other operands, if they are all there."""
    op, present = native(x.node), [y for y in operands if y]
    return e.add(op.code, out, *present, **op.options) if len(present) == len(operands) else None


@handles(Quantize)
def _quantize(e: LiteEmitter, op: Quantize | None, out: TensorType, x: Value) -> Value:
    if x.data is not None:
        return constant(_q(out).quantize(x.data, out.dtype), None, _q(out))
    if source := stored(e, x):
        return converted(e, source, out)
    code, result = native(x.node).code, None
    if x in e.shared or not _q(out).scale > 0:
        pass
    elif code in _CHOOSING:
        result = _again(e, x, out, [_quantize(e, None, _like(y, out), y) if y.dtype == F32 else y for y in x.operands])
    elif code in _LAYERS:
        result = _layer(e, x, out, *_LAYERS[code])
    elif out.dtype in _COMPUTING.get(code, ()):
        result = _computed(e, x, out, code)
    return result or e.add("QUANTIZE", out, x)


def _operand(e: LiteEmitter, x: Value, dtype: DType) -> Value | None:
    found = stored(e, x)
    if found and (found.dtype, dtype) == (U8, I8):
        return converted(e, found, as_signed(found.type))
    return found if found and found.dtype == dtype else None


def _computed(e: LiteEmitter, x: Value, out: TensorType, code: str) -> Value | None:
    operands = [_operand(e, y, out.dtype) if y.dtype == F32 else y for y in x.operands]
    if code == "MUL" and (factor := x.operands[1].data) is not None and factor.size == 1 and 0 < abs(factor) < np.inf:
        q = Quantization.of(abs(factor), int(out.dtype == U8))
        operands[1] = constant(q.quantize(factor, out.dtype), None, q)
    if not (first := operands[0]) or (code in _KEEPING_SCALE and first.quantization != out.quantization):
        return None
    if code in _FIXED_RANGE and _q(out) != spanning(_FIXED_RANGE[code], out.dtype):
        return None
    if code in ("ADD", "SUB") and any(y and _q(y).scale >= _q(out).scale * 2**14 for y in operands):
        return None  # LiteRT's multiplier would not fit
    return _again(e, x, out, operands)


def _layer(e: LiteEmitter, x: Value, out: TensorType, image_at: int, bias_at: int, axis: int) -> Value | None:
    operands: list[Value | None] = list(x.operands)
    image, weights, bias = _operand(e, x.operands[image_at], out.dtype), x.operands[1], x.operands[bias_at]
    if not image or native(weights.node).code != "DEQUANTIZE":
        return None
    (weights,) = weights.operands
    q = _q(weights)
    if out.dtype == U8:
        suits = weights.dtype == U8 and q.axis is None
    else:
        suits = weights.dtype in (I8, _INT4) and q.axis in (None, axis) and not q.zero_point.any()
    if not suits or not (q.scale > 0).all():
        return None
    operands[image_at], operands[1] = image, weights
    if bias is not ABSENT:
        operands[bias_at] = _bias(bias, _q(image).scale * q.scale, I64 if out.dtype == I16 else I32)
    return _again(e, x, out, operands)


def _bias(bias: Value, scale: np.ndarray, dtype: DType) -> Value | None:
    """In steps of the sum."""
    real = bias.data
    if native(bias.node).code == "DEQUANTIZE" and (source := bias.operands[0]).data is not None:
        real = _q(source).dequantize(source.data)
    if real is None or not (scale > 0).all():
        return None
    steps = np.rint(real.astype(F64) / scale)
    fits = (np.abs(steps) <= integer_range(dtype)[1]).all()
    return constant(steps.astype(dtype), None, Quantization.of(scale, 0, 0)) if fits else None
