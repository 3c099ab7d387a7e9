"""Mutations of a TFLite or Circle model in the schema's object form, which is then packed again."""

import copy
import math
import pickle
import struct
from contextlib import suppress

import numpy as np

from strop.formats.tflite.read import BUILTINS
from tests.formats.tflite.models import graph_of, packed, tables
from tests.mutations.mutants import REALS, Mutant, altered, damaged, int32, with_odd_elements

_DTYPES = {0: "f4", 1: "f2", 2: "i4", 3: "u1", 4: "i8", 6: "?", 7: "i2", 9: "i1", 10: "f8"}
_TYPES = [*range(-8, 24), *_DTYPES, 0, 0, 2, 2, 9]


def original_of(item, schema):
    graph = graph_of(item)
    model = tables(graph, schema=schema)
    if len(model.subgraphs) > 1:  # so that these tables are there to be damaged
        model.signatureDefs = [signature := schema.SignatureDefT()]
        signature.inputs, signature.outputs = [_entry(schema, 0)], [_entry(schema, 1)]
    return graph.operators[-1].name, pickle.dumps(model), tuple(x.array for x in graph.inputs)


def _entry(schema, index):
    entry = schema.TensorMapT()
    entry.name, entry.tensorIndex = f"end{index}", index
    return entry


def _like(old, rng):
    if isinstance(old, bool):
        return not old
    if isinstance(old, float):
        return rng.choice(REALS)
    if isinstance(old, int):
        return int32(rng, old)
    if isinstance(old, bytes):
        return damaged(old, rng) if old else old
    if isinstance(old, list) and old and hasattr(old[0], "Pack"):
        return altered(old, lambda _: copy.copy(rng.choice(old)), rng)
    if isinstance(old, list):
        return altered(old, lambda n: _like(n, rng), rng)
    return rng.choice([None, None, "", "\0%s{}\"'\n", "x"]) if isinstance(old, str) else None


def _tables_in(table):
    yield table
    for value in vars(table).values():
        for item in value if isinstance(value, list) else [value]:
            if hasattr(item, "Pack"):
                yield from _tables_in(item)


def _change_field(tables, rng):
    if fields := [(table, name) for table in tables for name, value in vars(table).items() if value is not None]:
        table, name = rng.choice(fields)
        setattr(table, name, _like(getattr(table, name), rng))
        return f"{name} {getattr(table, name)!r:.40}"
    return None


def _anything(model, graph, schema, rng):
    return _change_field(_tables_in(model), rng)


def _option(model, graph, schema, rng):
    operator = rng.choice(graph.operators)
    if isinstance(operator.customOptions, bytes):
        operator.customOptions = _like(operator.customOptions, rng)
    options = filter(None, (operator.builtinOptions, operator.builtinOptions2))
    return _change_field(options, rng) or _shape(model, graph, schema, rng)


def _parameters(model, graph, schema, rng):
    """Of quantization or sparsity, which a tensor may also gain."""
    tensor = rng.choice([x for x in graph.tensors if x.quantization or x.sparsity] or graph.tensors)
    if not (table := tensor.sparsity or tensor.quantization):
        tensor.quantization = table = schema.QuantizationParametersT()
        table.scale, table.zeroPoint = [0.5], [1]
    return _change_field(_tables_in(table), rng)


def _elements(model, tensor):
    if tensor.type in _DTYPES and not tensor.sparsity and (data := model.buffers[tensor.buffer].data) is not None:
        return np.frombuffer(data, _DTYPES[tensor.type])
    return None


def _store(model, tensor, array):
    model.buffers[tensor.buffer].data = np.frombuffer(array.tobytes(), "u1")


