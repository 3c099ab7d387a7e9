"""Operators that work on each element alone, with NumPy's broadcasting."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, Self

import numpy as np

from strop.errors import InputError
from strop.ir.axes import Order
from strop.ir.dims import Shape
from strop.ir.graph import Role
from strop.ir.records import record
from strop.ir.types import (
    BOOL,
    F32,
    F64,
    Array,
    Category,
    DType,
    TensorType,
    float_info,
    integer_range,
    is_float,
    is_integer,
    working_type,
)
from strop.ops.base import FLOAT, INTEGER, NUMBER, Op, Rules

BITS: tuple[Category, ...] = (*INTEGER, "bool")
ORDERED: tuple[Category, ...] = (*NUMBER, "bool")
ZERO_DIVISOR = "integer division by zero"


def _dividing(function: Callable[[Array, Array], Array]) -> Callable[[Array, Array], Array]:
    def checked(a: Array, b: Array) -> Array:
        if is_integer(b.dtype) and not np.broadcast_arrays(a, b)[1].all():
            raise InputError(ZERO_DIVISOR)
        return function(a, b)

    return checked


def _divide(a: Array, b: Array) -> Array:
    return np.asarray(a / b if is_float(a.dtype) else (a - np.fmod(a, b)) // b)


def _floor_divide(a: Array, b: Array) -> Array:
    return np.asarray(np.floor(a / b) if is_float(a.dtype) else a // b)


def _power(a: Array, b: Array) -> Array:
    if is_float(a.dtype):
        return np.asarray(np.power(a, b))
    return np.where(b >= 0, np.power(a, np.maximum(b, 0)), np.where(np.abs(a) == 1, np.power(a, b & 1), 0))


def _erf(x: Array) -> Array:
    return np.asarray(np.frompyfunc(math.erf, 1, 1)(x), F64)


def _gelu(x: Array) -> Array:
    """By erfc, since 1 + erf cancels in the left tail. From −40 down it is 0, also at −∞."""
    x = np.maximum(x.astype(F64), -40)
    return np.asarray(0.5 * x * np.frompyfunc(math.erfc, 1, 1)(x / -math.sqrt(2)), F64)


@record
class Function:
    arity: int
    accepts: tuple[Category, ...]
    numpy: Callable[..., Any]
    predicate: bool = False


_REAL_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "sqrt": np.sqrt,
    "exp": np.exp,
    "expm1": np.expm1,
    "log": np.log,
    "log1p": np.log1p,
    "sin": np.sin,
    "cos": np.cos,
    "tan": np.tan,
    "asin": np.arcsin,
    "acos": np.arccos,
    "atan": np.arctan,
    "sinh": np.sinh,
    "cosh": np.cosh,
    "tanh": np.tanh,
    "asinh": np.arcsinh,
    "acosh": np.arccosh,
    "atanh": np.arctanh,
    "erf": _erf,
    "sigmoid": lambda x: np.exp(np.minimum(x, 0), dtype=F64) / (1 + np.exp(-abs(x), dtype=F64)),
    "gelu": _gelu,
    "floor": np.floor,
    "ceil": np.ceil,
    "round": np.rint,  # ties to even
}

FUNCTIONS: dict[str, Function] = {
    **{name: Function(1, FLOAT, function) for name, function in _REAL_FUNCTIONS.items()},
    "neg": Function(1, NUMBER, np.negative),
    "abs": Function(1, NUMBER, np.abs),
    "sign": Function(1, NUMBER, np.sign),
    "not": Function(1, BITS, np.invert),
    "add": Function(2, NUMBER, np.add),
    "sub": Function(2, NUMBER, np.subtract),
    "mul": Function(2, NUMBER, np.multiply),
    "div": Function(2, NUMBER, _dividing(_divide)),  # integers round toward zero
    "floor_div": Function(2, NUMBER, _dividing(_floor_divide)),
    "rem": Function(2, NUMBER, _dividing(np.fmod)),  # has the dividend's sign
    "mod": Function(2, NUMBER, _dividing(np.mod)),  # has the divisor's sign
    "pow": Function(2, NUMBER, _power),
    "atan2": Function(2, FLOAT, np.arctan2),
    "min": Function(2, ORDERED, np.minimum),  # NaN wins
    "max": Function(2, ORDERED, np.maximum),
    "and": Function(2, BITS, np.bitwise_and),
    "or": Function(2, BITS, np.bitwise_or),
    "xor": Function(2, BITS, np.bitwise_xor),
    "shift_left": Function(2, INTEGER, np.left_shift),  # a count outside the type's width shifts everything out
    "shift_right": Function(2, INTEGER, np.right_shift),
    "equal": Function(2, ORDERED, np.equal, predicate=True),
    "less": Function(2, ORDERED, np.less, predicate=True),
    "less_equal": Function(2, ORDERED, np.less_equal, predicate=True),
}


@record
class Elementwise(Op):
    """The family, for rules that hold for all of it."""

    role = Role.POINTWISE

    def working_axes(self, shape: Shape) -> Sequence[int]:
        return ()

    def on_source_axes(self, order: Order) -> Self:
        return self


@record
class Map(Elementwise):
    """One of FUNCTIONS, over inputs of one type. Integers wrap around."""

    function: str

    @property
    def name(self) -> str:
        return self.function

    def infer(self, rules: Rules, *inputs: TensorType) -> TensorType:
        rules.require(self.function in FUNCTIONS, f"there is no elementwise function {self.function!r}")
        function = FUNCTIONS[self.function]
        rules.require(len(inputs) == function.arity, f"{self.name} takes {function.arity} inputs, got {len(inputs)}")
        dtype = rules.same_dtype(*inputs)
        rules.category(inputs[0], function.accepts, f"the input of {self.name}")
        return TensorType(BOOL if function.predicate else dtype, rules.broadcast(*(x.shape for x in inputs)))

    def evaluate(self, *inputs: Array) -> Any:
        return FUNCTIONS[self.function].numpy(*inputs)

    def folding_cost(self, size: int, *arrays: Array) -> int:
        return super().folding_cost(size, *arrays) * (4 if self.function in ("erf", "gelu") else 1)


@record
class TolerantMap(Map):
    """A Map that asks nothing of its operands' last bits, so that the arithmetic before it may still be rearranged.

    The comparison in a ReLU's gradient is one: within rounding of zero, either answer is right.
    """


@record
class Where(Elementwise):
    moves = True

    def infer(self, rules: Rules, condition: TensorType, a: TensorType, b: TensorType) -> TensorType:
        rules.category(condition, ["bool"], "the condition")
        return TensorType(rules.same_dtype(a, b), rules.broadcast(condition.shape, a.shape, b.shape))

    def evaluate(self, condition: Array, a: Array, b: Array) -> Array:
        return np.where(condition, a, b)


@record
class Require(Elementwise):
    """Passes x on, and fails the run with `message` wherever `ok` is false."""

    message: str
    moves = True

    def infer(self, rules: Rules, x: TensorType, ok: TensorType) -> TensorType:
        rules.category(ok, ["bool"], "the condition")
        return x.with_shape(rules.broadcast(x.shape, ok.shape))

    def evaluate(self, x: Array, ok: Array) -> Array:
        x, ok = np.broadcast_arrays(x, ok)
        if not ok.all():
            raise InputError(self.message)
        return x


@record
class Cast(Elementwise):
    """Converts as C does, except that floats saturate on the way to integers, and NaN gives zero.

    Floats round to nearest even; those narrower than float32 are reached by way of float32. With `saturate`, what is
    beyond a float type's range becomes its largest finite value. A `nominal` cast only gives a result its declared
    type: see `passes/halves.py`.
    """

    dtype: DType
    saturate: bool = False
    nominal: bool = False

    def infer(self, rules: Rules, x: TensorType) -> TensorType:
        result = TensorType(self.dtype, x.shape)
        rules.category(x, ORDERED)
        rules.category(result, ORDERED, "the result")
        return result

    def evaluate(self, x: Array) -> Array:
        if is_float(x.dtype) and is_integer(self.dtype):
            wide = working_type(self.dtype)
            low, high = integer_range(wide)
            x = np.trunc(x.astype(F64))
            inside = np.where((x > low) & (x < high), x, 0).astype(wide)
            x = np.where(x >= high, wide.type(high), np.where(x <= low, wide.type(low), inside))
        elif is_float(self.dtype):
            x = x.astype(F64 if self.dtype == F64 else F32)
            if self.saturate:
                largest = float(float_info(self.dtype).max)
                x = np.clip(x, -largest, largest)
        return np.asarray(x).astype(self.dtype)


@record
class Bitcast(Elementwise):
    """The same bits as another type of the same width."""

    dtype: DType
    moves = True

    def infer(self, rules: Rules, x: TensorType) -> TensorType:
        result = TensorType(self.dtype, x.shape)
        rules.category(x, ORDERED)
        rules.category(result, NUMBER, "the result")
        rules.require(x.dtype.itemsize == self.dtype.itemsize, f"{x.dtype.name} is not as wide as {self.dtype.name}")
        return result

    def evaluate(self, x: Array) -> Array:
        return x.view(self.dtype)
