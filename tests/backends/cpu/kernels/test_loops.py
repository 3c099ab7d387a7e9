"""The generic loop nest: elementwise chains and data movement."""

import ml_dtypes
import numpy as np
import pytest

from strop.ops.spatial import Sampling
from tests.backends.cpu.kernels.cases import LENGTHS, Case, kernels_of
from tests.campaigns import seeds

TYPES = ("float32", "float32", "float64", "int8", "uint8", "int16", "int32", "int64", "bool", "float16")
MODES = ("constant", "edge", "reflect", "symmetric", "wrap")


def broadcasting(c, shape, dtype):
    return c.viewed([c.pick(n, n, 1) for n in shape][c.pick(0, 0, 1) :], dtype)


def padded(c, x, mode):
    before, after = ([c.pick(0, 0, 1, 2, 5, 11) for _ in x.shape] for _ in range(2))
    fill = c.pick(0, 1, c.input([], x.dtype))
    return c.b.pad(x, before, after, mode=mode, fill=fill)


def moved(c, x):
    b, axis = c.b, c.pick(*range(x.rank))
    return c.pick(
        lambda: b.transpose(x, c.order(x.rank)),
        lambda: b.slice(x, axis, c.pick(None, 0, 1, -3), c.pick(None, None, -1, 9), c.pick(1, 2, 3, 5, -1, -2)),
        lambda: b.reshape(x, [x.shape[i] for i in c.order(x.rank)]),
        lambda: b.reshape(x, [x.size]),
        lambda: b.tile(x, [1 + (i == axis) for i in range(x.rank)]),
        lambda: b.concat([x, b.flip(x, axis)], axis),
        lambda: b.pad(x, [int(i == axis) for i in range(x.rank)], [c.pick(0, 2) for _ in x.shape], fill=c.pick(0, 1)),
        lambda: b.map("max", x, b.flip(x, axis)),
        lambda: b.cast(x, "float32") * 2 + 1,
    )()


@seeds(8, 128)
def test_float_chains(seed):
    c = Case(seed)
    b, shape, dtype = c.b, c.shape(c.pick(1, 2, 3, 4), least=0), c.pick("float32", "float32", "float64")
    y = c.viewed(shape, dtype)
    for _ in range(c.pick(1, 3, 6)):
        other = broadcasting(c, shape, dtype)
        y = b.map(c.pick("add", "sub", "mul", "min", "max"), y, other)
        y = c.pick(y, y, b.where(other < 0, y, other), b.map(c.pick("tanh", "sigmoid", "erf", "sin", "abs"), y))
    c.check(y)


@seeds(8, 128)
def test_integer_chains(seed):
    c = Case(seed)
    b, shape = c.b, c.shape(c.pick(1, 2, 3), least=0)
    y = c.viewed(shape, "int32")
    for _ in range(c.pick(1, 2, 4)):
        dtype = c.pick("int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64")
        y, other = b.cast(y, dtype), broadcasting(c, shape, dtype)
        name = c.pick("add", "mul", "sub", "xor", "max", "div", "floor_div", "rem", "mod", "shift_right", "less")
        y = b.map(name, y, other | 1 if name in ("div", "floor_div", "rem", "mod") else other)
    c.check(y)


@seeds(8, 32)
def test_unrelated_symbols_broadcast_at_run_time(seed):
    c = Case(seed)
    full = [[c.pick(0, *LENGTHS[:12]) for _ in range(3)] for _ in range(c.pick(1, 2, 3))]
    x, y, z = (c.viewed([c.symbol(*(c.pick(n, n, 1) for n in sizes)) for sizes in full]) for _ in range(3))
    c.check(c.pick(lambda: x * y + z, lambda: c.b.sum(x + y, -1), lambda: c.b.where(x < 0, y, c.b.softmax(z)))())


def test_sizes_that_do_not_broadcast_are_refused():
    c = Case(3)
    c.check(c.input([c.symbol(3, 0, 40)]) + c.input([c.symbol(4, 2, 39)]), refused=[0, 1, 2])


@pytest.mark.parametrize("mode", MODES)
@seeds(3, 24)
def test_pad(seed, mode):
    c = Case(seed * len(MODES) + MODES.index(mode))
    x = c.viewed(c.shape(c.pick(1, 2, 3), 5000, least=int(mode != "constant")), c.pick(*TYPES))
    y = padded(c, x, mode)
    c.check(padded(c, y, c.pick(*MODES)) if c.chance(0.25) and min(c.values(y.size)) else y, tolerance=0)


@seeds(16, 256)
def test_chains_of_views(seed):
    c = Case(seed)
    x = c.input(c.shape(c.pick(1, 2, 3, 4), c.pick(300, 20_000), least=0), c.pick(*TYPES))
    for _ in range(c.pick(1, 2, 3, 4)):
        x = moved(c, x)
    c.check(x, tolerance=1e-6)


