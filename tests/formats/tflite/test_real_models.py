"""Real models over several runs, so that their state counts, against LiteRT's reference kernels."""

import numpy as np
import pytest

import strop
from tests.formats.tflite.oracle import floats, run_litert, run_session


@pytest.mark.parametrize(
    ("name", "tolerance"),
    [("tflm_trained_lstm", 2e-4), ("tflm_trained_lstm_int8", 0.08), ("tflm_keyword_scrambled", 0.08), ("dtln_1", 2e-4)],
)
def test_recurrent_models(name, tolerance, models, backend):
    path = models / "tflite" / f"{name}.tflite"
    session = strop.Session(path, backend=backend)
    reals = [floats(*spec.shape, low=0, high=1) for spec in session.inputs]
    arrays = [spec.quantize(x) if spec.quantization else x for spec, x in zip(session.inputs, reals, strict=True)]
    for expected in run_litert(path.read_bytes(), arrays, runs=5):
        for spec, *pair in zip(session.outputs, run_session(session, arrays), expected, strict=True):
            got, want = map(spec.dequantize, pair) if spec.quantization else pair
            assert np.linalg.norm(got - want) <= tolerance * np.linalg.norm(want)
