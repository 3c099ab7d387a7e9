"""SSD's detection output against a plain loop. The readers' tests compare prior boxes with other runtimes."""

import numpy as np
import pytest

import strop
from strop.builder import GraphBuilder
from strop.builder.detection import Detector, detect, found_rows, padded_rows


def overlap(a, b):
    shared = np.maximum(np.minimum(a[2:], b[2:]) - np.maximum(a[:2], b[:2]), 0).prod()
    return shared and shared / ((a[2:] - a[:2]).prod() + (b[2:] - b[:2]).prod() - shared)


def decoded(d, prior, offset):
    size = prior[2:] - prior[:2]
    centre, half = (prior[:2] + prior[2:]) / 2 + offset[:2] * size, np.exp(offset[2:]) * size / 2
    box = {
        "corner": prior + offset,
        "corner_size": prior + offset * np.tile(size, 2),
        "center_size": np.concatenate([centre - half, centre + half]),
    }[d.coding]
    return box.clip(0, 1) if d.clip_before else box


def detections(d, offsets, scores, priors):
    """Offsets [batch, priors, 1 or classes, 4], scores [batch, priors, classes], and priors [2, priors, 4]."""
    rows = []
    for image, table in enumerate(scores):
        if d.best_class_only:
            groups = [[(row[1:].max(), row[1:].argmax() + 1, p) for p, row in enumerate(table)]]
        else:
            groups = [[(s, c, p) for p, s in enumerate(table[:, c])] for c in range(d.classes) if c != d.background]
        kept = []
        for group in groups:
            for score, c, p in sorted(group, reverse=True)[: d.candidates if d.candidates >= 0 else None]:
                offset = offsets[image, p, 0 if d.shared_boxes else c] * (priors[1, p] if d.use_variances else 1)
                box = decoded(d, priors[0, p], offset)
                if score > d.confidence and all(overlap(box, k[2]) <= d.overlap for k in kept if k[0] == c):
                    kept.append((c, score, box))
        kept = sorted(kept, key=lambda k: -k[1])[: d.keep if d.keep >= 0 else None]
        for c, score, box in sorted(kept, key=lambda k: k[0] * d.by_class):
            rows.append([image, c - d.best_class_only, score, *(box.clip(0, 1) if d.clip_after else box)])
    return np.array(rows, np.float32).reshape(-1, 7)


def scene(rng, batch, count, classes, shared_boxes=True):
    low = rng.random((count, 2)) * 0.8
    boxes = np.concatenate([low, low + 0.1 + rng.random((count, 2)) * 0.4], 1)
    priors = np.stack([boxes, np.broadcast_to([0.1, 0.1, 0.2, 0.2], boxes.shape)])
    offsets = rng.normal(size=(batch, count, 1 if shared_boxes else classes, 4)) * 0.3
    return [x.astype(np.float32) for x in (offsets, rng.random((batch, count, classes)), priors)]


@pytest.mark.parametrize(
    "d",
    [
        Detector(4, 0.3, 0.3, candidates=12, keep=10, clip_after=True),
        Detector(3, 0.5, 0.4, background=-1, coding="corner", shared_boxes=False, by_class=False),
        Detector(3, 0.2, 0.2, background=1, coding="corner_size", use_variances=False, clip_before=True),
        Detector(4, 0.6, 0.3, candidates=15, keep=20, best_class_only=True),
        Detector(2, 2.0, 0.3, keep=5),
    ],
)
def test_detections(d, backend):
    offsets, scores, priors = scene(np.random.default_rng(0), 2, 30, d.classes, d.shared_boxes)
    b = GraphBuilder()
    inputs = b.input("offsets", ["n", offsets[0].size]), b.input("scores", ["n", scores[0].size])
    rows, found = detect(b, d, *inputs, b.constant(priors.reshape(1, 2, -1)))
    b.output("found", found_rows(b, rows, found))
    b.output("padded", padded_rows(b, rows, found, 200))
    listed, padded = strop.Session(b.graph(), backend=backend)(offsets.reshape(2, -1), scores.reshape(2, -1))
    expected = detections(d, offsets, scores, priors)
    np.testing.assert_allclose(listed, expected, atol=1e-6)
    np.testing.assert_array_equal(padded[: len(expected)], listed)
    assert padded[len(expected) :].ravel().tolist() == [-1] + [0] * (7 * (200 - len(expected)) - 1)
