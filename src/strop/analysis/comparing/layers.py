"""The tensors that a model's file names, and their values in a run."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from strop.analysis.comparing.measures import real
from strop.analysis.description import operator_name
from strop.ir import dims
from strop.ir.graph import Graph, Value
from strop.ir.shapes import bind_shapes
from strop.ir.structure import Uses, without_dead_code
from strop.ir.types import F64, I32, OBJECT, Array
from strop.ops.movement import View
from strop.ops.quantized import Dequantize, Quantize
from strop.session import Session

MOST_BYTES = 256 << 20  # of one model's tensors at a time


@dataclass(eq=False)
class Layer:
    """`operator` is the first that does arithmetic on the way from `parents`, the nearest layers before this one."""

    value: Value
    names: list[str]
    source: str
    operator: str = ""
    parents: list["Layer"] = field(default_factory=list, repr=False)


def layers_of(graph: Graph) -> list[Layer]:
    """In running order. A tensor, its quantized form and that dequantized again are one layer: the quantized one."""
    nodes = without_dead_code(graph).nodes
    uses = Uses(nodes, graph.sinks)
    rounded = {n.inputs[0]: n.outputs[0] for n in nodes if isinstance(n.op, Quantize) and uses.only_reader(n.inputs[0])}
    names: dict[Value, list[str]] = {}
    sources: dict[Value, str] = {}
    for name, value in graph.named.items():
        if value.node and value.dtype != OBJECT:
            source = value.node.source
            value = value.operands[0] if isinstance(value.op, Dequantize) else rounded.get(value, value)
            names.setdefault(value, []).append(name)
            sources.setdefault(value, source)

    layers: list[Layer] = []
    behind: dict[Value, tuple[str, list[Layer]]] = {}
    for node in nodes:
        ways = [behind[value] for value in node.inputs if value in behind]
        own = "" if isinstance(node.op, View | Quantize | Dequantize) else operator_name(node.op)
        operator = next((name for name, _ in ways if name), own)
        parents = list(dict.fromkeys(layer for _, found in ways for layer in found))
        if not ways and not any(value.data is None for value in node.inputs):
            continue  # weights and sizes
        for value in node.outputs:
            behind[value] = operator, parents
            if value in names:
                layers.append(Layer(value, names[value], sources[value], operator, parents))
                behind[value] = "", layers[-1:]
    return layers


class Probe:
    """Runs a graph for some of its layers. It keeps the last run's, so a model that is not too large runs once."""

    def __init__(self, graph: Graph, feeds: Mapping[str, Array], opening: Mapping[str, Any]) -> None:
        self.layers = layers_of(graph)
        self._graph, self._feeds, self._opening = graph, feeds, opening
        self._sizes = bind_shapes((x.name, x.type, feeds[x.name].shape) for x in graph.parameters)
        self._kept: dict[Layer, Array] = {}

    def bytes_of(self, layer: Layer) -> int:
        size = dims.substitute(layer.value.size, self._sizes)
        return 4 * size if isinstance(size, int) else 0

    def arrays(self, layers: Sequence[Layer]) -> list[Array]:
        if not all(layer in self._kept for layer in layers):
            self._kept = {}  # first, to make room
            self._kept = dict(zip(layers, self._run(layers), strict=True))
        return [self._kept[layer] for layer in layers]

    def all_arrays(self) -> Iterator[Array]:
        for part in chunks(map(self.bytes_of, self.layers)):
            yield from self.arrays(self.layers[part])

    def _run(self, layers: Sequence[Layer]) -> Iterator[Array]:
        names = tuple(layer.names[0] for layer in layers)
        graph = replace(self._graph, results=tuple(layer.value for layer in layers), result_names=names)
        with Session(graph, seed=0, cache=False, **self._opening) as session:
            results = session.run(self._feeds)
        for spec in graph.outputs:
            array = real(spec, results.pop(spec.name))
            yield array.astype(F64) if array.dtype == I32 else array  # inside a model, these are sums and no indices


def chunks(sizes: Iterable[int]) -> Iterator[slice]:
    """Stretches of a list that each fit in memory, or else hold one item."""
    start = stop = total = 0
    for size in sizes:
        if stop > start and total + size > MOST_BYTES:
            yield slice(start, stop)
            start, total = stop, 0
        stop, total = stop + 1, total + size
    if stop:
        yield slice(start, stop)
