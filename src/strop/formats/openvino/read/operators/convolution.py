"""Convolutions. OpenVINO's images are channels-first and strop's channels-last, so each is wrapped in moves."""

from collections.abc import Sequence
from dataclasses import replace

from strop.builder import GraphBuilder, images, sampling
from strop.builder.images import channels_first, channels_last, filter_size
from strop.errors import ModelError
from strop.formats.openvino.read.registry import Node, operator
from strop.ir import dims
from strop.ir.dims import Dim
from strop.ir.graph import Value
from strop.ops.spatial import Window


def auto_pad(n: Node) -> str:
    return n.keyword("auto_pad", "explicit", "notset", "valid", "same_upper", "same_lower", "auto")


def stated_windows(n: Node, sizes: Sequence[int]) -> list[Window]:
    """With the node's strides, dilations and explicit pads."""
    ones, zeros, padded = [1] * len(sizes), [0] * len(sizes), auto_pad(n) in ("explicit", "notset")
    if min(sizes, default=0) < 1:
        raise ModelError(f"a window cannot have the size {list(sizes)}")
    steps = [n.integers(name, ones, count=len(sizes), least=1) for name in ("strides", "dilations")]
    pads = [n.integers(name, zeros, count=len(sizes)) if padded else zeros for name in ("pads_begin", "pads_end")]
    return [Window(*fields) for fields in zip(sizes, *steps, *pads, strict=True)]


def windows_over(n: Node, sizes: Sequence[int], lengths: Sequence[Dim]) -> list[Window]:
    if len(sizes) != len(lengths):
        raise ModelError(f"a window of size {list(sizes)} does not suit {len(lengths)} spatial axes")
    windows, mode = stated_windows(n, sizes), auto_pad(n)
    if mode in ("explicit", "notset", "valid"):
        return windows
    return [w.same(length, extra_first=mode == "same_lower") for w, length in zip(windows, lengths, strict=True)]


def _ungrouped(b: GraphBuilder, n: Node, x: Value, weights: Value) -> tuple[Value, int]:
    """Grouped weights have an axis for the group in front of the others."""
    grouped = n.type.startswith("Group")
    if weights.rank != x.rank + grouped or 0 in weights.shape:
        raise ModelError(f"the weights {weights.type} do not suit {x.type}")
    if not grouped:
        return weights, 1
    groups, each, *rest = weights.shape
    groups = b.assume(groups, "the number of groups")
    return b.reshape(weights, [groups * each, *rest]), groups


@operator("Convolution", "GroupConvolution", ranks="3+")
def convolution(b: GraphBuilder, n: Node, x: Value, weights: Value) -> Value:
    weights, groups = _ungrouped(b, n, x, weights)
    windows = windows_over(n, filter_size(b, weights), x.shape[2:])
    for axis, w in enumerate(windows):
        if isinstance(w.before, int) and isinstance(w.after, int):  # negative padding crops
            first, last = max(-w.before, 0), max(-w.after, 0)
            x = b.narrow(x, 2 + axis, first, x.shape[2 + axis] - first - last)
            windows[axis] = replace(w, before=w.before + first, after=w.after + last)
    filters = b.transpose(weights, [*range(2, weights.rank), 1, 0])
    return channels_first(b, b.convolve(channels_last(b, x), filters, windows, groups=groups))


@operator("ConvolutionBackpropData", "GroupConvolutionBackpropData", ranks="3+")
def transposed_convolution(b: GraphBuilder, n: Node, x: Value, weights: Value, wanted: Value | None = None) -> Value:
    weights, groups = _ungrouped(b, n, x, weights)
    windows, mode = stated_windows(n, filter_size(b, weights)), auto_pad(n)
    extras = n.integers("output_padding", [0] * len(windows), count=len(windows), least=0)
    for axis, (w, length, extra) in enumerate(zip(windows, x.shape[2:], extras, strict=True)):
        if wanted:
            excess = (length - 1) * w.stride + w.span + extra - n.sizes(wanted, low=0, count=len(windows))[axis]
            same = mode.startswith("same")
            before = (dims.maximum(excess, 0) + (mode == "same_upper")) // 2 if same else w.before
            w = replace(w, before=before, after=excess - before)
        windows[axis] = replace(w, after=w.after - extra)
    filters = images.transposed_filters(b, weights, groups)
    return channels_first(b, b.convolve_transposed(channels_last(b, x), filters, windows, groups=groups))


@operator("DeformableConvolution", ranks="4 4 4 4")
def deformable(b: GraphBuilder, n: Node, x: Value, offsets: Value, weights: Value, mask: Value | None = None) -> Value:
    windows = windows_over(n, filter_size(b, weights), x.shape[2:])
    groups = n.positive("group", 1), n.positive("deformable_group", 1)
    counts = [w.count(length) for w, length in zip(windows, x.shape[2:], strict=True)]
    n.expect(offsets, [x.shape[0], 2 * groups[1] * dims.product(weights.shape[2:]), *counts], "the offsets")
    fading = n.flag("bilinear_interpolation_pad")
    return sampling.deformed_convolution(b, x, weights, offsets, mask, windows, groups, fading=fading)


@operator("Col2Im", ranks="2|3")
def columns_to_image(b: GraphBuilder, n: Node, x: Value, size: Value, block: Value) -> Value:
    windows = stated_windows(n, n.axes(block, "the block's shape", count=2))
    y = images.columns_to_image(b, x if x.rank == 3 else x[None], n.sizes(size, low=0, count=2), windows)
    return y if x.rank == 3 else y[0]


@operator("ExtractImagePatches", ranks="4")
def image_patches(b: GraphBuilder, n: Node, x: Value) -> Value:
    n = n.recast(n.type, n.opset, {"dilations": n.integers("rates")})
    windows = windows_over(n, n.integers("sizes"), x.shape[2:])
    y = b.pad(x, [0, 0, *(w.before for w in windows)], [0, 0, *(w.after for w in windows)])
    for axis, w, length in zip((2, 4), windows, x.shape[2:], strict=True):
        y = b.gather(y, b.iota(w.size)[:, None] * w.dilation + b.iota(w.count(length)) * w.stride, axis)
    batch, channels, rows, height, columns, width = y.shape
    return b.reshape(b.transpose(y, [0, 2, 4, 1, 3, 5]), [batch, rows * columns * channels, height, width])
