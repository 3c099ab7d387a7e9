"""Operators whose results share the memory of their input."""

import contextlib
import itertools
from collections.abc import Sequence

from strop.builder import GraphBuilder
from strop.builder.movement import axes_of, axis_of, distinct_axes
from strop.builder.weights import detached
from strop.errors import ModelError, UnsupportedError
from strop.formats.pytorch.read.formulas import UnknownSymbol, symbols_in
from strop.formats.pytorch.read.memory import Tensor
from strop.formats.pytorch.read.registry import Complex, Node, operator
from strop.ir import dims
from strop.ir.dims import Dim
from strop.ir.graph import Value
from strop.ops.base import replaced


@operator("alias lift_fresh positive", view=True, inverse="reshape")
def alias(b: GraphBuilder, n: Node, x: Value) -> Value:
    return x


@operator("detach", view=True, inverse="reshape")
def detach(b: GraphBuilder, n: Node, x: Value) -> Value:
    return detached(b, x)


@operator("view _unsafe_view", view=True, inverse="reshape")
@operator("reshape", view=True, may_copy=True, inverse="reshape")
def reshape(b: GraphBuilder, n: Node, x: Value, size: Sequence[Dim] = (), shape: Sequence[Dim] = ()) -> Value:
    return b.reshape(x, size or shape)


@operator("view.dtype", view=lambda arguments: True)
def reinterpret(b: GraphBuilder, n: Node, x: Value) -> Value:
    if n.dtype.itemsize != x.dtype.itemsize:
        raise UnsupportedError(f"{x.dtype.name} cannot be viewed as {n.dtype.name}, which has another width")
    return b.bitcast(x, n.dtype)


@operator("view_as reshape_as", view=True, may_copy=True, inverse="reshape")
def reshape_as(b: GraphBuilder, n: Node, x: Value, other: Value) -> Value:
    return b.reshape(x, other.shape)


@operator("flatten ravel", view=True, may_copy=True, inverse="reshape", lifts=True)
def flatten(b: GraphBuilder, n: Node, x: Value, start_dim: int = 0, end_dim: int = -1) -> Value:
    return b.flatten(x, start_dim, end_dim)


@operator("unflatten", view=True, inverse="reshape")
def unflatten(b: GraphBuilder, n: Node, x: Value, dim: int, sizes: Sequence[Dim]) -> Value:
    axis = axis_of(dim, x.rank)
    rest = dims.floordiv(x.shape[axis], dims.product(size for size in sizes if size != -1))
    return b.reshape(x, replaced(x.shape, axis, *(rest if size == -1 else size for size in sizes)))


@operator("squeeze", view=True, inverse="reshape", lifts=True)
def squeeze(b: GraphBuilder, n: Node, x: Value, dim: Sequence[int] | None = None) -> Value:
    """The axes that had size 1 when the program was traced. One that varies stays, even if it is fixed to 1 now."""
    return b.squeeze(x, [axis for axis in axes_of(dim, x.rank) if (n.tensor("self").declared.shape or [1])[axis] == 1])


@operator("unsqueeze", view=True, inverse="reshape")
def unsqueeze(b: GraphBuilder, n: Node, x: Value, dim: int) -> Value:
    return b.unsqueeze(x, dim)


@operator("permute", view=True)
def permute(b: GraphBuilder, n: Node, x: Value, dims: Sequence[int]) -> Value:
    return b.transpose(x, dims)


def swapped(b: GraphBuilder, x: Value, first: int, second: int) -> Value:
    order, first, second = list(range(x.rank)), axis_of(first, x.rank), axis_of(second, x.rank)
    order[first], order[second] = second, first
    return b.transpose(x, order)


@operator("transpose swapdims mT", view=True, lifts=True)
def transpose(b: GraphBuilder, n: Node, x: Value, dim0: int = -1, dim1: int = -2) -> Value:
    return swapped(b, x, dim0, dim1)


@operator("swapaxes", view=True, lifts=True)
def swap_axes(b: GraphBuilder, n: Node, x: Value, axis0: int, axis1: int) -> Value:
    return swapped(b, x, axis0, axis1)


@operator("t numpy_T", view=True)
def reverse_axes(b: GraphBuilder, n: Node, x: Value) -> Value:
    return b.transpose(x, reversed(range(x.rank)))


@operator("movedim moveaxis", view=True, lifts=True)
def move_axes(b: GraphBuilder, n: Node, x: Value, source: Sequence[int], destination: Sequence[int]) -> Value:
    if len(source) != len(destination):
        raise ModelError("each source needs one destination")
    moved = dict(zip(distinct_axes(destination, x.rank), distinct_axes(source, x.rank), strict=True))
    others = (axis for axis in range(x.rank) if axis not in moved.values())
    return b.transpose(x, [moved[axis] if axis in moved else next(others) for axis in range(x.rank)])


