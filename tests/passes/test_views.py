"""Views merge, transposes sink, and elementwise work moves in front of both."""

import numpy as np
import pytest

from strop.ir.axes import refine
from strop.ir.dims import Symbol
from strop.ir.types import Quantization
from strop.ops.spatial import Sampling, Window
from tests.passes.helpers import convolve, convolve_first, names, nodes, noise, rewritten

CHAINS = {
    "reshapes": (lambda b, x: b.reshape(b.reshape(x, [6, 4]), [4, 6]), "Reshape"),
    "inverse reshapes": (lambda b, x: b.reshape(b.reshape(x, [24]), x.shape), ""),
    "transposes": (lambda b, x: b.move_axis(b.move_axis(x, 0, 3), 0, 1), "Transpose"),
    "inverse transposes": (lambda b, x: b.move_axis(b.move_axis(x, 0, 3), 3, 0), ""),
    "transpose of a unit axis": (lambda b, x: b.move_axis(x, 1, 3), "Reshape"),
    "slices": (lambda b, x: x[:, :, 1:, ::-1][:, :, ::-1, 1::2], "Slice"),
    "inverse slices": (lambda b, x: x[::-1][::-1], ""),
    "expands": (lambda b, x: b.expand(b.expand(x[:1], [1, 5, 3, 4]), [2, 5, 3, 4]), "Slice Expand"),
    "expand that broadcasting does": (lambda b, x: b.expand(x[:1], x.shape) + x, "Slice add"),
    "work before an expand": (lambda b, x: -b.expand(x, [2, 5, 3, 4]), "neg Expand"),
    "concats": (lambda b, x: b.concat([b.concat([x, -x]), np.zeros((0, 1, 3, 4)), x]), "neg Concat"),
    "slice of a concat": (lambda b, x: b.concat([-x, x], 2)[:, :, 4:], "Slice"),
    "slice across a concat": (lambda b, x: b.concat([x, x], 2)[:, :, 2:], "Concat Slice"),
    "pads": (lambda b, x: b.pad(b.pad(x, [1] * 4, [0] * 4), [0] * 4, [2] * 4), "Pad"),
    "unlike pads": (lambda b, x: b.pad(b.pad(x, [1] * 4, [0] * 4, fill=1), [0] * 4, [2] * 4), "Pad Pad"),
    "sum of one element": (lambda b, x: b.sum(x, 1, keep=True), ""),
    "transposes around a reshape": (
        lambda b, x: b.transpose(b.reshape(b.transpose(x, [0, 1, 3, 2]), [2, 12]), [1, 0]),
        "Reshape Transpose Reshape",
    ),
}


@pytest.mark.parametrize(("build", "wanted"), CHAINS.values(), ids=CHAINS)
def test_views_merge(b, build, wanted):
    assert names(rewritten(b, build(b, b.input("x", [2, 1, 3, 4])))) == wanted


def test_refinement():
    h, w = Symbol("h").dim // 2 + 1, Symbol("w").dim
    fine = refine((8, 1, h, w), (2, 4 * h * w))
    assert (fine.sizes, fine.before, fine.after) == ((2, 4, h, w), [[0, 1], [], [2], [3]], [[0], [1, 2, 3]])
    assert refine((6, 4), (4, 6)) is None
    assert refine((h, w), (w, h)) is None


def squeeze_and_excite(b, x):
    squeezed = b.relu(b.mean(x, [2, 3]) @ noise(8, 2))
    return x * b.reshape(b.map("sigmoid", squeezed @ noise(2, 8)), [x.shape[0], 8, 1, 1])


def group_norm(b, x):
    groups = b.normalize(b.reshape(x, [x.shape[0], 2, -1]), 2) * np.ones((2, 1)) + np.zeros((2, 1))
    return b.reshape(groups, x.shape) * noise(8, 1, 1)


def through_int8(b, x, q):
    return b.dequantize(b.quantize(x, "int8", q))


# Each keeps eight channels.
BETWEEN_CONVOLUTIONS = {
    "constants": lambda b, x: b.leaky_relu(x + noise(1, 8, 1, 1), noise(8, 1, 1)),
    "residual": lambda b, x: x + convolve_first(b, b.relu(x), 8),
    "small operand": lambda b, x: x * b.input("gain", [8, 1, 1]),
    "concat and slice": lambda b, x: b.concat([-x[:, 4:], x[:, :4]], 1),
    "pad": lambda b, x: b.pad(x, [0, 0, 1, 2], [0, 0, 0, 1], mode="edge"),
    "reductions": lambda b, x: x - b.reduce("max", x, 1, keep=True) + b.mean(x, [2, 3], keep=True),
    "arg max": lambda b, x: x + b.cast(b.arg_reduce("max", x, 1, keep=True), "float32"),
    "cumulate": lambda b, x: b.cumulate("add", x, 3),
    "resize": lambda b, x: b.resample(x, [Sampling(2, 9, 2, 0, 3)], linear=True),
    "softmax": lambda b, x: b.softmax(x, 1),
    "instance norm": lambda b, x: b.normalize(x, [2, 3]),
    "group norm": group_norm,
    "gather": lambda b, x: b.gather(x, np.arange(8)[::-1], 1),
    "lookup": lambda b, x: b.gather(b.constant(noise(2)), b.cast(x > 100, "int32")),
    "squeeze and excite": squeeze_and_excite,
    "quantization": lambda b, x: through_int8(b, x, Quantization.of(0.5)),
    "split and merged axes": lambda b, x: b.reshape(b.relu(b.reshape(x, [x.shape[0], 2, 4, -1])), x.shape),
    "weights on the left": lambda b, x: b.reshape(b.matmul(noise(8, 8), b.reshape(x, [x.shape[0], 8, -1])), x.shape),
}


