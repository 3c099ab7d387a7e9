"""ONNX's spellings of quantization, against ONNX Runtime.

Its kernels can saturate 16-bit sums on AVX2, so the signed weights here keep to seven bits.
"""

import ml_dtypes
import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator

import strop
from strop.formats.onnx.read.operators.packed import _LAYOUTS
from tests.formats.onnx.helpers import Fixed, Varying, assert_as_onnxruntime, case, floats, one_node, real, run, whole


def unsigned(*shape):
    return whole(0, 256, *shape, dtype=np.uint8)


def signed(*shape):
    return whole(-63, 64, *shape, dtype=np.int8)


def scales(*shape):
    return Fixed(abs(real(*shape, scale=0.01)) + np.float32(0.005))


def q(scale, zero=0, dtype=np.uint8):
    return Fixed(np.float32(scale)), Fixed(dtype(zero))


def microsoft(op, *operands, **attributes):
    return case(f"com.microsoft.{op}", *operands, **attributes)


def n_bits(bits, zeros=None, k=72):
    blocks = -(-k // 32)
    packed = Fixed(unsigned(6, blocks, 4 * bits))
    return microsoft(
        "MatMulNBits", Varying(real(2, 3, k)), packed, scales(6 * blocks), zeros, K=k, N=6, bits=bits, block_size=32
    )


IMAGE = Varying(unsigned(2, 4, 6, 7), (0, 2, 3))
IN, OTHER, OUT = q(0.023, 121), q(0.017, 90), q(0.031, 130)
PER_CHANNEL = scales(6), Fixed(np.zeros(6, np.int8))
BIAS = Fixed(whole(-999, 999, 6, dtype=np.int32))

EXACT = [
    case("QuantizeLinear", real(2, 6, 3), scales(6), Fixed(signed(6))),
    case("QuantizeLinear", real(50), *q(0.0001, -3, np.int16)),
    case("QuantizeLinear", real(5, 6), scales(3, 6), Fixed(signed(3, 6)), axis=0, block_size=2),
    case("DequantizeLinear", Varying(signed(2, 6)), scales(6), Fixed(signed(6)), axis=-1),
    case("DequantizeLinear", Fixed(whole(-8, 8, 6, 5).astype(ml_dtypes.int4)), scales(6, 2), block_size=3),
    case("DynamicQuantizeLinear", Varying(real(5, 7)), outputs=3),
    case("DynamicQuantizeLinear", np.zeros(3, np.float32), outputs=3),
    case("MatMulInteger", Varying(unsigned(2, 5, 9)), Fixed(signed(9, 6)), np.uint8(7), Fixed(signed(6))),
    case("ConvInteger", IMAGE, Fixed(unsigned(6, 2, 3, 3)), np.uint8(9), Fixed(np.uint8(120)), group=2, pads=[1] * 4),
    microsoft("DynamicQuantizeMatMul", real(5, 9), Fixed(signed(9, 6)), *PER_CHANNEL, Fixed(real(6))),
    microsoft("MatMulIntegerToFloat", unsigned(5, 9), Fixed(signed(9, 6)), IN[0], scales(6), IN[1], None, real(6)),
    microsoft("QGemm", unsigned(5, 9), *IN, Fixed(signed(6, 9)), *PER_CHANNEL, BIAS, transB=1, alpha=0.5),
    microsoft(
        "QAttention",
        unsigned(2, 3, 8),
        Fixed(signed(8, 24)),
        Fixed(real(24)),
        IN[0],
        scales(),
        None,
        IN[1],
        num_heads=2,
    ),
    microsoft(
        "DynamicQuantizeLSTM",
        real(3, 1, 4),
        *(Fixed(signed(1, size, 20)) for size in (4, 5)),
        *[None] * 5,
        *[scales(1), Fixed(np.zeros(1, np.int8))] * 2,
        outputs=3,
        hidden_size=5,
    ),
    n_bits(4),
    n_bits(4, Fixed(unsigned(6 * 2))),
    n_bits(4, Fixed(abs(real(6 * 3, scale=4)))),
    n_bits(8, Fixed(unsigned(6 * 3))),
    n_bits(2, k=64),
    microsoft("GatherBlockQuantized", Fixed(unsigned(5, 16)), whole(-5, 5, 2, 3), scales(5, 2), block_size=16),
    microsoft(
        "GatherBlockQuantized",
        Fixed(whole(0, 16, 5, 32).astype(ml_dtypes.uint4)),
        whole(0, 5, 4),
        scales(5, 2),
        block_size=16,
    ),
]

ROUNDED = [
    case("QLinearConv", IMAGE, *IN, Fixed(signed(6, 4, 3, 3)), *PER_CHANNEL, *q(0.1, 128), BIAS, pads=[1] * 4),
    case(
        "QLinearConv",
        signed(1, 4, 9),
        *q(0.02, -5, np.int8),
        Fixed(signed(4, 1, 3)),
        *q(0.01, 0, np.int8),
        *q(0.01, 3, np.int8),
        group=4,
    ),
    microsoft("QLinearConv", unsigned(1, 5, 5, 4), *IN, Fixed(signed(6, 4, 1, 1)), *PER_CHANNEL, *OUT, channels_last=1),
    case("QLinearMatMul", Varying(unsigned(2, 5, 9)), *IN, Fixed(signed(9, 6)), *PER_CHANNEL, *OUT),
    microsoft("QGemm", unsigned(9, 5), *IN, Fixed(signed(9, 6)), *PER_CHANNEL, BIAS, *OUT, transA=1),
    microsoft("QLinearAdd", IMAGE, *IN, unsigned(4, 1, 1), *OTHER, *OUT),
    microsoft("QLinearMul", IMAGE, *IN, IMAGE, *OTHER, *OUT),
    microsoft("QLinearSigmoid", IMAGE, *IN, *q(1 / 256)),
    microsoft("QLinearLeakyRelu", IMAGE, *IN, *OUT, alpha=0.2),
    microsoft("QLinearAveragePool", IMAGE, *IN, *OUT, kernel_shape=[3, 3], pads=[1] * 4, strides=[2, 2]),
    microsoft("QLinearGlobalAveragePool", unsigned(2, 5, 5, 30), *IN, *OUT, channels_last=1),
    microsoft("QLinearConcat", *OUT, IMAGE, *IN, IMAGE, *OUT, axis=1),
    microsoft("QLinearWhere", unsigned(6, 7) > 99, IMAGE, *IN, IMAGE, *OTHER, *OUT),
]


@pytest.mark.parametrize(("model", "feeds"), EXACT)
def test_as_onnxruntime(model, feeds, backend):
    assert_as_onnxruntime(model, feeds, backend)


@pytest.mark.parametrize(("model", "feeds"), ROUNDED)
def test_within_one_step_of_onnxruntime(model, feeds, backend):
    assert_as_onnxruntime(model, feeds, backend, steps=1)


def test_softmax_within_one_step_of_onnxruntime(backend):
    made = one_node("com.microsoft.QLinearSoftmax", unsigned(40, 9), *IN, *q(1 / 256), axis=-1, opset_=13)
    assert_as_onnxruntime(*made, backend, steps=1)


@pytest.mark.parametrize("given", [Fixed, np.asarray])
@pytest.mark.parametrize(
    ("x", "zero", "expected"), [([-129, -128], 0, [-128, -128]), ([0.5, 1.5, 2.5], 1, [1, 3, 3]), ([1e10], 5, [127])]
)
def test_quantize_rounds_to_even_and_saturates(given, x, zero, expected, backend):
    (y,) = run(*one_node("QuantizeLinear", floats(*x), given(np.float32(1)), given(np.int8(zero))), backend)
    assert y.tolist() == expected


def test_integer_sums_do_not_saturate(backend):
    made = one_node("MatMulInteger", np.full((1, 2), 255, np.uint8), Fixed(np.full((2, 1), 127, np.int8)))
    assert run(*made, backend)[0].item() == 64770


def test_inputs_and_outputs_stay_plain_integers():
    graph = strop.load(ROUNDED[0].values[0])
    assert [(spec.dtype, spec.quantization) for spec in (*graph.inputs, *graph.outputs)] == [(np.uint8, None)] * 2


def test_n_bit_weights_stay_quantized():
    weights = [x for node in strop.load(n_bits(4).values[0]).nodes for x in node.inputs if x.data is not None]
    assert [(x.dtype.name, x.shape, x.quantization.block) for x in weights] == [("uint4", (72, 6), 32)]


@pytest.mark.parametrize("layout", _LAYOUTS)
def test_packed_blocks_as_the_reference(layout, backend):
    elements, size, _ = _LAYOUTS[layout]
    stored = whole(0, 256, 24 * size, dtype=np.uint8)
    model, feeds = one_node("DequantizePacked", stored, opset=29, format=layout, shape=[24, elements])
    with np.errstate(all="ignore"):  # some scales are not finite
        (expected,) = ReferenceEvaluator(model).run(None, feeds)
    finite = abs(expected) < 1e30
    np.testing.assert_allclose(run(model, feeds, backend)[0][finite], expected[finite], rtol=1e-3, atol=1e-30)
