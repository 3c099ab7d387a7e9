"""Resizing, and trading space for depth or for batch."""

import numpy as np

from strop.builder import GraphBuilder
from strop.builder.rearranging import batch_to_space, space_to_batch
from strop.errors import ModelError
from strop.formats.tflite.read.operators.shaping import pad_with_zero
from strop.formats.tflite.read.registry import Node, lowers
from strop.ir.dims import Dim, known, maximum
from strop.ir.graph import Value
from strop.ir.types import F32, I64, Array, is_float
from strop.ops.spatial import Sampling


def _ratio(n: Node, length: Dim, size: Dim) -> tuple[Dim, Dim]:
    """The distance in the input between neighbours in the output, as a fraction."""
    if n.options["alignCorners"] and n.options["halfPixelCenters"] and n.operator.name == "RESIZE_BILINEAR":
        raise ModelError("it cannot have both aligned corners and half-pixel centres")
    return (length - 1, maximum(size - 1, 1)) if n.options["alignCorners"] and size != 1 else (length, size)


@lowers("RESIZE_BILINEAR")
def _resize_bilinear(b: GraphBuilder, n: Node) -> Value:
    x, samplings = n.ranked(0, 4), []
    for axis, size in enumerate(n.dims(1, 2, low=1), 1):
        step, unit = _ratio(n, x.shape[axis], size)
        samplings.append(Sampling(axis, size, 2 * step, (step - unit) * n.options["halfPixelCenters"], 2 * unit))
    if x.quantization or is_float(x.dtype):
        return b.resample(x, samplings, linear=True)
    return b.cast(b.map("round", b.resample(b.cast(x, F32), samplings, linear=True)), x.dtype)


def _nearest_in_float32(n: Node, size: int, step: int, unit: int) -> Array:
    places = (np.arange(size, dtype=F32) + F32.type(n.options["halfPixelCenters"] / 2)) * F32.type(step / unit)
    return np.asarray(np.floor(places.astype(float) + n.options["alignCorners"] / 2), I64)


@lowers("RESIZE_NEAREST_NEIGHBOR", moves=True)
def _resize_nearest(b: GraphBuilder, n: Node) -> Value:
    x, samplings = b.reinterpret(n.ranked(0, 4), None), []
    for axis, size in enumerate(n.dims(1, 2, low=1), 1):
        step, unit = _ratio(n, x.shape[axis], size)
        offset = step * n.options["halfPixelCenters"] + unit * n.options["alignCorners"]
        if fixed := known([size, step, unit, offset, x.shape[axis]]):
            b.afford(32 * fixed[0], "the positions of a resize")
            # LiteRT's float32 positions can fall just short of an exact tie, and then pick the element before.
            rounded = _nearest_in_float32(n, *fixed[:3])
            if not np.array_equal(rounded, (2 * fixed[1] * np.arange(fixed[0]) + fixed[3]) // (2 * fixed[2])):
                x = b.gather(x, np.minimum(rounded, fixed[4] - 1), axis)
                continue
        samplings.append(Sampling(axis, size, 2 * step, offset, 2 * unit))
    return b.resample(x, samplings, linear=False)


def _block_size(n: Node) -> int:
    if (block := int(n.options["blockSize"])) < 1:
        raise ModelError(f"the block size must be positive, got {block}")
    return block


@lowers("SPACE_TO_DEPTH", moves=True)
def _space_to_depth(b: GraphBuilder, n: Node) -> Value:
    (batch, height, width, depth), block = n.ranked(0, 4).shape, _block_size(n)
    blocks = b.reshape(n[0], [batch, height // block, block, width // block, block * depth])
    return b.reshape(b.transpose(blocks, [0, 1, 3, 2, 4]), [batch, height // block, width // block, block**2 * depth])


@lowers("DEPTH_TO_SPACE", moves=True)
def _depth_to_space(b: GraphBuilder, n: Node) -> Value:
    (batch, height, width, depth), block = n.ranked(0, 4).shape, _block_size(n)
    blocks = b.reshape(n[0], [batch, height, width, block, depth // block])
    return b.reshape(b.transpose(blocks, [0, 1, 3, 2, 4]), [batch, height * block, width * block, depth // block**2])


def _blocks_and_margins(n: Node) -> tuple[list[int], list[Dim], list[Dim]]:
    """The block's sizes, and what is padded or cropped before and after every axis."""
    blocks = n.ints(1, "the block's shape")
    rest = n[0].rank - 1 - len(blocks)
    if rest < 0 or min(blocks, default=0) < 1:
        raise ModelError(f"blocks of {blocks} do not suit {n[0].type}")
    margins = n.dims(2, 2 * len(blocks))
    return blocks, [0, *margins[::2], *[0] * rest], [0, *margins[1::2], *[0] * rest]


@lowers("SPACE_TO_BATCH_ND", moves=True)
def _space_to_batch(b: GraphBuilder, n: Node) -> Value:
    blocks, before, after = _blocks_and_margins(n)
    return space_to_batch(b, pad_with_zero(b, n[0], before, after), blocks)


@lowers("BATCH_TO_SPACE_ND", moves=True)
def _batch_to_space(b: GraphBuilder, n: Node) -> Value:
    blocks, before, after = _blocks_and_margins(n)
    return b.pad(batch_to_space(b, n[0], blocks), [-size for size in before], [-size for size in after])
