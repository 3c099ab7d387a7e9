"""Convolution and pooling. PyTorch's images are channels-first, and may lack the batch axis."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Literal, TypeAlias

from strop.builder import GraphBuilder
from strop.builder.images import channels_first, channels_last, columns_to_image, places_of_maxima
from strop.builder.windows import per_axis, rounded_up, windows_over
from strop.errors import ModelError
from strop.formats.pytorch.read.operators.linear import factors
from strop.formats.pytorch.read.registry import Node, operator
from strop.ir import dims
from strop.ir.dims import Dim
from strop.ir.graph import Value
from strop.ir.types import F32, is_float
from strop.ops.spatial import Window

Ints: TypeAlias = Sequence[int]


def each_rank(*patterns: str) -> list[str]:
    """The names for one, two and three spatial axes, with `{}` in the place of their number."""
    return [pattern.format(rank) for pattern in patterns for rank in (1, 2, 3)]


def spatial_rank(n: Node) -> int:
    return next(int(character) for character in n.name if character.isdigit())


def batched(b: GraphBuilder, x: Value, rank: int, layer: Callable[[Value], Sequence[Value]]) -> list[Value]:
    """The layer's results on an image of `rank` spatial axes, which gets a batch axis meanwhile if it has none."""
    if x.rank - rank not in (1, 2):
        raise ModelError(f"{x.type} is not an image of {rank} spatial axes")
    return list(layer(x)) if x.rank == rank + 2 else [b.squeeze(y, 0) for y in layer(x[None])]


@operator("convolution _convolution", *each_rank("conv{}d", "conv_transpose{}d"), ranks="2+ 3+")
def convolution(
    b: GraphBuilder,
    n: Node,
    x: Value,
    weight: Value,
    bias: Value | None = None,
    stride: Ints = (1,),
    padding: Sequence[Dim] | Literal["same", "valid"] = (0,),
    dilation: Ints = (1,),
    transposed: bool = False,
    output_padding: Sequence[Dim] = (0,),
    groups: int = 1,
) -> Value:
    x, weight = factors(b, n, x, weight)
    bias = bias and b.cast(bias, x.dtype)
    sides = padding if isinstance(padding, str) else [(amount, amount) for amount in padding]

    def layer(image: Value) -> list[Value]:
        options = {"stride": stride, "padding": sides, "dilation": dilation, "groups": groups, "layout": "NCHW"}
        if transposed or "transpose" in n.name:
            return [b.conv_transpose(image, weight, bias, output_padding=output_padding, **options)]  # type: ignore[arg-type]
        return [b.conv(image, weight, bias, **options)]  # type: ignore[arg-type]

    return batched(b, x, weight.rank - 2, layer)[0]


@operator(*each_rank("max_pool{}d", "max_pool{}d_with_indices"))
def max_pool(
    b: GraphBuilder,
    n: Node,
    x: Value,
    kernel_size: Ints,
    stride: Ints = (),
    padding: Ints = (0,),
    dilation: Ints = (1,),
    ceil_mode: bool = False,
) -> list[Value]:
    def layer(image: Value) -> list[Value]:
        windows = windows_over(image.shape[2:], kernel_size, stride or kernel_size, padding, dilation)
        windows = list(map(rounded_up, windows, image.shape[2:])) if ceil_mode else windows
        y = channels_first(b, b.pool("max", channels_last(b, image), windows))
        return [y, places_of_maxima(b, image, y, windows)] if n.wants(1) else [y]

    return batched(b, x, spatial_rank(n), layer)


