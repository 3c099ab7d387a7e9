"""The inputs that well-conditioned tests avoid: exact zeros, the ends of ranges, tiny guards, large means and masks.

Where the reference is finite, the native result must be finite and close, element by element.
"""

import random

import ml_dtypes
import numpy as np
import pytest

import strop
from strop.builder import GraphBuilder
from strop.ops.spatial import Window
from tests.backends.cpu.kernels.cases import kernels_of
from tests.campaigns import seeds

GUARDS = (1e-6, 1e-7, 1e-9, 1e-12, 1e-20, 1e-30, 1e-38, 1e-40, 1e-45)
SHAPE = (2, 12, 12, 16)
SAME = [Window(3, 1, 1, 1, 1)] * 2


class HardCase:
    """A value in 0..1 that reaches both ends, a function that is steep at one of them, and what models do next."""

    def __init__(self, seed):
        self.b, self.pick, self.numbers = GraphBuilder(), random.Random(seed).choice, np.random.default_rng(seed)
        self.feeds, self.rounding = {}, 0

    def input(self, array):
        self.feeds[name := f"x{len(self.feeds)}"] = array.astype(np.float32)
        return self.b.input(name, [self.pick((2, "n")), *SHAPE[1:]])

    def between(self, low, high):
        """Whole numbers, many of them at the ends, in patches."""
        inside = self.numbers.integers(low, high + 1, SHAPE)
        patches = self.numbers.integers(0, 3, (2, 3, 3, 1)).repeat(4, 1).repeat(4, 2)
        return self.input(np.choose(patches, [low, high, inside]))

    def share(self):
        b, top, mean = self.b, self.pick((3, 7, 41, 49, 100, 255, 1000, 65535)), self.pick((128, 5000, 50000, 1000000))
        ones = b.constant(np.ones((3, 3, 16, 16), np.float32))
        return self.pick(
            (
                lambda: self.between(0, top) / top,
                lambda: self.between(0, 1),
                lambda: (self.between(mean, mean + top) - mean) / top,
                lambda: (self.between(-top, top) / top + 1) * 0.5,
                lambda: b.clip(self.between(-top, 2 * top), 0, top) / top,
                lambda: b.clip(self.between(-9, 9) + 3, 0, 6) / 6,
                lambda: b.convolve(self.between(0, 1), ones, SAME) / 144,
                lambda: self.between(0, top) @ np.eye(16, dtype=np.float32) / top,
                lambda: b.mean(self.between(0, top) / top, -1, keep=True),
            )
        )()

    def tiny(self):
        """Positive, and down among the subnormal numbers."""
        b, x = self.b, self.between(-98, 0)
        mixed = self.pick((x, x @ np.eye(16, dtype=np.float32)))
        return self.pick((b.map("exp", mixed), b.map("sigmoid", mixed), b.softmax(mixed), -b.gelu(mixed / 8 - 1)))

    def alone(self, x, p):
        """With nothing steep after it, a layer may take a divisor into its weights. Its zeros are then not exact."""
        if any(operand.op and operand.op.name in ("Conv", "MatMul") for operand in p.operands):
            self.rounding = 1e-6
        return x

    def steep(self):
        b, guard, p = self.b, self.pick(GUARDS), self.share()
        x = self.pick((p, 1 - p, -p + 1, -(p - 1), (1 - p) * 3, p * 0.1 * 0.3))
        guarded = self.pick((x + guard, guard + x, b.clip(x, guard)))
        return self.pick(
            (
                lambda: b.map("log", guarded),
                lambda: b.map("log", guarded),
                lambda: b.map("log", self.tiny()) - 1,
                lambda: b.map("sqrt", x),
                lambda: guarded ** self.pick((0.3, -0.5, -0.1)),
                lambda: x / guarded,
                lambda: b.map("acos", p),
                lambda: b.cast(guarded > 0, "float32") + b.cast(x > 0, "float32"),
                lambda: x * -1e9,
                lambda: (self.between(50000, 50003) - 50000) / 0.01,
                lambda: self.alone(x, p),
            )
        )()

    def result(self):
        """The output, and the share of its largest element by which a sum may be off."""
        b, y = self.b, self.steep()
        size = self.pick((1e-30, 1e-22, 1e20, 1e30))
        return self.pick(
            (
                lambda: (y, 0),
                lambda: (y, 0),
                lambda: (y * 0.3 * 7, 0),
                lambda: (b.softmax(b.clip(y, -200, 200), self.pick((1, -1))), 0),
                lambda: (b.mean(y, 1), 1e-5),
                lambda: (y @ self.numbers.standard_normal((y.shape[-1], 5), np.float32), 1e-5),
                lambda: (b.normalize(self.between(-9, 9) * size, self.pick((1, -1)), epsilon=1e-45), 1e-5),
                lambda: (b.normalize(self.between(1000000, 1000005), self.pick((1, -1))), 1e-5),
            )
        )()


def both(b, y, feeds):
    b.output("y", y)
    graph = b.graph()
    return (strop.Session(graph, backend=backend, cache=False).run(feeds)["y"] for backend in ("native", "reference"))


