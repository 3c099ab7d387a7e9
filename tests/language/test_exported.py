"""Decoders in ONNX and OpenVINO IR give ONNX Runtime's logits, however they are fed, and keep their caches in place."""

import json
import random

import numpy as np
import pytest

import strop
from strop.ir.dims import substitute, symbols
from strop.language.checkpoint import is_language_model, open_checkpoint
from strop.language.description import describe_checkpoint
from strop.language.engine import Engine
from strop.language.measuring import Workload, time_kernels
from tests.language.exports import HEAD, KEY_HEADS, expected_logits, write_export, write_stateful
from tests.language.vocabularies import SIZE

TOKENS = np.random.default_rng(0).integers(0, SIZE, 300).tolist()


@pytest.fixture(scope="module", params=["spelled", "capped", "merged", "recurrent", "grouped", "stateful"])
def case(request, tmp_path_factory):
    """The kind of model, its engine, and the logits of all the tokens."""
    kind, folder = request.param, tmp_path_factory.mktemp("export")
    path = write_stateful(folder) if kind == "stateful" else write_export(folder, kind)
    expected = expected_logits("spelled" if kind == "stateful" else kind, TOKENS)
    return kind, Engine(open_checkpoint(path), threads=2, cache=False), expected


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, atol=2e-5 * np.abs(expected).max())


def test_any_way_of_feeding_gives_the_same_logits(case):
    _, engine, expected = case
    assert_close(engine.start().feed(TOKENS, every=True), expected)
    rng, sequences = random.Random(0), [engine.start(), engine.start()]
    for _ in range(30):
        for sequence in sequences:
            if rng.random() < 0.3 or len(sequence) == len(TOKENS):
                sequence.rewind(rng.randrange(len(sequence) or 1))
        count = rng.choice([1, 1, 2, 33, 140])
        results = engine.feed([(x, TOKENS[len(x) : len(x) + count]) for x in sequences])
        for sequence, logits in zip(sequences, results, strict=True):
            assert_close(logits, expected[len(sequence) - 1])


def test_an_interrupted_feed_changes_nothing(case, monkeypatch):
    _, engine, expected = case
    sequence, run = engine.start(), engine.backend.run
    sequence.feed(TOKENS[:5])

    def interrupted(*arguments):
        run(*arguments)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(engine.backend, "run", interrupted)
        with pytest.raises(KeyboardInterrupt):
            sequence.feed(TOKENS[100:])
    assert_close(sequence.feed(TOKENS[5:9]), expected[8])


def test_a_step_copies_no_cache_and_computes_only_the_wanted_logits(case):
    kind, engine, _ = case
    paged = [state.name.startswith("pages of") for state in engine.backend.state]
    assert paged == [kind in ("spelled", "grouped", "stateful")] * len(paged)
    _, steps = time_kernels(engine, Workload(300, 1), 0, 2)
    assert steps
    for step in engine.backend.program.steps:
        shape = step.result.shape
        if SIZE in shape:
            assert {x.name for x in symbols(*shape)} == {"logits"}
        sizes = {x: 10**6 if x.name in ("past", "pages") else 1 for x in symbols(step.traffic)}
        if not step.multiply_adds and "ttention" not in step.kernel:  # those read the cache
            assert substitute(step.traffic, sizes) < 10**6 * KEY_HEADS * HEAD * 4, step


@pytest.mark.parametrize(("kind", "file"), [("spelled", "onnx/model.onnx"), ("grouped", "other.onnx")])
def test_the_folder_gives_the_tokenizer_and_the_settings(tmp_path, kind, file):
    folder = write_export(tmp_path / "model", kind, file)
    assert is_language_model(folder)
    assert not is_language_model(folder / file)
    facts = describe_checkpoint(open_checkpoint(folder))
    assert (facts["sampling"], facts["architecture"]["context"]) == ({"top_k": 7}, 400)
    for path in (folder, folder / file):
        model = strop.LanguageModel(path, cache=tmp_path / "cache")
        assert model.from_cache == (path != folder)
        prompt = model.encode("the sky")
        reply = model.generate(prompt, max_tokens=5, temperature=0)
        list(reply)
        best = expected_logits(kind, [*prompt, *reply.tokens]).argmax(1)
        assert list(reply.tokens) == best[len(prompt) - 1 : -1].tolist()
    assert list(model.generate([{"role": "user", "content": "Hello"}], max_tokens=3, seed=0))


def test_what_cannot_run_is_refused_by_name(tmp_path):
    with pytest.raises(strop.UnsupportedError, match="its input 'pixel_values'"):
        strop.LanguageModel(write_export(tmp_path / "a", "spelled", inputs="float[1, 3] pixel_values, "))
    with pytest.raises(strop.ModelError, match="no output 'present_more'"):
        strop.LanguageModel(write_export(tmp_path / "b", "spelled", inputs="float[1, 3] past_more, "))
    folder = write_export(tmp_path / "c", "grouped")
    with pytest.raises(strop.InputError, match="cannot be quantized"):
        strop.LanguageModel(folder, quantize="Q8_0")
    with pytest.raises(strop.InputError, match="400"):
        strop.LanguageModel(folder, context=401)
    settings = json.loads((folder / "genai_config.json").read_text())
    settings["model"]["decoder"]["filename"] = "../a/model.onnx"
    (folder / "genai_config.json").write_text(json.dumps(settings))
    with pytest.raises(strop.ModelError, match=r"\.\./a/model\.onnx"):
        strop.LanguageModel(folder)
    (folder / "genai_config.json").unlink()
    with pytest.raises(strop.ModelError, match=r"no config\.json"):
        strop.LanguageModel(folder / "model.onnx")
