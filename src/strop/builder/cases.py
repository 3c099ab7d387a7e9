"""Questions: numbers that decide a graph's structure, such as a rank or an axis, but that only a run can tell.

A Session builds such a model for one `Case` at a time. Each answer is checked by a guard, and where that fails, the
Session turns to the case with the true answer. So it compiles once for each structure that occurs.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from strop.builder import narrow, symbolic
from strop.errors import InputError, UnsupportedError
from strop.ir import dims
from strop.ir.dims import Dim, Symbol
from strop.ir.graph import Graph, Guard, Node, Value
from strop.ir.shapes import bind_shapes
from strop.ir.spec import Spec
from strop.ir.types import Array, is_integer
from strop.ops.base import literal
from strop.ops.foreign import Callback
from strop.ops.interpreter import Interpreter

if TYPE_CHECKING:
    from strop.builder.core import GraphBuilder


class NeedsInputs(UnsupportedError):
    """The graph's structure depends on its inputs, and the builder has no case.

    It carries what can be said of the model all the same. The reader fills in `outputs`, as the file declares them.
    """

    inputs: tuple[Spec, ...] = ()
    outputs: tuple[Spec, ...] = ()
    overridable: tuple[Spec, ...] = ()
    metadata: dict[str, str]


def assume(b: GraphBuilder, number: Dim, what: str) -> int:
    """The value that `number` has in the case being built."""
    if isinstance(number, int):
        return number
    low, high = b.facts.bounds(b.facts.simplified(number))
    if low == high:
        return int(low)
    cone, case, question = _Cone(b, number), b._case, len(b._answers)
    if case is None:
        raise cone.needs_inputs(what)
    answer = case.answers[question] if question < len(case.answers) else cone.evaluated()
    if answer is None:
        answer = case.guess()
    b._answers.append(answer)
    message = f"{literal(what)} must not change from one iteration to the next"
    guard = Guard(number - answer, True, b.source or "the graph", message, (number,), question)
    b._scope.add_guard(guard)
    b.facts.learn(guard)
    if cone.nodes or not cone.is_closed:
        b._scope.waits_for = (number,)
    return answer


def array(b: GraphBuilder, value: Value, what: str = "this input") -> Array:
    """The value's elements, for something that decides the graph's structure, such as axes."""
    if (value := narrow.widened_constant(b, value)).data is not None:
        return value.data
    if is_integer(value.dtype):
        shape = [b.assume(size, what) for size in value.shape]
        if dims.at_least(symbolic.MOST_ELEMENTS, dims.product(shape)):
            numbers = [b.assume(number, what) for number in b.dims(b.reshape(value, shape))]
            return np.array(numbers).astype(value.dtype).reshape(shape)
    raise UnsupportedError(f"{what} must be a constant")


def without_ones(b: GraphBuilder, x: Value, axes: Iterable[int]) -> Value:
    """Removes those of the axes that have size 1."""
    ones = [axis for axis in axes if not b.assume(dims.differs(x.shape[axis], 1), "which axes have size 1")]
    return b.squeeze(x, ones)


class _Cone:
    """All that a number is computed from. It `is_closed` unless that includes state, a loop or a user's operator."""

    def __init__(self, b: GraphBuilder, number: Dim) -> None:
        self._b, self._number = b, number
        self._inputs = {parameter: name for name, parameter in b._inputs.items()}
        self._values: set[Value] = set()
        self._symbols: set[Symbol] = set()
        self._given = dims.symbols(*(size for x in self._inputs for size in x.shape))
        self.nodes: set[Node] = set()
        self.is_closed = True
        pending = self._binders(dims.symbols(number))
        while pending:
            if (node := pending.pop()) not in self.nodes:
                self.nodes.add(node)
                self.is_closed &= not (isinstance(node.op, Callback) and node.op.function.startswith("user:"))
                inside = {s for graph in node.op.graphs.values() for inner in graph.walk() for s in inner.op.binds}
                pending += self._binders(node.symbols - inside) + self._makers(node.inputs)

    def _binders(self, symbols: frozenset[Symbol]) -> list[Node]:
        self._symbols |= symbols
        self.is_closed &= all(s in self._b._binders for s in symbols - self._given)
        return [self._b._binders[s] for s in symbols if s in self._b._binders]

    def _makers(self, values: Iterable[Value]) -> list[Node]:
        outer = [self._outermost(x) for x in values if x.data is None]
        self._values.update(outer)
        self.is_closed &= all(x.node or x in self._inputs for x in outer)
        return [x.node for x in outer if x.node]

    def _outermost(self, x: Value) -> Value:
        while x in self._b._stands_for:
            x = self._b._stands_for[x]
        return x

    def evaluated(self) -> int | None:
        """The number for the case's feeds, if the reference interpreter can tell."""
        assert self._b._case
        feeds, scopes = self._b._case.feeds, self._b._scope.open_scopes()
        if not self.is_closed or not feeds.keys() >= set(self._inputs.values()):
            return None
        sizes = bind_shapes((name, x.type, feeds[name].shape) for x, name in self._inputs.items())
        nodes = [node for scope in scopes for node in scope.nodes if node in self.nodes] if self.nodes else []
        nodes = [replace(node, inputs=tuple(map(self._outermost, node.inputs))) for node in nodes]
        guards = [x for scope in scopes for x in scope.guards if self._concerns(x)]
        graph = Graph(tuple(self._inputs), tuple(nodes), (), tuple(guards))
        try:
            Interpreter(sizes).run(graph, [feeds[name] for name in self._inputs.values()])
        except InputError:
            if len(scopes) == 1:
                raise
            return None  # the run may not come this way
        return dims.evaluate(self._number, sizes)

    def _concerns(self, guard: Guard) -> bool:
        return guard.question is None and dims.symbols(guard.dim, *guard.details) <= self._symbols | self._given

    def needs_inputs(self, what: str) -> NeedsInputs:
        causes = [f"the value of {name!r}" for x, name in self._inputs.items() if x in self._values]
        causes += [
            f"the shape of {name!r}"
            for x, name in self._inputs.items()
            if x not in self._values and not self._symbols.isdisjoint(dims.symbols(*x.shape))
        ]
        cause = " and ".join(causes) or "what a run computes"
        error = NeedsInputs(f"{what} depends on {cause}, so only a Session can open this model")
        error.inputs = tuple(Spec.of(name, x.type) for x, name in self._inputs.items())
        error.metadata, error.overridable = self._b.metadata, self._b.overridable
        return error
