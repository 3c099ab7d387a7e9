"""LSTMs, GRUs and plain recurrent layers."""

from collections.abc import Sequence

from strop.builder import GraphBuilder
from strop.builder.recurrent import Cell, unrolled
from strop.errors import ModelError
from strop.formats.pytorch.read.operators.activations import dropped
from strop.formats.pytorch.read.operators.linear import dense
from strop.formats.pytorch.read.registry import Node, operator
from strop.ir.graph import Value


def _cell(b: GraphBuilder, kind: str, weight: Value, bias: Value | None, projection: Value | None = None) -> Cell:
    """From what the input adds to the gates, and the state, the next state."""

    def lstm(given: Value, h: Value, c: Value) -> list[Value]:
        admit, forget, candidate, emit = b.split(given + dense(b, h, weight, bias), 4, -1)
        c = b.sigmoid(forget) * c + b.sigmoid(admit) * b.tanh(candidate)
        h = b.sigmoid(emit) * b.tanh(c)
        return [dense(b, h, projection) if projection else h, c]

    def gru(given: Value, h: Value) -> list[Value]:
        own, past = b.split(given, 3, -1), b.split(dense(b, h, weight, bias), 3, -1)
        reset, update = (b.sigmoid(own[i] + past[i]) for i in range(2))
        return [(1 - update) * b.tanh(own[2] + reset * past[2]) + update * h]

    def plain(given: Value, h: Value) -> list[Value]:
        return [(b.tanh if "tanh" in kind else b.relu)(given + dense(b, h, weight, bias))]

    return lstm if kind.startswith("lstm") else gru if kind.startswith("gru") else plain


def _state(n: Node, hx: Sequence[Value], rank: int) -> list[Value]:
    if len(hx) != (2 if "lstm" in n.name else 1) or any(x.rank != rank for x in hx):
        raise ModelError("its state does not suit it")
    return n.operands(*hx)


@operator("lstm_cell gru_cell rnn_tanh_cell rnn_relu_cell", ranks="2 * 2 2")
def one_step(
    b: GraphBuilder,
    n: Node,
    x: Value,
    hx: Sequence[Value],
    w_ih: Value,
    w_hh: Value,
    b_ih: Value | None = None,
    b_hh: Value | None = None,
) -> list[Value]:
    x, w_ih, w_hh = n.operands(x, w_ih, w_hh)
    return _cell(b, n.name, w_hh, b_hh)(dense(b, x, w_ih, b_ih), *_state(n, hx, 2))


@operator("lstm.input gru.input rnn_tanh.input rnn_relu.input", ranks="3")
def layers(
    b: GraphBuilder,
    n: Node,
    x: Value,
    hx: Sequence[Value],
    params: Sequence[Value],
    has_biases: bool,
    num_layers: int,
    dropout: float,
    train: bool,
    bidirectional: bool,
    batch_first: bool,
) -> list[Value]:
    """Each layer and direction has two weights, perhaps their biases, and perhaps a projection."""
    directions, least, state = 1 + bool(bidirectional), 4 if has_biases else 2, _state(n, hx, 3)
    each, rest = divmod(len(params), max(num_layers, 1) * directions)
    if rest or num_layers < 1 or each - least not in (0, 1):
        raise ModelError(f"{len(params)} weights do not suit {num_layers} layers")
    x, finals = n.operand(b.move_axis(x, 0, 1) if batch_first else x), []
    for layer in range(num_layers):
        x = dropped(b, x, dropout)[0] if layer and train and dropout else x
        outputs = []
        for index in range(layer * directions, (layer + 1) * directions):
            own = n.operands(*params[index * each : (index + 1) * each])
            biases = own[2:4] if has_biases else [None, None]
            cell = _cell(b, n.name, own[1], biases[1], *own[least:])
            gates, initial = dense(b, x, own[0], biases[0]), [part[index] for part in state]
            output, *last = unrolled(b, cell, gates, initial, None, backwards=index % directions == 1)
            outputs.append(output)
            finals.append(last)
        x = b.concat(outputs, -1)
    return [b.move_axis(x, 0, 1) if batch_first else x, *(b.stack(parts) for parts in zip(*finals, strict=True))]
