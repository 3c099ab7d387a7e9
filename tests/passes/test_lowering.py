"""`lower` leaves only what the compiler has kernels for. The helpers check that promise after every call."""

import itertools

import ml_dtypes
import numpy as np
import pytest

from strop.builder import GraphBuilder
from strop.ir.types import Quantization
from strop.ops.spatial import Sampling, Window
from strop.passes import defined_arithmetic, lower, optimize
from tests.passes.helpers import lowered, names, nodes, noise, rewritten


@pytest.mark.parametrize("length", [3, "t"])
@pytest.mark.parametrize("groups", [1, 2])
def test_transposed_convolutions(length, groups):
    crops = [(0, 0), (1, 0), (3, -2), (-3, 1)]
    for size, stride, dilation, crop in itertools.product([1, 2, 3, 5], [1, 2, 3], [1, 2], crops):
        b = GraphBuilder()
        x, window = b.input("x", [2, length, 4]), Window(size, stride, dilation, *crop)
        graph = lowered(b, b.convolve_transposed(x, b.constant(noise(size, 4 // groups, 6)), [window], groups=groups))
        weights = [node.inputs[1].data for node in (*nodes(graph, "Conv"), *nodes(graph, "MatMul"))]
        assert all(part.all() for part in weights) and sum(part.size for part in weights) <= size * 24 // groups
        assert not nodes(graph, "Pad")


def test_transposed_convolution_in_three_dimensions_with_fed_weights(b):
    x, weights = b.input("x", ["n", 2, "h", 3, 4]), b.input("weights", [2, 3, 4, 2, 6])
    lowered(
        b, b.convolve_transposed(x, weights, [Window(2, 2), Window(3, 2, 2, 1, 0), Window(4, 3, 1, 1, 1)], groups=2)
    )


@pytest.mark.parametrize(
    ("window", "views"),
    [
        (Window(1), ""),
        (Window(2, 2), " Reshape Transpose Reshape"),
        (Window(4, 2, 1, 1, 1), " Reshape Transpose Reshape Slice"),
    ],
)
def test_bias_and_activation_stay_with_a_transposed_convolution(b, window, views):
    y = b.convolve_transposed(
        b.input("x", [1, 8, 8, 4]), b.constant(noise(window.size, window.size, 4, 3)), [window] * 2
    )
    assert names(lowered(b, b.relu(y * noise(3) + noise(3, seed=1)))) == "Conv add max" + views


@pytest.mark.parametrize("shape", [(1, 6, 7, 2), ("n", "h", "w", 2)], ids=["static", "symbolic"])
@pytest.mark.parametrize(("linear", "gathers"), [(False, 2), (True, 6)])
def test_resize(b, shape, linear, gathers):
    x = b.input("x", shape)
    samplings = [
        Sampling(axis, size, 2 * x.shape[axis], x.shape[axis] - size, 2 * size) for axis, size in [(1, 4), (2, 17)]
    ]
    graph = lowered(b, b.resample(x, samplings, linear=linear))
    assert len(nodes(graph, "Gather")) == gathers
    assert all(node.inputs[0].op is None or node.inputs[0].op.name == "Gather" for node in nodes(graph, "Gather"))
    assert bool(nodes(graph, "Dims")) == ("h" in shape)


ROWS = {
    "long": (lambda b, x: b.softmax(x), [3, 8], "Softmax"),
    "symbolic": (lambda b, x: b.normalize(x), [3, "t"], "Normalize"),
    "short": (lambda b, x: b.softmax(x), [9, 2], "Reduce sub exp Reduce div"),
    "not last": (lambda b, x: b.softmax(x, 0), [9, 9], "Reduce sub exp Reduce div"),
    "last but for unit axes": (lambda b, x: b.softmax(x, 1), [2, 9, 1, 1], "Reshape Softmax Reshape"),
    "trailing axes": (lambda b, x: b.normalize(x, [1, 2]), [2, 3, 4], "Reshape Normalize Reshape"),
    "inner axes": (lambda b, x: b.normalize(x, 0, centre=False), [9, 9], "Cast mul Reduce div add sqrt div Cast mul"),
}


@pytest.mark.parametrize(("build", "shape", "wanted"), ROWS.values(), ids=ROWS)
def test_softmax_and_norms(b, build, shape, wanted):
    assert names(lowered(b, build(b, b.input("x", shape)))) == wanted


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.int4])
def test_narrow_types_round_after_each_operator(b, dtype):
    x = b.input("x", [4, 4], dtype)
    y = b.transpose(x * x + x, [1, 0])
    lowered(b, y, y < x, b.reduce("max", y, 0), b.arg_reduce("max", x, 1), b.cast(y, "float32"), tolerance=0)


def quantization(kind, shape, axis=1):
    scales = {"tensor": (), "axis": shape[axis], "block": (*shape[:axis], -(-shape[axis] // 4), *shape[axis + 1 :])}[
        kind
    ]
    rng = np.random.default_rng(0)
    return Quantization.of(
        rng.uniform(0.1, 0.3, scales), rng.integers(0, 3, scales), axis, 4 if kind == "block" else None
    )


@pytest.mark.parametrize("kind", ["tensor", "axis", "block"])
@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.int16, np.int32, ml_dtypes.int4, ml_dtypes.uint4])
def test_quantizing_by_arithmetic_gives_the_same_bits(b, kind, dtype):
    q = quantization(kind, (40, 10))
    x = noise(40, 10) * 10.0 ** np.arange(-5, 15, 0.5, dtype=np.float32)[:, None]
    x[:4] = np.array([np.nan, np.inf, -np.inf, 0])[:, None]
    x[4:8] = ((np.arange(40)[:, None] + 0.5) * np.ones(10) * q.parameters(x.shape)[0])[4:8]
    y, stored = b.quantize(b.input("x", x.shape), dtype, q), b.input("stored", x.shape, dtype, quantization=q)
    lowered(b, y, b.dequantize(stored), feeds={"x": x, "stored": q.quantize(x, np.dtype(dtype))}, tolerance=0)


def packed(b, kind, shape, axis, dtype=ml_dtypes.int4):
    q = quantization(kind, shape, axis)
    return b.constant(q.quantize(noise(*shape), np.dtype(dtype)), quantization=q)


@pytest.mark.parametrize(("kind", "axis", "moved"), [("tensor", 0, None), ("axis", 0, 1), ("block", 2, 0)])
@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_weights_of_a_matmul_stay_packed(b, kind, axis, moved, dtype):
    weights = b.transpose(b.reshape(b.dequantize(packed(b, kind, (3, 2, 8), axis)), [6, 8]), [1, 0])
    y = b.input("x", ["t", 8], dtype) @ b.cast(weights, dtype)
    graph = rewritten(b, y, passes=(defined_arithmetic, optimize, lower), tolerance=2e-3)
    (stored,) = nodes(graph, "MatMul")[0].inputs[1].operands
    assert (stored.data.dtype, stored.shape, stored.quantization.axis) == (ml_dtypes.int4, (8, 6), moved)


def test_other_quantized_constants_fold(b):
    x, weights = b.input("x", [1, 5, 8]), packed(b, "axis", (1, 8, 8), 2, np.int8)
    assert names(lowered(b, b.convolve(x, weights, [Window(1)]) * 2, b.dequantize(weights))) == "Conv"


@pytest.mark.parametrize("kind", ["tensor", "axis", "block"])
@pytest.mark.parametrize(("axis", "gathered"), [(0, 0), (0, 1), (1, 0), (1, 1)])
def test_a_table_is_gathered_before_it_is_dequantized(b, kind, axis, gathered):
    y = b.gather(b.dequantize(packed(b, kind, (10, 9), axis)), b.input("ids", [2, "t"], "int64"), gathered)
    graph = lowered(b, y, feeds={"ids": np.array([[0, 8, -1], [-9, 4, 3]])}, tolerance=0)
    assert nodes(graph, "Gather")[0].inputs[0].data.dtype == ml_dtypes.int4
