"""Writes TFLite and Circle, with integer operators wherever the format has them."""

from dataclasses import replace
from typing import BinaryIO

from strop.formats.common.write.emitter import Native, constant, refuse, tensor
from strop.formats.tflite.write import integers, layers, operators
from strop.formats.tflite.write.emitter import RESOURCE, LiteEmitter
from strop.formats.tflite.write.legalize import legalized
from strop.formats.tflite.write.serializing import serialize, type_number
from strop.ir.graph import Graph, Value, Variable
from strop.ir.types import I64, OBJECT
from strop.ops.quantized import Dequantize

__all__ = ["layers", "operators", "write"]


def write(graph: Graph, file: BinaryIO, *, circle: bool) -> None:
    graph = legalized(graph)
    e = LiteEmitter(signed=_needs_signed(graph))
    parameters = [tensor(value.type, value.name) for value in graph.parameters]
    state = [v for v in graph.variables if not v.is_random_key]
    effects = [e.add("CALL_ONCE", RESOURCE, initSubgraphIndex=_first_values(e.inner(), state))] if state else []
    handles = {v: _handle(e, v) for v in state}
    sources = [integers.converted(e, x, e.held(x.type)) for x in parameters]
    sources += [
        e.add("READ_VARIABLE", e.held(v.before.type), handles[v]) if v in handles else constant(0, I64)
        for v in graph.variables
    ]
    sinks = e.translate(graph, sources)
    afters = dict(zip(graph.variables, sinks[len(graph.results) :], strict=True))
    results = e.distinct(integers.converted(e, x, old.type) for x, old in zip(sinks, graph.results, strict=False))
    effects += [e.add("ASSIGN_VARIABLE", RESOURCE, handles[v], afters[v]) for v in state]
    for value, name in zip(results, graph.result_names, strict=True):
        value.name = name
    native = _closed(e, parameters, results, effects)
    values = [*parameters, *results, *(x for node in native.walk() for x in node.inputs if x.type is not RESOURCE)]
    lacking = {"strings or sequences" if x.dtype == OBJECT else x.dtype.name for x in values if type_number(x) is None}
    refuse("Circle" if circle else "TFLite", native, [f"tensors of {name}" for name in sorted(lacking)])
    serialize(native, graph.metadata, file, b"CIR0" if circle else b"TFL3")


def _needs_signed(graph: Graph) -> bool:
    """The uint8 kernels take only uint8 weights with one scale."""
    weights = (node.inputs[0] for node in graph.walk() if isinstance(node.op, Dequantize))
    return any(
        x.data is not None and x.rank > 1 and x.quantization and (x.dtype.name != "uint8" or x.quantization.scale.ndim)
        for x in weights
    )


def _handle(e: LiteEmitter, variable: Variable) -> Value:
    return e.add("VAR_HANDLE", RESOURCE, container="", sharedName=variable.name)


def _first_values(e: LiteEmitter, state: list[Variable]) -> Graph:
    starts = {v: e.stored_constant(tensor(v.before.type, data=v.initial)) for v in state}
    return _closed(e, [], [], [e.add("ASSIGN_VARIABLE", RESOURCE, _handle(e, v), x) for v, x in starts.items()])


def _closed(e: LiteEmitter, parameters: list[Value], results: list[Value], effects: list[Value]) -> Graph:
    """An operator with no output has a stand-in for one until dead code is gone."""
    graph = e.close(parameters, [*results, *effects])
    for effect in effects:
        assert effect.node and isinstance(effect.op, Native)
        effect.node.outputs = ()
    return replace(graph, results=tuple(results))
