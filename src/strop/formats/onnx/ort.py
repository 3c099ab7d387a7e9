"""ONNX Runtime's own format, `.ort`: an ONNX model as a FlatBuffer. It becomes the messages of an ONNX file.

The numbers are the slots of the tables in ONNX Runtime's `ort.fbs`. What serves only that engine is not read: its
kernels' type constraints, and the optimizations that it may apply while loading.
"""

from __future__ import annotations

import struct
from collections.abc import Iterator
from typing import Any

from flatbuffers import number_types as numbers
from flatbuffers.table import Table

from strop.errors import ModelError, UnsupportedError
from strop.files import limits
from strop.formats.common.registry import refuse_newer
from strop.formats.onnx import proto
from strop.formats.onnx.proto import pb

_OLDEST, _NEWEST = 1, 6  # versions of the format. Those before 5 differ only in how they name kernels
_COST_OF_AN_OBJECT = 64  # bytes


def parse(data: memoryview, location: str = "") -> pb.ModelProto:
    """A model in either format. Large tensors come out as external data at `location`, which stands for `data`."""
    if bytes(data[4:8]) != b"ORTM":
        return proto.parse(data, location)
    try:
        return _Parser(data, location).model()
    except (struct.error, IndexError, TypeError, ValueError) as error:  # the runtime's ways to refuse an offset
        raise ModelError(f"the file is damaged or cut short ({error})") from None


def _field(table: Table, slot: int) -> int:
    return int(table.Offset(4 + 2 * slot))


def _number(table: Table, slot: int, flags: Any = numbers.Int32Flags, default: int = 0) -> Any:
    return table.GetSlot(4 + 2 * slot, default, flags)


