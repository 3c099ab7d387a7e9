"""Writes small TFLite models from expressions, with LiteRT's own schema."""

from dataclasses import dataclass, field

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as litert
from flatbuffers import flexbuffers

# Where a table of options is not named after its operator.
_OPTIONS = {
    "Pool2D": "AVERAGE_POOL_2D MAX_POOL_2D L2_POOL_2D",
    "Reducer": "MEAN SUM REDUCE_PROD REDUCE_MAX REDUCE_MIN REDUCE_ANY REDUCE_ALL",
    "L2Norm": "L2_NORMALIZATION",
    "SequenceRNN": "UNIDIRECTIONAL_SEQUENCE_RNN",
    "Conv3D": "CONV_3D_TRANSPOSE",
    "Random": "RANDOM_UNIFORM RANDOM_STANDARD_NORMAL MULTINOMIAL",
    "StableHLOComposite": "STABLEHLO_COMPOSITE",
}
_LOWEST_VERSIONS = {"BROADCAST_TO": 2}
_TYPES = {"object": "STRING"}


@dataclass(eq=False)
class Tensor:
    dtype: object = "float32"  # NumPy's, or the schema's name for it
    shape: tuple = ()
    array: np.ndarray | None = None
    fed: bool = False
    q: tuple | None = None  # scale, zero point, and perhaps the axis
    fields: dict = field(default_factory=dict)  # of the schema's table
    raw: bytes | None = None
    blocks: tuple | None = None  # a tensor of scales, and the size of a block
    producer: "Operator | None" = None


@dataclass(eq=False)
class Operator:
    name: str
    inputs: list
    outputs: list
    options: dict
    custom: bytes | None = None
    intermediates: tuple = ()


@dataclass(eq=False)
class Graph:
    """`effects` are operators that run first though nothing uses them. Inputs default to the fed tensors."""

    outputs: list
    inputs: list | None = None
    effects: tuple = ()

    def __post_init__(self):
        self.operators, self.tensors = [], dict.fromkeys(self.inputs or ())
        for item in (*self.effects, *self.outputs):
            self._visit(item)
        self.tensors = list(self.tensors)
        self.inputs = [x for x in self.tensors if x.fed] if self.inputs is None else self.inputs

    def _visit(self, item):
        if isinstance(item, Tensor):
            self.tensors[item] = None
            self._visit(item.producer or (item.blocks and item.blocks[0]))
        elif item and item not in self.operators:
            for tensor in (*item.inputs, *item.intermediates):
                self._visit(tensor)
            self.tensors.update(dict.fromkeys(item.outputs))
            self.operators.append(item)

    def with_subgraphs(self):
        options = [x for operator in self.operators for x in operator.options.values()]
        called = [
            x for option in options for x in (option if isinstance(option, tuple) else [option]) if isinstance(x, Graph)
        ]
        return list(dict.fromkeys([self, *(inner for graph in called for inner in graph.with_subgraphs())]))


def _array(data, dtype=None):
    array = np.asarray(data, dtype)
    if dtype is None and not isinstance(data, np.ndarray | np.generic):
        return array.astype({"f": "float32", "i": "int32", "U": object}.get(array.dtype.kind, array.dtype))
    return array


def const(data, dtype=None, q=None, **fields):
    array = _array(data, dtype)
    return Tensor(array.dtype, array.shape, array, q=q, fields=fields)


def fed(data, dtype=None, q=None, **fields):
    """An input, with the array that a test feeds it."""
    array = _array(data, dtype)
    return Tensor(array.dtype, array.shape, array, True, q, fields)


def state(shape, dtype="float32", q=None):
    return Tensor(dtype, shape, q=q, fields={"isVariable": True})


def op(name, /, *inputs, out=None, custom=None, intermediates=(), **options):
    """The result, or a list of them if `out` is one, or the operator if that is empty.

    Inputs that are not tensors are constants. `out` is a type or a Tensor, and by default as the first input.
    """
    inputs = [x if x is None or isinstance(x, Tensor) else const(x) for x in inputs]
    out = Tensor(inputs[0].dtype, q=inputs[0].q) if out is None else out
    outputs = [x if isinstance(x, Tensor) else Tensor(x) for x in (out if isinstance(out, list) else [out])]
    custom = bytes(flexbuffers.Dumps(custom)) if isinstance(custom, dict) else custom
    operator = Operator(name, inputs, outputs, options, custom, intermediates)
    for tensor in outputs:
        tensor.producer = operator
    return (outputs or operator) if isinstance(out, list) else outputs[0]


def graph_of(item):
    return item if isinstance(item, Graph) else Graph(item if isinstance(item, list) else [item])


