"""Emits the instructions for an element."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from typing import TypeAlias

from strop.backends.arithmetic import functions
from strop.backends.cpu.codegen.memory import Pointer
from strop.backends.cpu.codegen.vectors import Vec
from strop.backends.cpu.kernels.kernel import Check, Kernel
from strop.ir import dims
from strop.ir.dims import Dim, Symbol
from strop.ir.types import F32, F64, I32, I64, U32, U64, DType, Quantization, integer_range, is_integer
from strop.ops.base import literal
from strop.ops.elementwise import ZERO_DIVISOR, Bitcast, Cast, Map, Require, Where
from strop.ops.indexing import BAD_INDEX
from strop.ops.quantized import Dequantize, Quantize, Steps
from strop.schedule.elements import (
    Apply,
    Checked,
    Constant,
    Element,
    Load,
    Lookup,
    Padded,
    Position,
    Result,
    Store,
    walk,
)

At: TypeAlias = Mapping[Symbol, Dim]

_ROUNDER = 1.5 * 2**23  # a float32 of this size has no fraction


def pointer(k: Kernel, load: Load, at: At) -> Pointer:
    return k.pointer(load.buffer, load.dtype) + dims.substitute(load.offset, at)


def write(k: Kernel, store: Store, at: At, result: Vec | None = None) -> None:
    """Runs the epilogue on a result, and stores it."""
    pointer(k, store.place, at).store(evaluate(k, store.value, at, result))


def hoist(k: Kernel, element: Element, at: At) -> None:
    """Evaluates the parts that need only the indices in `at`, so that the loops that follow need not."""
    pending, seen = [element], set()
    while pending:
        if (part := pending.pop()) in seen or isinstance(part, Result | Constant):
            continue
        seen.add(part)
        if isinstance(part, Store):
            pending.append(part.value)
        elif all(index in at for index in part.indices) and not _needs_result(part):
            evaluate(k, part, at)
        elif not isinstance(part, Padded):
            pending += part.parts


def _needs_result(element: Element) -> bool:
    return any(isinstance(part, Result) for part in walk(element))


def evaluate(k: Kernel, element: Element, at: At, result: Vec | None = None, mask: Vec | None = None) -> Vec:
    """Its value at `at`: a scalar if it is the same in every lane. Nothing is loaded where `mask` is false."""
    if isinstance(element, Constant):
        return k.constant(element.value, element.dtype)
    if isinstance(element, Result):
        assert result is not None
        return result
    known: Vec | None = k.recall(key := _key(element, at, mask))
    return k.remember(key, _emit(k, element, at, result, mask)) if known is None else known


def assume(k: Kernel, element: Element, at: At, value: Vec) -> None:
    """Makes `evaluate` give `value` for the element, until the end of the loop or branch that is being written."""
    k.remember(_key(element, at, None), value)


def _key(element: Element, at: At, mask: Vec | None) -> Hashable:
    return element, None if mask is None else mask.ref, *(at[index] for index in element.indices)


def _emit(k: Kernel, element: Element, at: At, result: Vec | None, mask: Vec | None) -> Vec:
    match element:
        case Load():
            return pointer(k, element, at).load(mask)
        case Position():
            return k.index(dims.substitute(element.value, at)).to(element.dtype)
        case Apply():
            return _apply(k, element, [evaluate(k, operand, at, result, mask) for operand in element.operands])
        case Checked():
            index = evaluate(k, element.index, at, result, mask)
            is_narrow = index.dtype == I32 and dims.at_least(dims.MAX_SIZE, element.size)
            wide = index if is_narrow else index.to(I64)
            if index.is_signed:
                wide = (wide < 0).select(wide + element.size, wide)
            outside = wide.bitcast(U32 if is_narrow else U64) >= element.size
            k.fail_if(outside, Check(element.node, BAD_INDEX), [index.to(I64), k.index(element.size)])
            return outside.select(0, wide).to(I64)
        case Lookup():
            position = evaluate(k, element.position, at, result, mask)
            bound = k.bind(position, element.symbol.low, element.symbol.high)
            return evaluate(k, element.body, {**at, element.symbol: bound}, result, mask)
        case Padded():
            conditions = [dims.substitute(condition, at) for condition in element.conditions]
            conditions = [condition for condition in conditions if not dims.at_least(condition, 0)]
            if not conditions:
                return evaluate(k, element.body, at, result, mask)
            if any(dims.at_least(-1, condition) for condition in conditions):
                return evaluate(k, element.fill, at, result, mask)
            inside = k.holds(*conditions)
            body = evaluate(k, element.body, at, result, inside if mask is None else inside & mask)
            fill = evaluate(k, element.fill, at, result, mask)
            fills_with_zero = repr(fill.constant) in ("0", "0.0")  # and not with −0.0
            if fills_with_zero and isinstance(element.body, Load) and body.lanes >= inside.lanes:
                return body  # a masked load gives zeros already
            return inside.select(body, fill)
    raise AssertionError(element)


def _apply(k: Kernel, element: Apply, operands: list[Vec]) -> Vec:
    x = operands[0]
    match op := element.op:
        case Map(function=name):
            if name in ("div", "floor_div", "rem", "mod") and is_integer(x.dtype) and not operands[1].constant:
                zero = operands[1].equals(0)
                k.fail_if(zero, Check(element.node, ZERO_DIVISOR))
                operands[1] = zero.select(1, operands[1])
            result: Vec = functions.FUNCTIONS[name](*k.alike(*operands))
            return result
        case Where():
            return x.select(*operands[1:])
        case Require():
            k.fail_if(~operands[1], Check(element.node, literal(op.message)))
            return x
        case Cast():
            return functions.cast(x, op.dtype, op.saturate)
        case Bitcast():
            return x.to(op.dtype) if x.dtype.kind == "b" else x.bitcast(op.dtype)
        case Quantize():
            return _quantize(k, x, op.quantization, op.dtype)
        case Steps():
            x = _clamped(x if op.scale == 1 else x / op.scale, op.low, op.high)
            if op.dtype == F32:
                # The instruction is quicker, but would give −0.0 for a small negative number.
                return x.intrinsic("roundeven") if k.target.rounds and op.low >= 0 else x + _ROUNDER - _ROUNDER
            return k.target.narrowed(k.target.nearest_integer(x), op.dtype)
        case Dequantize():
            steps = functions.cast(x, I64 if x.dtype.itemsize > 4 else I32)
            zero_point, scale = int(op.quantization.zero_point), float(op.quantization.scale)
            return (steps - zero_point if zero_point else steps).to(F32) * scale
    raise AssertionError(op)


def _clamped(x: Vec, low: int, high: int) -> Vec:
    """x limited to the range. NaN gives `low`."""
    return (x > low).select(x, low).minimum(high)


def _quantize(k: Kernel, x: Vec, quantization: Quantization, dtype: DType) -> Vec:
    """The steps of `Quantization.quantize`. The bounds are whole numbers, so they may apply before the rounding."""
    (low, high), scale, zero_point = integer_range(dtype), float(quantization.scale), int(quantization.zero_point)
    x = x if scale == 1 else x / scale
    if dtype.itemsize > 2 or abs(zero_point) > 1 << 16:
        x = functions.FUNCTIONS["round"](x).to(F64) + zero_point
        return functions.cast(_clamped(x, low, high), dtype)
    steps = k.target.nearest_integer(_clamped(x, low - zero_point, high - zero_point))
    steps = steps + zero_point if zero_point else steps
    return k.target.narrowed(steps, dtype) if dtype.kind != "V" else functions.cast(steps, dtype)