@operator(*each_rank("avg_pool{}d"))
def average_pool(
    b: GraphBuilder,
    n: Node,
    x: Value,
    kernel_size: Ints,
    stride: Ints = (),
    padding: Ints = (0,),
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Value:
    def layer(image: Value) -> list[Value]:
        windows = windows_over(image.shape[2:], kernel_size, stride or kernel_size, padding)
        counted = [(w.before, w.after) for w in windows] if count_include_pad else None
        windows = list(map(rounded_up, windows, image.shape[2:])) if ceil_mode else windows
        image = channels_last(b, image)
        if divisor_override is None:
            return [channels_first(b, b.average_pool(image, windows, counted=counted))]
        return [channels_first(b, b.pool("add", image, windows) / divisor_override)]

    return batched(b, x, spatial_rank(n), layer)[0]


def _adaptive_windows(b: GraphBuilder, length: Dim, count: Dim) -> tuple[Value, Value]:
    """[count, longest] places, of which a short window repeats its last, and which of them are not such repeats."""
    cells = b.iota(count)[:, None]
    divisor = dims.maximum(count, 1)
    first, stop = cells * length // divisor, (cells * length + (length + count - 1)) // divisor
    places = first + b.iota(dims.ceildiv(length, divisor) + 1)
    return b.map("min", places, stop - 1), places < stop


def _even_windows(lengths: Sequence[Dim], counts: Sequence[Dim]) -> list[Window] | None:
    sizes = [dims.floordiv(length, count) for length, count in zip(lengths, counts, strict=True)]
    known = dims.known(sizes)
    if known is None or 0 in known or any(s * c != n for s, c, n in zip(sizes, counts, lengths, strict=True)):
        return None
    return [Window(size, size) for size in known]


@operator(*each_rank("adaptive_avg_pool{}d"), "_adaptive_avg_pool2d _adaptive_avg_pool3d")
def adaptive_average_pool(b: GraphBuilder, n: Node, x: Value, output_size: Sequence[Dim]) -> Value:
    counts = per_axis(output_size, spatial_rank(n), "the output size")

    def layer(image: Value) -> list[Value]:
        if all(count == 1 for count in counts):
            return [b.global_avg_pool(image, keep=True, layout="NCHW")]
        if windows := _even_windows(image.shape[2:], counts):
            return [channels_first(b, b.average_pool(channels_last(b, image), windows))]
        image = b.widened(image) if is_float(image.dtype) else b.cast(image, F32)
        for axis, count in enumerate(counts, 2):
            places, inside = _adaptive_windows(b, image.shape[axis], count)
            inside = b.reshape(inside, inside.shape + (1,) * (image.rank - 1 - axis))
            total = b.sum(b.where(inside, b.gather(image, places, axis), 0), axis + 1)
            image = total / b.sum(b.cast(inside, total.dtype), 1)
        return [image]

    return batched(b, x, len(counts), layer)[0]


@operator(*each_rank("adaptive_max_pool{}d"))
def adaptive_max_pool(b: GraphBuilder, n: Node, x: Value, output_size: Sequence[Dim]) -> list[Value]:
    counts = per_axis(output_size, spatial_rank(n), "the output size")

    def layer(image: Value) -> list[Value]:
        if all(count == 1 for count in counts) and not n.wants(1):
            return [b.global_max_pool(image, keep=True, layout="NCHW")]
        space = image.shape[2:]
        indices = b.expand(b.reshape(b.iota(dims.product(space)), space), image.shape)
        for axis in reversed(range(2, image.rank)):  # so that the first maximum in row-major order wins
            places, _ = _adaptive_windows(b, image.shape[axis], counts[axis - 2])
            under = b.gather(image, places, axis)
            best = b.arg_reduce("max", under, axis + 1, keep=True)
            indices = b.squeeze(b.gather_elements(b.gather(indices, places, axis), best, axis + 1), axis + 1)
            image = b.reduce("max", under, axis + 1)
        return [image, indices]

    return batched(b, x, len(counts), layer)


@operator("im2col")
def to_columns(
    b: GraphBuilder, n: Node, x: Value, kernel_size: Ints, dilation: Ints, padding: Ints, stride: Ints
) -> Value:
    def layer(image: Value) -> list[Value]:
        windows = windows_over(image.shape[2:], kernel_size, stride, padding, dilation)
        y = b.pad(image, [0, 0, *(w.before for w in windows)], [0, 0, *(w.after for w in windows)])
        for axis, w in ((3, windows[1]), (2, windows[0])):
            starts = b.iota(replace(w, before=0, after=0).count(y.shape[axis])) * w.stride
            y = b.gather(y, b.iota(w.size)[:, None] * w.dilation + starts, axis)
        y = b.transpose(y, [0, 1, 2, 4, 3, 5])
        return [b.reshape(y, [y.shape[0], dims.product(y.shape[1:4]), dims.product(y.shape[4:])])]

    return batched(b, x, 2, layer)[0]


@operator("col2im")
def from_columns(
    b: GraphBuilder,
    n: Node,
    x: Value,
    output_size: Sequence[Dim],
    kernel_size: Ints,
    dilation: Ints,
    padding: Ints,
    stride: Ints,
) -> Value:
    lengths = per_axis(output_size, 2, "the output size")
    windows = windows_over(lengths, kernel_size, stride, padding, dilation)
    return batched(b, x, 1, lambda columns: [columns_to_image(b, columns, lengths, windows)])[0]
