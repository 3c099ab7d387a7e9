"""Operators that rearrange, cut, join and pad."""

import itertools
from collections.abc import Sequence

from strop.builder import GraphBuilder, rearranging
from strop.builder.movement import axis_of, distinct_axes
from strop.builder.symbolic import content
from strop.errors import ModelError
from strop.formats.onnx.read.containers import Item
from strop.formats.onnx.read.registry import Node, counted, operator
from strop.ir import dims
from strop.ir.dims import MAX_SIZE, Dim, product
from strop.ir.graph import Value
from strop.ir.types import I64, OBJECT
from strop.ops.base import replaced
from strop.ops.movement import PadMode

_OPEN_ENDS = (2**31 - 1, 2**63 - 1)
_PAD_MODES: dict[str, PadMode] = {"constant": "constant", "reflect": "reflect", "edge": "edge", "wrap": "wrap"}


@operator("Identity", containers=True)
def identity(b: GraphBuilder, node: Node, x: Item) -> Item:
    return x


@operator("Reshape")
def reshape(b: GraphBuilder, node: Node, x: Value, shape: Value | None = None) -> Value:
    target, name = (b.constant(node["shape"], I64), "shape") if shape is None else (shape, node.inputs[1])
    return rearranging.reshaped(b, x, target, name, zero_copies=not node.get("allowzero"))


def flattened(b: GraphBuilder, x: Value, axis: int) -> Value:
    """As a matrix, whose columns are the axes from `axis` on."""
    axis = axis if axis == x.rank else axis_of(axis, x.rank)
    return b.reshape(x, [product(x.shape[:axis]), product(x.shape[axis:])])


@operator("Flatten")
def flatten(b: GraphBuilder, node: Node, x: Value) -> Value:
    return flattened(b, x, node.get("axis", 1))


@operator("Squeeze")
def squeeze(b: GraphBuilder, node: Node, x: Value, axes: Value | None = None) -> Value:
    if chosen := node.axes(axes):
        return b.squeeze(x, chosen)
    return b.without_ones(x, range(x.rank))


@operator("Unsqueeze")
def unsqueeze(b: GraphBuilder, node: Node, x: Value, axes: Value | None = None) -> Value:
    return b.unsqueeze(x, node["axes"] if axes is None else node.axes(axes) or [])


@operator("Transpose")
def transpose(b: GraphBuilder, node: Node, x: Value) -> Value:
    return b.transpose(x, node.get("perm") or reversed(range(x.rank)))


@operator("Expand")
def expand(b: GraphBuilder, node: Node, x: Value, shape: Value) -> Value:
    return b.expand(x, b.broadcast_shape(x.shape, b.dims(shape, low=0)))


@operator("Tile")
def tile(b: GraphBuilder, node: Node, x: Value, repeats: Value, axis: Value | None = None) -> Value:
    counts = b.dims(b.cast(repeats, I64), low=0)
    if axis:  # opset 1 repeats along one axis
        (chosen,) = counted(node.integers(b.cast(axis, I64), "the input 'axis'"), 1, "axes")
        counts = replaced((1,) * x.rank, axis_of(chosen, x.rank), *counted(counts, 1, "repeats"))
    return b.tile(x, counts)


@operator("Concat")
def concat(b: GraphBuilder, node: Node, first: Value, *others: Value) -> Value:
    parts = [first, *others]
    # Exporters write an empty vector for "nothing yet", whatever the rank of the others.
    parts = [x for x in parts if x.shape != (0,)] or [first]
    axis = axis_of(node.get("axis", 1) if node.version < 4 else node["axis"], parts[0].rank)
    return b.concat(_with_any_empty_parts(b, parts, axis), axis)


def _with_any_empty_parts(b: GraphBuilder, parts: list[Value], axis: int) -> list[Value]:
    """ONNX Runtime lets an empty part have any sizes. Here it takes those of the part that is least likely empty."""
    others = [replaced(x.shape, axis, 0) for x in parts]
    if len(set(others)) == 1 or len(set(map(len, others))) > 1:
        return parts

    def is_filled(x: Value) -> bool:
        return b.facts.at_least(x.shape[axis], 1)

    def certainty(x: Value) -> tuple[bool, bool, int]:
        return is_filled(x), x.size != 0, sum(isinstance(size, int) for size in x.shape)

    model = max(reversed(parts), key=certainty)
    fitted = []
    for x in parts:
        shape = x.shape if is_filled(x) else replaced(model.shape, axis, x.shape[axis])
        with b.rules() as rules:
            for old, new in zip(x.shape, shape, strict=True):
                gap = (old - new) * dims.positive(x.shape[axis])
                rules.guard(gap, True, "the axes that are not joined must agree, got {} and {}", new, old)
        fitted.append(b.reshape(x, shape))
    return fitted


@operator("Split")
def split(b: GraphBuilder, node: Node, x: Value, parts: Value | None = None) -> tuple[Value, ...]:
    axis = axis_of(node.get("axis", 0), x.rank)
    if node.get("split") or (parts and parts.size != 0):
        sizes = node.sizes(parts and b.cast(parts, I64), "split", low=0)
        return tuple(b.split(x, counted(sizes, len(node.outputs), "sizes"), axis))
    count, size = len(counted(node.outputs, node.get("num_outputs", len(node.outputs)), "outputs")), x.shape[axis]
    b.budget.foresee(count)
    if node.version < 18:
        return tuple(b.split(x, count, axis))
    ends = [dims.minimum(dims.ceildiv(size, count) * i, size) for i in range(count)]
    return tuple(b.split(x, [end - start for start, end in itertools.pairwise([*ends, size])], axis))


