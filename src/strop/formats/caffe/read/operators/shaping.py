"""Inputs, and layers that move elements."""

from collections.abc import Sequence

from strop.builder import GraphBuilder
from strop.builder.movement import axis_of
from strop.errors import ModelError
from strop.files import limits
from strop.formats.caffe.read.registry import SHAPE, Layer, lowers
from strop.formats.common.caffe_layers import cropped, cut_at, shuffled_channels
from strop.ir.graph import Value
from strop.ir.types import I64


def declared_inputs(b: GraphBuilder, names: Sequence[str], shapes: Sequence[Sequence[int]]) -> list[Value]:
    """One shape may serve them all. Without any, each is an image of any size."""
    if len(shapes) not in (0, 1, len(names)):
        raise ModelError(f"{len(names)} inputs cannot have {len(shapes)} shapes")
    limits.RANK.check(max(map(len, shapes), default=0), "the rank of an input")
    if wrong := [shape for shape in shapes if min(shape, default=0) < -1]:
        raise ModelError(f"an input cannot have the shape {wrong[0]}")
    return [
        b.input(name, shapes[i % len(shapes)] if shapes else [-1] * (b.given_rank(name) or 4))
        for i, name in enumerate(names)
    ]


@lowers("Input", "input_param", shape=[SHAPE])
def _input(b: GraphBuilder, layer: Layer) -> list[Value]:
    return declared_inputs(b, layer.tops, [shape["dim"] for shape in layer["shape"]])


@lowers("MemoryData", "memory_data_param", batch_size=1, channels=-1, height=-1, width=-1)
def _memory_data(b: GraphBuilder, layer: Layer) -> list[Value]:
    """Images, and their labels."""
    image = list(layer.options.values())
    return declared_inputs(b, layer.tops, [image, image[:1]][: len(layer.tops)])


@lowers("Parameter", "parameter_param", learns=True, shape=SHAPE)
def _parameter(b: GraphBuilder, layer: Layer) -> Value:
    return layer.blob(layer["shape"]["dim"])


@lowers("Split")
def _split(b: GraphBuilder, layer: Layer, x: Value) -> list[Value]:
    return [x] * len(layer.tops)


@lowers("Silence")
def _silence(b: GraphBuilder, layer: Layer, *unwanted: Value) -> list[Value]:
    return []


@lowers("Concat", "concat_param", axis=1, concat_dim=int)
def _concat(b: GraphBuilder, layer: Layer, first: Value, *others: Value) -> Value:
    return b.concat([first, *others], layer["axis"] if layer["concat_dim"] is None else layer["concat_dim"])


@lowers("Slice", "slice_param", axis=1, slice_dim=int, slice_point=[int])
def _slice(b: GraphBuilder, layer: Layer, x: Value) -> list[Value]:
    axis = layer["axis"] if layer["slice_dim"] is None else layer["slice_dim"]
    return cut_at(b, x, axis, layer["slice_point"], len(layer.tops))


@lowers("Flatten", "flatten_param", axis=1, end_axis=-1)
def _flatten(b: GraphBuilder, layer: Layer, x: Value) -> Value:
    return b.flatten(x, layer["axis"], layer["end_axis"])


@lowers("Reshape", "reshape_param", shape=SHAPE, axis=0, num_axes=-1)
def _reshape(b: GraphBuilder, layer: Layer, x: Value) -> Value:
    """The shape replaces `num_axes` axes from `axis`. A 0 copies a size."""
    start = axis_of(layer["axis"], x.rank + 1)
    stop = layer.axes_from(start, x).stop
    sizes = [size or x.shape[axis_of(axis, x.rank)] for axis, size in enumerate(layer["shape"]["dim"], start)]
    return b.reshape_as_saved(x, [*x.shape[:start], *sizes, *x.shape[stop:]], "shape")


@lowers("Permute", "permute_param", order=[int])
def _permute(b: GraphBuilder, layer: Layer, x: Value) -> Value:
    return b.transpose(x, [*layer["order"], *(axis for axis in range(x.rank) if axis not in layer["order"])])


@lowers("Tile", "tile_param", axis=1, tiles=int)
def _tile(b: GraphBuilder, layer: Layer, x: Value) -> Value:
    tiled = axis_of(layer["axis"], x.rank)
    return b.tile(x, [layer.positive("tiles") if axis == tiled else 1 for axis in range(x.rank)])


@lowers("Crop", "crop_param", axis=2, offset=[int])
def _crop(b: GraphBuilder, layer: Layer, x: Value, like: Value) -> Value:
    count, offsets = x.rank - axis_of(layer["axis"], x.rank), layer["offset"] or [0]
    if len(offsets) not in (1, count):
        raise ModelError(f"{count} axes cannot have {len(offsets)} offsets")
    return cropped(b, x, like.shape, offsets * (count // len(offsets)))


@lowers("ShuffleChannel", "shuffle_channel_param", group=1)
def _shuffle_channel(b: GraphBuilder, layer: Layer, x: Value) -> Value:
    return shuffled_channels(b, x, layer["group"])


def _rows(b: GraphBuilder, table: Value, indices: Value) -> Value:
    """Caffe keeps indices as floats."""
    return b.gather(table, b.cast(b.require(indices, indices >= 0, "an index must not be negative"), I64))


@lowers("BatchReindex")
def _batch_reindex(b: GraphBuilder, layer: Layer, x: Value, indices: Value) -> Value:
    return _rows(b, x, b.reshape(indices, [indices.size]))


@lowers(
    "Embed", "embed_param", learns=True, num_output=0, input_dim=0, bias_term=True, weight_filler=None, bias_filler=None
)
def _embed(b: GraphBuilder, layer: Layer, indices: Value) -> Value:
    y = _rows(b, layer.blob([layer.positive("input_dim"), layer.positive("num_output")]), indices)
    return y + layer.blob(y.shape[-1:]) if layer["bias_term"] else y


@lowers("Filter")
def _filter(b: GraphBuilder, layer: Layer, first: Value, second: Value, *others: Value) -> list[Value]:
    """The last input says which items of the others' batch stay."""
    chosen = b.true_positions(others[-1] if others else second)
    return [b.gather(x, chosen) for x in [first, second, *others][:-1]]
