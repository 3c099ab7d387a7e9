"""One layer at a time: against OpenCV 4's dnn, or against NumPy where OpenCV lacks the layer or departs from Caffe."""

import cv2
import numpy as np
import pytest

import strop
from strop.formats.caffe.read import OPERATORS
from tests.builder.test_detection import scene
from tests.formats.caffe.helpers import declared, layer, normal, one_layer, run, saved

X, SMALL = (2, 4, 7, 9), (2, 4, 3, 5)


@pytest.fixture(params=["reference", pytest.param("native", marks=pytest.mark.slow)])
def backend(request):
    return request.param


def conv(options):
    return f"convolution_param {{ num_output: 6 {options} }}"


def pool(options):
    return "Pooling", f"pooling_param {{ {options} }}", [X], []


def prior(options):
    return "PriorBox", f"prior_box_param {{ {options} }}", [(1, 2, 3, 4), (1, 3, 30, 50)], []


# Type, options, the shapes of the inputs and of the blobs, and the number of outputs if not one.
OPENCV = [
    ("Convolution", conv("kernel_size: 3"), [X], [(6, 4, 3, 3), (6,)]),
    ("Convolution", conv("kernel_size: 3 pad: 2 stride: 2 dilation: 2 group: 2"), [X], [(6, 2, 3, 3), (6,)]),
    ("Convolution", conv("kernel_h: 1 kernel_w: 3 pad_h: 0 pad_w: 1 bias_term: false"), [X], [(6, 4, 1, 3)]),
    ("Convolution", conv("kernel_size: [3, 2] stride: 1 stride: 2 engine: CAFFE"), [X], [(6, 4, 3, 2), (6,)]),
    (
        "Convolution",
        conv("kernel_size: [2, 2, 2] stride: [1, 1, 1] pad: [0, 1, 0] dilation: [1, 1, 1]"),
        [(1, 2, 3, 4, 5)],
        [(6, 2, 2, 2, 2), (6,)],
    ),
    ("Deconvolution", conv("kernel_size: 4 stride: 2 pad: 1"), [X], [(4, 6, 4, 4), (6,)]),
    ("Deconvolution", conv("kernel_size: 3 stride: 2 group: 2"), [X], [(4, 3, 3, 3), (6,)]),
    ("InnerProduct", "inner_product_param { num_output: 5 }", [SMALL], [(5, 60), (5,)]),
    ("InnerProduct", "inner_product_param { num_output: 5 axis: 2 bias_term: false }", [SMALL], [(5, 15)]),
    pool("kernel_size: 2 stride: 2"),
    pool("pool: MAX kernel_size: 2 stride: 2 pad: 1"),
    pool("pool: AVE kernel_size: 3 stride: 3 pad: 1"),
    pool("pool: AVE kernel_size: 4 stride: 2"),
    pool("pool: AVE kernel_h: 2 kernel_w: 4 stride_h: 2 stride_w: 3 pad_h: 1 pad_w: 2"),
    pool("kernel_size: 2 stride: 2 ceil_mode: false"),
    pool("pool: AVE global_pooling: true"),
    pool("pool: MAX global_pooling: true"),
    *((kind, "", [X], []) for kind in ("ReLU", "ReLU6", "Sigmoid", "TanH", "AbsVal", "BNLL", "Mish", "ELU", "Swish")),
    ("ReLU", "relu_param { negative_slope: 0.1 }", [X], []),
    ("PReLU", "", [X], [(4,)]),
    ("PReLU", "prelu_param { channel_shared: true }", [X], [(1,)]),
    ("Dropout", "dropout_param { dropout_ratio: 0.3 }", [X], []),
    ("Dropout", "dropout_param { dropout_ratio: 0.3 scale_train: false }", [X], []),
    ("Power", "power_param { power: 2 scale: -1.5 shift: 0.5 }", [X], []),
    ("Exp", "exp_param { base: 2 scale: 0.5 shift: 1 }", [X], []),
    ("Eltwise", "", [X, X, X], []),
    ("Eltwise", "eltwise_param { operation: SUM coeff: 1 coeff: -2 }", [X, X], []),
    ("Eltwise", "eltwise_param { operation: PROD }", [X, X], []),
    ("Eltwise", "eltwise_param { operation: MAX }", [X, X], []),
    ("Scale", "scale_param { bias_term: true }", [X], [(4,), (4,)]),
    ("Scale", "scale_param { axis: 0 }", [X, (2, 4)], []),
    ("Scale", "scale_param { axis: 2 num_axes: 2 }", [X], [(7, 9)]),
    ("LRN", "lrn_param { local_size: 3 alpha: 0.5 beta: 0.6 }", [X], []),
    ("LRN", "lrn_param { local_size: 3 alpha: 0.5 norm_region: WITHIN_CHANNEL }", [X], []),
    ("MVN", "", [X], []),
    ("MVN", "mvn_param { across_channels: true normalize_variance: false }", [X], []),
    ("Normalize", "norm_param { across_spatial: false channel_shared: false }", [X], [(4,)]),
    ("Normalize", "", [X], [(1,)]),
    ("Softmax", "", [X], []),
    ("Softmax", "softmax_param { axis: -1 }", [X], []),
    ("Concat", "", [X, (2, 1, 7, 9)], []),
    ("Concat", "concat_param { axis: 3 }", [X, (2, 4, 7, 2)], []),
    ("Slice", "slice_param { axis: 2 slice_point: 1 slice_point: 5 }", [X], [], 3),
    ("Flatten", "", [X], []),
    ("Flatten", "flatten_param { axis: 1 end_axis: 2 }", [X], []),
    ("Reshape", "reshape_param { shape { dim: 0 dim: -1 dim: 3 } }", [X], []),
    ("Reshape", "reshape_param { shape { dim: 2 dim: 2 } axis: 1 num_axes: 1 }", [X], []),
    ("Permute", "permute_param { order: [0, 2, 3, 1] }", [X], []),
    ("Crop", "crop_param { axis: 2 offset: 2 }", [X, SMALL], []),
    ("Crop", "crop_param { axis: 1 offset: [1, 0, 3] }", [X, (2, 2, 3, 5)], []),
    prior("min_size: 10 max_size: 20 aspect_ratio: [2, 3] variance: [0.1, 0.1, 0.2, 0.2] flip: true clip: true"),
    prior("min_size: [8, 16] aspect_ratio: [1, 2] flip: false clip: false variance: 0.3 step: 9 offset: 0.25"),
    prior("min_size: 8 step_h: 7 step_w: 9 clip: false variance: 0.1"),
]


