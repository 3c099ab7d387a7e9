"""Text to tokens and back.

The `tokenizers` library encodes, but it is never shown a control token, so no text can turn into one. Where one is
meant, its text is replaced by a secret marker first.

The library takes seconds to load a large vocabulary. A text can only come out as tokens that occur in it, so the first
few short texts each get a tokenizer of just those tokens.
"""

import json
import operator
import os
import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import tokenizers

from strop.errors import InputError, ModelError
from strop.language.vocabulary import Added, Vocabulary

_SHORT_TEXT, _SHORT_TEXTS = 8000, 6  # characters, and how many such texts. Beyond them the whole vocabulary is quicker

# Some files do not mark these as control tokens, nor all that end a turn as such.
_LOOKS_LIKE_CONTROL = r"<[|｜].+[|｜]>|<(start|end)_of_turn>"
_ENDINGS = {"<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|im_end|>", "<|end|>", "<|endoftext|>", "<end_of_turn>"}
_ENDINGS |= {"<eos>", "</s>", "<｜end▁of▁sentence｜>"}

# A visible byte is written as itself, and the others as the letters from U+0100 on.
_HIDDEN_BYTES = [*range(33), *range(127, 161), 173]
_BYTE_OF_LETTER = {256 + i: byte for i, byte in enumerate(_HIDDEN_BYTES)}
_BYTE_TOKENS = {f"<0x{byte:02X}>": bytes([byte]) for byte in range(256)}
_SURROGATE = re.compile("[\ud800-\udfff]")


class Tokenizer:
    def __init__(self, vocabulary: Vocabulary, size: int) -> None:
        """The model has `size` tokens, of which the last may have no text."""
        self._vocabulary, self._size = vocabulary, max(size, len(vocabulary.tokens))
        tokens, roles = vocabulary.tokens, vocabulary.roles
        self._added = {
            token.id: token for token in vocabulary.added if token.text and not _SURROGATE.search(token.text)
        }
        for number in {roles[role] for role in ("bos_token", "eos_token") if role in roles and tokens[roles[role]]}:
            self._added[number] = replace(self._added.get(number, Added(number, tokens[number], True)), control=True)
        self._controls: dict[str, Added] = {}
        self._words: list[Added] = []
        for token in self._added.values():
            if token.control or re.fullmatch(_LOOKS_LIKE_CONTROL, token.text):
                self._controls[token.text] = token
            else:
                self._words.append(token)
        secret = os.urandom(16).hex()
        self._markers = {
            (lstrip, rstrip): Added(-1, f"\ue000{secret}{lstrip:d}{rstrip:d}\ue001", False, lstrip, rstrip)
            for lstrip in (False, True)
            for rstrip in (False, True)
        }
        self._short_texts = 0

        self.controls = frozenset(self._controls)
        self.bos = roles.get("bos_token")
        self.adds_bos = vocabulary.adds_bos and self.bos is not None
        self.special_texts = {role: tokens[number] for role, number in roles.items()}
        endings = [self._controls[text].id for text in _ENDINGS if text in self._controls]
        eos = [roles["eos_token"]] if "eos_token" in roles else []
        self.stops = frozenset(token for token in (*vocabulary.stops, *eos, *endings) if token < size)

    def encode(self, text: str, *, special: bool = False) -> list[int]:
        """Adds nothing. Without `special`, the text of a control token stays text."""
        return self.encode_parts([(text, special)])

    def encode_parts(self, parts: Iterable[tuple[str, bool]]) -> list[int]:
        """The tokens of the joined texts. A control token counts only within a part that is special."""
        controls: list[int] = []

        def marker(match: re.Match[str]) -> str:
            token = self._controls[match[0]]
            controls.append(token.id)
            return self._markers[token.lstrip, token.rstrip].text

        texts = []
        for text, special in parts:
            if not isinstance(text, str):
                raise InputError(f"only text can be encoded, got {type(text).__name__}")
            found = sorted((x for x in self._controls if x in text), key=len, reverse=True) if special else []
            texts.append(re.sub("|".join(map(re.escape, found)), marker, text) if found else text)
        text = "".join(texts)
        if surrogate := _SURROGATE.search(text):
            raise InputError(f"the text is not valid Unicode: it has the lone surrogate {surrogate[0]!a}")
        meant = iter(controls)
        return [token if token >= 0 else next(meant) for token in self._encoder_for(text).encode(text)] if text else []

    def _encoder_for(self, text: str) -> "_Encoder":
        if "_whole" in vars(self) or len(text) > _SHORT_TEXT or self._short_texts >= _SHORT_TEXTS:
            return self._whole
        if self._vocabulary.pipeline["model"].get("ignore_merges") and not self._vocabulary.byte_level:
            return self._whole  # a word may be a token though its letters are none
        self._short_texts += 1
        tokens = self._vocabulary.tokens
        words = [word for word in self._words if word.normalized or word.text in text]
        # With single letters as its only tokens, the library shows the text as its merges will see it.
        letters = self._encoder(self._letters, words, merging=False).encode(text)
        seen = "".join(tokens[token] if token >= 0 else "\0" for token in letters)
        triples = {seen[i : i + 3] for i in range(len(seen))} | {seen[i : i + 2] for i in range(len(seen))}
        occurring = {token: i for i, token in enumerate(tokens) if token[:3] in triples and token in seen}
        return self._encoder(self._letters | occurring, words)

    @cached_property
    def _letters(self) -> dict[str, int]:
        return {token: i for i, token in enumerate(self._vocabulary.tokens) if len(token) == 1 or token in _BYTE_TOKENS}

    @cached_property
    def _whole(self) -> "_Encoder":
        return self._encoder({token: i for i, token in enumerate(self._vocabulary.tokens) if token}, self._words)

    def _encoder(self, ids: dict[str, int], words: list[Added], merging: bool = True) -> "_Encoder":
        vocabulary, ids = self._vocabulary, dict(ids)
        for text in [*self._controls, *filter(_SURROGATE.search, ids)]:  # the latter are not UTF-8, and in no text
            ids.pop(text, None)
        merges = vocabulary.merges(ids) if merging else []
        if isinstance(unknown := vocabulary.pipeline["model"].get("unk_token"), str) and unknown in self._controls:
            ids[unknown] = self._controls[unknown].id  # no merge leads to it
        elif unknown and unknown in vocabulary.tokens:
            ids[unknown] = vocabulary.tokens.index(unknown)
        return _Encoder(vocabulary, ids, merges, [*words, *self._markers.values()])

    def piece(self, token: int) -> bytes:
        """The bytes that a token stands for, which may be part of a character."""
        if not 0 <= token < self._size:
            raise InputError(f"there is no token {token}: the vocabulary has {self._size:,}")
        vocabulary = self._vocabulary
        text = vocabulary.tokens[token] if token < len(vocabulary.tokens) else ""
        if not vocabulary.byte_level and text in _BYTE_TOKENS:
            return _BYTE_TOKENS[text]
        if not vocabulary.byte_level and text not in self._controls:
            text = text.replace("▁", " ")
        elif vocabulary.byte_level and token not in self._added:
            letters = text.translate(_BYTE_OF_LETTER)
            if max(letters, default="") <= "\xff":
                return letters.encode("latin-1")
        return text.encode("utf-8", "replace")

    def decode(self, tokens: Iterable[int]) -> str:
        """Control tokens come out as their text, and bytes that make no character as U+FFFD."""
        try:
            numbers = list(map(operator.index, tokens))
        except TypeError:
            raise InputError("tokens must be a list of whole numbers, such as `encode` gives") from None
        text = b"".join(map(self.piece, numbers)).decode("utf-8", "replace")
        return text.removeprefix(" ") if self._vocabulary.space_prefix else text


