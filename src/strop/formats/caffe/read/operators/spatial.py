"""Convolution, inner products, pooling and resizing."""

from typing import Any

from strop.builder import GraphBuilder
from strop.builder.images import places_of_maxima
from strop.builder.movement import axis_of
from strop.builder.windows import per_axis, rounded_up, whole, windows_over
from strop.errors import ModelError, UnsupportedError
from strop.formats.caffe.read.registry import Layer, lowers
from strop.formats.common.caffe_layers import pooled
from strop.formats.common.registry import check_rank
from strop.ir import dims
from strop.ir.graph import Value
from strop.ir.types import I32
from strop.ops.spatial import Window

_SLIDING: dict[str, Any] = {"kernel_size": [int], "stride": [int], "pad": [int]}
_SLIDING |= {f"{name}_{side}": int for name in ("kernel", "stride", "pad") for side in "hw"}
_LINEAR: dict[str, Any] = {"num_output": 0, "bias_term": True, "weight_filler": dict, "bias_filler": dict, "axis": 1}
_CONVOLUTION: dict[str, Any] = _SLIDING | _LINEAR | {"dilation": [int], "group": 1, "force_nd_im2col": None}
_UNPOOLING: dict[str, Any] = {f"{name}_{side}": 0 for name in ("scale", "upsample") for side in "hw"}
_UNPOOLING |= {"pad_out_h": False, "pad_out_w": False}


def _sliding(layer: Layer, x: Value) -> list[list[int]]:
    """The window's size, stride and padding. Each is given for all axes, for each, or for height and width by name."""
    if x.rank < 3:
        raise ModelError(f"its input must be an image, got {x.type}")
    found = []
    for option, default in (("kernel_size", 0), ("stride", 1), ("pad", 0)):
        stem, given = option.removesuffix("_size"), layer[option] or [default]
        if (sides := [layer[f"{stem}_h"], layer[f"{stem}_w"]]) != [None, None]:
            given = [given[0] if side is None else side for side in sides]
        found.append(per_axis(given, x.rank - 2, option))
    return found


def _bias(layer: Layer) -> Value | None:
    return layer.blob([layer["num_output"]], "bias_filler") if layer["bias_term"] else None


