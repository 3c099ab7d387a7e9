"""RNN, GRU and LSTM: one product for the inputs of all steps, then a loop with one recurrent product a step."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

from strop.builder import GraphBuilder
from strop.builder.recurrent import Cell, Function, gru_cell, unrolled
from strop.errors import ModelError, UnsupportedError
from strop.formats.onnx.read.operators.elementwise import activated
from strop.formats.onnx.read.operators.linear import transposed
from strop.formats.onnx.read.operators.quantized import dynamic_product
from strop.formats.onnx.read.registry import Node, counted, operator
from strop.ir.dims import Dim
from strop.ir.graph import Value
from strop.ir.records import record

_BACKWARDS = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}
_PARAMETERS = {
    **dict.fromkeys(("Relu", "Tanh", "Sigmoid", "Softsign", "Softplus"), ()),
    **dict.fromkeys(("LeakyRelu", "ThresholdedRelu", "Elu"), ("alpha",)),
    **dict.fromkeys(("Affine", "ScaledTanh", "HardSigmoid"), ("alpha", "beta")),
}


@record
class _Direction:
    gates: Value
    cell: Cell


def _activations(b: GraphBuilder, node: Node, *defaults: str) -> Iterator[list[Function]]:
    """Those of each direction. They take their parameters in turn from the node's lists."""
    given = {name: list(node.get(f"activation_{name}", [])) for name in ("alpha", "beta")}
    names = iter(node.get("activations") or defaults * 2)

    def function(spelled: str) -> Function:
        if (op := next((known for known in _PARAMETERS if known.lower() == spelled.lower()), None)) is None:
            raise UnsupportedError(f"there is no activation {spelled!r}")
        attributes = {name: given[name].pop(0) for name in _PARAMETERS[op] if given[name]}
        return partial(activated, b, replace(node, op=op, attributes=attributes))

    for _ in node.choice("direction", "forward", _BACKWARDS):
        yield [function(next(names, default)) for default in defaults]


def _clipped(b: GraphBuilder, node: Node, x: Value) -> Value:
    if not (limit := node.get("clip", math.inf)) > 0:
        raise ModelError(f"clip must be positive, got {limit}")
    return b.clip(x, -limit, limit) if limit < math.inf else x


def _time_first(b: GraphBuilder, node: Node, x: Value) -> Value:
    return b.move_axis(x, 1, 0) if node.get("layout") else x


def _project(b: GraphBuilder, x: Value, weights: Value) -> Value:
    return b.widened(x) @ transposed(b, b.widened(weights))


def _with_bias(b: GraphBuilder, gates: Value, bias: Value | None, direction: int) -> Value:
    """The input's bias and the recurrence's, added together."""
    return gates + b.sum(b.reshape(b.widened(bias[direction]), [2, -1]), 0) if bias else gates


def _run(
    b: GraphBuilder,
    node: Node,
    x: Value,
    r: Value,
    hidden: Dim,
    directions: Sequence[_Direction],
    lengths: Value | None,
    initial: Sequence[Value | None],
) -> tuple[Value, ...]:
    """All outputs, then each last state."""
    with b.rules() as rules:
        rules.equal(hidden, node.get("hidden_size", hidden), "hidden_size and the size of the recurrent weights")
        rules.equal(r.shape[0], len(directions), "the numbers of directions and of sets of weights")

    def one_way(index: int, direction: _Direction, backwards: bool) -> list[Value]:
        zero = b.tensor(0, direction.gates.dtype)
        starts = [b.widened(_time_first(b, node, given)[index]) if given else zero for given in initial]
        states = [b.expand(start, [direction.gates.shape[1], hidden]) for start in starts]
        results = unrolled(b, direction.cell, direction.gates, states, lengths, backwards=backwards)
        if lengths and any(initial):  # in ONNX Runtime an empty sequence ends in zeros, and not in its first state
            results[1:] = [b.where(lengths[:, None] > 0, state, 0) for state in results[1:]]
        return [b.restore_type(y, x.dtype) for y in results]

    ways = map(one_way, range(2), directions, node.choice("direction", "forward", _BACKWARDS))
    outputs, *states = zip(*ways, strict=True)
    y = b.stack(outputs, 1)
    return b.move_axis(y, 2, 0) if node.get("layout") else y, *(_time_first(b, node, b.stack(s)) for s in states)