def _shape(model, graph, schema, rng):
    """A constant keeps the number of bytes that its shape needs."""
    given = [x for i, x in enumerate(graph.tensors) if x.buffer or x.isVariable or i in graph.inputs]
    tensor = rng.choice(given or graph.tensors)
    if not tensor.buffer and rng.random() < 0.3:
        tensor.shapeSignature = [rng.choice([-1, size]) for size in tensor.shape]
        return f"{tensor.name} {tensor.shapeSignature}"
    tensor.shape = altered(tensor.shape, lambda n: rng.choice([0, 1, 2, int32(rng, n), int32(rng, n)]), rng)
    if (array := _elements(model, tensor)) is not None and 0 <= (count := math.prod(tensor.shape)) < 5000:
        _store(model, tensor, np.resize(array, count))
    return f"{tensor.name} {tensor.shape}"


def _type(model, graph, schema, rng):
    chosen, new = rng.choice(graph.tensors), rng.choice(_TYPES)
    for tensor in rng.choice([[chosen], [x for x in graph.tensors if x.type == chosen.type]]):
        if (array := _elements(model, tensor)) is not None and new in _DTYPES:
            with np.errstate(all="ignore"):
                _store(model, tensor, array.astype(_DTYPES[new]))
        tensor.type = new
    return f"{chosen.name} {new}"


def _constant(model, graph, schema, rng):
    """Small integers are sizes and axes, so they come first."""
    constants = [x for x in graph.tensors if _elements(model, x) is not None]
    if not constants:
        return _option(model, graph, schema, rng)
    tensor = rng.choice([x for x in constants if x.type in (2, 4)] * 4 + constants)
    _store(model, tensor, array := with_odd_elements(_elements(model, tensor), rng))
    return f"{tensor.name} {array[:8].tolist()}"


def _role(model, graph, schema, rng):
    """A constant becomes an input, or an input a constant or a variable."""
    tensor = graph.tensors[index := rng.randrange(len(graph.tensors))]
    if tensor.buffer:
        tensor.buffer, graph.inputs = 0, [*graph.inputs, index]
    elif index in graph.inputs and tensor.type in _DTYPES and 0 < (count := math.prod(tensor.shape)) < 5000:
        graph.inputs = [i for i in graph.inputs if i != index]
        tensor.isVariable = rng.random() < 0.2
        tensor.buffer, model.buffers = len(model.buffers), [*model.buffers, schema.BufferT()]
        _store(model, tensor, (np.arange(count) % 3).astype(_DTYPES[tensor.type]))
    return tensor.name


def _edge(model, graph, schema, rng):
    operator = rng.choice(graph.operators)
    table, field = rng.choice([(operator, "inputs")] * 4 + [(operator, "outputs"), (graph, "outputs")])
    setattr(table, field, altered(getattr(table, field), lambda _: rng.randrange(-1, len(graph.tensors)), rng))
    return f"{field} {getattr(table, field)}"


def _operator(model, graph, schema, rng):
    name, entry = rng.choice(sorted(BUILTINS)), rng.choice(model.operatorCodes)
    entry.builtinCode = getattr(schema.BuiltinOperator, name, -2)
    entry.deprecatedBuiltinCode = min(entry.builtinCode, 127)
    return name


_WEIGHTS = {_option: 10, _shape: 14, _constant: 8, _type: 6, _edge: 5, _parameters: 4, _role: 4, _operator: 3}


def mutated(original, rng, schema, identifier):
    name, pickled, arrays = original
    while True:
        model, notes, kind = pickle.loads(pickled), [name], rng.random()
        changes = rng.choices(list(_WEIGHTS), list(_WEIGHTS.values()), k=rng.choice([1, 1, 2, 3]))
        # A change may meet what an earlier one has broken, or give a value that its field cannot hold.
        with suppress(AttributeError, TypeError, ValueError, IndexError, OverflowError, struct.error):
            for change in [] if kind < 0.15 else [_anything] if kind < 0.25 else changes:
                notes.append(f"{change.__name__[1:]} {change(model, rng.choice(model.subgraphs), schema, rng)}")
            data = packed(model, identifier)
            return Mutant({"mutant.flatbuffer": damaged(data, rng) if kind < 0.15 else data}, ", ".join(notes), arrays)
