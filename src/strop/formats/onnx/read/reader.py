"""A model's inputs, outputs and metadata."""

from __future__ import annotations

from importlib import import_module

from strop.builder import GraphBuilder
from strop.builder.cases import NeedsInputs
from strop.errors import ModelError, UnsupportedError
from strop.files.model_file import ModelFile
from strop.formats.common.registry import refuse_signature
from strop.formats.onnx.ort import parse
from strop.formats.onnx.proto import pb, readable
from strop.formats.onnx.read import blocked
from strop.formats.onnx.read.containers import Boxed, Item, Kind, as_value
from strop.formats.onnx.read.known import NEWEST_OPSETS
from strop.formats.onnx.read.scope import Scope
from strop.formats.onnx.read.survey import Survey, opsets_of
from strop.formats.onnx.tensors import to_array
from strop.ir.spec import Spec
from strop.ir.types import F32, OBJECT

import_module("strop.formats.onnx.read.operators")
import_module("strop.ops.tokens")

_NO_NAME = ("", "none", "-1", "unk", "unknown", "dynamic")  # what tools write for sizes that need not be equal


def read(file: ModelFile, b: GraphBuilder, signature: str | None = None) -> None:
    refuse_signature(signature, "ONNX")
    model = parse(file.data)
    graph = model.graph
    functions = {(function.domain, function.name, function.overload): function for function in model.functions}
    # The oldest files import no opset, and mean the first. In others, one that is left out is the newest, as in ONNX
    # Runtime.
    opsets = NEWEST_OPSETS | opsets_of(model) if model.opset_import else {"": 1}
    has_weights = any(len(tensor.dims) > 1 for tensor in graph.initializer)
    is_from_pytorch, survey = model.producer_name == "pytorch", Survey(functions)
    scope = Scope(b, file, functions, opsets, constants_are_weights=not has_weights, is_from_pytorch=is_from_pytorch)
    b.budget.expect(survey.count(graph.node, scope.opsets) + len(graph.input) + len(graph.output))
    if survey.missing:
        raise UnsupportedError(f"it needs operators that strop does not have: {', '.join(sorted(survey.missing))}")
    blocked.prepare(graph, lambda tensor: to_array(b, tensor, file))
    b.metadata.update(_metadata(model))
    constants = {tensor.name for tensor in (*graph.initializer, *(s.values for s in graph.sparse_initializer))}
    # An input with an initializer is a constant, unless `shapes` names it.
    inputs = [x for x in graph.input if x.name not in constants or b.given_rank(readable(x.name)) is not None]
    taken = {x.name for x in inputs}
    b.overridable = tuple(_declared(x) for x in graph.input if x.name not in taken)
    try:
        _require_ranks(b, [_declared(info) for info in inputs])
        results = scope.run(graph, {info.name: _input(b, info) for info in inputs})
    except NeedsInputs as error:
        error.outputs = tuple({info.name: _declared(info) for info in graph.output}.values())
        raise
    for name, result in dict(zip((readable(info.name) for info in graph.output), results, strict=True)).items():
        with b.at(f"output {name!r}"):
            b.output(name, as_value(b, result))


def _metadata(model: pb.ModelProto) -> dict[str, str]:
    described = {
        "producer_name": model.producer_name,
        "producer_version": model.producer_version,
        "graph_name": model.graph.name,
        "doc_string": model.doc_string,
        "graph_doc_string": model.graph.doc_string,
        "domain": model.domain,
        "model_version": str(model.model_version or ""),
    }
    given = {key: value for key, value in described.items() if value} | {p.key: p.value for p in model.metadata_props}
    return {readable(key): readable(value) for key, value in given.items()}


def _size(dim: pb.TensorShapeProto.Dimension) -> int | str:
    if dim.HasField("dim_value") and dim.dim_value >= 0:
        return dim.dim_value
    return "?" if dim.dim_param.lower() in _NO_NAME else readable(dim.dim_param)


def _declared(info: pb.ValueInfoProto) -> Spec:
    name, kind = readable(info.name), Kind.declared(info.type)
    if not kind.is_tensor:
        return Spec(name, OBJECT, ())
    sizes = tuple(map(_size, info.type.tensor_type.shape.dim))
    return Spec(name, F32 if kind.dtype is None else kind.dtype, None if kind.rank is None else sizes)


def _require_ranks(b: GraphBuilder, inputs: list[Spec]) -> None:
    if unranked := [spec.name for spec in inputs if spec.shape is None and b.given_rank(spec.name) is None]:
        message = f"input {unranked[0]!r} declares no rank, so give its shape with `shapes`, or open it with a Session"
        error = NeedsInputs(message)
        error.inputs, error.metadata, error.overridable = tuple(inputs), b.metadata, b.overridable
        raise error


def _input(b: GraphBuilder, info: pb.ValueInfoProto) -> Item:
    name, kind = readable(info.name), Kind.declared(info.type)
    if not kind.is_tensor:
        return Boxed(b.input(name, (), OBJECT), kind)
    if kind.dtype is None:
        raise ModelError(f"input {name!r} declares no type")
    return b.input(name, _declared(info).shape or ["?"] * (b.given_rank(name) or 0), kind.dtype)