@seeds(8, 104)
def test_gather(seed):
    c = Case(seed)
    b, x = c.b, c.viewed(c.shape(c.pick(1, 2, 3), 3000), c.pick(*TYPES))
    axis, dtype = c.pick(*range(x.rank)), c.pick("int32", "int64")
    shape = c.shape(c.pick(0, 1, 2), 70, least=0)

    def coordinates():
        return b.stack([c.indices(shape, size, dtype) for size in x.shape[: axis + 1]], -1)

    def elements():
        return c.indices([c.size(1, 5, 19) if i == axis else n for i, n in enumerate(x.shape)], x.shape[axis], dtype)

    y = c.pick(
        lambda: b.gather(x, c.indices(shape, x.shape[axis], dtype), axis),
        lambda: b.gather(x, c.rng.integers(0, min(c.values(x.shape[axis])), c.pick(2, 9, 40)), axis),
        lambda: b.gather_elements(x, elements(), axis),
        lambda: b.gather_nd(x, coordinates()),
    )()
    c.check(moved(c, y) if y.rank and c.chance() else y, tolerance=1e-6)


@seeds(8, 80)
def test_scatter(seed):
    c = Case(seed)
    dtype, combine = c.pick("float32", "int32", "int64", "uint8"), c.pick(None, None, "add", "max", "min")
    b, x = c.b, c.viewed(c.shape(c.pick(1, 2, 3), 3000), dtype)
    x, axis, shape = x + 1 if c.chance() else x, c.pick(*range(x.rank)), c.shape(c.pick(0, 1, 2), 40, least=0)
    if c.chance(0.3):
        y = b.scatter_elements(x, c.indices(x.shape, x.shape[axis]), c.viewed(x.shape, dtype), axis, combine=combine)
    else:
        indices = b.stack([c.indices(shape, size) for size in x.shape[: axis + 1]], -1)
        y = b.scatter_nd(x, indices, c.viewed([*shape, *x.shape[axis + 1 :]], dtype), combine=combine)
    c.check(*c.pick([y], [y, x], [y * x]))


@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.int4, np.float16])
def test_types_that_are_only_stored(dtype):
    c = Case(3)
    x = c.input([c.symbol(1, 5, 40), 19], dtype)
    c.check(c.b.pad(c.b.transpose(x, [1, 0]), [1, 0], [0, 3], fill=1), x + x, c.b.reduce("max", x, 0), tolerance=0)


def test_a_chain_of_views_and_arithmetic_is_one_loop():
    c = Case(3)
    x = c.b.pad(c.b.transpose(c.input([40, 50]), [1, 0])[::2], [1, 1], [1, 1])
    assert kernels_of(c.check(c.b.relu(x * 2 + c.input([42])))) == ["loop"]


@seeds(12, 128)
def test_transposes_of_large_planes(seed):
    c = Case(seed)
    dtype = c.pick("float32", "float32", "float64", "float16", "int8", "int16")
    sides = (0, 1, 7, 16, 33, 64, 130, 263) if c.symbolic else (33, 64, 130, 263)
    shape = [c.batch(), c.size(*sides), c.size(*sides)]
    y = c.b.transpose(c.input(shape, dtype), [0, 2, 1])
    if c.chance():
        other = c.b.transpose(c.input(shape, c.pick("float32", "uint8")), [0, 2, 1])
        y = c.b.cast(y, "float32") + c.b.cast(other, "float32") + c.input(y.shape)
    c.check(y, tolerance=0)


@seeds(8, 64)
def test_short_rows_are_interleaved(seed):
    c = Case(seed)
    count, length = c.pick(2, 3, 4), c.size(0, 5, 33, 130)
    x = c.input([c.batch(), count, length], c.pick("float32", "float64", "uint8"))
    repeated = c.b.resample(x, [Sampling(2, length * count, 1, 0, count)], linear=False)
    c.check(c.b.transpose(x, [0, 2, 1]), repeated, tolerance=0)


@seeds(4, 32)
def test_one_row_times_an_input(seed):
    c = Case(seed)
    depth, batch = c.size(16, 33, 130), c.batch()
    w = c.input([*[batch] * c.pick(0, 1), c.size(0, 1, 9, 33), depth])
    x = c.input([*[batch] * c.pick(0, 1), 1, depth])
    c.check(x @ c.b.move_axis(w, -1, -2), x @ c.input([depth, c.symbol(0, 7, 130)]))


def test_gelu_has_its_limits_at_infinity():
    c = Case(3, symbolic=False)
    session = c.check(c.b.gelu(c.input([2], fill=lambda shape, run: [-np.inf, np.inf])))
    assert session(np.float32([-np.inf, np.inf])).tolist() == [0, np.inf]
