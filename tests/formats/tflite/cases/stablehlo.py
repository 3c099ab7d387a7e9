"""The StableHLO operators."""

import numpy as np

from tests.formats.tflite.cases.control import function
from tests.formats.tflite.models import Tensor, fed, op
from tests.formats.tflite.oracle import OPTIMIZED, Case, integers, seed, x

seed(0)


def _body(name, dtype="float32"):
    return function(lambda old, new: [op(name, old, new) if name else new], (dtype, ()), (dtype, ()))


def _scatter(shape, indices, updates, window, inserted, axes, combine=None, vector=None):
    options = {"updateWindowDims": window, "insertedWindowDims": inserted, "scatterDimsToOperandDims": axes}
    options |= {"indexVectorDim": np.ndim(indices) - 1 if vector is None else vector}
    body = _body(combine)
    return op("STABLEHLO_SCATTER", x(*shape), fed(indices), x(*updates), updateComputationSubgraphIndex=body, **options)


def _gather(shape, indices, sizes, offsets, collapsed, axes, vector):
    options = {"sliceSizes": sizes, "offsetDims": offsets, "collapsedSliceDims": collapsed, "startIndexMap": axes}
    out = Tensor(shape=(1,) * (np.ndim(indices) - 1 + len(offsets)))  # LiteRT needs its rank
    return op("STABLEHLO_GATHER", x(*shape), fed(indices), out=out, indexVectorDim=vector, **options)


def _window(data, start, combine, sizes, strides=None, padding=None, dilations=None, spacing=None):
    ones = [1] * len(sizes)
    options = {"windowDimensions": sizes, "windowStrides": strides or ones, "padding": padding or [0] * 2 * len(sizes)}
    options |= {"windowDilations": dilations or ones, "baseDilations": spacing or ones}
    return op("STABLEHLO_REDUCE_WINDOW", data, start, bodySubgraphIndex=_body(combine, data.dtype), **options)


def _case(index):
    branches = tuple(function(lambda a, name=name: [op(name, a)], ("float32", (3,))) for name in ("NEG", "ABS", "EXP"))
    return op("STABLEHLO_CASE", fed(index), x(3), out="float32", branchSubgraphIndices=branches)


_MODELS = [
    *(op(f"STABLEHLO_{name}", x(2, 3), x(2, 3)) for name in ("ADD", "MULTIPLY", "MAXIMUM", "MINIMUM")),
    *(op(f"STABLEHLO_{name}", fed(integers(5)), fed(integers(5, low=0))) for name in ("AND", "SHIFT_LEFT")),
    _scatter((2, 6, 4), [[4], [1]], (2, 2, 4), [0, 2], [1], [1]),
    _scatter((4, 5), integers(3, 5, 2, low=0, high=3), (3, 5), [], [0, 1], [1, 0], "STABLEHLO_ADD"),
    _scatter((6, 4), [[5], [6], [2], [2]], (4, 3), [1], [0], [0], "STABLEHLO_MAXIMUM"),
    _scatter((6, 4), [[4, 0], [1, 3]], (2, 3, 2), [1, 2], [], [0, 1], "STABLEHLO_MULTIPLY"),
    _scatter((6, 4), [[3, 1]], (2, 4), [1], [0], [0], "STABLEHLO_MINIMUM", vector=0),
    _gather((3, 4, 2), integers(2, 3, 2, low=0, high=4), [1, 2, 2], [2, 3], [0], [1, 0], 2),
    _gather((5, 4), [[3, 0, 9]], [5, 1], [0], [1], [1], 0),
    op("STABLEHLO_PAD", x(3, 4), 0.5, edgePaddingLow=[1, -2], edgePaddingHigh=[-1, 3], interiorPadding=[2, 0]),
    op("STABLEHLO_PAD", x(2, 2), 0.5, edgePaddingLow=[0, 1], edgePaddingHigh=[0, 2], interiorPadding=[0, 1]),
    _window(x(2, 7, 6, 3), -np.inf, "MAXIMUM", [1, 3, 2, 1], [1, 2, 2, 1], [0, 0, 1, 1, 0, 1, 0, 0], [1, 1, 2, 1]),
    _window(x(2, 3, 4, 5, 4), 0.0, "ADD", [1, 1, 2, 3, 2], [1, 1, 1, 2, 1], [0, 0, 0, 0, 1, 0, 1, 1, 0, 0]),
    _window(x(5, 3), 0.5, "STABLEHLO_ADD", [3, 1], padding=[2, -1, 0, 0], spacing=[2, 1]),
    _window(x(4, 5), 1.0, "MUL", [2, 2], [1, 2]),
    _window(fed(integers(4, 5)), 3, "MINIMUM", [1, 3], padding=[0, 0, 2, 0]),
    _window(fed(integers(4, 5) > 4), False, "LOGICAL_OR", [2, 2]),
    *map(_case, (0, 1, 2, -1)),
]
CASES = [Case(model, kernels=OPTIMIZED) for model in _MODELS]
