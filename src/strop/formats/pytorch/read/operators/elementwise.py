"""Arithmetic, comparisons and logic on each element."""

import functools
import math
from collections.abc import Callable
from typing import Literal

import numpy as np

from strop.builder import GraphBuilder
from strop.errors import ModelError, UnsupportedError
from strop.formats.pytorch.read.numbers import Real
from strop.formats.pytorch.read.registry import Complex, Node, Operand, converted, operator
from strop.ir.graph import Value
from strop.ir.types import BOOL, F32, F64, I64, DType, float_info, is_float

_SAME = "sqrt exp expm1 log log1p sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh erf sigmoid neg"
_RENAMED = {f"arc{name[1:]}": name for name in ("asin", "acos", "atan", "asinh", "acosh", "atanh")}
_RENAMED |= {"negative": "neg", "special_expit": "sigmoid", "bitwise_not": "not"}


@operator(_SAME, *_RENAMED)
def same_function(b: GraphBuilder, n: Node, x: Value) -> Value:
    return b.map(_RENAMED.get(n.name, n.name), n.operand(x))


def truncated(b: GraphBuilder, x: Value) -> Value:
    return b.where(x < 0, b.map("ceil", x), b.map("floor", x))


def _erfc(b: GraphBuilder, x: Value) -> Value:
    """In the right tail through GELU, which keeps its digits where 1 − erf(x) would cancel."""
    z = b.clip(x, 1, 30) * -math.sqrt(2)
    return b.where(x > 1, b.map("gelu", z) * 2 / z, 1 - b.map("erf", x))


_COMPOSED: dict[str, Callable[[GraphBuilder, Value], Value]] = {
    "reciprocal": lambda b, x: 1 / x,
    "rsqrt": lambda b, x: 1 / b.map("sqrt", x),
    "square": lambda b, x: x * x,
    "log2": lambda b, x: b.map("log", x) / math.log(2),
    "log10": lambda b, x: b.map("log", x) / math.log(10),
    "exp2": lambda b, x: 2**x,
    "erfc": _erfc,
    "frac": lambda b, x: x - truncated(b, x),
    "deg2rad": lambda b, x: x * (math.pi / 180),
    "rad2deg": lambda b, x: x * (180 / math.pi),
    "sinc": lambda b, x: b.where(b.map("equal", x, 0), 1, b.map("sin", x * math.pi) / (x * math.pi)),
    **dict.fromkeys(["sign", "sgn"], lambda b, x: b.cast(x > 0, x.dtype) if x.dtype == BOOL else _sign(b, x)),
}


def _sign(b: GraphBuilder, x: Value) -> Value:
    """Zero for NaN."""
    return b.cast(x > 0, x.dtype) - b.cast(x < 0, x.dtype)


@operator(*_COMPOSED)
def composed_function(b: GraphBuilder, n: Node, x: Value) -> Value:
    return _COMPOSED[n.name](b, n.operand(x))


@operator("abs absolute")
def absolute(b: GraphBuilder, n: Node, x: Value | Complex) -> Value:
    return abs(x) if isinstance(x, Value) else hypot(b, n, x.real, x.imag)


@operator("floor ceil round trunc fix")
def rounded(b: GraphBuilder, n: Node, x: Value, decimals: int = 0) -> Value:
    if not is_float(x.dtype):
        return x
    x = n.operand(x)
    if decimals:
        scale = b.tensor(10.0, x.dtype) ** abs(decimals)
        return b.map("round", x * scale) / scale if decimals > 0 else b.map("round", x / scale) * scale
    return truncated(b, x) if n.name in ("trunc", "fix") else b.map(n.name, x)


@operator("logit")
def logit(b: GraphBuilder, n: Node, x: Value, eps: float | None = None) -> Value:
    x = n.operand(x)
    x = x if eps is None or eps < 0 else b.where(x < eps, eps, b.clip(x, high=1 - eps))
    return b.map("log", x / (1 - x))


def scaled(b: GraphBuilder, n: Node, x: Operand, factor: Operand) -> Value:
    return n.operand(x) if factor == 1 else b.map("and" if n.dtype == BOOL else "mul", *n.operands(x, factor))


@operator("add")
def add(b: GraphBuilder, n: Node, x: Operand, other: Operand, alpha: Operand = 1) -> Value:
    return b.map("or" if n.dtype == BOOL else "add", n.operand(x), scaled(b, n, other, alpha))


@operator("sub subtract rsub")
def subtract(b: GraphBuilder, n: Node, x: Operand, other: Operand, alpha: Operand = 1) -> Value:
    x, other = (other, x) if n.name == "rsub" else (x, other)
    return n.operand(x) - scaled(b, n, other, alpha)


