"""Sequences share one cache, and no way of feeding them changes their logits."""

import gc
import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import strop
from strop.language.architecture import Blocks
from strop.language.checkpoint import open_checkpoint
from strop.language.engine import Engine
from strop.language.quantizing import quantized
from strop.ops.blocks import BLOCK_FORMATS
from tests.language.models import write_folder, write_gguf

TOKENS = np.random.default_rng(0).integers(0, 200, 300).tolist()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_folder(tmp_path_factory.mktemp("model"), "mistral", sliding_window=40)


@pytest.fixture(scope="module")
def engine(folder):
    return Engine(open_checkpoint(folder, 300), threads=2)


@pytest.fixture(scope="module")
def reference(folder):
    return Engine(open_checkpoint(folder, 300), backend="reference")


def assert_close(got, want):
    np.testing.assert_allclose(got, want, atol=2e-4)


@pytest.mark.parametrize("seed", range(3))
def test_any_mix_of_feeding_rewinding_and_dropping(engine, reference, seed):
    rng, sequences = random.Random(seed), [engine.start() for _ in range(4)]
    for _ in range(12):
        i = rng.randrange(4)
        if rng.random() < 0.2:
            sequences[i] = engine.start()
        sequences[i].rewind(rng.randint(0, len(sequences[i])))
        chosen = [x for x in rng.sample(sequences, rng.randint(1, 4)) if len(x) < 160]
        feeds = [(x, rng.choices(range(200), k=rng.choice([1, 1, 1, 3, 3, 20, 135]))) for x in chosen]
        every = rng.random() < 0.5
        for (sequence, tokens), logits in zip(feeds, engine.feed(feeds, every=every), strict=True):
            want = reference.start().feed(sequence.tokens, every=True)
            assert_close(logits, want[-len(tokens) :] if every else want[-1])


def test_threads_take_turns(engine):
    def logits(start):
        sequence = engine.start()
        return [sequence.feed([token]) for token in TOKENS[start : start + 30]][-1]

    with ThreadPoolExecutor(4) as pool:
        for start, got in enumerate(pool.map(logits, range(8))):
            assert_close(got, engine.start().feed(TOKENS[start : start + 30]))


def test_an_interrupted_prompt_leaves_the_sequence_as_it_was(engine, monkeypatch):
    sequence, run, calls = engine.start(), engine.backend.run, []
    sequence.feed(TOKENS[:5])

    def interrupted(*arguments):
        calls.append(run(*arguments))
        if len(calls) == 2:
            raise KeyboardInterrupt
        return calls[-1]

    monkeypatch.setattr(engine.backend, "run", interrupted)
    with pytest.raises(KeyboardInterrupt):
        sequence.feed(TOKENS[100:])
    assert sequence.tokens == tuple(TOKENS[:5])
    assert_close(sequence.feed(TOKENS[5:9]), engine.start().feed(TOKENS[:9]))


@pytest.mark.parametrize(
    ("tokens", "message"),
    [
        ([], "at least one"),
        ([-1], "no token -1"),
        ([10**6], "no token"),
        ("text", "whole numbers"),
        ([0] * 300, "full"),
    ],
)
def test_bad_tokens_change_nothing(engine, tokens, message):
    sequence = engine.start()
    sequence.feed([1])
    with pytest.raises(strop.InputError, match=message):
        sequence.feed(tokens)
    assert sequence.tokens == (1,)


def test_the_cache_follows_the_tokens_in_use(folder):
    engine = Engine(open_checkpoint(folder))

    def rows():
        return len(engine.caches.variables.each[0].array) * 32

    long = engine.start()
    long.feed(TOKENS)
    assert rows() == 320
    long.rewind(10)
    long.feed(TOKENS)
    assert rows() == 320
    del long
    gc.collect()
    engine.start().feed([1])
    assert rows() == 32


def test_blocks_keep_their_size_and_a_tied_table_is_stored_once(tmp_path):
    sizes = {"vocab_size": 4096, "hidden_size": 256, "intermediate_size": 512, "tie_word_embeddings": True}
    checkpoint = open_checkpoint(write_gguf(tmp_path / "m.gguf", kind="Q4_0", **sizes))
    stored = sum((x.data if isinstance(x, Blocks) else x).nbytes for x in checkpoint.weights().values())
    assert Engine(checkpoint, cache=False).backend.program.weights.size < 1.02 * stored


@pytest.mark.parametrize(("name", "steps", "noise"), [("Q8_0", 127, 0.05), ("Q4_0", 8, 0.35)])
def test_quantizing_as_it_loads(folder, engine, name, steps, noise):
    weights = open_checkpoint(folder).weights()
    rounded = BLOCK_FORMATS[name].dequantize(quantized(weights, name)["0.up"].data)
    groups, errors = (abs(x).reshape(-1, 32) for x in (weights["0.up"], rounded - weights["0.up"]))
    assert (errors / groups.max(1, keepdims=True) * steps).mean() < 0.26
    got, want = (
        x.start().feed(TOKENS[:40], every=True) for x in (Engine(open_checkpoint(folder), quantize=name), engine)
    )
    assert 0 < np.std(got - want) < noise * np.std(want)
