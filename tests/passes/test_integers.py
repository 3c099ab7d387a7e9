"""The integer forms of quantized operators, and that the later passes leave their steps alone."""

import numpy as np
import pytest

from strop.ir.types import I32, I64, Quantization
from strop.ops.spatial import Sampling, Window
from strop.passes import integer_forms, lower, optimize
from tests.passes.helpers import apply, finished, in_integers, names, nodes, noise

X, Y = Quantization.of(0.02, -5), Quantization.of(0.05, -128)
WINDOWS = [Window(3, 1, 1, 1, 1)] * 2
WIDEN = "Reinterpret Cast sub"
REQUANTIZE = "Cast mul Quantize Reinterpret"


def image(b, shape=("n", 6, 7, 4), dtype="int8", q=X, name="x"):
    return b.input(name, shape, dtype, quantization=q)


def constant(b, real, q, dtype="int8"):
    return b.constant(q.quantize(real, np.dtype(dtype)), quantization=q)


def layer(b, x, shape=(3, 3, 4, 5), axis=3):
    """Weights with a scale per output channel, and their bias."""
    scale = np.linspace(0.01, 0.02, shape[axis], dtype=np.float32)
    weights = constant(b, noise(*shape) / 3, Quantization.of(scale, 0, axis))
    return weights, constant(b, noise(shape[axis]), Quantization.of(scale * x.quantization.scale, 0, 0), "int32")


@pytest.mark.parametrize(
    ("low", "high", "clip"), [(None, None, ""), (0, None, ""), (0, 6, " min"), (1, 99, " max"), (1, 6, " max min")]
)
def test_convolution(b, low, high, clip):
    x = image(b)
    weights, bias = layer(b, x)
    graph = in_integers(b, b.quantize(b.clip(b.convolve(x, weights, WINDOWS) + bias, low, high), "int8", Y))
    assert names(graph) == f"{WIDEN} Conv add Cast mul{clip} Quantize Reinterpret"
    wanted = X.scale.astype(np.float64) * weights.quantization.scale / Y.scale
    np.testing.assert_array_equal(nodes(graph, "mul")[0].inputs[1].data, wanted.astype(np.float32))
    assert nodes(graph, "Conv")[0].inputs[1].data.dtype == I32
    assert nodes(graph, "Quantize")[0].op.quantization == Quantization.of(1, -128)


def test_qdq_in_channels_first(b):
    x = image(b, ("n", 4, 6, 7))
    for _ in range(2):
        weights, bias = layer(b, x, (4, 4, 3, 3), 0)
        padded = b.quantize(b.pad(b.dequantize(x), [0, 0, 1, 1], [0, 0, 1, 1]), "int8", x.quantization)
        y = b.convolve(b.move_axis(b.dequantize(padded), 1, 3), b.transpose(weights, [2, 3, 1, 0]), [Window(3)] * 2)
        x = b.quantize(b.relu(b.move_axis(y, 3, 1) + b.reshape(bias, [4, 1, 1])), "int8", Y)
    graph = in_integers(b, x)
    step = "Cast sub Conv add Cast mul Quantize Reinterpret"
    assert names(graph) == f"Reinterpret Transpose {step} {step} Transpose"


def test_a_flattened_quantized_image_reorders_the_integer_weights(b):
    x = b.move_axis(image(b), 3, 1)
    weights, _ = layer(b, x, (4 * 6 * 7, 5), 1)
    graph = in_integers(b, b.quantize(b.reshape(x, [x.shape[0], -1]) @ weights, "int8", X))
    assert names(graph) == f"Reinterpret Reshape Cast sub MatMul {REQUANTIZE}"


def test_a_product_that_is_not_requantized(b):
    x = image(b)
    weights, bias = layer(b, x, (4, 5), 1)
    assert names(in_integers(b, x @ weights + bias)) == f"{WIDEN} MatMul Cast mul add"


@pytest.mark.parametrize(("bias", "tail"), [(0.3, "add Cast mul"), (0.305, "Cast mul add"), (1e9, "Cast mul add")])
def test_a_bias_joins_the_sum_only_if_it_fits_there(b, bias, tail):
    y = image(b) @ constant(b, noise(4, 5), Quantization.of(0.5)) + bias
    assert f"MatMul {tail} Quantize" in names(in_integers(b, b.quantize(y, "int8", Y)))


def test_a_product_of_two_activations(b):
    x, y = image(b, (2, 3, "t")), image(b, (2, "t", 4), "uint8", Quantization.of(0.01, 128), "y")
    graph = in_integers(b, b.quantize(x @ y, "int8", X))
    assert names(graph) == f"{WIDEN} {WIDEN} MatMul {REQUANTIZE}"
    assert nodes(graph, "MatMul")[0].outputs[0].dtype == I32
    assert len(graph.guards) == 1


