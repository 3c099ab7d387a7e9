import numpy as np
import pytest

import strop
from tests.backends.cpu.kernels.cases import CHANNELS, LENGTHS, Case
from tests.campaigns import seeds


@seeds(8, 128)
def test_constant_weights(seed):
    c = Case(seed)
    depth, columns = c.pick(*LENGTHS, 384), c.pick(*CHANNELS, 130, 500)
    x = c.viewed([*(c.batch() for _ in range(c.pick(0, 1, 2))), c.size(0, *LENGTHS), depth])
    c.check(c.epilogue(x @ c.noise([depth, columns])))


@seeds(16, 184)
def test_run_time_weights(seed):
    c = Case(seed)
    rows, depth, columns = (c.size(0, *LENGTHS, *LENGTHS) for _ in range(3))
    batch = [c.batch() for _ in range(c.pick(0, 1, 2))]
    left, right = ([c.pick(n, n, 1) for n in batch][c.pick(0, 0, 1) :] for _ in range(2))
    c.check(c.epilogue(c.viewed([*left, rows, depth]) @ c.viewed([*right, depth, columns])))


@seeds(8, 64)
def test_batches_of_constants_on_either_side(seed):
    c = Case(seed)
    batch, depth, known = c.pick([2], [3, 1], [2, 3]), c.pick(*LENGTHS), c.pick(*CHANNELS)
    other = c.pick([], batch, [c.batch(), *batch], [1] * len(batch))
    if c.chance():
        c.check(c.epilogue(c.viewed([*other, c.size(*LENGTHS), depth]) @ c.noise([*batch, depth, known])))
    else:
        c.check(c.epilogue(c.noise([*batch, known, depth]) @ c.viewed([*other, depth, c.size(*LENGTHS)])))


@seeds(8, 80)
def test_other_types(seed):
    c = Case(seed)
    dtype = c.pick("float64", "int32", "int64", "uint32", "int8", "uint8", "int16", "float16")
    rows, depth, columns = (c.size(*LENGTHS) for _ in range(3))
    y = c.viewed([c.batch(), rows, depth], dtype) @ c.operand([depth, columns], dtype)
    c.check(y, tolerance=2e-3 if dtype == "float16" else 1e-12)


@seeds(8, 40)
def test_operands_that_are_computed_or_cut_out(seed):
    c = Case(seed)
    b, (rows, depth, columns) = c.b, (c.size(*LENGTHS) for _ in range(3))
    forms = (abs, lambda x: b.flip(x, 0), lambda x: b.flip(x, 1), lambda x: b.expand(x[:1], x.shape), lambda x: x * x)
    wide = b.concat([c.input([rows, depth]), c.input([rows, depth])], 1)
    left = c.pick(*forms)(b.narrow(wide, 1, c.pick(0, 1), depth, c.pick(1, 2)))
    c.check(c.epilogue(left @ c.pick(*forms)(c.viewed([depth, columns]))))


@seeds(2, 16)
def test_weights_larger_than_the_caches(seed):
    c = Case(seed)
    depth, columns = c.pick(520, 1031), c.pick(700, 1000)
    c.check(c.epilogue(c.input([c.size(1, 5, 50), depth]) @ c.operand([depth, columns], constant=0.7)))


def test_batches_of_unrelated_symbols_broadcast_at_run_time():
    c = Case(3)
    c.check(c.input([c.symbol(1, 4, 3), 9, 20]) @ c.input([c.symbol(5, 1, 3), 20, 11]))


@pytest.mark.parametrize("constant", [0, 1])
@pytest.mark.parametrize("sizes", [(0, 4, 5), (3, 0, 5), (3, 4, 0)])
def test_empty_matrices(sizes, constant):
    c = Case(3)
    c.check(c.input(sizes[:2]) @ c.operand(sizes[1:], constant=constant) + 1)


@pytest.mark.parametrize("threads", [1, 3])
def test_many_rows_go_in_strips(threads):
    rng, b = np.random.default_rng(0), strop.GraphBuilder()
    weights = rng.standard_normal((2048, 128), np.float32)
    b.output("y", b.input("x", [1, "n", 2048]) @ weights)
    session = strop.Session(b.graph(), threads=threads, cache=False)
    for rows in (1, 255, 256, 257, 1031):
        x = rng.standard_normal((1, rows, 2048), np.float32)
        np.testing.assert_allclose(session(x), x @ weights, atol=1e-3)
