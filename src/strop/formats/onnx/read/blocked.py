"""ONNX Runtime's NCHWc layout, which its optimizer gives to convolutional networks at its highest level.

There, channels lie in blocks as wide as a vector, though a tensor's shape still reads [batch, channels, height, width].
strop keeps every such image in the plain order that its shape states, so only the filters must be rearranged.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from strop.errors import ModelError, UnsupportedError
from strop.formats.onnx.proto import pb
from strop.formats.onnx.read.survey import in_order
from strop.ir.types import F64, Array
from strop.runtime import cpu

DOMAIN = "com.microsoft.nchwc"
_BLOCKS = (8, 16)
_SAMPLE = 64  # filters of each layer that are looked at
# What the optimizer applies to blocked images as they are. These mean the same in either order.
_ACTIVATIONS = ("FastGelu", "Gelu", "HardSigmoid", "HardSwish", "QuickGelu", "Relu", "Sigmoid", "Tanh")
_IN_ANY_ORDER = ("Add", "Concat", "Mul", "Sum", *_ACTIVATIONS)


def plain_filters(stored: Array, block: int) -> Array:
    """[outputs, inputs, *window]. The outputs are stored in blocks, and so are the inputs if they fill one."""
    outputs, inputs, *window = stored.shape
    across = block if inputs >= block else 1
    if outputs % block or inputs % across:
        raise ModelError(f"filters of shape {list(stored.shape)} do not lie in blocks of {block}")
    blocks = stored.reshape(outputs // block, inputs // across, int(np.prod(window)), across, block)
    return blocks.transpose(0, 4, 1, 3, 2).reshape(stored.shape)


def _graphs(graph: pb.GraphProto) -> Iterator[pb.GraphProto]:
    yield graph
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from _graphs(attribute.g)


def _mark_images(graph: pb.GraphProto) -> set[str]:
    """The names of the blocked images. A Reshape of one only shows or hides its blocks, so it is dropped."""
    images: set[str] = set()
    for index, node in in_order(graph.node):
        blocked = [name in images for name in node.input]
        if node.domain == DOMAIN:
            if node.op_type == "ReorderOutput":
                continue
        elif not any(blocked):
            continue
        elif node.op_type == "Reshape":
            node.op_type = "Identity"
            del node.input[1:], node.attribute[:]
        elif node.op_type not in _IN_ANY_ORDER or not all(blocked):
            raise UnsupportedError(f"node {index} ({node.op_type}) is not supported on an image in the NCHWc layout")
        images.update(node.output)
    return images


def _structure(stored: Array, block: int) -> float:
    """How much of the spread of the weights' sizes their channels explain, as a chi-squared statistic."""
    sizes = abs(plain_filters(stored[:_SAMPLE], block)).astype(F64)
    if not sizes.size or not sizes.std() > 0:
        return 0.0
    sizes = ((sizes - sizes.mean()) / sizes.std()).reshape(*sizes.shape[:2], -1)
    return float(sum((sizes.mean(axes) ** 2).mean() * sizes.size for axes in ((1, 2), (0, 2), (0, 1))))


def _suits(stored: Array, mixes: bool, block: int) -> bool:
    outputs, inputs = map(int, stored.shape[:2])
    return outputs % block == 0 and (inputs % block == 0 if mixes else inputs < block)


def _block_size(layers: Sequence[tuple[Array, bool]]) -> int:
    """From each convolution's filters, and whether it mixes the channels of a blocked image.

    The file does not say. Its shapes often tell, and otherwise ONNX Runtime assumes the block of the CPU that it runs
    on. That is refused where the weights clearly speak against it: trained channels differ in size, and the wrong
    block mixes them.
    """
    possible = [block for block in _BLOCKS if all(_suits(w, mixes, block) for w, mixes in layers)]
    if len(possible) == 1:
        return possible[0]
    if not possible:
        raise ModelError("its filters in the NCHWc layout suit neither blocks of 8 nor of 16")
    other, usual = (8, 16) if cpu.features() & {"avx512f", "neon"} else (16, 8)
    channels = sum(min(w.shape[0], _SAMPLE) + w.shape[1] for w, _ in layers)
    if sum(_structure(w, other) - _structure(w, usual) for w, _ in layers) > 16 * channels**0.5:  # 8 deviations
        raise UnsupportedError(
            f"ONNX Runtime optimized it for a CPU with vectors of {other} floats, and this one has {usual}: "
            "use the model that it was made from, or one saved at the level ORT_ENABLE_EXTENDED"
        )
    return usual


def prepare(graph: pb.GraphProto, array_of: Callable[[pb.TensorProto], Array]) -> None:
    """Gives each NCHWc node the attribute `block_size`."""
    graphs = list(_graphs(graph))
    nodes = [node for inner in graphs for node in inner.node if node.domain == DOMAIN]
    if not nodes:
        return
    images = set().union(*map(_mark_images, graphs))
    tensors = {x.name: x for inner in graphs for x in inner.initializer if len(x.dims) == 4 and x.data_type == x.FLOAT}
    sources = {node.input[1]: node.input[0] for node in nodes if node.op_type == "Conv" and len(node.input) > 1}
    filters = {name: array_of(tensors[name]) for name in sources if name in tensors}
    block = _block_size([(w, sources[name] in images and w.shape[1] > 1) for name, w in filters.items()])
    for node in nodes:
        node.attribute.add(name="block_size", type=pb.AttributeProto.INT, i=block)
