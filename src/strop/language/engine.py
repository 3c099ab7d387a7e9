"""Runs a checkpoint's decoder on sequences of tokens, which share its weights and one cache of keys and values."""

from __future__ import annotations

import collections
import operator
import os
import weakref
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from strop.errors import InputError
from strop.ir.pages import PAGE
from strop.ir.types import F32, I32, Array
from strop.runtime.threads import ForkSafeLock, yield_while_held
from strop.runtime.variables import Variables
from strop.session.opening import Config, cache_folder, check_threads
from strop.session.options import Options

if TYPE_CHECKING:
    from strop.backends.cpu.targets import Target
    from strop.ir.graph import Graph
    from strop.language.checkpoint import Checkpoint
    from strop.runtime.cache.folder import Folder

_PIECE = 128  # tokens in one run. More would no longer leave the activations in the cache


def graph_of(checkpoint: Checkpoint, quantize: str | None = None) -> Graph:
    from strop.language import quantizing
    from strop.language.decoder import decoder

    weights = checkpoint.weights()
    if quantize is not None:
        weights = quantizing.quantized(weights, quantizing.format_named(quantize))
    return decoder(checkpoint.architecture, weights)


@dataclass(frozen=True, kw_only=True)
class _DecoderOptions(Options):
    checkpoint: Checkpoint
    quantize: str | None

    @property
    def key(self) -> object:
        return repr(replace(self.checkpoint.architecture, context=0)), self.quantize and str(self.quantize).upper()

    def graph(self, source: object) -> Graph:
        return graph_of(self.checkpoint, self.quantize)


def warm(checkpoint: Checkpoint, targets: Iterable[Target], folder: Folder, quantize: str | None = None) -> None:
    from strop.session import warming

    warming.warm(checkpoint.file, _DecoderOptions(checkpoint=checkpoint, quantize=quantize), targets, folder)


