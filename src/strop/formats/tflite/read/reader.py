"""Reads a model: chooses its entry, refuses what is missing, and declares inputs, outputs and metadata."""

from collections.abc import Iterable, Sequence
from contextlib import suppress

from strop.builder import GraphBuilder
from strop.builder.cases import NeedsInputs
from strop.errors import InputError, ModelError, UnsupportedError
from strop.files.model_file import ModelFile
from strop.formats.tflite.read import constants
from strop.formats.tflite.read.model import Model, Signature, Subgraph, Tensor, called_subgraphs
from strop.formats.tflite.read.parsing import parse
from strop.formats.tflite.read.registry import REFUSED, lowering_of
from strop.formats.tflite.read.translation import Translation
from strop.ir.graph import Value
from strop.ir.spec import Spec


def read(file: ModelFile, b: GraphBuilder, signature: str | None) -> None:
    model = parse(file, b)
    entry = entry_of(model, signature)
    _refuse_missing(_reachable(model, entry.subgraph))
    b.metadata.update(_metadata(model))
    for name, tensor in (*entry.inputs.items(), *entry.outputs.items()):
        if tensor.is_complex:
            raise UnsupportedError(f"{name!r} is {tensor.type}: complex tensors are supported only inside a model")
    given = {tensor: _input(b, name, tensor) for name, tensor in entry.inputs.items()}
    if len(given) < len(entry.inputs):
        raise ModelError("two of its inputs are the same tensor")
    try:
        results = Translation(model, b).run(entry.subgraph, given, list(entry.outputs.values()))
    except NeedsInputs as error:
        error.outputs = tuple(Spec(name, x.dtype, None, constants.quantization(x)) for name, x in entry.outputs.items())
        raise
    for name, result in zip(entry.outputs, results, strict=True):
        if not isinstance(result, Value):
            raise UnsupportedError(f"output {name!r} is a resource, which cannot leave the model")
        b.output(name, result)


def _input(b: GraphBuilder, name: str, tensor: Tensor) -> Value:
    """Older files spell a scalar and an unknown rank alike, so it is a scalar unless `shapes` says otherwise."""
    shape = [-1] * (b.given_rank(name) or 0) if tensor.signature is None else tensor.signature
    return b.input(name, shape, tensor.dtype, quantization=constants.quantization(tensor))


def entry_of(model: Model, signature: str | None) -> Signature:
    if signature is None:
        graph = model.subgraphs[0]
        return Signature(graph, _by_name(graph.inputs, "input"), _by_name(graph.outputs, "output"))
    if signature not in model.signatures:
        known = ", ".join(map(repr, model.signatures)) or "none"
        raise InputError(f"there is no signature {signature!r}. The model has: {known}")
    return model.signatures[signature]


def _by_name(tensors: Sequence[Tensor], stem: str) -> dict[str, Tensor]:
    """Names are optional in the file, and may repeat."""
    named: dict[str, Tensor] = {}
    for index, tensor in enumerate(tensors):
        name = tensor.name or f"{stem}_{index}"
        while name in named:
            name += f"_{index}"
        named[name] = tensor
    return named


def _reachable(model: Model, entry: Subgraph) -> list[Subgraph]:
    found, others = [entry], {i: graph for i, graph in enumerate(model.subgraphs) if graph is not entry}
    for graph in found:
        called = [i for op in graph.operators for i in called_subgraphs(op)]
        found += [others.pop(i) for i in called if i in others]
    return found


def _refuse_missing(graphs: Iterable[Subgraph]) -> None:
    missing = sorted({op.name for graph in graphs for op in graph.operators if not lowering_of(op)})
    if missing:
        listed = ", ".join(f"{name} ({REFUSED[name]})" if name in REFUSED else name for name in missing)
        raise UnsupportedError(f"these operators are not supported: {listed}")


def _metadata(model: Model) -> dict[str, str]:
    found = {"description": model.description, "signatures": ", ".join(model.signatures)}
    for name, data in model.metadata.items():
        with suppress(UnicodeDecodeError):  # most buffers are FlatBuffers of their own
            text = data.rstrip(b"\0").decode()
            if "".join(text.split()).isprintable():
                found[name] = text
    return {name: text for name, text in found.items() if text}
