"""From a graph to a program for a GPU: the passes, the partition, the schedule and its shaders.

Some limits show only in a finished kernel. If one has too many buffers, a value in its middle is stored. If a buffer is
too large or a loop too long, its nodes go to the CPU. Either way the graph is planned again.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

from strop.backends.gpu.assembly import Assembly
from strop.backends.gpu.bundling import Job
from strop.backends.gpu.jobs import Choose, Jobs, by_default
from strop.backends.gpu.kernels.kernel import Slot
from strop.backends.gpu.pipelining import Pipeliner
from strop.backends.gpu.prepare import has_type, lowered, obstacle, prepare
from strop.ir.graph import Graph, Node, Value
from strop.ir.types import U8, TensorType
from strop.runtime.gpu.limits import Limits
from strop.runtime.gpu.program import MOST_TURNS, GpuProgram, HostStep
from strop.runtime.program import Program, State, Step, Tensor
from strop.runtime.weights import WeightStore
from strop.schedule.assignment import Assignment
from strop.schedule.partitioning import Partition, partition
from strop.schedule.planning import plan
from strop.schedule.steps import Launch


@dataclass(frozen=True)
class Generated:
    """`on_cpu` has the source of each node that stays there, with the reason. With no `assembly`, all of them do."""

    on_cpu: dict[str, str]
    graph: Graph
    partition: Partition | None = None
    assembly: Assembly | None = None

    @property
    def devices(self) -> tuple[str, ...]:
        if not self.assembly:
            return ("cpu",)
        return ("gpu", "cpu") if self.on_cpu else ("gpu",)


class Generator:
    def __init__(self, limits: Limits, choose: Choose = by_default, *, halves: bool = False) -> None:
        self._limits, self._jobs = limits, Jobs(limits.bindings, choose, halves=halves)
        self._refused: dict[str, str] = {}  # by a node's source

    def generate(self, graph: Graph) -> Generated:
        graph, self._refused = prepare(lowered(graph)), {}
        while True:
            assignment = Assignment(graph, lambda node: self._refused.get(node.source) or obstacle(node))
            on_cpu = _by_source(graph, assignment)
            if reason := _keeps_all_on_cpu(graph, assignment):
                return Generated({x.source: on_cpu.get(x.source, reason) for x in graph.nodes}, graph)
            parts = partition(graph, assignment)
            assembly = self._assembled(parts)
            beyond = {job: reason for job in assembly.jobs if (reason := self._beyond_limits(job, assembly))}
            if not beyond:
                return Generated(on_cpu, graph, parts, assembly)
            refused = {node.source: reason for job, reason in beyond.items() for node in job.launch.nodes.values()}
            if refused.keys() <= self._refused.keys():
                return Generated(dict.fromkeys((x.source for x in graph.nodes), next(iter(beyond.values()))), graph)
            self._refused |= refused

    def _assembled(self, parts: Partition) -> Assembly:
        """A value is made to be stored by being one more output, which nothing downloads."""
        graph = parts.device
        while True:
            region = plan(graph, range(len(graph.results)), Pipeliner, frugal=False)
            assembly = Assembly(replace(parts, device=graph), region, self._jobs)
            middles = [_middle(job.launch) for job in assembly.jobs if self._is_crowded(job)]
            if not (new := [x for x in middles if x and x not in graph.results]):
                return assembly
            graph = replace(graph, results=(*graph.results, *new))

    def _is_crowded(self, job: Job) -> bool:
        return any(len(code.arguments) > self._limits.bindings for code in job.alone)

    def _beyond_limits(self, job: Job, assembly: Assembly) -> str | None:
        """Why the job cannot run at any size."""
        slots = [x for code in job.alone for x in code.arguments if isinstance(x, Slot)]
        sizes = [assembly.size_of(job.launch.buffers[x.number], x.plane) for x in slots]
        if (largest := max((x for x in sizes if isinstance(x, int)), default=0)) > self._limits.binding_bytes:
            return f"a tensor has {largest:,} bytes, and the GPU can bind {self._limits.binding_bytes:,}"
        if any(isinstance(code.turns, int) and code.turns > MOST_TURNS for code in job.alone):
            return "its shader would run for too long"
        return f"its shader would need more than {self._limits.bindings} buffers" if self._is_crowded(job) else None


def _by_source(graph: Graph, assignment: Assignment) -> dict[str, str]:
    """In the graph's order, and each with its first reason, which is the cause of any others."""
    reasons = {node.source: reason for node, reason in reversed(assignment.reasons.items())}
    return {node.source: reasons[node.source] for node in graph.nodes if node in assignment.reasons}


def _keeps_all_on_cpu(graph: Graph, assignment: Assignment) -> str | None:
    unmoved = [x for x in graph.results if x.data is not None] + [variable.before for variable in graph.variables]
    for x in unmoved:
        if not has_type(x.dtype):
            return f"the model keeps a {x.dtype.name} tensor, which a GPU cannot"
    on_gpu = assignment.turns.keys() - assignment.reasons.keys() - assignment.free
    return "the rest of the model is on the CPU" if assignment.reasons and not on_gpu else None


def _middle(launch: Launch) -> Value | None:
    """The value inside a kernel that is computed from about half of its buffers."""
    leaves: dict[Node | None, set[Value]] = {}
    for _, node in sorted(launch.nodes.items()):
        leaves[node] = set()
        for x in node.inputs:
            if x.node in leaves:
                leaves[node] |= leaves[x.node]
            elif x.data is None or x.size != 1:
                leaves[node].add(x)
    most = max(map(len, leaves.values()), default=0)
    inner = [node for node in launch.nodes.values() if 1 < len(leaves[node]) < most]
    return min(inner, key=lambda node: abs(2 * len(leaves[node]) - most)).outputs[0] if inner else None


def linked(generated: Generated, target: str, store: WeightStore, for_cpu: Callable[[Graph], Program]) -> GpuProgram:
    graph, parts, assembly = generated.graph, generated.partition, generated.assembly
    assert parts
    assert assembly
    steps = list(assembly.steps)
    for stage, host in zip(assembly.stages, parts.hosts, strict=False):
        stage.host = HostStep(
            for_cpu(host.graph), host.reads, host.sizes_read, host.gives, host.sizes_given, len(steps)
        )
        sources = tuple(dict.fromkeys(x.source for x in host.graph.nodes if x.source in generated.on_cpu))
        result = host.graph.results[0].type if host.graph.results else TensorType(U8, (0,))
        steps.append(
            Step(f"cpu_{len(steps) - len(assembly.steps)}", sources, result, 0, 0, False, "it runs on the CPU")
        )
    return GpuProgram(
        target=target,
        stages=tuple(assembly.stages),
        weights=store.add(assembly.weights),
        weight_sizes=tuple(weight.size for weight in assembly.weights),
        inputs=tuple(Tensor(value.name, value.type) for value in graph.parameters),
        outputs=tuple(Tensor(name, value.type) for name, value in zip(graph.result_names, graph.results, strict=True)),
        results=parts.results,
        state=tuple(map(State.of, graph.variables)),
        next_state=assembly.next_state,
        failures=tuple(assembly.failures),
        steps=tuple(steps),
        metadata=graph.metadata,
        answers=graph.answers,
        overridable=graph.overridable,
    )
