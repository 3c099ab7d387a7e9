"""Each composite's NumPy reference against its expansion, and who builds and keeps which."""

import numpy as np
import pytest

import strop
from strop.ir.graph import random_key
from strop.ir.shapes import bind_shapes
from strop.ops.attention import Attention, RotaryEmbedding
from strop.ops.base import Composite
from strop.ops.composites import AveragePool
from strop.ops.interpreter import Interpreter, verify
from strop.ops.spatial import Window
from strop.passes.composites import expand_composites
from tests.formats.onnx.helpers import Fixed, Varying, one_node, real
from tests.formats.openvino.nets import single
from tests.formats.saving.graphs import built
from tests.formats.saving.runtimes import operators
from tests.formats.tflite import models as lite


def composites(graph):
    return [node.op for node in graph.walk() if isinstance(node.op, Composite)]


def interpret(graph, arrays):
    sizes = bind_shapes((x.name, x.type, array.shape) for x, array in zip(graph.parameters, arrays, strict=True))
    return Interpreter(sizes).run(graph, [*arrays, *(random_key(1) for _ in graph.variables)])


def assert_expands_alike(function, arrays, varying=(0,)):
    whole = built(function, arrays, varying)
    expanded = expand_composites(whole, lambda *_: False)
    verify(whole), verify(expanded)
    assert composites(whole) and not composites(expanded)
    for got, want in zip(interpret(expanded, arrays), interpret(whole, arrays), strict=True):
        assert (got.dtype, got.shape) == (want.dtype, want.shape)
        np.testing.assert_allclose(got, want, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    "function",
    [
        lambda b, x: b.mean(x, [0, 2]),
        lambda b, x: b.hard_swish(x * 3),
        lambda b, x: b.elu(x),
        lambda b, x: b.leaky_relu(x, [0.1, 0.2, 0.3]),
        lambda b, x: b.normalize(x, [1, 2]),
        lambda b, x: b.normalize(x, centre=False),
        lambda b, x: [b.random_uniform(x.shape), b.random_normal(x.shape), b.random_uniform(x.shape, "float64")],
        lambda b, x: b.branch(b.sum(x) < 1e9, lambda: [b.mean(x)], lambda: [b.sum(x)]),
    ],
)
def test_a_simple_one(function):
    assert_expands_alike(function, [real(2, 5, 3)])


@pytest.mark.parametrize("seed", range(20))
def test_average_pools(seed):
    rng = np.random.default_rng(seed)
    windows = [Window(int(rng.integers(3, 5)), *map(int, rng.integers([1, 1, 0, 0], [4, 3, 3, 3]))) for _ in range(2)]
    counted = [(int(rng.integers(w.before + 1)), int(rng.integers(w.after + 1))) for w in windows]
    assert_expands_alike(lambda b, x: b.average_pool(x, windows, counted=counted), [real(1, 9, 8, 2)], [1])


@pytest.mark.parametrize("seed", range(60))
def test_attention(seed):
    rng = np.random.default_rng(seed)

    def either(*choices):
        return choices[rng.integers(len(choices))]

    op = Attention(either(None, 0.7), either(1, 2), either(None, 1), either(None, 0, 2), either(0.0, 1.5))
    op = Attention(**{**op.attributes, "has_sink": either(False, True), "zero_hidden_rows": True})
    arrays = [real(2, 2 * op.group, 3, 4), real(2, 2, 6, 4), real(2, 2, 6, 5)]
    arrays.append(either(np.array(0), np.array(3), np.array([1, -2]).reshape(2, 1, 1, 1)))
    arrays += [real(1, 2 * op.group, 1, 1)] * op.has_sink
    arrays += either([], [rng.random((2, 1, 3, 6)) < 0.5], [real(2 * op.group, 3, 6), rng.random(6) < 0.7])
    assert_expands_alike(lambda b, *inputs: b.composite(op, *inputs), arrays, [2])


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("pairs", [2, 4])
def test_rotary_embeddings(interleaved, pairs):
    arrays = [real(2, 3, 5, 8), real(1, 5, pairs), real(1, 5, pairs)]
    assert_expands_alike(lambda b, *inputs: b.composite(RotaryEmbedding(interleaved), *inputs), arrays)


def test_attention_arrives_with_its_causality_window_and_groups(tmp_path):
    q, k = Varying(real(1, 4, 5, 2), [2]), Varying(real(1, 2, 5, 2), [2])
    standard, _ = one_node("Attention", q, k, k, is_causal=1, left_window_size=2, scale=0.5, opset=25)
    assert composites(strop.load(standard)) == [Attention(0.5, 2, 2, 0, zero_hidden_rows=True)]

    flat, last, total = real(1, 5, 16), np.array([4], "int32"), Fixed(np.int32(5))
    grouped, _ = one_node(
        "com.microsoft.GroupQueryAttention", flat, *[None] * 4, last, total, num_heads=4, kv_num_heads=2, outputs=3
    )
    assert composites(strop.load(grouped)) == [Attention(group=2, ahead=0)]

    openvino = single("ScaledDotProductAttention-13", q.array, q.array, q.array, causal=True)
    assert composites(strop.load(openvino.save(tmp_path))) == [Attention(ahead=0)]


@pytest.mark.parametrize(
    ("suffix", "expected"),
    [("onnx", {"AveragePool", "HardSwish", "ReduceMean"}), ("tflite", {"AVERAGE_POOL_2D", "HARD_SWISH", "MEAN"})],
)
def test_writers_keep_what_their_format_has(suffix, expected, tmp_path):
    pool = {"padding": 0, "strideH": 2, "strideW": 2, "filterHeight": 3, "filterWidth": 3}
    pooled = lite.op("AVERAGE_POOL_2D", lite.fed(real(1, 7, 7, 2)), **pool)
    graph = strop.load(lite.written(lite.op("MEAN", lite.op("HARD_SWISH", pooled), [1])))
    assert isinstance(composites(graph)[0], AveragePool) and len(composites(graph)) == 3
    strop.save(graph, path := tmp_path / f"m.{suffix}")
    assert set(operators(path)) - {"Transpose", "Reshape", "RESHAPE"} == expected


@pytest.mark.parametrize("op", ["MaxPool", "AveragePool"])
def test_a_pool_over_varying_sizes_is_saved_as_it_was_read(op, tmp_path):
    model, _ = one_node(op, Varying(real(1, 2, 6, 7), [2, 3]), kernel_shape=[3, 2], strides=[2, 2])
    strop.save(strop.load(model), path := tmp_path / "m.onnx")
    assert operators(path) == [op]
