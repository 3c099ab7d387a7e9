"""Walks graphs, subgraphs and function bodies, and hands each node to what lowers it."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from typing import Any

from strop.builder import GraphBuilder
from strop.errors import ModelError, UnsupportedError
from strop.files.model_file import ModelFile
from strop.formats.common import custom
from strop.formats.common.registry import refuse_extra_inputs, refuse_unknown
from strop.formats.onnx.proto import pb, readable
from strop.formats.onnx.read import functions
from strop.formats.onnx.read.containers import Item, Kind, as_tensor
from strop.formats.onnx.read.registry import OPERATORS, Node, full_name
from strop.formats.onnx.read.survey import Key, custom_name, domain_of, in_order, key_of, opsets_of
from strop.formats.onnx.tensors import text, to_array, to_dense
from strop.ir.graph import Value, Weight
from strop.ir.records import record


@record
class Subgraph:
    """A graph attribute. Calling it adds its nodes, which may use every name around it."""

    graph: pb.GraphProto
    scope: Scope

    def __call__(self, *arguments: Item) -> list[Item]:
        names = [info.name for info in self.graph.input]
        if len(arguments) != len(names):
            raise ModelError(f"its subgraph takes {len(names)} inputs, got {len(arguments)}")
        inner = replace(self.scope, items=self.scope.items.new_child())
        with self.scope.b.nested():
            return inner.run(self.graph, dict(zip(names, arguments, strict=True)))

    @property
    def takes(self) -> list[Kind]:
        return [Kind.declared(info.type) for info in self.graph.input]

    @property
    def gives(self) -> list[Kind]:
        return [Kind.declared(info.type) for info in self.graph.output]


@dataclass(frozen=True)
class Scope:
    b: GraphBuilder
    file: ModelFile
    functions: Mapping[Key, pb.FunctionProto]
    opsets: Mapping[str, int]
    items: ChainMap[str, Item] = field(default_factory=ChainMap)
    attributes: Mapping[str, pb.AttributeProto] = field(default_factory=dict)  # of the function being expanded
    in_function: bool = False
    anonymous: bool = False  # within a schema's definition, whose nodes mean nothing to the user
    constants_are_weights: bool = False  # as Paddle writes them, in the place of initializers
    is_from_pytorch: bool = False

    def run(self, graph: pb.GraphProto, inputs: Mapping[str, Item]) -> list[Item]:
        for tensor in graph.initializer:
            self._define_weight(tensor.name, self.b.constant(to_array(self.b, tensor, self.file)))
        for sparse in graph.sparse_initializer:
            self._define_weight(sparse.values.name, self.b.constant(to_dense(self.b, sparse, self.file)))
        self.items.update(inputs)
        self._add(graph.node)
        return [self._item(info.name) for info in graph.output]

    def _gives_weight(self, node: pb.NodeProto, result: Value) -> bool:
        """PyTorch stores equal parameters once, as new norms have them, and names the others by an Identity."""
        if node.op_type == "Identity":
            return isinstance(result.origin, Weight) and self.is_from_pytorch and node.name[:9] == "Identity_"
        return node.op_type == "Constant" and self.constants_are_weights

    def _define_weight(self, name: str, constant: Value) -> None:
        self._define(name, self.b.as_weight(constant, readable(name)))

    def _define(self, name: str, item: Item) -> None:
        self.items[name] = (
            self.b.name(item, readable(name)) if isinstance(item, Value) and not self.in_function else item
        )

    def _item(self, name: str) -> Item:
        if name not in self.items:
            raise ModelError(f"nothing produces the tensor {name!r}")
        return self.items[name]

    def _add(self, nodes: Sequence[pb.NodeProto]) -> None:
        around = f"{self.b.source}, " if self.b.source else ""
        for index, node in in_order(nodes):
            title = f"{around}node {index}{f' {node.name!r}' if node.name else ''} ({node.op_type})"
            with nullcontext() if self.anonymous else self.b.at(title):
                results = self._lower(node, [self._item(name) if name else None for name in node.input])
                if any(node.output[len(results) :]):
                    raise UnsupportedError(f"it has {len(node.output)} outputs, but can give only {len(results)}")
                for name, result in zip(node.output, results, strict=False):
                    if name and isinstance(result, Value) and self._gives_weight(node, result):
                        self._define_weight(name, result)
                    elif name:
                        self._define(name, result)

    def _lower(self, node: pb.NodeProto, inputs: list[Item]) -> Sequence[Item]:
        domain, attributes = domain_of(node), self._resolved(node)
        version = self.opsets.get(domain, 1)
        if function := self.functions.get(key_of(node)):
            declared = {*function.attribute, *(attribute.name for attribute in function.attribute_proto)}
            refuse_unknown("attributes", functions.public_names(x for x in attributes if x.name not in declared))
            refuse_extra_inputs(_input_names(node, inputs), len(function.input))
            return self._call(function, attributes, inputs, anonymous=self.anonymous)
        operator = OPERATORS.get(full_name(domain, node.op_type))
        if operator is None and functions.is_defined(node.op_type, domain, version):
            inward, outward = (list(map(readable, names)) for names in (node.input, node.output))
            call = pb.NodeProto(op_type=node.op_type, input=inward, output=outward, attribute=attributes)
            return self._call(functions.definition(call, domain, version, inputs), attributes, inputs, anonymous=True)
        values = {readable(attribute.name): self._decoded(attribute) for attribute in attributes}
        if operator is not None:
            operator.check(functions.public_names(attributes), _input_names(node, inputs), version)
            return operator.apply(self.b, Node(self.b, node.op_type, version, values, node.input, node.output), inputs)
        if name := custom_name(node):
            tensors = [None if x is None else as_tensor(x, "an input") for x in inputs]
            return custom.call(self.b, name, tensors, values)
        raise UnsupportedError(f"strop does not have the operator {full_name(domain, node.op_type)}")

    def _call(
        self, function: pb.FunctionProto, attributes: list[pb.AttributeProto], inputs: list[Item], *, anonymous: bool
    ) -> list[Item]:
        given: dict[str, Item] = dict.fromkeys(function.input) | dict(zip(function.input, inputs, strict=False))
        body = replace(
            self,
            opsets={**self.opsets, **opsets_of(function)},
            items=ChainMap(given),
            attributes={attribute.name: attribute for attribute in (*function.attribute_proto, *attributes)},
            in_function=True,
            anonymous=anonymous,
            constants_are_weights=False,
        )
        with self.b.nested():
            body._add(function.node)
        return [body.items.get(name) if anonymous else body._item(name) for name in function.output]

    def _resolved(self, node: pb.NodeProto) -> list[pb.AttributeProto]:
        """The node's attributes, with those of the enclosing function in the place of references."""
        attributes = [attribute for attribute in node.attribute if not attribute.ref_attr_name]
        for reference in node.attribute:
            if reference.ref_attr_name in self.attributes:
                attributes.append(pb.AttributeProto())
                attributes[-1].CopyFrom(self.attributes[reference.ref_attr_name])
                attributes[-1].name = readable(reference.name)
        return attributes

    def _decoded(self, attribute: pb.AttributeProto) -> Any:
        # The field that is set tells the type: the oldest files state none.
        for descriptor, value in attribute.ListFields():
            match descriptor.name:
                case "f" | "i" | "tp":
                    return value
                case "floats" | "ints":
                    self.b.afford(8 * len(value), "an attribute")
                    return list(value)
                case "s":
                    return text(value)
                case "strings":
                    return [text(item) for item in value]
                case "t":
                    return to_array(self.b, value, self.file)
                case "tensors":
                    return [to_array(self.b, item, self.file) for item in value]
                case "sparse_tensor":
                    return to_dense(self.b, value, self.file)
                case "g":
                    return Subgraph(value, self)
        return {attribute.INT: 0, attribute.FLOAT: 0.0, attribute.STRING: ""}.get(attribute.type, [])


def _input_names(node: pb.NodeProto, inputs: Sequence[Item]) -> list[str | None]:
    return [None if item is None else readable(name) for name, item in zip(node.input, inputs, strict=True)]
