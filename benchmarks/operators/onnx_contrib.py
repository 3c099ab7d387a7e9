"""Cases for the operators that ONNX Runtime's optimizer and quantizers write. `n` is the scale."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from benchmarks.operators.onnx_models import OnnxCase, node
from benchmarks.operators.operands import Operand, between, fixed, flags, given, real, weights, whole, words


def _contrib(name: str, *operands: Any, **attributes: Any) -> OnnxCase:
    return node(f"com.microsoft.{name}", *operands, **attributes)


def _bytes(*shape: int) -> Operand:
    return whole(0, 256, *shape, dtype="uint8")


def _codes(*shape: int) -> Operand:
    """Of 7 bits, since ONNX Runtime's sums saturate on AVX2 with more."""
    return fixed(whole(-64, 64, *shape, dtype="int8"))


def cases(n: int) -> Iterator[OnnxCase]:
    yield from _fused(n)
    yield from _quantized(n)
    yield from _others(n)
    yield from _language(n)


def _fused(n: int) -> Iterator[OnnxCase]:
    steps = 64 * n
    x, vector, image = real(1, steps, 384), weights(384), real(1, 32, 28 * n, 28)
    yield from (_contrib(name, x) for name in ("Gelu", "QuickGelu"))
    yield from (_contrib(name, x, vector) for name in ("BiasGelu", "FastGelu"))
    yield _contrib("FusedMatMul", real(6, steps, 64), real(6, 128, 64), transB=1, alpha=0.125)
    yield _contrib("FusedGemm", real(steps, 384), weights(384, 384), vector, activation="Relu")
    yield _contrib("FusedConv", image, weights(32, 32, 3, 3), weights(32), activation="Relu", pads=[1] * 4)
    yield _contrib("SkipLayerNormalization", x, x, vector, vector, vector)
    yield _contrib("SkipSimplifiedLayerNormalization", x, x, vector)
    tokens, segments = (whole(0, high, n, 64, dtype="int32") for high in (8000, 2))
    tables = weights(8000, 384), weights(512, 384), weights(2, 384)
    yield _contrib("EmbedLayerNormalization", tokens, segments, *tables, vector, vector, outputs=2)
    yield _contrib("Attention", x, weights(384, 1152), weights(1152), given([steps - 9], "int32"), num_heads=6)
    yield _contrib("MultiHeadAttention", x, x, x, num_heads=6)
    lengths = given([steps - 1], "int32"), given(steps, "int32")
    heads = {"outputs": 3, "num_heads": 6, "kv_num_heads": 2}
    yield _contrib("GroupQueryAttention", x, *[real(1, steps, 128)] * 2, None, None, *lengths, **heads)
    lengths, cache = (given([256 * n], "int32"), given(256 * n + 1, "int32")), real(1, 2, 256 * n, 64)
    yield _contrib("GroupQueryAttention", real(1, 1, 384), *[real(1, 1, 128)] * 2, cache, cache, *lengths, **heads)
    yield _contrib("RotaryEmbedding", x, whole(0, 2048, 1, steps), weights(2048, 32), weights(2048, 32))
    yield _contrib("GatherND", real(64, 64, 64), whole(0, 64, 2000 * n, 2))
    yield _contrib("GridSample", real(1, 32, 64, 64), between(-1, 1, 1, 32 * n, 64, 2))
    yield _contrib("Trilu", real(n, 512, 512))


def _quantized(n: int) -> Iterator[OnnxCase]:
    x, rows, matrix, image = real(64 * n, 384), _bytes(64 * n, 384), _codes(384, 384), _bytes(1, 64, 56 * n, 56)
    q, other, signed, near = (0.02, np.uint8(128)), (0.031, np.uint8(120)), (0.001, np.int8(0)), {"steps": 1}
    yield from (_contrib("QuantizeLinear", x, *q, **near), _contrib("DequantizeLinear", image, *q))
    yield _contrib("DynamicQuantizeMatMul", x, matrix, *signed, tolerance=5e-3)
    yield _contrib("MatMulIntegerToFloat", rows, matrix, q[0], signed[0], q[1], signed[1])
    yield _contrib(
        "MatMulInteger16",
        whole(-999, 999, 16 * n, 128, dtype="int16"),
        fixed(whole(-999, 999, 128, 128, dtype="int16")),
    )
    yield _contrib("QGemm", rows, *q, matrix, *signed, None, *other, transB=1, **near)
    yield _contrib(
        "QAttention", _bytes(1, 64 * n, 384), _codes(384, 1152), weights(1152), q[0], signed[0], None, q[1], num_heads=6
    )
    cell = _codes(1, 128, 512), _codes(1, 128, 512), *[None] * 5, *[[0.001], np.zeros(1, "int8")] * 2
    yield _contrib("DynamicQuantizeLSTM", real(30 * n, 1, 128), *cell, hidden_size=128, tolerance=2e-2)
    for count, columns, level in ((1, 1024 * n, 0), (1, 1024 * n, 4), (32 * n, 512, 0), (32 * n, 512, 4)):
        packed, sizes = (
            (fixed(_bytes(columns, 32, 16)), weights(columns * 32)),
            {"K": 1024, "N": columns, "block_size": 32},
        )
        yield _contrib("MatMulNBits", real(count, 1024), *packed, **sizes, accuracy_level=level, tolerance=2e-2)
    yield _contrib(
        "GatherBlockQuantized", fixed(_bytes(8000, 192)), whole(0, 8000, 128 * n), weights(8000, 12), block_size=32
    )
    yield from (_contrib(name, image, *q, image, *other, *other, **near) for name in ("QLinearAdd", "QLinearMul"))
    yield _contrib("QLinearSigmoid", image, *q, 1 / 256, np.uint8(0), **near)
    yield _contrib("QLinearLeakyRelu", image, *q, *other, alpha=0.1, **near)
    yield _contrib("QLinearSoftmax", rows, *q, 1 / 256, np.uint8(0), axis=-1, opset_=13, **near)
    yield _contrib("QLinearConcat", *other, image, *q, image, *other, axis=1, **near)
    yield _contrib("QLinearWhere", flags(*image.shape), image, *q, image, *other, *other, **near)
    for last, source in enumerate([image, _bytes(1, 56 * n, 56, 64)]):
        window = {"kernel_shape": [3, 3], "strides": [2, 2]}
        yield _contrib("QLinearAveragePool", source, *q, *other, channels_last=last, **window, **near)
        yield _contrib("QLinearGlobalAveragePool", source, *q, *other, channels_last=last, **near)
    yield _contrib(
        "QLinearConv", _bytes(1, 28 * n, 28, 32), *q, _codes(32, 32, 3, 3), *signed, *other, channels_last=1, **near
    )


