"""FakeQuantize and compressed weights: as quantized types where they fit, and as arithmetic where they do not."""

from collections.abc import Sequence

import numpy as np

from strop.builder import GraphBuilder
from strop.errors import ModelError
from strop.formats.openvino.read.known import DECOMPRESS
from strop.formats.openvino.read.registry import Node, operator
from strop.ir.dims import product
from strop.ir.graph import Value
from strop.ir.types import F16, F32, F64, I8, U8, Array, DType, Quantization, integer_range, is_float, is_integer
from strop.ops.elementwise import Cast
from strop.ops.quantized import Dequantize, Reinterpret


def _packed(b: GraphBuilder, stored: Array, scale: Array, zero: Array) -> Value | None:
    """(stored − zero) × scale as a quantized constant, if the parameters go by tensor, by axis or by block."""
    shape, rank = stored.shape, stored.ndim
    whole = (zero == np.rint(zero)).all() and (np.abs(zero) < 1 << 16).all()
    if not whole or not stored.size or b.broadcast_shape(shape, scale.shape, zero.shape) != shape:
        return None
    scale, zero, _ = np.broadcast_arrays(scale, zero, np.empty((1,) * rank))
    varying = [axis for axis, size in enumerate(scale.shape) if size != 1]
    if len(varying) < 2:
        merged, q = shape, Quantization.of(scale.ravel(), zero.ravel(), *varying)
    elif rank == 3 and varying in ([0, 1], [0, 2]):  # [rows, blocks, block] or [blocks, block, columns]
        within = 3 - varying[1]
        merged = (*shape[: within - 1], -1, *shape[within + 1 :])
        q = Quantization.of(scale.squeeze(within), zero.squeeze(within), within - 1, shape[within])
    elif varying == [0, 1]:  # the groups and the channels of a convolution
        merged, q = (-1, *shape[2:]), Quantization.of(scale.ravel(), zero.ravel(), 0)
    else:
        return None
    return b.reshape(b.dequantize(b.constant(stored.reshape(merged), quantization=q)), shape)


def _finite(*arrays: Array) -> bool:
    return all(np.isfinite(array).all() for array in arrays)


@operator(DECOMPRESS)
def decompress(b: GraphBuilder, n: Node, stored: Value, scale: Value, zero: Value | None = None) -> Value:
    zero = zero or b.constant(0.0)
    if not is_float(scale.dtype) or not is_float(zero.dtype):
        raise ModelError(f"its scale and zero point must be floats, got {scale.type} and {zero.type}")
    if scale.data is not None and zero.data is not None and is_integer(stored.dtype) and _finite(scale.data, zero.data):
        if stored.data is not None:
            if found := _packed(b, stored.data, scale.data, zero.data):
                return found
        elif scale.size == zero.size == 1 and max(scale.rank, zero.rank) <= stored.rank and zero.data % 1 == 0:
            source = stored.operands[0] if isinstance(stored.op, Reinterpret) else stored
            return b.dequantize(b.reinterpret(source, Quantization.of(scale.data, zero.data)))
    return (b.cast(stored, F32) - zero) * scale


def stored_as(b: GraphBuilder, x: Value, dtype: DType) -> Value | None:
    """x as plain integers, if it is only the real value of such."""
    match x:
        case Value(op=Dequantize(q), operands=[stored]) if stored.dtype == dtype and q == Quantization.of(1):
            return b.reinterpret(stored, None)
    return None