@pytest.mark.parametrize(("depth", "dtype"), [(512, I32), (520, I64)])
def test_sums_of_int16_widen_before_they_can_overflow(b, depth, dtype):
    q = Quantization.of(1)
    y = image(b, (1, depth), "int16", q) @ constant(b, np.full((depth, 2), 127), q)
    feeds = {"x": np.full((1, depth), -32768, np.int16)}
    graph = in_integers(b, b.quantize(y, "int16", Quantization.of(1e5)), feeds=feeds)
    assert nodes(graph, "MatMul")[0].outputs[0].dtype == dtype


def test_a_transposed_convolution(b):
    x = image(b)
    weights, bias = layer(b, x, (2, 2, 4, 5))
    graph = in_integers(b, b.quantize(b.convolve_transposed(x, weights, [Window(2, 2)] * 2) + bias, "int8", X))
    assert names(graph) == f"{WIDEN} Conv add {REQUANTIZE} Reshape Transpose Reshape"


SUMS = {
    "mean": (lambda b, x: b.mean(x, [1, 2], keep=True), f"{WIDEN} Reduce {REQUANTIZE}"),
    "average": (lambda b, x: b.average_pool(x, WINDOWS), f"{WIDEN} Pool {REQUANTIZE}"),
    "dot product": (lambda b, x: b.sum(x * constant(b, noise(4), X), 3, keep=True), f"{WIDEN} mul Reduce {REQUANTIZE}"),
}


@pytest.mark.parametrize(("build", "wanted"), SUMS.values(), ids=SUMS)
def test_sums(b, build, wanted):
    assert names(in_integers(b, b.quantize(build(b, image(b)), "int8", X))) == wanted


MOVES = {
    "nothing": lambda b, x: x,
    "max pool": lambda b, x: b.pool("max", x, WINDOWS),
    "min": lambda b, x: b.reduce("min", x, 1),
    "pad": lambda b, x: b.pad(x, [1] * 4, [0] * 4),
    "concat": lambda b, x: b.concat([x, x[:, ::-1]], 2),
    "gather": lambda b, x: b.gather(x, [2, 0], 3),
    "nearest": lambda b, x: b.resample(x, [Sampling(1, 9, 2, 0, 3)], linear=False),
}


@pytest.mark.parametrize("build", MOVES.values(), ids=MOVES)
def test_movement_stays_eight_bits_wide(b, build):
    y = build(b, b.dequantize(image(b)))
    graph = in_integers(b, b.quantize(y, "int8", X), steps=0)
    assert all(value.dtype == np.int8 for node in graph.nodes for value in node.outputs)


def test_only_the_parts_of_a_concat_that_differ_are_requantized(b):
    y = b.concat([image(b), image(b, q=Y, name="y")], 3)
    assert names(in_integers(b, b.quantize(y, "int8", X), steps=0)) == "Dequantize Quantize Concat"


@pytest.mark.parametrize("dtype", ["int8", "uint8"])
@pytest.mark.parametrize(
    "curve", [lambda b, x: b.map("tanh", x), lambda b, x: x * b.map("sigmoid", x * 1.7), lambda b, x: b.elu(x) + 0.2]
)
def test_tables(b, dtype, curve):
    y = b.quantize(curve(b, image(b, [256], dtype, Quantization.of(0.03, 100))), "int8", X)
    graph = in_integers(b, y, feeds={"x": np.arange(256).astype(dtype)}, steps=0)
    assert names(graph).replace("Bitcast ", "") == "Reinterpret Gather"


@pytest.mark.parametrize("curve", [lambda b, x: b.hard_swish(x), lambda b, x: b.map("tanh", x * noise(4))])
def test_no_table_for_plain_arithmetic_or_for_constants_that_vary(b, curve):
    assert not nodes(in_integers(b, b.quantize(curve(b, image(b)), "int8", X), steps=0), "Gather")


def test_quantized_arithmetic_keeps_its_float_steps(b):
    y = ((image(b) + image(b, q=Y, name="y")) * 0.3 + 0.1) / 3
    graph = in_integers(b, b.quantize(y, "int8", X), steps=0)
    assert names(graph) == "Dequantize Dequantize add mul add div Quantize"


def test_the_forms_are_final(b):
    x = image(b)
    weights, bias = layer(b, x)
    once = apply(finished(b, b.quantize(b.convolve(x, weights, WINDOWS) + bias, "int8", Y)), integer_forms)
    assert str(apply(once, optimize, lower, integer_forms)) == str(once)


@pytest.mark.filterwarnings("error")
def test_a_multiplier_that_overflows_float32_gives_no_warning(b):
    weights = b.constant(np.ones((4, 2), np.int8), quantization=Quantization.of(1e20))
    x = b.input("x", [1, 4], "int8", quantization=Quantization.of(1e10))
    b.output("y", b.quantize(b.matmul(x, weights), "int8", Quantization.of(1e-30)))
    assert [node.outputs[0].dtype for node in nodes(integer_forms(b.graph()), "MatMul")] == [I32]
