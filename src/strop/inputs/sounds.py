"""Sound files as people save them, as plain samples."""

import io
import struct
from dataclasses import dataclass

import numpy as np

from strop.errors import InputError
from strop.inputs.sources import Source, starts_with
from strop.ir.types import Array

RATES = range(100, 1_000_001)
_STREAMED = 0x7FFF0000  # a program that writes to a pipe gives the length as about 2 or 4 GB, or as 0


@dataclass(frozen=True)
class Recording:
    """`samples` is [time, channels], from −1 to 1."""

    samples: Array
    rate: int


def is_sound(path: Source) -> bool:
    return starts_with(path, rb"(RIF[FX]|RF64).{4}WAVE|fLaC|OggS|FORM.{4}AIF[FC]|ID3[\2-\4]")


def open_sound(path: Source) -> Recording:
    import soundfile

    try:
        with soundfile.SoundFile(io.BytesIO(_with_true_length(path))) as file:
            recording = Recording(file.read(file.frames, always_2d=True), file.samplerate)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    except soundfile.LibsndfileError as error:
        raise InputError(f"{path}: cannot read the sound: {error.error_string}") from None
    if not recording.samples.size:
        raise InputError(f"{path}: it has no samples")
    if recording.rate not in RATES:
        raise InputError(f"{path}: its sample rate is {recording.rate} Hz, which cannot be right")
    return recording


def _with_true_length(path: Source) -> bytes:
    """libsndfile takes a WAV file that is cut short for a whole one, and a streamed length of 0 for no sound."""
    data, start = path.read_bytes(), 20
    while data.startswith(b"RIFF") and start <= len(data):
        kind, length = struct.unpack_from("<4sI", data, start - 8)
        if kind != b"data":
            start += length + length % 2 + 8
        elif len(data) - start < length < _STREAMED:
            raise InputError(f"{path}: it is cut short: it has {len(data) - start:,} of {length:,} bytes of sound")
        elif not length and int.from_bytes(data[4:8], "little") + 8 != len(data):
            return data[: start - 4] + b"\xff" * 4 + data[start:]
        else:
            break
    return data


def resampled(samples: Array, rate: int, wanted: int) -> Array:
    """Through the spectrum, so nothing aliases. The silence added keeps the end from wrapping round to the start."""
    seconds = len(samples) // rate + 2
    spectrum = np.fft.rfft(samples, seconds * rate, axis=0)
    longer = np.fft.irfft(spectrum, seconds * wanted, axis=0) * (wanted / rate)
    return longer[: max(round(len(samples) * wanted / rate), 1)]
