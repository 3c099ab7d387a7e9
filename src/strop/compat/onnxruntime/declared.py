"""What an ONNX file says of itself, in ONNX Runtime's words."""

from dataclasses import dataclass, field
from typing import TypeAlias

Shape: TypeAlias = list[int | str | None]


@dataclass(frozen=True)
class NodeArg:
    name: str
    type: str
    shape: Shape = field(hash=False)


@dataclass(frozen=True)
class ModelMetadata:
    producer_name: str
    graph_name: str
    domain: str
    description: str
    graph_description: str
    version: int
    custom_metadata_map: dict[str, str]


@dataclass(frozen=True)
class Declared:
    inputs: list[NodeArg]
    outputs: list[NodeArg]
    initializers: list[NodeArg]  # those that a feed may override
    denotations: dict[tuple[str, int], str]  # by input and axis
    metadata: ModelMetadata
    unused: set[str]  # the inputs that no node reads
    has_side_files: bool
