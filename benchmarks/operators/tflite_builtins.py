"""Cases for TFLite's operators. `n` is the scale: 1 for a realistic size."""

import struct
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from benchmarks.operators.case import Case
from benchmarks.operators.operands import (
    Operand,
    between,
    boxes,
    distinct,
    fixed,
    flags,
    given,
    real,
    scores,
    weights,
    whole,
    words,
)
from benchmarks.operators.tflite_models import builtin, several
from tests.formats.tflite.cases.control import function, once
from tests.formats.tflite.models import Graph, Tensor, op, state

F32, I32 = "float32", "int32"
_UNARY = """ABS CEIL COS ELU EXP FLOOR GELU HARD_SWISH LOGISTIC NEG RELU RELU6 RELU_0_TO_1 RELU_N1_TO_1 ROUND SIGN SIN
    SQUARE TANH ZEROS_LIKE"""
_BINARY = "ADD SUB MUL DIV MAXIMUM MINIMUM SQUARED_DIFFERENCE FLOOR_DIV FLOOR_MOD POW ATAN2"
_VALID, _TANH = 1, 4


def _indices(high: int, *shape: int) -> Operand:
    return whole(0, high, *shape, dtype=I32)


def _strides(size: int) -> dict[str, int]:
    return {"strideH": size, "strideW": size}


def cases(n: int) -> Iterator[Case]:
    for group in (
        _elementwise,
        _reductions,
        _movement,
        _indexing,
        _layers,
        _detection,
        _recurrent,
        _quantized,
        _control,
        _audio,
        _stablehlo,
    ):
        yield from group(n)


def _elementwise(n: int) -> Iterator[Case]:
    shape = (1, 28 * n, 56, 64)
    x, positive, mask, numbers = real(*shape), between(0.5, 4, *shape), flags(*shape), whole(1, 30, *shape, dtype=I32)
    yield from (builtin(name, x) for name in _UNARY.split())
    yield from (builtin(name, positive) for name in ("LOG", "SQRT", "RSQRT"))
    yield from (builtin("GELU", x, approximate=True), builtin("LEAKY_RELU", x, alpha=0.1))
    yield from (builtin("PRELU", x, weights(1, 1, 64)), builtin("ADD_N", x, x, x))
    yield from (builtin(name, positive, positive) for name in _BINARY.split())
    yield from (builtin(name, x, real(1, 1, 1, 64)) for name in ("ADD", "MUL"))
    for name in ("ADD", "MUL", "DIV", "FLOOR_DIV", "FLOOR_MOD", "BITWISE_XOR", "RIGHT_SHIFT"):
        yield builtin(name, numbers, numbers)
    for name in ("EQUAL", "NOT_EQUAL", "LESS", "LESS_EQUAL", "GREATER", "GREATER_EQUAL"):
        yield builtin(name, x, x, out=bool)
    yield from (builtin("LOGICAL_AND", mask, mask), builtin("LOGICAL_OR", mask, mask), builtin("LOGICAL_NOT", mask))
    yield from (builtin(name, mask, x, x, out=F32) for name in ("SELECT", "SELECT_V2"))
    yield from (builtin("CAST", source, out=F32) for source in (numbers, mask, whole(0, 256, *shape, dtype="uint8")))
    yield from (builtin(name, x, out=I32) for name in ("CAST", "BITCAST"))
    yield builtin("FAKE_QUANT", x, min=-2.0, max=2.0, numBits=8, tolerance=1e-2)
    yield from (builtin("BUCKETIZE", x, out=I32, boundaries=np.linspace(-3, 3, size).tolist()) for size in (10, 1000))
    for name in ("RANDOM_UNIFORM", "RANDOM_STANDARD_NORMAL"):
        yield builtin(name, list(shape), out=F32, seed=1, random=True)
    yield builtin("MULTINOMIAL", real(4, 5000 * n), 2000, out="int64", seed=1, random=True)
    for name in ("REAL", "IMAG", "COMPLEX_ABS"):
        yield several(name, lambda z, name=name: op(name, op("CAST", z, out="complex64"), out=F32), x)
    for frames, size in (((100 * n, 1, 512), [1, 512]), ((n, 64, 64), [64, 64]), ((n, 1, 16384), [1, 16384])):
        yield several("RFFT2D", _spectrum, real(*frames), size)


