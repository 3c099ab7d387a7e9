"""Operators that reshape, cut, join and pad."""

from collections.abc import Sequence

import numpy as np

from strop.builder import GraphBuilder
from strop.builder.movement import axis_of, distinct_axes
from strop.builder.symbolic import content
from strop.errors import ModelError
from strop.formats.tflite.read.operators.layers import activated, plain
from strop.formats.tflite.read.registry import Lower, Node, lower_all, lowers
from strop.ir.dims import Dim, Shape, floordiv, known, maximum, positive, product, total
from strop.ir.graph import Value
from strop.ir.types import I32, I64
from strop.ops.base import replaced
from strop.ops.movement import PadMode

_MIRRORS: dict[int, PadMode] = {0: "reflect", 1: "symmetric"}

_DIRECT: dict[str, Lower] = {
    "BROADCAST_ARGS": lambda b, n: b.tensor(b.broadcast_shape(n.dims(0), n.dims(1)), n[0].dtype),
    "BROADCAST_TO": lambda b, n: b.expand(n[0], n.dims(1)),
    "EXPAND_DIMS": lambda b, n: b.unsqueeze(n[0], n.axis(1)),
    "FILL": lambda b, n: b.expand(b.reshape(n[1], ()), n.dims(0)),
    "PACK": lambda b, n: b.stack(n.inputs, n.options["axis"]),
    "RANK": lambda b, n: b.tensor(n[0].rank, I32),
    "SHAPE": lambda b, n: b.tensor(n[0].shape, n.output.dtype),
    "SPLIT": lambda b, n: b.split(n[1], len(n.operator.outputs), n.axis(0)),
    "TILE": lambda b, n: b.tile(n[0], n.dims(1)),
    "TRANSPOSE": lambda b, n: b.transpose(n[0], n.ints(1, "the order of the axes")),
}
lower_all(_DIRECT, moves=True)


@lowers("UNPACK", moves=True)
def _unpack(b: GraphBuilder, n: Node) -> list[Value]:
    axis, count = axis_of(n.options["axis"], n[0].rank), len(n.operator.outputs)
    if (axis, count) == (0, 1) and n[0].shape[1:2] == (1,) and b.was_batch(1, n[0].shape[0]):
        # A recurrent layer of one step. Its transpose of batch and time moved nothing, so the converter dropped it.
        return [b.squeeze(n[0], 1)]
    with b.rules() as rules:
        message = f"the constant 'num', its number of outputs, fixes axis {axis} at {count}, got {{}}"
        rules.guard(n[0].shape[axis] - count, True, message, n[0].shape[axis])
    return [b.squeeze(x, axis) for x in b.split(n[0], [1] * count, axis)]


def _or_rest(size: Dim, rest: Dim) -> Dim:
    """−1 stands for what is left, also where only a run can tell."""
    return size + positive(-size) * (rest + 1)


@lowers("RESHAPE", moves=True)
def _reshape(b: GraphBuilder, n: Node) -> Value:
    x, target = n[0], n.optional(1)
    if target is not None and target.rank == 1 and target.dtype.kind == "i":
        if content(target) is None:  # settled as a tensor, so that each size is one plain symbol
            sizes = b.cast(plain(b, target), I64)
            rest = b.tensor(x.size) // b.clip(abs(b.reduce("mul", sizes)), 1)
            return b.reshape(x, b.dims(b.where(b.map("equal", sizes, -1), rest, sizes), low=0))
        shape = n.dims(1, low=-1)
    else:  # older files have it among the options, and spell a scalar's shape [0]
        saved = n.options["newShape"]
        shape = tuple(saved.tolist()) if isinstance(saved, np.ndarray) else ()
        shape = () if shape == (0,) and x.size == 1 else shape
    if known(shape) is not None and (target is None or target.data is not None):
        return b.reshape_as_saved(x, shape, (target and target.name) or "new_shape")
    if -1 not in shape:
        left = floordiv(x.size, product(maximum(size, -size) for size in shape))
        shape = tuple(_or_rest(size, left) for size in shape)
    return b.reshape(x, shape)


@lowers("SQUEEZE", moves=True)
def _squeeze(b: GraphBuilder, n: Node) -> Value:
    axes = n.options["squeezeDims"]
    if isinstance(axes, np.ndarray) and axes.size:
        return b.squeeze(n[0], axes.tolist())
    return b.without_ones(n[0], range(n[0].rank))


