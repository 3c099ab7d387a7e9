"""Block formats, each as one row of a table. A kernel sees only the description, and never the file's layout.

A weight is scale × sub-scale × (level − zero) − minimum × sub-minimum.
Its level is its code, or a table's entry for that.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from strop.ir.records import record
from strop.ir.types import F16, F32, I8, U8, U64, Array, DType

GROUP = 32  # activations that share one scale. Every block is a whole number of groups


class Fields(NamedTuple):
    """Each has a row for each block."""

    codes: Array
    scale: Array
    minimum: Array | None = None
    sub_scales: Array | None = None
    sub_minima: Array | None = None


@record
class BlockFormat:
    elements: int  # in a block
    bytes: int
    bits: int  # of a code
    zero: int
    fields: Callable[[Array], Fields]  # from the bytes of each block
    has_minimum: bool = False
    has_sub_scales: bool = False
    sub_block: int = GROUP  # elements with one sub-scale
    levels: tuple[int, ...] = ()
    scale_dtype: DType = F16  # of the minimum too

    def columns(self, row_bytes: int) -> int:
        return row_bytes // self.bytes * self.elements

    def dequantize(self, data: Array) -> Array:
        """From the bytes of each row."""
        x = self.fields(data.reshape(-1, self.bytes))
        levels = np.array(self.levels)[x.codes] if self.levels else x.codes
        steps = (levels.astype(F32) - self.zero).reshape(-1, self.elements // self.sub_block, self.sub_block)
        real = steps * _scaled(x.scale, x.sub_scales)
        if x.minimum is not None:
            real -= _scaled(x.minimum, x.sub_minima)
        result: Array = real.reshape(*data.shape[:-1], self.columns(data.shape[-1]))
        return result


def _scaled(factor: Array, steps: Array | None) -> Array:
    return (factor.astype(F32) * (1 if steps is None else steps))[..., None]


def _half(x: Array, at: int) -> Array:
    return np.ascontiguousarray(x[:, at : at + 2]).view(F16)


def _split(x: Array, bits: int, run: int) -> Array:
    """The fields of these bytes. A run of bytes gives all its lowest fields, then all its next ones, and so on."""
    runs = x.reshape(len(x), x.shape[1] // run, run)
    if run % 8:
        fields = np.stack([runs >> shift & (1 << bits) - 1 for shift in range(0, 8, bits)], 2)
    else:  # eight bytes at a time, and each run moved as one element
        words, mask = np.ascontiguousarray(runs).view(U64), 0x0101010101010101 * ((1 << bits) - 1)
        fields = np.stack([(words >> shift & mask).view(f"V{run}") for shift in range(0, 8, bits)], 2).view(U8)
    return fields.reshape(len(x), x.shape[1] * 8 // bits)


def _six_bit_pairs(x: Array) -> tuple[Array, Array]:
    """Eight sub-scales and eight sub-minima, from twelve bytes."""
    scales, minima, rest = x[:, :4], x[:, 4:8], x[:, 8:]
    return (
        np.hstack([scales & 63, rest & 15 | scales >> 6 << 4]).view(I8),
        np.hstack([minima & 63, rest >> 4 | minima >> 6 << 4]).view(I8),
    )


def _q4_0(x: Array) -> Fields:
    return Fields(_split(x[:, 2:], 4, 16), _half(x, 0))


def _q4_1(x: Array) -> Fields:
    return Fields(_split(x[:, 4:], 4, 16), _half(x, 0), -_half(x, 2))


def _q5_0(x: Array) -> Fields:
    return Fields(_split(x[:, 6:], 4, 16) | np.unpackbits(x[:, 2:6], 1, bitorder="little") * 16, _half(x, 0))


def _q5_1(x: Array) -> Fields:
    return Fields(_q5_0(x[:, 2:]).codes, _half(x, 0), -_half(x, 2))


def _q8_0(x: Array) -> Fields:
    return Fields(x[:, 2:] ^ 128, _half(x, 0))


def _q2_k(x: Array) -> Fields:
    pairs = x[:, :16]
    return Fields(_split(x[:, 16:80], 2, 32), _half(x, 80), _half(x, 82), (pairs & 15).view(I8), (pairs >> 4).view(I8))


def _q3_k(x: Array) -> Fields:
    scales = _split(x[:, 96:104], 4, 8) | _split(x[:, 104:108], 2, 4) * 16
    codes = _split(x[:, 32:96], 2, 32) | _split(x[:, :32], 1, 32) * 4
    return Fields(codes, _half(x, 108), sub_scales=scales.view(I8) - 32)


def _q4_k(x: Array) -> Fields:
    return Fields(_split(x[:, 16:], 4, 32), _half(x, 0), _half(x, 2), *_six_bit_pairs(x[:, 4:16]))


def _q5_k(x: Array) -> Fields:
    codes = _split(x[:, 48:], 4, 32) | _split(x[:, 16:48], 1, 32) * 16
    return Fields(codes, _half(x, 0), _half(x, 2), *_six_bit_pairs(x[:, 4:16]))


def _q6_k(x: Array) -> Fields:
    codes = _split(x[:, :128], 4, 64) | _split(x[:, 128:192], 2, 32) * 16
    return Fields(codes, _half(x, 208), sub_scales=x[:, 192:208].view(I8))


def _iq4_xs(x: Array) -> Fields:
    scales = _split(x[:, 4:8], 4, 1) | _split(x[:, 2:4], 2, 1) * 16
    return Fields(_split(x[:, 8:], 4, 16), _half(x, 0), sub_scales=scales.view(I8) - 32)


_UNEVEN = tuple(128 + n for n in (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113))

BLOCK_FORMATS = {  # GGUF's
    "Q4_0": BlockFormat(32, 18, 4, 8, _q4_0),
    "Q4_1": BlockFormat(32, 20, 4, 0, _q4_1, has_minimum=True),
    "Q5_0": BlockFormat(32, 22, 5, 16, _q5_0),
    "Q5_1": BlockFormat(32, 24, 5, 0, _q5_1, has_minimum=True),
    "Q8_0": BlockFormat(32, 34, 8, 128, _q8_0),
    "Q2_K": BlockFormat(256, 84, 2, 0, _q2_k, has_minimum=True, has_sub_scales=True, sub_block=16),
    "Q3_K": BlockFormat(256, 110, 3, 4, _q3_k, has_sub_scales=True, sub_block=16),
    "Q4_K": BlockFormat(256, 144, 4, 0, _q4_k, has_minimum=True, has_sub_scales=True),
    "Q5_K": BlockFormat(256, 176, 5, 0, _q5_k, has_minimum=True, has_sub_scales=True),
    "Q6_K": BlockFormat(256, 210, 6, 32, _q6_k, has_sub_scales=True, sub_block=16),
    "IQ4_NL": BlockFormat(32, 18, 4, 128, _q4_0, levels=_UNEVEN),
    "IQ4_XS": BlockFormat(256, 136, 4, 128, _iq4_xs, has_sub_scales=True, levels=_UNEVEN),
}


def _n_bits(bits: int, elements: int, scale_dtype: DType) -> BlockFormat:
    """A scale, and then codes as ONNX Runtime's MatMulNBits packs them."""
    width = scale_dtype.itemsize

    def fields(x: Array) -> Fields:
        codes = x[:, width:]
        if bits == 4:  # each byte becomes two
            pairs = codes.astype("<u2")
            codes = ((pairs | pairs << 4) & 0x0F0F).view(U8)
        return Fields(np.ascontiguousarray(codes), np.ascontiguousarray(x[:, :width]).view(scale_dtype))

    return BlockFormat(elements, width + elements * bits // 8, bits, 1 << bits - 1, fields, scale_dtype=scale_dtype)


def _n_bits_name(bits: int, elements: int, scale_dtype: DType) -> str:
    return f"{bits} bits in blocks of {elements}, {scale_dtype}"


def n_bits_matrix(codes: Array, scales: Array, bits: int) -> tuple[str, Array]:
    """The format and the bytes of a matrix, from packed codes [rows, blocks, bytes] and scales [rows, blocks].

    A block must be a whole number of groups. Scales take 16 bits if that loses nothing.
    """
    given = codes.shape[2] * 8 // bits
    elements = max(size for size in N_BITS_BLOCKS if given % size == 0)
    with np.errstate(over="ignore"):
        halves = scales.astype(F16)
    scales = halves if (halves == scales).all() else scales.astype(F32)
    repeated = np.repeat(scales.reshape(-1, 1), given // elements, 0)
    data = np.hstack([repeated.view(U8), codes.reshape(len(repeated), -1)])
    return _n_bits_name(bits, elements, scales.dtype), data.reshape(len(codes), -1)


N_BITS_BLOCKS = (32, 64, 128, 256)
N_BITS_FORMATS = {
    _n_bits_name(bits, elements, dtype): _n_bits(bits, elements, dtype)
    for bits in (4, 8)
    for elements in N_BITS_BLOCKS
    for dtype in (F16, F32)
}
ALL_FORMATS = BLOCK_FORMATS | N_BITS_FORMATS
