"""What a kernel may know about a constant. Kernels never see the numbers, so layers of one shape share their code."""

import numpy as np

from strop.ir.graph import Value
from strop.ir.records import record
from strop.ir.types import F16, F32, I8, I32, U16, U32, Array, DType, Quantization, dtype_named, is_integer

_FEWEST_NARROWED = 1 << 14  # elements; smaller float weights stay in the cache, where widening them only costs time
_SAMPLE, _PIECE = 64, 1 << 14


@record
class Blocks:
    """The block format of quantized weights: how many neighbours along the shared axis have one scale."""

    size: int | None  # None for all of them
    scale_dtype: DType
    zero_point: int | None  # None if it varies
    zero_point_dtype: DType
    levels: tuple[float, ...] | None = None  # the code book, if there is one


@record
class Content:
    narrowest: DType  # a type that holds every element exactly
    bounds: tuple[int, int] | None = None
    blocks: Blocks | None = None


def of_indices(x: Value) -> Content:
    assert x.data is not None
    return Content(x.dtype, bounds=(int(x.data.min()), int(x.data.max())) if x.data.size else None)


def of_weights(x: Value) -> Content:
    assert x.data is not None
    if x.quantization:
        return Content(x.dtype, blocks=_blocks(x.quantization))
    return Content(x.dtype if x.dtype == F32 and x.data.size < _FEWEST_NARROWED else _narrowest(x.data))


def _blocks(q: Quantization) -> Blocks:
    low, high = int(q.zero_point.min()), int(q.zero_point.max())
    zero_point_dtype = np.result_type(np.min_scalar_type(low), np.min_scalar_type(high))
    scale_dtype = _narrowest(q.scale) if q.block else F32
    return Blocks(q.block, scale_dtype, low if low == high else None, zero_point_dtype, q.levels)


def _narrowest(data: Array) -> DType:
    """Files hold 16-bit weights that their readers widen, and so do the integer products."""
    if is_integer(data.dtype) and data.size:
        return I8 if data.min() >= -128 and data.max() <= 127 else data.dtype
    if data.dtype != F32:
        return data.dtype
    flat = data.ravel("K")
    parts = [flat[:_SAMPLE], *(flat[i : i + _PIECE] for i in range(0, flat.size, _PIECE))]  # most are told early
    if all(map(_fits_float16, parts)):
        return F16
    return F32 if any(np.bitwise_or.reduce(part.view(U32)) & 0xFFFF for part in parts) else dtype_named("bfloat16")


def narrowed(data: Array, dtype: DType) -> Array:
    """The constant in its `narrowest` type, or a wider one. Its own library is slow to convert to bfloat16."""
    if data.dtype == F32 and dtype == F16:
        return exact_halves(data)
    if data.dtype == F32 and dtype.kind == "V":
        return (data.view(U32) >> 16).astype(U16).view(dtype)
    return data.astype(dtype, copy=False)


def exact_halves(x: Array) -> Array:
    """For numbers that float16 holds exactly. NumPy's own conversion takes several times as long."""
    bits = x.view(I32)
    size = bits & 0x7FFFFFFF
    subnormal = (np.minimum(size.view(F32), 2.0**-14) * 2.0**24).astype(I32)
    size >>= 13
    size -= (127 - 15) << 10
    halves = np.maximum(size, subnormal, out=size)
    halves |= bits >> 16 & 0x8000
    result: Array = halves.astype(U16).view(F16)
    return result


def _fits_float16(part: Array) -> bool:
    """Eleven digits, no larger than the largest, and a multiple of the least. NumPy's own conversion is slow."""
    if np.bitwise_or.reduce(part.view(U32), initial=0) & 0x1FFF or not np.abs(part).max(initial=0) <= 65504:
        return False
    steps = part * np.float32(2**24)
    return bool((np.rint(steps) == steps).all())
