"""What ONNX's node tests leave out: older opsets, constant operands and symbolic sizes, against ONNX Runtime."""

import itertools

import numpy as np
import pytest

from tests.formats.onnx.helpers import (
    Fixed,
    Varying,
    assert_as_onnxruntime,
    assert_close,
    case,
    floats,
    ints,
    one_node,
    real,
    run,
    whole,
)

IMAGE = real(2, 4, 7, 9)
ANY_IMAGE = Varying(IMAGE, (0, 2, 3))
BOXES = floats([0, 1, 6, 5], [2.3, 0.2, 8.9, 6.5], [-3, -2, 4, 12], [3, 3, 3, 3])

OLDER = [
    case("Softmax", IMAGE, opset=11, axis=1),
    case("LogSoftmax", IMAGE, opset=11, axis=-2),
    case("Hardmax", IMAGE, opset=11),
    case("Clip", IMAGE, opset=7, min=-0.5),
    case("Pad", IMAGE, opset=7, pads=[0, 0, 1, -2, 0, 1, 2, 3], value=1.5),
    case("Pad", IMAGE, opset=7, pads=[0, 0, 1, 2, 0, 0, 2, 3], mode="reflect"),
    case("Slice", ANY_IMAGE, opset=9, starts=[1, -4], ends=[1000, -1], axes=[2, 3]),
    case("Split", IMAGE, opset=11, outputs=2, split=[2, 5], axis=-2),
    case("Squeeze", real(1, 3, 1), opset=11),
    case("Unsqueeze", real(2, 3), opset=11, axes=[-1, 0]),
    case("ReduceSum", IMAGE, opset=11, axes=[1, -1], keepdims=0),
    case("ReduceLogSumExp", ANY_IMAGE, opset=13, axes=[2]),
    case("ReduceMean", whole(-50, 50, 3, 7, dtype=np.int32), opset=13, axes=[1]),
    case("TopK", IMAGE, opset=9, outputs=2, k=3, axis=2),
    case("Upsample", IMAGE, opset=7, scales=[1.0, 1.0, 2.0, 1.5], mode="linear"),
    case("Upsample", ANY_IMAGE, Fixed(floats(1, 1, 1.5, 3)), opset=9),
    case("Resize", IMAGE, Fixed(floats(1, 1, 0.6, 2.5)), opset=10),
    case("Resize", IMAGE, floats(1, 1, 0.75, 2.5), opset=10),
    case("Scatter", real(3, 3), ints([1, 0, 2]), real(1, 3), opset=9),
    case("BatchNormalization", real(2, 3, 4), *(Fixed(abs(real(3, 4))) for _ in range(4)), opset=7, spatial=0),
    case("MeanVarianceNormalization", IMAGE, opset=8, across_channels=1),
    case("GroupNormalization", IMAGE, real(4), real(4), num_groups=2),
    case("RoiAlign", IMAGE, BOXES, ints(0, 1, 1, 0), opset=10, output_height=2, output_width=3),
    case("GridSample", IMAGE, real(2, 3, 5, 2), opset=16, mode="bicubic", padding_mode="reflection"),
    case("DFT", real(2, 6, 5, 2), opset=17),
    case("Dropout", IMAGE, opset=10, ratio=0.3),
]

