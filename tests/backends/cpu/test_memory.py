"""Where values lie: in place, inside concatenations, in the outputs, and in parts of the arena that others had."""

import numpy as np
import pytest

import strop
from strop.builder import GraphBuilder
from strop.schedule import memory
from tests.backends.cpu.kernels.cases import Case, kernels_of, program_of
from tests.backends.cpu.kernels.guarded import Guarded
from tests.campaigns import seeds


def dense(c, x):
    return x @ (c.noise([x.shape[-1]] * 2) / np.float32(np.sqrt(x.shape[-1])))


def arena_bytes(c, *outputs):
    guarded = Guarded(program_of(c.check(*outputs)))
    guarded.run(c.runs()[0])
    return guarded.arena_bytes


@seeds(8, 160)
def test_tangles_of_values_of_one_size(seed):
    """Any of them could take another's memory, and most must not."""
    c = Case(seed)
    b, rows, width = c.b, c.size(2, 9, 24, 100), c.pick(8, 24)
    values = [c.input([rows, width])]

    def scattered(x, y):
        return b.scatter_nd(x, c.indices([1, 1], rows), y[-1:], combine=c.pick(None, "add"))

    def resized(x):
        (size,) = b.dims(c.input([], "int64", fill=lambda shape, run: c.values(rows)[run]), low=0)
        return b.reshape(b.softmax(b.reshape(x, [size, width])), x.shape)

    steps = (
        lambda x, y: b.map("tanh", dense(c, x)),
        lambda x, y: dense(c, x) + y,
        lambda x, y: b.softmax(x, c.pick(0, 1)) * y,
        lambda x, y: b.normalize(x, epsilon=1) + y,
        lambda x, y: b.cumulate("max", x, c.pick(0, 1)) - y,
        lambda x, y: x + b.flip(y, c.pick(0, 1)),
        lambda x, y: x - b.mean(y, c.pick(0, 1), keep=True),
        lambda x, y: x + y[:1],
        lambda x, y: b.reshape(b.transpose(x, [1, 0]), x.shape),
        lambda x, y: b.concat([x, y], 1)[:, 3 : 3 + width],
        lambda x, y: b.narrow(scattered(b.concat([x, y], 0), y), 0, 0, rows),
        lambda x, y: b.gather(x, c.indices([rows], rows)) + y,
        lambda x, y: b.branch(c.input([], "bool"), lambda: [dense(c, x)], lambda: [y])[0],
        lambda x, y: resized(x) + y,
        scattered,
    )
    for _ in range(c.pick(3, 5, 8)):
        values.append(c.pick(*steps)(c.pick(*values[-2:]), c.pick(*values)))
    c.check(values[-1] + c.pick(*values), *(c.pick(*values) for _ in range(c.pick(0, 1, 2))), tolerance=1e-4)


def test_a_long_run_of_layers_needs_two_tensors():
    c = Case(3)
    x = c.input([64, 64])
    for _ in range(9):
        x = c.b.map("tanh", dense(c, x))
    assert arena_bytes(c, x) <= 2 * 64 * 64 * 4


def test_a_residual_is_overwritten_in_place():
    c = Case(3)
    x = c.b.map("tanh", dense(c, c.input([64, 64])))
    for _ in range(3):
        x += dense(c, c.b.relu(dense(c, x)))
    assert arena_bytes(c, c.b.sum(x * x, 0)) <= 2 * 64 * 64 * 4


@pytest.mark.parametrize("axis", [0, 1])
def test_layers_write_straight_into_nested_concatenations(axis):
    c = Case(3)
    b, x = c.b, c.input([c.symbol(1, 7, 50), 11])
    first, second, third = (function(dense(c, x)) for function in (b.relu, b.gelu, abs))
    assert kernels_of(c.check(b.concat([b.concat([first, second], axis), third], axis))) == ["matmul"] * 3


@seeds(8, 48)
def test_concatenation(seed):
    c = Case(seed)
    b, shape = c.b, c.shape(c.pick(1, 2, 3), 2000)
    axis, parts = c.pick(*range(len(shape))), []
    for _ in range(c.pick(2, 3, 5)):
        x = c.operand([c.size(0, 1, 5, 16) if i == axis else n for i, n in enumerate(shape)], constant=0.2)
        parts.append(c.pick(x, x * 2, b.cumulate("add", x, -1), b.concat([x, -x], axis), *parts[-1:]))
    y = b.concat(parts, axis)
    c.check(c.pick(y, b.relu(y), b.sum(y, 0)), *c.pick([], [parts[0]], [b.sum(parts[-1] * parts[-1])]))


def test_a_scatter_into_a_concatenation_leaves_its_parts_alone():
    c = Case(3)
    b, part = c.b, dense(c, c.input([4, 8]))
    y = b.scatter_nd(b.concat([part, c.input([4, 8])]), b.constant([[0], [1]]), c.input([2, 8]))
    c.check(y[:4] + part)


def test_an_output_reshaped_to_a_size_that_is_bound_after_its_values():
    c = Case(3)
    b, y = c.b, dense(c, c.input([4, 8]))
    wanted = c.input([2], "int64", fill=lambda shape, run: [2, 16])
    total = b.sum(y)
    c.check(b.reshape(y, b.dims(wanted, low=0)), total)


def test_outputs_that_are_inputs_constants_or_each_other():
    c = Case(3)
    b, x = c.b, c.input([c.symbol(0, 1, 6), 8])
    y, _ = dense(c, x), c.input([3])
    c.check(x, x, y, y, b.reshape(y, [y.size]), y[:, ::2], b.constant(c.noise([3, 5])), b.tensor(7), b.tensor(x.shape))


def test_an_empty_part_of_a_concatenation_leaves_the_other_copies(backend):
    b = GraphBuilder()
    b.output("z", b.concat([b.input("x", ["n"])[:5], b.input("y", [3])]))
    session = strop.Session(b.graph(), backend=backend)
    assert session([], [1, 2, 3]).tolist() == [1, 2, 3]
    assert session([9], [4, 5, 6]).tolist() == [9, 4, 5, 6]


@seeds(2, 12)
def test_the_rougher_plan_for_many_live_tensors(seed, monkeypatch):
    monkeypatch.setattr(memory, "_MOST_LIVE", 1)
    test_tangles_of_values_of_one_size(seed)


def test_a_concatenation_of_very_many_parts():
    c = Case(0)
    x = c.input([2, 150])
    c.check(c.b.concat([x[:, i : i + 1] for i in reversed(range(150))], 1))


def test_large_outputs_whose_size_comes_from_data_stay_apart():
    b = strop.GraphBuilder()
    count = b.input("count", [], "int64")
    b.output("y", b.range(0, count) + count)
    session, counts = strop.Session(b.graph()), [200_000, 200_000, 5, 150_000, 900_000, 70_000, 200_000]
    results = [session(np.int64(n)) for n in counts]
    for n, y in zip(counts, results, strict=True):
        assert y.flags.writeable and np.array_equal(y, np.arange(n, 2 * n))
