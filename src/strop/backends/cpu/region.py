"""Generates the steps of one graph or subgraph."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TypeVar

from strop.backends.cpu import control
from strop.backends.cpu.chaining import Chainer
from strop.backends.cpu.chunks import chunk_counts
from strop.backends.cpu.frame import Frame
from strop.backends.cpu.kernels.kernel import Buffer
from strop.backends.cpu.launches import Launch, Launcher
from strop.ir import dims
from strop.ir.dims import Dim, Shape, Symbol
from strop.ir.graph import Graph, Node, Value
from strop.schedule.fusion import ALIASES, Fusion
from strop.schedule.memory import Slot, arrange, slots_for
from strop.schedule.places import Places, buffer_for

T = TypeVar("T")


@dataclass
class _Phase:
    """The launches up to a node that may bind symbols. Their sizes are all known when the phase begins."""

    launches: list[Launch] = field(default_factory=list)
    end: control.Site | None = None


def run_region(
    f: Frame, graph: Graph, sources: Sequence[Buffer], given: Sequence[Buffer | None], tail: Dim
) -> tuple[list[Buffer], Dim]:
    """Computes the graph's sinks into the `given` buffers, or into new ones in the arena, which is free from `tail` on.

    Gives the buffers of the sinks, and the new tail.
    """
    destinations = [buffer or buffer_for(value) for value, buffer in zip(graph.sinks, given, strict=True)]
    fusion = Fusion(graph, frugal=f.target.frugal)
    places = Places(graph, fusion, sources, destinations)
    owned = places.owned | {
        new: x.shape for x, new, old in zip(graph.sinks, destinations, given, strict=True) if not old
    }
    phases = _phases(f, fusion, places)

    steps = [step for phase in phases for step in (*phase.launches, phase.end) if step]
    for step in steps:
        if isinstance(step, control.Site):
            owned |= step.owned
            for buffer in step.placed_later:
                del owned[buffer]
    overwrites = [step.overwrites if isinstance(step, Launch) else {} for step in steps]
    planned = slots_for(list(owned), [*(step.buffers for step in steps), destinations], [*overwrites, {}])

    slots = {slot: dims.symbols(*owned[slot.buffers[0]]) for slot in planned}
    guards = {guard: dims.symbols(guard.dim, *guard.details) for guard in graph.guards}
    unbound = {symbol for node in graph.nodes for symbol in node.op.binds}
    for phase in phases:
        for guard in _take_known(guards, unbound):
            f.check(guard)
        ready = _take_known(slots, unbound)
        tail = _place(f, ready, owned, tail)
        scratch = f.largest([0, *(launch.scratch_bytes for launch in phase.launches)])
        if ready or scratch != 0:
            f.reserve(tail + scratch * f.threads)
        for launch, chunks in zip(phase.launches, chunk_counts(f, phase.launches), strict=True):
            f.launch(launch, chunks, tail)
        if phase.end:
            f.stop_if_failed()
            tail = phase.end.emit(tail, run_region)
            unbound.difference_update(phase.end.node.op.binds)
    return destinations, tail


def _take_known(waiting: dict[T, frozenset[Symbol]], unbound: set[Symbol]) -> list[T]:
    """Removes and returns the items whose symbols all have their values by now."""
    known = [item for item, symbols in waiting.items() if unbound.isdisjoint(symbols)]
    for item in known:
        del waiting[item]
    return known


def _phases(f: Frame, fusion: Fusion, places: Places) -> list[_Phase]:
    def buffer(value: Value) -> Buffer:
        while value not in places.of and isinstance(value.op, ALIASES):
            value = value.operands[0]
        assert value.data is not None or places.of[value].whole
        return places.of[value].buffer if value.data is None else f.assembly.constant(value)

    chainer = Chainer(fusion, f.target)
    launcher, phases = Launcher(f.assembly, places, chainer), [_Phase()]
    for step in chainer.order():
        if isinstance(step, Node):
            phases[-1].end = control.SITES[type(step.op)](
                f, step, list(map(buffer, step.inputs)), list(map(buffer, step.outputs))
            )
            phases.append(_Phase())
        else:
            phases[-1].launches += launcher.launches(step)
    phases[-1].launches += launcher.copies(None)
    return phases


def _place(f: Frame, slots: Sequence[Slot], shapes: dict[Buffer, Shape], tail: Dim) -> Dim:
    """Gives these slots their addresses, and returns the end of the highest."""
    ends: dict[Slot, Dim] = {}
    for slot in arrange(slots):
        f.check_size(shapes[slot.buffers[0]])
        offset = f.largest([ends[lower] for lower in slot.below] or [tail])
        ends[slot] = offset + slot.size
        f.addresses.update(dict.fromkeys(slot.buffers, f.arena + offset))
    covered = {lower for slot in slots for lower in slot.below}
    return f.largest([end for slot, end in ends.items() if slot not in covered] or [tail])