class _Encoder:
    """The library's tokenizer for some of the tokens. It numbers them afresh, and `encode` gives their own ids."""

    def __init__(
        self, vocabulary: Vocabulary, ids: dict[str, int], merges: Sequence[Sequence[str]], added: list[Added]
    ) -> None:
        # An added token that the merges know keeps its place. The library gives the others the next numbers.
        places = dict(zip(ids, range(len(ids)), strict=True))
        self._ids, entries = list(ids.values()), []
        for token in {token.text: token for token in added}.values():
            if token.text not in places:
                self._ids.append(token.id)
            place = places.get(token.text, len(self._ids) - 1)
            flags = {flag: getattr(token, flag) for flag in ("lstrip", "rstrip", "single_word", "normalized")}
            entries.append({"id": place, "content": token.text, "special": False} | flags)
        spec = {"version": "1.0", **vocabulary.pipeline, "added_tokens": entries}
        spec["model"] = {**spec["model"], "vocab": places, "merges": merges}
        self._library = _guarded(_compiled, json.dumps(spec, ensure_ascii=False))

    def encode(self, text: str) -> list[int]:
        return [self._ids[place] for place in _guarded(self._library.encode, text, add_special_tokens=False).ids]


def _compiled(spec: str) -> Any:
    tokenizer = tokenizers.Tokenizer.from_str(spec)
    return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer  # a step that is new in version 1


def _guarded(function: Any, *arguments: Any, **keywords: Any) -> Any:
    try:
        return function(*arguments, **keywords)
    except (KeyboardInterrupt, SystemExit, MemoryError):
        raise
    except BaseException as error:  # the library raises plain Exceptions, and its panics are not even those
        raise ModelError(f"the model's tokenizer is damaged: {error!s:.200}") from None
