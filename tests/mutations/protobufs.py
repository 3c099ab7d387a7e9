"""Mutations that keep an ONNX file a well-formed protocol buffer, so that they reach the reader's own checks."""

import functools
from contextlib import suppress

import numpy as np
import onnx
from onnx import AttributeProto, TensorProto, defs, helper, numpy_helper

from strop.formats.onnx.read import supported
from tests.mutations.mutants import REALS, Mutant, altered, damaged, int64, with_odd_elements

_TYPES = [*range(-1, 28), *[TensorProto.FLOAT, TensorProto.INT32, TensorProto.INT64, TensorProto.BOOL] * 3]
_WORDS = [b"", b"\xff", b"NOTSET", b"SAME_UPPER", b"SAME_LOWER", b"VALID", b"reflect", b"linear", b"cubic", b"max"]
_WORDS += [b"bidirectional", b"reverse", b"Relu", b"ij,jk", b"...i,i->...", b"ii->ii", b"(", b"%s{}\"';\n\0"]


def _graphs(model):
    graphs = [model.graph, *model.functions]
    for graph in graphs:
        graphs += [a.g for node in graph.node for a in node.attribute if a.HasField("g")]
    return graphs


def _replace(field, items):
    del field[:]
    field.extend(items)


def _fill(attribute, kind, rng):
    match kind:
        case AttributeProto.INT:
            attribute.i = int64(rng, attribute.i)
        case AttributeProto.FLOAT:
            attribute.f = rng.choice(REALS)
        case AttributeProto.STRING:
            attribute.s = rng.choice(_WORDS)
        case AttributeProto.INTS:
            _replace(attribute.ints, altered(attribute.ints or [1, 1], lambda n: int64(rng, n), rng))
        case AttributeProto.FLOATS:
            _replace(attribute.floats, altered(attribute.floats, lambda _: rng.choice(REALS), rng))
        case AttributeProto.STRINGS:
            _replace(attribute.strings, altered(attribute.strings, lambda _: rng.choice(_WORDS), rng))
        case AttributeProto.TENSOR:
            _change_tensor(attribute.t, rng)
    attribute.type = kind


@functools.cache
def _possible_attributes(op, domain):
    known = isinstance(op, str) and isinstance(domain, str) and defs.has(op, domain)
    return sorted((name, int(a.type)) for name, a in defs.get_schema(op, domain).attributes.items()) if known else []


def _attribute(model, node, inputs, rng):
    """A new value, for an attribute that the node has or could have."""
    present = {a.name: a for a in node.attribute}
    if possible := [*((name, a.type) for name, a in present.items()), *_possible_attributes(node.op_type, node.domain)]:
        name, kind = rng.choice(possible)
        _fill(present.get(name) or node.attribute.add(name=name), kind, rng)
        return name
    return _input_shape(model, node, inputs, rng)


def _attribute_kind(model, node, inputs, rng):
    if not node.attribute:
        return _input_type(model, node, inputs, rng)
    attribute = node.attribute.pop(rng.randrange(len(node.attribute)))
    if rng.random() < 0.7:
        _fill(node.attribute.add(name=attribute.name), rng.randrange(1, 9), rng)
    return attribute.name


def _declarations(model, rng):
    graph = rng.choice([graph for graph in _graphs(model) if isinstance(graph, onnx.GraphProto)])
    return graph.input or graph.output or [onnx.ValueInfoProto()]


def _input_shape(model, node, inputs, rng):
    info = rng.choice(_declarations(model, rng))
    shape = info.type.tensor_type.shape
    sizes = [dim.dim_param or dim.dim_value for dim in shape.dim]
    sizes = altered(sizes, lambda n: rng.choice(["N", 0, 1, int64(rng, n if isinstance(n, int) else 2)]), rng)
    _replace(shape.dim, [shape.Dimension(**{"dim_param" if isinstance(n, str) else "dim_value": n}) for n in sizes])
    return f"{info.name} {sizes}"


def _input_type(model, node, inputs, rng):
    infos, number = _declarations(model, rng), rng.choice(_TYPES)
    for info in rng.choice([infos, [rng.choice(infos)]]):
        info.type.tensor_type.elem_type = number
    return number


