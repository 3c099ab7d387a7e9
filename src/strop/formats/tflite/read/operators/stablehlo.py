"""The StableHLO operators that LiteRT runs. Converters write them where TFLite's own do not suit."""

import functools
from collections.abc import Sequence

from strop.builder import GraphBuilder
from strop.builder.movement import distinct_axes
from strop.errors import ModelError, UnsupportedError
from strop.formats.tflite.read.operators.convolution import windows_of
from strop.formats.tflite.read.operators.layers import plain
from strop.formats.tflite.read.operators.shaping import dilated
from strop.formats.tflite.read.registry import Node, lower_all, lowers
from strop.ir.dims import Dim, Shape, maximum, product
from strop.ir.graph import Value
from strop.ir.types import BOOL, I64
from strop.ops.indexing import Combine
from strop.ops.spatial import Window

_COMBINES: dict[str, Combine] = {
    **dict.fromkeys(("ADD", "STABLEHLO_ADD"), "add"),
    **dict.fromkeys(("MUL", "STABLEHLO_MULTIPLY"), "mul"),
    **dict.fromkeys(("MAXIMUM", "STABLEHLO_MAXIMUM", "LOGICAL_OR"), "max"),
    **dict.fromkeys(("MINIMUM", "STABLEHLO_MINIMUM", "LOGICAL_AND"), "min"),
}

lower_all(
    {
        "STABLEHLO_ADD": lambda b, n: n[0] + n[1],
        "STABLEHLO_MULTIPLY": lambda b, n: n[0] * n[1],
        "STABLEHLO_MAXIMUM": lambda b, n: b.map("max", n[0], n[1]),
        "STABLEHLO_MINIMUM": lambda b, n: b.map("min", n[0], n[1]),
        "STABLEHLO_AND": lambda b, n: n[0] & n[1],
        "STABLEHLO_SHIFT_LEFT": lambda b, n: n[0] << n[1],
    }
)


def _numbers(b: GraphBuilder, n: Node, option: str, count: int | None = None) -> list[int]:
    stored = n.options[option]
    b.budget.foresee(length := 0 if stored is None or isinstance(stored, int) else len(stored))
    if count is not None and length != count:
        raise ModelError(f"the option {option} must hold {count} numbers, got {length}")
    return [int(number) for number in stored] if length else []


def _combine(n: Node, option: str) -> Combine | None:
    """What a subgraph does with two elements. None if it gives the second."""
    body = n.translation.subgraph(n.options[option])
    if len(body.inputs) == 2 and not body.operators and body.outputs == body.inputs[1:]:
        return None
    if len(body.inputs) == 2 and len(body.operators) == 1:
        (step,) = body.operators
        joins_inputs = step.inputs in (body.inputs, body.inputs[::-1]) and step.outputs == body.outputs
        if joins_inputs and step.name in _COMBINES and not step.options["fusedActivationFunction"]:
            return _COMBINES[step.name]
    raise UnsupportedError("its subgraph must be one sum, product, minimum or maximum of its two inputs")


@lowers("STABLEHLO_PAD", moves=True)
def _pad(b: GraphBuilder, n: Node) -> Value:
    x, fill = plain(b, n[0]), plain(b, n[1])
    low, high, gaps = (
        _numbers(b, n, name, x.rank) for name in ("edgePaddingLow", "edgePaddingHigh", "interiorPadding")
    )
    if min(gaps, default=0) < 0:
        raise ModelError(f"the interior padding {gaps} must not be negative")
    return _padded(b, dilated(b, x, [gap + 1 for gap in gaps], fill), low, high, fill)


def _padded(b: GraphBuilder, x: Value, low: Sequence[int], high: Sequence[int], fill: Value) -> Value:
    """A negative amount crops, and may reach into the padding of the other side."""
    x = b.pad(x, [max(n, 0) for n in low], [max(n, 0) for n in high], fill=fill)
    return b.pad(x, [min(n, 0) for n in low], [min(n, 0) for n in high])


def _pooled(b: GraphBuilder, combine: Combine, x: Value, windows: Sequence[Window]) -> Value:
    sliding = [axis for axis, w in enumerate(windows) if (w.size, w.stride) != (1, 1)]
    if not 0 < len(sliding) <= 3 or x.dtype == BOOL or not (combine == "add" or combine == "max"):
        for axis, w in enumerate(windows):  # a window is a box, so it is combined one axis at a time
            count = maximum(w.count(x.shape[axis]), 0)
            taps = [b.narrow(x, axis, tap * w.dilation, count, w.stride) for tap in range(w.size)]
            x = functools.reduce(functools.partial(b.map, combine), taps)
        return x
    others = [axis for axis in range(x.rank) if axis not in sliding]
    order = [*others[:-1], *sliding, *others[-1:]]  # a batch, the image's axes, and channels
    batch, space, channels = ([x.shape[axis] for axis in part] for part in (others[:-1], sliding, others[-1:]))
    image = b.reshape(b.transpose(x, order), [product(batch), *space, product(channels)])
    y = b.pool(combine, image, [windows[axis] for axis in sliding])
    return b.transpose(b.reshape(y, [*batch, *y.shape[1:-1], *channels]), map(order.index, range(x.rank)))


