"""Sequences and optionals: resolved at load where their structure is known, and by Python functions where not."""

from dataclasses import replace

from strop.builder import GraphBuilder
from strop.builder.movement import axis_of
from strop.errors import InputError, ModelError
from strop.formats.onnx.read.containers import BOX, Boxed, Item, Kind, as_tensor, boxed
from strop.formats.onnx.read.registry import Node, operator
from strop.ir import dims
from strop.ir.dims import Dim
from strop.ir.graph import Value
from strop.ir.types import BOOL, I64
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
    return b.dims(b.callback("sequence_length", [sequence.value], [(I64, [])])[0], low=0)[0]


def element_at(b: GraphBuilder, sequence: Item, position: Value) -> Value:
    if isinstance(sequence := _sequence(sequence), list):
        if (index := _known_position(position, len(sequence), len(sequence) - 1)) is not None:
            return sequence[index]
        if len({x.type for x in sequence}) == 1:
            return b.gather(b.stack(sequence), b.reshape(position, ()))
    box = boxed(b, sequence)
    return b.callback("sequence_at", [box.value, position], [box.kind.tensor()])[0]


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
    if not split.rank:
        chunk = b.one_dim(split, "the size of a part", low=1)
        if isinstance(count := dims.ceildiv(size, chunk), int):
            b.budget.foresee(count)
            parts = b.split(x, [dims.minimum(chunk, size - i * chunk) for i in range(count)], axis)
            return parts if keep else [b.squeeze(part, axis) for part in parts]
        split = b.clip(size - b.iota(count) * chunk, high=chunk)
    (box,) = b.callback("sequence_split", [x, b.cast(split, I64)], [BOX], {"axis": axis, "keep": keep})
    return Boxed(box, Kind(x.dtype, x.rank - (not keep), sequence=True))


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
