"""SSD's prior boxes and detection output, as Caffe, Tengine and OpenVINO have them. A box is (x0, y0, x1, y1)."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Literal

import numpy as np

from strop.builder import GraphBuilder
from strop.builder.core import Operand
from strop.builder.selection import select_boxes
from strop.errors import ModelError
from strop.ir.dims import Dim, minimum
from strop.ir.graph import Value
from strop.ir.records import record
from strop.ir.types import F32

_MOST_PRIORS = 2048


@record
class Prior:
    """One of the boxes that every cell has, in pixels. `right` and `down` move it from the cell's centre."""

    width: float
    height: float
    right: float = 0
    down: float = 0
    clip: bool = False


def check_prior_count(count: int) -> None:
    """A few short lists multiply to the boxes of one cell, of which real networks have some dozens."""
    if count > _MOST_PRIORS:
        raise ModelError(f"each cell would have {count:,} prior boxes, and may have {_MOST_PRIORS:,}")


def aspect_ratios(ratios: Sequence[float], *, flip: bool) -> list[float]:
    """Without repeats and without 1; with `flip`, each is followed by its inverse."""
    if not all(0 < ratio < math.inf for ratio in ratios):
        raise ModelError(f"aspect ratios must be positive, got {list(ratios)}")
    check_prior_count(len(ratios))
    found = [1.0]
    for ratio in ratios:
        if all(abs(ratio - other) >= 1e-6 for other in found):
            found += [ratio, 1 / ratio] if flip else [ratio]
    return found[1:]


def stretched(size: float, ratios: Sequence[float]) -> list[Prior]:
    """Boxes with the area of a square of side `size`."""
    return [Prior(size * math.sqrt(ratio), size / math.sqrt(ratio)) for ratio in ratios]


def ssd_priors(
    min_sizes: Sequence[float], max_sizes: Sequence[float], ratios: Sequence[float], *, max_last: bool = False
) -> list[Prior]:
    """For each min size: its square, a square between it and its max size if it has one, and a box for each ratio."""
    if not all(size > 0 for size in (*min_sizes, *max_sizes)):
        raise ModelError(f"the sizes of prior boxes must be positive, got {[*min_sizes, *max_sizes]}")
    check_prior_count(len(min_sizes) * (2 + len(ratios)))
    priors = []
    for i, size in enumerate(min_sizes):
        between = stretched(math.sqrt(size * max_sizes[i]), [1]) if i < len(max_sizes) else []
        others = stretched(size, ratios)
        priors += [Prior(size, size), *(others + between if max_last else between + others)]
    return priors


def prior_boxes(
    b: GraphBuilder,
    priors: Sequence[Prior],
    grid: Sequence[Dim],
    image: Sequence[Dim],
    *,
    steps: Sequence[float | Value] = (0, 0),
    offset: float = 0.5,
    variances: Sequence[float] = (),
    clip: bool = False,
) -> Value:
    """[2, 4 × cells × priors]: the boxes as fractions of the image, and their variances.

    `grid`, `image` and `steps` are (height, width). A step of 0 spreads the grid over the image.
    """
    if not priors:
        raise ModelError("it has no sizes for its boxes")
    if len(variances) not in (0, 1, 4):
        raise ModelError(f"there must be one variance or four, got {len(variances)}")
    y, x = (
        (b.iota(cells, F32) + offset) * (step or b.tensor(pixels, F32) / b.tensor(cells, F32))
        for cells, pixels, step in zip(grid, image, steps, strict=True)
    )
    centres = b.where([True, False] * 2, x[:, None, None], y[:, None, None, None])
    moves = np.array([(p.right, p.down) * 2 for p in priors], F32)
    halves = np.array([(-p.width, -p.height, p.width, p.height) for p in priors], F32) / 2
    boxes = (centres + moves + halves) / b.tensor([image[1], image[0]] * 2, F32)
    boxes = b.where([[clip or p.clip] for p in priors], b.clip(boxes, 0, 1), boxes)
    return b.reshape(b.stack([boxes, b.full(boxes.shape, list(variances) or 0.1, F32)]), [2, boxes.size])


@record
class Detector:
    """How offsets and scores become detections. A negative count is no limit, and a negative background is none."""

    classes: int
    confidence: float  # a score must be above this
    overlap: float  # the most intersection over union between two detections of a class
    candidates: int = -1  # of each class, before suppression
    keep: int = -1  # of each image, after it
    background: int = 0
    coding: Literal["corner", "center_size", "corner_size"] = "center_size"
    shared_boxes: bool = True  # or else each class has offsets of its own
    use_variances: bool = True
    clip_before: bool = False
    clip_after: bool = False
    by_class: bool = True  # the order within an image; or else by score alone
    best_class_only: bool = False  # MXNet's way: a prior runs for one class, and labels leave out class 0
    objectness: float = 0  # the least score of the first stage, where there are two


