import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter

import strop
from strop.backends.cpu.compiler import generate
from strop.backends.cpu.targets import host_target
from strop.passes.matching import PRODUCTS
from tests.formats.saving.runtimes import in_litert, in_onnx_runtime, operators
from tests.quantization.nets import (
    built,
    cnn,
    error,
    floats,
    inputs,
    loss,
    mlp,
    packed,
    roundings,
    run,
    weights,
)

IMAGES, HELD_OUT = inputs(4, 3, 8, 8), floats(8, 3, 8, 8)
# The types of the activations and of the widest layer's weights, and the largest error.
SCHEMES = {
    "int8": ({"int8"}, "int8", 0.02),
    "uint8": ({"uint8"}, "uint8", 0.02),
    "int16": ({"int16"}, "int8", 0.005),
    "dynamic": (set(), "int8", 0.01),
    "weights-int8": (set(), "int8", 0.005),
    "weights-int4": (set(), "int4", 0.05),
}


def in_runtime(path, arrays):
    """With the settings that users have."""
    return in_onnx_runtime(path, arrays, optimized=True) if path.suffix == ".onnx" else in_litert(path, arrays)


@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_scheme_is_close_and_its_files_agree(scheme, tmp_path):
    graph, (activations, stored, bound) = cnn(), SCHEMES[scheme]
    quantized = strop.quantize(graph, IMAGES, scheme=scheme)
    assert {op.dtype.name for op in roundings(quantized)} == activations
    assert packed(quantized)[-1].dtype.name == stored
    assert (quantized.inputs, quantized.outputs, quantized.metadata) == (graph.inputs, graph.outputs, graph.metadata)
    got = run(quantized, HELD_OUT)
    assert 1e-5 < error(run(graph, HELD_OUT), got) < bound
    for suffix in ("onnx", "tflite", "circle"):
        strop.save(quantized, path := tmp_path / f"m.{suffix}")
        assert error(got, in_runtime(path, [HELD_OUT])[0]) < 0.005
        assert error(got, run(again := strop.load(path), HELD_OUT)) < 0.005
        assert (again.metadata["author"], again.inputs[0].name, again.outputs[0].name) == ("nobody", "image", "logits")


@pytest.mark.parametrize("scheme", ["int8", pytest.param("dynamic", marks=pytest.mark.slow)])
def test_native_calibration_gives_integer_kernels(scheme, native):
    quantized = strop.quantize(cnn(), IMAGES, scheme=scheme)
    assert error(run(quantized, HELD_OUT), strop.Session(quantized)(HELD_OUT)) < 1e-3
    products = [node for node in generate(quantized, host_target("avx2")).graph.nodes if isinstance(node.op, PRODUCTS)]
    dense = [node.inputs[0].operands[0].dtype.name for node in products if getattr(node.op, "groups", 1) == 1]
    assert dense == (["int16", "uint8", "uint8", "uint8"] if scheme == "int8" else ["int16"] * 3 + ["uint8"])


def test_onnx_runtime_cannot_saturate(tmp_path):
    """With weights of 127 and inputs of 255, its AVX2 kernel would give half the sum."""
    graph, x = built(lambda b, x: x @ np.ones((64, 16), np.float32), 16, 64), np.ones((16, 64), np.float32)
    strop.save(strop.quantize(graph, [x, 0 * x]), tmp_path / "m.onnx")
    np.testing.assert_allclose(in_runtime(tmp_path / "m.onnx", [x])[0], 64, rtol=0.01)


@pytest.mark.parametrize("options", [{}, {"scheme": "uint8", "per_channel": False}, {"scheme": "int16"}])
def test_integer_inputs_and_outputs_leave_no_float(options, tmp_path):
    def classifier(b, x):
        x = b.conv(x, weights(8, 3, 3, 3), floats(8), stride=2)
        return b.softmax(b.dense(b.global_avg_pool(x * b.map("sigmoid", x)), weights(4, 8)))

    graph, dtype = built(classifier, "batch", 3, 8, 8), options.get("scheme", "int8")
    quantized = strop.quantize(graph, IMAGES, integer_io=True, **options)
    assert [spec.dtype for spec in (*quantized.inputs, *quantized.outputs)] == [dtype, dtype]
    assert loss(graph, quantized, HELD_OUT) < 0.03
    strop.save(quantized, path := tmp_path / "m.tflite")
    assert np.float32 not in {x["dtype"] for x in Interpreter(str(path)).get_tensor_details()}
    (got,) = in_litert(path, [quantized.inputs[0].quantize(HELD_OUT)])
    assert error(run(quantized, HELD_OUT), quantized.outputs[0].dequantize(got)) < 0.02


def test_files_stay_in_integers_between_layers(tmp_path):
    strop.save(strop.quantize(cnn(), IMAGES), tmp_path / "m.tflite")
    names = operators(tmp_path / "m.tflite")
    assert "DEQUANTIZE" not in names[: names.index("MEAN")]


