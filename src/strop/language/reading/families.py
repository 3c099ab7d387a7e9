"""How each family of models differs from Llama."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from strop.errors import ModelError
from strop.files import limits


@dataclass(frozen=True)
class Family:
    name: str  # as GGUF has it
    # What transformers assumes where config.json is silent, beyond the defaults of all.
    defaults: Mapping[str, Any] = field(default_factory=dict)
    qkv_biases: bool = False
    head_norms: bool = False  # each head of q and k is normalized
    post_norms: bool = False  # so is what attention and the feed-forward block add to the stream
    joined: bool = False  # q, k and v are stored as one matrix, and so are gate and up
    gains_from_one: bool = False  # a folder stores each norm's gain less one
    scales_embedding: bool = False  # by the root of its width
    activation: Literal["silu", "gelu_tanh"] = "silu"
    interleaved_in_gguf: bool = False  # the rows of q and k are permuted, so that neighbours turn together
    # Which layers a sliding window is for: all, those from max_window_layers on, or all but each sixth, say.
    windows: Literal["none", "all", "late", "periodic"] = "none"
    unturned_period: int = 0  # each fourth layer, say, has no rotary embedding


_QWEN = {"max_position_embeddings": 32768, "intermediate_size": 22016, "vocab_size": 151936}
_QWEN |= {"num_key_value_heads": 32, "sliding_window": 4096, "max_window_layers": 28}
_MISTRAL = {"intermediate_size": 14336, "num_key_value_heads": 8, "max_position_embeddings": 131072}
_SMOLLM3 = {"num_key_value_heads": 4, "max_position_embeddings": 32768, "rope_theta": 2e6, "tie_word_embeddings": True}
_PHI3 = {"max_position_embeddings": 4096, "original_max_position_embeddings": 4096, "rms_norm_eps": 1e-5}
# Gemma's multimodal folders leave out most of their sizes.
_GEMMA3 = {
    "vocab_size": 262208,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "query_pre_attn_scalar": 256,
    "max_position_embeddings": 131072,
    "sliding_window": 4096,
    "rope_theta": 1e6,
    "tie_word_embeddings": True,
}
DEFAULTS = {"vocab_size": 32000, "hidden_size": 4096, "intermediate_size": 11008, "num_hidden_layers": 32}
DEFAULTS |= {"num_attention_heads": 32, "max_position_embeddings": 2048}

# By config.json's model_type.
FAMILIES = {
    "llama": Family("llama", interleaved_in_gguf=True),
    "mistral": Family("mistral", _MISTRAL | {"sliding_window": 4096}, windows="all"),
    "smollm3": Family("smollm3", _SMOLLM3, interleaved_in_gguf=True, unturned_period=4),
    "qwen2": Family("qwen2", _QWEN, qkv_biases=True, windows="late"),
    "qwen3": Family("qwen3", _QWEN | {"head_dim": 128}, head_norms=True, windows="late"),
    "gemma3_text": Family(
        "gemma3",
        _GEMMA3,
        head_norms=True,
        post_norms=True,
        gains_from_one=True,
        scales_embedding=True,
        activation="gelu_tanh",
        windows="periodic",
    ),
    "phi3": Family("phi3", _PHI3, joined=True, windows="all"),
}
KNOWN = "strop reads Llama, Mistral, SmolLM, Qwen2, Qwen3, Gemma 3 and Phi-3"


def check_sizes(layers: int, heads: int, key_heads: int, head_size: int) -> None:
    limits.LAYERS.check(layers, "the number of layers")
    limits.HEAD_SIZE.check(head_size, "the size of a head")
    if heads % key_heads:
        raise ModelError(f"its {heads} heads cannot share {key_heads} heads of keys evenly")
