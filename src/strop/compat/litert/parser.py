"""Reads a TFLite file's declarations and constants. Only a cache miss, or a request for a constant, imports this."""

from collections import Counter
from typing import Any

import numpy as np

from strop.builder import GraphBuilder
from strop.compat.litert.declared import Declared, Entry, Tensor
from strop.errors import ModelError, UnsupportedError
from strop.files.model_file import ModelFile
from strop.formats.common.budget import FileBudget
from strop.formats.identify import identify
from strop.formats.tflite.read import constants
from strop.formats.tflite.read import model as records
from strop.formats.tflite.read.operators.control import variable_name
from strop.formats.tflite.read.parsing import parse
from strop.formats.tflite.read.reader import entry_of
from strop.ir.types import F32, I32, Array


def _parsed(file: ModelFile) -> tuple[records.Model, GraphBuilder]:
    """The builder only holds the file to the limits."""
    b = GraphBuilder()
    b.budget = FileBudget(lambda: len(file.data))
    if identify(file.data) != "tflite":
        raise ModelError("it is not a TFLite model; strop.Session opens it")
    return parse(file, b), b


def constant(file: ModelFile, subgraph: int, index: int) -> Array:
    model, b = _parsed(file)
    tensors = model.subgraphs[subgraph].tensors
    return constants.decode(b, tensors[index], tensors)[0].copy()


def declared(file: ModelFile) -> Declared:
    model, _ = _parsed(file)
    indices = {x: index for graph in model.subgraphs for index, x in enumerate(graph.tensors)}
    operators = [op for graph in model.subgraphs for op in graph.operators]
    return Declared(
        tensors=[[_tensor(x) for x in graph.tensors] for graph in model.subgraphs],
        entries={key: _entry(model, entry_of(model, key), indices) for key in (None, *model.signatures)},
        operators=[
            (op.name, [indices[x] if x else -1 for x in op.inputs], [indices[x] for x in op.outputs])
            for op in model.subgraphs[0].operators
        ],
        resources=frozenset(variable_name(op) for op in operators if op.name == "VAR_HANDLE"),
    )


def _entry(model: records.Model, entry: records.Signature, indices: dict[records.Tensor, int]) -> Entry:
    graph, outputs = entry.subgraph, set(entry.outputs.values())
    uses = Counter(["", *entry.inputs, *entry.outputs, *(x.name for x in graph.tensors)])
    results = [x for op in graph.operators for x in op.outputs if x not in outputs]
    return Entry(
        model.subgraphs.index(graph),
        {name: indices[x] for name, x in entry.inputs.items()},
        {name: indices[x] for name, x in entry.outputs.items()},
        {indices[x]: x.name for x in results if uses[x.name] == 1 and not x.is_complex and _type(x) is not np.object_},
    )


def _type(x: records.Tensor) -> Any:
    try:
        return np.bytes_ if x.dtype.hasobject else x.dtype.type
    except UnsupportedError:  # a resource, for one
        return np.object_


def _tensor(x: records.Tensor) -> Tensor:
    q = x.quantization
    affine = q if isinstance(q, records.Affine) else records.Affine(np.empty(0), np.empty(0), 0)
    return Tensor(
        x.name,
        _type(x),
        x.shape,
        x.signature if x.signature and x.signature != x.shape else (),
        affine.scale.astype(F32),
        np.resize(affine.zero_point, affine.scale.shape).astype(I32),
        affine.axis,
        q.size if isinstance(q, records.Blockwise) else 0,
        _sparsity(x.sparsity) if x.sparsity else {},
        x.data is not None and not x.is_variable,
    )


def _sparsity(sparsity: records.Sparsity) -> dict[str, Any]:
    levels = [
        {"format": 0, "dense_size": x.size}
        if x.segments is None
        else {"format": 1, "array_segments": np.array(x.segments, I32), "array_indices": np.array(x.indices, I32)}
        for x in sparsity.levels
    ]
    blocks = {"block_map": np.array(sparsity.blocked_axes, I32)} if sparsity.blocked_axes else {}
    return {"traversal_order": np.array(sparsity.order, I32), **blocks, "dim_metadata": levels}
