"""A graph of ONNX's operators as protobuf messages."""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, BinaryIO

from strop.formats.common.write import storage
from strop.formats.common.write.emitter import ABSENT, native
from strop.formats.onnx.proto import pb
from strop.formats.onnx.tensors import bit_width, type_number
from strop.ir.graph import Graph, Node, Value
from strop.ir.types import OBJECT, Array

_OPSET = 19
# The types, operators and attributes that need a later one.
_LATER = {
    "Gelu": 20,
    **dict.fromkeys(("int16", "uint16", "int4", "uint4", "block_size"), 21),
    "float4_e2m1fn": 23,
    "float8_e8m0fnu": 24,
    **dict.fromkeys(("int2", "uint2"), 25),
    "BitCast": 26,
}
_IR_VERSIONS = {19: 9, 20: 9, 21: 10, 23: 11, 24: 12, 25: 13, 26: 13}
_MODEL_FIELDS = ("producer_name", "producer_version", "doc_string", "domain")
_ALIGNMENT = 4096  # so that runtimes can map the weights


def _text(text: str) -> str:
    """Protobuf takes only valid Unicode."""
    return text.encode(errors="replace").decode()


def _constants(graph: Graph) -> Iterable[tuple[Array, list[Value]]]:
    """Each distinct array, and the values that have it. A subgraph keeps its own, where runtimes look for weights."""
    found: dict[Hashable, tuple[Array, list[Value]]] = {}
    for value in (x for node in graph.nodes for x in node.inputs):
        if value.data is not None and value is not ABSENT:
            found.setdefault(storage.identity(value.data), (value.data, []))[1].append(value)
    return found.values()


class Serializer:
    def __init__(self, graph: Graph, outputs: Sequence[str], data_name: str, create: Callable[[str], BinaryIO]) -> None:
        self._graph, self._data_name = graph, data_name
        self._names = {ABSENT: ""} | {value: _text(value.name) for value in graph.parameters}
        self._names.update(zip(graph.results, map(_text, outputs), strict=True))
        self._taken = set(self._names.values())
        self._model = pb.ModelProto()
        self._opset = _OPSET
        self._domains: set[str] = set()
        graphs = [graph, *(inner for node in graph.walk() for inner in node.op.graphs.values())]
        arrays = [array for inner in graphs for array, _ in _constants(inner)]
        size = sum(storage.byte_count(x, bit_width(x.dtype)) for x in arrays)
        self._data = create(data_name) if size > storage.MOST_INLINE else None

    def model(self, metadata: Mapping[str, str]) -> pb.ModelProto:
        model, rest = self._model, {_text(key): _text(value) for key, value in metadata.items()}
        self._fill(model.graph, self._graph, self._graph.parameters)
        model.graph.name = rest.pop("graph_name", "") or "main"
        model.graph.doc_string = rest.pop("graph_doc_string", "")
        for field in _MODEL_FIELDS:
            setattr(model, field, rest.pop(field, ""))
        for key, value in rest.items():
            if key == "model_version" and value.isascii() and value.isdecimal() and 0 < int(value) < 2**63:
                model.model_version = int(value)
            if key != "model_version" or str(model.model_version or "") != value:
                model.metadata_props.add(key=key, value=value)
        model.opset_import.add(domain="", version=self._opset)
        for domain in sorted(self._domains - {""}):
            model.opset_import.add(domain=domain, version=1)
        model.ir_version = _IR_VERSIONS[self._opset]
        return model

    def _unique(self, stem: str) -> str:
        name = _text(stem)
        while name in self._taken:
            name += f"_{len(self._taken)}"
        self._taken.add(name)
        return name

    def _name(self, value: Value) -> str:
        self._opset = max(self._opset, _LATER.get(value.dtype.name, 0))
        if value not in self._names:
            self._names[value] = self._unique(value.name or native(value.node).code or "value")
        return self._names[value]

    def _store(self, tensor: pb.TensorProto, array: Array) -> None:
        tensor.data_type, bits = type_number(array.dtype), bit_width(array.dtype)
        tensor.dims.extend(array.shape)
        if array.dtype == OBJECT:
            tensor.string_data.extend(text.encode(errors="surrogateescape") for text in array.flat)
        elif self._data and (length := storage.byte_count(array, bits)) >= storage.LEAST_OUTSIDE:
            offset = storage.append(self._data, array, bits, _ALIGNMENT)
            tensor.data_location = tensor.EXTERNAL
            for key, value in (("location", self._data_name), ("offset", offset), ("length", length)):
                tensor.external_data.add(key=key, value=str(value))
        else:
            tensor.raw_data = b"".join(storage.pieces(array, bits))

    def _fill(self, proto: pb.GraphProto, graph: Graph, inputs: Sequence[Value]) -> None:
        for array, holders in _constants(graph):
            name = self._unique(holders[0].name or "constant")
            self._names.update(dict.fromkeys(holders, name))
            self._store(proto.initializer.add(name=name), array)
        for node in graph.nodes:
            self._node(proto.node.add(), node)
        for infos, values in ((proto.input, inputs), (proto.output, graph.results)):
            for value in values:
                type_ = infos.add(name=self._name(value)).type.tensor_type
                type_.elem_type = type_number(value.dtype)
                type_.shape.SetInParent()
                for size in value.shape:
                    dim = type_.shape.dim.add()
                    if isinstance(size, int):
                        dim.dim_value = size
                    elif graph is self._graph:  # in a loop, one name would stand for several sizes
                        dim.dim_param = _text(str(size))

    def _node(self, proto: pb.NodeProto, node: Node) -> None:
        op = native(node)
        options = dict(op.options)
        names = list(map(self._name, node.inputs))
        own = len(names) - options.pop("captured", 0)
        proto.domain, _, proto.op_type = op.code.rpartition(".")
        self._domains.add(proto.domain)
        self._opset = max(self._opset, *(_LATER.get(word, 0) for word in (op.code, *options)))
        proto.input.extend(names[:own])
        proto.output.extend(map(self._name, node.outputs))
        proto.name = proto.output[0]
        for key, value in options.items():
            attribute = proto.attribute.add(name=key)
            if isinstance(value, Graph):
                count = len(value.parameters) - len(names[own:])
                self._names.update(zip(value.parameters[count:], names[own:], strict=True))
                attribute.type, attribute.g.name = attribute.GRAPH, self._unique(key)
                self._fill(attribute.g, value, value.parameters[:count])
            else:
                _set(attribute, value)


def _set(attribute: pb.AttributeProto, value: Any) -> None:
    if isinstance(value, str):
        attribute.type, attribute.s = attribute.STRING, value.encode()
    elif isinstance(value, float):
        attribute.type, attribute.f = attribute.FLOAT, value
    elif isinstance(value, list | tuple):
        attribute.type = attribute.INTS
        attribute.ints.extend(value)
    else:
        attribute.type, attribute.i = attribute.INT, value