@lowers(
    "Convolution Deconvolution ConvolutionDepthwise DepthwiseConvolution",
    "convolution_param",
    learns=True,
    **_CONVOLUTION,
)
def _convolution(b: GraphBuilder, layer: Layer, x: Value, *others: Value) -> list[Value]:
    """Every input meets the same weights."""
    size, stride, padding = _sliding(layer, x)
    if axis_of(layer["axis"], x.rank) != 1:
        raise UnsupportedError(f"the channels must be axis 1, got {layer['axis']}")
    inputs, outputs, groups = x.shape[1], layer.positive("num_output"), layer.positive("group")
    if layer.type == "ConvolutionDepthwise":  # it needs no `group`
        groups = whole(inputs, "the channels", 1) if isinstance(inputs, int) else outputs
    if outputs % groups:
        raise ModelError(f"{outputs} output channels cannot form {groups} groups")
    transposed = layer.type == "Deconvolution"
    channels = [inputs, outputs // groups] if transposed else [outputs, inputs // groups]
    weights = layer.blob([*channels, *(whole(n, "kernel_size", 1) for n in size)], "weight_filler")
    options: dict[str, Any] = {"stride": stride, "padding": padding, "dilation": layer["dilation"] or 1}
    convolve, bias = b.conv_transpose if transposed else b.conv, _bias(layer)
    return [convolve(image, weights, bias, groups=groups, **options) for image in (x, *others)]


@lowers("Im2col", "convolution_param", **_CONVOLUTION)
def _image_to_columns(b: GraphBuilder, layer: Layer, x: Value) -> Value:
    """Each channel becomes one for every tap of the window."""
    size, stride, padding = _sliding(layer, x)
    windows = windows_over(x.shape[2:], size, stride, padding, layer["dilation"] or 1)
    y, space = b.pad(x, [0, 0, *padding], [0, 0, *padding]), len(windows)
    for i, (w, length) in enumerate(zip(windows, x.shape[2:], strict=True)):
        taps = b.iota(w.size)[:, None] * w.dilation + b.iota(w.count(length)) * w.stride
        y = b.move_axis(b.gather(y, taps, 2 + 2 * i), 2 + 2 * i, 2 + i)
    return b.flatten(y, 1, 1 + space)


@lowers("InnerProduct", "inner_product_param", learns=True, transpose=False, **_LINEAR)
def _inner_product(b: GraphBuilder, layer: Layer, x: Value) -> Value:
    rows = b.flatten(x, layer["axis"])
    shape = [layer.positive("num_output"), rows.shape[-1]]
    weights = layer.blob(shape[::-1] if layer["transpose"] else shape, "weight_filler")
    return b.dense(rows, b.transpose(weights, [1, 0]) if layer["transpose"] else weights, _bias(layer))


@lowers(
    "Pooling",
    "pooling_param",
    pool=("MAX", "AVE"),
    global_pooling=False,
    round_mode=("CEIL", "FLOOR"),
    ceil_mode=True,  # a fork's spelling of round_mode
    **_SLIDING,
)
def _pooling(b: GraphBuilder, layer: Layer, x: Value) -> list[Value]:
    """A second top is the mask: where each maximum lies in its plane, as a float."""
    average, masked = layer["pool"] == "AVE", len(layer.tops) > 1
    if masked and average:
        raise ModelError("only a pooling of maxima has a mask")
    if layer["global_pooling"]:
        y = (b.global_avg_pool if average else b.global_max_pool)(x, keep=True)
        return [y, b.cast(b.reshape(b.arg_reduce("max", b.flatten(x, 2), 2), y.shape), x.dtype)] if masked else [y]
    size, stride, padding = _sliding(layer, x)
    windows = windows_over(x.shape[2:], size, stride, padding)
    if layer["ceil_mode"] and layer["round_mode"] == "CEIL":
        windows = [rounded_up(w, n, start_inside=any(padding)) for w, n in zip(windows, x.shape[2:], strict=True)]
    y = pooled(b, x, windows, average=average)
    return [y, b.cast(places_of_maxima(b, x, y, windows), x.dtype)] if masked else [y]


@lowers("SPP", "spp_param", pyramid_height=0, pool=("MAX", "AVE"))
def _spatial_pyramid(b: GraphBuilder, layer: Layer, x: Value) -> Value:
    """Level n pools the image into 2ⁿ by 2ⁿ bins."""
    if (lengths := dims.known(x.shape[2:])) is None:
        raise UnsupportedError("the size of its input must be fixed: give it with `shapes`")
    levels = []
    for bins in (2**level for level in range(min(layer.positive("pyramid_height"), 32))):
        sizes = [-(-n // bins) for n in lengths]
        pads = [(size * bins - n + 1) // 2 for size, n in zip(sizes, lengths, strict=True)]
        if any(pad >= size for pad, size in zip(pads, sizes, strict=True)):
            raise ModelError(f"{x.type} is too small for {bins} bins a side")
        windows = [rounded_up(Window(k, k, 1, p, p), n) for k, p, n in zip(sizes, pads, lengths, strict=True)]
        levels.append(pooled(b, x, windows, average=layer["pool"] == "AVE"))
    return levels[0] if len(levels) == 1 else b.concat(list(map(b.flatten, levels)), 1)


@lowers("Upsample", "upsample_param", scale=2.0, **_UNPOOLING)
def _upsample(b: GraphBuilder, layer: Layer, x: Value, mask: Value | None = None) -> Value:
    """With a pooling's mask it is SegNet's. Without, it is that of networks converted from Darknet and PyTorch."""
    if mask is None:
        if any(layer[option] for option in _UNPOOLING):
            raise ModelError("SegNet's options need a mask as the second bottom")
        return b.resize(x, scale=layer["scale"])
    x, mask = b.alike([x, mask])
    check_rank(x, "4", "its input")
    if not 0 < layer["scale"] <= dims.MAX_SIZE or layer["scale"] % 1:
        raise ModelError(f"with a mask, the scale must be a positive whole number, got {layer['scale']}")
    sides = zip("hw", x.shape[2:], strict=True)
    size = [n * (layer[f"scale_{side}"] or int(layer["scale"])) - layer[f"pad_out_{side}"] for side, n in sides]
    if layer["upsample_h"] and layer["upsample_w"]:
        size = [layer["upsample_h"], layer["upsample_w"]]
    planes = b.full([*x.shape[:2], dims.product(size)], 0, x.dtype)
    planes = b.scatter_elements(planes, b.cast(b.flatten(mask, 2), I32), b.flatten(x, 2), 2)
    return b.reshape(planes, [*x.shape[:2], *size])


@lowers("Interp", "interp_param", height=0, width=0, zoom_factor=1, shrink_factor=1, pad_beg=0, pad_end=0)
def _interp(b: GraphBuilder, layer: Layer, x: Value, like: Value | None = None) -> Value:
    """From DeepLab and PSPNet. Its padding can only crop, and its factors apply to the gaps between pixels."""
    if max(layer["pad_beg"], layer["pad_end"]) > 0 or bool(layer["height"]) != bool(layer["width"]):
        raise ModelError("its padding must not be positive, and it needs both a height and a width or neither")
    x = b.pad(x, *([0, 0, layer[side], layer[side]] for side in ("pad_beg", "pad_end")))
    size = [(n - 1) // layer.positive("shrink_factor") * layer.positive("zoom_factor") + 1 for n in x.shape[2:]]
    if like or layer["height"]:
        size = list(like.shape[2:]) if like else [layer["height"], layer["width"]]
    return b.resize(x, size, mode="linear", align_corners=True)
