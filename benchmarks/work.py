"""How much arithmetic a model asks for."""

import strop
from benchmarks.cases import Case
from strop.builder.cases import NeedsInputs
from strop.files.model_file import ModelFile
from strop.formats import read
from strop.ir.case import Case as ModelCase
from strop.ir.dims import known, product, typical
from strop.ir.graph import Node
from strop.ir.structure import without_dead_code
from strop.ops.control import If, Loop
from strop.ops.linear import MatMul
from strop.ops.spatial import Conv, ConvTranspose


def operations(case: Case) -> int:
    """Two for each multiply-add of the convolutions and matrix products, done the direct way, on the case's inputs.

    It is 0 if their sizes depend on data, as the length of a spoken sentence does.
    """
    try:
        specs = strop.load(case.path).inputs
    except NeedsInputs as error:
        specs = error.inputs
    feeds = {spec.name: x for spec, x in zip(specs, case.inputs, strict=True)}
    shapes = {name: x.shape for name, x in feeds.items()}
    graph = read(ModelFile.open(case.path), shapes=shapes, case=ModelCase(feeds=feeds))
    graph = without_dead_code(graph)
    is_known = all(known(node.outputs[0].shape) for node in graph.nodes if isinstance(node.op, Conv | MatMul))
    return 2 * _in_graph(graph) if is_known else 0


def _in_graph(graph: strop.Graph) -> int:
    return sum(map(_multiply_adds, graph.nodes))


def _multiply_adds(node: Node) -> int:
    match node.op:
        case MatMul():
            return typical(node.outputs[0].size * node.inputs[0].shape[-1])
        case Conv():
            return typical(product(node.outputs[0].shape[:-1]) * node.inputs[1].size)
        case ConvTranspose():
            return typical(product(node.inputs[0].shape[:-1]) * node.inputs[1].size)
        case If(then=then, otherwise=otherwise):
            return max(_in_graph(then), _in_graph(otherwise))
        case Loop(body=body, limit=limit):
            return _in_graph(body) * typical(1 if limit is None else limit)
    return 0
