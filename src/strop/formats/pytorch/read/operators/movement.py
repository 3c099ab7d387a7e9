"""Operators that rearrange elements into a new tensor."""

from collections.abc import Sequence
from typing import Literal

from strop.builder import GraphBuilder
from strop.builder.movement import axes_of, axis_of
from strop.builder.rearranging import depth_to_space, space_to_depth
from strop.errors import ModelError
from strop.formats.pytorch.read.registry import Node, Operand, converted, operator
from strop.ir import dims
from strop.ir.dims import Dim
from strop.ir.graph import Value
from strop.ir.types import I64
from strop.ops.base import replaced
from strop.ops.indexing import Combine
from strop.ops.movement import PadMode
from strop.ops.selection import search_sorted


@operator("cat concat concatenate")
def concatenate(b: GraphBuilder, n: Node, tensors: Sequence[Value], dim: int = 0) -> Value:
    """An empty vector joins tensors of any rank."""
    parts = [x for x in tensors if x.shape != (0,)]
    return b.concat([b.cast(x, n.dtype) for x in parts], dim) if parts else b.full([0], 0, n.dtype)


@operator("stack")
def stack(b: GraphBuilder, n: Node, tensors: Sequence[Value], dim: int = 0) -> Value:
    return b.stack([b.cast(x, n.dtype) for x in tensors], dim)


@operator("hstack vstack")
def join(b: GraphBuilder, n: Node, tensors: Sequence[Value]) -> Value:
    least = 1 if n.name == "hstack" else 2
    parts = [b.reshape(x, (1,) * (least - x.rank) + x.shape) for x in tensors]
    return concatenate(b, n, parts, int(n.name == "hstack" and any(x.rank > 1 for x in parts)))


@operator("repeat tile", moves=True)
def repeat(b: GraphBuilder, n: Node, x: Value, repeats: Sequence[Dim] = (), dims: Sequence[Dim] = ()) -> Value:
    counts = repeats or dims
    x = b.reshape(x, (1,) * (len(counts) - x.rank) + x.shape)
    return b.tile(x, [*[1] * (x.rank - len(counts)), *counts])


@operator("repeat_interleave", ignores="output_size")
def repeat_each(
    b: GraphBuilder, n: Node, repeats: Dim | Value, x: Value | None = None, dim: int | None = None
) -> Value:
    if x is None:
        x = b.iota(b.tensor(repeats).size)
    x, axis = (b.reshape(x, [x.size]), 0) if dim is None else (x, axis_of(dim, x.rank))
    length = x.shape[axis]
    if not isinstance(repeats, Value):
        spread = b.expand(b.unsqueeze(x, axis + 1), replaced(x.shape, axis, length, repeats))
        return b.reshape(spread, replaced(x.shape, axis, length * repeats))
    counts = b.expand(b.cast(b.reshape(repeats, [repeats.size]), I64), [length])
    counts = b.require(counts, counts >= 0, "a number of repeats is negative")
    (total,) = b.dims(b.sum(counts), low=0)
    return b.gather(x, search_sorted(b, b.cumulate("add", counts, 0), b.iota(total)), axis)


@operator("flip", moves=True, lifts=True)
def flip(b: GraphBuilder, n: Node, x: Value, dims: Sequence[int]) -> Value:
    for axis in axes_of(dims, x.rank):
        x = b.flip(x, axis)
    return x


@operator("roll", moves=True)
def roll(b: GraphBuilder, n: Node, x: Value, shifts: Sequence[Dim], dims: Sequence[int] = ()) -> Value:
    if len(shifts) != max(len(dims), 1):
        raise ModelError("each axis needs one shift")
    y = x if dims else b.reshape(x, [x.size])
    for shift, axis in zip(shifts, dims or [0], strict=True):
        length = y.shape[axis_of(axis, y.rank)]
        tail = shift % length if length != 0 else 0
        y = b.concat(b.split(y, [length - tail, tail], axis)[::-1], axis)
    return b.reshape(y, x.shape)


_PADDINGS: dict[str, PadMode] = {"constant": "constant", "reflect": "reflect", "replicate": "edge", "circular": "wrap"}


