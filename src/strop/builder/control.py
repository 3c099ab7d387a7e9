"""Branches, loops, state, and calls into Python."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np
import numpy.typing as npt

from strop.builder.movement import axis_of
from strop.builder.scope import Scope
from strop.errors import ModelError, UnsupportedError
from strop.files.limits import PastLimit
from strop.ir import dims
from strop.ir.dims import Dim, Symbol
from strop.ir.graph import Graph, Guard, Value
from strop.ir.types import BOOL, I64, TensorType
from strop.ops.base import literal
from strop.ops.control import If, Loop
from strop.ops.foreign import Callback

if TYPE_CHECKING:
    from strop.builder.core import GraphBuilder, Operand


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


def variable(b: GraphBuilder, name: str, initial: Value | TensorType, *, grows: int | None = None) -> None:
    """Declares state that lasts between runs. It starts as a constant; a bare type is the random key.

    Its size may change along the axis `grows`, and along any in which `initial` is empty.
    """
    if name in b._variables:
        return
    root = b._scope
    while root.parent:
        root = root.parent
    type_, start = (initial, None) if isinstance(initial, TensorType) else (initial.type, b.array(initial))
    axes = [axis for axis, size in enumerate(type_.shape) if size == 0]
    axes += [] if grows is None else [axis_of(grows, type_.rank)]
    if axes and start is not None:
        # The last of them is stored outermost, so that what is appended along it follows what is there.
        order = b._stored_orders[name] = (axes[-1], *(axis for axis in range(type_.rank) if axis != axes[-1]))
        shape = [b.symbol("n").dim if axis in axes else type_.shape[axis] for axis in order]
        type_, start = type_.with_shape(shape), start.transpose(order)
    b._state[name] = before = b._parameter(type_, name, root)
    b._variables[name] = (start, before)


def read(b: GraphBuilder, name: str) -> Value:
    order = b._stored_orders.get(name)
    return b.transpose(b._state[name], np.argsort(order).tolist()) if order else b._state[name]


def assign(b: GraphBuilder, name: str, value: Value) -> None:
    wanted, order = b._variables[name][1].type, b._stored_orders.get(name)
    _require_alike(wanted, value.type, f"variable {name!r} cannot change its type")
    if order and b._scope.parent:
        raise UnsupportedError(f"variable {name!r} changes its size, so it cannot be assigned in a branch or a loop")
    value = b.transpose(value, order) if order else value
    with b.rules() as rules:
        shape = [
            rules.equal(new, old, f"the new and old sizes of variable {name!r}") if isinstance(old, int) else new
            for old, new in zip(wanted.shape, value.shape, strict=True)
        ]
    b._state[name] = b.reshape(value, shape)


def callback(
    b: GraphBuilder,
    function: str,
    inputs: Sequence[Value],
    results: Sequence[tuple[npt.DTypeLike, Sequence[Dim | None]]],
    attributes: Mapping[str, Any] | None = None,
) -> tuple[Value, ...]:
    """Calls a registered Python function. A result's size is None where only the call can tell."""
    sizes: list[Symbol] = []
    types = tuple(
        TensorType(np.dtype(dtype), tuple(_or_new(b, dim, sizes) for dim in shape)) for dtype, shape in results
    )
    return b.emit(Callback(function, json.dumps(attributes or {}), types, tuple(sizes)), inputs)


def _or_new(b: GraphBuilder, dim: Dim | None, sizes: list[Symbol]) -> Dim:
    if dim is not None:
        return dim
    sizes.append(b.symbol("n"))
    return sizes[-1].dim


@contextmanager
def _inside(b: GraphBuilder, scope: Scope) -> Iterator[None]:
    """Builds in a subgraph. What it assigns is forgotten afterwards."""
    outer, state, b._scope = b._scope, dict(b._state), scope
    try:
        yield
    finally:
        b._scope = outer
        b._state = {name: state.get(name, before) for name, (_, before) in b._variables.items()}


def _condition(b: GraphBuilder, x: Operand) -> Value:
    return b.reshape(b.cast(x, BOOL), ())