def detect(
    b: GraphBuilder,
    detector: Detector,
    offsets: Value,
    scores: Value,
    priors: Value,
    first_stage: tuple[Value, Value] | None = None,
) -> tuple[Value, Value]:
    """Rows of (image, class, score, box), a fixed number for each image, and which of them hold a detection.

    The inputs are, but for reshaping: offsets [batch, priors, 1 or classes, 4], scores [batch, priors, classes], and
    priors [1 or batch, 1 or 2, 4 × priors]. `first_stage` is RefineDet's scores [batch, priors, 2] and offsets.
    """
    if priors.rank < 3 or not offsets.rank:
        raise ModelError(f"offsets {offsets.type} and priors {priors.type} have too few axes")
    if detector.classes < 1 + detector.best_class_only:
        raise ModelError(f"{detector.classes} classes are too few")
    batch, count = offsets.shape[0], priors.shape[2] // 4
    offsets = b.reshape(b.cast(offsets, F32), [batch, count, 1 if detector.shared_boxes else detector.classes, 4])
    scores = b.reshape(b.cast(scores, F32), [batch, count, detector.classes])
    priors = b.reshape(b.cast(priors, F32), [*priors.shape[:2], count, 1, 4])
    boxes, variances = priors[:, 0], priors[:, 1] if detector.use_variances else 1.0
    if first_stage:
        objectness = b.reshape(b.cast(first_stage[0], F32), [batch, count, 2])[..., 1:]
        scores = b.where(objectness < detector.objectness, 0, scores)
        boxes = _decoded(b, detector, boxes, b.reshape(b.cast(first_stage[1], F32), offsets.shape) * variances)
    boxes = _decoded(b, detector, boxes, offsets * variances)
    return _ranked(b, detector, *_suppressed(b, detector, boxes, scores))


def found_rows(b: GraphBuilder, rows: Value, found: Value) -> Value:
    """Only the detections: their number depends on the data."""
    return b.gather(rows, b.true_positions(found))


def padded_rows(b: GraphBuilder, rows: Value, found: Value, count: Dim) -> Value:
    """Exactly `count` rows: the detections, then one whose image is −1, then zeros."""
    listed = found_rows(b, rows, found)
    ended = b.concat([listed, np.array([[-1] + [0] * 6, [0] * 7], F32)])
    return b.gather(ended, b.map("min", b.iota(count), listed.shape[0] + 1))


def selected_boxes(
    b: GraphBuilder,
    boxes: Value,
    scores: Value,
    limit: Operand,
    overlap: Operand,
    least_score: Value | None,
    *,
    centred: bool,
) -> Value:
    """Plain non-maximum suppression of boxes [batch, n, 4] by scores [batch, classes, n]: rows of (image, class, box).

    A box is two opposite corners, or with `centred` its centre and its size.
    """
    p, q = b.split(b.cast(boxes, F32), 2, -1)
    corners = [p - q / 2, p + q / 2] if centred else [b.map("min", p, q), b.map("max", p, q)]
    candidates = scores > b.reshape(least_score, ()) if least_score else True
    most = b.one_dim(b.tensor(limit), "the limit")
    found = select_boxes(b, b.concat(corners, -1)[:, None], scores, candidates, most, overlap)
    kept = b.nonzero(found >= 0)
    return b.concat([kept[:, :2], b.gather_nd(found, kept)[:, None]], 1)


def _at_most(limit: int, count: Dim) -> Dim:
    return count if limit < 0 else minimum(limit, count)


def _decoded(b: GraphBuilder, detector: Detector, priors: Value, offsets: Value) -> Value:
    low, high = priors[..., :2], priors[..., 2:]
    sizes = high - low
    if detector.coding == "center_size":
        centres, halves = offsets[..., :2] * sizes + (low + high) * 0.5, b.map("exp", offsets[..., 2:]) * sizes * 0.5
        boxes = b.concat([centres - halves, centres + halves], -1)
    else:
        boxes = priors + (offsets if detector.coding == "corner" else offsets * b.concat([sizes, sizes], -1))
    return b.clip(boxes, 0, 1) if detector.clip_before else boxes


def _suppressed(b: GraphBuilder, detector: Detector, boxes: Value, scores: Value) -> tuple[Value, Value, Value]:
    """Each class's candidates, best first: their labels, their scores (−∞ for those dropped) and their boxes."""
    batch, count, classes = scores.shape
    most, background = _at_most(detector.candidates, count), 0 if detector.best_class_only else detector.background
    others = b.iota(classes - (0 <= background < detector.classes))
    labels = b.where(others < background, others, others + 1) if background >= 0 else others
    scores, labels = b.transpose(b.gather(scores, labels, 2), [0, 2, 1]), labels[:, None]
    if detector.best_class_only:
        best, order = b.top_k(b.reduce("max", scores, 1, keep=True), most)
        winners = b.gather_elements(b.arg_reduce("max", scores, 1, keep=True), order, 2) + 1
        candidates = b.map("equal", winners, labels) & (best >= detector.confidence)
    else:
        best, order = b.top_k(b.where(scores > detector.confidence, scores, -math.inf), most)
        candidates = best > -math.inf
    places = b.expand(order if detector.shared_boxes else order * classes + labels, candidates.shape)
    boxes = b.gather_nd(b.reshape(boxes, [batch, count * boxes.shape[2], 4]), places[..., None], batch_axes=1)
    kept = b.suppress(boxes, candidates, detector.overlap, _at_most(detector.keep, most))
    return b.expand(labels - int(detector.best_class_only), kept.shape), b.where(kept, best, -math.inf), boxes


def _ranked(b: GraphBuilder, detector: Detector, labels: Value, scores: Value, boxes: Value) -> tuple[Value, Value]:
    batch, count = scores.shape[0], scores.shape[1] * scores.shape[2]
    labels, scores = (b.reshape(x, [batch, count]) for x in (labels, scores))
    _, places = b.top_k(scores, keep := _at_most(detector.keep, count))
    if detector.by_class:
        places, _ = b.top_k(places, keep, largest=False)
    labels, scores = (b.gather_elements(x, places, 1)[..., None] for x in (labels, scores))
    boxes = b.gather_nd(b.reshape(boxes, [batch, count, 4]), places[..., None], batch_axes=1)
    images = b.expand(b.iota(batch, F32)[:, None, None], scores.shape)
    rows = b.concat([images, b.cast(labels, F32), scores, b.clip(boxes, 0, 1) if detector.clip_after else boxes], -1)
    return b.reshape(rows, [batch * keep, 7]), b.reshape(scores > -math.inf, [batch * keep])
