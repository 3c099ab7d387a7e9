"""The header of a GGUF file, against the gguf package, and what is refused."""

import random
import struct

import gguf
import numpy as np
import pytest

import strop
from strop.files.contents import Contents
from strop.files.gguf import TENSOR_TYPES, read_header
from strop.language.architecture import Blocks
from strop.language.checkpoint import is_language_model, open_checkpoint
from strop.language.engine import Engine
from strop.ops.blocks import BLOCK_FORMATS
from tests.campaigns import seeds
from tests.language.models import write_gguf

WIDE = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 1}


def floats(x):
    return BLOCK_FORMATS[x.format].dequantize(x.data) if isinstance(x, Blocks) else x.astype(np.float32)


def assert_same_weights(first, second):
    first, second = open_checkpoint(first).weights(), open_checkpoint(second).weights()
    assert first.keys() == second.keys() and all(np.array_equal(floats(first[x]), floats(second[x])) for x in first)


@seeds(20, 2000)
def test_arrays_of_strings(seed):
    """They are found by guesses, which long and empty strings and zeros must not lead astray."""
    rng = random.Random(seed)
    odd = [b"", b"\0", b"a\0b", b"\x01" + bytes(7) + b"x", bytes(20), b"x" * 256, b"y" * 70000, b"\xff", "é".encode()]
    share = rng.choice([0, 0.001, 0.02, 0.5])
    arrays = [
        [rng.choice(odd) if rng.random() < share else b"w" * rng.randrange(1, 12) for _ in range(count)]
        for count in rng.choices([0, 1, 65, 300, int(20 / (share + 0.002))], k=3)
    ]
    data = b"GGUF" + struct.pack("<IQQ", 3, 0, 3)
    for key, strings in zip(b"abc", arrays, strict=True):
        data += struct.pack("<QBIIQ", 1, key, 9, 8, len(strings))
        data += b"".join(struct.pack("<Q", len(text)) + text for text in strings)
    found = [strings.decoded() for strings in read_header(Contents(data)).metadata.values()]
    assert found == [[text.decode(errors="surrogateescape") for text in strings] for strings in arrays]


def test_the_names_of_types():
    assert {kind.value: kind.name for kind in gguf.GGMLQuantizationType}.items() <= TENSOR_TYPES.items()


@pytest.mark.parametrize("kind", ["F32", "F16", "BF16", *BLOCK_FORMATS])
def test_each_type_is_a_view_of_the_file(kind, tmp_path):
    path = write_gguf(tmp_path / "m.gguf", "phi3", kind, **WIDE)
    checkpoint, stored = (
        open_checkpoint(path),
        {x.name: x for x in gguf.GGUFReader(path).tensors}["blk.0.attn_qkv.weight"],
    )
    parts = [checkpoint.weights()[f"0.{name}"] for name in "qkv"]
    np.testing.assert_allclose(
        np.vstack(list(map(floats, parts))), gguf.dequantize(stored.data, stored.tensor_type), 1e-6, 1e-8
    )
    assert np.shares_memory(
        parts[1].data if isinstance(parts[1], Blocks) else parts[1], np.asarray(checkpoint.file.data)
    )


def test_opening_reads_only_the_header_and_the_rotary_factors(tmp_path, monkeypatch):
    scaling = {"rope_type": "llama3", "factor": 8, "low_freq_factor": 1, "high_freq_factor": 4}
    scaling["original_max_position_embeddings"] = 64
    path = write_gguf(tmp_path / "m.gguf", parts=2, rope_scaling=scaling, **WIDE | {"num_hidden_layers": 3})
    monkeypatch.setattr("strop.files.contents.SMALL", 0)
    monkeypatch.setattr(Contents, "_read", lambda self: pytest.fail("a whole file was read"))
    checkpoint = open_checkpoint(path)
    assert checkpoint.tokenizer.encode("the sky") and checkpoint.architecture.layers[0].rotary.frequencies[0] == 1


