"""Attention, for a band of queries and a block of keys at a time: only that block's scores ever exist.

The softmax is a running one. Each query keeps its largest score and its sum of weights so far, and what it has gathered
is scaled down whenever a block raises that maximum. Keys that no query of the band can see are skipped.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from strop.backends.arithmetic import functions
from strop.backends.cpu.codegen.memory import Pointer
from strop.backends.cpu.codegen.vectors import Vec
from strop.backends.cpu.kernels.axes import Loop, binding, blocks, vectors
from strop.backends.cpu.kernels.evaluate import evaluate, write
from strop.backends.cpu.kernels.kernel import Kernel
from strop.backends.cpu.kernels.loops import loop_nest
from strop.backends.cpu.kernels.problem import Problem
from strop.backends.cpu.kernels.product import Product
from strop.backends.cpu.kernels.reductions import Total
from strop.backends.cpu.kernels.tiles import Tuning
from strop.ir import dims
from strop.ir.dims import MAX_SIZE, Dim, Shape, Symbol
from strop.ir.graph import Node
from strop.ir.types import BOOL, I64, U8, TensorType
from strop.ops.attention import Attention
from strop.ops.base import Op, Rules
from strop.ops.elementwise import Cast, Map, Where
from strop.schedule.buffers import Buffer
from strop.schedule.elements import Apply, Constant, Element, Load, Operand, Padded, Result, Sink, Store
from strop.schedule.indexing import broadcast_index

_QUERIES = 48  # in a band: a multiple of every usual tile height
_KEYS = 384  # in a block, at most: a multiple of every usual panel width
_PITCH = _KEYS + 16  # of the scores, with room for one more vector


@dataclass(frozen=True)
class BoundedAttention(Attention):
    """Two more inputs come last: for each query, where the keys that its masks leave start and stop."""

    def infer(self, rules: Rules, *inputs: TensorType) -> TensorType:
        return super().infer(rules, *inputs[:-2])


class AttentionProblems:
    """The two products of one band and one block. The symbols for their place get values when the kernel is emitted."""

    def __init__(self, node: Node, inputs: Sequence[Operand]) -> None:
        assert isinstance(node.op, BoundedAttention)
        self.node, self.op, self.shape, self.dtype = node, node.op, node.outputs[0].shape, node.outputs[0].dtype
        self.q, self.k, self.v, self.offset, *extras, self.start, self.stop = inputs
        self.sink, self.masks = self.op.sink_and_masks(extras)
        self.keys, self.size = self.k.shape[2], self.shape[3]
        names = ("batch", "head", "first_query", "first_key")
        self.batch, self.head, self.first_query, self.first_key = (Symbol(name, typical=0) for name in names)
        self.position = Symbol("position", -MAX_SIZE, MAX_SIZE, 0)  # the key that the first query of all stands at
        self.height, self.length = Symbol("height", 1, _QUERIES, 24), Symbol("length", 1, _KEYS, 128)
        self.rows = self.shape[2] if dims.at_least(_QUERIES, self.shape[2]) else self.height.dim
        self.is_one_block = isinstance(self.keys, int) and self.keys <= _KEYS and not self._may_skip()
        self.pitch, width = dims.round_up(self.size, 64), self.dtype.itemsize
        self.scores, self.sums = Buffer(_QUERIES * _PITCH * width), Buffer(_QUERIES * self.pitch * width)
        self.decays, self.values = Buffer(_QUERIES * width), Buffer(self.keys * self.pitch * width)

    def _may_skip(self) -> bool:
        return self.op.behind is not None or self.op.ahead is not None or bool(self.stop.shape)

    def of_query(self, x: Operand, row: Dim, column: Dim, columns: Dim) -> Element:
        """From an operand that broadcasts to [batch, heads, queries, columns]."""
        index = (self.batch.dim, self.head.dim, self.first_query.dim + row, column)
        return x.element(broadcast_index(index, x.shape, (*self.shape[:3], columns)))

    def of_key(self, x: Operand, key: Dim, column: Dim) -> Element:
        (batch,) = broadcast_index([self.batch.dim], x.shape[:1], self.shape[:1])
        return x.element((batch, self.head.dim // self.op.group, key, column))

    def first(self) -> Problem:
        """The masked scores. Its columns are all the keys, of which a block is run at a time."""
        depth = self.k.shape[3] if isinstance(self.k.shape[3], int) else self.q.shape[3]
        return Problem(
            self.dtype,
            outer=(self.rows,),
            depth=(depth,),
            columns=self.keys,
            left=lambda row, i: self.of_query(self.q, row[0], i[0], self.q.shape[3]),
            right=lambda row, i, key: self.of_key(self.k, key, i[0]),
            store=lambda row, key: self._store_score(row[0], key),
        )

    def second(self, *, copied: bool = False) -> Problem:
        """Adds a block's weighted values to the sums. `copied`: the values are read from their dense copy."""

        def value(row: Shape, i: Shape, column: Dim) -> Element:
            key = self.first_key.dim + i[0]
            return self._load(self.values, key * self.pitch + column) if copied else self.of_key(self.v, key, column)

        def store(row: Shape, column: Dim) -> Store:
            place, total = self._load(self.sums, row[0] * self.pitch + column), self._result(row[0], column)
            if not self.is_one_block:
                total = self._apply(Map("add"), self._apply(Map("mul"), place, self._load(self.decays, row[0])), total)
            return Store(self.dtype, place, total)

        return Problem(
            self.dtype,
            outer=(self.rows,),
            depth=(self.keys if self.is_one_block else self.length.dim,),
            columns=self.size,
            left=lambda row, i: self._load(self.scores, row[0] * _PITCH + i[0]),
            right=value,
            store=store,
        )

    def copy_of_values(self) -> Sink:
        def store(index: Shape) -> Store:
            place = self._load(self.values, index[0] * self.pitch + index[1])
            return Store(self.dtype, place, self.of_key(self.v, *index))

        return Sink((self.keys, self.size), (0, 0), store)

    def _store_score(self, row: Dim, key: Dim) -> Store:
        op, score = self.op, self._result(row, key)
        assert op.scale is not None
        if op.cap > 0:
            score = self._times(self._apply(Map("tanh"), self._times(score, op.scale / op.cap)), op.cap)
        else:
            score = self._times(score, op.scale)
        ahead = key - self.first_query.dim - row - self.position.dim
        margins = [
            *([] if op.behind is None else [op.behind + ahead]),
            *([] if op.ahead is None else [op.ahead - ahead]),
        ]
        if margins:
            score = Padded(self.dtype, tuple(margins), score, Constant(self.dtype, -math.inf))
        for operand in self.masks:
            mask = self.of_query(operand, row, key, self.keys)
            if mask.dtype == BOOL:
                score = self._apply(Where(), mask, score, Constant(self.dtype, op.hidden))
            else:
                score = self._apply(Map("add"), score, self._apply(Cast(self.dtype), mask))
        return Store(self.dtype, self._load(self.scores, row * _PITCH + key - self.first_key.dim), score)

    def _result(self, *index: Dim) -> Element:
        return Result(self.dtype, index)

    def _load(self, buffer: Buffer, offset: Dim) -> Load:
        return Load(self.dtype, buffer, offset)

    def _apply(self, op: Op, *operands: Element) -> Element:
        return Apply(self.dtype, op, operands, self.node)

    def _times(self, x: Element, factor: float) -> Element:
        return x if factor == 1 else self._apply(Map("mul"), x, Constant(self.dtype, factor))


