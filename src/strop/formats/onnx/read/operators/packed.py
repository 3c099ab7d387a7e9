"""DequantizePacked, for GGUF's layouts. Those that need a lattice's code book, IQ1 to IQ3, are refused.

Each function takes the bytes of the blocks, [blocks, bytes], and gives their elements.
"""

from collections.abc import Callable
from typing import TypeAlias

from strop.builder import GraphBuilder
from strop.errors import ModelError
from strop.formats.onnx.read.operators.creation import chosen_type
from strop.formats.onnx.read.registry import Node, operator
from strop.ir.graph import Value
from strop.ir.types import F16, F32, I8, I32, U8, U16, U32

_NONLINEAR_LEVELS = [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113]
_DOUBLED_FLOAT4 = [0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12]
# An unsigned float of 4 and 3 bits, halved to suit the doubled elements. What would be NaN is zero.
_HALVED_FLOAT8 = [(n & 7) / 1024 if n < 8 else (8 + (n & 7)) * 2.0 ** ((n >> 3) - 11) for n in range(128)] * 2
_HALVED_FLOAT8[127] = 0


def _half(b: GraphBuilder, blocks: Value, at: int) -> Value:
    low, high = b.split(b.cast(blocks[:, at : at + 2], U16), 2, 1)
    return b.cast(b.bitcast(low | high << 8, F16), F32)


def _single(b: GraphBuilder, blocks: Value) -> Value:
    return b.bitcast(b.sum(b.cast(blocks[:, :4], U32) << [0, 8, 16, 24], 1, keep=True), F32)


def _signed(b: GraphBuilder, stored: Value) -> Value:
    return b.cast(b.bitcast(stored, I8), F32)


