"""Recognises norms, softmax and GELU in the pieces that exporters break them into."""

import itertools
import math
from typing import NamedTuple

import numpy as np

from strop.ir.dims import Shape, product
from strop.ir.graph import Value
from strop.ir.types import is_float
from strop.ops.elementwise import Cast, Map
from strop.ops.movement import Reshape
from strop.ops.reduction import Normalize, Reduce
from strop.ops.sizes import Dims
from strop.passes.engine import Rewriter, RuleSet
from strop.passes.matching import function_of, operands_of, with_constant

IDIOMS = RuleSet()
SOFTMAX = RuleSet()

# What each form of GELU gives to its function, as coefficients of 1, x, x² and x³.
_ROOT = math.sqrt(2 / math.pi)
_GELU_ARGUMENTS = {"erf": (0, math.sqrt(0.5), 0, 0), "tanh": (0, _ROOT, 0, _ROOT * 0.044715)}


class Over(NamedTuple):
    """A statistic of x along some axes."""

    x: Value
    axes: tuple[int, ...]


class Spread(NamedTuple):
    """A mean square, about the mean if `centre`."""

    over: Over
    centre: bool
    epsilon: float = 0.0


def _close(a: float, b: float, like: Value) -> bool:
    """Equal but for the digits that exporters write, or that the type holds."""
    return math.isclose(a, b, rel_tol=2e-5 if like.dtype.itemsize > 2 else 4e-3)


def _both_ways(x: Value, function: str) -> list[tuple[Value, ...]]:
    operands = operands_of(x, function)
    return [operands, operands[::-1]] if operands else []


def _with_scalar(x: Value, *functions: str) -> tuple[Value, float] | None:
    found = with_constant(x, *functions)
    return (found[0], float(found[1].item())) if found and found[1].size == 1 else None


def _linear(x: Value) -> tuple[Value, float, float]:
    """y, a and c, where x is a × y + c."""
    scale, shift = 1.0, 0.0
    for _ in range(4):
        match operands_of(x, "sub"):
            case (Value(data=np.ndarray(size=1) as c), y) if c.ndim <= y.rank:
                x, scale, shift = y, -scale, shift + scale * float(c.item())
        if not (step := _with_scalar(x, "add", "mul", "div")) or not step[1]:
            break
        if function_of(x) == "add":
            shift += scale * step[1]
        else:
            scale *= step[1] if function_of(x) == "mul" else 1 / step[1]
        x = step[0]
    return x, scale, shift


def _unshaped(x: Value) -> Value:
    return x.operands[0] if isinstance(x.op, Reshape) else x


def _reduction(value: Value, combine: str, shape: Shape) -> Over | None:
    """A reduction that lines up with its input when it has `shape`."""
    match _unshaped(value):
        case Value(op=Reduce() as op, operands=[x]) as reduced if op.combine == combine:
            return Over(x, op.axes) if (1,) * (x.rank - len(shape)) + shape == reduced.shape else None
    return None


def _mean(value: Value) -> Over | None:
    if over := _reduction(value, "mean", value.shape):
        return over
    quotient = _unshaped(value)
    if not (operands := operands_of(quotient, "mul", "div")) or operands[0].shape != quotient.shape:
        return None
    total, by = operands
    if not (over := _reduction(total, "add", value.shape)):
        return None
    count, divides = product(over.x.shape[axis] for axis in over.axes), function_of(quotient) == "div"
    match by:
        case Value(data=np.ndarray(size=1) as data) if isinstance(count, int) and count:
            return over if _close(float(data.item()), count if divides else 1 / count, by) else None
        case Value(op=Cast(), operands=[Value(op=Dims(values))]):
            return over if divides and values == (count,) else None
    return None


def _centred(value: Value) -> Over | None:
    """x − mean(x)."""
    match operands_of(value, "sub"):
        case (x, mean) if (over := _mean(mean)) and over.x is x:
            return over
    return None


def _square_of(value: Value) -> Value | None:
    match operands_of(value, "mul"):
        case (x, y) if x is y:
            return x
    return None


def _variance(value: Value) -> Spread | None:
    if (over := _mean(value)) and (x := _square_of(over.x)):
        centred = _centred(x)
        return Spread(centred, True) if centred and centred.axes == over.axes else Spread(Over(x, over.axes), False)
    clipped = _with_scalar(value, "max")
    match operands_of(clipped[0] if clipped and clipped[1] == 0 else value, "sub"):
        case (squares, square) if (mean := _square_of(square)) and (about_zero := _variance(squares)):
            if not about_zero.centre and _mean(mean) == about_zero.over:  # mean(x²) − mean(x)²
                return Spread(about_zero.over, True)
    return None


def _deviation(value: Value) -> Spread | None:
    """sqrt(variance + epsilon)."""
    if not (root := operands_of(value, "sqrt")):
        return None
    variance, epsilon = _with_scalar(root[0], "add") or (root[0], 0.0)
    return spread._replace(epsilon=epsilon) if (spread := _variance(variance)) else None


