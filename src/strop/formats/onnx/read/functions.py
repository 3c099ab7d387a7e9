"""Operators that ONNX defines in terms of others. These are the only uses of the `onnx` package's schemas."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from strop.errors import ModelError
from strop.formats.common.registry import refuse_extra_inputs, refuse_unknown
from strop.formats.onnx.proto import pb, readable
from strop.formats.onnx.read.containers import Item, Kind
from strop.formats.onnx.read.registry import full_name
from strop.formats.onnx.tensors import type_number
from strop.ir.graph import Value


def public_names(attributes: Iterable[pb.AttributeProto]) -> list[str]:
    """ONNX leaves names that start with two underscores to tools, for notes of their own."""
    return [name for attribute in attributes if not (name := readable(attribute.name)).startswith("__")]


def _schema(op: str, domain: str, version: int) -> Any:
    from onnx import defs

    version = min(max(version, 0), defs.onnx_opset_version())
    schema: Any = defs.get_schema(op, version, domain) if defs.has(op, version, domain) else None
    return schema if schema and (schema.has_function or schema.has_context_dependent_function) else None


def is_defined(op: str, domain: str, version: int) -> bool:
    return _schema(op, domain, version) is not None


def standard_operators() -> dict[str, bool]:
    """Each operator of the newest opsets by its full name, and whether it has a definition."""
    from onnx import defs

    schemas: Sequence[Any] = defs.get_all_schemas()
    return {full_name(s.domain, s.name): is_defined(s.name, s.domain, s.since_version) for s in schemas}


def definition(node: pb.NodeProto, domain: str, version: int, inputs: Sequence[Item]) -> pb.FunctionProto:
    """The function for this node and these input types, with the schema's defaults for attributes."""
    from onnx.shape_inference import InferenceError

    schema = _schema(node.op_type, domain, version)
    refuse_unknown("attributes", public_names(x for x in node.attribute if x.name not in schema.attributes))
    refuse_extra_inputs([name or None for name in node.input], schema.max_input)
    if len(inputs) < schema.min_input or None in inputs[: schema.min_input]:
        raise ModelError(f"it takes from {schema.min_input} to {schema.max_input} inputs, got {list(node.input)}")
    for attribute in node.attribute:
        if attribute.name in schema.attributes and attribute.type != int(schema.attributes[attribute.name].type):
            raise ModelError(f"the attribute {attribute.name!r} must be {schema.attributes[attribute.name].type.name}")
    versions = schema.function_opset_versions or schema.context_dependent_function_opset_versions
    version = max((v for v in versions if v <= version), default=min(versions))
    if schema.has_function:
        body = schema.get_function_with_opset_version(version)
    else:
        types = [_type_of(item).SerializeToString() for item in inputs]
        try:
            body = schema.get_context_dependent_function_with_opset_version(version, node.SerializeToString(), types)
        except (InferenceError, RuntimeError, ValueError, IndexError) as error:  # what the C++ exceptions become
            raise ModelError(f"its inputs or attributes do not suit the operator's definition: {error}") from None
    if not body:
        raise ModelError("its inputs or attributes do not suit the operator's definition")
    function = pb.FunctionProto.FromString(body)
    function.attribute_proto.extend(a.default_value for a in schema.attributes.values() if a.default_value.type)
    return function


def _type_of(item: Item) -> pb.TypeProto:
    result, kind = pb.TypeProto(), Kind.of(item)
    if kind.dtype is not None:
        tensor = (result.sequence_type.elem_type if kind.sequence else result).tensor_type
        tensor.elem_type = type_number(kind.dtype)
        if isinstance(item, Value):
            tensor.shape.SetInParent()
            for size in item.shape:
                tensor.shape.dim.add(dim_value=size if isinstance(size, int) else None)
    return result
