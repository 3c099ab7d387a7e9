"""GreedySearch and BeamSearch: the whole loop of text generation, as ONNX Runtime's tools wrap it around a decoder."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from strop.builder import GraphBuilder
from strop.builder.control import Step
from strop.formats.onnx.read import decoders
from strop.formats.onnx.read.decoders import Decoder, Tensors
from strop.formats.onnx.read.registry import Node, operator, required
from strop.ir.dims import Dim, maximum
from strop.ir.graph import Value
from strop.ir.types import F32, I32, I64

_BARRED = float(np.finfo(F32).min)


@dataclass
class _Rules:
    """Which tokens may come next. `first_allowed` is for the first step alone, with a row for each beam."""

    b: GraphBuilder
    node: Node
    shortest: Value | None
    penalty: Value | None
    allowed: Value | None
    first_allowed: Value | None

    def applied(self, scores: Value, sequences: Value, *, first: bool) -> Value:
        b, length = self.b, sequences.shape[1]
        if self.penalty:
            seen, factor = self._marked(scores, sequences, b.tensor(True)), b.reshape(self.penalty, ())
            scores = b.where(seen, b.where(scores < 0, scores * factor, scores / factor), scores)
        if (size := self.node.get("no_repeat_ngram_size", 0)) > 0:
            b.budget.foresee(size)
            starts, same = b.iota(maximum(length - size + 1, 0)), b.tensor(True)
            for i in range(size - 1):  # whether the n-gram at each start begins as the sequence ends
                last = b.gather(sequences, b.tensor([maximum(length - size + 1 + i, 0)]), 1)
                same &= b.map("equal", b.gather(sequences, starts + i, 1), last)
            scores = b.where(self._marked(scores, b.gather(sequences, starts + size - 1, 1), same), _BARRED, scores)
        for mask in filter(None, (self.allowed, self.first_allowed if first else None)):
            scores = b.where(b.map("equal", mask, 0), _BARRED, scores)
        if self.shortest:
            early = b.cast(b.reshape(self.shortest, ()), I64) > length
            scores = b.where(
                early & b.map("equal", b.iota(scores.shape[1]), self.node["eos_token_id"]), _BARRED, scores
            )
        return scores

    def _marked(self, scores: Value, tokens: Value, marks: Value) -> Value:
        b = self.b
        return b.scatter_elements(b.full(scores.shape, False), tokens, b.expand(marks, tokens.shape), 1, combine="max")


# From the logits, the sequences, the search's own values and whether it is the first step: the row that each sequence
# continues (None for its own), its next token, and the search's next values, the first of which says what is done.
_Choose = Callable[[Value, Value, list[Value], bool], tuple[Value | None, Value, list[Value]]]


def _searched(
    b: GraphBuilder,
    node: Node,
    begun: tuple[Decoder, Value, Value, Tensors],
    choose: _Choose,
    own: list[Value],
    longest: Dim,
) -> tuple[Value, list[Value]]:
    """The sequences, and the search's own values, once all are done or have the greatest length."""
    decoder, prompt, first_logits, first_state = begun
    with b.rules() as rules:
        rules.at_least(longest, prompt.shape[1] + 1, "max_length")

    def words(logits: Value) -> Value:
        """A decoder's vocabulary may be padded."""
        return b.narrow(logits, 1, 0, size) if (size := node.get("vocab_size", -1)) > 0 else logits

    def extended(logits: Value, sequences: Value, state: Tensors, own: list[Value], first: bool) -> list[Value]:
        rows, tokens, own = choose(words(logits), sequences, own, first)
        if rows:
            sequences, state = b.gather(sequences, rows), decoders.rows_of(b, state, rows)
        return [b.concat([sequences, b.cast(tokens, I32)[:, None]], 1), *own, *state.values()]

    def step(_: Dim, sequences: Value, *rest: Value) -> Step:
        logits, state = decoder.step(sequences, dict(zip(first_state, rest[len(own) :], strict=True)))
        carried = extended(logits, sequences, state, list(rest[: len(own)]), False)
        return Step(carried, go=~b.reduce("min", carried[1]))

    initial = extended(first_logits, b.cast(prompt, I32), first_state, own, True)
    sequences, *rest = b.loop(step, initial, limit=longest - prompt.shape[1] - 1, go=~b.reduce("min", initial[1]))
    return sequences, rest[: len(own)]


def _filled(b: GraphBuilder, sequences: Value, length: Dim, token: int) -> Value:
    padded = b.pad(sequences, [0, 0], [0, maximum(length - sequences.shape[1], 0)], fill=token)
    return b.narrow(padded, 1, 0, length)


