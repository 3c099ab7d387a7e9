"""Activations, and arithmetic between tensors."""

import functools
from collections.abc import Callable
from typing import TypeAlias

from strop.builder import GraphBuilder
from strop.errors import ModelError, UnsupportedError
from strop.formats.tengine.read.registry import Call, lowers
from strop.ir.dims import product
from strop.ir.graph import Value

Unary: TypeAlias = Callable[[GraphBuilder, Value], Value]

_COMPOSED: dict[str, Unary] = {
    "copy": lambda _, x: x,
    "square": lambda _, x: x * x,
    "rsqrt": lambda b, x: 1 / b.map("sqrt", x),
    "reciprocal": lambda _, x: 1 / x,
    "relu1": lambda b, x: b.clip(x, -1, 1),
    "relu6": GraphBuilder.relu6,
    "mish": GraphBuilder.mish,
    "softplus": GraphBuilder.softplus,
    "hardswish": GraphBuilder.hard_swish,  # Tengine ignores its parameters
    "zeroslike": lambda b, x: b.full(x.shape, 0.0),
}
_SPELLINGS = {"Dropout": "copy", "Noop": "copy", "Cast": "copy", "Logistic": "sigmoid", "AbsVal": "abs"}
_UNARY = "abs neg floor ceil square sqrt rsqrt exp log sin cos tan asin acos atan reciprocal tanh"

_ELTWISE_UNARY = {7: "rsqrt", 11: "log", 12: "exp", 13: "sqrt", 14: "floor", 15: "square"}
_ELTWISE_BINARY = {0: "mul", 2: "add", 4: "sub", 6: "max", 10: "div", 16: "pow"}
_ELTWISE_SCALAR = {1: "mul", 3: "add", 5: "sub", 8: "min"}
_ELTWISE_POWER = 17


def _applied(b: GraphBuilder, function: str, x: Value) -> Value:
    return _COMPOSED[function](b, x) if function in _COMPOSED else b.map(function, x)


@lowers("AbsVal Ceil Dropout GELU Logistic Mish Noop Reciprocal ReLU1 ReLU6 Sigmoid Softplus Tanh ZerosLike")
@lowers("Cast", "", "source target")  # its tensors have the same types
@lowers("HardSwish", "", "alpha:float beta:float")
def _plain(b: GraphBuilder, n: Call, x: Value) -> Value:
    return _applied(b, _SPELLINGS.get(n.type, n.type.lower()), x)


@lowers("Unary", "type")
def _unary(b: GraphBuilder, n: Call, x: Value) -> Value:
    return _applied(b, n.choice("type", dict(enumerate(_UNARY.split()))), x)


@lowers("ReLU", "", "slope:float")
def _relu(b: GraphBuilder, n: Call, x: Value) -> Value:
    return b.leaky_relu(x, n["slope"]) if n.get("slope") else b.relu(x)


@lowers("PReLU")
def _prelu(b: GraphBuilder, n: Call, x: Value, slope: Value) -> Value:
    return b.prelu(x, slope)


@lowers("Clip", "max:float min:float", most_inputs=3)
def _clip(b: GraphBuilder, n: Call, x: Value, *limits: Value) -> Value:
    return b.clip(x, n["min"], n["max"])


@lowers("HardSigmoid", "alpha:float beta:float")
def _hard_sigmoid(b: GraphBuilder, n: Call, x: Value) -> Value:
    return b.hard_sigmoid(x, n["alpha"], n["beta"])


@lowers("ELU", "alpha:float")
def _elu(b: GraphBuilder, n: Call, x: Value) -> Value:
    return b.elu(b.dequantize(x), n["alpha"])


@lowers("SELU", "alpha:float lambda:float")
def _selu(b: GraphBuilder, n: Call, x: Value) -> Value:
    return _elu(b, n, x) * float(n["lambda"])


def _lined_up(b: GraphBuilder, small: Value, large: Value) -> Value | None:
    """Tengine broadcasts by the number of elements: one, all, one for each channel, or one for each pixel."""
    if small.size == 1 and (small.rank <= large.rank or large.size != 1):
        return b.reshape(small, ())
    if small.size == large.size:
        return b.reshape(small, large.shape)
    if large.rank == small.rank and small.shape[0] != 1:  # a batch, which Tengine does not provide for
        return None
    if large.rank > 1 and small.size == large.shape[1]:
        return b.along(small, 1, large.rank)
    return b.reshape(small, large.shape[2:]) if large.rank > 2 and small.size == product(large.shape[2:]) else None


def _combined(b: GraphBuilder, function: str, x: Value, y: Value) -> Value:
    x, y = b.dequantize(x), b.dequantize(y)
    if second := _lined_up(b, y, x):
        return b.map(function, x, second)
    return b.map(function, _lined_up(b, x, y) or x, y)


@lowers("Eltwise", "type flavor", "+ shift:float power:float scale:float")
def _eltwise(b: GraphBuilder, n: Call, x: Value, y: Value | None = None) -> Value:
    if (kind := n["type"]) in _ELTWISE_UNARY:
        return _applied(b, _ELTWISE_UNARY[kind], x)
    if kind == _ELTWISE_POWER:
        inner, power = x * float(n.get("scale", 1)) + float(n.get("shift")), float(n.get("power", 1))
        return inner if power == 1 else inner**power
    if kind not in _ELTWISE_BINARY | _ELTWISE_SCALAR:
        raise UnsupportedError(f"there is no elementwise operation {kind}")
    if y is None:
        raise ModelError("it needs two inputs")
    if kind in _ELTWISE_SCALAR:
        return b.map(_ELTWISE_SCALAR[kind], x, b.reshape(y, [y.size])[0])
    return _combined(b, _ELTWISE_BINARY[kind], x, y)


@lowers("BroadMul")
def _broadcast_mul(b: GraphBuilder, n: Call, x: Value, gate: Value) -> Value:
    if gate.rank == 2 and gate.shape == x.shape[:2]:
        gate = b.unsqueeze(gate, range(2, x.rank))
    return _combined(b, "mul", x, gate)


@lowers("SquaredDifference")
def _squared_difference(b: GraphBuilder, n: Call, x: Value, y: Value) -> Value:
    return _applied(b, "square", _combined(b, "sub", x, y))


@lowers("Comparison", "type")
def _comparison(b: GraphBuilder, n: Call, x: Value, y: Value) -> Value:
    y = _lined_up(b, y, x) or y
    equal = b.map("equal", x, y)
    return n.choice("type", dict(enumerate([equal, ~equal, x > y, x >= y, x < y, x <= y])))


@lowers("Mean Maximum Minimum")
@lowers("AddN", "", "axis")  # Tengine does not read it
def _across_inputs(b: GraphBuilder, n: Call, *inputs: Value) -> Value:
    if n.type in ("Maximum", "Minimum"):
        return functools.reduce(functools.partial(b.map, n.type[:3].lower()), b.alike(inputs))
    return b.add_n(inputs) if n.type == "AddN" else b.add_n(inputs) / len(inputs)
