"""A graph of TFLite's operators as a FlatBuffer. Circle numbers all of them alike."""

import itertools
from collections.abc import Hashable, Mapping
from importlib import import_module
from typing import Any, BinaryIO

import flatbuffers
import numpy as np

from strop.formats.common.write import storage
from strop.formats.common.write.emitter import ABSENT, native
from strop.formats.tflite.write.emitter import RESOURCE
from strop.ir.graph import Graph, Node, Value
from strop.ir.types import U8, Array

_ALIGNMENT = 16
_PLACEHOLDER_CODE = 127  # in the old one-byte field
_LOWEST_VERSIONS = {"BROADCAST_TO": 2}
# Where a table of options is not named after its operator.
_OPTIONS = {
    **dict.fromkeys(("AVERAGE_POOL_2D", "MAX_POOL_2D"), "Pool2D"),
    **dict.fromkeys(("MEAN", "SUM", "REDUCE_PROD", "REDUCE_MAX", "REDUCE_MIN"), "Reducer"),
    **dict.fromkeys(("MAXIMUM", "MINIMUM"), "MaximumMinimum"),
    **dict.fromkeys(("RANDOM_STANDARD_NORMAL", "RANDOM_UNIFORM"), "Random"),
}


def _schema(name: str, suffix: str = "") -> Any:
    return getattr(import_module(f"circle_schema.v0_10.circle.{name}"), name + suffix)


def _table(kind: str, /, **fields: Any) -> Any:
    table = _schema(kind, "T")()
    assert fields.keys() <= vars(table).keys(), f"{kind} lacks one of {list(fields)}"
    vars(table).update(fields)
    return table


def type_number(x: Value) -> int | None:
    """Those that the two formats number differently are left out."""
    number = getattr(_schema("TensorType"), "RESOURCE" if x.type is RESOURCE else x.dtype.name.upper(), -1)
    return number if number >= 0 else None


def _bits(array: Array) -> int:
    return 4 if array.dtype.name == "int4" else 8 * array.itemsize


def _encoded(text: str) -> bytes:
    return text.encode(errors="replace")


class _Buffer:
    """Stands in for the schema's table, which neither aligns its data nor can leave it unread until it is packed."""

    def __init__(self, array: Array) -> None:
        self.array, self.size, self.offset = array, storage.byte_count(array, _bits(array)), 0

    def Pack(self, builder: flatbuffers.Builder) -> Any:
        if self.offset:
            return _table("Buffer", offset=self.offset, size=self.size).Pack(builder)
        builder.Prep(_ALIGNMENT, self.size)
        data = np.frombuffer(b"".join(storage.pieces(self.array, _bits(self.array))), U8)
        return _table("Buffer", data=data if self.size else None).Pack(builder)


