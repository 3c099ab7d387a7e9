"""Turns chunks of items into results. This is all that runs on a Ray worker."""

import time
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from strop.batch.chunks import ROW, SOURCE, Chunk, Failure, Results, taken
from strop.batch.columns import Column
from strop.batch.decoding import Decoder
from strop.batch.model import Plan, rows_for
from strop.errors import InputError, StropError
from strop.ir.types import OBJECT, Array, show_shape
from strop.session import Session

_WINDOW_BYTES = 32 << 20  # of decoded items, among which those of one shape find each other
_SECONDS = 0.5  # between reports of progress

Feeds = dict[str, Array]
Outcome = list[Any] | str  # a value for each output, or what went wrong


@dataclass(frozen=True)
class Worker:
    session: Session
    decoder: Decoder
    plan: Plan
    columns: tuple[Column, ...]
    schema: pa.Schema
    batch_size: int | None

    def process(self, chunk: Chunk) -> Iterator[Results]:
        """The results in the order of the items, a few at a time."""
        ready: list[Outcome] = []
        start, since, failures = 0, time.monotonic(), chunk.failures
        for outcome in self._outcomes(chunk):
            ready.append(outcome)
            if time.monotonic() - since > _SECONDS:
                yield self._results(chunk, start, ready, failures)
                start, since, ready, failures = start + len(ready), time.monotonic(), [], []
        if ready or failures:
            yield self._results(chunk, start, ready, failures)

    def _results(self, chunk: Chunk, start: int, outcomes: list[Outcome], failures: list[Failure]) -> Results:
        table, failures = chunk.table.slice(start, len(outcomes)), list(failures)
        good = {at: outcome for at, outcome in enumerate(outcomes) if not isinstance(outcome, str)}
        for at, outcome in enumerate(outcomes):
            if isinstance(outcome, str):
                row = table[ROW][at].as_py() if ROW in table.schema.names else None
                failures.append(Failure(table[SOURCE][at].as_py(), row, outcome))
        table = taken(table, list(good))
        outputs = [column.joined([row[at] for row in good.values()]) for at, column in enumerate(self.columns)]
        digests = {name: chunk.digests[name] for name in table[SOURCE].unique().to_pylist()}
        return Results(pa.table([*table.columns, *outputs], schema=self.schema), digests, failures)

    def _outcomes(self, chunk: Chunk) -> Iterator[Outcome]:
        window: list[Feeds | str] = []
        size = 0
        for item in chunk.items:
            try:
                window.append(feeds := self._as_row(self.decoder.feeds(item)))
                size += sum(array.nbytes for array in feeds.values())
            except (StropError, MemoryError) as error:
                window.append(_said(error))
            if size > _WINDOW_BYTES:
                yield from self._window(window)
                window, size = [], 0
        yield from self._window(window)

    def _as_row(self, feeds: Feeds) -> Feeds:
        """With every batch axis of size 1."""
        for spec in self.session.inputs:
            if (axis := self.plan.inputs.get(spec.name)) is not None:
                array, rank = feeds[spec.name], len(spec.shape or ())
                if array.ndim == rank - 1:
                    feeds[spec.name] = np.expand_dims(array, axis)
                elif array.ndim != rank or array.shape[axis] != 1:
                    raise InputError(f"{show_shape(array.shape)} is not the shape of one item for the input {spec}")
        return feeds

    def _window(self, window: list[Feeds | str]) -> Iterator[Outcome]:
        alike: dict[Hashable, dict[int, Feeds]] = {}
        groups = {
            at: alike.setdefault(self._kind(feeds), {}) for at, feeds in enumerate(window) if not isinstance(feeds, str)
        }
        for at, group in groups.items():
            group[at] = window[at]  # type: ignore[assignment]
        outcomes: dict[int, Outcome] = {at: error for at, error in enumerate(window) if isinstance(error, str)}
        for at in range(len(window)):
            if at not in outcomes:
                group = groups[at]
                batch = list(group)[: self._most(group[at])]
                outcomes.update(zip(batch, self._tried([group.pop(member) for member in batch]), strict=True))
            yield outcomes.pop(at)

    def _kind(self, feeds: Feeds) -> Hashable:
        """Items can share a run if they have the same shapes, and the same values where there is no batch axis."""
        return tuple(
            (x.dtype, x.shape, name in self.plan.inputs or (repr(x.tolist()) if x.dtype == OBJECT else x.tobytes()))
            for name, x in feeds.items()
        )

    def _most(self, feeds: Feeds) -> int:
        return 1 if self.plan.why_alone else self.plan.size or self.batch_size or rows_for(feeds)

    def _tried(self, batch: list[Feeds]) -> Sequence[Outcome]:
        """A batch that fails is halved, until the item at fault is alone."""
        try:
            return self._run(batch)
        except (StropError, MemoryError) as error:
            if len(batch) == 1:
                return [_said(error)]
        return [*self._tried(batch[: len(batch) // 2]), *self._tried(batch[len(batch) // 2 :])]

    def _run(self, batch: list[Feeds]) -> list[list[Any]]:
        filled = batch + batch[-1:] * ((self.plan.size or 0) - len(batch))
        feeds = dict(batch[0])
        if len(filled) > 1:
            feeds |= {name: np.concatenate([x[name] for x in filled], axis) for name, axis in self.plan.inputs.items()}
        self.session.reset()
        outputs = self.session.run(feeds)
        values = [column.split(outputs[column.spec.name], len(batch)) for column in self.columns]
        return [[column[row] for column in values] for row in range(len(batch))]


def _said(error: Exception) -> str:
    return str(error) if isinstance(error, StropError) else "there is not enough memory"
