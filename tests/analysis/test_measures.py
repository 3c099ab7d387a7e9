import math

import ml_dtypes
import numpy as np
import pytest

from strop.analysis.comparing.measures import measure

INF, NAN = math.inf, math.nan


def test_figures_follow_their_definitions_across_blocks():
    random = np.random.default_rng(0)
    a = random.normal(size=(700, 1000))
    b = a + random.normal(size=a.shape) / 100
    gap = measure(a, b)
    assert gap.snr == pytest.approx(20 * np.log10(np.linalg.norm(a) / np.linalg.norm(a - b)))
    assert gap.cosine == pytest.approx(np.vdot(a, b) / np.linalg.norm(a) / np.linalg.norm(b), 1e-12)
    assert (gap.largest_error, gap.peak) == (np.abs(a - b).max(), np.abs(a).max())


@pytest.mark.parametrize(
    ("a", "b", "dtype", "snr", "error"),
    [
        ([], [], float, INF, 0),
        ([0, 0], [0, 0], float, INF, 0),
        ([0, 0], [0, 1], float, -INF, 1),
        ([NAN, -INF, 10], [NAN, -INF, 9], float, 20, 1),
        ([1, NAN], [1, 2], float, -INF, INF),
        ([1, INF], [1, -INF], float, -INF, INF),
        ([1e200], [2e200], float, -INF, 1e200),
        ([10], [9], ml_dtypes.bfloat16, 20, 1),
        ([100], [110], np.uint8, 20, 10),
        ([1000] * 10, [1000] * 9 + [1001], np.int64, 10, 1),
        ([2**60], [2**60 + 1], np.int64, 0, 0),
        ([True] * 10, [True] * 9 + [False], bool, 10, 1),
        (["a"] * 10, ["a"] * 9 + ["b"], object, 10, 1),
        ([1, 2], [1, 2, 3], float, -INF, INF),
    ],
)
def test_odd_tensors(a, b, dtype, snr, error):
    gap = measure(np.array(a, dtype), np.array(b, dtype))
    assert (gap.snr, gap.largest_error) == pytest.approx((snr, error))
