"""Unmodified clients of ONNX Runtime, run as they are and under `strop exec`."""

import json
import subprocess
import sys
import textwrap

import numpy as np
import pytest
from huggingface_hub import hf_hub_download
from PIL import Image, ImageDraw, ImageFont

pytestmark = pytest.mark.slow

LINES = ["The quick brown fox", "jumps over 13 lazy dogs", "Invoice 2048 is paid"]
VOICE = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"


def on_both(script, *arguments):
    """The script's `result` on strop, and on ONNX Runtime."""
    script = (
        f"import json, sys, onnxruntime\n{textwrap.dedent(script)}\nprint(json.dumps([onnxruntime.__name__, result]))"
    )
    for switch, engine in (([sys.executable, "-m", "strop", "exec"], "strop.compat.onnxruntime"), ([], "onnxruntime")):
        printed = subprocess.check_output([*switch, sys.executable, "-c", script, *arguments], text=True)
        name, result = json.loads(printed.splitlines()[-1])
        assert name == engine
        yield result


def test_rapidocr_reads_the_same_text(tmp_path):
    picture = Image.new("RGB", (640, 260), "white")
    ImageDraw.Draw(picture).multiline_text((30, 30), "\n".join(LINES), "black", ImageFont.load_default(40), spacing=30)
    picture.save(tmp_path / "page.png")
    script = """
        from rapidocr_onnxruntime import RapidOCR
        result, _ = RapidOCR()(sys.argv[1])
    """
    (boxes, texts, scores), theirs = (list(zip(*x, strict=True)) for x in on_both(script, tmp_path / "page.png"))
    assert (boxes, texts) == (theirs[0], theirs[1])
    assert "".join(texts).replace(" ", "") == "".join(LINES).replace(" ", "")
    np.testing.assert_allclose(scores, theirs[2], atol=1e-3)


@pytest.mark.usefixtures("models")
def test_piper_speaks_a_sentence():
    voice, _ = (hf_hub_download("rhasspy/piper-voices", name) for name in (VOICE, f"{VOICE}.json"))
    script = """
        from piper import PiperVoice, SynthesisConfig
        voice = PiperVoice.load(sys.argv[1])
        result = [
            next(voice.synthesize("The quick brown fox jumps over the lazy dog.", config)).audio_float_array.tolist()
            for config in (SynthesisConfig(noise_scale=0, noise_w_scale=0), None)
        ]
    """
    (steady, speech), (expected, _) = on_both(script, voice)
    np.testing.assert_allclose(steady, expected, atol=5e-3)
    # With its usual noise it is as long, and its loudness and its spectrum are as uneven as speech's.
    assert 0.7 < len(speech) / len(expected) < 1.4
    frames = np.reshape(speech[: len(speech) // 512 * 512], (-1, 512))
    assert np.percentile(frames.std(1), 90) > 10 * np.percentile(frames.std(1), 5)
    power = (np.abs(np.fft.rfft(frames)) ** 2).sum(0)
    assert power[2:93].sum() > 0.7 * power.sum()  # from 86 Hz to 4 kHz, at 22,050 samples a second