@operator("com.microsoft.GreedySearch", ranks="2 one one one 1 2 2")
def greedy_search(
    b: GraphBuilder,
    node: Node,
    x: Value,
    max_length: Value,
    min_length: Value | None = None,
    penalty: Value | None = None,
    allowed: Value | None = None,
    first_allowed: Value | None = None,
    mask: Value | None = None,
) -> Value:
    """The token that ends a sequence is replaced by padding."""
    rules, longest = _Rules(b, node, min_length, penalty, allowed, first_allowed), b.one_dim(max_length, "max_length")

    def choose(logits: Value, sequences: Value, own: list[Value], first: bool) -> tuple[None, Value, list[Value]]:
        tokens = b.arg_reduce("max", rules.applied(logits, sequences, first=first), 1)
        done = own[0] | b.map("equal", tokens, node["eos_token_id"])
        return None, b.where(done, node["pad_token_id"], tokens), [done]

    begun = decoders.start(b, node, x, mask, None, b.iota(x.shape[0]))
    sequences, _ = _searched(b, node, begun, choose, [b.full(x.shape[:1], False)], longest)
    return _filled(b, sequences, longest, node["pad_token_id"])


@operator(
    "com.microsoft.BeamSearch", "com.microsoft.WhisperBeamSearch", ranks="2|3 one one one one one one 1 2 2 2 one"
)
def beam_search(
    b: GraphBuilder,
    node: Node,
    x: Value,
    max_length: Value,
    min_length: Value | None = None,
    beam_count: Value | None = None,
    result_count: Value | None = None,
    length_penalty: Value | None = None,
    penalty: Value | None = None,
    allowed: Value | None = None,
    first_allowed: Value | None = None,
    mask: Value | None = None,
    prompt: Value | None = None,
    timestamps: Value | None = None,
) -> tuple[Value, Value]:
    """The best sequences [batch, results, max_length], and their scores."""
    batch, longest = x.shape[0], b.one_dim(max_length, "max_length", low=1)
    beams, results = (b.one_dim(required(n, i), "a count", low=1) for i, n in ((3, beam_count), (4, result_count)))
    owners, exponent = b.iota(batch * beams) // beams, b.reshape(length_penalty or b.tensor(1.0), ())
    rules = _Rules(b, node, min_length, penalty, allowed, first_allowed and b.gather(first_allowed, owners))
    if timestamps:
        owners = b.require(owners, b.map("equal", b.reshape(timestamps, ()), 0), "logits_processor must be 0")
    if node.op == "WhisperBeamSearch":
        node = replace(node, attributes={"model_type": 2, **node.attributes})

    def finished(best: Value, ended: Value, sequences: Value, scores: Value) -> tuple[Value, Value]:
        """The best sequences that have ended, with these among them."""
        padded = b.reshape(_filled(b, sequences, longest, node["pad_token_id"]), [batch, beams, longest])
        best, order = b.top_k(b.concat([best, scores / b.tensor(sequences.shape[1], F32) ** exponent], 1), beams)
        return best, b.gather_nd(b.concat([ended, padded], 1), order[..., None], batch_axes=1)

    def choose(logits: Value, sequences: Value, own: list[Value], first: bool) -> tuple[Value, Value, list[Value]]:
        (done, totals, best, ended), words = own, logits.shape[1]
        scores = b.reshape(rules.applied(b.log_softmax(logits), sequences, first=first), [batch, beams, words])
        # Each beam can end in one way, so twice as many candidates leave enough that go on.
        scores, places = b.top_k(b.reshape(scores + totals[..., None], [batch, beams * words]), 2 * beams)
        rows, tokens = places // words + b.iota(batch)[:, None] * beams, places % words
        ends = b.map("equal", tokens, node["eos_token_id"])
        ending = b.narrow(b.where(ends & ~done, scores, -math.inf), 1, 0, beams)
        best, ended = finished(best, ended, b.gather(sequences, b.flatten(b.narrow(rows, 1, 0, beams), 0)), ending)
        worst, reachable = best[:, -1:], scores[:, :1] / b.tensor(sequences.shape[1], F32) ** exponent
        done |= worst > -math.inf if node.get("early_stopping") else worst >= reachable
        _, going = b.top_k(b.cast(ends, I32), beams, largest=False)
        rows, tokens, totals = (b.gather_elements(y, going, 1) for y in (rows, tokens, scores))
        return b.flatten(rows, 0), b.flatten(tokens, 0), [done, totals, best, ended]

    totals = b.expand(b.where(b.iota(beams) > 0, b.tensor(-1e9), 0), [batch, beams])  # the beams start alike
    own = [
        b.full([batch, 1], False),
        totals,
        b.full([batch, beams], -math.inf),
        b.full([batch, beams, longest], 0, I32),
    ]
    begun = decoders.start(b, node, x, mask, prompt, owners)
    sequences, (done, totals, best, ended) = _searched(b, node, begun, choose, own, longest)
    best, ended = finished(best, ended, sequences, b.where(done, -math.inf, totals))
    return b.narrow(ended, 1, 0, results), b.narrow(best, 1, 0, results)