@operator("RNN", ranks="3 3 3 2 1 3")
def rnn(
    b: GraphBuilder,
    node: Node,
    x: Value,
    w: Value,
    r: Value,
    bias: Value | None = None,
    lengths: Value | None = None,
    initial: Value | None = None,
) -> tuple[Value, ...]:
    def direction(d: int, f: Function) -> _Direction:
        weights, gates = r[d], _with_bias(b, _project(b, _time_first(b, node, x), w[d]), bias, d)
        return _Direction(gates, lambda given, h: [f(_clipped(b, node, given + _project(b, h, weights)))])

    directions = [direction(d, *functions) for d, functions in enumerate(_activations(b, node, "Tanh"))]
    return _run(b, node, x, r, r.shape[2], directions, lengths, [initial])


@operator("GRU", ranks="3 3 3 2 1 3")
def gru(
    b: GraphBuilder,
    node: Node,
    x: Value,
    w: Value,
    r: Value,
    bias: Value | None = None,
    lengths: Value | None = None,
    initial: Value | None = None,
) -> tuple[Value, ...]:
    def direction(d: int, gate: Function, squash: Function) -> _Direction:
        f, g = (lambda v: gate(_clipped(b, node, v))), (lambda v: squash(_clipped(b, node, v)))
        weights, gates = transposed(b, b.widened(r[d])), _project(b, _time_first(b, node, x), w[d])
        if bias and reset_last:  # then the reset gate scales the recurrence's bias too
            own, recurrent = b.split(b.widened(bias[d]), 2)
            return _Direction(gates + own, gru_cell(b, weights, recurrent, f, g, reset_last=True))
        return _Direction(_with_bias(b, gates, bias, d), gru_cell(b, weights, None, f, g, reset_last=reset_last))

    reset_last = bool(node.get("linear_before_reset"))
    directions = [direction(d, *functions) for d, functions in enumerate(_activations(b, node, "Sigmoid", "Tanh"))]
    return _run(b, node, x, r, r.shape[2], directions, lengths, [initial])


@operator("LSTM", ranks="3 3 3 2 1 3 3 2", most_inputs=8)
@operator("com.microsoft.DynamicQuantizeLSTM", ranks="3 3 3 2 1 3 3 2", most_inputs=12)
def lstm(
    b: GraphBuilder,
    node: Node,
    x: Value,
    w: Value,
    r: Value,
    bias: Value | None = None,
    lengths: Value | None = None,
    initial_h: Value | None = None,
    initial_c: Value | None = None,
    peepholes: Value | None = None,
    *quantization: Value,
) -> tuple[Value, ...]:
    """The quantized form has transposed integer weights, and ends with the scale and zero point of each."""
    counted(quantization, 0 if node.op == "LSTM" else 4, "scales and zero points")

    def product(weights: Value, parameters: Sequence[Value], d: int) -> Function:
        matrix, own = weights[d], [parameter[d] for parameter in parameters]
        return lambda v: dynamic_product(b, v, matrix, *own) if own else _project(b, v, matrix)

    def direction(d: int, f: Function, g: Function, squash: Function) -> _Direction:
        recurrence = product(r, quantization[2:], d)
        peeps = b.split(b.widened(peepholes[d]), 3) if peepholes else []

        def gate(total: Value, index: int, c: Value) -> Value:
            return f(_clipped(b, node, total + peeps[index] * c if peeps else total))

        def cell(given: Value, h: Value, c: Value) -> list[Value]:
            entering, leaving, forgetting, candidate = b.split(given + recurrence(h), 4, 1)
            admitted = gate(entering, 0, c)
            kept = 1 - admitted if node.get("input_forget") else gate(forgetting, 2, c)
            c = kept * c + admitted * g(_clipped(b, node, candidate))
            return [gate(leaving, 1, c) * squash(c), c]

        return _Direction(_with_bias(b, product(w, quantization[:2], d)(_time_first(b, node, x)), bias, d), cell)

    activations = _activations(b, node, "Sigmoid", "Tanh", "Tanh")
    directions = [direction(d, *functions) for d, functions in enumerate(activations)]
    return _run(b, node, x, r, r.shape[1 if quantization else 2], directions, lengths, [initial_h, initial_c])