class _Tables:
    def __init__(self) -> None:
        self.subgraphs: list[Any] = []
        self.buffers = [_Buffer(np.empty(0, U8))]
        self.codes: dict[str, int] = {}
        self._buffer_numbers: dict[Hashable, int] = {}
        tags = {name: tag for name, tag in vars(_schema("BuiltinOptions")).items() if isinstance(tag, int)}
        self._options = {name.lower(): (name, tag) for name, tag in tags.items()}

    def buffer(self, array: Array) -> int:
        if (key := storage.identity(array)) not in self._buffer_numbers:
            self._buffer_numbers[key] = len(self.buffers)
            self.buffers.append(_Buffer(array))
        return self._buffer_numbers[key]

    def subgraph(self, graph: Graph) -> int:
        number = len(self.subgraphs)
        self.subgraphs.append(table := _table("SubGraph", name=f"subgraph {number}" if number else "main"))
        used = (value for node in graph.nodes for value in (*node.inputs, *node.outputs) if value is not ABSENT)
        values = list(dict.fromkeys([*graph.parameters, *used]))
        numbers = {value: i for i, value in enumerate(values)} | {ABSENT: -1}
        ends = {*graph.parameters, *graph.results}
        taken = {"", *(value.name for value in ends)}
        table.tensors = []
        for i, value in enumerate(values):
            name = value.name
            while name in taken and value not in ends:
                name = f"{name or native(value.node).code.lower() or 'constant'}_{i}"
            taken.add(name)
            table.tensors.append(self._tensor(value, name))
        table.inputs, table.outputs = ([numbers[x] for x in side] for side in (graph.parameters, graph.results))
        table.operators = [self._operator(node, numbers) for node in graph.nodes]
        return number

    def _tensor(self, x: Value, name: str) -> Any:
        signature = [size if isinstance(size, int) else -1 for size in x.shape]
        table = _table("Tensor", name=_encoded(name), type=type_number(x), shape=[*map(abs, signature)], hasRank=True)
        table.shapeSignature = signature if -1 in signature else None
        table.buffer = 0 if x.data is None else self.buffer(x.data)
        if q := x.quantization:
            parameters = {"scale": q.scale.ravel().tolist(), "zeroPoint": q.zero_point.ravel().tolist()}
            table.quantization = _table("QuantizationParameters", **parameters, quantizedDimension=q.axis or 0)
        return table

    def _operator(self, node: Node, numbers: Mapping[Value, int]) -> Any:
        op = native(node)
        table = _table("Operator", opcodeIndex=self.codes.setdefault(op.code, len(self.codes)))
        table.inputs, table.outputs = ([numbers[x] for x in side] for side in (node.inputs, node.outputs))
        found = self._options.get(f"{_OPTIONS.get(op.code, op.code)}Options".replace("_", "").lower())
        if found and op.code not in ("RESHAPE", "CAST"):  # their tables would contradict the tensors
            fields = {key: self.subgraph(x) if isinstance(x, Graph) else x for key, x in op.options.items()}
            table.builtinOptions, table.builtinOptionsType = _table(found[0], **fields), found[1]
        return table


def _operator_code(name: str) -> Any:
    code = getattr(_schema("BuiltinOperator"), name)
    fields = {"builtinCode": code, "deprecatedBuiltinCode": min(code, _PLACEHOLDER_CODE)}
    return _table("OperatorCode", **fields, version=_LOWEST_VERSIONS.get(name, 1))


def _signature(main: Any) -> Any:
    inputs, outputs = (
        [_table("TensorMap", name=main.tensors[i].name, tensorIndex=i) for i in side]
        for side in (main.inputs, main.outputs)
    )
    return _table("SignatureDef", inputs=inputs, outputs=outputs, signatureKey="serving_default")


def serialize(graph: Graph, metadata: Mapping[str, str], file: BinaryIO, identifier: bytes) -> None:
    tables, rest = _Tables(), dict(metadata)
    tables.subgraph(graph)
    model = _table("Model", version=3, subgraphs=tables.subgraphs, buffers=tables.buffers)
    model.description = _encoded(rest.pop("description", ""))
    model.signatureDefs = [_signature(tables.subgraphs[0])] if rest.pop("signatures", "") else None
    model.operatorCodes = list(map(_operator_code, tables.codes))
    large = sum(x.size for x in tables.buffers) > storage.MOST_INLINE
    outside = [x for x in tables.buffers if large and x.size >= storage.LEAST_OUTSIDE]
    model.metadata = [
        _table("Metadata", name=_encoded(key), buffer=tables.buffer(np.frombuffer(_encoded(text), U8)))
        for key, text in rest.items()
    ]

    def packed(start: int) -> Any:
        """With the weights that lie outside following from `start`."""
        offsets = itertools.accumulate((x.size + -x.size % _ALIGNMENT for x in outside), initial=start)
        for buffer, offset in zip(outside, offsets, strict=False):
            buffer.offset = offset
        builder = flatbuffers.Builder(min(sum(x.size for x in tables.buffers if not x.offset) + 2**20, 2**31 - 1))
        builder.Finish(model.Pack(builder), identifier)
        return memoryview(builder.Bytes)[builder.Head() :]

    head = packed(_ALIGNMENT)
    file.write(packed(len(head) + -len(head) % _ALIGNMENT) if outside else head)
    for buffer in outside:
        offset = storage.append(file, buffer.array, _bits(buffer.array), _ALIGNMENT)
        assert offset == buffer.offset
