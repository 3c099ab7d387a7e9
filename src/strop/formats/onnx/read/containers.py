"""Sequences and optionals while a model is read.

Where their structure is known they cost nothing: a sequence is a list of values, and an optional is its content or
None. Otherwise they are a `Boxed` scalar object, which only Python functions can open.
"""

from __future__ import annotations

from dataclasses import replace
from typing import TypeAlias

from strop.builder import GraphBuilder
from strop.errors import ModelError, UnsupportedError
from strop.formats.onnx.proto import pb
from strop.formats.onnx.tensors import element_type
from strop.ir.dims import Dim
from strop.ir.graph import Value
from strop.ir.records import record
from strop.ir.types import OBJECT, DType


@record
class Kind:
    """What is known of a tensor, of a sequence's tensors, or of an optional one of these."""

    dtype: DType | None = None
    rank: int | None = None
    sequence: bool = False
    optional: bool = False
    values: DType | None = None  # of a map, which is boxed like a sequence

    @staticmethod
    def declared(type_: pb.TypeProto) -> Kind:
        match type_.WhichOneof("value"):
            case "optional_type":
                return replace(Kind.declared(type_.optional_type.elem_type), optional=True)
            case "sequence_type":
                return replace(Kind.declared(type_.sequence_type.elem_type), sequence=True)
            case "map_type":
                return Kind(sequence=True, values=Kind.declared(type_.map_type.value_type).dtype)
            case "tensor_type" if type_.tensor_type.elem_type:
                tensor = type_.tensor_type
                return Kind(element_type(tensor.elem_type), len(tensor.shape.dim) if tensor.HasField("shape") else None)
        return Kind()

    @staticmethod
    def of(item: Item) -> Kind:
        if isinstance(item, list):
            ranks = {x.rank for x in item}
            return Kind(item[0].dtype if item else None, ranks.pop() if len(ranks) == 1 else None, sequence=True)
        if isinstance(item, Value):
            return Kind(item.dtype, item.rank)
        return item.kind if item else Kind(optional=True)

    @property
    def is_tensor(self) -> bool:
        return not (self.sequence or self.optional)

    def merged(self, other: Kind) -> Kind:
        return Kind(
            other.dtype if self.dtype is None else self.dtype,
            other.rank if self.rank is None else self.rank,
            self.sequence or other.sequence,
            self.optional or other.optional,
        )

    def tensor(self) -> tuple[DType, list[Dim | None]]:
        """A callback's result that is one of the tensors."""
        if self.dtype is None or self.rank is None:
            raise UnsupportedError("the model must declare the type and rank of what a sequence or an optional holds")
        return self.dtype, [None] * self.rank


@record
class Parts:
    """A tensor that is split along an axis. `sizes` has one for each part, or is the size of all but the last."""

    whole: Value
    axis: int
    count: Dim
    sizes: Value | Dim
    keeps_axis: bool


@record
class Boxed:
    """A sequence that has its `parts` can be read without its box, which is then dead code."""

    value: Value
    kind: Kind
    parts: Parts | None = None


Item: TypeAlias = Value | list[Value] | Boxed | None

BOX: tuple[DType, list[Dim | None]] = (OBJECT, [])


def boxed(b: GraphBuilder, item: Item) -> Boxed:
    if isinstance(item, Boxed):
        return item
    parts = item if isinstance(item, list) else [] if item is None else [item]
    (value,) = b.callback("sequence" if isinstance(item, list) else "optional", parts, [BOX])
    return Boxed(value, Kind.of(item))


def as_value(b: GraphBuilder, item: Item) -> Value:
    """A tensor as it is, and anything else in its box."""
    return item if isinstance(item, Value) else boxed(b, item).value


def as_item(value: Value, kind: Kind) -> Item:
    return value if kind.is_tensor else Boxed(value, kind)


def as_tensor(item: Item, what: str) -> Value:
    if not isinstance(item, Value):
        raise ModelError(f"{what} must be a tensor, not a sequence or an optional")
    return item