@operator("expand broadcast_to", view=True)
def expand(b: GraphBuilder, n: Node, x: Value, size: Sequence[Dim]) -> Value:
    old = (1,) * (len(size) - x.rank) + x.shape
    return b.expand(x, [own if new == -1 else new for own, new in zip(old, size, strict=False)])


@operator("expand_as", view=True)
def expand_as(b: GraphBuilder, n: Node, x: Value, other: Value) -> Value:
    return b.expand(x, other.shape)


@operator("broadcast_tensors", view=True)
def broadcast(b: GraphBuilder, n: Node, tensors: Sequence[Value]) -> list[Value]:
    shape = b.broadcast_shape((), *(x.shape for x in tensors))
    return [b.expand(x, shape) for x in tensors]


@operator("meshgrid", view=True)
def meshgrid(b: GraphBuilder, n: Node, tensors: Sequence[Value], indexing: str = "ij") -> list[Value]:
    axes = list(range(len(tensors)))
    if indexing == "xy":
        axes[:2] = reversed(axes[:2])
    shape = [tensors[axis].size for axis in axes]
    return [b.expand(b.along(x, axis, len(axes)), shape) for x, axis in zip(tensors, axes, strict=True)]


@operator("slice", view=True, inverse="slice_scatter")
def slice_(
    b: GraphBuilder, n: Node, x: Value, dim: int = 0, start: Dim | None = None, end: Dim | None = None, step: Dim = 1
) -> Value:
    translation, axis = n.translation, axis_of(dim, x.rank)
    if symbols_in(offset := n.declared().offset) - translation.symbols.keys():  # the start comes from data
        parent = n.tensor("self").declared
        with contextlib.suppress(UnknownSymbol):
            first, stride = translation.sizes([parent.offset, parent.strides[axis]])
            translation.learn(offset, first + b.slice(x, axis, 0, start or 0).shape[axis] * stride)
    return b.slice(x, axis, start, end, step)


@operator("select", view=True, inverse="select_scatter")
def select(b: GraphBuilder, n: Node, x: Value, dim: int, index: Dim) -> Value:
    return b.subscript(x, (*[slice(None)] * axis_of(dim, x.rank), index))


@operator("narrow", view=True)
def narrow(b: GraphBuilder, n: Node, x: Value, dim: int, start: Dim | Value, length: Dim) -> Value:
    first = b.one_dim(start, "the start") if isinstance(start, Value) else start
    return b.narrow(x, dim, first + x.shape[axis_of(dim, x.rank)] * dims.positive(-first), length)


def _in_parts(b: GraphBuilder, n: Node, x: Value, axis: int, length: Dim) -> list[Value]:
    """As many parts as the call has results. The last has what is left."""
    count, size = len(n.call.results), x.shape[axis_of(axis, x.rank)]
    last = size - length * (count - 1)
    with b.rules() as rules:
        rules.at_least(length, last, "the length of a part")
    return b.split(x, [*[length] * (count - 1), last], axis)


@operator("split unsafe_split split_with_sizes unsafe_split_with_sizes", view=True)
def split(
    b: GraphBuilder,
    n: Node,
    x: Value,
    split_size: Dim | Sequence[Dim] = (),
    split_sizes: Sequence[Dim] = (),
    dim: int = 0,
) -> list[Value]:
    if isinstance(split_size, Sequence):
        return b.split(x, split_size or split_sizes, dim)
    return _in_parts(b, n, x, dim, split_size)


@operator("chunk unsafe_chunk", view=True)
def chunk(b: GraphBuilder, n: Node, x: Value, chunks: int, dim: int = 0) -> list[Value]:
    return _in_parts(b, n, x, dim, dims.ceildiv(x.shape[axis_of(dim, x.rank)], chunks))


