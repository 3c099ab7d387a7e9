"""WAV files are written here byte by byte, so that no test leans on the library that reads them."""

import struct
from pathlib import Path

import numpy as np
import onnx
import pytest

from tests.formats.models import model, model_bytes

SAMPLES = np.array([0, 64, -64, 127, -128, 1, -1, 32, 5, -7, 9]) / 128
GUID = bytes.fromhex("000000001000800000aa00389b71")


def chunk(kind, body, length=None):
    return kind + struct.pack("<I", len(body) if length is None else length) + body + b"\0" * (len(body) % 2)


def pcm(samples, bits):
    whole = np.rint(np.asarray(samples) * 2 ** (bits - 1)).astype("<i8") + 128 * (bits == 8)
    return whole.reshape(-1, 1).view(np.uint8)[:, : bits // 8].tobytes()


def wav(data=None, bits=16, code=1, channels=1, rate=16000, extensible=False, before=b"", after=b"", length=None):
    frame = channels * bits // 8
    header = struct.pack("<HHIIHH", 0xFFFE if extensible else code, channels, rate, rate * frame, frame, bits)
    header += struct.pack("<HHIH", 22, bits, 0, code) + GUID if extensible else b""
    data = chunk(b"data", pcm(SAMPLES, bits) if data is None else data, length)
    return chunk(b"RIFF", b"WAVE" + chunk(b"fmt ", header) + before + data + after, length)


@pytest.fixture
def hear(shell):
    def hear(content, *arguments, takes="float[n, t]", metadata=None, run=None):
        proto = model(f"({takes} x) => ({takes} y) {{ y = Identity(x) }}")
        onnx.helper.set_model_props(proto, metadata or {})
        onnx.save(proto, "net.onnx")
        Path("a sound").write_bytes(content)
        said = (run or shell.text)("run", "net.onnx", "a sound", "--backend", "reference", "-o", "y.npy", *arguments)
        return said if run else np.load("y.npy")

    return hear


ENCODINGS = {
    **{f"{bits} bits": wav(bits=bits) for bits in (8, 16, 24, 32)},
    "float": wav(SAMPLES.astype("<f4").tobytes(), 32, code=3),
    "double": wav(SAMPLES.astype("<f8").tobytes(), 64, code=3),
    "extensible": wav(bits=24, extensible=True),
    "extensible float": wav(SAMPLES.astype("<f4").tobytes(), 32, code=3, extensible=True),
    "stereo": wav((SAMPLES[:, None] + [0.25, -0.25]).astype("<f4").tobytes(), 32, code=3, channels=2),
    "chunks": wav(
        before=chunk(b"JUNK", b"metadata\0\0\0\0\0"), after=chunk(b"LIST", b"INFO" + chunk(b"INAM", b"yes\0"))
    ),
    **{f"streamed {length:x}": wav(length=length) for length in (0, 0x7FFFF000, 0xFFFFFFFF)},
}


@pytest.mark.parametrize("name", ENCODINGS)
def test_usual_encodings(hear, name):
    np.testing.assert_array_equal(hear(ENCODINGS[name]), SAMPLES[None].astype(np.float32), strict=True)


@pytest.mark.parametrize(
    ("code", "data", "values"),
    [(6, b"\xd5\x55\xaa\x2a", [8, -8, 32256, -32256]), (7, b"\xff\xfe\x80\x00", [0, 8, 32124, -32124])],
)
def test_a_law_and_mu_law(hear, code, data, values):
    assert hear(wav(data, 8, code), takes="int16[t]").tolist() == values


BOTH = np.stack([SAMPLES, SAMPLES[::-1]])


@pytest.mark.parametrize(
    ("takes", "expected"),
    [
        ("float[t]", BOTH.mean(0)),
        ("float[t, 1]", BOTH.mean(0)[:, None]),
        ("float[2, t]", BOTH),
        ("float[n, t, 2]", BOTH.T[None]),
        ("float[n, c, t]", BOTH[None]),
        ("float[1, 1, 13]", np.pad(BOTH.mean(0), (0, 2))[None, None]),
        ("int16[1, 2, t]", BOTH[None] * 32768),
        ("uint8[2, 11]", BOTH * 128 + 128),
    ],
)
def test_the_input_decides_shape_and_type(hear, takes, expected):
    assert hear(wav(pcm(BOTH.T, 16), channels=2), takes=takes).tolist() == expected.tolist()


@pytest.mark.parametrize("told", [{"metadata": {"sample_rate": "16000"}}, {}])
def test_resampling_keeps_a_tone_and_drops_what_would_alias(hear, told):
    def tone(hertz, rate):
        return np.sin(2 * np.pi * hertz * np.arange(rate // 2) / rate) * 0.4

    content = wav(pcm(tone(440, 44100) + tone(12000, 44100), 16), rate=44100)
    (heard,) = hear(content, *([] if told else ["--sample-rate", 16000]), **told)
    assert len(heard) == 8000
    np.testing.assert_allclose(heard[200:-200], tone(440, 16000)[200:-200], atol=1e-3)


def test_an_unknown_rate_and_added_silence_are_said(shell, hear):
    said = hear(wav(rate=44100), takes="float[20]", run=shell.text)
    assert "44100 Hz (if the model expects another rate, give --sample-rate), 9 samples of silence added" in said


def test_a_rate_input_always_agrees_with_the_samples(shell):
    text = "(float[n, t] x, int64 sr) => (int64[2] size, int64 rate) { size = Shape(x) rate = Identity(sr) }"
    Path("net.onnx").write_bytes(model_bytes(text))
    for rate in (8000, 48000):
        Path(f"{rate}.wav").write_bytes(wav(bytes(2 * rate), rate=rate))

    def told(*arguments):
        size, rate = shell.json("run", "net.onnx", *arguments, "--backend", "reference")["outputs"]
        return size["values"][1], rate["values"][0]

    assert told("8000.wav") == (8000, 8000)
    assert told("x=48000.wav", "sr=16000") == told("48000.wav", "--sample-rate", 16000) == (16000, 16000)
    assert "sr=16000 to resample" in shell.error("run", "net.onnx", "48000.wav")
    assert "not the sample rate" in shell.error("run", "net.onnx", "8000.wav", "sr=8000", "--sample-rate", 16000)


def test_windows_cover_every_sample_and_state_is_carried(shell, hear):
    windows = hear(wav(), "--window", 6, "--hop", 4)
    padded = np.pad(SAMPLES, (2, 1))
    assert windows[:, 0].tolist() == [padded[start : start + 6].tolist() for start in (0, 4, 8)]
    text = "(float[t] x, float[n] sum) => (float[1] part, float[n] next) { part = ReduceSum(x) next = Add(sum, part) }"
    Path("net.onnx").write_bytes(model_bytes(text))
    arguments = ["run", "net.onnx", "a sound", "--window", 8, "--backend", "reference", "--carry"]
    parts, total = shell.json(*arguments, "next=sum")["outputs"]
    assert parts["windows"][1] == {"start": 8 / 16000, "values": [SAMPLES[8:].sum()]}
    assert total["values"] == [SAMPLES.sum()]
    assert "The outputs are part, next" in shell.error(*arguments, "sum=next")


@pytest.mark.parametrize(
    ("content", "takes", "arguments", "message"),
    [
        (wav(), "float[1, 10]", [], "it has 11 samples, and the input x: float32[1, 10] takes 10"),
        (wav(), "float[1, 10]", ["--window", 5], "--window cannot be 5"),
        (wav(), "float[t]", ["--hop", 5], "needs a --window"),
        (wav(), "float[1, 80, t]", [], "does not take samples of sound"),
        (wav(), "float[1, 3, h, w]", [], "does not take samples of sound"),
        (wav(), "int64[n, t]", [], "does not take samples of sound"),
        (wav(bytes(60), channels=3), "float[2, t]", [], "it has 3 channels"),
        (wav()[:-6], "float[t]", [], "cut short: it has 16 of 22 bytes"),
        (wav()[:30], "float[t]", [], "it ends before its sound begins"),
        (wav(code=0x99), "float[t]", [], "cannot read the sound"),
        (wav(b""), "float[t]", [], "no samples"),
        (wav(rate=1), "float[t]", [], "its sample rate is 1 Hz"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_mistake_is_named(shell, hear, content, takes, arguments, message):
    assert message in hear(content, *arguments, takes=takes, run=shell.error)


@pytest.mark.slow
def test_silero_hears_what_it_does_in_onnx_runtime(shell, models):
    import onnxruntime

    net, speech = models / "onnx/silero_vad.onnx", models / "inputs/yes_1000ms.wav"
    result = shell.json("run", net, speech, "--window", 576, "--hop", 512, "--carry", "stateN=state")
    samples = np.pad(np.frombuffer(speech.read_bytes()[-32000:], "<i2") / np.float32(32768), (64, 384))
    peer, state, expected = onnxruntime.InferenceSession(net), np.zeros((2, 1, 128), np.float32), []
    for start in range(0, 16000, 512):
        chance, state = peer.run(
            None, {"input": samples[None, start : start + 576], "state": state, "sr": np.array(16000)}
        )
        expected.append(chance[0])
    np.testing.assert_allclose([x["values"] for x in result["outputs"][0]["windows"]], expected, atol=2e-4)
    assert "features, such as a spectrum" in shell.error("run", models / "tflite/dtln_1.tflite", speech)
