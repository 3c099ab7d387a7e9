"""The reference back end: plain NumPy, with no rewrite but those that define narrow and quantized arithmetic."""

import pickle
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from strop.errors import InputError
from strop.ir.boxes import unboxed
from strop.ir.graph import Graph
from strop.ir.shapes import bind_shapes
from strop.ir.types import Array
from strop.ops.interpreter import Interpreter
from strop.passes import defined_arithmetic
from strop.runtime.cancel import Cancel
from strop.runtime.feeds import NO_MEMORY, as_input
from strop.runtime.outputs import Out, check_shape
from strop.runtime.program import State
from strop.runtime.variables import Variables


class ReferenceRunner:
    devices: tuple[str, ...] = ("cpu",)

    def __init__(self, graph: Graph) -> None:
        self.graph = _own_copy(graph)
        self._rewritten, self.metadata = defined_arithmetic(self.graph), graph.metadata
        self.inputs, self.outputs = graph.inputs, graph.outputs
        self.answers, self.overridable = graph.answers, graph.overridable
        self.state = tuple(map(State.of, self._rewritten.variables))

    def run(
        self, given: Sequence[Any], state: Variables | None, cancel: Cancel | None = None, out: Out | None = None
    ) -> list[Array]:
        graph, variables = self._rewritten, state.each if state else []
        try:
            arrays = [as_input(x.name, x.type, array) for x, array in zip(graph.parameters, given, strict=True)]
            arrays += [variable.array for variable in variables]
            sizes = bind_shapes((x.name, x.type, array.shape) for x, array in zip(graph.sources, arrays, strict=True))
            results = Interpreter(sizes, (cancel or Cancel()).check).run(graph, arrays)
            results = [result.copy() for result in results]  # they may be views of inputs or weights
        except MemoryError as error:
            raise InputError(f"{NO_MEMORY}: {error}") from None
        for i, array in (out or {}).items():
            check_shape(self.outputs[i].name, array, results[i].shape)
        for variable, value in zip(variables, results[len(self.outputs) :], strict=True):
            variable.assign(value)
        return list(map(unboxed, results[: len(self.outputs)]))


def _own_copy(graph: Graph) -> Graph:
    """Constants may be a user's arrays, which may be overwritten while the session lives."""
    buffers: list[pickle.PickleBuffer] = []
    structure = pickle.dumps(replace(graph, named={}), 5, buffer_callback=buffers.append)
    copy: Graph = pickle.loads(structure, buffers=[bytearray(buffer.raw()) for buffer in buffers])
    return copy
