"""Makes the schedule of a graph: fuses it, places its tensors, describes its kernels and plans its memory."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Protocol, TypeVar

from strop.ir import dims
from strop.ir.dims import Dim, Symbol
from strop.ir.graph import Graph, Node, Value
from strop.ops.control import If, Loop
from strop.ops.foreign import Callback
from strop.ops.indexing import ScatterND
from strop.ops.movement import Concat
from strop.passes.subnormals import keeping_subnormals
from strop.schedule.buffers import Buffer, Place
from strop.schedule.fusion import Fusion, Group, Pipeline, unaliased
from strop.schedule.kernels import COPIES, SMALL_COPY, Describer
from strop.schedule.memory import arrange, slots_for
from strop.schedule.overwriting import overwritable_slots
from strop.schedule.places import Places
from strop.schedule.steps import Branch, Carried, Carry, Checkpoint, Control, Launch, Phase, Region, Repeat
from strop.schedule.updates import appended_parts, last_overwrites, may_overwrite, scatters_between

T = TypeVar("T")

_MOST_COPIES = 64  # in one kernel, since a very long function compiles slowly


class Pipelining(Protocol):
    """A back end's choice of the groups that run better together."""

    def order(self) -> Sequence[Group | Node | Pipeline]: ...

    def obstacle(self, group: Group) -> str | None:
        """Why the group's result was not passed on within a pipeline."""


def plan(
    graph: Graph,
    given: Collection[int],
    pipelining: Callable[[Fusion], Pipelining],
    *,
    frugal: bool,
    commits: bool = False,
) -> Region:
    """`given` has the numbers of the outputs for which the caller brings memory. `frugal` puts memory before speed.

    A back end that `commits` heeds `Launch.commits`, and so may have variables overwritten at the end of a run.
    """
    variables = {len(graph.results) + i: len(graph.parameters) + i for i in range(len(graph.variables))}
    return _RegionPlanner(
        _Planner(graph, pipelining, frugal), graph, given, variables, is_state=True, commits=commits
    ).region()


class _Planner:
    """What all the regions of a graph share."""

    def __init__(self, graph: Graph, pipelining: Callable[[Fusion], Pipelining], frugal: bool) -> None:
        self.pipelining, self.frugal, self.keeping_subnormals = pipelining, frugal, keeping_subnormals(graph)
        self.constant = functools.cache(Buffer.of)
        self.overwritable_slots = functools.cache(overwritable_slots)


