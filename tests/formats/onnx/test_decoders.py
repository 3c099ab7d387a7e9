"""Mixtures of experts, linear attention and multimodal rotary embeddings, against ONNX Runtime."""

import numpy as np
import pytest

from tests.formats.onnx.helpers import Fixed, Varying, assert_as_onnxruntime, case, real, whole

SWIGLU = {"activation_type": "swiglu", "swiglu_fusion": 1, "swiglu_limit": 1.5, "activation_alpha": 1.7}
SWIGLU |= {"activation_beta": 1.0}
ANGLES = real(20, 8)


def microsoft(op, *operands, **attributes):
    return case(f"com.microsoft.{op}", *operands, **attributes)


def steps(width, scale=1.0):
    return Varying(real(2, 5, width, scale=scale), (0, 1))


def mixture(**attributes):
    wide = 48 if attributes.get("activation_type") == "swiglu" else 24
    layers = [Fixed(real(*shape, scale=0.3)) for shape in ((4, wide, 16), (4, wide), (4, 16, 24), (4, 16))]
    return microsoft("MoE", steps(16), Varying(real(10, 4)), *layers, **attributes)


def quantized_mixture(bits, block=None, *, zero_points=False, shares=False, **attributes):
    layers, zeros = [], []
    for outputs, inputs in ((128, 32), (32, 64)):
        scales = abs(real(3, outputs, *[inputs // (block or 1)] * bool(block))) * 2**-bits / 2
        layers += [whole(0, 256, 3, outputs, inputs * bits // 8, dtype=np.uint8), scales, real(3, outputs)]
        zeros += (
            [Fixed(whole(0, 256, 3, outputs, inputs // block * bits // 8, dtype=np.uint8))] if zero_points else [None]
        )
    rest = [None] * 3 + zeros + [None, Varying(abs(real(10, 3))) if shares else None]
    attributes |= SWIGLU | {"k": 2, "expert_weight_bits": bits} | ({"block_size": block} if block else {})
    return microsoft("QMoE", steps(32), Varying(real(10, 3)), *map(Fixed, layers), *rest, **attributes)


def linear(rule, queries=2, keys=2, past=True, decays=2, rates=2, **attributes):
    state = Varying(real(2, 2, 4, 3)) if past else None
    gates = [Varying(-abs(real(2, 5, decays)), (0, 1)) if "gated" in rule else None]
    gates += [steps(rates, 0.5) if "delta" in rule else None]
    inputs = [steps(4 * queries), steps(4 * keys, 0.5), steps(6), state, *gates]
    return microsoft(
        "LinearAttention", *inputs, outputs=2, q_num_heads=queries, kv_num_heads=2, update_rule=rule, **attributes
    )


def rotary(x, **attributes):
    tables = Fixed(np.cos(ANGLES)), Fixed(np.sin(ANGLES))
    return microsoft("MRotaryEmbedding", x, whole(0, 20, 3, 2, 5), *tables, mrope_section=[4, 3, 1], **attributes)


CASES = [
    mixture(k=1),
    mixture(k=2, activation_type="gelu", normalize_routing_weights=1),
    mixture(k=3, activation_type="silu"),
    mixture(k=2, **SWIGLU),
    quantized_mixture(4),
    quantized_mixture(4, 16, normalize_routing_weights=1),
    quantized_mixture(4, 16, zero_points=True),
    quantized_mixture(8),  # in blocks, ONNX Runtime would round the activations too
    quantized_mixture(4, 32, shares=True),
    quantized_mixture(2, 16, shares=True, normalize_routing_weights=1),
    linear("linear", past=False, scale=0.3),
    linear("gated", queries=4, decays=8),
    linear("delta", rates=1),
    linear("gated_delta", queries=1, keys=1),
    microsoft("CausalConvWithState", Varying(real(2, 6, 5), (0, 2)), Fixed(real(6, 1, 4)), outputs=2),
    microsoft("CausalConvWithState", real(2, 6, 1), Fixed(real(6, 1, 3)), Fixed(real(6)), real(2, 6, 4), outputs=2,
              dilation=2, activation="silu"),
    microsoft("CausalConvWithState", real(2, 5, 2, 3), Fixed(real(6, 1, 3)), None, real(2, 2, 2, 3), outputs=2,
              channels_last=1),
    microsoft("LinearAttentionGate", steps(3), Fixed(real(3)), Fixed(real(3)), steps(3), outputs=2),
    microsoft("GatedRMSNorm", steps(12), Fixed(real(4)), steps(12)),
    microsoft("GatedRMSNorm", steps(4), Fixed(real(4)), steps(4), activation="sigmoid", epsilon=0.1),
    microsoft("GatedAdd", steps(4), steps(4), steps(1)),
    microsoft("ScaledSiLU", steps(4), alpha=0.5),
    microsoft("ScaledSiLU", steps(4), np.float32(2), alpha=0.5),
    rotary(steps(32), num_heads=2),
    rotary(real(2, 3, 5, 20), mrope_layout=1, interleaved=1, rotary_embedding_dim=16, num_heads=3),
]  # fmt: skip


@pytest.mark.parametrize(("model", "feeds"), CASES)
def test_as_onnxruntime(model, feeds):
    assert_as_onnxruntime(model, feeds, "reference")


@pytest.mark.slow
@pytest.mark.parametrize(("model", "feeds"), CASES[1::4])
def test_compiled(model, feeds):
    assert_as_onnxruntime(model, feeds, "native")
