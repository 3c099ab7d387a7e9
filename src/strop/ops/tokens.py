"""The Python functions that turn text and dictionaries into features."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from strop.errors import InputError
from strop.ir.boxes import unboxed
from strop.ir.types import OBJECT, U8, Array, dtype_named
from strop.ops.objects import as_text, compiled_pattern, registered

_START, _END = "\x02", "\x03"
# A run of ASCII letters and digits, as scikit-learn's converter writes by default. It means the same to Python's `re`,
# which finds all matches in one call, and cannot make that backtrack.
_PLAIN_RUN = re.compile(r"\[(a-z|A-Z|0-9|_)+\]\+")


def _utf8(item: object) -> bytes:
    return as_text(item).encode(errors="surrogateescape")


def _decoded(token: bytes) -> str:
    return token.decode(errors="surrogateescape")


def _after_character(text: bytes, at: int) -> int:
    at += 1
    while at < len(text) and text[at] & 0xC0 == 0x80:  # a continuation byte
        at += 1
    return at


def _matches(text: bytes, pattern: str, shortest: int) -> Iterator[str]:
    """After a match that is too short, the search goes on from its second character."""
    search, at = compiled_pattern(pattern, longest=True).search, 0
    while at < len(text) and (match := search(text, at)):
        start, end = match.span()
        if len(token := _decoded(text[start:end])) >= shortest:
            yield token
            at = end
        else:
            at = _after_character(text, start)


def _between(text: bytes, separator: str, shortest: int) -> Iterator[str]:
    """An empty match drops the character that follows it."""
    search, at = compiled_pattern(separator, longest=True).search, 0
    while at < len(text):
        start, end = match.span() if (match := search(text, at)) else (len(text), len(text))
        if len(token := _decoded(text[at:start])) >= shortest:
            yield token
        at = end if end > start else _after_character(text, start)


def _tokens(text: str, pattern: str, separators: list[str], shortest: int) -> list[str]:
    if pattern == "." or separators == [""]:
        return list(text)
    if _PLAIN_RUN.fullmatch(pattern):
        return [token for token in re.findall(pattern, text) if len(token) >= shortest]
    if pattern:
        return list(_matches(_utf8(text), pattern, shortest))
    tokens = [text]
    for separator in separators:
        tokens = [part for token in tokens for part in _between(_utf8(token), separator, shortest)]
    return tokens


@registered
def tokenize(x: Array, *, pattern: str, separators: list[str], shortest: int, mark: bool, padding: str) -> Array:
    """The tokens of each string along a new last axis: a pattern's matches, or what lies between separators."""
    rows = [_tokens(as_text(item), pattern, separators, shortest) for item in x.ravel()]
    if mark and any(rows):
        rows = [[_START, *row, _END] for row in rows]
    width = max(map(len, rows), default=0)
    return np.array([row + [padding] * (width - len(row)) for row in rows], OBJECT).reshape(*x.shape, width)


@registered
def string_bytes(x: Array) -> tuple[Array, Array]:
    """The UTF-8 bytes of each string along a new last axis, with zeros up to a multiple of four, and their numbers."""
    rows = [_utf8(item) for item in x.ravel()]
    width = max(map(len, rows), default=0) // 4 * 4 + 4
    joined = np.frombuffer(b"".join(row.ljust(width, b"\0") for row in rows), U8)
    return joined.reshape(*x.shape, width), np.array(list(map(len, rows)), np.uint32).reshape(x.shape)


def _dictionary(box: Array) -> Mapping[Any, Any]:
    """ONNX Runtime takes a dictionary, or a list of one."""
    given = unboxed(box)
    given = given[0] if isinstance(given, list | tuple) and len(given) == 1 else given
    if not isinstance(given, Mapping):
        raise InputError(f"a map must be a dictionary, got {type(given).__name__}")
    return given


@registered
def map_values(box: Array, *, keys: list[Any] | None, dtype: str) -> Array:
    """One row with the value of each key, zero or "" where it has none. Without `keys`, all values by their keys."""
    given, wanted = _dictionary(box), dtype_named(dtype)
    try:
        row = [given.get(key, "" if wanted == OBJECT else 0) for key in (sorted(given) if keys is None else keys)]
        return np.array([row], wanted).reshape(1, len(row))
    except (TypeError, ValueError, OverflowError) as error:
        raise InputError(f"the map's values cannot be held as {dtype}: {error}") from None
