"""The table of Caffe layers, and what the function that lowers one is given."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from strop.builder import GraphBuilder
from strop.errors import ModelError
from strop.files import limits
from strop.formats.caffe.read.text import Message, typed
from strop.formats.common.made_up import made_up_weights
from strop.formats.common.registry import Lowering, Operator, Registry
from strop.ir import dims
from strop.ir.dims import Dim
from strop.ir.graph import Value
from strop.ir.types import F32, Array, show_shape

SHAPE = {"dim": [int]}


@dataclass(frozen=True, kw_only=True)
class CaffeOperator(Operator):
    block: str  # the field of the layer that holds its options
    schema: Mapping[str, Any]
    learns: bool  # whether it has weights

    ATTRIBUTES = "options"


OPERATORS = Registry(CaffeOperator)


def lowers(names: str, block: str = "", *, learns: bool = False, **schema: Any) -> Callable[[Lowering], Lowering]:
    """`names` are separated by spaces. `schema` describes the options, as `text.typed` wants."""
    schema = {"engine": None, **schema}
    return OPERATORS.register(*names.split(), attributes=" ".join(schema), block=block, schema=schema, learns=learns)


@dataclass
class Layer:
    b: GraphBuilder
    name: str
    type: str
    tops: list[str]
    options: dict[str, Any]
    blobs: Sequence[Array] | None  # None if they are to be made up
    seed: int
    used: int = field(default=0, init=False)

    def __getitem__(self, option: str) -> Any:
        return self.options[option]

    def positive(self, option: str) -> int:
        if (self[option] or 0) < 1:
            raise ModelError(f"{option} must be given, and positive")
        return int(self[option])

    def axes_from(self, start: int, x: Value) -> slice:
        """The `num_axes` axes from `start`, or with −1 all of them."""
        if not -1 <= (count := self["num_axes"]) <= x.rank - start:
            raise ModelError(f"{x.type} does not have {count} axes from axis {start}")
        return slice(start, x.rank if count < 0 else start + count)

    def blob(self, shape: Sequence[Dim], filler: str | None = None) -> Value:
        """The next of the layer's weights. One that the caffemodel lacks comes from the option `filler`, if it can."""
        index, fixed = self.used, dims.known(shape)
        limits.RANK.check(len(shape), f"the rank of its blob {index}")
        self.used += 1
        if self.blobs is not None and index < len(self.blobs):
            blob = self.b.constant(_fitted(self.blobs[index], shape, index))
            return self.b.as_weight(blob, f"{self.name}.{index}", learnt=True)
        if fixed is not None and min(fixed, default=1) > 0 and not self.blobs:
            if self.blobs is None:
                return self.b.constant(made_up_weights(self.b, fixed, F32, self.seed * 8 + index))
            if filler and self[filler] is not None and (filled := _filled(self.b, self[filler], fixed)):
                return filled
        raise ModelError(f"the caffemodel lacks its blob {index}, of shape {show_shape(shape)}")


def _fitted(blob: Array, shape: Sequence[Dim], index: int) -> Array:
    """Old files pad every shape with ones. A size that depends on the input's is the blob's to give."""
    sizes = (1,) * len(shape) + blob.shape
    wanted = [n if isinstance(n, int) else sizes[axis - len(shape)] for axis, n in enumerate(shape)]
    if [n for n in wanted if n != 1] != [n for n in sizes if n != 1]:
        raise ModelError(f"its blob {index} must have shape {show_shape(shape)}, but has {show_shape(blob.shape)}")
    return blob.reshape(wanted)


def _filled(b: GraphBuilder, filler: Message, shape: tuple[int, ...]) -> Value | None:
    """Deployed networks add layers with fixed weights: a constant scale, or a bilinear enlargement."""
    options = typed(filler, {"type": "constant", "value": 0.0})
    bilinear = options["type"] == "bilinear" and len(shape) == 4 and shape[2] == shape[3]
    if not bilinear and options["type"] != "constant":
        return None
    b.afford(math.prod(shape) * F32.itemsize, "its filler")
    if not bilinear:
        return b.constant(np.full(shape, options["value"], F32))
    ramp = 1 - abs(np.arange(shape[3]) - (shape[3] - 1) / 2) / -(-shape[3] // 2)
    return b.constant(np.broadcast_to(np.outer(ramp, ramp), shape).astype(F32))
