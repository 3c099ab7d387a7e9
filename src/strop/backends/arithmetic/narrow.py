"""Floats narrower than float32, to and from their bits. No step needs a subnormal: some kernels flush them."""

import functools
import math
from dataclasses import dataclass

import numpy as np

from strop.backends.arithmetic.floats import BIAS, BITS_TYPE, MANTISSA, bits, is_nan
from strop.backends.arithmetic.vectors import V
from strop.ir.types import F16, F32, F64, I32, DType, float_info


@dataclass(frozen=True)
class _Format:
    """The formats differ mostly in where they keep special values, so those codes are asked of NumPy."""

    mantissa: int
    least_exponent: int  # of a normal number
    sign: int  # the bit, or 0
    largest: int  # the code of the largest finite number
    overflow: int  # what +∞ becomes: itself, NaN or `largest`
    nan: int  # what a positive NaN becomes
    has_infinity: bool
    has_negative_zero: bool
    has_zero: bool

    @property
    def bias(self) -> int:
        return self.has_zero - self.least_exponent


@functools.cache
def _format(dtype: DType) -> _Format:
    info = float_info(dtype)
    with np.errstate(all="ignore"):
        probes = np.array([info.max, math.inf, math.nan, -0.0], F32).astype(dtype)
    largest, overflow, nan, negative_zero = probes.view(f"u{dtype.itemsize}").tolist()
    _, real_overflow, _, real_zero = probes.astype(F32).tolist()
    return _Format(
        mantissa=info.nmant,
        least_exponent=info.minexp,
        sign=1 << (info.bits - 1) if info.min < 0 else 0,
        largest=largest,
        overflow=overflow,
        nan=nan,
        has_infinity=real_overflow == math.inf,
        has_negative_zero=negative_zero != 0,
        has_zero=real_zero == 0,
    )


def _unsigned(dtype: DType) -> DType:
    return np.dtype(f"u{dtype.itemsize}")


def decode(x: V, dtype: DType) -> V:
    """A narrow float, or a float32 that may be denormal, exactly as a wider one."""
    if x.dtype == F16 and x.f.target.converts_half:
        return x.converted_half().to(dtype)
    form, code = _format(x.dtype), x.bitcast(_unsigned(x.dtype)).to(BITS_TYPE[dtype])
    shift, rebias = MANTISSA[dtype] - form.mantissa, BIAS[dtype] - form.bias
    if form.has_infinity and not rebias:  # bfloat16 is the upper half
        return (code << shift).bitcast(dtype)
    size = code & form.sign - 1
    value = ((size << shift) + (rebias << MANTISSA[dtype])).bitcast(dtype)
    if form.has_zero:
        subnormal = size.to(I32).to(dtype) * 2.0 ** (form.least_exponent - form.mantissa)
        value = (size < 1 << form.mantissa).select(subnormal, value)
    else:
        value = size.equals(0).select(2.0**form.least_exponent, value)
    if form.overflow != form.largest:
        value = (size > form.largest if form.has_negative_zero else code.equals(form.nan)).select(math.nan, value)
    if form.has_infinity:
        value = size.equals(form.overflow).select(math.inf, value)
    if form.sign:
        value = (bits(value) | (code & form.sign) << (8 * dtype.itemsize - form.sign.bit_length())).bitcast(dtype)
    return value


def _rounded_code(size: V, wide: DType, form: _Format) -> V:
    """The code nearest to the bits of a positive float, as if the format had no largest number."""
    shift, rebias = MANTISSA[wide] - form.mantissa, (BIAS[wide] - form.bias) << MANTISSA[wide]
    if not form.has_zero:  # powers of two: ties go up, and the least is halfway through float32's denormals
        return (size < 3 << (shift - 2)).select(0, (size + (1 << (shift - 1))) >> shift)
    code = (size + ((1 << (shift - 1)) - 1 - rebias) + (size >> shift & 1)) >> shift
    if not rebias:
        return code
    # In a sum with this number, the last digit is worth the format's smallest step.
    rounder = size.f.constant(2.0 ** (form.least_exponent + shift), wide)
    subnormal = bits(size.bitcast(wide) + rounder) - bits(rounder)
    return (size < rebias + (1 << MANTISSA[wide])).select(subnormal, code)


def encode(x: V, dtype: DType, saturate: bool) -> V:
    """float32 as a narrow float, or float64 as a float32 that may be denormal. Rounds to nearest even."""
    form = _format(dtype)
    if x.dtype == F64 and dtype != F32:
        return encode(encode(x, F32, False) if form.bias == BIAS[F32] else x.to(F32), dtype, saturate)
    if dtype == F16 and x.f.target.converts_half and not saturate:
        return x.converted_half()
    top = 8 * x.dtype.itemsize - 1
    size, sign = bits(x) & (1 << top) - 1, bits(x) >> top & form.sign
    code = _rounded_code(size, x.dtype, form).minimum(form.largest if saturate else form.overflow)
    if not form.has_negative_zero:
        sign = code.equals(0).select(0, sign)
    code = is_nan(x).select(form.nan, code)
    # Where there is no NaN, it becomes the zero of the other sign.
    code = code ^ sign if form.overflow == form.largest else code | sign
    if not form.has_zero:
        code = (bits(x) <= 0).select(form.nan, code)
    return code.to(_unsigned(dtype)).bitcast(dtype)
