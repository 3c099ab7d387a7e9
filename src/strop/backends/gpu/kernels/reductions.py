"""Totals, running totals, softmax and norms, along any axes."""

from __future__ import annotations

import math
from collections.abc import Callable

from strop.backends.arithmetic.functions import exp_of_nonpositive
from strop.backends.gpu.codegen.scalars import INFINITY, Scalar
from strop.backends.gpu.kernels.evaluate import apply_function, evaluate, write
from strop.backends.gpu.kernels.kernel import Kernel
from strop.backends.gpu.kernels.rows import Combine, Row, Team, rows_of
from strop.ir import dims
from strop.ir.dims import Dim
from strop.ir.types import F32, I32
from strop.ops.reduction import Cumulate, LogSoftmax, Normalize, Reduce, Softmax, identity
from strop.schedule.elements import Operand, Sink


def _each(*functions: str) -> Combine:
    return lambda a, b: [apply_function(name, x, y) for name, x, y in zip(functions, a, b, strict=True)]


def reader(k: Kernel, x: Operand, row: Row) -> Callable[[Dim], Scalar]:
    return lambda position: evaluate(k, x.element(row.at(position)))


def _write_row(k: Kernel, row: Row, sink: Sink, result: Callable[[Dim], Scalar]) -> None:
    with k.when(row.is_live):
        for positions in row.share():
            write(k, sink, list(map(row.at, positions)), list(map(result, positions)))


def reduce(k: Kernel, op: Reduce, x: Operand, team: Team, sink: Sink) -> None:
    with rows_of(k, x.shape, op.axes, team, 4) as row:
        read, nothing = reader(k, x, row), k.constant(identity(op.combine, x.dtype), x.dtype)
        total = row.folded([nothing], lambda i: [read(i)], _each(op.combine))
        with row.leading():
            write(k, sink, [row.start], total)


def cumulate(k: Kernel, op: Cumulate, x: Operand, team: Team, sink: Sink) -> None:
    """Each member takes a stretch of the row, and starts from the totals of the stretches before it."""
    with rows_of(k, x.shape, [op.axis], team, 8) as row:
        read, nothing = reader(k, x, row), k.constant(identity(op.combine, x.dtype), x.dtype)
        length = dims.ceildiv(row.length, team.members)
        start = row.member * length
        count, total = dims.minimum(length, row.length - start), k.variable(nothing)
        if team.members > 1:
            for i in k.range(count, most=length):
                total.value = apply_function(op.combine, total.value, read(start + i))
            (totals := k.shared(x.dtype, k.threads))[k.thread] = total.value
            k.barrier()
            total.value = nothing
            for member in k.range(row.member, most=team.members):
                total.value = apply_function(op.combine, total.value, totals[row.thread_of(member)])
        with k.when(row.is_live):
            for i in k.range(count, most=length):
                total.value = apply_function(op.combine, total.value, read(start + i))
                write(k, sink, [row.at(start + i)], [total.value])


def softmax(k: Kernel, op: Softmax | LogSoftmax, x: Operand, team: Team, sink: Sink) -> None:
    with rows_of(k, x.shape, [op.axis], team, 50) as row:
        read, zero = reader(k, x, row), k.constant(0, F32)
        (peak,) = row.folded([k.constant(-math.inf, F32)], lambda i: [read(i)], _each("max"))

        def power(i: Dim) -> Scalar:
            return k.call(exp_of_nonpositive, read(i) - peak)

        if isinstance(op, Softmax):
            (total,) = row.folded([zero], lambda i: [power(i)], _each("add"))
            inverse = apply_function("div", k.constant(1, F32), total)
            _write_row(k, row, sink, lambda i: power(i) * inverse)
            return

        def apart(i: Dim) -> list[Scalar]:
            is_peak = (read(i) - peak).equals(0)
            return [is_peak.select(0, power(i)), is_peak.to(F32)]

        rest, peaks = row.folded([zero, zero], apart, _each("add", "add"))
        logarithm = apply_function("log1p", rest + (peaks - 1))
        _write_row(k, row, sink, lambda i: read(i) - peak - logarithm)


def normalize(k: Kernel, op: Normalize, x: Operand, team: Team, sink: Sink) -> None:
    """Without float64: the row is scaled by a power of two to about 1, and the rounding of its mean is made good."""
    with rows_of(k, x.shape, op.axes, team, 20) as row:
        read, zero = reader(k, x, row), k.constant(0, F32)
        share = apply_function("div", k.constant(1, F32), k.index(row.length).to(F32))
        least = k.constant(math.sqrt(abs(op.epsilon)), F32)
        peak, mean = row.folded([least, zero], lambda i: [abs(read(i)), read(i) * share], _each("max", "add"))
        scale = ((254 << 23) - (peak.bitcast(I32) & INFINITY)).maximum(1 << 23).bitcast(F32)

        def deviation(i: Dim) -> Scalar:
            return read(i) * scale - mean * scale if op.centre else read(i) * scale

        sums = row.folded([zero, zero], lambda i: [deviation(i), deviation(i) * deviation(i)], _each("add", "add"))
        shift = sums[0] * share if op.centre else zero
        variance = (sums[1] * share - shift * shift).maximum(0) + scale * op.epsilon * scale
        inverse = 1 / variance.intrinsic("sqrt")
        _write_row(k, row, sink, lambda i: (deviation(i) - shift) * inverse)