def table(kind, **fields):
    made = kind()
    assert fields.keys() <= vars(made).keys(), fields
    vars(made).update(fields)
    return made


def _stored(tensor):
    if tensor.raw is not None or tensor.array is None or tensor.fed:
        return tensor.raw
    if tensor.array.dtype != object:
        return tensor.array.tobytes()
    texts = [text.encode() for text in tensor.array.ravel()]
    offsets = np.cumsum([4 * (len(texts) + 2), *map(len, texts)])
    return np.array([len(texts), *offsets], "<i4").tobytes() + b"".join(texts)


def _tensor(schema, model, graph, tensor):
    name = tensor.dtype if str(tensor.dtype).isupper() else np.dtype(tensor.dtype).name
    made = table(schema.TensorT, shape=list(tensor.shape), name=f"t{graph.tensors.index(tensor)}")
    made.type = getattr(schema.TensorType, _TYPES.get(name, name.upper()))
    if data := _stored(tensor):
        made.buffer = len(model.buffers)
        model.buffers.append(table(schema.BufferT, data=np.frombuffer(data, "uint8")))
    if tensor.q:
        scale, zero_point, axis = (*tensor.q, 0)[:3]
        scale, zero_point = (np.ravel(x).tolist() for x in np.broadcast_arrays(scale, zero_point))
        made.quantization = table(
            schema.QuantizationParametersT, scale=scale, zeroPoint=zero_point, quantizedDimension=axis
        )
    if tensor.blocks:
        scales, size = graph.tensors.index(tensor.blocks[0]), tensor.blocks[1]
        made.quantization = table(
            schema.QuantizationParametersT,
            detailsType=schema.QuantizationDetails.BlockwiseQuantization,
            details=table(schema.BlockwiseQuantizationT, scales=scales, zeroPoints=-1, blockSize=size),
        )
    vars(made).update(tensor.fields)
    return made


def _numbered(graphs, option):
    """An option with each subgraph as its index. Several come as a tuple."""
    if isinstance(option, tuple):
        return [_numbered(graphs, x) for x in option]
    return graphs.index(option) if isinstance(option, Graph) else option


def _operator(schema, model, graphs, graph, operator):
    def numbers(tensors):
        return [-1 if x is None else graph.tensors.index(x) for x in tensors]

    code = getattr(schema.BuiltinOperator, operator.name, schema.BuiltinOperator.CUSTOM)
    entry = table(schema.OperatorCodeT, builtinCode=code, deprecatedBuiltinCode=min(code, 127))
    entry.customCode = operator.name if code == schema.BuiltinOperator.CUSTOM else None
    entry.version = _LOWEST_VERSIONS.get(operator.name, 1)
    model.operatorCodes.append(entry)
    made = table(schema.OperatorT, opcodeIndex=len(model.operatorCodes) - 1, customOptions=operator.custom)
    made.inputs, made.outputs = numbers(operator.inputs), numbers(operator.outputs)
    made.intermediates = numbers(operator.intermediates)
    if operator.options:
        stem = next((stem for stem, users in _OPTIONS.items() if operator.name in users.split()), operator.name)
        wanted = f"{stem}Options".replace("_", "").lower()
        fields = {key: _numbered(graphs, x) for key, x in operator.options.items()}
        for union, slot in ((schema.BuiltinOptions, "builtinOptions"), (schema.BuiltinOptions2, "builtinOptions2")):
            for name, tag in vars(union).items():
                if name.lower() == wanted:
                    vars(made).update({slot: table(getattr(schema, f"{name}T"), **fields), f"{slot}Type": tag})
        assert made.builtinOptions or made.builtinOptions2, wanted
    return made


def tables(*entries, schema=litert):
    """The model in the schema's object form, for a test to alter."""
    graphs = list(dict.fromkeys(inner for entry in entries for inner in graph_of(entry).with_subgraphs()))
    model = table(schema.ModelT, version=3, operatorCodes=[], subgraphs=[], buffers=[schema.BufferT()])
    for graph in graphs:
        model.subgraphs.append(
            table(
                schema.SubGraphT,
                tensors=[_tensor(schema, model, graph, x) for x in graph.tensors],
                inputs=[graph.tensors.index(x) for x in graph.inputs],
                outputs=[graph.tensors.index(x) for x in graph.outputs],
                operators=[_operator(schema, model, graphs, graph, x) for x in graph.operators],
            )
        )
    return model


def packed(model, identifier=b"TFL3"):
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), identifier)
    return bytes(builder.Output())


def written(item):
    return packed(tables(item))
