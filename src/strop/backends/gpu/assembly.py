"""Turns the schedule of a partition's device graph into the stages of a program."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from strop.backends.checks import failure_of
from strop.backends.gpu.bundling import Job, bundled, rooms_for
from strop.backends.gpu.emitting import KernelCode, Part
from strop.backends.gpu.jobs import Jobs
from strop.backends.gpu.kernels.kernel import Argument, Constants, Journal, Slot
from strop.backends.gpu.packing import Plane
from strop.backends.gpu.variants import Untuned
from strop.ir import dims
from strop.ir.dims import Dim
from strop.ir.graph import Guard, Value
from strop.ir.types import U8, Array
from strop.ops.indexing import ScatterND
from strop.runtime.gpu.program import Condition, Dispatch, Memory, ShaderText, Stage, Transfer
from strop.runtime.program import Failure, Step
from strop.runtime.weights import Pending
from strop.schedule.buffers import Buffer
from strop.schedule.partitioning import OnHost, Partition
from strop.schedule.steps import Phase, Region


class Assembly:
    def __init__(self, partition: Partition, region: Region, jobs: Jobs) -> None:
        graph = partition.device
        self._source, self._halved = jobs, jobs.halved(region)
        self.weights: list[Pending] = []
        self.failures: list[Failure] = []
        self.steps: list[Step] = []
        self._shaders: dict[str, ShaderText] = {}
        self._weight_numbers: dict[tuple[tuple[Buffer, ...], Plane | None], int] = {}
        variables = region.sources[len(graph.parameters) :]
        self._memory = {buffer: Memory("variable", i) for i, buffer in enumerate(variables)}
        self._rooms, self._named = 0, dict(partition.named_sizes)
        self._unbound = {symbol for node in graph.nodes for symbol in node.op.binds} | set(self._named)
        self._lasting = _lasting(region)
        self.jobs: list[Job] = []
        self.stages = [Stage(needs={self._memory[x]: [x.size] for x in variables})]
        self.stages[0].uploads = self._transfers(partition.uploads, graph.parameters, region.sources)
        for phase in region.phases:
            self._add_phase(phase)
        self.stages[-1].downloads = self._transfers(partition.downloads, graph.results, region.sinks)
        sinks = zip(region.sinks[len(graph.results) :], graph.variables, strict=True)
        self.next_state = tuple((self._place(buffer), variable.after.type) for buffer, variable in sinks)

    def _add_phase(self, phase: Phase) -> None:
        stage = self.stages[-1]
        for symbol, formula in list(self._named.items()):
            if self._unbound.isdisjoint(dims.symbols(formula)):
                stage.named_sizes.append((symbol, self._named.pop(symbol)))
                self._unbound.discard(symbol)
        stage.conditions = list(map(_condition, phase.guards))
        for buffer, size in phase.grown.items():
            stage.needs.setdefault(self._memory[buffer], []).append(size)
        self.jobs += (jobs := list(self._source.of(phase, self._halved)))
        bundles = list(bundled(jobs, self._source.most_bindings))
        for room in rooms_for(bundles, self._lasting):
            self._add_room(room)
        for bundle in bundles:
            self._add_bundle(bundle)
        if control := phase.end:
            node, op = control.node, control.node.op
            assert isinstance(op, OnHost)
            stage.downloads = self._transfers(op.downloads, node.inputs, control.inputs)
            self._unbound.difference_update(op.binds)
            self.stages.append(Stage())
            self.stages[-1].uploads = self._transfers(op.uploads, node.outputs, control.outputs)

    def _add_room(self, buffers: Sequence[Buffer]) -> None:
        room, self._rooms = Memory("room", self._rooms), self._rooms + 1
        self._memory.update(dict.fromkeys(buffers, room))
        self.stages[-1].needs[room] = list(dict.fromkeys(map(self.size_of, buffers)))

    def size_of(self, buffer: Buffer, plane: Plane | None = None) -> Dim:
        if plane:
            return plane.size
        return buffer.size // 2 if buffer in self._halved else buffer.size

    def _place(self, buffer: Buffer) -> Memory:
        """One that lasts gets a room of its own, in the stage that first uses it."""
        if buffer.data is not None:
            return self._weight((buffer,), None)
        if buffer not in self._memory:
            self._add_room([buffer])
        return self._memory[buffer]

    def _transfers(self, numbers: Sequence[int], values: Sequence[Value], buffers: Sequence[Buffer]) -> list[Transfer]:
        triples = zip(numbers, values, buffers, strict=False)
        return [Transfer(number, self._place(buffer), x.type) for number, x, buffer in triples]

    def _weight(self, buffers: tuple[Buffer, ...], plane: Plane | None) -> Memory:
        if (buffers, plane) not in self._weight_numbers:
            self._weight_numbers[buffers, plane] = len(self.weights)
            self.weights.append(_packed(buffers[0], plane) if plane else _joined(buffers))
        return Memory("weight", self._weight_numbers[buffers, plane])

    def _add_bundle(self, jobs: Sequence[Job]) -> None:
        buffers = list(dict.fromkeys(buffer for job in jobs for buffer in job.launch.buffers))
        numbers = {job: tuple(map(buffers.index, job.launch.buffers)) for job in jobs}
        undos = tuple(Part(x.described, x.described.undo, Untuned(), numbers[x]) for x in jobs if x.described.undo)
        sources = tuple(dict.fromkeys(node.source for job in jobs for node in job.launch.nodes.values()))
        for i in range(len(jobs[0].tunings)):
            parts = tuple(Part(x.described, x.described.variants[i], x.tunings[i], numbers[x]) for x in jobs)
            dispatch = self._dispatch(parts, jobs, buffers)
            undo = self._dispatch(undos, jobs, buffers) if undos else None
            self.stages[-1].dispatches.append(replace(dispatch, undo=undo))
            work = dims.total(part.variant.multiply_adds for part in parts)
            traffic, last = dims.total(self._traffic(job, job.alone[i]) for job in jobs), jobs[-1].launch
            self.steps.append(Step(dispatch.shader.name, sources, last.result, work, traffic, False, last.why_stored))

    def _traffic(self, job: Job, code: KernelCode) -> Dim:
        """A table that is looked up is used only as far as the result, or a scatter's updates, are large."""
        launch, graph, total = job.launch, job.described.graph, list[Dim]()
        scatters = [node for node in launch.nodes.values() if isinstance(node.op, ScatterND)]
        moved = scatters[0].inputs[2].type if scatters else launch.result
        for x in (argument for argument in code.arguments if isinstance(argument, Slot)):
            size = self.size_of(launch.buffers[x.number], x.plane)
            is_table = graph.slots[x.number] in job.described.indexer.tables
            total.append(dims.minimum(size, moved.size * moved.dtype.itemsize) if is_table else size)
        return dims.total(total)

    def _dispatch(self, parts: tuple[Part, ...], jobs: Sequence[Job], buffers: Sequence[Buffer]) -> Dispatch:
        code = self._source.code(parts)
        if code.text not in self._shaders:
            kinds = "+".join(dict.fromkeys(part.variant.kind for part in parts))
            self._shaders[code.text] = code.shader(f"{kinds}_{len(self._shaders)}")
        first_failure = len(self.failures) if code.checks else 0
        self.failures += [failure_of(jobs[part].launch.nodes[term], message) for part, term, message in code.checks]
        memory = tuple(self._argument(argument, jobs, buffers) for argument in code.arguments)
        sizes = tuple(dims.substitute(size, jobs[0].launch.starts) for size in code.sizes)
        shader = self._shaders[code.text]
        return Dispatch(shader, memory, sizes, code.groups, code.work, code.turns, first_failure, len(self.steps))

    def _argument(self, argument: Argument, jobs: Sequence[Job], buffers: Sequence[Buffer]) -> Memory:
        match argument:
            case Slot(number, None):
                return self._place(buffers[number])
            case Slot(number, plane):
                return self._weight((buffers[number],), plane)
            case Constants(numbers):
                return self._weight(tuple(buffers[number] for number in numbers), None)
            case Journal(part):
                checkpoint = jobs[part].checkpoint
                assert checkpoint
                return self._place(checkpoint.journal)
        return Memory("status")


def _lasting(region: Region) -> set[Buffer]:
    """The buffers that the host, another run or several stages use."""
    stages = Counter(x for phase in region.phases for x in {y for step in phase.steps for y in step.buffers})
    transferred = [x for phase in region.phases if phase.end for x in phase.end.buffers]
    return {*region.sources, *region.sinks, *transferred, *(x for x, count in stages.items() if count > 1)}


def _condition(guard: Guard) -> Condition:
    return Condition(guard.dim, guard.exact, guard.details, Failure(guard.source, guard.message, guard.question))


def _packed(buffer: Buffer, plane: Plane) -> Pending:
    data, q = buffer.data, buffer.quantization
    assert data is not None
    return Pending(plane.size, functools.partial(plane.pieces, buffer), (data, q.scale, q.zero_point) if q else (data,))


def _joined(buffers: Sequence[Buffer]) -> Pending:
    arrays = tuple(buffer.data for buffer in buffers if buffer.data is not None)

    def pieces() -> Iterator[Array]:
        for array in arrays:
            yield np.ascontiguousarray(array)
            yield np.zeros(-array.nbytes % 16, U8)

    return Pending(sum(array.nbytes + -array.nbytes % 16 for array in arrays), pieces, arrays)