SPATIAL = [
    case("Conv", ANY_IMAGE, Fixed(real(6, 2, 2, 3)), Fixed(real(6)), group=2, auto_pad="SAME_LOWER", strides=[2, 3]),
    case("Conv", real(1, 2, 5, 6, 7), Fixed(real(3, 2, 2, 3, 1)), dilations=[2, 1, 1], pads=[1, 0, 1, 0, 2, 0]),
    case("ConvTranspose", ANY_IMAGE, Fixed(real(4, 3, 3, 2)), Fixed(real(6)), group=2, strides=[2, 3], pads=[1] * 4),
    case("ConvTranspose", IMAGE, Fixed(real(4, 2, 3, 3)), strides=[2, 2], auto_pad="SAME_LOWER"),
    case("ConvTranspose", IMAGE, Fixed(real(4, 2, 3, 3)), strides=[2, 2], output_shape=[14, 16]),
    case("MaxPool", ANY_IMAGE, outputs=2, kernel_shape=[3, 2], strides=[2, 2], pads=[1, 0, 1, 1], ceil_mode=1),
    case("MaxPool", IMAGE, outputs=2, kernel_shape=[2, 2], dilations=[2, 1], storage_order=1),
    case("AveragePool", ANY_IMAGE, kernel_shape=[3, 3], strides=[3, 2], pads=[1] * 4, ceil_mode=1, count_include_pad=1),
    case("AveragePool", ANY_IMAGE, kernel_shape=[2, 4], strides=[2, 2], auto_pad="SAME_UPPER"),
    case("LpPool", IMAGE, kernel_shape=[2, 3], p=3),
    case("LRN", ANY_IMAGE, size=3, alpha=0.5),
    case("InstanceNormalization", ANY_IMAGE, Fixed(real(4)), Fixed(real(4))),
    case("MaxRoiPool", IMAGE, np.c_[floats(0, 1, 1, 0), BOXES], pooled_shape=[2, 3]),
    case("RoiAlign", IMAGE, Varying(BOXES[:3]), Varying(ints(0, 1, 1)), output_width=2, sampling_ratio=2, mode="max"),
    *(
        case("GridSample", ANY_IMAGE, real(2, 3, 5, 2, scale=2), mode=mode, padding_mode=padding, align_corners=aligned)
        for mode, padding, aligned in [("linear", "reflection", 0), ("nearest", "reflection", 1), ("cubic", "zeros", 0)]
    ),
]

SHAPES = [
    case("Reshape", ANY_IMAGE, ints(0, -1, 9)),
    case("Reshape", ANY_IMAGE, Fixed(ints(0, 2, -1))),
    case("Slice", ANY_IMAGE, Fixed(ints(-100, 7)), Fixed(ints(-200, 0)), Fixed(ints(2, 3)), Fixed(ints(-1, -3))),
    case("Split", ANY_IMAGE, outputs=3, num_outputs=3, axis=2),
    case("Squeeze", Varying(real(1, 3, 1))),
    case("CenterCropPad", ANY_IMAGE, Fixed(ints(4, 12)), axes=[2, 3]),
    case("OneHot", Varying(ints(-1, 7, 2)), Fixed(ints(4)), Fixed(floats(2, 5)), axis=0),
    case("Unique", np.array(["pear", "fig", "pear", "é"], object), outputs=4, sorted=0),
    case("Einsum", Varying(real(2, 3, 4)), real(4, 5), real(5, 3), equation="...ij,jk,kl"),
    case("Einsum", real(3, 2, 3, 4), real(1, 4), equation="ibij,bj->ib"),
    case("Det", Varying(real(3, 5, 5))),
    case("DFT", real(1, 134, 2, scale=0.1), Fixed(np.int64(128)), inverse=1),
    case("STFT", Varying(real(1, 300, 1), (1,)), Fixed(np.int64(32)), Fixed(np.hanning(128).astype("f")), opset=17),
    case("Cast", np.array(["1e-3", "-INF", "7", "NaN"], object), to=1),
    case("Cast", floats(0.1, 1e20, -np.inf, 3), to=8),
    case("Cast", np.array(["-12", "9007199254740993"], object), to=7),
]


def _recurrent(op, gates, directions=1, lengths=None, peepholes=False, **attributes):
    weights = [Fixed(real(directions, gates * 6, *size, scale=0.5)) for size in ([4], [6])]
    states = [Varying(real(directions, 3, 6), (1,)) for _ in range(1 + (op == "LSTM"))]
    bias, extra = Fixed(real(directions, gates * 12)), [Fixed(real(directions, 18))] * peepholes
    operands = [Varying(real(5, 3, 4), (0, 1)), *weights, bias, lengths, *states, *extra]
    return case(op, *operands, outputs=1 + len(states), hidden_size=6, opset=14, **attributes)


