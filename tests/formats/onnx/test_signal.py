"""Fourier transforms of any length, against NumPy."""

import numpy as np
import pytest

import strop
from tests.formats.onnx.helpers import Varying, one_node, real, run


def as_parts(z):
    return np.stack([z.real, z.imag], -1)


def assert_near(got, want):
    assert got.shape == want.shape
    np.testing.assert_allclose(got, want, rtol=0, atol=2e-6 * abs(want).max(initial=0))


@pytest.mark.parametrize(
    ("parts", "attributes", "oracle"),
    [(1, {"onesided": 1}, np.fft.rfft), (2, {}, np.fft.fft), (2, {"inverse": 1}, np.fft.ifft)],
)
def test_one_session_takes_every_length(parts, attributes, oracle, backend):
    model, _ = one_node("DFT", Varying(real(2, 9, parts), (0, 1)), **attributes)
    session = strop.Session(model, backend=backend, cache=False)
    for batch, length in ((2, 1), (1, 2), (3, 3), (0, 7), (2, 64), (2, 65), (1, 1000), (1, 16001)):
        x = real(batch, length, parts)
        assert_near(session(x), as_parts(oracle(x.astype(float) @ [1, 1j][:parts], axis=1)))


@pytest.mark.parametrize("length", [257, 2 * 263, 1009])
def test_a_known_length_with_a_large_prime_factor(length, backend):
    x = real(3, length, 1)
    (got,) = run(*one_node("DFT", x), backend)
    assert_near(got, as_parts(np.fft.fft(x[..., 0].astype(float))))


@pytest.mark.parametrize("length", [66, 130, 400, 512, 2 * 263])
def test_half_the_spectrum_of_a_real_signal(length, backend):
    x = real(3, length, 1)
    (got,) = run(*one_node("DFT", x, onesided=1), backend)
    assert_near(got, as_parts(np.fft.rfft(x[..., 0].astype(float))))
