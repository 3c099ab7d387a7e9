"""Follows the values of small integer tensors as symbolic expressions, so that shape arithmetic ends at load time."""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from strop.ir import dims
from strop.ir.dims import Dim, Expr, differs, positive
from strop.ir.facts import Facts
from strop.ir.graph import Value
from strop.ir.types import BOOL, I32, I64, OBJECT, Array, DType, TensorType
from strop.ops.base import Op, Rules
from strop.ops.elementwise import Cast, Map, Where
from strop.ops.indexing import Gather
from strop.ops.movement import Concat, Pad, View
from strop.ops.reduction import Reduce
from strop.ops.sizes import Dims

MOST_ELEMENTS = 64
_MOST_TERMS = 256
_DTYPES = (I64, I32, BOOL)


def _toward_zero(a: Dim, b: Dim) -> Dim:
    return dims.maximum(a, 0) // b - dims.maximum(-a, 0) // b


def _multiply(a: Dim | None, b: Dim | None) -> Dim | None:
    """A product that would be long when multiplied out is left to run time."""
    if a is None or b is None or math.prod(len(x.terms) + 1 for x in (a, b) if isinstance(x, Expr)) > _MOST_TERMS:
        return None
    return a * b


def fits(size: Dim | None, dtype: DType) -> bool:
    """Whether it was followed, and without numbers that the tensor's own arithmetic would wrap around."""
    numbers = [size.constant, *size.terms.values()] if isinstance(size, Expr) else [size]
    return all(n is not None and abs(n) <= 2 ** (8 * dtype.itemsize - 1) - (n > 0) for n in numbers)


_DIVISIONS: dict[str, Callable[..., Dim | None]] = {
    "div": _toward_zero,
    "floor_div": operator.floordiv,
    "mod": operator.mod,
    "rem": lambda a, b: a - b * _toward_zero(a, b),
}
_ON_INTEGERS: dict[str, Callable[..., Dim | None]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": _multiply,
    "neg": operator.neg,
    "abs": lambda a: dims.maximum(a, -a),
    "min": dims.minimum,
    "max": dims.maximum,
    **_DIVISIONS,
    "equal": lambda a, b: 1 - differs(a, b),
    "less": lambda a, b: positive(b - a),
    "less_equal": lambda a, b: positive(b - a + 1),
}
_ON_BOOLS: dict[str, Callable[..., Dim | None]] = {
    **_ON_INTEGERS,
    "not": lambda a: 1 - a,
    "and": dims.minimum,
    "or": dims.maximum,
    "xor": differs,
}


def total_function(name: str, dtype: DType) -> Callable[..., Dim | None] | None:
    """An elementwise function on sizes, if it cannot fail."""
    return None if name in _DIVISIONS else (_ON_BOOLS if dtype == BOOL else _ON_INTEGERS).get(name)


def is_small(type_: TensorType) -> bool:
    shape = dims.known(type_.shape)
    return type_.dtype in _DTYPES and not type_.quantization and shape is not None and math.prod(shape) <= MOST_ELEMENTS


def content(value: Value) -> Array | None:
    """The elements of a small integer or boolean tensor as an array of Dim, if they are known."""
    if isinstance(op := value.op, Dims):
        elements = np.empty(len(op.values), OBJECT)
        elements[:] = op.values
        return elements.reshape(op.shape)
    return value.data.astype(I64).astype(OBJECT) if value.data is not None and is_small(value.type) else None


def follow(op: Op, inputs: Sequence[Value], result: TensorType, facts: Facts, rules: Rules) -> list[Dim] | None:
    """The elements of an operator's result, if they follow from what is known of its inputs."""
    if not inputs or not is_small(result) or next(op.dims(), None) is not None:
        return None
    contents = [elements for value in inputs if (elements := content(value)) is not None]
    if len(contents) < len(inputs):
        return None
    if isinstance(op, Map) and op.function in _DIVISIONS:
        divisors = contents[1].ravel()
        if not all(facts.at_least(divisor, 1 if isinstance(divisor, int) else 0) for divisor in divisors):
            return None
        for divisor in divisors:
            rules.guard(divisor - 1, False, "an integer is divided by zero")
    functions = _ON_BOOLS if inputs[0].dtype == BOOL else _ON_INTEGERS
    found: Any
    match op:
        case Map(function=name) if name in functions:
            found = np.frompyfunc(functions[name], len(contents), 1)(*contents)
        case Where():
            found = np.frompyfunc(lambda c, a, b: b + c * (a - b), 3, 1)(*contents)
        case Cast():
            found = np.frompyfunc(differs, 2, 1)(contents[0], 0) if op.dtype == BOOL else contents[0]
        case Reduce() if contents[0].size:
            found = contents[0]
            for axis in op.axes:
                found = np.frompyfunc(functions[op.combine], 2, 1).reduce(found, axis, keepdims=True)
        case Gather() if inputs[1].data is not None:
            found = op.evaluate(contents[0], inputs[1].data)
        case View() | Concat() | Pad():
            found = op.evaluate(*contents)
        case _:
            return None
    sizes = list(np.asarray(found, OBJECT).ravel())
    if not all(fits(size, result.dtype) for size in sizes):
        return None
    return sizes if all(dims.length(facts.simplified(size)) <= dims.LONGEST_FORMULA for size in sizes) else None
