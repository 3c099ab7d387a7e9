"""Arithmetic is simplified, and folds into weights and windows."""

import numpy as np
import pytest

from strop.ir.types import Quantization
from strop.ops.spatial import Sampling, Window
from tests.passes.helpers import convolve, convolve_first, names, nodes, noise, rewritten

ARITHMETIC = {
    "neutral": (lambda b, x: ((0 + x) * np.ones(4) - 0) ** 1 / 1, ""),
    "neutral but broadcasting": (lambda b, x: x + np.zeros((2, 3, 4)), "add"),
    "division of an input": (lambda b, x: x / 3, "div"),
    "division by a power of two": (lambda b, x: x / 8, "mul"),
    "scales and shifts of an input": (lambda b, x: (x - 3) * 7 * 5 + 1 + 2, "add mul mul add add"),
    "division by zero": (lambda b, x: x / 0, "div"),
    "square": (lambda b, x: x**2, "mul"),
    "root": (lambda b, x: abs(x) ** 0.5, "abs sqrt"),
    "inverse root": (lambda b, x: abs(x) ** -0.5, "abs sqrt div"),
    "row and column": (lambda b, x: x * noise(4) * noise(3, 1), "mul mul"),
    "negative scale of a clip": (lambda b, x: b.relu(x * 2) * -3, "mul max mul"),
    "bounds": (lambda b, x: b.clip(b.relu(x), 0.5), "max"),
    "rounding by a large shift": (lambda b, x: x + 12582912 - 12582912, "add add"),
    "mask": (lambda b, x: (1 - b.cast(x > 0, "float32")) * -3e38 * 2, "less Cast sub mul mul"),
    "wider and back": (lambda b, x: b.cast(b.cast(x, "float64"), "float32"), ""),
    "narrower and back": (lambda b, x: b.cast(b.cast(x, "float16"), "float32"), "Cast Cast"),
    "float16": (lambda b, x: b.cast(x, "float16") * 0.3 * 0.7, "Cast mul mul"),
    "integers": (lambda b, x: b.cast(x * 9, "int32") / 3, "mul Cast div"),
    "gated residual": (lambda b, x: x + x * b.map("sigmoid", x[:1]), "Slice sigmoid add mul"),
}


@pytest.mark.parametrize(("build", "wanted"), ARITHMETIC.values(), ids=ARITHMETIC)
def test_arithmetic(b, build, wanted):
    assert names(rewritten(b, build(b, b.input("x", [3, 4])))) == wanted


AFTER_A_SUM = {
    "division": (lambda b, x: x / 3, "mul"),
    "division that would miss 1": (lambda b, x: x / 41, "div"),
    "scales and shifts": (lambda b, x: 1 - ((x - 3) / noise(4) * 2 + noise(4)) * 5, "mul add"),
    "through a clip": (lambda b, x: b.clip(x * 2 + 1, 0, 6) / 6, "mul add max min"),
    "hard swish": (lambda b, x: x * b.clip(x + 3, 0, 6) / 6 * 1.5 + 0.3, "mul add max min mul add"),
    "guard": (lambda b, x: x + 1 + 1e-9, "add add"),
    "large shift": (lambda b, x: (x - 500) * 100, "add mul"),
    "before a logarithm": (lambda b, x: b.map("log", x * 3 * 5 + 1 + 99), "mul mul add add log"),
    "before a softplus": (lambda b, x: b.softplus(x * 3 * 0.2), "mul max abs neg exp log1p add"),
}


@pytest.mark.parametrize(("build", "wanted"), AFTER_A_SUM.values(), ids=AFTER_A_SUM)
def test_arithmetic_on_what_is_inexact_already(b, build, wanted):
    assert names(rewritten(b, build(b, b.normalize(b.input("x", [3, 4]))))) == f"Normalize {wanted}"


JUMPS = {
    "floor": lambda b, y: b.map("floor", y),
    "cast": lambda b, y: b.cast(y, "int32"),
    "comparison": lambda b, y: y < 1,
    "quantize": lambda b, y: b.quantize(b.reshape(y, [1, -1]) + 0.5, "int8", Quantization.of(1)),
    "in a branch": lambda b, y: b.branch(b.input("go", [], "bool"), lambda: [-b.map("floor", y)], lambda: [y])[0],
}


@pytest.mark.parametrize("jump", JUMPS.values(), ids=JUMPS)
def test_arithmetic_before_a_jump_rounds_as_written(b, jump):
    assert np.float32(41) * np.float32(1 / 41) < 1
    feeds = {"x": np.arange(4, dtype=np.float32) * 41, "go": np.array(True)}
    assert nodes(rewritten(b, jump(b, b.input("x", [4]) / 41), feeds=feeds), "div")


def batch_norm(x, shape):
    return (x - noise(*shape)) / np.sqrt(noise(*shape, seed=1) ** 2 + 0.1) * noise(*shape, seed=2) + noise(*shape)


def test_batch_norm_folds_into_a_convolution_before_a_leaky_relu(b):
    y = convolve_first(b, b.input("x", ["n", 4, "h", "w"]), 6, groups=2) + noise(6, 1, 1)
    graph = rewritten(b, b.leaky_relu(batch_norm(y, (6, 1, 1)), 0.1))
    assert names(graph) == "Transpose Conv add less mul Where Transpose"
    assert nodes(graph, "add")[0].inputs[1].shape == (6,)


