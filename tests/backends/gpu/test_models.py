"""ONNX's node tests, language models and real models, on the GPU."""

import random

import numpy as np
import pytest

import strop
from benchmarks.cases import recorded
from strop.backends.gpu.compiler import Generator
from strop.language.checkpoint import open_checkpoint
from strop.language.engine import Engine
from strop.runtime.gpu.limits import Limits
from tests.campaigns import seeds
from tests.formats.onnx.suite import node_cases
from tests.formats.onnx.test_node_suite import LISTED, surprise
from tests.language import exports
from tests.language.models import write_folder, write_gguf

TOKENS = np.random.default_rng(0).integers(0, 200, 90).tolist()
PARTS = 24


@pytest.mark.slow
@seeds(1, PARTS)
def test_node_tests(seed, on_gpu):
    """A campaign runs them all."""
    names = sorted(node_cases().keys() - LISTED.keys())
    random.Random(0).shuffle(names)
    assert {name: problem for name in names[seed % PARTS :: PARTS] if (problem := surprise(name))} == {}
    whole = sum(session.devices == ("gpu",) for session in on_gpu)
    print(f"{whole} of {len(on_gpu)} are wholly on the GPU")
    assert whole > len(on_gpu) / 2, "many cases take a shape or an axis as data, but most do not"


def logits_of(engine):
    """Two sequences, whose pages interleave, with prompts, single tokens and a rewind."""
    first, second = engine.start(), engine.start()
    results = [first.feed(TOKENS[:40], every=True), second.feed(TOKENS[5:38])]
    results += engine.feed([(first, TOKENS[40:41]), (second, TOKENS[38:39])])
    first.rewind(20)
    return np.vstack([*results, first.feed(TOKENS[20:]), first.feed(TOKENS[:1])])


@pytest.mark.slow
def test_a_float_decoder(device, tmp_path):
    folder = write_folder(tmp_path, "mistral", sliding_window=40)
    on_gpu, reference = (
        Engine(open_checkpoint(folder, 128), **x) for x in ({"device": device}, {"backend": "reference"})
    )
    assert on_gpu.backend.devices == ("gpu",)
    np.testing.assert_allclose(logits_of(on_gpu), logits_of(reference), atol=2e-4)


@pytest.mark.slow
def test_a_quantized_decoder(device, tmp_path):
    """The CPU rounds the activations, and the GPU does not."""
    path = write_gguf(tmp_path / "model.gguf", "qwen3", "Q8_0")
    got, wanted = (logits_of(Engine(open_checkpoint(path, 128), device=x)) for x in (device, "cpu"))
    assert np.linalg.norm(got - wanted) < 0.03 * np.linalg.norm(wanted)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["spelled", "recurrent"])
def test_an_exported_decoder(device, tmp_path, kind):
    sequence = strop.LanguageModel(exports.write_export(tmp_path, kind), device=device).start()
    tokens = [token % 20 for token in TOKENS[:40]]
    got = np.vstack([sequence.feed(tokens[:35], every=True), *(sequence.feed([token]) for token in tokens[35:])])
    np.testing.assert_allclose(got, exports.expected_logits(kind, tokens), atol=2e-4)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["tflite/mlperf_kws_int8.tflite", "tflite/tflm_keyword_scrambled.tflite"])
def test_quantized_models_give_the_cpus_integers(device, models, name):
    case = recorded(models, name)
    on_gpu, on_cpu = (strop.Session(case.path, device=x) for x in (device, "cpu"))
    assert on_gpu.devices == ("gpu",)
    for _ in range(2):
        np.testing.assert_array_equal(on_gpu(*case.inputs), on_cpu(*case.inputs))


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["onnx/minilm.onnx", "tflite/mlperf_resnet8_fp32.tflite", "tflite/tflm_trained_lstm_int8.tflite"]
)
def test_real_models(device, models, name):
    case = recorded(models, name)
    session = strop.Session(case.path, device=device)
    assert session.devices == (("gpu", "cpu") if "lstm" in name else ("gpu",))
    assert (
        case.fault([*session.run(dict(zip((x.name for x in session.inputs), case.inputs, strict=True))).values()])
        is None
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "most"), [("onnx/ultraface_rfb_320.onnx", 28), ("tflite/coral_traffic_model.tflite", 120)]
)
def test_few_dispatches_even_within_a_browsers_limits(models, name, most):
    generated = Generator(Limits()).generate(strop.load(recorded(models, name).path))
    assert generated.devices == ("gpu",)
    assert len(generated.assembly.steps) <= most