def _changed_array(array, rng):
    if rng.random() < 0.3 or not array.size or array.dtype.kind not in "iuf":
        sizes = altered(array.shape, lambda _: rng.randrange(4), rng)
        dtype = rng.choice([array.dtype] * 6 + ["float32", "int64", "uint8", "bool"])
        with np.errstate(all="ignore"):
            return np.resize(array if array.dtype == object else array.astype(dtype), sizes[:6] if array.size else 0)
    return with_odd_elements(array, rng)


def _change_tensor(tensor, rng):
    if rng.random() < 0.8:
        with suppress(TypeError, ValueError, KeyError):  # an earlier mutation has damaged it
            tensor.CopyFrom(numpy_helper.from_array(_changed_array(numpy_helper.to_array(tensor), rng), tensor.name))
    elif rng.random() < 0.5:
        tensor.data_type = rng.choice(_TYPES)
    else:
        _replace(tensor.dims, altered(tensor.dims, lambda n: int64(rng, n), rng))


def _constant(model, node, inputs, rng):
    """Alters an initializer. Inputs become some first, since readers do far more with constants."""
    for info in list(model.graph.input):
        if isinstance(array := inputs.get(info.name), np.ndarray) and rng.random() < (0.8 if array.size < 9 else 0.2):
            model.graph.initializer.append(numpy_helper.from_array(array, info.name))
            model.graph.input.remove(info)
    if not model.graph.initializer:
        return _attribute(model, node, inputs, rng)
    _change_tensor(tensor := rng.choice(model.graph.initializer), rng)
    return tensor.name


def _sparse(model, node, inputs, rng):
    """An operand becomes a sparse tensor."""
    dims = altered([2, 3], lambda n: int64(rng, n), rng)
    values = numpy_helper.from_array(np.ones(2, "float32"), rng.choice([*node.input, "unused"]))
    indices = numpy_helper.from_array(rng.choice([np.array([0, 4]), np.array([[0, 1], [1, 2]])]))
    _change_tensor(rng.choice([values, indices, TensorProto()]), rng)
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(values, indices, dims))


def _edge(model, node, inputs, rng):
    names = ["", "nothing", *(name for g in _graphs(model) for n in g.node for name in (*n.input, *n.output))]
    field = rng.choice([node.input, node.input, node.output])
    _replace(field, altered(field, lambda _: rng.choice(names), rng))
    return list(field)


def _interface(model, node, inputs, rng):
    graph = rng.choice(_graphs(model))
    if field := rng.choice([graph.input, graph.output, graph.node]):
        _replace(field, altered(field, lambda _: rng.choice(field), rng))


@functools.cache
def _operators():
    return [name.rpartition(".") for name in supported()]


def _operator(model, node, inputs, rng):
    own = [(function.domain, ".", function.name) for function in model.functions]
    node.domain, _, node.op_type = rng.choice(rng.choice([_operators(), own or _operators()]))
    return node.op_type


def _opset(model, node, inputs, rng):
    opset = rng.choice(model.opset_import)
    opset.version = rng.choice([rng.randrange(1, 27), rng.randrange(1, 14), int64(rng)])
    return opset.version


_WEIGHTS = {_attribute: 14, _constant: 12, _input_shape: 12, _input_type: 6, _edge: 5, _attribute_kind: 4}
_WEIGHTS |= {_operator: 3, _opset: 3, _interface: 2, _sparse: 1}


def mutated(original, rng):
    data, arrays = original
    model = onnx.ModelProto.FromString(data)
    inputs = dict(zip((info.name for info in model.graph.input), arrays, strict=False))
    notes = [model.graph.node[0].op_type]
    if rng.random() < 0.15:
        return Mutant({"mutant.onnx": damaged(data, rng)}, f"{notes[0]}, bytes", arrays)
    for change in rng.choices(list(_WEIGHTS), list(_WEIGHTS.values()), k=rng.choice([1, 1, 2, 3])):
        node = rng.choice([node for graph in _graphs(model) for node in graph.node] or [onnx.NodeProto()])
        notes.append(f"{change.__name__[1:]} {change(model, node, inputs, rng) or ''}")
    fed = tuple(inputs.get(info.name) for info in model.graph.input)
    return Mutant({"mutant.onnx": model.SerializeToString()}, ", ".join(notes), fed)
