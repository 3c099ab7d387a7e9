"""Rounds a layer's weights, a few channels at a time, and corrects its bias for what that changes."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from strop.ir import dims
from strop.ir.types import F32, F64, I8, I32, U8, Array, DType, Quantization, dtype_named
from strop.ops.spatial import Conv, ConvTranspose
from strop.quantization.covariance import Covariance
from strop.quantization.layers import Layer
from strop.quantization.schemes import Precision

_PIECE = 1 << 22  # elements
_BLOCKS = (32, 16, *range(17, 65))  # lengths, best first
_SHRINKING = (1.0, 0.95, 0.9, 0.85)  # of a block's range: with 16 steps, to clip its extremes often loses less
_LARGEST_BIAS = 2**30  # in steps of the sum, which needs the rest of an int32
_IN_BYTES = ("int8", "uint8", "dynamic")


@dataclass(frozen=True)
class Rounded:
    stored: Array
    quantization: Quantization
    bias: Array  # in real numbers
    squared_error: float  # of the weights
    squared_size: float


def rounded(
    layer: Layer,
    precision: Precision,
    *,
    per_channel: bool,
    input_step: float,
    means: Array | None,
    covariance: Covariance | None,
    scales: Array | None,
) -> Rounded:
    """`input_step` is 0 unless the bias is to be an int32. The input's channels, over `scales`, have these `means`."""
    weights = layer.weights
    if precision == "weights-int4" and (block := block_of(layer)):
        stored, q = _in_blocks(weights, block)
    else:
        least = np.abs(layer.bias) / (input_step * _LARGEST_BIAS) if input_step else np.zeros(1)
        dtype = U8 if precision == "uint8" else I8
        has_own_range = dtype == U8 and not per_channel
        paired = precision in _IN_BYTES and not has_own_range and (layer.groups == 1 or weights.shape[-2] > 1)
        if has_own_range:
            q = _over_own_range(weights, float(least.max()))
        else:
            scale = np.maximum(_reach(weights, paired=paired) / 127, least)
            q = Quantization.of(scale if per_channel else scale.max(), 128 * (dtype == U8), weights.ndim - 1)
        if covariance and covariance.is_known:
            zero = int(q.zero_point.max())
            low, high = (-zero, 255 - zero) if has_own_range else (-127, 127)
            stored = (covariance.rounded(weights / q.scale, scales, low, high, paired=paired) + zero).astype(dtype)
        else:
            stored = _stored(weights, q, dtype)
    bias = np.broadcast_to(layer.bias, weights.shape[-1]).astype(F64)
    expected = None if means is None else np.broadcast_to(_expected_inputs(layer, means), weights.shape)
    squared_error = 0.0
    for part in _pieces(weights):
        lost = weights[part] - _of_piece(q, part).dequantize(stored[part])
        squared_error += sum_of_squares(lost)
        if expected is not None:
            bias[part[-1]] += (lost * expected[part]).reshape(-1, lost.shape[-1]).sum(0)
    return Rounded(stored, q, bias, squared_error, sum_of_squares(weights))


def sum_of_squares(x: Array) -> float:
    axes = list(range(x.ndim))
    return float(np.einsum(x, axes, x, axes, [], dtype=F64))


def _pieces(weights: Array) -> Iterator[tuple[slice, ...]]:
    channels = weights.shape[-1]
    width = max(_PIECE * channels // weights.size, 1)
    return ((*[slice(None)] * (weights.ndim - 1), slice(start, start + width)) for start in range(0, channels, width))


def _of_piece(q: Quantization, part: tuple[slice, ...]) -> Quantization:
    return q if q.axis is None else Quantization(q.scale[..., part[-1]], q.zero_point[..., part[-1]], q.axis, q.block)


def _stored(weights: Array, q: Quantization, dtype: DType) -> Array:
    stored = np.empty_like(weights, dtype)
    for part in _pieces(weights):
        stored[part] = _of_piece(q, part).quantize(weights[part], dtype)
    return stored


def _reach(weights: Array, *, paired: bool) -> Array:
    """The magnitude that 127 stands for, in each channel.

    AVX2's fast instruction for bytes adds the products of two neighbours in 16 bits. If `paired`, no two neighbours
    add up to more than 128 steps: then strop can use it, and runtimes that always do so cannot saturate.
    """
    reach = np.empty(weights.shape[-1], F32)
    for part in _pieces(weights):
        rows = weights[part].reshape(-1, weights[part].shape[-1])
        pairs = np.abs(rows[:-1:2] + rows[1::2]).max(0) if paired else 0
        reach[part[-1]] = np.maximum(np.abs(rows).max(0), pairs)
    return np.maximum(reach, (reach.max() or 1) * 2.0**-20)  # a channel of zeros needs a scale too


def _over_own_range(weights: Array, least: float) -> Quantization:
    low, high = float(weights.min(initial=0)), float(weights.max(initial=0))
    scale = max((high - low) / 255, least) or 1
    return Quantization.of(scale, round(-low / scale))


def block_of(layer: Layer) -> int | None:
    """How many int4 share a scale. None for weights with too few inputs to be worth it, such as depthwise ones."""
    depth = layer.weights.shape[-2]
    if depth < min(_BLOCKS) or isinstance(layer.node.op, ConvTranspose):
        return None
    return next((block for block in _BLOCKS if depth % block == 0), depth)


def _in_blocks(weights: Array, block: int) -> tuple[Array, Quantization]:
    *outer, depth, channels = weights.shape
    scale, zero_point = (np.empty((*outer, depth // block, channels), dtype) for dtype in (F32, I32))
    for part in _pieces(weights):
        blocks = np.ascontiguousarray(weights[part]).reshape(*outer, depth // block, block, -1)
        low, high = blocks.min(-2, initial=0, keepdims=True), blocks.max(-2, initial=0, keepdims=True)
        whole = np.maximum((high - low) / 15, np.finfo(F32).tiny * 2)
        zero = np.rint(-low / whole) - 8
        steps = blocks / whole
        errors = [np.square(np.rint(steps / s).clip(-8 - zero, 7 - zero) * s - steps).sum(-2) for s in _SHRINKING]
        scale[part], zero_point[part] = whole[..., 0, :] * np.take(_SHRINKING, np.argmin(errors, 0)), zero[..., 0, :]
    q = Quantization.of(scale, zero_point, weights.ndim - 2, block)
    return _stored(weights, q, dtype_named("int4")), q


def _expected_inputs(layer: Layer, means: Array) -> Array:
    """The mean of what each weight multiplies. Taps that often lie in the padding count for less."""
    op, (inner, outer), groups = layer.node.op, layer.weights.shape[-2:], layer.groups
    by_group = np.broadcast_to(means, inner * groups).reshape(groups, inner).T.astype(F32)
    expected = by_group if groups == 1 else np.repeat(by_group, outer // groups, 1)
    if not isinstance(op, Conv | ConvTranspose):
        return expected / F32.type(np.prod(layer.weights.shape[:-2]))
    shares = []
    for window, length in zip(op.windows, map(dims.typical, layer.input.shape[1:]), strict=False):
        starts = np.arange(max(dims.typical(window.count(length)), 1)) * window.stride - dims.typical(window.before)
        places = starts + np.arange(window.size)[:, None] * window.dilation
        inside = ((places >= 0) & (places < length)).mean(1)
        shares.append(inside if isinstance(op, Conv) else np.full(window.size, 1 / window.stride))
    return np.asarray(functools.reduce(np.multiply.outer, shares)[..., None, None] * expected, F32)
