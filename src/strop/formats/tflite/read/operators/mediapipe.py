"""MediaPipe's custom operators. Their options are the C structures of LiteRT's built-in ones, byte for byte."""

import itertools
import math
import struct

from strop.builder import GraphBuilder
from strop.errors import ModelError
from strop.formats.common.registry import refuse_unknown
from strop.formats.tflite.read.operators.convolution import cropping, padded, windows_of
from strop.formats.tflite.read.operators.layers import ACTIVATIONS, rearranged
from strop.formats.tflite.read.registry import CUSTOM, Node
from strop.ir.dims import ceildiv, maximum
from strop.ir.graph import Value
from strop.ir.types import F32, I32, I64
from strop.ops.spatial import Window

_SAME = 1


def _fields(n: Node, count: int) -> tuple[int, ...]:
    if len(n.operator.custom_options) < 4 * count:
        raise ModelError(f"its options need {4 * count} bytes, and have {len(n.operator.custom_options)}")
    return struct.unpack_from(f"<{count}i", n.operator.custom_options)


@CUSTOM.register("Convolution2DTransposeBias")
def _transposed_convolution(b: GraphBuilder, n: Node) -> Value:
    x, weights = n.ranked(0, 4), rearranged(b, n.ranked(1, 4), [1, 2, 3, 0])
    padding, across, down = _fields(n, 3)
    refuse_unknown("options", ["a fused activation"] if any(n.operator.custom_options[12:16]) else [])
    windows = windows_of(weights.shape[:2], [down, across])
    if padding == _SAME:  # several sizes would suit: the declared one if it does, as in XNNPACK, or else the largest
        declared = n.output.shape[1:3] if len(n.output.shape) == 4 else (0, 0)
        lengths = [
            length if ceildiv(length, w.stride) == size else size * w.stride
            for w, size, length in zip(windows, x.shape[1:3], declared, strict=True)
        ]
        windows = cropping(padded(windows, lengths, same=True), x, lengths)
    return b.convolve_transposed(x, weights, windows) + n[2]


def _pool_options(n: Node) -> tuple[list[Window], bool, int]:
    padding, across, down, width, height, activation = _fields(n, 6)
    if activation not in ACTIVATIONS:
        raise ModelError(f"there is no activation {activation}")
    return windows_of([height, width], [down, across]), padding == _SAME, activation


@CUSTOM.register("MaxPoolingWithArgmax2D")
def _max_pool_with_argmax(b: GraphBuilder, n: Node) -> list[Value]:
    """The second result says which tap of the window came first with the maximum, as that number plus 0.1."""
    x, (windows, same, activation) = n.ranked(0, 4), _pool_options(n)
    down, across = windows = padded(windows, x.shape[1:3], same=same)
    best = b.pool("max", x, windows)
    x = b.pad(x, [0, down.before, across.before, 0], [0, down.after, across.after, 0], fill=-math.inf)
    taps = b.full(best.shape, 0.1, F32)
    b.budget.foresee(down.size * across.size)
    for row, column in reversed(list(itertools.product(range(down.size), range(across.size)))):
        under = b.narrow(b.narrow(x, 1, row, best.shape[1], down.stride), 2, column, best.shape[2], across.stride)
        taps = b.where(b.map("equal", under, best), row * across.size + column + 0.1, taps)
    return [ACTIVATIONS[activation](b, best), taps]


@CUSTOM.register("MaxUnpooling2D")
def _max_unpool(b: GraphBuilder, n: Node) -> Value:
    """Each element goes to its tap's place in an image of zeros, which is larger by the window's size."""
    x, taps, ((down, across), _, _) = n.ranked(0, 4), b.cast(n.ranked(1, 4), I32), _pool_options(n)
    batch, height, width, depth = x.shape
    shape = [batch, height * down.size, width * across.size, depth]
    if (down.stride, across.stride) == (down.size, across.size):  # the windows tile the image, so nothing scatters
        numbers = b.reshape(b.iota(down.size * across.size, I32), [down.size, 1, across.size, 1])
        chosen = b.map("equal", b.unsqueeze(taps, [2, 4]), numbers)
        return b.reshape(b.where(chosen, b.unsqueeze(x, [2, 4]), 0), shape)
    places = [b.positions(x.shape, axis) for axis in range(4)]
    for axis, w, tap in ((1, down, taps // across.size), (2, across, taps % across.size)):
        before = maximum((x.shape[axis] - 1) * w.stride + w.size - shape[axis], 0) // 2
        places[axis] = places[axis] * w.stride + b.cast(tap, I64) - before
    return b.scatter_nd(b.full(shape, 0, x.dtype), b.stack([b.expand(place, x.shape) for place in places], -1), x)
