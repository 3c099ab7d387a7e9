"""Reductions, running totals and softmax."""

from collections.abc import Callable, Sequence

from strop.builder import GraphBuilder
from strop.builder.movement import axes_of
from strop.formats.onnx.read.operators.movement import flattened
from strop.formats.onnx.read.registry import Node, counted, operator
from strop.ir.graph import Value
from strop.ir.types import F64, is_float


def _real_function(b: GraphBuilder, function: str, x: Value) -> Value:
    return b.map(function, x if is_float(x.dtype) else b.cast(x, F64))


def _log_sum_exp(b: GraphBuilder, x: Value, axes: Sequence[int]) -> Value:
    x = x if is_float(x.dtype) else b.cast(x, F64)
    peak = b.reduce("max", x, axes, keep=True)
    peak = b.where(abs(peak) < float("inf"), peak, 0)
    return b.map("log", b.sum(b.map("exp", x - peak), axes, keep=True)) + peak


_REDUCTIONS: dict[str, Callable[[GraphBuilder, Value, Sequence[int]], Value]] = {
    "ReduceSum": lambda b, x, axes: b.sum(x, axes, keep=True),
    "ReduceMean": lambda b, x, axes: b.mean(x, axes, keep=True),
    "ReduceProd": lambda b, x, axes: b.reduce("mul", x, axes, keep=True),
    "ReduceMin": lambda b, x, axes: b.reduce("min", x, axes, keep=True),
    "ReduceMax": lambda b, x, axes: b.reduce("max", x, axes, keep=True),
    "ReduceL1": lambda b, x, axes: b.sum(abs(x), axes, keep=True),
    "ReduceSumSquare": lambda b, x, axes: b.sum(x * x, axes, keep=True),
    "ReduceL2": lambda b, x, axes: _real_function(b, "sqrt", b.sum(x * x, axes, keep=True)),
    "ReduceLogSum": lambda b, x, axes: _real_function(b, "log", b.sum(x, axes, keep=True)),
    "ReduceLogSumExp": _log_sum_exp,
}


@operator(*_REDUCTIONS)
def reduce(b: GraphBuilder, node: Node, x: Value, axes: Value | None = None) -> Value:
    chosen = axes_of(node.axes(axes) or ([] if node.get("noop_with_empty_axes") else None), x.rank)
    result = b.restore_type(_REDUCTIONS[node.op](b, b.widened(x), chosen), x.dtype)
    return result if node.get("keepdims", 1) else b.squeeze(result, chosen)


@operator("ArgMax", "ArgMin")
def arg_reduce(b: GraphBuilder, node: Node, x: Value) -> Value:
    keep, last = bool(node.get("keepdims", 1)), bool(node.get("select_last_index"))
    return b.arg_reduce("max" if node.op == "ArgMax" else "min", x, node.get("axis", 0), keep=keep, last=last)


@operator("CumSum", "CumProd")
def cumulate(b: GraphBuilder, node: Node, x: Value, axis: Value) -> Value:
    axes = counted(node.integers(axis, "the input 'axis'"), 1, "axes")
    exclusive, reverse = bool(node.get("exclusive")), bool(node.get("reverse"))
    return b.cumulate("add" if node.op == "CumSum" else "mul", x, axes[0], exclusive=exclusive, reverse=reverse)


def _hardmax(b: GraphBuilder, x: Value, axis: int) -> Value:
    return b.cast(b.map("equal", b.arg_reduce("max", x, axis, keep=True), b.positions(x.shape, axis)), x.dtype)


_ALONG_AXIS: dict[str, Callable[[GraphBuilder, Value, int], Value]] = {
    "Softmax": GraphBuilder.softmax,
    "LogSoftmax": lambda b, x, axis: b.restore_type(b.log_softmax(b.widened(x), axis), x.dtype),
    "Hardmax": _hardmax,
}


@operator(*_ALONG_AXIS)
def softmax(b: GraphBuilder, node: Node, x: Value) -> Value:
    axis = node.get("axis", -1 if node.version >= 13 else 1)
    if node.version >= 13 or (axis < x.rank and all(size == 1 for size in x.shape[axis:][1:])):
        return _ALONG_AXIS[node.op](b, x, axis)
    return b.reshape(_ALONG_AXIS[node.op](b, flattened(b, x, axis), 1), x.shape)
