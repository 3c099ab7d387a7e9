"""The gradients of elementwise operators. At a kink, each takes the side that PyTorch takes."""

import math
from collections.abc import Callable

from strop.builder import GraphBuilder
from strop.ir.graph import Value
from strop.ir.types import F32, integer_range
from strop.ops.base import Op
from strop.ops.composites import Activation
from strop.ops.elementwise import Cast, Map, Require, Where
from strop.ops.gradients import Detach
from strop.ops.quantized import Dequantize, Quantize, Reinterpret
from strop.passes.gradients.engine import Differentiator, Term, rule, tolerant
from strop.passes.matching import uniform

Slope = Callable[[GraphBuilder, Value, Value], Value]  # from x and y

_BOUNDED: dict[str, Slope] = {
    "abs": lambda b, x, y: tolerant(b, "sign", x),
    "sin": lambda b, x, y: b.map("cos", x),
    "cos": lambda b, x, y: -b.map("sin", x),
    "atan": lambda b, x, y: 1 / (x * x + 1),
    "tanh": lambda b, x, y: 1 - y * y,
    "asinh": lambda b, x, y: 1 / b.map("sqrt", x * x + 1),
    "erf": lambda b, x, y: b.map("exp", -(x * x)) * (2 / math.sqrt(math.pi)),
    "sigmoid": lambda b, x, y: y * (1 - y),
    "gelu": lambda b, x, y: (
        b.map("erf", x * math.sqrt(0.5)) * 0.5 + 0.5 + x * b.map("exp", x * x * -0.5) * (1 / math.sqrt(2 * math.pi))
    ),
}
_UNBOUNDED: dict[str, Slope] = {
    "sqrt": lambda b, x, y: 0.5 / y,
    "exp": lambda b, x, y: y,
    "expm1": lambda b, x, y: b.map("exp", x),
    "log": lambda b, x, y: 1 / x,
    "log1p": lambda b, x, y: 1 / (x + 1),
    "tan": lambda b, x, y: y * y + 1,
    "asin": lambda b, x, y: 1 / b.map("sqrt", 1 - x * x),
    "acos": lambda b, x, y: -1 / b.map("sqrt", 1 - x * x),
    "sinh": lambda b, x, y: b.map("cosh", x),
    "cosh": lambda b, x, y: b.map("sinh", x),
    "acosh": lambda b, x, y: 1 / b.map("sqrt", x * x - 1),
    "atanh": lambda b, x, y: 1 / (1 - x * x),
}


def _times(b: GraphBuilder, g: Value, slope: Value) -> Value:
    """g × slope, but zero where g is. The side of a Where that is not taken may have an infinite slope."""
    return b.where(tolerant(b, "equal", g, 0), 0, g * slope)


@rule(*_BOUNDED)
def bounded(b: Differentiator, op: Map, g: Value, y: Value, x: Value) -> Value:
    return g * _BOUNDED[op.function](b, x, y)


@rule(*_UNBOUNDED)
def unbounded(b: Differentiator, op: Map, g: Value, y: Value, x: Value) -> Value:
    return _times(b, g, _UNBOUNDED[op.function](b, x, y))


@rule("floor", "ceil", "round", "sign", "floor_div", Detach)
def flat(b: Differentiator, op: Op, g: Value, y: Value, *inputs: Value) -> None:
    return None


@rule("neg")
def negation(b: Differentiator, op: Map, g: Value, y: Value, x: Value) -> Value:
    return -g


@rule("add", "sub")
def addition(b: Differentiator, op: Map, g: Value, y: Value, x: Value, other: Value) -> tuple[Term, ...]:
    return g, g if op.function == "add" else -g


@rule("mul")
def multiplication(b: Differentiator, op: Map, g: Value, y: Value, x: Value, other: Value) -> tuple[Term, ...]:
    return g * other, g * x


@rule("div")
def division(b: Differentiator, op: Map, g: Value, y: Value, x: Value, by: Value) -> tuple[Term, ...]:
    if by.data is not None and by.data.all():
        return (g / by,)
    untouched = tolerant(b, "equal", g, 0)
    return b.where(untouched, 0, g / by), b.where(untouched, 0, -(g * y) / by)