def test_tensors_keep_their_names(tmp_path):
    graph = cnn()
    strop.save(quantized := strop.quantize(graph, IMAGES), tmp_path / "m.onnx")
    want = strop.Session(graph, outputs=["stem", "block"], backend="reference")(HELD_OUT)
    for model in (quantized, tmp_path / "m.onnx"):
        got = strop.Session(model, outputs=["stem", "block"], backend="reference")(HELD_OUT)
        assert all(0 < error(*pair) < 0.04 for pair in zip(want, got, strict=True))


def test_the_source_graph_is_left_alone():
    graph = cnn()
    before = run(graph, HELD_OUT)
    strop.quantize(graph, IMAGES)
    np.testing.assert_array_equal(run(graph, HELD_OUT), before)


@pytest.mark.parametrize("calibration", ["percentile", "kl", "mse"])
def test_calibration_can_pass_over_an_outlier(calibration):
    graph, samples, x = mlp(1), inputs(4000, 32), floats(100, 32)
    samples[0][0, 0] = 25
    methods = ("minmax", calibration)
    whole, clipped = (
        strop.quantize(graph, samples, calibration=name, percentile=99.99, equalize=False) for name in methods
    )
    step = roundings(whole)[0].quantization.scale
    assert step == pytest.approx((25 - min(x.min() for x in samples)) / 255)
    assert 6 / 255 < roundings(clipped)[0].quantization.scale < 0.7 * step
    assert loss(graph, clipped, x) < loss(graph, whole, x)


def test_the_percentile_is_that_of_all_samples():
    samples = inputs(500, 32)
    (op,) = roundings(strop.quantize(mlp(1), samples, calibration="percentile", percentile=95))
    assert op.quantization.scale * 255 == pytest.approx(np.ptp(np.percentile(samples, [5, 95])), rel=0.01)


@pytest.mark.parametrize(
    "layer",
    [
        lambda b, x: b.conv(x, weights(8, 16, 3, 3), padding=1),
        lambda b, x: b.conv(x, weights(8, 8, 3, 3), floats(8), stride=2, padding=1, groups=2),
        lambda b, x: b.conv_transpose(x, weights(16, 8, 2, 2), stride=2),
        lambda b, x: b.move_axis(b.dense(b.move_axis(x, 1, -1), weights(8, 16)), -1, 1),
    ],
)
def test_bias_correction_cancels_the_mean_error(layer):
    graph, x = built(layer, "batch", 16, 4, 4), floats(64, 16, 4, 4) / 8 + 2 + floats(16, 1, 1)

    def shift(corrects):
        quantized = strop.quantize(graph, [x], scheme="weights-int8", bias_correction=corrects)
        return np.abs((run(quantized, x) - run(graph, x)).mean((0, 2, 3))).max()

    assert shift(True) < shift(False) / 20


@pytest.mark.parametrize("scheme", ["dynamic", "weights-int4"])
def test_embeddings_shrink_and_need_no_samples(scheme, tmp_path):
    b = strop.GraphBuilder()
    rows = b.gather(b.constant(floats(200, 64)), b.input("ids", ["length"], np.int64))
    b.output("y", b.dense(rows, weights(8, 64)))
    quantized, ids = strop.quantize(b.graph(), scheme=scheme), np.array([0, 199, 7, -1])
    assert loss(b.graph(), quantized, ids) < (0.02 if scheme == "dynamic" else 0.15)
    for name in ("m.onnx", "m.tflite"):
        strop.save(quantized, tmp_path / name)
        assert (tmp_path / name).stat().st_size < 200 * 64 * 2
        assert error(run(quantized, ids), in_runtime(tmp_path / name, [ids])[0]) < 0.01
    assert scheme != "dynamic" or "MatMulInteger" in operators(tmp_path / "m.onnx")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"scheme": "int7"}, "scheme must be one of int8, "),
        ({"calibration": "entropy"}, "calibration must be one of"),
        ({"percentile": 0.99}, "percentile must be above 50"),
        ({"max_error": -1}, "not negative"),
        ({"scheme": "weights-int4", "block_size": 48}, "must be 32, 64, 128 or 256"),
        ({"scheme": "weights-int4", "bits": 3}, "from 4 to 8.5"),
        ({"bits": 6}, "for the scheme weights-int4"),
        ({"metric": abs}, "needs max_error"),
        ({"scheme": "dynamic", "integer_io": True}, "need int8, uint8 or int16"),
        ({"exclude": ["fc11"]}, "no node or tensor 'fc11' to exclude. Similar: 'fc1'"),
        ({"fit": "squash"}, "fit must be one of"),
        ({"mean": "half"}, "mean must be a number"),
        ({"max_error": 1, "metric": lambda expected, actual: None}, "must return one number"),
    ],
)
def test_wrong_options(options, message):
    with pytest.raises(strop.InputError, match=message):
        strop.quantize(mlp(), inputs(1, 32), **options)
