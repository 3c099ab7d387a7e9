"""A .pt2 file: a zip of JSON and raw weights. It holds pickles too, which are never loaded."""

import functools
import math
import re
from typing import Any

import numpy as np

from strop.builder import GraphBuilder
from strop.errors import InputError, ModelError, UnsupportedError
from strop.files.archives import Archive
from strop.files.tensors import json_object
from strop.formats.pytorch.read.program import Program, Weight
from strop.formats.pytorch.read.schema import declared, member, parse_program
from strop.ir import dims
from strop.ir.types import Array

_MARKER = "archive_format"
_TABLES = {"data/weights/": "weights", "data/constants/": "constants"}


class _Package:
    def __init__(self, data: memoryview, b: GraphBuilder) -> None:
        self._archive, self._b = Archive(data), b
        markers = [name for name in self._archive.members if name.rpartition("/")[2] == _MARKER]
        if not markers:
            raise ModelError(f"it is an archive without the member {_MARKER!r}, which torch.export.save writes")
        root = min(markers, key=len).removesuffix(_MARKER)
        self.members = {name.removeprefix(root): name for name in self._archive.members if name.startswith(root)}
        self._contents: dict[str, memoryview] = {}

    def contents(self, name: str) -> memoryview:
        if name not in self.members:
            raise ModelError(f"its member {name!r} is missing")
        if name not in self._contents:
            self._b.afford(self._archive.members[self.members[name]].file_size, f"its member {name!r}")
            self._contents[name] = self._archive.contents(self.members[name])
        return self._contents[name]

    def document(self, name: str) -> dict[str, Any]:
        return json_object(self.contents(name), f"its member {name!r}")

    def chosen_model(self, signature: str | None) -> str:
        names = [found[1] for name in self.members if (found := re.fullmatch(r"models/([^/]+)\.json", name))]
        if not names:
            raise UnsupportedError(
                "it holds no exported program. AOTInductor's code is of no use: use torch.export.save"
            )
        if signature is None:
            return "model" if "model" in names else names[0]
        if signature not in names:
            raise InputError(f"there is no signature {signature!r}. The model has: {', '.join(map(repr, names))}")
        return signature

    def tensor(self, name: str, folder: str, payload: Any) -> Array:
        """A view of the file's bytes."""
        if member(payload, "use_pickle", bool):
            raise UnsupportedError(
                f"its tensor {name!r} is a pickle, which strop never loads: make it a plain torch.Tensor"
            )
        meta = declared(member(payload, "tensor_meta", dict), {})
        layout = [size for size in (meta.offset, *meta.shape, *meta.strides) if isinstance(size, int) and size >= 0]
        if len(layout) != 1 + 2 * len(meta.shape):
            raise ModelError(f"the sizes, strides and offset of {name!r} must be numbers that are not negative")
        offset, shape, strides = layout[0], layout[1 : 1 + len(meta.shape)], layout[1 + len(meta.shape) :]
        width = meta.dtype.itemsize
        self._b.afford(width * self._b.stated_size(shape, meta.dtype, repr(name)), f"the tensor {name!r}")
        if not math.prod(shape):
            return np.zeros(shape, meta.dtype)
        data = self.contents(folder + member(payload, "path_name", str))
        strides = [stride * (size > 1) for size, stride in zip(shape, strides, strict=True)]
        last = offset + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
        if (last + 1) * width > len(data) or max(shape, default=0) > dims.MAX_SIZE:
            raise ModelError(f"the tensor {name!r} needs {(last + 1) * width:,} bytes, and has {len(data):,}")
        array = np.ndarray(shape, meta.dtype, data, offset * width, [stride * width for stride in strides])
        return array.view(np.uint8) != 0 if array.dtype == bool else np.require(array, requirements="A")


def program_in(data: memoryview, b: GraphBuilder, signature: str | None) -> Program:
    """`signature` chooses among the programs of a package that has several."""
    package = _Package(data, b)
    model = package.chosen_model(signature)
    if f"data/weights/{model}.pt" in package.members:
        raise UnsupportedError("its weights are a pickle, which strop never loads: save it again with a newer PyTorch")
    if "byteorder" in package.members and bytes(package.contents("byteorder")[:3]) == b"big":
        raise UnsupportedError("it was saved on a big-endian machine")
    payloads = {
        name: (folder, payload)
        for folder, kind in _TABLES.items()
        for name, payload in member(package.document(f"{folder}{model}_{kind}_config.json"), "config", dict).items()
    }

    def weight(name: str) -> Weight:
        if name not in payloads:
            raise ModelError(f"its tensor {name!r} is missing")
        folder, payload = payloads[name]
        return Weight(name, functools.partial(package.tensor, name, folder, payload), member(payload, "is_param", bool))

    return parse_program(package.document(f"models/{model}.json"), weight)
