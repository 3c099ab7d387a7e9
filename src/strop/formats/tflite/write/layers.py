"""Products, pools and resizing."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from strop.formats.common.write.emitter import ABSENT, constant
from strop.formats.common.write.operators import Layer, Rescale
from strop.formats.tflite.write.emitter import LiteEmitter, handles
from strop.ir.dims import Shape, known, maximum
from strop.ir.graph import Value
from strop.ir.types import F32, TensorType
from strop.ops.composites import AveragePool
from strop.ops.linear import MatMul
from strop.ops.movement import Slice
from strop.ops.spatial import Conv, ConvTranspose, Pool, Window

_SAME, _VALID = 0, 1


def is_same(windows: Sequence[Window], lengths: Shape) -> bool:
    """Whether SAME padding puts the windows in the same places."""
    pairs = [(w, w.same(length), length) for w, length in zip(windows, lengths, strict=True)]
    return all((w.before, w.count(length)) == (same.before, same.count(length)) for w, same, length in pairs)


def is_depthwise(op: Conv, channels: object) -> bool:
    return len(op.windows) == 2 and 1 < op.groups == channels


def _geometry(windows: Sequence[Window], *, dilated: bool = False) -> dict[str, Any]:
    options = {"padding": _SAME if any(w.before or w.after for w in windows) else _VALID}
    for axis, w in zip("DHW"[-len(windows) :], windows, strict=True):
        options |= {f"stride{axis}": w.stride} | ({f"dilation{axis}Factor": w.dilation} if dilated else {})
    return options


@handles(MatMul)
def _matmul(e: LiteEmitter, op: MatMul, out: TensorType, a: Value, b: Value) -> Value:
    return e.add("BATCH_MATMUL", out, a, b, adjointLhs=False)


@handles(Layer)
def _layer(e: LiteEmitter, layer: Layer, out: TensorType, x: Value, weights: Value, bias: Value = ABSENT) -> Value:
    if layer.hybrid:
        (weights,) = weights.operands
    if isinstance(op := layer.inner, MatMul):
        options = {"keepNumDims": x.rank != 2, "asymmetricQuantizeInputs": layer.hybrid == "asymmetric"}
        return e.add("FULLY_CONNECTED", out, x, weights, bias, **options)
    if bias is ABSENT:
        channels = known(out.shape[-1:])
        bias = constant(np.zeros(channels, F32)) if channels else e.expand(constant(0, F32), out.shape[-1:])
    if isinstance(op, ConvTranspose):
        return _transposed(e, op.windows, out, x, weights, bias)
    assert isinstance(op, Conv)
    options = _geometry(op.windows, dilated=True)
    if is_depthwise(op, x.shape[-1]):
        return e.add("DEPTHWISE_CONV_2D", out, x, weights, bias, **options, depthMultiplier=out.shape[-1] // op.groups)
    return e.add(f"CONV_{len(op.windows)}D", out, x, weights, bias, **options)


def _transposed(e: LiteEmitter, windows: Sequence[Window], out: TensorType, x: Value, w: Value, bias: Value) -> Value:
    """Any crop but SAME's follows as a slice."""
    options = _geometry(windows)
    if options["padding"] == _SAME and is_same(windows, out.shape[1:3]):
        return e.add("TRANSPOSE_CONV", out, e.sizes(out.shape), w, x, bias, **options)
    lengths = (v.before + size + maximum(v.after, 0) for v, size in zip(windows, out.shape[1:3], strict=True))
    whole = out.with_shape((out.shape[0], *lengths, out.shape[-1]))
    y = e.add("TRANSPOSE_CONV", whole, e.sizes(whole.shape), w, x, bias, **options | {"padding": _VALID})
    return y if whole == out else e.emit(Slice((0, *(v.before for v in windows), 0), (1,) * 4, out.shape), y)


@handles(Pool, AveragePool)
def _pool(e: LiteEmitter, op: Pool, out: TensorType, x: Value) -> Value:
    code, (down, across) = "AVERAGE_POOL_2D" if isinstance(op, AveragePool) else "MAX_POOL_2D", op.windows
    return e.add(code, out, x, **_geometry(op.windows), filterHeight=down.size, filterWidth=across.size)


@handles(Rescale)
def _rescale(e: LiteEmitter, op: Rescale, out: TensorType, x: Value) -> Value:
    """Repeats are sampled at their centres, where float32 cannot round into a neighbour."""
    code = "RESIZE_BILINEAR" if op.linear else "RESIZE_NEAREST_NEIGHBOR"
    corners, centres = op.coordinates == "align_corners", op.coordinates == "half_pixel" or not op.linear
    return e.add(code, out, x, e.sizes(op.shape[1:3]), alignCorners=corners, halfPixelCenters=centres)
