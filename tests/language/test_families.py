"""The logits of each family, rotary scaling and window, against transformers and llama.cpp."""

import numpy as np
import pytest

from strop.language.checkpoint import open_checkpoint
from strop.language.engine import Engine
from tests.language import oracles
from tests.language.models import FAMILIES, write_folder, write_gguf

ORIGINAL = "original_max_position_embeddings"
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, ORIGINAL: 64}
YARN = {"type": "yarn", "factor": 4.0, ORIGINAL: 128}


def longrope(pairs, original, kind="longrope"):
    factors = {"short_factor": np.linspace(1, 2, pairs).tolist(), "long_factor": np.linspace(1.5, 9, pairs).tolist()}
    return {"rope_scaling": {"type": kind} | factors, ORIGINAL: original}


# By name: the family and its settings.
CASES = {family: (family, {}) for family in FAMILIES} | {
    "biases": ("llama", {"attention_bias": True, "mlp_bias": True}),
    "tied": ("llama", {"tie_word_embeddings": True, "num_key_value_heads": 4, "head_dim": 24}),
    "linear": ("llama", {"rope_scaling": {"type": "linear", "factor": 4.0}}),
    "llama3": ("llama", {"rope_scaling": LLAMA3}),
    "dynamic": ("llama", {"rope_scaling": {"type": "dynamic", "factor": 4.0}}),
    "yarn": ("qwen2", {"rope_scaling": YARN}),
    "yarn-as-qwen-advises": ("qwen3", {"rope_scaling": YARN, "max_position_embeddings": 128}),
    "yarn-betas": ("llama", {"rope_scaling": YARN | {"beta_fast": 4.0, "beta_slow": 2.0}}),
    "yarn-factor": ("llama", {"rope_scaling": YARN | {"attention_factor": 1.5, "truncate": False}}),
    "yarn-mscale": ("llama", {"rope_scaling": YARN | {"mscale": 3.0, "mscale_all_dim": 0.5}}),
    "longrope-short": ("phi3", longrope(8, 256)),
    "longrope-long": ("phi3", longrope(8, 32, "su")),
    "longrope-partial": ("phi3", longrope(6, 256) | {"partial_rotary_factor": 0.75, "tie_word_embeddings": True}),
    "mistral-window": ("mistral", {"sliding_window": 5}),
    "phi3-window": ("phi3", {"sliding_window": 7}),
    "qwen2-window": ("qwen2", {"sliding_window": 5, "use_sliding_window": True, "max_window_layers": 1}),
    "qwen3-unused-window": ("qwen3", {"sliding_window": 5, "use_sliding_window": False, "max_window_layers": 1}),
    "gemma3-linear": ("gemma3", {"rope_scaling": {"rope_type": "linear", "factor": 8.0}}),
    "gemma3-sixth": ("gemma3", {"num_hidden_layers": 7, "sliding_window_pattern": 6}),
    "gemma3-scalar": ("gemma3", {"query_pre_attn_scalar": 16}),
    "gemma3-listed": ("gemma3", {"layer_types": ["full_attention", "sliding_attention"]}),
    "smollm3-listed": ("smollm3", {"no_rope_layers": [0, 1, 1, 0]}),
}
# llama.cpp's converter drops these settings, and llama.cpp itself ignores two more.
NOT_IN_GGUF = {"yarn-factor", "yarn-mscale", "mistral-window", "qwen2-window", "gemma3-scalar"}
NOT_IN_GGUF |= {"gemma3-listed", "smollm3-listed"}
IN_GGUF = [name for name in CASES if name not in NOT_IN_GGUF]
IN_LLAMA_CPP = [name for name in IN_GGUF if name not in ("yarn-betas", "phi3-window")]
TOKENS = np.random.default_rng(0).integers(0, 384, 45).tolist()


def logits_of(path, name, backend="reference", tokens=TOKENS):
    """A prompt, and then one token."""
    checkpoint = open_checkpoint(path, 512 if name == "longrope-long" else None)
    sequence = Engine(checkpoint, threads=1, backend=backend, cache=False).start()
    return np.concatenate([sequence.feed(part, every=True) for part in (tokens[:-1], tokens[-1:])])


