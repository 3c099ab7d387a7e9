"""The weight store. It keeps each packed weight once, by its content, and programs refer to it.

The store is made of segments. A compilation adds one, with the weights that the model's earlier segments lack. So a
weight that several layers, shapes or signatures use in one layout is held once, in memory and in the cache.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from strop.files.contents import hasher
from strop.ir.records import record
from strop.ir.types import I64, U8, Array
from strop.runtime.memory import ALIGNMENT, address_of, aligned
from strop.runtime.system import discard_pages


class Pending(NamedTuple):
    """A weight that is still to be packed: contiguous `pieces` of `size` bytes in all, made from the `sources`."""

    size: int
    pieces: Callable[[], Iterator[Array]]
    sources: tuple[Array, ...]


@dataclass(eq=False)
class Segment:
    """Its bytes never change. `offsets` says where the weight with each digest starts."""

    name: str
    data: Array
    offsets: dict[bytes, int]

    def __reduce__(self) -> tuple[Any, ...]:
        return _realigned, (self.name, self.data, self.offsets)


def _realigned(name: str, data: Array, offsets: dict[bytes, int]) -> Segment:
    (copy := aligned(data.size))[:] = data
    return Segment(name, copy, offsets)


@record
class Weights:
    """Those of one program, each as the number of a segment and an offset in it.

    Generated code gets a table, in which each entry is the distance from the table to a weight.
    """

    segments: tuple[Segment, ...]
    places: tuple[tuple[int, int], ...]

    @property
    def size(self) -> int:
        return sum(segment.data.size for segment in self.segments)

    def table(self) -> Array:
        """For the segments where they lie now."""
        table, starts = np.empty(len(self.places), I64), [address_of(segment.data) for segment in self.segments]
        table[:] = [starts[segment] + offset - address_of(table) for segment, offset in self.places]
        return table

    def joined(self) -> Array:
        """The table and the segments as one block, which works at any aligned address."""
        starts = np.cumsum([_padded(8 * len(self.places)), *(segment.data.size for segment in self.segments)])
        block = aligned(int(starts[-1]))
        block[: 8 * len(self.places)].view(I64)[:] = [starts[segment] + offset for segment, offset in self.places]
        for segment, start in zip(self.segments, starts, strict=False):
            block[start : start + segment.data.size] = segment.data
        return block


class WeightStore:
    """`expendable` is memory that nothing needs but the packing. Each part of it is given back once it is packed."""

    def __init__(self, segments: Iterable[Segment] = (), expendable: Sequence[memoryview] = ()) -> None:
        self._known = {digest: segment for segment in segments for digest in segment.offsets}
        self._expendable = [np.frombuffer(memory, U8) for memory in expendable]

    def add(self, weights: Sequence[Pending]) -> Weights:
        spent = self._spent_after(weights)
        block = aligned(sum(_padded(weight.size) for weight in weights))  # only the pages that are written count
        new, end, found = Segment("", block, {}), 0, []
        for number, weight in enumerate(weights):
            for start, stop in spent.get(number - 1, ()):
                discard_pages(start, stop)
            digest = _write(weight, block[end : end + weight.size])
            if self._known.setdefault(digest, new) is new and digest not in new.offsets:
                new.offsets[digest] = end
                end += _padded(weight.size)
            found.append((self._known[digest], self._known[digest].offsets[digest]))
        discard_pages(address_of(block) + end, address_of(block) + block.size)
        new.name, new.data = hasher(b"".join(new.offsets)).hexdigest()[:32], block[:end]
        numbers = {segment: i for i, segment in enumerate(dict.fromkeys(segment for segment, _ in found))}
        return Weights(tuple(numbers), tuple((numbers[segment], offset) for segment, offset in found))

    def _spent_after(self, weights: Sequence[Pending]) -> dict[int, list[tuple[int, int]]]:
        """The ranges of addresses that each weight is the last to read. Those that none reads come after −1."""
        spent: dict[int, list[tuple[int, int]]] = {}
        if not self._expendable:
            return spent
        reads = sorted((*_bounds(x), number) for number, weight in enumerate(weights) for x in weight.sources if x.size)
        for low, high in map(_bounds, self._expendable):
            start, stop, last = low, low, -1  # a run of reads that overlap
            for begin, end, number in (*(read for read in reads if low <= read[0] < high), (high, high, -1)):
                if begin >= stop:
                    spent.setdefault(last, []).append((start, stop))
                    spent.setdefault(-1, []).append((stop, begin))
                    start, last = begin, -1
                stop, last = max(stop, end), max(last, number)
        return spent


def _write(weight: Pending, room: Array) -> bytes:
    """Gives the digest of what was written."""
    digest, done = hasher(), 0
    for piece in weight.pieces():
        data = piece.reshape(-1).view(U8)
        room[done : done + data.size] = data
        digest.update(data.data)
        done += data.size
    assert done == weight.size
    return bytes(digest.digest())


def _bounds(array: Array) -> tuple[int, int]:
    """The addresses of its first byte and after its last."""
    reaches = [(size - 1) * stride for size, stride in zip(array.shape, array.strides, strict=True)]
    start = address_of(array)
    return start + sum(min(x, 0) for x in reaches), start + sum(max(x, 0) for x in reaches) + array.itemsize


def _padded(size: int) -> int:
    return size + -size % ALIGNMENT
