"""Arithmetic, logic, activations and conversions."""

import math
from collections.abc import Callable

from strop.builder import GraphBuilder
from strop.errors import ModelError
from strop.formats.openvino.read.operators.quantized import stored_as
from strop.formats.openvino.read.registry import Node, operator
from strop.formats.openvino.read.weights import carried, element_type
from strop.ir.graph import Value
from strop.ir.types import BOOL, F32, F64, DType, integer_range, is_float, is_integer

REAL_FUNCTIONS = (
    *("Sqrt", "Exp", "Log", "Erf", "Sigmoid", "Sin", "Cos", "Tan", "Asin", "Acos", "Atan"),
    *("Sinh", "Cosh", "Tanh", "Asinh", "Acosh", "Atanh"),
)
_BINARY = {
    **{"Add": "add", "Subtract": "sub", "Multiply": "mul", "Power": "pow", "Minimum": "min", "Maximum": "max"},
    **{"Mod": "rem", "FloorMod": "mod", "Equal": "equal", "Less": "less", "LessEqual": "less_equal"},
    **{f"{kind}{name}": name.lower() for kind in ("Logical", "Bitwise") for name in ("And", "Or", "Xor")},
    **{"Xor": "xor", "BitwiseLeftShift": "shift_left", "BitwiseRightShift": "shift_right"},
}
_COMPOSED: dict[str, Callable[[GraphBuilder, Node, Value, Value], Value]] = {
    "Divide": lambda b, n, x, y: x // y if is_integer(x.dtype) and n.flag("m_pythondiv", True) else x / y,
    "Greater": lambda b, n, x, y: x > y,
    "GreaterEqual": lambda b, n, x, y: x >= y,
    "NotEqual": lambda b, n, x, y: ~b.map("equal", x, y),
    "SquaredDifference": lambda b, n, x, y: (x - y) * (x - y),
}


def _rounded(b: GraphBuilder, n: Node, x: Value) -> Value:
    if n.keyword("mode", "half_to_even", "half_away_from_zero") == "half_to_even":
        return b.map("round", x)
    whole = b.map("floor", abs(x))
    return b.map("sign", x) * b.where(abs(x) - whole >= 0.5, whole + 1, whole)


def _is_infinite(b: GraphBuilder, n: Node, x: Value) -> Value:
    above, below = (b.map("equal", x, limit) for limit in (math.inf, -math.inf))
    return (above & n.flag("detect_positive", True)) | (below & n.flag("detect_negative", True))


_UNARY: dict[str, Callable[[GraphBuilder, Node, Value], Value]] = {
    "Abs": lambda b, n, x: abs(x),
    "BitwiseNot": lambda b, n, x: ~x,
    "Ceiling": lambda b, n, x: b.map("ceil", x) if is_float(x.dtype) else x,
    "Elu": lambda b, n, x: b.elu(x, n.real("alpha", 1.0)),
    "Floor": lambda b, n, x: b.map("floor", x) if is_float(x.dtype) else x,
    "Gelu": lambda b, n, x: b.gelu(x, approximate=n.keyword("approximation_mode", "erf", "tanh") == "tanh"),
    "HSigmoid": lambda b, n, x: b.hard_sigmoid(x),
    "HSwish": lambda b, n, x: b.hard_swish(x),
    "Identity": lambda b, n, x: x,
    "IsFinite": lambda b, n, x: abs(x) < math.inf,
    "IsInf": _is_infinite,
    "IsNaN": lambda b, n, x: ~b.map("equal", x, x),
    "LogicalNot": lambda b, n, x: ~b.cast(x, BOOL),
    "Mish": lambda b, n, x: b.mish(x),
    "Negative": lambda b, n, x: -x,
    "ReLU": lambda b, n, x: b.relu(x),
    "Round": lambda b, n, x: _rounded(b, n, x) if is_float(x.dtype) else x,
    "Sign": lambda b, n, x: b.map("sign", x),
    "SoftPlus": lambda b, n, x: b.softplus(x),
    "SoftSign": lambda b, n, x: x / (abs(x) + 1),
}


@operator(*_UNARY)
def unary(b: GraphBuilder, n: Node, x: Value) -> Value:
    return _UNARY[n.type](b, n, x)


