"""Cuts a graph into one for a device, and one for each turn of the host.

In the device's graph an `OnHost` node stands for each of those turns. So the device has one schedule, and its tensors
stay where they are meanwhile. The host keeps its own values under numbers, of which the inputs have the first.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from strop.builder.replay import Replayer
from strop.ir import dims
from strop.ir.dims import Dim, Symbol
from strop.ir.graph import Graph, Guard, Node, Role, Value
from strop.ir.types import I64, TensorType
from strop.ops.base import Op
from strop.ops.movement import Reshape
from strop.ops.sizes import Bind, Dims
from strop.schedule.assignment import Assignment


@dataclass(frozen=True)
class OnHost(Op):
    """Its inputs are downloaded, and its outputs uploaded, as the host's values with these numbers."""

    graph_number: int
    downloads: tuple[int, ...]
    uploads: tuple[int, ...]
    sizes: tuple[Symbol, ...]
    role = Role.CONTROL

    @property
    def binds(self) -> tuple[Symbol, ...]:
        return self.sizes


@dataclass(frozen=True)
class HostGraph:
    """It takes the values that it `reads` and then sizes, as int64 scalars. It gives its results likewise."""

    graph: Graph
    reads: tuple[int, ...]
    sizes_read: tuple[Symbol, ...]
    gives: tuple[int, ...]
    sizes_given: tuple[Symbol, ...]


@dataclass(frozen=True)
class Partition:
    """`uploads` and `downloads` number the device graph's inputs and outputs, and `results` the whole graph's."""

    device: Graph
    hosts: tuple[HostGraph, ...]
    uploads: tuple[int, ...]
    downloads: tuple[int, ...]
    results: tuple[int, ...]
    named_sizes: dict[Symbol, Dim]


class _Part(Replayer):
    """A new graph, into which nodes of the whole one are copied."""

    def __init__(self, whole: Graph, free: set[Node], guards: Iterable[Guard]) -> None:
        super().__init__(Graph((), (), (), tuple(guards), pruned=True))
        self._free, self._order = free, {node: i for i, node in enumerate(whole.nodes)}

    def new_constant(self, old: Value) -> Value:
        return old

    def values(self, olds: Sequence[Value]) -> tuple[Value, ...]:
        """Free nodes are copied when they are first needed."""
        missing, pending = set(), list(olds)
        while pending:
            if (x := pending.pop()) not in self.new and x.node and x.node in self._free and x.node not in missing:
                missing.add(x.node)
                pending += x.operands
        self.new.translate(sorted(missing, key=self._order.__getitem__), self._replay_at_source)
        return tuple(self.new[x] for x in olds)

    def copy_node(self, node: Node) -> None:
        self.values(node.inputs)
        self.new.translate([node], self._replay_at_source)

    def create(self, op: Op, inputs: Sequence[Value], *types: TensorType) -> tuple[Value, ...]:
        return self._create(op, tuple(inputs), types)


