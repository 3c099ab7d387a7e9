"""The two stages of Faster R-CNN and R-FCN. A region is (image, x0, y0, x1, y1), and an image of −1 ends their list."""

import math

import numpy as np

from strop.builder import GraphBuilder, sampling
from strop.builder.control import Step
from strop.builder.detection import check_prior_count
from strop.builder.rearranging import step_of
from strop.errors import ModelError
from strop.formats.openvino.read.registry import Node, operator
from strop.ir.dims import Dim, minimum
from strop.ir.graph import Value
from strop.ir.types import F32, I64, Array


def _anchors(n: Node, tensorflow: bool) -> Array:
    """Corners around the first cell. Caffe's have whole sides, and include their last pixel."""
    base, ratios, scales = n.positive("base_size"), n.measures("ratio"), n.measures("scale")
    check_prior_count(len(ratios) * len(scales))
    if not ratios or not scales:
        raise ModelError("it needs a ratio and a scale")
    sides: list[tuple[float, float]] = []
    for ratio in ratios:
        width = base / math.sqrt(ratio) if tensorflow else math.floor(base / math.sqrt(ratio) + 0.5)
        height = width * ratio if tensorflow else math.floor(width * ratio + 0.5)
        sides += [(width * scale, height * scale) for scale in scales]
    halves = (np.array(sides) - (not tensorflow)) / 2
    return np.asarray(np.hstack([-halves, halves]) + (0 if tensorflow else (base - 1) / 2), F32)


def _proposed(b: GraphBuilder, n: Node, offsets: Value, extent: Value, tensorflow: bool) -> tuple[Value, Value]:
    """The low and high corners [batch, cells × anchors, 2]."""
    (batch, _, *grid), pixel = offsets.shape, int(not tensorflow)
    cell = b.stack([b.expand(b.positions(grid, axis), grid) for axis in ((0, 1) if tensorflow else (1, 0)) * 2], -1)
    anchors = b.reshape(b.cast(cell * n.positive("feat_stride"), F32)[:, :, None] + _anchors(n, tensorflow), [-1, 4])
    low, high = (b.clip(x, 0, extent) if tensorflow else x for x in b.split(anchors, 2, 1))
    move, growth = b.split(b.reshape(b.move_axis(offsets, 1, -1), [batch, -1, 4]), 2, 2)
    size = high - low + pixel
    centre = move / n.real("box_coordinate_scale", 1.0) * size + (low + size * 0.5)
    half = b.map("exp", growth / n.real("box_size_scale", 1.0)) * size * 0.5
    if n.flag("clip_before_nms", True):
        return b.clip(centre - half, 0, extent - pixel), b.clip(centre + half, 0, extent - pixel)
    return centre - half, centre + half


@operator("Proposal", ranks="4 4")
def proposal(b: GraphBuilder, n: Node, scores: Value, offsets: Value, image: Value) -> list[Value]:
    """`image` is the height, the width, and one scale or two. TensorFlow's boxes have y before x."""
    tensorflow, info = n.text("framework", "") == "tensorflow", b.reshape(b.cast(image, F32), [-1])
    pixel, batch, most = int(not tensorflow), scores.shape[0], n.positive("post_nms_topn")
    extent = b.gather(info, [0, 1] if tensorflow else [1, 0])
    least = b.gather(info, [3 if info.size == 4 else 2, 2]) * n.integer("min_size")
    low, high = _proposed(b, n, offsets, extent, tensorflow)
    scores = b.reshape(b.move_axis(b.split(scores, 2, 1)[1], 1, -1), [batch, -1])
    scores = b.where(b.reduce("min", high - low + pixel >= least, -1), scores, 0)
    scores, order = b.top_k(scores, count := minimum(n.positive("pre_nms_topn"), scores.shape[1]))
    low, high = (b.gather_nd(x, order[..., None], batch_axes=1) for x in (low, high))
    kept = b.suppress(b.concat([low, high + pixel], -1), b.tensor(True), n.real("nms_thresh"), most)

    corners = [b.clip(x, 0, extent) if n.flag("clip_after_nms") else x for x in (low, high)]
    images = b.expand(b.iota(batch, F32)[:, None, None], [batch, count, 1])
    rows = b.concat([images, *(x / extent if n.flag("normalize") else x for x in corners), scores[..., None]], -1)
    ones = b.cast(kept, I64)
    places = b.expand(b.where(kept, b.cumulate("add", ones, 1) - 1, most)[..., None], rows.shape)  # `most` is a spare
    ends = b.map("equal", b.iota(most + 1), b.sum(ones, 1, keep=True))[..., None] & (b.iota(6) < 1)
    listed = b.scatter_elements(b.where(ends, b.constant(-1.0), 0), places, rows, 1)[:, :most]
    return [b.reshape(listed[..., :5], [batch * most, 5]), b.reshape(listed[..., 5], [batch * most])]


def _until_the_end(b: GraphBuilder, regions: Value, pooled: Value) -> Value:
    listed = b.cumulate("min", b.cast(regions[:, 0] > -1, I64), 0) > 0
    return b.where(b.along(listed, 0, pooled.rank), pooled, 0)


@operator("ROIPooling", ranks="4 2")
def roi_pooling(b: GraphBuilder, n: Node, x: Value, regions: Value) -> Value:
    cells = n.positive("pooled_h"), n.positive("pooled_w")
    n.expect(regions, [regions.shape[0], 5], "the regions")
    if n.keyword("method", "max", "bilinear") == "max":
        return _until_the_end(b, regions, sampling.regions_pooled(b, x, regions, cells, n.real("spatial_scale")))
    return _until_the_end(b, regions, sampling.regions_cropped(b, x, regions, cells))


@operator("PSROIPooling", ranks="4 2")
def position_sensitive_pooling(b: GraphBuilder, n: Node, x: Value, regions: Value) -> Value:
    """Each cell of a region is the mean of channels of its own."""
    n.keyword("mode", "average")
    n.expect(regions, [regions.shape[0], 5], "the regions")
    cells, depth = n.positive("group_size", 1), n.positive("output_dim")
    corners = b.map("sign", regions[:, 1:]) * b.map("floor", abs(regions[:, 1:]) + 0.5) + [0, 0, 1, 1]
    corners, maps = corners * n.real("spatial_scale"), b.reshape(x, [x.shape[0], depth, cells, cells, *x.shape[2:]])

    def shares(corner: Value, axis: int) -> Value:
        """[cells, length]: what each pixel along x (0) or y (1) weighs in each cell."""
        start, size = corner[axis], b.clip(corner[2 + axis] - corner[axis], 0.1) / cells
        cell, pixel = b.iota(cells, F32)[:, None], b.iota(x.shape[3 - axis], F32)
        inside = (pixel >= b.map("floor", cell * size + start)) & (pixel < b.map("ceil", (cell + 1) * size + start))
        return b.cast(inside, F32) / b.clip(b.sum(b.cast(inside, F32), 1, keep=True), 1)

    def pooled(index: Dim) -> Step:
        corner, image = step_of(b, corners, index), b.gather(maps, b.cast(step_of(b, regions, index)[0], I64))
        rows = b.sum(image * shares(corner, 0)[:, None], -1)
        return Step([], [b.sum(rows * shares(corner, 1)[:, None], -1)])

    return _until_the_end(b, regions, b.loop(pooled, [], limit=regions.shape[0])[0])
