"""Sums, extremes, statistics and sorting."""

import math
from collections.abc import Sequence
from typing import Literal, TypeAlias

from strop.builder import GraphBuilder
from strop.builder.movement import axes_of, axis_of
from strop.errors import UnsupportedError
from strop.formats.pytorch.read.registry import Node, operator
from strop.ir import dims
from strop.ir.dims import Dim
from strop.ir.graph import Value
from strop.ir.types import BOOL, is_float

Axes: TypeAlias = Sequence[int] | None  # an empty list means all, as None does


def _extreme(name: str) -> Literal["min", "max"]:
    return "min" if "min" in name else "max"


@operator("sum prod nansum", lifts=True)
def total(b: GraphBuilder, n: Node, x: Value, dim: Axes = None, keepdim: bool = False) -> Value:
    x = b.where(b.map("equal", x, x), x, 0) if n.name == "nansum" else x
    if n.dtype == BOOL:
        return b.reduce("min" if n.name == "prod" else "max", n.operand(x), dim or None, keep=keepdim)
    return b.reduce("mul" if n.name == "prod" else "add", n.operand(x), dim or None, keep=keepdim)


@operator("mean", lifts=True)
def mean(b: GraphBuilder, n: Node, x: Value, dim: Axes = None, keepdim: bool = False) -> Value:
    return b.mean(n.operand(x), dim or None, keep=keepdim)


@operator("amax amin", lifts=True)
def extreme(b: GraphBuilder, n: Node, x: Value, dim: Axes = None, keepdim: bool = False) -> Value:
    return b.reduce(_extreme(n.name), x, dim or None, keep=keepdim)


@operator("aminmax", lifts=True)
def extremes(b: GraphBuilder, n: Node, x: Value, dim: int | None = None, keepdim: bool = False) -> list[Value]:
    return [b.reduce("min", x, dim, keep=keepdim), b.reduce("max", x, dim, keep=keepdim)]


@operator("max min", lifts=True)
def extreme_and_place(b: GraphBuilder, n: Node, x: Value, dim: int | None = None, keepdim: bool = False) -> list[Value]:
    values = b.reduce(_extreme(n.name), x, dim, keep=keepdim)
    return [values, place_of_extreme(b, n, x, dim, keepdim)] if n.wants(1) else [values]


@operator("argmax argmin", lifts=True)
def place_of_extreme(b: GraphBuilder, n: Node, x: Value, dim: int | None = None, keepdim: bool = False) -> Value:
    if dim is not None:
        return b.arg_reduce(_extreme(n.name), x, dim, keep=keepdim)
    return b.reshape(b.arg_reduce(_extreme(n.name), b.reshape(x, [x.size]), 0), [1] * x.rank * keepdim)


@operator("any all _is_all_true _is_any_true", lifts=True)
def any_or_all(b: GraphBuilder, n: Node, x: Value, dim: Axes = None, keepdim: bool = False) -> Value:
    """Here an empty list means no axis."""
    return b.reduce("max" if "any" in n.name else "min", b.cast(x, BOOL), dim, keep=keepdim)


@operator("count_nonzero", lifts=True)
def count_nonzero(b: GraphBuilder, n: Node, x: Value, dim: Axes = None) -> Value:
    return b.sum(n.operand(b.cast(x, BOOL)), dim or None)


@operator("var std var_mean std_mean", lifts=True)
def variance(
    b: GraphBuilder,
    n: Node,
    x: Value,
    dim: Axes = None,
    unbiased: bool = True,
    correction: float | None = None,
    keepdim: bool = False,
) -> list[Value]:
    x, axes = n.operand(x), axes_of(dim or None, x.rank)
    centred = x - b.mean(x, axes, keep=True)
    count = n.operand(dims.product(x.shape[axis] for axis in axes))
    spread = b.sum(centred * centred, axes, keep=keepdim)
    spread /= b.relu(count - (int(unbiased) if correction is None else correction))
    return [b.map("sqrt", spread) if n.name.startswith("std") else spread, b.mean(x, axes, keep=keepdim)]


def p_norm(b: GraphBuilder, x: Value, order: float, axes: Axes, *, keep: bool = False) -> Value:
    if order == 0:
        return b.sum(b.cast(b.cast(x, BOOL), x.dtype), axes, keep=keep)
    if math.isinf(order):
        return b.relu(b.reduce("max" if order > 0 else "min", abs(x), axes, keep=keep))
    if order == 2:
        return b.map("sqrt", b.sum(x * x, axes, keep=keep))
    return b.sum(abs(x), axes, keep=keep) if order == 1 else b.sum(abs(x) ** order, axes, keep=keep) ** (1 / order)


