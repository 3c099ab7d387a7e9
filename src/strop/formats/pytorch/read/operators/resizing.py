"""Resizing and sampling images."""

from collections.abc import Sequence
from fractions import Fraction
from typing import Literal

import numpy as np

from strop.builder import GraphBuilder
from strop.builder.resizing import Change, Method, by_sizes, resized
from strop.builder.sampling import grid_sampled
from strop.builder.windows import as_ratio, per_axis
from strop.errors import ModelError
from strop.formats.pytorch.read import numbers
from strop.formats.pytorch.read.operators.windows import each_rank, spatial_rank
from strop.formats.pytorch.read.registry import Node, operator
from strop.ir import dims
from strop.ir.dims import Dim, Expr
from strop.ir.graph import Value
from strop.ir.types import F32, F64, I64

UPSAMPLINGS = [
    *each_rank("upsample_nearest{}d", "_upsample_nearest_exact{}d"),
    *("upsample_linear1d", "upsample_bilinear2d", "upsample_trilinear3d", "upsample_bicubic2d"),
    *("_upsample_bilinear2d_aa", "_upsample_bicubic2d_aa"),
]
_FINEST_SCALE = 1 << 20  # a denominator


def _length(b: GraphBuilder, length: Dim, factor: float) -> Dim:
    size = numbers.compute(b, "floor", numbers.compute(b, "mul", length, float(factor)))
    assert isinstance(size, int | Expr)
    return size


def _change(x: Value, axis: int, size: Dim, scale: float | None) -> Change:
    if scale is None or scale <= 0:
        return by_sizes(x, [axis], [size])[0]
    as_ratio(scale)  # refuses an absurd one
    ratio = Fraction(scale).limit_denominator(_FINEST_SCALE)
    return Change(axis, size, ratio.numerator, ratio.denominator)


def _nearest(b: GraphBuilder, x: Value, changes: Sequence[Change], *, centred: bool) -> Value:
    """PyTorch finds each source in float32, where a product that should be whole may fall just short."""
    exact = []
    for c in changes:
        if c.down == 1 and c.up in (1, 2, 4, 8, 16, 32):
            exact.append(c)
            continue
        step = b.cast(b.tensor(c.down, F64) / b.tensor(c.up, F64), F32)
        places = b.iota(c.size, F32) + 0.5 * centred
        sources = b.clip(b.cast(b.map("floor", places * step), I64), high=x.shape[c.axis] - 1)
        if sources.data is not None and dims.known([c.up, c.down]) and isinstance(length := x.shape[c.axis], int):
            wanted = (2 * np.arange(sources.data.size) + centred) * c.down // (2 * c.up)
            if np.array_equal(sources.data, np.minimum(wanted, length - 1)):
                exact.append(c)
                continue
        x = b.gather(x, sources, c.axis)
    return resized(b, x, exact, Method("nearest", "tf_half_pixel_for_nn" if centred else "asymmetric", "floor"))


@operator(*UPSAMPLINGS)
def upsample(
    b: GraphBuilder,
    n: Node,
    x: Value,
    output_size: Sequence[Dim] | None = None,
    align_corners: bool = False,
    scale_factors: Sequence[float] | None = None,
    scales: float | None = None,
    scales_d: float | None = None,
    scales_h: float | None = None,
    scales_w: float | None = None,
) -> Value:
    rank = spatial_rank(n)
    if x.rank != rank + 2 or not (output_size or scale_factors):
        raise ModelError(f"it needs an image of {rank} spatial axes, and a size or scales")
    given = per_axis(
        scale_factors or [scales_d, scales_h, scales if rank == 1 else scales_w][-rank:], rank, "the scales"
    )
    sizes = per_axis(output_size or [*map(_length, [b] * rank, x.shape[2:], given)], rank, "the size")
    changes = [
        _change(x, axis, size, None if align_corners else scale)
        for axis, size, scale in zip(range(2, x.rank), sizes, given, strict=True)
    ]
    mode, smooths = "cubic" if "cubic" in n.name else "linear", "_aa" in n.name
    if "nearest" in n.name:
        return _nearest(b, x, changes, centred="exact" in n.name)
    if smooths:
        if align_corners:
            ends = [(dims.maximum(c.size - 1, 1), dims.maximum(x.shape[c.axis] - 1, 1)) for c in changes]
            changes = [Change(c.axis, c.size, *end) for c, end in zip(changes, ends, strict=True)]
        return resized(b, x, changes, Method(mode, "half_pixel", antialias=True, exclude_outside=True, cubic=-0.5))
    if mode == "linear":  # an axis that keeps its length is copied, whatever its scale
        changes = [c for c in changes if c.size != x.shape[c.axis]]
    return resized(b, x, changes, Method(mode, "align_corners" if align_corners else "half_pixel"))


@operator("grid_sampler grid_sampler_2d grid_sampler_3d", ranks="4|5 4|5")
def sample_grid(
    b: GraphBuilder,
    n: Node,
    x: Value,
    grid: Value,
    interpolation_mode: Literal[0, 1, 2],
    padding_mode: Literal[0, 1, 2],
    align_corners: bool,
) -> Value:
    taps, padding = (2, 1, 4)[interpolation_mode], ("zeros", "border", "reflection")[padding_mode]
    return grid_sampled(b, x, grid, taps, padding, aligned=align_corners)


@operator("affine_grid_generator", ranks="3")
def affine_grid(b: GraphBuilder, n: Node, theta: Value, size: Sequence[Dim], align_corners: bool) -> Value:
    space, theta = size[2:], n.operand(theta)
    coordinates = [b.full(space, 1, theta.dtype)]
    for axis, length in enumerate(space):
        span = n.operand(dims.maximum(length - 1, 1) if align_corners else length)
        places = (n.operand(b.positions(space, axis)) * 2 - n.operand(length - 1)) / span
        coordinates.insert(0, b.expand(places, space))
    points = b.reshape(b.stack(coordinates, -1), [dims.product(space), len(coordinates)])
    return b.reshape(points @ b.move_axis(theta, 1, 2), [theta.shape[0], *space, len(space)])