def test_several_files(tmp_path):
    whole, first = write_gguf(tmp_path / "whole.gguf"), write_gguf(tmp_path / "m.gguf", parts=3)
    second, third = (tmp_path / f"m-0000{number}-of-00003.gguf" for number in (2, 3))
    assert_same_weights(first, whole)
    assert_same_weights(third, whole)
    second.write_bytes(third.read_bytes())
    with pytest.raises(strop.ModelError, match=f"{second.name} is not the part"):
        open_checkpoint(first)
    second.unlink()
    with pytest.raises(strop.ModelError, match=f"cannot read .*{second.name}"):
        open_checkpoint(first)
    with pytest.raises(strop.ModelError, match="one of 3 files, whose names must end like -00001-of-00003"):
        open_checkpoint(first.rename(tmp_path / "renamed.gguf"))


def test_the_cache_follows_every_file(tmp_path):
    def run():
        engine = Engine(open_checkpoint(first), threads=1, cache=tmp_path / "cache")
        return engine.from_cache, engine.start().feed([1, 2]).tolist()

    first, second = write_gguf(tmp_path / "m.gguf", parts=2, num_hidden_layers=1), tmp_path / "m-00002-of-00002.gguf"
    (was_cached, logits), again = run(), run()
    assert not was_cached and again == (True, logits)
    second.write_bytes(second.read_bytes()[:-4] + struct.pack("<f", 9))
    was_cached, changed = run()
    assert not was_cached and changed != logits


def test_a_file_that_changes_after_it_is_opened(tmp_path):
    checkpoint = open_checkpoint(write_gguf(tmp_path / "m.gguf", **WIDE))
    write_gguf(tmp_path / "m.gguf", rope_theta=5.0, **WIDE)
    with pytest.raises(strop.ModelError, match="changed since it was opened"):
        checkpoint.weights()


def test_joined_q_k_and_v(tmp_path):
    def join(tensors):
        for kind in ("weight", "bias"):
            tensors[f"blk.0.attn_qkv.{kind}"] = np.concatenate([tensors.pop(f"blk.0.attn_{x}.{kind}") for x in "qkv"])

    assert_same_weights(write_gguf(tmp_path / "a.gguf", "qwen2", edit=join), write_gguf(tmp_path / "b.gguf", "qwen2"))


def test_the_largest_gemma_scales_its_attention_by_its_width(tmp_path):
    path = write_gguf(tmp_path / "m.gguf", "gemma3", metadata={"gemma3.block_count": 62})
    assert open_checkpoint(path).architecture.attention_scale == (64 / 4) ** -0.5


def test_notes_and_defaults(tmp_path):
    sampling = {"general.sampling.temp": 0.6, "general.sampling.top_k": 20, "general.sampling.penalty_repeat": 1.1}
    checkpoint = open_checkpoint(write_gguf(tmp_path / "m.gguf", metadata=sampling | {"llama.expert_count": 0}))
    assert checkpoint.sampling == {"temperature": 0.6, "top_k": 20, "repetition_penalty": 1.1}
    assert checkpoint.metadata["general.name"] == "A tiny llama" and "<|eot_id|>" in checkpoint.chat_template


def test_a_score_that_is_not_a_number(tmp_path):
    path = write_gguf(tmp_path / "m.gguf", "mistral", metadata={"tokenizer.ggml.scores": [0.0] * 383 + [np.nan]})
    with pytest.raises(strop.ModelError, match="scores must be a list of 384 numbers"):
        _ = open_checkpoint(path).tokenizer


def test_a_token_that_is_not_utf8(tmp_path):
    path = write_gguf(tmp_path / "m.gguf", "mistral")
    path.write_bytes(path.read_bytes().replace("好".encode(), b"\xff\xfe\xfd"))
    tokenizer = open_checkpoint(path).tokenizer
    assert all(tokenizer.decode(tokenizer.encode(text)) == text for text in ("好", "好" * 9000))


