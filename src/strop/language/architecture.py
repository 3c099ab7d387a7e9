"""A decoder-only transformer, described alike for every family and file format."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal, TypeAlias

from strop.errors import InputError
from strop.ir.types import Array


@dataclass(frozen=True)
class Rotary:
    """Pair i of a head turns by position × frequencies[i]. Its cosine and sine are multiplied by `magnitude`."""

    frequencies: tuple[float, ...]  # with any scaling applied; features beyond these pairs do not turn
    magnitude: float = 1.0
    interleaved: bool = False  # whether a pair is two neighbours, and not one from each half


@dataclass(frozen=True)
class Layer:
    rotary: Rotary
    window: int | None = None  # how many tokens a token sees, with itself


@dataclass(frozen=True)
class Architecture:
    family: str
    layers: tuple[Layer, ...]
    vocabulary: int
    width: int
    hidden_width: int
    heads: int
    key_heads: int
    head_size: int
    context: int  # the most tokens of one sequence
    epsilon: float
    attention_scale: float
    embedding_scale: float = 1.0
    activation: Literal["silu", "gelu_tanh"] = "silu"


@dataclass(frozen=True)
class Blocks:
    """A matrix in one of the formats of `ops/blocks.py`. `data` has the bytes of each row."""

    format: str
    data: Array


# By name. A matrix has a row for each output, and is float32, float16, bfloat16 or Blocks. A norm's vector is its whole
# gain. The names in brackets may be absent, and the decoder then does without them:
#   embedding, norm, [output]
#   and after "0.", "1." and so on:
#   attention_norm, q, k, v, [q_bias, k_bias, v_bias], [q_norm, k_norm], o, [o_bias], [post_attention_norm],
#   feed_forward_norm, gate, up, down, [gate_bias, up_bias, down_bias], [post_feed_forward_norm]
Weights: TypeAlias = Mapping[str, Array | Blocks]


def format_named(quantize: object) -> str | None:
    """The block format that a user's `quantize=` asks for, in any case."""
    formats = ("Q8_0", "Q4_0")
    if quantize is None:
        return None
    if (name := str(quantize).upper()) not in formats:
        raise InputError(f"quantize must be {' or '.join(map(repr, formats))}, got {quantize!r}")
    return name