def from_opencv(path, inputs, tops=1):
    weights = path.with_suffix(".caffemodel")
    net = cv2.dnn.readNetFromCaffe(str(path), str(weights) if weights.exists() else "")
    for i, x in enumerate(inputs):
        net.setInput(x, f"x{i}")
    return net.forwardAndRetrieve(net.getUnconnectedOutLayersNames()[:1])[0][:tops]


def check(results, expected):
    for got, want in zip(results, expected, strict=True):
        assert got.dtype == np.float32
        assert got.shape == np.shape(want)
        np.testing.assert_allclose(got, want, rtol=1e-4, atol=1e-5)


def names(cases):
    return [f"{case[0]}{i}" for i, case in enumerate(cases)]


@pytest.mark.parametrize("case", OPENCV, ids=names(OPENCV))
def test_against_opencv(case, backend, tmp_path):
    kind, options, shapes, blobs, *tops = case
    inputs = [x * 3 for x in normal(*shapes)]
    path = one_layer(tmp_path, kind, options, inputs, normal(*blobs), *tops)
    check(run(path, inputs, backend), from_opencv(path, inputs, *tops))


@pytest.mark.parametrize("count", [1, 999.98, 0])
def test_batch_norm(count, backend, tmp_path):
    x, mean, spread = normal(X, (4,), (4,))
    path = one_layer(tmp_path, "BatchNorm", "batch_norm_param { eps: 0.01 }", [x], [mean, spread**2, [count]])
    check(run(path, [x], backend), from_opencv(path, [x]))


