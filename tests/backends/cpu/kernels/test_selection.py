"""Kernels that sort, search and suppress, against NumPy and against the expansions of their composites."""

import numpy as np
import pytest

from strop.builder.selection import find, select_boxes
from strop.ir.types import integer_range
from strop.ops.selection import search_sorted
from tests.backends.cpu.kernels.cases import LENGTHS, Case, assert_same, compare, compiled
from tests.builder.test_composites import interpret
from tests.campaigns import seeds

NUMBERS = ("float32", "float32", "float64", "int32", "int64", "int8", "uint8", "uint32", "uint64")


def keeping_composites(seed):
    c = Case(seed)
    c.b.keeps_composites = True
    return c


def check_three_ways(c, *outputs):
    """The kernel, the expansion, and the composite's own NumPy reference."""
    graph, runs = c.graph(*outputs), c.runs()
    session = compare(graph, runs, c.target, 0)
    for inputs in runs:
        got = session.run({spec.name: x for spec, x in zip(session.inputs, inputs, strict=True)})
        assert_same(list(got.values()), interpret(graph, inputs), 0)
    return session


def awkward_numbers(c, dtype, count):
    """Of all sizes or of a small range, with the type's extremes."""
    if dtype.startswith("float"):
        ordinary = c.rng.standard_normal(count) * 10.0 ** c.rng.integers(-30, c.pick(-29, 30), count)
        special = [np.nan, -np.nan, np.inf, -np.inf, 0.0, -0.0, 1e-42]
        return np.array([*ordinary, *special[: c.pick(0, 7, 7)]], dtype)
    low, high = integer_range(np.dtype(dtype))
    if c.chance(0.3):
        return c.rng.integers(0, min(high, 2 * count), count, dtype)
    return np.append(c.rng.integers(low, high, count, dtype), np.array([low, high], dtype))


@seeds(12, 120)
def test_top_k_of_long_rows(seed):
    c = Case(seed)
    dtype, length = NUMBERS[seed % len(NUMBERS)], c.size(47, 48, 300, 1537, 5000)
    numbers = awkward_numbers(c, dtype, c.pick(1, 9, 4000))
    x = c.input([c.size(0, 1, 3), length], dtype, fill=lambda shape, run: c.rng.choice(numbers, shape))
    counts = length, length // 30, c.pick(0, 1, 47)
    c.check(*(c.b.top_k(x, count, largest=c.chance())[1] for count in counts))


@seeds(8, 64)
def test_true_positions(seed):
    c = keeping_composites(seed)
    share = c.pick(0, 0.02, 0.5, 1)
    x = c.viewed(
        c.shape(c.pick(1, 2), least=0),
        c.pick("bool", "float32", "int64"),
        fill=lambda at, run: c.rng.random(at) < share,
    )
    check_three_ways(c, c.b.true_positions(x), c.b.nonzero(x))


@seeds(12, 96)
def test_select_boxes(seed):
    c, is_soft = keeping_composites(seed), seed % 3 == 0

    def corners(shape, run):
        low = c.rng.integers(0, 12, [*shape[:-1], 2])
        return np.concatenate([low, low + c.rng.integers(0, 8, low.shape)], -1)

    def ranks(shape, run):
        """Soft scores have no ties, which a rounding would decide."""
        return c.rng.uniform(0.1, 1, shape) if is_soft else c.rng.choice([np.nan, -np.inf, *range(-3, 9)], shape)

    shape = [*(c.batch() for _ in range(c.pick(0, 1, 2))), c.size(0, *LENGTHS)]
    boxes, scores = c.input([*shape[c.pick(0, -1) :], 4], fill=corners), c.input(shape, fill=ranks)
    candidates, soft = c.pick(True, c.input(shape, "bool")), (-1.5, 0.09) if is_soft else ()
    check_three_ways(
        c, select_boxes(c.b, boxes, scores, candidates, c.pick(0, 3, 999, 999), c.pick(0.0, 0.25, 0.5), *soft)
    )


@seeds(18, 144)
def test_find(seed):
    c, dtype = keeping_composites(seed), NUMBERS[seed % len(NUMBERS)]
    numbers = awkward_numbers(c, dtype, c.pick(2, 9, 40, 3000))
    keys = c.rng.choice(numbers, numbers.size)  # some repeat, and some are missing
    x = c.input(c.shape(c.pick(0, 1, 2), least=0), dtype, fill=lambda shape, run: c.rng.choice(numbers, shape))
    check_three_ways(c, find(c.b, x, keys))


@pytest.mark.parametrize("step", [1, 1000, 2**32, 2**49, -(2**17)])
def test_evenly_spaced_keys_are_found(step):
    c, keys = keeping_composites(3), np.arange(5000) * step
    session = compiled(c.graph(find(c.b, c.input([5000], "int64"), keys)), None)
    assert session(keys).tolist() == list(range(5000))


@seeds(6, 48)
def test_search_sorted(seed):
    c = Case(seed)
    table = c.input([3, c.size(0, 1, 8, 9, 16, 67)], fill=lambda shape, run: np.sort(c.rng.integers(0, 30, shape)))
    x = c.input([3, c.size(0, 40)], fill=lambda shape, run: c.rng.choice([np.nan, *range(-1, 31)], shape))
    session = compiled(c.graph(search_sorted(c.b, table, x), search_sorted(c.b, table[0], x)), c.target)
    for rows, values in c.runs():
        each, first = session.run({"x0": rows, "x1": values}).values()
        assert each.tolist() == [np.searchsorted(*pair, "right").tolist() for pair in zip(rows, values, strict=True)]
        assert first.tolist() == np.searchsorted(rows[0], values, "right").tolist()


@seeds(9, 72)
def test_unique(seed):
    c, dtype = keeping_composites(seed), NUMBERS[seed % len(NUMBERS)]
    numbers, ordered = awkward_numbers(c, dtype, c.pick(1, 9, 4000)), c.chance()
    x = c.input([c.size(0, 1, 2, 33, 3000)], dtype, fill=lambda shape, run: c.rng.choice(numbers, shape))
    session = check_three_ways(c, *c.b.unique(x, ordered=ordered))
    for (values,) in c.runs():
        first, which, counts = session.run({"x0": values}).values()
        distinct, wanted, times = np.unique(values, return_index=True, return_counts=True, equal_nan=False)
        order = np.arange(distinct.size) if ordered else np.argsort(wanted)
        assert (first.tolist(), counts.tolist()) == (wanted[order].tolist(), times[order].tolist())
        np.testing.assert_array_equal(values[first][which], values)
