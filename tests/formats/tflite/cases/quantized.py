"""Integer and hybrid operators, each within one step of LiteRT's reference kernels."""

import numpy as np

from tests.formats.tflite.cases.layers import POOL, STRIDES
from tests.formats.tflite.models import Tensor, const, fed, op
from tests.formats.tflite.oracle import OPTIMIZED, Case, floats, integers, seed, x

seed(4)

F32 = "float32"
_ZERO = {"int8": -5, "uint8": 121, "int16": 0}


def _any(shape, dtype):
    return integers(*shape, low=np.iinfo(dtype).min + (dtype != "uint8"), high=np.iinfo(dtype).max, dtype=dtype)


def _step(scale, dtype):
    """16-bit tensors span the same reals as 8-bit ones."""
    return scale / 256 if dtype == "int16" else scale


def quantized(*shape, scale=0.02, dtype="int8", zero=None):
    return fed(_any(shape, dtype), q=(_step(scale, dtype), _ZERO[dtype] if zero is None else zero))


def result(scale, zero=None, dtype="int8"):
    return Tensor(dtype, q=(_step(scale, dtype), _ZERO[dtype] if zero is None else zero))


def weights(*shape, scale=0.01, dtype="int8", axis=None):
    scales = scale if axis is None else scale * floats(shape[axis], low=0.3, high=1)
    return const(_any(shape, dtype), q=(scales, 131 if dtype == "uint8" else 0, axis or 0))


def bias(size, scale, dtype="int32"):
    return const(np.round(floats(size, low=-0.5, high=0.5) / scale), dtype, q=(scale, 0))


def packed_int4(*shape, **parameters):
    numbers = integers(*shape, low=-7, high=7, dtype="int8").ravel().view("uint8") & 15
    numbers = np.pad(numbers, (0, numbers.size % 2))
    return Tensor("INT4", shape, raw=(numbers[::2] | numbers[1::2] << 4).tobytes(), **parameters)


def _layer(name, shape, filters, dtype, channels, **options):
    data = quantized(*shape, dtype=dtype)
    offsets = bias(channels, np.float32(data.q[0]) * filters.q[0], "int64" if dtype == "int16" else "int32")
    inputs = ([1, 8, 5, channels], filters, data) if name == "TRANSPOSE_CONV" else (data, filters)
    return op(name, *inputs, offsets, out=result(0.06, dtype=dtype), **options)


def _layers(dtype):
    def filters(*shape, axis):
        return weights(*shape, dtype="uint8") if dtype == "uint8" else weights(*shape, axis=axis)

    yield _layer("CONV_2D", (2, 7, 6, 5), filters(9, 3, 2, 5, axis=0), dtype, 9, **STRIDES, fusedActivationFunction=3)
    yield _layer("DEPTHWISE_CONV_2D", (1, 7, 6, 5), filters(1, 3, 3, 10, axis=3), dtype, 10, **STRIDES)
    yield _layer("FULLY_CONNECTED", (3, 19), filters(7, 19, axis=0), dtype, 7, fusedActivationFunction=1)
    yield _layer("TRANSPOSE_CONV", (1, 4, 5, 3), filters(4, 3, 2, 3, axis=0), dtype, 4, **STRIDES)


def _others(dtype):
    def q(*shape, **parameters):
        return quantized(*shape, dtype=dtype, **parameters)

    def out(scale, zero=None):
        return result(scale, zero, dtype)

    wide, middle = dtype == "int16", 128 * (dtype == "uint8")
    unit = (1 / 128, 0) if wide else (1 / 256, middle - 128)
    yield [op(name, q(3, 20), q(20, scale=0.013), out=out(0.03)) for name in ("ADD", "SUB", "MUL")]
    yield [op(name, q(1, 7, 8, 3), **POOL) for name in ("MAX_POOL_2D", "AVERAGE_POOL_2D")]
    yield op("MEAN", q(2, 3, 4, 9), [1, 2], out=out(0.011), keepDims=True)
    yield [op(name, q(9, 4), [1], keepDims=False) for name in ("REDUCE_MAX", "REDUCE_MIN")]
    yield [op(name, q(40), out=out(0.015)) for name in ("RELU", "RELU6")]
    yield op("LEAKY_RELU", q(40), out=out(0.015), alpha=0.3)
    yield [op("MAXIMUM", q(30), q(30)), op("ARG_MAX", quantized(4, 9), 1, out="int32", outputType=2)]
    yield op("RESIZE_NEAREST_NEIGHBOR", q(1, 3, 4, 2), [5, 7], halfPixelCenters=True)
    yield op("TRANSPOSE", op("PAD", op("RESHAPE", q(12), [3, 4]), [[1, 0], [2, 1]]), [1, 0])
    yield op("GATHER", op("CONCATENATION", q(2, 3), q(3, 3), axis=0), fed([4, 0]), axis=0)
    yield [op("QUANTIZE", x(40, low=-4, high=4), out=out(0.02)), op("DEQUANTIZE", q(40), out=F32)]
    yield op("QUANTIZE", q(40), out=result(0.017))
    yield op("LOGISTIC", q(60, scale=0.05), out=out(*unit))
    yield op("TANH", q(60), out=out(1 / 128, middle))
    yield op("RESIZE_BILINEAR", q(1, 3, 4, 2), [6, 8], halfPixelCenters=True)
    yield op("SOFTMAX", q(4, 9), out=out(*unit), beta=1.0)
    if not wide:
        yield op("LOG_SOFTMAX", q(4, 9), out=out(1 / 16, middle + 127))
        yield op("HARD_SWISH", q(60, scale=0.04), out=out(0.03))
        yield op("PRELU", q(1, 3, 4, 5), weights(1, 1, 5, dtype=dtype), out=out(0.02))
        yield op("L2_NORMALIZATION", q(4, 9), out=out(1 / 128, middle), fusedActivationFunction=0)
        yield op("LESS", q(40), q(40, scale=0.03), out=bool)
        yield op("SUM", q(9, 4), [1], out=out(0.05), keepDims=False)


