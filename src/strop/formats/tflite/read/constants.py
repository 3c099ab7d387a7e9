"""Decodes what a tensor stores: its elements, packed, sparse or plain, and its quantization."""

import math
from collections.abc import Sequence

import numpy as np

from strop.builder import GraphBuilder
from strop.errors import ModelError, UnsupportedError
from strop.formats.tflite.read.model import Blockwise, Level, Sparsity, Tensor
from strop.ir.types import (
    F16,
    I8,
    I32,
    I64,
    OBJECT,
    U8,
    Array,
    Quantization,
    dtype_named,
    integer_range,
    is_float,
    is_integer,
)

_PACKED_BITS = {"INT4": 4, "UINT4": 4, "INT2": 2}
_GGML_BLOCK = 32
_GGML_BYTES = {"GGML_Q4_0": 18, "GGML_Q8_0": 34}


def decode(b: GraphBuilder, tensor: Tensor, siblings: Sequence[Tensor]) -> tuple[Array, Quantization | None]:
    """A constant's elements, as a view of the file wherever they are stored plainly."""
    if tensor.type in _GGML_BYTES:
        return _ggml(b, tensor)
    array, q = _elements(b, tensor), tensor.quantization
    if isinstance(q, Blockwise) and is_integer(tensor.dtype):
        return array, _blockwise(b, tensor, q, siblings)
    return array, quantization(tensor)


def quantization(tensor: Tensor) -> Quantization | None:
    q, rank = tensor.quantization, len(tensor.shape)
    if q is None or not is_integer(tensor.dtype):
        return None
    if isinstance(q, Blockwise):
        raise UnsupportedError(f"tensor {tensor.name!r} is quantized in blocks, as only constants can be")
    zero_point = q.zero_point if q.zero_point.size == q.scale.size else q.zero_point[:1].sum()
    low, high = integer_range(tensor.dtype if tensor.dtype.itemsize < 4 else I32)
    if not (low <= zero_point.min() <= zero_point.max() <= high):
        raise ModelError(f"tensor {tensor.name!r} has a zero point that is not {tensor.dtype.name}")
    return Quantization.of(q.scale, zero_point, q.axis if rank > 1 else 0)  # converters leave a filter's axis on biases


