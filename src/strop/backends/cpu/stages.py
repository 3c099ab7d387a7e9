"""A kernel's description as the CPU runs it: with small buffers between the stages of a pipeline."""

from dataclasses import dataclass

from strop.backends.cpu.chaining import Rows, Tiles
from strop.backends.cpu.codegen.target import Target
from strop.backends.cpu.kernels import chains
from strop.backends.cpu.kernels.attention import AttentionProblems, BoundedAttention
from strop.backends.cpu.kernels.matmul import convolution, matmul
from strop.backends.cpu.kernels.paired_product import PairedTuning
from strop.backends.cpu.kernels.problem import Problem
from strop.backends.cpu.kernels.tiles import Tuning
from strop.backends.cpu.pairing import Paired
from strop.backends.cpu.tuning import choose, choose_paired
from strop.ir import dims
from strop.ir.dims import Dim, Shape, Symbol
from strop.ops.spatial import Conv
from strop.schedule.buffers import Buffer, Layout, Permuted, Place
from strop.schedule.elements import Index, Sink
from strop.schedule.fusion import Group
from strop.schedule.indexing import Indexer
from strop.schedule.kernels import KernelGraph, KernelSpec
from strop.schedule.products import is_product


@dataclass(frozen=True)
class Ring(Layout):
    """Holds the latest few rows of an image."""

    rows: int
    row: Permuted

    @property
    def pitch(self) -> Dim:
        return dims.round_up(dims.product(self.shape[2:]), 16)

    def offset(self, index: Shape) -> Dim:
        return index[1] % self.rows * self.pitch + self.row.offset(index)


@dataclass(frozen=True)
class Band(Layout):
    """Holds some rows of a batch of matrices, from `start` on."""

    start: Symbol
    height: int

    def offset(self, index: Shape) -> Dim:
        matrix, row, column = index
        return (matrix * self.height + row - self.start.dim) * self.shape[2] + column


class Stages:
    def __init__(self, spec: KernelSpec) -> None:
        self.form, self.graph = spec.form, KernelGraph(spec)
        self.groups, self.indexer = self.graph.groups, Indexer(self.graph)
        self.band_start = Symbol("band")
        self.inner_buffers = [self._hold_part(number, group) for number, group in enumerate(self.groups[:-1])]

    def _hold_part(self, number: int, group: Group) -> Buffer:
        value, whole = group.result, self.graph.places[group.result].layout
        layout: Layout
        if isinstance(self.form, Rows):
            order = whole.order if isinstance(whole, Permuted) else range(value.rank)
            row = Permuted(value.shape, tuple(axis for axis in order if axis > 1))
            layout = Ring(value.shape, chains.ring_rows(self.form.windows[number + 1]), row)
            size = layout.rows * layout.pitch
        else:
            assert isinstance(self.form, Tiles)
            layout = Band(value.shape, self.band_start, self.form.height)
            size = value.shape[0] * layout.height * value.shape[2]
        self.graph.places[value] = Place(Buffer(size * value.dtype.itemsize), layout)
        return self.graph.places[value].buffer

    def part_sink(self, group: Group) -> Sink:
        """The box of the group's result that is computed at a time."""
        sink = self.indexer.sink(group)
        if isinstance(self.form, Rows):
            return sink.part(tuple(Index(size).dim if size != 1 else 0 for size in sink.shape[:2]), (1, 1))
        if isinstance(self.form, Tiles):
            return sink.part((0, self.band_start.dim), (sink.shape[0], self.form.height))
        return sink

    def problem(self, group: Group, sink: Sink) -> Problem:
        op, result = group.node.op, group.node.outputs[0]
        x, w = map(self.indexer.operand, group.node.inputs)
        if isinstance(op, Conv):
            return convolution(op, x, w, sink, result.dtype)
        return matmul(x, w, sink, result.shape, result.dtype)


def choose_tunings(spec: KernelSpec, target: Target) -> list[tuple[Tuning, ...] | PairedTuning]:
    """For each stage, those of its products."""
    stages, tunings = Stages(spec), list[tuple[Tuning, ...] | PairedTuning]()
    for group in stages.groups:
        if isinstance(group.node.op, Paired):
            tunings.append(choose_paired(stages.problem(group, stages.part_sink(group)), target))
            continue
        problems, nested = [], spec.form is not None
        if is_product(group.node):
            problems = [stages.problem(group, stages.part_sink(group))]
        elif isinstance(group.node.op, BoundedAttention):
            attention = AttentionProblems(group.node, list(map(stages.indexer.operand, group.node.inputs)))
            problems, nested = [attention.first(), attention.second()], True
        tunings.append(tuple(choose(problem, target, nested=nested) for problem in problems))
    return tunings
