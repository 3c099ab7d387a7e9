"""Makes a Reply of what a user asks for."""

import functools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from numbers import Integral
from typing import TYPE_CHECKING, Any, TypeAlias

from strop.errors import InputError, ModelError
from strop.language.generation import Reply
from strop.language.sampling import Sampler, Sampling, check_number
from strop.language.streaming import TextStream

if TYPE_CHECKING:
    from strop.language.chat import ChatFormat
    from strop.language.checkpoint import Checkpoint

Prompt: TypeAlias = str | Sequence[Mapping[str, Any]] | Sequence[int]


class Prompter:
    def __init__(self, checkpoint: "Checkpoint") -> None:
        self._checkpoint = checkpoint

    def reply(
        self,
        prompt: Prompt,
        *,
        max_tokens: int | None = None,
        stop: str | Iterable[str] | None = None,
        template_variables: Mapping[str, Any] | None = None,
        **sampling: float | None,
    ) -> Reply:
        """A setting of `Sampling` that is None is the model's own."""
        if max_tokens is not None:
            check_number("max_tokens", max_tokens, 0, whole=True)
        stream, settings = TextStream(() if stop is None else stop), self._sampling(sampling)
        if not isinstance(prompt, Iterable) or isinstance(prompt, Mapping | bytes):
            kinds = "a string, a list of messages or a list of tokens"
            raise InputError(f"a prompt must be {kinds}, got {type(prompt).__name__}")
        items: list[Any] = [] if isinstance(prompt, str) else list(prompt)
        is_chat = bool(items) and not isinstance(items[0], Integral)
        if template_variables and not is_chat:
            raise InputError("template_variables need a prompt that is a list of messages")

        tokenizer = self._checkpoint.tokenizer
        if isinstance(prompt, str):
            start = [tokenizer.bos] if tokenizer.bos is not None and (tokenizer.adds_bos or not prompt) else []
            tokens = start + tokenizer.encode(prompt)
        elif is_chat:
            tokens = tokenizer.encode_parts(self._chat.parts(items, template_variables))
        else:
            for token in items:
                check_number("a token", token, 0, self._checkpoint.architecture.vocabulary - 1, whole=True)
            tokens = list(map(int, items))
        if not tokens:
            raise InputError("the prompt is empty")
        sampler, context = Sampler(settings, tokens), self._checkpoint.architecture.context
        return Reply(tokens, tokenizer, sampler, stream, max_tokens=max_tokens, context=context, starts_text=is_chat)

    def _sampling(self, asked: Mapping[str, Any]) -> Sampling:
        given = {name: value for name, value in asked.items() if value is not None}
        own: dict[str, Any] = {name: value for name, value in self._checkpoint.sampling.items() if name not in given}
        try:
            defaults = Sampling(**own)
        except InputError as error:
            raise ModelError(f"the model's own {error}. Give one yourself") from None
        return replace(defaults, **given)

    @functools.cached_property
    def _chat(self) -> "ChatFormat":
        from strop.language.chat import ChatFormat

        if not (template := self._checkpoint.chat_template):
            raise InputError("the model has no chat template, so it can only continue plain text")
        tokenizer = self._checkpoint.tokenizer
        return ChatFormat(template, tokenizer.controls, tokenizer.special_texts)