def _spectrum(x: Tensor, size: list[int]) -> list[Tensor]:
    spectrum = op("RFFT2D", x, size, out="complex64")
    return [op(part, spectrum, out=F32) for part in ("REAL", "IMAG")]


def _reductions(n: int) -> Iterator[Case]:
    image, rows = between(0.99, 1.01, 1, 28 * n, 56, 64), real(128 * n, 768)
    for name in ("SUM", "MEAN", "REDUCE_PROD", "REDUCE_MAX", "REDUCE_MIN"):
        yield from (builtin(name, image, axes, keepDims=True, tolerance=1e-3) for axes in ([1, 2], [3]))
    yield from (builtin(name, flags(128 * n, 768, share=0.001), [1]) for name in ("REDUCE_ANY", "REDUCE_ALL"))
    for name in ("ARG_MAX", "ARG_MIN"):
        yield from (builtin(name, x, -1, out=I32, outputType=2) for x in (rows, real(1, 128 * n, 128, 21)))
    yield from (builtin("CUMSUM", rows, axis, exclusive=False) for axis in (0, 1))
    yield from (builtin("SOFTMAX", x, beta=1.0) for x in (rows, real(n, 50257), real(1917 * n, 91), real(20000 * n, 2)))
    yield from (builtin("LOG_SOFTMAX", rows), builtin("L2_NORMALIZATION", rows, fusedActivationFunction=0))
    yield builtin("LOCAL_RESPONSE_NORMALIZATION", image, radius=2, bias=1.0, alpha=1e-4, beta=0.75)
    yield builtin("REDUCE_WINDOW", rows, 0.0, *np.int64([[3, 3], [2, 2], [1, 1]]), reduceFunction=1)


def _movement(n: int) -> Iterator[Case]:
    x, picture, sides = real(1, 28 * n, 56, 64), real(1, 224 * n, 224, 3), [[0, 0], [1, 1], [1, 1], [0, 0]]
    yield from (builtin("RESHAPE", x, [-1, 64]), builtin("SQUEEZE", x, squeezeDims=[0]), builtin("EXPAND_DIMS", x, 0))
    yield from (builtin("SHAPE", x, out=I32, outType=2), builtin("RANK", x, out=I32))
    yield builtin("BROADCAST_ARGS", given([n, 1], I32), given([1, 7], I32))
    for image in (x, picture):
        yield from (builtin("TRANSPOSE", image, order) for order in ([0, 3, 1, 2], [0, 2, 1, 3]))
        yield from (builtin("REVERSE_V2", image, [axis]) for axis in (2, 3))
        yield from (builtin("CONCATENATION", image, image, axis=3), builtin("PAD", image, sides))
        yield from (builtin("MIRROR_PAD", image, sides, mode=0), builtin("SPACE_TO_DEPTH", image, blockSize=2))
        yield builtin("STRIDED_SLICE", image, [0] * 4, list(image.shape), [1, 2, 2, 1], beginMask=0)
    yield from (
        builtin("TRANSPOSE", real(512 * n, 512), [1, 0]),
        builtin("TRANSPOSE", real(3, 224 * n, 224), [1, 2, 0]),
    )
    yield from (builtin("PACK", x, x, valuesCount=2, axis=axis) for axis in (0, 4))
    yield builtin("UNPACK", picture, out=[F32] * 3, num=3, axis=3)
    yield builtin("SPLIT", 3, x, out=[F32] * 2, numSplits=2)
    yield builtin("SPLIT_V", x, [4, 60], 3, out=[F32] * 2, numSplits=2)
    yield from (builtin("SLICE", x, [0, 1, 1, 0], [1, -1, 50, 32]), builtin("PADV2", x, sides, 1.0))
    yield from (builtin("TILE", real(128 * n, 64), [2, 6]), builtin("BROADCAST_TO", real(128 * n, 1), [128 * n, 768]))
    yield builtin("FILL", [128 * n, 768], given(1.5, F32), out=F32)
    yield from (builtin("DILATE", x, [1, 2, 2, 1], 0.0), builtin("DEPTH_TO_SPACE", x, blockSize=2))
    yield builtin("SPACE_TO_BATCH_ND", x, [2, 2], [[2, 2], [2, 2]])
    yield builtin("BATCH_TO_SPACE_ND", real(4, 14 * n, 28, 64), [2, 2], [[1, 1], [1, 1]])
    yield builtin("REVERSE_SEQUENCE", real(8 * n, 50, 256), _indices(51, 8 * n), seqDim=1, batchDim=0)
    yield from (builtin("MATRIX_DIAG", real(n, 256)), builtin("MATRIX_SET_DIAG", real(n, 256, 256), real(n, 256)))
    yield from (builtin("RANGE", given(0, t), given(10000 * n, t), given(1, t)) for t in (I32, F32))


