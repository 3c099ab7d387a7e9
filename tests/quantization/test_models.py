"""Graphs and activations that a plain quantizer gets wrong."""

import numpy as np
import pytest

import strop
from strop.builder import GraphBuilder
from strop.builder.control import Step
from tests.formats.saving.runtimes import in_peer
from tests.quantization.nets import built, error, floats, inputs, loss, mlp, packed, run, weights, with_choices


def concatenated_head(b, x):
    boxes, scores = (b.map("sigmoid", b.conv(x, weights(n, 8, 1, 1))) for n in (4, 3))
    return b.reshape(b.concat([boxes * 640, scores], 1), [1, 7, 36])


def head_in_one_layer(b, x):
    gains, shifts = np.float32([100] * 4 + [0.1] * 3), np.float32([320] * 4 + [0.5] * 3)
    return b.reshape(b.conv(x, weights(7, 8, 1, 1) * gains[:, None, None, None], shifts), [1, 7, 36])


def head_before_a_layer(b, x):
    return concatenated_head(b, x) @ np.eye(36, dtype=np.float32)


@pytest.mark.parametrize("integer_io", [False, True])
@pytest.mark.parametrize("head", [concatenated_head, head_in_one_layer, head_before_a_layer])
def test_scores_survive_beside_boxes(head, integer_io):
    """One int8 range for both would have steps of 2.5, and every score would be 0."""
    graph = built(lambda b, x: head(b, b.relu(b.conv(x, weights(8, 3, 3, 3)))), 1, 3, 8, 8)
    quantized = strop.quantize(graph, inputs(1, 3, 8, 8, count=16), integer_io=integer_io)
    want, got = (run(x, floats(1, 3, 8, 8)) for x in (graph, quantized))
    assert quantized.outputs[0].dtype == np.float32 and len(packed(quantized)) > 1
    assert np.abs(want - got)[:, 4:].max() < 0.02 and error(want[:, :4], got[:, :4]) < 0.02


@pytest.mark.parametrize("matters", [True, False])
def test_narrow_channels_count_if_the_weights_make_up_for_them(matters, monkeypatch):
    sizes = np.float32([1e4] + [1] * 15)
    graph = built(lambda b, x: b.dense(x, weights(8, 16) / sizes**matters), "batch", 16)
    quantized, choices = with_choices(monkeypatch, graph, [x * sizes for x in inputs(16, 16)], equalize=False)
    assert choices == ["float" if matters else "int8"]
    assert loss(graph, quantized, floats(16, 16) * sizes) < 0.02
    quantized, choices = with_choices(monkeypatch, graph, [x * sizes for x in inputs(16, 16)])
    assert choices == ["int8"] and loss(graph, quantized, floats(16, 16) * sizes) < 0.03


@pytest.mark.parametrize("integer_io", [False, True])
@pytest.mark.parametrize(("hidden", "seen"), [(-1e9, True), (-np.inf, True), (-1e4, True), (-1e9, False)])
def test_attention_masks_stay_float(hidden, seen, integer_io):
    b = GraphBuilder(keeps_composites=True)
    x, mask = b.input("x", ["length", 16]), b.input("mask", ["length"])
    q, k, v = (b.dense(x, weights(16, 16, seed=n)) for n in range(3))
    b.output("y", b.dense(b.softmax(q @ b.transpose(k, [1, 0]) / 4 + mask) @ v, weights(16, 16, seed=3)))

    def masking(length):
        return np.float32([0] * (length - 2) + [hidden] * 2)

    samples = [(floats(n, 16), masking(n) if seen else np.zeros(n)) for n in range(4, 20)]
    quantized = strop.quantize(b.graph(), samples, integer_io=integer_io)
    assert quantized.inputs[1].dtype == np.float32 and len(packed(quantized)) == 4
    assert loss(b.graph(), quantized, floats(7, 16, seed=1), masking(7)) < 0.05


