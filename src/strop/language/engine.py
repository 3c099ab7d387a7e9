"""Runs a checkpoint's decoder on sequences of tokens, which share its weights."""

from __future__ import annotations

import collections
import operator
import os
import warnings
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np

from strop.errors import InputError, ModelError
from strop.ir.types import F32, I32, Array
from strop.language.architecture import Architecture, format_named
from strop.language.exported.caches import LONGEST, SEVERAL_IN_DOUBT, SHARED, OwnCaches
from strop.language.paging import SharedPages
from strop.runtime.threads import ForkSafeLock, yield_while_held
from strop.runtime.variables import Variables
from strop.session.devices import Placement
from strop.session.opening import Config, cache_folder, check_threads
from strop.session.options import Options

if TYPE_CHECKING:
    from strop.backends.cpu.targets import Target
    from strop.ir.graph import Graph
    from strop.language.checkpoint import Checkpoint
    from strop.runtime.cache.folder import Folder

_PIECE = 128  # tokens in one run. More would no longer leave the activations in the cache
_SAME_LOGITS = 1e-3  # of their spread


def graph_of(checkpoint: Checkpoint, quantize: str | None = None) -> Graph:
    if checkpoint.export:
        from strop.language.exported import graph

        if quantize is not None:
            raise InputError("an exported model cannot be quantized as it is loaded: use `strop quantize`")
        return graph.decoder(checkpoint.export)

    from strop.language import quantizing
    from strop.language.decoder import decoder

    assert isinstance(checkpoint.architecture, Architecture)
    weights = checkpoint.weights()
    if format_ := format_named(quantize):
        weights = quantizing.quantized(weights, format_)
    return decoder(checkpoint.architecture, weights)


@dataclass(frozen=True, kw_only=True)
class _DecoderOptions(Options):
    checkpoint: Checkpoint
    quantize: str | None

    @property
    def key(self) -> object:
        export, architecture = self.checkpoint.export, self.checkpoint.architecture
        model = export.key if export else replace(architecture, context=0)
        return repr(model), self.quantize

    def graph(self, source: object) -> Graph:
        return graph_of(self.checkpoint, self.quantize)


def warm(checkpoint: Checkpoint, targets: Iterable[Target], folder: Folder, quantize: str | None = None) -> None:
    from strop.session import warming

    options = _DecoderOptions(checkpoint=checkpoint, quantize=format_named(quantize))
    warming.warm(checkpoint.file, options, targets, folder)


class Caches(Protocol):
    """Where the sequences' keys and values are kept. A `cache` is whatever `start` gave."""

    piece: int  # the most tokens of a run
    together: int  # the most sequences of a run

    def start(self, owner: object) -> Any:
        """An empty cache, which is needed for as long as its owner lives."""

    def cut(self, cache: Any, held: int, count: int) -> int:
        """Of the tokens that it holds, keeps the first `count`, or fewer if it must. Gives their number."""

    def prepare(self, caches: list[Any], starts: list[int], tokens: list[list[int]]) -> tuple[list[Array], Variables]:
        """Makes room for the tokens. Gives the decoder's inputs, but for `wanted`, and its variables."""


class Sequence:
    """The tokens that have been fed so far, with their keys and values."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._tokens: list[int] = []
        self._cache = engine.caches.start(self)
        self._held = 0  # how many tokens the cache has. One that cannot be shortened is emptied, and fed again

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
        del self._tokens[count:]
        self._held = self._engine.caches.cut(self._cache, self._held, min(count, self._held))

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
        device: str = "cpu",
        precision: str = "float32",
    ) -> None:
        placement = Placement.of(device, precision, backend)
        check_threads(threads)
        options = _DecoderOptions(checkpoint=checkpoint, quantize=format_named(quantize))
        config = Config(
            checkpoint.file, options, backend == "native", threads and int(threads), cache_folder(cache), placement
        )
        try:
            self.backend, self.from_cache = config.open(exclusive=True)
        finally:
            config.release_files()
        if checkpoint.export and LONGEST in self.backend.metadata:
            checkpoint.export.limit_context(int(self.backend.metadata[LONGEST]))
        self.vocabulary, self.context = checkpoint.architecture.vocabulary, checkpoint.architecture.context
        self._mutex = ForkSafeLock()
        shares_pages = not checkpoint.export or SHARED in self.backend.metadata
        self.caches: Caches = (SharedPages if shares_pages else OwnCaches)(self.backend, _PIECE)
        if (shape := self.backend.outputs[0].shape) and shape[-1] != self.vocabulary:
            raise ModelError(
                f"{checkpoint.file.name}: it gives {shape[-1]} logits, but vocab_size is {self.vocabulary}"
            )
        if SEVERAL_IN_DOUBT in self.backend.metadata and not self._takes_several_tokens():
            self.caches.piece = 1
        if self.caches.piece == 1:
            advice = "which is slow. Export it again, for any number of new tokens and with the logits of all"
            warnings.warn(f"{checkpoint.file.name} takes a prompt one token at a time, {advice}", stacklevel=3)

    def _takes_several_tokens(self) -> bool:
        """Whether tokens that are fed together, after a past, get the logits that they get one at a time."""
        first, *rest = np.linspace(self.vocabulary // 5, self.vocabulary - 1, min(4, self.context), dtype=int).tolist()
        sequence = self.start()
        try:
            sequence.feed([first])
            together = sequence.feed(rest, every=True)
        except InputError:  # a shape holds only for one token
            return False
        sequence.rewind(1)
        apart = np.array([sequence.feed([token]) for token in rest])
        return bool(np.abs(together - apart).max() <= _SAME_LOGITS * apart.std())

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
            if lost := sequence._tokens[sequence._held :]:
                self._feed_alike((sequence,), (lost,), every=False)
            sequence._tokens += tokens
            by_count[len(tokens)].append((sequence, tokens))
        results: dict[Sequence, Array] = {}
        for count, alike in by_count.items():
            together = max(self.caches.together // count, 1)
            for i in range(0, len(alike), together):
                sequences, lists = zip(*alike[i : i + together], strict=True)
                results.update(zip(sequences, self._feed_alike(sequences, lists, every), strict=True))
        return [results[sequence] for sequence, _ in pairs]

    def _feed_alike(self, sequences: tuple[Sequence, ...], tokens: tuple[list[int], ...], every: bool) -> Array:
        count, piece = len(tokens[0]), self.caches.piece
        logits = np.empty((len(sequences), count if every else 0, self.vocabulary), F32)
        for first in range(0, count, piece):
            inputs, variables = self.prepare(sequences, [x[first : first + piece] for x in tokens])
            places = np.arange(inputs[0].size, dtype=I32).reshape(inputs[0].shape)
            wanted = places if every else places[:, -1:] if first + piece >= count else places[:, :0]
            (result,) = self.backend.run([*inputs, wanted.flatten()], variables)
            if every:
                logits[:, first : first + piece] = result.reshape(*places.shape, -1)
        return logits if every else result

    def prepare(self, sequences: Iterable[Sequence], tokens: list[list[int]]) -> tuple[list[Array], Variables]:
        """As `Caches.prepare`. The tokens count as held from now on, so that a failed run is cut off."""
        sequences = list(sequences)
        starts = [sequence._held for sequence in sequences]
        for sequence, own in zip(sequences, tokens, strict=True):
            sequence._held += len(own)
        return self.caches.prepare([sequence._cache for sequence in sequences], starts, tokens)