def _fields(b: GraphBuilder, stored: Value, bits: int, run: int) -> Value:
    """Of each `run` bytes: the lowest `bits` of all of them, then the next `bits` of all of them, and so on."""
    runs = b.reshape(stored, [stored.shape[0], stored.shape[1] // run, 1, run])
    return b.flatten(runs >> [[shift] for shift in range(0, 8, bits)] & 2**bits - 1)


def _scaled(b: GraphBuilder, codes: Value, scales: Value, offsets: Value | None = None) -> Value:
    """Each scale, and each offset that is subtracted, serves an equal part of the block."""
    parts = b.reshape(b.cast(codes, F32), [*scales.shape, codes.shape[1] // scales.shape[1]]) * scales[..., None]
    return b.flatten(parts - offsets[..., None] if offsets else parts)


def _centred(b: GraphBuilder, codes: Value, zero: int) -> Value:
    return b.cast(codes, F32) - zero


def _looked_up(b: GraphBuilder, codes: Value, levels: list[int] | list[float]) -> Value:
    return b.gather(b.constant(levels, F32), b.cast(codes, I32))


def _nibbles(b: GraphBuilder, x: Value) -> Value:
    return _fields(b, x[:, -16:], 4, 16)


def _five_bits(b: GraphBuilder, x: Value) -> Value:
    return b.cast(_nibbles(b, x) | _fields(b, x[:, -20:-16], 1, 1) << 4, F32)


def _mxfp4(b: GraphBuilder, x: Value) -> Value:
    exponent = b.cast(x[:, :1], I32)
    bits = b.where(exponent < 2, b.tensor(0x200000, I32) << exponent, (exponent - 1) << 23)  # of 2^(exponent − 128)
    return _looked_up(b, _nibbles(b, x), _DOUBLED_FLOAT4) * b.bitcast(bits, F32)


def _nvfp4(b: GraphBuilder, x: Value) -> Value:
    return _scaled(
        b, _looked_up(b, _fields(b, x[:, 4:], 4, 8), _DOUBLED_FLOAT4), _looked_up(b, x[:, :4], _HALVED_FLOAT8)
    )


def _q2_k(b: GraphBuilder, x: Value) -> Value:
    scales, offsets = b.cast(x[:, :16] & 15, F32), b.cast(x[:, :16] >> 4, F32)
    return _scaled(b, _fields(b, x[:, 16:80], 2, 32), scales * _half(b, x, 80), offsets * _half(b, x, 82))


def _q3_k(b: GraphBuilder, x: Value) -> Value:
    codes = _fields(b, x[:, 32:96], 2, 32) | _fields(b, x[:, :32], 1, 32) << 2
    scales = _fields(b, x[:, 96:104], 4, 8) | _fields(b, x[:, 104:108], 2, 4) << 4
    return _scaled(b, _centred(b, codes, 4), _centred(b, scales, 32) * _half(b, x, 108))


def _with_six_bit_scales(b: GraphBuilder, x: Value, codes: Value) -> Value:
    """Twelve bytes hold eight scales and eight offsets. The last four of each are split over two bytes."""
    scales, offsets = (
        b.cast(b.concat([first & 63, x[:, 12:16] >> shift & 15 | first >> 6 << 4], 1), F32)
        for first, shift in ((x[:, 4:8], 0), (x[:, 8:12], 4))
    )
    return _scaled(b, codes, scales * _half(b, x, 0), offsets * _half(b, x, 2))


def _q5_k(b: GraphBuilder, x: Value) -> Value:
    return _with_six_bit_scales(b, x, _fields(b, x[:, 48:], 4, 32) | _fields(b, x[:, 16:48], 1, 32) << 4)


def _q6_k(b: GraphBuilder, x: Value) -> Value:
    codes = _fields(b, x[:, :128], 4, 64) | _fields(b, x[:, 128:192], 2, 32) << 4
    return _scaled(b, _centred(b, codes, 32), _signed(b, x[:, 192:208]) * _half(b, x, 208))


def _iq4_xs(b: GraphBuilder, x: Value) -> Value:
    scales = _centred(b, _fields(b, x[:, 4:8], 4, 1) | _fields(b, x[:, 2:4], 2, 1) << 4, 32)
    return _scaled(b, _looked_up(b, _fields(b, x[:, 8:], 4, 16), _NONLINEAR_LEVELS), scales * _half(b, x, 0))


def _tq1_0(b: GraphBuilder, x: Value) -> Value:
    """A byte is a fraction of 256 whose digits in base 3 are the elements."""
    runs = ((x[:, :32], 5), (x[:, 32:48], 5), (x[:, 48:52], 4))
    shifted = b.concat([run * 3**digit for run, digits in runs for digit in range(digits)], 1)
    return _centred(b, b.cast(shifted, I32) * 3 >> 8, 1) * _half(b, x, 52)


_Decode: TypeAlias = Callable[[GraphBuilder, Value], Value]

# The elements of a block, its bytes, and how to decode it.
_LAYOUTS: dict[str, tuple[int, int, _Decode]] = {
    "gguf:q4_0": (32, 18, lambda b, x: _centred(b, _nibbles(b, x), 8) * _half(b, x, 0)),
    "gguf:q4_1": (32, 20, lambda b, x: b.cast(_nibbles(b, x), F32) * _half(b, x, 0) + _half(b, x, 2)),
    "gguf:q5_0": (32, 22, lambda b, x: (_five_bits(b, x) - 16) * _half(b, x, 0)),
    "gguf:q5_1": (32, 24, lambda b, x: _five_bits(b, x) * _half(b, x, 0) + _half(b, x, 2)),
    "gguf:q8_0": (32, 34, lambda b, x: _signed(b, x[:, 2:]) * _half(b, x, 0)),
    "gguf:q8_1": (32, 36, lambda b, x: _signed(b, x[:, 4:]) * _half(b, x, 0)),
    "gguf:q2_k": (256, 84, _q2_k),
    "gguf:q3_k": (256, 110, _q3_k),
    "gguf:q4_k": (256, 144, lambda b, x: _with_six_bit_scales(b, x, _fields(b, x[:, 16:], 4, 32))),
    "gguf:q5_k": (256, 176, _q5_k),
    "gguf:q6_k": (256, 210, _q6_k),
    "gguf:q8_k": (256, 292, lambda b, x: _signed(b, x[:, 4:260]) * _single(b, x)),
    "gguf:iq4_nl": (32, 18, lambda b, x: _looked_up(b, _nibbles(b, x), _NONLINEAR_LEVELS) * _half(b, x, 0)),
    "gguf:iq4_xs": (256, 136, _iq4_xs),
    "gguf:tq1_0": (256, 54, _tq1_0),
    "gguf:tq2_0": (256, 66, lambda b, x: _centred(b, _fields(b, x[:, :64], 2, 32), 1) * _half(b, x, 64)),
    "gguf:mxfp4": (32, 17, _mxfp4),
    "gguf:nvfp4": (64, 36, _nvfp4),
    "gguf:q1_0": (128, 18, lambda b, x: _centred(b, _fields(b, x[:, 2:], 1, 1) * 2, 1) * _half(b, x, 0)),
    "gguf:q2_0": (64, 18, lambda b, x: _centred(b, _fields(b, x[:, 2:], 2, 1), 1) * _half(b, x, 0)),
}


@operator("DequantizePacked")
def dequantize_packed(b: GraphBuilder, node: Node, x: Value) -> Value:
    elements, size, decode = node.choice("format", None, _LAYOUTS)
    if x.dtype != U8:
        raise ModelError(f"packed weights must be uint8, got {x.dtype.name}")
    real = decode(b, b.reshape(x, [b.stated_size(node["shape"], F32, "the result") // elements, size]))
    return b.cast(b.reshape(real, node["shape"]), chosen_type(node, F32, "output_dtype"))
