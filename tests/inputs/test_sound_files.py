"""A sound file gives all of its samples, or an error."""

import io
import struct

import numpy as np
import pytest
import soundfile

from strop import InputError
from strop.inputs.sounds import is_sound, open_sound, resampled
from strop.inputs.sources import InMemory

TONE = np.sin(np.arange(100_000) / 10) / 2
FORMATS = {
    "wav": {"format": "WAV"},
    "big-endian wav": {"format": "WAV", "endian": "BIG"},
    "rf64": {"format": "RF64"},
    "aiff": {"format": "AIFF"},
    "aifc": {"format": "AIFF", "subtype": "FLOAT"},
    "flac": {"format": "FLAC"},
    "vorbis": {"format": "OGG"},
    "opus": {"format": "OGG", "subtype": "OPUS"},
    "mp3": {"format": "MP3"},
}


def encoded(kind, samples=TONE, rate=16000):
    soundfile.write(buffer := io.BytesIO(), samples, rate, **FORMATS[kind])
    return buffer.getvalue()


def assert_holds(data, wanted):
    file = InMemory("x", bytes(data))
    assert is_sound(file)
    (got,) = open_sound(file).samples.T
    assert got.shape == wanted.shape and np.abs(got - wanted).mean() < 0.02


@pytest.mark.parametrize("kind", FORMATS)
def test_a_file_is_whole_or_refused(kind):
    data = encoded(kind)
    assert_holds(data, TONE)
    for length in (3, 30, len(data) // 3, len(data) * 9 // 10, len(data) - 50):
        with pytest.raises(InputError, match=r"^x: (it is cut short|cannot read the sound)"):
            open_sound(InMemory("x", data[:length]))


@pytest.mark.parametrize("between", [b"", b"TAG" + bytes(125)], ids=["joined", "tagged"])
@pytest.mark.parametrize("kind", ["vorbis", "opus", "flac", "mp3"])
def test_recordings_that_follow_each_other(kind, between):
    parts = [TONE, -TONE[:20_000], TONE[:70_000] / 2]
    assert_holds(b"".join(encoded(kind, part) + between for part in parts), np.concatenate(parts))
    with pytest.raises(InputError, match="differ in sample rate"):
        open_sound(InMemory("x", encoded(kind) + encoded(kind, rate=8000)))


def test_flac_that_was_written_to_a_pipe():
    data = bytearray(encoded("flac"))
    data[21] &= 0xF0  # the number of samples, in 36 bits
    data[22:26] = bytes(4)
    assert_holds(data, TONE)


@pytest.mark.parametrize("length", [0, 0x7F000008], ids=["ffmpeg", "sox"])
def test_aiff_that_was_written_to_a_pipe(length):
    data = bytearray(encoded("aiff"))
    for offset in (4, data.index(b"COMM") + 10, data.index(b"SSND") + 4):
        struct.pack_into(">I", data, offset, length)
    assert_holds(data, TONE)


def test_one_sample_survives_resampling():
    assert resampled(np.full((1, 2), 0.5), 48000, 8000).shape == (1, 2)