class _Parser:
    """Any number of offsets may lead to one table, vector or string, so whatever is read is paid for."""

    def __init__(self, data: memoryview, location: str) -> None:
        self.data, self.location = data, location
        self.places: set[int] = set()  # of the tables that were read
        self.repeats = self.copied = self.nodes = 0

    def pay(self, size: int) -> None:
        self.copied += size
        limits.FOLDING.check(
            self.copied, "the size of its names and attributes", limits.BYTES_PER_BYTE * len(self.data)
        )

    def target(self, at: int) -> int:
        """Where the offset that is stored at `at` leads."""
        return at + int(struct.unpack_from("<I", self.data, at)[0])

    def span(self, at: int, width: int) -> range:
        """Where each element lies, of the vector or the string that the offset at `at` leads to."""
        start = self.target(at) + 4
        end = start + width * struct.unpack_from("<I", self.data, start - 4)[0]
        if end > len(self.data):
            raise ModelError(f"the file is damaged or cut short: it needs {end} bytes, and has {len(self.data)}")
        return range(start, end, width)

    def vector(self, table: Table, slot: int, width: int) -> range:
        return self.span(table.Pos + _field(table, slot), width) if _field(table, slot) else range(0)

    def copy(self, span: range) -> bytes:
        self.pay(_COST_OF_AN_OBJECT + span.stop - span.start)
        return bytes(self.data[span.start : span.stop])

    def text(self, table: Table, slot: int) -> str:
        return proto.readable(self.copy(self.vector(table, slot, 1)))

    def strings(self, table: Table, slot: int) -> list[bytes]:
        return [self.copy(self.span(at, 1)) for at in self.vector(table, slot, 4)]

    def texts(self, table: Table, slot: int) -> list[str]:
        return list(map(proto.readable, self.strings(table, slot)))

    def array(self, table: Table, slot: int, code: str) -> tuple[Any, ...]:
        span = self.vector(table, slot, struct.calcsize(code))
        return struct.unpack(f"<{len(span)}{code}", self.copy(span))

    def table(self, at: int) -> Table:
        if (place := self.target(at)) in self.places:
            self.repeats += 1
            limits.GROWTH.check(self.repeats, "the number of tables that it uses again", len(self.places))
        self.places.add(place)
        return Table(self.data, place)

    def child(self, table: Table, slot: int) -> Table | None:
        return self.table(table.Pos + _field(table, slot)) if _field(table, slot) else None

    def needed(self, table: Table, slot: int, what: str) -> Table:
        if (child := self.child(table, slot)) is None:
            raise ModelError(f"the file is damaged: {what} is missing")
        return child

    def children(self, table: Table, slot: int) -> Iterator[Table]:
        return map(self.table, self.vector(table, slot, 4))

    def model(self) -> pb.ModelProto:
        session = self.table(0)
        if not (version := self.text(session, 0)).isdecimal() or int(version) < _OLDEST:
            raise ModelError(f"the file is damaged: the ORT format has no version {version[:20]!r}")
        refuse_newer("the ORT format's version", int(version), _NEWEST)
        table = self.needed(session, 1, "the model")
        model = pb.ModelProto(
            ir_version=_number(table, 0, numbers.Int64Flags),
            producer_name=self.text(table, 2),
            producer_version=self.text(table, 3),
            domain=self.text(table, 4),
            doc_string=self.text(table, 6),
        )
        if (model_version := _number(table, 5, numbers.Int64Flags)) != 2**63 - 1:  # which stands for none
            model.model_version = model_version
        for opset in self.children(table, 1):
            model.opset_import.add(domain=self.text(opset, 0), version=_number(opset, 1, numbers.Int64Flags))
        for entry in self.children(table, 9):
            model.metadata_props.add(key=self.text(entry, 0), value=self.text(entry, 1))
        self.graph(self.needed(table, 7, "the graph"), model.graph, 0)
        model.graph.doc_string = self.text(table, 8)
        return model

    def graph(self, table: Table, graph: pb.GraphProto, depth: int) -> None:
        limits.NESTING.check(depth, "the depth of nested bodies and functions")
        self.nodes += len(self.vector(table, 2, 4))
        limits.NODES.check(self.nodes, "the number of nodes")
        graph.SetInParent()
        for tensor in self.children(table, 0):
            self.tensor(tensor, graph.initializer.add())
        for entry in self.children(table, 7):
            sparse = graph.sparse_initializer.add(dims=self.array(entry, 2, "q"))
            self.tensor(self.needed(entry, 0, "a sparse tensor's values"), sparse.values)
            self.tensor(self.needed(entry, 1, "a sparse tensor's indices"), sparse.indices)
        for node in self.children(table, 2):
            self.node(node, graph.node.add(), depth)
        described = {self.text(info, 0): info for info in self.children(table, 1)}
        for slot, infos in ((5, graph.input), (6, graph.output)):
            for name in self.texts(table, slot):
                info = infos.add(name=name)
                if name in described and (type_ := self.child(described[name], 2)):
                    self.type(type_, info.type, 0)

    def node(self, table: Table, node: pb.NodeProto, depth: int) -> None:
        node.name, node.domain, node.op_type = self.text(table, 0), self.text(table, 2), self.text(table, 5)
        node.input.extend(self.texts(table, 8))
        node.output.extend(self.texts(table, 9))
        for attribute in self.children(table, 10):
            self.attribute(attribute, node.attribute.add(name=self.text(attribute, 0)), depth)

    def attribute(self, table: Table, attribute: pb.AttributeProto, depth: int) -> None:
        match kind := _number(table, 2):
            case attribute.FLOAT:
                attribute.f = _number(table, 3, numbers.Float32Flags)
            case attribute.INT:
                attribute.i = _number(table, 4, numbers.Int64Flags)
            case attribute.STRING:
                attribute.s = self.copy(self.vector(table, 5, 1))
            case attribute.TENSOR:
                self.tensor(self.needed(table, 6, "an attribute's tensor"), attribute.t)
            case attribute.GRAPH:
                self.graph(self.needed(table, 7, "an attribute's graph"), attribute.g, depth + 1)
            case attribute.FLOATS:
                attribute.floats.extend(self.array(table, 8, "f"))
            case attribute.INTS:
                attribute.ints.extend(self.array(table, 9, "q"))
            case attribute.STRINGS:
                attribute.strings.extend(self.strings(table, 10))
            case attribute.TENSORS:
                for tensor in self.children(table, 11):
                    self.tensor(tensor, attribute.tensors.add())
            case _:
                raise UnsupportedError(f"the attribute {attribute.name!r} is of kind {kind}, which is not supported")
        attribute.type = kind

    def tensor(self, table: Table, tensor: pb.TensorProto) -> None:
        tensor.name, tensor.data_type = self.text(table, 0), _number(table, 3)
        tensor.dims.extend(self.array(table, 2, "q"))
        tensor.string_data.extend(self.strings(table, 5))
        if _number(table, 6, numbers.Int64Flags, -1) >= 0:
            raise UnsupportedError(f"tensor {tensor.name!r} lies in another file, as only a training checkpoint's may")
        if len(span := self.vector(table, 4, 1)) < proto.WORTH_MAPPING:
            tensor.raw_data = self.copy(span)
        else:
            proto.refer(tensor, self.location, span.start, len(span))

    def type(self, table: Table, type_: pb.TypeProto, depth: int) -> None:
        limits.NESTING.check(depth, "the depth of nested types")
        kind = _number(table, 1, numbers.Uint8Flags)
        if (value := self.child(table, 2)) is None:
            return
        if kind == 1:
            type_.tensor_type.elem_type = _number(value, 0)
            if shape := self.child(value, 1):
                self.shape(shape, type_.tensor_type.shape)
        elif kind == 2:
            self.type(self.needed(value, 0, "the type of a sequence"), type_.sequence_type.elem_type, depth + 1)
        elif kind == 3:
            type_.map_type.key_type = _number(value, 0)
            self.type(self.needed(value, 1, "the type of a map"), type_.map_type.value_type, depth + 1)
        else:
            raise UnsupportedError(f"there is no type of kind {kind}")

    def shape(self, table: Table, shape: pb.TensorShapeProto) -> None:
        shape.SetInParent()
        for entry in self.children(table, 0):
            dim, size = shape.dim.add(denotation=self.text(entry, 1)), self.child(entry, 0)
            kind = size and _number(size, 0, numbers.Int8Flags)
            if size and kind == 1:
                dim.dim_value = _number(size, 1, numbers.Int64Flags)
            elif size and kind == 2:
                dim.dim_param = self.text(size, 2)
