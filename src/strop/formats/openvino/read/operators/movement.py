"""Operators that rearrange, cut, join and pad."""

from strop.builder import GraphBuilder, rearranging
from strop.builder.movement import axes_of, axis_of, distinct_axes
from strop.errors import ModelError
from strop.formats.openvino.read.registry import Node, operator
from strop.ir import dims
from strop.ir.graph import Value
from strop.ops.base import replaced
from strop.ops.movement import PadMode

_PAD_MODES: dict[str, PadMode] = {
    "constant": "constant",
    "edge": "edge",
    "reflect": "reflect",
    "symmetric": "symmetric",
}


@operator("Reshape")
def reshape(b: GraphBuilder, n: Node, x: Value, shape: Value) -> Value:
    if shape.rank == 0 and x.size == 1:  # an old spelling of a scalar's shape
        return b.reshape(x, ())
    name = n.layer.sources[-1].layer.name
    return rearranging.reshaped(b, x, b.reshape(shape, [shape.size]), name, zero_copies=n.flag("special_zero"))


@operator("Squeeze")
def squeeze(b: GraphBuilder, n: Node, x: Value, axes: Value | None = None) -> Value:
    """An axis whose size is not 1 stays. One whose size varies must be 1, unless `allow_axis_skip` says otherwise."""
    named = n.axes(axes) if axes else []
    chosen = [axis for axis in axes_of(named or None, x.rank) if dims.differs(x.shape[axis], 1) != 1]
    return b.without_ones(x, chosen) if not named or n.flag("allow_axis_skip") else b.squeeze(x, chosen)


@operator("Unsqueeze")
def unsqueeze(b: GraphBuilder, n: Node, x: Value, axes: Value) -> Value:
    return b.unsqueeze(x, list(dict.fromkeys(n.axes(axes))))


@operator("Transpose")
def transpose(b: GraphBuilder, n: Node, x: Value, order: Value) -> Value:
    return b.transpose(x, n.axes(order, "the order of the axes") or reversed(range(x.rank)))


@operator("Broadcast")
def broadcast(b: GraphBuilder, n: Node, x: Value, target: Value, mapping: Value | None = None) -> Value:
    shape, mode = n.sizes(target, low=0), n.keyword("mode", "numpy", "bidirectional", "explicit", "none")
    if mode == "bidirectional":
        shape = b.broadcast_shape(x.shape, shape)
    elif mode != "numpy":
        if mapping is None:
            raise ModelError("an explicit broadcast needs its axes")
        if (axes := n.axes(mapping, count=x.rank)) != list(axes_of(axes, len(shape))):
            raise ModelError(f"the axes of an explicit broadcast must rise from 0, got {axes}")
        sizes = dict(zip(axes, x.shape, strict=True))
        x = b.reshape(x, [sizes.get(axis, 1) for axis in range(len(shape))])
    return b.expand(x, shape)


@operator("Tile")
def tile(b: GraphBuilder, n: Node, x: Value, repeats: Value) -> Value:
    counts = [dims.maximum(count, 0) for count in n.sizes(repeats)]
    x = b.reshape(x, (1,) * (len(counts) - x.rank) + x.shape)
    return b.tile(x, [1] * (x.rank - len(counts)) + counts)


@operator("Concat")
def concat(b: GraphBuilder, n: Node, first: Value, *others: Value) -> Value:
    return b.concat([first, *others], n.integer("axis", 1))


@operator("Split")
def split(b: GraphBuilder, n: Node, x: Value, axis: Value) -> list[Value]:
    if (count := n.integer("num_splits", len(n.layer.outputs))) != len(n.layer.outputs):
        raise ModelError(f"num_splits is {count}, but it has {len(n.layer.outputs)} outputs")
    return b.split(x, count, n.axis(axis))


@operator("VariadicSplit")
def variadic_split(b: GraphBuilder, n: Node, x: Value, axis: Value, lengths: Value) -> list[Value]:
    """One length may be −1, for what is left."""
    chosen, sizes = axis_of(n.axis(axis), x.rank), n.sizes(lengths, low=-1, count=len(n.layer.outputs))
    rest = x.shape[chosen] - dims.total(dims.maximum(size, 0) for size in sizes)
    return b.split(x, [size + dims.positive(-size) * (rest + 1) for size in sizes], chosen)


def _sliced(b: GraphBuilder, n: Node, x: Value, bounds: tuple[Value, Value, Value], axes: Value | None) -> Value:
    count = len(n.sizes(bounds[0]))
    chosen = distinct_axes(n.axes(axes, count=count) if axes else range(count), x.rank)
    starts, stops, steps = (n.sizes(bound, count=count) for bound in bounds)
    for axis, start, stop, step in zip(chosen, starts, stops, steps, strict=True):
        x = b.slice(x, axis, rearranging.start_within(start, step, x.shape[axis]), stop, step)
    return x


@operator("Slice")
def slice_(
    b: GraphBuilder, n: Node, x: Value, start: Value, stop: Value, step: Value, axes: Value | None = None
) -> Value:
    return _sliced(b, n, x, (start, stop, step), axes)


@operator("SliceScatter")
def slice_scatter(
    b: GraphBuilder,
    n: Node,
    x: Value,
    updates: Value,
    start: Value,
    stop: Value,
    step: Value,
    axes: Value | None = None,
) -> Value:
    places = _sliced(b, n, b.reshape(b.iota(x.size), x.shape), (start, stop, step), axes)
    return b.reshape(b.scatter_nd(b.reshape(x, [x.size]), places[..., None], updates), x.shape)


