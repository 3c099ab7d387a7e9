"""Activations, softmax and dropout."""

from collections.abc import Callable, Mapping
from typing import Any, Literal

from strop.builder import GraphBuilder
from strop.formats.pytorch.read.registry import Node, operator
from strop.ir.graph import Value
from strop.ir.types import BOOL

_SELU_ALPHA, _SELU_SCALE = 1.6732632423543772, 1.0507009873554805

_PLAIN: dict[str, Callable[[GraphBuilder, Value], Value]] = {
    "relu": lambda b, x: b.relu(x),
    "relu6": lambda b, x: b.relu6(x),
    "silu": lambda b, x: b.silu(x),
    "mish": lambda b, x: b.mish(x),
    "hardswish": lambda b, x: b.hard_swish(x),
    "hardsigmoid": lambda b, x: b.hard_sigmoid(x),
    "log_sigmoid": lambda b, x: -b.softplus(-x),
    "selu": lambda b, x: b.elu(x, _SELU_ALPHA) * _SELU_SCALE,
}


@operator(*_PLAIN)
def plain(b: GraphBuilder, n: Node, x: Value) -> Value:
    return _PLAIN[n.name](b, n.operand(x))


@operator("gelu")
def gelu(b: GraphBuilder, n: Node, x: Value, approximate: Literal["none", "tanh"] = "none") -> Value:
    return b.gelu(n.operand(x), approximate=approximate == "tanh")


@operator("hardtanh")
def hard_tanh(b: GraphBuilder, n: Node, x: Value, min_val: float = -1, max_val: float = 1) -> Value:
    low = max(min_val, 0) if x.dtype.kind == "u" else min_val
    return b.clip(*n.operands(x, low, max_val))


@operator("leaky_relu")
def leaky_relu(b: GraphBuilder, n: Node, x: Value, negative_slope: float = 0.01) -> Value:
    return b.leaky_relu(*n.operands(x, negative_slope))


@operator("prelu _prelu_kernel")
def prelu(b: GraphBuilder, n: Node, x: Value, weight: Value) -> Value:
    if n.name == "prelu":
        weight = b.along(weight, 1, x.rank) if x.rank > 1 else b.reshape(weight, ())
    return b.leaky_relu(*n.operands(x, weight))


@operator("elu")
def elu(b: GraphBuilder, n: Node, x: Value, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Value:
    x = n.operand(x)
    y = b.elu(x, alpha) if input_scale == 1 else b.where(x > 0, x, b.map("expm1", x * input_scale) * alpha)
    return y if scale == 1 else y * scale


@operator("celu")
def celu(b: GraphBuilder, n: Node, x: Value, alpha: float = 1) -> Value:
    x = n.operand(x)
    return b.where(x > 0, x, b.map("expm1", x / alpha) * alpha)


@operator("softplus")
def softplus(b: GraphBuilder, n: Node, x: Value, beta: float = 1, threshold: float = 20) -> Value:
    x = n.operand(x)
    return b.where(x * beta > threshold, x, b.softplus(x * beta) / beta)


@operator("threshold")
def threshold_(b: GraphBuilder, n: Node, x: Value, threshold: float, value: float) -> Value:
    x, limit, fill = n.operands(x, threshold, value)
    return b.where(x <= limit, fill, x)


@operator("hardshrink softshrink")
def shrink(b: GraphBuilder, n: Node, x: Value, lambd: float = 0.5) -> Value:
    x = n.operand(x)
    return b.where(abs(x) <= lambd, 0, x if n.name == "hardshrink" else x - b.map("sign", x) * lambd)


@operator("glu")
def gated(b: GraphBuilder, n: Node, x: Value, dim: int = -1) -> Value:
    values, gates = b.split(n.operand(x), 2, dim)
    return values * b.sigmoid(gates)


@operator("softmax _softmax special_softmax _safe_softmax", lifts=True)
def softmax(b: GraphBuilder, n: Node, x: Value, dim: int) -> Value:
    y = b.softmax(x := n.operand(x), dim)
    if n.name != "_safe_softmax":
        return y
    return b.where(b.map("equal", b.reduce("max", x, dim, keep=True), float("-inf")), 0, y)


@operator("log_softmax _log_softmax special_log_softmax", lifts=True)
def log_softmax(b: GraphBuilder, n: Node, x: Value, dim: int) -> Value:
    return b.log_softmax(n.operand(x), dim)


def dropped(b: GraphBuilder, x: Value, share: float, keeps_whole: int = 0) -> tuple[Value, Value]:
    """The result, and which elements were kept. The last `keeps_whole` axes are dropped together."""
    kept = b.random_uniform(x.shape[: x.rank - keeps_whole] + (1,) * keeps_whole) >= share
    return x * (b.cast(kept, x.dtype) * (1 / (1 - share) if share < 1 else 0)), kept


def _drops_nothing(arguments: Mapping[str, Any]) -> bool:
    return not (arguments.get("train") and arguments.get("p"))


@operator("dropout feature_dropout", view=_drops_nothing, inverse="reshape")
def dropout(b: GraphBuilder, n: Node, x: Value, p: float, train: bool) -> Value:
    whole = max(x.rank - 2, 0) if n.name == "feature_dropout" else 0
    return dropped(b, n.operand(x), p, whole)[0] if train and p else x


@operator("alpha_dropout feature_alpha_dropout", view=_drops_nothing, inverse="reshape")
def alpha_dropout(b: GraphBuilder, n: Node, x: Value, p: float, train: bool) -> Value:
    """What is dropped becomes SELU's lowest value. The result is then brought back to the old mean and variance."""
    if not (train and p):
        return x
    x, lowest = n.operand(x), -_SELU_ALPHA * _SELU_SCALE
    _, kept = dropped(b, x, p, max(x.rank - 2, 0) if n.name.startswith("feature") else 0)
    return (b.where(kept, x, lowest) - lowest * p) * (((lowest**2 * p + 1) * (1 - p)) ** -0.5 if 0 < p < 1 else 0)


@operator("native_dropout")
def dropout_with_mask(b: GraphBuilder, n: Node, x: Value, p: float, train: bool = True) -> tuple[Value, Value]:
    return dropped(b, n.operand(x), p) if train else (x, b.full(x.shape, True, BOOL))
