"""The layers that networks are written in, with plain arguments and either layout."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Literal, TypeAlias

import numpy as np
import numpy.typing as npt

from strop.builder.movement import axis_of
from strop.builder.windows import Padding, PerAxis, as_ratio, per_axis, rounded_up, whole, windows_over
from strop.errors import ModelError
from strop.ir import dims
from strop.ir.dims import Dim
from strop.ir.graph import Value
from strop.ir.types import F32, Array, show_shape
from strop.ops.spatial import Sampling, Window

if TYPE_CHECKING:
    from strop.builder.core import GraphBuilder, Operand

Layout: TypeAlias = Literal["NCHW", "NHWC"]
Weights: TypeAlias = "Operand | os.PathLike[str] | Callable[[], npt.ArrayLike]"

_CHANNEL_AXES = {"NCHW": 1, "NHWC": -1}


def channel_axis(layout: str) -> int:
    if layout not in _CHANNEL_AXES:
        raise ModelError(f"the layout must be 'NCHW' or 'NHWC', got {layout!r}")
    return _CHANNEL_AXES[layout]


def _read_npy(path: str | os.PathLike[str]) -> Array:
    try:
        with Path(path).open("rb") as file:
            return np.lib.format.read_array(file)
    except OSError as error:
        raise ModelError(f"cannot read the weights {os.fspath(path)}: {error.strerror}") from None
    except ValueError as error:
        raise ModelError(f"{os.fspath(path)} is not a .npy file of numbers: {error}") from None


def weights(b: GraphBuilder, source: Weights, dtype: npt.DTypeLike = F32, *, name: str | None = None) -> Value:
    """A constant from an array, a .npy file or a function that gives an array. A Trainer knows it by `name`."""
    if isinstance(source, Value):
        return b.tensor(source)
    data = _read_npy(source) if isinstance(source, str | os.PathLike) else source() if callable(source) else source
    if (array := np.asarray(data)).dtype.kind not in "biufV":
        raise ModelError(f"weights must be numbers, got {type(data).__name__}")
    if not array.ndim and name is None:
        return b.constant(array, dtype)
    if name is None:
        name = f"weights.{b.unnamed_weights}"
        b.unnamed_weights += 1
    return b.as_weight(b.constant(array, dtype), name, learnt=True)


def _weights_for(b: GraphBuilder, x: Value, source: Weights) -> Value:
    return b.weights(source, F32 if x.quantization else x.dtype)


def _channels(b: GraphBuilder, layout: Layout | None) -> int:
    return channel_axis(b.layout if layout is None else layout)


def _image(b: GraphBuilder, x: Value, layout: Layout | None) -> Value:
    """Channels-last, as the operators want it."""
    if not isinstance(x, Value):
        raise ModelError(f"expected a value from the builder, got {type(x).__name__}: use `input` or `constant`")
    if x.rank < 3:
        raise ModelError(f"an image has a batch, channels and at least one spatial axis, got {x.type}")
    return b.move_axis(x, _channels(b, layout), -1)


def _laid_out(b: GraphBuilder, image: Value, layout: Layout | None, bias: Weights | None = None) -> Value:
    return b.move_axis(b.scale(image, bias=bias, layout="NHWC"), -1, _channels(b, layout))


def _per_channel(b: GraphBuilder, x: Value, source: Weights, what: str, layout: Layout | None) -> Value:
    axis, vector = axis_of(_channels(b, layout), x.rank), _weights_for(b, x, source)
    if vector.size != 1:
        with b.rules() as rules:
            rules.equal(vector.size, x.shape[axis], f"the length of the {what} and the number of channels")
    return b.along(vector, 0, x.rank - axis)


def _filter(b: GraphBuilder, x: Value, source: Weights, order: str, wanted: str) -> tuple[Value, tuple[int, ...]]:
    """The weights as [*window, *wanted], and the window's size."""
    weights, space = _weights_for(b, x, source), x.rank - 2
    if sorted(order.replace("HW", "*")) != ["*", "I", "O"]:
        raise ModelError(f"weights_layout must be an order of O, I and HW, such as 'HWIO', got {order!r}")
    if weights.rank != x.rank:
        raise ModelError(f"the weights must have {x.rank} axes, as the input has, got {show_shape(weights.shape)}")
    names = order.replace("HW", "*" * space)
    first = names.index("*")
    weights = b.transpose(weights, [*range(first, first + space), *map(names.index, wanted)])
    if (size := dims.known(weights.shape[:-2])) is None:
        raise ModelError(f"the size of a filter cannot vary, got {show_shape(weights.shape[:-2])}")
    return weights, size