@operator("StridedSlice")
def strided_slice(b: GraphBuilder, n: Node, x: Value, begin: Value, end: Value, strides: Value | None = None) -> Value:
    starts = n.sizes(begin)
    stops = n.sizes(end, count=len(starts))
    masks = {name: n.integers(f"{name}_mask") for name in ("begin", "end", "ellipsis", "new_axis", "shrink_axis")}
    steps = n.sizes(strides, count=len(starts)) if strides else (1,) * len(starts)
    key: list[object] = []
    for i, (start, stop, step) in enumerate(zip(starts, stops, steps, strict=True)):
        masked = {name for name, bits in masks.items() if any(bits[i : i + 1])}
        first, last = None if "begin" in masked else start, None if "end" in masked else stop
        special = {"ellipsis": ..., "new_axis": None, "shrink_axis": first or 0}
        key.append(next((item for name, item in special.items() if name in masked), slice(first, last, step)))
    if key.count(...) > 1:
        raise ModelError("a slice can have only one ellipsis")
    indexing = [i for i, item in enumerate(key) if item is not None]
    for place, i in enumerate(indexing):
        if isinstance(item := key[i], slice) and item.start is not None:
            axis = axis_of(place - len(indexing) if ... in key[:i] else place, x.rank)
            key[i] = slice(rearranging.start_within(item.start, item.step, x.shape[axis]), item.stop, item.step)
    return x[tuple(key)]


@operator("Pad")
def pad(b: GraphBuilder, n: Node, x: Value, before: Value, after: Value, fill: Value | None = None) -> Value:
    """Cropping comes last, so a reflection may show what is cropped from the other side."""
    first, last = n.sizes(before, count=x.rank), n.sizes(after, count=x.rank)
    mode = n.choice("pad_mode", _PAD_MODES, "constant")
    grown = [[dims.maximum(size, 0) for size in side] for side in (first, last)]
    y = b.pad(x, grown[0], grown[1], mode=mode, fill=b.cast(fill or 0, x.dtype))
    for axis, (start, end) in enumerate(zip(first, last, strict=True)):
        y = b.narrow(y, axis, dims.maximum(-start, 0), start + x.shape[axis] + end)
    return y


@operator("Reverse")
def reverse(b: GraphBuilder, n: Node, x: Value, axes: Value) -> Value:
    chosen = n.axes(axes)
    if n.keyword("mode", "index", "mask") == "mask":
        chosen = [axis for axis, reversing in enumerate(chosen) if reversing]
    for axis in axes_of(chosen, x.rank):
        x = b.flip(x, axis)
    return x


@operator("ReverseSequence")
def reverse_sequence(b: GraphBuilder, n: Node, x: Value, lengths: Value) -> Value:
    return rearranging.reversed_within(b, x, lengths, n.integer("seq_axis", 1), n.integer("batch_axis", 0))


@operator("Roll")
def roll(b: GraphBuilder, n: Node, x: Value, shift: Value, axes: Value) -> Value:
    chosen = [axis_of(axis, x.rank) for axis in n.axes(axes)]
    shifts = n.sizes(shift) * len(chosen) if shift.size == 1 else n.sizes(shift, count=len(chosen))
    for axis, amount in zip(chosen, shifts, strict=True):
        size = x.shape[axis]
        x = b.concat(b.split(x, [size - amount % size, amount % size], axis)[::-1], axis) if size != 0 else x
    return x


@operator("ShuffleChannels")
def shuffle_channels(b: GraphBuilder, n: Node, x: Value) -> Value:
    axis, groups = axis_of(n.integer("axis", 1), x.rank), n.positive("group", 1)
    grouped = b.reshape(x, replaced(x.shape, axis, groups, x.shape[axis] // groups))
    return b.reshape(b.move_axis(grouped, axis, axis + 1), x.shape)


@operator("DepthToSpace", "SpaceToDepth", ranks="3+")
def trade_depth(b: GraphBuilder, n: Node, x: Value) -> Value:
    trade = rearranging.depth_to_space if n.type == "DepthToSpace" else rearranging.space_to_depth
    blocks_first = n.keyword("mode", "blocks_first", "depth_first") == "blocks_first"
    return trade(b, x, n.positive("block_size", 1), blocks_first=blocks_first)


def _blocks(n: Node, x: Value, blocks: Value) -> list[int]:
    first, *others = n.axes(blocks, "the block's shape", count=x.rank)
    if first != 1 or min(others) < 1:
        raise ModelError(f"a block's shape must start with 1 and be positive, got {[first, *others]}")
    return others


@operator("SpaceToBatch", ranks="2+")
def space_to_batch(b: GraphBuilder, n: Node, x: Value, blocks: Value, before: Value, after: Value) -> Value:
    padded = b.pad(x, n.sizes(before, low=0), n.sizes(after, low=0))
    return rearranging.space_to_batch(b, padded, _blocks(n, x, blocks))


@operator("BatchToSpace", ranks="2+")
def batch_to_space(b: GraphBuilder, n: Node, x: Value, blocks: Value, before: Value, after: Value) -> Value:
    y = rearranging.batch_to_space(b, x, _blocks(n, x, blocks))
    return b.pad(y, [-size for size in n.sizes(before, low=0)], [-size for size in n.sizes(after, low=0)])
