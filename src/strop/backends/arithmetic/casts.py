"""The conversions of `ops.elementwise.Cast`, on vectors."""

from strop.backends.arithmetic import narrow
from strop.backends.arithmetic.floats import absolute, bits, clamp, is_nan
from strop.backends.arithmetic.vectors import V
from strop.ir.types import (
    BOOL,
    F32,
    F64,
    I32,
    DType,
    float_info,
    integer_range,
    is_float,
    is_integer,
    working_type,
)


def cast(x: V, dtype: DType, saturate: bool = False) -> V:
    """x converted to `dtype`. A V of a narrow type holds its bits, as they lie in memory."""
    if x.dtype == dtype and not saturate:
        return x
    if dtype == BOOL and is_float(x.dtype) and not x.is_float:  # its least numbers may be subnormal in float32
        return (bits(_promoted(x, F32)) << 1).differs(0)
    x = _promoted(x, F64 if dtype == F64 else F32)
    if is_integer(dtype):
        wide = working_type(dtype)
        x = _truncated(x, wide) if x.is_float else x.to(wide)
        return x if wide == dtype else (x & (1 << _width(dtype)) - 1).bitcast(dtype)
    if dtype == BOOL:
        return x.to(BOOL)
    if dtype not in (F32, F64):
        return narrow.encode(x if x.is_float else x.to(F32), dtype, saturate)
    if saturate:  # by selection, as a minimum would flush what came from a narrow type
        x, largest = x.to(dtype), float(float_info(dtype).max)
        return (absolute(x) > largest).select(clamp(x, -largest, largest), x)
    return x.to(dtype)


def _width(dtype: DType) -> int:
    low, high = integer_range(dtype)
    return (high - low).bit_length()


def _promoted(x: V, real: DType) -> V:
    """x in a type that has arithmetic: `real`, if it is a narrow float."""
    wide = working_type(x.dtype)
    if wide == x.dtype:
        return x
    if is_float(wide):
        return narrow.decode(x, real)
    spare = 8 - _width(x.dtype)
    return x.bitcast(wide) << spare >> spare


def _truncated(x: V, dtype: DType) -> V:
    """A float as an integer, rounded toward zero and saturated. NaN gives 0."""
    low, high = integer_range(dtype)
    x = is_nan(x).select(0, x)
    if int(x.dtype.type(high)) == high:
        return clamp(x, low, high).to(I32 if dtype.itemsize < 4 else dtype).to(dtype)
    return (x >= high + 1).select(high, x.maximum(low).to(dtype))
