"""Layers that run together, a few rows at a time."""

import numpy as np
import pytest

from strop.ops.spatial import Window
from tests.campaigns import seeds
from tests.kernels.cases import Case, kernels_of, program_of
from tests.kernels.guarded import Guarded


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
