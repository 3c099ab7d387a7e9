"""Small models that between them use every part of the exported interface."""

import numpy as np

import strop
from strop.builder import GraphBuilder
from strop.builder.selection import find, select_boxes
from strop.ops.spatial import Window


def noise(*shape):
    return np.random.default_rng(shape).standard_normal(shape).astype(np.float32)


def built(b, **outputs):
    for name, value in outputs.items():
        b.output(name, value)
    return b.graph()


def convolutional(batch=1, side=40):
    """Large enough that its threads have work."""
    b = GraphBuilder()
    x = b.input("image", [batch, 3, side, side])
    x = b.relu(b.conv(x, noise(24, 3, 3, 3), noise(24), padding=1))
    x = b.relu6(b.conv(x, noise(24, 1, 3, 3), groups=24, stride=2, padding=1))
    x = b.conv(x, noise(10, 24, 1, 1) / 9)
    return built(b, maps=x, classes=b.softmax(b.global_avg_pool(x), -1))


def doubling(shape=(4,)):
    b = GraphBuilder()
    return built(b, y=b.input("x", shape) * 2)


def selecting():
    """Its first output's size depends on data, and it counts its successful runs. A bad index fails it."""
    b = GraphBuilder()
    x, index = b.input("x", ["n"]), b.input("index", [1], "int64")
    b.variable("runs", b.constant(np.array([10], np.int32)))
    b.assign("runs", runs := b.read("runs") + 1)
    with b.at("node 3 'lookup' (Gather)"):
        picked = b.gather(x, index, 0)
    return built(b, positions=b.nonzero(x > 0), picked=picked, runs=runs)


def reference(graph, *inputs):
    session = strop.Session(graph, backend="reference")
    return list(session.run({spec.name: x for spec, x in zip(session.inputs, inputs, strict=True)}).values())


def many_inputs(count):
    """The sum of that many vectors. From about 500 on, their addresses make a stack frame larger than a page."""
    b = GraphBuilder()
    return built(b, y=b.add_n([b.input(f"x{i}", ["n"]) for i in range(count)]))


def searching(b, x, boxes):
    """Sorts, searches, suppresses and pools x [3, n]. The boxes are [n, 4]."""
    low = boxes[:, :2]
    boxes, keys = b.concat([low, low + abs(boxes[:, 2:])], 1), np.arange(-40, 40) * 7
    plane = b.pool("max", x[None, :, :, None], [Window(2), Window(9, 1, 1, 4, 4)])
    spread = b.convolve_transposed(x[..., None], b.constant(noise(2, 1, 2)), [Window(2, 11)])
    return [
        *(b.top_k(x, count)[1] for count in (2, x.shape[1])),
        *(select_boxes(b, boxes, x, x > 0.1, 9, 0.3, *soft) for soft in ((), (-1.0, 0.1))),
        find(b, b.cast(x * 99, "int64"), keys),
        find(b, b.map("round", x * 99), keys.astype("float32")),
        b.true_positions(x > 1),
        *b.unique(b.cast(x[0] * 3, "int32")),
        b.log_softmax(x),
        b.transpose(b.tile(x, [11, 1]) + 1, [1, 0]),
        plane,
        spread,
    ]