@pytest.mark.parametrize("options", ["code_type: CENTER_SIZE", "code_type: CORNER background_label_id: 2"])
def test_detection_output(options, backend, tmp_path):
    offsets, scores, priors = scene(np.random.default_rng(1), 2, 40, 4)
    inputs = [offsets.reshape(2, -1), scores.reshape(2, -1), priors.reshape(1, 2, -1)]
    options += " num_classes: 4 share_location: true keep_top_k: 12 confidence_threshold: 0.4"
    options += " background_label_id: 0" * ("background" not in options) + " nms_param { nms_threshold: 0.3 top_k: 20 }"
    path = one_layer(tmp_path, "DetectionOutput", f"detection_output_param {{ {options} }}", inputs)
    check(run(path, inputs, backend), from_opencv(path, inputs))
    check(run(path, [inputs[0], inputs[1] * 0, inputs[2]], backend), [[[[[0] + [-1] * 6, [1] + [-1] * 6]]]])


def shuffled(x):
    return x[:, [0, 2, 1, 3]]


def pyramid(x):
    quarters = x.reshape(2, 4, 2, 2, 2, 3).max((3, 5))
    return np.concatenate([x.max((2, 3)), quarters.reshape(2, -1)], 1)


def columns(x):
    patches = np.lib.stride_tricks.sliding_window_view(np.pad(x, [(0, 0), (0, 0), (1, 1), (1, 1)]), (2, 3), (2, 3))
    return patches[:, :, ::2, ::2].transpose(0, 1, 4, 5, 2, 3).reshape(2, 24, 4, 5)


def stretched(x, size):
    for axis, count in enumerate(size, 2):
        old = np.arange(x.shape[axis])
        x = np.apply_along_axis(lambda row, n=count, old=old: np.interp(np.linspace(0, old[-1], n), old, row), axis, x)
    return x


def best(x, count):
    rows = x.reshape(len(x), -1)
    order = np.argsort(-rows)[:, :count]
    return np.stack([order, np.take_along_axis(rows, order, 1)], 1)[..., None]


def depthwise(x, w):
    return x * w[:, 0]


# Type, options, the shapes of the inputs and of the blobs, and the result as a function of both.
NUMPY = [
    ("Clip", "clip_param { min: -0.5 max: 1 }", [X], [], lambda x: x.clip(-0.5, 1)),
    ("Threshold", "threshold_param { threshold: 0.2 }", [X], [], lambda x: x > 0.2),
    ("Log", "log_param { base: 10 scale: 0.5 shift: 9 }", [X], [], lambda x: np.log10(x / 2 + 9)),
    ("Bias", "", [X], [(4,)], lambda x, bias: x + bias[:, None, None]),
    ("Bias", "bias_param { axis: -1 }", [X, (9,)], [], lambda x, bias: x + bias),
    ("Scale", "scale_param { num_axes: 0 }", [X], [()], lambda x, factor: x * factor),
    ("Axpy", "", [(2, 4, 1, 1), X, X], [], lambda a, x, y: a * x + y),
    ("LRN", "lrn_param { local_size: 7 k: 2 }", [X], [], lambda x: x / (2 + (x * x).sum(1, keepdims=True) / 7) ** 0.75),
    (
        "BatchNorm",
        "batch_norm_param { use_global_stats: false eps: 0 }",
        [(5, 3)],
        [(3,), (3,), (1,)],
        lambda x, *_: (x - x.mean(0)) / x.std(0),
    ),
    ("Reduction", "reduction_param { operation: MEAN axis: 2 coeff: 3 }", [X], [], lambda x: x.mean((2, 3)) * 3),
    ("Reduction", "reduction_param { operation: ASUM axis: -1 }", [X], [], lambda x: abs(x).sum(3)),
    ("Reduction", "reduction_param { operation: SUMSQ }", [X], [], lambda x: (x * x).sum()),
    ("ArgMax", "argmax_param { axis: 1 }", [X], [], lambda x: x.argmax(1, keepdims=True)),
    ("ArgMax", "argmax_param { top_k: 3 out_max_val: true }", [X], [], lambda x: best(x, 3)),
    ("ArgMax", "", [(3, 5)], [], lambda x: x.argmax(1)[:, None, None]),
    ("Tile", "tile_param { axis: 2 tiles: 3 }", [X], [], lambda x: np.tile(x, (3, 1))),
    ("Permute", "permute_param { order: 2 }", [X], [], lambda x: x.transpose(2, 0, 1, 3)),
    ("Concat", "concat_param { concat_dim: 0 }", [X, X], [], lambda *parts: np.concatenate(parts)),
    ("ShuffleChannel", "shuffle_channel_param { group: 2 }", [X], [], shuffled),
    (
        "InnerProduct",
        "inner_product_param { num_output: 2 transpose: true }",
        [(3, 5)],
        [(5, 2), (2,)],
        lambda x, w, bias: x @ w + bias,
    ),
    (
        "ConvolutionDepthwise",
        "convolution_param { num_output: 4 kernel_size: 1 bias_term: false }",
        [X],
        [(4, 1, 1, 1)],
        depthwise,
    ),
    (
        "DepthwiseConvolution",
        "convolution_param { num_output: 4 kernel_size: 1 bias_term: false group: 4 }",
        [X],
        [(4, 1, 1, 1)],
        depthwise,
    ),
    (
        "Pooling",
        "pooling_param { kernel_size: 2 stride: 2 round_mode: FLOOR }",
        [(1, 1, 3, 3)],
        [],
        lambda x: x[..., :2, :2].max(keepdims=True),
    ),
    ("SPP", "spp_param { pyramid_height: 2 }", [(2, 4, 4, 6)], [], pyramid),
    ("Im2col", "convolution_param { kernel_h: 2 kernel_w: 3 pad: 1 stride: 2 }", [X], [], columns),
    ("Upsample", "upsample_param { scale: 3 }", [SMALL], [], lambda x: x.repeat(3, 2).repeat(3, 3)),
    ("Interp", "interp_param { zoom_factor: 2 }", [SMALL], [], lambda x: stretched(x, (5, 9))),
    ("Interp", "interp_param { height: 4 width: 8 }", [SMALL], [], lambda x: stretched(x, (4, 8))),
    ("Parameter", "parameter_param { shape { dim: 2 dim: 3 } }", [], [(2, 3)], lambda blob: blob),
]