@operator("mul multiply")
def multiply(b: GraphBuilder, n: Node, x: Operand | Complex, other: Operand | Complex) -> Value | Complex:
    if not isinstance(x, Complex) and not isinstance(other, Complex):
        return b.map("and" if n.dtype == BOOL else "mul", *n.operands(x, other))
    (p, q), (r, s) = (n.operands(z.real, z.imag) if isinstance(z, Complex) else n.operands(z, 0) for z in (x, other))
    return Complex(p * r - q * s, p * s + q * r)


def _floor_quotient(b: GraphBuilder, x: Value, y: Value) -> Value:
    """As Python's `//`, which is exact: 1 // 0.1 is 9, though 1 / 0.1 rounds to 10."""
    if not is_float(x.dtype):
        return x // y
    rest = b.map("rem", x, y)
    crosses = ((rest < 0) & (y > 0)) | ((rest > 0) & (y < 0))
    return b.where(b.map("equal", y, 0), x / y, b.map("round", (x - rest) / y) - b.cast(crosses, x.dtype))


@operator("div divide true_divide floor_divide")
def divide(
    b: GraphBuilder, n: Node, x: Operand, other: Operand, rounding_mode: Literal["trunc", "floor"] | None = None
) -> Value:
    x, other = n.operands(x, other)
    if rounding_mode == "floor" or n.name == "floor_divide":
        return _floor_quotient(b, x, other)
    return truncated(b, x / other) if rounding_mode and is_float(x.dtype) else x / other


_BINARY = {"remainder": "mod", "fmod": "rem", "atan2": "atan2", "arctan2": "atan2"}
_BINARY |= {"maximum": "max", "minimum": "min", "max.other": "max", "min.other": "min"}
_BINARY |= {spelling.format(name): name for name in ("and", "or", "xor") for spelling in ("bitwise_{}", "__{}__")}
_BINARY |= {"bitwise_left_shift": "shift_left", "__lshift__": "shift_left"}
_BINARY |= {"bitwise_right_shift": "shift_right", "__rshift__": "shift_right"}


@operator(*_BINARY)
def binary(b: GraphBuilder, n: Node, x: Operand, other: Operand) -> Value:
    return b.map(_BINARY.get(n.name, n.name), *n.operands(x, other))


@operator("fmax fmin")
def extreme_number(b: GraphBuilder, n: Node, x: Value, other: Value) -> Value:
    x, other = n.operands(x, other)
    return b.where(is_nan(b, x), other, b.where(is_nan(b, other), x, b.map(n.name[1:], x, other)))


@operator("pow float_power")
def power(b: GraphBuilder, n: Node, x: Operand, exponent: Operand) -> Value:
    x = n.operand(x)
    if exponent in (0.5, -0.5):  # PyTorch takes the root, which differs from the power at −∞
        return b.map("sqrt", x) if exponent == 0.5 else 1 / b.map("sqrt", x)
    return x ** n.operand(exponent)


@operator("hypot")
def hypot(b: GraphBuilder, n: Node, x: Value, other: Value) -> Value:
    p, q = b.cast(x, F64), b.cast(other, F64)
    return b.cast(b.map("sqrt", p * p + q * q), n.dtype)


@operator("logaddexp")
def log_add_exp(b: GraphBuilder, n: Node, x: Value, other: Value) -> Value:
    x, other = n.operands(x, other)
    gap = b.where(b.map("equal", x, other), 0, -abs(x - other))  # infinities are equal too
    return b.map("max", x, other) + b.map("log1p", b.map("exp", gap))


@operator("xlogy")
def x_log_y(b: GraphBuilder, n: Node, x: Operand, other: Operand) -> Value:
    x, other = n.operands(x, other)
    return b.where(b.map("equal", x, 0) & ~is_nan(b, other), 0, x * b.map("log", other))


@operator("addcmul addcdiv")
def add_combined(b: GraphBuilder, n: Node, x: Value, tensor1: Value, tensor2: Value, value: Operand = 1) -> Value:
    return n.operand(x) + b.map(n.name[-3:], scaled(b, n, tensor1, value), n.operand(tensor2))


@operator("lerp")
def interpolate(b: GraphBuilder, n: Node, x: Value, end: Value, weight: Operand) -> Value:
    x, end, weight = n.operands(x, end, weight)
    return b.where(abs(weight) < 0.5, x + weight * (end - x), end - (end - x) * (1 - weight))