def _shuffled():
    inputs = quantized(4, 32, dtype="uint8", zero=128), const(_any((8, 32), "uint8"), q=(0.01, 128)), bias(8, 2e-4)
    out = [result(0.5, dtype="int16"), Tensor("uint8", (4, 32), q=(0.02, 128))]
    return op("FULLY_CONNECTED", *inputs, out=out, weightsFormat=1)[0]


_SINGLE = {
    "shuffled": _shuffled(),
    "scales differ": op("CONCATENATION", *(quantized(2, 9, scale=s, dtype="uint8") for s in (0.02, 0.01)), axis=1),
    "int8": [
        op("BATCH_MATMUL", quantized(2, 3, 9), quantized(5, 9, zero=4), out=result(0.1), adjY=True),
        op("SQUARED_DIFFERENCE", quantized(30), quantized(30), out=result(0.05, -128)),
        op("ABS", quantized(30), out=result(0.015, -128)),
        op("RSQRT", quantized(30, zero=-128), out=result(0.01, -128)),
        op("EXP", quantized(30), out=result(0.05, -128)),
        op("GELU", quantized(30), out=result(0.015), approximate=False),
        op("PADV2", quantized(2, 3), [[1, 0], [0, 2]], quantized(1)),
        op("MIRROR_PAD", quantized(2, 3), [[1, 0], [0, 2]], mode=0),
        op("SPACE_TO_BATCH_ND", quantized(1, 3, 3, 2), [2, 2], [[1, 0], [0, 1]]),
    ],
    "per channel": [
        op("DEQUANTIZE", weights(3, 4, axis=1), out=F32),
        op("QUANTIZE", x(3, 4), out=Tensor("int8", (3, 4), q=([0.01, 0.02, 0.03], [0, 3, -4], 0))),
    ],
    "int4": _layer("FULLY_CONNECTED", (3, 10), packed_int4(7, 10, q=(0.2, 0)), "int8", 7, keepNumDims=False),
    "int4, odd count": _layer("CONV_2D", (1, 5, 5, 3), packed_int4(3, 3, 3, 3, q=(0.1, 0)), "int8", 3, **STRIDES),
    "weights only": op(
        "CONV_2D", x(1, 5, 5, 3), op("DEQUANTIZE", weights(4, 2, 2, 3, axis=0), out=F32), floats(4), **STRIDES
    ),
}


def _rows(*shape):
    """Rows of unlike ranges, and one of zeros."""
    return fed(floats(*shape, low=-1) * np.float32([1, 0, 0.1]).reshape(-1, *[1] * (len(shape) - 1)))


_HYBRID = [
    *(
        op("FULLY_CONNECTED", _rows(3, 19), weights(7, 19, axis=axis), floats(7), asymmetricQuantizeInputs=asymmetric)
        for axis, asymmetric in ((None, False), (None, True), (0, True))
    ),
    op("FULLY_CONNECTED", _rows(3, 32), packed_int4(8, 32, q=(0.1, 0)), floats(8), asymmetricQuantizeInputs=True),
    *(op("CONV_2D", _rows(3, 5, 4, 3), weights(4, 3, 2, 3, axis=axis), floats(4), **STRIDES) for axis in (None, 0)),
    op("DEPTHWISE_CONV_2D", _rows(3, 5, 4, 3), weights(1, 3, 2, 3, axis=3), floats(3), depthMultiplier=1, **STRIDES),
    op("TRANSPOSE_CONV", [3, 8, 4, 2], weights(2, 3, 2, 3, axis=0), _rows(3, 4, 4, 3), floats(2), out=F32, **STRIDES),
    op(
        "FULLY_CONNECTED",
        _rows(3, 16),
        const(_any((4, 16), "int8").view("uint8"), q=(0.01, 0)),
        floats(4),
        keepNumDims=False,
    ),
    op("BATCH_MATMUL", _rows(3, 2, 9), weights(9, 4), asymmetricQuantizeInputs=True),
    [op("EMBEDDING_LOOKUP", fed([2, 0]), weights(3, 4, axis=axis), out=F32) for axis in (None, 0)],
    op("EMBEDDING_LOOKUP", fed([2, 0]), packed_int4(3, 4, q=([0.1, 0.2, 0.3], 0)), out=F32),
    op("EMBEDDING_LOOKUP", fed([2, 0]), packed_int4(3, 64, blocks=(const(floats(3, 2), "float16"), 32)), out=F32),
]


def _case(model, dtype):
    """For int16, LiteRT interpolates tanh in a table, which is itself up to two steps from the true value."""
    return Case(model, dtype, steps=2 if str(Case(model, dtype)) == "TANH-int16" else 1)


_BLOCKED = packed_int4(8, 64, blocks=(const(floats(8, 2, low=0.01, high=0.02), "float16"), 32))

CASES = [
    *(_case(model, dtype) for dtype in _ZERO for model in (*_layers(dtype), *_others(dtype))),
    *(Case(model, label) for label, model in _SINGLE.items()),
    *(Case(model, "hybrid") for model in _HYBRID),
    # LiteRT rounds the activations to int8, and strop does not.
    Case(
        op("FULLY_CONNECTED", x(3, 64), _BLOCKED, floats(8), keepNumDims=True),
        "blockwise",
        tolerance=0.01,
        kernels=OPTIMIZED,
    ),
]
