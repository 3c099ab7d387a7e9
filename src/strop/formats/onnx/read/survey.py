"""Looks through a model's nodes before any is lowered: their number, their order, and what they need."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import TypeAlias

from strop.errors import ModelError
from strop.files import limits
from strop.formats.common import custom
from strop.formats.common.registry import refuse_newer
from strop.formats.onnx.proto import pb, readable
from strop.formats.onnx.read.functions import is_defined
from strop.formats.onnx.read.known import NEWEST_OPSETS
from strop.formats.onnx.read.registry import OPERATORS, full_name

Key: TypeAlias = tuple[str, str, str]


def key_of(node: pb.NodeProto) -> Key:
    return node.domain, node.op_type, node.overload


def domain_of(owner: pb.NodeProto | pb.OperatorSetIdProto) -> str:
    return "" if owner.domain == "ai.onnx" else readable(owner.domain)


def opsets_of(owner: pb.ModelProto | pb.FunctionProto) -> dict[str, int]:
    opsets = {domain_of(opset): opset.version for opset in owner.opset_import}
    if opsets.get("", 1) < 1:
        raise ModelError(f"there is no opset {opsets['']}")
    return opsets


def custom_name(node: pb.NodeProto) -> str | None:
    """The name under which a user has registered the node's operator."""
    return next(filter(custom.is_registered, (full_name(node.domain, node.op_type), node.op_type)), None)


def _subgraphs(node: pb.NodeProto) -> Iterator[pb.GraphProto]:
    return (attribute.g for attribute in node.attribute if attribute.HasField("g"))


class Survey:
    """`missing` collects the operators that nothing can lower."""

    def __init__(self, functions: Mapping[Key, pb.FunctionProto]) -> None:
        self.missing: set[str] = set()
        self._functions = functions
        self._sizes: dict[Key, int | None] = {}  # None while a function is being looked through

    def count(self, nodes: Sequence[pb.NodeProto], opsets: Mapping[str, int], depth: int = 0) -> int:
        """The nodes, with those of their subgraphs and of the functions that they call."""
        limits.NESTING.check(depth, "the depth of nested bodies and functions")
        limits.NODES.check(total := len(nodes), "the number of nodes")
        for domain in sorted({domain_of(node) for node in nodes if key_of(node) not in self._functions}):
            if domain in NEWEST_OPSETS:
                refuse_newer(f"{domain or 'ai.onnx'} opset", opsets.get(domain, 1), NEWEST_OPSETS[domain])
        for node in nodes:
            if (key := key_of(node)) not in self._sizes:
                self._sizes[key] = None
                self._sizes[key] = self._inlined(node, opsets, depth)
            if (inlined := self._sizes[key]) is None:
                raise ModelError(f"the function {node.op_type!r} calls itself")
            total += inlined + sum(self.count(graph.node, opsets, depth + 1) for graph in _subgraphs(node))
        limits.NODES.check(total, "with functions inlined, the number of nodes")
        return total

    def _inlined(self, node: pb.NodeProto, opsets: Mapping[str, int], depth: int) -> int:
        if function := self._functions.get(key_of(node)):
            return self.count(function.node, {**opsets, **opsets_of(function)}, depth + 1)
        op, domain = readable(node.op_type), domain_of(node)
        name = full_name(domain, op)
        if not (name in OPERATORS or custom_name(node) or is_defined(op, domain, opsets.get(domain, 1))):
            self.missing.add(name)
        return 0


def _needs(node: pb.NodeProto) -> set[str]:
    """The names that a node reads, its subgraphs' outer names among them."""
    names = set(node.input)
    for graph in _subgraphs(node):
        used = {info.name for info in graph.output}.union(*map(_needs, graph.node))
        own = {x.name for x in graph.input} | {x.name for x in graph.initializer}
        names |= used - own.union(*(inner.output for inner in graph.node))
    return names - {""}


def in_order(nodes: Sequence[pb.NodeProto]) -> Iterator[tuple[int, pb.NodeProto]]:
    """Each node after those that it reads from. Files should be sorted already, but edited ones often are not."""
    producers: dict[str, int] = {}
    for index, node in enumerate(nodes):
        for name in filter(None, node.output):
            if producers.setdefault(name, index) != index:
                raise ModelError(f"nodes {producers[name]} and {index} both produce the tensor {name!r}")
    started, done = set[int](), set[int]()
    pending = list(reversed(range(len(nodes))))
    while pending:
        if (index := pending[-1]) not in started:
            started.add(index)
            earlier = {producers[name] for name in _needs(nodes[index]) if name in producers} - done - {index}
            if waiting := earlier & started:
                raise ModelError(f"node {index} ({nodes[index].op_type}) and node {min(waiting)} are on a cycle")
            pending += sorted(earlier, reverse=True)
        elif pending.pop() not in done:
            done.add(index)
            yield index, nodes[index]
