"""The tables of operators, and what the function that lowers one is given."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import TYPE_CHECKING

import numpy as np

from strop.builder import GraphBuilder
from strop.errors import ModelError
from strop.files import limits
from strop.formats.common.registry import Operator, Registry
from strop.formats.openvino.read.known import legacy_specification, specification
from strop.formats.openvino.read.model import Attributes, Layer
from strop.formats.openvino.read.weights import carried, element_type
from strop.ir.dims import Dim, Shape
from strop.ir.graph import Value
from strop.ir.types import I64, DType, is_float, show_shape

if TYPE_CHECKING:
    from strop.formats.openvino.read.translation import Translation

OPERATORS = Registry(Operator, specification)
LEGACY = Registry(Operator, legacy_specification)  # the layers of IR 7 and older
operator, legacy_layer = OPERATORS.register, LEGACY.register


def also_legacy(*names: str) -> None:
    """For layers that legacy files have with the same meaning."""
    for name in names:
        legacy_layer(name, ranks=OPERATORS[name].ranks)(OPERATORS[name].lower)


@lru_cache(1024)
def usual_spelling(type_: str) -> str:
    """OpenVINO takes the name of an operator in any case."""
    return next((name for name in OPERATORS if name.lower() == type_.lower()), type_)


def lowering_of(layer: Layer) -> Operator | None:
    return None if layer.opset is None else (OPERATORS if layer.opset else LEGACY).get(layer.type)


@dataclass(frozen=True)
class Node(Attributes):
    """`opset` is not the operator's revision: that is the newest one at or below it."""

    type: str
    opset: int
    layer: Layer
    translation: Translation

    @property
    def b(self) -> GraphBuilder:
        return self.translation.b

    def element_type(self, name: str, default: str | None = None) -> DType:
        return carried(element_type(self.text(name, default)))

    def sizes(self, given: Value, *, low: int | None = None, count: int | None = None) -> Shape:
        """Sizes or positions, which legacy files may give as floats. Without `count`, at most one for each axis."""
        _check_length(given, count)
        return self.b.dims(self._whole(given), low=low)

    def size(self, given: Value, *, low: int | None = None) -> Dim:
        return self.sizes(given, low=low, count=1)[0]

    def axes(self, given: Value, what: str = "the axes", *, count: int | None = None) -> list[int]:
        """Integers that decide the graph's structure."""
        array = self.b.array(self._whole(given), what) if given.size != 0 else ()
        _check_length(given, count)
        return [int(axis) for axis in np.ravel(array)]

    def axis(self, given: Value) -> int:
        return self.axes(given, "the axis", count=1)[0]

    def _whole(self, given: Value) -> Value:
        if not is_float(given.dtype):
            return given
        if given.data is not None and not (np.abs(given.data.astype(float)) <= 2.0**63).all():
            raise ModelError(f"sizes and axes must fit in 64 bits, got {given.data}")
        return self.b.cast(given, I64)

    def expect(self, x: Value, shape: Sequence[Dim], what: str) -> Value:
        if x.rank != len(shape):
            raise ModelError(f"{what} must have shape {show_shape(shape)}, got {x.type}")
        with self.b.rules() as rules:
            for axis, sizes in enumerate(zip(x.shape, shape, strict=True)):
                rules.equal(*sizes, f"axis {axis} of {what} and the size that is needed")
        return x

    def blob(self, name: str) -> Value:
        """A legacy layer's weights, as a vector."""
        if (place := self.layer.blobs.get(name)) is None:
            raise ModelError(f"it has no {name}")
        array = self.translation.weights.array(place, place.text("precision"))
        return self.b.as_weight(self.b.constant(array), self.layer.name + f".{name}" * (self.type != "Const"))

    def recast(self, type_: str, opset: int = 1, changes: Mapping[str, object] | None = None) -> Node:
        """The node as another operator. A list among the changed attributes is spelled as in a file."""
        texts = {k: ",".join(map(str, v)) if isinstance(v, list) else str(v) for k, v in (changes or {}).items()}
        return replace(self, type=type_, opset=opset, attributes={**self.attributes, **texts})

    def lower(self, *inputs: Value) -> Value:
        """The first result of the operator that this node stands for."""
        result: Value = (OPERATORS if self.opset else LEGACY)[self.type].apply(self.b, self, inputs)[0]
        return result


def _check_length(given: Value, count: int | None) -> None:
    if isinstance(given.size, int):
        if count is None:
            limits.RANK.check(given.size, "the number of sizes or axes")
        elif given.size != count:
            raise ModelError(f"an input must hold {count} sizes or axes, got {given.type}")
