"""Protobuf's text format. Every fork of Caffe adds fields, so it is parsed without a schema and typed afterwards."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from typing import Any, TypeAlias

from strop.errors import ModelError, UnsupportedError
from strop.files import limits
from strop.formats.common.registry import refuse_unknown

Message: TypeAlias = dict[str, list["str | Message"]]

_TOKEN = re.compile(r"""#[^\r\n]*|"(?:[^"\\\n]|\\.)*+"|'(?:[^'\\\n]|\\.)*+'|[\w.+-]+|\S""")
_LAYER = re.compile(rb"layers?\s*+:?\s*+[{<]")
_FLOAT_SUFFIX = re.compile(r"(?<=[\d.])[fF]$")
_CLOSERS = {"{": "}", "<": ">"}
_TRUTHS = {"true": True, "t": True, "1": True, "false": False, "f": False, "0": False}


class _Parser:
    def __init__(self, text: str) -> None:
        self._text, self._at, self._deepest = text, 0, limits.NESTING.value
        self._tokens = (match for match in _TOKEN.finditer(text) if match[0][0] != "#")
        self._next = ""
        self._take()

    def _take(self) -> str:
        match = next(self._tokens, None)
        taken, self._next, self._at = self._next, match[0] if match else "", match.start() if match else len(self._text)
        return taken

    def _skip(self, *tokens: str) -> bool:
        return self._next in tokens and bool(self._take())

    @property
    def _line(self) -> int:
        return self._text.count("\n", 0, self._at) + 1

    def _expected(self, what: str) -> ModelError:
        got = repr(self._next[:40]) if self._next else "the end"
        return ModelError(f"line {self._line} of the prototxt: expected {what}, got {got}")

    def message(self, closer: str = "", depth: int = 0) -> Message:
        fields: Message = {}
        while self._next != closer:
            if not self._next.isidentifier():
                raise self._expected("a field's name" + f" or {closer!r}" * bool(closer))
            values = fields.setdefault(self._take(), [])
            if not self._skip(":") and self._next not in (*_CLOSERS, "["):
                raise self._expected("':' or '{'")
            if self._skip("["):
                while not self._skip("]"):
                    values.append(self._value(depth))
                    self._skip(",")
            else:
                values.append(self._value(depth))
            self._skip(",", ";")
        self._take()
        return fields

    def _value(self, depth: int) -> str | Message:
        if self._next in _CLOSERS:
            if depth >= self._deepest:
                limits.NESTING.check(depth + 1, f"at line {self._line} of the prototxt, the nesting of blocks")
            return self.message(_CLOSERS[self._take()], depth + 1)
        pieces = []
        while len(self._next) > 1 and self._next[0] in "\"'":
            pieces.append(re.sub(r"""\\(["'\\])""", r"\1", self._take()[1:-1]))
        if not pieces and not re.match(r"[\w.+-]", self._next):
            raise self._expected("a value")
        return "".join(pieces) if pieces else self._take()


def parse(data: memoryview) -> Message:
    limits.NODES.check(sum(1 for _ in _LAYER.finditer(data)), "the number of layers")  # parsing takes far longer
    return _Parser(str(data, "utf-8-sig", "replace")).message()  # comments come in any encoding


def typed(message: Message, schema: Mapping[str, Any], *, strict: bool = False) -> dict[str, Any]:
    """The fields that `schema` names; with `strict`, any other is refused.

    A field is described by its default; by a type if it has none; by a tuple of words (in the order of their numbers)
    if it is an enum that defaults to the first; by a schema if it is a message; or by a list of one of those if it
    repeats. None stands for a field that makes no difference.
    """
    if strict:
        refuse_unknown("options", (name for name in message if name not in schema))
    return {
        name: _field(name, message.get(name, []), kind, strict) for name, kind in schema.items() if kind is not None
    }


def _field(name: str, values: list[str | Message], kind: Any, strict: bool) -> Any:
    if isinstance(kind, list):
        return [_field(name, [value], kind[0], strict) for value in values]
    if any(value != values[0] for value in values):
        raise ModelError(f"{name} must be given only once")
    if isinstance(kind, dict):
        return typed(_converted(name, values[0], dict) if values else {}, kind, strict=strict)
    if isinstance(kind, tuple):
        words = {key: word for number, word in enumerate(kind) for key in (word, str(number))}
        if (given := _converted(name, values[0], str) if values else kind[0]) not in words:
            raise UnsupportedError(f"{name} must be one of {', '.join(kind)}, got {given}")
        return words[given]
    if not values:
        return None if isinstance(kind, type) else kind
    return _converted(name, values[0], kind if isinstance(kind, type) else type(kind))


def _converted(name: str, value: str | Message, kind: type) -> Any:
    if isinstance(value, kind):
        return value
    try:
        if isinstance(value, str) and kind is bool:
            return _TRUTHS[value.lower()]
        if isinstance(value, str) and kind is float and not math.isnan(real := float(_FLOAT_SUFFIX.sub("", value))):
            return real
        if isinstance(value, str) and kind is int and abs(number := int(value, 16 if "x" in value else 10)) < 2**31:
            return number
    except (KeyError, ValueError):
        pass
    wanted = {bool: "true or false", float: "a number", int: "a 32-bit integer", str: "text", dict: "a block"}[kind]
    raise ModelError(f"{name} must be {wanted}, got {repr(value[:40]) if isinstance(value, str) else 'a block'}")
