"""Random float layers, one for each tiled kernel. Each adds itself to a case, and returns its result."""

import numpy as np

from strop.ops.spatial import Window
from tests.backends.cpu.kernels.cases import CHANNELS, LENGTHS


def convolve(c, rank, groups, inner, outer, *, most=5, dtype="float32"):
    windows, lengths = c.windows(rank, most if rank < 3 else 3)
    x = c.viewed([c.batch(), *lengths, groups * inner], dtype)
    weights = c.operand([*(w.size for w in windows), inner, groups * outer], dtype, constant=0.8)
    return c.epilogue(c.b.convolve(x, weights, windows, groups=groups))


def dense(c):
    return convolve(c, c.pick(1, 2, 2, 3), 1, c.pick(*CHANNELS[:9]), c.pick(*CHANNELS))


def depthwise(c):
    return convolve(c, c.pick(1, 2, 2, 3), c.pick(*CHANNELS[1:]), 1, c.pick(1, 1, 1, 2, 3), most=9)


def winograd(c):
    """Wide enough in channels for the transforms to pay."""
    usual = (12, 14, 15, 21, 30)
    lengths = [c.symbol(c.pick(1, 2, 3), c.pick(*usual), 8) if c.symbolic else c.pick(*usual) for _ in range(2)]
    shape = [3, 3, c.pick(64, 67, 96), c.pick(64, 75, 128)]
    windows = [Window(3, 1, 1, *c.pick((1, 1), (1, 1), (0, 2), (2, 2))) for _ in lengths]
    weights = c.b.constant(c.noise(shape) / np.float32(25))
    # Not any view: one that swaps the batch with an axis is read as a dilation.
    full, order = [c.batch(), *lengths, shape[2]], c.pick([0, 1, 2, 3], [0, 1, 2, 3], [0, 3, 1, 2], [0, 2, 1, 3])
    x = c.b.transpose(c.input([full[axis] for axis in order]), np.argsort(order))
    return c.epilogue(c.b.convolve(x, weights, windows))


def pooling(c):
    rank, kind = c.pick(1, 2, 2, 3), c.pick("max", "max", "add", "average")
    windows, lengths = c.windows(rank, 9 if rank < 3 else 3)
    dtype = c.pick("float32", "float32", "float64", *(["int8", "uint8", "int32"] if kind == "max" else []))
    x = c.viewed([c.batch(), *lengths, c.size(*CHANNELS)], dtype)
    return c.epilogue(c.b.average_pool(x, windows) if kind == "average" else c.b.pool(kind, x, windows))


def transformer(c):
    b, x = c.b, c.input([c.batch(), c.size(*LENGTHS), 24])
    query, key, value = (b.normalize(x) @ (c.noise([24, 24]) / 5) for _ in range(3))
    return b.gelu(b.softmax(query @ b.move_axis(key, 1, 2) / 5) @ value + x)


LAYERS = (dense, depthwise, winograd, pooling, transformer)
