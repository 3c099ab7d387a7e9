"""A graph in Graphviz's language."""

import itertools
from collections.abc import Iterable, Iterator, Sequence

from strop.analysis.description import operator_name
from strop.display.text import printable, shortened
from strop.ir.graph import Graph, Node, Value
from strop.ir.types import show_shape
from strop.ops.movement import View

_WIDTH, _MOST_CONSTANTS = 48, 4
_FILLS = {"Conv": "#cfe2ff", "MatMul": "#cfe2ff", "If": "#ffd8cc", "Loop": "#ffd8cc"}
_VIEW, _OTHER, _END = "#f1f3f5", "#fff3cd", "#d1f0da"
_ESCAPES = str.maketrans({"\\": "\\\\", '"': '\\"', "&": "&amp;"})  # Graphviz reads entities in plain labels too
_STYLE = (
    'graph [fontname="Helvetica", fontsize=11, ranksep=0.3, style=rounded, color="#adb5bd", labeljust=l]',
    'node [fontname="Helvetica", fontsize=11, shape=box, style="rounded,filled", color="#868e96", height=0.3]',
    'edge [fontname="Helvetica", fontsize=9, color="#868e96", fontcolor="#495057", arrowsize=0.7]',
)


def as_dot(graph: Graph) -> str:
    """A box for each of the file's nodes, with its operators and constants; and a cluster for each subgraph."""
    inputs = [value.name for value in graph.parameters] + [f"state {x.name}" for x in graph.variables]
    outputs = [*graph.result_names, *(f"next state {x.name}" for x in graph.variables)]
    lines = _Drawing().graph(graph, inputs, outputs)
    return "\n".join(["digraph model {", *_indented([*_STYLE, *lines]), "}"])


def _indented(lines: Iterable[str]) -> Iterator[str]:
    return ("  " + line for line in lines)


def _label(*lines: str) -> str:
    text = "\\n".join(shortened(printable(line), _WIDTH).translate(_ESCAPES) for line in lines if line)
    return f'label="{text}"'


def _type(value: Value) -> str:
    return value.dtype.name + show_shape(value.shape)


def _constant(value: Value) -> str:
    if value.data is None:
        return ""
    if value.data.size > 2:
        return _type(value)
    return " ".join(f"{x:.4g}" if isinstance(x, float) else str(x) for x in value.data.ravel().tolist())


class _Drawing:
    def __init__(self) -> None:
        self._numbers = itertools.count()
        self._makers: dict[Value, str] = {}
        self._ends: dict[Graph, list[str]] = {}

    def graph(self, graph: Graph, inputs: Sequence[str], outputs: Sequence[str]) -> Iterator[str]:
        for title, value in zip(inputs, graph.sources, strict=True):
            self._makers[value] = box = self._box()
            yield f'{box} [{_label(title)}, shape=ellipse, fillcolor="{_END}"]'
        for _, nodes in itertools.groupby(graph.nodes, key=lambda node: node.source or node):
            yield from self._layer(list(nodes))
        self._ends[graph] = [self._box() for _ in graph.sinks]
        for title, value, box in zip(outputs, graph.sinks, self._ends[graph], strict=True):
            yield f'{box} [{_label(title, _constant(value))}, shape=ellipse, fillcolor="{_END}"]'
            yield from self._edges([value], box)

    def _box(self) -> str:
        return f"n{next(self._numbers)}"

    def _layer(self, nodes: Sequence[Node]) -> Iterator[str]:
        box, ops = self._box(), [node.op for node in nodes]
        ops = [op for op in ops if not isinstance(op, View)] or ops
        fill = next((_FILLS[op.name] for op in ops if op.name in _FILLS), _VIEW if isinstance(ops[0], View) else _OTHER)
        inputs = list(dict.fromkeys(value for node in nodes for value in node.inputs))
        constants = list(filter(None, map(_constant, inputs)))[:_MOST_CONSTANTS]
        label = _label(", ".join(dict.fromkeys(map(operator_name, ops))), nodes[0].source, *constants)
        yield f'{box} [{label}, fillcolor="{fill}"]'
        self._makers |= {value: box for node in nodes for value in node.outputs}
        yield from self._edges(inputs, box)
        for node in nodes:
            for role, inner in node.op.graphs.items():
                yield from self._cluster(role, inner, node.inputs[1:], box)

    def _cluster(self, role: str, graph: Graph, arguments: Sequence[Value], owner: str) -> Iterator[str]:
        inputs = [value.name or f"in {number}" for number, value in enumerate(graph.sources)]
        outputs = [f"out {number}" for number in range(len(graph.sinks))]
        yield f"subgraph cluster_{self._box()} {{"
        yield from _indented([_label(role), *self.graph(graph, inputs, outputs)])
        yield "}"
        for argument, parameter in zip(arguments, graph.parameters, strict=False):
            if self._makers.get(argument, owner) != owner:
                yield f"{self._makers[argument]} -> {self._makers[parameter]} [style=dashed]"
        yield from (f"{end} -> {owner} [style=dashed]" for end in self._ends[graph])

    def _edges(self, values: Iterable[Value], box: str) -> Iterator[str]:
        for value in values:
            if self._makers.get(value, box) != box:
                yield f"{self._makers[value]} -> {box} [{_label(' ' + _type(value))}]"