class Sequence:
    """The tokens that have been fed so far, with their keys and values."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._tokens: list[int] = []
        self._pages: list[int] = []
        weakref.finalize(self, engine._dropped.append, self._pages)

    def __len__(self) -> int:
        return len(self._tokens)

    @property
    def tokens(self) -> tuple[int, ...]:
        return tuple(self._tokens)

    def feed(self, tokens: Iterable[int], *, every: bool = False) -> Array:
        """The logits after the last of these tokens, or after `every` one."""
        return self._engine.feed([(self, tokens)], every=every)[0]

    def rewind(self, count: int) -> None:
        """Keeps the first `count` tokens."""
        with self._engine._turn():
            if not isinstance(count, int | np.integer) or not 0 <= count <= len(self):
                raise InputError(f"a sequence of {len(self)} tokens cannot be rewound to {count!r}")
            self._cut(count)

    def _cut(self, count: int) -> None:
        kept = -(-count // PAGE)
        freed = self._pages[kept:]
        del self._tokens[count:], self._pages[kept:]
        self._engine._free += reversed(freed)

    def _extend(self, tokens: list[int]) -> None:
        while len(self._pages) * PAGE < len(self._tokens) + len(tokens):
            self._pages.append(self._engine._free_page())
        self._tokens += tokens

    def __reduce__(self) -> Any:
        raise TypeError("a sequence cannot be copied or pickled: feed its tokens to a new one")


class Engine:
    def __init__(
        self,
        checkpoint: Checkpoint,
        *,
        threads: int | None = None,
        cache: bool | str | os.PathLike[str] = True,
        quantize: str | None = None,
        backend: str = "native",
    ) -> None:
        check_threads(threads)
        self.vocabulary, self.context = checkpoint.architecture.vocabulary, checkpoint.architecture.context
        options = _DecoderOptions(checkpoint=checkpoint, quantize=quantize)
        config = Config(checkpoint.file, options, backend == "native", threads and int(threads), cache_folder(cache))
        try:
            self.backend, self.from_cache = config.open(exclusive=True)
        finally:
            config.release_files()
        self._mutex = ForkSafeLock()
        self._dropped: collections.deque[list[int]] = collections.deque()  # filled without the lock, by finalizers
        self._clear()

    def _clear(self) -> None:
        self.cache, self._page_count = Variables(self.backend.state, {}, None), 0
        self._free: list[int] = []  # the last is used first

    def _turn(self) -> Any:
        yield_while_held(self._mutex.lock)
        return self._mutex.lock

    def start(self) -> Sequence:
        return Sequence(self)

    def feed(self, feeds: Iterable[tuple[Sequence, Iterable[int]]], *, every: bool = False) -> list[Array]:
        """The logits of each sequence. If it fails or is interrupted, every sequence is as it was."""
        pairs = [(sequence, self._checked(tokens)) for sequence, tokens in feeds]
        sequences = [sequence for sequence, _ in pairs]
        if not all(isinstance(x, Sequence) and x._engine is self for x in sequences):
            raise InputError("a sequence must come from this model's `start`")
        if len(set(sequences)) < len(sequences):
            raise InputError("a sequence can be fed only once in one call")
        with self._turn():
            before = list(map(len, sequences))
            for length, (_, tokens) in zip(before, pairs, strict=True):
                if length + len(tokens) > self.context:
                    raise InputError(f"the context of {self.context} tokens is full: {length} and {len(tokens)} more")
            try:
                return self._feed(pairs, every)
            except BaseException:
                for sequence, length in zip(sequences, before, strict=True):
                    sequence._cut(length)
                raise

    def _checked(self, tokens: Iterable[int]) -> list[int]:
        try:
            numbers = list(map(operator.index, tokens))
        except TypeError:
            raise InputError("tokens must be a list of whole numbers, such as `encode` gives") from None
        if not numbers:
            raise InputError("there must be at least one token to feed")
        for token in (min(numbers), max(numbers)):
            if not 0 <= token < self.vocabulary:
                raise InputError(f"there is no token {token} in a vocabulary of {self.vocabulary}")
        return numbers

    def _feed(self, pairs: list[tuple[Sequence, list[int]]], every: bool) -> list[Array]:
        by_count = collections.defaultdict(list)
        for sequence, tokens in pairs:
            by_count[len(tokens)].append((sequence, tokens))
        results: dict[Sequence, Array] = {}
        for count, alike in by_count.items():
            together = max(_PIECE // count, 1)
            for i in range(0, len(alike), together):
                sequences, lists = zip(*alike[i : i + together], strict=True)
                results.update(zip(sequences, self._feed_alike(sequences, lists, every), strict=True))
        return [results[sequence] for sequence, _ in pairs]

    def _feed_alike(self, sequences: tuple[Sequence, ...], tokens: tuple[list[int], ...], every: bool) -> Array:
        count = len(tokens[0])
        logits = np.empty((len(sequences), count if every else 0, self.vocabulary), F32)
        for first in range(0, count, _PIECE):
            inputs = self.prepare(sequences, [x[first : first + _PIECE] for x in tokens])
            places = np.arange(inputs[0].size, dtype=I32).reshape(inputs[0].shape)
            wanted = places if every else places[:, -1:] if first + _PIECE >= count else places[:, :0]
            (result,) = self.backend.run([*inputs, wanted.flatten()], self.cache)
            if every:
                logits[:, first : first + _PIECE] = result.reshape(*places.shape, -1)
        return logits if every else result

    def prepare(self, sequences: Iterable[Sequence], tokens: list[list[int]]) -> list[Array]:
        """Appends the tokens, and gives the decoder's inputs for them, but for `wanted`."""
        sequences = list(sequences)
        starts = np.array(list(map(len, sequences)), I32)
        for sequence, own in zip(sequences, tokens, strict=True):
            sequence._extend(own)
        pages = np.zeros((len(sequences), max(len(x._pages) for x in sequences)), I32)
        for row, sequence in zip(pages, sequences, strict=True):
            row[: len(sequence._pages)] = sequence._pages
        return [np.array(tokens, I32), starts, pages]

    def _free_page(self) -> int:
        """The cache grows if it must."""
        while self._dropped:
            self._free += reversed(self._dropped.pop())
            if len(self._free) == self._page_count:
                self._clear()  # which gives back the memory of a long conversation
        if self._free:
            return self._free.pop()
        for variable in self.cache.each:
            variable.lengthen(self._page_count + 1)
        self._page_count += 1
        return self._page_count - 1