@operator("pad constant_pad_nd", moves=True)
def padded(
    b: GraphBuilder,
    n: Node,
    x: Value,
    pad: Sequence[Dim],
    mode: Literal["constant", "reflect", "replicate", "circular"] = "constant",
    value: Operand = 0,
) -> Value:
    """The amounts are pairs, from the last axis backwards. A negative one crops."""
    if len(pad) % 2 or len(pad) > 2 * x.rank:
        raise ModelError(f"{len(pad)} amounts of padding do not suit {x.type}")
    before, after = ([*[0] * (x.rank - len(pad) // 2), *reversed(pad[side::2])] for side in (0, 1))
    if mode in ("reflect", "replicate"):  # these see the elements that are then cropped
        grown = ([dims.maximum(amount, 0) for amount in side] for side in (before, after))
        cropped = ([dims.minimum(amount, 0) for amount in side] for side in (before, after))
        return b.pad(b.pad(x, *grown, mode=_PADDINGS[mode]), *cropped)
    return b.pad(x, before, after, mode=_PADDINGS[mode], fill=converted(b, value, x.dtype))


@operator(*(f"{kind}_pad{rank}d" for kind in ("reflection", "replication") for rank in (1, 2, 3)))
def padded_from_inside(b: GraphBuilder, n: Node, x: Value, padding: Sequence[Dim]) -> Value:
    return padded(b, n, x, padding, "reflect" if n.name.startswith("reflection") else "replicate")


@operator("pixel_shuffle pixel_unshuffle", ranks="3+")
def shuffle_pixels(b: GraphBuilder, n: Node, x: Value, upscale_factor: int = 0, downscale_factor: int = 0) -> Value:
    images = b.reshape(x, [dims.product(x.shape[:-3]), *x.shape[-3:]])
    move = depth_to_space if n.name == "pixel_shuffle" else space_to_depth
    y = move(b, images, upscale_factor or downscale_factor, blocks_first=False)
    return b.reshape(y, x.shape[:-3] + y.shape[1:])


@operator("channel_shuffle", ranks="2+")
def shuffle_channels(b: GraphBuilder, n: Node, x: Value, groups: int) -> Value:
    grouped = b.reshape(x, replaced(x.shape, 1, groups, dims.floordiv(x.shape[1], groups)))
    return b.reshape(b.move_axis(grouped, 1, 2), x.shape)


@operator("slice_scatter", moves=True)
def slice_scatter(
    b: GraphBuilder,
    n: Node,
    x: Value,
    src: Value,
    dim: int = 0,
    start: Dim | None = None,
    end: Dim | None = None,
    step: Dim = 1,
) -> Value:
    axis = axis_of(dim, x.rank)
    src = b.expand(b.cast(src, x.dtype), b.slice(x, axis, start, end, step).shape)
    if src.shape == x.shape:
        return src
    if step != 1:
        places = b.slice(b.iota(x.shape[axis]), 0, start, end, step)
        return scattered_along(b, x, axis, places, src)
    head = b.slice(x, axis, 0, start or 0)
    taken = head.shape[axis] + src.shape[axis]
    parts = [head, src, b.narrow(x, axis, taken, x.shape[axis] - taken)]
    return b.reshape(b.concat([part for part in parts if part.shape[axis] != 0] or [x], axis), x.shape)


def scattered_along(
    b: GraphBuilder, x: Value, axis: int, places: Value, updates: Value, combine: Combine | None = None
) -> Value:
    """x with whole slices of an axis replaced, or added to."""
    y = b.scatter_nd(b.move_axis(x, axis, 0), places[:, None], b.move_axis(updates, axis, 0), combine=combine)
    return b.move_axis(y, 0, axis)


@operator("select_scatter", moves=True)
def select_scatter(b: GraphBuilder, n: Node, x: Value, src: Value, dim: int, index: Dim) -> Value:
    axis = axis_of(dim, x.rank)
    first = index + x.shape[axis] * dims.positive(-index)
    src = b.expand(b.unsqueeze(src, axis), b.narrow(x, axis, first, 1).shape)
    return slice_scatter(b, n, x, src, axis, first, first + 1)


@operator("diff")
def differences(
    b: GraphBuilder,
    node: Node,
    x: Value,
    n: int = 1,
    dim: int = -1,
    prepend: Value | None = None,
    append: Value | None = None,
) -> Value:
    x = concatenate(b, node, [part for part in (prepend, x, append) if part], dim) if n and (prepend or append) else x
    b.budget.foresee(n)
    for _ in range(n):
        x = b.map("xor" if x.dtype == bool else "sub", b.slice(x, dim, 1), b.slice(x, dim, None, -1))
    return x
