"""Convolutions, and the attributes that describe a sliding window."""

from collections.abc import Sequence
from dataclasses import replace

from strop.builder import GraphBuilder, images
from strop.builder.images import channels_first, channels_last, filter_size
from strop.errors import ModelError
from strop.formats.common.registry import check_rank
from strop.formats.onnx.read.registry import Node, counted, operator
from strop.ir import dims
from strop.ir.dims import Dim
from strop.ir.graph import Value
from strop.ops.spatial import Window


def auto_pad(node: Node) -> str:
    return node.keyword("auto_pad", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER", "") or "NOTSET"


def stated_windows(node: Node, sizes: Sequence[int]) -> list[Window]:
    """With the node's strides, dilations and explicit pads."""
    rank = len(sizes)
    strides, dilations = (node.get(name) or [1] * rank for name in ("strides", "dilations"))
    pads = (auto_pad(node) == "NOTSET" and node.get("pads")) or [0] * (2 * rank)
    if (len(strides), len(dilations), len(pads)) != (rank, rank, 2 * rank):
        raise ModelError(f"strides {strides}, dilations {dilations} and pads {pads} do not suit {rank} spatial axes")
    if min(pads, default=0) < 0 or min(sizes, default=0) < 1:
        raise ModelError(f"a window of size {list(sizes)} cannot have the pads {pads}")
    if list(sizes) != (node.get("kernel_shape") or list(sizes)):
        raise ModelError(f"kernel_shape is {node['kernel_shape']}, but the weights have a filter of {list(sizes)}")
    return [Window(*fields) for fields in zip(sizes, strides, dilations, pads, pads[rank:], strict=False)]


def windows_over(node: Node, sizes: Sequence[int], lengths: Sequence[Dim]) -> list[Window]:
    if len(sizes) != len(lengths):
        raise ModelError(f"a window of size {list(sizes)} does not suit {len(lengths)} spatial axes")
    windows, mode = stated_windows(node, sizes), auto_pad(node)
    if not mode.startswith("SAME"):
        return windows
    return [w.same(length, extra_first=mode == "SAME_LOWER") for w, length in zip(windows, lengths, strict=True)]


def convolved(b: GraphBuilder, node: Node, x: Value, weights: Value) -> Value:
    """Of a channels-last image with weights in ONNX's order."""
    windows = windows_over(node, filter_size(b, weights), x.shape[1:-1])
    with b.rules() as rules:  # as in ONNX Runtime. That no later axis is empty keeps the formulas for sizes simple
        for window, length in zip(windows, x.shape[1:-1], strict=True):
            message = f"a window of {window.span} does not fit an axis of size {{}}"
            rules.guard(window.count(length) - 1, False, message, length)
    return b.convolve(x, b.transpose(weights, [*range(2, weights.rank), 1, 0]), windows, groups=node.get("group", 1))


@operator("Conv", ranks="3+ 3+ 0|1")
def conv(b: GraphBuilder, node: Node, x: Value, weights: Value, bias: Value | None = None) -> Value:
    y = convolved(b, node, channels_last(b, x), weights)
    return channels_first(b, y + bias if bias else y)


@operator("ConvTranspose", ranks="3+ 3+ 0|1")
def conv_transpose(b: GraphBuilder, node: Node, x: Value, weights: Value, bias: Value | None = None) -> Value:
    sizes, groups, mode = filter_size(b, weights), node.get("group", 1), auto_pad(node)
    rank = len(sizes)
    check_rank(x, str(weights.rank), "the input")
    extras, wanted = (
        counted(node.get("output_padding") or [0] * rank, rank, "output paddings"),
        node.get("output_shape"),
    )
    if wanted and len(wanted) not in (rank, rank + 2):
        raise ModelError(f"output_shape {wanted} does not suit {rank} spatial axes")
    windows = []
    for axis, (w, length, extra) in enumerate(zip(stated_windows(node, sizes), x.shape[2:], extras, strict=True)):
        if wanted or mode.startswith("SAME"):
            size = wanted[axis - rank] if wanted else length * w.stride
            excess = (length - 1) * w.stride + w.span + extra - size
            before = (dims.maximum(excess, 0) + (mode != "SAME_UPPER")) // 2
            w = replace(w, before=before, after=excess - before)
        windows.append(replace(w, after=w.after - extra))
    y = b.convolve_transposed(
        channels_last(b, x), images.transposed_filters(b, weights, groups), windows, groups=groups
    )
    return channels_first(b, y + bias if bias else y)


@operator("Col2Im", ranks="3 1 1")
def columns_to_image(b: GraphBuilder, node: Node, x: Value, image_shape: Value, block_shape: Value) -> Value:
    blocks = node.integers(block_shape, "the block's shape")
    return images.columns_to_image(b, x, b.dims(image_shape, low=0), stated_windows(node, blocks))
