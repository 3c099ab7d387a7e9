"""Integer kernels give the very bits of the reference, on every target and at every thread count."""

import ml_dtypes
import numpy as np
import pytest

from strop.ir.types import Quantization, integer_range
from strop.ops.spatial import Window
from tests.backends.cpu.kernels import quantized
from tests.backends.cpu.kernels.cases import CHANNELS, LENGTHS, TILINGS, Case, compare, program_of
from tests.campaigns import seeds


@pytest.mark.parametrize("layer", quantized.LAYERS)
@seeds(4, 48)
def test_the_same_bits(seed, layer):
    c = Case(seed + 101 * quantized.LAYERS.index(layer))
    c.check(layer(c), tolerance=0)


@pytest.mark.parametrize("target", TILINGS)
def test_the_largest_products_do_not_saturate(target):
    b, depth = Case(0).b, 300
    w = np.array([127, -128, 255, -255], np.int32).repeat(depth).reshape(4, depth).T
    unsigned, signed = (b.cast(b.input(dtype, [1, 1, 2, depth], dtype), "int32") for dtype in ("uint8", "int8"))
    b.output("bytes", unsigned @ w[:, :2])
    b.output("wider", (signed - 127) @ w)
    b.output("depthwise", b.convolve(unsigned, b.constant(w.T[None, :2, None]), [Window(1), Window(2)], groups=depth))
    inputs = [np.full([1, 1, 2, depth], 255, np.uint8), np.full([1, 1, 2, depth], -128, np.int8)]
    bytes_, wider, _ = compare(b.graph(), [inputs], target)(*inputs)
    assert bytes_[0, 0, 0].tolist() == [255 * 127 * depth, 255 * -128 * depth]
    assert wider[0, 0, 0].tolist() == (-255 * depth * w[0]).tolist()


@pytest.mark.parametrize("size", [11, 17, 33])
def test_depthwise_sums_too_large_for_float32(size):
    c = Case(3)
    x = c.input([1, size + 1, size + 2, 9], "uint8", fill=lambda shape, run: c.rng.integers(253, 256, shape))
    weights = c.b.constant(c.rng.integers(250, 256, [size, size, 1, 9]), "int32")
    y = c.b.convolve(c.b.cast(x, "int32"), weights, [Window(size)] * 2, groups=9) + 8_000_001
    c.check(c.b.cast(y, "float32"), tolerance=0)


@seeds(8, 32)
def test_quantizing_ties_and_extremes(seed):
    c = Case(seed)
    dtype = np.dtype(c.pick("int8", "uint8", "int16", "uint16", ml_dtypes.int4, ml_dtypes.uint4))
    q = Quantization.of(c.pick(1, 0.25, 0.1, 3), quantized.zero_point(c, dtype))
    values = np.array([*np.arange(-600, 600) / 2 * q.scale, np.nan, np.inf, -np.inf, 3e9, -3e9, 1e30, 65535.5])
    y = c.b.quantize(c.input([c.size(values.size)], fill=lambda shape, run: values), dtype, q)
    c.check(y, c.b.dequantize(y), tolerance=0)


@seeds(4, 32)
def test_functions_of_eight_bits(seed):
    c = Case(seed)
    x = quantized.activation(c, [c.size(1000, 1003)], c.pick("int8", "uint8"))
    y = c.pick(c.b.map("sigmoid", x), c.b.map("tanh", x), c.b.hard_swish(x), c.b.gelu(x), c.b.leaky_relu(x, 0.1))
    c.check(quantized.requantized(c, y, x.dtype, 1), tolerance=0)


@seeds(8, 80)
def test_weights_alone_stay_packed(seed):
    c = Case(seed)
    dtype = np.dtype(c.pick("int8", "uint8", ml_dtypes.int4, ml_dtypes.uint4))
    bits, block = 8 if dtype.kind != "V" else 4, c.pick(None, 32, 32, 64)
    depth, columns = (block or c.pick(97, 130)) * c.pick(2, 3, 5), c.pick(*CHANNELS[-3:]) + 256
    shape = [depth // block, columns] if block else c.pick([], [columns])
    zeros = c.noise(shape, dtype) if c.chance() else sum(integer_range(dtype)) // 2 + 1
    q = Quantization.of(c.rng.uniform(0.01, 0.02, shape), zeros, 0 if block else 1, block)
    y = c.viewed([c.batch(), c.size(*LENGTHS), depth]) @ c.b.constant(c.noise([depth, columns], dtype), quantization=q)
    assert program_of(c.check(c.epilogue(y))).weights.size < depth * columns * (bits + 2.5) / 8 * 1.15
