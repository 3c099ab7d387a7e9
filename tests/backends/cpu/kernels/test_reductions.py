"""Kernels that combine or order the elements along an axis."""

import numpy as np
import pytest

from tests.backends.cpu.kernels.cases import LENGTHS, Case
from tests.campaigns import seeds

NUMBERS = ("float32", "float32", "float64", "int32", "int64", "int8", "uint8", "int16", "uint64")


def some_axes(c, rank):
    return c.order(rank)[: c.pick(*range(1, rank + 1))]


def with_ties(c, shape, dtype):
    special = [np.nan, np.inf, -np.inf] if dtype.startswith("float") and c.chance() else []
    choices = [*range(c.pick(3, 100))] * 2 + special
    return c.viewed(shape, dtype, fill=lambda shape, run: c.rng.choice(choices, shape))


@seeds(16, 208)
def test_reduce(seed):
    c = Case(seed)
    rank, combine = c.pick(1, 2, 3, 4), c.pick("add", "add", "max", "min", "mul")
    dtype, shape = c.pick(*NUMBERS, *["bool"] * (combine in ("min", "max"))), c.shape(rank, least=0)
    if combine == "mul":
        x = c.viewed(shape, dtype, fill=lambda shape, run: c.rng.choice([-1, 1, 1, 1], shape))
    else:
        x = c.viewed(shape, dtype) if combine == "add" else with_ties(c, shape, dtype)
    y = c.b.reduce(combine, x * x if c.chance(0.2) and dtype != "bool" else x, some_axes(c, rank), keep=c.chance())
    c.check(c.epilogue(y) if combine == "add" else y)


@seeds(8, 104)
def test_softmax(seed):
    c = Case(seed)
    x = c.viewed(c.shape(c.pick(1, 2, 3), least=0), c.pick("float32", "float32", "float64")) * c.pick(1, 50)
    x = c.b.where(c.input(x.shape[-1:], "bool"), x, c.pick(-1e9, -np.inf)) if c.chance(0.3) else x
    c.check(c.epilogue(c.b.softmax(x, c.pick(-1, *range(x.rank)))))


@seeds(8, 80)
def test_normalize(seed):
    c = Case(seed)
    x = c.viewed(c.shape(c.pick(1, 2, 3, 4), least=0), c.pick("float32", "float32", "float64")) + c.pick(0, 3)
    c.check(c.epilogue(c.b.normalize(x, some_axes(c, x.rank), centre=c.chance(), epsilon=1e-2)))


@pytest.mark.parametrize("operator", ["softmax", "normalize", "mean", "log_softmax"])
def test_rows_of_no_elements(operator):
    c = Case(3)
    c.check(getattr(c.b, operator)(c.input([3, c.symbol(0, 1, 9)]), -1))


@seeds(2, 8)
def test_softmax_of_rows_that_are_not_finite(seed):
    c = Case(seed)
    rows = np.zeros((3, 37, 37))
    rows[:, range(37), range(37)] = np.array([np.nan, np.inf, -np.inf])[:, None]
    c.check(c.b.softmax(c.input(rows.shape, fill=lambda shape, run: rows)))


def test_long_sums_stay_accurate():
    c = Case(3)
    x = c.input([1 << 20, 3], fill=lambda shape, run: c.rng.random(shape) + 10)
    c.check(c.b.mean(x), c.b.mean(x, 0), c.b.normalize(x, [0, 1]), tolerance=1e-4)


@seeds(8, 80)
def test_cumulate(seed):
    c = Case(seed)
    x, combine = c.viewed(c.shape(c.pick(1, 2, 3), least=0), c.pick(*NUMBERS)), c.pick("add", "add", "max", "min")
    y = c.b.cumulate(combine, x, c.pick(*range(x.rank)), exclusive=c.chance(0.3), reverse=c.chance(0.3))
    c.check(y + 1 if c.chance() else y)


@seeds(8, 80)
def test_arg_reduce(seed):
    c = Case(seed)
    x = with_ties(c, c.shape(c.pick(1, 2, 3)), c.pick(*NUMBERS, "bool", "float16"))
    c.check(c.b.arg_reduce(c.pick("min", "max"), x, c.pick(*range(x.rank)), keep=c.chance(), last=c.chance()))


@seeds(8, 80)
def test_top_k(seed):
    c = Case(seed)
    x = with_ties(c, c.shape(c.pick(1, 2, 3), 10_000), c.pick(*NUMBERS))
    axis = c.pick(*range(x.rank))
    count = c.pick(1, x.shape[axis], x.shape[axis] // 2, (x.shape[axis] + 2) // 3)
    c.check(*c.b.top_k(x, count, axis, largest=c.chance()), tolerance=0)


def test_top_k_with_a_count_from_data():
    c = Case(3)
    x, count = c.input([4, c.symbol(9, 9, 9)]), c.input([], "int64", fill=lambda shape, run: [0, 9, 10][run])
    c.check(*c.b.top_k(x, *c.b.dims(count, low=0)), refused=[2])


@seeds(4, 32)
def test_suppress(seed):
    c = Case(seed)

    def boxes(shape, run):
        low = c.rng.integers(0, 12, [*shape[:-1], 2])
        return np.concatenate([low, low + c.rng.integers(0, 8, low.shape)], -1)

    shape = [*(c.batch() for _ in range(c.pick(0, 1, 2))), c.size(0, *LENGTHS)]
    limit = c.input([], "int64", fill=lambda shape, run: c.pick(-1, 0, 3, 1000, 1000))
    c.check(c.b.suppress(c.input([*shape, 4], fill=boxes), c.input(shape, "bool"), c.pick(0.0, 0.25, 0.5), limit))


@seeds(6, 64)
def test_log_softmax(seed):
    c = Case(seed)
    c.b.keeps_composites = True
    x = with_ties(c, c.shape(c.pick(1, 2, 3), least=0), c.pick("float32", "float32", "float64")) * c.pick(0.1, 30)
    c.check(c.b.log_softmax(x, c.pick(-1, -1, *range(x.rank))))


@seeds(4, 32)
def test_cumulate_down_wide_rows(seed):
    c = Case(seed)
    x = c.viewed([c.batch(), c.size(0, 1, 9), c.size(64, 67, 1024, 2100)], c.pick(*NUMBERS))
    c.check(c.b.cumulate(c.pick("add", "max"), x, 1, exclusive=c.chance(0.3), reverse=c.chance(0.3)) + 1)