def _others(n: int) -> Iterator[OnnxCase]:
    x, image = real(64 * n, 384), real(1, 32, 28 * n, 28)
    yield from (_contrib("ExpandDims", x, np.int32(0)), _contrib("Pad", image, [0, 0, 1, 1] * 2))
    yield _contrib("Range", given(0, "int32"), given(10000 * n, "int32"))
    yield _contrib("TransposeMatMul", x, real(128, 384), transB=1)
    yield from (
        _contrib("CDist", real(500 * n, 30), weights(100, 30), metric=name) for name in ("sqeuclidean", "euclidean")
    )
    yield _contrib("ConvTransposeWithDynamicPads", image, weights(32, 16, 4, 4), [1] * 4, strides=[2, 2])
    crops = between(0, 1, 30 * n, 4), whole(0, 1, 30 * n, dtype="int32"), np.int32([14, 14])
    yield _contrib("CropAndResize", real(1, 64, 40, 40), *crops)
    for count, size in ((500, 4), (2, 32)):
        regular = Operand(
            (count * n, size, size),
            "float32",
            lambda rng, at=(count * n, size, size): rng.random(at) + at[1] * np.eye(at[1]),
        )
        yield _contrib("Inverse", regular)
    yield _contrib("UnfoldTensor", real(1, 16000 * n), dim=1, size=400, step=160)
    yield from (_contrib("Unique", whole(0, kinds, 20000 * n, dtype="float32"), outputs=3) for kinds in (100, 10**6))
    yield _contrib("NhwcMaxPool", _bytes(1, 56 * n, 56, 64), kernel_shape=[3, 3], strides=[2, 2])
    for count, columns in ((1, 1024 * n), (32 * n, 512)):
        sizes = {"K": 1024, "N": columns, "block_size": 64, "quant_type": 1}
        yield _contrib("MatMulBnb4", real(count, 1024), fixed(_bytes(columns * 512)), weights(columns * 16), **sizes)
    tokens, segments = (whole(0, high, n, 64, dtype="int32") for high in (8000, 2))
    tables = [fixed(_bytes(*shape)) for shape in ((8000, 384), (512, 384), (2, 384), (384,), (384,))]
    yield _contrib(
        "QEmbedLayerNormalization", tokens, segments, *tables, None, *[0.01] * 5, *[np.uint8(128)] * 5, outputs=2
    )
    yield from (
        _contrib("MurmurHash3", keys) for keys in (whole(0, 10**6, 10000 * n, dtype="int32"), words(5000, 1000 * n))
    )
    yield _contrib("Tokenizer", words(5000, 1000 * n), mark=0, mincharnum=1, pad_value="#", separators=["r"])


def _language(n: int) -> Iterator[OnnxCase]:
    steps = 32 * n
    x, gates, angles = real(1, steps, 512), real(1, steps, 8), weights(2048, 32)
    yield from (_contrib("ScaledSiLU", x, alpha=0.5), _contrib("GatedAdd", x, x, real(1, steps, 1)))
    yield _contrib("GatedRMSNorm", x, weights(64), x)
    yield _contrib("LinearAttentionGate", gates, weights(8), weights(8), gates, outputs=2)
    yield _contrib(
        "MRotaryEmbedding", x, whole(0, 2048, 3, 1, steps), angles, angles, mrope_section=[16, 8, 8], num_heads=8
    )
    yield _contrib("CausalConvWithState", real(1, 512, steps), weights(512, 1, 4), outputs=2, activation="silu")
    state = real(1, 8, 64, 64), between(-1, 0, 1, steps, 8), between(0, 1, 1, steps, 8)
    heads = {"q_num_heads": 8, "kv_num_heads": 8, "update_rule": "gated_delta"}
    yield _contrib("LinearAttention", x, real(1, steps, 512, scale=0.1), x, *state, outputs=2, **heads)
    routing = {"k": 2, "activation_type": "swiglu", "swiglu_fusion": 1, "normalize_routing_weights": 1}
    for tokens in (n, 16 * n):
        routed = real(1, tokens, 256), real(tokens, 8)
        yield _contrib("MoE", *routed, weights(8, 512, 256), None, weights(8, 256, 256), **routing)
        layers = [x for size in (512, 256) for x in (fixed(_bytes(8, size, 128)), weights(8, size, 8), None)]
        yield _contrib("QMoE", *routed, *layers, expert_weight_bits=4, block_size=32, tolerance=2e-2, **routing)