def _indexing(n: int) -> Iterator[Case]:
    rows, tokens, table = real(1000 * n, 64), _indices(8000, 128 * n), weights(8000, 384)
    yield from (builtin("GATHER", table, tokens, axis=0), builtin("GATHER", rows, _indices(64, 32), axis=1))
    yield builtin("GATHER", real(8, 2000, 4), _indices(2000, 8, 300 * n), axis=1, batchDims=1)
    yield builtin("GATHER_ND", real(64, 64, 16), _indices(64, 2000 * n, 2))
    yield builtin("EMBEDDING_LOOKUP", tokens, table, out=F32)
    places = given(np.argwhere(np.ones((16 * n, 8))), I32)
    sparse = tokens, places, [16 * n, 8], between(0.5, 1, 128 * n), table
    yield builtin("EMBEDDING_LOOKUP_SPARSE", *sparse, out=F32, combiner=1)
    keys = np.arange(0, 30000, 3, dtype=I32)
    yield builtin("HASHTABLE_LOOKUP", _indices(30000, 1000 * n), keys, weights(10000, 16), out=[F32, "uint8"])
    yield builtin("SCATTER_ND", _indices(2000, 1000 * n, 1), rows, [2000, 64], out=F32)
    dense = distinct(100_000 * n, 5000 * n, dtype=I32), [100_000 * n], real(5000 * n), 0.0
    yield builtin("SPARSE_TO_DENSE", *dense, out=F32, validateIndices=False)
    yield builtin("DYNAMIC_UPDATE_SLICE", real(1, 256 * n, 8, 64), real(1, 1, 8, 64), given([0, 17, 0, 0], I32))
    yield from (
        builtin("ONE_HOT", _indices(size, 100_000 * n // size), size, 1.0, 0.0, out=F32, axis=-1) for size in (10, 1000)
    )
    yield builtin("SEGMENT_SUM", rows, given(np.arange(1000 * n) // 10, I32))
    for name in ("SUM", "PROD", "MIN", "MAX"):
        yield builtin(f"UNSORTED_SEGMENT_{name}", rows, _indices(100 * n, 1000 * n), 100 * n)
    for shape, count in (((1, 50000 * n), 50), ((100 * n, 1000), 5), ((1, 5000 * n), 5000 * n)):
        yield builtin("TOPK_V2", real(*shape), count, out=[F32, I32])
    yield from (builtin("UNIQUE", _indices(kinds, 20000 * n), out=[I32, I32], idxOutType=2) for kinds in (100, 10**9))
    yield from (builtin("WHERE", flags(256 * n, 256, share=share), out="int64") for share in (0.01, 0.5))


def _layers(n: int) -> Iterator[Case]:
    x, picture, bias = real(1, 28 * n, 28, 32), real(1, 112 * n, 112, 3), weights(32)
    yield from (builtin("CONV_2D", x, weights(32, size, size, 32), bias, **_strides(1)) for size in (1, 3))
    yield builtin("CONV_2D", picture, weights(32, 3, 3, 3), bias, **_strides(2))
    for size, stride in ((3, 1), (5, 2)):
        yield builtin("DEPTHWISE_CONV_2D", x, weights(1, size, size, 32), bias, depthMultiplier=1, **_strides(stride))
    yield builtin("DEPTHWISE_CONV_2D", picture, weights(1, 3, 3, 24), weights(24), depthMultiplier=8, **_strides(2))
    volume, filters = real(1, 4 * n, 16, 16, 16), weights(3, 3, 3, 16, 16)
    yield builtin("CONV_3D", volume, filters, weights(16), strideD=1, **_strides(1))
    yield builtin("CONV_3D_TRANSPOSE", [1, 8 * n, 32, 32, 16], filters, volume, out=F32, strideD=2, **_strides(2))
    for size, stride in ((2, 2), (3, 2), (8, 4)):
        shape = [1, 28 * n * stride, 28 * stride, 16]
        yield builtin("TRANSPOSE_CONV", shape, weights(16, size, size, 32), x, out=F32, **_strides(stride))
    upsampled, options = Tensor(F32, (1, 56 * n, 56, 32)), struct.pack("<3i", 1, 2, 2)
    yield builtin("Convolution2DTransposeBias", x, weights(32, 2, 2, 32), bias, out=upsampled, custom=options)
    for name in ("MAX_POOL_2D", "AVERAGE_POOL_2D", "L2_POOL_2D"):
        for image, size, stride in ((real(1, 56 * n, 56, 64), 3, 2), (picture, 2, 2), (real(1, 128 * n, 128, 1), 9, 1)):
            yield builtin(name, image, filterHeight=size, filterWidth=size, **_strides(stride))
    yield from (builtin("FULLY_CONNECTED", real(rows * n, 512), weights(512, 512), weights(512)) for rows in (1, 32))
    yield from (builtin("BATCH_MATMUL", real(12 * n, 64, 64), real(12 * n, 64, 64), adjY=x) for x in (False, True))
    for name in ("RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR"):
        yield from (builtin(name, image, [56 * n, 56], halfPixelCenters=True) for image in (x, picture))
        yield builtin(name, real(1, 32 * n, 32, 1), [256 * n, 256], halfPixelCenters=True)


def _detection(n: int) -> Iterator[Case]:
    for share in (0.1, 1):
        found = boxes(2000 * n), scores(2000 * n, share=share), 100, 0.5, 0.25
        yield builtin("NON_MAX_SUPPRESSION_V4", *found, out=[I32, I32])
        yield from (builtin("NON_MAX_SUPPRESSION_V5", *found, sigma, out=[I32, F32, I32]) for sigma in (0.0, 0.5))
    options = {"max_detections": 10, "max_classes_per_detection": 1, "num_classes": 90, "nms_score_threshold": 0.3}
    options |= {"nms_iou_threshold": 0.6, "y_scale": 10.0, "x_scale": 10.0, "h_scale": 5.0, "w_scale": 5.0}
    inputs = real(1, 1917 * n, 4), scores(1, 1917 * n, 91, share=1e-3), fixed(between(0.1, 0.9, 1917 * n, 4))
    for regular in (False, True):
        yield builtin(
            "TFLite_Detection_PostProcess", *inputs, out=[F32] * 4, custom=options | {"use_regular_nms": regular}
        )


def _recurrent(n: int) -> Iterator[Case]:
    size, tanh = 128, {"fusedActivationFunction": _TANH}
    x, step, matrix, bias = real(30 * n, 1, size), real(n, size), weights(size, size), weights(size)
    cell = *[matrix] * 8, None, None, None, *[bias] * 4, None, None

    def states(count: int, batch: int = 1) -> list[Tensor]:
        return [state((batch, size)) for _ in range(count)]

    yield builtin("LSTM", step, *cell, *states(2, n), **tanh)
    yield builtin("UNIDIRECTIONAL_SEQUENCE_LSTM", x, *cell, *states(2), timeMajor=True, **tanh)
    both = {"out": [F32] * 2, "timeMajor": True, **tanh}
    yield builtin("BIDIRECTIONAL_SEQUENCE_LSTM", x, *cell, *cell, *states(4), *[None] * 9, **both)
    yield builtin("RNN", step, matrix, matrix, bias, *states(1, n), **tanh)
    yield builtin("UNIDIRECTIONAL_SEQUENCE_RNN", x, matrix, matrix, bias, *states(1), timeMajor=True, **tanh)
    cells = [part for start in states(2) for part in (matrix, matrix, bias, start)]
    yield builtin("BIDIRECTIONAL_SEQUENCE_RNN", x, *cells, None, None, None, **both)
    yield builtin("SVDF", step, matrix, weights(size, 16), bias, state((n, 16 * size)), rank=1)


def _int8(*shape: int, scale: float = 0.02, zero: int = -5) -> Operand:
    return replace(whole(-127, 128, *shape, dtype="int8"), quantization=(scale, zero))


def _quantized(n: int) -> Iterator[Case]:
    def rounded(name: str, *operands: Any, to: tuple[float, int] = (0.04, 3), **options: Any) -> Case:
        return builtin(name, *operands, out=Tensor("int8", q=to), steps=1, **options)

    def filters(*shape: int) -> Operand:
        return fixed(_int8(*shape, scale=0.001, zero=0))

    x, small, rows, same = _int8(1, 56 * n, 56, 64), _int8(1, 28 * n, 28, 32), _int8(32 * n, 512), (0.02, -5)
    bias = replace(fixed(_indices(999, 32)), quantization=(0.02 * 0.001, 0))
    yield from (rounded("QUANTIZE", real(*x.shape)), rounded("QUANTIZE", x), builtin("DEQUANTIZE", x, out=F32))
    yield from (rounded(name, x, x) for name in ("ADD", "SUB", "MUL"))
    yield from (rounded("HARD_SWISH", x), rounded("RELU", x), rounded("LEAKY_RELU", x, alpha=0.1))
    yield from (rounded("LOGISTIC", x, to=(1 / 256, -128)), rounded("TANH", x, to=(1 / 128, 0)))
    yield from (rounded("SOFTMAX", rows, to=(1 / 256, -128), beta=1.0), rounded("MEAN", x, [1, 2], keepDims=True))
    yield from (rounded("CONV_2D", small, filters(32, size, size, 32), bias, **_strides(1)) for size in (1, 3))
    yield rounded("DEPTHWISE_CONV_2D", small, filters(1, 3, 3, 32), bias, depthMultiplier=1, **_strides(1))
    yield rounded("TRANSPOSE_CONV", [1, 56 * n, 56, 32], filters(32, 3, 3, 32), small, bias, **_strides(2))
    yield rounded("FULLY_CONNECTED", rows, filters(512, 512), None)
    yield builtin("FULLY_CONNECTED", real(32 * n, 512), filters(512, 512), None, tolerance=2e-2)
    for name in ("MAX_POOL_2D", "AVERAGE_POOL_2D"):
        yield rounded(name, x, to=same, filterHeight=3, filterWidth=3, padding=_VALID, **_strides(2))
    for name in ("RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR"):
        yield rounded(name, small, [56 * n, 56], to=same, halfPixelCenters=True)
    yield from (builtin("TRANSPOSE", x, [0, 3, 1, 2]), builtin("PAD", x, [[0, 0], [1, 1], [1, 1], [0, 0]]))
    yield from (builtin("CONCATENATION", x, x, axis=3), builtin("ARG_MAX", rows, 1, out=I32, outputType=2))


def _control(n: int) -> Iterator[Case]:
    x = real(128 * n, 768)
    negated, rectified = (function(lambda a, name=name: [op(name, a)], (F32, x.shape)) for name in ("NEG", "RELU"))
    branches = {"thenSubgraphIndex": negated, "elseSubgraphIndex": rectified}
    yield builtin("IF", given([True], "bool"), x, out=F32, **branches)
    yield builtin("STABLEHLO_COMPOSITE", x, name="negate", compositeAttributes=[0], decompositionSubgraphIndex=negated)
    types = (I32, ()), (F32, (256,))
    condition = function(lambda i, h: [op("GREATER", i, 0, out=bool)], *types)
    body = function(lambda i, h: [op("SUB", i, 1), op("TANH", h)], *types)
    loop = {"out": [Tensor(*type_) for type_ in types], "condSubgraphIndex": condition, "bodySubgraphIndex": body}
    yield builtin("WHILE", given(100 * n, I32), real(256), **loop)
    yield several("ASSIGN_VARIABLE READ_VARIABLE VAR_HANDLE CALL_ONCE", _accumulated, weights(*x.shape), x)
    names, numbers = fixed(given([f"word{i}" for i in range(5000)], "object")), fixed(distinct(6000, 5000))
    table = "HASHTABLE_FIND HASHTABLE HASHTABLE_IMPORT HASHTABLE_SIZE"
    yield several(table, _looked_up, words(6000, 1000 * n), names, numbers, fixed(given([-1], "int64")))
    yield several(table, _looked_up, whole(0, 6000, 1000 * n), numbers, names, fixed(given(["none"], "object")))


def _accumulated(first: Tensor, x: Tensor) -> Graph:
    """Adds x to a variable, and gives the sum."""
    start, handle = (op("VAR_HANDLE", out="RESOURCE", container="", sharedName="sum") for _ in range(2))
    total = op("ADD", op("READ_VARIABLE", handle, out=Tensor(F32, x.shape)), x)
    return Graph(
        [total],
        effects=[once(op("ASSIGN_VARIABLE", start, first, out=[])), op("ASSIGN_VARIABLE", handle, total, out=[])],
    )


def _looked_up(queries: Tensor, keys: Tensor, values: Tensor, missing: Tensor) -> Graph:
    types = {"keyDtype": 5, "valueDtype": 4} if keys.dtype == object else {"keyDtype": 4, "valueDtype": 5}
    empty, table = (op("HASHTABLE", out=Tensor("RESOURCE", (1,)), tableId=1, **types) for _ in range(2))
    results = [
        op("HASHTABLE_FIND", table, queries, missing, out=values.dtype),
        op("HASHTABLE_SIZE", table, out="int64"),
    ]
    return Graph(results, effects=[once(op("HASHTABLE_IMPORT", empty, keys, values, out=[]))])


def _audio(n: int) -> Iterator[Case]:
    window = {"window_size": 480, "stride": 160, "magnitude_squared": True}
    yield builtin("AudioSpectrogram", real(16000 * n, 1), custom=window)
    bands = {"lower_frequency_limit": 20.0, "upper_frequency_limit": 4000.0}
    bands |= {"filterbank_channel_count": 40, "dct_coefficient_count": 13}
    yield builtin("Mfcc", between(0, 9, 1, 100 * n, 257), 16000, custom=bands)


def _stablehlo(n: int) -> Iterator[Case]:
    x, numbers, rows = real(1, 28 * n, 56, 64), _indices(9, 1, 28 * n, 56, 64), real(1000, 64)
    yield from (builtin(f"STABLEHLO_{name}", x, x) for name in ("ADD", "MULTIPLY", "MAXIMUM", "MINIMUM"))
    yield from (builtin(f"STABLEHLO_{name}", numbers, numbers) for name in ("AND", "SHIFT_LEFT"))
    sides = [0, 1, 1, 0]
    for gaps in ([0] * 4, sides):
        yield builtin("STABLEHLO_PAD", x, 0.0, edgePaddingLow=sides, edgePaddingHigh=sides, interiorPadding=gaps)
    larger = function(lambda a, b: [op("MAXIMUM", a, b)], (F32, ()), (F32, ()))
    window = {"windowDimensions": [1, 3, 3, 1], "windowStrides": [1, 2, 2, 1], "padding": [0] * 8}
    window |= {"windowDilations": [1] * 4, "baseDilations": [1] * 4, "bodySubgraphIndex": larger}
    yield builtin("STABLEHLO_REDUCE_WINDOW", x, -np.inf, **window)
    taken = {"sliceSizes": [1, 64], "offsetDims": [1], "collapsedSliceDims": [0], "startIndexMap": [0]}
    yield builtin(
        "STABLEHLO_GATHER", rows, _indices(1000, 100 * n, 1), out=Tensor(F32, (1, 1)), indexVectorDim=1, **taken
    )
    put = {"updateWindowDims": [1], "insertedWindowDims": [0], "scatterDimsToOperandDims": [0], "indexVectorDim": 1}
    put["updateComputationSubgraphIndex"] = function(lambda a, b: [op("STABLEHLO_ADD", a, b)], (F32, ()), (F32, ()))
    yield builtin("STABLEHLO_SCATTER", rows, _indices(1000, 100 * n, 1), real(100 * n, 64), **put)
    branches = tuple(function(lambda a, name=name: [op(name, a)], (F32, x.shape)) for name in ("NEG", "ABS"))
    yield builtin("STABLEHLO_CASE", given(1, I32), x, out=F32, branchSubgraphIndices=branches)
