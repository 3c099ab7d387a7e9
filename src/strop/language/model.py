"""`strop.LanguageModel`."""

import os
from collections.abc import Iterable, Mapping
from typing import Any

from strop.ir.types import Array
from strop.language.checkpoint import open_checkpoint
from strop.language.engine import Engine, Sequence
from strop.language.generation import Generation, IdleSequences
from strop.language.prompts import Prompt, Prompter


class LanguageModel:
    """A GGUF file, a Hugging Face folder or an exported decoder, here or at an hf:// address, compiled for a device."""

    def __init__(
        self,
        model: str | os.PathLike[str],
        threads: int | None = None,
        context: int | None = None,
        *,
        quantize: str | None = None,
        cache: bool | str | os.PathLike[str] = True,
        device: str = "cpu",
        precision: str = "float32",
    ) -> None:
        self._checkpoint = open_checkpoint(model, context)
        self._engine = Engine(
            self._checkpoint, threads=threads, cache=cache, quantize=quantize, device=device, precision=precision
        )
        self._prompter, self._idle = Prompter(self._checkpoint), IdleSequences(self._engine, 1)

    @property
    def vocabulary(self) -> int:
        return self._engine.vocabulary

    @property
    def context(self) -> int:
        return self._engine.context

    @property
    def devices(self) -> tuple[str, ...]:
        """As a Session's."""
        return self._engine.backend.devices

    @property
    def from_cache(self) -> bool:
        return self._engine.from_cache

    @property
    def metadata(self) -> dict[str, str]:
        return self._checkpoint.metadata

    @property
    def chat_template(self) -> str | None:
        return self._checkpoint.chat_template

    def generate(
        self,
        prompt: Prompt,
        *,
        max_tokens: int | None = None,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        min_p: float | None = None,
        repetition_penalty: float | None = None,
        seed: int | None = None,
        stop: str | Iterable[str] | None = None,
        template_variables: Mapping[str, Any] | None = None,
    ) -> Generation:
        """The pieces of the reply to a list of messages, or of the text that continues a string or tokens."""
        reply = self._prompter.reply(
            prompt,
            max_tokens=max_tokens,
            stop=stop,
            template_variables=template_variables,
            temperature=temperature,
            top_k=top_k,
            top_p=top_p,
            min_p=min_p,
            repetition_penalty=repetition_penalty,
            seed=seed,
        )
        return Generation(reply, self._idle)

    def encode(self, text: str, *, special: bool = False) -> list[int]:
        """Adds no tokens. The text of a control token becomes that token only with `special`."""
        return self._checkpoint.tokenizer.encode(text, special=special)

    def decode(self, tokens: Iterable[int]) -> str:
        return self._checkpoint.tokenizer.decode(tokens)

    def start(self) -> Sequence:
        """An empty sequence, with a cache of its own."""
        return self._engine.start()

    def feed(self, feeds: Iterable[tuple[Sequence, Iterable[int]]], *, every: bool = False) -> list[Array]:
        """The logits of several sequences. Those that get equally many tokens share one pass over the weights."""
        return self._engine.feed(feeds, every=every)
