"""Turns a chat's messages into a prompt, in which only the template's own text makes control tokens.

A template may trim, cut and join the messages, so searching them for control tokens is not enough. Instead, it is
rendered again with stand-ins for the characters that start or end a control token. Whatever control tokens that
rendering has are the template's own. If the plain rendering has the same ones, it is used, and is what transformers
gives. Otherwise the second is used, with its stand-ins turned back into text.
"""

import json
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any, TypeAlias

from strop.errors import InputError
from strop.language.templates import Template

Message: TypeAlias = Mapping[str, Any]

# Some templates spell a control token with the role, as in "<|" + role + "|>", so it may not be any text.
ROLES = ("system", "user", "assistant", "tool")
_REASONING = ("reasoning_content", "thinking", "reasoning")  # clients and templates differ in their name for it
_PRIVATE_USE = range(0xF0000, 0x110000)


class ChatFormat:
    def __init__(self, template: str, controls: Collection[str], special_texts: Mapping[str, str]) -> None:
        """`controls` are the texts of the control tokens. `special_texts` are variables, such as `bos_token`."""
        self._source, self._template, self._special_texts = template, Template(template), special_texts
        longest_first = sorted(filter(None, controls), key=len, reverse=True)
        self._controls = re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")
        self._edges = {edge for text in longest_first for edge in (text[0], text[-1])}

    def parts(self, messages: Sequence[Message], variables: Message | None = None) -> list[tuple[str, bool]]:
        """The prompt for the assistant's next turn, as texts that each say whether they are a control token."""
        try:
            messages, variables = _checked(messages, variables or {})
            stand_ins = self._stand_ins(json.dumps([messages, variables], ensure_ascii=False))
            masked = [_masked_values(message, stand_ins) | {"role": message["role"]} for message in messages]
            masked_variables = _masked_values(variables, stand_ins)
        except RecursionError:
            raise InputError("the messages or the template's variables are nested too deeply") from None
        pieces, restore = self._pieces(messages, variables), {}
        if (masked, masked_variables) != (messages, variables):
            guarded = self._pieces(masked, masked_variables)
            if guarded[1::2] != pieces[1::2]:
                pieces, restore = guarded, {stand_in: edge for edge, stand_in in stand_ins.items()}
        return [(text.translate(restore), index % 2 == 1) for index, text in enumerate(pieces) if text]

    def _pieces(self, messages: Sequence[Message], variables: Message) -> list[str]:
        """Text and control tokens, in turn."""
        defaults = {**self._special_texts, "tools": None, "documents": None, "add_generation_prompt": True}
        return self._controls.split(self._template.render({**defaults, **variables, "messages": messages}))

    def _stand_ins(self, given: str) -> dict[int, int]:
        used = set(given) | set(self._source)
        free = (code for code in _PRIVATE_USE if chr(code) not in used)
        stand_ins = dict(zip(map(ord, self._edges), free, strict=False))
        if len(stand_ins) < len(self._edges):
            raise InputError("the messages use nearly every private-use character, and a few must be left free")
        return stand_ins


def _masked_values(fields: Message, stand_ins: dict[int, int]) -> dict[str, Any]:
    return {name: _masked(value, stand_ins) for name, value in fields.items()}


def _masked(value: Any, stand_ins: dict[int, int]) -> Any:
    if isinstance(value, dict):
        return {key.translate(stand_ins): _masked(item, stand_ins) for key, item in value.items()}
    if isinstance(value, list):
        return [_masked(item, stand_ins) for item in value]
    return value.translate(stand_ins) if isinstance(value, str) else value


def _checked(messages: Sequence[Message], variables: Message) -> tuple[list[Message], Message]:
    """Copies with JSON's types alone, in which each content is a string."""
    if not isinstance(variables, Mapping):
        raise InputError(f"a template's variables must be a dict, got {type(variables).__name__}")
    if not messages:
        raise InputError("there are no messages")
    try:
        given = [[_message(index, message) for index, message in enumerate(messages)], dict(variables)]
        checked, variables = json.loads(json.dumps(given, ensure_ascii=False).encode())
    except (TypeError, ValueError) as error:
        raise InputError(f"messages and a template's variables must be valid Unicode and JSON: {error}") from None
    return checked, variables


def _message(index: int, message: Message) -> dict[str, Any]:
    if not isinstance(message, Mapping):
        raise InputError(f"messages[{index}] must be a dict with a role and a content, got {type(message).__name__}")
    fields = {name: value for name, value in message.items() if value is not None}
    role, content = fields.get("role"), fields.get("content")
    role = "system" if role == "developer" else role  # OpenAI's newer name
    if role not in ROLES:
        raise InputError(f"messages[{index}].role must be one of {', '.join(ROLES)}, got {role!r:.50}")
    if isinstance(content, list):
        if not all(isinstance(part, Mapping) and isinstance(part.get("text"), str) for part in content):
            raise InputError(f"messages[{index}].content may only have parts of text")
        fields["content"] = "".join(part["text"] for part in content)
    elif not isinstance(content, str) and not (content is None and "tool_calls" in fields):
        raise InputError(f"messages[{index}].content must be a string, got {type(content).__name__}")
    if reasoning := [fields[name] for name in _REASONING if name in fields]:
        fields = {"thinking": reasoning[0], **fields, "reasoning_content": reasoning[0]}
    return fields | {"role": role}