def attend(k: Kernel, p: AttentionProblems, tunings: Sequence[Tuning], sink: Sink) -> None:
    batch, heads, queries, size = p.shape
    copies_values = not tunings[1].in_place
    for buffer in (p.scores, p.sums, p.decays, *[p.values] * copies_values):
        k.local[buffer] = k.scratch(U8, buffer.size)
    cycles = batch * heads * queries * (p.keys + 1) * (p.q.shape[3] + size + 24) // 16
    for index, start, stop in k.runs([batch, heads, dims.ceildiv(queries, _QUERIES)], cycles):
        k.whole = True
        k.values[p.batch], k.values[p.head] = map(k.index, index)
        offset = p.offset.element(broadcast_index((p.batch.dim, 0, 0, 0), p.offset.shape, (batch, 1, 1, 1)))
        k.values[p.position] = evaluate(k, offset, {}).maximum(-MAX_SIZE).minimum(MAX_SIZE)
        first = Product(k, p.first(), tunings[0])
        with k.when(~k.resumes(start)):
            first.panels.prepare({}, 0, first.layout.panels)
            if copies_values:
                loop_nest(k, p.copy_of_values())
        second = Product(k, p.second(copied=copies_values), replace(tunings[1], in_place=True))
        for band in k.range(start, stop):
            k.values[p.first_query] = k.index(band * _QUERIES)
            k.values[p.height] = k.index(dims.minimum(queries - band * _QUERIES, _QUERIES))
            _Band(k, p).run(first, second, sink)


