"""GGUF files: written anew with other metadata and tensors, or with the bytes of their headers damaged."""

import functools
import struct
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path

import gguf
import numpy as np

from tests.language.models import write_gguf
from tests.language.test_families import CASES, IN_GGUF
from tests.mutations.mutants import REALS, Mutant, altered, damaged, int64, with_odd_elements

ORIGINALS = [(name, "F32", 1) for name in IN_GGUF] + [("llama3", "Q4_0", 2), ("phi3", "Q8_0", 2), ("gemma3", "BF16", 1)]
_TYPES = {"u1": 0, "i1": 1, "u2": 2, "i2": 3, "u4": 4, "i4": 5, "f4": 6, "b1": 7, "u8": 10, "i8": 11, "f8": 12}
_KEYS = """general.alignment general.type general.sampling.top_k general.sampling.temp split.count split.no
    tokenizer.ggml.eot_token_id tokenizer.ggml.unknown_token_id tokenizer.ggml.scores tokenizer.ggml.merges
    {}.attention.key_length {}.attention.sliding_window {}.attention.sliding_window_pattern {}.attention.rope_pattern
    {}.rope.dimension_count {}.rope.scaling.type {}.rope.scaling.factor {}.rope.scaling.attn_factor {}.expert_count
    {}.rope.scaling.original_context_length {}.rope.scaling.yarn_beta_fast {}.rope.scale_linear"""
_WORDS = b"llama gpt2 qwen2 qwen3 gemma3 phi3 smollm3 tekken yarn linear longrope none <s> <unk> \xff\xfe a\0b".split()
_WORDS += [b"", b" ", b"a b", b"<0x41>", b"x" * 300]


@dataclass
class Tensor:
    name: str
    shape: list
    type: int
    offset: int


@dataclass
class Draft:
    metadata: dict  # NumPy's numbers and arrays, bytes, and lists of bytes
    tensors: list
    data: bytes


def _value(field):
    parts = [field.parts[i] for i in field.data]
    if field.types[-1] == gguf.GGUFValueType.STRING:
        return list(map(bytes, parts)) if len(field.types) > 1 else bytes(parts[0])
    return np.concatenate(parts) if len(field.types) > 1 else parts[0][0]


def _draft(path):
    reader = gguf.GGUFReader(path)
    metadata = {key: _value(field) for key, field in reader.fields.items() if not key.startswith("GGUF.")}
    start = int(reader.data_offset)
    tensors = [Tensor(x.name, x.shape.tolist(), x.tensor_type, x.data_offset - start) for x in reader.tensors]
    return Draft(metadata, tensors, path.read_bytes()[start:])


@functools.cache
def _drafts(name, kind, parts):
    family, settings = CASES[name]
    with tempfile.TemporaryDirectory() as folder:
        write_gguf(Path(folder, "mutant.gguf"), family, kind, parts=parts, **settings)
        return {path.name: _draft(path) for path in sorted(Path(folder).iterdir())}


def _string(text):
    return struct.pack("<Q", len(text)) + text


def _packed(value):
    if isinstance(value, bytes):
        return struct.pack("<I", 8) + _string(value)
    if isinstance(value, list):
        return struct.pack("<IIQ", 9, 8, len(value)) + b"".join(map(_string, value))
    kind = _TYPES[value.dtype.str[1:]]
    return (struct.pack("<IIQ", 9, kind, len(value)) if value.ndim else struct.pack("<I", kind)) + value.tobytes()


def _header(d):
    header = b"GGUF" + struct.pack("<IQQ", 3, len(d.tensors), len(d.metadata))
    header += b"".join(_string(key.encode()) + _packed(value) for key, value in d.metadata.items())
    for x in d.tensors:
        numbers = [len(x.shape), *(size % 2**64 for size in x.shape), x.type, x.offset % 2**64]
        header += _string(x.name.encode()) + struct.pack(f"<I{len(x.shape)}QIQ", *numbers)
    return header + bytes(-len(header) % 32)


def _anything(rng):
    numbers = [np.int64(int64(rng)), np.uint32(rng.randrange(40)), np.float32(rng.choice(REALS)), np.bool_(True)]
    return rng.choice([*numbers, rng.choice(_WORDS), _WORDS[: rng.randrange(3)], np.ones(rng.randrange(5), "i4")])


def _like(old, rng):
    if isinstance(old, bytes):
        return rng.choice(_WORDS)
    if isinstance(old, list):
        return altered(old, lambda _: rng.choice(rng.choice([_WORDS, old or _WORDS])), rng)
    if old.ndim:
        return with_odd_elements(old, rng) if old.size and rng.random() < 0.8 else old[1:]
    return np.float32(rng.choice(REALS)) if old.dtype.kind == "f" else np.int64(int64(rng, int(old)))


def _setting(d, rng):
    key = rng.choice(list(d.metadata))
    d.metadata[key] = _like(d.metadata[key], rng) if rng.random() < 0.8 else _anything(rng)
    return f"{key} {d.metadata[key]!r:.40}"


def _new_setting(d, rng):
    key = rng.choice(_KEYS.split()).format(_family(d))
    d.metadata[key] = _anything(rng)
    return f"{key} {d.metadata[key]!r:.40}"


def _family(d):
    return next((key.removesuffix(".block_count") for key in d.metadata if key.endswith(".block_count")), "llama")


def _no_setting(d, rng):
    del d.metadata[key := rng.choice(list(d.metadata))]
    return key


def _tensor(d, rng):
    def changed(x):
        x = x or Tensor("output.weight", [1], 0, 0)
        shape, offset = altered(x.shape, lambda near: int64(rng, near), rng), int64(rng, x.offset)
        name = rng.choice([x.name.replace("weight", "bias"), "rope_freqs.weight", "rope_factors_long.weight", ""])
        return replace(
            x, **rng.choice([{"shape": shape}, {"offset": offset}, {"type": rng.randrange(45)}, {"name": name}])
        )

    d.tensors = altered(d.tensors, changed, rng)


def _weights(d, rng):
    d.data = damaged(d.data, rng) if d.data else b""


_CHANGES = {_setting: 10, _new_setting: 5, _no_setting: 3, _tensor: 4, _weights: 1}


def mutated(original, rng):
    drafts = {name: replace(d, metadata=dict(d.metadata)) for name, d in _drafts(*original).items()}
    name, overwritten, notes = rng.choice(list(drafts)), rng.random() < 0.3, [original[0]]
    for change in rng.choices(list(_CHANGES), list(_CHANGES.values()), k=0 if overwritten else rng.choice([1, 1, 2])):
        notes.append(f"{change.__name__[1:]} {change(drafts[name], rng)}")
    headers = {name: _header(d) for name, d in drafts.items()}
    if overwritten:
        headers[name] = damaged(headers[name], rng)
    files = {name: header + drafts[name].data for name, header in headers.items()}
    return Mutant(files, ", ".join(notes + ["bytes"] * overwritten), is_language_model=True)
