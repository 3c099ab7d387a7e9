"""A model's inputs, its nodes in order, and its outputs."""

from strop.builder import GraphBuilder
from strop.errors import ModelError, NoWeights, UnsupportedError
from strop.files.model_file import ModelFile
from strop.formats.common.made_up import NOTICE, made_up_weights
from strop.formats.common.registry import refuse_signature
from strop.formats.tengine.read.records import Bytes, Model, Node, Tensor, parse
from strop.formats.tengine.read.registry import NAMES, OPERATORS, Call
from strop.ir.graph import Value
from strop.ir.types import F16, F32, I8

_SOURCES = ("Const", "Input")


def read(file: ModelFile, b: GraphBuilder, signature: str | None = None) -> None:
    refuse_signature(signature, "Tengine")
    model = parse(Bytes(file.data, b.afford))
    if missing := {_type(node) for node in model.nodes} - {*OPERATORS, *_SOURCES}:
        raise UnsupportedError(f"it needs operators that strop does not have: {', '.join(sorted(missing))}")
    if any(tensor.is_left_out for tensor in model.tensors):
        if not file.may_make_up_weights:
            raise NoWeights("it is a benchmark file, without weights: only `strop inspect` and `strop bench` open it")
        b.metadata.update(NOTICE)
    b.metadata.update({"name": model.name} if model.name else {})

    convolutions = {node.inputs[0]: node for node in model.nodes if _type(node) == "Convolution" and node.inputs[1:]}
    fed = [index for index in model.inputs if model.tensors[index].buffer is None]
    values = {index: _input(b, model, model.tensors[index], convolutions.get(index)) for index in fed}

    def value(index: int) -> Value:
        if index not in values:
            values[index] = _constant(b, model.tensors[index], index)
        return values[index]

    for position, node in enumerate(model.nodes):
        if _type(node) not in _SOURCES:
            with b.at(f"node {position} {node.name!r} ({_type(node)})"):
                results = _lowered(b, model, node, [*map(value, node.inputs)])
                for index, result in zip(node.outputs, results, strict=True):
                    if index in values or model.tensors[index].buffer:
                        raise ModelError(f"its output {model.tensors[index].name!r} has a value already")
                    values[index] = b.name(_stored(b, result, model.tensors[index]), model.tensors[index].name)
    if not model.outputs:
        raise ModelError("it has no outputs")
    for index in model.outputs:
        b.output(model.tensors[index].name, value(index))


def _type(node: Node) -> str:
    return NAMES.get(node.type_code, f"operator {node.type_code}")


def _input(b: GraphBuilder, model: Model, tensor: Tensor, convolution: Node | None) -> Value:
    """One with no shape is an image of any size, with the channels that a convolution of it wants."""
    if min(tensor.shape, default=0) < -1:
        raise ModelError(f"input {tensor.name!r} cannot have the shape {list(tensor.shape)}")
    shape = list(tensor.shape) or [-1] * (b.given_rank(tensor.name) or 4)
    if not tensor.shape and len(shape) == 4 and convolution:
        groups = _call(model, convolution)["group"]
        shape[1:2] = [n * groups for n in model.tensors[convolution.inputs[1]].shape[1:2]] or [-1]
    return b.input(tensor.name, shape, tensor.dtype, quantization=tensor.quantization())


def _constant(b: GraphBuilder, tensor: Tensor, seed: int) -> Value:
    if tensor.buffer is None:
        raise ModelError(f"tensor {tensor.name!r} is used before anything gives it a value")
    if (array := tensor.array()) is None:
        array = made_up_weights(b, tensor.shape or [tensor.buffer[0] // tensor.dtype.itemsize], tensor.dtype, seed)
    return b.name(b.as_weight(b.constant(array, quantization=tensor.quantization()), tensor.name), tensor.name)


def _call(model: Model, node: Node) -> Call:
    return Call(model.file, node, OPERATORS[_type(node)].layout(node.parameters_length))


def _lowered(b: GraphBuilder, model: Model, node: Node, inputs: list[Value]) -> list[Value]:
    widened = [b.cast(x, F32) if x.dtype == F16 else x for x in inputs]
    operator = OPERATORS[_type(node)]
    operator.check(node.attributes, [model.tensors[index].name for index in node.inputs], node.version)
    results = operator.apply(b, _call(model, node), widened)
    if len(results) != len(node.outputs):
        raise ModelError(f"it gives {len(results)} outputs, but names {len(node.outputs)}")
    return results


def _stored(b: GraphBuilder, x: Value, tensor: Tensor) -> Value:
    """There are no nodes that quantize: a result takes the type of its tensor."""
    if (q := tensor.quantization()) is None:
        return b.cast(b.dequantize(x), tensor.dtype)
    if q.axis is not None:
        raise ModelError(f"its output {tensor.name!r} has {q.scale.size} scales, and can have only one")
    if tensor.dtype == I8 and x.quantization != q:
        x = b.clip(b.cast(b.dequantize(x), F32), float(q.dequantize(-127)))  # Tengine never gives −128
    return b.quantize(x, tensor.dtype, q)