class _Band:
    def __init__(self, k: Kernel, p: AttentionProblems) -> None:
        self.k, self.p, self.lanes = k, p, k.target.lanes(p.dtype)
        self.largest, self.totals = k.scratch(p.dtype, _QUERIES), k.scratch(p.dtype, _QUERIES)
        self.row, self.column = Loop.over(_QUERIES), Loop.over(p.size)

    def run(self, first: Product, second: Product, sink: Sink) -> None:
        k, p, width = self.k, self.p, first.layout.width
        self._clear()
        low, high = (0, p.keys) if p.is_one_block else self._visible_keys()
        end, step = dims.ceildiv(high, width), _KEYS // width
        for panel in [0] if p.is_one_block else k.range(low // width, end, step):
            last = end if p.is_one_block else k.named(dims.minimum(panel + step, end), first.layout.panels)
            length = dims.minimum(last * width, p.keys) - panel * width
            k.values[p.first_key], k.values[p.length] = k.index(panel * width), k.index(length)
            first.run({}, 0, first.row_tiles, panel, last)
            for row in k.range(p.rows):
                self._weigh(row, p.keys if p.is_one_block else p.length.dim)
            second.run({}, 0, second.row_tiles, 0, second.layout.panels)
        self._finish(sink)

    def _of_row(self, x: Operand, row: Dim) -> Vec:
        return evaluate(self.k, self.p.of_query(x, self.row.symbol.dim, 0, 1), {self.row.symbol: row})

    def _line(self, buffer: Buffer, start: Dim) -> Pointer:
        return self.k.pointer(buffer, self.p.dtype) + start

    def _clear(self) -> None:
        """The sink is one more score, which every query has seen before its first key."""
        k, p = self.k, self.p
        for row in k.range(p.rows):
            largest = functions.cast(self._of_row(p.sink, row), p.dtype) if p.sink else k.constant(-math.inf, p.dtype)
            self.largest[row], self.totals[row] = largest, k.constant(1 if p.sink else 0, p.dtype)
            for i in k.range(0, p.size, self.lanes):
                self._line(p.sums, row * p.pitch)[i + k.lane(self.lanes)] = k.constant(0, p.dtype)

    def _visible_keys(self) -> tuple[Dim, Dim]:
        """A range that holds all the keys that some query of the band can see."""
        k, p = self.k, self.p
        low, high = k.variable(p.keys), k.variable(0)
        for row in k.range(p.rows if p.stop.shape else 1):
            low.value = low.value.minimum(self._of_row(p.start, row).to(I64))
            high.value = high.value.maximum(self._of_row(p.stop, row).to(I64))
        first = p.first_query.dim + p.position.dim
        if p.op.behind is not None:
            low.value = low.value.maximum(first - p.op.behind)
        if p.op.ahead is not None:
            high.value = high.value.minimum(first + p.rows + p.op.ahead)
        return k.bind(low.value, 0, MAX_SIZE), k.bind(high.value.minimum(p.keys).maximum(0), 0, MAX_SIZE)

    def _weigh(self, row: Dim, length: Dim) -> None:
        """Turns a row of scores into weights, relative to its largest score so far."""
        k, p, lanes = self.k, self.p, self.lanes
        scores, padded = self._line(p.scores, row * _PITCH), dims.round_up(length, lanes)
        scores[length + k.lane(lanes)] = k.constant(-math.inf, p.dtype)  # so that no pass has a tail
        peak = Total(k, "max", p.dtype, lanes, 2, quick=True)
        for block in blocks(k, padded, lanes, 2):
            peak.add([scores[i] for i in block])
        before = self.largest[row]
        self.largest[row] = largest = before.maximum(peak.result(), quick=True)
        origin = largest.equals(-math.inf).select(0, largest)
        total, origins = Total(k, "add", p.dtype, lanes, 1), origin.broadcast(lanes)
        for i in vectors(k, padded, lanes):
            scores[i] = weight = functions.exp_of_nonpositive(scores[i] - origins)
            total.add([weight])
        self._line(p.decays, row).store(decay := functions.exp_of_nonpositive(before - origin))
        self.totals[row] = self.totals[row].multiply_add(decay, total.result())

    def _finish(self, sink: Sink) -> None:
        k, p = self.k, self.p
        index = (p.batch.dim, p.head.dim, p.first_query.dim + self.row.symbol.dim, self.column.symbol.dim)
        store = sink.store(index)
        for row in k.range(p.rows):
            total = self.totals[row]
            is_zero = k.index(p.keys).equals(0) | (total.equals(0) & p.op.zero_hidden_rows)
            if p.op.zero_nan_rows:
                is_zero |= ~(total > 0)
            scale = 1 / total
            for i in vectors(k, p.size, self.lanes):
                result = is_zero.select(0, self._line(p.sums, row * p.pitch)[i] * scale)
                write(k, store, binding((self.row, self.column), (row, i)), result)