@pytest.mark.parametrize(
    ("metadata", "words"),
    [
        ({"general.architecture": "mamba"}, "a 'mamba' model, and strop reads Llama"),
        ({"general.type": "adapter"}, "general.type is 'adapter'"),
        ({"llama.expert_count": 8}, "llama.expert_count is 8"),
        ({"llama.final_logit_softcapping": 30.0}, "llama.final_logit_softcapping is 30.0"),
        ({"llama.attention.causal": False}, "llama.attention.causal is False"),
        ({"llama.attention.value_length": 8}, "llama.attention.value_length is 8"),
        ({"llama.rope.scaling.type": "other"}, "llama.rope.scaling.type is 'other'"),
        ({"llama.rope.scaling.yarn_attn_factor": 0.5}, "llama.rope.scaling.yarn_attn_factor is 0.5"),
        ({"llama.rope.scaling.type": "longrope"}, "lacks the tensor 'rope_factors_short.weight'"),
        ({"llama.attention.head_count_kv": [1, 2]}, r"head_count_kv must be a positive whole number, got \[1, 2\]"),
        ({"llama.attention.head_count_kv": 3}, "4 heads cannot share 3"),
        ({"llama.block_count": None}, "llama.block_count is missing"),
        ({"llama.block_count": 1}, "the tensor 'blk.1.attn_q.weight', which strop does not know"),
        ({"llama.block_count": 3}, "lacks the tensor 'blk.2.attn_norm.weight'"),
        (
            {"llama.feed_forward_length": 97},
            r"'blk.0.ffn_down.weight' has the shape \[64, 96\], and should have \[64, 97",
        ),
        ({"llama.block_count": 10**9}, "STROP_MAX_LAYERS"),
        ({"llama.attention.key_length": 10**9}, "STROP_MAX_HEAD_SIZE"),
    ],
)
def test_a_setting_is_refused_by_name(metadata, words, tmp_path):
    with pytest.raises(strop.StropError, match=f"^m.gguf: .*{words}"):
        open_checkpoint(write_gguf(tmp_path / "m.gguf", metadata=metadata)).weights()


def entry(data, kind, offset):
    """With another type and offset for the tensor output.weight."""
    at = data.index(b"\x0d" + bytes(7) + b"output.weight") + 21 + 4 + 16
    return data[:at] + struct.pack("<IQ", kind, offset) + data[at + 12 :]


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda data: entry(data, 16, 0), "'output.weight' has the type IQ2_XXS, and strop reads F32"),
        (lambda data: entry(data, 999, 0), "has the type number 999"),
        (lambda data: entry(data, 12, 0), "not whole blocks of Q4_K"),
        (lambda data: entry(data, 0, 0), "overlap"),
        (lambda data: data[:-100], "cut short: the tensor 'output.weight'"),
        (lambda data: data[:2000], "ends within its header"),
        (lambda data: b"GGUF\x01\0\0\0" + data[8:], "of version 1"),
        (lambda data: b"GGUF\0\0\0\x03" + data[8:], "big-endian"),
        (lambda data: data[:8] + struct.pack("<Q", 2**40) + data[16:], "STROP_MAX_NODES"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1", "git lfs pull"),
        (lambda data: b"", "neither a GGUF file nor a folder"),
    ],
)
def test_a_damaged_file(change, words, tmp_path):
    path = write_gguf(tmp_path / "m.gguf")
    path.write_bytes(change(path.read_bytes()))
    with pytest.raises(strop.StropError, match=f"^m.gguf: .*{words}"):
        open_checkpoint(path).weights()


def test_the_limit_on_a_header(tmp_path, monkeypatch):
    monkeypatch.setenv("STROP_MAX_HEADER", "5000")
    with pytest.raises(strop.ModelError, match="STROP_MAX_HEADER"):
        open_checkpoint(write_gguf(tmp_path / "m.gguf"))


def test_a_session_points_to_language_model(tmp_path):
    path = write_gguf(tmp_path / "without-a-suffix")
    assert is_language_model(path) and not is_language_model(__file__) and not is_language_model(tmp_path / "none")
    with pytest.raises(strop.UnsupportedError, match=r"strop\.LanguageModel"):
        strop.Session(path)
