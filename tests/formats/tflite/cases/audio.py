"""Spectrograms and cepstra."""

from tests.formats.tflite.models import fed, op
from tests.formats.tflite.oracle import OPTIMIZED, Case, seed, x

seed(0)


def _spectrogram(samples, size, stride, squared=True, channels=1):
    options = {"window_size": size, "stride": stride, "magnitude_squared": squared}
    return op("AudioSpectrogram", x(samples, channels), custom=options)


def _cepstrum(power, rate, lowest=20.0, highest=4000.0, bands=40, count=13):
    options = {"lower_frequency_limit": lowest, "upper_frequency_limit": highest}
    return op("Mfcc", power, rate, custom=options | {"filterbank_channel_count": bands, "dct_coefficient_count": count})


CASES = [
    Case(model, label, tolerance=2e-4, kernels=OPTIMIZED)
    for label, model in {
        "filled up": _spectrogram(300, 48, 20),
        "magnitudes with gaps": _spectrogram(200, 16, 25, squared=False),
        "too short": _spectrogram(10, 16, 4),
        "two channels": _spectrogram(64, 16, 16, channels=2),
        "speech commands": _cepstrum(_spectrogram(1600, 480, 160), 16000, count=40),
        "rate as an input": _cepstrum(x(2, 3, 129, low=0), fed([8000]), 300.7, 3999.9, 10, 4),
        "empty bands": _cepstrum(x(1, 2, 17, low=0), 8000, 0),
    }.items()
]
