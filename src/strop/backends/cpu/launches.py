"""Chooses and generates the kernel for each group."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from strop.backends.cpu.assembly import Assembly
from strop.backends.cpu.chaining import Attention, Chain, Chainer, Joint, Tiled
from strop.backends.cpu.kernels import chains, reductions, sequential, winograd
from strop.backends.cpu.kernels.axes import Axes
from strop.backends.cpu.kernels.kernel import Argument, Buffer, Kernel
from strop.backends.cpu.kernels.loops import loop_nest, padded_nest
from strop.backends.cpu.kernels.matmul import convolution, matmul
from strop.backends.cpu.kernels.product import Product
from strop.backends.cpu.kernels.windows import Sliding
from strop.backends.cpu.kernels.winograd import FromTiles, IntoTiles, Tiling
from strop.ir import dims
from strop.ir.dims import Dim, Shape, Symbol
from strop.ir.graph import Value
from strop.ir.types import BOOL, U8, is_float
from strop.ops.indexing import ScatterND
from strop.ops.linear import MatMul
from strop.ops.movement import Concat, Pad
from strop.ops.ordering import Suppress, TopK
from strop.ops.reduction import ArgReduce, Cumulate, Normalize, Reduce, Softmax
from strop.ops.spatial import Conv, Pool
from strop.runtime.program import Step
from strop.schedule.elements import Element, Load, Operand, Sink, walk
from strop.schedule.fusion import ANCHORS, Group, is_product, operands
from strop.schedule.indexing import Reader, bad_index
from strop.schedule.places import Place, Places

_SMALL_COPY = 1 << 13  # elements; such copies share one kernel
_MOST_COPIES = 64  # in that kernel, since LLVM is slow on a very long function


@dataclass
class Launch:
    function: str
    number: int  # in Program.steps
    arguments: list[Argument]
    tasks: Dim
    cycles: Dim
    divisible: bool
    scratch_bytes: Dim
    overwrites: dict[Buffer, list[Buffer]]  # for a result, the inputs whose memory it may take

    @property
    def buffers(self) -> list[Buffer]:
        return [argument for argument in self.arguments if isinstance(argument, Buffer)]


class Launcher:
    def __init__(self, assembly: Assembly, places: Places, chainer: Chainer) -> None:
        self._assembly, self._places, self._chainer = assembly, places, chainer

    def launches(self, step: Group | Joint) -> Iterator[Launch]:
        if isinstance(step, Group):
            yield from self.copies(step)
            if isinstance(step.node.op, Concat):
                return
        *_, group = groups = [step] if isinstance(step, Group) else step.groups
        if group.result.size == 0:
            return
        k, reader = self._start()
        nodes = [node for group in groups for node in self._places.fusion.members(group)]
        sums_products = any(isinstance(n.op, Conv | MatMul | Tiling) and is_float(n.outputs[0].dtype) for n in nodes)
        flushes = sums_products and self._assembly.keeping_subnormals.isdisjoint(nodes)
        if flushes:
            k.target.machine.set_mode(k, flush=True)
        elif not self._assembly.keeping_subnormals.isdisjoint(nodes):
            k.keep_subnormals()
        if isinstance(step, Chain):
            name = self._chain(k, reader, step)
        elif isinstance(step, Attention):
            name = self._attention(k, reader, step)
        elif isinstance(step, Tiled):
            name = self._tiled(k, reader, step)
        else:
            name = _emit(reader, group, k, _sink(reader, group))
        if flushes:
            k.target.machine.set_mode(k)
        yield self._finish(k, reader, name, group.result, groups)

    def copies(self, group: Group | None) -> Iterator[Launch]:
        pieces = [(value, place) for value, place in self._places.copies[group] if value.size != 0]
        small = [piece for piece in pieces if _is_small(piece[0])]
        shared = (small[i : i + _MOST_COPIES] for i in range(0, len(small), _MOST_COPIES))
        for together in [*shared, *([piece] for piece in pieces if not _is_small(piece[0]))]:
            k, reader = self._start()
            k.whole = _is_small(together[0][0])
            reader.sources.update(dict.fromkeys([group.node.source] if group else []))
            for value, place in together:
                with k.provided(*(size - 1 for size in value.shape)):
                    loop_nest(k, reader.copy(value, place))
            yield self._finish(k, reader, "copy", together[0][0])

    def _start(self) -> tuple[Kernel, Reader]:
        return Kernel(self._assembly.module.target), Reader(self._places.of, self._assembly.constant)

    def _finish(self, k: Kernel, reader: Reader, name: str, result: Value, groups: Sequence[Group] = ()) -> Launch:
        function, steps = self._assembly.module.add(k, name), self._assembly.steps
        steps.append(
            Step(
                function,
                tuple(reader.sources),
                result.type,
                multiply_adds=dims.total(map(_multiply_adds, groups)),
                traffic=dims.total(
                    self._bytes_of(key, reader, result) for key in k.arguments if isinstance(key, Buffer)
                ),
                repeats=self._assembly.loops > 0,
                unfused=self._chainer.why_stored(groups[-1])
                if groups
                else "it is a copy into an output or a concatenation",
            )
        )
        # No group runs for an empty result. Copies, of which a kernel may hold several, each check for themselves.
        exists = dims.positive(functools.reduce(dims.minimum, result.shape)) if groups and result.rank else 1
        overwrites = self._overwrites(k, reader, groups[0]) if len(groups) == 1 else {}
        return Launch(
            function,
            len(steps) - 1,
            list(k.arguments),
            k.tasks * exists,
            k.cycles,
            k.divisible,
            k.scratch_bytes,
            overwrites,
        )

    @staticmethod
    def _bytes_of(buffer: Buffer, reader: Reader, result: Value) -> Dim:
        """A table that is looked up is read only as far as the result is large."""
        return (
            dims.minimum(buffer.size, result.size * result.dtype.itemsize) if buffer in reader.tables else buffer.size
        )

    def _overwrites(self, k: Kernel, reader: Reader, group: Group) -> dict[Buffer, list[Buffer]]:
        """An input can be overwritten if each of its elements is read only to make the result in the same place."""
        place = self._places.of[group.result]
        if k.rewrites or not place.whole or isinstance(group.node.op, ScatterND):
            return {}
        store = _sink(reader, group).store(Axes.apart(group.node.outputs[0].shape).index)
        loads = [element for element in walk(store.value) if isinstance(element, Load)]
        aligned = (store.place.offset, store.dtype.itemsize)
        excluded = {load.buffer for load in loads if (load.offset, load.dtype.itemsize) != aligned}
        if isinstance(group.node.op, ANCHORS):
            others: list[Element] = [
                reader.read(x, Axes.apart(x.shape).index) for x in operands(group.node) if x.data is None
            ]
            excluded.update(element.buffer for element in walk(*others) if isinstance(element, Load))
        return {place.buffer: [load.buffer for load in loads if load.buffer not in excluded]}

    def _chain(self, k: Kernel, reader: Reader, chain: Chain) -> str:
        rings = []
        for group, window in zip(chain.groups, chain.windows[1:], strict=False):
            ring = self._places.of[group.result] = _ring(
                group.result, chains.ring_rows(window), self._places.axis_order(group.result)
            )
            rings.append(ring.buffer)
        stages = [
            chains.Stage(functools.partial(_emit, reader, group), _sink(reader, group), window)
            for group, window in zip(chain.groups, chain.windows, strict=True)
        ]
        chains.slide(k, reader.operand(chain.groups[0].node.inputs[0]), stages, rings, _cycles(chain.groups))
        return "rows"

    def _attention(self, k: Kernel, reader: Reader, step: Attention) -> str:
        start, buffers = Symbol("band"), []
        for value in (step.scores.result, step.softmax.result):
            band = self._places.of[value] = _band(
                value, start, dims.minimum(chains.ATTENTION_ROWS, value.shape[-2]), shared=True
            )
            buffers.append(band.buffer)

        def product(group: Group) -> Callable[[Shape, Shape], Product]:
            return lambda origin, shape: _product(k, reader, group, _sink(reader, group).part(origin, shape))

        def softmax(origin: Shape, shape: Shape) -> None:
            _emit(reader, step.softmax, k, _sink(reader, step.softmax).part(origin, shape))

        products, cycles = [product(step.scores), product(step.mix)], _cycles(step.groups)
        chains.attend(k, step.scores.result.shape[:-1], start, buffers, products, softmax, cycles)
        return "attention"

    def _tiled(self, k: Kernel, reader: Reader, step: Tiled) -> str:
        (first, product, last), start = step.groups, Symbol("band")
        points, tiles, _ = first.result.shape
        for group in (first, product):
            band = self._places.of[group.result] = _band(group.result, start, step.height, shared=False)
            k.local[band.buffer] = k.scratch(U8, band.buffer.size)
        into, back = first.node.op, last.node.op
        assert isinstance(into, IntoTiles)
        assert isinstance(back, FromTiles)
        for span in chains.bands(k, tiles, step.height, start, _cycles(step.groups)):
            winograd.into_tiles(k, into, reader.operand(first.node.inputs[0]), _sink(reader, first), span)
            # The last band is multiplied whole as well. Its spare rows hold anything, and are not read.
            _emit(reader, product, k, _sink(reader, product).part((0, start.dim), (points, step.height)))
            winograd.from_tiles(k, back, list(map(reader.operand, last.node.inputs)), _sink(reader, last), span)
        return "winograd"


def _is_small(value: Value) -> bool:
    return dims.at_least(_SMALL_COPY, value.size)


def _ring(value: Value, rows: int, order: list[int] | None) -> Place:
    """Holds the latest few rows of an image."""
    row_size = dims.round_up(dims.product(value.shape[2:]), 16)
    buffer = Buffer(rows * row_size * value.dtype.itemsize)
    row = Place.permuted(buffer, value.shape, [axis for axis in order or range(4) if axis > 1])
    return Place(buffer, value.shape, lambda index: index[1] % rows * row_size + row.offset(index))


def _band(value: Value, start: Symbol, height: Dim, *, shared: bool) -> Place:
    """Holds `height` rows of a batch of matrices, from `start` on. If `shared`, the matrices take turns in it."""
    shape = (*(() if shared else value.shape[:-2]), height, dims.round_up(value.shape[-1], 16 if shared else 1))
    buffer = Buffer(dims.product(shape) * value.dtype.itemsize)
    return Place(buffer, value.shape, lambda i: dims.flatten((*i[:-2], i[-2] - start.dim, i[-1])[-len(shape) :], shape))


def _multiply_adds(group: Group) -> Dim:
    node = group.node
    if isinstance(node.op, Conv):
        return node.outputs[0].size * dims.product(node.inputs[1].shape[:-1])
    return node.outputs[0].size * node.inputs[0].shape[-1] if isinstance(node.op, MatMul) else 0


def _cycles(groups: Sequence[Group]) -> Dim:
    return dims.total(_multiply_adds(group) + 12 * group.node.outputs[0].size for group in groups) // 16


def _sink(reader: Reader, group: Group) -> Sink:
    return reader.sink(group, anchored=isinstance(group.node.op, ANCHORS | ScatterND))


def _product(k: Kernel, reader: Reader, group: Group, sink: Sink) -> Product:
    node, result = group.node, group.node.outputs[0]
    x, w = map(reader.operand, operands(node))
    if isinstance(node.op, Conv):
        return Product(k, convolution(node.op, x, w, sink, result.dtype))
    return Product(
        k, matmul(x, replace(w, quantization=operands(node)[1].quantization), sink, result.shape, result.dtype)
    )


def _along_rows(x: Operand, axis: int) -> bool:
    return axis == len(x.shape) - 1 and dims.typical(x.shape[-1]) >= 8 and x.dtype != BOOL


def _emit(reader: Reader, group: Group, k: Kernel, sink: Sink) -> str:
    """Generates the group's kernel, or its part of one, and says what kind it is."""
    op, inputs = group.node.op, list(map(reader.operand, group.node.inputs))
    match op:
        case MatMul() | Conv() if is_product(group.node):
            _product(k, reader, group, sink).emit()
        case Conv():
            Sliding(k, "add", op.windows, inputs[0], inputs[1], sink).emit()
            return "depthwise"
        case Pool():
            Sliding(k, op.combine, op.windows, inputs[0], None, sink).emit()
        case Reduce():
            reductions.reduce(k, op, inputs[0], sink)
        case Softmax():
            reductions.softmax(k, inputs[0], sink)
        case Normalize():
            reductions.normalize(k, op, inputs[0], sink)
        case Cumulate():
            sequential.cumulate(k, op, inputs[0], sink)
        case ArgReduce() if _along_rows(inputs[0], op.axis):
            reductions.arg_reduce_rows(k, op, inputs[0], sink)
        case ArgReduce():
            sequential.arg_reduce(k, op, inputs[0], sink)
        case TopK():
            sequential.top_k(k, op, inputs[0], sink)
        case Suppress():
            sequential.suppress(k, inputs[0], inputs[1], inputs[2], inputs[3], sink)
        case ScatterND():
            sequential.scatter(k, op, inputs[1], inputs[2], sink, bad_index(group.node))
        case IntoTiles():
            winograd.into_tiles(k, op, inputs[0], sink)
        case FromTiles():
            winograd.from_tiles(k, op, inputs, sink)
        case Pad(mode="constant"):
            padded_nest(
                k, op, inputs[0].shape, *(part.part(sink.origin, sink.shape) for part in reader.padded_parts(group))
            )
        case _:
            loop_nest(k, sink)
            return "loop"
    return op.name.lower()
