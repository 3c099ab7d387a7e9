"""*Choose*: the ways to write a kernel's description.

One whose rows are free has a variant for a few rows and one for many, of which a run dispatches only one. And many
copies are several variants, which all run, since one shader could not bind them.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from strop.backends.gpu import packing
from strop.backends.gpu.kernels import attention, product, reductions, rows, scatter, sorting, windows
from strop.backends.gpu.kernels.decoding import Weights, block_rows
from strop.backends.gpu.kernels.kernel import THREADS, Kernel
from strop.backends.gpu.kernels.loops import loop
from strop.backends.gpu.kernels.problem import Problem
from strop.backends.gpu.operators import ByteProduct
from strop.ir import dims
from strop.ir.dims import Dim, Shape
from strop.ir.graph import Node
from strop.ops.attention import Attention
from strop.ops.decoding import BlockMatMul, BlockRows, CachedAttention
from strop.ops.indexing import ScatterND
from strop.ops.ordering import TopK
from strop.ops.reduction import ArgReduce, Cumulate, LogSoftmax, Normalize, Reduce, Softmax
from strop.ops.selection import SelectBoxes
from strop.ops.spatial import Conv, Pool
from strop.schedule.elements import Operand, Sink
from strop.schedule.indexing import Indexer
from strop.schedule.kernels import COPIES, KernelGraph, KernelSpec
from strop.schedule.products import is_product

_FEW_ROWS, _MANY_ROWS = 4, 128


@dataclass(frozen=True)
class Request:
    """A description, with what else decides its code."""

    spec: KernelSpec
    halved: frozenset[int] = frozenset()  # the slots that keep float32 as float16
    halves_weights: bool = False
    journalled: bool = False  # whether its scatter must save what it overwrites


class Tuning(Protocol):
    @property
    def threads(self) -> int: ...


@dataclass(frozen=True)
class Untuned:
    threads: int = THREADS


@dataclass(eq=False)
class Variant:
    """It runs where `applies` is 1. Variants of one `kind` and similar `extents` are taken to like the same tuning.

    The first of the `tunings` is the default, and each place in that list stands for one style in all such variants.
    """

    kind: str
    write: Callable[[Kernel, Any], None]
    tunings: Sequence[Tuning] = (Untuned(),)
    extents: tuple[int, ...] = ()
    multiply_adds: Dim = 0
    applies: Dim = 1
    rows: tuple[Dim, int] | None = None  # their formula, and how many it is made for


class Described:
    """A request, unfolded. `undo` takes back a scatter that is journalled."""

    def __init__(self, request: Request, most_bindings: int) -> None:
        self.request, self.graph = request, KernelGraph(request.spec)
        self.indexer = Indexer(self.graph)
        self.undo: Variant | None = None
        if request.spec.form == COPIES:
            sinks, count = [self.indexer.copy(*copy) for copy in self.graph.copies], most_bindings // 2
            self.variants = [_loops("copy", sinks[i : i + count]) for i in range(0, len(sinks), count)]
            return
        group = self.graph.groups[-1]
        self.variants = self._variants(group.node, self._operands(group.node), self.indexer.sink(group))

    def _operands(self, node: Node) -> list[Operand]:
        return list(map(self.indexer.operand, node.inputs))

    def _variants(self, node: Node, inputs: list[Operand], sink: Sink) -> list[Variant]:
        op = node.op
        if is_product(node) or isinstance(op, ByteProduct | BlockMatMul):
            return self._product(Problem(node, inputs, halved=self.request.halves_weights), sink)
        if isinstance(op, Attention | CachedAttention):
            return _attention(op, inputs, sink)
        if isinstance(op, ScatterND):
            return [self._scatter(node, inputs, sink)]
        if isinstance(op, BlockRows):
            return [self._block_rows(node, op, inputs, sink)]
        return [_single(node, inputs, sink)]

    def _product(self, p: Problem, sink: Sink) -> list[Variant]:
        kind = "conv" if p.conv else "matmul"
        if p.bytes or (p.matrix and p.matrix.is_coded):
            kind = f"byte_{kind}" if p.bytes else f"coded_{kind}"
        count, work = dims.product(p.rows), p.multiply_adds
        if len(self.graph.groups) > 1:
            first = self.graph.groups[0]
            assert isinstance(first.node.op, Conv)
            sliding = windows.Sliding(first.node.op, *self._operands(first.node))
            p.producer = functools.partial(sliding.produced, self.indexer.sink(first))
            kind, work = "separable", work + first.result.size * sliding.taps
        columns, depth = (
            dims.typical(dims.product(p.batch) * p.columns),
            dims.typical(dims.product(p.taps) * p.channels),
        )

        def write(k: Kernel, tile: product.Tile) -> None:
            product.multiply(k, p, tile, sink)

        return [
            Variant(kind, write, product.tunings(p, n), (n, columns, depth), work, applies, (count, n))
            for n, applies in ([(dims.typical(count), 1)] if p.conv else _by_count(count, _FEW_ROWS))
        ]

    def _scatter(self, node: Node, inputs: list[Operand], sink: Sink) -> Variant:
        journalled, target = self.request.journalled, self.graph.places[node.outputs[0]].buffer
        self.indexer.tables.add(target)
        if journalled:
            self.undo = Variant("undo", lambda k, _: scatter.undo(k, node, target))

        def write(k: Kernel, team: rows.Team) -> None:
            scatter.scatter(k, node, inputs, team, sink, journalled=journalled)

        return Variant("scatter", write, scatter.tunings(node))

    def _block_rows(self, node: Node, op: BlockRows, inputs: list[Operand], sink: Sink) -> Variant:
        numbers, table = inputs
        buffer = table.buffer
        assert buffer
        self.indexer.tables.add(buffer)
        columns, depth = (dims.evaluate(size, {}) for size in (table.shape[0], sink.shape[1]))
        matrix = packing.in_blocks(packing.Dimensions(1, depth, 1, columns), op.format)
        return Variant("blockrows", lambda k, _: block_rows(k, node, numbers, Weights(k, buffer, matrix), sink))


def _loops(kind: str, sinks: Sequence[Sink]) -> Variant:
    def write(k: Kernel, tuning: Tuning) -> None:
        for sink in sinks:
            loop(k, sink)

    return Variant(kind, write)


def _single(node: Node, inputs: list[Operand], sink: Sink) -> Variant:
    op, name = node.op, node.op.name.lower()

    def along(axes: Sequence[int], kernel: Callable[..., None]) -> Variant:
        x = inputs[0]
        extents = dims.typical(dims.product(x.shape)), dims.typical(dims.product(x.shape[axis] for axis in axes))
        return Variant(name, lambda k, team: kernel(k, op, x, team, sink), rows.tunings(x.shape, axes), extents)

    match op:
        case Conv() | Pool():
            sliding, size = windows.Sliding(op, *inputs), dims.product(sink.shape)
            kind, work = ("depthwise", size * sliding.taps) if isinstance(op, Conv) else (name, 0)
            write = functools.partial(sliding.emit, sink=sink)
            return Variant(kind, write, windows.tunings(op, sink.shape), (dims.typical(size), sliding.taps), work)
        case Reduce():
            return along(op.axes, reductions.reduce)
        case Normalize():
            return along(op.axes, reductions.normalize)
        case Softmax() | LogSoftmax():
            return along([op.axis], reductions.softmax)
        case Cumulate():
            return along([op.axis], reductions.cumulate)
        case ArgReduce():
            return along([op.axis], sorting.arg_reduce)
        case TopK():
            return along([len(sink.shape) - 1], sorting.top_k)
        case SelectBoxes():
            everyone = rows.Team(rows.MOST_THREADS, rows.MOST_THREADS)
            return Variant(name, lambda k, team: sorting.select_boxes(k, op, inputs, team, sink), [everyone])
    return _loops("loop", [sink])


def _attention(op: Attention | CachedAttention, inputs: list[Operand], sink: Sink) -> list[Variant]:
    shape: Shape = sink.shape
    if isinstance(op, CachedAttention):
        count, group, keys = shape[1], shape[2] // inputs[1].shape[1], inputs[3].shape[1] * inputs[1].shape[2]
    else:
        count, group, keys = shape[2], op.group, inputs[1].shape[2]
    work = dims.product(shape[:3]) * keys * (inputs[0].shape[3] + shape[3])

    def write(k: Kernel, tile: attention.QueryTile) -> None:
        if isinstance(op, CachedAttention):
            attention.attend(attention.CachedProblem(k, op, inputs), tile, sink)
        else:
            attention.attend(attention.PlainProblem(k, op, inputs, shape), tile, sink)

    return [
        Variant("attention", write, attention.tunings(n * dims.typical(group)), (n,), work, applies, (count, n))
        for n, applies in _by_count(count, 1)
    ]


def _by_count(count: Dim, few: int) -> list[tuple[int, Dim]]:
    """The number of rows that each variant is made for, and where it applies."""
    if isinstance(count, int) or dims.at_least(few, count):
        return [(dims.typical(count), 1)]
    many = max(dims.typical(count), _MANY_ROWS)
    if dims.evaluate(count, dict.fromkeys(dims.symbols(count), 1)) > few:
        return [(many, 1)]
    return [(1, dims.positive(few + 1 - count)), (many, dims.positive(count - few))]
