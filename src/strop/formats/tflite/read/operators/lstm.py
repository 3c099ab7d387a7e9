"""The LSTM family: float, hybrid and integer, with coupled gates, peepholes, layer norms and projection."""

from collections.abc import Sequence

import numpy as np

from strop.builder import GraphBuilder
from strop.builder.quantized import signed
from strop.errors import ModelError, UnsupportedError
from strop.formats.tflite.read import constants
from strop.formats.tflite.read.operators.layers import activated, biased, plain, real
from strop.formats.tflite.read.operators.recurrent import both_ways, like, projected, scan, time_first
from strop.formats.tflite.read.registry import Node, lowers
from strop.ir.graph import Value
from strop.ir.types import F32, I16, Quantization

# A direction's inputs, counted from its first. Each group is in the order of the gates.
_WEIGHTS, _RECURRENT, _PEEPHOLES, _BIASES, _PROJECTION, _PROJECTION_BIAS = 0, 4, 8, 11, 15, 16
_INPUT, _FORGET, _CELL, _OUTPUT = range(4)
_PEEPHOLE_GATES = (_INPUT, _FORGET, _OUTPUT)
_NORMS = 20  # among the operator's inputs
_GATE_STEP = 2.0**-12  # an integer LSTM feeds its activations int16 numbers in steps of this


def _joined(b: GraphBuilder, parts: Sequence[Value]) -> Value:
    """The gates' weights as one tensor. Quantized ones keep their integers, with a scale for each row."""
    scales = [
        np.broadcast_to(x.quantization.scale, x.data.shape[:1])
        for x in parts
        if x.quantization and x.data is not None and x.quantization.axis in (None, 0)
    ]
    if len(scales) < len(parts):
        return b.concat(parts)
    return b.reinterpret(b.concat([plain(b, x) for x in parts]), Quantization.of(np.concatenate(scales), 0, 0))


