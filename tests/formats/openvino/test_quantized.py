"""FakeQuantize and compressed weights: OpenVINO's numbers, and the forms that the integer kernels take."""

import ml_dtypes
import numpy as np
import pytest

import strop
from strop.ir.types import I32
from strop.ops.quantized import Dequantize
from strop.passes import integer_forms, lower, optimize
from tests.formats.openvino.nets import Const, Net, floats, ints, single
from tests.formats.openvino.oracle import check, native_is_slow, rewritten, run_openvino

STEPS = {"strides": [1, 1], "dilations": [1, 1], "pads_begin": [1, 1], "pads_end": [1, 1]}
CHANNELS = np.float32([1, 2, 0.5]).reshape(1, 3, 1, 1)
SIGNED = (-128 / 127 * 1.7, 1.7)


def products(graph):
    return [node for node in graph.nodes if node.op.name in ("Conv", "MatMul")]


@pytest.mark.parametrize(
    ("bounds", "levels"),
    [
        ((0.0, 1.5, 0.0, 1.5), 256),
        (SIGNED * 2, 256),
        ((-1.0, 1.0, -1.0, 1.0), 255),
        ((-1.0, 1.0, -1.0, 1.0), 256),  # zero lies between two levels
        ((-0.3, 1.1, 0.0, 255.0), 256),
        ((0.0, 1.5, 0.0, 3.0), 16),
        ((0.0, 0.4, -1.0, 1.0), 2),
        ((0.0, 1.0, 1.0, -1.0), 256),
        ((-1.5, 1.5, -1.5, 1.5), 65535),
        ((Const(-CHANNELS), Const(CHANNELS + 0.1), 0.0, 2.0), 256),
        ((0.0, Const(CHANNELS), 0.0, Const(CHANNELS)), 256),
        ((-CHANNELS, CHANNELS, -CHANNELS, CHANNELS), 256),  # inputs
    ],
)
@native_is_slow
def test_fake_quantize(bounds, levels, backend, tmp_path):
    check(single("FakeQuantize", floats(2, 3, 4, 5), *bounds, levels=levels), tmp_path, backend, 1e-4)


def decompressed(net, stored, scale, zero=None, through="f32"):
    x = net.add("Convert", stored, destination_type=through)
    if zero is not None:
        x = net.add("Subtract", x, net.add("Convert", zero, destination_type=through))
    x = net.add("Multiply", x, Const(scale.astype(np.float16) if through == "f16" else scale))
    return net.add("Convert", x, destination_type="f32") if through == "f16" else x


def _activations(net, form):
    x = floats(1, 4, 5, 5)
    if form == "converted":
        stored = net.add(
            "Convert", net.add("FakeQuantize", x, -1.0, 1.55, 0.0, 255.0, levels=256), destination_type="u8"
        )
        return decompressed(net, stored, np.float32(0.01), Const(np.uint8(100)))
    bounds = {"signed": SIGNED * 2, "by channel": (0.0, Const(floats(1, 4, 1, 1, low=1)), 0.0, 2.0)}[form]
    return net.add("FakeQuantize", x, *bounds, levels=256)


def _filters(net, form):
    shape = (2, 3, 2, 3, 3) if form == "grouped" else (6, 4, 3, 3)
    reach = floats(*shape[:-3], 1, 1, 1, low=0.5)
    if form == "rounded":
        return net.add("FakeQuantize", Const(floats(*shape)), *[Const(-reach), Const(reach)] * 2, levels=255)
    return decompressed(net, Const(ints(*shape, low=-127, high=128, dtype=np.int8)), reach / 127)


CONVOLUTIONS = [("signed", "stored"), ("signed", "grouped"), ("by channel", "rounded"), ("converted", "stored")]


def convolution(activations, filters):
    net, operator = Net(), "GroupConvolution" if filters == "grouped" else "Convolution"
    net.result(net.add(operator, _activations(net, activations), _filters(net, filters), **STEPS))
    return net


@pytest.mark.parametrize(("activations", "filters"), CONVOLUTIONS)
@native_is_slow
def test_quantized_convolutions_sum_integers(activations, filters, backend, tmp_path):
    net = convolution(activations, filters)
    check(net, tmp_path, backend, 1e-4)
    (node,) = products(integer_forms(strop.load(rewritten(net, tmp_path))))
    assert node.outputs[0].dtype == I32


