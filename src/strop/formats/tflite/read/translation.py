"""Walks a subgraph, lowering each operator into the builder."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from strop.builder import GraphBuilder
from strop.errors import ModelError
from strop.formats.tflite.read import constants
from strop.formats.tflite.read.model import Model, Operator, Subgraph, Tensor
from strop.formats.tflite.read.registry import Complex, Item, Node, TfliteOperator, lowering_of
from strop.ir.dims import Dim
from strop.ir.graph import Value
from strop.ir.types import is_float


class Translation:
    """One model on its way into one builder."""

    def __init__(self, model: Model, b: GraphBuilder) -> None:
        self.model, self.b = model, b
        self.initializing = False  # inside CALL_ONCE
        self.first_values: dict[str, Value] = {}  # of resource variables
        self.tables: dict[str, tuple[Value, Value]] = {}
        self._constants: dict[Tensor, Item] = {}
        self._state_names: dict[Tensor, str] = {}
        self._numbers = {graph: number for number, graph in enumerate(model.subgraphs)}
        self._running: list[Subgraph] = []

    def subgraph(self, index: int) -> Subgraph:
        if not 0 <= index < len(self.model.subgraphs):
            raise ModelError(f"there is no subgraph {index}")
        return self.model.subgraphs[index]

    def call(self, index: int, arguments: Sequence[Item]) -> list[Item]:
        """A subgraph's outputs, built in place."""
        graph = self.subgraph(index)
        if len(arguments) != len(graph.inputs):
            raise ModelError(f"subgraph {index} takes {len(graph.inputs)} inputs, got {len(arguments)}")
        with self.b.nested():
            return self.run(graph, dict(zip(graph.inputs, arguments, strict=True)), graph.outputs)

    def run(self, graph: Subgraph, given: Mapping[Tensor, Item], wanted: Sequence[Tensor]) -> list[Item]:
        if graph in self._running:
            raise ModelError("a subgraph calls itself")
        self._running.append(graph)
        try:
            items = dict(given)
            for index, operator in enumerate(graph.operators):
                with self.b.at(self._place(graph, index, operator)):
                    inputs = [self._operand(tensor, items, graph) for tensor in operator.inputs]
                    items.update(zip(operator.outputs, self._lower(Node(operator, inputs, self)), strict=True))
            return [self._item(tensor, items, graph) for tensor in wanted]
        finally:
            self._running.pop()

    def _place(self, graph: Subgraph, index: int, operator: Operator) -> str:
        name = f" {operator.outputs[0].name!r}" if operator.outputs and operator.outputs[0].name else ""
        number = self._numbers[graph]
        return f"subgraph {number}, " * bool(number) + f"node {index}{name} ({operator.name})"

    def _lower(self, n: Node) -> list[Item]:
        lowering = lowering_of(n.operator)
        assert lowering, "the reader has refused the others"
        lowering.check_node(n)
        results = self._results(lowering, n)
        if len(results) != len(n.operator.outputs):
            raise ModelError(f"it must have {len(results)} outputs, got {len(n.operator.outputs)}")
        pairs = zip(results, n.operator.outputs, strict=True)
        return [self._named(self.stored(item, tensor, moved=lowering.moves), tensor) for item, tensor in pairs]

    def _named(self, item: Item, tensor: Tensor) -> Item:
        named = tensor.name and len(self._running) == 1
        return self.b.name(item, tensor.name) if named and isinstance(item, Value) else item

    def _results(self, lowering: TfliteOperator, n: Node) -> list[Item]:
        if lowering.moves and any(isinstance(item, Complex) for item in n.items):
            real, imag = (
                self._results(lowering, Node(n.operator, [getattr(x, half, x) for x in n.items], self))
                for half in ("real", "imag")
            )
            return [
                Complex(x, y) if tensor.is_complex and isinstance(x, Value) and isinstance(y, Value) else x
                for x, y, tensor in zip(real, imag, n.operator.outputs, strict=False)
            ]
        return lowering.apply(self.b, n, n.items)

    def stored(self, item: Item, tensor: Tensor, *, moved: bool = False) -> Item:
        """A result in the type that its tensor declares."""
        if not isinstance(item, Value):
            return item
        q = constants.quantization(tensor)
        if q and (is_float(item.dtype) or (item.quantization and not moved)):
            return self.b.quantize(item, tensor.dtype, q)
        if item.dtype != tensor.dtype:
            raise ModelError(f"its output must be {item.dtype.name}, but is declared as {tensor.dtype.name}")
        return self.b.reinterpret(item, q)

    def _operand(self, tensor: Tensor | None, items: Mapping[Tensor, Item], graph: Subgraph) -> Item | None:
        """A variable is left for its node to read, which knows the batch size."""
        return (
            None if tensor is None or (tensor.is_variable and tensor not in items) else self._item(tensor, items, graph)
        )

    def _item(self, tensor: Tensor, items: Mapping[Tensor, Item], graph: Subgraph) -> Item:
        if tensor in items:
            return items[tensor]
        if tensor.is_variable:
            return self.b.read(self.state_name(tensor))
        if tensor not in self._constants:
            if tensor.data is None and 0 not in tensor.shape and not tensor.sparsity:
                raise ModelError(f"tensor {tensor.name!r} is used before anything gives it a value")
            with self.b.at(f"tensor {tensor.name!r}"):
                array, q = constants.decode(self.b, tensor, graph.tensors)
                if tensor.is_complex:
                    self._constants[tensor] = Complex(self.b.constant(array.real), self.b.constant(array.imag))
                else:
                    name = tensor.name or f"constant {len(self._constants)}"
                    constant = self.b.as_weight(self.b.constant(array, quantization=q), name)
                    self._constants[tensor] = self._named(constant, tensor)
        return self._constants[tensor]

    def state_name(self, tensor: Tensor, batch: Dim | None = None) -> str:
        """The variable behind a tensor that operators update in place. It starts as real zeros.

        It follows a fixed batch size other than the file's, as `shapes` may give.
        """
        if tensor not in self._state_names:
            self._state_names[tensor] = name = f"{tensor.name or 'state'}#{len(self._state_names)}"
            shape = (batch, tensor.shape[1]) if isinstance(batch, int) and len(tensor.shape) == 2 else tensor.shape
            self.b.variable(name, self.zeros(replace(tensor, shape=shape)))
        return self._state_names[tensor]

    def zeros(self, tensor: Tensor) -> Value:
        what, q = f"the state {tensor.name!r}", constants.quantization(tensor)
        self.b.afford(self.b.stated_size(tensor.shape, tensor.dtype, what) * tensor.dtype.itemsize, what)
        zeros = self.b.constant(np.zeros(tensor.shape, tensor.dtype), quantization=q)
        if q and q.zero_point.any():
            zero_point = q.parameters(tensor.shape)[1].astype(tensor.dtype)
            zeros = self.b.constant(np.full(tensor.shape, zero_point), quantization=q)
        return zeros
