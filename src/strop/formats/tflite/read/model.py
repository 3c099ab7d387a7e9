"""A model file as plain records. Arrays among them are views of the file."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from strop.errors import UnsupportedError
from strop.ir.types import OBJECT, Array, DType, dtype_named

_WITHOUT_DTYPE = ("RESOURCE", "VARIANT", "GGML", "MX", "type ")


@dataclass(frozen=True)
class Affine:
    scale: Array
    zero_point: Array
    axis: int


@dataclass(frozen=True)
class Blockwise:
    """Blocks run along the last axis. The parameters are tensors of the same subgraph; −1 means no zero points."""

    scales: int
    zero_points: int
    size: int


@dataclass(frozen=True)
class Level:
    """One level of a sparse tensor's tree: `size` children each, or those that `segments` picks from `indices`."""

    size: int
    segments: Array | None = None
    indices: Array | None = None


@dataclass(frozen=True)
class Sparsity:
    order: list[int]
    blocked_axes: list[int]
    levels: list[Level]


@dataclass(frozen=True, eq=False)
class Tensor:
    name: str
    type: str
    shape: tuple[int, ...]
    signature: tuple[int, ...] | None  # the shape, with −1 where it varies; None where the rank may be unknown
    data: Array | None  # bytes
    quantization: Affine | Blockwise | None
    sparsity: Sparsity | None
    is_variable: bool

    @property
    def dtype(self) -> DType:
        if self.type.startswith(_WITHOUT_DTYPE):
            raise UnsupportedError(f"tensor {self.name!r} is {self.type}, which is not supported here")
        return OBJECT if self.type == "STRING" else dtype_named(self.type.lower())

    @property
    def is_complex(self) -> bool:
        return self.type.startswith("COMPLEX")

    @property
    def part_dtype(self) -> DType:
        """The type of each half of a complex number; for others, the type itself."""
        return np.empty(0, self.dtype).real.dtype if self.is_complex else self.dtype


@dataclass(frozen=True)
class Operator:
    name: str
    is_custom: bool
    version: int
    inputs: list[Tensor | None]
    outputs: list[Tensor]
    intermediates: list[Tensor]
    options: defaultdict[str, Any]  # a missing table reads as zeros, as it does in LiteRT
    custom_options: bytes
    unknown_options: list[str]  # the fields of its table of options that the schema has no name for


def called_subgraphs(operator: Operator) -> list[int]:
    listed = operator.options.get("branchSubgraphIndices")
    single = [index for option, index in operator.options.items() if option.endswith("SubgraphIndex")]
    return single if listed is None else [int(index) for index in listed]


@dataclass(frozen=True, eq=False)
class Subgraph:
    tensors: list[Tensor]
    inputs: list[Tensor]
    outputs: list[Tensor]
    operators: list[Operator]


@dataclass(frozen=True)
class Signature:
    subgraph: Subgraph
    inputs: Mapping[str, Tensor]
    outputs: Mapping[str, Tensor]


@dataclass(frozen=True)
class Model:
    subgraphs: list[Subgraph]
    signatures: dict[str, Signature]
    description: str
    metadata: dict[str, bytes]
