"""The parts of a program, collected while it is generated."""

import numpy as np

from strop.backends.cpu.codegen.module import Module
from strop.backends.cpu.kernels.kernel import Buffer
from strop.ir import dims
from strop.ir.graph import Graph, Value
from strop.ir.types import I64, OBJECT, U8, Array
from strop.passes.subnormals import keeping_subnormals
from strop.runtime.memory import aligned
from strop.runtime.program import ALIGNMENT, Failure, PythonCall, State, Status, Step


def _padded(size: int) -> int:
    return size + -size % ALIGNMENT


class Assembly:
    def __init__(self, graph: Graph, module: Module) -> None:
        self.graph, self.module = graph, module
        given = (dims.as_symbol(dim) for value in graph.parameters for dim in value.shape)
        self.sizes = tuple(dict.fromkeys(symbol for symbol in given if symbol))
        self.late = tuple(not dims.symbols(*value.shape).issubset(self.sizes) for value in graph.results)
        self.keeping_subnormals = keeping_subnormals(graph)
        self.failures: dict[Failure, int] = {}
        self.callbacks: list[PythonCall] = []
        self.objects: list[object] = []
        self.steps: list[Step] = []
        self.loops = 0  # around the steps that are being generated
        self.state: list[State] = []
        self.state_bytes = 0
        for variable in graph.variables:
            initial = None if variable.initial is None else variable.initial.copy()  # not a view of the model's file
            self.state.append(State(variable.name, self.state_bytes, initial))
            self.state_bytes += _padded(dims.evaluate(variable.before.size, {}) * variable.before.dtype.itemsize)
        # How far the arena must reach, in terms of the sizes, the number of threads, and maxima of such formulas.
        self.arena_tops: list[dims.Dim] = []
        self.threads: dims.Dim = 1
        self.maxima: dict[dims.Dim, list[dims.Dim]] = {}
        self._constants: dict[Value, Buffer] = {}
        self._offsets: dict[Buffer, int] = {}
        self._weight_bytes = 0

    def status(self, failure: Failure) -> int:
        return self.failures.setdefault(failure, Status.FIRST_FAILURE + len(self.failures))

    def constant(self, value: Value) -> Buffer:
        if value not in self._constants:
            data = value.data
            assert data is not None
            if data.dtype == OBJECT:
                self.objects += list(data.flat)
                data = np.arange(len(self.objects) - data.size, len(self.objects), dtype=I64)
            self._constants[value] = Buffer.of(data)
        return self._constants[value]

    def weight_offset(self, buffer: Buffer) -> int:
        """Weights lie in the order of their first use, so that a run reads them front to back."""
        if buffer not in self._offsets:
            self._offsets[buffer] = self._weight_bytes
            self._weight_bytes += _padded(dims.evaluate(buffer.size, {}))
        return self._offsets[buffer]

    def weights(self) -> Array:
        weights = aligned(self._weight_bytes)
        for buffer, offset in self._offsets.items():
            assert buffer.data is not None
            weights[offset : offset + buffer.data.nbytes].view(buffer.data.dtype).reshape(buffer.data.shape)[...] = (
                buffer.data
            )
        return weights.view(U8)
