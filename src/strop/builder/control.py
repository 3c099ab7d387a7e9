"""Builder methods for branches, loops, state, and calls into Python."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import numpy.typing as npt

from strop.builder.arithmetic import Arithmetic
from strop.builder.core import Operand, Scope
from strop.errors import ModelError
from strop.files.limits import PastLimit
from strop.ir import dims
from strop.ir.dims import Dim, Symbol
from strop.ir.graph import Graph, Guard, Value
from strop.ir.types import BOOL, I64, TensorType
from strop.ops.base import literal
from strop.ops.control import If, Loop
from strop.ops.foreign import Callback


@dataclass
class Step:
    """What one iteration of a loop gives: the next carried values, values to stack, and whether to go on."""

    carried: Sequence[Value]
    stacked: Sequence[Value] = ()
    go: Operand = True


@dataclass
class _Branch:
    scope: Scope
    results: list[Value] = field(default_factory=list)
    state: dict[str, Value] = field(default_factory=dict)
    failure: ModelError | None = None


def _bound_in(scope: Scope) -> set[Symbol]:
    return {symbol for node in scope.nodes for symbol in node.op.binds}


def _require_alike(a: TensorType, b: TensorType, what: str) -> None:
    if (a.dtype, a.rank, a.quantization) != (b.dtype, b.rank, b.quantization):
        raise ModelError(f"{what}: {a} and {b}")


class Control(Arithmetic):
    def variable(self, name: str, initial: Value | TensorType) -> None:
        """Declares state that lasts between runs. It starts as a constant; a bare type is the random key."""
        if name in self._variables:
            return
        root = self._scope
        while root.parent:
            root = root.parent
        type_, start = (initial, None) if isinstance(initial, TensorType) else (initial.type, self.array(initial))
        self._state[name] = before = self._parameter(type_, name, root)
        self._variables[name] = (start, before)

    def read(self, name: str) -> Value:
        return self._state[name]

    def assign(self, name: str, value: Value) -> None:
        wanted = self._state[name].type
        _require_alike(wanted, value.type, f"variable {name!r} cannot change its type")
        with self.rules() as rules:
            for a, b in zip(wanted.shape, value.shape, strict=True):
                rules.equal(a, b, f"the old and new sizes of variable {name!r}")
        self._state[name] = self.reshape(value, wanted.shape)

    def callback(
        self,
        function: str,
        inputs: Sequence[Value],
        results: Sequence[tuple[npt.DTypeLike, Sequence[Dim | None]]],
        attributes: Mapping[str, Any] | None = None,
    ) -> tuple[Value, ...]:
        """Calls a registered Python function. A result's size is None where only the call can tell."""
        sizes: list[Symbol] = []
        types = tuple(
            TensorType(np.dtype(dtype), tuple(self._or_new(dim, sizes) for dim in shape)) for dtype, shape in results
        )
        return self.emit(Callback(function, json.dumps(attributes or {}), types, tuple(sizes)), inputs)

    def _or_new(self, dim: Dim | None, sizes: list[Symbol]) -> Dim:
        if dim is not None:
            return dim
        sizes.append(self.symbol("n"))
        return sizes[-1].dim

    @contextmanager
    def _inside(self, scope: Scope) -> Iterator[None]:
        """Builds in a subgraph. What it assigns is forgotten afterwards."""
        outer, state, self._scope = self._scope, dict(self._state), scope
        try:
            yield
        finally:
            self._scope = outer
            self._state = {name: state.get(name, before) for name, (_, before) in self._variables.items()}

    def _condition(self, x: Operand) -> Value:
        return self.reshape(self.cast(x, BOOL), ())

    def branch(
        self, condition: Operand, then: Callable[[], Sequence[Value]], otherwise: Callable[[], Sequence[Value]]
    ) -> list[Value]:
        """The results of one of two functions, chosen at run time. They may use any value from outside."""
        condition = self._condition(condition)
        if condition.data is not None:
            return list(then() if condition.data else otherwise())
        a, b = branches = [self._try_branch(then), self._try_branch(otherwise)]
        if a.failure and b.failure:
            raise a.failure
        for failed, other in ((a, b), (b, a)):
            if failed.failure:  # it does not suit these shapes, which is an error only if it is taken
                message = literal(str(failed.failure))
                failed.scope = Scope(self._scope, guards={Guard(-1, False, self.source or "a branch", message): None})
                inner = _bound_in(other.scope)
                shapes = [[0 if dims.symbols(d) & inner else d for d in x.shape] for x in other.results]
                with self._inside(failed.scope):
                    zeros = [self.constant(0, x.dtype, quantization=x.quantization) for x in other.results]
                    failed.results = list(map(self.expand, zeros, shapes))
        if len(a.results) != len(b.results):
            raise ModelError(f"the branches give {len(a.results)} and {len(b.results)} results")
        if any(x.rank != y.rank for x, y in zip(a.results, b.results, strict=True)):
            raise self.needs(condition, "the rank of a branch's result")

        count = len(a.results)
        assigned = [
            name for name, now in self._state.items() if any(x.state.get(name, now) is not now for x in branches)
        ]
        for one in branches:
            results = [*one.results, *(one.state.get(name, self._state[name]) for name in assigned)]
            one.results = [self._local(value, one.scope) for value in results]
        sizes: list[Symbol] = []
        types = []
        for x, y in zip(a.results, b.results, strict=True):
            _require_alike(x.type, y.type, "the branches give different types")
            types.append(
                x.type.with_shape(
                    self._or_new(d if d == e else None, sizes) for d, e in zip(x.shape, y.shape, strict=True)
                )
            )
        arguments = list({**a.scope.captures, **b.scope.captures})
        graphs = [
            self._close(x.scope, [self._local(value, x.scope) for value in arguments], x.results) for x in branches
        ]
        outputs = self.emit(If(graphs[0], graphs[1], tuple(types), tuple(sizes)), [condition, *arguments])
        self._state.update(zip(assigned, outputs[count:], strict=True))
        return list(outputs[:count])

    def _try_branch(self, build: Callable[[], Sequence[Value]]) -> _Branch:
        branch = _Branch(Scope(self._scope))
        with self._inside(branch.scope):
            try:
                branch.results, branch.state = list(build()), dict(self._state)
            except PastLimit:
                raise
            except ModelError as error:
                branch.failure = error
        return branch

    def _close(self, scope: Scope, parameters: Sequence[Value], results: Sequence[Value]) -> Graph:
        return Graph(tuple(parameters), tuple(scope.nodes), tuple(results), tuple(scope.guards))

    def loop(
        self, body: Callable[..., Step], initial: Sequence[Value], *, limit: Dim | None = None, go: Operand = True
    ) -> list[Value]:
        """Repeats `body(iteration, *carried)` while it says to go on, at most `limit` times.

        `iteration` is a symbolic integer. Gives the last carried values, then each stacked value with a new first axis.
        The body is built again whenever it turns out to change a size or a variable.
        """
        go, limit = self._condition(go), None if limit is None else dims.maximum(limit, 0)
        always = go.data is not None and bool(go.data)
        initial = list(initial)
        shapes: list[list[Dim | None]] = [list(value.shape) for value in initial]
        assigned: list[str] = []
        while True:
            scope, iteration, sizes = Scope(self._scope), self.symbol("i"), list[Symbol]()
            types = [
                x.type.with_shape(self._or_new(d, sizes) for d in shape)
                for x, shape in zip(initial, shapes, strict=True)
            ]
            with self._inside(scope):
                carried = [self._parameter(type_) for type_ in types]
                held = {name: self._parameter(self._state[name].type) for name in assigned}
                self._state.update(held)
                before = dict(self._state)
                step = body(iteration.dim, *carried)
                again = self._condition(step.go)
                state = dict(self._state)
            if len(step.carried) != len(initial):
                raise ModelError(f"the loop carries {len(initial)} values, but its body gives {len(step.carried)}")
            for x, y in zip(carried, step.carried, strict=True):
                _require_alike(x.type, y.type, "a value changes its type from one iteration to the next")
            settled = [
                [d if d == e else None for d, e in zip(shape, y.shape, strict=True)]
                for shape, y in zip(shapes, step.carried, strict=True)
            ]
            changed = [n for n, now in state.items() if n in held or now is not before.get(n, self._variables[n][1])]
            if (settled, changed) == (shapes, assigned):
                break
            shapes, assigned = settled, changed

        inner = {iteration, *sizes, *_bound_in(scope)}
        counted = limit is not None and always and again.data is not None and bool(again.data)
        if step.stacked and (not counted or any(dims.symbols(*x.shape) & inner for x in step.stacked)):
            return self._loop_appending(body, initial, limit, go, [x.type for x in step.stacked], inner)
        results = [self._local(x, scope) for x in (again, *step.carried, *(state[n] for n in assigned), *step.stacked)]
        graph = self._close(scope, [*carried, *held.values(), *scope.captures.values()], results)
        op = Loop(graph, len(carried) + len(held), limit, iteration, tuple(sizes))
        outputs = self.emit(op, [go, *initial, *(self._state[name] for name in assigned), *scope.captures])
        self._state.update(zip(assigned, outputs[len(initial) : op.carried], strict=True))
        return [*outputs[: len(initial)], *outputs[op.carried :]]

    def _loop_appending(
        self,
        body: Callable[..., Step],
        initial: list[Value],
        limit: Dim | None,
        go: Value,
        stacked: list[TensorType],
        inner: set[Symbol],
    ) -> list[Value]:
        """A loop whose stacks have no size beforehand: each is carried as a growing vector, beside its item's shape."""
        count = len(initial)

        def appending(iteration: Dim, *carried: Value) -> Step:
            step = body(iteration, *carried[:count])
            flats = carried[count + 1 : count + 1 + len(stacked)]
            grown = [
                self.concat([flat, self.reshape(x, [x.size])]) for flat, x in zip(flats, step.stacked, strict=True)
            ]
            shapes = [self.tensor(x.shape, I64) for x in step.stacked]
            return Step([*step.carried, self.tensor(iteration + 1), *grown, *shapes], go=step.go)

        empty = [self.constant([], type_.dtype, quantization=type_.quantization) for type_ in stacked]
        no_shapes = [self.constant([0] * type_.rank, I64) for type_ in stacked]
        results = self.loop(appending, [*initial, self.tensor(0), *empty, *no_shapes], limit=limit, go=go)
        trips, stacks = self.dims(results[count], low=0), []
        for type_, flat, shape in zip(stacked, results[count + 1 :], results[count + 1 + len(stacked) :], strict=False):
            item = [self.dims(shape[i], low=0)[0] if dims.symbols(d) & inner else d for i, d in enumerate(type_.shape)]
            stacks.append(self.reshape(flat, [*trips, *item]))
        return [*results[:count], *stacks]