def _blockwise(b: GraphBuilder, tensor: Tensor, q: Blockwise, siblings: Sequence[Tensor]) -> Quantization:
    if not (tensor.shape and q.size > 0 and 0 <= q.scales < len(siblings) and q.zero_points < len(siblings)):
        raise ModelError("its blockwise quantization is damaged")
    shape = (*tensor.shape[:-1], -(-tensor.shape[-1] // q.size))
    scale, zero_point = (
        _elements(b, siblings[i]) if i >= 0 else np.zeros(shape, I8) for i in (q.scales, q.zero_points)
    )
    if not (
        scale.size == zero_point.size == math.prod(shape) and is_float(scale.dtype) and is_integer(zero_point.dtype)
    ):
        raise ModelError(f"its blocks need {math.prod(shape)} real scales and whole zero points")
    b.afford(8 * scale.size, "its scales")
    return Quantization.of(scale.reshape(shape), zero_point.reshape(shape), len(shape) - 1, q.size)


def _bytes(tensor: Tensor, count: int) -> Array:
    data = np.empty(0, U8) if tensor.data is None else tensor.data
    if not 0 <= count <= data.size:
        raise ModelError(f"{tensor.type}{list(tensor.shape)} needs {count} bytes, and its buffer has {data.size}")
    return data[:count]


def _elements(b: GraphBuilder, tensor: Tensor) -> Array:
    count = b.stated_size(tensor.shape, tensor.dtype, "it")
    return _dense(b, tensor, tensor.sparsity) if tensor.sparsity else _flat(b, tensor, count).reshape(tensor.shape)


def _flat(b: GraphBuilder, tensor: Tensor, count: int) -> Array:
    """What is copied is paid for, since any number of tensors may share one buffer."""
    if tensor.type == "STRING":
        return _strings(b, tensor, count)
    if tensor.type == "BOOL":
        b.afford((stored := _bytes(tensor, count)).size, "its elements")
        return np.asarray(stored != 0)
    if bits := _PACKED_BITS.get(tensor.type):
        packed = _bytes(tensor, -(-count * bits // 8))
        b.afford(count, "its elements")
        fields = (packed[:, None] >> np.arange(0, 8, bits, dtype=U8)) & (2**bits - 1)
        return np.ravel(fields)[:count].view(tensor.dtype)  # ml_dtypes keeps these in a byte's low bits
    return _bytes(tensor, count * tensor.dtype.itemsize).view(tensor.dtype)


def _strings(b: GraphBuilder, tensor: Tensor, count: int) -> Array:
    """A count, the offset of each string and of the end, then the text."""
    if not count:
        return np.empty(0, OBJECT)
    offsets = _bytes(tensor, 4 * (count + 2)).view(I32)[1:].tolist()
    if offsets[0] < 0 or sorted(offsets) != offsets:
        raise ModelError("the offsets of its strings are out of order")
    text = _bytes(tensor, offsets[-1]).tobytes()
    b.afford(len(text) + 64 * count, "its strings")
    return np.array([text[offsets[i] : offsets[i + 1]].decode(errors="surrogateescape") for i in range(count)], OBJECT)


def _dense(b: GraphBuilder, tensor: Tensor, sparsity: Sparsity) -> Array:
    """Walks the levels, keeping the coordinates of every path so far. Axes past the rank index inside blocks."""
    rank, depth, blocked = len(tensor.shape), len(sparsity.levels), sparsity.blocked_axes
    fits = sorted(sparsity.order) == [*range(depth)] and depth == rank + len(blocked) <= 2 * rank
    if not (rank and fits and all(0 <= axis < rank for axis in blocked)):
        raise ModelError("its sparse levels do not suit its shape")
    paths = np.zeros((1, 0), I64)
    for level in sparsity.levels:
        paths = _extended(b, paths, level)
    coordinates = paths[:, np.argsort(sparsity.order)]
    for inner, axis in enumerate(blocked, rank):
        block = sparsity.levels[sparsity.order.index(inner)].size
        coordinates[:, axis] = coordinates[:, axis] * block + coordinates[:, inner]
    if not ((coordinates[:, :rank] >= 0) & (coordinates[:, :rank] < tensor.shape)).all():
        raise ModelError("its sparse indices do not suit its shape")
    b.afford(math.prod(tensor.shape) * tensor.dtype.itemsize, "its dense form")
    dense = np.zeros(tensor.shape, tensor.dtype)
    dense[tuple(coordinates.T[:rank])] = _flat(b, tensor, len(paths))
    return dense


def _extended(b: GraphBuilder, paths: Array, level: Level) -> Array:
    """Each path, once for each of its children."""
    count = len(paths) * level.size if level.indices is None else level.indices.size
    b.afford(I64.itemsize * max(count, level.size), "its sparse indices")
    if level.segments is None or level.indices is None:
        counts, children = np.full(len(paths), level.size), np.tile(np.arange(level.size), len(paths))
    else:
        counts, children = np.diff(level.segments), level.indices
    if counts.size != len(paths) or counts.min(initial=0) < 0 or counts.sum() != children.size:
        raise ModelError("its sparse segments do not suit its indices")
    return np.column_stack([paths.repeat(counts, 0), children])


def _ggml(b: GraphBuilder, tensor: Tensor) -> tuple[Array, Quantization]:
    """Each block is a float16 scale, then 32 bytes, or 16 whose low halves come before their high halves."""
    if not tensor.shape or tensor.shape[-1] % _GGML_BLOCK:
        raise ModelError(f"{tensor.type} needs rows of whole blocks of {_GGML_BLOCK}, got {list(tensor.shape)}")
    width, count = _GGML_BYTES[tensor.type], b.stated_size(tensor.shape, I8, "it")
    blocks = _bytes(tensor, count // _GGML_BLOCK * width).reshape(-1, width)
    b.afford(count, "its elements")
    scale, stored = (
        blocks[:, :2].copy().view(F16).reshape(*tensor.shape[:-1], tensor.shape[-1] // _GGML_BLOCK),
        blocks[:, 2:],
    )
    if tensor.type == "GGML_Q8_0":
        elements = stored.view(I8)
    else:
        elements = (np.hstack([stored & 15, stored >> 4]) ^ 8).view(dtype_named("int4"))  # q − 8, in two's complement
    return elements.reshape(tensor.shape), Quantization.of(scale, 0, len(tensor.shape) - 1, _GGML_BLOCK)