@seeds(120, 2000, batch=20)
def test_random_ill_conditioned_graphs(batch):
    for seed in batch:
        case = HardCase(seed)
        y, share = case.result()
        got, wanted = both(case.b, y, case.feeds)
        finite = np.isfinite(wanted)
        assert finite.mean() > 0.9, f"seed {seed} checks too little"
        room = max(share, case.rounding) * abs(wanted[finite]).max() + 1e-44
        np.testing.assert_allclose(got[finite], wanted[finite], 2e-3, room, err_msg=f"seed {seed}\n{case.b.graph()}")


@pytest.mark.parametrize("outlier", [np.nan, np.inf, -9999, 1e6, 1e30])
@pytest.mark.parametrize(("side", "channels"), [(56, 32), (13, 67), ("side", 24)])
def test_a_winograd_result_depends_only_on_its_window(b, outlier, side, channels):
    numbers, length = np.random.default_rng(0), 30 if side == "side" else side
    weights = numbers.standard_normal((3, 3, channels, channels), np.float32) / 20
    image, skipped = (b.input(name, [1, side, side, channels]) for name in "xz")
    y = b.relu(b.convolve(image, b.constant(weights), SAME) + 1) + b.map("tanh", skipped)
    x, z = numbers.standard_normal((2, 1, length, length, channels), np.float32)
    reached = np.zeros((length, length), bool)
    for row, column in [(0, 0), (5, 6), (length - 1, length - 2)]:
        x[0, row, column, row % channels] = outlier
        reached[max(row - 1, 0) : row + 2, max(column - 1, 0) : column + 2] = True
    got, wanted = both(b, y, {"x": x, "z": z})
    assert {"winograd", "fromtiles"} & set(kernels_of(strop.Session(b.graph(), cache=False)))
    np.testing.assert_allclose(got[0, ~reached], wanted[0, ~reached], atol=3e-4)
    np.testing.assert_allclose(
        got[0, reached], wanted[0, reached], atol=np.nan_to_num(abs(outlier) * 1e-5, posinf=0) + 1
    )


@pytest.mark.parametrize("window", [Window(3, 2), Window(3, 2, 2, 1, 1), Window(2, 3), Window(5, 3, 1, 2, 1)], ids=str)
def test_a_transposed_convolution_spreads_nan_only_to_its_window(b, window):
    x = np.ones((1, 5, 5, 3), np.float32)
    x[0, 2, 2, 1] = np.nan
    weights = b.constant(np.ones((window.size, window.size, 3, 2), np.float32))
    got, wanted = both(b, b.convolve_transposed(b.input("x", x.shape), weights, [window] * 2), {"x": x})
    assert np.isnan(wanted).sum() == 2 * window.size**2
    np.testing.assert_array_equal(got, wanted)


def test_halves_stay_wide_between_operators(b):
    x = np.random.default_rng(0).normal(0, 400, (4, 64)).astype(np.float16)
    v, wide = b.input("x", x.shape, x.dtype), x.astype(np.float64)
    scores = b.reshape(v @ b.transpose(v, [1, 0]), [16]) / 8192
    y = b.concat([b.reshape(v / b.map("sqrt", b.mean(v**2, 1, keep=True)), [-1]), scores], 0)
    wanted = np.concatenate(
        [(wide / np.sqrt((wide**2).mean(1, keepdims=True))).ravel(), (wide @ wide.T).ravel() / 8192]
    )
    for got in both(b, y, {"x": x}):
        np.testing.assert_allclose(got, wanted, rtol=1e-3)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_a_cast_to_a_half_still_rounds(b, dtype):
    x = np.array([1.0001, 3000.7, 1e5], np.float32)
    for got in both(b, b.cast(b.cast(b.input("x", [3]), dtype) * 3, "float32"), {"x": x}):
        with np.errstate(over="ignore"):
            np.testing.assert_array_equal(got, x.astype(dtype).astype(np.float32) * 3)


@pytest.mark.parametrize("shape", [(1, 1000, 1000, 8), (1, "height", "width", 8)], ids=str)
def test_the_mean_of_a_large_image_does_not_drift(b, shape):
    for got in both(b, b.mean(b.input("x", shape), [1, 2]), {"x": np.full((1, 1000, 1000, 8), 1000.1, np.float32)}):
        np.testing.assert_allclose(got, 1000.1, rtol=3e-5)


@pytest.mark.parametrize("window", [(11, 11), (41, 1)])
def test_the_average_of_ones_is_one(b, window):
    x = np.ones((1, 41, 41, 8), np.float32)
    y = b.map("log", 1 - b.avg_pool(b.input("x", x.shape), window, layout="NHWC") + 1e-9)
    for got in both(b, y, {"x": x}):
        np.testing.assert_allclose(got, np.log(1e-9), rtol=1e-6)


def test_a_batch_norm_keeps_the_digits_beside_a_large_mean(b):
    steps = np.arange(36, dtype=np.float32).reshape(1, 3, 3, 4) / 256
    y = b.batch_norm(
        b.input("x", steps.shape), None, None, np.full(4, 50000.0), np.full(4, 1e-4), epsilon=0, layout="NHWC"
    )
    for got in both(b, y, {"x": 50000 + steps}):
        np.testing.assert_allclose(got, steps * 100, rtol=1e-6)