@operator("clamp clip clamp_min clamp_max")
def clamp(b: GraphBuilder, n: Node, x: Value, min: Operand | None = None, max: Operand | None = None) -> Value:
    return b.clip(n.operand(x), *(None if end is None else n.operand(end) for end in (min, max)))


def _category(dtype: DType) -> int:
    return 0 if dtype == BOOL else 2 if is_float(dtype) else 1


def _promoted(x: DType, y: DType) -> DType:
    if _category(x) != _category(y) or x == y:
        return max(x, y, key=_category)
    if is_float(x):
        return F64 if F64 in (x, y) else F32
    if "V" in (x.kind, y.kind) or is_float(np.promote_types(x, y)):
        raise UnsupportedError(f"{x.name} cannot be combined with {y.name}")
    return np.promote_types(x, y)


def promoted(b: GraphBuilder, *operands: Operand) -> list[Value]:
    """In their common type. A scalar tensor, and after it a number, counts only if it is of a higher kind."""
    tensors = [x for x in operands if isinstance(x, Value)]
    numbers = [
        F32 if isinstance(x, float | Real) else BOOL if isinstance(x, bool) else I64
        for x in operands
        if x not in tensors
    ]
    groups = [[x.dtype for x in tensors if x.rank], [x.dtype for x in tensors if not x.rank], numbers]
    dtype = max((functools.reduce(_promoted, group) for group in groups if group), key=_category)
    return [converted(b, x, dtype) for x in operands]


_COMPARISONS: dict[str, Callable[[GraphBuilder, Value, Value], Value]] = {
    "eq": lambda b, x, y: b.map("equal", x, y),
    **dict.fromkeys(["ne", "not_equal"], lambda b, x, y: ~b.map("equal", x, y)),
    **dict.fromkeys(["lt", "less"], lambda b, x, y: x < y),
    **dict.fromkeys(["le", "less_equal"], lambda b, x, y: x <= y),
    **dict.fromkeys(["gt", "greater"], lambda b, x, y: x > y),
    **dict.fromkeys(["ge", "greater_equal"], lambda b, x, y: x >= y),
}


@operator(*_COMPARISONS)
def compare(b: GraphBuilder, n: Node, x: Operand, other: Operand) -> Value:
    return _COMPARISONS[n.name](b, *promoted(b, x, other))


@operator("logical_and logical_or logical_xor")
def logical(b: GraphBuilder, n: Node, x: Value, other: Value) -> Value:
    return b.map(n.name.removeprefix("logical_"), b.cast(x, BOOL), b.cast(other, BOOL))


@operator("logical_not")
def logical_not(b: GraphBuilder, n: Node, x: Value) -> Value:
    return ~b.cast(x, BOOL)


def is_nan(b: GraphBuilder, x: Value) -> Value:
    return ~b.map("equal", x, x)


_TESTS: dict[str, Callable[[GraphBuilder, Value], Value]] = {
    "isnan": is_nan,
    "isinf": lambda b, x: b.map("equal", abs(x), math.inf),
    "isposinf": lambda b, x: b.map("equal", x, math.inf),
    "isneginf": lambda b, x: b.map("equal", x, -math.inf),
    "isfinite": lambda b, x: abs(x) < math.inf,
}


@operator(*_TESTS)
def test_float(b: GraphBuilder, n: Node, x: Value) -> Value:
    return _TESTS[n.name](b, b.widened(x)) if is_float(x.dtype) else b.full(x.shape, n.name == "isfinite")


@operator("nan_to_num")
def nan_to_number(
    b: GraphBuilder, n: Node, x: Value, nan: float = 0.0, posinf: float | None = None, neginf: float | None = None
) -> Value:
    if not is_float(x.dtype):
        return x
    largest, x = float(float_info(x.dtype).max), n.operand(x)
    y = b.where(b.map("equal", x, math.inf), largest if posinf is None else posinf, x)
    y = b.where(b.map("equal", x, -math.inf), -largest if neginf is None else neginf, y)
    return b.where(is_nan(b, x), nan, y)


@operator("where")
def where(
    b: GraphBuilder, n: Node, condition: Value, x: Operand | None = None, other: Operand | None = None
) -> Value | list[Value]:
    if x is None and other is None:
        places = b.nonzero(condition if condition.rank else b.reshape(condition, [1]))
        return [places[:, axis] for axis in range(max(condition.rank, 1))]
    if x is None or other is None:
        raise ModelError("it needs both of the values to choose from")
    return b.where(b.cast(condition, BOOL), *n.operands(x, other))


@operator("masked_fill")
def masked_fill(b: GraphBuilder, n: Node, x: Value, mask: Value, value: Operand) -> Value:
    return b.where(mask, *n.operands(value, x))
