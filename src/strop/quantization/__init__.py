"""Post-training quantization. This module is the public function; `job` does the work."""

from __future__ import annotations

import os
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from strop.errors import InputError
from strop.inputs.images import Fit
from strop.inputs.preprocessing import ChannelOrder, Layout, Preprocessing
from strop.quantization.schemes import (
    DEFAULT_BITS,
    DEFAULT_BLOCK_SIZE,
    DEFAULT_PERCENTILE,
    Calibration,
    Metric,
    Options,
    Scheme,
    require_one_of,
)

if TYPE_CHECKING:
    from strop.ir.graph import Graph


def quantize(
    graph: Graph,
    samples: Iterable[Any] | str | os.PathLike[str] | None = None,
    *,
    scheme: Scheme = "int8",
    calibration: Calibration = "mse",
    percentile: float = DEFAULT_PERCENTILE,
    per_channel: bool = True,
    bias_correction: bool = True,
    equalize: bool = True,
    compensate: bool = True,
    block_size: int = DEFAULT_BLOCK_SIZE,
    bits: float = DEFAULT_BITS,
    integer_io: bool = False,
    exclude: Iterable[str] = (),
    max_error: float | None = None,
    metric: Metric | None = None,
    fit: Fit = "stretch",
    mean: float | Sequence[float] | None = None,
    scale: float | Sequence[float] | None = None,
    channel_order: ChannelOrder = "rgb",
    layout: Layout | None = None,
) -> Graph:
    """A quantized copy of the graph, which `Session` runs and `save` writes.

    `samples` are real inputs: an iterable of feeds, which is read once; a folder of pictures or arrays; or an .npz.
    The schemes "dynamic", "weights-int8" and "weights-int4" need none. `percentile` serves that calibration alone.
    For an exported language model, a sample may be a list of tokens.

    With `equalize`, narrow channels of the activations are scaled up where the samples show a gain, and the weights
    make up for it. With `compensate`, 8-bit weights are rounded so that their errors cancel on the samples.

    In "weights-int4", `block_size` weights share a scale, and the most sensitive matrices get 8 bits for as long as
    the mean stays within `bits`. Samples make it lose much less.

    Inputs and outputs stay float unless `integer_io`. Layers stay float if `exclude` names them (by a node, a tensor
    or a pattern with *), and as far as is needed for the mean of `metric(expected, actual)` over the samples to be at
    most `max_error`. The metric gets two dicts of outputs, and by default is the worst output's relative error.

    A picture becomes (pixel − mean) × scale, with the last five options as in `strop run`.
    """
    from strop.quantization.job import run

    options = Options(
        scheme=scheme,
        calibration=calibration,
        percentile=percentile,
        per_channel=per_channel,
        bias_correction=bias_correction,
        equalize=equalize,
        compensate=compensate,
        block_size=block_size,
        bits=bits,
        integer_io=integer_io,
        exclude=(exclude,) if isinstance(exclude, str) else tuple(exclude or ()),
        max_error=max_error,
        metric=metric,
    )
    require_one_of("fit", fit, Fit)
    require_one_of("channel_order", channel_order, ChannelOrder)
    require_one_of("layout", layout or "nchw", Layout)
    preprocessing = Preprocessing(fit, _numbers("mean", mean), _numbers("scale", scale), channel_order, layout)
    return run(graph, samples, preprocessing, options).graph


def _numbers(name: str, given: float | Sequence[float] | None) -> tuple[float, ...] | None:
    try:
        return None if given is None else tuple(np.asarray_chkfinite(given, float).ravel().tolist())
    except (TypeError, ValueError):
        raise InputError(f"{name} must be a number, or one for each channel, got {given!r}") from None
