"""DequantizePacked, for the GGUF layouts with 32 elements to a block."""

from collections.abc import Callable

from strop.builder import GraphBuilder
from strop.errors import ModelError
from strop.formats.onnx.read.operators.creation import chosen_type
from strop.formats.onnx.read.registry import Node, operator
from strop.ir.graph import Value
from strop.ir.types import F16, F32, I8, I32, U8, U16

_BLOCK = 32
_NONLINEAR_LEVELS = [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113]
_DOUBLED_FLOAT4 = [0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12]


def _half(b: GraphBuilder, blocks: Value, at: int) -> Value:
    low, high = b.split(b.cast(blocks[:, at : at + 2], U16), 2, 1)
    return b.cast(b.bitcast(low | high << 8, F16), F32)


def _nibbles(b: GraphBuilder, blocks: Value) -> Value:
    """Of the last 16 bytes: all the low halves, then all the high ones."""
    return b.concat([blocks[:, -16:] & 15, blocks[:, -16:] >> 4], 1)


def _five_bits(b: GraphBuilder, blocks: Value) -> Value:
    fifth = b.reshape((blocks[:, -20:-16, None] >> list(range(8))) & 1, [blocks.shape[0], _BLOCK])
    return b.cast(_nibbles(b, blocks) | fifth << 4, F32)


def _looked_up(b: GraphBuilder, blocks: Value, levels: list[int]) -> Value:
    return b.gather(b.constant(levels, F32), b.cast(_nibbles(b, blocks), I32))


def _bytes(b: GraphBuilder, blocks: Value) -> Value:
    return b.cast(b.bitcast(blocks[:, -_BLOCK:], I8), F32) * _half(b, blocks, 0)


def _microscaled(b: GraphBuilder, blocks: Value) -> Value:
    exponent = b.cast(blocks[:, :1], I32)
    bits = b.where(exponent < 2, b.tensor(0x200000, I32) << exponent, (exponent - 1) << 23)  # of 2^(exponent − 128)
    return _looked_up(b, blocks, _DOUBLED_FLOAT4) * b.bitcast(bits, F32)


# The bytes of a block, and its elements.
_LAYOUTS: dict[str, tuple[int, Callable[[GraphBuilder, Value], Value]]] = {
    "gguf:q4_0": (18, lambda b, x: (b.cast(_nibbles(b, x), F32) - 8) * _half(b, x, 0)),
    "gguf:q4_1": (20, lambda b, x: b.cast(_nibbles(b, x), F32) * _half(b, x, 0) + _half(b, x, 2)),
    "gguf:q5_0": (22, lambda b, x: (_five_bits(b, x) - 16) * _half(b, x, 0)),
    "gguf:q5_1": (24, lambda b, x: _five_bits(b, x) * _half(b, x, 0) + _half(b, x, 2)),
    "gguf:q8_0": (34, _bytes),
    "gguf:q8_1": (36, _bytes),
    "gguf:iq4_nl": (18, lambda b, x: _looked_up(b, x, _NONLINEAR_LEVELS) * _half(b, x, 0)),
    "gguf:mxfp4": (17, _microscaled),
}


@operator("DequantizePacked")
def dequantize_packed(b: GraphBuilder, node: Node, x: Value) -> Value:
    size, decode = node.choice("format", None, _LAYOUTS)
    if x.dtype != U8:
        raise ModelError(f"packed weights must be uint8, got {x.dtype.name}")
    real = decode(b, b.reshape(x, [b.stated_size(node["shape"], F32, "the result") // _BLOCK, size]))
    return b.cast(b.reshape(real, node["shape"]), chosen_type(node, F32, "output_dtype"))
