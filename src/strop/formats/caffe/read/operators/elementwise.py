"""Activations, and arithmetic between blobs."""

import functools
import math
from collections.abc import Callable

from strop.builder import GraphBuilder
from strop.builder.movement import axis_of
from strop.errors import ModelError
from strop.formats.caffe.read.registry import Layer, lowers
from strop.ir.dims import Shape
from strop.ir.graph import Value
from strop.ir.types import F32

_PLAIN: dict[str, Callable[[GraphBuilder, Value], Value]] = {
    "AbsVal": lambda _, x: abs(x),
    "BNLL": GraphBuilder.softplus,
    "Mish": GraphBuilder.mish,
    "ReLU6": GraphBuilder.relu6,
    "Sigmoid": GraphBuilder.sigmoid,
    "TanH": GraphBuilder.tanh,
}


@lowers(" ".join(_PLAIN))
def _plain(b: GraphBuilder, layer: Layer, x: Value) -> Value:
    return _PLAIN[layer.type](b, x)


@lowers("ReLU", "relu_param", negative_slope=0.0)
def _relu(b: GraphBuilder, layer: Layer, x: Value) -> Value:
    return b.leaky_relu(x, layer["negative_slope"]) if layer["negative_slope"] else b.relu(x)


@lowers("PReLU", "prelu_param", learns=True, channel_shared=False, filler=dict)
def _prelu(b: GraphBuilder, layer: Layer, x: Value) -> Value:
    return b.prelu(x, layer.blob([] if layer["channel_shared"] else x.shape[1:2], "filler"))


@lowers("ELU", "elu_param", alpha=1.0)
def _elu(b: GraphBuilder, layer: Layer, x: Value) -> Value:
    return b.elu(x, layer["alpha"])


@lowers("Swish", "swish_param", beta=1.0)
def _swish(b: GraphBuilder, layer: Layer, x: Value) -> Value:
    return x * b.sigmoid(x * layer["beta"])


@lowers("Clip", "clip_param", min=float, max=float)
def _clip(b: GraphBuilder, layer: Layer, x: Value) -> Value:
    if None not in (layer["min"], layer["max"]) and layer["min"] > layer["max"]:
        raise ModelError(f"min must not be above max, got {layer['min']} and {layer['max']}")
    return b.clip(x, layer["min"], layer["max"])


@lowers("Threshold", "threshold_param", threshold=0.0)
def _threshold(b: GraphBuilder, layer: Layer, x: Value) -> Value:
    return b.cast(x > layer["threshold"], F32)


@lowers("Dropout", "dropout_param", dropout_ratio=0.5, scale_train=True)
def _dropout(b: GraphBuilder, layer: Layer, x: Value) -> Value:
    return x if layer["scale_train"] else x * (1 - layer["dropout_ratio"])


@lowers("Power", "power_param", power=1.0, scale=1.0, shift=0.0)
def _power(b: GraphBuilder, layer: Layer, x: Value) -> Value:
    inner: Value = x * layer["scale"] + layer["shift"]
    return inner if layer["power"] == 1 else b.map("pow", inner, layer["power"])


def _log_of_base(layer: Layer) -> float:
    base = layer["base"]
    if base != -1 and not (base > 0 and (base != 1 or layer.type == "Exp")):
        raise ModelError(f"{base} cannot be its base")
    return 1 if base == -1 else math.log(base)


@lowers("Exp", "exp_param", base=-1.0, scale=1.0, shift=0.0)
def _exp(b: GraphBuilder, layer: Layer, x: Value) -> Value:
    return b.map("exp", (x * layer["scale"] + layer["shift"]) * _log_of_base(layer))


@lowers("Log", "log_param", base=-1.0, scale=1.0, shift=0.0)
def _log(b: GraphBuilder, layer: Layer, x: Value) -> Value:
    return b.map("log", x * layer["scale"] + layer["shift"]) * (1 / _log_of_base(layer))


@lowers("Eltwise", "eltwise_param", operation="SUM", coeff=[float], stable_prod_grad=None)
def _eltwise(b: GraphBuilder, layer: Layer, *terms: Value) -> Value:
    functions = {"PROD": "mul", "0": "mul", "SUM": "add", "1": "add", "MAX": "max", "2": "max"}
    if layer["operation"] not in functions:
        raise ModelError(f"the operation must be PROD, SUM or MAX, got {layer['operation']}")
    function, factors = functions[layer["operation"]], layer["coeff"] or [1] * len(terms)
    if len(factors) != len(terms):
        raise ModelError(f"{len(terms)} inputs need as many coefficients, got {len(factors)}")
    scaled = [x if k == 1 or function != "add" else x * k for x, k in zip(b.alike(terms), factors, strict=True)]
    return functools.reduce(functools.partial(b.map, function), scaled)


def _covered(layer: Layer, x: Value) -> Shape:
    """The sizes of the axes that a learned scale or bias has."""
    if layer["num_axes"] == 0:
        return ()
    return x.shape[layer.axes_from(axis_of(layer["axis"], x.rank), x)]


def _lined_up(b: GraphBuilder, layer: Layer, x: Value, operand: Value) -> Value:
    """The operand's axes start at `axis`."""
    if not operand.rank:
        return operand
    axis = axis_of(layer["axis"], x.rank)
    with b.rules() as rules:
        rules.require(axis + operand.rank <= x.rank, f"{operand.type} does not fit into {x.type} at axis {axis}")
        for size, target in zip(operand.shape, x.shape[axis:], strict=False):
            rules.stretches(size, target)
    return b.reshape(operand, [*operand.shape, *[1] * (x.rank - axis - operand.rank)])


@lowers("Scale", "scale_param", learns=True, axis=1, num_axes=1, bias_term=False, filler=dict, bias_filler=dict)
def _scale(b: GraphBuilder, layer: Layer, x: Value, factor: Value | None = None) -> Value:
    factor = factor or layer.blob(_covered(layer, x), "filler")
    y = x * _lined_up(b, layer, x, factor)
    return y + _lined_up(b, layer, x, layer.blob(factor.shape, "bias_filler")) if layer["bias_term"] else y


@lowers("Bias", "bias_param", learns=True, axis=1, num_axes=1, filler=dict)
def _bias(b: GraphBuilder, layer: Layer, x: Value, bias: Value | None = None) -> Value:
    return x + _lined_up(b, layer, x, bias or layer.blob(_covered(layer, x), "filler"))


@lowers("Axpy")
def _axpy(b: GraphBuilder, layer: Layer, gate: Value, x: Value, y: Value) -> Value:
    """From squeeze-and-excitation networks."""
    return x * b.reshape(gate, [*x.shape[:2], *[1] * (x.rank - 2)]) + y
