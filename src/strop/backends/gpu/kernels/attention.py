"""Attention with a running softmax. A workgroup takes a few queries that share their keys, a block of keys at a time.

First each thread scores one key of the block. Then each adds up four columns of the values, for some of those keys.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from strop.backends.arithmetic.functions import cast
from strop.backends.gpu.codegen.memory import QUAD, Array, run_from
from strop.backends.gpu.codegen.scalars import Scalar
from strop.backends.gpu.kernels.evaluate import apply_function, evaluate, evaluate_or, write
from strop.backends.gpu.kernels.kernel import Kernel, power_of_two
from strop.ir import dims
from strop.ir.dims import Dim, Shape
from strop.ir.pages import PAGE
from strop.ir.types import BOOL, F32, I32, U16, U32
from strop.ops.attention import Attention
from strop.ops.decoding import CachedAttention
from strop.schedule.elements import Operand, Sink
from strop.schedule.indexing import broadcast_index

LARGEST_HEAD = 256
_SCANS = 8  # threads that look for a query's best score
_FAR = 1 << 29  # further than any key, and safe to add


@dataclass(frozen=True)
class QueryTile:
    threads: int
    queries: int


def tunings(queries: int) -> list[QueryTile]:
    """`queries` is how many share their keys. If they are few, so are the workgroups, and those had better be large."""
    if queries <= 8:
        return [QueryTile(256, 1), QueryTile(64, power_of_two(queries, 4))]
    return [QueryTile(64, 8), QueryTile(64, 4)]


class Problem(Protocol):
    """Where the operands lie. A query is given by its batch, its head and its number."""

    k: Kernel
    op: Attention
    q: Operand
    keys: Operand
    values: Operand
    batch: Dim
    heads: Dim
    queries: Dim
    length: Dim  # of the keys

    def offset(self, batch: Dim) -> Scalar:
        """The key at which the first query stands."""

    def query(self, query: Shape, column: Dim, inside: Scalar) -> Scalar: ...
    def row_of_keys(self, batch: Dim, head: Dim, key: Dim) -> Shape: ...
    def element(self, x: Operand, row: Shape, column: Dim, inside: Scalar) -> Scalar:
        """Of the keys or the values."""

    def masked(self, score: Scalar, query: Shape, key: Dim) -> Scalar: ...
    def sink(self, query: Shape) -> Scalar | None: ...
    def result_index(self, query: Shape, column: Dim) -> Shape: ...


class PlainProblem:
    def __init__(self, k: Kernel, op: Attention, inputs: Sequence[Operand], shape: Shape) -> None:
        self.k, self.op = k, op
        self.q, self.keys, self.values, self._offset, *extras = inputs
        self._sink, self._masks = op.sink_and_masks(extras)
        self.batch, self.heads, self.queries = shape[:3]
        self.length = self.keys.shape[2]

    def _read(self, x: Operand, index: Shape) -> Scalar:
        whole = (self.batch, self.heads, self.queries, self.length)
        return evaluate(self.k, x.element(broadcast_index(index, x.shape, whole)))

    def offset(self, batch: Dim) -> Scalar:
        return self._read(self._offset, (batch, 0, 0, 0)).maximum(-_FAR).minimum(_FAR).to(I32)

    def query(self, query: Shape, column: Dim, inside: Scalar) -> Scalar:
        return self.element(self.q, query, column, inside)

    def row_of_keys(self, batch: Dim, head: Dim, key: Dim) -> Shape:
        return batch, head, key

    def element(self, x: Operand, row: Shape, column: Dim, inside: Scalar) -> Scalar:
        batch = broadcast_index(row[:1], x.shape[:1], [self.batch])
        return evaluate_or(self.k, x.element((*batch, *row[1:], column)), inside, 0)

    def masked(self, score: Scalar, query: Shape, key: Dim) -> Scalar:
        for x in self._masks:
            mask = self._read(x, (*query, key))
            score = mask.select(score, self.op.hidden) if x.dtype == BOOL else score + cast(mask, F32)
        return score

    def sink(self, query: Shape) -> Scalar | None:
        return None if self._sink is None else cast(self._read(self._sink, (*query, 0)), F32)

    def result_index(self, query: Shape, column: Dim) -> Shape:
        return (*query, column)


class CachedProblem:
    def __init__(self, k: Kernel, op: CachedAttention, inputs: Sequence[Operand]) -> None:
        self.k = k
        self.q, self.keys, self.values, self._pages, self._starts = inputs
        self.batch, self.queries, self.heads, _ = self.q.shape
        self.length = self._pages.shape[1] * PAGE
        self.op = Attention(op.scale, self.heads // self.keys.shape[1], op.window and op.window - 1, 0)

    def offset(self, batch: Dim) -> Scalar:
        start = evaluate(self.k, self._starts.element((batch,)))
        return start.maximum(0).minimum(self.k.index(self.length - self.queries))

    def query(self, query: Shape, column: Dim, inside: Scalar) -> Scalar:
        return evaluate_or(self.k, self.q.element(self.result_index(query, column)), inside, 0)

    def row_of_keys(self, batch: Dim, head: Dim, key: Dim) -> Shape:
        page = evaluate(self.k, self._pages.element((batch, key // PAGE)))
        return self.k.bind(page.maximum(0).minimum(self.k.index(self.keys.shape[0] - 1))), head, key % PAGE

    def element(self, x: Operand, row: Shape, column: Dim, inside: Scalar) -> Scalar:
        value = evaluate_or(self.k, x.element((*row, column)), inside, 0)
        return value.to(U32).half() if x.dtype == U16 else value

    def masked(self, score: Scalar, query: Shape, key: Dim) -> Scalar:
        return score

    def sink(self, query: Shape) -> None:
        return None

    def result_index(self, query: Shape, column: Dim) -> Shape:
        return query[0], query[2], query[1], column


def attend(p: Problem, tile: QueryTile, sink: Sink) -> None:
    count = p.queries * p.op.group
    work = p.batch * p.heads * p.queries * p.length * 2 * (p.q.shape[3] + p.values.shape[3])
    with p.k.workgroups([p.batch, p.keys.shape[1], dims.ceildiv(count, tile.queries)], work) as (batch, head, number):
        _Workgroup(p, tile.queries, batch, head, number * tile.queries).run(sink)


class _Workgroup:
    """Its queries are counted from `first` through the heads that share the keys, and then through time."""

    def __init__(self, p: Problem, count: int, batch: Dim, head: Dim, first: Dim) -> None:
        k = self._k = p.k
        self._p, self._count, self._batch, self._head, self._first = p, count, batch, head, first
        self._size, self._value_size = (dims.evaluate(x.shape[3], {}) for x in (p.q, p.values))
        self._quads, self._value_quads = (-(-size // QUAD) for size in (self._size, self._value_size))
        self._parts = k.threads // self._value_quads
        self._part, self._quad = k.coordinates(k.thread, [self._parts + 1, self._value_quads])
        self._queries = [self._query(i) for i in range(count)]
        self._offset = k.bind(p.offset(batch), -_FAR, _FAR)
        zero = k.constant(0, F32)
        self._peaks = [k.variable(k.constant(-math.inf, F32)) for _ in range(count)]
        self._sums = [[k.variable(zero) for _ in range(QUAD + 1)] for _ in range(count)]  # the last is of the weights

    def _query(self, i: Dim) -> Shape:
        p, count = self._p, self._p.queries * self._p.op.group
        number, member = self._k.coordinates(dims.minimum(self._first + i, count - 1), [p.queries, p.op.group])
        return self._batch, self._head * p.op.group + member, number

    def _inside(self, column: Dim, size: int) -> Scalar:
        return self._k.holds(size - 1 - column if size % QUAD else 0)

    def run(self, sink: Sink) -> None:
        k, p, op = self._k, self._p, self._p.op
        queries = k.shared(F32, self._count * max(self._quads, k.threads), QUAD)  # and at the end, the sums
        for item in k.range(k.thread, self._count * self._quads, k.threads):
            i, quad = k.coordinates(item, [self._count, self._quads])
            query = self._query(i)
            queries.set_row(item, [p.query(query, c, self._inside(c, self._size)) for c in run_from(quad * QUAD)])
        k.barrier()
        start: Dim = 0
        stop = p.length
        if op.behind is not None:
            start = dims.maximum(self._offset + self._queries[0][2] - min(op.behind, _FAR), 0)
        if op.ahead is not None:
            stop = dims.minimum(self._offset + self._queries[-1][2] + min(op.ahead, _FAR) + 1, stop)
        weights = k.shared(F32, self._count * k.threads)
        for block in k.range(start, stop, k.threads, most=p.length):
            self._weigh(self._scores(queries, block + k.thread, stop), weights)
            with k.when(k.holds(self._parts - 1 - self._part)):
                for i in k.range(self._part, dims.minimum(stop - block, k.threads), self._parts, most=k.threads):
                    self._add_values(block + i, [weights[i * self._count + j] for j in range(self._count)])
        self._finish(sink, queries)

    def _scores(self, queries: Array, key: Dim, stop: Dim) -> list[Scalar]:
        k, p, op = self._k, self._p, self._p.op
        exists, key = k.holds(stop - 1 - key), k.position(dims.minimum(key, stop - 1), p.length)
        row, sums = p.row_of_keys(self._batch, self._head, key), [k.variable(k.constant(0, F32)) for _ in self._queries]
        for quad in k.range(self._quads):
            columns = [p.element(p.keys, row, c, self._inside(c, self._size)) for c in run_from(quad * QUAD)]
            for i, total in enumerate(sums):
                pairs = zip(queries.row(i * self._quads + quad), columns, strict=True)
                total.value = functools.reduce(lambda sum_, x: x[0].quick_multiply_add(x[1], sum_), pairs, total.value)
        scores = []
        for query, total in zip(self._queries, sums, strict=True):
            score = total.value * (self._size**-0.5 if op.scale is None else op.scale)
            if op.cap > 0:
                score = apply_function("tanh", score / op.cap) * op.cap
            distance = key - query[2] - self._offset
            limits = [min(n, _FAR) + sign * distance for n, sign in ((op.behind, 1), (op.ahead, -1)) if n is not None]
            scores.append((exists & k.holds(*limits)).select(p.masked(score, query, key), -math.inf))
        return scores

    def _weigh(self, scores: list[Scalar], weights: Array) -> None:
        """Raises each query's peak to the block's best score, and leaves the block's weights against that."""
        k, stretch = self._k, self._k.threads // _SCANS
        shared, bests = k.shared(F32, self._count * k.threads), k.shared(F32, self._count * _SCANS)
        for i, score in enumerate(scores):
            shared[i * k.threads + k.thread] = score
        k.barrier()
        with k.when(k.holds(self._count * _SCANS - 1 - k.thread)):
            bests[k.thread] = _largest([shared[k.thread * stretch + j] for j in range(stretch)])
        k.barrier()
        for i, (score, peak) in enumerate(zip(scores, self._peaks, strict=True)):
            new = _largest([peak.value, *(bests[i * _SCANS + j] for j in range(_SCANS))])
            weights[k.thread * self._count + i], shrink = _power(score, new), _power(peak.value, new)
            for total in self._sums[i]:
                total.value = total.value * shrink
            peak.value = new
        k.barrier()

    def _add_values(self, key: Dim, weights: list[Scalar]) -> None:
        p, row = self._p, self._p.row_of_keys(self._batch, self._head, key)
        values = [p.element(p.values, row, c, self._inside(c, self._value_size)) for c in run_from(self._quad * QUAD)]
        for weight, sums in zip(weights, self._sums, strict=True):
            for value, total in zip([*values, self._k.constant(1, F32)], sums, strict=True):
                total.value = weight.quick_multiply_add(value, total.value)

    def _finish(self, sink: Sink, columns: Array) -> None:
        """Adds up the parts. Each of a query's quads of columns is a thread's."""
        k, p = self._k, self._p
        totals, peaks = k.shared(F32, self._count * k.threads), k.shared(F32, self._count)
        for i, sums in enumerate(self._sums):
            columns.set_row(i * k.threads + k.thread, [x.value for x in sums[:QUAD]])
            totals[i * k.threads + k.thread] = sums[QUAD].value
            with k.when(k.holds(-k.thread)):
                peaks[i] = self._peaks[i].value
        k.barrier()
        live = dims.minimum(p.queries * p.op.group - self._first, self._count)
        for item in k.range(k.thread, live * self._value_quads, k.threads, most=self._count * self._value_quads):
            number, quad = k.coordinates(item, [self._count, self._value_quads])
            sums = [k.variable(k.constant(0, F32)) for _ in range(QUAD + 1)]
            for part in k.range(self._parts):
                place = number * k.threads + part * self._value_quads + quad
                for total, term in zip(sums, [*columns.row(place), totals[place]], strict=True):
                    total.value = total.value + term
            query = self._query(number)
            results = self._results([x.value for x in sums], peaks[number], p.sink(query))
            indices = [p.result_index(query, c) for c in run_from(quad * QUAD)]
            if self._value_size % QUAD == 0:
                write(k, sink, indices, results)
                continue
            for index, result in zip(indices, results, strict=True):
                with k.when(self._inside(index[3], self._value_size)):
                    write(k, sink, [index], [result])

    def _results(self, sums: list[Scalar], peak: Scalar, extra: Scalar | None) -> list[Scalar]:
        op, (*columns, total) = self._p.op, sums
        sees_nothing, factor = total.equals(0), self._k.constant(1, F32)
        if extra is not None:
            higher = peak.maximum(extra, quick=True)
            factor = _power(peak, higher)
            total = total * factor + _power(extra, higher)
        factor = total.equals(0).select(math.nan, factor / total)
        is_zero = self._k.holds(-self._p.length) | (sees_nothing & op.zero_hidden_rows)
        is_zero = is_zero | (factor.differs(factor) & op.zero_nan_rows)
        return [is_zero.select(0, x * factor) for x in columns]


def _largest(values: list[Scalar]) -> Scalar:
    return functools.reduce(lambda a, b: a.maximum(b, quick=True), values)


def _power(x: Scalar, peak: Scalar) -> Scalar:
    """exp(x − peak), and 0 for −∞, whatever the peak."""
    return x.bitcast(U32).equals(0xFF800000).select(0, (x - peak).intrinsic("exp"))
