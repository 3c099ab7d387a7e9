"""Turns chunks of items into results. This is all that runs on a Ray worker."""

import itertools
import time
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from strop.batch.chunks import SOURCE, Chunk, Failure, Item, Results, taken
from strop.batch.columns import Column
from strop.batch.decoding import Decoder
from strop.batch.model import Plan, rows_for
from strop.errors import InputError, StropError
from strop.inputs.streaming import run_windows
from strop.ir.spec import Spec
from strop.ir.types import OBJECT, Array, show_shape
from strop.session import Session

_POOL_BYTES = 32 << 20  # of decoded items, among which those of one shape find each other
_SECONDS = 0.5  # between reports of progress

Feeds = dict[str, Array]
Outcome = list[Any] | str  # a value for each output, or what went wrong


@dataclass(frozen=True)
class Method:
    """How items become rows."""

    decoder: Decoder
    plan: Plan
    columns: tuple[Column, ...]
    schema: pa.Schema
    batch_size: int | None
    carries: dict[str, Spec] | None  # None unless sounds are cut into windows


@dataclass(frozen=True)
class Worker:
    session: Session
    method: Method

    def process(self, chunk: Chunk) -> Iterator[Results]:
        """The results in the order of the items, a few at a time."""
        ready: list[Outcome] = []
        start, since, failures = 0, time.monotonic(), chunk.failures
        for outcome in self._batched(chunk) if self.method.carries is None else map(self._streamed, chunk.items):
            ready.append(outcome)
            if time.monotonic() - since > _SECONDS:
                yield self._results(chunk, start, ready, failures)
                start, since, ready, failures = start + len(ready), time.monotonic(), [], []
        if ready or failures:
            yield self._results(chunk, start, ready, failures)

    def _results(self, chunk: Chunk, start: int, outcomes: list[Outcome], failures: list[Failure]) -> Results:
        table, failures = chunk.table.slice(start, len(outcomes)), list(failures)
        good = {at: outcome for at, outcome in enumerate(outcomes) if not isinstance(outcome, str)}
        failures += [chunk.failure(at, x) for at, x in enumerate(outcomes, start) if isinstance(x, str)]
        table = taken(table, list(good))
        outputs = [column.joined([row[at] for row in good.values()]) for at, column in enumerate(self.method.columns)]
        digests = {name: chunk.digests[name] for name in table[SOURCE].unique().to_pylist()}
        return Results(pa.table([*table.columns, *outputs], schema=self.method.schema), digests, failures)

    def _streamed(self, item: Item) -> Outcome:
        try:
            self.session.reset()
            outputs = run_windows(self.session, self.method.decoder.feeds(item), self.method.carries or {})
            return self._rows(outputs, 1)[0]
        except (StropError, MemoryError) as error:
            return _said(error)

    def _batched(self, chunk: Chunk) -> Iterator[Outcome]:
        pool: list[Feeds | str] = []
        size = 0
        for item in chunk.items:
            try:
                pool.append(feeds := self._as_row(self.method.decoder.arrays(item)))
                size += sum(array.nbytes for array in feeds.values())
            except (StropError, MemoryError) as error:
                pool.append(_said(error))
            if size > _POOL_BYTES:
                yield from self._pooled(pool)
                pool, size = [], 0
        yield from self._pooled(pool)

    def _as_row(self, feeds: Feeds) -> Feeds:
        """With every batch axis of size 1."""
        for spec in self.session.inputs:
            if (axis := self.method.plan.inputs.get(spec.name)) is not None:
                array, rank = feeds[spec.name], len(spec.shape or ())
                if array.ndim == rank - 1:
                    feeds[spec.name] = np.expand_dims(array, axis)
                elif array.ndim != rank or array.shape[axis] != 1:
                    raise InputError(f"{show_shape(array.shape)} is not the shape of one item for the input {spec}")
        return feeds

    def _pooled(self, pool: list[Feeds | str]) -> Iterator[Outcome]:
        """When an item's turn comes, it takes the next ones of its kind along."""
        kinds: dict[Hashable, dict[int, Feeds]] = {}
        alike: dict[int, dict[int, Feeds]] = {}
        outcomes: dict[int, Outcome] = {}
        for at, item in enumerate(pool):
            if isinstance(item, str):
                outcomes[at] = item
            else:
                alike[at] = kinds.setdefault(self._kind(item), {})
                alike[at][at] = item
        for at in range(len(pool)):
            if at not in outcomes:
                batch = list(itertools.islice(alike[at], self._most(alike[at][at])))
                outcomes.update(zip(batch, self._tried(list(map(alike[at].pop, batch))), strict=True))
            yield outcomes.pop(at)

    def _kind(self, feeds: Feeds) -> Hashable:
        """Items can share a run if they have the same shapes, and the same values where there is no batch axis."""
        return tuple(
            (name, x.dtype, x.shape, name in self.method.plan.inputs or _content(x)) for name, x in feeds.items()
        )

    def _most(self, feeds: Feeds) -> int:
        return 1 if self.method.plan.why_alone else self.method.plan.size or self.method.batch_size or rows_for(feeds)

    def _tried(self, batch: list[Feeds]) -> Sequence[Outcome]:
        """A batch that fails is halved, until the item at fault is alone."""
        try:
            return self._run(batch)
        except (StropError, MemoryError) as error:
            if len(batch) == 1:
                return [_said(error)]
        return [*self._tried(batch[: len(batch) // 2]), *self._tried(batch[len(batch) // 2 :])]

    def _run(self, batch: list[Feeds]) -> list[list[Any]]:
        plan, feeds = self.method.plan, dict(batch[0])
        filled = batch + batch[-1:] * ((plan.size or 0) - len(batch))
        if len(filled) > 1:
            feeds |= {name: np.concatenate([x[name] for x in filled], axis) for name, axis in plan.inputs.items()}
        self.session.reset()
        return self._rows(self.session.run(feeds), len(batch))

    def _rows(self, outputs: dict[str, Array], count: int) -> list[list[Any]]:
        values = [column.split(outputs[column.spec.name], count) for column in self.method.columns]
        return [[column[row] for column in values] for row in range(count)]


def _content(array: Array) -> Hashable:
    return repr(array.tolist()) if array.dtype == OBJECT else array.tobytes()


def _said(error: Exception) -> str:
    return str(error) if isinstance(error, StropError) else "there is not enough memory"