@pytest.mark.parametrize("case", NUMPY, ids=names(NUMPY))
def test_against_numpy(case, backend, tmp_path):
    kind, options, shapes, blobs, function = case
    inputs, blobs = normal(*shapes), normal(*blobs)
    check(run(one_layer(tmp_path, kind, options, inputs, blobs), inputs, backend), [function(*inputs, *blobs)])


def test_equal_slices_and_copies(backend, tmp_path):
    (x,) = normal(X)
    check(run(one_layer(tmp_path, "Slice", "", [x], tops=2), [x], backend), np.split(x, 2, 1))
    check(run(one_layer(tmp_path, "Split", "", [x], tops=2), [x], backend), [x, x])


def test_layers_that_pick_rows(backend, tmp_path):
    (table, bias), rows = normal((5, 3), (3,)), np.array([4, 0, 4, 1, 0], np.float32)
    picked = table[[4, 0, 4, 1, 0]]
    check(run(one_layer(tmp_path, "BatchReindex", "", [table, rows]), [table, rows], backend), [picked])
    check(run(one_layer(tmp_path, "Filter", "", [table, rows]), [table, rows], backend), [table[[0, 2, 3]]])
    path = one_layer(tmp_path, "Embed", "embed_param { num_output: 3 input_dim: 5 }", [rows], [table, bias])
    check(run(path, [rows], backend), [picked + bias])
    with pytest.raises(strop.InputError, match="negative"):
        run(path, [-rows], backend)


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def test_lstm_keeps_its_state_until_a_sequence_starts(backend, tmp_path):
    x, static, w, bias, w_static, recurrence = normal((4, 2, 3), (2, 5), (8, 3), (8,), (8, 5), (8, 2))
    continues = np.array([[1, 0], [1, 1], [0, 1], [1, 1]], np.float32)
    inputs = [x, continues, static]
    path = one_layer(tmp_path, "LSTM", "recurrent_param { num_output: 2 }", inputs, [w, bias, w_static, recurrence])
    session, (h, c) = strop.Session(path, backend=backend), np.zeros((2, 2, 2))
    for _ in range(2):
        expected = []
        for step, going in zip(x, continues[..., None], strict=True):
            i, f, o, g = np.split(step @ w.T + bias + static @ w_static.T + going * h @ recurrence.T, 4, 1)
            c = going * sigmoid(f) * c + sigmoid(i) * np.tanh(g)
            expected.append(h := sigmoid(o) * np.tanh(c))
        check([session(*inputs)], [expected])


