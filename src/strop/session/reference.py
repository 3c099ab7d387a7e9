"""The reference back end: plain NumPy, with no rewrite but those that define narrow and quantized arithmetic."""

import pickle
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from strop.errors import InputError
from strop.ir.feeds import NO_MEMORY, as_input, bind_shapes, random_key, unboxed
from strop.ir.graph import Graph
from strop.ir.types import Array
from strop.ops.interpreter import Interpreter
from strop.passes import defined_arithmetic
from strop.runtime.cancel import Cancel


class ReferenceRunner:
    def __init__(self, graph: Graph) -> None:
        self.graph = _own_copy(graph)
        self._rewritten, self.metadata = defined_arithmetic(self.graph), graph.metadata
        self.inputs, self.outputs = graph.inputs, graph.outputs
        self.has_state = bool(self._rewritten.variables)

    def new_state(self, seed: int | None) -> dict[str, Array]:
        return {v.name: random_key(seed) if v.initial is None else v.initial.copy() for v in self._rewritten.variables}

    def variables(self, state: dict[str, Array]) -> dict[str, Array]:
        return state

    def run(self, given: Sequence[Any], state: dict[str, Array] | None, cancel: Cancel | None = None) -> list[Array]:
        parameters, state = self._rewritten.parameters, state or {}
        try:
            arrays = [as_input(x.name, x.type, array) for x, array in zip(parameters, given, strict=True)]
            sizes = bind_shapes((x.name, x.type, array.shape) for x, array in zip(parameters, arrays, strict=True))
            results = Interpreter(sizes, (cancel or Cancel()).check).run(self._rewritten, [*arrays, *state.values()])
            results = [result.copy() for result in results]  # they may be views of inputs or weights
        except MemoryError as error:
            raise InputError(f"{NO_MEMORY}: {error}") from None
        state.update(zip(state, results[len(self.outputs) :], strict=True))
        return list(map(unboxed, results[: len(self.outputs)]))


def _own_copy(graph: Graph) -> Graph:
    """Constants may be a user's arrays, which may be overwritten while the session lives."""
    buffers: list[pickle.PickleBuffer] = []
    structure = pickle.dumps(replace(graph, named={}), 5, buffer_callback=buffers.append)
    copy: Graph = pickle.loads(structure, buffers=[bytearray(buffer.raw()) for buffer in buffers])
    return copy
