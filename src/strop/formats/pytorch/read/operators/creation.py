"""New tensors, copies and casts."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from strop.builder import GraphBuilder
from strop.errors import UnsupportedError
from strop.formats.pytorch.read import numbers
from strop.formats.pytorch.read.numbers import Number
from strop.formats.pytorch.read.registry import Complex, Node, Operand, converted, operator
from strop.ir import dims
from strop.ir.dims import Dim, Expr
from strop.ir.graph import Value
from strop.ir.types import F32, F64, I64, is_float, working_type


@operator("clone lift_fresh_copy", moves=True)
def clone(b: GraphBuilder, n: Node, x: Value) -> Value:
    return x


def _not_forced_to_copy(arguments: Mapping[str, Any]) -> bool:
    return not arguments.get("copy")


@operator("_to_copy", moves=True)
@operator(
    "to type_as contiguous", view=_not_forced_to_copy, may_copy=True, moves=True, inverse="reshape", ignores="other"
)
def cast(b: GraphBuilder, n: Node, x: Value) -> Value:
    return b.cast(x, n.dtype)


@operator("copy")
def copy(b: GraphBuilder, n: Node, x: Value | Complex, src: Operand | Complex) -> Value | Complex:
    shape = (x.real if isinstance(x, Complex) else x).shape

    def filled(part: Operand) -> Value:
        source = converted(b, part, n.dtype)
        return b.expand(b.squeeze(source, range(source.rank - len(shape))), shape)

    if isinstance(src, Complex):
        return Complex(filled(src.real), filled(src.imag)) if isinstance(x, Complex) else filled(src.real)
    return filled(src)


def _fill_of(name: str) -> int:
    """An empty tensor holds zeros."""
    return int("ones" in name)


@operator("empty empty_strided empty_permuted zeros ones full _efficientzerotensor", ignores="stride physical_layout")
@operator("new_empty new_empty_strided new_zeros new_ones new_full", ignores="self stride")
def full(b: GraphBuilder, n: Node, size: Sequence[Dim], fill_value: Operand | None = None) -> Value:
    return b.expand(converted(b, _fill_of(n.name) if fill_value is None else fill_value, n.dtype), size)


@operator("empty_like zeros_like ones_like full_like fill zero")
def full_like(
    b: GraphBuilder, n: Node, x: Value, fill_value: Operand | None = None, value: Operand | None = None
) -> Value:
    return full(b, n, x.shape, value if fill_value is None else fill_value)


@operator("scalar_tensor")
def scalar_tensor(b: GraphBuilder, n: Node, s: Number) -> Value:
    return converted(b, s, n.dtype)


@operator("arange")
def arange(b: GraphBuilder, n: Node, end: Number, start: Number = 0, step: Number = 1) -> Value:
    if n.dtype == I64:
        start, end, step = (numbers.compute(b, "trunc", x) for x in (start, end, step))
    whole, span = all(isinstance(x, int | Expr) for x in (start, end, step)), numbers.compute(b, "sub", end, start)
    quotient = numbers.compute(b, "ceil_div" if whole else "div", span, step)
    count = numbers.compute(b, "ceil", quotient)
    assert isinstance(count, int | Expr)
    dtype = F64 if not whole and is_float(n.dtype) else I64
    places = b.iota(count, dtype)
    places = places if step == 1 else places * converted(b, step, dtype)
    return b.cast(places if start == 0 else places + converted(b, start, dtype), n.dtype)


@operator("linspace")
def linspace(b: GraphBuilder, n: Node, start: Operand, end: Operand, steps: Dim) -> Value:
    """Each half counts from its own end, so that both ends are exact."""
    start, end = (b.cast(converted(b, x, n.dtype), F64) for x in (start, end))
    step, places = (end - start) / b.tensor(dims.maximum(steps - 1, 1), F64), b.iota(steps, F64)
    from_end = end - (b.tensor(steps - 1, F64) - places) * step
    return b.cast(b.where(b.iota(steps) < dims.maximum(steps // 2, 1), start + places * step, from_end), n.dtype)


@operator("eye", ignores="n m")
def eye(b: GraphBuilder, n: Node) -> Value:
    shape = n.shape()
    return b.cast(b.map("equal", b.positions(shape, 0), b.positions(shape, 1)), n.dtype)


@operator("hann_window hamming_window")
def window(b: GraphBuilder, n: Node, window_length: int, periodic: bool = True) -> Value:
    level = 0.5 if n.name == "hann_window" else 0.54
    if window_length <= 1:
        return b.full([window_length], 1, n.dtype)
    angles = b.iota(window_length, F64) * (2 * math.pi / (window_length - (not periodic)))
    return b.cast(level - b.map("cos", angles) * (1 - level), n.dtype)


@operator("one_hot", ignores="num_classes")
def one_hot(b: GraphBuilder, n: Node, x: Value) -> Value:
    shape = n.shape()
    if len(shape) != x.rank + 1:
        raise UnsupportedError("its result must have one more axis than its input")
    x = b.require(x, (x >= 0) & (x < shape[-1]), "a class is out of range")
    return b.cast(b.map("equal", x[..., None], b.iota(shape[-1])), I64)


@operator("tril triu", ranks="2+")
def triangle(b: GraphBuilder, n: Node, x: Value, diagonal: Dim = 0) -> Value:
    rows, columns = b.iota(x.shape[-2])[:, None] + diagonal, b.iota(x.shape[-1])
    return b.where(columns <= rows if n.name == "tril" else columns >= rows, x, 0)


# Random numbers. They follow PyTorch's distributions, and not its sequence.


def _shape(x: Value | None, size: Sequence[Dim]) -> Sequence[Dim]:
    return x.shape if x and not size else size


@operator("rand rand_like uniform")
def uniform(
    b: GraphBuilder, n: Node, x: Value | None = None, size: Sequence[Dim] = (), low: float = 0, to: float = 1
) -> Value:
    drawn = b.random_uniform(_shape(x, size), n.dtype)
    return drawn if (low, to) == (0, 1) else drawn * (to - low) + low


@operator("randn randn_like normal normal_functional")
def normal(
    b: GraphBuilder, n: Node, x: Value | None = None, size: Sequence[Dim] = (), mean: Operand = 0, std: Operand = 1
) -> Value:
    mean, std = n.operands(mean, std)
    shape = b.broadcast_shape(_shape(x, size), mean.shape, std.shape)
    return b.random_normal(shape, working_type(n.dtype)) * std + mean


@operator("randint randint_like")
def random_integers(
    b: GraphBuilder, n: Node, high: Dim, x: Value | None = None, size: Sequence[Dim] = (), low: Dim = 0
) -> Value:
    return b.cast(b.random_uniform(_shape(x, size), F64) * b.tensor(high - low, F64), I64) + low


@operator("bernoulli")
def bernoulli(b: GraphBuilder, n: Node, x: Value, p: Operand | None = None) -> Value:
    if p is None:
        p = 0.5 if n.call.target.startswith("aten.bernoulli_") else x
    return b.random_uniform(x.shape) < converted(b, p, F32)


@operator("randperm", ignores="n")
def permutation(b: GraphBuilder, n: Node) -> Value:
    shape = n.shape()
    return b.top_k(b.random_uniform(shape, F64), dims.product(shape))[1]


# Complex numbers.


@operator("view_as_complex", view=lambda arguments: True, ranks="1+")
def view_as_complex(b: GraphBuilder, n: Node, x: Value) -> Complex:
    return Complex(x[..., 0], x[..., 1])


@operator("view_as_real", view=lambda arguments: True)
def view_as_real(b: GraphBuilder, n: Node, x: Complex) -> Value:
    return b.stack([x.real, x.imag], -1)


@operator("real imag conj _conj resolve_conj resolve_neg", view=lambda arguments: True)
def part(b: GraphBuilder, n: Node, x: Value | Complex) -> Value | Complex:
    if isinstance(x, Value) or n.name.startswith("resolve"):
        return x
    return x.real if n.name == "real" else x.imag if n.name == "imag" else Complex(x.real, -x.imag)


@operator("complex")
def complex_of(b: GraphBuilder, n: Node, real: Value, imag: Value) -> Complex:
    shape = b.broadcast_shape(real.shape, imag.shape)
    return Complex(b.expand(real, shape), b.expand(imag, shape))


@operator("polar")
def polar(b: GraphBuilder, n: Node, abs: Value, angle: Value) -> Complex:
    return Complex(abs * b.map("cos", angle), abs * b.map("sin", angle))


@operator("angle")
def angle_of(b: GraphBuilder, n: Node, x: Value | Complex) -> Value:
    if isinstance(x, Complex):
        return b.map("atan2", x.imag, x.real)
    x = n.operand(x)
    return b.where(b.map("equal", x, x), b.cast(x < 0, x.dtype) * math.pi, x)
