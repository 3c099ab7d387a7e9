"""Quantized graphs stay quantized: as pairs in ONNX, and as integer operators in TFLite."""

import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper

import strop
from strop.builder import GraphBuilder
from strop.ir.types import Quantization, dtype_named, integer_range
from strop.ops.spatial import Sampling, Window
from tests.formats.saving.graphs import built, floats, integers
from tests.formats.saving.runtimes import check, in_onnx_runtime, in_strop, operators
from tests.formats.tflite.models import const, fed, op, written


def weights_of(b, real, dtype):
    q = (
        Quantization.of(0.004, 120)
        if dtype == "uint8"
        else Quantization.of(np.linspace(3e-3, 5e-3, 4), 0, real.ndim - 1)
    )
    return b.constant(q.quantize(real / 4, np.dtype(dtype)), quantization=q)


def network(dtype, weight_type):
    b, (low, high) = GraphBuilder(keeps_composites=True), integer_range(np.dtype(dtype))

    def quantization(width):
        return Quantization.of(width / (high - low), 0 if dtype == "int16" else low + 100)

    def stored(y, width=8):
        return b.quantize(y, dtype, quantization(width))

    def layer(method, y, *shape, **options):
        weights = weights_of(b, floats(*shape), weight_type)
        q = Quantization.of(y.quantization.scale * weights.quantization.scale, 0, 0)
        bias = b.constant(q.quantize(floats(4) / 4, np.dtype("int32")), quantization=q)
        return method(y, weights, **options) + bias

    x = b.input("x", [1, 6, 6, 4], dtype, quantization=quantization(4))
    y = stored(b.relu(layer(b.convolve, x, 3, 3, 4, 4, windows=[Window(3, 2, 1, 1, 1)] * 2)))
    z = stored(b.clip(layer(b.convolve, y, 3, 3, 1, 4, windows=[Window(3, 1, 1, 1, 1)] * 2, groups=4), 0, 6), 9)
    y = stored(layer(b.convolve_transposed, stored(y + z, 12), 2, 2, 4, 4, windows=[Window(2, 2)] * 2))
    z = stored(b.pool("max", y, [Window(2, 2)] * 2))
    z = stored(b.resample(z, [Sampling(axis, 6, 2, -1, 4) for axis in (1, 2)], linear=True))
    y = stored(b.mean(stored(b.concat([y, z], 1)), [1, 2]))
    b.output("y", stored(layer(b.matmul, y, 4, 4), 6))
    return b.graph(), [integers(1, 6, 6, 4, low=low, high=high, dtype=dtype)]


@pytest.mark.parametrize(
    ("dtype", "weight_type"), [("int8", "int8"), ("uint8", "uint8"), ("uint8", "int8"), ("int16", "int8")]
)
def test_integer_network(dtype, weight_type, tmp_path):
    graph, arrays = network(dtype, weight_type)
    steps = 60 if dtype == "int16" else 1
    check(graph, arrays, direct := tmp_path / "m.tflite", steps=steps)
    assert (strop.load(direct).inputs, strop.load(direct).outputs) == (graph.inputs, graph.outputs)
    assert "DEQUANTIZE" not in operators(direct)

    check(graph, arrays, pairs := tmp_path / "m.onnx", steps=steps)
    assert operators(pairs).count("QuantizeLinear") >= 8 and operators(pairs).count("Transpose") == 1
    np.testing.assert_allclose(
        in_onnx_runtime(pairs, arrays, optimized=True)[0], in_strop(graph, arrays)[0], 0, 3 * steps
    )

    strop.save(strop.load(pairs), back := tmp_path / "back.tflite")
    assert [x for x in operators(back) if x not in ("CAST", "QUANTIZE")] == [
        x for x in operators(direct) if x != "QUANTIZE"
    ]
    np.testing.assert_allclose(in_strop(back, arrays)[0], in_strop(graph, arrays)[0], 0, steps)


