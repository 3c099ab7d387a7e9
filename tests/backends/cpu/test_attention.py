"""The attention kernel, against the operator's definition and against the graphs that spell it out."""

import numpy as np
import pytest

from strop.ops.attention import Attention
from tests.backends.cpu.kernels import cases
from tests.backends.cpu.kernels.cases import THREADS, Case, assert_same, compiled, kernels_of, program_of
from tests.backends.cpu.kernels.guarded import Guarded
from tests.campaigns import seeds

LEAST = float(np.finfo(np.float32).min)


def attention(c, query, key, value, mask):
    """The operands are [batch, ..., length, width]."""
    b = c.b
    scores = query @ b.move_axis(key, -1, -2) * 0.3
    rows, columns = (b.positions(scores.shape, axis) for axis in (-2, -1))
    if mask == "causal":
        scores = b.where(columns <= rows + b.tensor(scores.shape[-1] - scores.shape[-2]), scores, -np.inf)
    elif mask == "padding":
        kept = b.cast(c.input([scores.shape[0], scores.shape[-1]], "bool"), "float32")
        scores += (
            b.unsqueeze(1 - b.where(columns[(0,) * (scores.rank - 1)] < 1, 1.0, kept), range(1, scores.rank - 1)) * -1e4
        )
    elif mask == "bias":
        scores += c.input(scores.shape[-2:])
    return b.softmax(scores) @ value


@seeds(8, 64)
def test_attention(seed):
    c = Case(seed)
    batch, heads, width = c.batch(), c.pick(1, 3), c.pick(4, 16, 21, 64)
    length = c.size(*[1, 2, 7] * c.symbolic, 48, 49, 100, 150)
    keys = c.size(33, 64, 130) if c.chance(0.3) or c.values(length)[0] < 48 else length
    query, key, value = (c.b.move_axis(c.input([batch, n, heads, width]), 1, 2) for n in (length, keys, keys))
    y = attention(c, query, key, value, c.pick(None, "causal", "padding", "bias"))
    assert "attention" in kernels_of(c.check(c.b.reshape(c.b.move_axis(y, 1, 2), [batch, length, heads * width])))


@seeds(4, 32)
def test_attention_with_grouped_heads_and_a_cache(seed):
    c = Case(seed)
    b, width = c.b, c.pick(8, 20)
    new, past = c.symbol(60, 1, 5), c.symbol(0, 60, 61)
    key, value = (b.concat([c.input([1, 2, n, width]) for n in (past, new)], 2) for _ in range(2))
    query, spread = c.input([1, 6, new, width]), [x[:, :, None] for x in (key, value)]
    if c.chance():
        y = attention(c, b.reshape(query, [1, 2, 3, new, width]), *spread, "causal")
    else:
        repeated = (b.reshape(b.tile(x, [1, 1, 3, 1, 1]), [1, 6, past + new, width]) for x in spread)
        y = attention(c, query, *repeated, "causal")
    assert "attention" in kernels_of(c.check(y, key, value))


def test_attention_over_nothing():
    c = Case(3)
    queries, keys = c.symbol(0, 5, 0), c.symbol(5, 0, 0)
    c.check(attention(c, *(c.input([1, 2, n, 8]) for n in (queries, keys, keys)), None))


@pytest.mark.parametrize("mask", [None, "causal", "padding"])
def test_attention_never_stores_all_the_scores(mask):
    c = Case(3)
    length = c.symbol(200, 400, 800)
    guarded = Guarded(program_of(c.check(attention(c, *(c.input([1, 2, length, 16]) for _ in range(3)), mask))))
    arenas = [(guarded.run(inputs), guarded.arena_bytes)[1] for inputs in c.runs()]
    assert arenas[2] < 4.5 * arenas[0]
    assert arenas[2] < 800 * 800 * 4 / 4


def check_against_definition(c, op, *inputs):
    """`inputs` must be inputs of the graph, or constants."""
    graph = c.graph(c.b.add(op, *inputs))
    print(c.target, op, graph, sep="\n")
    session = compiled(graph, c.target)
    assert "attention" in kernels_of(session)
    guarded = cases.guarded_runner(session)
    for number, arrays in enumerate(c.runs()):
        given = dict(zip(graph.parameters, arrays, strict=True))
        with np.errstate(all="ignore"):
            wanted = op.evaluate(*(given.get(x, x.data) for x in inputs)).astype(inputs[0].dtype)
        for i, threads in enumerate(THREADS if guarded else ()):
            assert_same(guarded.run(arrays, threads, at_end=(i + number) % 2 == 0), [wanted], 2e-5)
        assert_same([session(*arrays)], [wanted], 2e-5)


