"""Random quantized layers. Each function adds one to a case, and returns its result."""

import math

import numpy as np

from strop.ir.types import Quantization, integer_range
from strop.ops.spatial import Window
from tests.backends.cpu.kernels.cases import CHANNELS, LENGTHS


def zero_point(c, dtype):
    low, high = integer_range(np.dtype(dtype))
    return c.pick(0, low, high, (low + high + 1) // 2, int(c.rng.integers(low, high)))


def quantization(c, dtype, reach):
    """Its steps cover about ±`reach`."""
    return Quantization.of(
        c.rng.uniform(0.7, 1.4) * reach / 2 ** (8 * np.dtype(dtype).itemsize - 1), zero_point(c, dtype)
    )


def activation(c, shape, dtype=None):
    dtype = dtype or c.pick("int8", "int8", "uint8", "uint8", "int16")
    return c.input(shape, dtype, quantization=quantization(c, dtype, 1))


def requantized(c, y, dtype, reach):
    y = c.pick(y, y, c.b.relu(y), c.b.clip(y, 0, reach / 2))
    return c.b.quantize(y, dtype, quantization(c, dtype, reach))


def layer(c, x, shape, product):
    """`product(x, weights)`, with a bias and back to the type of x."""
    dtype, columns = c.pick("int8", "int8", "uint8"), shape[-1]
    q = quantization(c, dtype, 1)
    if c.chance():
        zeros = [zero_point(c, dtype) for _ in range(columns)] if c.chance(0.3) else 128 * (dtype == "uint8")
        q = Quantization.of(c.rng.uniform(0.5, 1.5, columns) / 128, zeros, len(shape) - 1)
    codes = c.noise(shape, dtype)
    if dtype == "int8" and c.chance(0.4):  # seven bits, for which some targets have a quicker way
        codes = np.where(c.rng.random(shape) < c.pick(0, 0.05 / columns), codes, np.clip(codes, -64, 64))
    y = product(x, c.b.constant(codes, quantization=q))
    if c.chance(0.8):
        steps = Quantization.of(q.scale * x.quantization.scale, 0, 0)
        y = y + c.b.constant(c.noise([columns], "int32") * 9, quantization=steps)
    return requantized(c, y, x.dtype, 4 * math.sqrt(math.prod(shape[:-1])))


def convolved(c, x, windows, groups, outer):
    shape = [*(w.size for w in windows), x.shape[-1] // groups, groups * outer]
    return layer(c, x, shape, lambda x, w: c.b.convolve(x, w, windows, groups=groups))


def convolution(c):
    windows, lengths = c.windows(c.pick(1, 2, 2), c.pick(1, 3, 5))
    groups = c.pick(1, 1, 1, 2)
    x = activation(c, [c.batch(), *lengths, groups * c.pick(*CHANNELS[:10])])
    return convolved(c, x, windows, groups, c.pick(*CHANNELS))


def depthwise(c):
    windows, lengths = c.windows(c.pick(1, 2, 2), 5)
    x = activation(c, [c.batch(), *lengths, c.pick(*CHANNELS[1:])])
    return convolved(c, x, windows, x.shape[-1], c.pick(1, 1, 2))


def matmul(c):
    x = activation(c, [c.batch(), c.size(*LENGTHS), c.pick(*LENGTHS, 700)])
    return layer(c, x, [x.shape[-1], c.pick(*CHANNELS, 300)], c.b.matmul)


def matmul_with_a_few_large_weights(c):
    """Neighbours at the very edge of what sixteen bits can sum, and some beyond it, against the largest inputs."""
    dtype, depth, columns = c.pick("int8", "uint8"), c.pick(64, 66, 130, 384), c.pick(*CHANNELS)
    weights = c.rng.choice([-64, 64], [depth // 2, columns]).repeat(2, 0)
    for _ in range(c.pick(0, 1, 2, 4)):
        weights[c.rng.integers(depth), c.rng.integers(columns)] = c.pick(65, -65, 127, -128, 128, 255, -300)
    ends = integer_range(np.dtype(dtype))
    x = c.input([c.size(*LENGTHS), depth], dtype, fill=lambda shape, run: c.rng.choice(ends, shape, p=[0.2, 0.8]))
    zero = c.pick(zero_point(c, dtype), c.b.cast(c.input(c.pick([], [x.shape[0], 1]), dtype), "int32"))
    return (c.b.cast(x, "int32") - zero) @ weights


def matmul_of_activations(c):
    batch, (rows, depth, columns) = c.batch(), (c.size(*LENGTHS) for _ in range(3))
    x, w = activation(c, [batch, rows, depth]), activation(c, [batch, depth, columns], c.pick("int8", "uint8"))
    return requantized(c, x @ w, x.dtype, 30)


def elementwise(c):
    x = activation(c, c.shape(c.pick(1, 2, 4)))
    other = activation(c, x.shape[c.pick(0, 0, -1) :], x.dtype)
    return requantized(c, c.b.map(c.pick("add", "add", "sub", "mul", "mul"), x, other), x.dtype, 3)


def pooling(c):
    windows, lengths = c.windows(2, 5)
    b, x = c.b, activation(c, [c.batch(), *lengths, c.pick(*CHANNELS)])
    y = c.pick(b.pool("max", x, windows), b.average_pool(x, windows), b.mean(x, c.pick([1, 2], -1)))
    return b.quantize(y, x.dtype, x.quantization) if c.chance() else requantized(c, y, x.dtype, 2)


def inverted_residual(c):
    """Between layers the compiler is free to keep other forms than eight bits."""
    channels, stride = c.pick(3, 8, 16), c.pick(1, 1, 2)
    x = activation(c, [1, c.size(9, 40, 57), c.size(23, 48), channels], c.pick("int8", "uint8"))
    y = convolved(c, x, [Window(1)] * 2, 1, c.pick(20, 48))
    y = convolved(c, y, [Window(3, stride).same(n) for n in x.shape[1:3]], y.shape[-1], 1)
    y = convolved(c, y, [Window(c.pick(1, 1, 3)).same(n) for n in y.shape[1:3]], 1, channels)
    return requantized(c, x + y, x.dtype, 20) if stride == 1 else y


def dynamic_zero_points(c):
    """As ONNX's MatMulInteger and ConvInteger come, with a zero point for the tensor or for each row."""
    b, dtype, depth, columns = c.b, c.pick("int8", "uint8"), c.pick(*CHANNELS), c.pick(*CHANNELS)

    def centred(shape, zero_shape):
        return b.cast(c.input(shape, dtype), "int32") - b.cast(c.input(zero_shape, dtype), "int32")

    def weights(*shape):
        return b.constant(c.noise(shape, "int8").astype(np.int32) - c.pick(0, 0, 0, -128, 9))

    if c.chance(0.4):
        (windows, lengths), groups = c.windows(2, 3), c.pick(1, 1, depth)
        w = weights(*(w.size for w in windows), depth // groups, columns if groups == 1 else depth)
        return b.convolve(centred([c.batch(), *lengths, depth], c.pick([], [1])), w, windows, groups=groups)
    rows = c.size(*LENGTHS)
    return centred([2, rows, depth], c.pick([], [rows, 1], [depth])) @ weights(*c.pick([], [], [2]), depth, columns)


LAYERS = (
    convolution,
    depthwise,
    matmul,
    matmul_with_a_few_large_weights,
    matmul_of_activations,
    elementwise,
    pooling,
    inverted_residual,
    dynamic_zero_points,
)
