"""The com.microsoft float operators, against ONNX Runtime."""

import numpy as np
import pytest

import strop
from tests.formats.onnx.helpers import (
    Fixed,
    Varying,
    assert_as_onnxruntime,
    case,
    ints,
    one_node,
    oracle,
    real,
    run,
    whole,
)


def microsoft(op, *operands, **attributes):
    return case(f"com.microsoft.{op}", *operands, **attributes)


def steps(width, count=5):
    return Varying(real(2, count, width), (0, 1))


def cache(heads, count, size=8):
    return Varying(real(2, heads, count, size), (0, 2))


def int32(*values):
    return ints(*values, dtype=np.int32)


def vectors(count, size=16):
    return [Fixed(real(size)) for _ in range(count)]


PADDING = int32([1, 1, 1, 0, 0], [0, 1, 1, 1, 1])
PROJECTION = Fixed(real(16, 48, scale=0.3)), Fixed(real(48))
ANGLES = real(20, 8)
TABLES = Fixed(np.cos(ANGLES)), Fixed(np.sin(ANGLES))
EMBEDDINGS = [Fixed(real(rows, 16)) for rows in (9, 7, 2)]


def grouped(count, room, last_keys, *extra, packed=False, **attributes):
    new = [steps(128, count), None, None] if packed else [steps(width, count) for width in (64, 32, 32)]
    past = [cache(2, room, 16) if room else None for _ in range(2)]
    lengths = [int32(*last_keys), np.int32(max(last_keys) + 1)]
    return microsoft(
        "GroupQueryAttention", *new, *past, *lengths, *extra, outputs=3, num_heads=4, kv_num_heads=2, **attributes
    )


CASES = [
    microsoft("Gelu", steps(16)),
    microsoft("BiasGelu", steps(16), *vectors(1)),
    microsoft("FastGelu", steps(16), *vectors(1)),
    microsoft("QuickGelu", steps(16), alpha=1.3),
    microsoft("FusedMatMul", real(3, 2, 4), real(2, 5, 4), transBatchA=1, transB=1, alpha=0.5),
    microsoft("FusedGemm", real(3, 4), real(4, 5), real(5), activation="LeakyRelu", activation_alpha=0.2),
    microsoft("FusedConv", real(1, 2, 5, 5), Fixed(real(3, 2, 3, 3)), activation="Clip", activation_params=[0.0, 2.0]),
    microsoft("SkipLayerNormalization", steps(16), steps(16), *vectors(3), outputs=["y", "", "", "sum"]),
    microsoft("SkipLayerNormalization", steps(16), real(5, 16), *vectors(1), epsilon=0.1),
    microsoft("SkipSimplifiedLayerNormalization", steps(16), steps(16), *vectors(2), outputs=["y", "", "", "sum"]),
    case("SimplifiedLayerNormalization", steps(16), *vectors(1), axis=-1, epsilon=1e-6),
    microsoft(
        "EmbedLayerNormalization",
        *(whole(0, high, 2, 5, dtype=np.int32) for high in (9, 2)),
        *EMBEDDINGS,
        *vectors(2),
        PADDING,
        outputs=3,
    ),
    microsoft("Attention", steps(16), *PROJECTION, num_heads=2),
    microsoft("Attention", steps(16), *PROJECTION, int32(3, 5), num_heads=2, scale=0.2),
    microsoft("Attention", steps(16), *PROJECTION, int32(4, 5, 0, 2), num_heads=4),
    microsoft(
        "Attention", steps(16), *PROJECTION, PADDING, None, real(1, 2, 5, 5), num_heads=2, mask_filter_value=-3.0
    ),
    microsoft(
        "Attention", steps(16), *PROJECTION, whole(0, 2, 2, 5, 5, dtype=np.int32) | PADDING[:, None], num_heads=2
    ),
    microsoft("Attention", steps(16), *PROJECTION, num_heads=2, qkv_hidden_sizes=[12, 12, 24]),
    microsoft("Attention", steps(16), *PROJECTION, None, real(2, 2, 2, 3, 8), outputs=2, num_heads=2, unidirectional=1),
    microsoft("MultiHeadAttention", steps(16), steps(16), steps(16), *vectors(1, 48), PADDING, num_heads=2),
    microsoft("MultiHeadAttention", steps(16), cache(2, 7), cache(2, 7), *vectors(1, 48), num_heads=2),
    microsoft("MultiHeadAttention", steps(16), steps(16, 3), steps(8, 3), None, None, real(2, 1, 5, 3), num_heads=2),
    microsoft(
        "MultiHeadAttention",
        *(steps(16) for _ in range(3)),
        *[None] * 3,
        cache(2, 3),
        cache(2, 3),
        outputs=3,
        num_heads=2,
        unidirectional=1,
    ),
    microsoft("RotaryEmbedding", steps(32), whole(0, 20, 2, 5), *TABLES),
    microsoft("RotaryEmbedding", cache(3, 5, 16), ints(4), *TABLES, interleaved=1),
    microsoft("RotaryEmbedding", steps(48), ints(0), *TABLES, num_heads=2, rotary_embedding_dim=16),
    grouped(5, 0, [4, 4]),
    grouped(5, 0, [4, 4], *TABLES, packed=True, do_rotary=1, softcap=2.0),
    grouped(5, 0, [4, 4], local_window_size=2),
    grouped(1, 6, [6, 6], *TABLES, do_rotary=1, rotary_interleaved=1),
    grouped(1, 9, [6, 3], *TABLES, do_rotary=1, local_window_size=3),
    grouped(1, 6, [6, 6], None, None, None, real(1, 4, 1, 7), real(4)),
    grouped(5, 8, [4, 4], smooth_softmax=1),
]


@pytest.mark.parametrize(("model", "feeds"), CASES)
def test_as_onnxruntime(model, feeds, backend):
    assert_as_onnxruntime(model, feeds, backend)


@pytest.mark.parametrize(("bits", "block", "scale_type"), [(4, 32, "float32"), (4, 128, "float16"), (8, 64, "float32")])
def test_n_bits_with_activations_of_eight_bits(bits, block, scale_type, backend, tmp_path):
    weights = Fixed(whole(0, 256, 40, 256 // block, block * bits // 8, dtype=np.uint8))
    scales = Fixed(real(40, 256 // block, scale=0.01).astype(scale_type).astype(np.float32))
    operands = Varying(real(2, 5, 256)), weights, scales
    sizes = {"K": 256, "N": 40, "bits": bits, "block_size": block}
    (model, feeds), (exact, _) = (
        one_node("com.microsoft.MatMulNBits", *operands, accuracy_level=level, **sizes) for level in (4, 1)
    )
    (want,), (got,) = oracle(exact, feeds), run(model, feeds, backend)
    assert 1e-3 < np.std(got - want) / np.std(want) < 7e-3  # the noise of rounding to 255 steps
    for name, kept in (("saved.onnx", got), ("saved.tflite", want)):  # only ONNX can say that they are rounded
        strop.save(strop.load(model), tmp_path / name)
        np.testing.assert_allclose(run(tmp_path / name, feeds, "reference")[0], kept, atol=1e-3)