def _grid(low: Array, high: Array, levels: int) -> tuple[Array, Array] | None:
    """The step between levels, and the level that stands for zero. None if zero lies between two."""
    halves = all((x.astype(F16) == x).all() for x in (np.clip(low, -6e4, 6e4), np.clip(high, -6e4, 6e4)))
    low, high = np.broadcast_arrays(low.astype(F64), high.astype(F64))
    if not (np.isfinite(low) & np.isfinite(high) & ((low < high) | ((low == 0) & (high == 0)))).all():
        return None
    span = np.where(high > low, high - low, 1)
    zero = np.where(high > low, -low / span * (levels - 1), levels // 2)
    # Rounding the two bounds to the file's precision can have moved zero this far.
    slack = (levels - 1) * np.abs(low * high) / span**2 * (2.0**-10 if halves else 2.0**-20)
    if (np.abs(zero - np.rint(zero)) > np.minimum(slack, 1 / 16) + 1e-4).any() or (np.abs(zero) > levels).any():
        return None
    return (high - low) / (levels - 1), np.rint(zero)


def _level(b: GraphBuilder, x: Value, low: Value, high: Value, levels: int) -> Value:
    """Which of the levels each element rounds to, as a float."""
    level = b.map("round", (x - low) / (high - low) * (levels - 1))
    if low.data is not None and high.data is not None and (low.data < high.data).all():
        return b.clip(level, 0, levels - 1)
    return b.where(x <= b.map("min", low, high), 0, b.where(x > b.map("max", low, high), levels - 1, level))


def _as_weights(
    b: GraphBuilder, x: Value, bounds: Sequence[Value], levels: int, grid: tuple[Array, Array]
) -> Value | None:
    level = _level(b, x, bounds[0], bounds[1], levels).data
    return None if level is None else _packed(b, (level - levels // 2).astype(I8), grid[0], grid[1] - levels // 2)


def _as_activations(
    b: GraphBuilder, x: Value, low: Array, high: Array, levels: int, scale: Array, zero: Array
) -> Value:
    """`scale` and `zero` are the output's. Those of each channel follow the integers as a factor and a term."""
    if scale.shape != ():
        common = np.asarray(zero.flat[0])
        steps = _as_activations(b, x, low, high, levels, np.ones(()), common)
        return (steps if (zero == common).all() else steps + (common - zero).astype(F32)) * scale.astype(F32)
    unsigned = (scale == 1 and zero == 0) or (isinstance(x.op, Cast) and x.operands[0].dtype == U8)
    dtype, first = (U8, 0) if unsigned else (I8, -(levels // 2))
    if (first, first + levels - 1) != integer_range(dtype):
        x = b.clip(x, low, high)
    if (grid := _grid(low, high, levels)) and grid[0].size == 1:
        q = Quantization.of(grid[0], grid[1] + first)
    elif grid and (grid[1] == grid[1].flat[0]).all():
        x, q = x * (1 / grid[0]).astype(F32), Quantization.of(1, grid[1].flat[0] + first)
    else:
        factor = (levels - 1) / (high.astype(F64) - low)
        x, q = x * factor.astype(F32) + (-low * factor).astype(F32), Quantization.of(1, first)
    if isinstance(x.op, Cast) and x.operands[0].dtype == dtype and q == Quantization.of(1):
        stored = x.operands[0]
    else:
        stored = b.quantize(x, dtype, q)
    return b.dequantize(b.reinterpret(stored, Quantization.of(scale, zero + first)))


def _plainest(b: GraphBuilder, bound: Value, x: Value) -> Value:
    """A bound that is the same for every channel, as a scalar."""
    if bound.data is None or not bound.data.size or b.broadcast_shape(bound.shape, x.shape) != x.shape:
        return bound
    return b.constant(bound.data.flat[0]) if (bound.data == bound.data.flat[0]).all() else bound


@operator("FakeQuantize")
def fake_quantize(
    b: GraphBuilder, n: Node, x: Value, low: Value, high: Value, out_low: Value, out_high: Value
) -> Value:
    levels, x = n.integer("levels", least=2), _expanded_constant(b, x)
    low, high, out_low, out_high = bounds = [_plainest(b, v, x) for v in (low, high, out_low, out_high)]
    arrays = [bound.data for bound in bounds if bound.data is not None]
    plain = len(arrays) == 4 and all(v.dtype == F32 for v in (x, *bounds)) and _finite(*arrays)
    # Bounds that vary along different axes would be expanded to compare them.
    plain &= product(b.broadcast_shape(*(bound.shape for bound in bounds))) in (bound.size for bound in bounds)
    if plain and levels <= 256 and (grid := _grid(arrays[2], arrays[3], levels)):
        if x.data is not None:
            if found := _as_weights(b, x, bounds, levels, grid):
                return found
        elif (grid[0] > 0).all() and (arrays[0] < arrays[1]).all():
            return _as_activations(b, x, arrays[0], arrays[1], levels, *grid)
    return _level(b, x, low, high, levels) * ((out_high - out_low) / (levels - 1)) + out_low


def _expanded_constant(b: GraphBuilder, x: Value) -> Value:
    """Weights that are stored compressed and then quantized again."""
    match x:
        case Value(op=Dequantize(q), operands=[Value(data=np.ndarray() as stored)]):
            return b.constant(q.dequantize(stored))
    return x


@operator("FakeConvert")
def fake_convert(b: GraphBuilder, n: Node, x: Value, scale: Value, shift: Value | None = None) -> Value:
    shift = shift or b.tensor(0, x.dtype)
    rounded = b.cast(b.saturating_cast(x * scale - shift, n.element_type("destination_type")), x.dtype)
    return (rounded + shift) / scale
