"""Products by Winograd's inner product: the same integers, and floats as accurate as the direct sum's."""

import ml_dtypes
import numpy as np
import pytest

import strop
from strop.backends.cpu import pairing
from strop.backends.cpu.paired_packing import PairedFormat
from tests.backends.cpu.kernels import quantized
from tests.backends.cpu.kernels.cases import CHANNELS, LENGTHS, Case, compiled, runnable
from tests.backends.cpu.kernels.floats import dense, winograd
from tests.campaigns import seeds

TARGET = runnable("avx2-zen3")
ROWS, DEPTH, COLUMNS = 21, 768, 256


@pytest.fixture
def paired(monkeypatch):
    """The formats of the weights that were packed for paired products."""
    formats, pieces = [], PairedFormat.pieces
    monkeypatch.setattr(PairedFormat, "pieces", lambda self, buffer: formats.append(self) or pieces(self, buffer))
    return formats


@pytest.fixture
def case(seed, monkeypatch):
    """Every product that can be paired is, however small."""
    monkeypatch.setattr(pairing, "_pays", lambda op, x, weights: weights.size > 1)
    monkeypatch.setattr(pairing, "_is_dense", lambda matrices: True)
    c = Case(seed)
    c.target = TARGET
    return c


@seeds(12, 200)
def test_matrices(case, paired):
    c, b = case, case.b
    depth, columns = c.pick(*LENGTHS[1:], 200, 450), c.pick(*CHANNELS, 130, 300)
    batch = c.pick([], [], [2], [3, 1])
    x = c.viewed([c.pick(2, 3) if batch == [3, 1] else c.batch(), c.size(0, *LENGTHS, 261), depth])
    weights = c.noise([*batch, depth, columns], c.pick("float32", "float32", "float16", ml_dtypes.bfloat16))
    x = b.unsqueeze(x, 1) if batch == [2] else x
    c.check(c.epilogue(x @ weights.astype(np.float32)))
    assert paired or 0 in x.shape


@seeds(10, 150)
def test_convolutions(case, monkeypatch):
    layer = case.pick(dense, dense, winograd)
    monkeypatch.setattr("strop.backends.cpu.winograd.choose_tiling", lambda *sizes, **_: case.pick(2, 4))
    case.check(layer(case))


@seeds(12, 200)
def test_integers(case):
    layers = quantized.convolution, quantized.matmul, quantized.inverted_residual
    case.check(case.pick(*layers)(case))


def test_narrow_integer_weights_are_widened_in_blocks(paired):
    c = Case(0, symbolic=True)
    c.target = TARGET
    x = c.b.cast(c.input([c.symbol(1, 9, 70), 701], "uint8"), "int32") - 3
    c.check(x @ c.noise([701, 200], "int8").astype(np.int32))
    assert [format_.stored for format_ in paired] == [np.int8]


def test_integers_whose_sums_could_leave_16_bits_are_not_paired(paired):
    c = Case(0, symbolic=False)
    c.target = TARGET
    c.check(c.b.cast(c.input([40, 256], "int16"), "int32") @ c.noise([256, 256], "int8").astype(np.int32))
    assert not paired


def product(x, weights, target=TARGET, then=lambda b, y: y):
    b = strop.GraphBuilder()
    b.output("y", then(b, b.input("x", ["rows", x.shape[1]], np.float32) @ weights))
    return compiled(b.graph(), target)(x)


def operands():
    random = np.random.default_rng(0)
    return random.standard_normal((ROWS, DEPTH), np.float32), random.standard_normal((DEPTH, COLUMNS), np.float32) / 50


def scaled(array, where, factor):
    array[where] *= np.asarray(factor, np.float32)


def powers(*shape):
    return 10 ** np.random.default_rng(1).uniform(-3, 3, shape)


@pytest.mark.parametrize(
    "change",
    [
        pytest.param(lambda x, w: None, id="plain"),
        pytest.param(lambda x, w: np.maximum(x, 0, out=x), id="after a ReLU"),
        pytest.param(lambda x, w: np.add(x, 50, out=x), id="far from zero"),
        pytest.param(lambda x, w: (np.abs(x, out=x), np.abs(w, out=w)), id="all positive"),
        pytest.param(lambda x, w: scaled(x, ..., powers(ROWS, 1) ** 4), id="uneven rows"),
        pytest.param(lambda x, w: scaled(w, ..., powers(COLUMNS)), id="uneven columns"),
        pytest.param(lambda x, w: scaled(w, ..., powers(DEPTH, 1)), id="uneven inputs"),
        pytest.param(lambda x, w: scaled(x, np.s_[:, 5], 1e4), id="an outlier channel"),
        pytest.param(lambda x, w: (scaled(x, np.s_[:, 5], 1e4), scaled(w, 5, 1e-4)), id="with small weights"),
        pytest.param(lambda x, w: scaled(x, np.s_[:, [0, 8]], 1e4), id="outliers that are partners"),
        pytest.param(lambda x, w: scaled(w, np.s_[[0, 8], 3], 1e4), id="weights that are"),
        pytest.param(lambda x, w: scaled(x, ..., 1e-25), id="squares underflow"),
        pytest.param(lambda x, w: scaled(x, ..., 1e25), id="squares overflow"),
        pytest.param(lambda x, w: (scaled(x, ..., 1e20), scaled(w, ..., 1e-25)), id="tiny weights"),
    ],
)
def test_each_row_is_about_as_accurate_as_the_direct_sum(change, paired):
    x, w = operands()
    change(x, w)
    exact, sizes = x.astype(np.float64) @ w, np.linalg.norm(w.astype(np.float64), axis=0)

    def error(y):
        return (np.linalg.norm((y - exact) / sizes, axis=1) / np.linalg.norm(exact / sizes, axis=1)).max()

    assert error(product(x, w)) < max(5 * error(product(x, w, runnable("avx2"))), 1e-6)
    assert len(paired) == 1


def test_infinities_nan_and_zeros_stay_in_their_rows_and_columns(paired):
    x, w = operands()
    x[1, 7], x[2, 700], x[3, 0], x[4], w[:, 9], w[30] = np.inf, -np.inf, np.nan, 0, 0, 0
    x[5, 30] = np.inf
    with np.errstate(invalid="ignore"):
        wanted = (x[:, :, None].astype(np.float64) * w).sum(1)
    got = product(x, w)
    np.testing.assert_allclose(got, wanted, atol=1e-5)
    assert got[4].tobytes() == bytes(4 * COLUMNS)
    assert not got[6:, 9].any()
    assert paired


def test_a_row_does_not_depend_on_its_neighbours(paired):
    x, w = operands()
    others = x * np.float32(1e6)
    others[6] = x[6]
    np.testing.assert_array_equal(product(x, w)[6], product(others, w)[6])
    assert paired


def test_weights_that_keep_inputs_apart_are_not_paired(paired):
    x, w = operands()
    x[:, :600] *= 1e8
    w[:600, :50], w[600:, 50:] = 0, 0
    np.testing.assert_allclose(product(x, w)[:, :50], x[:, 600:] @ w[600:, :50], atol=1e-5)
    assert not paired


@pytest.mark.parametrize("weight", [np.inf, -np.inf, np.nan])
def test_weights_that_are_no_numbers_are_not_paired(weight, paired):
    x, w = operands()
    w[101, 17] = weight
    with np.errstate(invalid="ignore"):
        np.testing.assert_allclose(product(x, w), x @ w, atol=1e-5)
    assert not paired


def test_a_product_that_is_rounded_is_not_paired(paired):
    product(*operands(), then=lambda b, y: b.map("floor", y))
    assert not paired