@pytest.mark.parametrize("spoil", [lambda b, x: b.map("log", x), lambda b, x: 1 / b.relu(x)])
def test_a_layer_whose_input_was_not_finite_keeps_a_float_input(spoil, monkeypatch):
    graph = built(lambda b, x: b.dense(spoil(b, x), weights(8, 16)), 4, 16)
    quantized, choices = with_choices(monkeypatch, graph, inputs(4, 16))
    assert choices == ["weights-int8"]
    assert loss(graph, quantized, 1 + np.abs(floats(4, 16))) < 0.01


@pytest.mark.parametrize("number", [0, 3])
def test_a_constant_input_gives_no_range(number):
    graph = mlp(1)
    assert loss(graph, strop.quantize(graph, [np.full((1, 32), number)]), floats(4, 32)) < 0.01


@pytest.mark.parametrize("scheme", ["int8", "int16", "weights-int4"])
@pytest.mark.parametrize("gains", [[0, 1e-30, 1e-9, 1], [0] * 4])
def test_channels_with_no_weights_keep_their_bias(gains, scheme):
    bias = np.float32([0.37, -2.5, 90, 1])
    graph = built(lambda b, x: b.dense(x, weights(4, 32) * np.float32(gains)[:, None], bias), 4, 32)
    got = run(strop.quantize(graph, inputs(4, 32), scheme=scheme), floats(4, 32))
    np.testing.assert_allclose(got[:, :3], np.tile(bias[:3], (4, 1)), rtol=1e-4)


def test_layers_in_branches_and_loops(monkeypatch, tmp_path):
    def network(b, x):
        x = b.dense(x, weights(16, 16))
        (x,) = b.loop(lambda i, h: Step([b.map("tanh", b.dense(h, weights(16, 16, seed=1)))]), [x], limit=3)
        return b.branch(b.sum(x) > -99, lambda: [b.dense(x, weights(16, 16, seed=2))], lambda: [-x])[0]

    graph, x = built(network, "batch", 16), floats(5, 16)
    quantized, choices = with_choices(monkeypatch, graph, inputs(4, 16))
    assert choices == ["int8", "dynamic", "dynamic"]
    assert loss(graph, quantized, x) < 0.04
    for name in ("m.onnx", "m.tflite"):
        strop.save(quantized, tmp_path / name)
        assert error(run(quantized, x), in_peer(tmp_path / name, [x])[0]) < 0.02
    assert loss(graph, strop.quantize(graph, [x], max_error=0.01), x) <= 0.01


def test_state_carries_from_sample_to_sample():
    def accumulating(b, x):
        b.variable("total", b.constant(np.zeros((1, 16), np.float32)))
        b.assign("total", b.read("total") + abs(x))
        return b.dense(b.read("total"), weights(8, 16))

    graph, samples = built(accumulating, 1, 16), inputs(1, 16, count=30)
    sessions = [strop.Session(x, backend="reference") for x in (graph, strop.quantize(graph, samples))]
    want, got = (np.array([session(x) for x in samples]) for session in sessions)
    assert 0 < error(want, got) < 0.02


def test_a_partly_quantized_model_is_finished(tmp_path):
    graph, samples = mlp(), inputs(16, 32)
    strop.save(strop.quantize(graph, samples, exclude="fc1"), tmp_path / "m.onnx")
    partly = strop.load(tmp_path / "m.onnx")
    whole = strop.quantize(partly, samples)
    assert (len(packed(partly)), len(packed(whole))) == (2, 3)
    assert loss(graph, whole, floats(16, 32)) < 0.03
    with pytest.raises(strop.InputError, match="It may be quantized already"):
        strop.quantize(whole, samples)


def test_half_precision_and_weights_on_the_left():
    b = GraphBuilder(keeps_composites=True)
    x = b.relu(b.matmul(b.constant(weights(8, 16), np.float16), b.input("x", [16, "n"], np.float16)))
    b.output("y", b.matmul(b.constant(weights(4, 8), np.float16), x))
    quantized = strop.quantize(b.graph(), inputs(16, 9))
    assert quantized.outputs == b.graph().outputs and len(packed(quantized)) == 2
    assert loss(b.graph(), quantized, floats(16, 5).astype(np.float16)) < 0.03