def conv(
    b: GraphBuilder,
    x: Value,
    weights: Weights,
    bias: Weights | None = None,
    *,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    layout: Layout | None = None,
    weights_layout: str = "OIHW",
) -> Value:
    """The weights are [outputs, inputs / groups, *window], unless `weights_layout` gives another order."""
    image = _image(b, x, layout)
    filter_, size = _filter(b, x, weights, weights_layout, "IO")
    windows = windows_over(image.shape[1:-1], size, stride, padding, dilation)
    return _laid_out(b, b.convolve(image, filter_, windows, groups=groups), layout, bias)


def conv_transpose(
    b: GraphBuilder,
    x: Value,
    weights: Weights,
    bias: Weights | None = None,
    *,
    stride: PerAxis = 1,
    padding: Padding = 0,
    output_padding: PerAxis = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    layout: Layout | None = None,
    weights_layout: str = "IOHW",
) -> Value:
    """The weights are [inputs, outputs / groups, *window]. Padding crops; "same" leaves length × stride."""
    image = _image(b, x, layout)
    filter_, size = _filter(b, x, weights, weights_layout, "IO")
    filter_ = b.grouped_by_output(filter_, groups)
    windows = windows_over(image.shape[1:-1], size, stride, padding, dilation)
    for axis, extra in enumerate(per_axis(output_padding, len(size), "output_padding")):
        w = windows[axis]
        if isinstance(padding, str) and padding == "same":
            before = max(w.span - w.stride, 0) // 2
            w = replace(w, before=before, after=w.span - w.stride - before)
        windows[axis] = replace(w, after=w.after - whole(extra, "output_padding", 0))
    return _laid_out(b, b.convolve_transposed(image, filter_, windows, groups=groups), layout, bias)


def max_pool(
    b: GraphBuilder,
    x: Value,
    size: PerAxis,
    *,
    stride: PerAxis | None = None,
    padding: Padding = 0,
    ceil: bool = False,
    layout: Layout | None = None,
) -> Value:
    """The stride is the size by default. With `ceil`, the last window may overhang the end."""
    image = _image(b, x, layout)
    windows, _ = _pooling(b, image, size, stride, padding, ceil)
    return _laid_out(b, b.pool("max", image, windows), layout)


def avg_pool(
    b: GraphBuilder,
    x: Value,
    size: PerAxis,
    *,
    stride: PerAxis | None = None,
    padding: Padding = 0,
    ceil: bool = False,
    count_padding: bool = False,
    layout: Layout | None = None,
) -> Value:
    """As `max_pool`. With `count_padding`, padding counts as zeros; an overhang never does."""
    image = _image(b, x, layout)
    windows, padded = _pooling(b, image, size, stride, padding, ceil)
    return _laid_out(b, b.average_pool(image, windows, counted=padded if count_padding else None), layout)


def _pooling(
    b: GraphBuilder, image: Value, size: PerAxis, stride: PerAxis | None, padding: Padding, ceil: bool
) -> tuple[list[Window], list[tuple[Dim, Dim]]]:
    windows = windows_over(image.shape[1:-1], size, size if stride is None else stride, padding)
    padded = [(w.before, w.after) for w in windows]
    return list(map(rounded_up, windows, image.shape[1:])) if ceil else windows, padded


def global_avg_pool(b: GraphBuilder, x: Value, *, keep: bool = False, layout: Layout | None = None) -> Value:
    """[batch, channels]; `keep` leaves the spatial axes with size 1."""
    y = b.mean(_image(b, x, layout), range(1, x.rank - 1), keep=keep)
    return _laid_out(b, y, layout)


