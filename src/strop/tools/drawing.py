"""A graph in Graphviz's language."""

import itertools
from collections.abc import Iterable, Iterator, Sequence

from strop.ir.graph import Graph, Node, Value
from strop.ir.types import show_shape
from strop.ops.movement import View
from strop.tools.description import operator_name
from strop.tools.text import printable, shortened

_WIDTH = 48
_FILLS = {"Conv": "#cfe2ff", "MatMul": "#cfe2ff", "Quantize": "#e5d9f7", "Dequantize": "#e5d9f7"}
_VIEW, _CONTROL, _OTHER, _END = "#f1f3f5", "#ffd8cc", "#fff3cd", "#d1f0da"
_STYLE = (
    'graph [fontname="Helvetica", fontsize=11, ranksep=0.3, style=rounded, color="#adb5bd", labeljust=l]',
    'node [fontname="Helvetica", fontsize=11, shape=box, style="rounded,filled", color="#868e96", height=0.3]',
    'edge [fontname="Helvetica", fontsize=9, color="#868e96", fontcolor="#495057", arrowsize=0.7]',
)


def as_dot(graph: Graph) -> str:
    """Constants are listed inside the nodes that read them, and each subgraph is a cluster."""
    inputs = [value.name for value in graph.parameters] + [f"state {x.name}" for x in graph.variables]
    outputs = [*graph.result_names, *(f"next state {x.name}" for x in graph.variables)]
    lines = _Drawing().graph(graph, inputs, outputs)
    return "\n".join(["digraph model {", *_indented([*_STYLE, *lines]), "}"])


def _indented(lines: Iterable[str]) -> Iterator[str]:
    return ("  " + line for line in lines)


def _label(*lines: str) -> str:
    """Graphviz reads backslashes and entities in a label. With entities for all that is odd, the file is ASCII."""
    texts = (shortened(printable(line), _WIDTH).replace("\\", "\\\\") for line in lines if line)
    escaped = ("".join(f"&#{ord(c)};" if c in '&"' or not c.isascii() else c for c in text) for text in texts)
    return 'label="' + "\\n".join(escaped) + '"'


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
        for node in graph.nodes:
            yield from self._node(node)
        self._ends[graph] = [self._box() for _ in graph.sinks]
        for title, value, box in zip(outputs, graph.sinks, self._ends[graph], strict=True):
            yield f'{box} [{_label(title, _constant(value))}, shape=ellipse, fillcolor="{_END}"]'
            yield from self._edges([value], box)

    def _box(self) -> str:
        return f"n{next(self._numbers)}"

    def _node(self, node: Node) -> Iterator[str]:
        box, op = self._box(), node.op
        fill = _CONTROL if op.graphs else _VIEW if isinstance(op, View) else _FILLS.get(op.name, _OTHER)
        yield f'{box} [{_label(operator_name(op), node.source, *map(_constant, node.inputs))}, fillcolor="{fill}"]'
        yield from self._edges(node.inputs, box)
        for role, inner in op.graphs.items():
            inputs = [value.name or f"in {number}" for number, value in enumerate(inner.sources)]
            outputs = [f"out {number}" for number in range(len(inner.sinks))]
            yield f"subgraph cluster_{box}_{role} {{"
            yield from _indented([_label(role), *self.graph(inner, inputs, outputs)])
            yield "}"
            yield from (f"{end} -> {box} [style=dashed]" for end in self._ends[inner])
        self._makers |= dict.fromkeys(node.outputs, box)

    def _edges(self, values: Iterable[Value], box: str) -> Iterator[str]:
        for value in dict.fromkeys(values):
            if value.data is None:
                yield f"{self._makers[value]} -> {box} [{_label(' ' + _type(value))}]"
