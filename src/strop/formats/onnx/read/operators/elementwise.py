"""Arithmetic, logic, activations and casts."""

import functools
import math
from collections.abc import Callable

from strop.builder import GraphBuilder
from strop.builder.movement import axis_of
from strop.errors import ModelError, UnsupportedError
from strop.formats.onnx.read.registry import OPERATORS, Node, operator
from strop.formats.onnx.tensors import element_type
from strop.ir.graph import Value
from strop.ir.types import BOOL, F32, F64, I32, OBJECT, U8, DType, is_float, is_integer, working_type

_SAME_NAME = (
    *("Abs", "Neg", "Sign", "Not", "Floor", "Ceil", "Round", "Sqrt", "Exp", "Expm1", "Log", "Log1p", "Erf", "Sigmoid"),
    *("Sin", "Cos", "Tan", "Asin", "Acos", "Atan", "Sinh", "Cosh", "Tanh", "Asinh", "Acosh", "Atanh"),
)
_BINARY = {
    **{name: name.lower() for name in ("Add", "Sub", "Mul", "Div", "And", "Or", "Xor", "Less")},
    **{f"Bitwise{name}": name.lower() for name in ("And", "Or", "Xor")},
    "LessOrEqual": "less_equal",
}
_SWAPPED = {"Greater": "less", "GreaterOrEqual": "less_equal"}
_VARIADIC = {"Sum": "add", "Mean": "add", "Min": "min", "Max": "max"}
_EXPONENT_ROUNDING = {"up": 0x7FFFFF, "nearest": 0x400000, "down": 0}  # what to add to a float32's bits


def scaled(x: Value, factor: float) -> Value:
    return x if factor == 1 else x * factor


def _real(b: GraphBuilder, x: Value) -> Value:
    return b.widened(x) if is_float(x.dtype) else b.cast(x, F64)


def _selu(b: GraphBuilder, node: Node, x: Value) -> Value:
    alpha, gamma = (1.6732, 1.0507) if node.version < 6 else (1.6732632423543772, 1.0507009873554805)
    return b.elu(x, node.get("alpha", alpha)) * float(node.get("gamma", gamma))


def _shrink(b: GraphBuilder, node: Node, x: Value) -> Value:
    limit, bias = node.get("lambd", 0.5), node.get("bias", 0.0)
    return b.where(x < -limit, x + bias, b.where(x > limit, x - bias, 0))


# Functions of a real tensor. Affine and ScaledTanh were experimental operators of the first opsets.
_ACTIVATIONS: dict[str, Callable[[GraphBuilder, Node, Value], Value]] = {
    "Affine": lambda b, n, x: x * n.get("alpha", 1.0) + n.get("beta", 0.0),
    "Celu": lambda b, n, x: b.where(x < 0, b.map("expm1", x / n.get("alpha", 1.0)) * n.get("alpha", 1.0), x),
    "Elu": lambda b, n, x: b.elu(x, n.get("alpha", 1.0)),
    "Gelu": lambda b, n, x: b.gelu(x, approximate=n.keyword("approximate", "none", "tanh") == "tanh"),
    "HardSigmoid": lambda b, n, x: b.hard_sigmoid(x, n.get("alpha", 0.2), n.get("beta", 0.5)),
    "HardSwish": lambda b, n, x: b.hard_swish(x),
    "LeakyRelu": lambda b, n, x: b.leaky_relu(x, n.get("alpha", 0.01)),
    "Mish": lambda b, n, x: x * b.map("tanh", b.softplus(x)),
    "ParametricSoftplus": lambda b, n, x: b.softplus(x * n["beta"]) * n["alpha"],
    "Reciprocal": lambda b, n, x: 1 / x,
    "ScaledTanh": lambda b, n, x: b.map("tanh", x * n["beta"]) * n["alpha"],
    "Selu": _selu,
    "Shrink": _shrink,
    "Softplus": lambda b, n, x: b.softplus(x),
    "Softsign": lambda b, n, x: x / (abs(x) + 1),
    "Swish": lambda b, n, x: x * b.map("sigmoid", scaled(x, n.get("alpha", 1.0))),
    "ThresholdedRelu": lambda b, n, x: b.where(x > n.get("alpha", 1.0), x, 0),
}


@operator(*_ACTIVATIONS)
def activation(b: GraphBuilder, node: Node, x: Value) -> Value:
    return b.restore_type(_ACTIVATIONS[node.op](b, node, _real(b, x)), x.dtype)


@operator(*_SAME_NAME)
def unary(b: GraphBuilder, node: Node, x: Value) -> Value:
    return b.restore_type(b.map("erf", _real(b, x)), x.dtype) if node.op == "Erf" else b.map(node.op.lower(), x)


@operator("BitwiseNot")
def bitwise_not(b: GraphBuilder, node: Node, x: Value) -> Value:
    return ~x


@operator("Relu")
def relu(b: GraphBuilder, node: Node, x: Value) -> Value:
    return b.relu(x)


def activated(b: GraphBuilder, node: Node, x: Value) -> Value:
    """For an operator that names its activation: `node` describes that as a node of its own."""
    if node.op not in (*_ACTIVATIONS, "Relu", "Sigmoid", "Tanh"):
        raise UnsupportedError(f"there is no activation {node.op!r}")
    result: Value = OPERATORS[node.op].lower(b, node, x)
    return result


@operator("PRelu")
def prelu(b: GraphBuilder, node: Node, x: Value, slope: Value) -> Value:
    if node.version < 7 and slope.rank == 1 and x.rank > 1 and slope.size == x.shape[1]:
        slope = b.along(slope, 1, x.rank)
    return b.leaky_relu(x, slope)


