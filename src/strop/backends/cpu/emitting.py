"""*Emit*: the code for a kernel's description and its tunings."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import TypeAlias

from strop.backends.cpu.chaining import Rows, Tiles
from strop.backends.cpu.codegen.module import Module
from strop.backends.cpu.kernels import (
    block_product,
    chains,
    pooling,
    reductions,
    sequential,
    sorting,
    suppression,
    winograd,
)
from strop.backends.cpu.kernels.attention import AttentionProblems, BoundedAttention, attend
from strop.backends.cpu.kernels.block_decoding import block_rows
from strop.backends.cpu.kernels.block_product import BlockProduct, RoundGroups
from strop.backends.cpu.kernels.cached_attention import cached_attention
from strop.backends.cpu.kernels.filter_gradient import PartialSums, partial_sums
from strop.backends.cpu.kernels.kernel import Argument, Check, Given, Kernel, Packed
from strop.backends.cpu.kernels.loops import loop_nest, padded_nest
from strop.backends.cpu.kernels.paired_product import PairedProduct, PairedTuning
from strop.backends.cpu.kernels.product import Product
from strop.backends.cpu.kernels.tiles import Tuning
from strop.backends.cpu.kernels.windows import Sliding
from strop.backends.cpu.kernels.winograd import FromTiles, IntoTiles, Tiling
from strop.backends.cpu.packing import Packing
from strop.backends.cpu.stages import Stages
from strop.ir import dims
from strop.ir.dims import Atom, Dim
from strop.ir.pages import PAGE
from strop.ir.records import record
from strop.ir.types import BOOL, U8, is_float
from strop.ops.decoding import BlockRows, CachedAttention
from strop.ops.indexing import ScatterND
from strop.ops.linear import MatMul
from strop.ops.movement import Pad
from strop.ops.ordering import Suppress, TopK
from strop.ops.reduction import ArgReduce, Cumulate, LogSoftmax, Normalize, Reduce, Softmax
from strop.ops.selection import FirstEqual, SelectBoxes, TruePositions
from strop.ops.spatial import Conv, Pool
from strop.schedule.buffers import Buffer
from strop.schedule.elements import Operand, Sink
from strop.schedule.fusion import Group
from strop.schedule.kernels import COPIES, SMALL_COPY, KernelSpec


@record
class SlotAddress:
    """The address of one of a launch's buffers. With a `format`, that of its packed copy."""

    slot: int
    format: Packing | None = None
    is_table: bool = False  # whether it is read only at positions from data


@record
class FailureStatus:
    term: int
    message: str


Parameter: TypeAlias = SlotAddress | FailureStatus | Atom | Given


@record
class KernelCode:
    """A function in the module, and how to call it."""

    name: str
    parameters: tuple[Parameter, ...]
    tasks: Dim
    cycles: Dim
    grain: int
    scratch_bytes: Dim
    multiply_adds: Dim


def emit(spec: KernelSpec, tunings: Sequence[Sequence[Tuning] | PairedTuning], module: Module) -> KernelCode:
    k, stages = Kernel(module), Stages(spec)
    nodes = [group.node for group in stages.groups]
    sums_products = any(
        isinstance(x.op, Conv | MatMul | PartialSums | Tiling | BoundedAttention | CachedAttention)
        and is_float(x.outputs[0].dtype)
        for x in nodes
    )
    flushes = sums_products and not spec.keeps_subnormals
    if spec.keeps_subnormals:
        k.keep_subnormals()
    if flushes:
        k.target.machine.set_mode(k, flush=True)
    kind = _Emitter(k, stages, tunings).kernel()
    if flushes:
        k.target.machine.set_mode(k)
    # No group runs for an empty result. Copies, of which a kernel may hold several, each check for themselves.
    shape = stages.groups[-1].result.shape if stages.groups else ()
    exists = dims.positive(functools.reduce(dims.minimum, shape)) if shape else 1
    parameters = tuple(_parameter(argument, stages) for argument in k.arguments)
    work = dims.total(map(_multiply_adds, stages.groups))
    return KernelCode(module.add(k, kind), parameters, k.tasks * exists, k.cycles, k.grain, k.scratch_bytes, work)


def _parameter(argument: Argument, stages: Stages) -> Parameter:
    slots = {buffer: slot for slot, buffer in stages.graph.slots.items()}
    match argument:
        case Buffer():
            return SlotAddress(slots[argument], is_table=argument in stages.indexer.tables)
        case Packed():
            is_table = any(isinstance(group.node.op, BlockRows) for group in stages.groups)
            return SlotAddress(slots[argument.buffer], argument.format, is_table)
        case Check():
            return FailureStatus(stages.graph.numbers[argument.node], argument.message)
    return argument


