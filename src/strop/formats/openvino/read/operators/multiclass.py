"""Paddle's two kinds of suppression, which work on each class and then rank the classes' boxes together."""

import math

from strop.builder import GraphBuilder
from strop.builder.control import Step
from strop.formats.openvino.read.registry import Node, operator
from strop.ir.dims import Dim, minimum
from strop.ir.graph import Value
from strop.ir.types import F32, I32, I64

_DROPPED = -math.inf  # the score of a box that is out


def _candidates(b: GraphBuilder, n: Node, scores: Value, passing: Value) -> tuple[Value, Value]:
    """The best scores [images, classes, k] of those that pass, and their boxes' numbers. Only a run can tell k."""
    passing &= ~b.map("equal", b.positions(scores.shape, 1), n.integer("background_class", -1))
    count = b.one_dim(b.relu(b.reduce("max", b.sum(b.cast(passing, I32), 2))), "the candidates", low=0)
    most = n.integer("nms_top_k", -1, least=-1)
    return b.top_k(b.where(passing, scores, _DROPPED), count if most < 0 else minimum(count, most))


def _overlaps(b: GraphBuilder, first: Value, second: Value, extra: int, *, apart_is_zero: bool = False) -> Value:
    """Intersection over union. Sides in pixels are longer by `extra`, since they hold both ends."""
    sides = [
        b.map("min", first[..., 2 + i], second[..., 2 + i]) - b.map("max", first[..., i], second[..., i])
        for i in (0, 1)
    ]
    shared = b.relu(sides[0] + extra) * b.relu(sides[1] + extra)
    own, other = ((x[..., 2] - x[..., 0] + extra) * (x[..., 3] - x[..., 1] + extra) for x in (first, second))
    meet = (sides[0] >= 0) & (sides[1] >= 0) & (shared > 0) if apart_is_zero else shared > 0
    return b.where(meet, shared / (own + other - shared), 0)


def _ranked(b: GraphBuilder, n: Node, scores: Value, indices: Value, table: Value) -> list[Value]:
    """The three outputs, from scores [images, classes, k] and each box's row in `table`."""
    images, classes, count = scores.shape
    most = n.integer("keep_top_k", -1, least=-1)
    flat, indices = (b.reshape(x, [images, classes * count]) for x in (scores, indices))
    best, places = b.top_k(flat, classes * count if most < 0 else minimum(classes * count, most))
    found = b.nonzero(best > _DROPPED)  # by image, and best first
    image, place, score = found[:, 0], b.gather_nd(places, found), b.gather_nd(best, found)
    label = place // b.clip(b.tensor(count), 1)
    across, by = n.flag("sort_result_across_batch"), n.keyword("sort_result_type", "none", "score", "classid")
    order = b.iota(score.size)
    if by == "classid" and (across or n.type == "MulticlassNms"):  # OpenVINO's MatrixNms sorts an image by score
        _, order = b.top_k(label if across else image * classes + label, score.size, largest=False)
    elif by == "score" and across:
        _, order = b.top_k(score, score.size)
    index = b.gather(b.gather_nd(indices, b.stack([image, place], 1)), order)
    label, score = (b.gather(b.cast(x, F32), order)[:, None] for x in (label, score))
    dtype = n.element_type("output_type", "i64")
    counts = b.sum(b.cast(best > _DROPPED, dtype), 1)
    return [b.concat([label, score, b.gather(table, index)], 1), b.cast(index, dtype)[:, None], counts]


def _kept_as_the_threshold_falls(b: GraphBuilder, boxes: Value, alive: Value, start: float, eta: float) -> Value:
    """Each box that is kept multiplies the threshold by `eta`, while that is above a half."""
    count = alive.shape[2]

    def consider(i: Dim, kept: Value, threshold: Value) -> Step:
        clashes = kept & (_overlaps(b, boxes, b.narrow(boxes, 2, i, 1), 0) >= threshold)
        keep = b.narrow(alive, 2, i, 1) & ~b.reduce("max", clashes, 2, keep=True)
        lowered = b.where(keep & (threshold > 0.5), threshold * eta, threshold)
        return Step([kept | keep & b.map("equal", b.iota(count), i), lowered])

    return b.loop(consider, [b.full(alive.shape, False), b.full([*alive.shape[:2], 1], start, F32)], limit=count)[0]


