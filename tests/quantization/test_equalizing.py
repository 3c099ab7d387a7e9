"""Scales for the channels of activations, and weights whose errors cancel."""

import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter

import strop
from strop.builder import GraphBuilder
from strop.quantization import equalizing
from tests.formats.saving.runtimes import in_peer, operators
from tests.quantization.nets import built, error, floats, inputs, loss, mlp, packed, roundings, run, weights

SHAPE = (4, 3, 8, 8)
IMAGES, HELD_OUT = inputs(*SHAPE), floats(*SHAPE)
SIZES = np.geomspace(1, 1 / 30, 16, dtype=np.float32)[:, None, None, None]
FUNCTIONS = {
    "relu": lambda b, x: b.relu(x),
    "relu6": lambda b, x: b.clip(x * 2, 0, 6),
    "leaky": lambda b, x: b.leaky_relu(x, 0.1),
    "hard_swish": lambda b, x: b.hard_swish(x),
    "silu": lambda b, x: x * b.map("sigmoid", x),
}


def uneven(function):
    """The depthwise layer makes up for narrow channels, as it does once a batch norm has been folded into it."""

    def network(b, x):
        x = b.name(FUNCTIONS[function](b, b.conv(x, weights(16, 3, 3, 3) * SIZES, floats(16) / 99)), "uneven")
        x = b.relu(b.conv(x, weights(16, 1, 3, 3) / SIZES, padding=1, groups=16))
        return b.conv(x, weights(8, 16, 1, 1))

    return built(network, "batch", *SHAPE[1:])


def gain(graph, samples, x, **options):
    """By how many times equalizing divides the error."""
    plain, equalized = (strop.quantize(graph, samples, equalize=on, **options) for on in (False, True))
    return loss(graph, plain, x) / loss(graph, equalized, x)


@pytest.mark.parametrize("function", FUNCTIONS)
def test_uneven_channels_lose_less_and_files_agree(function, tmp_path):
    graph = uneven(function)
    assert gain(graph, IMAGES, HELD_OUT) > 1.7
    quantized = strop.quantize(graph, IMAGES)
    for name in ("m.onnx", "m.tflite"):
        strop.save(quantized, tmp_path / name)
        theirs = error(run(graph, HELD_OUT), in_peer(tmp_path / name, [HELD_OUT])[0])
        assert theirs == pytest.approx(loss(graph, quantized, HELD_OUT), rel=0.05)


@pytest.mark.parametrize("function", ["relu", "relu6"])
@pytest.mark.parametrize("options", [{}, {"scheme": "uint8", "per_channel": False}])
def test_layers_absorb_the_scales(function, options, tmp_path):
    graph = uneven(function)
    assert gain(graph, IMAGES, HELD_OUT, integer_io=True, **options) > 1.4
    for name, on in (("plain.tflite", False), ("m.tflite", True)):
        strop.save(strop.quantize(graph, IMAGES, integer_io=True, equalize=on, **options), tmp_path / name)
    assert operators(tmp_path / "m.tflite") == operators(tmp_path / "plain.tflite")


def test_integer_hardware_gets_no_float_multiplication(tmp_path):
    strop.save(strop.quantize(uneven("hard_swish"), IMAGES, integer_io=True), path := tmp_path / "m.tflite")
    assert np.float32 not in {x["dtype"] for x in Interpreter(str(path)).get_tensor_details()}


@pytest.mark.parametrize("scheme", ["int8", "dynamic"])
def test_outliers_after_a_norm_move_into_the_weights(scheme):
    def block(b, x):
        x = b.layer_norm(x, np.float32([25] * 2 + [1] * 62), floats(64) / 9)
        return b.dense(x, weights(8, 64) / np.float32([5] * 2 + [1] * 62)) + x[:, 2:10]

    assert gain(built(block, "rows", 64), inputs(64, 64), floats(64, 64), scheme=scheme) > 1.7


@pytest.mark.parametrize("function", ["relu", "hard_swish"])
def test_a_name_keeps_its_meaning(function, tmp_path):
    graph = uneven(function)
    strop.save(quantized := strop.quantize(graph, IMAGES), tmp_path / "m.onnx")
    want, got = (strop.Session(x, outputs=["uneven"], backend="reference")(HELD_OUT) for x in (graph, quantized))
    assert error(want, got) < 0.03
    if "uneven" in strop.load(tmp_path / "m.onnx").named:  # a file has no place for a tensor that nothing reads
        assert error(want, strop.Session(tmp_path / "m.onnx", outputs=["uneven"], backend="reference")(HELD_OUT)) < 0.03


def test_even_channels_are_left_alone():
    assert gain(mlp(1), inputs(64, 32), floats(64, 32)) == 1


def test_a_channel_that_the_samples_never_turned_on_has_room():
    """It is the first, and narrow. It needs a mean of the inputs that is 4.5 deviations below zero, and gets 6.4."""
    sizes, first = SIZES[::-1].ravel(), np.eye(16, dtype=np.float32)
    first[0] = -1 / 4

    def network(b, x):
        x = b.relu(b.dense(x, first * sizes[:, None], np.float32([-4.5] + [0] * 15) * sizes))
        return b.dense(x, np.diag(1 / sizes))

    graph, samples = built(network, "rows", 16), inputs(64, 16)
    assert gain(graph, samples, floats(64, 16)) > 1.5
    assert loss(graph, strop.quantize(graph, samples), np.full((1, 16), -1.6, np.float32)) < 0.05


def test_the_search_keeps_its_bound_among_scaled_tensors():
    graph = uneven("hard_swish")
    for bound in (0.01, 1e-5):
        assert loss(graph, strop.quantize(graph, [HELD_OUT], max_error=bound), HELD_OUT) <= bound


