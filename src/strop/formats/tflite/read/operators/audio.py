"""The custom operators that speech-command models begin with."""

import math

import numpy as np

from strop.builder import GraphBuilder, fourier
from strop.errors import ModelError
from strop.formats.tflite.read.registry import CUSTOM, Node
from strop.ir.dims import MAX_SIZE, maximum
from strop.ir.graph import Value
from strop.ir.types import F32, F64

_QUIETEST_BAND = 1e-12


def _whole(n: Node, name: str, low: int) -> int:
    """LiteRT reads every option as an integer, frequencies too."""
    given = n.attributes.get(name, 0)
    if not isinstance(given, int | float) or not low <= given <= MAX_SIZE:
        raise ModelError(f"the option {name} must be a number from {low} to {MAX_SIZE}, got {given!r:.40}")
    return int(given)


@CUSTOM.register("AudioSpectrogram")
def _spectrogram(b: GraphBuilder, n: Node) -> Value:
    """From [samples, channels] to [channels, frames, bins]. A frame is filled up with zeros to a power of two."""
    x, size, stride = n.ranked(0, 2), _whole(n, "window_size", 2), _whole(n, "stride", 1)
    b.afford(32 * size, "the window")
    places = b.iota(maximum((x.shape[0] - size) // stride + 1, 0))[:, None] * stride + b.iota(size)
    frames = b.gather(b.transpose(x, [1, 0]), places, 1) * np.hanning(size + 1)[:-1]
    spectrum = fourier.along_axis(b, frames[..., None], 2, 1 << (size - 1).bit_length(), inverse=False, onesided=True)
    real, imaginary = spectrum[..., 0], spectrum[..., 1]
    power = b.cast(real * real + imaginary * imaginary, F32)
    return power if _whole(n, "magnitude_squared", 0) else b.map("sqrt", power)


def _mel(b: GraphBuilder, hertz: Value) -> Value:
    return 1127 * b.map("log1p", hertz / 700)


@CUSTOM.register("Mfcc")
def _cepstrum(b: GraphBuilder, n: Node) -> Value:
    """From squared magnitudes [channels, frames, bins] and a sample rate: the cosine transform of log mel bands."""
    power, rate = n.ranked(0, 3), b.cast(b.reshape(n[1], ()), F64)
    lowest = _whole(n, "lower_frequency_limit", 0)
    highest = _whole(n, "upper_frequency_limit", lowest + 1)
    bands, count = _whole(n, "filterbank_channel_count", 1), _whole(n, "dct_coefficient_count", 1)
    if count > bands:
        raise ModelError(f"{bands} bands cannot give {count} coefficients")
    b.afford(32 * bands * count, "the table of a cosine transform")

    # The triangles are equally wide in mels, and leave out the bins that HTK does.
    bins, bin_width = b.iota(power.shape[2], F64)[:, None], 0.5 * rate / (power.shape[2] - 1)
    first, last = b.map("floor", 1.5 + lowest / bin_width), b.map("floor", highest / bin_width)
    last = b.require(
        last, (last < power.shape[2]) & (rate > 0), "the upper frequency must not pass half the sample rate"
    )
    low, high = (_mel(b, b.tensor(hertz, F64)) for hertz in (lowest, highest))
    position = (_mel(b, bins * bin_width) - low) / (high - low) * (bands + 1)
    triangles = b.relu(1 - abs(position - (b.iota(bands, F64) + 1)))
    energies = b.map("sqrt", power) @ b.cast(b.where((bins >= first) & (bins <= last), triangles, 0), F32)

    angles = np.outer(np.arange(bands) + 0.5, np.arange(count)) * (math.pi / bands)
    return b.map("log", b.clip(energies, _QUIETEST_BAND)) @ (np.cos(angles) * math.sqrt(2 / bands))
