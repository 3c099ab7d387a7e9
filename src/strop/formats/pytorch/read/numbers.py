"""Arithmetic on a program's plain numbers, which may depend on sizes or on data. A truth value is 0 or 1."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from strop.builder import GraphBuilder, symbolic
from strop.errors import ModelError, UnsupportedError
from strop.ir import dims
from strop.ir.dims import MAX_SIZE, Dim, Expr
from strop.ir.graph import Value
from strop.ir.types import BOOL, F64, I64
from strop.ops.elementwise import FUNCTIONS

_LONGEST = 16 * dims.LONGEST_FORMULA
_FINEST = 1024  # a size times a multiple of 1 / _FINEST is exact in float64


@dataclass(frozen=True)
class Real:
    """A float that only a run can tell. With a `ratio`, it rounds to the same integers as that quotient does."""

    value: Value
    ratio: tuple[Dim, int] | None = None


Number: TypeAlias = int | float | Expr | Real


def _power(base: Dim, exponent: Dim) -> Dim | None:
    if not isinstance(exponent, int) or not 0 <= exponent < 64:
        return None
    result: Dim = 1
    for _ in range(exponent):
        result = _bounded(_product(result, base))
    return result


def _product(a: Dim, b: Dim) -> Dim:
    if (dims.length(a) + 1) * (dims.length(b) + 1) > 4 * _LONGEST:
        raise UnsupportedError("a formula for a size is too long")
    return a * b


def _bounded(x: Dim) -> Dim:
    if not symbolic.fits(x, I64):
        raise ModelError("an integer does not fit in 64 bits")
    if dims.length(x) > _LONGEST:
        raise UnsupportedError("a formula for a size is too long")
    return x


def _unequal(b: GraphBuilder, x: Dim, y: Dim) -> Dim:
    """Most such questions are whether a size is 1, of which one side is known."""
    for greater, lesser in ((x, y), (y, x)):
        if b.facts.at_least(greater, lesser):
            return dims.positive(greater - lesser)
    return dims.differs(x, y)


def _is_truth(b: GraphBuilder, x: Number) -> bool:
    return isinstance(x, int | Expr) and b.facts.at_least(x, 0) and b.facts.at_least(1, x)


_ON_INTEGERS: dict[str, Callable[..., Dim | None]] = {
    **dict.fromkeys(("floor", "ceil", "trunc", "round"), lambda x: x),
    "add": operator.add,
    "sub": operator.sub,
    "mul": _product,
    "neg": operator.neg,
    "abs": lambda x: dims.maximum(x, -x),
    "floor_div": dims.floordiv,
    "mod": lambda x, y: x - _product(y, dims.floordiv(x, y)),
    "pow": _power,
    "min": dims.minimum,
    "max": dims.maximum,
    "less": lambda x, y: dims.positive(y - x),
    "less_equal": lambda x, y: dims.positive(y - x + 1),
    "not": lambda x: 1 - x,
    "and": lambda x, y: x & y if isinstance(x, int) and isinstance(y, int) else dims.minimum(x, y),
    "or": lambda x, y: x | y if isinstance(x, int) and isinstance(y, int) else dims.maximum(x, y),
}
_ON_REALS = {*_ON_INTEGERS, "div", "equal", "sqrt", "exp", "log", "sin", "cos", "tan", "tanh"} - {"not", "and", "or"}
_ROUNDINGS = ("floor", "ceil", "trunc", "round")

# What SymPy, Python's operators, `math` and `torch.sym_*` call these functions.
SPELLINGS = {
    spelling: name
    for name, spellings in {
        "add": "Add",
        "sub": "Sub",
        "mul": "Mul Mult",
        "div": "Div truediv IntTrueDiv FloatTrueDiv Rational",
        "floor_div": "FloorDiv CleanDiv floordiv",
        "ceil_div": "CeilDiv",
        "mod": "Mod PythonMod",
        "pow": "Pow PowByNatural FloatPow",
        "neg": "USub",
        "same": "Integer Identity UAdd pos",
        "abs": "Abs",
        "min": "Min sym_min",
        "max": "Max sym_max",
        "float": "ToFloat sym_float",
        "floor": "FloorToInt",
        "ceil": "CeilToInt ceiling",
        "trunc": "TruncToInt sym_int int",
        "round": "RoundToInt",
        "sqrt": "OpaqueUnaryFn_sqrt sym_sqrt _sym_sqrt",
        "equal": "Eq eq Equality",
        "unequal": "NotEq ne Unequality",
        "less": "Lt lt StrictLessThan",
        "less_equal": "LtE le LessThan",
        "greater": "Gt gt StrictGreaterThan",
        "greater_equal": "GtE ge GreaterThan",
        "not": "Not sym_not not_",
        "and": "And",
        "or": "Or",
        "bit_and": "BitAnd and_ BitwiseFn_bitwise_and",
        "bit_or": "BitOr or_ BitwiseFn_bitwise_or",
        "shift_left": "LShift lshift",
        "shift_right": "RShift rshift",
        "where": "Where sym_ite",
        **dict.fromkeys(("exp", "log", "sin", "cos", "tan", "tanh"), ""),
    }.items()
    for spelling in (name, *spellings.split())
}
_UNARY = {"same", "float", "trunc", *(name for name, function in FUNCTIONS.items() if function.arity == 1)}
_ASSOCIATIVE = ("add", "mul", "min", "max", "and", "or")


def as_tensor(b: GraphBuilder, x: Number) -> Value:
    """A float64 or int64 scalar."""
    return x.value if isinstance(x, Real) else b.tensor(x, F64 if isinstance(x, float) else I64)


def from_tensor(b: GraphBuilder, scalar: Value) -> Number:
    """An integer beyond the range of a size fails the run."""
    scalar = b.reshape(scalar, ())
    if scalar.dtype.kind not in "biu":
        scalar = b.cast(scalar, F64)
        return Real(scalar) if scalar.data is None else float(scalar.data)
    if scalar.data is not None:
        return int(scalar.data)
    (number,) = b.dims(b.cast(scalar, I64), low=-MAX_SIZE)
    return dims.positive(number) if scalar.dtype == BOOL else number


def compute(b: GraphBuilder, name: str, *operands: Number) -> Number:
    """`name` is one of the values of SPELLINGS."""
    if name in _ASSOCIATIVE and operands and len(operands) != 2:
        return functools.reduce(functools.partial(compute, b, name), operands)
    if len(operands) != (1 if name in _UNARY else 3 if name == "where" else 2):
        raise ModelError(f"the function {name} cannot take {len(operands)} numbers")
    x, y = operands[0], operands[-1]
    match name:
        case "same":
            return x
        case "float":
            return compute(b, "div", x, 1) if isinstance(x, int | Expr) else x
        case "greater" | "greater_equal":
            return compute(b, name.replace("greater", "less"), y, x)
        case "unequal":
            return compute(b, "not", compute(b, "equal", x, y))
        case "ceil_div":
            return compute(b, "neg", compute(b, "floor_div", compute(b, "neg", x), y))
        case "shift_left" | "shift_right":
            return compute(b, "mul" if name == "shift_left" else "floor_div", x, compute(b, "pow", 2, y))
        case "bit_and" | "bit_or":
            if all(isinstance(n, int) for n in operands) or all(_is_truth(b, n) for n in operands):
                return compute(b, name.removeprefix("bit_"), x, y)
            return from_tensor(b, b.map(name.removeprefix("bit_"), as_tensor(b, x), as_tensor(b, y)))
        case "where" if isinstance(x, int):
            return operands[1] if x else y
        case "where":
            return compute(b, "add", compute(b, "mul", x, operands[1]), compute(b, "mul", compute(b, "not", x), y))
    integers: list[Any] = [int(n) if isinstance(n, bool) else n for n in operands if isinstance(n, int | Expr)]
    if len(integers) == len(operands):
        if name == "equal":
            return 1 - _unequal(b, *integers)
        if name in _ON_INTEGERS and (exact := _ON_INTEGERS[name](*integers)) is not None:
            return _bounded(b.facts.simplified(exact))
    if name not in _ON_REALS:
        raise UnsupportedError(f"the function {name} cannot be computed on these numbers")
    result = _on_reals(b, name, *operands)
    is_whole_power = name == "pow" and len(integers) == 2 and b.facts.at_least(integers[1], 0)
    return compute(b, "round", result) if is_whole_power else result


def _ratio(name: str, x: Number, y: Number) -> tuple[Dim, int] | None:
    """Keeps sizes such as floor(n × 0.5) and ceil(n / 3) as formulas."""
    x, y = (y, x) if name == "mul" and isinstance(x, int | float) else (x, y)
    known = (x, 1) if isinstance(x, Expr) else x.ratio if isinstance(x, Real) else None
    if known is None or not isinstance(y, int | float) or not 0 < y <= _FINEST or known[1] != 1:
        return None
    up, down = y.as_integer_ratio()
    if down > _FINEST or name not in ("mul", "div"):
        return None
    return (_bounded(known[0] * up), down) if name == "mul" else (_bounded(known[0] * down), up)


def _on_reals(b: GraphBuilder, name: str, *operands: Number) -> Number:
    x = operands[0]
    if name in ("floor", "ceil", "trunc") and isinstance(x, Real) and x.ratio:
        if name == "ceil":
            return dims.ceildiv(*x.ratio)
        if name == "floor" or b.facts.at_least(x.ratio[0], 0):
            return dims.floordiv(*x.ratio)
    tensors = [b.cast(as_tensor(b, n), F64) for n in operands]
    result = tensors[0] if name == "trunc" else b.map(name, *tensors)
    if name in _ROUNDINGS:
        if result.data is not None and not np.abs(result.data) < math.inf:
            raise ModelError(f"{result.data} cannot be rounded to an integer")
        result = b.cast(result, I64)
    number = from_tensor(b, result)
    return Real(number.value, _ratio(name, x, operands[-1])) if isinstance(number, Real) else number