class _Direction:
    """One pass over a sequence. `first` is where its weights start among the inputs, and `state` its two variables."""

    def __init__(self, b: GraphBuilder, n: Node, first: int, state: int, *, norms: bool = True) -> None:
        self.b, self.n, self.first, self.state = b, n, first, state
        self.gates = range(_INPUT if n.optional(first + _WEIGHTS) else _FORGET, 4)  # the input gate may be 1 − forget
        self.normalized = norms and n.optional(_NORMS + _FORGET) is not None
        self.integer = n[0].quantization is not None
        if self.integer and len(n.operator.intermediates) != 5:
            raise UnsupportedError("an integer LSTM must have 16-bit gates, which five intermediate tensors describe")

    def run(self, x: Value, extra: Value | None = None, extra_weights: int = 0, *, backward: bool = False) -> Value:
        b, n = self.b, self.n
        sums = projected(b, n, x, self._weights(self.first + _WEIGHTS))
        if extra:
            sums = sums + projected(b, n, extra, self._weights(extra_weights))
        if not self.normalized:
            sums = sums + b.concat([self._vector(self.first + _BIASES + gate) for gate in self.gates])
        self.recurrent = self._weights(self.first + _RECURRENT)
        state = [n.state(self.state + i, x.shape[1]) for i in (0, 1)]
        outputs, last = scan(b, self._step, self._saturated(sums), state, backward=backward)
        for i in (0, 1):
            n.keep(self.state + i, last[i])
        return outputs

    def _weights(self, first: int) -> Value:
        return _joined(self.b, [signed(self.b, self.n.ranked(first + gate, 1, 2)) for gate in self.gates])

    def _vector(self, index: int) -> Value:
        return real(self.b, signed(self.b, self.n[index]))

    def _saturated(self, sums: Value) -> Value:
        """An integer LSTM holds the sums of its gates in int16."""
        if not self.integer:
            return sums
        kept = [constants.quantization(self.n.operator.intermediates[gate]) for gate in self.gates]
        if any(q and q.axis is not None for q in kept):
            raise ModelError("each of its intermediate tensors must have one scale")
        steps = np.array([q.scale if q and self.normalized else _GATE_STEP for q in kept], F32)
        by_unit = self.b.reshape(self.b.full([len(steps), sums.shape[-1] // len(steps)], steps[:, None]), [-1])
        return self.b.clip(sums, by_unit * -32768, by_unit * 32767)

    def _gate(self, gate: int, total: Value, cell: Value) -> Value:
        b, n = self.b, self.n
        if gate != _CELL and n.optional(peephole := self.first + _PEEPHOLES + _PEEPHOLE_GATES.index(gate)):
            total = total + cell * self._vector(peephole)
        if self.normalized:
            total = b.normalize(total, epsilon=1e-8) * self._vector(_NORMS + gate)
            total = total + self._vector(self.first + _BIASES + gate)
        if self.integer:
            total = b.quantize(total, I16, Quantization.of(_GATE_STEP))
        return self._squashed(total) if gate == _CELL else b.map("sigmoid", total)

    def _squashed(self, x: Value) -> Value:
        return self.b.map("tanh", x) if self.integer else activated(self.b, self.n, x)

    def _clipped(self, x: Value, option: str) -> Value:
        return self.b.clip(x, -limit, limit) if (limit := self.n.options[option]) > 0 else x

    def _step(self, now: Value, h: Value, c: Value) -> list[Value]:
        b, n = self.b, self.n
        if n.options["diagonalRecurrentTensors"]:
            fed_back = b.tile(h, [1, len(self.gates)]) * real(b, self.recurrent)
        else:
            fed_back = projected(b, n, h, self.recurrent)
        sums = dict(zip(self.gates, b.split(self._saturated(now + fed_back), len(self.gates), -1), strict=True))
        forget = self._gate(_FORGET, sums[_FORGET], c)
        admit = self._gate(_INPUT, sums[_INPUT], c) if _INPUT in sums else 1 - forget
        c = like(b, self._clipped(forget * c + admit * self._gate(_CELL, sums[_CELL], c), "cellClip"), c)
        output = self._gate(_OUTPUT, sums[_OUTPUT], c) * self._squashed(c)
        if weights := n.optional(self.first + _PROJECTION):
            if self.integer and (q := constants.quantization(hidden := n.operator.intermediates[4])):
                output = b.quantize(output, hidden.dtype, q)
            bias = n.optional(self.first + _PROJECTION_BIAS)
            output = self._clipped(biased(b, projected(b, n, output, weights), bias, output, weights), "projClip")
        return [like(b, output, h), c]


def _basic(b: GraphBuilder, n: Node) -> list[Value]:
    """One matrix serves the input and the last output. The results include both temporaries."""
    h, c = (n.state(index, n.ranked(0, 2).shape[0]) for index in (1, 4))
    joined = b.concat([n[0], h], -1)
    sums = biased(b, projected(b, n, joined, n[2]), n[3], joined, n[2])
    if n[0].quantization:
        sums = b.quantize(sums, I16, Quantization.of(_GATE_STEP))
    admit, candidate, forget, emit = b.split(sums, 4, -1)
    c = b.map("sigmoid", forget) * c + b.map("sigmoid", admit) * b.map("tanh", candidate)
    h = b.map("sigmoid", emit) * b.map("tanh", c)
    n.keep(1, like(b, h, n[1]))
    n.keep(4, like(b, c, n[4]))
    return [h, c, joined, sums]


@lowers("LSTM")
def _lstm(b: GraphBuilder, n: Node) -> Value | list[Value]:
    if n.choice("kernelType", {0: False, 1: True}):
        return _basic(b, n)
    if n[0].rank not in (2, 3):
        raise ModelError(f"the input must have rank 2 or 3, got {n[0].type}")
    direction = _Direction(b, n, 1, 18)
    return direction.run(n[0]) if n[0].rank == 3 else direction.run(n[0][None])[0]


@lowers("UNIDIRECTIONAL_SEQUENCE_LSTM")
def _one_way(b: GraphBuilder, n: Node) -> Value:
    return time_first(b, n, _Direction(b, n, 1, 18).run(time_first(b, n, n[0])))


@lowers("BIDIRECTIONAL_SEQUENCE_LSTM")
def _two_ways(b: GraphBuilder, n: Node) -> list[Value]:
    def run(x: Value, extra: Value | None, backward: bool) -> Value:
        first, state, extra_weights = (18, 37, 44) if backward else (1, 35, 40)
        return _Direction(b, n, first, state, norms=False).run(x, extra, extra_weights, backward=backward)

    return both_ways(b, n, run, 39, 40 + _FORGET)
