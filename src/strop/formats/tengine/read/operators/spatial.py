"""Convolution, pooling and resizing."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from strop.builder import GraphBuilder
from strop.builder.windows import as_ratio, rounded_up, whole, windows_over
from strop.errors import ModelError, UnsupportedError
from strop.formats.common.caffe_layers import pooled
from strop.formats.tengine.read.operators.layers import real_bias
from strop.formats.tengine.read.registry import Call, lowers
from strop.ir import dims
from strop.ir.dims import Dim
from strop.ir.graph import Value
from strop.ir.types import F32, I64
from strop.ops.spatial import Sampling, Window

_CAFFE, _DARKNET, _COUNT_PADDING = 1, 2, 0x10  # flavours of pooling
_NEAREST, _BILINEAR, _ALIGNED = 1, 2, 4
_LONGEST_TABLE = 1 << 16


def _lengths(x: Value) -> Sequence[Dim]:
    if x.rank != 4:
        raise ModelError(f"its input must have four axes, got {x.type}")
    return x.shape[2:]


def _activated(b: GraphBuilder, n: Call, y: Value) -> Value:
    limits = {0: (0, None), 1: (-1, 1), 6: (0, 6)} | ({2: (0, 6)} if n.type == "Deconvolution" else {})
    return y if n["activation"] < 0 else b.clip(y, *n.choice("activation", limits))


@lowers(
    "Convolution",
    "kernel_h kernel_w stride_h stride_w dilation_h dilation_w inputs outputs group activation top left bottom right",
)
def _convolution(b: GraphBuilder, n: Call, x: Value, weights: Value, bias: Value | None = None) -> Value:
    if x.rank == 3:
        return _convolution(b, n, x[..., None], weights if weights.rank == 4 else weights[..., None], bias)[..., 0]
    size, stride, dilation = ([n[f"{name}_{side}"] or 1 for side in "hw"] for name in ("kernel", "stride", "dilation"))
    windows, padding = windows_over(_lengths(x), size, stride, 0, dilation), []
    for w, length, (before, after) in zip(windows, _lengths(x), map(n.each, ("top bottom", "left right")), strict=True):
        same = w.same(length, extra_first=before != -1)
        padding.append((same.before, same.after) if before < 0 else (before, after))
    filter_ = b.reshape(weights, [*weights.shape[:2], *size])
    bias = real_bias(b, x, weights, bias)
    return _activated(
        b, n, b.conv(x, filter_, bias, stride=stride, padding=padding, dilation=dilation, groups=n["group"])
    )


@lowers(
    "Deconvolution",
    "outputs kernel_h kernel_w stride_h stride_w left top right bottom dilation_h dilation_w group activation",
    "+ extra_h extra_w",
)
def _deconvolution(b: GraphBuilder, n: Call, x: Value, weights: Value, bias: Value | None = None) -> Value:
    """The order of the weights' bytes is fixed, whatever shape they claim."""
    size, groups = (
        [whole(k, "the window's size", 1) for k in n.each("kernel_h kernel_w")],
        whole(n["group"], "group", 1),
    )
    outputs = whole(n["outputs"] // groups, "the outputs of a group", 1)
    filter_ = weights
    if (q := weights.quantization) and q.axis is not None:
        stored = b.reshape(b.reinterpret(weights, None), [groups, -1, outputs, size[0] * size[1]])
        zeros, scales = (b.reshape(b.constant(p, F32), [groups, 1, outputs, 1]) for p in (q.zero_point, q.scale))
        filter_ = (b.cast(stored, F32) - zeros) * scales
    y = b.conv_transpose(
        x,
        b.reshape(filter_, [-1, outputs, *size]),
        real_bias(b, x, weights, bias),
        stride=n.each("stride_h stride_w"),
        padding=[(n["top"], n["bottom"]), (n["left"], n["right"])],
        output_padding=[n.get("extra_h"), n.get("extra_w")],
        dilation=n.each("dilation_h dilation_w"),
        groups=groups,
    )
    return _activated(b, n, y)


def _pool_window(w: Window, length: Dim, padding: int, flavor: int) -> Window:
    if padding < 0:
        return w.same(length)
    before = padding // 2 if flavor == _DARKNET else padding
    w = replace(w, before=before, after=padding - before if flavor == _DARKNET else padding)
    return rounded_up(w, length, start_inside=padding > 0) if flavor == _CAFFE else w


@lowers("Pooling", "method kernel_h kernel_w stride_h stride_w global flavor top left bottom right")
def _pooling(b: GraphBuilder, n: Call, x: Value) -> Value:
    """The bottom and right padding play no part."""
    average, lengths, flavor = n.choice("method", {0: False, 1: True}), _lengths(x), n["flavor"]
    size, padding = n.each("kernel_h kernel_w"), n.each("top left")
    if n["global"] or (size == list(lengths) and not any(padding)):
        return (b.global_avg_pool if average else b.global_max_pool)(x, keep=True)
    if flavor & ~_COUNT_PADDING not in (0, _CAFFE, _DARKNET):
        raise UnsupportedError(f"there is no flavour {flavor} of pooling")
    windows = windows_over(lengths, size, n.each("stride_h stride_w"))
    windows = [_pool_window(*axis, flavor) for axis in zip(windows, lengths, padding, strict=True)]
    return pooled(b, x, windows, average=average, count_padding=flavor != 0)


def _scaled(length: Dim, scale: float) -> Dim:
    ratio = as_ratio(scale)
    if isinstance(length, int):
        return int(np.float32(length) * np.float32(scale))
    return length * ratio.numerator // ratio.denominator


def _nearest(b: GraphBuilder, image: Value, axis: int, size: Dim, scale: float) -> Value:
    """Element i comes from i / scale. Tengine divides in float32, which now and then misses the exact quotient."""
    length, ratio = image.shape[axis], as_ratio(scale)
    if isinstance(length, int) and isinstance(size, int) and size <= _LONGEST_TABLE:
        sources = (np.arange(size, dtype=F32) / np.float32(scale)).astype(I64)
        if (sources != np.arange(size) * ratio.denominator // ratio.numerator).any():
            return b.gather(image, np.minimum(sources, length - 1), axis)
    return b.resample(image, [Sampling(axis, size, ratio.denominator, 0, ratio.numerator)], linear=False)


def _resized(b: GraphBuilder, x: Value, kind: int, scales: Sequence[float], sizes: Sequence[Dim] = ()) -> Value:
    sizes = sizes or list(map(_scaled, _lengths(x), scales))
    if kind != _NEAREST or not scales:
        return b.resize(x, sizes, mode="nearest" if kind == _NEAREST else "linear", align_corners=kind == _ALIGNED)
    image = b.move_axis(x, 1, -1)
    for axis, (size, scale) in enumerate(zip(sizes, scales, strict=True), 1):
        image = _nearest(b, image, axis, whole(size, "the new size", 1), scale)
    return b.move_axis(image, -1, 1)


@lowers("Interp", "type scale_w:float scale_h:float width height", most_inputs=4)
def _interp(b: GraphBuilder, n: Call, x: Value, *leftovers: Value) -> Value:
    """Scales overrule sizes."""
    kind, scales = n.choice("type", {k: k for k in (_NEAREST, _BILINEAR, _ALIGNED)}), n.each("scale_h scale_w")
    if all(scales):
        return _resized(b, x, kind, scales)
    sizes, lengths = n.each("height width"), dims.known(_lengths(x))
    scales = [new / max(old, 1) for new, old in zip(sizes, lengths, strict=True)] if lengths else []
    return _resized(b, x, kind, scales, sizes)


@lowers("Upsample", "scale:float", most_inputs=4)
def _upsample(b: GraphBuilder, n: Call, x: Value, *leftovers: Value) -> Value:
    return _resized(b, x, _NEAREST, [n["scale"]] * 2)


@lowers("Resize BilinearResize", "scale_h:float scale_w:float", "+ type")
def _resize(b: GraphBuilder, n: Call, x: Value) -> Value:
    return _resized(b, x, _BILINEAR if n.get("type", n.type != "Resize") else _NEAREST, n.each("scale_h scale_w"))
