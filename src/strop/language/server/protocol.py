"""The requests, answers and errors of OpenAI's chat and completions protocol."""

import json
import secrets
import time
from dataclasses import dataclass
from typing import Any

from strop.errors import InputError, StropError
from strop.language.generation import ContextFull, Reply
from strop.language.server.scheduler import Stopping

_MOST_STOPS, _LONGEST_STOP = 64, 256  # they are searched for on the thread that all requests share
_SETTINGS = ("max_tokens", "stop", "temperature", "top_k", "top_p", "min_p", "repetition_penalty", "seed")
_LABELS = ("user", "metadata", "safety_identifier", "prompt_cache_key")  # they ask for nothing

# What strop does not have, with the values that ask for none of it. Null always does.
_NEUTRAL: dict[str, list[Any]] = {
    "n": [1],
    "best_of": [1],
    "echo": [False],
    "suffix": [""],
    "frequency_penalty": [0],
    "presence_penalty": [0],
    "logit_bias": [{}],
    "logprobs": [False],
    "top_logprobs": [0],
    "response_format": [{"type": "text"}],
    "modalities": [["text"]],
    "tools": [[]],
    "tool_choice": ["none", "auto"],
    "parallel_tool_calls": [False, True],
    "service_tier": ["auto", "default"],
    "store": [False],
}


class Refusal(StropError):
    def __init__(self, status: int, message: str, *, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status, self.param, self.code = status, param, code

    @staticmethod
    def of(error: Exception) -> "Refusal":
        match error:
            case Refusal():
                return error
            case ContextFull():
                return Refusal(400, str(error), code="context_length_exceeded")
            case InputError():
                return Refusal(400, str(error))
            case Stopping():
                return Refusal(503, str(error))
            case StropError():
                return Refusal(500, str(error))
        return Refusal(500, f"the server failed with {type(error).__name__}")

    def as_json(self) -> dict[str, Any]:
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}


@dataclass(frozen=True)
class Query:
    prompt: Any
    settings: dict[str, Any]  # for `Prompter.reply`, which checks their values
    stream: bool
    include_usage: bool


def parse(body: bytes, model: str, *, chat: bool) -> Query:
    try:
        given = json.loads(body)
    except (ValueError, RecursionError) as error:
        raise Refusal(400, f"the request is not JSON: {error}") from None
    if not isinstance(given, dict):
        raise Refusal(400, "the request must be a JSON object")
    fields = {name: value for name, value in given.items() if value is not None and name not in _LABELS}
    check_model(fields.pop("model", model), model)

    prompt = _messages(fields.pop("messages", None)) if chat else _prompt(fields.pop("prompt", None))
    settings = {name: fields.pop(name) for name in _SETTINGS if name in fields}
    if chat:
        settings["max_tokens"] = fields.pop("max_completion_tokens", settings.get("max_tokens"))
        settings["template_variables"] = fields.pop("chat_template_kwargs", None)
    else:
        settings.setdefault("max_tokens", 16)  # as the protocol has it
    if settings.get("top_k") == -1:  # other servers' way to turn it off
        settings["top_k"] = 0
    _check_stop(settings.get("stop", []))

    stream, options = fields.pop("stream", False), fields.pop("stream_options", {})
    if not isinstance(stream, bool):
        raise Refusal(400, "stream must be true or false", param="stream")
    if not isinstance(options, dict) or any(value for name, value in options.items() if name != "include_usage"):
        raise Refusal(400, "stream_options may only have include_usage", param="stream_options")
    for name, value in fields.items():
        # For a completion, a logprobs of 0 asks for those of the chosen tokens, and 0 == False.
        if value not in _NEUTRAL.get(name, []) or (name == "logprobs" and value is not False):
            only = f", except as {' or '.join(map(json.dumps, _NEUTRAL[name]))}" if name in _NEUTRAL else ""
            raise Refusal(400, f"strop does not support {name:.50}{only}", param=name, code="unsupported_parameter")
    return Query(prompt, settings, stream, bool(options.get("include_usage")))


def check_model(asked: object, model: str) -> None:
    if asked != model:
        raise Refusal(404, f"this server has only {model!r}, not {asked!r:.100}", param="model", code="model_not_found")


def _messages(messages: object) -> list[Any]:
    if not (isinstance(messages, list) and messages and all(isinstance(message, dict) for message in messages)):
        raise Refusal(400, "messages must be a list of objects, each with a role and a content", param="messages")
    return messages


def _prompt(prompt: object) -> object:
    if isinstance(prompt, list) and len(prompt) == 1 and isinstance(prompt[0], str | list):
        prompt = prompt[0]
    if not (isinstance(prompt, str) or (isinstance(prompt, list) and all(type(token) is int for token in prompt))):
        raise Refusal(400, "prompt must be one string, or one list of tokens", param="prompt")
    return prompt


def _check_stop(stop: object) -> None:
    stops = stop if isinstance(stop, list) else [stop]
    if len(stops) > _MOST_STOPS or not all(isinstance(text, str) and len(text) <= _LONGEST_STOP for text in stops):
        limits = f"{_MOST_STOPS} strings of at most {_LONGEST_STOP} characters"
        raise Refusal(400, f"stop must be a string, or at most {limits}", param="stop")


class Answer:
    """The JSON of one reply, whole or in chunks."""

    def __init__(self, reply: Reply, model: str, *, chat: bool) -> None:
        self._reply, self._chat = reply, chat
        self._head = {"id": f"{'chat' * chat}cmpl-{secrets.token_hex(12)}", "created": int(time.time()), "model": model}
        self._chunk_kind = "chat.completion.chunk" if chat else "text_completion"
        self._role = {"role": "assistant"}  # only the first chunk has it

    def whole(self, text: str) -> dict[str, Any]:
        content = {"message": {"role": "assistant", "content": text}} if self._chat else {"text": text}
        kind = "chat.completion" if self._chat else "text_completion"
        return {**self._head, "object": kind, "choices": [self._choice(content, last=True)], "usage": self._usage()}

    def chunk(self, text: str, *, last: bool = False) -> dict[str, Any]:
        content = {"delta": {**self._role, "content": text}} if self._chat else {"text": text}
        self._role = {}
        return {**self._head, "object": self._chunk_kind, "choices": [self._choice(content, last=last)]}

    def usage_chunk(self) -> dict[str, Any]:
        return {**self._head, "object": self._chunk_kind, "choices": [], "usage": self._usage()}

    def _choice(self, content: dict[str, Any], *, last: bool) -> dict[str, Any]:
        reason = "stop" if self._reply.finish == "stop" else "length"
        return {"index": 0, **content, "logprobs": None, "finish_reason": reason if last else None}

    def _usage(self) -> dict[str, Any]:
        prompt, completion = len(self._reply.prompt), len(self._reply.tokens)
        counts = {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion}
        return {**counts, "prompt_tokens_details": {"cached_tokens": self._reply.cached}}