@operator("Slice", "DynamicSlice")
def slice_(
    b: GraphBuilder,
    node: Node,
    x: Value,
    starts: Value | None = None,
    ends: Value | None = None,
    axes: Value | None = None,
    steps: Value | None = None,
) -> Value:
    firsts = node.sizes(starts, "starts")
    strides = b.dims(steps) if steps else (1,) * len(firsts)
    if ends and steps and ends.shape == steps.shape and not all(dims.at_least(step, 0) for step in strides):
        lasts = _open_ends(b, ends, strides)
    else:
        lasts = list(node.sizes(ends, "ends"))
    chosen = distinct_axes(node.axes(axes) or range(len(firsts)), x.rank)
    if not len(chosen) == len(firsts) == len(lasts) == len(strides):
        raise ModelError("its starts, ends, axes and steps must have one length")
    for axis, start, end, step in zip(chosen, firsts, lasts, strides, strict=True):
        x = b.slice(x, axis, rearranging.start_within(start, step, x.shape[axis]), end, step)
    return x


def _open_ends(b: GraphBuilder, ends: Value, steps: Sequence[Dim]) -> list[Dim]:
    """ONNX Runtime reads the largest int32 or int64 as "to the end" in either direction, and exporters write it so."""
    sizes = b.dims(ends)
    if (known := content(ends)) is not None:
        is_open: Sequence[Dim] = [int(end in _OPEN_ENDS) for end in known.ravel()]
    else:
        wide = b.cast(ends, I64)
        is_open = b.dims(b.cast(b.map("equal", wide, _OPEN_ENDS[0]) | b.map("equal", wide, _OPEN_ENDS[1]), I64), low=0)
    lasts = []
    for end, opened, step in zip(sizes, is_open, steps, strict=True):
        end = min(end, MAX_SIZE) if isinstance(end, int) else end
        lasts.append(end - opened * dims.positive(-step) * 2 * MAX_SIZE)
    return lasts


def zero_of(b: GraphBuilder, x: Value) -> Value:
    return b.constant("" if x.dtype == OBJECT else 0, x.dtype)


@operator("Pad")
def pad(
    b: GraphBuilder,
    node: Node,
    x: Value,
    pads: Value | None = None,
    fill: Value | None = None,
    axes: Value | None = None,
) -> Value:
    amounts = node.sizes(pads, "paddings" if "paddings" in node.attributes else "pads")
    chosen = distinct_axes(node.axes(axes) or range(x.rank), x.rank)
    if len(amounts) != 2 * len(chosen):
        raise ModelError(f"{len(chosen)} axes need {2 * len(chosen)} pads, got {len(amounts)}")
    sides = [dict(zip(chosen, side, strict=False)) for side in (amounts, amounts[len(chosen) :])]
    before, after = ([side.get(axis, 0) for axis in range(x.rank)] for side in sides)
    value = fill if fill and fill.size != 0 else node.get("value", zero_of(b, x))
    if (mode := node.choice("mode", "constant", _PAD_MODES)) != "constant":
        return b.pad(x, before, after, mode=mode, fill=value)
    # Cropping comes last, since it may reach through the whole axis into the padding of the other side.
    padded = b.pad(x, *([dims.maximum(n, 0) for n in side] for side in (before, after)), fill=value)
    for axis in chosen:
        padded = b.narrow(padded, axis, dims.maximum(-before[axis], 0), before[axis] + x.shape[axis] + after[axis])
    return padded


@operator("CenterCropPad")
def center_crop_pad(b: GraphBuilder, node: Node, x: Value, shape: Value) -> Value:
    before: list[Dim] = [0] * x.rank
    after = before.copy()
    axes = distinct_axes(node.get("axes", range(x.rank)), x.rank)
    for axis, size in zip(axes, counted(b.dims(shape, low=0), len(axes), "sizes"), strict=True):
        gap = size - x.shape[axis]
        before[axis] = dims.maximum(gap, 0) // 2 - dims.maximum(-gap, 0) // 2
        after[axis] = gap - before[axis]
    return b.pad(x, before, after, fill=zero_of(b, x))


@operator("DepthToSpace", "SpaceToDepth", ranks="4")
def move_blocks(b: GraphBuilder, node: Node, x: Value) -> Value:
    move = rearranging.depth_to_space if node.op == "DepthToSpace" else rearranging.space_to_depth
    return move(b, x, node["blocksize"], blocks_first=node.keyword("mode", "DCR", "CRD") == "DCR")


@operator("Trilu", "com.microsoft.Trilu", ranks="2+")
def triangle(b: GraphBuilder, node: Node, x: Value, k: Value | None = None) -> Value:
    diagonal, limit = b.positions(x.shape, -1) - b.positions(x.shape, -2), b.reshape(k, ()) if k else 0
    return b.where(diagonal >= limit if node.get("upper", 1) else diagonal <= limit, x, zero_of(b, x))
