"""From a speech or text model's scores to its labels."""

from strop.builder import GraphBuilder
from strop.builder.control import Step
from strop.builder.core import Operand
from strop.formats.openvino.read.registry import Node, operator
from strop.ir.dims import Dim
from strop.ir.graph import Value
from strop.ir.types import I64


def _greedy(b: GraphBuilder, scores: Value, lengths: Value, blank: Operand, merging: bool) -> tuple[Value, Value]:
    """The best labels of scores [batch, time, classes] without blanks, padded with −1; and how many there are."""
    best, (batch, time, _) = b.arg_reduce("max", scores, 2), scores.shape
    kept = ~b.map("equal", best, blank) & (b.iota(time) < b.cast(lengths, I64)[:, None])
    if merging:
        kept &= ~b.map("equal", best, b.pad(best, [0, 1], [0, 0], fill=-1)[:, :time])
    ones = b.cast(kept, I64)
    places = b.where(kept, b.cumulate("add", ones, 1) - 1, time)  # the others go to a spare place
    return b.narrow(b.scatter_elements(b.full([batch, time + 1], -1), places, best, 1), 1, 0, time), b.sum(ones, 1)


@operator("CTCGreedyDecoder", ranks="3 2")
def greedy_by_mask(b: GraphBuilder, n: Node, scores: Value, mask: Value) -> Value:
    """Time comes first, and a sequence ends at the mask's first zero."""
    lengths = b.sum(b.cumulate("min", b.cast(~b.map("equal", mask, 0), I64), 0), 0)
    labels, _ = _greedy(b, b.move_axis(scores, 0, 1), lengths, scores.shape[2] - 1, n.flag("ctc_merge_repeated", True))
    return b.cast(labels[..., None, None], scores.dtype)


@operator("CTCGreedyDecoderSeqLen", ranks="3 1")
def greedy_by_length(
    b: GraphBuilder, n: Node, scores: Value, lengths: Value, blank: Value | None = None
) -> list[Value]:
    index = b.reshape(b.cast(blank, I64), ()) if blank else scores.shape[2] - 1
    labels, counts = _greedy(b, scores, lengths, index, n.flag("merge_repeated", True))
    types = (n.element_type(name, "i32") for name in ("classes_index_type", "sequence_length_type"))
    return list(map(b.cast, (labels, counts), types))


@operator("GatherTree", ranks="3 3 1")
def gather_tree(b: GraphBuilder, n: Node, labels: Value, parents: Value, lengths: Value, end: Value) -> Value:
    """Follows each beam [time, batch, beam] back from its last step. All after its first `end` is `end` too."""
    time, batch, beams = labels.shape
    lengths, end = b.cast(lengths, I64)[:, None], b.reshape(end, ())

    def step(iteration: Dim, beam: Value) -> Step:
        now = time - 1 - iteration
        label, parent = (b.gather_elements(b.narrow(x, 0, now, 1)[0], beam, 1) for x in (labels, parents))
        return Step([b.where(lengths > now, b.cast(parent, I64), beam)], [b.where(lengths > now, label, end)])

    found = b.flip(b.loop(step, [b.expand(b.iota(beams), [batch, beams])], limit=time)[1], 0)
    return b.where(b.cumulate("max", b.cast(b.map("equal", found, end), I64), 0) > 0, end, found)