def branch(
    b: GraphBuilder, condition: Operand, then: Callable[[], Sequence[Value]], otherwise: Callable[[], Sequence[Value]]
) -> list[Value]:
    """The results of one of two functions, chosen at run time. They may use any value from outside."""
    condition = _condition(b, condition)
    if condition.data is not None:
        return list(then() if condition.data else otherwise())
    first, second = branches = [_try_branch(b, then), _try_branch(b, otherwise)]
    if first.failure and second.failure:
        raise first.failure
    for failed, other in ((first, second), (second, first)):
        if failed.failure:  # it does not suit these shapes, which is an error only if it is taken
            message = literal(str(failed.failure))
            failed.scope = Scope(b._scope, guards={Guard(-1, False, b.source or "a branch", message): None})
            inner = _bound_in(other.scope)
            shapes = [[0 if dims.symbols(d) & inner else d for d in x.shape] for x in other.results]
            with _inside(b, failed.scope):
                zeros = [b.constant(0, x.dtype, quantization=x.quantization) for x in other.results]
                failed.results = list(map(b.expand, zeros, shapes))
    if len(first.results) != len(second.results):
        raise ModelError(f"the branches give {len(first.results)} and {len(second.results)} results")
    if any(x.rank != y.rank for x, y in zip(first.results, second.results, strict=True)):
        taken = b.assume(b.dims(b.cast(condition, I64), low=0)[0], "the rank of a branch's result")
        return list(then() if taken else otherwise())

    count = len(first.results)
    assigned = [name for name, now in b._state.items() if any(x.state.get(name, now) is not now for x in branches)]
    for one in branches:
        results = [*one.results, *(one.state.get(name, b._state[name]) for name in assigned)]
        one.results = [b._local(value, one.scope) for value in results]
    sizes: list[Symbol] = []
    types = []
    for x, y in zip(first.results, second.results, strict=True):
        _require_alike(x.type, y.type, "the branches give different types")
        types.append(
            x.type.with_shape(_or_new(b, d if d == e else None, sizes) for d, e in zip(x.shape, y.shape, strict=True))
        )
    arguments = list({**first.scope.captures, **second.scope.captures})
    graphs = [_close(b, x.scope, [b._local(value, x.scope) for value in arguments], x.results) for x in branches]
    outputs = b.emit(If(graphs[0], graphs[1], tuple(types), tuple(sizes)), [condition, *arguments])
    b._state.update(zip(assigned, outputs[count:], strict=True))
    return list(outputs[:count])


def _try_branch(b: GraphBuilder, build: Callable[[], Sequence[Value]]) -> _Branch:
    branch = _Branch(Scope(b._scope))
    with _inside(b, branch.scope):
        try:
            branch.results, branch.state = list(build()), dict(b._state)
        except PastLimit:
            raise
        except ModelError as error:
            branch.failure = error
    return branch


def _close(b: GraphBuilder, scope: Scope, parameters: Sequence[Value], results: Sequence[Value]) -> Graph:
    return Graph(tuple(parameters), tuple(scope.nodes), tuple(results), tuple(scope.guards))


def traced(b: GraphBuilder, function: Callable[..., Value], inputs: Sequence[Value]) -> tuple[Graph, list[Value]]:
    """The function as a graph that is not added, and the values for its parameters: `inputs`, then any that it uses."""
    scope = Scope(b._scope)
    with _inside(b, scope):
        parameters = [b._parameter(x.type) for x in inputs]
        result = b._local(function(*parameters))
    return _close(b, scope, [*parameters, *scope.captures.values()], [result]), [*inputs, *scope.captures]


