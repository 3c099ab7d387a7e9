"""RNN, GRU and LSTM cells, and sequences of them: one product for the inputs of all steps, then a loop."""

from functools import partial

from strop.builder import GraphBuilder, recurrent
from strop.builder.recurrent import Cell, Function
from strop.builder.symbolic import content
from strop.errors import ModelError, UnsupportedError
from strop.formats.openvino.read.registry import Node, operator
from strop.ir.graph import Value
from strop.ops.movement import Expand

_DEFAULTS = {"RNN": ["tanh"], "GRU": ["sigmoid", "tanh"], "LSTM": ["sigmoid", "tanh", "tanh"]}
_GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}
_BACKWARDS = {"forward": [False], "reverse": [True], "backward": [True], "bidirectional": [False, True]}


def _kind(n: Node) -> str:
    return n.type.removesuffix("Cell").removesuffix("Sequence")


def _activation(b: GraphBuilder, name: str, limit: float) -> Function:
    if name not in ("sigmoid", "tanh", "relu"):
        raise UnsupportedError(f"there is no activation {name!r}")
    function = b.relu if name == "relu" else partial(b.map, name)
    return lambda x: function(b.clip(x, -limit, limit) if limit else x)


def _direction(b: GraphBuilder, n: Node, x: Value, w: Value, r: Value, bias: Value | None) -> tuple[Value, Cell]:
    """What the input adds to the gates, and the cell that takes it."""
    kind, hidden = _kind(n), r.shape[-1]
    n.expect(r, [_GATES[kind] * hidden, n.integer("hidden_size", 0) or hidden], "the recurrent weights")
    n.expect(w, [_GATES[kind] * hidden, x.shape[-1]], "the weights")
    if bias:
        n.expect(bias, [(_GATES[kind] + (kind == "GRU" and n.flag("linear_before_reset"))) * hidden], "the bias")
    if len(names := n.words("activations", _DEFAULTS[kind])) < len(_DEFAULTS[kind]):
        raise ModelError(f"it needs {len(_DEFAULTS[kind])} activations, got {names}")
    if (limit := n.real("clip", 0.0)) < 0:
        raise ModelError(f"clip must not be negative, got {limit}")
    f, *others = (_activation(b, name, limit) for name in names)
    gates, weights = x @ b.transpose(w, [1, 0]), b.transpose(r, [1, 0])
    gates = gates + b.narrow(bias, 0, 0, w.shape[0]) if bias else gates
    if kind == "RNN":
        return gates, lambda given, h: [f(given + h @ weights)]
    if kind == "GRU":  # a fourth bias belongs to the candidate's recurrence
        own = b.pad(bias[3 * hidden :], [2 * hidden], [0]) if bias and n.flag("linear_before_reset") else None
        return gates, recurrent.gru_cell(b, weights, own, f, others[0], reset_last=n.flag("linear_before_reset"))
    order, squash = n.keyword("weights_format", "fico", "icof", "ifco", "ifoc", "iofc"), _activation(b, names[2], 0)

    def cell(given: Value, h: Value, c: Value) -> list[Value]:
        gate = dict(zip(order, b.split(given + h @ weights, 4, 1), strict=True))
        c = (1 - f(gate["i"]) if n.flag("input_forget") else f(gate["f"])) * c + f(gate["i"]) * others[0](gate["c"])
        return [f(gate["o"]) * squash(c), c]

    return gates, cell


def _operands(
    n: Node, rest: tuple[Value, ...], rank: int, between: int = 0
) -> tuple[tuple[Value, ...], Value, Value, Value | None]:
    """The states, which have `rank` axes as the weights have; then, after some other inputs, the weights and the bias.

    The first revision of the LSTM has peepholes after those, which converters leave zero.
    """
    count = 2 if _kind(n) == "LSTM" else 1
    if not 2 <= len(parameters := rest[count + between :]) <= 2 + count:
        raise ModelError(f"it cannot take {1 + len(rest)} inputs")
    w, r, *more = parameters
    if wrong := next((x for x in (*rest[:count], w, r) if x.rank != rank), None):
        raise ModelError(f"its states and weights must have rank {rank}, got {wrong.type}")
    if any(peepholes.data is None or peepholes.data.any() for peepholes in more[1:]):
        raise UnsupportedError("peepholes are not supported")
    return rest[:count], w, r, more[0] if more else None


@operator("RNNCell", "GRUCell", "LSTMCell", ranks="2")
def one_step(b: GraphBuilder, n: Node, x: Value, *rest: Value) -> list[Value]:
    states, w, r, bias = _operands(n, rest, 2)
    gates, cell = _direction(b, n, x, w, r, bias)
    return cell(gates, *(b.expand(state, [x.shape[0], r.shape[-1]]) for state in states))


@operator("RNNSequence", "GRUSequence", "LSTMSequence", ranks="3")
def sequence(b: GraphBuilder, n: Node, x: Value, *rest: Value) -> list[Value]:
    """x is [batch, time, size], states are [batch, direction, hidden], and the output has time before hidden."""
    states, w, r, bias = _operands(n, rest, 3, between=1)
    if len(directions := n.choice("direction", _BACKWARDS)) != w.shape[0]:
        raise ModelError(f"weights {w.type} do not suit {len(directions)} directions")
    lengths = rest[len(states)]
    ways = []
    for d, backwards in enumerate(directions):
        gates, cell = _direction(b, n, b.move_axis(x, 1, 0), w[d], r[d], bias and bias[d])
        initial = [b.expand(state[:, d], [x.shape[0], r.shape[-1]]) for state in states]
        ways.append(recurrent.unrolled(b, cell, gates, initial, _uneven(b, lengths, x), backwards=backwards))
    outputs, *last = zip(*ways, strict=True)
    return [b.move_axis(b.stack(outputs), 2, 0), *(b.stack(state, 1) for state in last)]


def _uneven(b: GraphBuilder, lengths: Value, x: Value) -> Value | None:
    """The input is never left out, but mostly says that every sequence has all the steps."""
    known = content(lengths.operands[0] if isinstance(lengths.op, Expand) else lengths)
    return None if known is not None and all(length == x.shape[1] for length in known.ravel()) else lengths
