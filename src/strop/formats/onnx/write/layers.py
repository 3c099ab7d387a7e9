"""Products, pools, norms and resizing, on channels-first images."""

from collections.abc import Sequence
from typing import Any

from strop.formats.common.write.emitter import ABSENT, constant
from strop.formats.common.write.operators import Layer, Rescale
from strop.formats.onnx.write.emitter import OnnxEmitter, handles
from strop.ir.dims import known, maximum
from strop.ir.graph import Value
from strop.ir.types import F32, TensorType, is_integer
from strop.ops.composites import AveragePool
from strop.ops.linear import MatMul
from strop.ops.reduction import Normalize
from strop.ops.spatial import Conv, ConvTranspose, Pool, Window


def _geometry(windows: Sequence[Window]) -> dict[str, Any]:
    """Padding that varies with the image can only be SAME."""
    pads = known([*(w.before for w in windows), *(maximum(w.after, 0) for w in windows)])
    options: dict[str, Any] = {"kernel_shape": [w.size for w in windows], "strides": [w.stride for w in windows]}
    if any(w.dilation > 1 for w in windows):
        options["dilations"] = [w.dilation for w in windows]
    return options | ({"auto_pad": "SAME_UPPER"} if pads is None else {"pads": pads})


@handles(MatMul)
def _matmul(e: OnnxEmitter, op: MatMul, out: TensorType, a: Value, b: Value) -> Value:
    return e.add("MatMul", out, a, b)


@handles(Layer)
def _layer(e: OnnxEmitter, layer: Layer, out: TensorType, *inputs: Value) -> Value:
    suffix = "Integer" * is_integer(out.dtype)
    match op := layer.inner:
        case MatMul():
            return e.add("Gemm" if len(inputs) == 3 else f"MatMul{suffix}", out, *inputs)
        case Conv(windows, groups):
            return e.add(f"Conv{suffix}", out, *inputs, group=groups, **_geometry(windows))
        case ConvTranspose(windows, groups):
            extra = [maximum(-w.after, 0) for w in windows]
            return e.add("ConvTranspose", out, *inputs, group=groups, output_padding=extra, **_geometry(windows))
        case AveragePool(_, windows):
            return e.add(
                "AveragePool", out, *inputs, count_include_pad=int(not op.counts_no_padding), **_geometry(windows)
            )
        case Pool(_, windows):
            return e.add("MaxPool", out, *inputs, **_geometry(windows))
    assert isinstance(op, Normalize)
    if op.axes == (layer.channel_axis,):
        return e.add("LayerNormalization", out, *inputs, epsilon=op.epsilon)
    x, gain, *bias = inputs
    bias = bias or [e.expand(constant(0, x.dtype), gain.shape)]
    return e.add("InstanceNormalization", out, x, gain, *bias, epsilon=op.epsilon)


@handles(Rescale)
def _rescale(e: OnnxEmitter, op: Rescale, out: TensorType, x: Value) -> Value:
    factors = [new // old for old, new in zip(x.shape, op.shape, strict=True)]
    whole = known(factors) if tuple(n * old for n, old in zip(factors, x.shape, strict=True)) == op.shape else None
    amounts = [constant(whole, F32)] if whole else [ABSENT, e.sizes(op.shape)]
    options = {"mode": "linear"} if op.linear else {"mode": "nearest", "nearest_mode": "floor"}
    return e.add("Resize", out, x, ABSENT, *amounts, coordinate_transformation_mode=op.coordinates, **options)
