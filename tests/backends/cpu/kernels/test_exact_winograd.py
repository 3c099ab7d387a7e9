"""Integer 3×3 convolutions in Winograd's tiles give the very sums of the reference."""

import numpy as np
import pytest

from strop.backends.cpu.kernels.exact_winograd import is_exact
from strop.ops.spatial import Window
from tests.backends.cpu.kernels import quantized
from tests.backends.cpu.kernels.cases import CHANNELS, Case, kernels_of, runnable
from tests.campaigns import seeds

TARGETS = [runnable(name) for name in ("avx2", "avx2-zen3", "sse2", "avx512", "neon")]


def in_tiles(session):
    return bool({"winograd", "intoexacttiles"} & {*kernels_of(session)})


def force(monkeypatch, tile):
    def choose(*sizes, tiles):
        return tile if tile in tiles else None

    monkeypatch.setattr("strop.backends.cpu.winograd.choose_tiling", choose)


@seeds(10, 200)
def test_quantized_layers(seed, monkeypatch):
    c = Case(seed)
    c.target = TARGETS[seed % len(TARGETS)]
    force(monkeypatch, c.pick(2, 4))
    lengths = [c.size(3, 4, 9, 14, 30) for _ in range(2)]
    x = quantized.activation(c, [c.batch(), *lengths, c.pick(*CHANNELS)], c.pick("int8", "uint8"))
    windows = [Window(3, before=c.pick(0, 1, 2), after=c.pick(0, 1, 2)) for _ in range(2)]
    session = c.check(quantized.convolved(c, x, windows, 1, c.pick(*CHANNELS)))
    assert in_tiles(session) or x.shape[-1] > 48


@pytest.mark.parametrize(("inputs", "tiled"), [(114, True), (115, False)])
@pytest.mark.parametrize("weight", [-128, 128])
def test_at_the_edge_of_26_bits(inputs, tiled, weight, monkeypatch):
    """9 × 114 × 255 × 128 is just below 2²⁵."""
    c = Case(0, symbolic=False)
    c.target = TARGETS[1]
    force(monkeypatch, 4)
    x = c.input([1, 10, 10, inputs], "uint8", fill=lambda shape, run: np.full(shape, 255))
    y = c.b.convolve(c.b.cast(x, "int32"), c.b.constant(np.full((3, 3, inputs, 16), weight, np.int32)), [Window(3)] * 2)
    assert in_tiles(c.check(y)) == tiled


def test_the_worst_image_for_the_tiles(monkeypatch):
    """Signs that follow a row of Bᵀ, on both axes, make a tile's element a hundred times the pixels' size."""
    c = Case(0, symbolic=False)
    c.target = TARGETS[1]
    force(monkeypatch, 4)
    signs = np.resize([1, 1, -1, -1], 18)
    image = np.broadcast_to(255 * np.outer(signs, signs)[None, :, :, None], (1, 18, 18, 256))
    plus, minus = (
        c.input(image.shape, "uint8", fill=lambda shape, run, s=s: np.maximum(s * image, 0)) for s in (1, -1)
    )
    x = c.b.cast(plus, "int32") - c.b.cast(minus, "int32")
    assert in_tiles(
        c.check(c.b.convolve(x, c.b.constant(c.noise([3, 3, 256, 128], "int8") // 4, "int32"), [Window(3)] * 2))
    )


def test_wide_pixels_and_weights_are_refused():
    ones = np.ones((3, 3, 1, 1), np.int32)
    assert [is_exact(4, -reach, reach, ones) for reach in (327, 328)] == [True, False]
    assert [is_exact(4, 0, 1, ones * weight) for weight in (668, 669)] == [True, False]
