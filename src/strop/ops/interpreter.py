"""Runs a graph with NumPy, one node at a time, and checks a graph's types."""

import itertools
import math
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from strop.errors import InputError, ModelError, OtherCase
from strop.ir.dims import Symbol, as_symbol, evaluate, symbols
from strop.ir.graph import Graph, Guard, Node, Value
from strop.ir.structure import check_structure
from strop.ir.types import OBJECT, Array, TensorType, working_type
from strop.ops.base import Op, Rules
from strop.ops.control import If, Loop
from strop.ops.foreign import Callback
from strop.ops.indexing import BadIndex, origin_of_indices
from strop.ops.sizes import Bind


def infer(op: Op, rules: Rules, inputs: Iterable[TensorType]) -> tuple[TensorType, ...]:
    result = op.infer(rules, *inputs)
    return result if isinstance(result, tuple) else (result,)


def compute(op: Op, inputs: Sequence[Array], types: Sequence[TensorType]) -> list[Array]:
    """One operator's results. Narrow types are widened for arithmetic, and each result is rounded once."""
    if not op.moves and not isinstance(op, Callback):
        inputs = [x if x.dtype == OBJECT else x.astype(working_type(x.dtype), copy=False) for x in inputs]
    with np.errstate(all="ignore"):
        results = op.evaluate(*inputs)
        results = results if isinstance(results, tuple) else (results,)
        return [np.asarray(x, t.dtype) for x, t in zip(results, types, strict=True)]


def verify(graph: Graph) -> None:
    """Raises a ModelError unless the graph is well formed and every type follows from its operator's rule."""
    check_structure(graph)
    for node in graph.walk():
        assert isinstance(node.op, Op)
        quantized = node.op.takes_quantized or node.op.moves
        if not quantized and any(value.quantization for value in node.inputs):
            raise ModelError(f"{node.source}: {node.op.name} cannot take a quantized input")
        types = infer(node.op, Rules(), (value.type for value in node.inputs))
        if types != tuple(value.type for value in node.outputs):
            raise ModelError(f"{node.source}: {node.op.name} gives {types}, not {node.outputs}")


class Interpreter:
    """One run of a graph. `poll` is called before each node, and may raise to stop the run."""

    def __init__(self, sizes: dict[Symbol, int], poll: Callable[[], None] = lambda: None) -> None:
        self.sizes, self.poll = sizes, poll

    def run(self, graph: Graph, sources: Sequence[Array]) -> list[Array]:
        """From an array for each of the graph's sources, an array for each of its sinks."""
        arrays = dict(zip(graph.sources, sources, strict=True))
        last_user = {value: node for node in graph.nodes for value in node.inputs}
        for value in graph.sinks:
            last_user.pop(value, None)
        unbound = {symbol for node in graph.nodes for symbol in node.op.binds}
        guards = self._check(graph.guards, unbound)

        def read(values: Iterable[Value]) -> list[Array]:
            return [arrays[value] if value.data is None else value.data for value in values]

        self.poll()
        for node in graph.nodes:
            self.poll()
            arrays.update(zip(node.outputs, self._node(node, read(node.inputs)), strict=True))
            if node.op.binds:
                unbound.difference_update(node.op.binds)
                guards = self._check(guards, unbound)
            for value in node.inputs:
                if last_user.get(value) is node:
                    arrays.pop(value, None)
        return read(graph.sinks)

    def _check(self, guards: Iterable[Guard], unbound: set[Symbol]) -> list[Guard]:
        """Checks the guards whose symbols are known by now, and returns the others."""
        waiting = []
        for guard in guards:
            if not unbound.isdisjoint(symbols(guard.dim, *guard.details)):
                waiting.append(guard)
            elif not guard.holds(evaluate(guard.dim, self.sizes)):
                details = [evaluate(dim, self.sizes) for dim in guard.details]
                message = f"{guard.source}: {guard.message.format(*details)}"
                raise InputError(message) if guard.question is None else OtherCase(message, guard.question, details[0])
        return waiting

    def _node(self, node: Node, inputs: list[Array]) -> list[Array]:
        op = node.op
        assert isinstance(op, Op)
        if isinstance(op, Bind):
            self.sizes[op.symbol] = size = int(inputs[0])
            if not op.symbol.low <= size <= op.symbol.high:
                raise InputError(f"{node.source}: {op.message.format(size)}")
            return []
        if isinstance(op, If):
            results = self.run(op.then if inputs[0] else op.otherwise, inputs[1:])
        elif isinstance(op, Loop):
            results = self._loop(node, op, inputs)
        else:
            known = {symbol: size for symbol, size in self.sizes.items() if symbol not in op.binds}
            try:
                results = compute(op.substituted(known), inputs, [value.type for value in node.outputs])
            except BadIndex as error:
                raise InputError(f"{node.source}: {error}{origin_of_indices(node)}") from None
            except InputError as error:
                raise InputError(f"{node.source}: {error}") from None
            except ValueError:  # NumPy refuses the largest shapes before it tries to allocate
                if not op.binds and any(math.prod(self._shape(value)) >> 46 for value in node.outputs):
                    raise MemoryError(f"{node.source} would be too large for any memory") from None
                raise
        self._bind(op.binds, node.outputs, results)
        for value, array in zip(node.outputs, results, strict=True):
            assert array.shape == self._shape(value), f"{node.source}: {op.name} gave {array.shape} for {value}"
        return results

    def _loop(self, node: Node, op: Loop, inputs: list[Array]) -> list[Array]:
        go, carried, captured = inputs[0], inputs[1 : 1 + op.carried], inputs[1 + op.carried :]
        stacks = [np.empty(self._shape(value), value.dtype) for value in node.outputs[op.carried :]]
        for iteration in itertools.count() if op.limit is None else range(evaluate(op.limit, self.sizes)):
            if not go:
                break
            self.sizes[op.iteration] = iteration
            self._bind(op.sizes, op.body.parameters, carried)
            go, *results = self.run(op.body, [*carried, *captured])
            carried = results[: op.carried]
            for stack, item in zip(stacks, results[op.carried :], strict=True):
                stack[iteration, ...] = item
        return [*carried, *stacks]

    def _bind(self, sizes: Sequence[Symbol], values: Sequence[Value], arrays: Sequence[Array]) -> None:
        for value, array in zip(values, arrays, strict=False):
            for dim, size in zip(value.shape, array.shape, strict=True):
                if (symbol := as_symbol(dim)) and symbol in sizes:
                    self.sizes[symbol] = size

    def _shape(self, value: Value) -> tuple[int, ...]:
        return tuple(evaluate(dim, self.sizes) for dim in value.shape)
