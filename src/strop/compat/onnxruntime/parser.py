"""Reads an ONNX file's declarations. Only a cache miss imports this."""

from strop.compat.onnxruntime.declared import Declared, ModelMetadata, NodeArg, Shape
from strop.errors import ModelError
from strop.files.model_file import ModelFile
from strop.formats.identify import identify
from strop.formats.onnx.proto import parse, pb, readable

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
        has_side_files=any(entry.key == "location" for tensor in tensors for entry in tensor.external_data),
    )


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