class _RegionPlanner:
    """`successors` maps a sink to the source whose next value it is. State must outlast a run that fails."""

    def __init__(
        self,
        planner: _Planner,
        graph: Graph,
        given: Collection[int],
        successors: Mapping[int, int],
        *,
        is_state: bool = False,
        commits: bool = False,
    ) -> None:
        self._planner, self._graph, self._is_state = planner, graph, is_state
        self._sources, self._sinks = list(map(Buffer.of, graph.sources)), list(map(_room_for, graph.sinks))
        chains = {i: scatters_between(graph.sources[j], graph.sinks[i]) for i, j in successors.items()}
        dense = [x for chain in chains.values() for scatter in chain or () for x in scatter.inputs[1:]]
        self._fusion = Fusion(graph, frugal=planner.frugal, dense=dense)
        self._pipelining = planner.pipelining(self._fusion)
        self._order = self._pipelining.order()
        times = {part: time for time, step in enumerate(self._order) for part in _parts(step)}
        self._updates: dict[Node, Buffer] = {}
        self._grown: dict[Buffer, Dim] = {}
        pairs = [(graph.sources[j], graph.sinks[i]) for i, j in successors.items() if commits]
        overwritten = last_overwrites(graph, self._fusion, self._order, pairs) if pairs else {}
        self._commit_time = min((times[group] for group in overwritten.values()), default=None)
        for i, j in successors.items():
            old, new, chain = graph.sources[j], graph.sinks[i], chains[i]
            if old in overwritten:
                self._sinks[i] = self._updates[overwritten[old].node] = self._sources[j]
            elif chain is not None and all(may_overwrite(node, graph, self._fusion, times) for node in chain):
                self._sinks[i] = self._sources[j]
                self._updates.update(dict.fromkeys(chain, self._sources[j]))
            elif is_state and new.shape != old.shape:
                self._grown[self._sources[j]] = self._sinks[i].size
                if (joined := unaliased(new)).node and appended_parts(old, joined):
                    self._sinks[i] = self._updates[joined.node] = self._sources[j]
        self._places = Places(graph, self._fusion, self._sources, self._sinks, self._updates)
        not_owned = {*self._sources, *(self._sinks[i] for i in given)}
        self._owned = dict.fromkeys([*self._places.owned, *(x for x in self._sinks if x not in not_owned)])

    def region(self) -> Region:
        phases, committed = [Phase()], None
        for time, step in enumerate(self._order):
            if time == self._commit_time:
                committed = len(phases[-1].steps)
            if isinstance(step, Node):
                phases[-1].end = self._control(step)
                phases.append(Phase())
            else:
                phases[-1].steps += self._steps(step)
        phases[-1].steps += self._copies(None)
        for launch in phases[-1].steps[committed:] if committed is not None else ():
            assert isinstance(launch, Launch)
            launch.commits = True
        self._plan_memory(phases)
        return Region(self._sources, self._sinks, phases)

    def _plan_memory(self, phases: Sequence[Phase]) -> None:
        steps = [step for phase in phases for step in (*phase.steps, phase.end) if step]
        journals = [step.journal for step in steps if isinstance(step, Checkpoint)]
        uses = [*(step.buffers for step in steps), [*self._sinks, *journals]]
        overwrites = [*(step.overwrites if isinstance(step, Launch) else {} for step in steps), {}]
        planned = slots_for([*self._owned, *journals], uses, overwrites)
        slots = {slot: dims.symbols(*slot.buffers[0].shape, slot.size) for slot in planned}
        guards = {guard: dims.symbols(guard.dim, *guard.details) for guard in self._graph.guards}
        grown = {buffer: dims.symbols(size) for buffer, size in self._grown.items()}
        unbound = {symbol for node in self._graph.nodes for symbol in node.op.binds}
        for phase in phases:
            phase.guards, phase.slots = _take_known(guards, unbound), arrange(_take_known(slots, unbound))
            phase.grown = {buffer: self._grown[buffer] for buffer in _take_known(grown, unbound)}
            if phase.end:
                unbound.difference_update(phase.end.node.op.binds)

    def _buffer(self, value: Value) -> Buffer:
        """Of a value that is known to be dense."""
        while value not in self._places.of and value.data is None:
            (value,) = value.operands
        if value.data is not None:
            return self._planner.constant(value)
        assert self._places.of[value].layout.is_dense
        return self._places.of[value].buffer

    def _steps(self, step: Group | Pipeline) -> Iterator[Launch | Checkpoint]:
        groups = [step] if isinstance(step, Group) else step.groups
        last = groups[-1]
        if isinstance(step, Group):
            yield from self._copies(step)
        if isinstance(last.node.op, Concat) or last.result.size == 0:
            return
        if self._is_state and isinstance(last.node.op, ScatterND) and last.node in self._updates:
            yield Checkpoint(last.node, self._updates[last.node], self._buffer(last.node.inputs[1]))
        describer = Describer(self._places.of, self._planner.constant)
        for group in groups:
            describer.add_group(group, stored=group is last)
        form = None if isinstance(step, Group) else step.form
        yield self._launch(describer, form, last.result, self._why_stored(last))

    def _copies(self, group: Group | None) -> Iterator[Launch]:
        pieces = [(value, place) for value, place in self._places.copies[group] if value.size != 0]
        small = [piece for piece in pieces if dims.at_least(SMALL_COPY, piece[0].size)]
        batches: list[list[tuple[Value, Place]]] = [
            *(small[i : i + _MOST_COPIES] for i in range(0, len(small), _MOST_COPIES)),
            *([piece] for piece in pieces if not dims.at_least(SMALL_COPY, piece[0].size)),
        ]
        for batch in batches:
            describer = Describer(self._places.of, self._planner.constant)
            for value, place in batch:
                describer.add_copy(value, place)
            launch = self._launch(describer, COPIES, batch[0][0], "it is a copy into an output or a concatenation")
            if group:
                launch.nodes[-1] = group.node  # it is no term, but a profile names it
            yield launch

    def _launch(self, describer: Describer, form: Hashable, result: Value, why_stored: str) -> Launch:
        spec, buffers = describer.spec(form, self._planner.keeping_subnormals), list(describer.buffers)
        overwrites = {}
        if slots := self._planner.overwritable_slots(spec):
            overwrites[self._places.of[result].buffer] = [buffers[slot] for slot in slots]
        return Launch(spec, buffers, describer.nodes, describer.starts, result.type, why_stored, overwrites)

    def _why_stored(self, group: Group) -> str:
        """Why the group's result goes to memory, and not straight into the next kernel."""
        readers = self._fusion.readers[group.result]
        if group.result in self._fusion.dense:
            return "it is an output, or a branch, loop or size needs it"
        if len(readers) != 1:
            return f"{len(readers)} kernels read it"
        (reader,) = readers
        op = (reader.node if isinstance(reader, Group) else reader).op
        if isinstance(op, Concat):
            return "it is written into its place in a concatenation"
        return self._pipelining.obstacle(group) or f"{op.name} reads its elements more than once, or in another order"

    def _control(self, node: Node) -> Control:
        op, inputs, outputs = node.op, list(map(self._buffer, node.inputs)), list(map(self._buffer, node.outputs))
        sized = [dims.symbols(*value.shape).isdisjoint(op.binds) for value in node.outputs]
        later = [x for x, known in zip(outputs, sized, strict=True) if not known or isinstance(op, Callback)]
        for buffer in later:
            del self._owned[buffer]
        if isinstance(op, If):
            given = [i for i, known in enumerate(sized) if known]
            then, otherwise = (_RegionPlanner(self._planner, x, given, {}).region() for x in (op.then, op.otherwise))
            return Branch(node, inputs, outputs, later, [], then, otherwise)
        if not isinstance(op, Loop):
            return Control(node, inputs, outputs, later, [])
        body, carried = self._loop_body(op, sized)
        private = [Buffer(1), *(x.spare for x in carried if x.spare)]  # the first is for the condition
        self._owned |= dict.fromkeys(private)
        return Repeat(node, inputs, outputs, later, private, body, carried)

    def _loop_body(self, op: Loop, sized: Sequence[bool]) -> tuple[Region, list[Carried]]:
        condition, *results = op.body.results
        read = {x for node in op.body.nodes for x in node.inputs}
        sinks, given, successors = [condition], [0], {}
        plans: list[tuple[Carry, range]] = []  # each with the numbers of its sinks
        for i, (old, new) in enumerate(zip(op.body.parameters[: op.carried], results, strict=False)):
            parts = None if sized[i] or new in read else appended_parts(old, unaliased(new))
            if sized[i]:
                given.append(len(sinks))
                successors[len(sinks)] = i
            how = Carry.SWAP if sized[i] else Carry.APPEND if parts else Carry.RESIZE
            plans.append((how, range(len(sinks), len(sinks) + len(parts or [new]))))
            sinks += parts or [new]
        given += range(len(sinks), len(sinks) + len(results) - op.carried)
        sinks += results[op.carried :]
        body = _RegionPlanner(self._planner, replace(op.body, results=tuple(sinks)), given, successors).region()
        carried = []
        for (how, numbers), old, source in zip(plans, op.body.parameters, body.sources, strict=False):
            how = Carry.IN_PLACE if body.sinks[numbers[0]] is source else how
            spare = Buffer.of(old) if how is Carry.SWAP else None
            carried.append(Carried(how, [body.sinks[n] for n in numbers], spare))
        return body, carried


def _room_for(value: Value) -> Buffer:
    return Buffer(value.size * value.dtype.itemsize, value.shape)


def _parts(step: Group | Node | Pipeline) -> Sequence[Group | Node]:
    return step.groups if isinstance(step, Pipeline) else [step]


def _take_known(waiting: dict[T, frozenset[Symbol]], unbound: set[Symbol]) -> list[T]:
    """Removes and returns the items whose symbols all have their values by now."""
    known = [item for item, symbols in waiting.items() if unbound.isdisjoint(symbols)]
    for item in known:
        del waiting[item]
    return known