def random_network(seed):
    """Layers with uneven channels, and between them each kind of node that a scale passes through, or stops at."""
    random, b = np.random.default_rng(seed), GraphBuilder(keeps_composites=True)

    def conv(x, count=8, size=1, groups=1):
        filters = weights(count, x.shape[1] // groups, size, size, seed=random.integers(99))
        sizes = random.uniform(0.1, 1.5, count).astype(np.float32)
        return b.conv(x, filters * sizes[:, None, None, None], floats(count) * sizes, padding=size // 2, groups=groups)

    steps = [
        *(lambda x, function=function: function(b, conv(x)) for function in FUNCTIONS.values()),
        lambda x: conv(x, x.shape[1], 3, x.shape[1]),
        lambda x: conv(x, 8, 3, 2),
        lambda x: x + conv(b.relu(x), x.shape[1]),
        lambda x: x - b.relu(conv(x, x.shape[1])),
        lambda x: b.map("max", x, conv(x, x.shape[1])),
        lambda x: b.concat([b.relu(conv(x, 4)), x], 1),
        lambda x: b.concat([conv(x), conv(x)], 2)[:, :, ::2],
        lambda x: conv(x, 12)[:, 9:1:-2],
        lambda x: x * b.map("sigmoid", conv(b.mean(x, [2, 3], keep=True), x.shape[1])),
        lambda x: x * b.hard_sigmoid(conv(x, 1)),
        lambda x: b.map("tanh", x * x),
        lambda x: b.relu(x) * 0.7 - 0.2,
        lambda x: b.clip(x, -1, 1),
        lambda x: b.max_pool(x, 3, stride=1, padding=1),
        lambda x: b.avg_pool(b.conv_transpose(x, weights(x.shape[1], 8, 2, 2), stride=2), 2),
        lambda x: b.transpose(x, [0, 1, 3, 2]),
        lambda x: b.reshape(b.transpose(b.reshape(x, [4, 2, -1, 8, 8]), [0, 2, 1, 3, 4]), x.shape),
    ]
    x = conv(b.input("x", SHAPE), size=3)
    for step in random.choice(steps, 7):
        x = step(x)
    b.output("y", b.dense(b.reshape(x, [4, -1]), weights(8, x.size // 4)))
    return b.graph()


@pytest.mark.parametrize("seed", range(24))
def test_any_scales_keep_the_function(seed, monkeypatch):
    """With 16-bit activations, on the very samples, what is left is the rounding of the weights."""
    random = np.random.default_rng(seed)
    monkeypatch.setattr(equalizing, "least_noisy", lambda noises, size, ratio: random.uniform(0.4, 1, size))
    monkeypatch.setattr(equalizing, "_LEAST_GAIN", 0)
    monkeypatch.setattr(equalizing, "_WORTH_MULTIPLYING", -np.inf)
    graph, options = random_network(seed), {"scheme": "int16", "calibration": "minmax", "per_channel": seed % 3 > 0}
    plain, scaled = (strop.quantize(graph, [HELD_OUT], equalize=on, **options) for on in (False, True))
    assert not np.array_equal(packed(plain)[0].data, packed(scaled)[0].data)
    assert loss(graph, scaled, HELD_OUT) < 0.03


@pytest.mark.parametrize("seed", range(8))
def test_equalizing_never_does_much_harm(seed):
    graph, held_out = random_network(seed), inputs(*SHAPE, seed=500)
    both = (strop.quantize(graph, IMAGES, equalize=on) for on in (False, True))
    plain, equalized = (np.linalg.norm([loss(graph, quantized, x) for x in held_out]) for quantized in both)
    assert equalized < 1.1 * plain


def smooth(seed):
    """As in photos, neighbours and channels are alike."""
    return floats(32, 1, 1, 1, seed=seed) + floats(32, 16, 6, 6, seed=seed) / 8


@pytest.mark.parametrize(
    "layer",
    [
        lambda b, x: b.conv(x, weights(8, 16, 5, 5), padding=2),
        lambda b, x: b.conv(x, weights(16, 1, 3, 3), groups=16, dilation=2),
        lambda b, x: b.conv(x, weights(8, 8, 3, 3), stride=2, groups=2),
        lambda b, x: b.conv_transpose(x, weights(16, 8, 2, 2), stride=2),
        lambda b, x: b.dense(b.move_axis(x, 1, -1), weights(8, 16)),
    ],
)
def test_errors_of_weights_cancel_on_correlated_inputs(layer):
    graph, samples = built(layer, "batch", 16, 6, 6), [smooth(seed) for seed in range(4)]
    plain, compensated = (strop.quantize(graph, samples, scheme="weights-int8", compensate=on) for on in (False, True))
    assert loss(graph, compensated, smooth(9)) < 0.7 * loss(graph, plain, smooth(9))


def test_compensated_neighbours_cannot_saturate():
    graph = built(lambda b, x: b.conv(x, 1 + weights(64, 16, 5, 5) / 9), "batch", 16, 6, 6)
    (stored,) = packed(strop.quantize(graph, [smooth(0)]))
    assert np.abs(stored.data.reshape(-1, 2, 64).sum(1, int)).max() == 128


def test_no_steps_are_spent_where_a_sigmoid_is_flat():
    def network(b, x):
        return b.conv(b.map("sigmoid", b.conv(x, weights(16, 3, 1, 1) * 50)), weights(8, 16, 1, 1))

    steps = [op.quantization.scale for op in roundings(strop.quantize(built(network, *SHAPE), IMAGES))]
    assert steps[1] == pytest.approx(16 / 255, rel=0.02)
