"""The tokenizer in a GGUF file's metadata."""

from typing import Any

import numpy as np

from strop.errors import ModelError
from strop.files.gguf import Strings
from strop.ir.types import Array
from strop.language.reading.settings import Settings
from strop.language.vocabulary import Added, Merges, Vocabulary, listed_merges

_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED, _UNUSED, _BYTE = range(1, 7)

# The patterns are facts about the models, which were trained on text split so.
_SUFFIX = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"


def _by_letters(digits: str) -> str:
    return "|".join([_SUFFIX, _LEAD + r"\p{L}+", digits, r" ?[^\s\p{L}\p{N}]+[\r\n]*", _SPACES])


def _by_case(digits: str, suffix: str) -> str:
    words = [f"{_LEAD}{_UPPER}*{_LOWER}+{suffix}", f"{_LEAD}{_UPPER}+{_LOWER}*{suffix}"]
    return "|".join([*words, digits, r" ?[^\s\p{L}\p{N}]+[\r\n/]*", _SPACES])


# By tokenizer.ggml.pre: the patterns that split text into words, one after the other.
_PATTERNS = {
    "gpt-2": [_GPT2],
    "smollm": [r"\p{N}", _GPT2],
    "llama-bpe": [_by_letters(r"\p{N}{1,3}")],
    "dbrx": [_by_letters(r"\p{N}{1,3}")],
    "qwen2": [_by_letters(r"\p{N}")],
    "deepseek-r1-qwen": [_by_letters(r"\p{N}")],
    "tekken": [_by_case(r"\p{N}", "")],
    "gpt-4o": [_by_case(r"\p{N}{1,3}", f"{_SUFFIX}?")],
}
_ALIASES = {"llama3": "llama-bpe", "llama-v3": "llama-bpe", "smaug-bpe": "dbrx", "pixtral": "tekken"}
_WHOLE_WORDS = ("llama-bpe", "tekken")  # a word that is a token needs no merges. These two also begin with a token
_COMPOSED = ("qwen2", "deepseek-r1-qwen")  # their tokenizer.json asks for NFC, which GGUF has no key for
_ROLES = {"bos": "bos_token", "eos": "eos_token", "unknown": "unk_token", "padding": "pad_token"}


def read(metadata: Settings) -> Vocabulary:
    prefix = "tokenizer.ggml."
    own = Settings(
        {key.removeprefix(prefix): x for key, x in metadata.values.items() if key.startswith(prefix)}, prefix
    )
    if own.text("model", "none") in ("none", "no_vocab"):
        raise ModelError("it has no tokenizer")
    if own.text("model") not in ("gpt2", "llama"):
        raise own.refusal("model", "it reads byte-level BPE (gpt2) and SentencePiece (llama)")
    tokens, byte_level = _strings(own, "tokens"), own.text("model") == "gpt2"
    kinds = _by_token(own, "token_type", len(tokens), _NORMAL)
    for i in np.flatnonzero(kinds == _UNUSED).tolist():
        tokens[i] = ""
    # Phi-3's tokenizer.json has most added tokens swallow the spaces after them, which GGUF has no key for.
    strips = not byte_level and metadata.get("general.architecture") == "phi3"
    added = []
    for i in np.flatnonzero(np.isin(kinds, (_UNKNOWN, _CONTROL, _USER_DEFINED))).tolist():
        rstrip = strips and tokens[i] not in ("<unk>", "<s>", "<|endoftext|>")
        added.append(Added(i, tokens[i], control=bool(kinds[i] != _USER_DEFINED), rstrip=rstrip))

    usual = {} if byte_level else {"unknown": 0, "bos": 1, "eos": 2}
    ids = {role: own.get(f"{role}_token_id") for role in (*_ROLES, "eot", "eom")}
    ids = usual | {role: i for role, i in ids.items() if i is not None}
    ids = {role: i for role, i in ids.items() if type(i) is int and 0 <= i < len(tokens)}  # -1 stands for none
    if byte_level:
        pre = _ALIASES.get(own.text("pre", ""), own.text("pre", ""))
        if pre not in _PATTERNS:
            raise own.refusal("pre", f"it knows {', '.join(_PATTERNS)}")
        pipeline, merges = _byte_level(pre), listed_merges(_strings(own, "merges"))
        space_prefix, adds_bos = False, pre in _WHOLE_WORDS
    else:
        space_prefix, adds_bos = own.flag("add_space_prefix", True), True
        pipeline = _sentencepiece(space_prefix, tokens[ids["unknown"]] if "unknown" in ids else None)
        merges = _merges_by_score(tokens, _by_token(own, "scores", len(tokens), 0))
    return Vocabulary(
        tokens=tokens,
        merges=merges,
        added=added,
        pipeline=pipeline,
        byte_level=byte_level,
        space_prefix=space_prefix,
        roles={name: ids[role] for role, name in _ROLES.items() if role in ids},
        adds_bos=own.flag("add_bos_token", adds_bos),
        stops=[ids[role] for role in ("eot", "eom") if role in ids],
    )


def _strings(own: Settings, key: str) -> list[str]:
    strings: Strings = own.checked(key, None, lambda x: isinstance(x, Strings), "a list of strings")
    return strings.decoded()


def _by_token(own: Settings, key: str, count: int, default: int) -> Array:
    def fits(value: Any) -> bool:
        return isinstance(value, np.ndarray) and len(value) == count and not np.isnan(value).any()

    return np.asarray(own.checked(key, np.full(count, default), fits, f"a list of {count} numbers"))


def _byte_level(pre: str) -> dict[str, Any]:
    steps = [
        {"type": "Split", "pattern": {"Regex": x}, "behavior": "Isolated", "invert": False} for x in _PATTERNS[pre]
    ]
    steps.append({"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False})
    return {
        "normalizer": {"type": "NFC"} if pre in _COMPOSED else None,
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": steps},
        "model": {"type": "BPE", "ignore_merges": pre in _WHOLE_WORDS},
    }


def _sentencepiece(space_prefix: bool, unknown: str | None) -> dict[str, Any]:
    steps: list[dict[str, Any]] = [{"type": "Prepend", "prepend": "▁"}] if space_prefix else []
    steps.append({"type": "Replace", "pattern": {"String": " "}, "content": "▁"})
    return {
        "normalizer": {"type": "Sequence", "normalizers": steps},
        "model": {"type": "BPE", "byte_fallback": True, "fuse_unk": True, "unk_token": unknown},
    }


def _merges_by_score(tokens: list[str], scores: Array) -> Merges:
    """SentencePiece lists no merges. It joins whichever neighbours make the token with the best score."""

    def among(ids: dict[str, int]) -> list[tuple[str, str]]:
        numbers = np.fromiter(ids.values(), int, len(ids))
        best_first = numbers[np.argsort(-scores[numbers].astype(float), kind="stable")]
        return [
            (text[:cut], text[cut:])
            for text in (tokens[i] for i in best_first.tolist())
            for cut in range(min(len(text), 256) - 1, 0, -1)
            if text[:cut] in ids and text[cut:] in ids
        ]

    return among
