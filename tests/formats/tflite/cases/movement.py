"""Operators that reshape, cut, join, pad and index."""

import numpy as np

from tests.formats.tflite.models import const, fed, op
from tests.formats.tflite.oracle import as_cases, floats, integers, seed, x

seed(3)

F32 = "float32"


def _strided(begin, end, strides, **masks):
    return op("STRIDED_SLICE", x(4, 5, 6), begin, end, strides, **{"beginMask": 0, **masks})


CASES = as_cases(
    [
        [
            op("RESHAPE", x(2, 3, 4), [4, -1]),
            op("RESHAPE", x(2, 3), newShape=[3, 2]),
            op("RESHAPE", x(1), newShape=[0]),
        ],
        op("RESHAPE", x(2, 3, 4), fed([-1, 6])),
        op("RESHAPE", x(2, 3), op("SHAPE", x(3, 2), out="int32", outType=2)),
        [op("RANK", x(2, 3), out="int32"), op("SHAPE", x(3, 2), out="int64", outType=4)],
        [op("SQUEEZE", x(1, 3, 1), squeezeDims=axes) for axes in ([], [-1])],
        [op("EXPAND_DIMS", x(2, 3), -1), op("TRANSPOSE", x(2, 3, 4), [2, 0, 1]), op("REVERSE_V2", x(2, 3, 4), [1, 2])],
        op("CONCATENATION", x(2, 3), x(2, 1), floats(2, 2), axis=-1),
        op("PACK", x(2, 3), x(2, 3), valuesCount=2, axis=-1),
        op("UNPACK", x(2, 3, 2), out=[F32] * 3, num=3, axis=1),
        op("SPLIT", 1, x(2, 6), out=[F32] * 3, numSplits=3),
        op("SPLIT_V", x(2, 7), [2, -1, 1], -1, out=[F32] * 3, numSplits=3),
        op("SPLIT_V", x(7, 2), fed([-1, 3]), 0, out=[F32] * 2, numSplits=2),
        [op("SLICE", x(4, 5), [1, 2], [2, -1]), op("SLICE", x(4, 5), fed([1, 2]), fed([-1, 2]))],
        [
            _strided([1, -4, 0], [3, 9, 6], [1, 1, 2]),
            _strided([3, 4, -1], [0, -9, 1], [-1, -2, -3]),
            _strided([1, 1, 1], [2, 2, 2], [1, -1, 1], beginMask=3, endMask=6),
            _strided([-1, 2], [0, 3], [1, 1], shrinkAxisMask=3),
            _strided([0, 0, 1], [0, 0, 4], [1, 1, 1], ellipsisMask=2, newAxisMask=1),
            _strided([1, 1, 2], [2, 3, 1], [1, 1, 1], offset=True),
            _strided([2], [1], [1]),
        ],
        _strided(fed([1, -2, 5]), fed([2, 5, 0]), [1, 1, -2], shrinkAxisMask=1),
        [op("PAD", x(2, 3), [[1, 0], [2, 3]]), op("PADV2", x(2, 3), fed([[1, 0], [2, 3]]), fed([1.5]))],
        [op("MIRROR_PAD", x(3, 4), [[2, 1], [0, 3]], mode=mode) for mode in (0, 1)],
        [op("TILE", x(2, 3), [2, 3]), op("TILE", x(2), fed([3])), op("BROADCAST_TO", x(3, 1), [2, 3, 4])],
        op("BROADCAST_ARGS", fed([3, 1]), fed([2, 1, 4])),
        [op("FILL", [2, 3], fed(1.5), out=F32), op("FILL", fed([2, 0]), 7, out="int32")],
        op("DILATE", x(2, 3), [3, 2], 9.0),
        [op("SPACE_TO_DEPTH", x(2, 4, 6, 3), blockSize=2), op("DEPTH_TO_SPACE", x(2, 2, 3, 18), blockSize=3)],
        [
            op("SPACE_TO_BATCH_ND", x(2, 3, 5, 2), [2, 3], [[1, 0], [1, 3]]),
            op("SPACE_TO_BATCH_ND", x(1, 5, 2), [2], [[0, 1]]),
        ],
        [
            op("BATCH_TO_SPACE_ND", x(12, 2, 3, 2), [2, 3], [[1, 0], [1, 3]]),
            op("BATCH_TO_SPACE_ND", x(2, 3, 2), [2], [[0, 1]]),
        ],
        [op("GATHER", x(3, 4, 2), fed([[3, 0], [1, 1]]), axis=1), op("GATHER", x(3, 4), 2, axis=-1)],
        op("GATHER", x(2, 3, 4, 2), fed(integers(2, 5, 1, low=0, high=3)), axis=2, batchDims=1),
        op("GATHER", x(2, 4), fed(integers(2, 3, low=0, high=3, dtype="int64")), axis=1, batchDims=-1),
        op("GATHER", ["a", "bc", ""], fed([1, 2, 0]), axis=0),
        op("GATHER_ND", x(3, 4, 2), fed([[2, 3], [0, 1]])),
        op("SCATTER_ND", fed([[1], [3], [1]]), x(3, 2), [5, 2], out=F32),
        op("SPARSE_TO_DENSE", fed([[0, 1], [2, 0]]), [3, 2], x(2), -1.0, out=F32, validateIndices=False),
        op("SPARSE_TO_DENSE", fed([1, 3]), fed([5]), 2.0, fed(0.5), out=F32, validateIndices=False),
        [op("DYNAMIC_UPDATE_SLICE", x(4, 5, 2), x(2, 2, 2), fed(start)) for start in ([1, 2, 0], [9, -1, 1])],
        [op("REVERSE_SEQUENCE", x(4, 3, 4), fed([4, 0, 2, 3]), seqDim=t, batchDim=2 - t) for t in (0, 2)],
        [op("ONE_HOT", fed([[0, 2], [-1, 5]]), 3, 2.0, -1.0, out=F32, axis=axis) for axis in (-1, 0, 1)],
        [op("MATRIX_DIAG", x(2, 3)), op("MATRIX_SET_DIAG", x(2, 4, 3), x(2, 3)), op("MATRIX_SET_DIAG", x(2, 3), x(2))],
        [op("SEGMENT_SUM", x(4, 2), fed([0, 0, 1, 2])), op("SEGMENT_SUM", fed(integers(3)), [0, 1, 1])],
        op("SEGMENT_SUM", x(0, 3), fed([], "int32")),
        [op(f"UNSORTED_SEGMENT_{name}", x(5, 2), fed([2, 0, -1, 2, 0]), 4) for name in ("SUM", "PROD", "MIN", "MAX")],
        op("UNSORTED_SEGMENT_MAX", fed(integers(2, 2, 3)), fed([[0, 2], [2, 2]]), fed([3])),
        op("TOPK_V2", fed(integers(3, 9, low=0, high=4)), fed(4), out=["int32", "int32"]),
        op("UNIQUE", fed([3.0, 1, 3, 7, 1, 0]), out=[F32, "int32"], idxOutType=2),
        op("WHERE", fed(floats(3, 4) > 0), out="int64"),
        [
            op("RANGE", fed(a), fed(b), fed(c))
            for a, b, c in ((0, 10, 3), (10, 0, -3), (0.0, 1.0, 0.01), (3.0, 1.0, -0.7))
        ],
        op("RANGE", 0.0, 100.0, 0.1),
        op("EMBEDDING_LOOKUP", fed([2, 0, 2]), floats(3, 2, 2), out=F32),
        [
            op(
                "EMBEDDING_LOOKUP_SPARSE",
                *(fed([1, 3, 0]), fed([[0, 0], [2, 0], [2, 1]]), const([3, 2]), x(3, low=0.5), floats(4, 2)),
                out=F32,
                combiner=combiner,
            )
            for combiner in range(3)
        ],
        op("HASHTABLE_LOOKUP", fed([40, -5, 7, 8, -11, 99]), np.int32([-11, 0, 7, 9, 40]), x(5, 2), out=[F32, "uint8"]),
    ]
)
