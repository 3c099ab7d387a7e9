"""Emits the statements for an element."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from strop.backends.arithmetic import functions
from strop.backends.gpu.codegen.scalars import INFINITY, SIGN, Scalar
from strop.backends.gpu.kernels.kernel import Check, Kernel
from strop.ir.dims import Shape
from strop.ir.types import F32, I32, I64, U64, DType, Quantization, integer_range, is_integer
from strop.ops.base import literal
from strop.ops.elementwise import ZERO_DIVISOR, Bitcast, Cast, Map, Require, Where
from strop.ops.indexing import BAD_INDEX
from strop.ops.quantized import Dequantize, Quantize
from strop.schedule.elements import Apply, Checked, Constant, Element, Load, Lookup, Padded, Position, Result, Sink

_INLINE = {"add", "sub", "mul", "neg", "abs", "min", "max", "not", "and", "or", "xor", "equal", "less", "less_equal"}


def write(k: Kernel, sink: Sink, indices: Sequence[Shape], results: Sequence[Scalar] | None = None) -> None:
    """Runs the epilogue on the results at these indices, and stores them. Four neighbours are stored as one."""
    stores = [sink.store(index) for index in indices]
    values = [evaluate(k, store.value, results[i] if results else None) for i, store in enumerate(stores)]
    place = stores[0].place
    k.tensor(place.buffer, place.dtype).store([store.place.offset for store in stores], values)


def evaluate(k: Kernel, element: Element, result: Scalar | None = None, mask: Scalar | None = None) -> Scalar:
    """Where `mask` is false the value is arbitrary, and nothing fails."""
    if isinstance(element, Constant):
        return k.constant(element.value, element.dtype)
    if isinstance(element, Result):
        assert result is not None
        return result
    mask = None if mask is None or mask.constant else mask
    known: Scalar | None = k.recall(key := (element, None if mask is None else mask.ref))
    return k.remember(key, _emit(k, element, result, mask)) if known is None else known


def evaluate_or(k: Kernel, element: Element, inside: Scalar, fill: Scalar | float) -> Scalar:
    """The element if it is `inside` its tensor, and else `fill`."""
    if inside.constant is not None and not inside.constant:
        return fill if isinstance(fill, Scalar) else k.constant(fill, element.dtype)
    return inside.select(evaluate(k, element, mask=inside), fill)


def _emit(k: Kernel, element: Element, result: Scalar | None, mask: Scalar | None) -> Scalar:
    def fail_if(wrong: Scalar, check: Check, *details: Scalar) -> None:
        k.fail_if(wrong if mask is None else wrong & mask, check, details)

    match element:
        case Load():
            return k.tensor(element.buffer, element.dtype).load(element.offset, mask)
        case Position():
            return k.long_index(element.value).to(element.dtype)
        case Apply():
            return _apply(k, element, [evaluate(k, operand, result, mask) for operand in element.operands], fail_if)
        case Checked():
            index, size = evaluate(k, element.index, result, mask), k.index(element.size).to(I64)
            place = index.to(I64)
            if index.is_signed:
                place = (place < 0).select(place + size, place)
            outside = place.bitcast(U64) >= size.bitcast(U64)
            fail_if(outside, Check(element.node, BAD_INDEX), index, size)
            return outside.select(0, place)
        case Lookup():
            k.values[element.symbol] = evaluate(k, element.position, result, mask).to(I32)
            return evaluate(k, element.body, result, mask)
        case Padded():
            inside = k.holds(*element.conditions)
            fill = evaluate(k, element.fill, result, mask)
            return evaluate_or(k, element.body, inside if mask is None else inside & mask, fill)
    raise AssertionError(element)


def _apply(k: Kernel, element: Apply, operands: list[Scalar], fail_if: Callable[..., None]) -> Scalar:
    x = operands[0]
    match op := element.op:
        case Map(function=name):
            if name in ("div", "floor_div", "rem", "mod") and is_integer(x.dtype) and not operands[1].constant:
                zero = operands[1].equals(0)
                fail_if(zero, Check(element.node, ZERO_DIVISOR))
                operands[1] = zero.select(1, operands[1].opaque())
            return apply_function(name, *operands)
        case Where():
            return x.select(*operands[1:])
        case Require():
            fail_if(~operands[1], Check(element.node, literal(op.message)))
            return x
        case Cast():
            return functions.cast(x, op.dtype, op.saturate)
        case Bitcast():
            return x.to(op.dtype) if x.dtype.kind == "b" else x.bitcast(op.dtype)
        case Quantize():
            return _quantize(x, op.quantization, op.dtype)
        case Dequantize():
            steps = functions.cast(x, I64 if x.dtype.itemsize > 4 else I32)
            zero_point, scale = int(op.quantization.zero_point), float(op.quantization.scale)
            return (steps - zero_point if zero_point else steps).to(F32) * scale
    raise AssertionError(op)


def apply_function(name: str, *operands: Scalar) -> Scalar:
    """One of the elementwise functions."""
    x = operands[0]
    if x.is_float and name in ("div", "floor_div"):
        quotient = x.f.call(_divide, *operands, inline_constants=False)
        return quotient if name == "div" else quotient.intrinsic("floor")
    result: Scalar = (
        functions.FUNCTIONS[name](*operands) if name in _INLINE else x.f.call(functions.FUNCTIONS[name], *operands)
    )
    return result


def _divide(a: Scalar, b: Scalar) -> Scalar:
    """The correctly rounded quotient, as a CPU's. A device's own is corrected by its remainder, which is exact."""
    a_bits, b_bits = (x.bitcast(I32) for x in (a, b))
    a_exponent, b_exponent = (x >> 23 & 255 for x in (a_bits, b_bits))
    above, below = (x & 0x7FFFFF | 0x800000 for x in (a_bits, b_bits))
    doubled = (above < below).to(I32)
    above = above << doubled
    digits = (above.to(F32) / below.to(F32) * 2.0**23).to(I32)
    digits = digits + (((above << 23) - digits * below).to(F32) / below.to(F32)).intrinsic("roundeven").to(I32)
    twice_the_rest = (above << 23) - digits * below << 1
    digits = digits + (twice_the_rest > below).to(I32) - (twice_the_rest < -below).to(I32)
    exponent = a_exponent - b_exponent - doubled + 127
    rounded = ((exponent - 1 << 23) + digits | (a_bits ^ b_bits) & SIGN).bitcast(F32)
    lowest, highest = a_exponent.minimum(b_exponent).minimum(exponent), a_exponent.maximum(b_exponent).maximum(exponent)
    return ((lowest > 0) & (highest < INFINITY >> 23)).select(rounded, a / b)


def _quantize(x: Scalar, quantization: Quantization, dtype: DType) -> Scalar:
    """The steps of `Quantization.quantize`, for 32 bits or fewer. NaN gives the lowest value."""
    (low, high), scale, zero_point = integer_range(dtype), float(quantization.scale), int(quantization.zero_point)
    x = x if scale == 1 else apply_function("div", x, x.f.constant(scale, F32))
    if dtype.itemsize > 2 or abs(zero_point) > 1 << 16:
        steps = x.maximum(-(2.0**40)).minimum(2.0**40).intrinsic("roundeven").to(I64)
        steps = (steps + zero_point).maximum(low).minimum(high)
    else:  # the bounds are whole numbers, so they may apply before the rounding
        inside = x.maximum(low - zero_point, quick=True).minimum(high - zero_point, quick=True)
        steps = inside.intrinsic("roundeven").to(I32) + zero_point
    return functions.cast(x.differs(x).select(low, steps), dtype)