def _reciprocal_of(value: Value) -> Value | None:
    match operands_of(value, "div"):
        case (Value(data=np.ndarray(size=1) as one), x) if one == 1 and one.ndim <= x.rank:
            return x
    return None


def _gain_over_deviation(value: Value) -> tuple[Spread, Value | None] | None:
    """gain × (1 / deviation); the gain may be missing."""
    for factor, *gain in [(value,), *_both_ways(value, "mul")]:
        if (deviation := _reciprocal_of(factor)) and (spread := _deviation(deviation)):
            return spread, gain[0] if gain else None
    return None


def _normalized(b: Rewriter, spread: Spread, gain: Value | None = None) -> Value:
    result = b.add(Normalize(spread.over.axes, spread.epsilon, spread.centre), spread.over.x)
    return result if gain is None else result * gain


def _suits(x: Value, spread: Spread) -> bool:
    return _centred(x) == spread.over if spread.centre else x is spread.over.x


@IDIOMS.on("div")
def norm_by_division(b: Rewriter, op: Map, x: Value, deviation: Value) -> Value | None:
    spread = _deviation(deviation)
    return _normalized(b, spread) if spread and _suits(x, spread) else None


@IDIOMS.on("mul")
def norm_by_reciprocal(b: Rewriter, op: Map, *factors: Value) -> Value | None:
    for x, factor in (factors, factors[::-1]):
        if (found := _gain_over_deviation(factor)) and _suits(x, found[0]):
            return _normalized(b, *found)
    return None


@IDIOMS.on("add", "sub")
def norm_as_batch_norm(b: Rewriter, op: Map, scaled: Value, rest: Value) -> Value | None:
    """TensorFlow's x × f + (offset − mean × f), where f is gain / deviation."""
    for x, factor in _both_ways(scaled, "mul"):
        if not (found := _gain_over_deviation(factor)) or not found[0].centre or x is not found[0].over.x:
            continue
        *offset, term = (op.function == "add" and operands_of(rest, "sub", "neg")) or [rest]
        for mean, same in _both_ways(term, "mul"):
            if op.function == "add" and term is rest:  # then the mean itself must be negated
                (mean,) = operands_of(mean, "neg") or [x]
            if same is factor and _mean(mean) == found[0].over:
                return _normalized(b, *found) + offset[0] if offset else _normalized(b, *found)
    return None


@SOFTMAX.on("div", "mul")
def softmax(b: Rewriter, op: Map, powers: Value, by: Value) -> Value | None:
    total = by if op.function == "div" else _reciprocal_of(by)
    if not (exponent := operands_of(powers, "exp")) or not total:
        return None
    if not (over := _reduction(total, "add", total.shape)) or over.x is not powers or len(over.axes) != 1:
        return None
    match operands_of(exponent[0], "sub"):
        case (x, largest) if _reduction(largest, "max", largest.shape) == (x, over.axes):
            exponent = (x,)
    return b.softmax(exponent[0], *over.axes) if total.rank <= powers.rank else None


def _polynomial(value: Value, x: Value, depth: int = 6) -> list[float] | None:
    """The coefficients of `value` as a polynomial in x, from the constant up."""
    if value is x:
        return [0.0, 1.0]
    if value.data is not None:
        return [float(value.data.item())] if value.data.size == 1 and value.rank <= x.rank else None
    if not depth or not (operands := operands_of(value, "add", "mul", "div", "neg")):
        return None
    p, q = (*(_polynomial(operand, x, depth - 1) for operand in operands), [-1.0])[:2]
    if not p or not q:
        return None
    if function_of(value) == "div":
        return [a / q[0] for a in p] if len(q) == 1 and q[0] else None
    return list(np.polyadd(p[::-1], q[::-1])[::-1] if function_of(value) == "add" else np.convolve(p, q))


@IDIOMS.on("mul")
def gelu(b: Rewriter, op: Map, *factors: Value) -> Value | None:
    """x × (1 + erf(…)) or x × (1 + tanh(…)), wherever the half stands. TensorFlow negates both sides of erf."""
    for factor, gate in (factors, factors[::-1]):
        curve, scale, shift = _linear(gate) if is_float(gate.dtype) else (gate, 0, 0)
        if (function := function_of(curve)) not in _GELU_ARGUMENTS or not _close(abs(scale), abs(shift), gate):
            continue
        step = _with_scalar(factor, "mul", "div")
        for x in (factor, step[0]) if step else (factor,):
            found, weight = _polynomial(curve.operands[0], x), _polynomial(factor, x)
            pairs = itertools.zip_longest(found or (), _GELU_ARGUMENTS[function], fillvalue=0)
            if weight and all(_close(a * scale, wanted * shift, x) for a, wanted in pairs):
                return b.gelu(x, approximate=function == "tanh") * (2 * shift * weight[1])
    return None
