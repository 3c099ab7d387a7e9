"""Sound files as people save them, as plain samples."""

import io
from dataclasses import dataclass

import numpy as np

from strop.errors import InputError
from strop.inputs import sound_containers
from strop.inputs.sources import Source, starts_with
from strop.ir.types import Array

RATES = range(100, 1_000_001)
_BLOCK = 1 << 16  # samples
_UNKNOWN = 2**63 - 1  # libsndfile's length for a FLAC file that was written to a pipe


@dataclass(frozen=True)
class Recording:
    """`samples` is [time, channels], from −1 to 1."""

    samples: Array
    rate: int


def is_sound(path: Source) -> bool:
    wav, aiff, mp3 = rb"(RIF[FX]|RF64).{4}WAVE", rb"FORM.{4}AIF[FC]", rb"ID3[\2-\4]|\xff[\xe2\xe3\xf2\xf3\xfa\xfb]"
    return starts_with(path, b"|".join([wav, aiff, mp3, b"fLaC", b"OggS"]))


def open_sound(path: Source) -> Recording:
    try:
        parts = [_decoded(stream) for stream in sound_containers.streams_in(path.read_bytes())]
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror or error}") from None
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    if len({(part.rate, part.samples.shape[1]) for part in parts}) > 1:
        raise InputError(f"{path}: it is a chain of recordings that differ in sample rate or channels")
    recording = Recording(np.concatenate([part.samples for part in parts]), parts[0].rate)
    if not recording.samples.size:
        raise InputError(f"{path}: it has no samples")
    if recording.rate not in RATES:
        raise InputError(f"{path}: its sample rate is {recording.rate} Hz, which cannot be right")
    return recording


def _decoded(stream: bytes) -> Recording:
    """Reads block by block, since a header's length may be unknown or absurd."""
    import soundfile

    class Sequential(soundfile.SoundFile):  # type: ignore[misc]
        def seekable(self) -> bool:
            return False  # or soundfile would seek after each block, which fails at an end that it did not expect

    try:
        with Sequential(io.BytesIO(stream)) as file:
            blocks, left = [np.zeros((0, file.channels))], file.frames  # a tag may follow the last of them
            while len(block := file.read(min(_BLOCK, left), always_2d=True)):
                blocks.append(block)
                left -= len(block)
    except soundfile.LibsndfileError as error:
        raise InputError(f"cannot read the sound: {error.error_string}") from None
    samples = np.concatenate(blocks)
    is_estimate = file.format == "MP3" and not sound_containers.MP3_HEADER.search(stream)
    if left and file.frames != _UNKNOWN and not is_estimate:
        raise InputError(f"it is cut short: it has {len(samples):,} of {file.frames:,} samples")
    return Recording(samples, file.samplerate)


def resampled(samples: Array, rate: int, wanted: int) -> Array:
    """At least one sample."""
    import soxr

    result: Array = soxr.resample(samples, rate, wanted)
    return result if len(result) else samples.mean(axis=0, keepdims=True)
