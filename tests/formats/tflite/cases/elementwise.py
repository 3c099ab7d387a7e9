"""Elementwise operators and reductions."""

import numpy as np

from tests.formats.tflite.models import Tensor, const, fed, op
from tests.formats.tflite.oracle import OPTIMIZED, Case, as_cases, floats, integers, seed, x

seed(1)


def _complex(*shape):
    return op("RFFT2D", x(*shape), list(shape[-2:]), out="complex64")


def _parts(z):
    return [op(name, z, out="float32") for name in ("REAL", "IMAG", "COMPLEX_ABS")]


def _flags(*shape):
    return fed(floats(*shape) > 0)


_UNARY = "ABS CEIL COS ELU EXP FLOOR HARD_SWISH LOGISTIC NEG RELU RELU6 RELU_0_TO_1 RELU_N1_TO_1 SIGN SIN SQUARE TANH"
_COMPARISONS = "EQUAL NOT_EQUAL LESS LESS_EQUAL GREATER GREATER_EQUAL"
_REDUCTIONS = "SUM MEAN REDUCE_PROD REDUCE_MAX REDUCE_MIN"
_SIGNED = [7, -7, 7, -7, 0, 6], [2, 2, -2, -2, 3, -3]

CASES = as_cases(
    [
        [op(name, x(2, 9, low=-7, high=7)) for name in _UNARY.split()],
        [op(name, x(2, 9, low=0.1)) for name in ("LOG", "SQRT", "RSQRT")],
        op("ROUND", fed([0.5, 1.5, 2.5, -0.5, -1.5, 0.3])),
        [op("GELU", x(19), approximate=approximate) for approximate in (False, True)],
        [op("LEAKY_RELU", x(19), alpha=1.5), op("PRELU", x(1, 2, 3, 4), floats(1, 1, 4))],
        [op("ZEROS_LIKE", x(2, 3)), op("ZEROS_LIKE", fed(integers(3)))],
        [
            op(name, x(2, 1, 5), x(3, 1), fusedActivationFunction=i)
            for i, name in enumerate(["DIV", "SUB", "MUL", "ADD"])
        ],
        [
            op(name, x(2, 1, 5), x(3, 1))
            for name in ("MAXIMUM", "MINIMUM", "SQUARED_DIFFERENCE", "FLOOR_DIV", "FLOOR_MOD")
        ],
        [op("POW", x(7, low=0.1), x(7)), op("POW", fed([2, -3]), fed([5, 3])), op("ATAN2", x(17), x(17))],
        [op(name, *map(fed, _SIGNED)) for name in ("ADD", "SUB", "MUL", "DIV", "FLOOR_DIV", "FLOOR_MOD")],
        [op(name, fed(integers(3, 9, high=-7)), fed(integers(9, high=-7)), out=bool) for name in _COMPARISONS.split()],
        [
            op("LOGICAL_AND", _flags(2, 9), _flags(9)),
            op("LOGICAL_OR", _flags(9), _flags(9)),
            op("LOGICAL_NOT", _flags(9)),
        ],
        [op("BITWISE_XOR", *map(fed, _SIGNED)), op("RIGHT_SHIFT", fed([-64, 64, 5, -5]), fed([2, 3, 0, 31]))],
        [op("ADD_N", *(x(2, 5) for _ in range(5))), op("ADD_N", fed(integers(4)), fed(integers(4)))],
        [op("SELECT", _flags(*shape), x(4, 4), x(4, 4), out="float32") for shape in ((4,), (4, 4), ())],
        op("SELECT_V2", _flags(4), x(3, 1), x(3, 4), out="float32"),
        [op("CAST", x(9, low=-9, high=9), out=dtype) for dtype in ("int32", "int64", "bool", "float16")],
        [op("CAST", fed(integers(9, low=-300, high=300)), out=dtype) for dtype in ("uint8", "float32", "int16")],
        [op("BITCAST", x(2, 3), out=dtype) for dtype in ("int32", "uint8", "int16")],
        op("BITCAST", fed(integers(3, 4, low=-128, high=127, dtype="int8")), out="uint32"),
        [op("FAKE_QUANT", x(50), min=low, max=1.3, numBits=bits) for low, bits in ((-0.9, 8), (0.2, 4))],
        op("BUCKETIZE", fed([-5.0, 0, 3, 10, 11]), out="int32", boundaries=[0.0, 1.0, 10.0]),
        op("DEQUANTIZE", const(floats(5), "float16"), out="float32"),
        [op(name, x(2, 3, 4), [0, -1, 2], keepDims=name == "SUM") for name in _REDUCTIONS.split()],
        [op(name, fed(integers(3, 4)), [1], keepDims=False) for name in _REDUCTIONS.split()],
        op("SUM", x(2, 3, 4), fed([1]), keepDims=False),
        op("SUM", x(0), [0], keepDims=True),
        [op(name, _flags(9, 2), [1], keepDims=False) for name in ("REDUCE_ANY", "REDUCE_ALL")],
        op("ARG_MAX", fed(integers(3, 20, low=0, high=3)), [-1], out="int32", outputType=2),
        op("ARG_MIN", x(3, 4, 5), 1, out="int64", outputType=4),
        [op("CUMSUM", x(3, 4), 1, exclusive=bool(i & 1), reverse=bool(i & 2)) for i in range(4)],
        [op("SOFTMAX", x(2, 3, 7), beta=0.5), op("LOG_SOFTMAX", x(2, 7))],
        op("L2_NORMALIZATION", fed(floats(3, 5) * np.float32([[1], [0], [1e-8]])), fusedActivationFunction=0),
        Case(  # the reference kernel's window ends one short of TensorFlow's
            op("LOCAL_RESPONSE_NORMALIZATION", x(1, 2, 2, 7), radius=2, bias=1.5, alpha=0.3, beta=0.75),
            kernels=OPTIMIZED,
        ),
        op("REDUCE_WINDOW", x(7, 8), 1.0, *np.int64([[2, 3], [2, 1], [1, 2]]), reduceFunction=1),
        op("REDUCE_WINDOW", x(7, 8), 1.0, *np.int64([[3, 2], [1, 3], [2, 1]]), reduceFunction=4),
        _parts(_complex(2, 4, 8)),
        _parts(op("RFFT2D", x(3, 9), [4, 8], out="complex64")),
        _parts(op("RFFT2D", x(2, 1, 2000, low=-0.02, high=0.02), [1, 2048], out="complex64")),
        _parts(op("RESHAPE", op("MUL", _complex(2, 4), _complex(2, 4)), [6])),
        _parts(op("MUL", op("CAST", x(3), out="complex64"), floats(6).view("complex64"))),
        op("CAST", _complex(2, 4), out=Tensor("float32")),
    ]
)
