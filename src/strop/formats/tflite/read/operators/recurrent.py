"""Plain recurrent layers, SVDF and Circle's GRU, and what all layers over sequences share."""

from collections.abc import Callable, Sequence

from strop.builder import GraphBuilder
from strop.builder.control import Step
from strop.builder.quantized import signed
from strop.errors import ModelError
from strop.formats.tflite.read.operators.layers import activated, biased, multiplied, real, rearranged
from strop.formats.tflite.read.registry import Node, lowers
from strop.ir.dims import Dim
from strop.ir.graph import Value
from strop.ir.types import is_float


def scan(
    b: GraphBuilder, cell: Callable[..., list[Value]], x: Value, state: Sequence[Value], *, backward: bool = False
) -> tuple[Value, list[Value]]:
    """Runs `cell(x[t], *state)`, which gives the next state. Gives its first member over time, and its end."""
    if x.shape[0] == 1:
        last = cell(x[0], *state)
        return last[0][None], last

    def step(time: Dim, *carried: Value) -> Step:
        after = cell(b.squeeze(b.narrow(x, 0, x.shape[0] - 1 - time if backward else time, 1), 0), *carried)
        return Step(after, after[:1])

    *last, outputs = b.loop(step, state, limit=x.shape[0])
    return b.flip(outputs, 0) if backward else outputs, last


def time_first(b: GraphBuilder, n: Node, x: Value) -> Value:
    """To [time, batch, features] from the operator's layout, and back."""
    if x.rank != 3:
        raise ModelError(f"a sequence must have rank 3, got {x.type}")
    return x if n.options["timeMajor"] else b.transpose(x, [1, 0, 2])


def projected(b: GraphBuilder, n: Node, x: Value, weights: Value) -> Value:
    """x times weights [outputs, inputs]."""
    if weights.rank != 2:
        raise ModelError(f"weights must be a matrix, got {weights.type}")
    return multiplied(b, x, rearranged(b, weights, [1, 0]), asymmetric=n.options["asymmetricQuantizeInputs"])


def like(b: GraphBuilder, x: Value, model: Value) -> Value:
    """x, rounded as `model` is stored."""
    return b.quantize(x, model.dtype, model.quantization) if model.quantization else x


def both_ways(
    b: GraphBuilder, n: Node, run: Callable[[Value, Value | None, bool], Value], extra: int, extra_weights: int
) -> list[Value]:
    """A bidirectional layer, from `run(x, extra input, backward)`.

    An extra input that has no weights of its own is what the backward direction reads.
    """
    x, other = time_first(b, n, n[0]), n.optional(extra)
    other = time_first(b, n, other) if other and other.size != 0 else None
    if n.optional(extra_weights) and other:
        results = [run(x, other, False), run(x, other, True)]
    else:
        results = [run(x, None, False), run(other or x, None, True)]
    results = [time_first(b, n, y) for y in results]
    return [b.concat(results, -1)] if n.options["mergeOutputs"] else results


def _rnn(b: GraphBuilder, n: Node, x: Value, first: int, extra: Value | None = None, backward: bool = False) -> Value:
    """The inputs from `first` are weights, recurrent weights, bias and state."""
    sums = projected(b, n, x, n[first]) + n[first + 2]
    if extra:
        sums = sums + projected(b, n, extra, n[10 + backward])

    def cell(now: Value, h: Value) -> list[Value]:
        return [like(b, activated(b, n, now + projected(b, n, h, n[first + 1])), h)]

    outputs, (last,) = scan(b, cell, sums, [n.state(first + 3, x.shape[1])], backward=backward)
    n.keep(first + 3, last)
    return outputs


@lowers("RNN")
def _one_step(b: GraphBuilder, n: Node) -> Value:
    return _rnn(b, n, n.ranked(0, 2)[None], 1)[0]


@lowers("UNIDIRECTIONAL_SEQUENCE_RNN")
def _one_way(b: GraphBuilder, n: Node) -> Value:
    return time_first(b, n, _rnn(b, n, time_first(b, n, n[0]), 1))


@lowers("BIDIRECTIONAL_SEQUENCE_RNN")
def _two_ways(b: GraphBuilder, n: Node) -> list[Value]:
    return both_ways(b, n, lambda x, extra, backward: _rnn(b, n, x, 5 if backward else 1, extra, backward), 9, 10)


@lowers("SVDF")
def _svdf(b: GraphBuilder, n: Node) -> Value:
    """Each filter keeps its latest features, and weighs them by age. A unit sums `rank` filters."""
    x, by_age, rank = n.ranked(0, 2), n.ranked(2, 2), n.options["rank"]
    (filters, memory), batch = by_age.shape, x.shape[0]
    if rank < 1:
        raise ModelError(f"the rank must be positive, got {rank}")
    state = b.reshape(n.state(4, batch), [batch, filters, memory])
    state = b.concat([state[..., 1:], like(b, projected(b, n, x, n[1]), state)[..., None]], -1)
    n.keep(4, state)
    weighed = state * real(b, signed(b, by_age) if is_float(x.dtype) else by_age)
    total = b.sum(b.reshape(weighed, [batch, filters // rank, rank * memory]), -1)
    return activated(b, n, biased(b, total, n.optional(3), state, by_age))


@lowers("GRU")
def _gru(b: GraphBuilder, n: Node) -> Value:
    """Circle's. Whatever its options say, time comes first and the result is the last state."""

    def affine(x: Value, first: int) -> Value:
        total = projected(b, n, x, n[first])
        return total + bias if (bias := n.optional(first + 1)) else total

    def cell(now: Value, h: Value) -> list[Value]:
        u, v = b.split(now, 3, -1), b.split(affine(h, 3), 3, -1)
        update, reset = (b.map("sigmoid", u[i] + v[i]) for i in (0, 1))
        return [update * h + (1 - update) * b.map("tanh", u[2] + reset * v[2])]

    sums = affine(n.ranked(0, 3), 1)
    _, (last,) = scan(b, cell, sums, [b.reshape(n[5], [sums.shape[1], sums.shape[2] // 3])])
    return last[None] if len(n.output.shape) == 3 else last
