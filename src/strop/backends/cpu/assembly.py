"""The parts of a program, collected while its schedule is turned into code."""

from __future__ import annotations

from functools import partial

import numpy as np

from strop.backends.cpu.codegen.module import Module
from strop.backends.cpu.emitting import KernelCode, emit
from strop.backends.cpu.packing import Packing, plain_pieces
from strop.backends.cpu.stages import choose_tunings
from strop.ir import dims
from strop.ir.graph import Graph
from strop.ir.types import I64, OBJECT
from strop.runtime.program import Failure, PythonCall, State, Status, Step
from strop.runtime.weights import Pending
from strop.schedule.buffers import Buffer
from strop.schedule.kernels import KernelSpec


class Assembly:
    def __init__(self, graph: Graph, module: Module, beside: Assembly | None = None) -> None:
        """One that lies `beside` another, in the same module, adds to its table of weights."""
        self.graph, self.module = graph, module
        self.entry: str = f"{beside.entry}.next" if beside else "entry"
        given = (dims.as_symbol(dim) for value in graph.parameters for dim in value.shape)
        self.sizes = tuple(dict.fromkeys(symbol for symbol in given if symbol))
        self.late = tuple(not dims.symbols(*value.shape).issubset(self.sizes) for value in graph.results)
        self.state = list(map(State.of, graph.variables))
        self.kernels: dict[KernelSpec, KernelCode] = {}
        # In the order of their first use, so that a run reads them front to back.
        self.weights: list[Pending] = beside.weights if beside else []
        self.failures: dict[Failure, int] = {}
        self.callbacks: list[PythonCall] = []
        self.objects: list[object] = []
        self.steps: list[Step] = []
        self.loops = 0  # around the steps that are being generated
        # How far the arena must reach, in terms of the sizes, the number of threads, and maxima of such formulas.
        self.arena_tops: list[dims.Dim] = []
        self.threads: dims.Dim = 1
        self.maxima: dict[dims.Dim, list[dims.Dim]] = {}
        self._weight_numbers: dict[tuple[Buffer, Packing | None], int] = {}

    def kernel(self, spec: KernelSpec) -> KernelCode:
        if (code := self.kernels.get(spec)) is None:
            code = self.kernels[spec] = emit(spec, choose_tunings(spec, self.module.target), self.module)
        return code

    def status(self, failure: Failure) -> int:
        return self.failures.setdefault(failure, Status.FIRST_FAILURE + len(self.failures))

    def weight_number(self, buffer: Buffer, format_: Packing | None) -> int:
        if (buffer, format_) not in self._weight_numbers:
            self._weight_numbers[buffer, format_] = len(self.weights)
            self.weights.append(self._pending(buffer, format_))
        return self._weight_numbers[buffer, format_]

    def _pending(self, buffer: Buffer, format_: Packing | None) -> Pending:
        data = buffer.data
        assert data is not None
        if format_:
            q = buffer.quantization
            return Pending(
                format_.size, partial(format_.pieces, buffer), (data, q.scale, q.zero_point) if q else (data,)
            )
        if data.dtype == OBJECT:
            self.objects += list(data.flat)
            data = np.arange(len(self.objects) - data.size, len(self.objects), dtype=I64)
        return Pending(data.nbytes, partial(plain_pieces, data), (data,))
