"""Decoders in ONNX and OpenVINO IR give ONNX Runtime's logits, however they are fed, and keep their caches in place."""

import json
import random
import tracemalloc

import numpy as np
import onnx
import pytest

import strop
from strop.ir.dims import symbols
from strop.language.checkpoint import is_language_model, open_checkpoint
from strop.language.description import describe_checkpoint
from strop.language.engine import Engine
from strop.language.measuring import Workload, time_kernels
from strop.runtime.runner import Runner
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
    assert (engine.caches.piece, engine.caches.together > 1) == (128, kind in ("spelled", "grouped", "stateful"))
    assert time_kernels(engine, Workload(300, 1), 0, 2)[1]
    steps = engine.backend.program.steps
    assert [x.name for step in steps if SIZE in step.result.shape for x in symbols(*step.result.shape)] == ["logits"]
    for step in steps:
        is_long = {x.name for x in symbols(step.traffic)} & {"past", "pages"}
        assert not (is_long and step.kernel.startswith("copy")), step
        assert step.result.dtype.kind != "f" or "past" not in {x.name for x in symbols(*step.result.shape)}, step
    if all(paged):  # the general attention kernel packs its keys, and this one does not
        sequence = engine.start()
        sequence.feed(TOKENS)
        inputs, variables = engine.prepare([sequence], [TOKENS[:1]])
        runner = Runner(engine.backend.program, 1, None)  # it has no arena yet
        tracemalloc.start()
        runner.run([*inputs, np.zeros(1, np.int32)], variables)
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        assert peak < len(TOKENS) * KEY_HEADS * HEAD * 4  # one layer's keys


def test_a_float16_export(tmp_path):
    engine = Engine(open_checkpoint(write_export(tmp_path, "half")), cache=False)
    assert {state.type.dtype.itemsize for state in engine.backend.state} == {2} and engine.caches.together > 1
    sequence, expected = engine.start(), expected_logits("spelled", TOKENS[:150])
    got = [*sequence.feed(TOKENS[:149], every=True), sequence.feed(TOKENS[149:150])]
    np.testing.assert_allclose(got, expected, atol=3e-3 * np.abs(expected).max())


def test_tokens_that_affect_each_other_are_not_fed_together(tmp_path):
    def engine(kind):
        return Engine(open_checkpoint(write_export(tmp_path / kind, kind)), backend="reference")

    assert engine("counted").caches.together == 1
    with pytest.warns(UserWarning, match="takes a prompt one token at a time"):
        sequence = engine("merged and counted").start()
    assert_close(sequence.feed(TOKENS[:5], every=True), expected_logits("merged", TOKENS[:5]))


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


def test_the_context_ends_where_other_rotary_tables_would_begin(tmp_path):
    folder = write_export(tmp_path, "grouped")
    model = onnx.load(folder / "model.onnx")
    for tensor in model.graph.initializer:
        tensor.name = {"cos": "a", "sin": "b"}.get(tensor.name, tensor.name)
    nodes = [
        "most = Constant<value_int=100>()",
        "is_long = Greater(length, most)",
        """cos, sin = If(is_long) <
            then_branch = long () => (float[?,?] c, float[?,?] d) { c = Identity(b) d = Identity(a) },
            else_branch = short () => (float[?,?] e, float[?,?] f) { e = Identity(a) f = Identity(b) }>""",
    ]
    at = [node.output[0] for node in model.graph.node].index("total")
    for text in reversed(nodes):
        model.graph.node.insert(at, onnx.parser.parse_node(text))
    onnx.save(model, folder / "model.onnx")
    opened = strop.LanguageModel(folder, cache=tmp_path / "cache")
    assert opened.context == 100
    assert_close(opened.start().feed(TOKENS[:100], every=True), expected_logits("grouped", TOKENS[:100]))
    with pytest.raises(strop.InputError, match="at most 100"):
        strop.LanguageModel(folder, context=101, cache=tmp_path / "cache")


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
