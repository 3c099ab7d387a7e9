"""One reply of a model: choosing its tokens, ending it, and reusing the cache of an earlier one."""

import threading
import time
import weakref
from collections.abc import Generator
from typing import TYPE_CHECKING, Literal

from strop.errors import InputError
from strop.ir.types import Array
from strop.language.sampling import Sampler
from strop.language.streaming import TextStream

if TYPE_CHECKING:
    from strop.language.engine import Engine, Sequence
    from strop.language.tokenizer import Tokenizer


class IdleSequences:
    """The sequences of the latest replies. A prompt that starts like one of them is spared that part."""

    def __init__(self, engine: "Engine", count: int) -> None:
        self._engine, self._count = engine, count
        self._idle: list[Sequence] = []  # oldest first
        self._taken: weakref.WeakSet[Sequence] = weakref.WeakSet()  # that of a failed reply never comes back
        self._lock = threading.RLock()  # the garbage collector may end a Generation, and so call `put`, within `take`

    def take(self, prompt: list[int]) -> "Sequence":
        """A sequence that holds a start of the prompt. The last token is left out, since its logits are needed."""
        with self._lock:
            matches = [(_common_length(sequence.tokens, prompt[:-1]), sequence) for sequence in self._idle]
            if len(self._idle) + len(self._taken) < self._count:  # there is room, so spare other chats
                matches = [(length, sequence) for length, sequence in matches if 2 * length >= len(sequence)]
            length, sequence = max(matches, key=lambda match: match[0]) if matches else (0, None)
            self._idle = [other for other in self._idle if other is not sequence]
            if sequence is None or not length:
                sequence = self._engine.start()
            self._taken.add(sequence)
        sequence.rewind(length)
        return sequence

    def put(self, sequence: "Sequence") -> None:
        with self._lock:
            self._taken.discard(sequence)
            self._idle = [*self._idle, sequence][-self._count :]


def _common_length(first: tuple[int, ...], second: list[int]) -> int:
    differences = (index for index, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differences, min(len(first), len(second)))


class Reply:
    """Whoever drives it feeds `unfed` to a sequence, and passes the logits to `add`, until there is a `finish`."""

    def __init__(
        self,
        prompt: list[int],
        tokenizer: "Tokenizer",
        sampler: Sampler,
        stream: TextStream,
        *,
        max_tokens: int | None,
        context: int,
        starts_text: bool,
    ) -> None:
        """A chat's reply `starts_text`, and a completion continues its prompt."""
        if len(prompt) > context:
            raise ContextFull(f"the prompt has {len(prompt):,} tokens, and the context holds {context:,}")
        self.prompt, self.context = prompt, context
        self.tokens: list[int] = []
        self.cached = 0  # how many of the prompt's tokens were not computed again
        self.finish: Literal["stop", "length", "context"] | None = "length" if max_tokens == 0 else None
        self._tokenizer, self._sampler, self._stream = tokenizer, sampler, stream
        self._max_tokens, self._starts_text = max_tokens, starts_text

    def unfed(self, sequence: "Sequence") -> list[int]:
        return self.tokens[-1:] or self.prompt[len(sequence) :]

    def add(self, logits: Array) -> str:
        """Chooses the next token, and returns the text that has become certain."""
        token = self._sampler.choose(logits)
        self.tokens.append(token)
        if token in self._tokenizer.stops:
            self.finish = "stop"
            return self._stream.add(b"", last=True)
        if len(self.tokens) == self._max_tokens:
            self.finish = "length"
        elif len(self.prompt) + len(self.tokens) > self.context:
            self.finish = "context"
        text = self._stream.add(self._piece(token), last=self.finish is not None)
        if self._stream.stopped:
            self.finish = "stop"
        return text

    def _piece(self, token: int) -> bytes:
        piece = self._tokenizer.piece(token)
        # SentencePiece puts a space before a text's first word, which its decoder drops.
        if self._starts_text and len(self.tokens) == 1 and not self._tokenizer.decode([token]).startswith(" "):
            return piece.removeprefix(b" ")
        return piece


class ContextFull(InputError):
    """Private: the server and `strop chat` tell it from other mistakes."""


class Generation:
    """An iterator over the pieces of a reply's text. Nothing is computed until a piece is asked for."""

    def __init__(self, reply: Reply, idle: IdleSequences) -> None:
        self._reply = reply
        self._texts: list[str] = []
        self._seconds: list[float] = []  # for each token
        self._steps = _steps(reply, idle)

    def __iter__(self) -> "Generation":
        return self

    def __next__(self) -> str:
        for text, seconds in self._steps:
            self._seconds.append(seconds)
            if text:
                self._texts.append(text)
                return text
        raise StopIteration

    def close(self) -> None:
        self._steps.close()

    @property
    def text(self) -> str:
        return "".join(self._texts)

    @property
    def tokens(self) -> list[int]:
        return list(self._reply.tokens)

    @property
    def finish_reason(self) -> str | None:
        return self._reply.finish

    @property
    def prompt_tokens(self) -> int:
        return len(self._reply.prompt)

    @property
    def cached_tokens(self) -> int:
        return self._reply.cached

    @property
    def prompt_seconds(self) -> float:
        """The time to the first token."""
        return sum(self._seconds[:1])

    @property
    def tokens_per_second(self) -> float | None:
        """After the first token, and without the caller's own time."""
        return (len(self._seconds) - 1) / sum(self._seconds[1:]) if len(self._seconds) > 1 else None


def _steps(reply: Reply, idle: IdleSequences) -> Generator[tuple[str, float], None, None]:
    """Each token's text and time. It does not refer to the Generation, so dropping that gives the sequence back."""
    sequence = idle.take(reply.prompt)
    reply.cached = len(sequence)
    try:
        while not reply.finish:
            start = time.perf_counter()
            text = reply.add(sequence.feed(reply.unfed(sequence)))
            yield text, time.perf_counter() - start
    finally:
        idle.put(sequence)
    if reply.finish == "context":
        raise ContextFull(f"the reply is unfinished, because the context of {reply.context:,} tokens is full")