class _Partitioner:
    def __init__(self, graph: Graph, assignment: Assignment) -> None:
        self._graph, self._assignment = graph, assignment
        self._numbers = {x: i for i, x in enumerate(graph.parameters)}
        self._nodes: dict[int, list[Node]] = defaultdict(list)  # of each turn
        self._readers: dict[Value, set[int]] = defaultdict(set)  # the turns
        for node, turn in assignment.turns.items():
            if node not in assignment.free:
                self._nodes[turn].append(node)
                for x in node.inputs:
                    self._readers[x].add(turn)
        for variable in graph.variables:
            self._readers[variable.after].add(0)
        self._guards: dict[int, list[Guard]] = defaultdict(list)
        for guard in graph.guards:
            self._guards[self._turn_that_binds(dims.symbols(guard.dim, *guard.details))].append(guard)

    def _turn_that_binds(self, symbols: Iterable[Symbol]) -> int:
        """The last of them, or 0 if the inputs decide them all."""
        return max((self._assignment.turns[x] for x in self._assignment.binders(symbols)), default=0)

    def _numbered(self, values: Iterable[Value]) -> tuple[int, ...]:
        return tuple(self._numbers.setdefault(x, len(self._numbers)) for x in values)

    def _device_reads(self, x: Value) -> bool:
        return any(turn % 2 == 0 for turn in self._readers[x])

    def partition(self) -> Partition:
        graph, hosts = self._graph, list[HostGraph]()
        b = _Part(graph, self._assignment.free, self._guards[0])
        uploads = [x for x in graph.parameters if self._device_reads(x)]
        for x in (*uploads, *(variable.before for variable in graph.variables)):
            b.new[x] = b.parameter(x.type, x.name)
        on_host = set(graph.parameters)
        for turn, nodes in sorted(self._nodes.items()):
            if turn % 2 == 0:
                for node in nodes:
                    b.copy_node(node)
                continue
            host, reads, gives = self._host_graph(turn)
            down, up = [x for x in reads if x not in on_host], list(filter(self._device_reads, gives))
            named = [x for x in self._assignment.named_sizes if self._turn_that_binds([x]) == turn]
            op = OnHost(len(hosts), self._numbered(down), self._numbered(up), (*host.sizes_given, *named))
            b.source = nodes[0].source
            b.new.update(zip(up, b.create(op, b.values(down), *(x.type for x in up)), strict=True))
            on_host.update(reads, gives)
            hosts.append(host)
        downloads = [x for x in dict.fromkeys(graph.results) if x not in on_host]
        outputs = {f"output {i}": x for i, x in enumerate(b.values(downloads))}
        afters = b.values([variable.after for variable in graph.variables])
        variables = [replace(v, before=b.new[v.before], after=x) for v, x in zip(graph.variables, afters, strict=True)]
        device = replace(b.whole(b.values(uploads), outputs), variables=tuple(variables))
        up_numbers, down_numbers, results = map(self._numbered, (uploads, downloads, graph.results))
        return Partition(device, tuple(hosts), up_numbers, down_numbers, results, self._assignment.named_sizes)

    def _host_graph(self, turn: int) -> tuple[HostGraph, list[Value], list[Value]]:
        """With the values that it reads and gives."""
        graph, nodes, free = self._graph, self._nodes[turn], self._assignment.free
        made = [x for node in nodes for x in node.outputs]
        inputs = dict.fromkeys(x for node in nodes for x in node.inputs if x.data is None and x.node not in free)
        reads = [x for x in inputs if x.node is None or self._assignment.turns[x.node] != turn]
        gives = [x for x in made if self._readers[x] - {turn} or x in graph.results]
        b = _Part(graph, free, self._guards[turn])
        # An input's sizes must be plain symbols. So a tensor with formulas comes with new ones, and is reshaped.
        parameters = [b.parameter(x.type.with_shape(map(_renamed, x.shape)), f"value {i}") for i, x in enumerate(reads)]
        sizes = _Sizes(b, self._assignment.named_sizes, {s for node in nodes for s in node.op.binds}, graph)
        for x, parameter in zip(reads, parameters, strict=True):
            sizes.provide(dims.symbols(*x.shape))
            b.new[x] = parameter if parameter.shape == x.shape else b.create(Reshape(x.shape), [parameter], x.type)[0]
            b.new[x].name = x.name
        for node in nodes:
            sizes.provide(_symbols_with_free_nodes(node, free))
            b.copy_node(node)
        for guard in self._guards[turn]:
            sizes.provide(dims.symbols(guard.dim, *guard.details))
        given = [s for node in nodes for s in node.op.binds if s is not getattr(node.op, "iteration", None)]
        scalars = [b.create(Dims((s.dim,), (), I64), [], _SIZE)[0] for s in given]
        outputs = {f"output {i}": x for i, x in enumerate([*b.values(gives), *scalars])}
        whole = b.whole([*parameters, *sizes.read.values()], outputs)
        return (
            HostGraph(whole, self._numbered(reads), tuple(sizes.read), self._numbered(gives), tuple(given)),
            reads,
            gives,
        )


_SIZE = TensorType(I64, ())


class _Sizes:
    """Binds the sizes that a host's graph uses. They are its inputs, unless they follow from those that it finds."""

    def __init__(self, b: _Part, named: dict[Symbol, Dim], own: set[Symbol], whole: Graph) -> None:
        self._b, self._named, self._bound = b, named, own
        self._outer = {*dims.symbols(*(size for x in whole.sources for size in x.shape))}
        self._outer.update(s for node in whole.nodes for s in node.op.binds)
        self.read: dict[Symbol, Value] = {}

    def provide(self, symbols: Iterable[Symbol]) -> None:
        b = self._b
        for symbol in sorted(self._outer.intersection(symbols), key=lambda x: x.serial):
            if symbol in self._bound:
                continue
            self._bound.add(symbol)
            if symbol in self._named:
                self.provide(dims.symbols(self._named[symbol]))
                (value,) = b.create(Dims((self._named[symbol],), (), I64), [], _SIZE)
            else:
                value = self.read[symbol] = b.parameter(_SIZE, f"size {len(self.read)}")
            b.create(Bind(symbol), [value])


def _renamed(size: Dim) -> Dim:
    return size if isinstance(size, int) else Symbol("size", typical=dims.typical(size)).dim


def _symbols_with_free_nodes(node: Node, free: set[Node]) -> set[Symbol]:
    nodes = [node]
    for each in nodes:
        nodes += [x.node for x in each.inputs if x.node and x.node in free and x.node not in nodes]
    return {symbol for each in nodes for symbol in each.symbols}


def partition(graph: Graph, assignment: Assignment) -> Partition:
    return _Partitioner(graph, assignment).partition()