def test_batch_norm_folds_into_other_products(b):
    x = b.input("x", [1, 3, 3, 4])
    y = b.convolve_transposed(x, b.constant(noise(2, 2, 4, 5)), [Window(2, 2)] * 2)
    graph = rewritten(b, batch_norm(y, (5,)), batch_norm(x @ noise(4, 7), (7,)))
    assert sorted(names(graph).split()) == ["ConvTranspose", "MatMul", "add", "add"]


def test_a_scale_passes_a_relu_into_the_weights(b):
    assert names(rewritten(b, b.relu(convolve(b, b.input("x", [1, 5, 5, 3]), 4)) * (noise(4) ** 2))) == "Conv max"


def test_a_scale_per_row_stays(b):
    assert names(rewritten(b, b.input("x", [4, 4]) @ noise(4, 4) * noise(4, 1))) == "MatMul mul"


def test_a_shared_product_is_not_computed_twice(b):
    y = b.reshape(convolve(b, b.input("x", [1, 5, 5, 3]), 4), [25, 4])
    assert len(nodes(rewritten(b, y * 2, y * 3), "Conv")) == 1


@pytest.mark.parametrize("groups", [1, 2, 4])
@pytest.mark.parametrize("padding", [0, 1])
def test_an_inputs_scale_folds_forward_and_its_shift_stays(b, groups, padding):
    x = (b.input("x", [1, 4, 6, 7]) - noise(4, 1, 1)) / noise(4, 1, 1, seed=1)
    y = convolve(b, b.move_axis(x, 1, 3), 8, padding=padding, groups=groups)
    assert names(rewritten(b, y)) == "add Transpose Conv"


def test_a_scale_alone_folds_into_a_padded_convolution(b):
    x = b.normalize(b.input("x", [1, 6, 7, 4]))
    y = x * b.map("sigmoid", x) * noise(4) + noise(4, seed=1)
    assert names(rewritten(b, convolve(b, y, 4, groups=4))) == "Normalize sigmoid mul add Conv"


def test_a_norms_gain_and_offset_fold_into_the_next_product(b):
    y = (b.normalize(b.input("x", ["t", 8])) * noise(8) + noise(8, seed=1)) @ noise(8, 3) + noise(3)
    assert names(rewritten(b, y)) == "Normalize MatMul add"


@pytest.mark.parametrize(("middle", "count"), [(16, 1), (2, 2)])
def test_linear_layers_merge_unless_they_form_a_bottleneck(b, middle, count):
    y = convolve(b, convolve(b, b.input("x", [1, 5, 5, 8]), middle) + noise(middle), 8, 1) + noise(8)
    assert len(nodes(rewritten(b, y), "Conv")) == count


def test_a_pointwise_convolution_runs_before_enlarging(b):
    x = b.resample(b.input("x", [1, 4, 4, 8]), [Sampling(axis, 8, 2, -1, 4) for axis in (1, 2)], linear=True)
    assert names(rewritten(b, convolve(b, x, 3, 1))) == "Conv Resize"


def test_a_scale_of_the_queries_moves_to_the_scores(b):
    q, k = (b.input(name, ["t", 2, 4]) for name in "qk")
    scores = b.transpose(q * 0.3, [1, 0, 2]) @ b.transpose(k * 0.7, [1, 2, 0])
    assert names(rewritten(b, scores)) == "Transpose Transpose MatMul mul"


def padded(b, x, fill=0):
    return b.pad(x, [0, 1, 0, 0], [0, 1, 2, 0], fill=fill)


POOL = [Window(3, 2)] * 2
PADDING = {
    "convolution": (lambda b, x: convolve(b, padded(b, x), 4), "Conv"),
    "channels first": (
        lambda b, x: convolve(b, b.move_axis(b.pad(x, [0, 0, 1, 1], [0] * 4), 1, 3), 4),
        "Transpose Conv",
    ),
    "another fill": (lambda b, x: convolve(b, padded(b, x, 1), 4), "Pad Conv"),
    "channels": (lambda b, x: convolve(b, b.pad(x, [0] * 4, [0, 0, 0, 1]), 4), "Pad Conv"),
    "average": (lambda b, x: b.average_pool(padded(b, x), POOL), "Pool div"),
    "maximum": (lambda b, x: b.pool("max", padded(b, x), POOL), "Pad Pool"),
    "maximum of the lowest": (lambda b, x: b.pool("max", padded(b, x, -np.inf), POOL), "Pool"),
    "maximum after a relu": (lambda b, x: b.pool("max", padded(b, b.relu(x)), POOL), "max Pool"),
    "a window of only padding": (lambda b, x: b.pool("max", padded(b, b.relu(x)), [Window(2)] * 2), "max Pad Pool"),
}


@pytest.mark.parametrize(("build", "wanted"), PADDING.values(), ids=PADDING)
def test_padding(b, build, wanted):
    assert names(rewritten(b, build(b, b.input("x", ["n", 6, 7, 3])))) == wanted


def test_windows_over_the_whole_image(b):
    x = b.input("x", ["n", 3, 3, 4])
    graph = rewritten(b, b.pool("max", x, [Window(3, 3)] * 2), convolve(b, x, 5, padding=0))
    assert names(graph) == "Reduce Reshape MatMul Reshape"


def test_taps_that_meet_only_padding_are_dropped(b):
    (node,) = rewritten(b, convolve(b, b.input("x", [1, 1, 2, 4]), 4, 5)).nodes
    assert node.op.windows == (Window(1), Window(3, 1, 1, 1, 1))
