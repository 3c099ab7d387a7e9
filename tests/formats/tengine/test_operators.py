"""One operator at a time, against NumPy."""

import math

import numpy as np
import pytest

import strop
from strop.builder.detection import Detector
from strop.formats.tengine.read import NAMES, OPERATORS
from tests.builder.test_detection import detections, scene
from tests.formats.caffe.helpers import normal
from tests.formats.tengine import oracle
from tests.formats.tengine.helpers import GARBAGE, Tensor, constant, one_node, run

CODES = {name: code for code, name in NAMES.items()}
X, OTHER, W, DEPTHWISE, C4, C6, PLANE, M, N = normal(
    (2, 4, 6, 7), (2, 4, 6, 7), (6, 2, 3, 2), (4, 1, 3, 3), (4,), (6,), (1, 1, 6, 7), (3, 168), (5, 3)
)
POSITIVE, UNIT, ONE = abs(X) + 0.1, np.tanh(X), X[:1]
PER_CHANNEL, YES, NO = C4[:, None, None], b"\1", b"\0"


@pytest.fixture(params=["reference", pytest.param("native", marks=pytest.mark.slow)])
def backend(request):
    return request.param


def constants(*arrays):
    return [constant(np.asarray(x), f"c{i}") for i, x in enumerate(arrays)]


def pooling(average, k, s, p, flavor):
    return "Pooling", [average, k, k, s, s, 0, flavor, p, p, GARBAGE, 0], [X], oracle.pool(X, average, k, s, p, flavor)


def softmax(x, axis):
    return np.exp(x) / np.exp(x).sum(axis, keepdims=True)


def local_response(x):
    sums = np.stack([(x[:, max(c - 1, 0) : c + 2] ** 2).sum(1) for c in range(4)], 1)
    return x * (2 + 0.3 / 3 * sums) ** -0.75


