"""The table of Tengine's operators, and what the function that lowers one is given."""

from __future__ import annotations

import math
import struct
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

from strop.errors import ModelError, UnsupportedError
from strop.formats.common.registry import Lowering, Operator, Registry, refuse_unknown
from strop.formats.tengine.read.records import Bytes, Node

Choice = TypeVar("Choice")

_IN_ORDER = """
    Accuracy BatchNorm BilinearResize Concat Const Convolution Deconvolution DetectionOutput Dropout Eltwise
    Flatten FullyConnected Input LRN Normalize Permute Pooling PReLU PriorBox Region
    ReLU ReLU6 Reorg Reshape ROIPooling RPN Scale Slice Softmax Split
    DetectionPostProcess Gemm Generic Logistic LSTM RNN Tanh Sigmoid Squeeze FusedBNScaleReLU
    Pad StridedSlice ArgMax ArgMin TopKV2 Reduction Maximum Minimum GRU AddN
    SwapAxis Upsample SpaceToBatchND BatchToSpaceND Resize ShuffleChannel Crop ROIAlign PSROIPooling Unary
    ExpandDims Bias Noop Threshold HardSigmoid Embedding InstanceNorm MVN AbsVal Cast
    HardSwish Interp SELU ELU BroadMul Logical Gather Transpose Comparison SpaceToDepth
    DepthToSpace Reverse SparseToDense Ceil SquaredDifference Round ZerosLike Clip Unsqueeze ReduceL2
    Mean MatMul Expand Scatter Shape Where Tile Mish L2Pool LogSoftmax
    ReLU1 L2Normalization Softplus Reciprocal - SpatialTransformer GELU LayerNorm
"""
NAMES = {code: name for code, name in enumerate(_IN_ORDER.split()) if name != "-"}

_NEWEST_VERSION = 2
_STORED_AS = {"": "i", "float": "f", "bool": "B", "ints": "I", "floats": "I"}
_VECTOR_ITEMS = {"ints": "i", "floats": "f"}


@dataclass(frozen=True)
class Layout:
    """A parameter record: each field's offset and kind, and the whole length."""

    fields: dict[str, tuple[int, str]]
    length: int

    @staticmethod
    def of(text: str) -> Layout:
        """From "axis eps:float flag:bool sizes:ints": plain fields are int32, and the last two kinds are vectors."""
        fields, at = {}, 0
        for name, _, kind in (field.partition(":") for field in text.split()):
            size = struct.calcsize(_STORED_AS[kind])
            at += -at % size
            fields[name], at = (at, kind), at + size
        return Layout(fields, at + -at % 4)


@dataclass(frozen=True, kw_only=True)
class TengineOperator(Operator):
    layouts: Mapping[int, Layout]  # by length

    VERSION = "operator version"

    def layout(self, length: int) -> Layout:
        """Records grew without a change of version. One between the known lengths has the oldest's fields."""
        if length > (longest := max(self.layouts)):
            refuse_unknown("parameters", [f"bytes {longest} to {length - 1} of its record"])
        if not length and 0 not in self.layouts:
            raise ModelError("it has no parameters")
        return self.layouts.get(length) or self.layouts[min(filter(None, self.layouts), default=0)]


OPERATORS = Registry(TengineOperator)


def lowers(names: str, *layouts: str, most_inputs: int | None = None) -> Callable[[Lowering], Lowering]:
    """`names` are separated by spaces. Each layout is a form that the parameters have had; a + extends the last."""
    texts: list[str] = []
    for text in layouts or [""]:
        texts.append(f"{texts[-1]} {text[1:]}" if text.startswith("+") else text)
    by_length = {layout.length: layout for layout in map(Layout.of, texts)}

    return OPERATORS.register(*names.split(), layouts=by_length, most_inputs=most_inputs, newest=_NEWEST_VERSION)


@dataclass(frozen=True)
class Call:
    """A node, with its parameters by name."""

    file: Bytes
    node: Node
    layout: Layout

    @property
    def type(self) -> str:
        return NAMES[self.node.type_code]

    @property
    def outputs(self) -> int:
        return len(self.node.outputs)

    def __getitem__(self, name: str) -> Any:
        offset, kind = self.layout.fields[name]
        (value,) = self.file.record(self.node.parameters_at + offset, _STORED_AS[kind])
        if math.isnan(value):
            raise ModelError(f"its {name} is not a number")
        return self.file.vector(value, _VECTOR_ITEMS[kind]) if kind in _VECTOR_ITEMS else value

    def get(self, name: str, default: Any = 0) -> Any:
        """For a field that older records lack."""
        return self[name] if name in self.layout.fields else default

    def each(self, names: str) -> list[Any]:
        return [self[name] for name in names.split()]

    def choice(self, name: str, choices: Mapping[int, Choice]) -> Choice:
        if self[name] not in choices:
            raise UnsupportedError(f"its {name} must be one of {', '.join(map(str, choices))}, got {self[name]}")
        return choices[self[name]]