def test_rnn_with_exposed_state(backend, tmp_path):
    x, first, *blobs = normal((3, 1, 4), (1, 1, 2), (2, 4), (2,), (2, 2), (2, 2), (2,))
    inputs, h, expected = [x, np.ones((3, 1), np.float32), first], first[0], []
    for step in x:
        h = np.tanh(step @ blobs[0].T + blobs[1] + h @ blobs[2].T)
        expected.append(np.tanh(h @ blobs[3].T + blobs[4]))
    path = one_layer(tmp_path, "RNN", "recurrent_param { num_output: 2 expose_hidden: true }", inputs, blobs, 2)
    check(run(path, inputs, backend), [expected, h[None]])


@pytest.mark.parametrize("engine", ["reference", "native"])
def test_an_average_counts_padding_and_not_overhang(engine, tmp_path):
    ones, ramp = np.ones((1, 1, 4, 4), np.float32), np.arange(1, 6, dtype=np.float32).reshape(1, 1, 1, 5)
    path = one_layer(tmp_path, "Pooling", "pooling_param { pool: AVE kernel_size: 3 pad: 1 }", [ones])
    assert run(path, [ones], engine)[0][0, 0, 0, 0] == pytest.approx(4 / 9)
    path = one_layer(tmp_path, "Pooling", "pooling_param { pool: AVE kernel_h: 1 kernel_w: 2 stride: 2 }", [ramp])
    assert run(path, [ramp], engine)[0].ravel().tolist() == [1.5, 3.5, 5]


def test_every_layer_has_a_test():
    elsewhere = {
        "BN",
        "Input",
        "MemoryData",
        "Silence",
        "DetectionOutput",
        "BatchReindex",
        "Filter",
        "Embed",
        "LSTM",
        "RNN",
    }
    elsewhere |= {"Split"}
    assert {case[0] for case in (*OPENCV, *NUMPY)} | elsewhere == OPERATORS.keys()


def _unpooled(x, size, stride, pad):
    """By loops, as Caffe and SegNet do: the first maximum of each window, and its place in the plane."""
    counts = [-(-(n + 2 * pad - size) // stride) + 1 for n in x.shape[2:]]
    mask, y = np.zeros((*x.shape[:2], *counts), np.float32), np.zeros_like(x)
    for n, c, i, j in np.ndindex(mask.shape):
        top, left = i * stride - pad, j * stride - pad
        rows, columns = (
            range(max(at, 0), min(at + size, end)) for at, end in zip((top, left), x.shape[2:], strict=True)
        )
        row, column = max(((r, k) for r in rows for k in columns), key=lambda place: x[n, c, *place])
        mask[n, c, i, j], y[n, c, row, column] = row * x.shape[3] + column, x[n, c, row, column]
    return mask, y


@pytest.mark.parametrize(
    ("size", "stride", "pad", "upsample"),
    [
        (2, 2, 0, "scale: 2 pad_out_h: true"),
        (2, 2, 0, "scale_h: 2 scale_w: 2 pad_out_h: true"),
        (3, 2, 1, "upsample_h: 7 upsample_w: 6"),
    ],
)
def test_segnet_unpools_by_the_mask(size, stride, pad, upsample, backend, tmp_path):
    x, scale, shift = normal((2, 3, 7, 6), (1, 3, 1, 1), (1, 3, 1, 1))
    x = x.round()  # so that there are ties
    pooling = f"pooling_param {{ kernel_size: {size} stride: {stride} pad: {pad} }}"
    text = declared([x.shape]) + layer("Pooling", pooling, tops=["p", "mask"], name="pool")
    text += layer("Upsample", f"upsample_param {{ {upsample} }}", ["p", "mask"], name="up")
    text += layer("BN", "bn_param { bn_mode: INFERENCE }", ["y"], ["y"])
    mask, y = _unpooled(x, size, stride, pad)
    got = run(saved(tmp_path, text, {"it": [scale, shift]}), [x], backend, outputs=["mask", "y"])
    np.testing.assert_array_equal(got[0], mask)
    np.testing.assert_allclose(got[1], y * scale + shift, atol=1e-6)


def test_a_global_pooling_has_a_mask(tmp_path):
    (x,) = normal((2, 3, 4, 5))
    _, mask = run(one_layer(tmp_path, "Pooling", "pooling_param { global_pooling: true }", [x], tops=2), [x])
    np.testing.assert_array_equal(mask, x.reshape(2, 3, -1).argmax(2)[..., None, None])
