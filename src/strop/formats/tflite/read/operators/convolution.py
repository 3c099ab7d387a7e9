"""Convolution and pooling."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from strop.builder import GraphBuilder
from strop.builder.quantized import hybrid
from strop.errors import ModelError
from strop.formats.tflite.read.operators.layers import activated, biased, is_hybrid, rearranged
from strop.formats.tflite.read.registry import Node, lowers
from strop.ir.dims import Dim, known
from strop.ir.graph import Value
from strop.ops.spatial import Window

_IS_SAME = {0: True, 1: False}


def windows_of(sizes: Sequence[Dim], strides: Sequence[int], dilations: Sequence[int] = (1, 1)) -> list[Window]:
    fixed = known(sizes)
    if fixed is None or min((*fixed, *strides, *dilations), default=1) < 1:
        raise ModelError(f"a window needs fixed, positive sizes and steps, got {list(sizes)} by {list(strides)}")
    return [Window(*numbers) for numbers in zip(fixed, strides, dilations, strict=True)]


def padded(windows: Sequence[Window], lengths: Sequence[Dim], *, same: bool) -> list[Window]:
    return [w.same(length) if same else w for w, length in zip(windows, lengths, strict=True)]


def _windows(n: Node, sizes: Sequence[Dim], lengths: Sequence[Dim], *, dilated: bool = True) -> list[Window]:
    axes = "DHW"[-len(sizes) :]
    strides = [n.options[f"stride{axis}"] for axis in axes]
    dilations = [n.options[f"dilation{axis}Factor"] if dilated else 1 for axis in axes]
    return padded(windows_of(sizes, strides, dilations), lengths, same=n.choice("padding", _IS_SAME))


def _convolved(b: GraphBuilder, n: Node, weights: Value, *, depthwise: bool = False) -> Value:
    x, inputs = n.ranked(0, weights.rank), weights.shape[-2]
    channels = weights.shape[-1] // (n.options["depthMultiplier"] or 1) if depthwise else inputs
    groups = (x.shape[-1] if isinstance(x.shape[-1], int) else channels) // (inputs or 1)
    groups = b.assume(groups, "the number of groups")
    product = partial(b.convolve, windows=_windows(n, weights.shape[:-2], x.shape[1:-1]), groups=max(groups, 1))
    if (q := weights.quantization) and is_hybrid(x, weights):
        asymmetric = depthwise or groups > 1 or bool(np.ptp(q.scale))  # LiteRT's choice of kernel decides
        total = hybrid(b, product, x, weights, range(1, x.rank), asymmetric=asymmetric)
    else:
        total = product(x, weights)
    return activated(b, n, biased(b, total, n.optional(2), x, weights))


@lowers("CONV_2D")
def _conv_2d(b: GraphBuilder, n: Node) -> Value:
    return _convolved(b, n, rearranged(b, n.ranked(1, 4), [1, 2, 3, 0]))


@lowers("DEPTHWISE_CONV_2D")
def _depthwise_conv_2d(b: GraphBuilder, n: Node) -> Value:
    return _convolved(b, n, rearranged(b, n.ranked(1, 4), [1, 2, 0, 3]), depthwise=True)


@lowers("CONV_3D")
def _conv_3d(b: GraphBuilder, n: Node) -> Value:
    return _convolved(b, n, n.ranked(1, 5))


def cropping(windows: Sequence[Window], x: Value, lengths: Sequence[Dim]) -> list[Window]:
    """The windows of the convolution from `lengths` to x, made to give those lengths when transposed."""
    return [
        replace(w, after=(size - 1) * w.stride + w.span - w.before - length)
        for w, size, length in zip(windows, x.shape[1:-1], lengths, strict=True)
    ]


@lowers("TRANSPOSE_CONV", "CONV_3D_TRANSPOSE")
def _transposed(b: GraphBuilder, n: Node) -> Value:
    planar = n.operator.name == "TRANSPOSE_CONV"
    order = [1, 2, 3, 0] if planar else [0, 1, 2, 4, 3]
    x, weights = n.ranked(2, len(order)), rearranged(b, n.ranked(1, len(order)), order)
    lengths = n.dims(0, x.rank, low=-1)[1:-1]
    windows = cropping(_windows(n, weights.shape[:-2], lengths, dilated=not planar), x, lengths)
    product = partial(b.convolve_transposed, windows=windows)
    if is_hybrid(x, weights):
        total = hybrid(b, product, x, weights, range(1, x.rank), asymmetric=True)
    else:
        total = product(x, weights)
    return activated(b, n, biased(b, total, n.optional(3), x, weights))


def _pool_windows(n: Node) -> list[Window]:
    sizes = n.options["filterHeight"], n.options["filterWidth"]
    return _windows(n, sizes, n.ranked(0, 4).shape[1:3], dilated=False)


@lowers("MAX_POOL_2D")
def _max_pool(b: GraphBuilder, n: Node) -> Value:
    return activated(b, n, b.pool("max", n[0], _pool_windows(n)))


@lowers("AVERAGE_POOL_2D")
def _average_pool(b: GraphBuilder, n: Node) -> Value:
    return activated(b, n, b.average_pool(n[0], _pool_windows(n)))


@lowers("L2_POOL_2D")
def _l2_pool(b: GraphBuilder, n: Node) -> Value:
    return activated(b, n, b.map("sqrt", b.average_pool(n[0] * n[0], _pool_windows(n))))
