"""The kernels for weights in blocks, and for attention to a cache."""

import gguf
import numpy as np
import pytest

import strop
from strop.builder import GraphBuilder
from strop.ops.blocks import BLOCK_FORMATS
from strop.ops.decoding import BlockMatMul, BlockRows, CachedAttention
from tests.campaigns import seeds


def random_blocks(rng, name, rows, columns):
    """Any bytes will do, but for those of a scale that is not finite, or that would drown the others."""
    block = BLOCK_FORMATS[name]
    data = rng.integers(0, 256, (40 * rows * columns // block.elements + 400, block.bytes), np.uint8)
    fields = block.fields(data)
    sizes = np.abs(np.hstack([x for x in (fields.scale, fields.minimum) if x is not None]))
    return data[((sizes > 0.01) & (sizes < 2)).all(1)][: rows * columns // block.elements].reshape(rows, -1)


def dequantized(name, data):
    return gguf.quants.dequantize(data, gguf.GGMLQuantizationType[name])


@pytest.mark.parametrize("name", BLOCK_FORMATS)
def test_formats_mean_what_gguf_says(name):
    data = random_blocks(np.random.default_rng(0), name, 5, 512)
    np.testing.assert_allclose(BLOCK_FORMATS[name].dequantize(data), dequantized(name, data), rtol=1e-6, atol=1e-5)


def check_products(name, outputs, depth, row_counts, threads=1):
    rng, b = np.random.default_rng(1), GraphBuilder()
    data = random_blocks(rng, name, outputs, depth)
    weights, real = b.constant(data), dequantized(name, data).astype(np.float64)
    b.output("y", b.add(BlockMatMul(name), b.input("x", ["n", depth]), weights) + 1)
    b.output("rows", b.add(BlockRows(name), b.input("numbers", ["m"], np.int32), weights) * 2)
    session = strop.Session(b.graph(), cache=False, threads=threads)
    for rows in row_counts:
        # Every group reaches ±127 steps, so rounding it loses nothing. The first rows make the largest sums there are.
        steps = rng.integers(-127, 128, (rows, depth // 32, 32))
        steps[..., 5], steps[:1], steps[1:2] = -127, 127, -127
        x = (steps * 2.0 ** rng.integers(-9, -5, (rows, depth // 32, 1))).reshape(rows, depth).astype(np.float32)
        numbers = rng.integers(0, outputs, rows, np.int32)
        y, looked_up = session(x, numbers)
        np.testing.assert_array_less(abs(y - 1 - x @ real.T), 2e-6 * (abs(x) @ abs(real).T) + 1e-6)
        np.testing.assert_allclose(looked_up, 2 * real[numbers], rtol=1e-6, atol=1e-4)
    with pytest.raises(strop.InputError, match="no such row"):
        session(x, [outputs])
    x[0, 3] = np.nan
    assert np.isnan(session(x, numbers)[0][0]).all()


@pytest.mark.parametrize("name", BLOCK_FORMATS)
def test_products_and_rows(name):
    check_products(name, 75, 1280, [0, 1, 2, 3, 4, 7, 8, 21], threads=2)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["Q4_1", "Q8_0", "Q3_K", "IQ4_XS"])
@pytest.mark.parametrize("target", ["portable-sse2", "portable-neon-dotprod", "portable-avx-vnni"])
def test_other_instructions(name, target, monkeypatch):
    monkeypatch.setenv("STROP_TARGET", target)
    check_products(name, 20, 256, [1, 10])


def test_rounding_is_as_in_the_reference():
    rng, b = np.random.default_rng(2), GraphBuilder()
    b.output("y", b.add(BlockMatMul("Q5_0"), b.input("x", [9, 64]), b.constant(random_blocks(rng, "Q5_0", 32, 64))))
    x = rng.standard_normal((9, 64), np.float32) * np.float32([[0], [1e-42], [1e-20], [1e20], *[[1]] * 5])
    native, reference = (strop.Session(b.graph(), backend=name, cache=False)(x) for name in ("native", "reference"))
    np.testing.assert_array_less(
        abs(native - reference), 1e-5 * abs(reference).max(1, keepdims=True) + 1e-35 + 0 * native
    )


@seeds(6, 60)
def test_cached_attention(seed):
    rng, b = np.random.default_rng(seed), GraphBuilder()
    heads, group, size = (int(rng.choice(x)) for x in ([1, 2, 3], [1, 2, 3, 7, 16], [2, 12, 16, 64, 80]))
    window, dtype = [None, 1, 5, 50][seed % 4], [np.float32, np.float16][seed // 2 % 2]
    stored = np.float32 if dtype is np.float32 else np.uint16
    inputs = [
        b.input("q", ["n", "tokens", heads * group, size]),
        *(b.input(name, ["cache", heads, 32, size], stored) for name in "kv"),
        b.input("pages", ["n", "length"], np.int32),
        b.input("starts", ["n"], np.int32),
    ]
    b.output("y", b.add(CachedAttention(0.4, window), *inputs))
    native, reference = (strop.Session(b.graph(), backend=x, cache=False, threads=2) for x in ("native", "reference"))
    for sequences, tokens in [(1, 1), (3, 1), (2, 3), (1, 9), (2, 70)]:
        starts = rng.integers(0, 100, sequences, np.int32)
        starts[0] *= seed % 2
        pages = rng.permutation(20)[: sequences * 6].reshape(sequences, 6).astype(np.int32)
        cache = np.full((2, 20, heads, 32, size), np.nan, dtype)  # where no sequence has a token
        for own, start in zip(pages, starts, strict=True):
            for position in range(start + tokens):
                cache[:, own[position // 32], :, position % 32] = rng.standard_normal((2, heads, size))
        feeds = rng.standard_normal((sequences, tokens, heads * group, size), np.float32), *cache.view(stored)
        np.testing.assert_allclose(native(*feeds, pages, starts), reference(*feeds, pages, starts), atol=2e-5)
