"""Hugging Face folders: with other values in their JSON files and safetensors headers, or with damaged bytes."""

import functools
import json
import tempfile
from pathlib import Path

from tests.language.models import write_folder
from tests.language.test_families import CASES
from tests.mutations.mutants import REALS, Mutant, altered, damaged, integer

ORIGINALS = [(name, "float32", 1) for name in CASES] + [("qwen3", "bfloat16", 2), ("gemma3", "float16", 3)]
_WORDS = """llama mistral qwen2 gemma3 gemma3_text phi3 yarn linear llama3 longrope dynamic sliding_attention gelu F16
    BF16 I8 Q8_0 BPE Unigram Metaspace ByteLevel Sequence Split NFC Lowercase Strip <s> <unk> ( (a*)*b ▁ \ud800 2.0
    config.json ../x model-00001-of-00002.safetensors model.onnx input_ids logits %d past_key_values_%d_value %s%d%d"""
_KEYS = """rope_scaling rope_parameters rope_type factor head_dim layer_types sliding_window partial_rotary_factor
    text_config quantization_config architectures tie_word_embeddings use_sliding_window hidden_act no_rope_layers
    mscale beta_fast full_attention added_tokens_decoder add_bos_token unk_token pad_token ignore_merges byte_fallback
    temperature top_k do_sample eos_token_id 5 99999999
    encoder num_key_value_heads input_ids logits past_names present_names"""
_FILES = {"config.json": 10, "tokenizer.json": 8, "tokenizer_config.json": 2, "generation_config.json": 1}


@functools.cache
def _files(name, dtype, shards):
    family, settings = CASES[name]
    with tempfile.TemporaryDirectory() as folder:
        write_folder(folder, family, dtype, shards=shards, **settings)
        return {path.name: path.read_bytes() for path in sorted(Path(folder).iterdir())}


def _anything(rng):
    word = rng.choice([*_WORDS.split(), ""])
    return rng.choice(
        [None, True, False, integer(rng), rng.choice(REALS), word, [], [word], {}, {"type": word}, 10**400]
    )


def _changed(value, rng, trail):
    """A copy that differs in one place, to which `trail` then leads."""
    if isinstance(value, dict) and rng.random() < 0.95:
        key = rng.choice(list(value)) if value and rng.random() < 0.8 else rng.choice(_KEYS.split())
        trail.append(key)
        if rng.random() < 0.1:
            return {other: x for other, x in value.items() if other != key}
        return value | {key: _changed(value.get(key), rng, trail)}
    if isinstance(value, list) and rng.random() < 0.9:
        return altered(value, lambda old: _changed(old, rng, trail), rng)
    likes = {bool: lambda: not value, int: lambda: integer(rng, value), float: lambda: rng.choice(REALS)}
    likes[str] = lambda: rng.choice(_WORDS.split())
    trail.append(new := likes[type(value)]() if type(value) in likes and rng.random() < 0.7 else _anything(rng))
    return new


def mutated_file(name, data, rng, trail):
    end = 8 + int.from_bytes(data[:8], "little") if name.endswith(".safetensors") else len(data)
    if rng.random() < 0.15:
        return damaged(data[:end], rng) + data[end:]
    if name.endswith(".json"):
        return json.dumps(_changed(json.loads(data), rng, trail)).encode()
    header = json.dumps(_changed(json.loads(data[8:end]), rng, trail)).encode()
    return len(header).to_bytes(8, "little") + header + data[end:]


def mutated(original, rng):
    files, notes = dict(_files(*original)), [original[0]]
    for name in sorted(set(rng.choices(list(files), [_FILES.get(x, 3) for x in files], k=rng.choice([1, 1, 2])))):
        files[name] = mutated_file(name, files[name], rng, trail := [name])
        notes.append(f"{trail!a:.100}")
    if rng.random() < 0.03:
        del files[name := rng.choice(list(files)[1:])]
        notes.append(f"no {name}")
    return Mutant(files, ", ".join(notes), is_language_model=True)  # config.json comes first, and stands for the folder
