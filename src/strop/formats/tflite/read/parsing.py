"""From the FlatBuffer to the records of `model`. Everything that a damaged file can upset is read here."""

from __future__ import annotations

import struct
from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property
from typing import Any, TypeVar

import numpy as np
from flatbuffers.number_types import Int8Flags, Int32Flags, Uint32Flags, Uint64Flags
from flatbuffers.table import Table

from strop.builder import GraphBuilder
from strop.errors import ModelError, UnsupportedError
from strop.files import limits
from strop.files.model_file import ModelFile
from strop.formats.tflite import schema
from strop.formats.tflite.read.model import (
    Affine,
    Blockwise,
    Level,
    Model,
    Operator,
    Signature,
    Sparsity,
    Subgraph,
    Tensor,
)
from strop.ir.types import I64, U8, Array

T = TypeVar("T")

_BYTES_PER_NUMBER = 32  # in a Python list


def parse(file: ModelFile, b: GraphBuilder) -> Model:
    try:
        return _Parser(file, b).model()
    except (struct.error, IndexError, TypeError, ValueError) as error:  # the runtime's ways to refuse an offset
        raise ModelError(f"the file is damaged or cut short ({error})") from None


def _vector(array: Array | int) -> Array:
    """The generated accessors give 0 for a missing vector."""
    return np.empty(0, I64) if isinstance(array, int) else array


def _pick(items: Sequence[T], index: int, what: str) -> T:
    if not 0 <= index < len(items):
        raise ModelError(f"the file is damaged: it has no {what} {index}")
    return items[index]


def _slot(table: Table, slot: int, flags: Any) -> int:
    """A number that the generated schema lacks, or has another meaning for."""
    return int(table.GetSlot(4 + 2 * slot, 0, flags))


def _has(table: Table, slot: int) -> bool:
    return bool(table.Offset(4 + 2 * slot))


def _bytes_in_slot(table: Table, slot: int) -> bytes | None:
    return bytes(table.String(table.Offset(4 + 2 * slot) + table.Pos)) if _has(table, slot) else None


def _block_size(details: Table, name: str) -> int:
    if not _has(details, 3):
        return _slot(details, 2, Int32Flags)
    limits.RANK.check((block := details.GetVectorAsNumpy(Int32Flags, details.Offset(10))).size, "the rank of a block")
    *outer, size = block.tolist() or [_slot(details, 2, Int32Flags)]
    if any(length != 1 for length in outer):
        raise UnsupportedError(f"tensor {name!r} is quantized in blocks of {[*outer, size]}, which is not supported")
    return int(size)


def _tables_in_slot(table: Table, slot: int) -> list[Table]:
    field = table.Offset(4 + 2 * slot)
    count = table.VectorLen(field) if field else 0
    return [Table(table.Bytes, table.Indirect(table.Vector(field) + 4 * i)) for i in range(count)]


def _span(data: memoryview, offset: int, size: int) -> Array:
    if offset + size > len(data):
        raise ModelError(f"the file is cut short: it needs {offset + size} bytes, and has {len(data)}")
    return np.frombuffer(data, U8, size, offset)