def random_mask(c, full, dtype, hidden=(-np.inf, LEAST)):
    """Its rows see a run of the keys, scattered keys, or none at all."""
    shape = [size if c.chance(odds) else 1 for size, odds in zip(full, (0.5, 0.25, 0.7, 0.9), strict=True)]
    shape = shape[c.pick(0, 0, 0, 1, 2, 3) :]
    kind = c.pick("bool", "bool", "bias", *hidden)

    def fill(shape, run):
        ends = np.sort(c.rng.integers(0, shape[-1] + 1, [2, *shape[:-1], 1]), 0)
        places = np.arange(shape[-1])
        seen = c.pick(places < ends[1], places >= ends[0], (places >= ends[0]) & (places < ends[1]))
        seen = seen & (c.rng.random(shape) < c.pick(0.5, 1, 1)) & (c.rng.random([*shape[:-1], 1]) < 0.9)
        if kind == "bool":
            return seen
        return c.noise(shape) if kind == "bias" else np.where(seen, c.noise(shape), kind)

    return c.input(shape, "bool" if kind == "bool" else dtype, fill=fill)


@seeds(24, 400)
def test_any_attention(seed):
    c = Case(seed)
    dtype = c.pick("float32", "float32", "float32", "float64")
    batch, shared, group = c.batch(), c.pick(1, 2), c.pick(1, 1, 3)
    queries, keys = c.size(1, 2, 7, 48, 49, 100), c.size(1, 5, 33, 128, 130, 384, 385, 400, 800)
    depth, width = c.pick(1, 8, 21, 64), c.pick(1, 16, 21, 70)
    q = c.input([batch, shared * group, queries, depth], dtype)
    k, v = (c.input([c.pick(batch, batch, 1), shared, keys, size], dtype) for size in (depth, width))
    behind, ahead = (c.pick(None, None, 0, 3, 100, 500), c.pick(None, 0, 0, 2, 400)) if c.chance() else (None, None)
    offset = c.b.constant(c.pick(0, 0, -3, 30, 390), "int64")
    if c.chance(0.4):
        shape = c.pick([], [batch, 1, 1, 1])
        offset = c.input(shape, "int64", fill=lambda shape, run: c.rng.integers(-10, c.values(keys)[run] + 10, shape))
    sink = [c.input([shared * group, 1, 1], dtype)] if c.chance(0.25) else []
    # float32 cannot add a second mask to a huge finite score, as the definition's float64 can.
    count = c.pick(0, 1, 1, 2)
    hidden = (-np.inf, LEAST) if count < 2 else (-np.inf,)
    masks = [random_mask(c, [*q.shape[:3], keys], dtype, hidden) for _ in range(count)]
    op = Attention(
        scale=c.pick(None, 0.3, -0.2),
        group=group,
        behind=behind,
        ahead=ahead,
        cap=c.pick(0.0, 0.0, 1.5),
        has_sink=bool(sink),
        zero_hidden_rows=c.chance(0.3),
        zero_nan_rows=c.chance(0.3),
        hidden=c.pick(*hidden, -1e4 if count < 2 else -20.0, -2.0) if behind is ahead is None else -np.inf,
    )
    check_against_definition(c, op, q, k, v, offset, *sink, *masks)


@pytest.mark.parametrize("zero_nan_rows", [False, True])
def test_a_score_that_is_not_finite_spoils_only_its_own_row(zero_nan_rows):
    c = Case(0, symbolic=False)
    bias = c.noise([12, 800])
    for row, (key, score) in enumerate((key, score) for key in (0, 383, 384, 799) for score in (np.nan, np.inf)):
        bias[row, key] = score
    bias[8, :400] = bias[9, 300:] = -np.inf
    inputs = [c.input([1, 1, length, 8]) for length in (12, 800, 800)]
    mask = c.input([12, 800], fill=lambda shape, run: bias)
    check_against_definition(c, Attention(zero_nan_rows=zero_nan_rows), *inputs, c.b.constant(0, "int64"), mask)


@pytest.mark.parametrize("leading", [0, 1])
def test_an_empty_batch_or_no_heads(leading):
    c = Case(3)
    shape = [*[2] * leading, c.symbol(0, 3, 0), 20, 8]
    assert "attention" in kernels_of(c.check(attention(c, *(c.input(shape) for _ in range(3)), None)))