@operator("linalg_vector_norm norm frobenius_norm", lifts=True)
def norm(
    b: GraphBuilder, n: Node, x: Value, ord: float = 2, p: float | None = None, dim: Axes = None, keepdim: bool = False
) -> Value:
    return p_norm(b, n.operand(x), ord if p is None else p, dim or None, keep=keepdim)


@operator("linalg_norm", lifts=True)
def vector_or_frobenius_norm(
    b: GraphBuilder,
    n: Node,
    x: Value,
    ord: float | Literal["fro"] | None = None,
    dim: Axes = None,
    keepdim: bool = False,
) -> Value:
    if isinstance(ord, int | float) and len(axes_of(dim, x.rank)) != 1:
        raise UnsupportedError("of a matrix, strop computes only the Frobenius norm")
    return norm(b, n, x, ord if isinstance(ord, int | float) else 2, None, dim, keepdim)


@operator("logsumexp special_logsumexp", lifts=True)
def log_sum_exp(b: GraphBuilder, n: Node, x: Value, dim: Axes, keepdim: bool = False) -> Value:
    y = log_of_summed_powers(b, n.operand(x), dim or None)
    return y if keepdim else b.squeeze(y, axes_of(dim or None, x.rank))


def log_of_summed_powers(b: GraphBuilder, x: Value, axes: Axes) -> Value:
    """The axes stay, with size 1."""
    peak = b.reduce("max", x, axes, keep=True)
    peak = b.where(abs(peak) < math.inf, peak, 0)
    return b.map("log", b.sum(b.map("exp", x - peak), axes, keep=True)) + peak


@operator("cumsum cumprod", lifts=True)
def cumulate(b: GraphBuilder, n: Node, x: Value, dim: int) -> Value:
    return b.cumulate("add" if n.name == "cumsum" else "mul", n.operand(x), dim)


@operator("cummax cummin", lifts=True)
def running_extreme(b: GraphBuilder, n: Node, x: Value, dim: int) -> list[Value]:
    values = b.cumulate(_extreme(n.name), x, dim)
    is_record = b.map("equal", x, values) | ~b.map("equal", x, x) if is_float(x.dtype) else b.map("equal", x, values)
    return [values, b.cumulate("max", b.where(is_record, b.positions(x.shape, dim), 0), dim)]


@operator("topk", lifts=True, ignores="sorted")
def top_k(b: GraphBuilder, n: Node, x: Value, k: Dim, dim: int = -1, largest: bool = True) -> tuple[Value, Value]:
    return b.top_k(x, k, dim, largest=largest)


@operator("sort argsort", lifts=True, ignores="stable")
def sort(b: GraphBuilder, n: Node, x: Value, dim: int = -1, descending: bool = False) -> Sequence[Value]:
    values, indices = b.top_k(x, x.shape[axis_of(dim, x.rank)], dim, largest=descending)
    return [indices] if n.name == "argsort" else [values, indices]


@operator("kthvalue", lifts=True)
def kth_smallest(b: GraphBuilder, n: Node, x: Value, k: Dim, dim: int = -1, keepdim: bool = False) -> list[Value]:
    found = [b.narrow(part, dim, k - 1, 1) for part in b.top_k(x, k, dim, largest=False)]
    return found if keepdim else [b.squeeze(part, dim) for part in found]


@operator("histc")
def histogram(b: GraphBuilder, n: Node, x: Value, bins: int = 100, min: float = 0, max: float = 0) -> Value:
    """Equal ends stand for the data's own."""
    x = b.reshape(b.cast(x, "float64"), [x.size])
    low, high = (b.reduce("min", x), b.reduce("max", x)) if min == max else b.operands(x, min, max)[1:]
    margin = b.cast(b.map("equal", low, high), x.dtype)
    low, high = low - margin, high + margin
    places = b.clip(b.cast((x - low) * bins / (high - low), "int64"), 0, bins - 1)
    counted = n.operand((x >= low) & (x <= high))
    return b.scatter_nd(b.full([bins], 0, counted.dtype), places[:, None], counted, combine="add")
