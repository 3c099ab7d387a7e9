"""Finds the decoder's weights among a file's tensors, and checks their types and shapes."""

import math
from collections.abc import Iterable, Mapping

import numpy as np

from strop.errors import ModelError, UnsupportedError
from strop.files import limits
from strop.files.tensors import StoredTensor, require_apart
from strop.ir.types import Array, dtype_named
from strop.language.architecture import Architecture, Blocks
from strop.language.reading.families import Family
from strop.ops.blocks import BLOCK_FORMATS

_FLOATS = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}  # by name, since ml_dtypes is slow to import


def byte_count(tensor: StoredTensor) -> int:
    if tensor.type in _FLOATS:
        return math.prod(tensor.shape) * dtype_named(_FLOATS[tensor.type]).itemsize
    if tensor.type not in BLOCK_FORMATS:
        known = ", ".join([*_FLOATS, *BLOCK_FORMATS])
        raise UnsupportedError(f"the tensor {tensor.name!r} has the type {tensor.type}, and strop reads {known}")
    block = BLOCK_FORMATS[tensor.type]
    if not tensor.shape or tensor.shape[-1] % block.elements:
        raise ModelError(f"the rows of {tensor.name!r} are not whole blocks of {tensor.type}")
    return math.prod(tensor.shape) // block.elements * block.bytes


def view(tensor: StoredTensor, data: memoryview, shape: tuple[int, ...]) -> Array | Blocks:
    """`data` begins with the tensor's bytes. A vector is copied, as float32."""
    if tensor.shape != shape:
        raise ModelError(
            f"the tensor {tensor.name!r} has the shape {list(tensor.shape)}, and should have {list(shape)}"
        )
    size = byte_count(tensor)
    limits.TENSOR.check(size, f"the size of {tensor.name!r}")
    if tensor.stop is not None and tensor.stop - tensor.start != size:
        raise ModelError(f"the tensor {tensor.name!r} has {tensor.stop - tensor.start:,} bytes, and needs {size:,}")
    if size > len(data):
        raise ModelError(f"it is cut short: the tensor {tensor.name!r} lies beyond the end of its file")
    if tensor.type in _FLOATS:
        array = np.frombuffer(data[:size], dtype_named(_FLOATS[tensor.type])).reshape(shape)
        return array.astype(np.float32) if len(shape) == 1 else np.require(array, requirements="A")
    rows = np.frombuffer(data[:size], np.uint8).reshape(math.prod(shape[:-1]), -1)
    return BLOCK_FORMATS[tensor.type].dequantize(rows)[0] if len(shape) == 1 else Blocks(tensor.type, rows)


class Tensors:
    """The tensors of a model's files. Each must be taken, or else it is one that strop does not know."""

    def __init__(self) -> None:
        self.left: dict[str, tuple[StoredTensor, memoryview]] = {}

    def add(self, table: Iterable[StoredTensor], data: memoryview) -> None:
        spans = []
        for tensor in table:
            if tensor.name in self.left:
                raise ModelError(f"it has the tensor {tensor.name!r} twice")
            self.left[tensor.name] = tensor, data[tensor.start :]
            spans.append((tensor.start, tensor.start + byte_count(tensor), tensor.name))
        require_apart(spans)

    def take(self, name: str, shape: tuple[int, ...]) -> Array | Blocks:
        if name not in self.left:
            raise ModelError(f"it lacks the tensor {name!r}")
        return view(*self.left.pop(name), shape)

    def weights(self, model: Architecture, family: Family, names: Mapping[str, str]) -> dict[str, Array | Blocks]:
        """`names` has the file's name for each part, less ".weight", and with {} for a layer's number."""
        weights = {"embedding": self.take(f"{names['embedding']}.weight", (model.vocabulary, model.width))}
        weights["norm"] = self.take(f"{names['norm']}.weight", (model.width,))
        if (output := f"{names['output']}.weight") in self.left:
            weights["output"] = self.take(output, (model.vocabulary, model.width))
        for layer in range(len(model.layers)):
            own_names = {part: name.format(layer) for part, name in names.items()}
            weights |= {f"{layer}.{part}": x for part, x in self._layer(model, family, own_names).items()}
        for name in self.left:
            raise UnsupportedError(f"it has the tensor {name!r}, which strop does not know in a {family.name} model")
        return weights

    def _layer(self, model: Architecture, family: Family, names: Mapping[str, str]) -> dict[str, Array | Blocks]:
        width, hidden = model.width, model.hidden_width
        queries, keys = model.heads * model.head_size, model.key_heads * model.head_size
        norms = {"attention_norm": width, "feed_forward_norm": width}
        if family.head_norms:
            norms |= {"q_norm": model.head_size, "k_norm": model.head_size}
        if family.post_norms:
            norms |= {"post_attention_norm": width, "post_feed_forward_norm": width}
        weights = {part: self.take(f"{names[part]}.weight", (size,)) for part, size in norms.items()}
        weights |= self._linear(names["o"], {"o": width}, queries) | self._linear(
            names["down"], {"down": width}, hidden
        )
        for group, rows in (("qkv", {"q": queries, "k": keys, "v": keys}), ("gate_up", {"gate": hidden, "up": hidden})):
            if family.joined or (group == "qkv" and f"{names[group]}.weight" in self.left):
                weights |= self._linear(names[group], rows, width)
            else:
                for part, count in rows.items():
                    weights |= self._linear(names[part], {part: count}, width)
        if family.qkv_biases and (absent := [part for part in "qkv" if f"{part}_bias" not in weights]):
            raise ModelError(f"it lacks the tensor '{names[absent[0]]}.bias'")
        return weights

    def _linear(self, name: str, rows: Mapping[str, int], columns: int) -> dict[str, Array | Blocks]:
        """The matrices that are stored as one, each with so many `rows`, and their biases if they have any."""
        stored = {"": self.take(f"{name}.weight", (sum(rows.values()), columns))}
        if f"{name}.bias" in self.left:
            stored["_bias"] = self.take(f"{name}.bias", (sum(rows.values()),))
        weights: dict[str, Array | Blocks] = {}
        start = 0
        for part, count in rows.items():
            own = slice(start, start := start + count)
            for suffix, x in stored.items():
                weights[part + suffix] = Blocks(x.format, x.data[own]) if isinstance(x, Blocks) else x[own]
        return weights