class _Emitter:
    """Each method says what kind of kernel it has written."""

    def __init__(self, k: Kernel, stages: Stages, tunings: Sequence[Sequence[Tuning] | PairedTuning]) -> None:
        self._k, self._stages, self._groups, self._indexer = k, stages, stages.groups, stages.indexer
        self._tunings = dict(zip(stages.groups, tunings, strict=True))

    def kernel(self) -> str:
        form = self._stages.form
        if form == COPIES:
            return self._copies()
        if isinstance(form, Rows):
            return self._rows(form)
        if isinstance(form, Tiles):
            return self._tiles(form)
        (group,) = self._groups
        return self._group(group, self._k, self._indexer.sink(group))

    def _copies(self) -> str:
        k, copies = self._k, self._stages.graph.copies
        k.whole = dims.at_least(SMALL_COPY, copies[0][0].size)
        for value, place in copies:
            with k.provided(*(size - 1 for size in value.shape)):
                loop_nest(k, self._indexer.copy(value, place))
        return "copy"

    def _rows(self, form: Rows) -> str:
        stages = [
            chains.Stage(functools.partial(self._group, group), self._indexer.sink(group), window)
            for group, window in zip(self._groups, form.windows, strict=True)
        ]
        source = self._indexer.operand(self._groups[0].node.inputs[0])
        chains.slide(self._k, source, stages, self._stages.inner_buffers, self._cycles())
        return "rows"

    def _tiles(self, form: Tiles) -> str:
        k, (first, product, last) = self._k, self._groups
        k.local.update({buffer: k.scratch(U8, buffer.size) for buffer in self._stages.inner_buffers})
        into, back = first.node.op, last.node.op
        assert isinstance(into, IntoTiles)
        assert isinstance(back, FromTiles)
        for span in chains.bands(k, first.result.shape[1], form.height, self._stages.band_start, self._cycles()):
            winograd.into_tiles(k, into, self._operands(first)[0], self._indexer.sink(first), span)
            # The last band is multiplied whole as well. Its spare rows hold anything, and are not read.
            self._group(product, k, self._stages.part_sink(product))
            winograd.from_tiles(k, back, self._operands(last), self._indexer.sink(last), span)
        return "winograd"

    def _cycles(self) -> Dim:
        return dims.total(_multiply_adds(group) + 12 * group.node.outputs[0].size for group in self._groups) // 16

    def _operands(self, group: Group) -> list[Operand]:
        return list(map(self._indexer.operand, group.node.inputs))

    def _group(self, group: Group, k: Kernel, sink: Sink) -> str:
        op, inputs, tunings = group.node.op, self._operands(group), self._tunings[group]
        if isinstance(tunings, PairedTuning):
            PairedProduct(k, self._stages.problem(group, sink), tunings).emit()
            return op.name.lower()
        match op:
            case MatMul() | Conv() if tunings:
                Product(k, self._stages.problem(group, sink), tunings[0]).emit()
            case BoundedAttention():
                attend(k, AttentionProblems(group.node, inputs), tunings, sink)
                return "attention"
            case CachedAttention():
                cached_attention(k, op, inputs, sink)
            case RoundGroups():
                block_product.round_groups(k, op, inputs[0], sink)
            case BlockProduct():
                block_product.block_product(k, op, inputs[0], inputs[1], sink)
            case BlockRows():
                block_rows(k, group.node, inputs[0], inputs[1], sink)
            case Conv():
                Sliding(k, "add", op.windows, inputs[0], inputs[1], sink).emit()
                return "depthwise"
            case Pool() if pooling.has_few_channels(k, op, inputs[0]):
                pooling.pool_by_lines(k, op, inputs[0], sink)
            case Pool():
                Sliding(k, op.combine, op.windows, inputs[0], None, sink).emit()
            case Reduce():
                reductions.reduce(k, op, inputs[0], sink)
            case Softmax():
                reductions.softmax(k, inputs[0], sink)
            case LogSoftmax():
                reductions.log_softmax(k, inputs[0], sink)
            case Normalize():
                reductions.normalize(k, op, inputs[0], sink)
            case Cumulate():
                sequential.cumulate(k, op, inputs[0], sink)
            case ArgReduce() if _along_rows(inputs[0], op.axis):
                reductions.arg_reduce_rows(k, op, inputs[0], sink)
            case ArgReduce():
                sequential.arg_reduce(k, op, inputs[0], sink)
            case TopK():
                sorting.top_k(k, op, inputs[0], sink)
            case TruePositions():
                sorting.true_positions(k, inputs[0], sink)
            case FirstEqual():
                sorting.first_equal(k, inputs[0], sink)
            case SelectBoxes():
                suppression.select_boxes(k, inputs, sink)
            case Suppress():
                suppression.suppress(k, inputs[0], inputs[1], inputs[2], inputs[3], sink)
            case ScatterND():
                sequential.scatter(k, op, inputs[1], inputs[2], sink, group.node)
            case PartialSums():
                partial_sums(k, op, inputs[0], inputs[1], sink)
            case IntoTiles():
                winograd.into_tiles(k, op, inputs[0], sink)
            case FromTiles():
                winograd.from_tiles(k, op, inputs, sink)
            case Pad():
                inside, outside = (part.part(sink.origin, sink.shape) for part in self._indexer.padded_parts(group))
                padded_nest(k, op, inputs[0].shape, inside, outside)
            case _:
                loop_nest(k, sink)
                return "loop"
        return op.name.lower()


def _multiply_adds(group: Group) -> Dim:
    node = group.node
    if isinstance(node.op, BoundedAttention):
        q, _, v = node.inputs[:3]
        return dims.product(node.outputs[0].shape[:3]) * v.shape[2] * (q.shape[3] + v.shape[3])
    if isinstance(node.op, CachedAttention):
        return 2 * node.outputs[0].size * node.inputs[3].shape[1] * PAGE
    if isinstance(node.op, BlockProduct):
        return node.outputs[0].size * node.op.panels.depth
    if isinstance(node.op, PartialSums):
        return node.inputs[1].size * dims.product(node.outputs[0].shape[1:-1])
    if isinstance(node.op, Conv):
        return node.outputs[0].size * dims.product(node.inputs[1].shape[:-1])
    return node.outputs[0].size * node.inputs[0].shape[-1] if isinstance(node.op, MatMul) else 0


def _along_rows(x: Operand, axis: int) -> bool:
    return axis == len(x.shape) - 1 and dims.typical(x.shape[-1]) >= 8 and x.dtype != BOOL
