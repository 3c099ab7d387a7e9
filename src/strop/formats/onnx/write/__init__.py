"""Writes ONNX: quantized tensors as QuantizeLinear and DequantizeLinear pairs, and images channels-first."""

from collections.abc import Callable
from typing import BinaryIO

from strop.formats.common.write.emitter import constant, refuse
from strop.formats.onnx.write import blocks, layers, operators
from strop.formats.onnx.write.emitter import OnnxEmitter
from strop.formats.onnx.write.legalize import legalized
from strop.formats.onnx.write.serializing import Serializer
from strop.ir.graph import Graph

__all__ = ["blocks", "layers", "operators", "write"]


def write(graph: Graph, name: str, create: Callable[[str], BinaryIO]) -> None:
    """`create` opens a file by its name: the model's, and before it one for the weights if they are large."""
    graph = legalized(graph)
    e = OnnxEmitter()
    parameters = e.parameters(graph.parameters)
    keys = [constant(0, v.before.dtype) if v.initial is None else constant(v.initial) for v in graph.variables]
    results = e.translate(graph, [*parameters, *keys])[: len(graph.results)]
    inputs = {value.name: value for value in parameters}
    outputs = {
        name: value if inputs.get(name) is value else distinct
        for name, value, distinct in zip(graph.result_names, results, e.distinct(results), strict=True)
    }
    problems = [f"an output that has the name of input {x!r}" for x in inputs if outputs.get(x, inputs[x]) != inputs[x]]
    problems += ["an input or output with no name"] * ("" in {*inputs, *outputs})
    if state := [repr(v.name) for v in graph.variables if not v.is_random_key]:
        problems.append(f"state that lasts between runs ({', '.join(state)})")
    native = e.close(parameters, outputs.values())
    refuse("ONNX", native, problems)
    serializer = Serializer(native, graph.result_names, f"{name}.data", create)
    create(name).write(serializer.model(graph.metadata).SerializeToString())