def test_an_island_holds_only_what_has_no_integer_operator(tmp_path):
    b, q = GraphBuilder(keeps_composites=True), Quantization.of(0.02, 3)
    x = b.input("x", [64], "int8", quantization=q)
    y = b.quantize(b.map("sin", b.quantize(x * x, "int8", q)), "int8", q)
    b.output("y", b.quantize(b.map("sigmoid", y), "int8", Quantization.of(1 / 256, -128)))
    check(b.graph(), [integers(64, low=-80, high=80, dtype="int8")], tmp_path / "m.tflite", steps=2)
    assert operators(tmp_path / "m.tflite") == ["MUL", "DEQUANTIZE", "SIN", "QUANTIZE", "LOGISTIC"]


@pytest.mark.parametrize("suffix", ["onnx", "tflite"])
@pytest.mark.parametrize(("dtype", "block"), [("int8", None), ("int4", None), ("int4", 32), ("uint4", 32)])
def test_packed_weights_stay_packed(dtype, block, suffix, tmp_path):
    scales = floats(*((4, 96) if block else (96,)), low=0.2, high=0.3)
    q = Quantization.of(scales, 8 * (dtype == "uint4"), 0 if block else 1, block)
    weights, arrays = q.quantize(floats(128, 96), dtype_named(dtype)), [floats(2, 128)]
    check(built(lambda b, x: x @ b.constant(weights, quantization=q), arrays), arrays, path := tmp_path / f"m.{suffix}")
    assert path.stat().st_size < 1.25 * weights.size


def test_onnx_runtime_can_fuse_packed_weights_in_a_branch(tmp_path):
    q, arrays = Quantization.of(np.full(16, 0.02), 0, 1), [floats(2, 32)]
    stored = q.quantize(floats(32, 16), np.dtype("int8"))

    def network(b, x):
        return b.branch(b.sum(x) < 1e3, lambda: [x @ b.constant(stored, quantization=q)], lambda: [x[:, :16]])

    strop.save(graph := built(network, arrays), tmp_path / "m.onnx")
    np.testing.assert_allclose(in_onnx_runtime(tmp_path / "m.onnx", arrays, True), in_strop(graph, arrays), 0, 0.2)


@pytest.mark.parametrize("dtype", ["int8", "uint16", "int32"])
@pytest.mark.parametrize("suffix", ["onnx", "tflite"])
def test_other_activations(dtype, suffix, tmp_path):
    q, arrays = Quantization.of([0.01, 0.02, 0.03], [1, 2, 3], 1), [floats(5, 3)]
    graph = built(lambda b, x: [y := b.quantize(x, dtype, q), b.dequantize(y)], arrays)
    check(graph, arrays, tmp_path / f"m.{suffix}", steps=0)


@pytest.mark.parametrize("asymmetric", [False, True])
def test_hybrid_layers(asymmetric, tmp_path):
    weights = const(integers(8, 16, low=-127, high=127, dtype="int8"), q=(0.01, 0))
    arrays = [floats(3, 16)]
    y = op("FULLY_CONNECTED", fed(*arrays), weights, floats(8), asymmetricQuantizeInputs=asymmetric)
    graph = strop.load(written(y))
    check(graph, arrays, tmp_path / "m.tflite")
    assert operators(tmp_path / "m.tflite") == ["FULLY_CONNECTED"]
    check(graph, arrays, tmp_path / "m.onnx")
    np.testing.assert_allclose(in_onnx_runtime(tmp_path / "m.onnx", arrays, True), in_strop(graph, arrays), 0, 1e-4)


def test_dynamic_quantization(tmp_path):
    nodes = [
        helper.make_node("DynamicQuantizeLinear", ["x"], ["stored", "scale", "zero"]),
        helper.make_node("MatMulInteger", ["stored", "w", "zero"], ["sums"]),
        helper.make_node("Cast", ["sums"], ["steps"], to=TensorProto.FLOAT),
        helper.make_node("Mul", ["steps", "scale"], ["y"]),
    ]
    ends = ([helper.make_tensor_value_info(name, TensorProto.FLOAT, ["n", 16])] for name in "xy")
    weights = numpy_helper.from_array(integers(16, 16, low=-127, high=127, dtype="int8"), "w")
    graph = strop.load(helper.make_model(helper.make_graph(nodes, "g", *ends, [weights])).SerializeToString())
    for suffix in ("onnx", "tflite"):
        check(graph, [floats(3, 16)], tmp_path / f"m.{suffix}")
    assert operators(tmp_path / "m.onnx") == [node.op_type for node in nodes]
