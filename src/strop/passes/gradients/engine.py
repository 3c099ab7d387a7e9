"""Records a graph's nodes, and goes back through them with a rule for each.

A rule is `rule(b, op, g, y, *inputs)`, where y is the node's result and g the gradient of y. It gives a term for the
first input, or a sequence of them. A term may still be broadcast. Terms that nobody wants are dead code.

The gradient of a quantized tensor is that of the real numbers that it stands for.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias, TypeVar

from strop.builder import GraphBuilder
from strop.builder.replay import Replayer, ValueMap
from strop.errors import UnsupportedError
from strop.ir.dims import Dim, Shape, maximum
from strop.ir.graph import Graph, Node, Operation, Value
from strop.ir.structure import Uses
from strop.ir.types import F32, DType, is_float, is_integer
from strop.ops.base import Op
from strop.ops.control import Loop
from strop.ops.elementwise import Map, TolerantMap
from strop.ops.quantized import Reinterpret
from strop.passes.matching import PRODUCTS

R = TypeVar("R", bound=Callable[..., Any])

RULES: dict[type[Operation] | str, Callable[..., Any]] = {}


def rule(*keys: type[Operation] | str) -> Callable[[R], R]:
    """Adds the rule for some classes of operator, or names of elementwise functions."""

    def add(function: R) -> R:
        RULES.update(dict.fromkeys(keys, function))
        return function

    return add


def rule_for(op: Operation) -> Callable[..., Any] | None:
    return RULES.get(op.function if isinstance(op, Map) else type(op))


@dataclass(frozen=True)
class Sparse:
    """A term that is zero but for `updates`, at ScatterND's `indices`. Adding it costs no more than its own size."""

    indices: Value
    updates: Value


Term: TypeAlias = Value | Sparse | None


def tolerant(b: GraphBuilder, function: str, *operands: Any) -> Value:
    return b.add(TolerantMap(function), *b.operands(*operands))


def is_real(x: Value) -> bool:
    return is_float(x.dtype) or x.quantization is not None


def gradient_type(x: Value) -> DType:
    return F32 if x.quantization else x.dtype


def summed_to(b: GraphBuilder, g: Value, shape: Shape) -> Value:
    """The gradient of a tensor of `shape`, from that of its broadcast."""
    sizes: list[Dim] = []
    axes = []
    for size, whole in zip((1,) * (g.rank - len(shape)) + shape, g.shape, strict=True):
        if size != whole and size != 1:  # only a run can tell whether it is 1
            sizes.append(size)
        if size != whole:
            axes.append(len(sizes))
        sizes.append(whole if size == whole else whole // maximum(size, 1))
    return b.reshape(b.sum(b.reshape(g, sizes), axes, keep=True), shape)


class Sums:
    """The gradient so far of each value."""

    def __init__(self, b: GraphBuilder) -> None:
        self._b, self._dense = b, dict[Value, Value]()
        self._sparse: defaultdict[Value, list[Sparse]] = defaultdict(list)

    def add(self, x: Value, term: Term) -> None:
        if isinstance(term, Sparse):
            self._sparse[x].append(term)
        elif term is not None:
            term = summed_to(self._b, term, x.shape)
            self._dense[x] = self._dense[x] + term if x in self._dense else term

    def total(self, x: Value) -> Value | None:
        for term in self._sparse.pop(x, ()):
            start = self._dense.get(x) or self.zeros(x)
            self._dense[x] = self._b.scatter_nd(start, term.indices, term.updates, combine="add")
        return self._dense.get(x)

    def zeros(self, x: Value) -> Value:
        return self._b.full(x.shape, 0, gradient_type(x))


@dataclass(frozen=True)
class Tape:
    """A graph that has been copied into a builder. `active` are its values that depend on what is differentiated for.

    `history` has, for each loop, the stack of each carried value as it was when each iteration began.
    """

    graph: Graph
    new: Mapping[Value, Value]
    active: set[Value]
    history: Mapping[Node, Sequence[Value]]
    uses: Uses


def is_counted(node: Node) -> bool:
    """Whether it is a loop that always runs `limit` times, on values of fixed shapes."""
    op = node.op
    if not isinstance(op, Loop) or op.limit is None or op.sizes:
        return False
    return all(go.data is not None and go.data for go in (node.inputs[0], op.body.results[0]))


def _active(graph: Graph, wanted: Iterable[Value]) -> set[Value]:
    active = set(wanted)
    dependent = set(active)  # through integers too
    for node in graph.nodes:
        if dependent.isdisjoint(node.inputs):
            continue
        dependent.update(node.outputs)
        if not active.isdisjoint(node.inputs):
            active.update(filter(is_real, node.outputs))
        drops_scale = node.op == Reinterpret(None) and node.inputs[0] in active
        if drops_scale or (isinstance(node.op, PRODUCTS) and is_integer(node.outputs[0].dtype)):
            raise UnsupportedError(
                f"{node.source}: no gradient passes a layer that computes on bare integers, as dynamically quantized "
                "ones do. Train only the parameters after it"
            )
    return active


class Differentiator(Replayer):
    """While a rule runs, `tape` and `node` say where it is."""

    tape: Tape
    node: Node

    def record(self, graph: Graph, new: ValueMap, wanted: Iterable[Value]) -> Tape:
        """Copies a graph's nodes to where the builder is now. `new` has what stands for its sources."""
        active, history = _active(graph, wanted), {}

        def copied(node: Node, inputs: tuple[Value, ...]) -> Sequence[Value]:
            self.source, op, types = node.source, node.op, tuple(x.type for x in node.outputs)
            assert isinstance(op, Op)
            if not is_counted(node) or active.isdisjoint(node.outputs):
                return self._create(op, inputs, types)
            assert isinstance(op, Loop)
            body = replace(op.body, results=(*op.body.results, *op.body.parameters[: op.carried]))
            results = self.emit(replace(op, body=body), inputs)
            history[node] = results[len(types) :]
            return results[: len(types)]

        self._scope.guards.update(dict.fromkeys(graph.guards))
        new.translate(graph.nodes, copied)
        return Tape(graph, new, active, history, Uses.of(graph))

    def backward(self, tape: Tape, seeds: Iterable[tuple[Value, Value | None]]) -> Sums:
        """The gradients of the tape's values, given those of some."""
        sums = Sums(self)
        for x, g in seeds:
            sums.add(x, g)
        for node in reversed(tape.graph.nodes):
            self.source = f"the gradient of {node.source}"
            gradients = [sums.total(y) if y in tape.active else None for y in node.outputs]
            if any(gradients):
                for x, term in zip(node.inputs, self._terms(tape, node, gradients), strict=False):
                    if x in tape.active:
                        sums.add(x, term)
        return sums

    def _terms(self, tape: Tape, node: Node, gradients: Sequence[Value | None]) -> Sequence[Term]:
        self.tape, self.node = tape, node
        inputs = [tape.new[x] for x in node.inputs]
        if (function := rule_for(node.op)) is None:
            raise UnsupportedError(f"{node.source}: {node.op.name} has no gradient. Train only the parameters after it")
        if node.op.graphs:
            terms = function(self, node.op, gradients, *inputs)
        else:
            terms = function(self, node.op, gradients[0], tape.new[node.outputs[0]], *inputs)
        return terms if isinstance(terms, tuple | list) else [terms]
