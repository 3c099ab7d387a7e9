"""Sequences and optionals: resolved at load where their structure is known, and by Python functions where not."""

from dataclasses import replace

from strop.builder import GraphBuilder
from strop.builder.movement import axis_of
from strop.errors import InputError, ModelError
from strop.formats.onnx.read.containers import BOX, Boxed, Item, Kind, Parts, as_tensor, boxed
from strop.formats.onnx.read.registry import Node, operator
from strop.ir import dims
from strop.ir.dims import Dim
from strop.ir.graph import Value
from strop.ir.types import BOOL, I64
from strop.ops.base import replaced
from strop.ops.movement import Expand
from strop.ops.objects import place_in_sequence

_DYNAMIC = "where the structure is known only at run time"


def _sequence(item: Item) -> list[Value] | Boxed:
    if not isinstance(item, list | Boxed):
        raise ModelError("the first input must be a sequence")
    return item


def _known_position(position: Value, length: int, highest: int) -> int | None:
    if position.data is None:
        return None
    try:
        return place_in_sequence(position.data, length, highest)
    except InputError as error:
        raise ModelError(str(error)) from None


def length_of(b: GraphBuilder, sequence: Item) -> Dim:
    if isinstance(sequence := _sequence(sequence), list):
        return len(sequence)
    if sequence.parts:
        return sequence.parts.count
    return b.dims(b.callback("sequence_length", [sequence.value], [(I64, [])])[0], low=0)[0]


def element_at(b: GraphBuilder, sequence: Item, position: Value) -> Value:
    if isinstance(sequence := _sequence(sequence), list):
        if (index := _known_position(position, len(sequence), len(sequence) - 1)) is not None:
            return sequence[index]
        if len({x.type for x in sequence}) == 1:
            return b.gather(b.stack(sequence), b.reshape(position, ()))
    box = boxed(b, sequence)
    if box.parts:
        return _part_at(b, box.parts, b.one_dim(position, "the position"))
    return b.callback("sequence_at", [box.value, position], [box.kind.tensor()])[0]


def _part_at(b: GraphBuilder, parts: Parts, position: Dim) -> Value:
    index = position + parts.count * dims.positive(-position)
    with b.rules() as rules:
        for room in (index, parts.count - 1 - index):
            rules.guard(room, False, "position {} is outside a sequence of {}", position, parts.count)
    length = parts.whole.shape[parts.axis]
    if isinstance(parts.sizes, Value):
        (size,), (end,) = (b.dims(x[index], low=0) for x in (parts.sizes, b.cumulate("add", parts.sizes, 0)))
        start = end - size
    else:
        start = index * parts.sizes
        is_even = b.facts.equal(parts.count * parts.sizes, length)
        size = parts.sizes if is_even else dims.minimum(parts.sizes, length - start)
    part = b.narrow(parts.whole, parts.axis, start, size)
    return part if parts.keeps_axis else b.squeeze(part, parts.axis)


def inserted(b: GraphBuilder, sequence: Item, x: Value, position: Value | None = None) -> Item:
    if isinstance(sequence := _sequence(sequence), list):
        index = _known_position(position, len(sequence), len(sequence)) if position else len(sequence)
        if index is not None:
            return [*sequence[:index], x, *sequence[index:]]
    box = boxed(b, sequence)
    (grown,) = b.callback("sequence_insert", [box.value, x, position] if position else [box.value, x], [BOX])
    return Boxed(grown, Kind.of([x]))


@operator("SequenceEmpty", "SequenceConstruct")
def construct(b: GraphBuilder, node: Node, *tensors: Value) -> Item:
    return list(tensors)


@operator("SequenceLength", containers=True, python=_DYNAMIC)
def length(b: GraphBuilder, node: Node, sequence: Item) -> Value:
    return b.tensor(length_of(b, sequence), I64)


@operator("SequenceAt", containers=True, python=_DYNAMIC)
def at(b: GraphBuilder, node: Node, sequence: Item, position: Item) -> Value:
    return element_at(b, sequence, as_tensor(position, "the position"))


@operator("SequenceInsert", containers=True, python=_DYNAMIC)
def insert(b: GraphBuilder, node: Node, sequence: Item, x: Item, position: Item) -> Item:
    place = None if position is None else as_tensor(position, "the position")
    return inserted(b, sequence, as_tensor(x, "the new element"), place)