@operator("MulticlassNms", ranks="3 2|3 1")
def multiclass(b: GraphBuilder, n: Node, boxes: Value, scores: Value, counts: Value | None = None) -> list[Value]:
    """Boxes are [images, n, 4] for scores [images, classes, n].

    Or each class has its own: boxes [classes, n, 4] and scores [classes, n], of which each image owns `counts`.
    """
    dtype, boxes, scores = boxes.dtype, b.cast(boxes, F32), b.cast(scores, F32)
    passing = scores >= n.real("score_threshold", 0.0)
    if scores.rank == 3:
        n.expect(boxes, [scores.shape[0], scores.shape[2], 4], "the boxes")
        best, order = _candidates(b, n, scores, passing)
        indices, table = b.positions(order.shape, 0) * scores.shape[2] + order, b.flatten(boxes, 0, 1)
    else:
        n.expect(boxes, [*scores.shape, 4], "the boxes")
        counts = b.cast(counts or b.tensor([scores.shape[1]]), I64)[:, None, None]
        ends, number = b.cumulate("add", counts, 0), b.iota(scores.shape[1])
        passing = passing & (number >= ends - counts) & (number < ends)
        best, order = _candidates(b, n, b.expand(scores, passing.shape), passing)
        indices = order * scores.shape[0] + b.positions(order.shape, 1)
        table = b.flatten(b.transpose(boxes, [1, 0, 2]), 0, 1)

    chosen = b.gather(table, indices) + ([0, 0, 0, 0] if n.flag("normalized", True) else [0, 0, 1, 1])
    threshold, eta = n.real("iou_threshold", 0.0), n.real("nms_eta", 1.0)
    if 0 <= eta < 1 and threshold > 0.5:
        kept = _kept_as_the_threshold_falls(b, chosen, best > _DROPPED, threshold, eta)
    else:  # an overlap that equals the threshold suppresses too, so at 0 only the best box is left
        limit = best.shape[2] if threshold > 0 else 1
        kept = b.suppress(chosen, best > _DROPPED, b.tensor(threshold, F32) * (1 - 2.0**-24), limit)
    rows, *others = _ranked(b, n, b.where(kept, best, _DROPPED), indices, table)
    return [b.cast(rows, dtype), *others]


@operator("MatrixNms", ranks="3 3")
def matrix(b: GraphBuilder, n: Node, boxes: Value, scores: Value) -> list[Value]:
    """SOLOv2's: a score decays by the box's overlap with each better box, less by how much that one is overlapped."""
    images, classes, total = scores.shape
    table = b.flatten(b.cast(n.expect(boxes, [images, total, 4], "the boxes"), F32), 0, 1)
    scores = b.cast(scores, F32)
    best, order = _candidates(b, n, scores, scores > n.real("score_threshold", 0.0))
    indices, most = b.positions(order.shape, 0) * total + order, best.shape[2]
    gaussian, sigma = n.keyword("decay_function", "linear", "gaussian") == "gaussian", n.real("gaussian_sigma", 2.0)

    def decayed(group: Dim) -> Step:
        """Most classes have few candidates, so each has a matrix of its own size."""
        own, places = (b.reshape(x, [images * classes, most])[group] for x in (best, indices))
        count = minimum(b.one_dim(b.sum(b.cast(own > _DROPPED, I32)), "the candidates", low=0), most)
        chosen = b.gather(table, b.narrow(places, 0, 0, count))
        extra, better = int(not n.flag("normalized", True)), b.iota(count) < b.iota(count)[:, None]
        overlaps = b.where(better, _overlaps(b, chosen[:, None], chosen, extra, apart_is_zero=True), 0)
        worst = b.reduce("max", overlaps, 1)
        decays = (
            b.map("exp", (worst * worst - overlaps * overlaps) * sigma)
            if gaussian
            else (1 - overlaps) / (1 - worst + 1e-10)
        )
        after = b.narrow(own, 0, 0, count) * b.clip(b.reduce("min", b.where(better, decays, 1), 1), high=1)
        after = b.where(after > n.real("post_threshold", 0.0), after, _DROPPED)
        return Step([], [b.reshape(b.pad(after, [0], [most - count], fill=_DROPPED), [most])])

    (remaining,) = b.loop(decayed, [], limit=images * classes)
    rows, *others = _ranked(b, n, b.reshape(remaining, best.shape), indices, table)
    return [b.cast(rows, boxes.dtype), *others]