class _Parser:
    """Any number of offsets may lead to one table, vector or string, so whatever is copied is paid for."""

    def __init__(self, file: ModelFile, b: GraphBuilder) -> None:
        self.file, self.b = file, b
        self.places: set[int] = set()  # of the tables that were listed
        self.repeats = self.nodes = 0
        self.dialect = schema.DIALECTS[bytes(file.data[4:8])]
        self.root = schema.generated("Model").GetRootAs(file.data)
        self.buffers = [self.buffer(x) for x in self.children(self.root, "Buffers")]
        self.codes = [self.code(x) for x in self.children(self.root, "OperatorCodes")]

    def children(self, table: Any, field: str) -> list[Any]:
        limits.NODES.check(count := getattr(table, f"{field}Length")(), f"the number of {field.lower()}")
        found = []
        for child in map(getattr(table, field), range(count)):
            if child._tab.Pos in self.places:
                self.repeats += 1
                limits.GROWTH.check(self.repeats, "the number of tables that it uses again", len(self.places))
            self.places.add(child._tab.Pos)
            found.append(child)
        return found

    def text(self, raw: bytes | None) -> str:
        return self.copied(raw or b"").decode(errors="replace")

    def copied(self, data: bytes | Array) -> bytes:
        self.b.afford(len(data), "its names and options")
        return bytes(data)

    def numbers(self, vector: Array | int) -> list[int]:
        self.b.afford(_BYTES_PER_NUMBER * (array := _vector(vector)).size, "its shapes and indices")
        return list(array.tolist())

    def fields(self, union: str, tag: int, table: Any) -> dict[str, Any]:
        found = schema.union_fields(union, tag, table)
        self.b.afford(8 * sum(len(x) for x in found.values() if isinstance(x, bytes | np.ndarray)), "its options")
        return found

    def model(self) -> Model:
        subgraphs = [self.subgraph(x) for x in self.children(self.root, "Subgraphs")]
        if not subgraphs:
            raise ModelError("the file holds no graph")
        signatures = {}
        for entry in self.children(self.root, "SignatureDefs"):
            graph = _pick(subgraphs, entry.SubgraphIndex(), "subgraph")
            inputs, outputs = (
                {
                    self.text(x.Name()): _pick(graph.tensors, x.TensorIndex(), "tensor")
                    for x in self.children(entry, side)
                }
                for side in ("Inputs", "Outputs")
            )
            signatures[self.text(entry.SignatureKey())] = Signature(graph, inputs, outputs)
        metadata = {
            self.text(x.Name()): self.copied(_pick(self.buffers, x.Buffer(), "buffer"))
            for x in self.children(self.root, "Metadata")
        }
        return Model(subgraphs, signatures, self.text(self.root.Description()), metadata)

    def buffer(self, table: Any) -> Array:
        if table.Offset() > 1:  # it lies after the FlatBuffer, which cannot pass 2 GB
            return _span(self.file.data, table.Offset(), table.Size())
        return _vector(table.DataAsNumpy()).view(U8)

    def external_buffer(self, number: int) -> Array:
        """A part of the file that the buffer's group names."""
        buffers, groups = self.external
        if (table := buffers.get(number)) is None:
            raise ModelError(f"the file is damaged: it has no external buffer {number}")
        group = _pick(groups, _slot(table, 1, Uint32Flags), "buffer group")
        if (packing := self.text(_bytes_in_slot(table, 4))) not in ("", "unpacked"):
            raise UnsupportedError(f"external weights packed as {packing!r} are not supported")
        data = self.file.side(self.text(_bytes_in_slot(group, 0)))
        return _span(data, _slot(table, 2, Uint64Flags), _slot(table, 3, Uint64Flags))

    @cached_property
    def external(self) -> tuple[dict[int, Table], list[Table]]:
        """The external buffers by number, and their groups."""
        buffers, groups = (_tables_in_slot(self.root._tab, slot) for slot in (9, 8))
        return {_slot(table, 0, Uint32Flags): table for table in buffers}, groups

    def code(self, table: Any) -> tuple[str, bool, int]:
        narrow, wide = table.DeprecatedBuiltinCode(), table.BuiltinCode()
        code = narrow if self.dialect.signed_codes and narrow < 0 else max(narrow, wide)
        name = schema.names("BuiltinOperator").get(code) if code >= 0 or self.dialect.signed_codes else None
        if name == "CUSTOM":
            return self.text(table.CustomCode()), True, table.Version()
        return name or f"operator code {code}", False, table.Version()

    def subgraph(self, table: Any) -> Subgraph:
        if self.dialect.subgraph_slot_5 == "DataFormat" and _slot(table._tab, 5, Int8Flags):
            raise UnsupportedError("the CHANNELS_FIRST data format is not supported")
        self.nodes += table.OperatorsLength()
        limits.NODES.check(self.nodes, "the number of nodes")
        tensors = [self.tensor(x) for x in self.children(table, "Tensors")]

        def listed(indices: Array | int) -> list[Tensor]:
            return [_pick(tensors, i, "tensor") for i in self.numbers(indices)]

        def operator(x: Any) -> Operator:
            member = "BuiltinOptions", x.BuiltinOptionsType(), x.BuiltinOptions()
            if x.BuiltinOptions2Type():
                member = "BuiltinOptions2", x.BuiltinOptions2Type(), x.BuiltinOptions2()
            options = self.fields(*member)
            if "weightsFormat" in options and _has(x.BuiltinOptions(), 5):
                raise UnsupportedError("FULLY_CONNECTED with a quant_spec is not supported")
            custom = _vector(x.CustomOptionsAsNumpy())
            if x.LargeCustomOptionsOffset() > 1:
                custom = _span(self.file.data, x.LargeCustomOptionsOffset(), x.LargeCustomOptionsSize())
            return Operator(
                *_pick(self.codes, x.OpcodeIndex(), "operator code"),
                [None if i == -1 else _pick(tensors, i, "tensor") for i in self.numbers(x.InputsAsNumpy())],
                listed(x.OutputsAsNumpy()),
                listed(x.IntermediatesAsNumpy()),
                defaultdict(int, options),
                self.copied(custom),
                schema.unknown_fields(*member),
            )

        operators = [operator(x) for x in self.children(table, "Operators")]
        return Subgraph(tensors, listed(table.InputsAsNumpy()), listed(table.OutputsAsNumpy()), operators)

    def tensor(self, table: Any) -> Tensor:
        name, code = self.text(table.Name()), table.Type()
        type_ = self.dialect.tensor_types.get(code) or schema.names("TensorType").get(code, f"type {code}")
        shape, signature = (tuple(self.numbers(x)) for x in (table.ShapeAsNumpy(), table.ShapeSignatureAsNumpy()))
        data = _pick(self.buffers, table.Buffer(), "buffer") if table.Buffer() else None
        if self.dialect.tensor_slot_10 == "CompressionType":
            if _slot(table._tab, 10, Int8Flags):
                raise UnsupportedError(f"tensor {name!r} has HUFFMAN compression, which is not supported")
        elif external := _slot(table._tab, 10, Uint32Flags):
            data = self.external_buffer(external)
        quantization, sparsity = table.Quantization(), table.Sparsity()
        return Tensor(
            name,
            type_,
            shape,
            signature or shape or (() if table.HasRank() else None),
            data if data is not None and data.size else None,
            quantization and self.quantization(quantization, name),
            sparsity and self.sparsity(sparsity),
            table.IsVariable(),
        )

    def quantization(self, table: Any, name: str) -> Affine | Blockwise | None:
        if tag := table.DetailsType():
            kind = self.dialect.quantization_details.get(tag, f"quantization of kind {tag}")
            details = table.Details()
            if kind != "BlockwiseQuantization" or details is None:
                raise UnsupportedError(f"tensor {name!r} has {kind}, which is not supported")
            return Blockwise(_slot(details, 0, Int32Flags), _slot(details, 1, Int32Flags), _block_size(details, name))
        scale = _vector(table.ScaleAsNumpy())
        self.b.afford(4 * scale.nbytes, "its scales")
        return Affine(scale, _vector(table.ZeroPointAsNumpy()), table.QuantizedDimension()) if scale.any() else None

    def sparsity(self, table: Any) -> Sparsity:
        def vector(tag: int, member: Any) -> Array:
            values = self.fields("SparseIndexVector", tag, member).get("values")
            return np.asarray([] if values is None else values, I64)

        def level(x: Any) -> Level:
            if not x.Format():
                return Level(x.DenseSize())
            return Level(
                0, vector(x.ArraySegmentsType(), x.ArraySegments()), vector(x.ArrayIndicesType(), x.ArrayIndices())
            )

        order, blocked = (self.numbers(x) for x in (table.TraversalOrderAsNumpy(), table.BlockMapAsNumpy()))
        return Sparsity(order, blocked, [level(x) for x in self.children(table, "DimMetadata")])
