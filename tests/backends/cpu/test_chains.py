"""Layers that run together, a few rows at a time."""

import numpy as np

from strop.ops.spatial import Window
from tests.backends.cpu.kernels.cases import Case, kernels_of
from tests.campaigns import seeds


def convolve(c, x, size, channels, *, stride=1, dilation=1, groups=1):
    window = Window(size, stride, dilation, *[size // 2 * dilation] * 2)
    windows = [window.same(n) if c.chance() else window for n in x.shape[1:3]]
    shape = [size, size, x.shape[-1] // groups, channels]
    weights = c.b.constant(c.noise(shape) / np.float32(np.sqrt(np.prod(shape[:-1]))))
    y = c.b.convolve(x, weights, windows, groups=groups) + c.noise([channels])
    return c.pick(c.b.relu, c.b.relu, c.b.hard_swish)(y)


def image(c, channels):
    heights = (1, 2, 5, 50) if c.symbolic else (50, 61)
    height = c.symbol(*(c.pick(*heights) for _ in range(2)), 61) if c.symbolic else c.pick(*heights)
    return c.input([c.size(1, 1, 2, typical=1), height, c.size(41, 48, 53), channels])


@seeds(8, 32)
def test_inverted_residuals(seed):
    c = Case(seed)
    x, wide, stride = image(c, c.pick(3, 8, 16)), c.pick(24, 35), c.pick(1, 1, 2)
    y = convolve(c, convolve(c, x, 1, wide), c.pick(3, 5), wide, stride=stride, groups=wide)
    y = convolve(c, y, 1, x.shape[-1])
    assert "rows" in kernels_of(c.check(x + y if stride == 1 else y))


@seeds(8, 80)
def test_any_run_of_layers(seed):
    c = Case(seed)
    b, x = c.b, image(c, c.pick(3, 8))
    x = convolve(c, x, c.pick(1, 3), 19)
    layers = (
        lambda x: convolve(c, x, 1, c.pick(8, 19), stride=c.pick(1, 1, 2)),
        lambda x: convolve(c, x, c.pick(2, 3), 12, stride=c.pick(1, 2), dilation=c.pick(1, 1, 2)),
        lambda x: convolve(c, x, 3, x.shape[-1], stride=c.pick(1, 2, 4), dilation=c.pick(1, 2), groups=x.shape[-1]),
        lambda x: b.pool("max", x, [Window(c.pick(2, 3), c.pick(1, 2)).same(n) for n in x.shape[1:3]]),
        lambda x: b.average_pool(x, [Window(3, 1, 1, 1, 1)] * 2),
        lambda x: b.pad(x, [0, c.pick(0, 3), 1, 0], [0, 2, 0, c.pick(0, 5)], fill=1, mode=c.pick("constant", "edge")),
        lambda x: x + convolve(c, x, c.pick(1, 3), x.shape[-1]),
        lambda x: x * b.mean(x, [1, 2], keep=True),
        lambda x: b.concat([convolve(c, x, 1, 5), convolve(c, convolve(c, x, 1, 16), 3, 16, groups=16)], -1),
    )
    for _ in range(c.pick(1, 2, 3)):
        x = c.pick(*layers)(x)
    c.check(c.epilogue(x))