@lowers("STABLEHLO_REDUCE_WINDOW")
def _reduce_window(b: GraphBuilder, n: Node) -> Value:
    x, start, combine = b.dequantize(n[0]), b.dequantize(b.reshape(n[1], ())), _combine(n, "bodySubgraphIndex")
    if combine is None:
        raise UnsupportedError("its subgraph must combine two elements")
    names = ("windowDimensions", "windowStrides", "windowDilations", "baseDilations")
    sizes, strides, dilations, spacing = (_numbers(b, n, name) or [1] * x.rank for name in names)
    padding = _numbers(b, n, "padding") or [0] * 2 * x.rank
    if {len(sizes), len(strides), len(dilations), len(spacing), len(padding) / 2} != {x.rank} or min([1, *spacing]) < 1:
        raise ModelError(f"its window does not suit {x.type}")
    x = _padded(b, dilated(b, x, spacing, start), padding[::2], padding[1::2], start)
    return b.map(combine, _pooled(b, combine, x, windows_of(sizes, strides, dilations)), start)


def _starts(b: GraphBuilder, n: Node, indices: Value, axes: Sequence[int]) -> tuple[Shape, Value]:
    """The shape that the windows are arranged in, and int64 [windows, axes]: where each starts along `axes`."""
    axis = n.options["indexVectorDim"]
    if indices.dtype.kind not in "iu" or not 0 <= axis <= indices.rank:
        raise ModelError(f"the indices {indices.type} are not integers with an axis {axis}")
    indices = indices[..., None] if axis == indices.rank else b.move_axis(indices, axis, -1)
    return indices.shape[:-1], b.reshape(b.cast(indices, I64), [product(indices.shape[:-1]), len(axes)])


def _places(b: GraphBuilder, x: Value, starts: Value, axes: Sequence[int], window: Sequence[Dim]) -> Value:
    """[windows, *part of the window, coordinates] in x. Trailing axes that a window covers whole are moved as rows."""
    count = max((axis + 1 for axis in range(x.rank) if axis in axes or window[axis] != x.shape[axis]), default=1)
    grid = [starts.shape[0], *window[:count]]
    places = [b.positions(grid, 1 + axis) for axis in range(count)]
    for column, axis in enumerate(axes):
        places[axis] += b.along(starts[:, column], 0, len(grid))
    return b.stack([b.expand(place, grid) for place in places], -1)


@lowers("STABLEHLO_GATHER", moves=True)
def _gather(b: GraphBuilder, n: Node) -> Value:
    """A start is moved so that its slice fits."""
    x = plain(b, n.at_least(0, 1))
    window, axes = _numbers(b, n, "sliceSizes", x.rank), distinct_axes(_numbers(b, n, "startIndexMap"), x.rank)
    collapsed = distinct_axes(_numbers(b, n, "collapsedSliceDims"), x.rank)
    arrangement, starts = _starts(b, n, n[1], axes)
    starts = b.clip(starts, 0, b.tensor([x.shape[axis] - window[axis] for axis in axes], I64))
    kept = [size for axis, size in enumerate(window) if axis not in collapsed]
    slices = b.reshape(b.gather_nd(x, _places(b, x, starts, axes, window)), [*arrangement, *kept])
    order = _window_last(_numbers(b, n, "offsetDims", len(kept)), slices.rank)
    return b.transpose(slices, map(order.index, range(slices.rank)))


def _window_last(window_axes: Sequence[int], rank: int) -> list[int]:
    axes = distinct_axes(window_axes, rank)
    return [*(axis for axis in range(rank) if axis not in axes), *axes]


@lowers("STABLEHLO_SCATTER")
def _scatter(b: GraphBuilder, n: Node) -> Value:
    """Elements that fall outside are left out."""
    x, updates, combine = n.at_least(0, 1), n[2], _combine(n, "updateComputationSubgraphIndex")
    axes = distinct_axes(_numbers(b, n, "scatterDimsToOperandDims"), x.rank)
    inserted = distinct_axes(_numbers(b, n, "insertedWindowDims"), x.rank)
    arrangement, starts = _starts(b, n, n[1], axes)
    window_axes = _numbers(b, n, "updateWindowDims", x.rank - len(inserted))
    if updates.rank != len(arrangement) + len(window_axes):
        raise ModelError(f"the updates {updates.type} do not suit the indices {n[1].type}")
    updates = b.transpose(updates, _window_last(window_axes, updates.rank))
    sizes = iter(updates.shape[len(arrangement) :])
    window = [1 if axis in inserted else next(sizes) for axis in range(x.rank)]
    places = _places(b, x, starts, axes, window)
    rows, count = product(places.shape[:-1]), places.rank - 2
    places, updates = b.reshape(places, [rows, count]), b.reshape(updates, [rows, *window[count:]])
    inside = b.true_positions(b.reduce("min", (places >= 0) & (places < b.tensor(x.shape[:count], I64)), 1))
    return b.scatter_nd(
        b.dequantize(x), b.gather(places, inside), b.dequantize(b.gather(updates, inside)), combine=combine
    )