@pytest.mark.parametrize("shape", [(1, 3, 6, 7), ("n", 3, "h", "w")], ids=["static", "symbolic"])
@pytest.mark.parametrize("layer", BETWEEN_CONVOLUTIONS.values(), ids=BETWEEN_CONVOLUTIONS)
def test_transposes_remain_only_at_the_boundary(b, layer, shape):
    graph = rewritten(b, convolve_first(b, layer(b, convolve_first(b, b.input("x", shape), 8)), 2))
    assert nodes(graph, "Transpose") == [graph.nodes[0], graph.nodes[-1]]


def test_quantization_per_channel_keeps_its_axis(b):
    x = convolve_first(b, b.input("x", [1, 3, 6, 7]), 4)
    rewritten(b, b.quantize(x, "int8", Quantization.of([0.5, 1, 2, 4], 0, 1)))


def test_one_dimensional_convolutions_spelled_in_two(b):
    x = convolve_first(b, b.input("x", ["n", 3, "t"]), 8)
    for axis in (2, 3):
        x = b.squeeze(convolve_first(b, b.unsqueeze(b.relu(x), axis), 8), axis)
    assert len(nodes(rewritten(b, x), "Transpose")) == 2


def test_an_input_that_joins_a_residual_is_transposed_once(b):
    x = b.input("x", [1, 4, 6, 7])
    graph = rewritten(b, convolve_first(b, x + convolve_first(b, x, 4), 2))
    assert names(graph) == "Transpose Conv add Conv Transpose"


def test_a_channel_shuffle_moves_only_channels(b):
    x = convolve_first(b, b.input("x", ["n", 3, "h", "w"]), 8)
    x = b.reshape(b.move_axis(b.reshape(x, [x.shape[0], 2, 4, *x.shape[2:]]), 1, 2), x.shape)
    graph = rewritten(b, convolve_first(b, b.concat([x[:, :4], convolve_first(b, x[:, 4:], 4)], 1), 2))
    assert [node.op.order for node in nodes(graph, "Transpose")] == [(0, 2, 3, 1), (0, 1, 2, 4, 3), (0, 3, 1, 2)]


def test_a_pixel_shuffle_is_one_transpose(b):
    x = convolve_first(b, b.input("x", [1, 3, 4, 5]), 12)
    x = b.reshape(b.transpose(b.reshape(x, [1, 3, 2, 2, 4, 5]), [0, 1, 4, 2, 5, 3]), [1, 3, 8, 10])
    assert names(rewritten(b, convolve_first(b, x, 4))) == "Transpose Conv Reshape Transpose Reshape Conv Transpose"


def test_a_flattened_image_reorders_the_weights(b):
    x = convolve_first(b, b.input("x", ["n", 3, 6, 7]), 4)
    y = b.relu(b.reshape(x, [x.shape[0], -1])) @ noise(4 * 6 * 7, 5)
    assert names(rewritten(b, y)) == "Transpose Conv max Reshape MatMul"


def test_an_epilogue_moves_next_to_its_product(b):
    x = b.input("x", [2, 5, 6])
    y = b.reshape(b.reshape(x, [10, 6]) @ noise(6, 8), [2, 5, 2, 4]) + noise(4)
    assert names(rewritten(b, y * b.map("sigmoid", y))) == "MatMul add sigmoid mul Reshape"


@pytest.mark.parametrize("batch", [1, 2, "n"])
@pytest.mark.parametrize("rates", [(2, 2), (3, 2), (1, 2)])
def test_space_to_batch_becomes_dilation(b, batch, rates):
    x, (p, q) = b.input("x", [batch, 8, 8, 4]), rates
    n, height, width = x.shape[0], 12 // p, 12 // q
    y = b.reshape(b.pad(x, [0, 2, 2, 0], [0, 2, 2, 0]), [n, height, p, width, q, 4])
    y = b.reshape(b.transpose(y, [2, 4, 0, 1, 3, 5]), [p * q * n, height, width, 4])
    y = b.relu(convolve(b, y, 4, padding=0, groups=4) + noise(4))
    y = b.transpose(b.reshape(y, [p, q, n, height - 2, width - 2, 4]), [2, 3, 0, 4, 1, 5])
    graph = rewritten(b, b.reshape(y, [n, 12 - 2 * p, 12 - 2 * q, 4]))
    assert names(graph) == "Conv add max"
    assert graph.nodes[0].op.windows == (Window(3, 1, p, 2, 2), Window(3, 1, q, 2, 2))