@operator("tensor_split.indices tensor_split.sections", view=True)
def split_at(
    b: GraphBuilder, n: Node, x: Value, indices: Sequence[Dim] = (), sections: int | None = None, dim: int = 0
) -> list[Value]:
    if sections is not None:
        b.budget.foresee(sections)
        size = x.shape[axis_of(dim, x.rank)]
        indices = [size // sections * i + dims.minimum(size % sections, i) for i in range(1, sections)]
    return [b.slice(x, dim, start, stop) for start, stop in itertools.pairwise([None, *indices, None])]


@operator("unbind", view=True)
def unbind(b: GraphBuilder, n: Node, x: Value, dim: int = 0) -> list[Value]:
    return [b.squeeze(part, dim) for part in b.split(x, [1] * len(n.call.results), dim)]


@operator("diagonal", view=True)
def diagonal(b: GraphBuilder, n: Node, x: Value, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Value:
    pair = distinct_axes([dim1, dim2], x.rank)
    x = b.transpose(x, [*(axis for axis in range(x.rank) if axis not in pair), *pair])
    (rows, columns), down, right = x.shape[-2:], max(-offset, 0), max(offset, 0)
    count = dims.maximum(dims.minimum(rows - down, columns - right), 0)
    return b.narrow(b.flatten(x, -2), -1, down * columns + right, count, columns + 1)


@operator("unfold", view=True, lifts=True)
def unfold(b: GraphBuilder, n: Node, x: Value, dimension: int, size: Dim, step: Dim) -> Value:
    axis = axis_of(dimension, x.rank)
    places = b.iota(dims.floordiv(x.shape[axis] - size, step) + 1)[:, None] * step + b.iota(size)
    windows = b.move_axis(b.gather(x, places, axis), axis + 1, -1)
    return windows if n.tensor("self").declared.shape else b.reshape(windows, [size])


def _memory(b: GraphBuilder, n: Node, root: Tensor, x: Value) -> Value:
    """The root's elements in the order in which PyTorch stores them."""
    layouts = n.translation.layouts
    if not layouts.is_dense(root.declared, order := layouts.order(root.declared)):
        raise UnsupportedError("it reads the memory of a tensor that has gaps or repeats in it")
    return b.reshape(b.transpose(x, order), [x.size])


def _start(n: Node, offset: Dim | None = None) -> Dim:
    """Where a view starts in its root's memory."""
    tensor = n.tensor("self")
    own, first = n.translation.sizes([tensor.declared.offset, tensor.root.declared.offset])
    return (own if offset is None else offset) - first


def strided_places(b: GraphBuilder, size: Sequence[Dim], stride: Sequence[Dim], start: Dim) -> Value:
    if len(size) != len(stride):
        raise ModelError(f"{len(stride)} strides do not suit {len(size)} sizes")
    places = b.tensor(start)
    with b.rules() as rules:
        for step in (start, *stride):
            rules.at_least(step, 0, "a stride or an offset")
    for axis, step in enumerate(stride):
        places = places + b.positions(size, axis) * step
    return places


@operator("as_strided", view=True, whole_storage=True)
def as_strided(
    b: GraphBuilder, n: Node, x: Value, size: Sequence[Dim], stride: Sequence[Dim], storage_offset: Dim | None = None
) -> Value:
    places = strided_places(b, size, stride, _start(n, storage_offset))
    return b.gather(_memory(b, n, n.tensor("self").root, x), places)


@operator("as_strided_scatter", whole_storage=True)
def as_strided_scatter(
    b: GraphBuilder,
    n: Node,
    x: Value,
    src: Value,
    size: Sequence[Dim],
    stride: Sequence[Dim],
    storage_offset: Dim | None = None,
) -> Value:
    tensor = n.tensor("self")
    places = strided_places(b, size, stride, _start(n, storage_offset))
    memory = b.scatter_nd(_memory(b, n, tensor.root, x), places[..., None], b.cast(src, x.dtype))
    shape, strides = map(n.translation.sizes, (tensor.declared.shape, tensor.declared.strides))
    return b.gather(memory, strided_places(b, shape, strides, _start(n)))


@operator("resize resize_", whole_storage=True)
def resize(b: GraphBuilder, n: Node, x: Value, size: Sequence[Dim]) -> Value:
    """Memory that is new holds zeros."""
    tensor, layouts = n.tensor("self"), n.translation.layouts
    memory = b.slice(_memory(b, n, tensor.root, x), 0, _start(n))
    memory = b.pad(memory, [0], [dims.product(size) - memory.size])
    if len(n.declared().shape) != len(size):
        raise ModelError("its result is declared with another rank")
    order = layouts.order(n.declared())
    return b.transpose(b.reshape(memory, [size[axis] for axis in order]), [*map(order.index, range(len(order)))])


@operator("sym_size")
def size_of(b: GraphBuilder, n: Node, x: Value | Complex, dim: int) -> Dim:
    shape = (x if isinstance(x, Value) else x.real).shape
    return shape[axis_of(dim, len(shape))]


@operator("sym_numel")
def count_of(b: GraphBuilder, n: Node, x: Value) -> Dim:
    return x.size


@operator("sym_stride")
def stride_of(b: GraphBuilder, n: Node, x: Value, dim: int) -> Dim:
    return n.translation.sizes(n.tensor("self").declared.strides)[axis_of(dim, x.rank)]


@operator("sym_storage_offset")
def offset_of(b: GraphBuilder, n: Node, x: Value) -> Dim | None:
    return n.translation.sizes([n.tensor("self").declared.offset])[0] if n.wants(0) else None
