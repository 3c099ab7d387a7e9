"""The elementwise functions and casts of `ops/elementwise.py`, on vectors."""

import operator
from collections.abc import Callable
from typing import Any

from strop.backends.arithmetic import activations, exponentials, floats, integers, trigonometry
from strop.backends.arithmetic.casts import cast
from strop.backends.arithmetic.exponentials import exp_of_nonpositive
from strop.backends.arithmetic.vectors import V
from strop.ir.types import BOOL

__all__ = ["FUNCTIONS", "cast", "exp_of_nonpositive"]

Binary = Callable[[Any, Any], Any]


def _by_type(for_floats: Binary, for_integers: Binary) -> Binary:
    return lambda a, b: (for_floats if a.is_float else for_integers)(*a.f.alike(a, b))


def _sign(x: V) -> V:
    return (x > 0).select(1, (x < 0).select(-1, x + 0))  # the sum turns −0 into 0


# Integer division must not be given a zero divisor: the caller reports that, and passes 1.
FUNCTIONS: dict[str, Callable[..., Any]] = {
    "sqrt": lambda x: x.intrinsic("sqrt"),
    "exp": exponentials.exp,
    "expm1": exponentials.expm1,
    "log": exponentials.log,
    "log1p": exponentials.log1p,
    "sin": trigonometry.sin,
    "cos": trigonometry.cos,
    "tan": trigonometry.tan,
    "asin": trigonometry.asin,
    "acos": trigonometry.acos,
    "atan": trigonometry.atan,
    "sinh": exponentials.sinh,
    "cosh": exponentials.cosh,
    "tanh": activations.tanh,
    "asinh": exponentials.asinh,
    "acosh": exponentials.acosh,
    "atanh": exponentials.atanh,
    "erf": activations.erf,
    "sigmoid": exponentials.sigmoid,
    "gelu": activations.gelu,
    "floor": floats.floor,
    "ceil": floats.ceil,
    "round": floats.nearest,
    "neg": operator.neg,
    "abs": floats.absolute,
    "sign": _sign,
    "not": operator.invert,
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": _by_type(operator.truediv, integers.divide),
    "floor_div": _by_type(lambda a, b: floats.floor(a / b), integers.floor_divide),
    "rem": _by_type(floats.remainder, integers.remainder),
    "mod": _by_type(floats.modulo, integers.modulo),
    "pow": _by_type(exponentials.power, integers.power),
    "atan2": trigonometry.atan2,
    "min": lambda a, b: a & b if a.dtype == BOOL else a.minimum(b),
    "max": lambda a, b: a | b if a.dtype == BOOL else a.maximum(b),
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "shift_left": integers.shift_left,
    "shift_right": integers.shift_right,
    "equal": lambda a, b: a.equals(b),
    "less": operator.lt,
    "less_equal": operator.le,
}