@lowers("CONCATENATION", moves=True)
def _concatenation(b: GraphBuilder, n: Node) -> Value:
    """Each part takes the output's quantization, so that those that have it already are only copied."""
    parts = [n.translation.stored(x, n.output) for x in n.inputs] if n.output.quantization else n.inputs
    return activated(b, n, b.concat([x for x in parts if isinstance(x, Value)], n.options["axis"]))


@lowers("SPLIT_V", moves=True)
def _split_v(b: GraphBuilder, n: Node) -> list[Value]:
    axis, sizes = axis_of(n.axis(2), n[0].rank), n.dims(1, low=-1)
    if sizes.count(-1) > 1:
        raise ModelError("only one of its sizes may be -1")
    rest = n[0].shape[axis] - total(maximum(size, 0) for size in sizes)
    return b.split(n[0], [_or_rest(size, rest) for size in sizes], axis)


@lowers("SLICE", moves=True)
def _slice(b: GraphBuilder, n: Node) -> Value:
    x = n[0]
    for axis, (start, count) in enumerate(zip(n.dims(1, x.rank), n.dims(2, x.rank, low=-1), strict=True)):
        x = b.narrow(x, axis, start, _or_rest(count, x.shape[axis] - start))
    return x


@lowers("STRIDED_SLICE", moves=True)
def _strided_slice(b: GraphBuilder, n: Node) -> Value:
    starts = n.dims(1, low=None)
    stops, steps = (n.dims(i, len(starts), low=None) for i in (2, 3))
    key: list[object] = []
    for i, (start, stop, step) in enumerate(zip(starts, stops, steps, strict=True)):
        masked = {m for m in ("begin", "end", "ellipsis", "newAxis", "shrinkAxis") if n.options[f"{m}Mask"] >> i & 1}
        if "ellipsis" in masked:
            key.append(...)
        elif "newAxis" in masked:
            key.append(None)
        elif "shrinkAxis" in masked:
            key.append(0 if "begin" in masked else start)
        else:
            first = None if "begin" in masked else start
            if n.options["offset"] and "end" not in masked:  # the end counts from the start
                axis = sum(k is not None for k in key) if ... not in key else i - len(starts)
                stop = stop + (0 if first is None else first + n[0].shape[axis_of(axis, n[0].rank)] * positive(-first))
            key.append(slice(first, None if "end" in masked else stop, step))
    if key.count(...) > 1:
        raise ModelError("a slice can have only one ellipsis")
    return n[0][tuple(key)]


@lowers("REVERSE_V2", moves=True)
def _reverse(b: GraphBuilder, n: Node) -> Value:
    x = n[0]
    for axis in distinct_axes(n.ints(1, "the axes"), x.rank):
        x = b.flip(x, axis)
    return x


def pad_with_zero(b: GraphBuilder, x: Value, before: Sequence[Dim], after: Sequence[Dim]) -> Value:
    """Pads with the stored number that stands for zero."""
    q = x.quantization
    if q and q.axis is not None:
        return b.pad(x, before, after)
    return b.reinterpret(b.pad(plain(b, x), before, after, fill=q.zero_point if q else 0), q)


def _margins(n: Node) -> tuple[Shape, Shape]:
    margins = n.dims(1, 2 * n[0].rank)
    return margins[::2], margins[1::2]


@lowers("PAD", "PADV2", moves=True)
def _pad(b: GraphBuilder, n: Node) -> Value:
    if (fill := n.optional(2)) is None:
        return pad_with_zero(b, n[0], *_margins(n))
    return b.pad(plain(b, n[0]), *_margins(n), fill=plain(b, fill))


@lowers("MIRROR_PAD", moves=True)
def _mirror_pad(b: GraphBuilder, n: Node) -> Value:
    return b.pad(plain(b, n[0]), *_margins(n), mode=n.choice("mode", _MIRRORS))


@lowers("DILATE", moves=True)
def _dilate(b: GraphBuilder, n: Node) -> Value:
    return dilated(b, plain(b, n[0]), n.dims(1, n[0].rank, low=1), plain(b, n[2]))


def dilated(b: GraphBuilder, x: Value, steps: Sequence[Dim], fill: Value) -> Value:
    """With neighbours a step apart along each axis, and `fill` between them."""
    for axis, step in enumerate(steps):
        if step == 1:
            continue
        gaps = replaced((0,) * (x.rank + 1), axis + 1, step - 1)
        spaced = b.pad(b.unsqueeze(x, axis + 1), [0] * len(gaps), gaps, fill=fill)
        spaced = b.reshape(spaced, replaced(x.shape, axis, x.shape[axis] * step))
        x = b.narrow(spaced, axis, 0, maximum((x.shape[axis] - 1) * step + 1, 0))
    return x
