"""What the stand-in needs of an ONNX file's protobuf. A warm start does not import this."""

from collections.abc import Iterator, Mapping

from strop.compat.onnxruntime.declared import Declared, ModelMetadata, NodeArg, Shape
from strop.compat.onnxruntime.values import OrtValue
from strop.errors import ModelError
from strop.files.model_file import ModelFile
from strop.formats.identify import identify
from strop.formats.onnx.ort import parse
from strop.formats.onnx.proto import pb, readable

_ORIGINAL = "the model without the initializers from the options"
_NO_VERSION = 2**63 - 1
_FIRST_WITH_OVERRIDES = 4  # earlier IR versions had to list every initializer as an input
_TYPE_NAMES = {number: name.lower() for name, number in pb.TensorProto.DataType.items()}


def declared(file: ModelFile) -> Declared:
    data = file.data
    if identify(data) != "onnx":
        raise ModelError("it is not an ONNX model; strop.Session opens it")
    model = parse(data)
    graph = model.graph
    tensors = [*graph.initializer, *(sparse.values for sparse in graph.sparse_initializer)]
    constants = {tensor.name for tensor in tensors}
    return Declared(
        inputs=[_node_arg(x) for x in graph.input if x.name not in constants],
        outputs=[_node_arg(x) for x in graph.output],
        initializers=[
            _node_arg(x) for x in graph.input if x.name in constants and model.ir_version >= _FIRST_WITH_OVERRIDES
        ],
        denotations={
            (readable(x.name), axis): dim.denotation.lower()
            for x in graph.input
            for axis, dim in enumerate(x.type.tensor_type.shape.dim)
            if dim.denotation
        },
        metadata=ModelMetadata(
            producer_name=readable(model.producer_name),
            graph_name=readable(graph.name),
            domain=readable(model.domain),
            description=readable(model.doc_string),
            graph_description=readable(graph.doc_string),
            version=model.model_version if model.HasField("model_version") else _NO_VERSION,
            custom_metadata_map={readable(entry.key): readable(entry.value) for entry in model.metadata_props},
        ),
        unused={readable(x.name) for x in graph.input} - set(map(readable, _names_used(graph))),
        has_side_files=any(entry.key == "location" for tensor in tensors for entry in tensor.external_data),
    )


def _names_used(graph: pb.GraphProto) -> Iterator[str]:
    yield from (x.name for x in graph.output)
    for node in graph.node:
        yield from node.input
        for attribute in node.attribute:
            for inner in (attribute.g, *attribute.graphs):
                yield from _names_used(inner)


def with_initializers(file: ModelFile, values: Mapping[str, OrtValue]) -> tuple[bytes, dict[str, bytes]]:
    """The model with these values as external data, which may pass protobuf's 2 GB, and that data by its file name."""
    model, side_files = parse(file.data, _ORIGINAL), {_ORIGINAL: bytes(file.data)}
    for tensor in model.graph.initializer:
        if (value := values.get(readable(tensor.name))) is None:
            continue
        if (value.element_type(), value.shape()) != (tensor.data_type, list(tensor.dims)):
            raise ModelError(f"the value given for the initializer {tensor.name!r} has another type or shape")
        location = f"initializer {len(side_files)} from the options"
        side_files[location] = value.numpy().tobytes()
        external = pb.TensorProto(name=tensor.name, dims=tensor.dims, data_type=tensor.data_type)
        external.data_location = pb.TensorProto.EXTERNAL
        external.external_data.add(key="location", value=location)
        tensor.CopyFrom(external)
    return model.SerializeToString(deterministic=True), side_files


def _node_arg(info: pb.ValueInfoProto) -> NodeArg:
    type_ = info.type.optional_type.elem_type if info.type.HasField("optional_type") else info.type
    shape: Shape = [
        dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else readable(dim.dim_param) or None
        for dim in type_.tensor_type.shape.dim
    ]
    return NodeArg(readable(info.name), _spelled(info.type), shape)


def _spelled(type_: pb.TypeProto) -> str:
    """Empty where the file leaves it out, as it may for an output."""
    match type_.WhichOneof("value"):
        case "sequence_type":
            return f"seq({_spelled(type_.sequence_type.elem_type)})"
        case "optional_type":
            return f"optional({_spelled(type_.optional_type.elem_type)})"
        case "map_type":
            return f"map({_TYPE_NAMES.get(type_.map_type.key_type)},{_spelled(type_.map_type.value_type)})"
        case "tensor_type" if type_.tensor_type.elem_type:
            return f"tensor({_TYPE_NAMES.get(type_.tensor_type.elem_type)})"
    return ""