@operator("SequenceErase", containers=True, python=_DYNAMIC)
def erase(b: GraphBuilder, node: Node, sequence: Item, position: Item) -> Item:
    place = b.tensor(-1) if position is None else as_tensor(position, "the position")
    if isinstance(sequence := _sequence(sequence), list):
        index = _known_position(place, len(sequence), len(sequence) - 1)
        if index is not None:
            return [x for i, x in enumerate(sequence) if i != index % len(sequence)]
    box = boxed(b, sequence)
    return Boxed(b.callback("sequence_erase", [box.value, place], [BOX])[0], box.kind)


@operator("SplitToSequence", python=_DYNAMIC, ranks="1+ 0|1")
def split_to_sequence(b: GraphBuilder, node: Node, x: Value, split: Value | None = None) -> Item:
    axis, keep = axis_of(node.get("axis", 0), x.rank), bool(split or node.get("keepdims", 1))
    size, split = x.shape[axis], split or b.tensor(1)
    if split.rank and isinstance(split.size, int):
        return b.split(x, b.dims(split, low=0), axis)
    if split.rank:
        known = _listed_parts(b, x, axis, b.cast(split, I64))
    else:
        chunk = b.one_dim(split, "the size of a part", low=1)
        if isinstance(count := dims.ceildiv(size, chunk), int):
            b.budget.foresee(count)
            parts = b.split(x, [dims.minimum(chunk, size - i * chunk) for i in range(count)], axis)
            return parts if keep else [b.squeeze(part, axis) for part in parts]
        known = Parts(x, axis, count, chunk, keep)
        split = b.clip(size - b.iota(count) * chunk, high=chunk)
    (box,) = b.callback("sequence_split", [x, b.cast(split, I64)], [BOX], {"axis": axis, "keep": keep})
    return Boxed(box, Kind(x.dtype, x.rank - (not keep), sequence=True), known)


def _listed_parts(b: GraphBuilder, x: Value, axis: int, sizes: Value) -> Parts:
    repeated = sizes.operands[0].data if isinstance(sizes.op, Expand) else None
    each = sizes if repeated is None or repeated.size != 1 else int(repeated.item())
    if isinstance(each, Value):
        total = b.require(b.sum(each), b.reduce("min", each) >= 0, "the size of a part must not be negative")
        (length,) = b.dims(total, low=0)
    else:
        length = each * sizes.size
    with b.rules() as rules:
        rules.equal(length, x.shape[axis], "the sum of the parts and the size of the axis")
    if isinstance(each, Value):
        x = b.reshape(x, replaced(x.shape, axis, length))  # so that a run needs the sum, and checks it
    return Parts(x, axis, sizes.size, each, keeps_axis=True)


@operator("ConcatFromSequence", containers=True, python=_DYNAMIC)
def concat_from_sequence(b: GraphBuilder, node: Node, sequence: Item) -> Value:
    axis, stack = node["axis"], bool(node.get("new_axis"))
    if isinstance(sequence := _sequence(sequence), list):
        return b.stack(sequence, axis) if stack else b.concat(sequence, axis)
    dtype, shape = sequence.kind.tensor()
    attributes = {"axis": axis_of(axis, len(shape) + stack), "stack": stack}
    return b.callback("sequence_concat", [sequence.value], [(dtype, shape + [None] * stack)], attributes)[0]


@operator("Optional", containers=True)
def optional(b: GraphBuilder, node: Node, content: Item) -> Item:
    return content


@operator("OptionalHasElement", containers=True, python=_DYNAMIC)
def has_element(b: GraphBuilder, node: Node, item: Item) -> Value:
    if isinstance(item, Boxed) and item.kind.optional:
        return b.callback("optional_is_present", [item.value], [(BOOL, [])])[0]
    return b.tensor(item is not None)


@operator("OptionalGetElement", containers=True, python=_DYNAMIC)
def get_element(b: GraphBuilder, node: Node, item: Item) -> Item:
    if item is None:
        raise ModelError("the optional is empty")
    if not isinstance(item, Boxed) or not item.kind.optional:
        return item
    kind = replace(item.kind, optional=False)
    result = BOX if kind.sequence else kind.tensor()
    (content,) = b.callback("optional_content", [item.value], [result], {"sequence": kind.sequence})
    return Boxed(content, kind) if kind.sequence else content
