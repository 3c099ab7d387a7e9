"""Normalisations and reductions."""

from strop.builder import GraphBuilder
from strop.builder.movement import axis_of
from strop.errors import ModelError, UnsupportedError
from strop.formats.caffe.read.registry import Layer, lowers
from strop.formats.common.caffe_layers import channel_response_norm, running_norm
from strop.ir.graph import Value
from strop.ir.types import F32


@lowers("BatchNorm", "batch_norm_param", learns=True, use_global_stats=True, eps=1e-5, moving_average_fraction=None)
def _batch_norm(b: GraphBuilder, layer: Layer, x: Value) -> Value:
    *sums, count = (layer.blob(shape) for shape in (x.shape[1:2], x.shape[1:2], ()))
    if not layer["use_global_stats"]:
        return b.normalize(x, [0, *range(2, x.rank)], epsilon=layer["eps"])
    return running_norm(b, x, sums, float(b.array(count)), layer["eps"])


@lowers("BN", "bn_param", learns=True, bn_mode="LEARN", scale_filler=dict, shift_filler=dict)
def _folded_batch_norm(b: GraphBuilder, layer: Layer, x: Value) -> Value:
    """SegNet's, once its script has folded the statistics into the scale and the shift."""
    if layer["bn_mode"] != "INFERENCE":
        raise UnsupportedError("bn_mode must be INFERENCE: run SegNet's compute_bn_statistics.py on the weights")
    return b.scale(x, layer.blob(x.shape[1:2], "scale_filler"), layer.blob(x.shape[1:2], "shift_filler"))


@lowers(
    "LRN", "lrn_param", local_size=5, alpha=1.0, beta=0.75, k=1.0, norm_region=("ACROSS_CHANNELS", "WITHIN_CHANNEL")
)
def _local_response_norm(b: GraphBuilder, layer: Layer, x: Value) -> Value:
    if (size := layer.positive("local_size")) % 2 == 0:
        raise ModelError(f"local_size must be odd, got {size}")
    if layer["norm_region"] == "ACROSS_CHANNELS":
        return channel_response_norm(b, x, size, layer["alpha"], layer["beta"], layer["k"])
    mean = b.avg_pool(x * x, size, stride=1, padding=size // 2, count_padding=True)
    return x * b.map("pow", mean * layer["alpha"] + 1, -layer["beta"])  # Caffe leaves k out here


@lowers("MVN", "mvn_param", normalize_variance=True, across_channels=False, eps=1e-9)
def _mean_variance_norm(b: GraphBuilder, layer: Layer, x: Value) -> Value:
    axes = range(1 if layer["across_channels"] else 2, x.rank)
    y = x - b.mean(x, axes, keep=True)
    return y / (b.map("sqrt", b.mean(y * y, axes, keep=True)) + layer["eps"]) if layer["normalize_variance"] else y


@lowers("Normalize", "norm_param", learns=True, across_spatial=True, channel_shared=True, eps=1e-10, scale_filler=dict)
def _normalize(b: GraphBuilder, layer: Layer, x: Value) -> Value:
    total = b.sum(x * x, range(1, x.rank) if layer["across_spatial"] else 1, keep=True)
    factor = layer.blob([] if layer["channel_shared"] else x.shape[1:2], "scale_filler")
    return b.scale(x / b.map("sqrt", total + layer["eps"]), factor)


@lowers("Softmax", "softmax_param", axis=1)
def _softmax(b: GraphBuilder, layer: Layer, x: Value) -> Value:
    return b.softmax(x, layer["axis"])


@lowers("Reduction", "reduction_param", operation="SUM", axis=0, coeff=1.0)
def _reduction(b: GraphBuilder, layer: Layer, x: Value) -> Value:
    terms = {"SUM": lambda: x, "ASUM": lambda: abs(x), "SUMSQ": lambda: x * x, "MEAN": lambda: x}
    if (operation := layer["operation"]) not in terms:
        raise ModelError(f"the operation must be one of {', '.join(terms)}, got {operation}")
    reduce = b.mean if operation == "MEAN" else b.sum
    return reduce(terms[operation](), range(axis_of(layer["axis"], x.rank), x.rank)) * float(layer["coeff"])


@lowers("ArgMax", "argmax_param", out_max_val=False, top_k=1, axis=int)
def _arg_max(b: GraphBuilder, layer: Layer, x: Value) -> Value:
    """Of equal elements, the last comes first."""
    rows, axis = (b.flatten(x), 1) if layer["axis"] is None else (x, axis_of(layer["axis"], x.rank))
    if (count := layer.positive("top_k")) == 1:
        values, places = b.reduce("max", rows, axis, keep=True), b.arg_reduce("max", rows, axis, keep=True, last=True)
    else:
        values, places = b.top_k(b.flip(rows, axis), count, axis)
        places = -places + (rows.shape[axis] - 1)
    places = b.cast(places, F32)
    if layer["axis"] is not None:
        return values if layer["out_max_val"] else places
    return b.unsqueeze(b.stack([places, values] if layer["out_max_val"] else [places], 1), range(3, x.rank))