def loop(
    b: GraphBuilder,
    body: Callable[..., Step],
    initial: Sequence[Value],
    *,
    limit: Dim | None = None,
    go: Operand = True,
    peels: bool = False,
) -> list[Value]:
    """Repeats `body(iteration, *carried)` while it says to go on, at most `limit` times.

    `iteration` is a symbolic integer. Gives the last carried values, then each stacked value with a new first axis.
    The body is built again whenever it turns out to change a size or a variable. With `peels`, the first
    iteration may change the rank of a value.
    """
    go, limit = _condition(b, go), None if limit is None else dims.maximum(limit, 0)
    always = go.data is not None and bool(go.data)
    initial = list(initial)
    shapes: list[list[Dim | None]] = [list(value.shape) for value in initial]
    assigned: list[str] = []
    while True:
        scope, iteration, sizes = Scope(b._scope), b.symbol("i"), list[Symbol]()
        types = [
            x.type.with_shape(_or_new(b, d, sizes) for d in shape) for x, shape in zip(initial, shapes, strict=True)
        ]
        with _inside(b, scope):
            carried = [b._parameter(type_) for type_ in types]
            held = {name: b._parameter(b._state[name].type) for name in assigned}
            b._state.update(held)
            before = dict(b._state)
            step = body(iteration.dim, *carried)
            again = _condition(b, step.go)
            state = dict(b._state)
        if len(step.carried) != len(initial):
            raise ModelError(f"the loop carries {len(initial)} values, but its body gives {len(step.carried)}")
        if peels and any(x.rank != y.rank for x, y in zip(carried, step.carried, strict=True)):
            return _first_trip_apart(b, body, initial, limit, go, step.stacked)
        for x, y in zip(carried, step.carried, strict=True):
            _require_alike(x.type, y.type, "a value changes its type from one iteration to the next")
        settled = [
            [d if d == e else None for d, e in zip(shape, y.shape, strict=True)]
            for shape, y in zip(shapes, step.carried, strict=True)
        ]
        changed = [n for n, now in state.items() if n in held or now is not before.get(n, b._variables[n][1])]
        if (settled, changed) == (shapes, assigned):
            break
        shapes, assigned = settled, changed

    inner = {iteration, *sizes, *_bound_in(scope)}
    counted = limit is not None and always and again.data is not None and bool(again.data)
    if step.stacked and (not counted or any(dims.symbols(*x.shape) & inner for x in step.stacked)):
        return _loop_appending(b, body, initial, limit, go, [x.type for x in step.stacked], inner)
    results = [b._local(x, scope) for x in (again, *step.carried, *(state[n] for n in assigned), *step.stacked)]
    graph = _close(b, scope, [*carried, *held.values(), *scope.captures.values()], results)
    op = Loop(graph, len(carried) + len(held), limit, iteration, tuple(sizes))
    outputs = b.emit(op, [go, *initial, *(b._state[name] for name in assigned), *scope.captures])
    b._state.update(zip(assigned, outputs[len(initial) : op.carried], strict=True))
    return [*outputs[: len(initial)], *outputs[op.carried :]]


def _first_trip_apart(
    b: GraphBuilder,
    body: Callable[..., Step],
    initial: list[Value],
    limit: Dim | None,
    go: Value,
    stacked: Sequence[Value],
) -> list[Value]:
    (runs,) = b.dims(b.cast(go, I64), low=0)
    if not b.assume(runs * (1 if limit is None else dims.positive(limit)), "the rank of a loop's result"):
        shapes = ([0, *(size if isinstance(size, int) else 0 for size in x.shape)] for x in stacked)
        return [*initial, *(b.full(shape, 0, x.dtype) for x, shape in zip(stacked, shapes, strict=True))]
    first, count = body(0, *initial), len(initial)
    rest = None if limit is None else limit - 1
    results = b.loop(lambda i, *carried: body(i + 1, *carried), first.carried, limit=rest, go=first.go)
    stacks = []
    for head, tail in zip(first.stacked, results[count:], strict=True):
        stacks.append(b.concat([b.unsqueeze(head, 0), b.reshape(tail, [tail.shape[0], *head.shape])]))
    return [*results[:count], *stacks]


def while_loop(
    b: GraphBuilder, condition: Callable[..., Value], body: Callable[..., Sequence[Value]], initial: Sequence[Value]
) -> list[Value]:
    """Replaces the values by `body(*values)` for as long as `condition(*values)` holds."""

    def step(_: Dim, *values: Value) -> Step:
        results = body(*values)
        if isinstance(results, Value) or len(results) != len(values):
            raise ModelError(f"the body must return a list of {len(values)} values, got {results!r}")
        return Step(results, go=condition(*results))

    return b.loop(step, initial, go=condition(*initial))


def _loop_appending(
    b: GraphBuilder,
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
        grown = [b.concat([flat, b.reshape(x, [x.size])]) for flat, x in zip(flats, step.stacked, strict=True)]
        shapes = [b.tensor(x.shape, I64) for x in step.stacked]
        return Step([*step.carried, b.tensor(iteration + 1), *grown, *shapes], go=step.go)

    empty = [b.constant([], type_.dtype, quantization=type_.quantization) for type_ in stacked]
    no_shapes = [b.constant([0] * type_.rank, I64) for type_ in stacked]
    results = b.loop(appending, [*initial, b.tensor(0), *empty, *no_shapes], limit=limit, go=go)
    trips, stacks = b.dims(results[count], low=0), []
    for type_, flat, shape in zip(stacked, results[count + 1 :], results[count + 1 + len(stacked) :], strict=False):
        item = [b.dims(shape[i], low=0)[0] if dims.symbols(d) & inner else d for i, d in enumerate(type_.shape)]
        stacks.append(b.reshape(flat, [*trips, *item]))
    return [*results[:count], *stacks]