@pytest.mark.parametrize("low", [0.0, -128 / 127, "varying"])
@pytest.mark.parametrize("weights_by", [(4, 1, 1, 1, 1), (4, 1, 1, 1, 3)])
@native_is_slow
def test_a_range_for_each_channel_before_a_depthwise_layer(low, weights_by, backend, tmp_path):
    """As NNCF writes a MobileNet. The layers on both sides sum integers, if the zeros and the weights allow it."""
    net, high, reach = Net(), floats(1, 4, 1, 1, low=1), floats(*weights_by, low=0.5)
    x = net.add("FakeQuantize", floats(1, 4, 6, 6), *SIGNED * 2, levels=256)
    filters = decompressed(
        net, Const(ints(4, 4, 3, 3, low=-127, high=128, dtype=np.int8)), floats(4, 1, 1, 1, low=1) / 400
    )
    x = net.add("Add", net.add("Convolution", x, filters, **STEPS), Const(floats(1, 4, 1, 1)))
    zeros = np.float32([3, 40, 128, 200]).reshape(high.shape)
    lows = -high * zeros / (255 - zeros) if low == "varying" else high * np.float32(low)
    x = net.add("FakeQuantize", net.add("Clamp", x, min=-0.7, max=6.0), *[Const(lows), Const(high)] * 2, levels=256)
    filters = net.add("FakeQuantize", Const(floats(4, 1, 1, 3, 3)), *[Const(-reach), Const(reach)] * 2, levels=255)
    net.result(net.add("GroupConvolution", x, filters, **STEPS))
    check(net, tmp_path, backend, 1e-4)
    graph = integer_forms(strop.load(rewritten(net, tmp_path)))
    is_integer = low != "varying" and weights_by[-1] == 1
    assert [node.outputs[0].dtype == I32 for node in products(graph)] == [True, is_integer]
    assert not {"div", "round"} & {node.op.name for node in graph.nodes}


def test_bounds_that_float16_has_rounded_still_sum_integers(tmp_path):
    net, halves = Net(), [float(np.float16(bound)) for bound in SIGNED]
    x = net.add("FakeQuantize", floats(1, 4, 5, 5), *halves * 2, levels=256)
    net.result(net.add("Convolution", x, _filters(net, "stored"), **STEPS))
    (node,) = products(integer_forms(strop.load(path := rewritten(net, tmp_path))))
    ((want,),) = run_openvino(path, net.feeds)
    assert node.outputs[0].dtype == I32
    assert np.linalg.norm(strop.Session(path)(*net.feeds) - want) < 0.005 * np.linalg.norm(want)


def raw(type_, *shape):
    return Const(ints(int(np.prod(shape)) * int(type_[-1]) // 8, low=0, high=256, dtype=np.uint8), type_, shape)


COMPRESSIONS = [
    ("u8", (8, 64), (8, 1), "f16"),
    ("i8", (8, 64), (1, 1), "f32"),
    ("u4", (8, 2, 32), (8, 2, 1), "f16"),
    ("i4", (8, 2, 32), (8, 2, 1), "f32"),
    ("u2", (8, 2, 32), (8, 2, 1), "f32"),
]


def compressed_product(type_, shape, by, through):
    net, scale = Net(), 2.0 ** -ints(*by, low=5, high=9).astype(np.float32)
    weights = decompressed(net, raw(type_, *shape), scale, raw(type_, *by) if "u" in type_ else None, through)
    weights = net.add("Reshape", weights, [8, 64], special_zero=False) if len(shape) > 2 else weights
    net.result(net.add("MatMul", floats(3, 64), weights, transpose_b=True))
    return net


@pytest.mark.parametrize(("type_", "shape", "by", "through"), COMPRESSIONS)
@native_is_slow
def test_compressed_weights_stay_packed(type_, shape, by, through, backend, tmp_path):
    net = compressed_product(type_, shape, by, through)
    check(net, tmp_path, backend, 1e-4)
    (node,) = products(lower(optimize(integer_forms(strop.load(rewritten(net, tmp_path))))))
    assert isinstance(node.inputs[1].op, Dequantize)


def test_a_zero_point_between_integers_is_arithmetic(backend, tmp_path):
    net = Net()
    weights = net.add("Subtract", net.add("Convert", raw("u8", 4, 6), destination_type="f32"), Const(floats(4, 1)))
    net.result(net.add("Add", floats(6), net.add("Multiply", Const(floats(1, 6)), weights)))
    check(net, tmp_path, backend)


@pytest.mark.parametrize(
    "stored",
    [
        *(raw(type_, 2, 8) for type_ in ("u1", "u2", "u4", "i4", "nf4")),
        Const(ints(8, low=0, high=256, dtype=np.uint8), "f4e2m1", (2, 8)),
        *(Const(floats(2, 8).astype(dtype)) for dtype in (np.float16, ml_dtypes.bfloat16, np.float64)),
        *(Const(ints(2, 8, low=100, high=120, dtype=np.uint8), type_) for type_ in ("f8e4m3", "f8e5m2", "f8e8m0")),
    ],
    ids=lambda stored: stored.type or stored.array.dtype.name,
)
def test_types_of_constants(stored, tmp_path):
    net = Net()
    net.result(net.add("Multiply", floats(2, 8), net.add("Convert", stored, destination_type="f32")))
    check(net, tmp_path, "reference")
