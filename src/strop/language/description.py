"""The facts of a checkpoint, as JSON's types."""

from collections import Counter, defaultdict
from typing import Any

from strop.ir.graph import Graph
from strop.ir.types import Array
from strop.language.architecture import Architecture, Blocks
from strop.language.checkpoint import Checkpoint
from strop.language.engine import graph_of
from strop.ops.blocks import ALL_FORMATS
from strop.ops.decoding import BlockMatMul, BlockRows


def describe_checkpoint(checkpoint: Checkpoint) -> dict[str, Any]:
    model = checkpoint.architecture
    if isinstance(model, Architecture):
        architecture, tensors = _sizes(model), list(checkpoint.weights().values())
    else:
        architecture, tensors = {"family": "exported", **vars(model)}, _constants(graph_of(checkpoint))

    weights: defaultdict[str, Counter[str]] = defaultdict(Counter)
    for x in tensors:
        if isinstance(x, Blocks):
            block = ALL_FORMATS[x.format]
            weights[x.format].update(count=x.data.size // block.bytes * block.elements, bytes=x.data.size)
        else:
            weights[x.dtype.name].update(count=x.size, bytes=x.nbytes)
    return {
        "architecture": architecture,
        "metadata": checkpoint.metadata,
        "sampling": checkpoint.sampling,
        "weights": dict(sorted(weights.items(), key=lambda item: -item[1]["bytes"])),
        "parameters": sum(weights.values(), Counter[str]()),
        "chat_template": checkpoint.chat_template,
    }


def _constants(graph: Graph) -> list[Array | Blocks]:
    formats = {node.inputs[1]: node.op.format for node in graph.walk() if isinstance(node.op, BlockMatMul | BlockRows)}
    values = {x for node in graph.walk() for x in node.inputs if x.rank}
    return [Blocks(formats[x], x.data) if x in formats else x.data for x in values if x.data is not None]


def _sizes(model: Architecture) -> dict[str, Any]:
    sizes = "vocabulary", "context", "width", "hidden_width", "heads", "key_heads", "head_size", "activation"
    architecture = {"family": model.family, "layers": len(model.layers)} | {x: getattr(model, x) for x in sizes}
    if windows := [layer.window for layer in model.layers if layer.window]:
        architecture |= {"window": max(windows), "layers_with_a_window": len(windows)}
    return architecture
