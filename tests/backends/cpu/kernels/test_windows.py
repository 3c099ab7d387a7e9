"""Convolution, pooling and resizing."""

import numpy as np
import pytest

from strop.ops.spatial import Sampling, Window
from tests.backends.cpu.kernels.cases import CHANNELS, Case, compiled, kernels_of, program_of
from tests.backends.cpu.kernels.floats import convolve, dense, depthwise, pooling, winograd
from tests.backends.cpu.kernels.guarded import Guarded
from tests.campaigns import seeds


@seeds(16, 160)
def test_dense_convolution(seed):
    c = Case(seed)
    c.check(dense(c))


@seeds(8, 40)
def test_winograd_convolution(seed, monkeypatch):
    c = Case(seed)
    monkeypatch.setattr("strop.backends.cpu.winograd.choose_tiling", lambda *sizes, **_: c.pick(2, 4))
    assert {"winograd", "intotiles"} & {*kernels_of(c.check(winograd(c)))}


@seeds(8, 64)
def test_pointwise_convolution(seed):
    c = Case(seed)
    c.check(convolve(c, c.pick(1, 2, 2, 3), 1, c.pick(*CHANNELS, 300), c.pick(*CHANNELS, 200), most=1))


@seeds(8, 64)
def test_grouped_convolution(seed):
    c = Case(seed)
    c.check(convolve(c, c.pick(1, 2, 2, 3), c.pick(2, 3, 4), c.pick(2, 3, 8), c.pick(1, 2, 5, 8, 17)))


@seeds(16, 160)
def test_depthwise_convolution(seed):
    c = Case(seed)
    c.check(depthwise(c))


@seeds(4, 32)
def test_convolution_of_other_types(seed):
    c = Case(seed)
    groups, inner = c.pick((1, 5), (2, 3), (9, 1))
    dtype = c.pick("float64", "int32", "int64", "float16")
    c.check(convolve(c, 2, groups, inner, c.pick(1, 7), dtype=dtype), tolerance=2e-3 if dtype == "float16" else 1e-9)


@seeds(8, 80)
def test_transposed_convolution(seed):
    c = Case(seed)
    rank, (groups, inner, outer) = c.pick(1, 2, 2, 3), c.pick((1, 5, 9), (1, 16, 1), (2, 3, 4), (9, 1, 1), (3, 1, 2))
    windows = [
        Window(c.pick(1, 2, 3, 4), c.pick(1, 2, 2, 3), c.pick(1, 1, 2), c.pick(0, 0, 1), c.pick(0, 0, 1, -1))
        for _ in range(rank)
    ]
    x = c.viewed([c.batch(), *(c.size(*(3, 4, 7, 21)[: 6 - rank]) for _ in windows), groups * inner])
    weights = c.operand([*(w.size for w in windows), inner, groups * outer], constant=0.8)
    c.check(c.epilogue(c.b.convolve_transposed(x, weights, windows, groups=groups)))


@seeds(8, 128)
def test_pooling(seed):
    c = Case(seed)
    c.check(pooling(c))