@operator("Clip")
def clip(b: GraphBuilder, node: Node, x: Value, low: Value | None = None, high: Value | None = None) -> Value:
    if not (low or high):
        return b.clip(x, node.get("min"), node.get("max"))
    return b.clip(x, low and b.reshape(low, ()), high and b.reshape(high, ()))


def _aligned(b: GraphBuilder, node: Node, x: Value, y: Value) -> Value:
    """Before opset 7, the second operand may start at any axis of the first."""
    if node.version >= 7 or not node.get("broadcast") or node.get("axis") is None:
        return y
    return b.reshape(y, y.shape + (1,) * (x.rank - axis_of(node["axis"], max(x.rank, 1)) - y.rank))


@operator(*_BINARY, *_SWAPPED)
def binary(b: GraphBuilder, node: Node, x: Value, y: Value) -> Value:
    y = _aligned(b, node, x, y)
    return b.map(_SWAPPED[node.op], y, x) if node.op in _SWAPPED else b.map(_BINARY[node.op], x, y)


@operator("Equal", python="on strings")
def equal(b: GraphBuilder, node: Node, x: Value, y: Value) -> Value:
    if x.dtype == y.dtype == OBJECT:
        return b.callback("string_equal", [x, y], [(BOOL, b.broadcast_shape(x.shape, y.shape))])[0]
    return b.map("equal", x, _aligned(b, node, x, y))


@operator("Pow")
def power(b: GraphBuilder, node: Node, x: Value, y: Value) -> Value:
    y = _aligned(b, node, x, y)
    common = x.dtype if x.dtype == y.dtype else F64 if is_integer(x.dtype) and is_float(y.dtype) else None
    common = working_type(x.dtype) if common is None else common
    return b.restore_type(b.cast(x, common) ** b.cast(y, common), x.dtype)


@operator("Mod")
def modulo(b: GraphBuilder, node: Node, x: Value, y: Value) -> Value:
    return b.map("rem" if node.get("fmod") else "mod", x, y)


@operator("BitShift")
def bit_shift(b: GraphBuilder, node: Node, x: Value, y: Value) -> Value:
    return b.map(node.choice("direction", None, {"LEFT": "shift_left", "RIGHT": "shift_right"}), x, y)


@operator(*_VARIADIC)
def variadic(b: GraphBuilder, node: Node, first: Value, *others: Value) -> Value:
    result = functools.reduce(functools.partial(b.map, _VARIADIC[node.op]), others, first)
    return result / (1 + len(others)) if node.op == "Mean" else result


@operator("Where")
def where(b: GraphBuilder, node: Node, condition: Value, x: Value, y: Value) -> Value:
    return b.where(condition, x, y)


@operator("IsNaN")
def is_nan(b: GraphBuilder, node: Node, x: Value) -> Value:
    return ~b.map("equal", x, x)


@operator("IsInf")
def is_inf(b: GraphBuilder, node: Node, x: Value) -> Value:
    above, below = (b.map("equal", b.widened(x), limit) for limit in (math.inf, -math.inf))
    return (above & bool(node.get("detect_positive", 1))) | (below & bool(node.get("detect_negative", 1)))


def convert(b: GraphBuilder, node: Node, x: Value, dtype: DType) -> Value:
    """A cast that follows the node's `saturate` and `round_mode`."""
    if x.dtype == dtype:
        return x
    if OBJECT in (x.dtype, dtype) and "c" not in (x.dtype.kind, dtype.kind):
        return b.callback("string_cast", [x], [(dtype, x.shape)], {"dtype": dtype.name})[0]
    saturate = bool(node.get("saturate", 1))
    if dtype.name == "float8_e8m0fnu":
        return b.bitcast(_exponent(b, node, b.cast(x, F32), saturate), dtype)
    return b.saturating_cast(x, dtype) if saturate and dtype.name.startswith("float8") else b.cast(x, dtype)


def _exponent(b: GraphBuilder, node: Node, x: Value, saturate: bool) -> Value:
    """The biased exponent of a power of two near x; 255 stands for NaN."""
    bits = b.bitcast(x, I32) & 0x7FFFFFFF
    rounded = (b.clip(bits, high=0x7F800000) + node.choice("round_mode", "up", _EXPONENT_ROUNDING)) >> 23
    smallest = 0x400000  # 2⁻¹²⁷, which is denormal in float32
    if saturate:
        return b.cast(b.where(bits > 0x7F800000, 255, b.where(bits <= smallest, 0, b.clip(rounded, high=254))), U8)
    return b.cast(b.where(bits < smallest, 255, b.where(bits <= smallest, 0, rounded)), U8)


@operator("Cast", python="to and from strings")
def cast(b: GraphBuilder, node: Node, x: Value) -> Value:
    return convert(b, node, x, element_type(node["to"]))


@operator("CastLike", python="to and from strings")
def cast_like(b: GraphBuilder, node: Node, x: Value, like: Value) -> Value:
    return convert(b, node, x, like.dtype)


@operator("BitCast")
def bit_cast(b: GraphBuilder, node: Node, x: Value) -> Value:
    dtype = element_type(node["to"])
    if dtype == BOOL and x.dtype.itemsize != 1:
        raise ModelError(f"{x.dtype.name} is not as wide as bool")
    return b.cast(b.bitcast(x, U8), BOOL) if dtype == BOOL else b.bitcast(x, dtype)
