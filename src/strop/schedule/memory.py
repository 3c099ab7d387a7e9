"""The memory plan: buffers that are never live together share the same part of the arena.

The plan is made once, for typical sizes, and kept only as an order: which buffers lie below which. Offsets follow
from that order for any sizes, so one plan serves every shape.
"""

from __future__ import annotations

import heapq
import random
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from strop.ir import dims
from strop.ir.dims import Dim
from strop.runtime.memory import ALIGNMENT
from strop.schedule.buffers import Buffer

_MOST_PLACINGS = 4000
_MOST_LIVE = 256  # fitting slots among their neighbours takes time with the square of this


@dataclass(eq=False)
class Slot:
    """Room for one buffer, or for several that overwrite each other in turn, from step `first` to step `last`."""

    buffers: list[Buffer]
    size: Dim
    first: int
    last: int
    below: list[Slot] = field(default_factory=list)


def slots_for(
    owned: Sequence[Buffer], uses: Sequence[Sequence[Buffer]], overwrites: Sequence[Mapping[Buffer, Sequence[Buffer]]]
) -> list[Slot]:
    """`uses` has the buffers of each step, and `overwrites` those that each of its results may replace."""
    last = {buffer: step for step, buffers in enumerate(uses) for buffer in buffers}
    waiting, slots = set(owned), dict[Buffer, Slot]()
    for step, buffers in enumerate(uses):
        for buffer in buffers:
            if buffer not in waiting:
                continue
            waiting.remove(buffer)
            spent = (slots[old] for old in overwrites[step].get(buffer, ()) if old in slots and old.size == buffer.size)
            slot = next((slot for slot in spent if slot.last == step), None) or Slot(
                [], dims.round_up(buffer.size, ALIGNMENT), step, step
            )
            slot.buffers.append(buffer)
            slot.last, slots[buffer] = last[buffer], slot
    return list(dict.fromkeys(slots.values()))


def arrange(slots: Sequence[Slot]) -> list[Slot]:
    """Fills in what lies below each slot, and gives them from the bottom up.

    The largest choose first. While that leaves gaps, the slot that ended highest chooses earlier in another try.
    """
    sizes = {slot: max(dims.typical(slot.size), 1) for slot in slots}
    neighbours: dict[Slot, list[Slot]] = defaultdict(list)
    live: list[Slot] = []
    least = 0
    for slot in sorted(slots, key=lambda slot: slot.first):
        live = [other for other in live if other.last >= slot.first]
        if len(live) > _MOST_LIVE:
            return _stacked(slots)
        for other in live:
            neighbours[slot].append(other)
            neighbours[other].append(slot)
        live.append(slot)
        least = max(least, sum(sizes[other] for other in live))

    order, tries = sorted(slots, key=lambda slot: -sizes[slot]), list[tuple[int, dict[Slot, int]]]()
    chance = random.Random(0)
    while order and (not tries or (tries[-1][0] > least * 1.02 and len(tries) * len(order) < _MOST_PLACINGS)):
        offsets = _first_fit(order, sizes, neighbours)
        top, position = max((offsets[slot] + sizes[slot], i) for i, slot in enumerate(order))
        tries.append((top, offsets))
        order.insert(chance.randint(0, position), order.pop(position))
    _, offsets = min(tries, key=lambda attempt: attempt[0], default=(0, {}))
    upwards = sorted(slots, key=offsets.__getitem__)
    rank, beneath = {slot: i for i, slot in enumerate(upwards)}, dict[Slot, int]()  # as sets of bits
    for slot in upwards:
        beneath[slot] = 0
        for other in sorted(neighbours[slot], key=rank.__getitem__, reverse=True):
            if rank[other] < rank[slot] and not beneath[slot] >> rank[other] & 1:  # not yet below by way of another
                slot.below.append(other)
                beneath[slot] |= beneath[other] | 1 << rank[other]
    return upwards


def _stacked(slots: Sequence[Slot]) -> list[Slot]:
    """A rougher plan: slots of one size take turns in the same room, and the rooms lie one on another."""
    rooms: list[Slot] = []
    by_end: dict[Dim, list[tuple[int, int]]] = defaultdict(list)  # for each size, a heap of its rooms
    for slot in sorted(slots, key=lambda slot: slot.first):
        alike = by_end[slot.size]
        number = heapq.heappop(alike)[1] if alike and alike[0][0] < slot.first else len(rooms)
        if number == len(rooms):
            rooms.append(Slot([], slot.size, slot.first, slot.last, rooms[-1:]))
        rooms[number].buffers += slot.buffers
        heapq.heappush(alike, (slot.last, number))
    return rooms


def _first_fit(
    order: Sequence[Slot], sizes: Mapping[Slot, int], neighbours: Mapping[Slot, list[Slot]]
) -> dict[Slot, int]:
    spans: dict[Slot, tuple[int, int]] = {}
    for slot in order:
        offset, size = 0, sizes[slot]
        for start, stop in sorted([spans[other] for other in neighbours[slot] if other in spans]):
            if start >= offset + size:
                break
            if stop > offset:
                offset = stop
        spans[slot] = offset, offset + size
    return {slot: start for slot, (start, _) in spans.items()}