def global_max_pool(b: GraphBuilder, x: Value, *, keep: bool = False, layout: Layout | None = None) -> Value:
    return _laid_out(b, b.reduce("max", _image(b, x, layout), range(1, x.rank - 1), keep=keep), layout)


def resize(
    b: GraphBuilder,
    x: Value,
    size: Dim | Sequence[Dim] | None = None,
    *,
    scale: float | Sequence[float] | None = None,
    mode: Literal["nearest", "linear"] = "nearest",
    align_corners: bool = False,
    layout: Layout | None = None,
) -> Value:
    """To `size`, or to floor(length × scale). Nearest takes element floor(i × old length / new length)."""
    if (size is None) == (scale is None):
        raise ModelError("resize takes either a size or a scale")
    if mode not in ("nearest", "linear") or (align_corners and mode != "linear"):
        raise ModelError(f"mode must be 'linear', or 'nearest' without align_corners, got {mode!r}")
    image = _image(b, x, layout)
    lengths = image.shape[1:-1]
    if size is None:
        ratios = list(map(as_ratio, per_axis(scale, len(lengths), "scale")))
        size = [n * ratio.numerator // ratio.denominator for n, ratio in zip(lengths, ratios, strict=True)]
    samplings = []
    for axis, (old, given) in enumerate(zip(lengths, per_axis(size, len(lengths), "size"), strict=True), 1):
        new = whole(given, "the new size", 1)
        if align_corners:
            samplings.append(Sampling(axis, new, old - 1, 0, dims.maximum(new - 1, 1)))
        else:
            samplings.append(Sampling(axis, new, 2 * old, old - new if mode == "linear" else 0, 2 * new))
    return _laid_out(b, b.resample(image, samplings, linear=mode == "linear"), layout)


def dense(b: GraphBuilder, x: Value, weights: Weights, bias: Weights | None = None) -> Value:
    """Over the last axis, with weights [outputs, inputs]."""
    matrix = _weights_for(b, x, weights)
    if matrix.rank != 2:
        raise ModelError(f"the weights must be [outputs, inputs], got {show_shape(matrix.shape)}")
    return b.scale(x @ b.transpose(matrix, [1, 0]), bias=bias, layout="NHWC")


def scale(
    b: GraphBuilder,
    x: Value,
    factor: Weights | None = None,
    bias: Weights | None = None,
    *,
    layout: Layout | None = None,
) -> Value:
    """x × factor + bias, each with one number for each channel or one for all."""
    x = x if factor is None else x * _per_channel(b, x, factor, "factor", layout)
    return x if bias is None else x + _per_channel(b, x, bias, "bias", layout)


def batch_norm(
    b: GraphBuilder,
    x: Value,
    factor: Weights | None,
    bias: Weights | None,
    mean: Weights,
    variance: Weights,
    *,
    epsilon: float = 1e-5,
    layout: Layout | None = None,
) -> Value:
    """(x − mean) / sqrt(variance + epsilon) × factor + bias, for each channel."""
    given = {"factor": 1 if factor is None else factor, "bias": 0 if bias is None else bias}
    given |= {"mean": mean, "variance": variance}
    gamma, beta, centre, spread = (_per_channel(b, x, source, what, layout) for what, source in given.items())
    centre, spread = b.as_statistic(centre), b.as_statistic(spread)
    return (x - centre) * (gamma / b.map("sqrt", spread + epsilon)) + beta


def layer_norm(
    b: GraphBuilder, x: Value, factor: Weights | None = None, bias: Weights | None = None, *, epsilon: float = 1e-5
) -> Value:
    """Over the last axis."""
    return b.scale(b.normalize(x, epsilon=epsilon), factor, bias, layout="NHWC")


def prelu(b: GraphBuilder, x: Value, slope: Weights, *, layout: Layout | None = None) -> Value:
    return b.leaky_relu(x, _per_channel(b, x, slope, "slope", layout))