def assert_close(got, expected, tolerance=1e-4):
    np.testing.assert_allclose(got, expected, rtol=0, atol=tolerance * np.std(expected))


def folder_of(name, place):
    family, settings = CASES[name]
    return write_folder(place / name, family, **settings)


def gguf_of(name, place):
    family, settings = CASES[name]
    return write_gguf(place / f"{name}.gguf", family, **settings)


@pytest.mark.parametrize("name", IN_GGUF)
def test_a_gguf_file_gives_the_logits_of_its_folder(name, tmp_path):
    assert_close(logits_of(gguf_of(name, tmp_path), name), logits_of(folder_of(name, tmp_path), name))


@pytest.fixture(scope="module")
def from_transformers(tmp_path_factory):
    """The folder that it read, the one that it saved, and its logits, for each case."""
    place = tmp_path_factory.mktemp("transformers")
    questions = {name: ["logits", folder_of(name, place), TOKENS, place / f"{name}-saved"] for name in CASES}
    questions["multimodal"] = ["multimodal_logits", place / "gemma3-linear", TOKENS, place / "multimodal"]
    answers = oracles.ask_transformers(list(questions.values()))
    return {name: (x[1], x[3], answer) for (name, x), answer in zip(questions.items(), answers, strict=True)}


@pytest.mark.slow
def test_logits_are_those_of_transformers(from_transformers, subtests):
    """One test, so that only one of several workers starts PyTorch."""
    for name, (folder, saved, expected) in from_transformers.items():
        with subtests.test(name):
            assert "rope_parameters" in (saved / "config.json").read_text()
            assert_close(logits_of(folder, name), expected)
            assert_close(logits_of(saved, name), expected)
    for name in ("qwen2-window", "smollm3", "gemma3-linear", "longrope-partial"):
        with subtests.test(f"{name}, compiled"):
            folder, _, expected = from_transformers[name]
            assert_close(logits_of(folder, name, "native"), expected)


@pytest.mark.slow
@pytest.mark.parametrize("name", IN_LLAMA_CPP)
def test_logits_are_those_of_llama_cpp(name, tmp_path):
    path, prompt = gguf_of(name, tmp_path), "Why is the sky blue? Because air scatters 12 colours unevenly, I'm told."
    tokens, expected = oracles.llama_cpp_logits(path, prompt, 512 if name == "longrope-long" else 256, tmp_path)
    tokenizer = open_checkpoint(path).tokenizer
    assert tokens == [tokenizer.bos] * tokenizer.adds_bos + tokenizer.encode(prompt)
    # llama.cpp looks GELU up in a table of float16.
    assert_close(logits_of(path, name, tokens=tokens)[-1], expected, 5e-3 if "gemma3" in name else 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "kind"), [("llama3", "Q4_K_M"), ("longrope-short", "Q5_K_M"), ("gemma3", "IQ4_XS")])
def test_a_file_that_llama_cpp_has_quantized(name, kind, tmp_path):
    family, settings = CASES[name]
    sizes = {"hidden_size": 256, "intermediate_size": 256, "num_attention_heads": 16}
    path = write_gguf(tmp_path / "float.gguf", family, "F16", **settings, **sizes)
    path = oracles.llama_cpp_quantize(path, tmp_path / "small.gguf", kind)
    tokens, expected = oracles.llama_cpp_logits(path, "Why is the sky blue?", 256, tmp_path)
    assert_close(logits_of(path, name, "native", tokens)[-1], expected, 0.1)  # each rounds activations in its own way


@pytest.mark.slow
def test_each_setting_changes_the_logits(tmp_path):
    """Or else its case would prove nothing."""
    logits = {name: logits_of(folder_of(name, tmp_path), name) for name in CASES}
    for name, (family, settings) in CASES.items():
        if settings and name not in ("dynamic", "qwen3-unused-window"):
            assert np.abs(logits[name] - logits[family]).max() > 0.01, name