LENGTHS = ints(5, 2, 3, dtype=np.int32)
RECURRENT = [
    _recurrent("RNN", 1, 2, LENGTHS, direction="bidirectional", activations=["Relu", "Tanh"]),
    _recurrent("GRU", 3, 1, LENGTHS, direction="reverse", clip=0.8),
    _recurrent("GRU", 3, 2, direction="bidirectional", linear_before_reset=1),
    _recurrent("LSTM", 4, 2, LENGTHS, peepholes=True, direction="bidirectional"),
    _recurrent("LSTM", 4, input_forget=1, clip=0.5),
    _recurrent(
        "LSTM",
        4,
        activations=["HardSigmoid", "Softsign", "ScaledTanh"],
        activation_alpha=[0.3, 2.0],
        activation_beta=[0.4, 0.7],
    ),
]


@pytest.mark.parametrize(("model", "feeds"), OLDER + SPATIAL + SHAPES + RECURRENT)
def test_as_onnxruntime(model, feeds, backend):
    assert_as_onnxruntime(model, feeds, backend)


def _resizes():
    transforms = ["half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric"]
    modes = [{"nearest_mode": m} for m in ("round_prefer_floor", "round_prefer_ceil", "floor", "ceil")]
    modes += [{"mode": "linear"}, {"mode": "cubic"}]
    targets = [[Fixed(floats(1, 1, 0.5, 2))], [None, Fixed(ints(2, 4, 13, 5))], [floats(1, 1, 2, 0.25)]]
    image = Varying(real(2, 4, 8, 16), (2, 3))
    for transform, mode, target in itertools.product(transforms, modes, targets):
        yield case("Resize", image, None, *target, **mode, coordinate_transformation_mode=transform)


@pytest.mark.parametrize(("model", "feeds"), list(_resizes()))
def test_resize_as_onnxruntime(model, feeds, backend):
    assert_as_onnxruntime(model, feeds, backend)


X, ROW = real(2, 3, 4), real(3)
NORMAL = (X - X.mean((1, 2), keepdims=True)) / np.sqrt(X.var((1, 2), keepdims=True) + np.float32(1e-5))


@pytest.mark.parametrize(
    ("made", "expected"),
    [
        (one_node("Sub", X, ROW, opset=6, broadcast=1, axis=1), X - ROW[:, None]),
        (one_node("Greater", X, X[0, 0], opset=1, broadcast=1), X[0, 0] < X),
        (one_node("PRelu", X, ROW, opset=6), np.where(X < 0, X * ROW[:, None], X)),
        (one_node("Reshape", X, opset=1, shape=[0, -1]), X.reshape(2, 12)),
        (one_node("Concat", X, X, opset=1), np.concatenate([X, X], 1)),
        (one_node("Cast", X, opset=1, to="INT32"), X.astype(np.int32)),
        (one_node("Pad", ROW, opset=1, paddings=[1, 2]), np.pad(ROW, (1, 2))),
        (one_node("Tile", X, Fixed(floats(2)), Fixed(floats(1)), opset=1), np.tile(X, (1, 2, 1))),
        (one_node("Upsample", X[None], opset=1, height_scale=2.0, width_scale=1.0), X[None].repeat(2, 2)),
        (one_node("ImageScaler", X, opset=1, scale=2.0, bias=ROW.tolist()), X * 2 + ROW[:, None]),
        (one_node("OneHot", ints(-1, 1), Fixed(ints(2)), Fixed(floats(0, 1)), opset=9), floats([0, 0], [0, 1])),
        (one_node("GroupNormalization", X, floats(2), floats(1), opset=18, num_groups=1), NORMAL * 2 + 1),
    ],
)
def test_opsets_that_onnxruntime_lacks(made, expected, backend):
    assert_close(run(*made, backend), [expected])


@pytest.mark.parametrize("length", [400, 67, 4096])
def test_long_fourier_transforms_as_numpy(length, backend):
    signal = real(2, length, 1)
    spectrum = np.fft.rfft(signal[..., 0].astype(np.float64))
    expected = np.stack([spectrum.real, spectrum.imag], -1).astype(np.float32)
    assert_close(run(*one_node("DFT", signal, onesided=1), backend), [expected])


@pytest.mark.parametrize("length", [20, 90])
def test_the_real_bins_of_a_real_signal_have_no_imaginary_part(backend, length):
    (spectrum,) = run(*one_node("DFT", real(3, length, 1), onesided=1), backend)
    assert not spectrum[:, [0, -1], 1].any()
    assert spectrum[:, 1:-1, 1].all()