@rule("rem", "mod")
def remainder(b: Differentiator, op: Map, g: Value, y: Value, x: Value, by: Value) -> tuple[Term, ...]:
    return g, g * b.map("round", (y - x) / by)


@rule("pow")
def power(b: Differentiator, op: Map, g: Value, y: Value, x: Value, exponent: Value) -> tuple[Term, ...]:
    by_base = b.where(b.map("equal", exponent, 0), 0, exponent * x ** (exponent - 1))
    by_exponent = b.where(b.map("equal", x, 0) & (exponent >= 0), 0, y * b.map("log", x))
    return _times(b, g, by_base), _times(b, g, by_exponent)


@rule("atan2")
def angle(b: Differentiator, op: Map, g: Value, y: Value, rise: Value, run: Value) -> tuple[Term, ...]:
    square = rise * rise + run * run
    share = b.where(b.map("equal", square, 0), 0, g / square)
    return share * run, -(share * rise)


@rule("min", "max")
def extreme(b: Differentiator, op: Map, g: Value, y: Value, x: Value, other: Value) -> tuple[Term, ...]:
    """A tie with a constant has no gradient, as in a ReLU. Two tensors share it."""

    def wins(a: Value, c: Value) -> Value:
        return tolerant(b, "less", *((a, c) if op.function == "min" else (c, a)))

    if other.data is not None:
        return (b.where(wins(_clipped(b, op, y, other), other), g, 0),)
    if x.data is not None:
        return None, b.where(wins(y, x), g, 0)
    return tuple(b.where(wins(a, c), g, b.where(wins(c, a), 0, g * 0.5)) for a, c in ((x, other), (other, x)))


def _clipped(b: Differentiator, op: Map, y: Value, low: Value) -> Value:
    """The result after a clip's upper bound, if one follows. It tells as much as y, and it is stored anyway."""
    after = b.tape.uses.only_reader(b.node.outputs[0])
    if op.function != "max" or after is None or after.op != Map("min") or after.outputs[0].shape != y.shape:
        return y
    bottom, top = uniform(low.data), uniform(after.inputs[1].data)
    return b.tape.new[after.outputs[0]] if bottom is not None and top is not None and bottom < top else y


@rule(Activation)
def activation(b: Differentiator, op: Activation, g: Value, y: Value, x: Value, *slope: Value) -> tuple[Term, ...]:
    if op.function == "hard_swish":
        bent = b.where(tolerant(b, "less", x, 3), g * (x * (1 / 3) + 0.5), g)
        return (b.where(tolerant(b, "less", -3, x), bent, 0),)
    positive = tolerant(b, "less", 0, x)
    return b.where(positive, g, g * (slope[0] if slope else b.map("exp", x))), b.where(positive, 0, g * x)


@rule(Where)
def choice(b: Differentiator, op: Where, g: Value, y: Value, condition: Value, *arms: Value) -> tuple[Term, ...]:
    return None, b.where(condition, g, 0), b.where(condition, 0, g)


@rule(Require, Dequantize)
def unchanged(b: Differentiator, op: Op, g: Value, y: Value, *inputs: Value) -> Value:
    return g


@rule(Cast)
def cast(b: Differentiator, op: Cast, g: Value, y: Value, x: Value) -> Value:
    return b.cast(g, x.dtype)


@rule(Quantize)
def straight_through(b: Differentiator, op: Quantize, g: Value, y: Value, x: Value) -> Value:
    """As if nothing were rounded. What saturates has no gradient."""
    scale, zero_point = op.quantization.parameters(x.shape)
    low, high = integer_range(op.dtype)
    steps = x / scale + zero_point.astype(F32)
    return b.where(tolerant(b, "less", low - 0.5, steps) & tolerant(b, "less", steps, high + 0.5), g, 0)


@rule(Reinterpret)
def rescaling(b: Differentiator, op: Reinterpret, g: Value, y: Value, x: Value) -> Value:
    assert x.quantization
    assert y.quantization
    return g * (y.quantization.parameters(x.shape)[0] / x.quantization.parameters(x.shape)[0])