@operator(*REAL_FUNCTIONS)
def real_function(b: GraphBuilder, n: Node, x: Value) -> Value:
    if is_float(x.dtype):
        return b.map(n.type.lower(), x)
    return b.cast(b.map("round", b.map(n.type.lower(), b.cast(x, F64))), x.dtype)


def _aligned(b: GraphBuilder, n: Node, x: Value, y: Value) -> Value:
    """In PaddlePaddle's broadcasting, the second operand may start at any axis of the first."""
    if (mode := n.keyword("auto_broadcast", "numpy", "none", "explicit", "pdpd")) != "pdpd":
        return y if mode == "numpy" else n.expect(y, x.shape, "the second input")
    axis = n.integer("auto_broadcast.auto_broadcast_axis", n.integer("auto_broadcast_axis", -1))
    if axis + y.rank > x.rank:
        raise ModelError(f"{y.type} does not fit into {x.type} at axis {axis}")
    return y if axis < 0 else b.reshape(y, y.shape + (1,) * (x.rank - axis - y.rank))


@operator(*_BINARY, *_COMPOSED)
def binary(b: GraphBuilder, n: Node, x: Value, y: Value) -> Value:
    y = _aligned(b, n, x, y)
    return _COMPOSED[n.type](b, n, x, y) if n.type in _COMPOSED else b.map(_BINARY[n.type], x, y)


@operator("Select")
def select(b: GraphBuilder, n: Node, condition: Value, x: Value, y: Value) -> Value:
    return b.where(b.cast(condition, BOOL), x, y)


@operator("Clamp")
def clamp(b: GraphBuilder, n: Node, x: Value) -> Value:
    low, high = n.real("min"), n.real("max")
    if low > high:
        raise ModelError(f"min must not be above max, got {low} and {high}")
    if is_integer(x.dtype):
        least, most = integer_range(x.dtype)
        low, high = (min(max(bound, least), most) for bound in (low, high))
        return b.clip(x, math.ceil(low), math.floor(high))
    return b.clip(x, *(None if abs(bound) > 3.4e38 else bound for bound in (low, high)))


@operator("PReLU")
def prelu(b: GraphBuilder, n: Node, x: Value, slope: Value) -> Value:
    per_channel = slope.rank == 1 and x.rank > 1 and (slope.size == x.shape[1] or slope.size != x.shape[-1])
    return b.leaky_relu(x, b.along(slope, 1, x.rank) if per_channel else slope)


@operator("Swish")
def swish(b: GraphBuilder, n: Node, x: Value, beta: Value | None = None) -> Value:
    return x * b.map("sigmoid", x * b.reshape(beta, ()) if beta else x)


@operator("HardSigmoid")
def hard_sigmoid(b: GraphBuilder, n: Node, x: Value, alpha: Value, beta: Value) -> Value:
    return b.clip(x * b.reshape(alpha, ()) + b.reshape(beta, ()), 0, 1)


@operator("Selu")
def selu(b: GraphBuilder, n: Node, x: Value, alpha: Value, gain: Value) -> Value:
    return b.where(x < 0, b.map("expm1", x) * b.reshape(alpha, ()), x) * b.reshape(gain, ())


def _converted(b: GraphBuilder, n: Node, x: Value, dtype: DType) -> Value:
    if is_float(x.dtype) and carried(dtype) != dtype and n.translation.version > 10:
        return b.cast(b.cast(x, dtype), F32)
    return stored_as(b, x, dtype) or b.cast(x, carried(dtype))


@operator("Convert")
def convert(b: GraphBuilder, n: Node, x: Value) -> Value:
    return _converted(b, n, x, element_type(n.text("destination_type")))


@operator("ConvertLike")
def convert_like(b: GraphBuilder, n: Node, x: Value, like: Value) -> Value:
    return _converted(b, n, x, like.dtype)


@operator("ConvertPromoteTypes")
def promote(b: GraphBuilder, n: Node, x: Value, y: Value) -> list[Value]:
    """The file has the common type on its ports."""
    return [b.cast(v, carried(element_type(n.layer.outputs[0].precision))) for v in (x, y)]