@seeds(8, 80)
def test_resize(seed):
    c = Case(seed)
    x = c.viewed([c.batch(), c.size(1, 3, 8, 20), c.size(1, 2, 9, 33), c.size(*CHANNELS[:9])])
    samplings = []
    for axis in c.pick([1], [2], [1, 2], [1, 2], [2, 3]):
        old = x.shape[axis]
        new = c.pick(old * 2, old * 3, (old + 1) // 2, 1, 6, 41)
        samplings.append(c.pick(Sampling(axis, new, old, 0, new), Sampling(axis, new, 2 * old, old - new, 2 * new)))
    c.check(c.b.resample(x, samplings, linear=c.chance()))


@pytest.mark.parametrize("groups", [1, 6])
@pytest.mark.parametrize("symbolic", [False, True])
def test_images_that_are_empty_or_smaller_than_the_window(groups, symbolic):
    c = Case(3)
    shape = [c.symbol(0, 1, 1), c.symbol(4, 0, 1), c.symbol(4, 5, 0)] if symbolic else [0, 4, 5]
    x, windows = c.input([*shape, 6]), [Window(3, 1, 1, 2, 2)] * 2
    y = c.b.convolve(x, c.b.constant(c.noise([3, 3, 6 // groups, 6])), windows, groups=groups)
    unpadded = c.b.convolve(x, c.b.constant(c.noise([3, 3, 6, 2])), [Window(3)] * 2)
    c.check(y + 1, c.b.pool("add", x, windows), unpadded, refused=[1, 2] if symbolic else [])


@seeds(2, 8)
def test_the_maximum_of_a_window_with_nan_is_nan(seed):
    c = Case(seed)
    x = c.input([1, 9, 11, 19], fill=lambda shape, run: c.rng.choice([np.nan, -np.inf, *range(-20, 0)], shape))
    c.check(c.b.pool("max", x, [Window(3, 2, 1, 1, 1)] * 2), tolerance=0)


@seeds(12, 128)
def test_pooling_of_few_channels_or_of_planes(seed):
    c = Case(seed)
    combine, rank, is_planar = c.pick("add", "max"), c.pick(1, 2, 2, 2, 3), c.chance()
    dtype = c.pick("float32", "float32", "float64", "uint8")
    (windows, lengths), row = c.windows(rank, most=9), Window(c.pick(2, 3, 9, 60), c.pick(1, 1, 2, 5), c.pick(1, 1, 2))
    lengths[-1] = c.size(*(row.span + extra for extra in (0, 7, 40, 99)))
    windows[-1] = c.pick(row, row.same(lengths[-1]))
    numbers = [*range(200)] + [np.nan, -np.inf] * (dtype != "uint8" and combine == "max")
    shape = [c.batch(), c.size(1, 5), *lengths] if is_planar else [c.batch(), *lengths, c.pick(1, 1, 2, 3)]
    x = c.input(shape, dtype, fill=lambda shape, run: c.rng.choice(numbers, shape))
    y = c.b.pool(combine, c.b.move_axis(x, 1, -1) if is_planar else x, windows)
    c.check(c.b.move_axis(y + 1, -1, 1) if c.chance() else y, tolerance=0)


@seeds(6, 64)
def test_transposed_convolution_with_gaps(seed):
    c = Case(seed)
    rank, (groups, inner, outer) = c.pick(1, 2), c.pick((1, 5, 9), (2, 3, 4), (3, 1, 1))
    windows = [
        Window(c.pick(1, 2, 3), c.pick(21, 30, 30 if axis else 2), c.pick(1, 2), c.pick(0, 1, -4), c.pick(0, -1, -33))
        for axis in reversed(range(rank))
    ]
    x = c.viewed([c.batch(), *(c.size(1, 2, 5) for _ in windows), groups * inner])
    weights = c.operand([*(w.size for w in windows), inner, groups * outer], constant=0.8)
    c.check(c.epilogue(c.b.convolve_transposed(x, weights, windows, groups=groups)))


@pytest.mark.parametrize("symbolic", [False, True])
def test_a_stride_in_the_millions_takes_only_the_memory_of_the_result(symbolic):
    c, weights = Case(3), np.arange(1, 10, dtype="float32").reshape(3, 3)
    x = c.input([1, c.symbol(1, 1, 1), c.symbol(2, 2, 2), 1] if symbolic else [1, 1, 2, 1])
    y = c.b.convolve_transposed(x, c.b.constant(weights[..., None, None]), [Window(3, 5_000_000)] * 2)
    guarded = Guarded(program_of(compiled(c.graph(y), None)))
    (got,) = guarded.run([np.float32([1, 10]).reshape(1, 1, 2, 1)])
    assert (got.shape, np.count_nonzero(got)) == ((1, 3, 5_000_003, 1), 18)
    assert (got[0, :, :3, 0] == weights).all() and (got[0, :, -3:, 0] == 10 * weights).all()
    assert guarded.arena_bytes < got.nbytes + 10_000


@seeds(6, 48)
def test_convolution_of_few_taps_into_planes(seed):
    c = Case(seed)
    (windows, lengths), inner = c.windows(c.pick(1, 1, 2), most=3), c.pick(1, 1, 2)
    x = c.b.move_axis(c.input([c.batch(), inner, *lengths]), 1, -1)
    y = c.b.convolve(x, c.b.constant(c.noise([*(w.size for w in windows), inner, 75])), windows)
    c.check(c.b.move_axis(y + c.noise(c.pick([75], [])) if c.chance() else y, -1, 1))