GROUPED = oracle.conv(X, W, C6, (2, 1), (1, 2), [(1, 0), (2, 3)], 2)
SPREAD = W.reshape(4, 3, 3, 2)
NORMED = (X - PER_CHANNEL / 2) / np.sqrt(PER_CHANNEL**2 / 2 + 0.01)
UNARY = [np.abs, np.negative, np.floor, np.ceil, np.square, np.sqrt, lambda x: x**-0.5, np.exp, np.log, np.sin, np.cos]
UNARY += [np.tan, np.arcsin, np.arccos, np.arctan, np.reciprocal, np.tanh]
REDUCED = [X.sum(1), X.mean(1), abs(X).sum(1), (X * X).sum(1), X.max(1), X.min(1), X.prod(1), abs(X).sum(1)]
REDUCED += [np.linalg.norm(X, axis=1)]
ELTWISE = {0: X * OTHER, 2: X + OTHER, 4: X - OTHER, 6: np.maximum(X, OTHER), 10: X / OTHER}
SINGLE = {7: POSITIVE**-0.5, 11: np.log(POSITIVE), 12: np.exp(POSITIVE), 13: POSITIVE**0.5, 14: POSITIVE // 1}
COMPARISONS = [np.equal, np.not_equal, np.greater, np.greater_equal, np.less, np.less_equal]
SIDES = [(8, 8), (12, 12), (8 * 2**0.5, 8 / 2**0.5), (8 / 2**0.5, 8 * 2**0.5)]

# The operator, its parameter record, its operands, and its result or a list of them.
CASES = [
    ("Convolution", [3, 2, 2, 1, 1, 2, 1, 6, 2, -1, 1, 2, 0, 3], [X, *constants(W, C6)], GROUPED),
    ("Convolution", [3, 2, 2, 1, 1, 2, 1, 6, 2, 0, 1, 2, 0, 3], [X, *constants(W, C6)], GROUPED.clip(0)),
    (
        "Convolution",
        [3, 2, 2, 1, 1, 2, 1, 6, 2, 6, 1, 2, 0, 3],
        [X, *constants(W, C6.reshape(1, 6, 1, 1))],
        GROUPED.clip(0, 6),
    ),
    (
        "Convolution",
        [3, 3, 2, 2, 1, 1, 4, 4, 4, 1, -1, -1, 0, 0],
        [X, *constants(DEPTHWISE)],
        oracle.conv(X, DEPTHWISE, 0, (2, 2), pads=[(0, 1), (1, 1)], groups=4).clip(-1, 1),
    ),
    (
        "Convolution",
        [3, 3, 2, 2, 1, 1, 4, 4, 4, -4, -2, -2, 0, 0],
        [X, *constants(DEPTHWISE)],
        oracle.conv(X, DEPTHWISE, 0, (2, 2), pads=[(1, 0), (1, 1)], groups=4),
    ),
    (
        "Convolution",
        [3, 0, 1, 0, 1, 0, 4, 4, 4, -1, 0, 0, 0, 0],
        [X[..., 0], *constants(DEPTHWISE[..., 0])],
        oracle.conv(X[..., :1], DEPTHWISE[..., :1], groups=4)[..., 0],
    ),
    (
        "Deconvolution",
        [6, 3, 2, 2, 3, 1, 0, 0, 2, 1, 1, 2, -1],
        [X, *constants(SPREAD.reshape(6, 2, 3, 2), C6)],
        oracle.deconv(X, SPREAD, C6, (2, 3), [(0, 2), (1, 0)], groups=2),
    ),
    (
        "Deconvolution",
        [3, 3, 2, 2, 2, 0, 0, 0, 0, 1, 1, 1, 2, 1, 0],
        [X, *constants(SPREAD, C6[:3])],
        oracle.deconv(X, SPREAD, C6[:3], (2, 2), [(0, 0)] * 2, (1, 0)).clip(0, 6),
    ),
    *(
        pooling(average, 3, 2, p, flavor)
        for average in (0, 1)
        for p, flavor in [(1, 0), (0, 1), (1, 1), (1, 2), (-1, 0), (1, 16)]
    ),
    pooling(1, 2, 2, 1, 1),
    ("Pooling", [1, GARBAGE, 0, 0, 0, 1, 0, 0, 0, 0, 0], [X], X.mean((2, 3), keepdims=True)),
    ("Pooling", [0, 6, 7, 2, 2, 0, 1, 0, 0, 0, 0], [X], X.max((2, 3), keepdims=True)),
    ("FullyConnected", [3], [X, *constants(M, C4[:3])], (X.reshape(2, -1) @ M.T + C4[:3])[..., None, None]),
    ("FullyConnected", [168], [N, *constants(M)], N @ M),
    ("MatMul", [], [N, M], N @ M),
    ("Gemm", [0.5, 2.0, 1, 1], [M, N, C6[:5]], M.T @ N.T / 2 + 2 * C6[:5]),
    (
        "BatchNorm",
        [2.0, 0.01, 0],
        [X, *constants(C6[:4], C6[2:], C4, C4**2)],
        NORMED * C6[:4, None, None] + C6[2:, None, None],
    ),
    ("BatchNorm", [2.0, 0.01, 1], [X, *constants(C6, C6, C4, C4**2)], NORMED),
    ("BatchNorm", [0.0, 0.25, 1], [N, *constants(*[C4[:3]] * 4)], N * 2),
    ("Scale", [1, 1, 0], [X, *constants(C4, C4)], X * PER_CHANNEL + PER_CHANNEL),
    ("LRN", [3, 0.3, 0.75, 0, 2.0], [X], local_response(X)),
    ("LRN", [3, 0.3, 0.75, 0, 2.0, 9.0, YES], [X], local_response(X)),
    ("Normalize", [0, 0], [X, *constants(C4)], X / np.linalg.norm(X, axis=1, keepdims=True) * PER_CHANNEL),
    ("Softmax", [2], [X], softmax(X, 2)),
    ("LogSoftmax", [-1], [X], np.log(softmax(X, 3))),
    ("ReLU", [0.0], [X], X.clip(0)),
    ("ReLU", [0.1], [X], np.maximum(X, X / 10)),
    ("ReLU6", [], [X * 5], (X * 5).clip(0, 6)),
    ("ReLU1", [], [X], X.clip(-1, 1)),
    ("PReLU", [], [X, *constants(C4.reshape(1, 4, 1, 1))], np.where(X > 0, X, X * PER_CHANNEL)),
    ("Clip", [1.0, -0.5], [X], X.clip(-0.5, 1)),
    ("HardSwish", [9.0, 9.0], [X], X * (X + 3).clip(0, 6) / 6),
    ("HardSigmoid", [0.4, 0.5], [X], (X * 0.4 + 0.5).clip(0, 1)),
    *((name, [], [X], 1 / (1 + np.exp(-X))) for name in ("Sigmoid", "Logistic")),
    *((name, [], [X], X) for name in ("Dropout", "Noop")),
    ("Cast", [0, 0], [X], X),
    ("Mish", [], [X], X * np.tanh(np.logaddexp(0, X))),
    ("Tanh", [], [X], UNIT),
    ("Softplus", [], [X], np.logaddexp(0, X)),
    ("ELU", [0.5], [X], np.where(X > 0, X, np.expm1(X) / 2)),
    ("SELU", [0.5, 3.0], [X], np.where(X > 0, X, np.expm1(X) / 2) * 3),
    ("GELU", [], [X], X * (1 + np.vectorize(math.erf)(X / 2**0.5)) / 2),
    ("AbsVal", [], [X], abs(X)),
    ("Ceil", [], [X], np.ceil(X)),
    ("Reciprocal", [], [X], 1 / X),
    ("ZerosLike", [], [X], X * 0),
    *(("Unary", [kind], [abs(UNIT)], function(abs(UNIT))) for kind, function in enumerate(UNARY)),
    *(("Eltwise", [kind, GARBAGE], [X, OTHER], y) for kind, y in ELTWISE.items()),
    *(("Eltwise", [kind, 0, 9.0, 9.0, 9.0], [POSITIVE], y) for kind, y in SINGLE.items()),
    *(
        ("Eltwise", [kind, 0], [X, *constants(C4[:1])], f(X, C4[0]))
        for kind, f in [(1, np.multiply), (3, np.add), (5, np.subtract), (8, np.minimum)]
    ),
    ("Eltwise", [15, 0], [X], X * X),
    ("Eltwise", [16, 0], [POSITIVE, OTHER], POSITIVE**OTHER),
    ("Eltwise", [17, 0, 1.0, 2.0, 3.0], [X], (1 + 3 * X) ** 2),
    ("Eltwise", [4, 0], [C4, X], PER_CHANNEL - X),
    ("Eltwise", [2, 0], [X, X.ravel()], X * 2),
    ("Eltwise", [0, 0], [X, PLANE.reshape(6, 7)], X * PLANE),
    ("Eltwise", [0, 0], [X[..., :4, :2], X[..., :1, :1]], X[..., :4, :2] * X[..., :1, :1]),
    ("BroadMul", [], [X, X[..., 0, 0]], X * X[..., :1, :1]),
    ("BroadMul", [], [ONE, C4.reshape(1, 4, 1, 1)], ONE * PER_CHANNEL),
    ("SquaredDifference", [], [X, OTHER], (X - OTHER) ** 2),
    *(("Comparison", [kind], [X // 1, OTHER // 1], f(X // 1, OTHER // 1)) for kind, f in enumerate(COMPARISONS)),
    ("AddN", [0], [X, OTHER, X], 2 * X + OTHER),
    ("Mean", [], [X, OTHER], (X + OTHER) / 2),
    ("Maximum", [], [X, OTHER], np.maximum(X, OTHER)),
    ("Minimum", [], [X, OTHER], np.minimum(X, OTHER)),
    *(("Reduction", [1, -2, -2, -2, kind, 0], [X], y) for kind, y in enumerate(REDUCED)),
    ("Reduction", [2, 3, -2, -2, 9, 1], [POSITIVE], np.log(POSITIVE.sum((2, 3), keepdims=True))),
    ("Reduction", [-2, -2, -2, -2, 10, 0], [X], np.log(np.exp(X).sum())[None]),
    ("Concat", [-2], [X, OTHER], np.concatenate([X, OTHER], 2)),
    ("Flatten", [1, 3], [X[..., 0]], X[..., 0].reshape(2, -1)),
    ("Reshape", [0, 0, [0, -1, 7]], [X], X.reshape(2, -1, 7)),
    ("Reshape", [0, 0, [6, 0, -1], 1], [X, *constants(np.int32([1]))], X.reshape(6, 4, -1)),
    ("Reshape", [1, 0, [-3, -4, 2, -1, -2], 0], [X], X.reshape(8, 2, 3, 7)),
    ("Reshape", [0, -1, -2, -2, 2, 0], [X], X.reshape(2, -1)),
    ("Permute", [0, 0, 2, 3, 1], [X], X.transpose(0, 2, 3, 1)),
    ("Permute", [0, 1, 0, 2, GARBAGE], [X[0]], X[0].transpose(1, 0, 2)),
    ("Transpose", [[3, 0, 1, 2]], [X], X.transpose(3, 0, 1, 2)),
    ("SwapAxis", [1, -1], [X], X.swapaxes(1, 3)),
    ("Split", [], [X], [X, X]),
    ("Split", [GARBAGE, GARBAGE, YES + b"\xcc" * 3, GARBAGE], [X], [X, X, X]),
    ("Split", [3, 2, NO + YES + b"\xcc" * 2, [2, 5]], [X], np.split(X, [2], 3)),
    ("Split", [3, 2, NO * 4, 0], [X], np.split(X, 2)),
    ("Split", [1, 4, 1, NO * 4, 0], [X], list(X.swapaxes(0, 1))),
    ("Slice", [2, [1, 4], GARBAGE, GARBAGE, 1], [X], np.split(X, [1, 4], 2)),
    ("Slice", [1, 0, 0, 0, 1, GARBAGE, GARBAGE, 0, 0], [X], np.split(X, 2, 1)),
    ("Slice", [3, 0, 0, 0, 0, 1, 2, 5], [X], X[..., 2:5]),
    ("Slice", [3, 0, 0, 0, 0, 0, 1, 2, 2**31 - 1], [X], X[..., 2:]),
    ("Slice", [2, 0, 0, 0, 0, 0, 1, 1, -1, 2], [X], X[:, :, 1:-1:2]),
    ("Slice", [2, 0, 0, 0, 0, 0, 1, 1, 0, 2], [X], X[:, :, 1::2]),
    ("Slice", [0, 0, [0, 1, 2, 3], [1, -1, 2, 2], 0], [X], X[:1, 1:, 2:4, 3:5]),
    ("StridedSlice", [0, 0, 1, 0, 0, 1, 1, 0, 2, 0, 3, 2], [X], X[:, :, 1::2, :4:2]),
    ("ShuffleChannel", [2], [X], X[:, [0, 2, 1, 3]]),
    ("Crop", [2, 0, 1, 2, 0, 0, 0, 0, 1], [X, X[..., :3, :4]], X[..., 1:4, 2:6]),
    ("Crop", [1, 0, 0, 0, 2, 4, 1, 0, 1], [X], X[..., 2:4, 1:5]),
    ("Crop", [0, 1, 1, 2, 0, 0, 0, 1, 0], [X, X[:, :2, :3, :4]], X[:, 1:3, 1:4, 2:6]),
    ("Pad", [0, 0, 1, 2, 0, 0, 0, 1, 0, 1.5], [X], np.pad(X, [(0, 0), (1, 2), (0, 0), (0, 1)], constant_values=1.5)),
    *(
        ("Pad", [0, 0, 0, 0, 2, 1, 1, 2, code, 0.0], [X], np.pad(X, [(0, 0), (0, 0), (2, 1), (1, 2)], mode))
        for code, mode in [(1, "edge"), (2, "reflect")]
    ),
    ("Squeeze", [-2] * 4, [PLANE], PLANE[0, 0]),
    ("Squeeze", [1, 2, -2, -2], [X[..., :1, :1]], X[..., 0, 0]),
    ("Squeeze", [2, 3, -2, -2], [X[..., :1, :1]], X[..., 0, 0]),
    ("Unsqueeze", [[0, 3]], [N], N[None, ..., None]),
    ("ExpandDims", [1], [N], N[:, None]),
    ("Gather", [1, 2], [X, *constants(np.int32([3, 0]))], X[:, [3, 0]]),
    ("Gather", [0, 1, YES], [X, *constants(np.int32([1]))], X[1]),
    ("Interp", [1, 1.5, 2.0, 1, 1], [X, *constants(np.float32([]))], oracle.nearest(X, (2, 1.5))),
    ("Interp", [1, 0.0, 0.0, 34, 14], [X], oracle.nearest(X, (14 / 6, 34 / 7))),
    ("Interp", [2, 0.0, 0.0, 10, 4], [X], oracle.bilinear(X, (4, 10))),
    ("Interp", [4, 2.0, 1.5, 0, 0], [X], oracle.bilinear(X, (9, 14), aligned=True)),
    ("Upsample", [2.0], [X], X.repeat(2, 2).repeat(2, 3)),
    ("Resize", [2.0, 3.0], [X], X.repeat(2, 2).repeat(3, 3)),
    ("Resize", [2.0, 3.0, 1], [X], oracle.bilinear(X, (12, 21))),
    ("BilinearResize", [2.0, 2.0], [X], oracle.bilinear(X, (12, 14))),
    (
        "PriorBox",
        [[8.5], [18.9], [0.1, 0.1, 0.2, 0.2], [2.0], 1, 1, GARBAGE, 0, 0, 0.0, 0.0, 0.5, GARBAGE, 0],
        [ONE[..., :3, :3], np.zeros((1, 3, 30, 30), np.float32)],
        oracle.priors(3, 30, SIDES, [0.1, 0.1, 0.2, 0.2]),
    ),
]


@pytest.mark.parametrize("case", CASES, ids=[f"{case[0]}{i}" for i, case in enumerate(CASES)])
def test_operator(case, backend):
    name, parameters, operands, expected = case
    expected = expected if isinstance(expected, list) else [expected]
    fed = [x for x in operands if not isinstance(x, Tensor)]
    results = run(one_node(CODES[name], parameters, operands, len(expected)), fed, backend)
    for got, want in zip(results, expected, strict=True):
        assert (got.dtype, got.shape) == (np.float32, want.shape)
        np.testing.assert_allclose(got, want, rtol=1e-4, atol=2e-5)


def test_every_operator_has_a_test():
    assert {case[0] for case in CASES} | {"DetectionOutput"} == OPERATORS.keys()


def test_detection_output(backend):
    offsets, scores, priors = scene(np.random.default_rng(2), 1, 40, 4)
    inputs = [offsets.reshape(1, -1), scores.reshape(1, -1), priors.reshape(1, 2, -1, 1)]
    (y,) = run(one_node(7, [4, 30, 9, 0.5, 0.3], inputs), inputs, backend)
    expected = detections(Detector(4, 0.5, 0.3, 9, 30, by_class=False), offsets, scores, priors)
    np.testing.assert_allclose(y, expected[None, :, 1:, None], atol=1e-6)


@pytest.mark.parametrize("dtype", ["uint8", "int8"])
@pytest.mark.parametrize("name", ["Convolution", "Deconvolution", "FullyConnected"])
def test_quantized_layers_are_right_to_one_step(name, dtype, backend):
    rng, signed = np.random.default_rng(0), dtype == "int8"
    low, high, zero = (-127, 127, 0) if signed else (0, 255, 120)
    shape = {"Convolution": (4, 4, 3, 3), "Deconvolution": (4, 2, 3, 3), "FullyConnected": (4, 100)}[name]
    x, w = (rng.integers(low, high, size, endpoint=True).astype(dtype) for size in ((1, 4, 5, 5), shape))
    bias, scales = rng.integers(-5000, 5000, 4, np.int32), np.array([0.01, 0.02, 0.005, 0.03] if signed else [0.01])
    real_x, steps = (x.astype(int) - zero) * 0.02, w.astype(int) - zero
    parameters, sums = {
        "Convolution": lambda: (
            [3, 3, 1, 1, 1, 1, 4, 4, 1, -1, 1, 1, 1, 1],
            oracle.conv(real_x, steps, bias * 0.02, pads=[(1, 1)] * 2),
        ),
        "Deconvolution": lambda: (
            [4, 3, 3, 2, 2, 0, 0, 0, 0, 1, 1, 2, -1],
            oracle.deconv(real_x, steps, bias * 0.02, (2, 2), [(0, 0)] * 2, groups=2),
        ),
        "FullyConnected": lambda: ([4], (real_x.reshape(1, -1) @ steps.T + bias * 0.02)[..., None, None]),
    }[name]()
    operands = [
        Tensor("x", x.shape, dtype, quantization=[(0.02, zero)]),
        constant(w, "w", [(scale, zero) for scale in scales]),
        constant(bias, "bias", [(0, GARBAGE)]),
    ]
    (y,) = run(one_node(CODES[name], parameters, operands, Tensor("y", (), dtype, None, [(0.1, zero)])), [x], backend)
    expected = (np.round(sums * scales[:, None, None] / 0.1) + zero).clip(low, high)
    assert (y.dtype, y.shape) == (dtype, expected.shape)
    assert abs(y - expected).max() <= 1
    assert (y != expected).mean() < 0.02
    assert y.min() >= low


def test_a_quantized_concat_rescales_and_a_cast_dequantizes(backend):
    x = np.uint8([[10, 20]])
    a, b, y = (Tensor(name, (1, 2), "uint8", None, [q]) for name, q in [("a", (1, 0)), ("b", (2, 10)), ("y", (0.5, 1))])
    assert run(one_node(3, [1], [a, b], y), [x, x], backend)[0].tolist() == [[21, 41, 1, 41]]
    assert run(one_node(69, [3, 0], [b]), [x], backend)[0].tolist() == [[0, 20]]


def test_half_weights():
    (y,) = run(one_node(26, [1, 1, 0], [X, constant(C4.astype(np.float16))]), [X])
    np.testing.assert_allclose(y, X * PER_CHANNEL, rtol=1e-3)


@pytest.mark.parametrize(
    ("name", "parameters", "message"),
    [
        ("Interp", [3, 2.0, 2.0, 0, 0], "type must be one of 1, 2, 4, got 3"),
        ("Reshape", [1, 1, [-1]], "from its end"),
        ("LRN", [3, 1.0, 1.0, 1, 1.0], "only across channels"),
        ("Eltwise", [9, 0], "no elementwise operation 9"),
    ],
)
def test_what_tengine_does_not_define_is_refused(name, parameters, message):
    with pytest.raises(strop.UnsupportedError, match=rf"node 1 'it' \({name}\): .*{message}"):
        strop.load(one_node(CODES[name], parameters, [X]))
